"""Runs in agent-uri's own environment, and prints what its client gets from the server at a port.

AgentClient drops a URI's port and dials 443. Every look-up here yields the test's own server instead.
"""

import itertools
import json
import socket
import sys

from agent_uri.client import AgentClient
from agent_uri.descriptor.validator import validate_descriptor
from agent_uri.transport.transports.https import HttpsTransport
from agent_uri.transport.transports.websocket import WebSocketTransport

OURS = [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", ("127.0.0.1", int(sys.argv[1])))]
socket.getaddrinfo = lambda *args, **options: OURS


def failure(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return str(error)


client = AgentClient(timeout=30)
client.registry.register_transport(HttpsTransport)
client.registry.register_transport(WebSocketTransport)
trip = {"city": "Oslo", "stops": ["a", "b"], "cheap": True}
descriptor = client.get_descriptor("agent://localhost/planner")
session = client.create_session("agent://localhost/planner", "s1")
seen = {
    "valid": validate_descriptor(HttpsTransport().invoke("https://localhost", "planner/agent.json")).valid,
    "capability": [
        getattr(descriptor.capabilities[0], name) for name in ("name", "expected_output_variability")
    ],
    "root": client.get_descriptor("agent://localhost").name,
    "resolved": client.invoke("agent://localhost/planner/plan", trip),
    "from the root": client.invoke("agent://localhost/plan", trip),
    "explicit": client.invoke("agent+https://localhost/planner/plan", trip),
    "no parameters": client.invoke("agent://localhost/planner/plan")["city"],
    "query": client.invoke("agent://localhost/planner/plan?city=Paris")["city"],
    "session": session.invoke("plan")["session"],
    "declared": session.invoke("own"),
    "task": sorted({"taskId", "pollInterval"} & set(session.invoke("later"))),
    "https stream": [line["data"] for line in client.stream("agent://localhost/planner/count", {"to": 3})],
    "https error": failure(client.invoke, "agent://localhost/planner/refuse"),
    "wss": client.invoke("agent+wss://localhost/planner/plan", trip),
    "wss session": client.create_session("agent+wss://localhost/planner", "s2").invoke("plan")["session"],
    "wss error": failure(client.invoke, "agent+wss://localhost/planner/refuse"),
}
# It drops the chunks that are queued when a stream ends, so this one is left before its end.
chunks = client.stream("agent+wss://localhost/planner/count", {"to": 10_000, "pause": 0.02})
seen["wss stream"] = list(itertools.islice(chunks, 3))
chunks.close()
print(json.dumps(seen))

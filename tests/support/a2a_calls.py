"""A2A requests as plain JSON, and the official client on each binding."""

import ssl
import uuid
from pathlib import Path

import grpc
import httpx2
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.types import a2a_pb2 as pb
from google.protobuf.json_format import MessageToDict, ParseDict

BINDINGS = [
    f"{binding} {version}" for version in ("1.0", "0.3") for binding in ("JSONRPC", "HTTP+JSON", "GRPC")
]


def message(skill, *parts, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts or ["please"]]
    named = {"metadata": {"skill": skill}} if skill else {}
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts, **named, **fields}


def data(**params):
    return {"data": params}


def post(web, method, params, headers=None, path="/a2a/desk"):
    body = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
    return web.post(path, json=body, headers={"a2a-version": "1.0", **(headers or {})})


async def rpc(web, method, headers=None, path="/a2a/desk", **params):
    """The result, or else the error."""
    body = (await post(web, method, params, headers, path)).json()
    return body.get("result", body.get("error"))


async def send(web, sent, headers=None, path="/a2a/desk", **configuration):
    """The message, the task or the error."""
    reply = await rpc(web, "SendMessage", headers, path, message=sent, configuration=configuration)
    return reply if "code" in reply else reply.get("task") or reply["message"]


def texts(holder):
    parts = holder.get("parts") or [part for artifact in holder["artifacts"] for part in artifact["parts"]]
    return [part["text"] for part in parts]


def channel_to(server, target=None):
    target = target or server.addresses.grpc.partition("://")[2]
    if not server.ca:
        return grpc.aio.insecure_channel(target)
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(Path(server.ca).read_bytes()))


async def official(stack, server, binding, path="/a2a/desk", **config):
    """Set up from the served card alone, of which it is shown the one interface."""
    verify = ssl.create_default_context(cafile=server.ca) if server.ca else False
    http = await stack.enter_async_context(httpx2.AsyncClient(verify=verify, trust_env=False, timeout=30))
    card = await A2ACardResolver(http, server.addresses.http + path).get_agent_card()
    [chosen] = [
        one
        for one in card.supported_interfaces
        if f"{one.protocol_binding} {one.protocol_version}" == binding
    ]
    shown = pb.AgentCard(capabilities=card.capabilities, supported_interfaces=[chosen])
    settings = ClientConfig(
        httpx_client=http,
        grpc_channel_factory=lambda target: channel_to(server, target),
        supported_protocol_bindings=[chosen.protocol_binding],
        **config,
    )
    return await stack.enter_async_context(ClientFactory(settings).create(shown))


async def exchange(client, sent, context=None):
    request = ParseDict({"message": sent}, pb.SendMessageRequest())
    return [MessageToDict(response) async for response in client.send_message(request, context=context)]

"""The official MCP client, and raw requests for what it would never send."""

import contextlib
import json

import anyio
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.wires.http import http_client

OLD, NEW = "2025-11-25", "2026-07-28"
MODES = {OLD: "legacy", NEW: "auto"}
FORMS = {"elicitation": {}}
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


@contextlib.asynccontextmanager
async def official(server, revision, path="/mcp", headers=None, **options):
    async with http_client(server) as http:
        http.headers.update(headers or {})
        transport = streamable_http_client(server.addresses.http + path, http_client=http)
        async with connected(transport, revision, **options) as client:
            yield client


@contextlib.asynccontextmanager
async def connected(transport, revision, **options):
    finished = False
    try:
        async with Client(transport, mode=MODES[revision], **options) as client:
            assert client.protocol_version == revision
            yield client
            finished = True
    except* anyio.BrokenResourceError:  # the SDK raises it if a cancelled call is answered as it closes
        if not finished:
            raise


def request(method, params=None, request_id=1):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params or {}}


def post(http, method, params=None, *, offers=FORMS, path="/mcp", headers=None):
    """A request of revision 2026-07-28."""
    params = params or {}
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEW,
        "io.modelcontextprotocol/clientCapabilities": offers,
    }
    routing = {"mcp-protocol-version": NEW, "mcp-method": method}
    if name := params.get("name") or params.get("taskId") or params.get("uri"):
        routing["mcp-name"] = name
    return http.post(path, json=request(method, params | {"_meta": meta}), headers=routing | (headers or {}))


async def send(http, method, params=None, **options):
    """The result of a request of revision 2026-07-28, or its error."""
    message = last_message(await post(http, method, params, **options))
    return message.get("result", message.get("error"))


def last_message(response):
    return json.loads(response.text.rpartition("\ndata: ")[2])


async def begin_session(http, headers=None):
    """The headers of a session of revision 2025-11-25."""
    params = {"protocolVersion": OLD, "capabilities": FORMS, "clientInfo": {"name": "test", "version": "1"}}
    response = await http.post("/mcp", json=request("initialize", params), headers=headers)
    return {"mcp-session-id": response.headers["mcp-session-id"], **(headers or {})}


def accept(value):
    return {"action": "accept", "content": {"answer": value}}

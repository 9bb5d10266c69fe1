"""Values of the product's own classes that a step may return or be given, got through the public API alone.

The first release ran `own_values` and wrote `format-1/own-values.json`: each value's digest, and its record if
it could make one. So these values never change.
"""

import inspect
import tempfile

from pydantic import TypeAdapter

import agentserve as api
from agentserve.testing import TestClient

_SKILLS = [{"id": "order", "name": "order", "description": "Orders."}]
_STATIC = {
    "agent://127.0.0.1/desk": {
        "name": "desk",
        "version": "1.0.0",
        "transport": {"https": "https://127.0.0.1/desk"},
        "skills": _SKILLS,
    }
}


async def own_values():
    return _made() | await _given_to_skills() | await _from_a_client() | _classes_and_methods() | _schemas()


def _made():
    async def order(item: str) -> str: ...

    found = {"id": "desk", "name": "Desk", "description": "Orders.", "score": 0.5, "operation": "order"}
    hits = api.Hits({"results": [found], "count": 3})
    return {
        "agent": api.Agent("desk", skills=[api.skill(order)]),
        "api keys": api.APIKeys({"a-key-that-guards-nothing": "ann"}),
        "audio": api.Audio(data=b"RIFF", media_type="audio/wav"),
        "client credentials": api.ClientCredentials(client_id="desk", issuer="https://127.0.0.1"),
        "event": api.Event.of("chunk", 1),
        "file": api.File(data=b"\x00tea", media_type="text/plain", name="menu.txt"),
        "grant": api.Grant("editor", "desk", "*"),
        "hit": hits[0],
        "hits": hits,
        "image": api.Image(data=b"\x89PNG", media_type="image/png"),
        "matrix account": api.MatrixAccount("https://127.0.0.1", "a-token-that-guards-nothing"),
        "model reply": api.ModelReply(text="Tea.", model="any"),
        "peer": api.Peer(),
        "principal": api.Principal("ann", scopes=frozenset({"order"}), claims={"team": "tea"}),
        "problem": api.Problem(404, "No tea.", code="sold-out"),
        "progress": api.Progress(1, 2, "half"),
        "question": api.Question("1", "Which?", {"type": "string"}),
        "roots": api.Roots(roots=[api.Root(uri="file:///menu")]),
        "unreachable": api.Unreachable("Gone.", sent=True),
        "update": api.Update("chunk", {"item": "tea"}, 3),
        "uri": api.AgentUri.parse("agent+wss://127.0.0.1:8443/desk/order?item=tea"),
    }


async def _given_to_skills():
    values = {}

    def keep(handler):
        async def keeping(call, emit):
            values["call"] = call
            return await handler(call, emit)

        return keeping

    agent = api.Agent("desk", middleware=[keep])

    @agent.skill(task=True, resume=True)
    async def waiting(ctx: api.Context) -> None:
        values.update({"context": ctx, "context's step": ctx.step, "context's call": ctx.call})

    @agent.skill(task=True, resume=True)
    def blocking(ctx: api.SyncContext) -> None:
        values.update({"sync context": ctx, "sync context's step": ctx.step})

    async with TestClient(agent) as client:
        await client.call("waiting")
        values["task handle"] = handle = await client.submit("blocking")
        await handle.result()
    with tempfile.TemporaryDirectory() as folder:
        server = api.Server(agent, port=0, no_grpc=True, no_unix=True, mqtt="off", state_dir=folder)
        async with server:
            values |= {"server": server, "addresses": type(server.addresses)(http="https://localhost:8443")}
    return values


async def _from_a_client():
    async with api.Client(static=_STATIC, allow_networks="127.0.0.1") as client:
        resolution = await client.resolve("agent://127.0.0.1/desk/order")
    return {
        "client": client,
        "endpoint": resolution.endpoints[0],
        "resolution": resolution,
        "resolver's step": resolution.steps[0],
    }


def _classes_and_methods():
    """A class or a method that is an argument counts by its qualified name, and so by where it is defined."""
    values = {name: value for name in api.__all__ if inspect.isclass(value := getattr(api, name))}
    for owner in ("Client", "SyncClient", "TaskHandle", "SyncTaskHandle", "Context", "SyncContext"):
        for name, method in inspect.getmembers(values[owner], inspect.isfunction):
            if not name.startswith("_"):
                values[f"{owner}.{name}"] = method
    return values


def _schemas():
    """A question is known by the schema of its answer, which holds the docstrings of the classes in it."""
    kinds = (api.AgentUri, api.Audio, api.File, api.Grant, api.Hit, api.Image, api.ModelReply, api.Roots)
    return {f"schema of {kind.__name__}": TypeAdapter(kind).json_schema() for kind in kinds}

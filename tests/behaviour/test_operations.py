"""An operation is declared once, is closed unless it says otherwise, and then exists on every transport."""

import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator
from pydantic import BaseModel

from agentserve import JWT, Agent, Context, Conversation, Event, Message, Principal, Problem
from agentserve.core.dispatch.access import AgentVisible, Owned, Owner, Public, Scopes
from agentserve.core.operations import Operation, Route
from agentserve.core.principals import owner_of
from agentserve.registry.agent import agents as registry_agents
from tests.support import manual
from tests.support.wires.http import http_client

ANN, BOB = {"x-api-key": "ann"}, {"x-api-key": "bob"}


class Note(BaseModel):
    text: str
    times: int = 1


async def repeat(call, emit):
    return Event.of(
        "result", [call.principal and call.principal.subject, call.operands.text * call.operands.times]
    )


async def by_name(meta):
    name = meta.get("x-api-key")
    return Principal(name, ["notes"] if name == "ann" else []) if name in ("ann", "bob") else None


async def ping() -> str:
    return "pong"


def sample(**options):
    return Agent("sample", skills=[ping], **options)


async def test_a_new_operation_is_closed_to_strangers_and_served_everywhere(declare, wire_to, stack):
    declare("note.repeat", repeat, access=Scopes("notes"), operands=Note, summary="Repeat a note")
    wire = await wire_to(sample(), auth=by_name)

    assert (await wire.problem(op="note.repeat", text="a"))["code"] == "unauthenticated"
    assert (await wire.problem(op="note.repeat"))["code"] == "unauthenticated"
    assert (await wire.problem(op="note.repeat", text="a", meta=BOB))["missing_scopes"] == ["notes"]
    assert (await wire.problem(op="note.repeat", meta=ANN))["errors"][0]["pointer"] == "/text"
    assert await wire.result(op="note.repeat", text="a", times=2, meta=ANN) == ["ann", "aa"]

    web = await stack.enter_async_context(http_client(wire.server))
    document = (await web.get("/sample/openapi.json")).json()
    OpenAPIV31SpecValidator(document).validate()
    row = document["paths"]["/-/ops/note.repeat"]["post"]
    assert (row["summary"], row["security"]) == ("Repeat a note", [{"custom": []}])
    assert row["requestBody"]["content"]["application/json"]["schema"]["required"] == ["text"]


async def test_a_document_that_is_text_arrives_as_text(wire_to):
    wire = await wire_to(sample())
    if wire.raw and wire.transport == "http":
        assert "service " in (await wire.client.post("/-/ops/proto")).text
    else:
        assert "service " in await wire.result(op="proto")


# What anyone may have from a guarded server, whether that is a result or a "not found".
OPEN = {
    *("agents", "agents.list", "agents.get", "agents.search", "agents.batch", "agent-exchange"),
    *("jwks", "resource-metadata", "webfinger", "mcp.tools", "openai.models"),
}
_KEY = {"kty": "OKP", "crv": "Ed25519", "x": "11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo"}  # RFC 8037's


@pytest.mark.raw_frames
async def test_no_operation_tells_a_stranger_anything(wire_to, stack):
    runs, files = [], []

    async def classified(message: Message, talk: Conversation, ctx: Context) -> str:
        files.append(await ctx.files.put(b"classified", name="classified"))
        talk.add(Message.of("classified"))
        runs.append("ran")
        return "done"

    tokens = JWT(issuer="https://issuer.example", audience="sample", jwks={"keys": [_KEY]})
    hidden = Agent("sample", description="classified", skills=[classified], private=True)
    features = {"mcp": True, "a2a": True, "console": True, "admin_key": "admin", "embedding_model": "off"}
    features |= {"openai": True, "ag_ui": True, "vercel": True}
    wire = await wire_to([hidden, *registry_agents()], auth=[tokens, by_name], **features)
    web = await stack.enter_async_context(http_client(wire.server))
    record = {
        "id": "listed",
        "name": "Listed",
        "description": "Works.",
        "endpoint": wire.server.addresses.http,
    }
    assert (await web.post("/agents", json=record, headers={"x-api-key": "admin"})).status_code == 201
    accepted = await web.post("/sample", json={"message": "Hi."}, headers=ANN | {"prefer": "respond-async"})
    task, conversation = accepted.json()["id"], accepted.headers["x-conversation-id"]
    assert (await web.get(f"/tasks/{task}", headers=ANN | {"prefer": "wait=20"})).json()["result"] == "done"

    declared = wire.server.runtime.dispatcher.operations
    assert {name for name, one in declared.items() if isinstance(one.access, Public)} == OPEN - {
        "agent-exchange"
    }
    assert {"agents.put", "task.a2a.read", "describe.jws", "a2a-card", "proto", "conversation.get"} < set(
        declared
    )
    for op in declared:
        operands = (
            {"task": task, "question": "q1", "name": "paid", "data": 1} if op.startswith("task.") else {}
        )
        operands |= {"entry": "listed"} if op in ("agents.get", "agents.invoke", "agents.delete") else {}
        operands |= {"entry": "listed", "items": [{}]} if op == "agents.batch" else {}
        operands |= {"conversation": conversation} if op.startswith("conversation.") else {}
        operands |= {"message": "m"} if op == "conversation.chat.task" else {}
        operands |= {"file": files[0].id} if op.startswith("file.") else {}
        last = await wire.call(op=op, **operands)
        assert "classified" not in str(last) and task not in str(last), op
        if op.startswith("task.a2a."):
            assert "only for the A2A bridge" in last["detail"], op
        elif op == "task.list" and wire.transport == "matrix":  # a sender has tasks of its own
            assert last["data"]["tasks"] == []
        elif op == "caller.get":
            assert (last["data"]["scopes"], last["data"]["operator"]) == ([], False)
        elif op == "caller.erase" and wire.transport == "matrix":
            assert last["data"] is None
        elif op == "question.list" and wire.transport == "matrix":
            assert last["data"]["questions"] == []
        elif op == "conversation.list" and wire.transport == "matrix":
            assert last["data"]["conversations"] == []
        elif op in ("file.put", "file.check"):  # a Matrix sender is known, but has no skill to upload for
            assert last["status"] in (401, 403), op
        elif op.startswith(("conversation.", "file.")) and op != "conversation.list":
            assert last["code"] == "not-found", op
        elif op == "task.list" or op == "agents.batch" or not (op in OPEN or "task" in operands):
            assert last["status"] == 401, op
        elif op not in OPEN:  # the registry's search is public, so a stranger may be an anonymous owner
            assert last["code"] == "task-not-found", op
    assert runs == ["ran"]
    assert (await web.get(f"/tasks/{task}", headers=ANN)).json()["status"] == "succeeded"
    assert (await web.get(f"/-/conversations/{conversation}?agent=sample", headers=ANN)).json()["turns"] == 1
    assert (await web.get("/agents/listed")).status_code == 200


async def test_routes_take_operands_from_the_path_the_query_and_the_body(declare, web):
    routes = [
        Route("GET", "/-/notes/{text}"),
        Route("POST", "/-/notes", 201),
        Route("DELETE", "/-/notes/{text}", 204),
    ]
    declare("note.repeat", repeat, access=Scopes(), operands=Note, routes=routes)
    client = await web(sample())
    assert (await client.get("/-/notes/a?times=3&text=b")).json() == [None, "aaa"]
    made = await client.post("/-/notes", json={"text": "b"})
    assert (made.status_code, made.json(), made.headers["cache-control"]) == (201, [None, "b"], "no-store")
    assert (await client.delete("/-/notes/a")).status_code == 204
    assert (await client.post("/-/notes", json=["b"])).json()["code"] == "malformed"
    assert set((await client.put("/-/notes/a")).headers["allow"].split(", ")) == {"GET", "HEAD", "DELETE"}
    assert (await client.post("/-/ops/note.repeat", json={"text": "c"})).json() == [None, "c"]
    assert "Did you mean 'note.repeat'?" in (await client.post("/-/ops/note.repeet")).json()["detail"]
    assert (await client.post("/-/ops/call")).status_code == 404


async def test_what_is_owned_is_missing_for_anyone_else(declare, web):
    async def find(call):
        return Owned("hers", owner_of(Principal("ann")), None) if call.operands.text == "a" else None

    async def read(call, emit):
        return Event.of("result", call.subject)

    declare("note.get", read, access=Owner(find, lambda: Problem(404, "No such note.")), operands=Note)
    client = await web(sample(), auth=by_name)

    async def get(text, headers):
        return await client.post("/-/ops/note.get", json={"text": text}, headers=headers)

    assert (await get("a", ANN)).json() == "hers"
    assert [(await get(*asked)).json()["detail"] for asked in [("a", BOB), ("b", ANN)]] == [
        "No such note."
    ] * 2
    assert [(await get(text, {})).status_code for text in "ab"] == [401, 401]


async def test_a_stand_in_proves_ownership_and_nothing_else(declare, extend, web):
    def stage(operation, handler):
        async def standing_in(call, emit):
            call.stand_in = Principal("sender")
            return await handler(call, emit)

        return standing_in

    declare("note.repeat", repeat, access=Scopes(), operands=Note)
    extend(lambda runtime: runtime.dispatcher.operation_stages.append(stage))
    client = await web(sample(), auth=by_name)
    assert (await client.get("/tasks")).json()["tasks"] == []
    assert (await client.get("/tasks", headers={"x-api-key": "wrong"})).status_code == 401
    assert (await client.post("/-/ops/note.repeat", json={"text": "a"})).status_code == 401


async def test_a_scope_counts_from_any_set_of_authenticators(declare, web):
    async def other(meta):
        return Principal("namesake") if "x-api-key" in meta else None

    declare("note.repeat", repeat, access=Scopes("notes"), operands=Note)
    client = await web(
        [Agent("open", skills=[ping]), Agent("b", skills=[ping], auth=other), sample(auth=by_name)]
    )
    answers = [
        await client.post("/-/ops/note.repeat", json={"text": "a"}, headers=one) for one in (ANN, BOB, {})
    ]
    assert [answer.status_code for answer in answers] == [200, 403, 401]
    assert answers[0].json() == ["ann", "a"]


@pytest.mark.parametrize(
    "taken",
    [{"name": "describe"}, {"name": "new", "routes": [Route("GET", "/tasks")]}],
    ids=["name", "route"],
)
async def test_nothing_is_declared_twice(declare, serve, taken):
    declare(handler=repeat, **taken)
    with pytest.raises(ValueError, match="declared twice"):
        await serve(sample())


async def test_a_rule_is_required_and_the_table_freezes(serve):
    with pytest.raises(TypeError, match="access"):
        Operation("late", repeat)
    dispatcher = (await serve(sample())).runtime.dispatcher
    with pytest.raises(RuntimeError, match="before the server starts"):
        dispatcher.declare(Operation("late", repeat, access=AgentVisible()))


async def test_the_architectures_example(extend, web):
    async def writer(meta):
        return Principal("ann", scopes=["notes:write"]) if "x-api-key" in meta else None

    [code] = manual.examples("architecture.md", __file__)
    extend(manual.defined(code).install)
    client = await web(sample(), auth=writer)
    for path in ("/-/notes", "/-/ops/note.add"):
        assert (await client.post(path, json={"text": "a"})).status_code == 401
        assert len((await client.post(path, json={"text": "a"}, headers=ANN)).json()["id"]) == 32

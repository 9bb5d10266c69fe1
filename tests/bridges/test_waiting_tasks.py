"""Tasks that wait, and approvals, as the bridges, typed gRPC and webhooks show them."""

import asyncio
import contextlib
import itertools
import json

import pytest
from a2a.client import ClientCallContext
from a2a.types import a2a_pb2 as pb
from mcp_types import ElicitResult
from websockets.asyncio.client import connect

from agentserve import Agent, Context, Principal, Problem, Step
from tests.support import a2a_calls, mcp_clients
from tests.support.a2a_calls import data, exchange, message, rpc
from tests.support.mcp_clients import FORMS, NEW, OLD, TASKS
from tests.support.waiting import LONG, until

DAY = 24 * 3600
ANN, MEG, EVE, TWIN = ({"authorization": f"Bearer {name}"} for name in ("ann", "meg", "eve", "twin"))
WAITS = {
    "sleep": "Sleeping until 2",
    "signal": "Waiting for the signal 'go'.",
    "retry": "to try the step 'flaky' again.",
    "task": "Waiting for the task ",
    "approval": "Waiting for approval by another caller with the scope approve.",
}


async def staff(credentials):
    return Principal(credentials.bearer, ["approve"]) if credentials.bearer in ("ann", "meg") else None


async def outsiders(credentials):
    name = {"eve": "eve", "twin": "ann"}.get(credentials.bearer)
    return name and Principal(name, ["approve", "agentserve:operate:all"])


def agents():
    desk, other, tries = Agent("desk", auth=staff), Agent("other", auth=outsiders), []

    async def flaky() -> None:
        tries.append(1)
        if len(tries) == 1:
            raise Problem(409, "Not yet.")

    @desk.skill(task=True, resume=True, signals={"go": int})
    async def wait(kind: str, ctx: Context) -> str:
        match kind:
            case "sleep":
                await ctx.sleep(3 * DAY)
            case "signal":
                await ctx.wait_for("go")
            case "retry" | "fail":
                await ctx.step(Step("flaky", attempts=2 if kind == "retry" else 1, backoff=DAY), flaky)
            case "task":
                await ctx.call("desk/wait", {"kind": "sleep"})
            case "approval":
                await ctx.approval("Refund?", scope="approve", timeout=30 * DAY)
        return "done"

    @desk.skill(task=True, resume=True)
    async def confirm(ctx: Context) -> str:
        decision = await ctx.approval("Sure?")
        return f"{decision.approved} {decision.note}"

    @desk.skill
    async def confirm_now(ctx: Context) -> str:
        return await confirm(ctx)

    @other.skill
    async def nothing() -> None: ...

    return [desk, other]


@pytest.fixture
def start(web):
    served = agents()
    return lambda **options: web(served, mcp=True, a2a=True, park_after=0.01, **options)


async def parked(http, kind):
    """The first task, once it has left memory."""

    async def found():
        for view in (await http.get("/tasks", headers=ANN)).json()["tasks"]:
            if (
                view["parent"] is None
                and (await http.server.runtime.tasks.repository.load(view["id"])).parked
            ):
                return (view["question"] if kind == "approval" else view["waiting"]) and view["id"]

    return await until(found)


async def end_wait(http, task, kind):
    if kind == "signal":
        await http.post(f"/tasks/{task}/signal", json={"name": "go", "data": 1}, headers=ANN)
    elif kind == "approval":
        answer = {"question": "q1", "data": True}
        (await http.post(f"/tasks/{task}/answer", json=answer, headers=MEG)).raise_for_status()
    else:

        async def ended():
            http.server.runtime.tasks.repository.clock.skip(DAY)
            await http.server.runtime.tasks.timers.sweep()
            return (await http.get(f"/tasks/{task}", headers=ANN)).json()["status"] == "succeeded"

        await until(ended)


def mcp(http, method, who=ANN, path="/mcp/desk", **params):
    return mcp_clients.send(http, method, params, offers=FORMS | TASKS, headers=who, path=path)


@pytest.mark.parametrize("kind", WAITS)
async def test_a_waiting_task_is_working_through_a_restart(start, kind):
    http = await start()
    task = (await mcp(http, "tools/call", name="wait", arguments={"kind": kind}))["taskId"]
    await parked(http, kind)
    await http.server.__aexit__(None, None, None)
    http = await start()
    shown = await mcp(http, "tasks/get", taskId=task)
    assert (shown["status"], shown["ttlMs"], "inputRequests" in shown) == ("working", None, False)
    assert WAITS[kind] in shown["statusMessage"]
    assert (shown["pollIntervalMs"] == 30_000) == (kind in ("sleep", "retry"))
    status = (await rpc(http, "GetTask", ANN, id=task))["status"]
    assert status["state"] == "TASK_STATE_WORKING"
    assert a2a_calls.texts(status["message"]) == [shown["statusMessage"]]
    for state, listed in (("WORKING", True), ("INPUT_REQUIRED", False)):
        page = await rpc(http, "ListTasks", ANN, status=f"TASK_STATE_{state}")
        assert (task in [each["id"] for each in page["tasks"]]) == listed
    await end_wait(http, task, kind)

    async def result():
        return (await mcp(http, "tasks/get", taskId=task)).get("result")

    assert (await until(result))["structuredContent"] == {"result": "done"}
    assert a2a_calls.texts(await rpc(http, "GetTask", ANN, id=task)) == ["done"]


@pytest.mark.parametrize("kind", ["sleep", "approval"])
@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_a_blocking_tool_call_sees_a_wait_out(start, revision, kind):
    http, asked, reports = await start(), [], []

    async def elicit(context, params):
        asked.append(params)
        return ElicitResult(action="decline")

    async def report(done, total, text):
        reports.append(text)

    options = {"path": "/mcp/desk", "headers": ANN, "elicitation_callback": elicit}
    async with mcp_clients.official(http.server, revision, **options) as client:
        calling = asyncio.create_task(client.call_tool("wait", {"kind": kind}, progress_callback=report))
        task = await parked(http, kind)
        http.server.runtime.dispatcher.skip(3600)  # past every timeout of a call
        await until(lambda: kind == "sleep" or reports == [WAITS[kind]] or calling.done())
        await end_wait(http, task, kind)
        assert ((await calling).structured_content, asked) == ({"result": "done"}, [])


async def test_a_form_left_open_does_not_end_a_call_whose_question_was_answered_elsewhere(web):
    asked, answered, desk = asyncio.Event(), asyncio.Event(), Agent("desk", auth=staff)

    @desk.skill(task=True, resume=True, signals={"go": int})
    async def wait(ctx: Context) -> int:
        await ctx.ask("Ready?", bool)
        return await ctx.wait_for("go")

    async def elicit(context, params):
        asked.set()
        await answered.wait()
        return ElicitResult(action="cancel")

    http = await web(desk, mcp=True, park_after=0.01)
    operations = []
    http.server.runtime.dispatcher.observers.append(
        lambda call, _: operations.append((call.transport, call.op))
    )
    async with mcp_clients.official(http.server, OLD, headers=ANN, elicitation_callback=elicit) as client:
        calling = asyncio.create_task(client.call_tool("wait"))
        await asked.wait()
        task = await parked(http, "approval")
        await http.post(f"/tasks/{task}/answer", json={"question": "q1", "data": True}, headers=ANN)
        await parked(http, "signal")
        operations.clear()
        answered.set()
        await until(lambda: any(transport == "mcp" for transport, _ in operations))
        await end_wait(http, task, "signal")
        assert (await calling).structured_content == {"result": 1}


@pytest.mark.parametrize("tool", ["confirm", "confirm_now"])
@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_an_approval_is_a_form_with_a_box_and_a_note(start, revision, tool):
    replies = {
        "True None": ElicitResult(action="accept", content={"approved": True}),
        "False too dear": ElicitResult(action="accept", content={"approved": False, "note": "too dear"}),
        "False None": ElicitResult(action="decline"),
    }

    async def elicit(context, params):
        fields = params.requested_schema["properties"]
        assert {name: field["type"] for name, field in fields.items()} == {
            "approved": "boolean",
            "note": "string",
        }
        return replies[expected]

    options = {"path": "/mcp/desk", "headers": ANN, "elicitation_callback": elicit}
    async with mcp_clients.official((await start()).server, revision, **options) as client:
        for expected in replies:
            assert (await client.call_tool(tool)).structured_content == {"result": expected}


@pytest.mark.parametrize("binding", ["JSONRPC 1.0", "JSONRPC 0.3"])
async def test_an_approval_takes_words_or_data(start, stack, binding):
    http, context = await start(), ClientCallContext(service_parameters=ANN)
    client = await a2a_calls.official(stack, http.server, binding, streaming=False)
    for part, expected in [
        ("Yes.", "True None"),
        ("no, too dear", "False too dear"),
        ("false", "False None"),
        (data(value=True), "True None"),
        (data(approved=True, note="fine"), "True fine"),
    ]:
        task = (await exchange(client, message("confirm"), context))[0]["task"]
        assert task["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
        ended = (await exchange(client, message(None, part, taskId=task["id"]), context))[0]["task"]
        assert a2a_calls.texts(ended) == [expected]
    task = await a2a_calls.send(http, message("confirm"), ANN)
    for unclear in ("no problem", "yesterday", data(rejected=True)):
        assert (await a2a_calls.send(http, message(None, unclear, taskId=task["id"]), ANN))["code"] == -32602


@pytest.mark.parametrize("kind", ["sleep", "approval"])
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_send_sees_a_wait_out(start, stack, streaming, kind):
    http, seen = await start(timeout=10 * LONG), []
    client = await a2a_calls.official(stack, http.server, "JSONRPC 1.0", streaming=streaming)
    request = a2a_calls.ParseDict({"message": message("wait", data(kind=kind))}, pb.SendMessageRequest())

    async def follow():
        async for each in client.send_message(request, context=ClientCallContext(service_parameters=ANN)):
            if not each.HasField("artifact_update"):
                seen.append((each.task if each.HasField("task") else each.status_update).status)

    following = asyncio.create_task(follow())
    task = await parked(http, kind)
    await until(lambda: not streaming or any(WAITS[kind] in str(status.message) for status in seen))
    await end_wait(http, task, kind)
    await following
    assert seen[-1].state == pb.TASK_STATE_COMPLETED
    assert pb.TASK_STATE_INPUT_REQUIRED not in [status.state for status in seen]


async def test_neither_the_owner_nor_another_agent_s_caller_approves_through_a_bridge(start):
    http = await start()
    task = (await mcp(http, "tools/call", name="wait", arguments={"kind": "approval"}))["taskId"]
    await parked(http, "approval")
    for reply in ({"action": "accept", "content": {"approved": True}}, {"action": "decline"}):
        for who, path in ((ANN, "/mcp/desk"), (EVE, "/mcp/other"), (EVE, "/mcp")):
            refusal = await mcp(http, "tasks/update", who, path, taskId=task, inputResponses={"q1": reply})
            assert "code" in refusal and (who is EVE or "owner cannot" in refusal["message"])
    answer = message(None, "yes", taskId=task)
    assert "owner cannot" in (await a2a_calls.send(http, answer, ANN))["message"]
    for name, who in itertools.product(("desk", "other"), (EVE, TWIN)):
        assert "code" in await a2a_calls.send(http, answer, who, f"/a2a/{name}")
        assert "code" in await rpc(http, "CancelTask", who, f"/a2a/{name}", id=task)
        assert "code" in await mcp(http, "tasks/cancel", who, f"/mcp/{name}", taskId=task)
    assert (await http.get(f"/tasks/{task}", headers=ANN)).json()["question"]["id"] == "q1"


@pytest.mark.parametrize("kind", ["sleep", "approval"])
async def test_a_typed_rpc_sees_a_wait_out(start, typed_client, kind):
    http = await start(no_tls=True)
    client = await typed_client(http.server, agents()[0])
    calling = client.Wait(client.types.WaitRequest(kind=kind), metadata=[*ANN.items()])
    await end_wait(http, await parked(http, kind), kind)
    assert (await calling).result == "done"


async def test_json_rpc_shows_the_approval_and_refuses_the_owner(start):
    http = await start(no_tls=True)
    async with connect(http.server.addresses.websocket, additional_headers=ANN, proxy=None) as socket:

        async def ask(method, **params):
            await socket.send(json.dumps(mcp_clients.request(method, params)))
            return json.loads(await socket.recv())

        task = (await ask("desk/wait", kind="approval"))["result"]["taskId"]
        await parked(http, "approval")
        assert (await ask("tasks/get", taskId=task))["result"]["question"]["scope"] == "approve"
        refusal = await ask("tasks/answer", taskId=task, question="q1", data=True)
        assert refusal["error"]["data"]["status"] == 403


async def test_a_long_poll_waits_for_another_caller_s_approval(start):
    http = await start()
    await http.post("/desk/wait", json={"kind": "approval"}, headers=ANN)
    task = await parked(http, "approval")
    polling = asyncio.create_task(http.get(f"/tasks/{task}", headers=ANN | {"prefer": f"wait={LONG:.0f}"}))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(polling), 0.2)
    await end_wait(http, task, "approval")
    assert (await polling).json()["status"] == "succeeded"


@pytest.mark.parametrize("kind", ["sleep", "approval"])
async def test_a_webhook_is_told_of_a_parked_task_s_end(start, receiver, kind):
    http = await start(**receiver.settings)
    await http.post("/desk/wait", json={"kind": kind}, headers=ANN | {"webhook": receiver.url})
    task = await parked(http, kind)
    await http.server.__aexit__(None, None, None)
    await end_wait(await start(**receiver.settings), task, kind)
    events = {event["type"]: event["data"] for event in await receiver.all()}
    assert events["task.result"] == "done"
    if kind == "approval":
        assert (events["task.ask"]["scope"], events["task.answered"]["by"]) == ("approve", "meg")


async def test_a_retry_inherits_the_webhook(start, receiver):
    http = await start(**receiver.settings)
    failed = (
        await http.post("/desk/wait", json={"kind": "fail"}, headers=ANN | {"webhook": receiver.url})
    ).json()
    assert (await receiver.all())[-1]["type"] == "task.error"
    retried = (await http.post(f"/tasks/{failed['id']}/retry", headers=ANN)).json()
    await until(lambda: receiver.taken()[-1]["type"] == "task.result")
    assert receiver.taken()[-1]["task"] == retried["id"] != failed["id"]

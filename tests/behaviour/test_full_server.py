"""What still gets through when calls or watchers have taken every place."""

import asyncio

import pytest

from agentserve import Agent, Context, Principal
from agentserve.core.calls import Event
from agentserve.core.limits import SPARE_CONTROLS
from tests.support import a2a_calls, mcp_clients
from tests.support.waiting import until


class Desk:
    def __init__(self):
        self.agent = agent = Agent("sample")
        self.holding = 0
        self.go = asyncio.Event()

        @agent.skill(task=True)
        async def asks(ctx: Context) -> str:
            return await ctx.ask("Well?")

        @agent.skill
        async def hold() -> None:
            self.holding += 1
            await asyncio.Event().wait()

        @agent.skill
        async def add(a: int) -> int:
            return a

        @agent.skill(task=True)
        async def child() -> int:
            await asyncio.sleep(0)
            return 1

        @agent.skill(task=True)
        async def parent(ctx: Context) -> int:
            self.holding += 1
            await self.go.wait()
            submitted = await ctx.submit("add", {"a": 1})
            return await ctx.call("child", {}) + await submitted.result()


@pytest.fixture
def desk():
    return Desk()


def by_name(given):
    return Principal(given.bearer) if given.bearer else None


def as_(name):
    return {"authorization": f"Bearer {name}"}


async def asking(wire, **options):
    """A task that has asked its question."""
    task = (await wire.call("asks", **options))["data"]["id"]

    async def asked():
        found = await wire.result(op="task.get", task=task, **options)
        return found if found.get("question") else None

    return await until(asked)


async def watching(wire, task, **options):
    watch = await wire.open(op="task.watch", task=task["id"], **options)
    assert (await watch.next())["event"] != "error"
    return watch


async def hold(wire, desk, count):
    wanted = desk.holding + count
    for _ in range(count):
        await wire.open("hold")
    await until(lambda: desk.holding == wanted)


async def end_each(wire, answered, cancelled, deleted):
    await wire.result(op="task.answer", task=answered["id"], question=answered["question"]["id"], data="yes")
    assert (await wire.result(op="task.cancel", task=cancelled["id"]))["status"] == "cancelled"
    await wire.result(op="task.delete", task=deleted["id"])


@pytest.mark.parametrize("wire_class", ["http"], indirect=True)
async def test_watches_keep_out_no_answer_and_no_cancel(wire_to, desk, store_url):
    wire = await wire_to(desk.agent, max_calls=16, store=store_url)
    first, second, third = [await asking(wire) for _ in range(3)]
    for _ in range(16):
        await watching(wire, first)
    await wire.result(op="task.answer", task=second["id"], question=second["question"]["id"], data="yes")
    for _ in range(16):
        assert (await wire.problem(op="task.watch", task=first["id"]))["status"] == 503
    assert (await wire.result(op="task.cancel", task=third["id"]))["status"] == "cancelled"


@pytest.mark.raw_frames
async def test_calls_watchers_and_controls_are_counted_apart(wire_to, desk):
    wire = await wire_to(desk.agent, max_calls=8, max_watchers=2)
    watched, *others = [await asking(wire) for _ in range(4)]
    watches = [await watching(wire, watched) for _ in range(2)]
    assert await wire.result("add", {"a": 1}) == 1
    await hold(wire, desk, 8)
    assert "max_calls" in (await wire.problem("add", {"a": 1}))["detail"]
    for op, meta in [("task.watch", None), ("task.get", {"prefer": "wait=5"})]:
        refusal = await wire.problem(op=op, task=watched["id"], meta=meta)
        assert (refusal["status"], refusal["retry_after"]) == (503, 1) and "max_watchers" in refusal["detail"]
    await end_each(wire, *others)
    await wire.result(op="task.cancel", task=watched["id"])
    await asyncio.gather(*(watch.last() for watch in watches))
    await watching(wire, watched)


@pytest.mark.raw_frames
@pytest.mark.two_way
async def test_controls_pass_a_connection_that_is_full_of_watches(wire_to, desk):
    wire = await wire_to(desk.agent, max_connection_calls=2)
    watched, *others = [await asking(wire) for _ in range(4)]
    for _ in range(2):
        await watching(wire, watched)
    waiting = await wire.problem(op="task.get", task=watched["id"], meta={"prefer": "wait=5"})
    assert "max_connection_calls" in waiting["detail"]
    await end_each(wire, *others)


@pytest.mark.parametrize("wire_class", ["unix", "websocket"], indirect=True)
async def test_a_flood_of_controls_pauses_reading(wire_to, desk, declare):
    most = running = 0

    async def slow(call, emit):
        nonlocal most, running
        most = max(most, running := running + 1)
        await desk.go.wait()
        running -= 1
        return Event("result")

    declare("slow", slow, counts_as="control", rate_class="caller")
    wire = await wire_to(desk.agent, max_connection_calls=1)
    await hold(wire, desk, 1)
    flood = [await wire.open(op="slow") for _ in range(2 * SPARE_CONTROLS)]
    await until(lambda: running >= SPARE_CONTROLS)
    desk.go.set()
    assert {(await call.last())["event"] for call in flood} == {"result"}
    assert most == SPARE_CONTROLS


@pytest.mark.parametrize("wire_class", ["unix"], indirect=True)
async def test_one_caller_cannot_keep_every_watcher_from_another(wire_to, desk):
    wire = await wire_to(desk.agent, max_watchers=4, auth=by_name)
    ann, bob = {"meta": as_("ann")}, {"meta": as_("bob")}
    anns, bobs = await asking(wire, **ann), await asking(wire, **bob)
    held = [await watching(wire, anns, **ann) for _ in range(4)]
    assert (await wire.problem(op="task.watch", task=anns["id"], **bob))["status"] == 404
    for displaced in (held[3], held[2]):
        await watching(wire, bobs, **bob)
        assert "max_watchers" in (await displaced.last())["detail"]
    for task, caller in [(anns, ann), (bobs, bob)]:
        assert (await wire.problem(op="task.watch", task=task["id"], **caller))["status"] == 503
    await wire.result(op="task.cancel", task=anns["id"], **ann)
    assert [(await watch.last())["code"] for watch in held[:2]] == ["cancelled"] * 2


@pytest.mark.parametrize("wire_class", ["unix"], indirect=True)
async def test_a_task_takes_no_place_and_needs_none_for_its_children(wire_to, desk, store_url):
    wire = await wire_to(desk.agent, max_calls=8, max_watchers=1, store=store_url)
    await watching(wire, await asking(wire))
    task = (await wire.call("parent"))["data"]["id"]
    await until(lambda: desk.holding)
    await hold(wire, desk, 8)
    desk.go.set()

    async def ended():
        found = await wire.result(op="task.get", task=task)
        return found if found["status"] in ("succeeded", "failed") else None

    assert (await until(ended)).get("result") == 2


@pytest.mark.parametrize("wire_class", ["http"], indirect=True)
async def test_the_bridges_answer_and_cancel_on_a_full_server(wire_to, desk):
    wire = await wire_to(desk.agent, max_calls=12, max_watchers=1, mcp=True, a2a=True)
    http, path = wire.client, "/a2a/sample"
    watched, *tasks = [await asking(wire) for _ in range(6)]
    await watching(wire, watched)
    await hold(wire, desk, 12)

    def mcp(method, task, **params):
        return mcp_clients.send(http, method, {"taskId": task["id"], **params}, offers=mcp_clients.TASKS)

    await mcp("tasks/cancel", tasks[0])
    await mcp(
        "tasks/update", tasks[1], inputResponses={tasks[1]["question"]["id"]: mcp_clients.accept("yes")}
    )
    cancelled = await a2a_calls.rpc(http, "CancelTask", path=path, id=tasks[2]["id"])
    assert cancelled["status"]["state"] == "TASK_STATE_CANCELED"
    answered = await a2a_calls.send(http, a2a_calls.message(None, "yes", taskId=tasks[3]["id"]), path=path)
    assert answered["id"] == tasks[3]["id"]
    streamed = {"message": a2a_calls.message(None, "yes", taskId=tasks[4]["id"])}
    assert tasks[4]["id"] in (await a2a_calls.post(http, "SendStreamingMessage", streamed, path=path)).text
    refused = await a2a_calls.post(http, "SubscribeToTask", {"id": watched["id"]}, path=path)
    assert "max_watchers" in refused.text

    async def settled():
        found = [(await wire.result(op="task.get", task=task["id"]))["status"] for task in tasks]
        return found == ["cancelled", "succeeded", "cancelled", "succeeded", "succeeded"]

    await until(settled)

"""A task's whole life, on every transport and each store."""

import asyncio
import functools
from collections.abc import AsyncIterator

import pytest

from agentserve import Agent, Context, Principal, Problem, skill
from tests.support.waiting import until


class Sample:
    def __init__(self, **options):
        self.agent = agent = Agent("sample", **options)
        self.go = asyncio.Event()
        self.seen = []

        @agent.skill(task=True)
        async def work(n: int, ctx: Context) -> int:
            await ctx.progress(1, 2, "half")
            self.seen.append("started")
            try:
                await self.go.wait()
            finally:
                self.seen.append("ended")
            return n * 2

        @agent.skill(task=True)
        async def pick(ctx: Context) -> int:
            return await ctx.ask("How many?", int)

        @agent.skill
        async def count(n: int) -> AsyncIterator[int]:
            self.seen.append("counted")
            for number in range(n):
                yield number

        @agent.skill
        async def refuse() -> None:
            self.seen.append("refused")
            raise Problem(409, "No.", code="no")


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def wire_to(request, wire_to):
    if request.param == "sqlite":
        return wire_to
    return functools.partial(wire_to, store=request.getfixturevalue(f"{request.param}_store_url"))


async def by_key(meta):
    return Principal(meta["x-api-key"]) if "x-api-key" in meta else None


def op(wire, name, **operands):
    return wire.call(op=f"task.{name}", agent=operands.pop("agent", "sample"), **operands)


async def submit(wire, skill, params=None, **options):
    frame = await wire.call(skill, params, **options)
    assert frame["event"] == "accepted", frame
    return frame["data"]["id"]


async def settled(wire, task):
    return (await op(wire, "get", task=task, meta={"prefer": "wait=20"}))["data"]


async def test_a_task_is_accepted_watched_resumed_and_erased(wire_to):
    sample = Sample()
    wire = await wire_to(sample.agent)
    assert (await wire.problem("work", {"n": "x"}))["code"] == "invalid-input"
    task = await submit(wire, "work", {"n": 2**70})
    watch = await wire.open(op="task.watch", task=task)
    first = [await watch.next() for _ in range(3)]
    assert [(frame["seq"], frame["event"]) for frame in first] == [
        (1, "status"),
        (2, "status"),
        (3, "progress"),
    ]
    shown = (await op(wire, "get", task=task))["data"]
    assert (shown["status"], shown["progress"]["message"], shown["result"]) == ("running", "half", None)
    sample.go.set()
    last = await watch.last()
    assert (last["seq"], last["data"]) == (4, 2**71)
    resumed = await (await wire.open(op="task.watch", task=task, after=2)).rest()
    assert [frame["seq"] for frame in resumed] == [3, 4]
    assert (await op(wire, "cancel", task=task))["code"] == "conflict"
    assert (await op(wire, "delete", task=task))["event"] == "result"
    assert (await op(wire, "get", task=task))["code"] == "task-not-found"


@pytest.mark.parametrize("how", ["cancel", "delete"])
async def test_cancelling_or_erasing_interrupts(wire_to, how):
    sample = Sample()
    wire = await wire_to(sample.agent)
    task = await submit(wire, "work", {"n": 1})
    watch = await wire.open(op="task.watch", task=task)
    await until(lambda: sample.seen)
    assert (await op(wire, how, task=task))["event"] == "result"
    await until(lambda: sample.seen == ["started", "ended"])
    assert (await watch.last())["code"] == {"cancel": "cancelled", "delete": "task-not-found"}[how]


async def test_prefer_wait_gives_the_outcome_if_it_comes_in_time(wire_to):
    wire = await wire_to(Sample().agent)
    prefer = {"prefer": "respond-async, wait=20"}
    frames = await (await wire.open("count", {"n": 2}, meta=prefer)).rest()
    assert [(frame["event"], frame["data"]) for frame in frames] == [
        ("chunk", 0),
        ("chunk", 1),
        ("result", None),
    ]
    assert (await wire.problem("refuse", meta=prefer))["code"] == "no"
    await submit(wire, "work", {"n": 1}, meta={"prefer": "wait=0.05"})


async def test_an_answer_is_checked_and_may_be_repeated(wire_to):
    wire = await wire_to(Sample().agent)
    task = await submit(wire, "pick")
    question = (await settled(wire, task))["question"]
    assert (question["text"], question["schema"]) == ("How many?", {"type": "integer"})
    answer = {"task": task, "question": question["id"]}
    assert (await op(wire, "answer", **answer, data="many"))["code"] == "invalid-input"
    assert (await op(wire, "answer", task=task, question="q9", data=1))["code"] == "conflict"
    for _ in range(2):
        assert (await op(wire, "answer", **answer, data=7))["event"] == "result"
    assert (await op(wire, "answer", **answer, data=8))["code"] == "conflict"
    assert (await settled(wire, task))["result"] == 7


async def test_a_watch_resumed_after_any_event_has_exactly_the_rest(wire_to):
    wire = await wire_to(Sample().agent)
    task = await submit(wire, "pick")
    asking = await settled(wire, task)
    points = range(asking["seq"] + 1)
    live = [await wire.open(op="task.watch", task=task, after=after) for after in points]
    await op(wire, "answer", task=task, question=asking["question"]["id"], data=7)

    async def seen(watch):
        return [(frame["seq"], frame["event"]) for frame in await watch.rest()]

    whole = list(enumerate(["status", "status", "ask", "answered", "status", "result"], 1))
    assert [await seen(watch) for watch in live] == [whole[after:] for after in points]
    for after in range(len(whole)):
        assert await seen(await wire.open(op="task.watch", task=task, after=after)) == whole[after:]


async def test_only_the_owner_sees_a_task(wire_to):
    wire = await wire_to(Sample(auth=by_key).agent)
    ann, bob = {"x-api-key": "ann"}, {"x-api-key": "bob"}
    tasks = [await submit(wire, "work", {"n": n}, meta=ann) for n in range(3)]
    for name in ("get", "watch", "cancel", "delete"):
        assert (await op(wire, name, task=tasks[0], meta=bob))["code"] == "task-not-found"
    assert (await op(wire, "answer", task=tasks[0], question="q1", data=1, meta=bob))["status"] == 404
    assert (await op(wire, "get", task=tasks[0]))["status"] == 401
    assert (await op(wire, "list"))["status"] == 401
    assert (await op(wire, "list", meta=bob))["data"].items() >= {"tasks": [], "next": None}.items()
    first = (await op(wire, "list", limit=2, meta=ann))["data"]
    second = (await op(wire, "list", limit=2, cursor=first["next"], meta=ann))["data"]
    assert [task["id"] for task in first["tasks"] + second["tasks"]] == tasks[::-1]
    assert second["next"] is None
    assert (await op(wire, "list", status="failed", meta=ann))["data"]["tasks"] == []


async def test_a_repeated_key_gets_the_first_outcome(wire_to):
    sample = Sample(auth=by_key)
    wire = await wire_to(sample.agent)
    bare = {"x-api-key": "ann", "idempotency-key": "k1"}
    for meta in (bare, bare | {"idempotency-key": '"k1"'}):
        frames = await (await wire.open("count", {"n": 2}, meta=meta)).rest()
        assert [frame["data"] for frame in frames] == [0, 1, None]
        assert (await wire.problem("refuse", meta=meta))["code"] == "no"
    assert sample.seen == ["counted", "refused"]
    assert (await wire.problem("count", {"n": 3}, meta=bare))["code"] == "idempotency-mismatch"
    tasks = await asyncio.gather(*(submit(wire, "work", {"n": 1}, meta=bare) for _ in range(3)))
    assert len(set(tasks)) == 1
    assert (await wire.problem("work", {"n": 2}, meta=bare))["status"] == 422
    assert await submit(wire, "work", {"n": 1}, meta=bare | {"x-api-key": "bob"}) != tasks[0]


async def test_a_task_keeps_the_media_types_of_its_request(web, store_url):
    @skill(task=True, resume=True, content_types={"accepts": ["text/csv"], "produces": ["text/html"]})
    async def render(table: str, ctx: Context) -> str:
        return f"{table} {ctx.content_type} {ctx.reply_type}"

    http = await web(Agent("sample", skills=[render]), store=store_url)
    headers = {"content-type": "text/csv", "accept": "text/html", "prefer": "wait=20"}
    reply = await http.post("/sample/render", content="a,b", headers=headers)
    assert (reply.text, reply.headers["content-type"][:9]) == ("a,b text/csv text/html", "text/html")

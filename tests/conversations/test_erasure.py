"""`caller.erase`, on every store."""

import asyncio
import json

import pytest
import redis

from agentserve import Agent, Context, Conversation, Principal, Problem, skill
from agentserve.conversations import erasure
from agentserve.core.principals import owner_of
from agentserve.tasks import lifecycle
from agentserve.tasks.record import Change, Task, new_task_id
from tests.conversations.conftest import ALICE
from tests.support.postgres_server import execute
from tests.support.waiting import until
from tests.support.wires.http import http_client

KINDS = ("task", "conversation", "memory", "schedule")
APP = """
from collections.abc import AsyncIterator
from agentserve import Agent, Context, Conversation, Message, Principal

async def by_name(meta):
    return meta.bearer and Principal(meta.bearer)

app = Agent("app", auth=by_name)

@app.skill
async def chat(message: Message, talk: Conversation, ctx: Context) -> AsyncIterator[str]:
    mark = message.text.partition("-")[0]
    talk.state["said"] = f"{mark}-state"
    await ctx.memory.set(f"{mark}-memorykey", f"{mark}-memoryvalue")
    yield f"{mark}-reply " * 2000

@app.skill(task=True, resume=True, signals={"note": str}, schedulable=True)
async def flow(text: str, ctx: Context) -> None:
    mark = text.partition("-")[0]
    await ctx.step("first", lambda: f"{mark}-step")
    await ctx.call("child", {"text": f"{mark}-child"})
    await ctx.wait_for("note")
    await ctx.ask(f"{mark}-question")
    await ctx.ask("And then?")

@app.skill(task=True)
async def child(text: str) -> str:
    return text

@app.skill
async def echo(text: str) -> str:
    return f"{text}-keyed"
"""
PLACES = "message reply state memorykey memoryvalue params step child signal question answer label schedule"
PLACES = [*PLACES.split(), "conversation", "keyed", "context", "a2a"]


def contents(store_url, folder):
    if store_url.startswith("postgres"):
        url, _, schema = store_url.partition("?schema=")
        tables = execute(url, f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'")
        return repr([execute(url, f"TABLE {schema}.{table}") for (table,) in tables]).encode()
    if store_url.startswith("sqlite"):
        return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    with redis.Redis.from_url(store_url) as client:
        reads = {
            b"string": client.get,
            b"hash": client.hgetall,
            b"set": client.smembers,
            b"zset": lambda key: client.zrange(key, 0, -1),
            b"list": lambda key: client.lrange(key, 0, -1),
            b"stream": client.xrange,
            b"none": lambda key: None,
        }
        return repr([(key, reads[client.type(key)](key)) for key in client.scan_iter()]).encode()


async def leave_text(web, who, mark):
    """Returns the task that still waits."""

    async def send(path, body=None, method="POST", **headers):
        headers = {name.replace("_", "-"): text for name, text in headers.items()}
        reply = await web.request(
            method, path, json=body, headers=headers | {"authorization": f"Bearer {who}"}
        )
        assert reply.is_success, reply.text
        return None if path == "/app/chat" else reply.json()

    async def question(text):
        async def is_open():
            return ((await send(task, method="GET"))["question"] or {}).get("text") == text

        await until(is_open, timeout=60)
        return (await send(task, method="GET"))["question"]["id"]

    await send("/app/chat", {"message": f"{mark}-message"}, x_conversation_id=f"{mark}-conversation")
    await send("/app/echo", {"text": mark}, idempotency_key="direct")
    timing = {"agent": "app", "skill": "flow", "every": 3600, "params": {"text": f"{mark}-schedule"}}
    await send("/-/schedules", timing, idempotency_key="schedule")
    params, label = {"text": f"{mark}-params"}, f"session.id={mark}-label"
    task = f"/tasks/{(await send('/app/flow', params, baggage=label, idempotency_key='task'))['id']}"
    await send(f"{task}/signal", {"name": "note", "data": f"{mark}-signal"})
    await send(f"{task}/answer", {"question": await question(f"{mark}-question"), "data": f"{mark}-answer"})
    await question("And then?")
    message = {"messageId": f"{mark}-a2a", "contextId": f"{mark}-context", "role": "ROLE_USER"}
    message |= {"parts": [{"data": {"text": "hi"}}], "metadata": {"skill": "child"}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    assert "result" in (reply := await send("/a2a/app", request, a2a_version="1.0")), reply
    return task


async def test_a_search_of_the_store_finds_none_of_the_callers_text(run, stack, tmp_path, store_url):
    (tmp_path / "app.py").write_text(APP)
    folder = tmp_path / "state"
    flags = ["--no-tls", "--no-grpc", "--no-unix", "--mqtt", "off", "--grace", 0.1, "--a2a", "--audit"]
    flags += ["--state-dir", folder, *([] if store_url.startswith("sqlite") else ["--store", store_url])]
    servers = [run("app", *flags) for _ in range(2)]
    one, two = [await stack.enter_async_context(http_client(server.ready())) for server in servers]
    ann, bob = ({"authorization": f"Bearer {who}"} for who in ("ann", "bob"))
    _, bobs = await asyncio.gather(leave_text(one, "ann", "QUINCE"), leave_text(two, "bob", "MEDLAR"))

    def found(mark):
        stored = contents(store_url, folder)
        return [place for place in PLACES if f"{mark}-{place}".encode() in stored]

    async def bobs_view():
        paths = ["/tasks", f"{bobs}/steps", "/-/schedules"]
        return [(await two.get(path, headers=bob)).json() for path in paths]

    before = await bobs_view()
    assert found("QUINCE") == PLACES
    assert (await two.delete("/-/me")).status_code == 401
    for _ in range(2):
        assert (await two.delete("/-/me", headers=ann)).status_code == 204
        assert b"QUINCE" not in contents(store_url, folder)
    assert (found("MEDLAR"), await bobs_view()) == (PLACES, before)
    await leave_text(one, "ann", "SORB")  # it begins afresh, with the same keys

    def audited():
        lines = [
            json.loads(line) for path in folder.glob("audit/*") for line in path.read_text().splitlines()
        ]
        return [(line.get("subject"), line["outcome"]) for line in lines if line["op"] == "caller.erase"]

    await until(lambda: audited() == [(None, "refused"), *[("ann", "succeeded")] * 2])
    assert b"QUINCE" not in contents(store_url, folder)


async def left(store):
    """The kinds of record that callers have."""
    kinds = [record.kind for kind in KINDS async for record in store.scan(kind)]
    return kinds + ["key" async for record in store.scan("value") if record.id.startswith("idempotency:")]


@skill(schedulable=True)
async def note(text: str, talk: Conversation, ctx: Context) -> str:
    await ctx.memory.set("note", text)
    return text


async def plain(text: str = "") -> str:
    return text


async def test_work_that_was_running_on_another_replica_stores_nothing_more(talker):
    began, go, refusals = asyncio.Semaphore(0), asyncio.Event(), []

    async def store_more(ctx):
        for use in (
            lambda: ctx.memory.set("late", "text"),
            lambda: ctx.submit("plain", {"text": "text"}),
            lambda: ctx.call("plain", {"text": "text"}, idempotency_key="late"),
            lambda: ctx.call("quiet"),
        ):
            with pytest.raises(Problem) as refusal:
                await use()
            refusals.append(refusal.value.code)

    async def quiet(talk: Conversation) -> None: ...

    async def direct(ctx: Context) -> str:
        began.release()
        await go.wait()
        await store_more(ctx)
        return "text"

    async def turn(talk: Conversation) -> None:
        began.release()
        await go.wait()

    @skill(task=True)
    async def stubborn(ctx: Context) -> None:
        try:
            began.release()
            await asyncio.Event().wait()
        finally:
            await go.wait()
            await store_more(ctx)

    skills = [direct, turn, stubborn, quiet, plain, note]
    ann, replica = await talker(*skills), await talker(*skills, timeout=6)
    calls = [ann.call("direct", idempotency_key="k", conversation="d"), ann.call("turn", conversation="e")]
    calls = asyncio.gather(*calls, return_exceptions=True)
    await ann.submit("stubborn")
    for _ in range(3):
        await began.acquire()
    await replica.client.erase_me("shop", principal=ALICE)
    go.set()
    result, stopped = await calls
    await until(lambda: len(refusals) == 8)
    assert (result, stopped.code, set(refusals)) == ("text", "conflict", {"gone"})
    assert await left((await ann.runtime()).store) == []
    assert await ann.call("note", {"text": "new"}) == "new"


async def test_a_parked_task_cleans_up_with_a_child_and_its_retry_and_children_go(talker):
    done = []

    @skill(task=True)
    async def release() -> None:
        done.append("released")

    @skill(task=True, resume=True)
    async def sleeper(ctx: Context) -> None:
        await ctx.sleep(10**6)

    @skill(task=True, resume=True)
    async def buy(ctx: Context, talk: Conversation) -> None:
        try:
            await ctx.call("sleeper")
        except Problem:
            done.append("saw its child end")
        finally:
            await ctx.call("release")

    @skill(task=True, resume=True)
    async def fail() -> None:
        raise Problem(409, "No.")

    ann = await talker(buy, sleeper, release, fail)
    await ann.parked(await ann.submit("buy"))
    await ann.submit("buy")  # it waits for its turn
    with pytest.raises(Problem):
        await (failed := await ann.submit("fail")).result()
    await failed.retry()
    await ann.client.erase_me("shop", principal=ALICE)
    assert (done, await left((await ann.runtime()).store)) == (["released"], [])


async def test_running_tasks_make_room_for_clean_up_and_queued_ones_never_begin(talker):
    done = []

    @skill(task=True, resume=True)
    async def asking(ctx: Context) -> None:
        try:
            await ctx.ask("Well?")
        finally:
            await ctx.step("undo", done.append, "undone")

    @skill(task=True, resume=True)
    async def busy(ctx: Context, ask: bool = False) -> None:
        if ask:
            await ctx.ask("Now?")
        done.append("began")
        await asyncio.Event().wait()

    ann = await talker(asking, busy, task_concurrency=1)
    await ann.parked(oldest := await ann.submit("busy", {"ask": True}))
    await ann.parked(await ann.submit("asking"))
    await oldest.answer("yes")
    await until(lambda: done)
    await ann.submit("busy")
    await ann.client.erase_me("shop", principal=ALICE)
    assert done == ["began", "undone"]


async def test_only_what_the_caller_is_proven_to_own_also_without_scopes_or_features(talker):
    def staff(meta):
        return {"staff": Principal("ann", ["use"]), "demoted": Principal("ann")}.get(meta.bearer)

    def partners(meta):
        return Principal("ann") if meta.bearer == "partner" else None

    began, go = asyncio.Event(), asyncio.Event()

    async def slow(ctx: Context) -> None:
        began.set()
        await go.wait()
        await ctx.memory.set("late", 1)

    def as_(who):
        return {"principal": None, "meta": {"authorization": f"Bearer {who}"}}

    def agents(*skills):
        desk = Agent("desk", skills=skills, auth=staff, scopes=["use"])
        return [desk, Agent("club", skills=[*skills, slow], auth=partners)]

    first = await talker(plain, others=agents(note))
    client, store = first.client, (await first.runtime()).store
    for agent, who in [("desk", "staff"), ("club", "partner")]:
        await (await client.submit(f"{agent}/note", {"text": who}, idempotency_key="k", **as_(who))).result()
        await client.create_schedule(f"{agent}/note", {"text": who}, every=3600, **as_(who))
    running = asyncio.create_task(client.call("club/slow", **as_("partner")))
    await began.wait()
    later = await talker(plain, others=agents(skill(id="note")(plain)))
    assert not {"conversations", "schedules"} & (await later.runtime()).services.keys()
    await later.client.erase_me("desk", **as_("demoted"))
    go.set()
    await running
    assert await left(store) == [*KINDS, "key", "key"]  # the client gives a schedule one
    assert len([task async for task in client.tasks("club", **as_("partner"))]) == 1
    await later.client.erase_me("club", **as_("partner"))
    assert await left(store) == []
    with pytest.raises(Problem, match="401"):
        await later.client.erase_me("shop")


async def test_ten_thousand_tasks_and_a_timeout_halfway(talker, monkeypatch):
    ann = await talker(plain, timeout=600)
    store = (await ann.runtime()).store

    def write():
        task = Task(
            new_task_id(), "shop", "1.0.0", "plain", 0, 0, owner_of(ALICE), status="succeeded", revision=1
        )
        return Change(task, entries={lifecycle.PARAMETERS: b"{}"}).writes()[0]

    for _ in range(20):
        await store.write(*(write() for _ in range(500)))

    async def run_out_after_one_batch(self, kind, ids, erase=erasure.Erasure._erase):
        await erase(self, kind, ids)
        if ids:
            raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(erasure.Erasure, "_erase", run_out_after_one_batch)
        with pytest.raises(Problem, match=r"504.*again") as cut_off:
            await ann.client.erase_me("shop", principal=ALICE)
    assert 0 < cut_off.value.extensions["erased"]["tasks"] == 10_000 - len(await left(store))
    await ann.client.erase_me("shop", principal=ALICE)
    assert await left(store) == []


async def test_the_local_user_erases_what_anonymous_calls_stored(serve):
    server = await serve(Agent("shop", skills=[note]), local_operator=True, no_tls=True)
    store, params = server.runtime.store, {"text": "hi"}
    await store.setdefault("secret", b"kept")
    async with http_client(server) as web:
        await web.post("/shop/note", json=params, headers={"prefer": "respond-async, wait=60"})
        await web.post("/shop/note", json=params, headers={"idempotency-key": "k"})
        await web.post(
            "/-/schedules", json={"agent": "shop", "skill": "note", "every": 3600, "params": params}
        )
        assert set(await left(store)) == {*KINDS, "key"}
        assert (await web.delete("/-/me")).status_code == 204
    assert (await left(store), await store.setdefault("secret", b"new")) == ([], b"kept")


async def test_anonymous_callers_cannot_erase_each_other(serve):
    async with http_client(await serve(Agent("shop", skills=[note]), no_tls=True)) as web:
        assert "not one person" in (await web.delete("/-/me")).json()["detail"]


@pytest.mark.raw_frames
async def test_on_every_transport(wire_to):
    wire = await wire_to(
        Agent("sample", skills=[note]), auth=lambda meta: meta.bearer and Principal(meta.bearer)
    )
    await wire.result("note", {"text": "hi"}, meta=(ann := {"authorization": "Bearer ann"}))
    assert await left(wire.server.runtime.store) == ["conversation", "memory"]
    assert await wire.result(op="caller.erase", meta=ann) is None
    assert await left(wire.server.runtime.store) == []

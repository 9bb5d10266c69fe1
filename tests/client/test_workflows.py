"""Signals, approvals, retries, schedules and listings through the clients, on every binding."""

import asyncio
import tempfile
from datetime import UTC, datetime, timedelta

import pytest

from agentserve import Agent, AgentNotFound, Context, Problem
from agentserve.client.connectors import multiplexer
from agentserve.tasks.operations import TaskOperations
from agentserve.tasks.schedules.operations import ScheduleOperations
from agentserve.testing import TestClient
from tests.support.fixtures.client import address_of
from tests.support.refunds import CALLERS, shop
from tests.support.relay import Relay
from tests.support.waiting import until


async def listed(items):
    return [item async for item in items]


@pytest.fixture
def relay_for(stack, monkeypatch):
    async def start(client, uri):
        endpoint = (await client.resolve(uri)).endpoints[0]
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        return await Relay().start(endpoint, stack, monkeypatch, folder)

    return start


async def test_what_is_repeated_after_a_lost_reply_acts_once(client_to, relay_for, monkeypatch):
    lost = []

    def losing_every_other_reply(handler):
        async def handle(self, call, emit):
            reply = await handler(self, call, emit)
            lost.append((call.op, call.meta.get("idempotency-key")))
            if len(lost) % 2:
                relay.cut()
            return reply

        return handle

    for owner, name in [
        (TaskOperations, "signal"),
        (TaskOperations, "retry"),
        (ScheduleOperations, "create"),
    ]:
        monkeypatch.setattr(owner, name, losing_every_other_reply(getattr(owner, name)))
    client, uri = await client_to(shop(), token="ann")
    relay = await relay_for(client, uri)

    task = await client.submit(f"{uri}/collect", idempotency_key="the submit's")
    for note in ("one", "two"):
        assert (await task.signal("note", note))["id"] == task.id
    assert await client.task(uri, task.id, token="bank").signal("paid", 5) is None
    assert await task.result() == ["one", "two", 5]

    failed = await client.submit(f"{uri}/buy")
    with pytest.raises(Problem, match="internal"):
        await failed.result()
    again = await failed.retry()
    assert (await again.result(), again.id != failed.id) == (2, True)

    made = await client.create_schedule(f"{uri}/digest?top=3", every=timedelta(hours=1))
    assert (made["params"], made["every"]) == ({"top": 3}, 3600)
    assert await listed(client.schedules(uri)) == [made] == [await client.get_schedule(uri, made["id"])]
    await client.delete_schedule(uri, made["id"])
    assert await listed(client.schedules(uri)) == []
    keys = {key for _, key in lost}
    assert lost[::2] == lost[1::2] and len(keys) == 5 and not keys & {None, "the submit's"}


async def test_an_owner_waits_unasked_for_an_approver(client_to):
    client, uri = await client_to(shop(), token="ann")
    told, asked, tasks = [], [], []
    options = {"on_ask": asked.append, "on_approval": told.append, "on_task": tasks.append}
    waiting = [asyncio.create_task(client.call(f"{uri}/refund", **options))]
    await until(lambda: told)
    waiting += [asyncio.create_task(client.task(uri, tasks[0]).result())]
    waiting += [asyncio.create_task(client.call(f"{uri}/delegate"))]

    async def both():
        return len(found := await listed(client.questions(uri, token="meg"))) == 2 and found

    for question in await until(both):
        task = client.task(uri, question["task"], token="meg")
        assert await task.answer({"approved": True, "note": "Fine."}) is None
        with pytest.raises(Problem, match="task-not-found"):
            await task.answer(True)
    assert await asyncio.gather(*waiting) == [[True, "Fine."]] * 3
    assert (asked, [(each.text, each.scope) for each in told]) == ([], [("Refund?", "refunds:approve")])


async def test_following_outlasts_a_quiet_wait(client_to, relay_for, binding, monkeypatch):
    """More often than a call is retried, a proxy cuts the watch or a broker's timeout ends it."""
    watches, watch, agent = set(), TaskOperations.watch, Agent("sample")

    async def noted(self, call, emit):
        async def emitting(event):
            await emit(event)
            watches.add(call.request_id)

        return await watch(self, call, emitting)

    @agent.skill(task=True, resume=True, signals={"wake": str})
    async def nap(ctx: Context) -> str:
        return await ctx.wait_for("wake")

    monkeypatch.setattr(TaskOperations, "watch", noted)
    monkeypatch.setattr(
        "agentserve.client.calls.invocation._BACKOFF", type("", (), {"delay": lambda n: 0.02})
    )
    client, uri = await client_to(agent)
    relay = await relay_for(client, uri)
    task = await client.submit(uri)
    with monkeypatch.context() as patch:
        patch.setattr(multiplexer, "_WATCH_SECONDS", 0.3)
        result = asyncio.create_task(task.result())

        def has_watched_often():
            if binding != "mqtt" and len(watches) > len(cuts):
                cuts.append(relay.cut())
            return len(watches) > 4 or result.done()

        cuts = []
        await until(has_watched_often)
    await task.signal("wake", "awake")
    assert await result == "awake"


@pytest.mark.parametrize("binding", ["https", "wss"])
@pytest.mark.parametrize("tenant", [None, "acme"])
async def test_a_private_agent_is_reached_by_those_who_cannot_list_it(
    serve, make_client, binding, tenant, monkeypatch
):
    for name, caller in CALLERS.items():
        monkeypatch.setitem(CALLERS, name, type(caller)(name, caller.scopes, tenant=tenant))
    server = await serve(shop(private=True, tenant=tenant), no_grpc=True)
    client = await make_client(server, token="ann", transport=binding)
    uri = address_of(server, f"tenants/{tenant}/sample" if tenant else "sample")
    refund, collect = [await client.submit(f"{uri}/{skill}") for skill in ("refund", "collect")]
    with pytest.raises(AgentNotFound):
        await client.resolve(uri, token="meg")
    await until(lambda: listed(client.questions(uri, token="meg")))
    assert await client.task(uri, refund.id, token="meg").answer(False) is None
    assert await refund.result() == [False, None]
    assert await client.task(uri, collect.id, token="bank").signal("paid", 1) is None
    assert len(await listed(client.tasks(uri, owner="*", token="olga"))) == 2
    assert (await client.task(uri, collect.id, token="olga").cancel())["status"] == "cancelled"
    with pytest.raises(AgentNotFound):
        await client.task(uri, refund.id, token="bank").get()
    with pytest.raises(AgentNotFound):
        await listed(client.tasks(f"{uri}-misspelt"))


async def test_lists_are_paged_and_an_ignored_filter_is_an_error(scripted, make_client):
    agent, client = await scripted(), await make_client()
    task = client.task(agent.uri, "1")
    for member, read in {
        "steps": task.steps,
        "questions": lambda: listed(client.questions(agent.uri)),
        "schedules": lambda: listed(client.schedules(agent.uri)),
        "tasks": lambda: listed(client.tasks(agent.uri, status="failed")),
    }.items():
        agent.replies = [
            (200, {}, {member: items, "next": to}) for items, to in [([1], "a"), ([], "b"), ([2], None)]
        ]
        assert await read() == [1, 2]
        assert "cursor=b" in agent.calls[-1]["line"] or b'"cursor":"b"' in agent.calls[-1]["body"]
    for said, ignored in [({}, "owner or since"), ({"filters": ["owner"]}, "since")]:
        agent.replies = [(200, {}, {"tasks": [1], "next": None, **said})]
        with pytest.raises(Problem, match=f"cannot filter tasks by {ignored},"):
            await anext(client.tasks(agent.uri, owner="*", since=datetime.now(UTC)))


def test_blocking_code_has_every_operation():
    with TestClient(shop(), token="ann") as client:
        began = datetime.now(UTC) - timedelta(seconds=1)
        task = client.submit("collect")
        for note, key in [("one", "k"), ("one", "k"), ("two", None)]:
            task.signal("note", note, idempotency_key=key)
        client.task("sample", task.id, token="bank").signal("paid", 1)
        assert task.result() == ["one", "two", 1]

        failed = client.submit("buy")
        with pytest.raises(Problem):
            failed.result()
        assert [(step["name"], step["status"]) for step in failed.steps()] == [
            ("hold", "succeeded"),
            ("charge", "failed"),
        ]
        assert client.task("sample", failed.id, token="olga").retry("hold").result() == 2
        assert len([*client.tasks("buy", owner="ann", since=began, token="olga")]) == 2
        assert [*client.tasks("sample", until=began), *client.tasks("sample", parent=task.id)] == []

        def approve(question):
            (waiting,) = client.questions("sample", token="meg")
            handle = client.task("sample", waiting["task"], token="meg")
            assert handle.question()["id"] == question.id
            handle.answer(True)

        assert client.call("refund", on_approval=approve) == [True, None]

        made = client.create_schedule("digest", {"top": 4}, at=began + timedelta(days=1))
        daily = client.create_schedule("digest", cron="0 7 * * *", tz="Europe/Berlin", overlap="allow")
        assert (daily["tz"], daily["overlap"]) == ("Europe/Berlin", "allow")
        client.delete_schedule("sample", daily["id"])
        client.advance(timedelta(days=1))
        assert client.task("sample", client.get_schedule("sample", made["id"])["task"]).result() == 4
        assert [each["id"] for each in client.schedules("sample", owner="*", token="olga")] == [made["id"]]
        with pytest.raises(Problem, match="exactly one of cron, every and at"):
            client.create_schedule("digest")


async def test_grpc_s_own_port_needs_no_descriptor(serve, make_client):
    server = await serve(shop(private=True))
    client = await make_client(server, token="ann")
    task = await client.submit(f"{address_of(server)}/collect")
    direct = f"agent+{server.addresses.grpc}/sample"
    assert await client.task(direct, task.id, token="bank").signal("paid", 1) is None


async def test_an_approver_s_question_is_found_beyond_the_first_page():
    async with TestClient(shop(), token="ann") as client:
        oldest, *_ = [await client.submit("refund") for _ in range(60)]

        async def all_ask():
            return len(await listed(client.questions("sample", token="meg"))) == 60

        await until(all_ask)
        await client.task("sample", oldest.id, token="meg").answer(True)
        assert await oldest.result() == [True, None]

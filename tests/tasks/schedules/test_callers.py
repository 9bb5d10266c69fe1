"""Schedules that callers make. On every store."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from agentserve import Agent, APIKeys, Context, Principal, Problem, Schedule, skill
from agentserve.core.calls import Call, discard
from agentserve.core.principals import LOCAL_USER, OPERATE
from agentserve.core.values import jsontext
from agentserve.security.auth import api_keys
from agentserve.tasks.schedules.record import KIND
from tests.support.waiting import until

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
HOURLY = {"skill": "remind", "every": 3600, "overlap": "allow"}


def desk(version="1.0.0", **options):
    @skill(**{"schedulable": True} | options)
    async def remind(ctx: Context, text: str = "") -> str | None:
        return ctx.principal and ctx.principal.subject

    async def plain() -> None: ...

    return Agent("desk", skills=[remind, plain], version=version)


def later(server, wait):
    return (datetime.fromtimestamp(server.now(), UTC) + wait).isoformat()


async def ids(server, caller="ann", **filters):
    return [one["id"] for one in (await server.run("list", caller, **filters))["schedules"]]


async def test_its_tasks_are_its_owners_and_it_is_missing_for_anyone_else(site):
    server = await site(desk())
    made = await server.run("create", **HOURLY, params={"text": "tea"})
    await server.restart()
    await server.advance(2 * HOUR)
    listed = server.client.tasks("desk", labels={"schedule": made["id"]}, principal="ann")
    [latest, _] = [task["id"] async for task in listed]
    assert await server.client.task("desk", latest, principal="ann").result() == "ann"
    assert (await server.run("get", schedule=made["id"]))["task"] == latest
    assert (await ids(server), await ids(server, "bob"), await ids(server, skill="plain")) == (
        [made["id"]],
        [],
        [],
    )
    for verb in ("get", "delete"):
        for caller in ("bob", Principal("ann", tenant="other"), None):
            with pytest.raises(Problem, match="404"):
                await server.run(verb, caller, schedule=made["id"])
    assert await server.run("delete", schedule=made["id"]) is None
    await server.advance(DAY)
    assert len(await server.tasks()) == 2
    assert [record async for record in server.runtime.store.scan(KIND)] == []


async def test_it_tells_how_its_last_run_went(site):
    @skill(schedulable=True, schedule=Schedule(every=HOUR, params={"fails": True}))
    async def remind(fails: bool = False) -> None:
        if fails:
            raise Problem(409, "No tea.")

    server, operator = await site(Agent("desk", skills=[remind])), Principal("olga", [OPERATE])
    made = await server.run("create", **HOURLY)
    assert made["last"] is None
    before = time.time()
    await server.advance(HOUR)

    async def statuses():
        listed = (await server.run("list", operator, owner="*"))["schedules"]
        return {one["declared"]: one["last"]["status"] for one in listed}

    async def have_ended():
        return await statuses() == {True: "failed", False: "succeeded"}

    await until(have_ended)
    shown = await server.run("get", schedule=made["id"])
    assert before - 0.001 <= datetime.fromisoformat(shown["last"]["time"]).timestamp() <= time.time()
    assert (await server.run("create", **HOURLY))["last"] == shown["last"]
    await server.client.task("desk", shown["task"], principal="ann").delete()
    await server.restart()
    assert (await server.run("get", schedule=made["id"]))["last"] == shown["last"] | {"status": None}


async def test_an_operator_may_find_it_by_its_owner_and_delete_it(site):
    server = await site(desk())
    made, operator = await server.run("create", **HOURLY), Principal("olga", [OPERATE])
    assert (await ids(server, operator), await ids(server, operator, owner="*")) == ([], [made["id"]])
    found = [await ids(server, operator, owner=owner) for owner in ("ann", "bob")]
    assert (found, await ids(server, owner="ann")) == ([[made["id"]], []], [made["id"]])
    with pytest.raises(Problem, match="Only an operator"):
        await ids(server, "bob", owner="ann")
    await server.run("delete", operator, schedule=made["id"])
    assert await ids(server) == []


async def test_once_its_skill_is_gone_another_agents_operator_has_no_say(site):
    def staff(meta):
        return {"ann": Principal("ann"), "olga": Principal("olga", [OPERATE])}.get(meta.bearer)

    def partners(meta):
        return Principal("pat", [OPERATE]) if meta.bearer == "pat" else None

    async def plain() -> None: ...

    def run(server, verb, who, **operands):
        return server.run(verb, None, {"authorization": f"Bearer {who}"}, agent="desk", **operands)

    first = await site(desk(auth=staff))
    made = await run(first, "create", "ann", **HOURLY)
    await first.stop()
    rest = Agent("desk", skills=[skill(schedulable=True)(plain)], auth=staff)
    shared = await site([rest, Agent("shop", skills=[plain], auth=partners)])
    for verb in ("get", "delete"):
        with pytest.raises(Problem, match="404"):
            await run(shared, verb, "pat", schedule=made["id"])
    assert (await run(shared, "list", "pat", owner="*"))["schedules"] == []
    await run(await site(rest), "delete", "olga", schedule=made["id"])


async def test_what_is_refused_names_its_cause(site):
    server = await site(desk(), min_schedule_interval=600)
    for operands, cause in [
        ({}, "400.*exactly one of"),
        ({"cron": "0 0 * * *", "every": 3600}, "400.*not cron and every"),
        ({"cron": "0 25 * * *"}, "400.*bad hour"),
        ({"cron": "0 0 */20 * MON#2"}, "400.*never fires"),
        ({"cron": "0 0 * * *", "tz": "../zoneinfo/UTC"}, "400.*no time zone"),
        ({"cron": "0 0 * * *", "timezone": "Asia/Tokyo"}, "400.*timezone"),
        ({"cron": "0,55 * * * *"}, "400.*twice in 300 s.*min_schedule_interval"),
        ({"every": 599}, "400.*min_schedule_interval"),
        ({"every": -1}, "400.*not negative"),
        ({"every": 1e300}, "400.*100 years"),
        ({"at": "2090-01-01T00:00:00"}, "400.*needs a time zone"),
        ({"at": "2020-01-01T00:00:00Z"}, "400.*in the past"),
        ({"at": "9999-12-31T23:59:59-12:00"}, "400.*year 9999"),
        ({"at": "soon"}, "400.*/at"),
        ({"every": 3600, "params": {"text": 1}}, "400.*/text"),
        ({"every": 3600, "params": {"text": "x" * 70_000}}, "413.*65536"),
        ({"every": 3600, "skill": "plain"}, "403.*schedulable=True"),
        ({"every": 3600, "skill": "remnd"}, "404.*Did you mean"),
        ({"every": 3600, "caller": None}, "403.*Anonymous"),
    ]:
        with pytest.raises(Problem, match=cause):
            await server.run("create", **{"skill": "remind"} | operands)
    assert await ids(server) == []


async def test_it_lapses_unless_it_is_renewed_but_an_at_may_be_later(site):
    server = await site(desk())
    weekly = {**HOURLY, "every": 7 * 24 * 3600}
    await server.run("create", "bob", **weekly)
    await server.run("create", "cy", skill="remind", at=later(server, 90 * DAY))
    await server.run("create", **weekly, params={"text": "a"})
    await server.advance(20 * DAY)
    [before] = (await server.run("list"))["schedules"]
    renewed = await server.run("create", **weekly, params={"text": "a"})
    assert renewed["expires"] > before["expires"] and renewed | {"expires": before["expires"]} == before
    await server.advance(11 * DAY)
    assert [len(await ids(server, name)) for name in ("ann", "bob", "cy")] == [1, 0, 1]
    await server.advance(100 * DAY)
    owners = [task.principal["subject"] for task in await server.tasks()]
    assert [owners.count(name) for name in ("ann", "bob", "cy")] == [7, 4, 1]
    assert [record async for record in server.runtime.store.scan(KIND)] == []


async def test_one_that_lapsed_during_downtime_does_not_fire(site):
    server = await site(desk())
    await server.run("create", **HOURLY)
    await server.restart(downtime=31 * DAY)
    assert await server.tasks() == []


async def test_the_cap_holds_across_servers_and_a_spent_schedule_gives_way(site):
    servers = [await site(desk(), max_schedules_per_caller=3) for _ in range(2)]
    server = servers[0]
    await server.run("create", skill="remind", at=later(server, HOUR))
    tries = [servers[n % 2].run("create", skill="remind", every=90_000 + n) for n in range(10)]
    refused = [
        one for one in await asyncio.gather(*tries, return_exceptions=True) if isinstance(one, Problem)
    ]
    assert [(one.status, "max_schedules_per_caller" in one.detail) for one in refused] == [(409, True)] * 8
    await server.run("create", "bob", **HOURLY)
    await server.advance(2 * HOUR)
    await server.run("create", **HOURLY)
    await server.run("create", **HOURLY)  # a renewal takes no place
    assert [one["at"] for one in (await server.run("list"))["schedules"]] == [None] * 3


async def test_many_are_listed_in_pages_and_each_fires_once(site):
    server = await site(desk(), max_schedules_per_caller=250)
    at = later(server, HOUR)
    made = [await server.run("create", skill="remind", at=at, params={"text": str(n)}) for n in range(210)]
    expected, listed, cursor = sorted(one["id"] for one in made), [], None
    while not listed or cursor:
        page = await server.run("list", limit=105, cursor=cursor)
        listed, cursor = listed + [one["id"] for one in page["schedules"]], page["next"]
    assert sorted(listed) == expected
    await server.advance(HOUR)
    assert sorted(task.labels["schedule"] for task in await server.tasks()) == expected


async def test_an_idempotency_key(site):
    server = await site(desk())

    async def create(caller, operands):
        call = Call(None, None, jsontext.dumps(operands), {"idempotency-key": "k1"}, "test")
        call.op, call.principal = "schedule.create", Principal(caller)
        return (await server.runtime.dispatcher.dispatch(call, discard)).value

    once = {"skill": "remind", "at": later(server, HOUR)}
    made = await create("ann", once)
    await server.advance(2 * HOUR)
    assert (await create("ann", once))["id"] == made["id"]
    assert (await create("ann", HOURLY))["code"] == "idempotency-mismatch"
    assert (await create("bob", HOURLY))["every"] == 3600
    await server.run("delete", schedule=made["id"])
    assert (await create("ann", once))["code"] == "gone"


async def test_a_firing_counts_against_its_owners_rate_limit(site):
    server = await site(desk(rate_limit="2/day"))
    made = await server.run("create", **HOURLY)
    await server.client.call("remind", principal="ann")
    await server.advance(3 * HOUR)
    assert len(await server.tasks()) == 1
    assert (await server.run("get", schedule=made["id"]))["skipped"]["code"] == "rate-limited"


async def test_a_firing_waits_for_room_in_the_queue(site):
    gate = asyncio.Event()

    @skill(task=True, schedulable=True)
    async def remind() -> None:
        await gate.wait()

    server = await site(Agent("desk", skills=[remind]), task_concurrency=1, max_queued_per_caller=1)
    first = await server.client.submit("remind", principal="ann")
    await until(lambda: first.id in server.runtime.tasks.worker.attempts)
    second = await server.client.submit("remind", principal="ann")
    made = await server.run("create", skill="remind", at=later(server, HOUR))
    server.runtime.dispatcher.skip(3600)
    await server.runtime.services["schedules"].sweep()
    assert await server.run("get", schedule=made["id"]) == made
    gate.set()
    await second.result()
    await server.advance(120)
    assert len(await server.tasks()) == 3


async def test_it_follows_its_api_key(site, tmp_path, monkeypatch):
    monkeypatch.setattr(api_keys, "CHECK_FILE_EVERY", 0)
    path = tmp_path / "keys.json"

    def issue(**keys):
        entries = [{"subject": "ann", "sha256": api_keys.digest(key), **more} for key, more in keys.items()]
        (tmp_path / "new").write_bytes(api_keys.file_content([api_keys.KeyEntry(**one) for one in entries]))
        (tmp_path / "new").replace(path)

    async def after_an_hour():
        await server.advance(HOUR)
        shown = await server.run("get", None, {"x-api-key": "spare"}, schedule=made["id"])
        return len(await server.tasks()), shown["skipped"] and shown["skipped"]["code"]

    good = {"scopes": ["remind"]}
    issue(first=good, spare={})
    server = await site(desk(scopes=["remind"]), api_keys=path)
    with pytest.raises(Problem, match=r"403.*lacks the scope"):
        await server.run("create", None, {"x-api-key": "spare"}, **HOURLY)
    made = await server.run("create", None, {"x-api-key": "first"}, **HOURLY)
    assert await after_an_hour() == (1, None)
    issue(first={}, spare={})
    assert await after_an_hour() == (1, "forbidden")
    issue(first=good | {"expires": "2020-01-01"}, spare={})
    assert await after_an_hour() == (1, "unauthenticated")
    issue(spare=good)
    assert await after_an_hour() == (1, "unauthenticated")
    await server.run("create", None, {"x-api-key": "spare"}, **HOURLY)
    assert await after_an_hour() == (2, None)
    path.write_text("{")
    await server.advance(HOUR + timedelta(seconds=5))
    assert len(await server.tasks()) == 2
    issue(spare=good)
    await server.advance(120)
    assert len(await server.tasks()) == 3


async def test_a_key_that_is_taken_out_of_the_code_is_revoked_too(site):
    before = await site(desk(), auth=APIKeys({"first": "ann"}))
    await before.run("create", None, {"authorization": "Bearer first"}, **HOURLY)
    await before.stop()
    after = await site(desk(), auth=APIKeys({"second": "ann"}))
    await after.advance(2 * HOUR)
    assert await after.tasks() == []


async def test_no_token_is_stored(site):
    async def careless(meta):
        return Principal("ann", claims={"token": meta.bearer, "plan": "gold"})

    server = await site(desk(), auth=careless)
    await server.run("create", None, {"authorization": "Bearer s3cret"}, **HOURLY)
    await server.advance(HOUR)
    [record], [task] = [record async for record in server.runtime.store.scan(KIND)], await server.tasks()
    assert b"s3cret" not in record.body + task.encode() and task.principal["claims"]["plan"] == "gold"


async def test_the_tasks_of_the_local_user_are_anonymous(site):
    server = await site(desk())
    await server.run("create", LOCAL_USER, **HOURLY)
    await server.advance(HOUR)
    [task] = await server.tasks()
    assert (task.owner, await server.client.task("desk", task.id).result()) == ("", None)


async def test_it_stays_with_its_major_version_and_servers_without_that_leave_it_alone(site):
    first = await site([desk(), desk("2.0.0")])
    await first.run("create", meta={"x-agent-version": "1"}, **HOURLY)
    await first.stop()
    await (await site(desk("2.0.0"))).advance(DAY)
    heir = await site([desk("1.1.0"), desk("2.0.0")])
    await heir.advance(HOUR)
    assert [task.version for task in await heir.tasks()] == ["1.1.0"]

"""Schedules in a skill's code: through daylight saving, downtime, refusals and deploys. On every store."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from agentserve import Agent, APIKeys, Context, Principal, Problem, Schedule, SyncContext, skill
from agentserve.core.principals import OPERATE, RESERVED_ISSUER
from agentserve.storage.contract import StoreError
from tests.support.waiting import until

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
OPERATOR = Principal("olga", [OPERATE])


def news(*schedules, version="1.0.0", **options):
    @skill(schedule=list(schedules), **options)
    async def digest(top: int = 0) -> int:
        return top

    return Agent("news", skills=[digest], version=version)


def hourly(top=0, hours=1):
    return Schedule(every=hours * HOUR, params={"top": top}, overlap="allow")


async def stored(server):
    return (await server.run("list", OPERATOR, owner="*"))["schedules"]


@pytest.mark.parametrize(
    ("tz", "cron", "eve", "expected"),
    [
        ("Europe/Berlin", "30 2 * * *", "2036-03-28", "29 02:30+0100, 30 03:00+0200, 31 02:30+0200"),
        ("Europe/Berlin", "30 2 * * *", "2036-10-24", "25 02:30+0200, 26 02:30+0200, 27 02:30+0100"),
        ("Australia/Lord_Howe", "15 2 * * *", "2036-10-03", "04 02:15+1030, 05 02:30+1100, 06 02:15+1100"),
        ("Australia/Lord_Howe", "45 1 * * *", "2036-04-04", "05 01:45+1100, 06 01:45+1100, 07 01:45+1030"),
    ],
)
async def test_a_daily_schedule_fires_once_a_day_when_the_clocks_change(site, tz, cron, eve, expected):
    server = await site(news(Schedule(cron=cron, tz=tz, overlap="allow")))
    await server.resume_at(f"{eve}T06:00Z")
    await server.advance(3 * DAY)
    _missed, *dues = await server.dues()
    assert ", ".join(f"{due.astimezone(ZoneInfo(tz)):%d %H:%M%z}" for due in dues) == expected


@pytest.mark.parametrize("eve", ["2036-03-29", "2036-10-25"])
async def test_a_quarter_hourly_schedule_keeps_its_pace_when_the_clocks_change(site, eve):
    server = await site(news(Schedule(cron="*/15 * * * *", tz="Europe/Berlin", overlap="allow")))
    await server.resume_at(f"{eve}T23:31Z")
    await server.advance(3 * HOUR)
    dues = [due for due in await server.dues() if due.year == 2036]
    assert [later - earlier for earlier, later in pairwise(dues)] == [HOUR / 4] * 11


async def test_a_day_of_downtime_makes_one_firing_and_moves_no_other(site):
    server = await site(news(hourly()))
    await server.advance(0)
    assert await server.dues() == []
    await server.advance(2.5 * HOUR)
    await server.restart(downtime=DAY)
    await server.advance(HOUR)
    first, *_ = dues = await server.dues()
    assert [round((due - first) / HOUR, 5) for due in dues] == [0, 1, 2, 26]


async def test_an_at_runs_once_however_late_and_whatever_is_deployed(site):
    past = datetime(2020, 1, 1, tzinfo=UTC)
    for schedule in (Schedule(at=past), Schedule(at=past, params={"top": 1}), hourly(), Schedule(at=past)):
        server = await site(news(schedule))
        await server.advance(60)
        assert await server.dues() == [past]
        assert len(await stored(server)) == 1
        await server.stop()


async def test_it_runs_as_the_reserved_principal_and_direct_calls_stay_guarded(site):
    seen = []

    @skill(scopes=["write"], schedule=Schedule(every=HOUR))
    def report(ctx: SyncContext) -> None:
        seen.append((ctx.principal, ctx.transport))

    server = await site(
        Agent("news", skills=[report], tenant="acme", scopes=["read"]), auth=APIKeys({"k": "k"})
    )
    await server.advance(HOUR)
    await until(lambda: seen)
    expected = Principal("schedule", ["read", "write"], issuer=RESERVED_ISSUER, tenant="acme")
    assert seen == [(expected, "schedule")]
    with pytest.raises(Problem, match="401"):
        await server.client.call("report")


async def test_only_an_operator_of_its_tenant_sees_it_and_nobody_deletes_it(site):
    server = await site(news(hourly(5)))
    await server.advance(HOUR)
    [schedule], [task] = await stored(server), await server.tasks()
    assert (schedule["declared"], schedule["params"], schedule["task"]) == (True, {"top": 5}, task.id)
    assert task.labels["schedule"] == schedule["id"]
    assert await server.run("get", OPERATOR, schedule=schedule["id"]) == schedule
    foreign = Principal("olga", [OPERATE], tenant="other")
    assert (await server.run("list", foreign, owner="*"))["schedules"] == []
    for caller, verb, status in [("schedule", "get", 404), (foreign, "get", 404), (OPERATOR, "delete", 409)]:
        with pytest.raises(Problem, match=str(status)):
            await server.run(verb, caller, schedule=schedule["id"])
    with pytest.raises(Problem, match=r"403.*agentserve:operate"):
        await server.run("list", owner="*")


@pytest.mark.parametrize(("overlap", "made"), [("skip", 1), ("allow", 3)])
async def test_overlap(site, overlap, made, caplog):
    @skill(task=True, resume=True, schedule=Schedule(every=HOUR, overlap=overlap))
    async def slow(ctx: Context) -> str:
        return await ctx.ask("Go on?", timeout=2.5 * HOUR)

    server = await site(Agent("news", skills=[slow]))
    await server.advance(3.2 * HOUR)
    assert len(await server.tasks()) == made
    assert ((await stored(server))[0]["skipped"] or {}).get("code") == {"skip": "overlap"}.get(overlap)
    assert caplog.text.count("news/slow skipped a firing") == (overlap == "skip")
    await server.client.task("news", (await server.tasks())[0].id, principal=_owner()).cancel()
    await server.advance(HOUR)
    assert len(await server.tasks()) == made + 1
    assert (await stored(server))[0]["skipped"] is None


def _owner():
    return Principal("schedule", issuer=RESERVED_ISSUER)


@pytest.mark.parametrize("written", [False, True], ids=["lost", "in-doubt"])
async def test_a_firing_that_meets_an_outage_makes_one_task(site, written):
    server = await site(news(hourly()))
    store, failures = server.runtime.store, [StoreError("away")] * (1 if written else 3)
    write = store.write

    async def failing(*writes):
        if len(writes) == 1 or not failures:
            return await write(*writes)
        if written:
            await write(*writes)
        raise failures.pop()

    store.write = failing
    await server.advance(1.5 * HOUR)
    assert (len(await server.tasks()), failures) == (1, [])


async def test_a_server_that_stalls_past_its_claim_makes_no_second_task(site):
    stalled, other = await site(news(hourly())), await site(news(hourly()))
    store, reached, resumed = stalled.runtime.store, asyncio.Event(), asyncio.Event()
    write = store.write

    async def stalling(*writes):
        if len(writes) > 1:
            reached.set()
            await resumed.wait()
        return await write(*writes)

    store.write = stalling
    advancing = asyncio.create_task(stalled.advance(HOUR))
    await reached.wait()
    await other.advance(1.5 * HOUR)
    assert len(await other.tasks()) == 1
    resumed.set()
    await advancing
    assert len(await other.tasks()) == 1


async def test_replicas_that_lose_a_firing_use_none_of_its_rate_limit(site, tmp_path):
    agent = news(hourly(), rate_limit="3/day")
    servers = [await site(agent, state_dir=tmp_path / "shared") for _ in range(3)]
    for _ in range(3):
        for server in servers:
            server.runtime.dispatcher.skip(3600)
        await asyncio.gather(*(server.advance(0) for server in servers))
    assert len(await servers[0].tasks()) == 3


async def test_the_latest_version_that_has_the_skill_decides(site):
    @skill(schedule=hourly(7))
    async def legacy(top: int) -> None: ...

    first = news(hourly(1))
    first.skill(legacy)
    server = await site([first, news(hourly(2), version="2.0.0"), news(hourly(3), version="3.0.0-rc.1")])
    await server.advance(HOUR)
    made = zip(await server.tasks(), await server.params(), strict=True)
    assert sorted((task.version, params["top"]) for task, params in made) == [("1.0.0", 7), ("2.0.0", 2)]


async def together(duration, *servers):
    for server in servers:
        await server.advance(duration)


async def renew(*servers):
    for server in servers:
        await server.runtime.services["schedules"]._declarations.renew()


async def test_a_deploy_takes_over_and_a_rollback_takes_back(site):
    old = await site(news(hourly(1), hourly(10, hours=1.25)))
    new = await site(news(hourly(2)))
    await old.restart()
    await renew(new, old)
    await together(2.1 * HOUR, old, new)
    assert await old.params() == [{"top": 2}] * 2
    await new.stop()
    await renew(old)
    await old.advance(1.3 * HOUR)
    assert (await old.params())[2:] == [{"top": 1}, {"top": 10}]


async def test_new_parameters_neither_lose_a_firing_nor_repeat_one(site):
    old = await site(news(hourly(1)))
    await old.advance(1.5 * HOUR)
    await old.stop()
    new = await site(news(hourly(2)))
    await new.advance(2.2 * HOUR)
    first, second = await new.dues()
    assert (await new.params(), round((second - first) / HOUR, 5)) == ([{"top": 1}, {"top": 2}], 1)


async def test_a_removed_declaration_is_fired_by_nobody(site):
    await (await site(news(hourly()))).stop()
    server = await site(news(schedulable=True))
    await server.advance(DAY)
    assert await server.tasks() == []

"""When a schedule fires, and which declarations stop start-up."""

import subprocess
import sys
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from agentserve import Agent, DefinitionError, Schedule, Server, skill
from agentserve.core.definition.schedules import Timing

BERLIN, LORD_HOWE, SANTIAGO = "Europe/Berlin", "Australia/Lord_Howe", "America/Santiago"


def firings_on(day, cron, tz):
    zone, timing = ZoneInfo(tz), Timing.of(cron, None, None, tz)
    moment, found = datetime.fromisoformat(day).replace(tzinfo=zone).timestamp() - 3 * 3600, []
    while (local := datetime.fromtimestamp(moment := timing.after(moment, 0), zone)).isoformat() < day + "U":
        found += [local] if local.isoformat().startswith(day) else []
    return found


@pytest.mark.parametrize(
    ("tz", "day", "cron", "expected"),
    [
        (BERLIN, "2024-03-31", "30 2 * * *", "03:00+0200"),
        (BERLIN, "2024-10-27", "30 2 * * *", "02:30+0200"),
        (BERLIN, "2024-03-31", "*/15 2 * * *", "03:00+0200"),
        (BERLIN, "2024-10-27", "*/30 2 * * *", "02:00+0200 02:30+0200"),
        (BERLIN, "2024-03-31", "0 1-4 * * *", "01:00+0100 03:00+0200 04:00+0200"),
        (BERLIN, "2024-10-27", "0 1-3 * * *", "01:00+0200 02:00+0200 03:00+0100"),
        (LORD_HOWE, "2024-10-06", "15 2 * * *", "02:30+1100"),
        (LORD_HOWE, "2024-04-07", "45 1 * * *", "01:45+1100"),
        (SANTIAGO, "2024-09-08", "0 0 * * SUN", "01:00-0300"),
        (SANTIAGO, "2024-04-06", "30 23 * * *", "23:30-0300"),
    ],
)
def test_a_time_that_is_skipped_or_repeated_fires_once(tz, day, cron, expected):
    assert " ".join(f"{local:%H:%M%z}" for local in firings_on(day, cron, tz)) == expected


@pytest.mark.parametrize("day", ["2024-03-31", "2024-10-27"])
def test_a_line_for_every_other_hour_names_times_of_day(day):
    assert len(firings_on(day, "0 */2 * * *", BERLIN)) == 12


@pytest.mark.parametrize(
    ("tz", "day", "minutes", "count"),
    [
        (BERLIN, "2024-03-31", 60, 23),
        (BERLIN, "2024-10-27", 60, 25),
        (BERLIN, "2024-03-31", 15, 92),
        (BERLIN, "2024-10-27", 15, 100),
        (LORD_HOWE, "2024-10-06", 15, 94),
        (LORD_HOWE, "2024-04-07", 15, 98),
        (SANTIAGO, "2024-09-08", 60, 23),
        (SANTIAGO, "2024-04-06", 60, 25),
    ],
)
def test_a_line_for_every_hour_keeps_its_pace(tz, day, minutes, count):
    moments = [local.timestamp() for local in firings_on(day, f"*/{minutes} * * * *", tz)]
    assert (len(moments), {b - a for a, b in pairwise(moments)}) == (count, {minutes * 60})


def test_a_start_in_the_repeated_hour_does_not_fire_its_time_again():
    second_pass = datetime(2024, 10, 27, 1, 10, tzinfo=UTC).timestamp()
    following = Timing.of("30 2 * * *", None, None, BERLIN).first(second_pass)
    assert following == datetime(2024, 10, 28, 1, 30, tzinfo=UTC).timestamp()


def test_every_neither_drifts_nor_repeats_through_rounding():
    timing, origin = Timing.of(None, 0.1, None, "UTC"), 1_800_000_000.123
    moment = origin
    for _ in range(10_000):
        moment = timing.after(moment, origin)
    assert moment == origin + 10_000 * 0.1


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        (Schedule(), "exactly one of cron, every and at, not none"),
        (Schedule(cron="* * * * *", every=5), "not cron and every"),
        (Schedule(cron="61 * * * *"), "bad minute"),
        (Schedule(cron="@daily"), "five fields"),
        (Schedule(cron="* * * * * *"), "five fields"),
        (Schedule(cron="0 0 30 2 *"), "bad day-of-month"),
        (Schedule(cron="0 0 */20 * MON#2"), "never fires"),
        *(
            (Schedule(cron="0 0 * * *", tz=name), "no time zone")
            for name in ("Mars/Base", "Europe", "../UTC", "/etc/localtime", "localtime", "zone.tab", "", None)
        ),
        (Schedule(every=0), "every is from"),
        (Schedule(every=float("nan")), "every is a number of seconds"),
        (Schedule(every="5m"), "every is a number of seconds"),
        (Schedule(at=datetime(2040, 1, 1)), "needs a time zone"),
        (Schedule(at="2040-01-01T00:00Z"), "at is a datetime"),
        (Schedule(every=5, overlap="queue"), "overlap is"),
        (Schedule(every=5, params={"top": "many"}), "do not fit.*/top"),
        (Schedule(every=5, params={"tip": 1}), "Did you mean 'top'"),
        (Schedule(every=5, params=[1]), "by name"),
        (Schedule(every=5, params={"top": object()}), "not valid"),
        ([Schedule(every=timedelta(days=1)), "0 7 * * *"], "takes a Schedule"),
    ],
)
def test_a_mistake_stops_start_up_and_names_the_skill(schedule, cause):
    @skill(schedule=schedule)
    async def digest(top: int = 1) -> None: ...

    with pytest.raises(DefinitionError, match=f"Skill 'digest' of agent 'news': .*{cause}"):
        Server(Agent("news", skills=[digest]))


def test_a_skill_that_reads_a_stream_cannot_be_scheduled():
    @skill(schedulable=True)
    async def count(lines: AsyncIterator[str]) -> None: ...

    with pytest.raises(DefinitionError, match="'lines' is an input stream"):
        Server(Agent("news", skills=[count]))


_IMPORTS = """
import sys, agentserve, agentserve.testing
def show(**options):
    with agentserve.testing.TestClient(agentserve.skill(lambda: 1, id="one", **options)):
        print(any("schedules" in name for name in sys.modules), "cronsim" in sys.modules)
show()
show(schedule=agentserve.Schedule(every=60))
show(schedule=agentserve.Schedule(cron="0 7 * * *"))
"""


def test_only_what_is_used_is_imported():
    printed = subprocess.check_output([sys.executable, "-c", _IMPORTS], text=True)
    assert printed.splitlines() == ["False False", "True False", "True True"]

"""Short forms of benchmarks/faults.py."""

import pytest

from tests.support.faults import Fleet, Note, Report, judge_runs, judge_task, storm, takeover

pytestmark = pytest.mark.slow


async def test_kills_lose_nothing_and_repeat_nothing(tmp_path, store_url):
    async with Fleet(tmp_path, 2, store_url) as fleet:
        report = await storm(fleet, tasks=40, waves=2, seed=7)
    assert not report.faults
    assert [report.counts[skill] for skill in ("resumable", "once", "parent")] == [40, 8, 8]
    assert report.counts["restarts"], "no kill cut off a task"


async def test_a_rolling_deploy_fails_nothing_and_cuts_nothing_off(tmp_path, store_url):
    async with Fleet(tmp_path, 2, store_url, lease=15) as fleet:
        report = await storm(fleet, tasks=20, waves=2, seed=7, fault="deploy")
    assert not report.faults
    assert report.counts["of a new skill"] == 10


async def test_a_poison_task_fails_alone(tmp_path, store_url):
    async with Fleet(tmp_path, 2, store_url, attempts=2) as fleet:
        report = await storm(fleet, tasks=20, waves=1, seed=7, fault="poison", patience=120)
    assert not report.faults
    assert report.counts["servers killed by poison"] in (2, 3)


@pytest.mark.parametrize("kind", ["redis", "postgres"])
async def test_three_replicas_outlive_a_restart_of_the_store_and_the_loss_of_one(tmp_path, request, kind):
    database = request.getfixturevalue(f"{kind}_server")
    async with Fleet(tmp_path, 3, database.url) as fleet:
        report = await storm(fleet, tasks=30, waves=1, seed=7, fault="outage", database=database)
        assert not report.faults
        assert report.counts["resumable"] == 30
        (tmp_path / "runs.log").write_text("")
        assert len(await takeover(fleet, 6)) >= 2


def test_the_judge_sees_each_kind_of_fault():
    report = Report()
    done = {"status": "succeeded", "result": 3, "error": None}
    log = [{"seq": 1, "event": "status"}, {"seq": 2, "event": "result"}]
    judge_task(report, "resumable", 0, done, log)
    assert not report.faults
    judge_task(report, "resumable", 1, None, [])
    judge_task(report, "resumable", 2, {"status": "running"}, [])
    judge_task(report, "once", 3, done, log[1:])
    judge_task(report, "once", 4, done, log)
    runs = [("began", 1, "a"), ("finished", 1, "-"), ("began", 1, "a"), ("began", 2, "a"), ("began", 2, "b")]
    runs += [("once", 3, "-")] * 2
    judge_runs(report, [Note(1, 0, what, number, 0, key) for what, number, key in runs])
    assert set(report.faults) == {
        "lost",
        "stuck",
        "gap in the event log",
        "wrong outcome",
        "finished step run again",
        "step_key changed",
        "step_key shared",
        "ran twice though not resumable",
    }

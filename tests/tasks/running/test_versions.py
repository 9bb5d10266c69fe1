"""Servers with different code on one store, as during a rolling deploy. Runs on every store."""

import asyncio
import subprocess
import sys

import pytest
from pydantic import BaseModel

from agentserve import Context, skill
from tests.support.waiting import until


class OldOptions(BaseModel):
    pass


class NewOptions(BaseModel):
    loud: bool = False


def old_skills():
    async def greet(name: str) -> str:
        return "old"

    async def sing(options: OldOptions) -> str:
        return "old"

    return [skill(task=True)(each) for each in (greet, sing)]


def new_skills(gate):
    async def greet(name: str, loud: bool = False) -> str:
        await gate.wait()
        return "new"

    async def sing(options: NewOptions) -> str:
        return await greet("")

    async def wave(name: str) -> str:
        return await greet(name)

    return [skill(task=True)(each) for each in (greet, sing, wave)]


async def outcomes(node, tasks):
    found = [await node.settled(task) for task in tasks]
    return [task["result"] or (task["error"] or {}).get("code") for task in found]


async def has_passed_over(node, count):
    """It has seen the tasks queued, and has been up long enough to fail them."""
    await until(lambda: node.engine.scheduler.backlog.total == count and node.engine.builds.is_settled)
    assert await outcomes(node, [await node.submit("greet", name="")]) == ["old"]


@pytest.fixture(autouse=True)
def quick_to_settle(monkeypatch):
    monkeypatch.setattr("agentserve.tasks.running.builds._STARTING_SECONDS", 0.05)


@pytest.mark.parametrize("version", ["1.1.0", "1.0.0"])
async def test_tasks_that_need_the_new_code_get_it(node, version):
    gate = asyncio.Event()
    old, new = await node(*old_skills()), await node(*new_skills(gate), version=version, task_concurrency=1)
    tasks = []
    for _ in range(12):
        tasks += [await new.submit("wave", name="a"), await new.submit("greet", name="a", loud=True)]
    tasks.append(await new.submit("sing", options={"loud": True}))  # the old code would take it, and be quiet
    await has_passed_over(old, 24)
    gate.set()
    assert await outcomes(old, tasks) == ["new"] * 25


async def test_the_new_code_helps_with_what_fits_it_and_leaves_the_rest(node):
    gate = asyncio.Event()
    gate.set()
    old = await node(*old_skills())
    old.engine.scheduler.stopped = True
    fits, stays = await old.submit("greet", name="a"), await old.submit("sing", options={})

    @skill(task=True)
    async def sing(options: NewOptions, key: str) -> str:
        return "new"

    new = await node(new_skills(gate)[0], sing, version="1.1.0")
    assert await outcomes(new, [fits]) == ["new"]

    async def declined():
        return (await new.engine.repository.load(stays)).declined

    await until(declined)
    old.engine.scheduler.stopped = False
    assert await outcomes(new, [stays]) == ["old"]


async def queued_for_new_code(node, **settings):
    old, new = (
        await node(*old_skills(), **settings),
        await node(*new_skills(None), version="1.1.0", **settings),
    )
    new.engine.scheduler.stopped = True
    calls = [("wave", {}), ("greet", {"loud": True}), ("greet", {})]
    return old, new, [await new.submit(name, name="a", **more) for name, more in calls]


async def test_tasks_wait_for_new_code_that_is_only_restarting(node):
    old, new, tasks = await queued_for_new_code(node, lease=600)
    await new.stop()
    assert await outcomes(old, tasks[2:]) == ["old"]
    await has_passed_over(old, 2)
    (gate := asyncio.Event()).set()
    await node(*new_skills(gate), version="1.1.0")
    assert await outcomes(old, tasks[:2]) == ["new", "new"]


@pytest.mark.parametrize("end", ["drains", "dies"])
async def test_tasks_fail_once_no_server_is_left_for_them(node, end):
    old, new, tasks = await queued_for_new_code(node, lease=0.5)
    await (new.stop() if end == "drains" else new.cut_off())
    assert await outcomes(old, tasks) == ["gone", "conflict", "old"]


async def test_a_third_version_gets_its_try_before_a_task_fails(node):
    (gate := asyncio.Event()).set()
    third = await node(*new_skills(gate), version="1.0.5", lease=600)
    third.engine.scheduler.stopped = True
    old, new, tasks = await queued_for_new_code(node, lease=0.5)
    await new.stop()
    assert await outcomes(old, tasks[2:]) == ["old"]
    await until(lambda: old.engine.builds.others(()) == {third.engine.builds.own})
    await has_passed_over(old, 2)
    third.engine.scheduler.stopped = False
    assert await outcomes(old, tasks[:2]) == ["new", "new"]


async def test_a_task_whose_records_do_not_fit_the_new_code_goes_back_to_the_old(node):
    ran = []

    def paying(price):
        @skill(task=True, resume=True)
        async def pay(ctx: Context) -> str:
            ran.append(price.__name__)
            return f"{await ctx.step('price', price)} {await ctx.ask('Pay?')}"

        return pay

    async def number() -> int:
        return 5

    async def model() -> NewOptions:
        raise AssertionError("a finished step was run again")

    old = await node(paying(number), park_after=0.01)
    task = await old.submit("pay")
    await until(lambda: old.parked(task))
    old.engine.scheduler.stopped = True
    new = await node(paying(model), version="1.1.0")
    await new.send("task.answer", task=task, question="q1", data="yes")
    await until(lambda: "model" in ran and not new.engine.worker.attempts)
    old.engine.scheduler.stopped = False
    assert await outcomes(new, [task]) == ["5 yes"]
    assert ran == ["number", "model", "number"]


def test_a_build_follows_the_apps_own_files_and_nothing_else(tmp_path):
    app = "import rules\nfrom agentserve import Agent\ndef f(tags: set[str] = {'a', 'b', 'c'}) -> int: return rules.N"
    show = "from agentserve.core.definition.catalog import Catalog; import app; from agentserve.tasks.running.builds"
    show += " import build_of; print(build_of(Catalog(app.Agent('a', skills=[app.f]))))"

    def build(name, rules):
        (folder := tmp_path / name).mkdir()
        (folder / "app.py").write_text(app)
        (folder / "rules.py").write_text(rules)
        return subprocess.check_output([sys.executable, "-c", show], cwd=folder)

    assert build("one", "N = 1") == build("elsewhere", "N = 1") != build("changed", "N = 2")

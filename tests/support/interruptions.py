"""Runs a workflow with an interruption at each point, and compares each run with a straight one.

Many runs share a server, so a drain or a crash is dealt to one task: by the call that shutdown makes,
or by taking its lease away in the write after which its process is to be dead.
"""

import asyncio
import contextlib
import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from agentserve import Problem
from agentserve.tasks import lifecycle
from agentserve.tasks.workflow.records import PREFIX, StepRecord
from agentserve.testing import TestClient
from tests.support.waiting import until
from tests.support.workflows import PAUSE, World, workflow_agent

GRACE = 0.5
AT_ONCE = 12


class Plan(NamedTuple):
    how: str = "straight"  # or park, drain, crash (once its write is stored) or lose (the write with it)
    point: int = 0  # the record, or for a crash the write, to be interrupted at
    pause: str | None = None
    cancel: bool = False  # instead of answering at the pause


class Run:
    def __init__(self, plan, workflow):
        self.plan = plan
        self.world = World(workflow, plan.pause)
        self.records = self.writes = 0
        self.settled = set()  # the records that the store holds
        self.cut = None  # the records that were being made when it was cut off
        self.interrupted = self.begun_late = False
        self.drained = None
        self.undone = []  # effects of steps that were cut off before they were recorded

    def cut_off(self):
        self.world.cut_off, self.world.cut_off_at = self.journal, self.journal.attempt.repository.clock.now()
        self.cut, self.interrupted = {entry.record.name for entry in self.journal.open}, True

    def forget_unrecorded(self):
        """The one exception to the rule: these steps run again, so their first effects are taken back."""
        lost, effects = self.cut - self.settled, self.world.effects
        self.undone += [each for each in effects if each.record in lost]
        effects[:] = [each for each in effects if each.record not in lost]


class Bench:
    def __init__(self, stack, **settings):
        self._stack, self._settings = stack, {"task_attempts": 5, **settings}
        self._worlds, self._runs = {}, {}
        self._names = map(str, itertools.count())
        self._room = asyncio.Semaphore(AT_ONCE)

    async def start(self):
        self.client = await self._stack.enter_async_context(
            TestClient(workflow_agent(self._worlds), **self._settings)
        )
        self.tasks = (await self.client._host.runtime()).tasks
        self.tasks.worker.inspectors.append(self._inspect)
        self._write, self.tasks.repository._save = self.tasks.repository._save, self._write_or_crash
        return self

    async def check(self, workflow, blocking, ways=("park", "drain", "crash", "lose", "cancel")):
        """Returns how many runs of each kind were interrupted. Raises AssertionError for one that differs."""
        straight = await self._run(Plan(), workflow, blocking)
        assert "internal" not in str(straight.outcome), f"it fails even straight through: {workflow}"
        points = {"drain": straight.records, "crash": straight.writes, "lose": straight.writes}
        plans = [Plan(how, point + 1) for how, count in points.items() for point in range(count)]
        plans += [Plan("park", pause=path) for path in straight.world.paths]
        work = [self._compare(straight, plan, workflow, blocking) for plan in plans if plan.how in ways]
        if "cancel" in ways:
            alone = [path for path, lane in straight.world.paths.items() if not lane]
            work += [self._compare_cancels(path, workflow, blocking) for path in alone[::2]]
        work = [asyncio.ensure_future(each) for each in work]
        try:
            return Counter(await asyncio.gather(*work))
        finally:
            for each in work:
                each.cancel()

    async def _compare(self, straight, plan, workflow, blocking):
        run = await self._run(plan, workflow, blocking)
        where = f"{plan} of {workflow}"
        ours, theirs = by_lane(run.world.effects), by_lane(straight.world.effects)
        others = [
            (ours.get(lane), theirs.get(lane)) for lane in ours | theirs if ours.get(lane) != theirs.get(lane)
        ]
        assert not others, f"effects differ, as in {others[:1]}: {where}"
        assert run.outcome == straight.outcome, f"results differ: {where}"
        assert by_lane(run.chunks) == by_lane(straight.chunks), f"chunks differ: {where}"
        assert run.questions == straight.questions, f"questions differ: {where}"
        assert run.cut is not None or not run.restarted, f"restarted with no crash: {where}"
        assert not run.begun_late, f"a step began during a drain: {where}"
        keys = defaultdict(set)
        for effect in run.world.effects:
            keys[effect.what].add(effect.key)
        assert all(effect.key in keys[effect.what] for effect in run.undone), f"step_key changed: {where}"
        assert shares(run.world.effects) == shares(straight.world.effects), f"step_keys differ: {where}"
        return ("cancel" if plan.cancel else plan.how) if run.interrupted else "none"

    async def _compare_cancels(self, path, workflow, blocking):
        """A task that is cancelled while it is parked cleans up as one does that is cancelled in memory."""
        live = await self._run(Plan(pause=path, cancel=True), workflow, blocking)
        return await self._compare(live, Plan("park", pause=path, cancel=True), workflow, blocking)

    async def _run(self, plan, workflow, blocking):
        async with self._room:
            name, run = next(self._names), Run(plan, workflow)
            self._runs[name], self._worlds[name] = run, run.world
            skill = "blocking_flow" if blocking else "flow"
            task = await self.client.submit(skill, {"run": name}, meta={"x-request-id": name})
            async with asyncio.timeout(60):
                await self._follow(run, task)
                await until(lambda: self._has_unwound(task.id))
            return run

    async def _follow(self, run, task):
        run.chunks, run.questions, run.restarted = [], Counter(), False
        async with contextlib.aclosing(task.watch()) as log:
            async for kind, data, _ in log:
                if kind == "chunk":
                    run.chunks.append(data)
                elif kind == "restarted":
                    run.chunks, run.restarted = [], True
                elif kind == "ask" and data["text"] == PAUSE:
                    if run.plan.how == "park":
                        await until(lambda: self._park(run, task.id))
                    await (task.cancel() if run.plan.cancel else task.answer("", data["id"]))
                elif kind == "ask":
                    run.questions[text := data["text"].partition(" #")[0]] += 1
                    await task.answer(f"{text}: {run.questions[text]}", data["id"])
        run.outcome = str(data) if isinstance(data, Problem) else data

    async def _park(self, run, task_id):
        """As if `park_after` had passed, for this task alone."""
        if (parking := run.journal.waits._parking) is not None:
            parking.cancel()
            parking.moment = 0
            parking.start()
        run.interrupted = (await self.tasks.repository.load(task_id)).suspended
        return run.interrupted

    async def _has_unwound(self, task_id):
        task = await self.tasks.repository.load(task_id)
        return task.lease is None and not task.ready

    def _inspect(self, journal):
        attempt = journal.attempt
        if (run := self._runs.get(attempt.task.meta.get("x-request-id"))) is None:
            return lambda outcome: True

        def end_grace():
            if attempt.may_release:
                run.cut_off()
                attempt.call.cancel(Problem.of("interrupted", "The grace is over."))

        def recorded(record):
            run.records += 1
            run.begun_late |= (
                journal.waits.draining
                and record.kind == "step"
                and record.started > (run.drained or math.inf)
            )
            if run.plan[:2] == ("drain", run.records):
                run.interrupted, run.drained = True, self.tasks.repository.clock.now()
                journal.waits.drain()
                asyncio.get_running_loop().call_later(GRACE, end_grace)

        if run.cut:
            run.forget_unrecorded()
        run.journal = journal
        journal.observers.append(recorded)
        return lambda outcome: True

    async def _write_or_crash(self, change):
        task, run = change.task, self._runs.get(change.task.meta.get("x-request-id"))
        if run is None or not any(name.startswith(PREFIX) for name in change.entries):
            return await self._write(change)
        run.writes += 1
        dies = run.plan.how in ("crash", "lose") and run.writes >= run.plan.point and not run.interrupted
        if dies and run.plan.how == "lose":
            stored = await self.tasks.repository.load(task.id)
            if stored.revision != task.revision - 1:
                return False
            vars(task).update(vars(stored), revision=task.revision)
            change.events, change.entries = [], {}
        if dies := dies and task.lease is not None:
            lifecycle.lose_attempt(change, self.tasks.policy)
        if written := await self._write(change):
            records = (
                StepRecord.decode(*each) for each in change.entries.items() if each[0].startswith(PREFIX)
            )
            run.settled |= {record.name for record in records if record.settled}
            if dies:
                run.cut_off()
        return written


def by_lane(happenings):
    """For each lane, what happened in it and in the lanes around it, in order."""
    return {
        lane: [each[1] for each in happenings if f"{lane}/".startswith(f"{each[0]}/")]
        for lane in {each[0] for each in happenings}
    }


def shares(effects):
    """Which effects had the same `step_key`."""
    groups = defaultdict(list)
    for effect in effects:
        groups[effect.key].append(effect.what)
    return sorted(sorted(group) for group in groups.values())

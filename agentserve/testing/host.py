"""The server behind a TestClient, which a test may restart and move forward in time."""

from __future__ import annotations

import asyncio
import contextvars
import math
from time import monotonic
from typing import TYPE_CHECKING, cast

from agentserve.core.dispatch import failures
from agentserve.core.problems import Problem
from agentserve.core.system.background import cancel_and_wait
from agentserve.server.runtime import Runtime
from agentserve.server.server import Server
from agentserve.testing.topics import TestBroker

if TYPE_CHECKING:
    from agentserve.server.features.files import FileFeature
    from agentserve.tasks.schedules.service import ScheduleService

_MOST_CAUSES = 1000
_MOST_TIMERS = 10_000
_POLL_SECONDS = 0.005
# A skill that has stored nothing for this long is taken to be waiting for the test, or for time to pass.
_STUCK_SECONDS = 0.5


class Host:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.causes: dict[str | None, BaseException] = {}  # of failed calls, by their problems' `instance`
        self.broker = TestBroker()
        self._running = asyncio.Event()

    async def runtime(self) -> Runtime:
        """Waits out a restart."""
        await self._running.wait()
        return self.server.runtime

    async def start(self) -> contextvars.Context:
        """Returns the variables that the lifespans have set.

        One asyncio task enters and leaves the lifespans, as a task group inside one demands.
        """
        self._leave, variables = asyncio.Event(), contextvars.copy_context()
        started = asyncio.Event()  # or has failed to

        async def hold() -> None:
            async with self.server.lifespan():
                self.broker.attach(self.server.runtime)
                self._running.set()
                started.set()
                await self._leave.wait()

        failures.observers.append(self._keep_cause)
        self._holder = asyncio.create_task(hold(), context=variables)
        self._holder.add_done_callback(lambda _: failures.observers.remove(self._keep_cause))
        self._holder.add_done_callback(lambda _: started.set())
        try:
            await started.wait()
        except asyncio.CancelledError:
            self._holder.cancel()
            raise
        if self._holder.done():
            self._holder.result()
        return variables

    async def stop(self) -> None:
        self._running.clear()
        self._leave.set()
        await self._holder
        await cancel_and_wait([*self.broker.calls])

    async def restart(self, downtime: float) -> None:
        clock = (await self.runtime()).dispatcher.resources.clock
        await self.stop()
        clock.skip(downtime)
        await self.start()
        if downtime:
            await self.advance(0)

    async def advance(self, length: float) -> None:
        """Stops at each time that something waits for, so that the next wait begins when it would have."""
        runtime = await self.runtime()
        schedules = cast("ScheduleService | None", runtime.services.get("schedules"))
        while True:
            # Its timer is not enough to go by, since there is none while a firing is under way.
            firing = await schedules.sweep() if schedules else math.inf
            await self._come_to_rest(runtime)
            if length < 0:
                return await cast("FileFeature", runtime.services["files"]).sweep()
            gap = max(await self._until_next(runtime, length, firing), 0)
            runtime.dispatcher.skip(min(gap, length))
            length = length - gap if gap <= length else -1
            await runtime.tasks.timers.sweep()

    async def _until_next(self, runtime: Runtime, length: float, firing: float) -> float:
        clock, tasks = runtime.tasks.repository.clock, runtime.tasks.repository
        moments = [firing, *(timer.moment for timer in clock.timers)]
        for task_id in await tasks.due("timer", clock.now() + length, _MOST_TIMERS):
            if (task := await tasks.load(task_id)) is not None and task.lease is None:
                moments.append(task.indexes().get("timer", math.inf))
                break
        timeouts = [call.expires - monotonic() for call in runtime.dispatcher.skills_running()]
        return min([math.inf, *timeouts, *(moment - clock.now() for moment in moments)])

    async def _come_to_rest(self, runtime: Runtime) -> None:
        moved, changes, calm = monotonic(), runtime.tasks.repository.changes, 0
        while calm < 3 and monotonic() < moved + _STUCK_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            await runtime.tasks.timers.sweep()  # a child that has ended wakes its parent by way of this
            direct = any(call.task_id is None for call in runtime.dispatcher.skills_running())
            busy = (
                direct
                or self.broker.calls
                or not runtime.tasks.worker.resting
                or await runtime.tasks.queue_depth()
            )
            # The first claim on Redis starts a process, which takes a while.
            claiming = runtime.tasks.scheduler.claiming and not runtime.tasks.repository.failing
            if claiming or changes != runtime.tasks.repository.changes:
                moved, changes = monotonic(), runtime.tasks.repository.changes
            calm = 0 if busy else calm + 1

    def _keep_cause(self, problem: Problem, cause: BaseException) -> None:
        if (callees := self.causes.get(getattr(cause, "instance", None))) and cause.__cause__ is None:
            cause.__cause__ = callees if callees is not cause else None
        self.causes[problem.instance] = cause
        if len(self.causes) > _MOST_CAUSES:
            del self.causes[next(iter(self.causes))]

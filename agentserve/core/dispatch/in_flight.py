"""The work that a server has in hand, and how it is brought to an end."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter
from typing import Any

from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.dispatch.watchers import Watchers
from agentserve.core.limits import CountsAs, Limits
from agentserve.core.problems import Problem
from agentserve.core.system.exits import must_propagate

log = logging.getLogger("agentserve")

# How long cancelled calls get for their clean-up at shutdown.
_CLEAN_UP_SECONDS = 2.0


class InFlight:
    """The dispatcher adds to `live` and takes from it directly, which spares a plain call two methods."""

    def __init__(self, limits: Limits) -> None:
        self.live: set[Call] = set()
        self.lingering: set[asyncio.Task[Any]] = set()  # answered, but still on a thread or cleaning up
        self.shrank = asyncio.Event()
        self._limits = limits
        self._apart: dict[Call, CountsAs | None] = {}  # the live calls that `max_calls` does not count
        self._counts: Counter[CountsAs | None] = Counter()  # of those
        self._lingering_calls: set[asyncio.Task[Any]] = set()  # the lingering that it does count
        self._watchers = Watchers(limits)

    def __len__(self) -> int:
        return len(self.live) + len(self.lingering)

    @property
    def calls(self) -> int:
        """How many count against `max_calls`."""
        return len(self.live) - len(self._apart) + len(self._lingering_calls)

    def count_apart(self, call: Call, kind: CountsAs | None) -> None:
        """Count a call against another limit than `max_calls`, or against none. Raises 503 at that limit."""
        if kind is not None and self._counts[kind] >= self._limits.room_for(kind):
            raise self._limits.full(kind)
        call.counted_apart = True
        self._apart[call] = kind
        self._counts[kind] += 1

    def identified(self, call: Call) -> None:
        """A watcher takes its place only once its caller is known and let in. Raises 503 if there is none."""
        if self._apart.get(call) == "watcher":
            self._watchers.add(call)

    def release(self, call: Call) -> None:
        """Undoes `count_apart`."""
        if call in self._apart:
            self._counts[self._apart.pop(call)] -= 1
            self._watchers.discard(call)

    def detached(self, handler: Handler) -> Handler:
        """Lets the caller be answered at once on a cancel, while a thread keeps all that it holds."""

        async def detached(call: Call, emit: Emit) -> Event:
            work = asyncio.create_task(_outcome(handler, call, emit))
            try:
                outcome = await asyncio.shield(work)
            except asyncio.CancelledError:
                if not work.done() and (call.cleaning_up or work.cancel()):
                    call.unwinding = work
                    self.keep(work)
                    if not call.counted_apart:
                        self._lingering_calls.add(work)
                raise
            if isinstance(outcome, Event):
                return outcome
            raise outcome

        return detached

    def keep(self, work: asyncio.Task[Any]) -> None:
        """Count what is left of a call that has been answered, so that a drain gives it the grace."""
        self.lingering.add(work)
        work.add_done_callback(self._forget)

    async def drain(self, grace: float) -> None:
        """Wait `grace` seconds, cancel what is left, and abandon what does not stop."""
        await self._wait_until_empty(grace)
        for call in list(self.live):
            call.cancel(Problem.of("interrupted", "The server shut down before the call finished."))
        await self._wait_until_empty(_CLEAN_UP_SECONDS)
        stuck = [*self.lingering, *(call.runner for call in self.live if call.runner)]
        for task in stuck:
            task.cancel()
        if stuck:
            log.warning("Abandoned %d calls that did not stop when cancelled.", len(stuck))
            await asyncio.wait(stuck, timeout=_CLEAN_UP_SECONDS / 10)
            self.live.clear()
            self.lingering.clear()

    def _forget(self, work: asyncio.Task[Any]) -> None:
        self.lingering.discard(work)
        self._lingering_calls.discard(work)
        self.shrank.set()
        if not work.cancelled() and not isinstance(outcome := work.result(), Event | Problem | None):
            log.error("A cancelled call failed while cleaning up.", exc_info=outcome)

    async def _wait_until_empty(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(self):
                    self.shrank.clear()
                    await self.shrank.wait()


async def _outcome(handler: Handler, call: Call, emit: Emit) -> Event | BaseException:
    """SystemExit must not escape a task, or it stops the whole loop."""
    task = asyncio.current_task()
    try:
        return await handler(call, emit)
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) or must_propagate(error, task):
            raise
        return error

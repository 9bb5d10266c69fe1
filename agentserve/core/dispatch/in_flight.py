"""The work that a server has in hand, and how it is brought to an end."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from typing import Any

from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.problems import Problem

log = logging.getLogger("agentserve")

# How long cancelled calls get for their clean-up at shutdown.
_CLEAN_UP_SECONDS = 2.0


class InFlight:
    """The dispatcher adds to `live` and takes from it directly, which spares a plain call two methods."""

    def __init__(self) -> None:
        self.live: set[Call] = set()
        self.lingering: set[asyncio.Task[Any]] = set()  # answered, but still on a thread or cleaning up
        self.shrank = asyncio.Event()

    def __len__(self) -> int:
        return len(self.live) + len(self.lingering)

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
    try:
        return await handler(call, emit)
    except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        return error

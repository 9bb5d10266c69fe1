"""What holds for every event on its way from a call to its caller."""

from __future__ import annotations

import asyncio
from time import monotonic

from agentserve.core.calls import Call, Emit, Event
from agentserve.core.watchdog import Watchdog

# A producer whose reader keeps up never has to wait, so it is made to share the loop this often.
_EVENTS_PER_TURN = 128


def paced(call: Call, emit: Emit, watchdog: Watchdog, renews: bool) -> Emit:
    """Wrap a transport's `emit` with the rules for stalled readers and finished calls."""
    stall_timeout = watchdog.stall_timeout
    count = 0

    async def pacing(event: Event) -> None:
        nonlocal count
        if call.finished and call.stopped is None:
            return  # from work that the skill left behind
        if call.stopped is not None:
            raise asyncio.CancelledError
        now = monotonic()
        if (
            call.task_id is None
        ):  # an attempt waits for the store, not for a reader, and its lease bounds that
            call.stalled_since = now
        if now + stall_timeout < watchdog.due:
            watchdog.wake_by(now + stall_timeout)
        if renews:
            call.expires = call.deadline  # a slow reader's time is not the skill's
        try:
            await emit(event)
        finally:
            call.stalled_since = None
            if renews:
                call.renew()
                if call.expires < watchdog.due:
                    watchdog.wake_by(call.expires)
        if count % _EVENTS_PER_TURN == 0:
            await asyncio.sleep(0)
        count += 1

    return pacing

"""Stops the loops that run for as long as the server does."""

from __future__ import annotations

import asyncio
from typing import Any

_AGAIN_SECONDS = 0.1


async def end(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel until they have ended, passing over any that was never started.

    Once is not enough. A TaskGroup whose child fails at that moment raises the failure instead, and some
    libraries swallow a cancellation, so a loop that tries again after errors would run on.
    Not for users' code, whose clean-up a second cancellation would cut short.
    """
    while running := [task for task in tasks if task is not None and task.cancel()]:
        await asyncio.wait(running, timeout=_AGAIN_SECONDS)

"""What the skills of one server share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from agentserve.core.calls import Call, Emit
from agentserve.core.clock import Clock
from agentserve.core.dispatch.input_queue import DiskAllowance
from agentserve.core.limits import Limits
from agentserve.core.outbound.children import Outbound
from agentserve.core.threads import ThreadPool


class Resources:
    loop: asyncio.AbstractEventLoop  # once the dispatcher runs

    def __init__(self, limits: Limits, clock: Clock, pace: Callable[[Call, Emit], Emit]) -> None:
        self.limits = limits
        self.clock = clock
        self.pace = pace  # wraps the `emit` of a call that was not expected to use it
        self.pool = ThreadPool(limits.threads)
        self.disk = DiskAllowance()
        self.states: dict[object, Any] = {}  # what each agent's lifespan yielded
        self.outbound: Outbound | None = None

"""`ctx.memory`. What keeps it is imported only once a skill uses it."""

from __future__ import annotations

import functools

from agentserve.core.caller_memory import MemoryStore
from agentserve.core.principals import owner_of
from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    @functools.cache
    def memory_store() -> MemoryStore:
        from agentserve.conversations.memory import MemoryLimits, MemoryRepository

        limits = MemoryLimits(*(getattr(runtime.settings, name) for name in MemoryLimits._fields))
        return MemoryRepository(runtime.tasks.repository, limits, owner_of(runtime.local_user))

    runtime.dispatcher.resources.memory_store = memory_store

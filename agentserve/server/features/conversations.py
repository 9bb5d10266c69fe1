"""Conversations. Installed only where a skill has one."""

from __future__ import annotations

from agentserve.conversations.operations import ConversationOperations
from agentserve.conversations.queue import TurnQueue
from agentserve.conversations.record import ConversationLimits
from agentserve.conversations.repository import ConversationRepository
from agentserve.conversations.running import Turns
from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    limits = ConversationLimits(*(getattr(runtime.settings, name) for name in ConversationLimits._fields))
    repository = ConversationRepository(runtime.tasks.repository, limits)
    queue = runtime.services["conversations"] = TurnQueue(repository, runtime.tasks.policy)
    Turns(runtime.dispatcher, queue)
    ConversationOperations(runtime.dispatcher, queue)

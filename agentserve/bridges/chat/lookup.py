"""The operation that finds a stored message's task, so that a client can follow a turn that has ended."""

from __future__ import annotations

import dataclasses

from agentserve.conversations.models import NamedConversation
from agentserve.conversations.repository import ConversationRepository
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.dispatch.dispatcher import Dispatcher

TASK_OF = "conversation.chat.task"


class _NamedMessage(NamedConversation):
    message: str


def declare_lookup(dispatcher: Dispatcher, repository: ConversationRepository) -> None:
    async def task_of(call: Call, emit: Emit) -> Event:
        found = await repository.find(call.subject.stored, call.operands.message)
        return Event.of("result", found and found.task)

    get = dispatcher.operations["conversation.get"]
    dispatcher.declare(
        dataclasses.replace(
            get, name=TASK_OF, handler=task_of, operands=_NamedMessage, routes=(), summary=None
        )
    )

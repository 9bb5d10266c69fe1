"""The SDK's default server: its default handler and its in-memory store."""

import os

from a2a.helpers import get_data_parts, new_data_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, Message, Role, Task, TaskState, TaskStatus
from starlette.applications import Starlette


class Adder(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        [pair] = get_data_parts(context.message.parts)
        parts = [new_data_part(int(pair["a"]) + int(pair["b"]))]
        if context.message.metadata["skill"] == "add":
            reply = Message(message_id=os.urandom(16).hex(), role=Role.ROLE_AGENT, parts=parts)
            await event_queue.enqueue_event(reply)
            return
        status = TaskStatus(state=TaskState.TASK_STATE_SUBMITTED)
        await event_queue.enqueue_event(
            Task(id=context.task_id, context_id=context.context_id, status=status)
        )
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await updater.add_artifact(parts)
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        raise NotImplementedError


card = AgentCard(name="bench", capabilities=AgentCapabilities(streaming=True))
handler = DefaultRequestHandler(agent_executor=Adder(), task_store=InMemoryTaskStore(), agent_card=card)
app = Starlette(routes=create_jsonrpc_routes(handler, "/a2a/bench"))

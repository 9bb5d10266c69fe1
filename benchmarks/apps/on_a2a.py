import sys
import uuid

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Message, Part, Role
from starlette.applications import Starlette


class Adder(AgentExecutor):
    async def execute(self, context, event_queue):
        total = Part(text=str(sum(map(int, context.get_user_input().split()))))
        await event_queue.enqueue_event(
            Message(message_id=uuid.uuid4().hex, role=Role.ROLE_AGENT, parts=[total])
        )

    async def cancel(self, context, event_queue):
        pass


if __name__ == "__main__":
    port = int(sys.argv[1])
    interface = AgentInterface(
        url=f"http://127.0.0.1:{port}/", protocol_binding="JSONRPC", protocol_version="1.0"
    )
    card = AgentCard(
        name="bench", version="1", supported_interfaces=[interface], capabilities=AgentCapabilities()
    )
    handler = DefaultRequestHandler(Adder(), InMemoryTaskStore(), card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
    uvicorn.run(app, port=port, access_log=False, log_level="warning")

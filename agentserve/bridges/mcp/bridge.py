"""All that one server keeps for MCP."""

from __future__ import annotations

from agentserve.bridges.mcp.calling import ToolCalls
from agentserve.bridges.mcp.endpoint import LIST_TOOLS, DocumentResource, McpEndpoint
from agentserve.bridges.mcp.tools import Toolbox, check_headers
from agentserve.bridges.mcp.worker_channel import WorkerChannel
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.dispatch.access import Public
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.meta import CONVERSATION
from agentserve.core.operations import Operation
from agentserve.core.ports import Service
from agentserve.core.problems import Problem, quoted
from agentserve.tasks.repository import TaskRepository, refusing_outages


class McpBridge(Service):
    def __init__(
        self,
        dispatcher: Dispatcher,
        tasks: TaskRepository,
        channel: WorkerChannel,
        most_waiting: int,
        patience: float,
    ) -> None:
        self.dispatcher = dispatcher
        self.channel = channel
        self._tasks = tasks
        self.documents: list[DocumentResource] = []
        self._calls = ToolCalls(dispatcher, channel, most_waiting, patience, self._conversation_of)
        catalog = dispatcher.catalog
        for skill in catalog.skills():
            check_headers(skill)
        self._agents = {agent.pinned_path: agent for agent in catalog.every_version}
        self._agents |= {agent.path: agent for agent in catalog}
        self._endpoints: dict[str, McpEndpoint] = {}
        dispatcher.declare(Operation(LIST_TOOLS, self._list_tools, access=Public(), read_only=True))

    def endpoint(self, path: str) -> McpEndpoint:
        """For an agent's path, or for all agents if it is empty. Each is compiled on its first use."""
        if path not in self._endpoints:
            catalog = self.dispatcher.catalog
            if path and path not in self._agents:
                catalog.find(path.removeprefix("/tenants").lstrip("/"))  # its refusal suggests a name
                raise Problem.of("not-found", f"There is no MCP endpoint at {quoted('/mcp' + path)}.")
            agents = [self._agents[path]] if path else list(catalog)
            toolbox = Toolbox(agents, named=bool(path))
            self._endpoints[path] = McpEndpoint(self.dispatcher, toolbox, self._calls, self.documents, path)
        return self._endpoints[path]

    async def start(self) -> None:
        await self.channel.listen()

    async def close(self) -> None:
        await self._calls.waiting.close()
        await self.channel.close()

    async def _conversation_of(self, task_id: str) -> str | None:
        with refusing_outages():
            task = await self._tasks.load(task_id)
        return task.meta.get(CONVERSATION) if task else None

    async def _list_tools(self, call: Call, emit: Emit) -> Event:
        toolbox = self.endpoint(str(call.params.get("path", ""))).toolbox
        return Event.of("result", [tool.name for tool in await toolbox.shown_tools(call)])

"""`agentserve mcp`."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import Annotated, Any, Self

import typer

from agentserve.bridges.mcp.streams import Streams
from agentserve.cli.commands.run import Target
from agentserve.cli.flags import with_server_flags
from agentserve.core.problems import Problem, SetupError
from agentserve.server.features.mcp import bridge_of, require_sdk
from agentserve.server.process import serve_until_signalled
from agentserve.server.server import Server
from agentserve.server.targets import load_agents

Agent = Annotated[str | None, typer.Option(help="Serve this agent alone.", metavar="NAME")]
Token = Annotated[
    str | None,
    typer.Option(envvar="AGENTSERVE_TOKEN", help="A bearer token or API key that every call is made with."),
]


@with_server_flags
def command(target: Target, agent: Agent = None, token: Token = None, **settings: Any) -> None:
    """Serve agents as MCP tools on standard input and output, with no listener."""
    require_sdk()
    streams = Streams()
    server = _StdioServer(load_agents(target), **settings | {"mcp": True})
    server.attach(streams, agent, {"authorization": f"Bearer {token}"} if token else {})
    serve_until_signalled(server, lambda: None)


class _StdioServer(Server):
    def attach(self, streams: Streams, agent: str | None, credentials: Mapping[str, str]) -> None:
        from agentserve.bridges.mcp.stdio import Stdio

        self._stdio = Stdio(streams, self.settings.limits, credentials)
        try:
            self._path = self.catalog.find(agent).path if agent or len(self.catalog.agents) == 1 else ""
        except Problem as problem:
            raise SetupError(f"--agent: {problem.detail}") from None

    async def __aenter__(self) -> Self:
        self._entered.push_async_callback(self._stdio.close)
        await self._entered.enter_async_context(self.lifespan())
        endpoint = bridge_of(self.runtime).endpoint(self._path)
        self._stdio.start(endpoint, self.settings.grace, lambda: signal.raise_signal(signal.SIGTERM))
        return self

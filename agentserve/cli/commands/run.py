"""`agentserve run`."""

from __future__ import annotations

import asyncio
import sys
from typing import Annotated, Any

import typer

from agentserve.cli.flags import with_server_flags
from agentserve.server.banner import banner
from agentserve.server.logs import configure_logging
from agentserve.server.process import serve_until_signalled
from agentserve.server.server import Server
from agentserve.server.supervisor import Supervisor
from agentserve.server.targets import load_agents

Target = Annotated[str, typer.Argument(help="app:agents, app or path/app.py", show_default=False)]


@with_server_flags
def command(target: Target, **settings: Any) -> None:
    """Serve agents on every transport. Each flag is also an AGENTSERVE_* variable."""
    server = Server(load_agents(target), **settings)
    if server.settings.workers == 1:
        serve_until_signalled(server, lambda: _announce(banner(server.runtime)))
    else:
        configure_logging()
        asyncio.run(Supervisor(server, target, settings).run(_announce))


def _announce(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

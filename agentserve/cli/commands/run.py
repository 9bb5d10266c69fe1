"""`agentserve run`."""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from agentserve.cli.flags import EnvFile, Target, with_server_flags
from agentserve.server.banner import banner
from agentserve.server.environment import load_env_file
from agentserve.server.process import serve_until_signalled
from agentserve.server.server import Server
from agentserve.server.supervisor import Supervisor
from agentserve.server.targets import load_agents
from agentserve.server.telemetry.logs import configure_logging, tell_operator


@with_server_flags
def command(target: Target, env_file: EnvFile = None, **settings: Any) -> None:
    """Serve agents on every transport. Each flag is also an AGENTSERVE_* variable."""
    if env_file is not None:
        load_env_file(env_file)
    server = Server(load_agents(target), **settings)
    announce = functools.partial(tell_operator, server.settings.log_format)
    if server.settings.workers == 1:
        serve_until_signalled(server, lambda: announce(banner(server.runtime)))
    else:
        configure_logging(server.settings.log_format, server.settings.log_level)
        asyncio.run(Supervisor(server, target, settings).run(announce))

"""`agentserve export`."""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from agentserve.cli.flags import EnvFile, Target, with_server_flags
from agentserve.cli.output import AsJson, print_json, printable
from agentserve.server.export import documents, write_site
from agentserve.server.server import Server
from agentserve.server.settings.environment import load_env_file
from agentserve.server.targets import load_agents


@with_server_flags
def command(
    target: Target,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The root of the site.", show_default=False)],
    env_file: EnvFile = None,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Write every public document for static hosting. Give --public-url, and the flags that you run with."""
    if env_file is not None:
        load_env_file(env_file)
    files = asyncio.run(documents(Server(load_agents(target), **settings)))
    for path in write_site(files, folder):
        print(printable(f"Removed {folder / path}, which is no longer published."), file=sys.stderr)
    if as_json:
        print_json({path: file.media_type for path, file in files.items()})
    else:
        print(*(printable(folder / path) for path in files), sep="\n")

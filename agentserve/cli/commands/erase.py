"""`agentserve erase`."""

from __future__ import annotations

from typing import Annotated

import typer

from agentserve.cli.connecting import with_client
from agentserve.cli.output import AsJson, as_usage
from agentserve.client.client import Client
from agentserve.client.uris import AgentUri


@with_client
async def command(
    client: Client,
    uri: AgentUri,
    yes: Annotated[bool, typer.Option("--yes", help="Required, since this cannot be undone.")] = False,
    as_json: AsJson = False,
) -> None:
    """Erase all that a server stores for you, at every one of its agents."""
    with as_usage():
        if not yes:
            raise ValueError(
                "This erases your tasks, conversations, memory and schedules at every agent of that server, "
                "and cannot be undone. Add --yes."
            )
    await client.erase_me(uri)

"""`agentserve questions`."""

from __future__ import annotations

from agentserve.cli.connecting import with_client
from agentserve.cli.output import AsJson
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import Item, Limit, Terminal
from agentserve.client.client import Client
from agentserve.client.uris import AgentUri


@with_client
async def command(client: Client, uri: AgentUri, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List the questions and approvals at a server that wait for you."""
    await Terminal(Stdin(), as_json).show_each(client.questions(uri), _line, limit, "Nothing waits for you.")


def _line(question: Item) -> str:
    asker = f"{question['asker']} asks" if question.get("scope") else "asks"
    return f"{question['task']}  {question['id']}  until {question['expires']}  {asker}: {question['text']}"

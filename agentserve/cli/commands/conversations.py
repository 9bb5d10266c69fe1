"""`agentserve conversations`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from agentserve.cli.connecting import with_client
from agentserve.cli.output import AsJson
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import Item, Limit, Owner, Terminal, none_listed
from agentserve.client.client import Client
from agentserve.client.uris import AgentUri

app = typer.Typer(no_args_is_help=True, help="List, read and erase your conversations with an agent.")

Id = Annotated[str, typer.Argument(metavar="ID", help="The conversation's id.", show_default=False)]
Whose = Annotated[str | None, typer.Option(metavar="SUBJECT", help="Whose it is. For operators.")]
Issuer = Annotated[str | None, typer.Option(help="The owner's, where two callers have that subject.")]
Tenant = Annotated[str | None, typer.Option(help="The owner's, where two callers have that subject.")]


@app.command("list")
@with_client
async def list_conversations(
    client: Client,
    uri: AgentUri,
    owner: Owner = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Your conversations with an agent, latest first."""
    conversations = client.conversations(uri, owner=owner)
    await Terminal(Stdin(), as_json).show_each(
        conversations, _line, limit, none_listed("conversations", owner)
    )


@app.command("get")
@with_client
async def get(
    client: Client,
    uri: AgentUri,
    conversation: Id,
    owner: Whose = None,
    issuer: Issuer = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Print a conversation's record."""
    found = await client.get_conversation(uri, conversation, owner=owner, issuer=issuer, tenant=tenant)
    Terminal(Stdin(), as_json).show(found)


@app.command("messages")
@with_client
async def messages(
    client: Client,
    uri: AgentUri,
    conversation: Id,
    owner: Whose = None,
    issuer: Issuer = None,
    tenant: Tenant = None,
    limit: Limit = 0,
    as_json: AsJson = False,
) -> None:
    """Print a conversation's messages, oldest first."""
    listed = client.messages(uri, conversation, owner=owner, issuer=issuer, tenant=tenant)
    await Terminal(Stdin(), as_json).show_each(listed, _message_line, limit, "It has no messages.")


@app.command("delete")
@with_client
async def delete(
    client: Client,
    uri: AgentUri,
    conversation: Id,
    owner: Whose = None,
    issuer: Issuer = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Erase a conversation's state and messages, stopping its turns."""
    await client.delete_conversation(uri, conversation, owner=owner, issuer=issuer, tenant=tenant)


def _line(conversation: Item) -> str:
    parts = [conversation["id"], conversation["updated"], f"turns: {conversation['turns']}"]
    parts += [f"{name}: {conversation[name]}" for name in ("owner", "task") if conversation.get(name)]
    return "  ".join(parts)


def _message_line(message: Item) -> str:
    """Quoted as JSON, so that no text can pass for another message."""
    parts = (
        json.dumps(part["text"], ensure_ascii=False) if part["type"] == "text" else f"[{_label(part)}]"
        for part in message["parts"]
    )
    return f"{message['role']}: {' '.join(parts)}"


def _label(part: Item) -> str:
    detail = part.get("name") or part.get("status")
    return f"{part['type']} {json.dumps(detail, ensure_ascii=False)}" if detail else str(part["type"])

"""`agentserve consent`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from agentserve.cli.output import REFUSED, AsJson, print_json, printable
from agentserve.cli.reach import ORIGIN
from agentserve.client.resolving.consent import EVERY_SKILL, Grant, Grants

app = typer.Typer(help="List, give and revoke consent to calls of agent+local:// agents.")


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)


@app.command("list")
def show(as_json: AsJson = False) -> None:
    """List the grants: origin, agent and skill."""
    grants = Grants().all()
    if as_json:
        print_json([grant._asdict() for grant in grants])
    elif grants:
        print(*map(_line, grants), sep="\n")
    else:
        print("No consent has been given.", file=sys.stderr)


@app.command()
def grant(
    origin: Annotated[str, typer.Argument(help=f"Who calls. This command line is {ORIGIN}.")],
    agent: Annotated[str, typer.Argument(help="The local agent's name.")],
    skill: Annotated[str, typer.Argument(help=f"A skill, or '{EVERY_SKILL}' for every one.")],
) -> None:
    """Give consent ahead of time, for a program that has no one to ask."""
    given = Grant(origin, agent, skill)
    Grants().add(given)
    print(f"Granted: {_line(given)}", file=sys.stderr)


@app.command()
def revoke(
    agent: Annotated[str | None, typer.Argument(help="Only this agent's grants.")] = None,
    skill: Annotated[str | None, typer.Argument(help="Only those for this skill of it.")] = None,
    origin: Annotated[str | None, typer.Option(help="Only this origin's grants.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every grant.")] = False,
) -> None:
    """Take back the grants that match. Running programs lose them at their next call."""
    if everything == (agent is not None or origin is not None):
        raise typer.BadParameter("Name an agent or an --origin, or pass --all alone.")
    grants = Grants()
    revoked = grants.revoke(origin, agent, skill)
    for taken in revoked:
        print(f"Revoked: {_line(taken)}", file=sys.stderr)
    wider = [
        kept for kept in grants.all() if kept[1:] == (agent, EVERY_SKILL) and origin in (None, kept.origin)
    ]
    if wider:
        print(
            f"error: {_line(wider[0])} still covers that skill. Revoke without naming one.", file=sys.stderr
        )
    elif not revoked and not everything:
        print("error: No grant matches. See `agentserve consent list`.", file=sys.stderr)
    else:
        return
    raise typer.Exit(REFUSED)


def _line(grant: Grant) -> str:
    return printable("  ".join(grant))

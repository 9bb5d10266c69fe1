"""`agentserve schedules`."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from agentserve.cli.arguments import Items, ShellArguments
from agentserve.cli.connecting import with_client
from agentserve.cli.output import AsJson, as_usage
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import IdempotencyKey, Item, Limit, Owner, Terminal, none_listed
from agentserve.client.client import Client
from agentserve.client.uris import AgentUri

app = typer.Typer(no_args_is_help=True, help="Make, list and erase the schedules that run an agent's skills.")

ScheduleId = Annotated[str, typer.Argument(metavar="ID", help="The schedule's id.", show_default=False)]


@app.command("create")
@with_client
async def create(
    client: Client,
    uri: AgentUri,
    items: Items = None,
    cron: Annotated[str | None, typer.Option(metavar="LINE", help="Such as '0 7 * * MON-FRI'.")] = None,
    every: Annotated[float | None, typer.Option(metavar="SECONDS", help="The time between firings.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Once; ISO 8601, with an offset.")] = None,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The cron line's time zone.")] = "UTC",
    overlap: Annotated[
        Literal["skip", "allow"], typer.Option(help="Whether to fire while the last task is unfinished.")
    ] = "skip",
    idempotency_key: IdempotencyKey = None,
    as_json: AsJson = False,
) -> None:
    """Have a skill run by itself, or renew a schedule that is the same."""
    with as_usage():
        if [cron, every, at].count(None) != 2:
            raise ValueError("Give exactly one of --cron, --every and --at.")
    stdin = Stdin()
    arguments = ShellArguments(items or (), stdin)
    params = await arguments.params((await client.resolve(uri)).entry or {}, in_uri=bool(uri.query))
    schedule = await client.create_schedule(
        uri, params, cron=cron, every=every, at=at, tz=tz, overlap=overlap, idempotency_key=idempotency_key
    )
    Terminal(stdin, as_json).show(schedule)


@app.command("list")
@with_client
async def list_schedules(
    client: Client,
    uri: AgentUri,
    owner: Owner = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Your schedules at an agent or one of its skills."""
    schedules = client.schedules(uri, owner=owner)
    await Terminal(Stdin(), as_json).show_each(schedules, _line, limit, none_listed("schedules", owner))


@app.command("get")
@with_client
async def get(client: Client, uri: AgentUri, schedule: ScheduleId, as_json: AsJson = False) -> None:
    """Print a schedule's record."""
    Terminal(Stdin(), as_json).show(await client.get_schedule(uri, schedule))


@app.command("delete")
@with_client
async def delete(client: Client, uri: AgentUri, schedule: ScheduleId, as_json: AsJson = False) -> None:
    """Erase a schedule. The tasks that it has made go on."""
    await client.delete_schedule(uri, schedule)


def _line(schedule: Item) -> str:
    if schedule["cron"]:
        timing = f"{schedule['cron']} ({schedule['tz']})"
    else:
        timing = f"every {schedule['every']:.12g} s" if schedule["every"] else f"at {schedule['at']}"
    parts = [schedule["id"], f"{schedule['agent']}/{schedule['skill']}", timing]
    parts.append(f"next: {schedule['next'] or 'none'}")
    if skipped := schedule.get("skipped"):
        parts.append(f"skipped: {skipped['detail']}")
    return "  ".join(parts)

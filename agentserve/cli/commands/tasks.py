"""`agentserve tasks`."""

from __future__ import annotations

import contextlib
import json
from typing import Annotated, Any

import typer

from agentserve.cli.arguments import pairs_of
from agentserve.cli.connecting import with_client
from agentserve.cli.files import SaveFiles, Transfers, make_folder
from agentserve.cli.output import AsJson, as_usage
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import (
    Answers,
    IdempotencyKey,
    Item,
    Limit,
    Owner,
    Quiet,
    Raw,
    Terminal,
    answer_of,
    none_listed,
)
from agentserve.client.client import Client
from agentserve.client.uris import AgentUri
from agentserve.core.devices import device_of
from agentserve.core.problems import Problem
from agentserve.core.values import saved

app = typer.Typer(
    no_args_is_help=True, help="List, follow, answer, signal, retry, cancel and erase an agent's tasks."
)

TaskId = Annotated[str, typer.Argument(metavar="ID", help="The task's id.", show_default=False)]
QuestionId = Annotated[str | None, typer.Option(metavar="ID", help="Default: the open one.")]
Note = Annotated[str | None, typer.Option(metavar="TEXT", help="A reason, which the skill is given.")]


@app.command("list")
@with_client
async def list_tasks(
    client: Client,
    uri: AgentUri,
    status: Annotated[str | None, typer.Option(help="Such as running or input-required.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as session.id=7.")
    ] = None,
    owner: Owner = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="The children of that task.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Created at or after; ISO 8601.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Created before.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Your tasks at an agent or one of its skills, newest first."""
    labels = pairs_of(label, "--label")
    tasks = client.tasks(
        uri, status=status, labels=labels, owner=owner, parent=parent, since=since, until=until
    )
    await _terminal(as_json).show_each(tasks, _task_line, limit, none_listed("tasks", owner))


@app.command("get")
@with_client
async def get(client: Client, uri: AgentUri, task: TaskId, as_json: AsJson = False) -> None:
    """Print a task's record."""
    _terminal(as_json).show(await client.task(uri, task).get())


@app.command("result")
@with_client
async def result(
    client: Client,
    uri: AgentUri,
    task: TaskId,
    answer: Answers = None,
    save_files: SaveFiles = None,
    raw: Raw = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Wait for a task and print its result, showing its progress and asking its questions."""
    with as_usage():
        make_folder(save_files)
    with Terminal(Stdin(), as_json, raw, quiet, answer or ()) as terminal:
        terminal.show(outcome := await client.task(uri, task).result(**terminal.callbacks))
        await Transfers(client, uri, terminal, save_files, device_of(task)).save_all(outcome)


@app.command("watch")
@with_client
async def watch(
    client: Client,
    uri: AgentUri,
    task: TaskId,
    after: Annotated[int, typer.Option(min=0, metavar="SEQ", help="Skip the events up to this number.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Print a task's events as they happen, one JSON line each, until it ends."""
    terminal = _terminal(as_json)
    async with contextlib.aclosing(client.task(uri, task).watch(after)) as events:
        async for kind, data, seq in events:
            failed = isinstance(data, Problem)
            terminal.show({"seq": seq, "event": kind, **(data.to_dict() if failed else {"data": data})}, True)
            if failed:
                raise data


@app.command("answer")
@with_client
async def answer(
    client: Client,
    uri: AgentUri,
    task: TaskId,
    value: Annotated[str, typer.Argument(help="Text, or JSON if the question takes no text.")],
    question: QuestionId = None,
    as_json: AsJson = False,
) -> None:
    """Answer a task's question."""
    handle = client.task(uri, task)
    try:
        asked = await handle.question()
    except Problem as problem:
        if question is None or problem.status not in (404, 409):
            raise
        asked = {}  # it may be closed, and the same answer again is no fault
    data = answer_of(value, asked.get("schema"))
    _terminal(as_json).confirm(await handle.answer(data, question or asked["id"]), "Answered.")


@app.command("approve")
@with_client
async def approve(
    client: Client,
    uri: AgentUri,
    task: TaskId,
    note: Note = None,
    question: QuestionId = None,
    as_json: AsJson = False,
) -> None:
    """Give the approval that a task waits for."""
    _terminal(as_json).confirm(
        await client.task(uri, task).answer(_verdict(True, note), question), "Approved."
    )


@app.command("deny")
@with_client
async def deny(
    client: Client,
    uri: AgentUri,
    task: TaskId,
    note: Note = None,
    question: QuestionId = None,
    as_json: AsJson = False,
) -> None:
    """Refuse the approval that a task waits for."""
    _terminal(as_json).confirm(
        await client.task(uri, task).answer(_verdict(False, note), question), "Denied."
    )


@app.command("signal")
@with_client
async def signal(
    client: Client,
    uri: AgentUri,
    task: TaskId,
    name: Annotated[str, typer.Argument(help="One that the task's skill declares.")],
    value: Annotated[str, typer.Argument(help="JSON. Anything else is sent as text.")] = "null",
    idempotency_key: IdempotencyKey = None,
    as_json: AsJson = False,
) -> None:
    """Send a task a signal."""
    data: Any = value
    with contextlib.suppress(Problem):
        data = saved.read_json(value.encode(errors="surrogateescape"), "The value", finite=True)
    record = await client.task(uri, task).signal(name, data, idempotency_key=idempotency_key)
    _terminal(as_json).confirm(record, "Sent.")


@app.command("steps")
@with_client
async def steps(client: Client, uri: AgentUri, task: TaskId, as_json: AsJson = False) -> None:
    """List a task's steps, in the order in which they began."""
    terminal, found = _terminal(as_json), await client.task(uri, task).steps()
    for step in found:
        terminal.show_line(step, _step_line)
    if not found:
        terminal.note("The task has no steps.")


@app.command("retry")
@with_client
async def retry(
    client: Client,
    uri: AgentUri,
    task: TaskId,
    from_step: Annotated[
        str | None, typer.Option("--from", metavar="STEP", help="A step's id or name. For operators.")
    ] = None,
    idempotency_key: IdempotencyKey = None,
    as_json: AsJson = False,
) -> None:
    """Carry on from a task's failure in a new task, and print its record."""
    again = await client.task(uri, task).retry(from_step, idempotency_key=idempotency_key)
    _terminal(as_json).show(await again.get())


@app.command("cancel")
@with_client
async def cancel(client: Client, uri: AgentUri, task: TaskId, as_json: AsJson = False) -> None:
    """Stop a task."""
    _terminal(as_json).show(await client.task(uri, task).cancel())


@app.command("delete")
@with_client
async def delete(client: Client, uri: AgentUri, task: TaskId, as_json: AsJson = False) -> None:
    """Erase a task with its input, events and result, stopping it if it still runs."""
    await client.task(uri, task).delete()


def _terminal(as_json: bool) -> Terminal:
    return Terminal(Stdin(), as_json)


def _verdict(approved: bool, note: str | None) -> Any:
    return approved if note is None else {"approved": approved, "note": note}


def _task_line(task: Item) -> str:
    parts = [task["id"], f"{task['status']:<14}", task["created"], f"{task['agent']}/{task['skill']}"]
    if task.get("owner"):
        parts.append(f"of {task['owner']}")
    if question := task.get("question"):
        asked = f" a caller with {question['scope']}" if question.get("scope") else ""
        parts.append(f"asks{asked}: {question['text']}")
    if waiting := task.get("waiting"):
        until = waiting.get("until") and f"until {waiting['until']}"
        parts.append(" ".join(filter(None, ["waits for:", waiting["for"], waiting.get("name"), until])))
    if usage := task.get("usage"):
        tokens = f"{usage.get('input_tokens', 0)} tokens in, {usage.get('output_tokens', 0)} out"
        parts.append(f"used: {tokens}" + (f", cost {usage['cost']}" if usage.get("cost") else ""))
    return "  ".join(parts)


def _step_line(step: Item) -> str:
    parts = [step["id"], f"{step['status']:<9}", f"{step['started'] or '':<24}", step["name"]]
    if step["attempts"] > 1:
        parts.append(f"({step['attempts']} attempts)")
    if step.get("error"):
        parts.append(f"error: {json.dumps(step['error'], ensure_ascii=False)}")
    return "  ".join(parts)

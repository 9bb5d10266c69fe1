"""`agentserve tasks`."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import typer

from agentserve.cli.arguments import pairs_of
from agentserve.cli.connecting import with_client
from agentserve.cli.output import AsJson, printable
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import Answers, Quiet, Raw, Terminal, answer_of
from agentserve.client.client import Client
from agentserve.client.uris import AgentUri
from agentserve.core.problems import Problem

app = typer.Typer(no_args_is_help=True, help="List, follow, answer, cancel and erase an agent's tasks.")

TaskId = Annotated[str, typer.Argument(metavar="ID", help="The task's id.", show_default=False)]


@app.command("list")
@with_client
async def list_tasks(
    client: Client,
    uri: AgentUri,
    status: Annotated[str | None, typer.Option(help="Such as running or input-required.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as session.id=7.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="The most to list; 0 lists all.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Your tasks at an agent or one of its skills, newest first."""
    terminal, count = _terminal(as_json), 0
    async with contextlib.aclosing(
        client.tasks(uri, status=status, labels=pairs_of(label, "--label"))
    ) as tasks:
        async for task in tasks:
            if count == limit != 0:
                terminal.note(f"There are more than {limit}. Raise --limit.")
                return
            count += 1
            if as_json:
                terminal.show(task)
            else:
                print(printable(f"{task['id']}  {task['status']:<14}  {task['created']}  {_subject(task)}"))
    if not count:
        terminal.note("There are no such tasks.")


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
    raw: Raw = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Wait for a task and print its result, showing its progress and asking its questions."""
    with Terminal(Stdin(), as_json, raw, quiet, answer or ()) as terminal:
        terminal.show(await client.task(uri, task).result(**terminal.callbacks))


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
    question: Annotated[str | None, typer.Option(metavar="ID", help="Default: the open one.")] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a task's question."""
    handle = client.task(uri, task)
    asked = (await handle.get()).get("question") or {}
    record = await handle.answer(answer_of(value, asked.get("schema")), question or asked.get("id"))
    _terminal(as_json).show(record)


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


def _subject(task: dict[str, Any]) -> str:
    question = task.get("question")
    return f"{task['agent']}/{task['skill']}" + (f"  asks: {question['text']}" if question else "")

"""`agentserve call`."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import typer

from agentserve.cli.arguments import Items, ShellArguments, input_stream, items_from
from agentserve.cli.connecting import with_client
from agentserve.cli.output import AsJson, as_usage
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import Answers, IdempotencyKey, Quiet, Raw, Terminal
from agentserve.client.client import Client
from agentserve.client.options import CALL_NAMES, Options, check_options
from agentserve.client.resolving.documents import member
from agentserve.client.uris import AgentUri


@with_client
async def command(
    client: Client,
    uri: AgentUri,
    items: Items = None,
    file: Annotated[
        list[str] | None,
        typer.Option("--file", "-f", metavar="FILE", help="A JSON file of parameters, or -."),
    ] = None,
    answer: Answers = None,
    detach: Annotated[bool, typer.Option("--detach", help="Make it a task, print that, and leave.")] = False,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="The conversation to go on with, or to begin.")
    ] = None,
    idempotency_key: IdempotencyKey = None,
    webhook: Annotated[str | None, typer.Option(metavar="URL", help="Where a task's events go.")] = None,
    raw: Raw = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Call a skill and print its result as JSON; for a stream, one line for each chunk."""
    stdin = Stdin()
    arguments = ShellArguments([*(f"@{name}" for name in file or ()), *(items or ())], stdin)
    entry = (await client.resolve(uri)).entry or {}
    params = await arguments.params(entry, in_uri=bool(uri.query))
    options: Options = {"idempotency_key": idempotency_key, "webhook": webhook, "conversation": conversation}
    with as_usage():
        check_options(options, CALL_NAMES)
    with Terminal(stdin, as_json, raw, quiet, answer or ()) as terminal:
        if conversation is None:
            options["on_conversation"] = terminal.note_conversation
        if arguments.passed_over_stdin:
            terminal.note("Standard input is still empty, so no parameters are sent. Pass - to wait for it.")
        if detach:
            terminal.show(await (await client.submit(uri, params, **options)).get())
            return
        if (stream := input_stream(entry)) and stream["parameter"] not in params:
            options["inputs"] = items_from(stdin, stream.get("schema"))
            terminal.reads_answers = False
        options |= terminal.callbacks
        options["invite_questions"] = await terminal.can_answer(surely=uri.binding is not None)
        if entry and not entry.get("streaming"):
            terminal.show(await client.call(uri, params, **options))
            return
        results: list[Any] = []
        options["on_result"] = results.append
        streamed = False
        async with contextlib.aclosing(client.stream(uri, params, **options)) as chunks:
            async for chunk in chunks:
                if entry or not results:  # without a descriptor, a plain result comes here too
                    terminal.show(chunk, one_line=True)
                    streamed = True
        (result,) = results
        # A generator's null is no result. Without a descriptor, only its chunks give it away.
        if member(entry, "x-agentserve", dict).get("chunks") if entry else result is not None or not streamed:
            terminal.show(result, one_line=True)

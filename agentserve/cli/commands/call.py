"""`agentserve call`."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import typer

from agentserve.cli.arguments import Items, ShellArguments, input_stream, items_from
from agentserve.cli.connecting import with_client
from agentserve.cli.devices import Labels, check_flags, refuse_uploads, show_replies
from agentserve.cli.files import SaveFiles, Transfers, make_folder
from agentserve.cli.output import AsJson, as_usage
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import Answers, IdempotencyKey, Quiet, Raw, Terminal
from agentserve.client.client import Client, resolved_for_call
from agentserve.client.fleet import KEPT_SECONDS
from agentserve.client.foreign.a2a_parts import adds_up_to
from agentserve.client.options import CALL_NAMES, Options, check_options, positive_seconds
from agentserve.client.resolving.documents import member
from agentserve.client.uris import AgentUri
from agentserve.core.devices import labels_of


@with_client
async def command(
    client: Client,
    uri: AgentUri,
    items: Items = None,
    file: Annotated[
        list[str] | None,
        typer.Option("--file", "-f", metavar="FILE", help="A JSON file of parameters, or -."),
    ] = None,
    skill: Annotated[
        str | None, typer.Option(metavar="NAME", help="The skill or tool, where the URI does not name it.")
    ] = None,
    answer: Answers = None,
    detach: Annotated[bool, typer.Option("--detach", help="Make it a task, print that, and leave.")] = False,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="The conversation to go on with, or to begin.")
    ] = None,
    idempotency_key: IdempotencyKey = None,
    webhook: Annotated[str | None, typer.Option(metavar="URL", help="Where a task's events go.")] = None,
    device: str | None = None,
    wait_for_device: Annotated[
        bool, typer.Option("--wait-for-device", help="If it is offline, wait until the timeout.")
    ] = False,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Leave the call at the broker for --device, and print nothing.")
    ] = False,
    ttl: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="How long --no-wait's call is kept. Default: 3600."),
    ] = None,
    every_device: Annotated[
        bool, typer.Option("--all", help="Call every device, and print a line for each.")
    ] = False,
    label: Labels = None,
    save_files: SaveFiles = None,
    raw: Raw = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Call a skill and print its result as JSON; for a stream, one line for each chunk."""
    with as_usage():
        check_flags(
            device=device,
            wait_for_device=wait_for_device,
            no_wait=no_wait,
            ttl=ttl is not None,
            all=every_device,
            label=label,
            detach=detach,
            answer=answer,
            save_files=save_files,
        )
        labels = labels_of(label or ())
    stdin = Stdin()
    arguments = ShellArguments([*(f"@{name}" for name in file or ()), *(items or ())], stdin)
    found = await resolved_for_call(client, uri, skill)
    entry = found.entry or {}
    params = await arguments.params(
        entry, in_uri=any(name != "skill" or not uri.protocol for name, _ in uri.query)
    )
    options: Options = {"idempotency_key": idempotency_key, "webhook": webhook, "conversation": conversation}
    options |= {"skill": skill, "wait_for_device": wait_for_device}
    with as_usage():
        if ttl is not None:
            positive_seconds(ttl, "ttl")
        check_options(options, CALL_NAMES)
        make_folder(save_files)
    with Terminal(stdin, as_json, raw, quiet, answer or ()) as terminal:
        if conversation is None and not every_device:
            options["on_conversation"] = terminal.note_conversation
        if arguments.passed_over_stdin:
            terminal.note("Standard input is still empty, so no parameters are sent. Pass - to wait for it.")
        if every_device:
            with as_usage():
                refuse_uploads(params)
            await show_replies(client.broadcast(uri, params, labels=labels, **options), terminal)
            return
        transfers = Transfers(client, uri, terminal, save_files)
        params = {name: await transfers.with_uploads(value) for name, value in params.items()}
        if no_wait:
            await client.send(uri, params, ttl=ttl or KEPT_SECONDS, **options)
            terminal.note(f"The broker keeps the call for {device} for {ttl or KEPT_SECONDS:g} s.")
            return
        if detach:
            terminal.show(await (await client.submit(uri, params, **options)).get())
            return
        if (stream := input_stream(entry)) and stream["parameter"] not in params:
            options["inputs"] = items_from(stdin, stream.get("schema"))
            terminal.reads_answers = False
        options |= terminal.callbacks
        options["invite_questions"] = await terminal.can_answer(surely=uri.binding is not None)
        if entry and not entry.get("streaming"):
            terminal.show(result := await client.call(uri, params, **options))
            await transfers.save_all(result)
            return
        results: list[Any] = []
        options["on_result"] = results.append
        streamed, by_a2a, shown = False, found.endpoints[0].binding == "a2a", []
        async with contextlib.aclosing(client.stream(uri, params, **options)) as chunks:
            async for chunk in chunks:
                if entry or not results:  # without a descriptor, a plain result comes here too
                    terminal.show(chunk, one_line=True)
                    await transfers.save_all(chunk)
                    streamed = True
                    if by_a2a:
                        shown.append(chunk)
        (result,) = results
        if by_a2a:
            apart = not adds_up_to(shown, result)
        elif entry:
            apart = bool(member(entry, "x-agentserve", dict).get("chunks"))
        else:  # a generator's null is no result, and only its chunks give it away
            apart = result is not None or not streamed
        if apart:
            terminal.show(result, one_line=True)
            await transfers.save_all(result)

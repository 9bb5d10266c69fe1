"""`agentserve files`."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from agentserve.cli.arguments import readable
from agentserve.cli.connecting import with_client
from agentserve.cli.files import Transfers, safe_name
from agentserve.cli.output import AsJson, as_usage
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import Quiet, Terminal, until_the_reader_leaves
from agentserve.client.client import Client
from agentserve.client.uris import AgentUri

app = typer.Typer(no_args_is_help=True, help="Upload, download and erase your files at an agent's server.")

Id = Annotated[str, typer.Argument(metavar="ID", help="The file's id.", show_default=False)]


@app.command("put")
@with_client
async def put(
    client: Client,
    uri: AgentUri,
    path: Annotated[str, typer.Argument(metavar="FILE", help="A path, or - for stdin.", show_default=False)],
    name: Annotated[str | None, typer.Option(help="In place of the file's own name.")] = None,
    media_type: Annotated[str | None, typer.Option(help="Guessed from the name unless given.")] = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Upload a file, and print its Blob."""
    stdin = Stdin()
    with as_usage():
        source = stdin.pieces() if path == "-" else readable(path)
    terminal = Terminal(stdin, as_json, quiet=quiet)
    terminal.show((await Transfers(client, uri, terminal).upload(source, name, media_type)).model_dump())


@app.command("get")
@with_client
async def get(
    client: Client,
    uri: AgentUri,
    file: Id,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="A file, a folder, or - for stdout.")
    ] = ".",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that exists.")] = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Download a file, and print its Blob with the path that it was saved to."""
    terminal = Terminal(Stdin(), as_json, quiet=quiet)
    if output == "-":
        return await _write_to_stdout(client, uri, file, terminal)
    blob = await client.get_file(uri, file)
    with as_usage():
        path = _free(output, safe_name(blob.name or blob.id), overwrite)
    await Transfers(client, uri, terminal).download(blob, path, overwrite=overwrite)
    terminal.show(blob.model_dump() | {"path": str(path)})


@app.command("delete")
@with_client
async def delete(client: Client, uri: AgentUri, file: Id, as_json: AsJson = False) -> None:
    """Erase a file now, whatever holds it."""
    await client.delete_file(uri, file)


async def _write_to_stdout(client: Client, uri: AgentUri, file: str, terminal: Terminal) -> None:
    with as_usage():
        if sys.stdout.isatty():
            raise ValueError("A file's bytes could steer the terminal. Pipe them, or give --output a path.")
    with terminal.transfer() as report, until_the_reader_leaves():
        async with contextlib.aclosing(client.stream_file(uri, file, on_progress=report)) as pieces:
            async for piece in pieces:
                sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()


def _free(output: str, name: str, overwrite: bool) -> Path:
    path = Path(os.path.expanduser(output))
    if path.is_dir() or output.endswith("/"):
        path /= name
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists. Pass --overwrite to replace it, or --output with another path.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file. To write to a pipe or a device, use --output -.")
    return path

"""`agentserve signing`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from agentserve.security.signing.keys import KeyRing, ensure_key, rotate_key
from agentserve.server.features.signing import KEY_FILE
from agentserve.server.settings.model import load_settings
from agentserve.storage.files import state_folder

app = typer.Typer(no_args_is_help=True, help="Show and rotate the key that signs descriptors.")

Files = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="The server's key files. Default: the one in the state folder."),
]
StateDir = Annotated[Path | None, typer.Option(help="The server's state folder.")]


@app.command()
def rotate(
    signing_key: Files = None,
    state_dir: StateDir = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Stop publishing the previous key.")] = False,
) -> None:
    """Make a new key and print its thumbprint. A running server signs with it from its next response."""
    files, _ = _key_files(signing_key, state_dir)
    print(rotate_key(files[0], keep_previous=not revoke).key_id)


@app.command()
def show(signing_key: Files = None, state_dir: StateDir = None) -> None:
    """Print the public keys as a JWK Set, which clients can pin."""
    files, named = _key_files(signing_key, state_dir)
    if not named:
        ensure_key(files[0])
    print(json.dumps({"keys": KeyRing.read(files).public_keys()}, indent=2))


def _key_files(signing_key: list[str] | None, state_dir: Path | None) -> tuple[list[Path], bool]:
    """Those that a server with these flags and this environment would use, and whether the user named them."""
    flags = {"signing_key": signing_key, "state_dir": state_dir}
    settings = load_settings({name: value for name, value in flags.items() if value})
    named = [Path(name) for name in settings.signing_key]
    return named or [state_folder(settings.state_dir) / KEY_FILE], bool(named)

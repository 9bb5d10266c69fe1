"""`agentserve signing`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from agentserve.security.files import state_folder
from agentserve.server.features.signing import KEY_FILE

app = typer.Typer(no_args_is_help=True, help="Show and rotate the key that signs descriptors.")

File = Annotated[Path | None, typer.Option(help="The key file, if it is not the one in the state folder.")]
StateDir = Annotated[Path, typer.Option(envvar="AGENTSERVE_STATE_DIR", help="The server's state folder.")]


@app.command()
def rotate(
    file: File = None,
    state_dir: StateDir = Path(".agentserve"),
    revoke: Annotated[bool, typer.Option("--revoke", help="Stop publishing the previous key.")] = False,
) -> None:
    """Make a new key and print its thumbprint. A running server signs with it from its next response."""
    from agentserve.security.signing.keys import rotate_key

    print(rotate_key(file or state_folder(state_dir) / KEY_FILE, keep_previous=not revoke).key_id)


@app.command()
def show(file: File = None, state_dir: StateDir = Path(".agentserve")) -> None:
    """Print the public keys as a JWK Set, which clients can pin."""
    from agentserve.security.signing.keys import KeyRing, ensure_key

    if file is None:
        ensure_key(file := state_folder(state_dir) / KEY_FILE)
    print(json.dumps({"keys": KeyRing.read([file]).public_keys()}, indent=2))

"""`agentserve keys`."""

from __future__ import annotations

import contextlib
import io
import json
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from time import time
from typing import Annotated

import typer

from agentserve.cli.output import AsJson
from agentserve.core.problems import SetupError
from agentserve.security.auth.api_keys import KeyEntry, as_entry, digest, file_content, new_key, read_entries
from agentserve.storage.files import locked, write_private

app = typer.Typer(no_args_is_help=True, help="Make, list and revoke API keys.")

DEFAULT_FILE = Path("api-keys.json")
File = Annotated[
    Path, typer.Option("--api-keys", envvar="AGENTSERVE_API_KEYS", help="The file of key hashes.")
]


@app.command()
def create(
    subject: Annotated[str, typer.Argument(help="Who holds the key.", show_default=False)],
    file: File = DEFAULT_FILE,
    scope: Annotated[list[str] | None, typer.Option(help="A scope that it has. May be repeated.")] = None,
    tenant: Annotated[str | None, typer.Option(help="The tenant that it belongs to.")] = None,
    expires: Annotated[
        str | None, typer.Option(help="When it stops working, such as 2030-01-31 (UTC).")
    ] = None,
    note: Annotated[str | None, typer.Option(help="What it is for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a new key, this once, and store its hash."""
    key = new_key()
    members = {"subject": subject, "scopes": " ".join(scope or ()), "tenant": tenant, "expires": expires}
    entry = as_entry(members | {"sha256": digest(key), "note": note}, "The new key")
    if entry.expires and entry.expires.timestamp() <= time():
        raise SetupError("--expires is in the past.")
    with _editing(file) as entries:
        entries.append(entry)
    print(json.dumps({"key": key, **_facts(entry)}) if as_json else key)
    print(f"Stored the hash of key {entry.id} in {file}. The key cannot be shown again.", file=sys.stderr)


@app.command("list")
def list_keys(file: File = DEFAULT_FILE, as_json: AsJson = False) -> None:
    """Show each key's id, subject, scopes, tenant and expiry."""
    listed = [_facts(entry) for entry in read_entries(file.expanduser())]
    if as_json:
        print(json.dumps(listed))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    for facts in listed:
        key_id = facts.pop("id")
        print(key_id, *(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in facts.items()))


@app.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="From `keys list`.", show_default=False)],
    file: File = DEFAULT_FILE,
) -> None:
    """Remove a key. Running servers refuse it within a second."""
    with _editing(file) as entries:
        kept = [entry for entry in entries if entry.id != key_id.strip().lower()]
        if len(kept) == len(entries):
            raise SetupError(f"No key in {file} has that id. See `agentserve keys list`.")
        entries[:] = kept
    print(f"Revoked key {key_id}.", file=sys.stderr)


def _facts(entry: KeyEntry) -> dict[str, object]:
    return {"id": entry.id, **entry.model_dump(mode="json", exclude={"sha256"}, exclude_defaults=True)}


@contextlib.contextmanager
def _editing(file: Path) -> Iterator[list[KeyEntry]]:
    path = file.expanduser().resolve()  # a link stays a link
    try:
        with locked(path.parent):
            before = path.stat() if path.exists() else None
            entries = read_entries(path) if before and before.st_size else []
            yield entries
            write_private(path, file_content(entries), stat.S_IMODE(before.st_mode) if before else 0o600)
            if before:  # root may be editing the server's file
                with contextlib.suppress(PermissionError):
                    os.chown(path, before.st_uid, before.st_gid)
    except OSError as error:
        raise SetupError(f"The API key file {file} cannot be written ({error.strerror}).") from None

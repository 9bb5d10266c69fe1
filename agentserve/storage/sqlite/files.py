"""SQLite files that only their owner may read, each stamped with its kind and its format."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentserve.core.problems import SetupError
from agentserve.storage.files import locked
from agentserve.storage.formats import newer_format

log = logging.getLogger("agentserve")

WAL_BYTES_KEPT = 16 * 1024 * 1024
_BUSY_SECONDS = 5.0


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
    db.execute("PRAGMA secure_delete = ON")  # what is erased must not linger in free pages
    db.execute(f"PRAGMA journal_size_limit = {WAL_BYTES_KEPT}")
    return db


@contextlib.contextmanager
def setting_up(path: Path, what: str, remedy: str) -> Iterator[None]:
    """Keeps other processes out, and turns a failure into a SetupError that begins with `what`."""
    try:
        with locked(path.parent):  # switching to a write-ahead log does not wait for another process
            yield
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise SetupError(f"{what} {path} cannot be used ({reason}). {remedy}") from None


def prepare_file(path: Path, kind: bytes, migrations: Sequence[str], what: str) -> None:
    """Create or migrate the file in one transaction. One that is newer, or of another kind, is only read.

    Call it while `setting_up`. `kind` is four bytes. Migration N takes a file from format N to N + 1.
    """
    application, latest = int.from_bytes(kind), len(migrations)
    # Closing any descriptor of a file drops the process's locks on it, so one that exists is left alone.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    if (found := _format_of(path, application)) > latest:
        raise newer_format(f"{what} {path}", found, latest)
    with contextlib.closing(connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        if 0 < found < latest:
            log.warning(
                "%s %s is being migrated to format %d, which older versions cannot open.", what, path, latest
            )
        if found < latest:
            db.create_function("sha256", 1, lambda text: hashlib.sha256(text.encode()).hexdigest())
            stamp = f"PRAGMA user_version = {latest}; PRAGMA application_id = {application}"
            db.executescript(f"BEGIN IMMEDIATE; {';'.join(migrations[found:])}; {stamp}; COMMIT")


def _format_of(path: Path, application: int) -> int:
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        found: int = db.execute("PRAGMA user_version").fetchone()[0]
        ours = db.execute("PRAGMA application_id").fetchone()[0] == application
        if not ours and (found or db.execute("SELECT 1 FROM sqlite_master").fetchone()):
            raise sqlite3.DatabaseError("it is another program's database")
        return found

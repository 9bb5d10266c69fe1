"""The file's format, and the way from each older one to it."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from pathlib import Path

from agentserve.core.problems import SetupError
from agentserve.security.files import locked
from agentserve.tasks.store import newer_format

_APPLICATION = int.from_bytes(b"agsv")
_BUSY_SECONDS = 5.0

# Entry N takes a file from format N to N + 1. One that has been released never changes.
MIGRATIONS = [
    """
    CREATE TABLE tasks (id TEXT NOT NULL UNIQUE, owner TEXT, revision INTEGER NOT NULL,
        queued REAL, timer REAL, webhook REAL, record BLOB NOT NULL);
    CREATE INDEX tasks_owner ON tasks (owner, id) WHERE owner IS NOT NULL;
    CREATE INDEX tasks_queued ON tasks (queued, id) WHERE queued IS NOT NULL;
    CREATE INDEX tasks_timer ON tasks (timer) WHERE timer IS NOT NULL;
    CREATE INDEX tasks_webhook ON tasks (webhook) WHERE webhook IS NOT NULL;
    CREATE TABLE events (task TEXT, seq INTEGER, kind TEXT NOT NULL, at REAL NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (task, seq));
    CREATE TABLE entries (task TEXT, name TEXT, value BLOB NOT NULL, PRIMARY KEY (task, name));
    CREATE TABLE keys (key TEXT PRIMARY KEY, expires REAL, value BLOB NOT NULL);
    CREATE INDEX keys_expires ON keys (expires) WHERE expires IS NOT NULL;
    CREATE TABLE changes (number INTEGER PRIMARY KEY, writer BLOB NOT NULL, tasks TEXT NOT NULL)
    """,
]


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA secure_delete = ON")  # an erased task must not linger in free pages
    db.execute("PRAGMA journal_size_limit = 16777216")
    return db


def prepare(path: Path) -> None:
    """Create or migrate the file in one transaction. One that is newer, or not ours, is only read."""
    try:
        with locked(path.parent):
            # Closing any descriptor of a file drops the process's locks on it, so one that exists is left alone.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
                found = _format_of(db, path)
            with contextlib.closing(connect(path)) as db:
                db.execute("PRAGMA journal_mode = WAL")
                if found < len(MIGRATIONS):
                    stamp = f"PRAGMA user_version = {len(MIGRATIONS)}; PRAGMA application_id = {_APPLICATION}"
                    db.executescript(f"BEGIN IMMEDIATE; {';'.join(MIGRATIONS[found:])}; {stamp}; COMMIT")
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise SetupError(
            f"The task store {path} cannot be used ({reason}). Choose another with --store or --state-dir."
        ) from None


def _format_of(db: sqlite3.Connection, path: Path) -> int:
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if found > len(MIGRATIONS):
        raise newer_format(str(path), found)
    ours = db.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION
    if not ours and (found or db.execute("SELECT 1 FROM sqlite_master").fetchone()):
        raise sqlite3.DatabaseError("it is another program's database")
    return found

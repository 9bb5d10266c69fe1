"""The file's format, and the way from each older one to it."""

from __future__ import annotations

from pathlib import Path

from agentserve.storage.sqlite.files import prepare_file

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
    # Format 2 adds to tasks' records and steps' entries, and reads those of format 1 as they are.
    "SELECT 1",
]


def prepare(path: Path) -> None:
    prepare_file(path, b"agsv", MIGRATIONS, "The task store", "Choose another with --store or --state-dir.")

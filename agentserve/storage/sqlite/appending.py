"""Makes many appends in a few statements, since each statement from Python has to wait for the GIL."""

from __future__ import annotations

import functools
import itertools
import sqlite3
import time
from collections.abc import Sequence
from typing import Any

from agentserve.storage.contract import Append

# Rows are padded to a multiple of this, so that few statements have to be compiled and kept.
_STEP = 16
_MOST_ROWS = 512

_STALE = """SELECT column1 FROM (VALUES {}) WHERE column1 NOTNULL AND NOT EXISTS (SELECT 1 FROM records
    WHERE kind = ? AND id = column1 AND revision = column2 AND coalesce(expires > ?, true))"""
_UPDATE = """UPDATE OR IGNORE records SET revision = column2, body = column3,
    indexes = coalesce(column4, indexes) FROM (VALUES {}) WHERE kind = ? AND id = column1"""
_LOG = """WITH items AS (VALUES {}) INSERT OR ROLLBACK INTO logs (kind, id, seq, item, data, at)
    SELECT ?, * FROM items WHERE column1 NOTNULL"""


def apply(db: sqlite3.Connection, kind: str, appends: Sequence[Append]) -> list[bool]:
    """In a transaction. Whether each was made."""
    if sqlite3.sqlite_version_info < (3, 33):  # it lacks UPDATE FROM
        return [False] * len(appends)
    stale = {id for (id,) in _run(db, _STALE, [(one.id, one.expected) for one in appends], kind, time.time())}
    made = [one for one in appends if one.id not in stale]
    _run(db, _UPDATE, [(one.id, one.revision, one.body, one.indexes_json()) for one in made], kind)
    _run(db, _LOG, [(one.id, *item) for one in made for item in one.items], kind)
    return [one.id not in stale for one in appends]


def _run(db: sqlite3.Connection, statement: str, rows: Sequence[tuple[Any, ...]], *more: Any) -> list[Any]:
    found: list[Any] = []
    for start in range(0, len(rows), _MOST_ROWS):
        page, width = rows[start : start + _MOST_ROWS], len(rows[0])
        spare = -len(page) % _STEP
        values = [*itertools.chain.from_iterable(page), *[None] * (spare * width), *more]
        found += db.execute(_with_places(statement, len(page) + spare, width), values)
    return found


@functools.cache
def _with_places(statement: str, rows: int, width: int) -> str:
    return statement.format(",".join([f"({','.join('?' * width)})"] * rows))

"""Overwrites the copies of deleted rows that `secure_delete` misses.

Those are in the write-ahead log (WAL), and in the unused middle of a table's pages: when SQLite moves rows between
pages, it leaves their old bytes there. Only VACUUM clears that, and it stops all writers for as long as it takes to
copy the file, and needs room for the copy. So those bytes, which SQLite never reads, are overwritten in the file.
See "B-tree Pages" in https://www.sqlite.org/fileformat2.html.

Call these outside a transaction, on the thread that writes.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import struct
import time
from pathlib import Path

from agentserve.storage.sqlite.files import connect

SLICE = 8 * 1024 * 1024  # other writers wait while this much is read
_TABLE_LEAF = 13
_HEADER = struct.Struct(">BHHHB")  # type, first free block, cells, start of their contents, fragments
_PATIENCE_MS = 250

# Closing any descriptor of a database would drop this process's locks on it, so each stays open. By inode.
_descriptors: dict[tuple[int, int], int] = {}


def clear_slice(db: sqlite3.Connection, path: Path, start: int) -> bool:
    """Of the file, from that offset. False if a reader of an older state, such as a backup, is in the way."""
    db.execute("BEGIN IMMEDIATE")
    try:
        # With the write lock held and the whole WAL copied, nobody else has anything to write to the file.
        if not _copy_wal(path):
            return False
        [(page_size,)], [(pages,)] = db.execute("PRAGMA page_size"), db.execute("PRAGMA page_count")
        if _clear(_descriptor(path), start, page_size, pages):
            # A cached page would bring its old bytes back. A commit empties the other connections' caches.
            db.execute("PRAGMA shrink_memory")
            [(version,)] = db.execute("PRAGMA user_version")
            db.execute(f"PRAGMA user_version = {version}")
            db.execute("COMMIT")
        return True
    finally:
        db.rollback()


def empty_wal(path: Path) -> bool:
    """False if a reader is in the way."""
    with contextlib.closing(connect(path)) as db:
        db.execute(f"PRAGMA busy_timeout = {_PATIENCE_MS}")
        [(busy, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return not busy


def _copy_wal(path: Path) -> bool:
    with contextlib.closing(connect(path)) as db:
        for _ in range(_PATIENCE_MS // 10):
            [(busy, frames, copied)] = db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            if not busy and 0 <= frames == copied:
                return True
            time.sleep(0.01)
    return False


def _clear(descriptor: int, start: int, page_size: int, pages: int) -> bool:
    """Whether there was anything to clear."""
    data, zeros, cleared = os.pread(descriptor, SLICE, start), bytes(page_size), False
    for page in range(0, len(data) - page_size + 1, page_size):
        kind, _, cells, contents, _ = _HEADER.unpack_from(data, page)
        # Overflow and free pages begin with a page's number, which in a huge file could pass for that type.
        if kind != _TABLE_LEAF or int.from_bytes(data[page : page + 4]) <= pages:
            continue
        first, end = _HEADER.size + 2 * cells, contents or 65536
        if first < end <= page_size and not data.startswith(blank := zeros[first:end], page + first):
            os.pwrite(descriptor, blank, start + page + first)
            cleared = True
    if cleared:
        os.fsync(descriptor)
    return cleared


def _descriptor(path: Path) -> int:
    found = path.stat()
    if (inode := (found.st_dev, found.st_ino)) not in _descriptors:
        _descriptors[inode] = os.open(path, os.O_RDWR)
    return _descriptors[inode]

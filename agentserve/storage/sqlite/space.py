"""Keeps a SQLite file from growing so far that nothing in it can be erased.

A commit goes to the write-ahead log (WAL), and a checkpoint later copies it into the file. If the file cannot
take it, the WAL never empties, and then nothing can be written. Erasing needs room too, since the zeros that
overwrite a record pass through the WAL. So the room for both is claimed before a commit, in a spare file.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path

from agentserve.storage.contract import StoreFull
from agentserve.storage.sqlite.files import WAL_BYTES_KEPT

_RESERVE = 1024 * 1024
_LARGEST_ERASE = 64 * 1024 * 1024
_STEP = 256 * 1024  # growth is checked once for this much
_BLOCK = 4096


class Space:
    """For the thread that writes. Several processes may each have one for a file."""

    def __init__(self, path: Path, db: sqlite3.Connection) -> None:
        self._path = path
        self._db = db
        self._page: int = db.execute("PRAGMA page_size").fetchone()[0]
        self._claimed = 0  # the size that the file is known to have room for

    @property
    def reserve(self) -> int:
        """The bytes that new records must leave to changes of those that exist, such as results and cancels."""
        return min(_RESERVE, _size_limit() // 8)

    def check(self, new_records: bool) -> None:
        """Call it before a commit. Raises StoreFull if the file could not take the transaction."""
        size = self._bytes("page_count")
        if size + _RESERVE <= self._claimed:
            return
        if new_records:
            size = max(size, size - self._bytes("freelist_count") + self.reserve)
        if size <= max(self._claimed, _size_of(self._path)):
            return
        # The WAL is under the same limit, and adds a header to each page.
        if size > (most := _size_limit() * 15 // 16):
            raise StoreFull(f"{self._path} would pass the limit on a file's size, which `ulimit -f` sets")
        held = _size_of(_spare_of(self._path))
        try:
            self._hold(self._spare_for(size := min(size + _STEP, most)))
        except OSError as error:
            _shrink_spare(self._path, held)
            raise StoreFull(f"{self._path} cannot grow: {error.strerror}") from None
        self._claimed = size

    def wal_is_oversized(self) -> bool:
        """As after a large write that failed."""
        with contextlib.suppress(OSError, sqlite3.Error):
            return self._wal_bytes() > min(_erase_room(self._bytes("page_count")), WAL_BYTES_KEPT) + _STEP
        return False

    @contextlib.contextmanager
    def released(self, erasing: bool) -> Iterator[None]:
        """Outside a transaction: gives up room and empties the WAL, for another try at a write.

        Another program may take that room meanwhile, so only an erase gets all of it.
        """
        self._claimed = 0
        try:
            with contextlib.suppress(OSError, sqlite3.Error):
                kept = _erase_room(self._bytes("page_count")) - self._wal_bytes() - 2 * _RESERVE
                _shrink_spare(self._path, 0 if erasing else max(0, kept))
                mode = "TRUNCATE" if self.wal_is_oversized() else "RESTART"
                [(patience,)] = self._db.execute("PRAGMA busy_timeout")
                try:
                    self._db.execute("PRAGMA busy_timeout = 250")  # a backup may read for long
                    self._db.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
                finally:
                    self._db.execute(f"PRAGMA busy_timeout = {patience}")
            yield
        finally:
            self.reclaim()

    def close(self) -> None:
        """Before the connection closes, which removes the WAL if the file can take what it holds."""
        try:
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        except sqlite3.Error:
            with self.released(erasing=True):
                pass
        with contextlib.suppress(OSError, sqlite3.Error):
            self._take(wanted := self._spare_for(self._bytes("page_count"), count_wal=False))
            _shrink_spare(self._path, wanted)

    def reclaim(self) -> None:
        """Take back the room that was given up."""
        with contextlib.suppress(OSError, sqlite3.Error):
            self._take(self._spare_for(self._bytes("page_count") + self.reserve))

    def _take(self, wanted: int) -> None:
        """Or as much of it as there is."""
        step = wanted
        while step >= _BLOCK and (held := _size_of(_spare_of(self._path))) < wanted:
            try:
                self._hold(min(held + step, wanted))
            except OSError:
                _shrink_spare(self._path, held)
                step //= 2

    def _spare_for(self, size: int, count_wal: bool = True) -> int:
        """What a checkpoint would add to a file of that size, and what the WAL lacks for an erase."""
        wal = min(self._wal_bytes(), WAL_BYTES_KEPT) if count_wal else 0
        return min(max(0, size - _size_of(self._path)) + max(_STEP, _erase_room(size) - wal), _size_limit())

    def _hold(self, size: int) -> None:
        with open(os.open(_spare_of(self._path), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as spare:
            if (held := spare.seek(0, os.SEEK_END)) < size and not _allocate(spare.fileno(), size):
                for start in range(held, size, _STEP):
                    spare.write(bytes(min(_STEP, size - start)))
            elif held > size + WAL_BYTES_KEPT:  # left by a large write
                spare.truncate(size)

    def _wal_bytes(self) -> int:
        return _size_of(Path(f"{self._path}-wal"))

    def _bytes(self, pragma: str) -> int:
        return int(self._db.execute(f"PRAGMA {pragma}").fetchone()[0]) * self._page


def _spare_of(path: Path) -> Path:
    return Path(f"{path}-spare")


def make_room_to_open(path: Path) -> None:
    """On a full disk, even reading needs room for the `-shm` file."""
    with contextlib.suppress(OSError):
        _shrink_spare(path, max(0, _size_of(_spare_of(path)) - _STEP))


def _shrink_spare(path: Path, size: int) -> None:
    with contextlib.suppress(OSError):
        if _size_of(_spare_of(path)) > size:
            os.truncate(_spare_of(path), size)


def _erase_room(size: int) -> int:
    """One record may be all of the file."""
    return min(size, _LARGEST_ERASE) * 33 // 32


def _allocate(descriptor: int, size: int) -> bool:
    """False where blocks can be had only by writing them."""
    if sys.platform == "darwin":
        return False
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF):
            raise
        return False
    return True


def _size_of(path: Path) -> int:
    """Without opening it: closing a descriptor of a database would drop this process's locks on it."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _size_limit() -> int:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit

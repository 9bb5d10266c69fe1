"""Where a catalogue is kept: rows by key, each numbered by its last change, so that a reader can catch up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

# The version of everything that a catalogue holds. Raising it takes a migration in each store.
FORMAT = 1
# A deleted row is remembered for this many changes. A reader that falls further behind reads everything.
DELETIONS_KEPT = 100_000


class Row(NamedTuple):
    key: str
    revision: int  # in a write, the one that it replaces; 0 for a row that is not there
    body: bytes  # empty for a deleted row
    vectors: bytes = b""


class CatalogueError(Exception):
    """The store cannot be read or written just now. A write that raises it may still have been made."""


class CatalogueStore(Protocol):
    async def open(self) -> bytes:
        """Returns the catalogue's own secret, 64 random bytes. Raises SetupError."""

    async def changes(self, after: int, limit: int) -> tuple[int, list[Row]]:
        """The revision up to which deletions are forgotten, and the next rows in order of revision."""

    async def write(self, rows: Sequence[Row]) -> bool:
        """All of them, durably, or none if one has changed since its `revision`."""

    async def keep_vectors(self, rows: Sequence[Row]) -> None:
        """For those rows that are still at their revision. No reader is told."""

    async def close(self) -> None: ...

"""What a store must do. It keeps records of any kind, and knows the rules of none.

An id may be any text. Kinds and the names of indexes and entries are ours: short, printable ASCII, so
users' text goes into one only as a digest. Times are seconds since the epoch.
"""

from __future__ import annotations

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from agentserve.storage.counters import Counters
from agentserve.storage.in_doubt import InDoubt
from agentserve.storage.presence import Presence

# The version of everything that a store holds. A new field raises it, and that takes a migration in each store.
FORMAT = 2
# As what a write expects: any revision, or none.
ANY = -1
# The kind of what is only bytes under a name, such as a used token or an idempotency key.
VALUE = "value"
LOG_BYTES_READ = 1024 * 1024


class StoreError(Exception):
    """The store cannot be used just now. A write that raised this may or may not have happened."""


class StoreFull(StoreError):
    """There is no room for a write, which did not happen. Deleting still works, and so may a small change."""


class Record(NamedTuple):
    """What is read and written whole. What grows belongs in its log or its entries."""

    kind: str
    id: str
    revision: int  # its writer's choice, from 1; never one that this id has had before
    body: bytes
    indexes: Mapping[str, float] = {}  # its time in each that lists it; 0 in one that `find` reads
    expires: float | None = None  # it is absent from then on; its log, entries and listings may await `tidy`

    @classmethod
    def value(cls, name: str, body: bytes, expires: float | None = None) -> Record:
        return cls(VALUE, name, new_revision(), body, {}, expires)

    def indexes_json(self) -> str:
        return _indexes_json(self.indexes)


def _indexes_json(indexes: Mapping[str, float]) -> str:
    """JSON has no infinity, which is how long some questions wait."""
    return orjson.dumps({name: min(at, 1e300) for name, at in indexes.items()}).decode()


class Logged(NamedTuple):
    """An item of a record's log. Its writer numbers it, from 1 and with no gaps."""

    seq: int
    kind: str  # one word
    data: bytes
    at: float


class Write(NamedTuple):
    """Replaces a record, and changes its log and its entries."""

    record: Record
    expected: int | None  # the stored revision; None means that there is none
    append: Sequence[Logged] = ()
    entries: Mapping[str, bytes | None] = {}  # None removes one
    trim: int = 0  # drop the log up to this number, which is not beyond its last
    cut_after: int | None = None  # and beyond this one, before appending
    delete: bool = False  # remove the record instead, with its log and entries

    @property
    def creates(self) -> bool:
        return self.expected is None and not self.delete

    def added_bytes(self) -> int:
        """Roughly. A body that replaces another adds nothing."""
        if self.delete:
            return 0
        body = len(self.record.body) if self.expected in (None, ANY) else 0
        entries = sum(len(name) + len(value or b"") for name, value in self.entries.items())
        return body + entries + sum(len(item.data) for item in self.append)


class Append(NamedTuple):
    """Adds to a record's log and replaces its body. Its expiry stays as it is."""

    id: str
    expected: int  # the stored revision
    revision: int
    body: bytes
    items: Sequence[Logged]
    indexes: Mapping[str, float] | None = None  # None leaves them as they are, which costs less

    def indexes_json(self) -> str | None:
        return None if self.indexes is None else _indexes_json(self.indexes)


class Outline(NamedTuple):
    """What a record has besides itself."""

    trimmed: int  # the number before the first item of its log, or 0 if that is empty
    entries: list[str]  # their names, in order


class Survey(NamedTuple):
    """What can be told of a store without opening it."""

    format: int | None  # None if there is no store there
    in_use: bool = False  # certainly so if another process has it open and has started its presence


class Store(ABC):
    """Many processes share one. A write returns only once it is durable, and any read then sees it.

    Every coroutine but `survey`, `open` and `close` raises StoreError, and nothing else, when the store fails.
    """

    product: str  # its kind, as people name it
    replicated = False  # servers on several machines may share it
    uses_docket = False  # to carry word of queued tasks, where others have only `watchers`
    presence: Presence  # `close` stops it

    def __init__(self) -> None:
        # By kind, but not VALUE. One is called in a task with the id of each record that another process writes,
        # or with None when some may have been missed. There may be calls to spare. A write of this process
        # that failed or was cancelled, and is made all the same, counts as another's.
        self.watchers: dict[str, Callable[[str | None], None]] = {}
        self._in_doubt = InDoubt()
        self._renewed: dict[tuple[str, str], Record] = {}  # as `renew` last wrote each whole

    @abstractmethod
    def __str__(self) -> str:
        """Where it is, without any password."""

    @abstractmethod
    async def survey(self) -> Survey:
        """Call while it is not open. It creates and migrates nothing, and may raise SetupError."""

    @abstractmethod
    async def open(self) -> None:
        """Create or migrate the store, or raise SetupError."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def write(self, *writes: Write) -> bool:
        """All of them, or none and False if one does not find what it expects. Each is to another record."""

    @abstractmethod
    async def append(self, kind: str, appends: Sequence[Append]) -> list[bool]:
        """Whether each was made, for far less than a write of each costs. Each is to another record.

        One that would be held up, or needs a full store's reserve, may be refused where `write` would make it.
        """

    @abstractmethod
    async def get(self, kind: str, id: str) -> Record | None: ...

    async def get_many(self, kind: str, ids: Sequence[str]) -> list[Record]:
        """Those that are there, in the order of `ids`."""
        return [record for id in ids if (record := await self.get(kind, id))]

    @abstractmethod
    async def find(self, kind: str, index: str, before: str | None, limit: int) -> list[Record]:
        """The records that an index lists at 0 and whose ids sort below `before`, highest first."""

    @abstractmethod
    async def due(
        self, kind: str, index: str, until: float, limit: int, since: float = -math.inf
    ) -> list[str]:
        """The ids that an index lists from `since` to `until`, both included: earliest first, then by id."""

    @abstractmethod
    async def count(self, kind: str, index: str) -> int: ...

    @abstractmethod
    async def sizes(self, kind: str, group: str) -> dict[str, int]:
        """`count` of each index that lists anything and whose name is `group`, a slash and more."""

    @abstractmethod
    async def log(self, kind: str, id: str, after: int, limit: int) -> list[Logged]:
        """From number `after` + 1, so nothing if that is trimmed. It stops once it holds LOG_BYTES_READ."""

    @abstractmethod
    async def entry(self, kind: str, id: str, name: str) -> bytes | None: ...

    @abstractmethod
    async def entries(self, kind: str, id: str, prefix: str) -> dict[str, bytes]:
        """All whose names begin with `prefix`, which has only letters and colons."""

    @abstractmethod
    def scan(self, kind: str) -> AsyncIterator[Record]:
        """Every record that is there throughout, at least once and in any order."""

    @abstractmethod
    def scan_keys(self) -> AsyncIterator[tuple[str, str]]:
        """As `scan`, but the kind and id alone, and of every kind."""

    @abstractmethod
    async def outline(self, kind: str, id: str) -> Outline: ...

    @abstractmethod
    async def now(self) -> float:
        """The time by which records expire, which is the same for all who share the store."""

    def clock(self) -> float:
        """`now` without asking, carried forward from the last time that it was asked."""
        return time.time()

    @abstractmethod
    async def tidy(self) -> None:
        """Called now and then, to free what has expired, even in a full store. It also shows that writing works.

        Raises StoreFull until there is room for a new record like those that were refused, up to 1 MiB.
        """

    async def purge(self) -> None:  # noqa: B027 - a store that keeps no copies has nothing to do
        """Overwrite the copies of what has been deleted or has expired, as far as they are within our reach."""

    @abstractmethod
    def counters(self, folder: Callable[[], Path]) -> Counters:
        """Rate counters for all who share the store, for the caller to close. `folder` is the state folder."""

    async def setdefault(self, name: str, body: bytes, expires: float | None = None) -> bytes:
        """The value that all processes share under `name`: the first that any of them proposed."""
        while (found := await self.get(VALUE, name)) is None:
            if await self.write(Write(Record.value(name, body, expires), None)):
                return body
        return found.body

    async def renew(self, record: Record) -> None:
        """Write, again and again, a record that is this process's alone, changing only its body and expiry.

        To make that cheap, a store may tell no watcher, and put off moving the expiry while half of it is left.
        """
        last = self._renewed.pop(record[:2], None)
        # A full store takes a replacement sooner than a new record.
        if not (last and await self.write(Write(record, last.revision))):
            await self.write(Write(record, ANY))
        self._renewed[record[:2]] = record

    def _changed(self, kind: str, id: str) -> None:
        if watcher := self.watchers.get(kind):
            watcher(id)

    def missed_changes(self) -> None:
        """Tell the watchers that any record may have changed."""
        for watcher in self.watchers.values():
            watcher(None)


def new_revision() -> int:
    """For a record whose id may be used again after it has gone, so that a count could repeat."""
    return 1 + secrets.randbits(62)

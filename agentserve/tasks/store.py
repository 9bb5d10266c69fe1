"""What a task store must do. It knows no rule of a task's life: those are in `lifecycle`."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from agentserve.tasks.record import Index, Logged, Task


class StoreError(Exception):
    """The store cannot be used just now. A write that raised this may or may not have happened."""


class Swap(NamedTuple):
    """Replace a key's value if it is still `expected`. None stands for no value, as does an expired one."""

    key: str
    expected: bytes | None
    value: bytes | None
    expires: float | None = None


@dataclass(slots=True)
class Change:
    """One write, made whole or not at all. `task.revision` is already the new one; 1 creates the task."""

    task: Task
    events: list[Logged] = field(default_factory=list)
    entries: dict[str, bytes] = field(default_factory=dict)  # parameters, steps and answers; these overwrite
    swap: Swap | None = None
    now: float = field(
        default_factory=time.time
    )  # on the clock of waits and timeouts; leases go by the real one


class Store(Protocol):
    """Many processes share one. A write returns only once it is durable, and any read then sees it.

    Every method but `open` and `close` raises StoreError, and nothing else, when the store fails.
    """

    async def open(self, changed: Callable[[str | None], None]) -> None:
        """Create or migrate the store, or raise SetupError.

        From now on, call `changed` on the loop with the id of each task that another process writes or
        erases, or with None when some may have been missed. Calls to spare do no harm.
        """

    async def close(self) -> None: ...

    async def write(self, change: Change) -> bool:
        """False, with nothing written, unless the stored revision is the one before and the swap holds."""

    async def erase(self, task_id: str) -> None:
        """Remove a task, if it is there, with its events, its entries and its place in every index."""

    async def load(self, task_id: str) -> Task | None: ...

    async def events(self, task_id: str, after: int, limit: int) -> list[Logged]:
        """The next events in order. It may give fewer than `limit` to save memory, but one if there is one."""

    async def entry(self, task_id: str, name: str) -> bytes | None: ...

    async def entries(self, task_id: str, prefix: str) -> dict[str, bytes]:
        """All of a task's entries whose names begin with `prefix`, which has only letters and colons."""

    async def owned(self, owner: str, before: str | None, limit: int) -> list[Task]:
        """An owner's tasks whose ids sort below `before`, highest first. Anonymous ones need no index."""

    async def due(self, index: Index, until: float, limit: int) -> list[str]:
        """The ids that an index lists at or before `until`, earliest first."""

    async def count(self, index: Index) -> int: ...

    async def get(self, key: str) -> bytes | None:
        """A value that belongs to no task, such as an idempotency record."""

    async def swap(self, swap: Swap) -> bool: ...

    async def tidy(self) -> None:
        """Called now and then, to free what has expired. It writes, so it also shows that writing works."""


class Worker(Protocol):
    """The engine, as a delivery sees it. An id that is repeated, stale or unknown does no harm."""

    def take(self, task: Task) -> None:
        """Run a queued task here as soon as there is room."""

    async def attend(self, task_id: str) -> None:
        """As `take`, returning once the task needs no place here: it ended, waits, or is someone else's.

        It never raises, and cancelling it leaves the attempt running.
        """

    def knows(self, task_id: str) -> bool:
        """Whether the task is already waiting or running here."""


class Delivery(Protocol):
    """Brings the ids of queued tasks to workers, at least once.

    The store's `queued` index is its outbox: whatever stays listed there must be delivered again.
    Leases are not its concern, since the engine puts a dead worker's tasks back in that index.
    """

    async def start(self, worker: Worker) -> None: ...

    def offer(self, task: Task) -> None:
        """This process has just stored the task as queued. Also called after `stop`, for one handed back."""

    async def stop(self) -> None:
        """Deliver nothing more to this process, and return promptly. May be called twice, or before `start`."""


def read_task(record: bytes) -> Task:
    """A process that is still running when a newer one migrates the store meets fields that it lacks."""
    try:
        return Task.decode(record)
    except TypeError:
        raise StoreError("a task's record is in another version's format") from None


async def setdefault(store: Store, key: str, value: bytes, expires: float | None = None) -> bytes:
    """The value that all processes share under `key`: the first that any of them proposed."""
    while (found := await store.get(key)) is None:
        if await store.swap(Swap(key, None, value, expires)):
            return value
    return found

"""An attempt's chunks and progress, of which the log gets only what it does not hold already."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, auto

from agentserve.core.calls import Event
from agentserve.tasks import lifecycle
from agentserve.tasks.attempt import Attempt, patiently
from agentserve.tasks.record import Change

EVENT_OVERHEAD = 64  # what a row costs beyond its data, so that tiny events reach the cap too

_EVENTS_PER_READ = 1024
_KEPT_BY_THE_ENGINE = frozenset({"status", "ask", "answered", "result", "error"})


class Source(Enum):
    CODE = auto()
    RECORD = auto()  # of a finished step
    NEW_STEP = auto()  # that has begun while other branches are still being replayed


_source: ContextVar[Source] = ContextVar("where chunks come from", default=Source.CODE)


class Output:
    """A rerun's chunks are checked against the log. If they differ, `restarted` is logged, and they all follow."""

    def __init__(self, attempt: Attempt) -> None:
        self.restarted = False  # in this attempt, because of a difference
        self._attempt = attempt
        self._clear()

    def _clear(self) -> None:
        self._size = 0
        self._logged: list[bytes] = []  # chunks of earlier attempts
        self._position = 0  # in those, after the last that was sent again by running code
        self._unmatched: Counter[bytes] = Counter()
        self._matched: list[bytes] = []
        self._others: Counter[tuple[str, bytes]] = Counter()

    async def load(self) -> None:
        attempt, seen = self._attempt, 0
        repository, task = attempt.repository, attempt.task
        while events := await patiently(lambda: repository.events(task.id, seen, _EVENTS_PER_READ)):  # noqa: B023
            seen = events[-1].seq
            for _, kind, data, _ in events:
                if kind == "restarted":
                    self._clear()
                elif kind == "truncated":
                    self._size = attempt.policy.max_task_log + 1
                elif kind not in _KEPT_BY_THE_ENGINE:
                    self._size += len(data) + EVENT_OVERHEAD
                    if kind == "chunk":
                        self._logged.append(data)
                    else:
                        self._others[kind, data] += 1
        self._unmatched.update(self._logged)
        if attempt.after_crash and not self._logged:  # it voids nothing, so watchers may as well be told
            self._restart()

    async def emit(self, event: Event) -> None:
        if self._attempt.suspended:
            return
        if event.kind != "chunk":
            if self._others[event.kind, event.data]:
                self._others[event.kind, event.data] -= 1
                return
        elif self._unmatched:
            if self._matches(event.data):
                return
            if _source.get() is Source.NEW_STEP:
                self._matched.append(event.data)
            else:
                self._differ()
        self._log(event)
        await self._attempt.keep_up(len(event.data))

    def move_on(self) -> None:
        """The skill does something new, so progress is news from now on, even if it reads as before."""
        self._others.clear()

    def complete(self) -> None:
        """The skill has succeeded, so a logged chunk that it has not sent by now is not its own."""
        if self._unmatched:
            self._differ()

    def _matches(self, data: bytes) -> bool:
        if data not in self._unmatched:
            return False
        # Concurrent steps' chunks were logged as they came, while their records give them step by step.
        if _source.get() is not Source.RECORD:
            try:
                self._position = self._logged.index(data, self._position) + 1
            except ValueError:
                return False
        self._matched.append(data)
        self._unmatched[data] -= 1
        if not self._unmatched[data]:
            del self._unmatched[data]
        if not self._unmatched:
            self._logged, self._matched = [], []
        return True

    def _differ(self) -> None:
        matched, self.restarted = self._matched, True
        self._restart()
        for data in matched:
            self._log(Event("chunk", data))

    def _restart(self) -> None:
        self._clear()
        self._attempt.post(lifecycle.restart)

    def _log(self, event: Event) -> None:
        limit = self._attempt.policy.max_task_log
        was_full = self._size > limit
        self._size += len(event.data) + EVENT_OVERHEAD
        full = self._size > limit
        if was_full and event.kind != "progress":
            return
        if event.kind == "chunk" and not full:
            self._attempt.post_chunk(event.data)
            return

        def edit(change: Change) -> None:
            if event.kind == "progress" and not change.task.finished:
                change.task.progress = event.value
            if not full:
                lifecycle.log(change, event.kind, event.data)
            elif not was_full:
                lifecycle.log(change, "truncated", b'{"limit":%d}' % limit)

        self._attempt.post(edit)


@contextlib.contextmanager
def coming_from(source: Source) -> Iterator[None]:
    """Marks the chunks that are sent meanwhile, which reach `Output` through the users' middleware."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)

"""What one process knows of the store's queues: how long each is, and whose turn it is."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from agentserve.tasks.queues import Account, Demand, Queue

K = TypeVar("K")
V = TypeVar("V")

# The most ids that are kept in memory for one queue.
HEAD = 64
# One in this many of a caller's turns goes to its oldest task, or a chain of children would keep that out.
_OLDEST_EVERY = 8


@dataclass(eq=False, slots=True)
class QueueView:
    """One queue, as this process sees it."""

    queue: Queue
    size: int = 0  # at the last count, and as this process has changed it since
    head: dict[str, None] = field(default_factory=dict)  # its first ids; empty until they are read


class _CallersViews(dict[Demand, QueueView]):
    """One caller's."""

    turns = 0


class Turns(OrderedDict[K, V], Generic[K, V]):
    """Those who wait, from the one who was served longest ago."""

    _served: K | None = None

    def join(self, key: K, value: V) -> V:
        """A newcomer goes ahead only of the one just served, so that coming and going gains nobody a turn."""
        self[key] = value
        if self._served is not None and self._served in self:
            self.move_to_end(self._served)
        return value

    def serve(self, key: K) -> V:
        self._served = key
        self.move_to_end(key)
        return self[key]

    def in_turn(self, running: Mapping[K, int]) -> Iterator[V]:
        """Those with the fewest tasks running come first."""
        busy = []
        for key, value in self.items():
            if key in running:
                busy.append(key)
            else:
                yield value
        yield from (self[key] for key in sorted(busy, key=running.__getitem__))


class Backlog:
    """Tenants take turns, and within a tenant its callers do."""

    def __init__(self) -> None:
        self.demands: Counter[Demand] = Counter()  # how many queues have each
        # Top-level tasks only, which are what the caps count.
        self.total = 0
        self.of_tenant: Counter[str] = Counter()
        self.of_account: Counter[Account] = Counter()
        self._views: dict[str, QueueView] = {}
        self._tenants: Turns[str, Turns[Account, _CallersViews]] = Turns()

    def recount(self, sizes: Mapping[str, int]) -> None:
        for name in sizes.keys() - self._views.keys():
            self._open(Queue.parse(name))
        for name, view in list(self._views.items()):
            if (size := sizes.get(name, 0)) < len(view.head):  # some were taken elsewhere, or cancelled
                view.head.clear()
            self._resize(view, size)

    def add(self, queue: Queue, task_id: str) -> None:
        view = self._views.get(queue.name) or self._open(queue)
        if task_id not in view.head:
            if view.size == len(view.head) < HEAD:  # or it would pass those that are not read yet
                view.head[task_id] = None
            self._resize(view, view.size + 1)

    def include(self, queue: Queue, task_id: str) -> None:
        """As `add`, for a task that may have been counted already."""
        if (view := self._views.get(queue.name)) is None or view.size == len(view.head) < HEAD:
            self.add(queue, task_id)

    def fill(self, view: QueueView, ids: list[str]) -> None:
        """Give a queue the first ids that the store lists in it."""
        if self._views.get(view.queue.name) is view:
            view.head = dict.fromkeys(ids) | view.head
            self._resize(view, max(view.size if len(ids) >= HEAD else 0, len(view.head)))

    def next(
        self,
        tenants: Mapping[str, int],
        accounts: Mapping[Account, int],
        may_start: Callable[[Demand], bool],
        has_share: Callable[[Queue], bool],
    ) -> QueueView | None:
        """The queue to take from, or to `fill` first. `tenants` and `accounts` count the tasks that are running.

        A caller's children go before its other tasks, which keeps few parents waiting. Then the oldest does.
        """
        if startable := set(filter(may_start, self.demands)):
            for callers in self._tenants.in_turn(tenants):
                for views in callers.in_turn(accounts):
                    ready = [views[each] for each in views.keys() & startable if has_share(views[each].queue)]
                    if ready:
                        deep = views.turns % _OLDEST_EVERY != _OLDEST_EVERY - 1
                        return min(
                            ready,
                            key=lambda view: (-deep * view.queue.demand.depth, next(iter(view.head), "")),
                        )
        return None

    def take(self, view: QueueView) -> str:
        """Uses up its caller's turn."""
        account, task_id = view.queue.account, next(iter(view.head))
        self._tenants.serve(account.tenant).serve(account).turns += 1
        del view.head[task_id]
        self._resize(view, view.size - 1)
        return task_id

    def _open(self, queue: Queue) -> QueueView:
        account = queue.account
        callers = self._tenants.get(account.tenant) or self._tenants.join(account.tenant, Turns())
        views = callers.get(account) or callers.join(account, _CallersViews())
        views[queue.demand] = self._views[queue.name] = view = QueueView(queue)
        tally(self.demands, queue.demand, 1)
        return view

    def _resize(self, view: QueueView, size: int) -> None:
        account, demand = view.queue
        if (more := size - view.size) and not demand.depth:
            self.total += more
            tally(self.of_tenant, account.tenant, more)
            tally(self.of_account, account, more)
        view.size = size
        if not size:
            callers = self._tenants[account.tenant]
            del self._views[view.queue.name], callers[account][demand]
            tally(self.demands, demand, -1)
            if not callers[account]:
                del callers[account]
            if not callers:
                del self._tenants[account.tenant]


def tally(counts: Counter[K], key: K, more: int) -> None:
    """Keeps no key whose count is 0."""
    if count := counts.get(key, 0) + more:
        counts[key] = count
    else:
        counts.pop(key, None)

"""Decides which record, if any, belongs to each activity of a rerun."""

from __future__ import annotations

import asyncio
import functools
import heapq
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any, NamedTuple

from agentserve.core.definition import callables
from agentserve.core.ports import Activity
from agentserve.core.problems import Problem, quoted
from agentserve.tasks.workflow.arguments import ContentReader, Contents, bound_object, hash_of, identity_of
from agentserve.tasks.workflow.records import PREFIX, StepRecord

Flow = asyncio.Task[Any] | threading.Thread
_MOST_COMPARED = 1000


@dataclass(slots=True)
class Place:
    """Where an activity stands in the skill. Each asyncio task or thread carries on from its latest."""

    position: str = ""  # a digest of the activities that led here, which no timing changes
    since: float = 0.0  # when the skill last had to do with the journal here, on the monotonic clock
    previous: Place | None = None
    identity: str = ""
    contents: Contents | None = None
    flow: Flow | None = None  # where the activity was called for
    hint: str | None = None


@dataclass(order=True, slots=True)
class Occurrence:
    """One of the activities that have the same identity."""

    number: int
    tries: int = 0
    rival: bool = False


class _Claimant(NamedTuple):
    contents: Contents
    flow: weakref.ref[Flow]
    newest_task: float  # the number of the last asyncio task that had been made


class _Group:
    """The activities that have one identity, under one parent."""

    def __init__(self) -> None:
        self.next = 0
        self.reserved: set[int] = set()  # occurrences that are found by their contents, and not by counting
        self.unclaimed: dict[int, StepRecord] = {}
        self.failed: defaultdict[tuple[str, ...], list[Occurrence]] = defaultdict(list)
        self.claimants: dict[tuple[str, str], _Claimant] = {}  # the latest at each position
        self.lent: list[tuple[StepRecord, Contents]] = []  # records that went to a step with other objects
        self.by_position: defaultdict[str, list[int]] = defaultdict(list)  # the unclaimed that have hints
        self.shifted = False  # one of those was not at its position
        self.rivalry = False
        self.guessed = False  # a record went to a step whose objects do not prove that it is its own


class Matcher:
    """Equal activities are matched by starting order. Those with arrays or objects are matched by content.

    An object may be a service whose content changes by itself. So a step that matches no record takes
    the one that is left when all other steps have had their chance, as it would if only types counted.
    """

    def __init__(
        self,
        records: Collection[StepRecord],
        caught_up: Callable[[bool], Awaitable[None]],
        alias: tuple[str, str] | None = None,
    ) -> None:
        """`alias` is as for `identity_of`."""
        self._caught_up = caught_up
        self._alias = alias
        self._identities = {record.name.rpartition(PREFIX)[2].partition(":")[0] for record in records}
        self._groups: defaultdict[str, _Group] = defaultdict(_Group)
        self._changing: set[tuple[str, ...]] = set()  # types of objects whose content was seen to change
        # Format 1 kept no contents, so a group that it began is matched by counting alone.
        counted = {record.name.rpartition(":")[0] for record in records if record.order is None}
        first_tries = [
            (int(number), stem, record)
            for record in records
            for stem, _, number in [record.name.rpartition(":")]
            if (record.arrays, record.hint) != (None, None) and number.isdecimal() and stem not in counted
        ]
        for number, stem, record in sorted(first_tries, key=lambda found: found[0]):
            group = self._groups[stem]
            group.reserved.add(number)
            group.unclaimed[number] = record
            group.rivalry |= record.rival
            if record.hint is not None:
                group.by_position[record.position].append(number)

    @cached_property
    def _reader(self) -> ContentReader:
        return ContentReader()

    def place(self, activity: Activity, previous: Place) -> Place:
        """Safe on any thread."""
        step, bound, owners = activity.step, [], []
        unseen: list[Any] = []
        if step.key is not None:
            named = [activity.kind, step.name, step.key]
        elif activity.function is None:
            named = [activity.kind, step.name, *activity.arguments]
        else:
            for layer in callables.layers(activity.function):
                if isinstance(layer, functools.partial):
                    bound.append((layer.args, layer.keywords))
                elif (owner := bound_object(layer)) is not None:
                    owners.append(owner)
            named = [step.name, bound, *activity.arguments]
        identity = identity_of(named, unseen, self._identities, self._alias)
        unseen += owners
        contents = self._reader.contents(unseen) if unseen else None
        flow = (asyncio._get_running_loop() and asyncio.current_task()) or threading.current_thread()
        position = hash_of(previous.position + identity)
        return Place(position, monotonic(), previous, identity, contents, flow, activity.hint)

    async def claim(self, stem: str, label: str, place: Place) -> Occurrence:
        """Raises `conflict` where the step could be given another's record."""
        group, contents = self._groups[stem], place.contents
        if failed := group.failed.get(_content_key(contents)):
            return heapq.heappop(failed)
        rival = False
        if contents is not None:
            rival = self._meets_rival(group, place, contents)
            number = await self._by_content(group, place, contents)
            if group.rivalry and group.guessed:
                raise _ambiguous(label, contents)
            if number is not None:
                return Occurrence(number, rival=rival)
        if place.hint is not None and (number := await self._by_position(group, place)) is not None:
            return Occurrence(number)
        while group.next in group.reserved:
            group.next += 1
        group.next += 1
        return Occurrence(group.next - 1, rival=rival)

    def release(self, stem: str, place: Place, occurrence: Occurrence) -> None:
        """After a failure: the next equal step is another try at this one, with the same `step_key`."""
        heapq.heappush(self._groups[stem].failed[_content_key(place.contents)], occurrence)

    async def _by_position(self, group: _Group, place: Place) -> int | None:
        """A hint such as a random length may differ on each run, so it only chooses among records."""

        def here() -> list[int]:
            return [each for each in group.by_position[place.position] if each in group.unclaimed]

        records = [group.unclaimed[each] for each in here()]
        if all(each.hint != place.hint for each in records) and not all(each.settled for each in records):
            await self._caught_up(False)  # it may be a sibling's, which had begun when this one had not
        if not (numbers := here()):
            if (
                group.unclaimed and not group.shifted
            ):  # a deploy has changed what leads here, or this one is new
                await self._caught_up(False)
            numbers = list(itertools.islice(group.unclaimed, _MOST_COMPARED))
            group.shifted |= bool(numbers)
        if not numbers:
            return None
        number = next((each for each in numbers if group.unclaimed[each].hint == place.hint), numbers[0])
        del group.unclaimed[number]
        return number

    async def _by_content(self, group: _Group, place: Place, contents: Contents) -> int | None:
        def take(fits: Callable[[StepRecord], object]) -> int | None:
            for number, record in group.unclaimed.items():
                if record.arrays == contents.arrays and fits(record):
                    del group.unclaimed[number]
                    if not own(record):
                        group.lent.append((record, contents))
                        self._changing.add(contents.types)
                    group.guessed |= bool(contents.opaque) or not own(record)
                    return number
            return None

        def own(record: StepRecord) -> bool:
            return record.objects == contents.objects and (not contents.opaque or beside(record))

        def beside(record: StepRecord) -> bool:
            return record.position == place.position

        if (number := take(own)) is not None or not contents.objects:
            return number
        if any(own(record) and not _same_objects(contents, taker) for record, taker in group.lent):
            group.rivalry = True  # its record has gone to another
        if contents.types in self._changing and (number := take(beside)) is not None:
            return number
        if any(record.arrays == contents.arrays for record in group.unclaimed.values()):
            await self._caught_up(True)
        return number if (number := take(beside)) is not None else take(lambda record: True)

    def _meets_rival(self, group: _Group, place: Place, contents: Contents) -> bool:
        """Whether only timing puts this step after another that differs from it in nothing but objects."""
        if not contents.objects or place.flow is None:
            return False
        earlier = group.claimants.get(key := (contents.arrays, place.position))
        group.claimants[key] = _Claimant(contents, weakref.ref(place.flow), _newest_task())
        if earlier is None or _same_objects(contents, earlier.contents):
            return False
        flow = earlier.flow()
        ended = flow is None or (isinstance(flow, asyncio.Task) and flow.done())
        rival = not ended or _number_of(place.flow) <= earlier.newest_task
        group.rivalry |= rival
        return rival


def stem_of(parent: str | None, identity: str) -> str:
    """The name of an activity's records, less their numbers."""
    return f"{parent}/{PREFIX}{identity}" if parent else PREFIX + identity


def _content_key(contents: Contents | None) -> tuple[str, ...]:
    return () if contents is None else (contents.arrays, contents.objects)


def _same_objects(one: Contents, other: Contents) -> bool:
    pairs = zip(one.opaque, other.opaque, strict=False)
    return one.objects == other.objects and all(ours() is theirs() is not None for ours, theirs in pairs)


def _number_of(flow: Flow) -> float:
    """asyncio names its tasks in the order it makes them. Any other flow may be as old as the skill."""
    prefix, _, number = (flow.get_name() if isinstance(flow, asyncio.Task) else "").partition("-")
    return int(number) if prefix == "Task" and number.isdecimal() else 0


def _newest_task() -> float:
    return _number_of(asyncio.ensure_future(asyncio.sleep(0)))


def _ambiguous(label: str, contents: Contents) -> Problem:
    return Problem.of(
        "conflict",
        f"The task cannot go on: it ran step {quoted(label)} more than once at the same time, and the "
        f"arguments that differ ({', '.join(dict.fromkeys(contents.types))}) cannot be compared with their "
        f"records. Tell the steps apart with Step({quoted(label)}, key=...).",
    )

"""`ctx.sleep` in a task."""

from __future__ import annotations

import asyncio

from agentserve.core.ports import Activity
from agentserve.core.steps import Step
from agentserve.tasks import lifecycle
from agentserve.tasks.workflow.journal import JournalEntry, TaskJournal
from agentserve.tasks.workflow.order import settle
from agentserve.tasks.workflow.waits import State, Wait

_MOMENT_SECONDS = 0.002


async def sleep(journal: TaskJournal, until: float, hint: str, key: object) -> None:
    """The first run fixes the end. `hint` is the length or the time as the skill gave it, which may vary."""
    clock = journal.attempt.repository.clock

    async def run(entry: JournalEntry) -> None:
        resumed = "until" in entry.note
        end = entry.note.setdefault("until", until)
        if end > clock.now():
            if not resumed:
                entry.mark()
            entry.wait(Wait("sleep", None, end))
            await clock.sleep_until(end)
        elif resumed:
            await let_earlier_first(journal, entry, end)

    await journal.run(Activity("sleep", Step("sleep", key=key), (), run, hint=hint if key is None else None))


async def let_earlier_first(journal: TaskJournal, entry: JournalEntry, end: float) -> None:
    """Waits that all ran out while no attempt was there end in the order in which they would have."""

    def is_earlier(other: JournalEntry) -> bool:
        if other.record.settled or other.activity.kind not in ("sleep", "signal"):
            return False
        signalled = other.activity.kind == "signal" and entry.activity.kind == "sleep"
        if signalled and lifecycle.has_signal(journal.attempt.task, other.record.label):
            return True
        return (until := other.note.get("until")) is not None and until < end

    entry.enter(State.HELD)
    await journal.order.catch_up(patient=False)
    await settle()
    while earlier := [other for other in journal.open if is_earlier(other)]:
        last = max(earlier, key=lambda other: other.note.get("until") or 0)
        while last in journal.open and is_earlier(last):
            await asyncio.sleep(_MOMENT_SECONDS)

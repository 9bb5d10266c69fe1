"""`ctx.sleep` in a task."""

from __future__ import annotations

from agentserve.core.ports import Activity
from agentserve.core.workflow.steps import Step
from agentserve.tasks.workflow.journal import JournalEntry, TaskJournal
from agentserve.tasks.workflow.overdue import OverdueWaits
from agentserve.tasks.workflow.waits import Wait


async def sleep(journal: TaskJournal, overdue: OverdueWaits, until: float, hint: str, key: object) -> None:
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
            await overdue.let_earlier_first(entry)

    await journal.run(Activity("sleep", Step("sleep", key=key), (), run, hint=hint if key is None else None))

"""Stands in for time, approvers and senders of signals while `check_replay` runs a task."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, NoReturn

from agentserve.client.calls import payloads
from agentserve.client.calls.invocation import MOST_ASKINGS
from agentserve.core.outbound.options import Approval, Question
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem, quoted
from agentserve.server.runtime import Runtime
from agentserve.tasks.record import OpenQuestion, Task, principal_snapshot
from agentserve.tasks.workflow import questions, signals
from agentserve.tasks.workflow.journal import JournalEntry, TaskJournal
from agentserve.tasks.workflow.waits import State

Signals = Mapping[str, Any] | Sequence[tuple[str, Any]]

_POLL_SECONDS = 0.003
# The journal does not see what the skill does between its steps, so one look is not enough.
_CALM_LOOKS = 3
_STUCK_SECONDS = 1.0
_MOST_SKIPS = 1000


def in_order(given: Signals | None) -> list[tuple[str, Any]]:
    """Raises TypeError."""
    pairs = list(given.items() if isinstance(given, Mapping) else given or ())
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError("signals is a mapping from each name to its data, or a list of (name, data) pairs.")
    return pairs


class WaitDriver:
    """Ends the waits of one task and its descendants, one at a time, whenever all of them only wait."""

    def __init__(
        self, runtime: Runtime, unsent: Sequence[tuple[str, Any]], on_ask: Callable[[Question], Any] | None
    ) -> None:
        self._runtime = runtime
        self._repository = runtime.tasks.repository
        self._unsent = list(unsent)
        self._on_ask = on_ask
        self._journals: dict[str, TaskJournal] = {}  # of each task's latest attempt, the first task's first
        self._skips: list[float] = []

    def adopt(self, journal: TaskJournal, first: bool) -> None:
        """Ignores one that is neither the `first` task's nor a descendant's."""
        task = journal.attempt.task
        if first or task.parent in self._journals:
            self._journals[task.id] = journal
            journal.waits.parks = False  # or a straight run would be interrupted too

    def close(self) -> None:
        """Turns the clock back, so that a time which the skill waits until is as far off in the next run."""
        for journal in self._journals.values():
            journal.waits.parks = True
        self._repository.clock.skip(-sum(self._skips))

    async def run(self) -> NoReturn:
        """Raises a Problem for a wait that cannot be ended."""
        calm, since = 0, monotonic()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            calm += 1
            if not await self._is_resting() or (calm >= _CALM_LOOKS and await self._end_a_wait()):
                calm, since = 0, monotonic()
            elif calm > _CALM_LOOKS and monotonic() > since + _STUCK_SECONDS:
                for _, entry in self._waiting_for_signals():
                    raise Problem.of(
                        "input-required",
                        f"The skill waits for the signal {quoted(entry.record.label)} with no timeout, "
                        "and `signals` has none left for it.",
                    )

    def _live(self) -> list[TaskJournal]:
        return [journal for journal in self._journals.values() if not journal.attempt.task.finished]

    def _waiting_for_signals(self) -> list[tuple[TaskJournal, JournalEntry]]:
        entries = ((journal, entry) for journal in self._live() for entry in journal.open)
        return [(journal, entry) for journal, entry in entries if entry.activity.kind == "signal"]

    async def _is_resting(self) -> bool:
        if not self._journals or await self._runtime.tasks.queue_depth():
            return False
        first = next(iter(self._journals.values())).attempt.task
        return not first.needs_caller and all(map(self._only_waits, self._live()))

    def _only_waits(self, journal: TaskJournal) -> bool:
        """Not if it is about to hear from a child, or follows one on another server."""
        followed = (entry.note["task"] for entry in journal.open if entry.state is State.FOLLOWING)
        answering = any(entry.activity.kind == "answer" for entry in journal.open)
        for child in map(self._journals.get, followed):
            if child is None or (child.attempt.task.needs_caller and not answering):
                return False
        return journal.attempt.idle and journal.attempt.stored

    async def _end_a_wait(self) -> bool:
        tasks = [journal.attempt.task for journal in self._live()]
        for task in tasks:
            if task.question is not None and task.question.scope is not None:
                await self._approve(task, task.question, task.question.scope)
                return True
        waiting = {entry.record.label: journal for journal, entry in self._waiting_for_signals()}
        for place, (name, data) in enumerate(self._unsent):
            if name in waiting:
                del self._unsent[place]
                await self._send(waiting[name], name, data)
                return True
        ends = [entry.until for journal in self._live() for entry in journal.open if entry.until is not None]
        ends += [task.question.expires for task in tasks if task.question is not None]
        if ends:
            self._skip_to(min(ends))
        return bool(ends)

    def _skip_to(self, moment: float) -> None:
        if len(self._skips) >= _MOST_SKIPS:
            raise Problem.of(
                "timeout", f"The skill has not ended after {_MOST_SKIPS} waits. Give it a way to end sooner."
            )
        self._skips.append(max(moment - self._repository.clock.now(), 0))
        self._repository.clock.skip(self._skips[-1])

    async def _send(self, journal: TaskJournal, name: str, data: Any) -> None:
        send, attempt = self._runtime.dispatcher.resources.send_signal, journal.attempt
        assert send is not None
        await send(attempt.call, attempt.task.id, name, self._encoded(data, "The signal"), None)

    async def _approve(self, task: Task, asked: OpenQuestion, scope: str) -> None:
        if self._on_ask is None:
            detail = f"The skill asks for the approval {quoted(asked.text)}. Pass answers= to give it."
            raise Problem.of("input-required", detail)
        by = principal_snapshot(Principal("approver", [scope], tenant=task.tenant or None), {})
        refusal = None
        for _ in range(MOST_ASKINGS):
            answer = self._on_ask(Approval(asked.id, asked.text, asked.schema, refusal, scope=scope))
            data = self._encoded(await answer if inspect.isawaitable(answer) else answer, "The answer")
            try:
                await questions.answer(self._repository, task.id, asked.id, data, by, scope)
            except Problem as problem:
                if problem.code == "invalid-input":
                    refusal = problem
                    continue
            return
        assert refusal is not None
        raise refusal

    def _encoded(self, value: Any, what: str) -> bytes:
        return payloads.encode(value, what, self._runtime.dispatcher.limits.max_message)

    def check_names(self) -> None:
        """Raises the refusal of a signal that was never sent since no skill here declares it."""
        skills = [skill for agent in self._runtime.catalog.agents.values() for skill in agent.skills.values()]
        for name, _ in self._unsent:
            if self._journals and not any(name in skill.signals for skill in skills):
                task = next(iter(self._journals.values())).attempt.task
                signals.declared(
                    self._runtime.catalog.find(task.agent, task.version).skills[task.skill], name
                )

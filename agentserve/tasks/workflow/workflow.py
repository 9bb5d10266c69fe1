"""What `ctx` can do only in a task, joined to the core's ports."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from agentserve.core.ports import PendingQuestion
from agentserve.core.workflow.approvals import Decision
from agentserve.core.workflow.signals import CompiledSignal
from agentserve.core.workflow.usage import Usage
from agentserve.tasks.workflow import sleeps
from agentserve.tasks.workflow.journal import TaskJournal
from agentserve.tasks.workflow.questions import Questions, asked_before
from agentserve.tasks.workflow.signals import Signals
from agentserve.tasks.workflow.usage import UsageCounter


class TaskWorkflow:
    """One attempt's `Workflow` and `Respondent`. `usage` are the entries of what earlier attempts reported."""

    def __init__(self, journal: TaskJournal, usage: Mapping[str, bytes]) -> None:
        self._journal = journal
        self._stored_usage = usage

    async def ask(self, question: PendingQuestion) -> Any:
        return await self._questions.ask(question)

    async def approval(self, question: PendingQuestion) -> Decision:
        return await self._questions.approval(question)

    def asked_before(self, tool_call: str, key: object) -> bool:
        return asked_before(self._journal, tool_call, key)

    async def sleep(self, until: float, hint: str, key: object) -> None:
        await sleeps.sleep(self._journal, self._signals.overdue, until, hint, key)

    async def wait_for(self, name: str, signal: CompiledSignal, timeout: float | None) -> Any:
        return await self._signals.wait_for(name, signal, timeout)

    def add_usage(self, usage: Usage, step: str | None) -> bool:
        return not self._journal.attempt.suspended and self._usage.add(usage, step)

    @cached_property
    def _questions(self) -> Questions:
        return Questions(self._journal.attempt, self._journal)

    @cached_property
    def _signals(self) -> Signals:
        return Signals(self._journal)

    @cached_property
    def _usage(self) -> UsageCounter:
        return UsageCounter(self._journal.attempt, self._stored_usage)

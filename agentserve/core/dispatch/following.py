"""Follows a task on behalf of a request whose own protocol has no tasks, or others than ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from agentserve.core.calls import Call, Emit, Event, discard
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext

# These were meant for the request's own call.
_NOT_PASSED_ON = ("idempotency-key", "prefer")


def owners_question(task: Mapping[str, Any]) -> Any:
    """The task's open question, unless it is an approval that another caller must give."""
    question = task.get("question")
    return question if question and "scope" not in question else None


class FollowUps:
    """Operations on behalf of the request that made `first`, whose credentials may be good only once.

    `on_problem` is told of each problem that `result` raises.
    """

    def __init__(
        self, dispatcher: Dispatcher, first: Call, on_problem: Callable[[Problem], None] | None = None
    ) -> None:
        self._dispatcher = dispatcher
        self._first = first
        self._on_problem = on_problem

    def call(self, op: str, **operands: Any) -> Call:
        first = self._first
        meta = {name: text for name, text in first.meta.items() if name not in _NOT_PASSED_ON}
        call = Call(None, None, jsontext.dumps(operands), meta, first.transport, first.peer)
        call.op, call.principal, call.request_id = op, first.principal, first.request_id
        call.screened = first.screened
        call.base_url, call.resource, call.deadline = first.base_url, first.resource, first.deadline
        return call

    async def run(self, call: Call, emit: Emit = discard) -> Event:
        event = await self._dispatcher.dispatch(call, emit)
        self._first.principal = call.principal
        return event

    async def result(self, op: str, **operands: Any) -> Any:
        """Raises the operation's problem."""
        event = await self.run(self.call(op, **operands))
        if event.problem is None:
            return event.value
        if self._on_problem is not None:
            self._on_problem(event.problem)
        raise event.problem


class FollowedTask:
    """Each method is one of the `task.*` operations, and all but `watch` raise its problem."""

    def __init__(self, follow_ups: FollowUps, task_id: str) -> None:
        self.id = task_id
        self._follow_ups = follow_ups

    async def get(self, skill: CompiledSkill | None = None) -> Any:
        """Given a skill, any other's task is `task-not-found`."""
        task = await self._follow_ups.result("task.get", task=self.id)
        if skill is not None and (task["agent"], task["skill"]) != (skill.agent.key, skill.id):
            raise Problem.of("task-not-found", f"That task was not started by a call to {skill}.")
        return task

    async def watch(self, emit: Emit, on_call: Callable[[Call], object] | None = None) -> Event:
        """Emits every event from the first, and returns the last. `on_call` is given the call, to cancel it.

        A problem with no `seq` has ended only the watch, and not the task.
        """
        call = self._follow_ups.call("task.watch", task=self.id, after=0)
        if on_call is not None:
            on_call(call)
        return await self._follow_ups.run(call, emit)

    async def open_question(self, question_id: str) -> Any:
        """The question, or None if it has been closed since or is not the owner's to answer."""
        question = owners_question(await self.get())
        return question if question and question["id"] == question_id else None

    async def answer(self, question_id: str, answer: Any) -> None:
        """Does nothing if someone else was quicker, or the question has expired."""
        await self._unless_late("task.answer", question=question_id, data=answer)

    async def cancel(self) -> None:
        """Does nothing if the task has ended."""
        await self._unless_late("task.cancel")

    async def _unless_late(self, op: str, **operands: Any) -> None:
        try:
            await self._follow_ups.result(op, task=self.id, **operands)
        except Problem as problem:
            if problem.code != "conflict":
                raise

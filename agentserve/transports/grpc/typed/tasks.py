"""Follows a task for a typed call, whose response has room only for the skill's own output."""

from __future__ import annotations

from typing import Any

from agentserve.core.calls import Call, Emit, Event, discard
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext

TASK_ID = "task-id"


class FollowedTask:
    def __init__(self, dispatcher: Dispatcher, call: Call, task_id: str) -> None:
        self._dispatcher = dispatcher
        self._call = call
        self._id = task_id

    async def check(self, skill: CompiledSkill) -> None:
        """Raises unless the task is the caller's, and of this skill."""
        task = await self._read()
        if (task["agent"], task["skill"]) != (skill.agent.key, skill.id):
            raise Problem.of("task-not-found", f"That task was not started by a call to {skill}.")

    async def outcome(self, emit: Emit) -> Event:
        """Replays the task from its first event. An open question ends the call, but not the task."""

        async def relay(event: Event) -> None:
            if event.kind == "ask":
                question = (await self._read())["question"]
                if question is not None and question["id"] == event.value["id"]:
                    detail = (
                        "The task has a question. Answer it with the operation task.answer of AgentService, "
                        f"then call this method again with the metadata {TASK_ID}."
                    )
                    raise Problem.of("input-required", detail, task=self._id, question=question)
            elif event.kind == "truncated":
                detail = "The task made more chunks than its log keeps, so some are missing."
                raise Problem.of("too-large", detail, task=self._id)
            else:
                await emit(event)

        return await self._operate("task.watch", relay)

    async def _read(self) -> Any:
        event = await self._operate("task.get", discard)
        if event.problem is not None:
            raise event.problem
        return event.value

    async def _operate(self, op: str, emit: Emit) -> Event:
        first = self._call
        meta = {name: value for name, value in first.meta.items() if name != "prefer"}
        call = Call(None, None, jsontext.dumps({"task": self._id}), meta, first.transport, first.peer)
        call.op, call.deadline, call.base_url = op, first.deadline, first.base_url
        call.principal = first.principal  # a credential that is good for one use has had it
        event = await self._dispatcher.dispatch(call, emit)
        first.principal = call.principal
        return event

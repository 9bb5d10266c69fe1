"""A task, from its caller's side."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar, Unpack, overload

from agentserve.client.calls import payloads, results
from agentserve.client.calls.following import Follower
from agentserve.client.calls.invocation import is_passing
from agentserve.client.messages import Update
from agentserve.client.options import Options
from agentserve.client.uris import AgentUri
from agentserve.core.problems import Problem

T = TypeVar("T")
# Takes a task's id, one operation's options, and whether the task's server has been reached before.
Follow = Callable[[str, Options, bool], Follower]


class TaskHandle:
    """A task at an agent. Its methods raise a Problem, such as `task-not-found` or Unreachable.

    It holds no connection. Keep `uri` and `id`, and `Client.task` makes another in any process.
    """

    def __init__(self, uri: str | AgentUri, task_id: str, follow: Follow, known: bool) -> None:
        if not isinstance(task_id, str) or not task_id.strip("."):
            raise Problem.of("task-not-found", f"{task_id!r} is not a task's id.")
        self.id = task_id
        """The task's id."""
        self.uri = uri
        """The URI that leads to its agent."""
        self._follow = follow
        self._known = known

    def __repr__(self) -> str:
        return f"TaskHandle({self.id!r})"

    async def get(self) -> dict[str, Any]:
        """The task's record, as it is now. Raises `task-not-found` once it has been erased."""
        return await self._operate("task.get")

    async def status(self) -> str:
        """The `status` in the task's record, such as `running` or `succeeded`."""
        return str((await self.get())["status"])

    @overload
    async def result(self, *, returns: type[T], **options: Unpack[Options]) -> T: ...
    @overload
    async def result(self, *, returns: Any = Any, **options: Unpack[Options]) -> Any: ...
    async def result(self, *, returns: Any = Any, **options: Unpack[Options]) -> Any:
        """Wait for the end, through restarts, or raise the task's problem. Giving up leaves it running."""
        follower = self._follower(options)
        return await results.gather(follower, follower.outputs(), returns)

    @overload
    def stream(self, *, returns: type[T], **options: Unpack[Options]) -> AsyncGenerator[T, None]: ...

    @overload
    def stream(self, *, returns: Any = Any, **options: Unpack[Options]) -> AsyncGenerator[Any, None]: ...

    def stream(self, *, returns: Any = Any, **options: Unpack[Options]) -> AsyncGenerator[Any, None]:
        """The task's chunks, from the first."""
        follower = self._follower(options)
        return results.each(follower, follower.outputs(), returns)

    def watch(self, after: int = 0, **options: Unpack[Options]) -> AsyncGenerator[Update, None]:
        """The task's log with no gap and no repeat, ending with its `result` or `error`."""
        return self._follower(options).log(after)

    async def question(self) -> dict[str, Any]:
        """The question that is open now, also for an approver. Raises `conflict` if none is."""
        try:
            task = await self.get()
        except Problem as problem:
            if problem.status in (403, 404) and (listed := await self._listed_question()):
                return listed
            raise
        if not task.get("question"):
            raise Problem.of("conflict", f"The task is {task['status']}, and has no open question.")
        return dict(task["question"])

    async def answer(self, data: Any, question: str | None = None) -> dict[str, Any] | Any:
        """Answer the question of that id, or else the one that is open now. Raises `conflict` if none is.

        Returns the task's record, or None to an approver, who may not see it.
        """
        if question is None:
            question = (await self.question())["id"]
        text = payloads.encode(data, "The answer", self._follower({}).limit)
        return await self._operate("task.answer", question=question, data=text)

    async def signal(
        self, name: str, data: Any = None, *, idempotency_key: str | None = None
    ) -> dict[str, Any] | Any:
        """Send a signal that the task's skill declares. A repeat with the same key sends no second one.

        Returns the task's record, or None to a caller who is admitted by the signal's scope alone.
        """
        text = payloads.encode(data, "The signal", self._follower({}).limit)
        return await self._operate("task.signal", idempotency_key, name=name, data=text)

    async def steps(self) -> list[dict[str, Any]]:
        """The task's steps, in the order in which they began. An operator also gets results and errors."""
        return [step async for step in self._follower({}).listed("task.steps", "steps", task=self.id)]

    async def retry(self, from_step: str | None = None, *, idempotency_key: str | None = None) -> TaskHandle:
        """A new task that carries on where this one failed. `from_step`, an id or a name, is for operators."""
        task = await self._operate("task.retry", idempotency_key, **{"from": from_step})
        return TaskHandle(self.uri, task["id"], self._follow, known=True)

    async def cancel(self) -> dict[str, Any]:
        """Stop the task, and return its record. Raises `conflict` if it has ended some other way."""
        return await self._operate("task.cancel")

    async def delete(self) -> None:
        """Erase the task, stopping it if it still runs."""
        await self._operate("task.delete")

    async def _listed_question(self) -> dict[str, Any] | None:
        try:
            async with contextlib.aclosing(self._follower({}).listed("question.list", "questions")) as listed:
                async for question in listed:
                    if question.get("task") == self.id:
                        of_list = ("task", "asker", "asked", "agent", "skill")
                        return {name: question[name] for name in question if name not in of_list}
        except Problem as problem:
            if is_passing(problem):  # any other says that this caller, or this server, has no such list
                raise
        return None

    async def _operate(self, op: str, key: str | None = None, /, **operands: Any) -> dict[str, Any]:
        operation = self._follower({})
        operation.key = key
        outcome: dict[str, Any] = await operation.run(op, task=self.id, **operands)
        self._known = True
        return outcome

    def _follower(self, options: Options) -> Follower:
        return self._follow(self.id, options, self._known)

"""A task, from its caller's side."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar, Unpack, overload

from agentserve.client.calls import payloads, results
from agentserve.client.calls.following import Follower
from agentserve.client.messages import Update
from agentserve.client.options import Options
from agentserve.client.uris import AgentUri
from agentserve.core.problems import Problem

T = TypeVar("T")
# Takes one operation's options, and whether the task's server has been reached before.
Follow = Callable[[Options, bool], Follower]


class TaskHandle:
    """A task at an agent. Its methods raise a Problem, such as `task-not-found` or Unreachable.

    It holds no connection. Keep `uri` and `id`, and `Client.task` makes another in any process.
    """

    def __init__(self, uri: str | AgentUri, task_id: str, follow: Follow, known: bool) -> None:
        if not isinstance(task_id, str) or not task_id.strip("."):
            raise Problem.of("task-not-found", f"{task_id!r} is not a task's id.")
        self.id = task_id
        self.uri = uri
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

    async def answer(self, data: Any, question: str | None = None) -> dict[str, Any]:
        """Answer the question of that id, or else the one that is open now. Raises `conflict` if none is."""
        if question is None:
            task = await self.get()
            if not task.get("question"):
                raise Problem.of("conflict", f"The task is {task['status']}, and has no open question.")
            question = task["question"]["id"]
        text = payloads.encode(data, "The answer", self._follower({}).limit)
        return await self._operate("task.answer", question=question, data=text)

    async def cancel(self) -> dict[str, Any]:
        """Stop the task, and return its record. Raises `conflict` if it has ended some other way."""
        return await self._operate("task.cancel")

    async def delete(self) -> None:
        """Erase the task, stopping it if it still runs."""
        await self._operate("task.delete")

    async def _operate(self, op: str, **operands: Any) -> dict[str, Any]:
        outcome: dict[str, Any] = await self._follower({}).run(op, task=self.id, **operands)
        self._known = True
        return outcome

    def _follower(self, options: Options) -> Follower:
        return self._follow(options, self._known)

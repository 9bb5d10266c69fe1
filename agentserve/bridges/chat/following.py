"""The operation that reads a turn's log, and the usage of a turn that has none."""

from __future__ import annotations

import dataclasses
from collections import Counter

from agentserve.bridges.chat.events import Send
from agentserve.bridges.chat.transcript import Transcript
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.file_store import with_urls
from agentserve.core.ports import Service
from agentserve.core.problems import Problem, quoted, unavailable
from agentserve.core.workflow.usage import Usage
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.follower import following
from agentserve.tasks.record import Task, event_of

FOLLOW = "task.chat.follow"
NOTE = "task.chat.note"  # also the name of the task's entry


class ChatCall(Call):
    transcript: Transcript
    send: Send
    live = True  # or else the following ends with what is logged already
    usage: Counter[str] | None = None  # of a direct call, and those that it makes


class Following(Service):
    """Unlike `task.watch`, it ends at a question, and in a drain it sees out a turn that is running here."""

    def __init__(self, dispatcher: Dispatcher, engine: TaskEngine) -> None:
        self._engine = engine
        self._repository = engine.repository
        self._resources = dispatcher.resources
        self._stopping = False
        watch = dispatcher.operations["task.watch"]
        dispatcher.declare(
            dataclasses.replace(
                watch, name=FOLLOW, handler=self._follow, routes=(), summary=None, during_drain=True
            )
        )
        get = dispatcher.operations["task.get"]
        dispatcher.declare(dataclasses.replace(get, name=NOTE, handler=self._note, routes=(), summary=None))
        dispatcher.resources.usage_observers.append(_add_usage)

    async def stop_accepting(self) -> None:
        self._stopping = True
        self._repository.changed(None)

    async def _note(self, call: Call, emit: Emit) -> Event:
        task: Task = _ours(call).subject.task
        return Event("result", await self._repository.entry(task.id, NOTE) or b"null")

    async def _follow(self, call: Call, emit: Emit) -> Event:
        call = _ours(call)
        transcript, seen = call.transcript, 0
        with following(self._repository, call.subject.task) as follower:
            while True:
                task = await follower.latest()
                async for logged in follower.log(seen):
                    if not transcript.ended:
                        data = await with_urls(self._resources.file_store, call, logged.data)
                        asked = task.question.id if task.question else None
                        transcript.add(event_of(logged._replace(data=data)), task.usage, asked)
                seen = task.seq
                for event in transcript.take():
                    await call.send(event)
                if transcript.ended or not call.live:
                    return Event("result")
                if call.stopped is not None:  # by its own reader, which has stalled
                    raise call.stopped
                if self._is_elsewhere(task):
                    raise unavailable("The server is shutting down. The turn goes on: resume its stream.")

    def _is_elsewhere(self, task: Task) -> bool:
        """Whether a drain would wait in vain for this process to finish the task."""
        return self._stopping and (task.status != "running" or task.id not in self._engine.worker.attempts)


def _ours(call: Call) -> ChatCall:
    if not isinstance(call, ChatCall):
        raise Problem.of("malformed", f"The op {quoted(call.op)} is only for chat front ends.")
    return call


def _add_usage(call: Call | None, usage: Usage) -> None:
    while call is not None and not isinstance(call, ChatCall):
        call = call.parent
    if call is not None:
        call.usage = call.usage or Counter()
        call.usage.update(usage.amounts)

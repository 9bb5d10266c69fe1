"""Reads and follows our tasks for A2A callers. The task engine says whose a task is."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from time import monotonic
from typing import TypeAlias

from agentserve.bridges.a2a.callers import A2aCaller
from agentserve.bridges.a2a.outputs import Outputs
from agentserve.bridges.a2a.requests import A2aMessage
from agentserve.bridges.a2a.timeline import ChatTimeline, Timeline
from agentserve.client.foreign.a2a_parts import Json, spelled
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.definition.catalog import Catalog
from agentserve.core.ports import Service
from agentserve.core.problems import Problem, unavailable
from agentserve.core.values import jsontext
from agentserve.core.values.blob_links import id_in_url, unsigned_url
from agentserve.storage.contract import Logged
from agentserve.tasks.engine import TaskEngine
from agentserve.tasks.file_urls import TaskUrls
from agentserve.tasks.follower import following
from agentserve.tasks.record import Change, Task
from agentserve.tasks.repository import task_not_found

# Takes one of a stream's responses. It waits while the reader is behind.
Publish: TypeAlias = Callable[[Json], Awaitable[None]]

FIRST_MESSAGE = "a2a:message"


def answer_message(question_id: str) -> str:
    return f"a2a:answer:{question_id}"


def binding(message: A2aMessage) -> str:
    """The entry that says which question a message answers."""
    return "a2a:id:" + hashlib.sha256(message.message_id.encode()).hexdigest()


def stored(message: A2aMessage, taken: bytes) -> bytes:
    """`taken` is what was made of it. A URL that became a Blob there is kept without its signature."""
    kept = message.as_json()
    for part in kept["parts"]:
        if (blob_id := id_in_url(part.get("url", ""))) and b'"%b"' % blob_id.encode() in taken:
            part["url"] = unsigned_url(blob_id)
    return jsontext.dumps(spelled(kept)[0])


def lacks_room(problem: Problem) -> bool:
    """Whether it is the 503 for too many watchers."""
    return any(quota["policy"] == "max_watchers" for quota in problem.extensions.get("limits", ()))


class _Update(Event):
    """Carries a response through the dispatcher's pacing without writing it as JSON first."""

    def __init__(self, response: Json) -> None:
        super().__init__("chunk")
        self.response = response


class Tasks(Service):
    def __init__(self, catalog: Catalog, engine: TaskEngine, urls: TaskUrls) -> None:
        self._urls = urls
        self.repository = engine.repository
        self._catalog = catalog
        self._engine = engine
        self.outputs = {skill: Outputs(skill) for skill in catalog.skills()}
        self._stopping = False

    async def stop_accepting(self) -> None:
        self._stopping = True
        self.repository.changed(None)

    async def owned(self, caller: A2aCaller, call: Call, task_id: str) -> Task:
        """The task, if it is the caller's and this agent's."""
        agent = self._catalog.find(call.agent)
        task = await self._engine.operations.ownership.owned(call, task_id)
        if task.agent != agent.key:
            raise task_not_found()
        caller.admitted = caller.admitted or call
        return task

    async def find(self, caller: A2aCaller, task_id: str) -> Task:
        return await caller.work("task.a2a.read", lambda call, _: self.owned(caller, call, task_id))

    async def get(self, caller: A2aCaller, task_id: str, history: int | None) -> Json:
        async def work(call: Call, emit: Emit) -> Json:
            return await self.snapshot(
                await self.owned(caller, call, task_id), history, base_url=call.base_url
            )

        return await caller.work("task.a2a.read", work)

    async def wait(self, caller: A2aCaller, task_id: str, history: int | None) -> Json:
        """The task once it has ended or asks its owner; or as it is, if time or room for watchers runs out."""

        async def work(call: Call, emit: Emit) -> Json:
            latest = await self.repository.wait_until(
                task_id,
                lambda now: now.needs_caller or self._is_elsewhere(now),
                0.9 * (call.expires - monotonic()),
                lambda: self.owned(caller, call, task_id),
            )
            if latest is None:
                raise task_not_found()
            return await self.snapshot(latest, history, base_url=call.base_url)

        try:
            return await caller.work("task.a2a.wait", work)
        except Problem as problem:
            if not lacks_room(problem):
                raise
        return await self.get(caller, task_id, history)  # the message was taken, so a 503 would be untrue

    async def follow(
        self,
        caller: A2aCaller,
        task_id: str,
        publish: Publish,
        *,
        since: int,
        history: int | None,
        turn: bool,
    ) -> None:
        """Publish the task as it was at event `since`, then each update. A `turn` also ends at a question."""

        async def work(call: Call, emit: Emit) -> None:
            task = await self.owned(caller, call, task_id)
            timeline = await self._replay(task, min(since, task.seq), call.base_url)
            said = await self._history(task, timeline, history, call.base_url)
            await emit(_Update({"task": timeline.snapshot(said)}))
            timeline.keeping = False
            with following(self.repository, task) as follower:
                while True:
                    task = timeline.task = await follower.latest()
                    async for event in self._signed(task, follower.log(timeline.seq), call.base_url):
                        for update in timeline.apply(event):
                            await emit(_Update(update))
                    for update in timeline.note_waiting():
                        await emit(_Update(update))
                    if task.finished or (turn and task.needs_caller):
                        return
                    if self._is_elsewhere(task):
                        raise unavailable("The server is shutting down. The task goes on: subscribe again.")

        def forward(event: Event) -> Awaitable[None]:
            assert isinstance(event, _Update)
            return publish(event.response)

        await caller.work("task.a2a.follow", work, forward)

    async def snapshot(
        self, task: Task, history: int | None, artifacts: bool = True, base_url: str | None = None
    ) -> Json:
        timeline = await self._replay(task, task.seq, base_url)
        return timeline.snapshot(await self._history(task, timeline, history, base_url), artifacts)

    def timeline(self, task: Task) -> Timeline:
        skill = None
        with contextlib.suppress(Problem):
            skill = self._catalog.find(task.agent, task.version).skills.get(task.skill)
        outputs = self.outputs[skill] if skill else Outputs(None)
        return (ChatTimeline if outputs.is_chat else Timeline)(task, outputs)

    async def record(self, task_id: str, entries: dict[str, bytes]) -> None:
        def edit(change: Change) -> None:
            change.entries |= entries

        await self.repository.update(task_id, edit)

    def _is_elsewhere(self, task: Task) -> bool:
        """Whether a drain would wait in vain for this process to finish the task."""
        return self._stopping and (task.status != "running" or task.id not in self._engine.worker.attempts)

    async def _signed(
        self, task: Task, events: AsyncIterator[Logged], base_url: str | None
    ) -> AsyncIterator[Logged]:
        async for event in events:
            yield event._replace(data=await self._urls.sign(task, event.data, base_url))

    async def _replay(self, task: Task, until: int, base_url: str | None) -> Timeline:
        timeline = self.timeline(task)
        ended = task.finished and until == task.seq  # so its last event replaces every earlier status
        async for event in self._signed(task, self.repository.log(task.id, 0, until), base_url):
            if not ended or event.kind not in ("status", "progress"):
                timeline.apply(event)
        timeline.note_waiting()
        return timeline

    async def _history(
        self, task: Task, timeline: Timeline, length: int | None, base_url: str | None
    ) -> list[Json]:
        """The first message, then each question that is no longer the status, with its answer."""
        if length == 0:
            return []
        turns: list[Json | str] = [FIRST_MESSAGE]
        for question_id in timeline.answered:
            turns += [timeline.questions[question_id], answer_message(question_id)]
        found = []
        for turn in turns[-length:] if length else turns:
            if not isinstance(turn, str):
                found.append(turn)
            elif text := await self.repository.entry(task.id, turn):
                found.append(message := jsontext.loads(text))
                for part in message["parts"]:
                    if (blob_id := id_in_url(part.get("url", ""))) and part["url"] == unsigned_url(blob_id):
                        part["url"] = await self._urls.url(task, blob_id, base_url) or part["url"]
        return found

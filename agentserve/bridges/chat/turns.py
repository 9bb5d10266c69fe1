"""A turn as a front end holds it: something to follow, answer and stop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from agentserve.bridges.chat import events
from agentserve.bridges.chat.caller import Caller
from agentserve.bridges.chat.events import Question, Send
from agentserve.bridges.chat.following import FOLLOW, NOTE, ChatCall
from agentserve.bridges.chat.transcript import After, Transcript, question_of
from agentserve.conversations.replies import reply_id
from agentserve.core.calls import Event
from agentserve.core.problems import Problem, quoted


class Turn(ABC):
    @property
    def started(self) -> bool:
        """Whether its skill may have run, so that the same request again would run it twice."""
        return True

    @abstractmethod
    async def follow(self, send: Send) -> None:
        """Sends each event, the `Ending` included, unless the client goes away first."""

    @abstractmethod
    async def stop(self) -> None:
        """Does nothing if it has ended."""


class DirectTurn(Turn):
    """It runs while it is followed, and cannot ask."""

    def __init__(self, caller: Caller, call: ChatCall) -> None:
        self._caller = caller
        self._call = call

    @property
    def started(self) -> bool:
        return self._call.turn is not None

    async def follow(self, send: Send) -> None:
        call = self._call
        transcript = Transcript(call.request_id)

        async def emit(event: Event) -> None:
            if delta := transcript.more_text(event):
                return await send(delta)
            transcript.add(event, call.usage)
            if call.reply_meta:
                self._caller.headers |= call.reply_meta
            for each in transcript.take():
                await send(each)

        last = await self._caller.dispatch(call, emit)
        if not self._caller.gone:
            await emit(last)

    async def stop(self) -> None:
        self._call.cancel()


class TaskTurn(Turn):
    """It goes on when its client has gone. Each method is an operation, and raises its problem."""

    def __init__(self, caller: Caller, task_id: str, repeated: bool = False) -> None:
        self.task = task_id
        self.reply = reply_id(task_id)
        self.repeated = repeated  # an earlier request began it, so the client may have some of its reply
        self.after: After | None = None  # where `follow` begins; `answer` sets it
        self.exact = False  # as a `Transcript` may be
        self.live = True  # or else `follow` sends only what has happened so far, perhaps with no `Ending`
        self._caller = caller

    async def follow(self, send: Send) -> None:
        call = self._caller.operation(FOLLOW, task=self.task)
        call.transcript, call.send = Transcript(self.task, self.after, self.exact), send
        call.live = self.live
        problem = (await self._caller.dispatch(call)).problem
        if problem is not None and not (self._caller.gone or call.transcript.ended):
            call.transcript.end(events.Failed(problem, ongoing=problem.status != 404))
            for event in call.transcript.take():
                await send(event)

    async def get(self) -> Any:
        """The task."""
        return await self._caller.operate("task.get", task=self.task)

    async def note(self) -> Any:
        """What its protocol kept with it as it began, or None."""
        return await self._caller.operate(NOTE, task=self.task)

    async def question(self) -> Question | None:
        """The one that its user has to answer now."""
        asked = (await self.get())["question"]
        return question_of(self.task, asked) if asked and "scope" not in asked else None

    def owns(self, question_id: str) -> bool:
        return question_id.startswith(f"{self.reply}-q")

    async def answer(self, question_id: str, answer: Any) -> None:
        """Raises `conflict` unless that question is open, or has been given the same answer."""
        if not self.owns(question_id):
            raise not_open(question_id)
        own_id = question_id.removeprefix(f"{self.reply}-")
        await self._caller.operate("task.answer", task=self.task, question=own_id, data=answer)
        self.after = lambda question: question.id == question_id

    async def stop(self) -> None:
        try:
            await self._caller.operate("task.cancel", task=self.task)
        except Problem as problem:
            if problem.code != "conflict":
                raise


def not_open(question_id: str) -> Problem:
    return Problem.of("conflict", f"The conversation has no open question {quoted(question_id)}.")

"""A response that is stored: the part of a task's log between two of its questions."""

from __future__ import annotations

from typing import Any, Self

from agentserve.bridges.chat import events
from agentserve.bridges.chat.events import ChatEvent, Question
from agentserve.bridges.chat.openai import ids
from agentserve.bridges.chat.openai.exchange import OpenAiRequest, encode
from agentserve.bridges.chat.openai.ids import ResponseId
from agentserve.bridges.chat.openai.output import Json, Output
from agentserve.bridges.chat.turns import TaskTurn
from agentserve.core.problems import Problem


def not_found() -> Problem:
    """It does not repeat the id, which holds the conversation's and would reach the log."""
    return Problem.of("not-found", "There is no such response. It may have expired or been deleted.")


class StoredResponse:
    """`note` is kept with the task. Its `head` is what each response repeats of the first request."""

    def __init__(self, request: OpenAiRequest, id: ResponseId, note: Json) -> None:
        self.id = id
        self.turn = TaskTurn(request, id.task)
        self._request = request
        self._note = note

    @classmethod
    async def find(cls, request: OpenAiRequest, id: ResponseId | None) -> Self:
        """Raises `not-found` unless the task is the caller's."""
        try:
            note: Any = id and await TaskTurn(request, id.task).note()
        except Problem as problem:
            raise (not_found() if problem.status == 404 else problem) from None
        match note:
            case {"head": {"conversation": {"id": conversation}}} if id and id.conversation == conversation:
                return cls(request, id, note)
        raise not_found()

    @property
    def message(self) -> str:
        """The id of the user's message."""
        return str(self._note["message"])

    async def has_reply(self) -> bool:
        turn, heard = TaskTurn(self._request, self.id.task), set()

        async def send(event: ChatEvent) -> None:
            heard.add(type(event))

        turn.live = False
        await turn.follow(send)
        return not heard.isdisjoint([events.TextStart, events.WholePart])

    async def question(self) -> Question | None:
        """The one that it follows. That is closed already if its answer comes a second time."""
        if (asked := await self.turn.question()) is not None and asked.id == self.id.question:
            return asked
        turn, heard = TaskTurn(self._request, self.id.task), list[Question]()

        async def send(event: ChatEvent) -> None:
            if isinstance(event, events.Passed) and event.question.id == self.id.question:
                heard.append(event.question)

        turn.live = False
        await turn.follow(send)
        return heard[0] if heard else None

    async def so_far(self) -> Output:
        """Raises `not-found` for one that would follow a question which is still open."""
        return await self._read(live=False)

    async def send_so_far(self) -> None:
        await self._request.answer(encode((await self.so_far()).response()))

    async def send_whole(self) -> None:
        """Raises the turn's problem."""
        output = await self._read(live=True)
        if output.problem is not None:
            raise output.problem
        if not self._request.gone:
            await self._request.answer(encode(output.response()))

    async def stream(self, cursor: int) -> None:
        reading = _Reading(self.id, self._note, cursor)
        await self._request.stream(self._turn(reading, live=True), reading.add, eager=True)

    async def _read(self, live: bool) -> Output:
        reading = _Reading(self.id, self._note, None)

        async def send(event: ChatEvent) -> None:
            if isinstance(event, events.Failed) and event.ongoing:
                self._request.cut_off = True
                detail = f"{event.problem.detail} The response is {self.id.text()}."
                instance = event.problem.instance  # so it is on record already, without the id
                raise Problem(event.problem.status, detail, code=event.problem.code, instance=instance)
            reading.add(event)

        await self._request.follow(self._turn(reading, live), send)
        if reading.output is None:
            raise not_found()
        return reading.output

    def _turn(self, reading: _Reading, live: bool) -> TaskTurn:
        turn = TaskTurn(self._request, self.id.task)
        turn.exact, turn.live, turn.after = True, live, reading.begins_after if self.id.after else None
        return turn


class _Reading:
    def __init__(self, id: ResponseId, note: Json, cursor: int | None) -> None:
        self.output: Output | None = None
        self._id = id
        self._note = note
        self._cursor = cursor
        self._previous = id._replace(after=0)

    def begins_after(self, question: Question) -> bool:
        if question.id != self._id.question:
            self._previous = self._id.following(question)
        return question.id == self._id.question

    def add(self, event: ChatEvent) -> list[bytes]:
        if isinstance(event, events.Begun) and (event.after is not None or not self._id.after):
            head: dict[str, Any] = self._note["head"] | {"id": self._id.text()}
            if self._id.after:
                head["previous_response_id"] = self._previous.text()
            self.output = Output(head, self._note["label"], self._cursor, self._name)
        return self.output.add(event) if self.output else []

    def _name(self, question: Question) -> str:
        return self._id.following(question).text(ids.APPROVAL if question.approval else ids.QUESTION)

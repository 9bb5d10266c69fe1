"""Turns a call's chunks, or a task's log, into chat events. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from agentserve.bridges.chat import events
from agentserve.bridges.chat.events import ChatEvent, Question
from agentserve.bridges.waiting import approval_message, is_approval
from agentserve.conversations.replies import Piece, Reply, reply_id
from agentserve.core.calls import Event
from agentserve.core.problems import Problem
from agentserve.core.values.encoder import to_plain

# Picks the questions after which a client may already have the reply. The last that it picks counts.
After = Callable[[Question], bool]


def question_of(task_id: str, published: Mapping[str, Any]) -> Question:
    """Its id does not hold the task's, which is all that guards an anonymous caller's task."""
    text, schema = published["text"], published["schema"]
    name = f"{reply_id(task_id)}-{published['id']}"
    return Question(name, text, schema, published["expires"], is_approval(schema), published.get("tool_call"))


class Transcript:
    """`turn` is the id of the task, or else of the request. What is void before it is taken is never given.

    An `exact` one is the same whenever it is read, for a protocol that numbers its events. It gives what is void
    too, and ends at its first question even if that has been answered since.
    """

    def __init__(self, turn: str, after: After | None = None, exact: bool = False) -> None:
        self.ended = False
        self._turn = turn
        self._after = after
        self._exact = exact
        self._reply = Reply(reply_id(turn))
        self._begun: events.Begun | None = events.Begun(self._reply.id)  # until it is taken
        self._pending: list[ChatEvent] = []
        self._open: tuple[str, str] | None = None
        self._shown = False  # the client has parts
        self._shown_open: tuple[str, str] | None = None

    def take(self) -> list[ChatEvent]:
        """The events since the last time."""
        taken = self._pending if self._begun is None else [self._begun, *self._pending]
        if not self._shown:
            self._shown = any(isinstance(event, events.TextStart | events.WholePart) for event in taken)
        self._begun, self._pending, self._shown_open = None, [], self._open
        return taken

    def add(self, event: Event, usage: events.Usage = None, open_question: str | None = None) -> None:
        """`usage` and the id of the `open_question` are the task's, as of this event or later."""
        if event.kind == "chunk":
            try:
                piece = self._reply.add(event.data)
            except ValueError:  # from a version in which the skill was no chat
                return
            self._add_piece(piece)
        elif event.kind == "restarted":
            self._restart()
        elif event.kind == "ask":
            self._ask(event.value, usage, open_question)
        elif event.kind == "truncated":
            detail = "The reply is longer than its task's log (max_task_log), so the rest cannot be streamed."
            self.end(events.Failed(Problem.of("too-large", detail), usage))
        elif event.kind == "result":
            for piece in self._reply.finish(event.data):
                self._add_piece(piece)
            self.end(events.Finished(usage))
        elif event.problem is not None and event.kind == "error":
            stopped = event.problem.code == "cancelled"
            self.end(events.Stopped(usage) if stopped else events.Failed(event.problem, usage))

    def more_text(self, event: Event) -> events.TextDelta | None:
        """In place of `add` and `take`, for a token that only goes on with the text. None for any other event."""
        goes_on = event.kind == "chunk" and (last := self._reply.last) == self._open and not self._pending
        if goes_on and (text := self._reply.add_text(event.data)):
            return events.TextDelta("text", last[1], text)
        return None

    def end(self, ending: events.Ending) -> None:
        if not (self._exact and isinstance(ending, events.Failed) and ending.ongoing):  # or the text goes on
            self._close()
        self._pending.append(ending)
        self.ended = True

    def _add_piece(self, piece: Piece) -> None:
        key = piece["type"], piece["id"]
        if "text" not in piece:
            self._close()
            self._pending.append(events.WholePart(piece))
        elif piece["text"]:
            if key != self._open:
                self._close()
                self._open = key
                self._pending.append(events.TextStart(*key))
            self._pending.append(events.TextDelta(key[0], key[1], piece["text"]))

    def _close(self) -> None:
        if self._open is not None:
            self._pending.append(events.TextEnd(*self._open))
            self._open = None

    def _restart(self) -> None:
        if self._exact:
            self._close()
            self._reply = Reply(self._reply.id)
            self._pending.append(events.Restarted())
            return
        self._reply, self._pending, self._open = Reply(self._reply.id), [], self._shown_open
        self._close()
        if self._shown:
            self._pending.append(events.Restarted())

    def _ask(self, published: Mapping[str, Any], usage: events.Usage, open_question: str | None) -> None:
        question, is_open = question_of(self._turn, published), published["id"] == open_question
        self._close()
        if "scope" in published:
            self._pending += [events.Waiting(approval_message(published))] if is_open else []
        elif is_open or (self._exact and self._is_past_start()):
            self.end(events.Asked(question, usage))
        elif self._begun is not None and self._after is not None and self._after(question):
            earlier = to_plain(self._reply.message())["parts"]
            self._begun = events.Begun(self._reply.id, question, earlier)
            self._pending, self._shown = [], bool(earlier)
        else:
            self._pending.append(events.Passed(question))

    def _is_past_start(self) -> bool:
        return self._after is None or self._begun is None or self._begun.after is not None

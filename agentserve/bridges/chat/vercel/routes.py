"""Decides what a post from `useChat` is: a new message, an answer, or a turn to follow again."""

from __future__ import annotations

from collections.abc import Sequence

from agentserve.bridges.chat.endpoint import ChatEndpoint, begin_turn, last_of_user
from agentserve.bridges.chat.events import Question
from agentserve.bridges.chat.request import ChatRequest
from agentserve.bridges.chat.transcript import question_of
from agentserve.bridges.chat.turns import TaskTurn, not_open
from agentserve.bridges.chat.vercel.chunks import Encoder
from agentserve.bridges.chat.vercel.messages import QUESTION, ChatBody, UiMessage
from agentserve.core.dispatch.following import owners_question
from agentserve.core.messages import Message, Text
from agentserve.core.problems import Problem
from agentserve.transports.http.app import HttpApp


def mount(app: HttpApp) -> None:
    ChatEndpoint(app, "vercel", _run, _resume, {"x-vercel-ai-ui-message-stream": "v1"})


def _resume(turn: TaskTurn) -> Encoder:
    """The page builds its last message anew, and that began at the last question which a message answered."""
    turn.after = lambda question: not question.approval
    return Encoder()


async def _run(request: ChatRequest) -> tuple[TaskTurn, Encoder]:
    body = await request.read(ChatBody)
    if (last := body.continued()) is None:
        return await _turn_of(request, body), Encoder()
    kept, step = last.steps()
    for part in reversed(step):
        if (approval := part.approval) is not None and approval.approved is not None:
            turn = await request.asking(body.id, approval.id)
            await turn.answer(approval.id, {"approved": approval.approved, "note": approval.reason})
            return turn, Encoder(last.id, last.parts, part)
    # The page has some of a reply, and wants the rest.
    passed = {last.id, *(part.approval.id for part in kept if part.approval)}
    if last.id == (asked := _question_in(body.messages[:-1])):
        turn = await request.asking(body.id, asked)
    else:
        turn = await _turn_of(request, body)
    turn.after = lambda question: question.id in passed
    return turn, Encoder(last.id, kept)


async def _turn_of(request: ChatRequest, body: ChatBody) -> TaskTurn:
    """The one that the user's last message begins, has begun, or answers."""
    index, regenerate = last_of_user(body.messages), body.trigger == "regenerate-message"
    message, before = body.messages[index].as_message(), body.messages[:index]
    may_answer = not regenerate and body.message_id != message.id and index == len(body.messages) - 1
    if may_answer and (asked := _question_in(before)) is not None:
        try:
            return await _answer(await request.asking(body.id, asked), asked, message)
        except Problem as problem:
            if problem.code != "conflict":  # or else it is closed, and this is a message like any other
                raise
    history = (one.as_message() for one in before if one.role != "system")
    try:
        return await begin_turn(request, body.id, message, history, body.extras, regenerate)
    except Problem as problem:  # a page may send nothing but its last message
        question = _blocking_question(problem) if may_answer else None
        if question is None or question.approval:
            raise
    return await _answer(await request.asking(body.id, question.id), question.id, message)


async def _answer(turn: TaskTurn, question_id: str, message: Message) -> TaskTurn:
    if not all(isinstance(part, Text) for part in message.parts):
        raise Problem.of("invalid-input", "This message answers a question, so it can hold only text.")
    if (question := await turn.question()) is not None and question.approval:
        raise not_open(question_id)
    await turn.answer(question_id, message.text)
    return turn


def _question_in(messages: Sequence[UiMessage]) -> str | None:
    """The id of the one that the agent's last message ends with."""
    last = next((one for one in reversed(messages) if one.role == "assistant"), None)
    return last.parts[-1].id if last and last.parts and last.parts[-1].type == QUESTION else None


def _blocking_question(problem: Problem) -> Question | None:
    task, asked = problem.extensions.get("task"), owners_question(problem.extensions)
    return question_of(task, asked) if task and asked else None

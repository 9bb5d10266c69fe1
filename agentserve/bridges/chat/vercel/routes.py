"""Decides what a post from `useChat` is: a new message, an answer, or a turn to follow again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from agentserve.bridges.chat import events
from agentserve.bridges.chat.endpoint import ChatEndpoint, begin_turn, last_of_user
from agentserve.bridges.chat.events import Question
from agentserve.bridges.chat.request import ChatRequest
from agentserve.bridges.chat.transcript import question_of
from agentserve.bridges.chat.turns import TaskTurn, not_open
from agentserve.bridges.chat.vercel.chunks import Encoder
from agentserve.bridges.chat.vercel.history import ui_messages
from agentserve.bridges.chat.vercel.messages import QUESTION, ChatBody, UiMessage
from agentserve.core.dispatch.following import owners_question
from agentserve.core.messages import Message, Text
from agentserve.core.problems import Problem
from agentserve.transports.http.app import HttpApp


def mount(app: HttpApp) -> None:
    # The page makes the body of a refusal its error's message.
    headers = {"x-vercel-ai-ui-message-stream": "v1"}
    ChatEndpoint(app, "vercel", _run, _resume, _history, headers, plain_errors=True)


async def _history(request: ChatRequest, conversation: str) -> list[dict[str, Any]]:
    """With the part of a reply under way that `_resume` leaves out."""
    messages = await request.messages(conversation)

    async def add_earlier(event: events.ChatEvent) -> None:
        if isinstance(event, events.Begun) and event.earlier:
            messages.append({"id": event.reply, "role": "assistant", "parts": event.earlier})

    if turn := await request.under_way(conversation):
        turn.after, turn.live = _answered_by_message, False
        if all(message["id"] != turn.reply for message in messages):
            await turn.follow(add_earlier)
    return ui_messages(messages)


def _resume(turn: TaskTurn) -> Encoder:
    """The page builds its last message anew, and that began at the last question which a message answered."""
    turn.after = _answered_by_message
    return Encoder()


def _answered_by_message(question: Question) -> bool:
    return not question.approval


async def _run(request: ChatRequest) -> tuple[TaskTurn, Encoder]:
    body = await request.read(ChatBody)
    if (last := body.continued()) is None:
        await _pass_on_decision(request, body)
        return await _turn_of(request, body), Encoder()
    del body.messages[body.messages.index(last) + 1 :]  # such as a message that was refused
    kept, step = last.steps()
    for part in reversed(step):
        if (approval := part.approval) is not None and approval.approved is not None:
            turn = await request.asking(body.id, approval.id)
            await turn.answer(approval.id, approval.decision)
            return turn, Encoder(last.id, last.parts, part)
    # The page has some of a reply, and wants the rest.
    passed = {last.id, *(part.approval.id for part in kept if part.approval)}
    if last.id == (asked := _question_in(body.messages[:-1])):
        turn = await request.asking(body.id, asked)
    else:
        turn = await _turn_of(request, body)
    turn.after = lambda question: question.id in passed
    return turn, Encoder(last.id, kept)


async def _pass_on_decision(request: ChatRequest, body: ChatBody) -> None:
    """By itself a page sends only a response in its last message. Any other comes with its next message."""
    parts = (
        part for message in body.messages for part in message.parts if part.state == "approval-responded"
    )
    given = {part.approval.id: part.approval for part in parts if part.approval}
    if not (given and (turn := await request.under_way(body.id)) and (question := await turn.question())):
        return
    if question.approval and (approval := given.get(question.id)) and approval.approved is not None:
        await turn.answer(approval.id, approval.decision)


async def _turn_of(request: ChatRequest, body: ChatBody) -> TaskTurn:
    """The one that the user's last message begins, has begun, or answers."""
    index, regenerate = last_of_user(body.messages), body.trigger == "regenerate-message"
    message, before = body.messages[index].as_message(), body.messages[:index]
    again, is_last = regenerate or body.message_id == message.id, index == len(body.messages) - 1
    may_answer, asked = is_last and not again, _question_in(before)
    if asked is not None and again and await request.task_of(body.id, message.id) is None:
        turn = await request.under_way(body.id)
        if turn is None or (question := await turn.question()) is None or question.id != asked:
            raise Problem.of(
                "conflict",
                "That message was the answer to a question, and began no turn. "
                "Edit or regenerate from the message that led to the question, or send a new one.",
            )
        return await _answer(turn, asked, message)  # its first try did not go through
    if asked is not None and may_answer:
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

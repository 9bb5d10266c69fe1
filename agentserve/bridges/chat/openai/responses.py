"""Responses. Each is a turn of a stored conversation, and runs as a task."""

from __future__ import annotations

import contextlib
import secrets
import time
from typing import Any

from pydantic import BaseModel

from agentserve.bridges.chat.events import ChatEvent
from agentserve.bridges.chat.openai import content, ids, models, options
from agentserve.bridges.chat.openai.errors import invalid, unsupported
from agentserve.bridges.chat.openai.exchange import OpenAiRequest, encode
from agentserve.bridges.chat.openai.ids import ResponseId
from agentserve.bridges.chat.openai.output import Json, Output
from agentserve.bridges.chat.openai.stored import StoredResponse
from agentserve.bridges.chat.openai.unstored import begin_unstored
from agentserve.conversations.replies import reply_id
from agentserve.core.conversation import TurnOptions
from agentserve.core.dispatch.following import owners_question
from agentserve.core.messages import Message
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.checking import checked
from agentserve.core.values.schemas import admitted_types

_FROM_THE_START = -1


class _Named(BaseModel):
    id: str


class _Body(BaseModel):
    model: str | None = None
    input: Any = None
    instructions: str | None = None
    stream: bool | None = None
    store: bool | None = None
    background: bool | None = None
    previous_response_id: str | None = None
    conversation: str | _Named | None = None
    metadata: dict[str, str] | None = None

    @property
    def items(self) -> Any:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def head(self, model: str) -> Json:
        repeated = self.model_dump(include={"instructions", "previous_response_id"})
        repeated |= {"metadata": self.metadata or {}, "background": bool(self.background)}
        return repeated | {"model": model, "created_at": int(time.time()), "store": self.store is not False}


class _Query(BaseModel):
    stream: bool = False
    starting_after: int = _FROM_THE_START


async def create(request: OpenAiRequest) -> None:
    given = await request.read(Json)
    body = checked(_Body, given, "The request")
    options.refuse_unsupported(given)
    if body.previous_response_id is not None and body.conversation is not None:
        raise invalid("conversation", "send either that or previous_response_id.")
    if body.store is False:
        await _create_unstored(request, body, given)
        return
    response = await _answer(request, body) or await _begin(request, body, given)
    request.running = response.turn
    if body.stream:
        await response.stream(_FROM_THE_START)
    else:
        await (response.send_so_far() if body.background else response.send_whole())


async def retrieve(request: OpenAiRequest, id: str) -> None:
    query = checked(_Query, dict(request.http.query), "The query")
    response = await StoredResponse.find(request, ResponseId.read(id))
    if not query.stream:
        await response.send_so_far()
        return
    if response.id.after:
        await response.so_far()
    await response.stream(query.starting_after)


async def cancel(request: OpenAiRequest, id: str) -> None:
    response = await StoredResponse.find(request, ResponseId.read(id))
    await response.turn.stop()
    await response.send_so_far()


async def delete(request: OpenAiRequest, id: str) -> None:
    response = await StoredResponse.find(request, ResponseId.read(id))
    await request.operate("task.delete", task=response.id.task)
    await request.answer(jsontext.dumps({"id": id, "object": "response", "deleted": True}))


async def _create_unstored(request: OpenAiRequest, body: _Body, given: Json) -> None:
    model = await models.admit(request, body.model)
    for name in ("background", "previous_response_id", "conversation"):
        if getattr(body, name):
            raise unsupported(name, "with store=false there is nothing to come back to.")
    history, message = _read_input(body)
    params = options.parameters_for(request.skill, given)
    turn = await begin_unstored(request, message, history, params)
    head = body.head(model) | {"id": f"{ids.RESPONSE}_{secrets.token_hex(24)}"}
    output = Output(head, request.skill.agent.name, _FROM_THE_START if body.stream else None)
    if body.stream:
        await request.stream(turn, output.add)
        return

    async def send(event: ChatEvent) -> None:
        output.add(event)

    await request.follow(turn, send)
    if output.problem is not None:
        raise output.problem
    await request.answer(encode(output.response()))


async def _answer(request: OpenAiRequest, body: _Body) -> StoredResponse | None:
    """None unless the input ends with an answer. The task has all that comes before it."""
    items = [*content.each(body.items, "input")]
    item, at = items[-1] if items else ({}, "")
    answer: Any
    match item:
        case {"type": "mcp_approval_response"}:
            if not isinstance(item.get("approve"), bool):
                raise invalid(f"{at}.approve", "it should be true or false.")
            name, prefix = "approval_request_id", ids.APPROVAL
            answer = {"approved": item["approve"], "note": item.get("reason")}
        case {"type": "function_call_output"}:
            name, prefix, answer = "call_id", ids.QUESTION, item.get("output")
        case _:
            return None
    if (id := ResponseId.read(item.get(name), prefix)) is None or not id.after:
        raise invalid(f"{at}.{name}", "the agent has asked nothing by that id.")
    if body.previous_response_id is not None and len(items) > 1:
        raise unsupported(items[0][1], "an answer goes on with the same turn, so send it alone.")
    response = await StoredResponse.find(request, id)
    if prefix == ids.QUESTION and (question := await response.question()) is not None:
        answer = _typed(answer, dict(question.schema))
    await response.turn.answer(id.question, answer)
    request.repeatable = True
    return response


def _typed(output: Any, schema: Json) -> Any:
    """A function's output is always text, so an answer of another type comes as its JSON."""
    if isinstance(output, str) and "string" not in admitted_types(schema, schema):
        with contextlib.suppress(Problem):
            return jsontext.loads(output.encode())
    return output


async def _begin(request: OpenAiRequest, body: _Body, given: Json) -> StoredResponse:
    model = await models.admit(request, body.model)
    named = body.conversation.id if isinstance(body.conversation, _Named) else body.conversation
    request.expect_retries(given, names_conversation=bool(body.previous_response_id or named))
    earlier, message = _read_input(body)
    params, after = options.parameters_for(request.skill, given), None
    if body.previous_response_id is not None:
        _refuse_history(body)
        if (previous := ResponseId.read(body.previous_response_id)) is None:
            raise _no_previous()
        conversation, after = previous.conversation, await _last_message_of(request, previous)
    else:
        conversation = named or f"conv_{secrets.token_urlsafe(18)}"
    instructions = [each for each in earlier if each.role == "system"]
    turn_options = TurnOptions(earlier, after=after, instructions=instructions)
    head = body.head(model) | {"conversation": {"id": conversation}}
    note: Json = {"head": head, "label": request.skill.agent.name, "message": message.id}
    try:
        turn = await request.begin(message, conversation, turn_options, params, jsontext.dumps(note))
    except Problem as problem:
        if problem.code == "not-found" and after is not None:
            raise _no_previous(problem.instance) from None
        if problem.code == "conflict" and owners_question(problem.extensions):
            problem.detail += " Here, send an mcp_approval_response or a function_call_output."
        raise
    if turn.repeated:
        note = await turn.note()
    return StoredResponse(request, ResponseId(turn.task, 0, note["head"]["conversation"]["id"]), note)


def _read_input(body: _Body) -> tuple[list[Message], Message]:
    """Several messages from the user at its end are one turn."""
    earlier, message = content.users_turn(content.read_items(body.items), "input")
    start = next(
        (len(earlier) - n for n, each in enumerate(reversed(earlier)) if each.role == "assistant"), 0
    )
    parts = [part for each in earlier[start:] if each.role == "user" for part in each.parts]
    earlier[start:] = [each for each in earlier[start:] if each.role == "system"]
    if body.instructions:
        earlier.insert(0, Message.of(body.instructions, role="system"))
    return earlier, Message.of(*parts, *message.parts)


def _refuse_history(body: _Body) -> None:
    for item, at in content.each(body.items, "input"):
        if (item.get("type") or "message") != "message" or item.get("role") == "assistant":
            raise unsupported(
                at, "only the agent adds its own messages and results to a stored conversation."
            )


async def _last_message_of(request: OpenAiRequest, previous: ResponseId) -> str:
    """Its reply, unless it was stopped before it had one. With its task gone, the conversation will tell."""
    try:
        response = await StoredResponse.find(request, previous)
        status = (await response.turn.get())["status"]
    except Problem as problem:
        if problem.status not in (401, 404):  # a key that no agent knows gets 401 for a task that is gone
            raise
        status = None
    if status == "failed":
        raise invalid(
            "previous_response_id", "that response failed, and was not kept. Name the one before it."
        )
    if status == "cancelled" and not await response.has_reply():
        return response.message
    return reply_id(previous.task)


def _no_previous(instance: str | None = None) -> Problem:
    return Problem(
        404,
        "No conversation of this caller with this model has that response. It may have expired, or been "
        "dropped by going on from an earlier one.",
        code="previous_response_not_found",
        instance=instance,
        param="previous_response_id",
    )

"""The adapters' targets: a stored conversation as each framework's messages, and a model's output as parts."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter
from pydantic_ai import messages as native

from agentserve import Blob, Message, Problem
from agentserve.adapters.langgraph import files as graph_files
from agentserve.adapters.langgraph import messages as graph
from agentserve.adapters.openai_agents import messages as agents
from agentserve.adapters.pydantic_ai import messages as pydantic
from agentserve.conversations.replies import Reply
from agentserve.core.messages import FilePart, Part, ToolCall, ToolResult
from agentserve.core.values import jsontext
from agentserve.core.values.decoder import reader_for
from agentserve.core.values.encoder import to_plain
from benchmarks.fuzz.targets import target


def _history(data: bytes) -> list[Message]:
    """Nothing, unless a conversation could hold it. Stored files have been read by the time that it is translated."""
    try:
        history: list[Message] = reader_for(list[Message]).read(data, "It")
    except Problem:
        return []
    parts = (part for message in history for part in message.parts)
    return (
        [] if any(isinstance(part, FilePart) and isinstance(part.file, Blob) for part in parts) else history
    )


def _strict(data: bytes) -> str:
    """Raises for NaN, which no provider's JSON has."""
    return json.dumps(jsontext.loads(data), allow_nan=False)


def _stored(*chunks: str | Part) -> Message:
    reply = Reply("r")
    for chunk in chunks:
        reply.add(jsontext.dumps(to_plain(chunk)))
    return reply.message()


def _file(media_type: str) -> dict[str, Any]:
    return {"type": "file", "file": {"data": "YQ==", "media_type": media_type, "name": "a"}}


_CALL = ToolCall(id="c", name="f", arguments={"a": 1})
_RESULT = ToolResult(call="c", value={"b": 2})
_FOREIGN = [
    {"role": "system", "parts": ["a"]},
    {"parts": ["a", *map(_file, ("text/plain", "image/png", "audio/wav", "application/pdf"))]},
    to_plain(_stored("a", _CALL, _RESULT, "b", ToolCall(id="d", name="f", arguments=[1]))),
    {"role": "assistant", "parts": [{"type": "reasoning", "text": "a"}, _file("image/png")]},
]

_TURN = [
    native.ModelResponse([native.ThinkingPart("a", signature="s"), native.ToolCallPart("f", '{"a":1}', "c")]),
    native.ModelRequest([native.ToolReturnPart("f", {"b": 2}, "c")]),
    native.ModelResponse([native.TextPart("b")]),
]


@target(_FOREIGN, [to_plain(_stored(_CALL, _RESULT, "b", pydantic.transcript_of(_TURN, [_RESULT])))])
def pydantic_ai_history(data: bytes) -> None:
    """What is given to the framework can be kept with a reply, and given again."""
    given = pydantic.history_of(_history(data))
    calls = [part for one in given for part in one.parts if isinstance(part, native.BaseToolCallPart)]
    for call in calls:
        pydantic.call_of(call)
    again = pydantic.history_of([Message.of(pydantic.transcript_of(given, []), role="assistant")])
    responses = [sum(one.kind == "response" for one in messages) for messages in (given, again)]
    assert responses[0] == responses[1]


_BLOCKS = [
    {"type": "text", "text": "a"},
    {"type": "reasoning", "reasoning": "a"},
    {"type": "image", "base64": "YQ==", "mime_type": "image/png"},
]
_AI = {"content": _BLOCKS, "id": "m", "tool_calls": [{"id": "c", "name": "f", "args": {"a": 1}}]}
_RETURNED = graph.result_of(ToolMessage("a", tool_call_id="c", name="f", id="t"), False)


def _give_to_graph(history: list[Message]) -> None:
    given = graph.to_native(history)
    calls = [call["id"] for one in given if isinstance(one, AIMessage) for call in one.tool_calls]
    assert len(calls) == sum(isinstance(one, ToolMessage) for one in given)
    [*graph_files.referred_to(given), *map(graph_files.ids_written_in, given)]


@target(_FOREIGN, [to_plain(_stored(*graph.parts_of(AIMessage(**_AI), "p", None), _RETURNED))])
def langgraph_history(data: bytes) -> None:
    """Every tool call is given a result."""
    _give_to_graph(_history(data))


@target(_AI, {"content": "a", "additional_kwargs": {"reasoning_content": "b"}, "tool_calls": []})
def langgraph_output(data: bytes) -> None:
    """A message that LangChain accepts can be sent, stored and given back."""
    try:
        message = AIMessage(**json.loads(_strict(data)))
        message.content_blocks  # noqa: B018
    except Exception:
        return
    _give_to_graph([_stored(*graph.parts_of(message, "p", None))])


_ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "a"}]},
    {
        "type": "message",
        "id": "m",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "a", "annotations": []}],
    },
    {"type": "function_call", "id": "i", "call_id": "c", "name": "f", "arguments": '{"a":1}'},
]
_HOSTED = [
    {"type": "image_generation_call", "id": "g", "status": "completed", "result": "YQ=="},
    {"type": "mcp_call", "id": "h", "name": "f", "server_label": "s", "arguments": "{}", "output": "a"},
    {"type": "mcp_approval_request", "id": "q", "name": "f", "server_label": "s", "arguments": "{}"},
]
_OUTPUT = agents.output_item("c", "") | {"output": [{"text": "a"}, {"image_url": "data:a/b;base64,YQ=="}]}
_OUTPUTS = TypeAdapter(list[ResponseOutputItem])


def _give_to_agents(history: list[Message]) -> None:
    items = json.loads(jsontext.dumps(agents.items_of(history)))
    calls = Counter(item["call_id"] for item in items if item.get("type") == "function_call")
    assert all(call in map(agents.answered_by, items) for call in calls if call), items


@target(
    _FOREIGN,
    [to_plain(_stored(*agents.Chunks(True).rest(_ITEMS), *agents.result_parts(_OUTPUT, None, None)))],
    [to_plain(_stored(*agents.Chunks(True).rest(_HOSTED)))],
)
def openai_agents_history(data: bytes) -> None:
    """Every function call is given a result."""
    _give_to_agents(_history(data))


@target(_ITEMS, _HOSTED)
def openai_agents_output(data: bytes) -> None:
    """A response that has the API's form can be sent, stored and given back."""
    try:
        items = _OUTPUTS.validate_json(_strict(data), strict=True)
    except (ValueError, Problem):
        return
    _give_to_agents(
        [_stored(*agents.Chunks(True).rest([one.model_dump(exclude_unset=True) for one in items]))]
    )

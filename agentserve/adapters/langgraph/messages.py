"""LangChain's messages as parts, and back. One part of each carries the rest of it in its `metadata`."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from pydantic_core import to_jsonable_python

from agentserve.adapters.langgraph.files import reference_to
from agentserve.adapters.shared import NO_RESULT, arguments_of, fitted_call_id
from agentserve.core.blobs import Blob
from agentserve.core.messages import FilePart, Message, Part, Reasoning, Text, ToolCall, ToolResult
from agentserve.core.values import jsontext
from agentserve.core.values.attachments import File

M = TypeVar("M", bound=BaseMessage)

_NATIVE = "langchain"


def pieces_of(message: BaseMessage, part: str) -> Iterator[Text | Reasoning]:
    """The words of a message or of a chunk. `part` is the id of its text."""
    for block in message.content_blocks:
        match block:
            case {"type": "text", "text": str(text)} if text:
                yield Text(id=part, text=text)
            case {"type": "reasoning", "reasoning": str(text)} if text:
                yield Reasoning(id=f"{part}-reasoning", text=text)


def parts_of(message: AIMessage, part: str, streamed: str | None) -> list[Part]:
    """What is left to send of a message whose text was `streamed` already, if that is not None."""
    pieces = [*pieces_of(message, part)] if streamed is None else []
    text = "".join(piece.text for piece in pieces if isinstance(piece, Text))
    parts: list[Part] = [piece for piece in pieces if isinstance(piece, Reasoning)]
    native = _dump(message, *(["content"] if message.content == (streamed or text) else []))
    calls = [
        ToolCall(id=fitted_call_id(call["id"] or part), name=call["name"], arguments=call["args"])
        for call in message.tool_calls
    ]
    if text or streamed or not calls:
        parts.append(Text(id=part, text=text, metadata=native))
    else:
        calls[0].metadata = native
    for block in message.content_blocks:
        if block["type"] in ("image", "audio", "video", "file") and isinstance(
            data := block.get("base64"), str
        ):
            media_type = str(block.get("mime_type") or "application/octet-stream")
            with contextlib.suppress(ValueError):  # the message's metadata still has it
                parts.append(FilePart(file=File(data=base64.b64decode(data), media_type=media_type)))
    return [*parts, *calls]


def result_of(message: ToolMessage, denied: bool) -> ToolResult:
    """Without the artifact, which is for the program alone."""
    status: Literal["succeeded", "failed"] = "failed" if message.status == "error" else "succeeded"
    native = _dump(message, "content", "artifact", "tool_call_id")
    return ToolResult(
        call=fitted_call_id(message.tool_call_id),
        status="denied" if denied else status,
        value=message.content,
        metadata=native,
    )


def to_native(history: Sequence[Message]) -> list[BaseMessage]:
    """Every tool call is followed by its result, as providers demand."""
    native: list[BaseMessage] = []
    for message in history:
        if message.role == "assistant":
            native += _reply(message)
        elif message.role == "system":
            native.append(SystemMessage(message.text, id=native_id(message)))
        elif any(isinstance(part, FilePart) for part in message.parts):
            blocks = [block_of(part) for part in message.parts if isinstance(part, Text | FilePart)]
            native.append(HumanMessage([*blocks], id=native_id(message)))
        else:
            native.append(HumanMessage(message.text, id=native_id(message)))
    return native


def native_id(message: Message) -> str:
    """A caller chooses its own ids, and in a graph a message replaces any other of the same id."""
    return f"{message.role}:{message.id}"


def _reply(reply: Message) -> Iterator[BaseMessage]:
    said: list[tuple[AIMessage, dict[str | None, ToolResult]]] = []
    growing: AIMessage | None = None  # made of parts that carry no message
    for part in reply.parts:
        if isinstance(part, ToolResult):
            growing = None
            for message, results in reversed(said):
                if part.call not in results and _has_call(message, part.call):
                    results[part.call] = part
                    break
        elif not isinstance(part, Text | ToolCall):
            continue
        elif native := _restored(AIMessage, part, content=getattr(part, "text", "")):
            if growing is not None and not growing.tool_calls:  # streamed, but no node returned it
                said.pop()
            growing = None
            said.append((native, {}))
        elif isinstance(part, ToolCall) and said and not said[-1][1] and _has_call(said[-1][0], part.id):
            continue
        elif isinstance(part, ToolCall) or part.text:
            if growing is None:
                said.append((growing := AIMessage("", id=f"{reply.id}-{len(said)}"), {}))
            if isinstance(part, Text):
                growing.content = "\n\n".join(filter(None, [growing.text, part.text]))
            else:
                growing.tool_calls.append(
                    {"type": "tool_call", "id": part.id, "name": part.name, "args": arguments_of(part)}
                )
    for message, results in said:
        yield message
        for number, call in enumerate(message.tool_calls):
            call_id = call["id"] or ""
            result = results.get(fitted_call_id(call_id)) or ToolResult(
                call="", status="failed", value=NO_RESULT
            )
            yield _tool_message(result, f"{message.id}-{number}", call_id)


def _restored(kind: type[M], part: Part, **fields: Any) -> M | None:
    """None if the part carries no message, or one that another version wrote or that was changed since."""
    try:
        return kind(**fields | native) if (native := part.metadata.get(_NATIVE)) else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _has_call(message: AIMessage, call: str) -> bool:
    return any(fitted_call_id(each["id"] or "") == call for each in message.tool_calls)


def _tool_message(result: ToolResult, id: str, call: str) -> ToolMessage:
    if native := _restored(ToolMessage, result, content=result.value, tool_call_id=call):
        return native
    value = result.status if result.value is None and result.status != "succeeded" else result.value
    content = value if isinstance(value, str) else jsontext.dumps(value).decode()
    return ToolMessage(
        content, id=id, tool_call_id=call, status="success" if result.status == "succeeded" else "error"
    )


def block_of(part: Text | FilePart) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part.file, Blob):
        return reference_to(part.file)
    file, kind = part.file, part.file.media_type.partition("/")[0]
    if kind == "text":  # few providers take it as a file
        return {"type": "text", "text": file.data.decode(errors="replace")}
    block = {"type": kind, "base64": base64.b64encode(file.data).decode(), "mime_type": file.media_type}
    if kind in ("image", "audio", "video"):
        return block
    return block | {"type": "file", "extras": {"filename": file.name or "file"}}


def _dump(message: BaseMessage, *without: str) -> dict[str, Any]:
    fields = {name: value for name, value in message if value and name not in ("type", *without)}
    return {_NATIVE: to_jsonable_python(fields, bytes_mode="base64", fallback=str)}

"""The messages of both APIs, read as ours. `at` is always the value's place in the request, for `param`."""

from __future__ import annotations

import mimetypes
from collections.abc import Iterator
from typing import Any

from agentserve.bridges.chat.files import file_from_base64, file_from_url, stored_file
from agentserve.bridges.chat.openai.errors import invalid, unsupported
from agentserve.core.messages import FilePart, Message, Part, Reasoning, Text, ToolCall, ToolResult
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext

_LONGEST_ID = 256
_AUDIO_TYPES = {"mp3": "audio/mpeg"}


def each(given: Any, at: str) -> Iterator[tuple[dict[str, Any], str]]:
    """The objects of a list, each with its place."""
    if not isinstance(given, list):
        raise invalid(at, "it should be a list.")
    for number, item in enumerate(given):
        if not isinstance(item, dict):
            raise invalid(f"{at}[{number}]", "it should be an object.")
        yield item, f"{at}[{number}]"


def read_messages(given: Any) -> list[Message]:
    """Those of Chat Completions."""
    messages: list[Message] = []
    for item, at in each(given, "messages"):
        if item.get("role") == "tool":
            result = _result(_id(item, "tool_call_id", at), item.get("content"), f"{at}.content")
            _add(messages, "assistant", [result])
            continue
        role, parts = _role(item, at), _parts(item.get("content"), f"{at}.content")
        if role == "assistant":
            if isinstance(thought := item.get("reasoning_content"), str) and thought:
                parts.insert(0, Reasoning(text=thought))
            for call, place in each(item.get("tool_calls") or [], f"{at}.tool_calls"):
                kind = "custom" if call.get("type") == "custom" else "function"
                parts.append(_call(_id(call, "id", place), _object(call, kind, place), f"{place}.{kind}"))
        _add(messages, role, parts)
    return messages


def read_items(given: Any) -> list[Message]:
    """The input of Responses. Approvals have no part of ours, and are left out."""
    messages: list[Message] = []
    for item, at in each(given, "input"):
        match kind := item.get("type") or "message":
            case "message":
                _add(messages, _role(item, at), _parts(item.get("content"), f"{at}.content"))
            case "mcp_approval_request" | "mcp_approval_response":
                pass
            case _:
                _add(messages, "assistant", _agents_parts(kind, item, at))
    return messages


def users_turn(messages: list[Message], at: str) -> tuple[list[Message], Message]:
    """What came before, and the message to answer. Instructions may follow that one."""
    last = next((message for message in reversed(messages) if message.role != "system"), None)
    if last is None or last.role != "user" or not last.parts:
        raise invalid(at, "it should end with a user's message that has content.")
    return [message for message in messages if message is not last], last


def _add(messages: list[Message], role: Any, parts: list[Part]) -> None:
    """All that the agent did in one turn is one message, as it is in a stored conversation."""
    if not (role == "assistant" and messages and messages[-1].role == role):
        messages.append(Message(role=role, parts=[]))
    message = messages[-1]
    for part in parts:
        part.id = part.id or f"{message.id}-{len(message.parts) + 1}"
        message.parts.append(part)


def _role(item: dict[str, Any], at: str) -> str:
    if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
        raise invalid(f"{at}.role", f"{quoted(role)} is not a role that this server knows.")
    return "system" if role == "developer" else str(role)


def _agents_parts(kind: Any, item: dict[str, Any], at: str) -> list[Part]:
    match kind:
        case "reasoning":
            said = each(item.get("summary") or [], f"{at}.summary")
            return [Reasoning(text=_string(part, "text", place)) for part, place in said]
        case "function_call":
            return [_call(_id(item, "call_id", at), item, at)]
        case "function_call_output":
            return [_result(_id(item, "call_id", at), item.get("output"), f"{at}.output")]
        case "mcp_call":
            call = _call(_id(item, "id", at), item, at)
            if item.get("error") is not None:
                return [call, ToolResult(call=call.id, status="failed", value=item["error"])]
            return [call] if item.get("output") is None else [call, _result(call.id, item["output"], at)]
        case "image_generation_call":
            media_type = f"image/{item.get('output_format') or 'png'}"
            return [_file(_string(item, "result", at), f"{at}.result", media_type)]
    raise unsupported(f"{at}.type", f"this server cannot read an item of the type {quoted(kind)}.")


def _parts(content: Any, at: str) -> list[Part]:
    if content is None or isinstance(content, str):
        return [] if content is None else [Text(text=content)]
    return [_part(part, place) for part, place in each(content, at)]


def _part(part: dict[str, Any], at: str) -> Part:
    match kind := part.get("type"):
        case "text" | "input_text" | "output_text":
            return Text(text=_string(part, "text", at))
        case "refusal":
            return Text(text=_string(part, "refusal", at))
        case "image_url" if isinstance(part.get("image_url"), dict):
            return _file(_string(part["image_url"], "url", f"{at}.image_url"), f"{at}.image_url.url")
        case "image_url" | "input_image":
            return _referred(part, at) or _file(_string(part, "image_url", at), f"{at}.image_url")
        case "input_audio":
            audio, at = _object(part, kind, at), f"{at}.input_audio"
            form = _string(audio, "format", at)
            return _file(_string(audio, "data", at), f"{at}.data", _AUDIO_TYPES.get(form, f"audio/{form}"))
        case "file" | "input_file":
            file, at = (_object(part, "file", at), f"{at}.file") if kind == "file" else (part, at)
            if stored := _referred(file, at):
                return stored
            name = None if file.get("filename") is None else _string(file, "filename", at)
            guessed = mimetypes.guess_type(name or "")[0] or "application/octet-stream"
            return _file(_string(file, "file_data", at), f"{at}.file_data", guessed, name)
    raise unsupported(f"{at}.type", f"this server cannot read content of the type {quoted(kind)}.")


def _referred(part: dict[str, Any], at: str) -> FilePart | None:
    for name in ("file_id", "file_url"):
        if part.get(name) is not None:
            if stored := stored_file(part[name]):
                return stored
            advice = "Send its bytes as a data: URL, or upload it to /-/files."
            raise unsupported(f"{at}.{name}", f"this server fetches no file. {advice}")
    return None


def _file(text: str, at: str, media_type: str | None = None, name: str | None = None) -> FilePart:
    """`text` is a data: URL, a stored file's or, given a `media_type`, bare base64."""
    if stored := stored_file(text):
        return stored
    is_inline = text[:5].lower() == "data:"
    if not is_inline and (media_type is None or "://" in text[:16]):
        raise unsupported(at, "this server fetches no URL. Send the bytes as a data: URL.")
    try:
        return file_from_url(text, None, name) if is_inline else file_from_base64(text, media_type, name)
    except Problem as problem:
        raise invalid(at, problem.detail) from None


def _call(call_id: str, call: dict[str, Any], at: str) -> ToolCall:
    text = _string(call, "input" if "input" in call else "arguments", at)
    try:
        arguments = jsontext.loads(text.encode())
    except Problem:  # models do write broken JSON
        arguments = text
    return ToolCall(id=call_id, name=_string(call, "name", at), arguments=arguments)


def _result(call_id: str, content: Any, at: str) -> ToolResult:
    parts = _parts(content, at)
    texts = [part.text for part in parts if isinstance(part, Text)]
    return ToolResult(call=call_id, value="".join(texts) if len(texts) == len(parts) else content)


def _id(item: dict[str, Any], name: str, at: str) -> str:
    if not 0 < len(found := _string(item, name, at)) <= _LONGEST_ID:
        raise invalid(f"{at}.{name}", f"it should have 1 to {_LONGEST_ID} characters.")
    return found


def _string(item: dict[str, Any], name: str, at: str) -> str:
    if not isinstance(found := item.get(name), str):
        raise invalid(f"{at}.{name}", "it should be a string.")
    return found


def _object(item: dict[str, Any], name: str, at: str) -> dict[str, Any]:
    if not isinstance(found := item.get(name), dict):
        raise invalid(f"{at}.{name}", "it should be an object.")
    return found

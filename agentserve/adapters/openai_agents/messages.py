"""Between our parts and the SDK's items, which are those of the Responses API.

The last part of each response has that response's items in its metadata, where they stand for the parts up to it.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json, to_json, to_jsonable_python

from agentserve.adapters.files import inline_file, returned_files
from agentserve.adapters.shared import NO_RESULT, fitted_call_id, results_by_call
from agentserve.core.messages import FilePart, Message, Part, Reasoning, Text, ToolCall, ToolResult
from agentserve.core.values.attachments import File

Item = dict[str, Any]

# A digest follows it, since the text of two responses may join into one part.
_RESPONSE = "openai_agents.response."
_OUTPUT = "openai_agents.output"
_NEEDED = {
    "function_call": "call_id",
    "mcp_approval_request": "id",
    "mcp_approval_response": "approval_request_id",
}
_SOUNDS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


class Chunks:
    """Those of one response. An agent with structured output never `speaks`, as its text is JSON."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._sent: set[str] = set()  # kinds of item that came in pieces, and ids of hosted calls
        self._section = 0

    def text(self, piece: str) -> list[str]:
        self._sent.add("message")
        return [piece] if self._speaks and piece else []

    def reasoning(self, piece: str, section: int) -> list[Part]:
        self._sent.add("reasoning")
        gap, self._section = "\n\n" * (section != self._section), section
        return [Reasoning(text=gap + piece)]

    def hosted(self, item: Item) -> list[Part]:
        """The call and result of a tool that the provider has run."""
        if not item["type"].endswith("_call") or item.get("call_id") or item["id"] in self._sent:
            return []
        self._sent.add(item["id"])
        failed = item.get("status") == "failed" or item.get("error")
        value = next(
            (item[name] for name in ("error", "output", "outputs", "results") if item.get(name)), None
        )
        parts: list[Part] = [
            call_of(item),
            ToolResult(
                call=fitted_call_id(item["id"]), status="failed" if failed else "succeeded", value=value
            ),
        ]
        if item["type"] == "image_generation_call" and item.get("result"):
            parts += _files_in(f"data:image/{item.get('output_format') or 'png'};base64,{item['result']}")
        return parts

    def rest(self, items: Sequence[Any]) -> list[str | Part]:
        """What the complete response has that was not streamed."""
        chunks: list[str | Part] = []
        for item in items:
            content = [
                each["text"] for each in item.get("summary") or item.get("content") or () if "text" in each
            ]
            if item["type"] == "message" and "message" not in self._sent and self._speaks:
                chunks += content
            elif item["type"] == "reasoning" and "reasoning" not in self._sent and content:
                chunks.append(Reasoning(text="\n\n".join(content)))
            chunks += self.hosted(item)
        calls = [*open_calls(items).values()]
        last: Part = calls.pop() if calls else Text(text="")
        last.metadata[_RESPONSE + hashlib.blake2b(to_json(items), digest_size=4).hexdigest()] = [*items]
        results = [part for item in items if answered_by(item) for part in result_parts(item, None, None)]
        return [*chunks, *calls, last, *results]


def open_calls(items: Sequence[Any]) -> dict[str, ToolCall]:
    """The calls of a response whose results are items of their own."""
    return {call_id: call_of(item) for item in items if (call_id := _awaited(item))}


def call_of(item: Item) -> ToolCall:
    given = (item[name] for name in ("arguments", "action", "operation") if item.get(name) is not None)
    arguments = next(given, {name: item[name] for name in ("input", "queries", "code") if name in item})
    with contextlib.suppress(ValueError):  # it is then shown as the model wrote it
        arguments = (
            from_json(arguments or "{}", allow_inf_nan=False) if isinstance(arguments, str) else arguments
        )
    name = item.get("name") or item["type"].removesuffix("_call")
    return ToolCall(id=fitted_call_id(item.get("call_id") or item["id"]), name=name, arguments=arguments)


def answered_by(item: Any) -> str | None:
    """The id of the call that this item is the result of."""
    kind = item.get("type", "") if isinstance(item, dict) else ""
    if kind == "mcp_approval_response":
        return str(item["approval_request_id"])
    return item.get("call_id") or item.get("id") if kind.endswith("_output") else None


def output_item(call_id: str, output: str) -> Item:
    return {"call_id": call_id, "output": output, "type": "function_call_output"}


def result_parts(item: Item, status: Any, value: Any) -> list[Part]:
    """`value` is what the tool returned, if that is known. The model may have been sent only its `str`."""
    call_id, output, files = answered_by(item) or "", item.get("output"), list[Part]()
    if isinstance(output, list) and item["type"] == "function_call_output":
        value = "\n".join(each["text"] for each in output if "text" in each)
        for each in output:
            files += _files_in(each.get("image_url") or each.get("file_data") or "", each.get("filename"))
    else:
        value = to_jsonable_python(output if value is None else value, fallback=str, bytes_mode="base64")
        files += returned_files(value)
    status = status or ("failed" if item.get("status") == "failed" else "succeeded")
    metadata = {} if isinstance(value, str) and item == output_item(call_id, value) else {_OUTPUT: item}
    return [ToolResult(call=fitted_call_id(call_id), status=status, value=value, metadata=metadata), *files]


def items_of(history: Sequence[Message]) -> list[Any]:
    items: list[Item] = []
    for message in history:
        if message.role == "assistant":
            items += _with_results(_reply_items(message.parts), message.parts)
        elif message.role == "system" or [type(part) for part in message.parts] == [Text]:
            items.append({"content": message.text, "role": message.role})
        else:
            content = [_content(part) for part in message.parts if isinstance(part, Text | FilePart)]
            items.append({"content": content, "role": "user"})
    return items


def _reply_items(parts: Sequence[Part]) -> Iterator[list[Item]]:
    """Each response's items. Those of parts that came from elsewhere, or from a stopped response, are made up."""
    answered = {
        part.call for part in parts if isinstance(part, ToolResult) and _is_item(part.metadata.get(_OUTPUT))
    }
    made: list[list[Item]] = [[]]
    for part in parts:
        if isinstance(part, ToolResult):
            made.append([])
        elif isinstance(part, Text) and part.text:
            made[-1].append({"content": part.text, "role": "assistant"})
        elif isinstance(part, ToolCall):
            call = {"call_id": part.id, "name": part.name, "arguments": to_json(part.arguments).decode()}
            made[-1].append({"type": "function_call", **call})
        if responses := [items for key, items in part.metadata.items() if key.startswith(_RESPONSE)]:
            yield from responses if all(_is_usable(items, answered) for items in responses) else made
            made = [[]]
    yield from made


def _with_results(responses: Iterator[list[Item]], parts: Sequence[Part]) -> Iterator[Item]:
    """Each result follows its response, in the order of the calls, whichever finished first."""
    results = results_by_call(parts)
    for items in responses:
        yield from (
            {name: each for name, each in item.items() if (name, each) != ("status", None)} for item in items
        )
        given = set(map(answered_by, items))
        for item in items:
            if (call_id := _awaited(item)) is None:
                continue
            waiting = results[fitted_call_id(call_id)]
            result = waiting.popleft() if waiting else None
            if call_id in given:
                continue
            if result is None:
                yield output_item(call_id, NO_RESULT)
            elif (
                _is_item(own := result.metadata.get(_OUTPUT, {}))
                and answered_by(own) == call_id
                and (item.get("id") or own["type"] == "function_call_output")
            ):
                yield own
            else:
                value = result.status if result.value is None else result.value
                yield output_item(call_id, value if isinstance(value, str) else to_json(value).decode())


def _is_usable(kept: Any, answered: set[str]) -> bool:
    """Only a function call's missing result can be made up."""
    if not isinstance(kept, list) or not all(map(_is_item, kept)):
        return False
    special = (_awaited(item) for item in kept if item["type"] != "function_call")
    return all(fitted_call_id(call_id) in answered for call_id in special if call_id is not None)


def _is_item(kept: Any) -> bool:
    """Not if it was changed, since it was stored, in a member that is read here."""
    if not isinstance(kept, dict) or not isinstance(kind := kept.get("type"), str):
        return False
    needed = _NEEDED.get(kind, "type")
    return isinstance(kept.get(needed), str) and all(
        isinstance(kept.get(name), str | None) for name in ("id", "call_id")
    )


def _awaited(item: Item) -> str | None:
    kind = item.get("type", "")
    return (
        item["id"]
        if kind == "mcp_approval_request"
        else item.get("call_id")
        if kind.endswith("_call")
        else None
    )


def _content(part: Text | FilePart) -> Item:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    file = inline_file(part)
    data = base64.b64encode(file.data).decode()
    if file.media_type.startswith("text/"):  # Chat Completions takes no such file
        return {"type": "input_text", "text": file.data.decode(errors="replace")}
    if file.media_type in _SOUNDS:
        return {"type": "input_audio", "input_audio": {"data": data, "format": _SOUNDS[file.media_type]}}
    url = f"data:{file.media_type};base64,{data}"
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "file_data": url, "filename": file.name or "file"}


def _files_in(url: str, name: str | None = None) -> list[Part]:
    """The file of a data URL. Any other gives none."""
    media_type, found, data = url.removeprefix("data:").partition(";base64,")
    try:
        return (
            [FilePart(file=File(data=base64.b64decode(data), media_type=media_type, name=name))]
            if found
            else []
        )
    except ValueError:
        return []

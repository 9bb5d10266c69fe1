"""Our messages as pydantic-ai's, and its events as our chunks."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import AsyncIterable, Iterator, Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import messages as native

from agentserve.adapters.files import inline_file, returned_files
from agentserve.adapters.shared import NO_RESULT, arguments_of, emit, fitted_call_id, results_by_call, step
from agentserve.core.messages import FilePart, Message, Reasoning, Text, ToolCall, ToolResult
from agentserve.core.values.attachments import File
from agentserve.core.workflow.steps import Step

_KEY = "pydantic_ai"
# Callers read what is kept. So no instructions, URLs or application's metadata, nor what differs on a rerun.
_RESPONSE_FIELDS = {
    *("kind", "parts", "usage", "finish_reason", "model_name", "canonical_system"),
    *("provider_name", "provider_details", "provider_response_id"),
}
_REQUEST_PARTS = {
    *("user-prompt", "tool-return", "retry-prompt", "retry-feedback"),
    *("tool-availability-delta", "capability-load-delta"),
}
_STATUSES: dict[str, Any] = {"success": "succeeded", "denied": "denied"}
_OUTCOMES: dict[str, Any] = {"succeeded": "success", "denied": "denied", "failed": "failed"}


def prompt_of(message: Message) -> str | list[native.UserContent]:
    """Only its text and files: all else in a user's message is the caller's own word."""
    content: list[native.UserContent] = [
        part.text if isinstance(part, Text) else _binary(inline_file(part))
        for part in message.parts
        if isinstance(part, Text | FilePart)
    ]
    return content[0] if len(content) == 1 and isinstance(content[0], str) else content


def shows_files(message: Message) -> bool:
    """Whether `history_of` has a use for its files. A reply of this framework's comes from its transcript."""
    return message.role != "system" and not any(_KEY in part.metadata for part in message.parts)


def history_of(messages: Sequence[Message]) -> list[native.ModelMessage]:
    history: list[native.ModelMessage] = []
    for message in messages:
        if message.role == "assistant":
            history += _restored(message) or _translated(message)
        elif message.role == "system":
            history.append(native.ModelRequest([native.SystemPromptPart(message.text)]))
        else:
            history.append(native.ModelRequest([native.UserPromptPart(prompt_of(message))]))
    return history


def transcript_of(turn: Sequence[native.ModelMessage], shown: Sequence[ToolResult]) -> Text:
    """An empty piece that carries the turn as the framework has it, less the results that the reply holds."""
    answer = itertools.dropwhile(lambda message: isinstance(message, native.ModelRequest), turn)
    results = results_by_call(shown)
    kept = []
    for message in native.ModelMessagesTypeAdapter.dump_python([*answer], mode="json"):
        if message["kind"] == "response":
            kept.append(_pruned({name: message[name] for name in message if name in _RESPONSE_FIELDS}))
            continue
        parts = [part for part in message["parts"] if part["part_kind"] in _REQUEST_PARTS]
        for part in parts:
            part |= {"timestamp": None, "metadata": None}
            same = (
                results[fitted_call_id(part["tool_call_id"])] if part["part_kind"] == "tool-return" else None
            )
            if same and same[0].value == part["content"]:
                same.popleft()
                del part["content"]
        if parts:
            kept.append({"kind": "request", "parts": [*map(_pruned, parts)]})
    return Text(text="", metadata={_KEY: kept})


def call_of(part: native.BaseToolCallPart) -> ToolCall:
    try:
        arguments: Any = part.args_as_dict()
    except ValueError:  # the model is about to be told so
        arguments = part.args
    return ToolCall(id=fitted_call_id(part.tool_call_id), name=part.tool_name, arguments=arguments)


def file_of(content: native.BinaryContent) -> File:
    return File(data=content.data, media_type=content.media_type)


class Speaker:
    """Sends one run's events. It gets the model's inside the model's step, and the tools' outside any."""

    def __init__(self, run: str, shows_text: bool) -> None:
        self.results: list[ToolResult] = []
        self._run = run
        self._shows_text = shows_text
        self._called: set[tuple[int, str]] = set()

    async def handle(self, run: RunContext[Any], events: AsyncIterable[native.AgentStreamEvent]) -> None:
        # After rejected output, no tool's result lies between the two texts.
        asked = run.messages[-1].parts if run.messages else ()
        gap = "\n\n" if any(isinstance(part, native.RetryFeedbackPart) for part in asked) else ""
        async for event in events:
            match event:
                case (
                    native.PartStartEvent(part=native.TextPart(content=words))
                    | native.PartDeltaEvent(delta=native.TextPartDelta(content_delta=words))
                ) if self._shows_text and words:
                    await emit(gap + words)
                    gap = ""
                case native.PartStartEvent(part=native.ThinkingPart(content=words)) if words:
                    follows = event.previous_part_kind == "thinking"
                    await emit(Reasoning(text=f"\n\n{words}" if follows else words))
                case native.PartDeltaEvent(delta=native.ThinkingPartDelta(content_delta=thought)) if thought:
                    await emit(Reasoning(text=thought))
                case native.PartStartEvent(part=native.FilePart(content=content)):
                    await emit(FilePart(file=file_of(content)))
                case native.PartEndEvent(part=native.NativeToolCallPart() as call):
                    await emit(call_of(call))
                case native.PartStartEvent(part=native.NativeToolReturnPart() as returned):
                    await emit(_result_of(returned))
                case native.FunctionToolCallEvent(part=part):
                    # A call is announced again once it is approved.
                    if (known := (run.run_step, part.tool_call_id)) not in self._called:
                        self._called.add(known)
                        await emit(call_of(part))
                case native.FunctionToolResultEvent(part=native.ToolReturnPart() as returned):
                    await self._send_result(run.run_step, _result_of(returned))

    async def _send_result(self, position: int, result: ToolResult) -> None:
        async def send() -> None:
            await emit(result)
            for part in returned_files(result.value):
                await emit(part)

        self.results.append(result)
        if sum(position == at for at, _ in self._called) < 2:
            return await send()
        # A rerun may get parallel results in another order, which only a step's chunks may come in.
        await step(Step("send result", key=[self._run, position, result.call]), send)


def _result_of(part: native.BaseToolReturnPart) -> ToolResult:
    plain = native.ModelRequest([native.ToolReturnPart(part.tool_name, part.content, part.tool_call_id)])
    value = native.ModelMessagesTypeAdapter.dump_python([plain], mode="json")[0]["parts"][0]["content"]
    return ToolResult(
        call=fitted_call_id(part.tool_call_id), status=_STATUSES.get(part.outcome, "failed"), value=value
    )


def _restored(reply: Message) -> list[native.ModelMessage]:
    """Nothing, unless this framework finished the turn."""
    kept: list[Any] = next((part.metadata[_KEY] for part in reply.parts if _KEY in part.metadata), [])
    results = results_by_call(reply.parts)

    def whole(part: dict[str, Any]) -> dict[str, Any]:
        if part["part_kind"] != "tool-return" or "content" in part:
            return part
        return part | {"content": results[fitted_call_id(part["tool_call_id"])].popleft().value}

    try:
        return native.ModelMessagesTypeAdapter.validate_python(
            [message | {"parts": [*map(whole, message["parts"])]} for message in kept]
        )
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ):  # written by another version, or changed since
        return []


def _translated(reply: Message) -> Iterator[native.ModelMessage]:
    """Reasoning is left out, since providers refuse it without their signature."""
    results = results_by_call(reply.parts)
    for are_results, parts in itertools.groupby(reply.parts, lambda part: isinstance(part, ToolResult)):
        said: list[native.ModelResponsePart] = []
        returned: list[native.ModelRequestPart] = []
        for part in () if are_results else parts:
            if isinstance(part, Text) and part.text:
                said.append(native.TextPart(part.text))
            elif isinstance(part, FilePart) and isinstance(part.file, File):
                said.append(native.FilePart(_binary(part.file)))
            elif isinstance(part, ToolCall):
                said.append(native.ToolCallPart(part.name, arguments_of(part), part.id))
                returned.append(_return_of(part, results[part.id]))
        if said:
            yield native.ModelResponse(said)
        if returned:
            yield native.ModelRequest(returned)


def _return_of(call: ToolCall, results: deque[ToolResult]) -> native.ToolReturnPart:
    if not results:
        return native.ToolReturnPart(call.name, NO_RESULT, call.id, outcome="interrupted")
    result = results.popleft()
    value = result.status if result.value is None and result.status != "succeeded" else result.value
    return native.ToolReturnPart(call.name, value, call.id, outcome=_OUTCOMES[result.status])


def _pruned(members: dict[str, Any]) -> dict[str, Any]:
    if "parts" in members:
        members = members | {"parts": [*map(_pruned, members["parts"])]}
    return {name: value for name, value in members.items() if value is not None or name == "content"}


def _binary(file: File) -> native.BinaryContent:
    return native.BinaryContent.narrow_type(native.BinaryContent(file.data, media_type=file.media_type))

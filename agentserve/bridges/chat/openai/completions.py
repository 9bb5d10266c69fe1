"""Chat Completions. The client has the history, and nothing is stored."""

from __future__ import annotations

import secrets
import time
from typing import Any

from openai.types.chat import ChatCompletion
from pydantic import BaseModel

from agentserve.bridges.chat import events
from agentserve.bridges.chat.events import ChatEvent
from agentserve.bridges.chat.files import file_url
from agentserve.bridges.chat.openai import content, models, options
from agentserve.bridges.chat.openai.errors import error_of
from agentserve.bridges.chat.openai.exchange import OpenAiRequest, as_text, encode
from agentserve.bridges.chat.openai.unstored import begin_unstored
from agentserve.conversations.replies import Piece
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.checking import checked
from agentserve.transports.http.streams import server_sent_event

Json = dict[str, Any]

_TEXTS = {"text": "content", "reasoning": "reasoning_content"}
_CHOICE = server_sent_event(b'%b,"choices":[{"index":0,"delta":%b,"finish_reason":%b}]}')
_TEXT = _CHOICE % (b"%b", b'{"content":%b}', b"null")
_USAGE = server_sent_event(b'%b,"choices":[],"usage":%b}')


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


async def create(request: OpenAiRequest) -> None:
    given = await request.read(Json)
    body = checked(_Body, given, "The request")
    model = await models.admit(request, body.model)
    options.refuse_unsupported(given)
    params = options.parameters_for(request.skill, given)
    history, message = content.users_turn(content.read_messages(given.get("messages")), "messages")
    turn = await begin_unstored(request, message, history, params, can_restart=not body.stream)
    if body.stream:
        chunks = _Chunks(model, bool(body.stream_options and body.stream_options.include_usage))
        await request.stream(turn, chunks.encode)
    else:
        whole = _Whole()
        await request.follow(turn, whole.add)
        if not request.gone:
            await request.answer(encode(whole.completion(model)))


class _Deltas:
    """`tool_calls` would tell the client to run them, so the agent's own are `executed_tools`, once they have run."""

    def __init__(self) -> None:
        self._calls: dict[str, Piece] = {}
        self._counts: dict[str, int] = {}
        self._last: dict[str, events.TextDelta] = {}  # by kind

    def text_of(self, delta: events.TextDelta) -> str:
        last, text = self._last.get(delta.kind, delta), delta.text
        self._last[delta.kind] = delta
        runs_on = delta.id != last.id and not (last.text[-1].isspace() or text[0].isspace())
        return f"\n\n{text}" if runs_on else text

    def of(self, event: ChatEvent) -> Json | None:
        match event:
            case events.TextDelta(kind):
                return {_TEXTS[kind]: self.text_of(event)}
            case events.WholePart({"type": "tool-call"} as call):
                self._calls[call["id"]] = call
            case events.WholePart({"type": "tool-result"} as result):
                call = self._calls.pop(result["call"], {"name": "", "arguments": {}})
                ran = {"id": result["call"], "name": call["name"], "arguments": as_text(call["arguments"])}
                ran |= {"status": result["status"], "output": as_text(result["value"])}
                return self._entry("executed_tools", type="function", **ran)
            case events.WholePart({"file": file}) if file["media_type"].startswith("image/"):
                return self._entry("images", type="image_url", image_url={"url": file_url(file)})
            case events.WholePart({"file": file}):
                url = file_url(file)
                members = {"filename": file["name"]} | (
                    {"file_data": url} if "data" in file else {"file_id": file["id"], "file_url": url}
                )
                return self._entry("files", type="file", file=members)
        return None

    def _entry(self, name: str, /, **members: Any) -> Json:
        """The SDKs merge a list's entries by their `index`."""
        index = self._counts[name] = self._counts.get(name, -1) + 1
        return {name: [{"index": index, **members}]}


class _Chunks:
    """Each is a `ChatCompletionChunk`. What they have in common is written once."""

    def __init__(self, model: str, with_usage: bool) -> None:
        self._head = jsontext.dumps(_head(model) | {"object": "chat.completion.chunk"}).removesuffix(b"}")
        self._with_usage = with_usage
        self._deltas = _Deltas()

    def encode(self, event: ChatEvent) -> list[bytes]:
        if type(event) is events.TextDelta and event.kind == "text":
            return [_TEXT % (self._head, jsontext.dumps(self._deltas.text_of(event)))]
        if delta := self._deltas.of(event):
            return [self._choice(delta)]
        match event:
            case events.Begun():
                return [self._choice({"role": "assistant", "content": ""})]
            case events.Finished(usage):
                counted = [self._usage(usage)] if self._with_usage else []
                return [self._choice({}, b'"stop"'), *counted, server_sent_event(b"[DONE]")]
            case events.Failed(problem):
                return [self._error(problem)]
            case events.Stopped():
                return [self._error(_stopped())]
        return []

    def _choice(self, delta: Json, finish_reason: bytes = b"null") -> bytes:
        return _CHOICE % (self._head, jsontext.dumps(delta), finish_reason)

    def _usage(self, usage: events.Usage) -> bytes:
        return _USAGE % (self._head, jsontext.dumps(_usage(usage)))

    def _error(self, problem: Problem) -> bytes:
        return server_sent_event(jsontext.dumps({"error": error_of(problem)}))


class _Whole:
    def __init__(self) -> None:
        self._events: list[ChatEvent] = []

    async def add(self, event: ChatEvent) -> None:
        if isinstance(event, events.Restarted):
            self._events.clear()
        self._events.append(event)

    def completion(self, model: str) -> ChatCompletion:
        """Raises the turn's problem."""
        ending = self._events[-1]
        if not isinstance(ending, events.Finished):
            raise ending.problem if isinstance(ending, events.Failed) else _stopped()
        pieces: dict[str, list[Any]] = {"content": []}
        for delta in filter(None, map(_Deltas().of, self._events)):
            for name, value in delta.items():
                pieces.setdefault(name, []).extend([value] if isinstance(value, str) else value)
        message: Json = {
            name: "".join(all) if name in _TEXTS.values() else all for name, all in pieces.items()
        }
        message |= {"role": "assistant", "refusal": None}
        choice = {"index": 0, "message": message, "finish_reason": "stop", "logprobs": None}
        members = {"object": "chat.completion", "choices": [choice], "usage": _usage(ending.usage)}
        return ChatCompletion.model_validate(_head(model) | members)


def _head(model: str) -> Json:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}


def _usage(usage: events.Usage) -> Json:
    """Zeros if the skill reported none, since programs read it without a check."""
    count = (usage or {}).get
    return {
        "prompt_tokens": count("input_tokens", 0),
        "completion_tokens": count("output_tokens", 0),
        "total_tokens": count("input_tokens", 0) + count("output_tokens", 0),
        "prompt_tokens_details": {"cached_tokens": count("cached_tokens", 0)},
        "completion_tokens_details": {"reasoning_tokens": count("reasoning_tokens", 0)},
    }


def _stopped() -> Problem:
    return Problem.of("cancelled", "The turn was stopped before its reply was complete.")

"""What an HTTP call asks for, and how a reply is read: JSON, text, bytes, NDJSON or server-sent events."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

from agentserve.client.connectors.lines import read_frame
from agentserve.client.messages import ClientRequest, Update, bad_reply
from agentserve.core import media
from agentserve.core.frames.encoding import LineSplitter
from agentserve.core.problems import Problem, quoted, too_large
from agentserve.core.values import jsontext
from agentserve.descriptors.reading.profiles import member

if TYPE_CHECKING:
    from httpx2 import ServerSentEvent

_JSON, _FRAMES = media.JSON.encode(), f"{media.JSON}, {media.NDJSON}".encode()
_FORMATS = {"sse": media.SSE, "ndjson": media.NDJSON}
_WITH_DATA = ("chunk", "result", "accepted", "progress", "confidence", "ask")
_DONE = "[DONE]"  # the last event of OpenAI's streams, and of the many made after them


def accept(request: ClientRequest) -> bytes:
    """JSON is liked best, unless the caller reads a stream. What the skill declares comes next."""
    if request.to_agentserve or request.op != "call":
        return _FRAMES if request.eventful else _JSON
    entry, produces = request.entry or {}, produced_by(request.entry)
    declared = _FORMATS.get(member(entry, "streamingFormat", str))
    if request.eventful and declared == media.SSE:
        best, others = [media.SSE], [media.JSON, *produces]
    elif request.eventful:
        best, others = [media.JSON, media.NDJSON], produces if declared else [media.SSE, *produces]
    elif media.JSON in produces:
        return _JSON
    else:
        streams = [declared] if declared else list(_FORMATS.values()) if entry.get("streaming") else []
        best, others = [media.JSON], [*produces, *streams]
    return ", ".join(
        [*best, *(f"{kind};q=0.9" for kind in dict.fromkeys(others) if kind not in best)]
    ).encode()


def produced_by(entry: Mapping[str, Any] | None) -> list[str]:
    """Only what is fit for a header, since the descriptor is someone else's."""
    stated = member(entry, "contentTypes", dict)
    listed = member(stated, "produces", list) or member(stated, "outputFormat", list)  # -01's name
    kinds = (media.parse_type(kind).type for kind in listed[:16] if isinstance(kind, str))
    return [kind for kind in kinds if "/" in kind and kind.isascii() and kind.isprintable()]


def value_of(content: bytes, headers: Mapping[str, str], request: ClientRequest) -> Any:
    """Text or bytes only where they can be expected, so that a proxy's login page is never a result."""
    stated = headers.get("content-type", "")
    if stated != media.JSON and not media.is_json((kind := media.parse_type(stated)).type):
        produces = produced_by(request.entry)
        if kind.type and any(media.MediaRange(one, {}).covers(kind.type) for one in produces):
            return _as_stated(content, kind)
        if kind.type == "text/plain" and content.strip() and not produces:
            with contextlib.suppress(Problem):  # many servers send JSON under this type
                return jsontext.loads(content)
            return _as_stated(content, kind)
    try:
        return jsontext.loads(content, "It") if content.strip() else None
    except Problem as problem:
        shown = quoted(stated or "of no type")
        raise bad_reply(f"The agent's reply ({shown}) cannot be read. {problem.detail}") from None


def _as_stated(content: bytes, kind: media.MediaRange) -> str | bytes:
    charset = kind.parameters.get("charset")
    if charset or kind.type.startswith("text/") or kind.type.endswith(("/xml", "+xml")):
        with contextlib.suppress(ValueError, LookupError):  # the work is done, so its bytes are kept
            return content.decode(charset or "utf-8").removeprefix("\ufeff")
    return content


def is_stream(content_type: str) -> bool:
    if content_type == media.JSON:
        return False
    return "ndjson" in content_type or media.parse_type(content_type).type in media.STREAM_TYPES


def updates_in(
    body: AsyncIterator[bytes], content_type: str, request: ClientRequest, limit: int
) -> AsyncGenerator[Update, None]:
    """Frames end with their last event, and any other stream with its body. A break is a ConnectionError."""
    if media.parse_type(content_type).type == media.SSE:
        is_text = member(request.entry, "output", dict).get("type") == "string"
        return _updates(_events(body, limit, is_text))
    if request.to_agentserve or request.op != "call":
        return _frames(body, limit)
    return _updates(_lines(body, limit))


async def _frames(body: AsyncIterator[bytes], limit: int) -> AsyncGenerator[Update, None]:
    splitter = LineSplitter(limit)
    async for data in body:
        for line in splitter.feed(data):
            yield Update.from_frame(read_frame(line, limit))
    for line in splitter.finish():
        yield Update.from_frame(read_frame(line, limit))
    raise _cut_short()


async def _updates(items: AsyncGenerator[Any, None]) -> AsyncGenerator[Update, None]:
    """The first item tells whether they are our frames. A bare `{"event": ...}` could be either, so it waits."""
    framed: bool | None = None
    waiting: list[Any] = []
    async with contextlib.aclosing(items):
        async for item in items:
            if framed is None:
                if not waiting and type(item) is dict and list(item) == ["event"] and not _is_frame(item):
                    waiting.append(item)
                    continue
                framed = _is_frame(item)
            if framed:
                if type(item) is not dict:
                    raise bad_reply("The agent's reply cannot be read. A frame is a JSON object.")
                yield Update.from_frame(item)
                continue
            if waiting:
                yield Update("chunk", waiting.pop())
            yield Update("error", Problem.from_dict(item)) if _is_problem(item) else Update("chunk", item)
    if framed:
        raise _cut_short()
    if waiting:
        yield Update("chunk", waiting.pop())
    yield Update("result")


def _cut_short() -> ConnectionError:
    return ConnectionResetError("the stream stopped before its last event")


def _is_frame(item: Any) -> bool:
    kind = item.get("event") if type(item) is dict else None
    if kind in _WITH_DATA:
        return "data" in item
    return item == {"event": "heartbeat"} or (kind == "error" and "status" in item)


def _is_problem(item: Any) -> bool:
    """The draft's form of an error within a stream. A record that has a title and a status is not one."""
    if not (400 <= member(item, "status", int) <= 599 and "title" in item):
        return False
    return "type" in item or "detail" in item or len(item) == 2


async def _lines(body: AsyncIterator[bytes], limit: int) -> AsyncGenerator[Any, None]:
    def read(line: bytes | Problem) -> Any:
        if isinstance(line, Problem):
            raise too_large("The reply", limit)
        try:
            return jsontext.loads(line, "A line")
        except Problem as problem:
            raise bad_reply(f"The agent's reply cannot be read. {problem.detail}") from None

    splitter = LineSplitter(limit)
    async for data in body:
        for line in splitter.feed(data):
            yield read(line)
    for line in splitter.finish():
        yield read(line)


async def server_sent_events(body: AsyncIterator[bytes], limit: int) -> AsyncGenerator[ServerSentEvent, None]:
    """Raises `too-large` for an event of more than `limit` bytes."""
    import httpx2

    # The format is always UTF-8, and may begin with a byte-order mark.
    headers = {"content-type": f"{media.SSE}; charset=utf-8-sig"}
    response = httpx2.Response(200, headers=headers, content=body, request=httpx2.Request("GET", "/"))
    try:
        async for event in httpx2.EventSource(response, limit):
            yield event
    except httpx2.SSEError:
        raise too_large("The reply", limit) from None


async def _events(body: AsyncIterator[bytes], limit: int, is_text: bool) -> AsyncGenerator[Any, None]:
    async with contextlib.aclosing(server_sent_events(body, limit)) as events:
        async for event in events:
            if event.data == _DONE:
                return
            value = _data(event.data, is_text)
            if event.event == "error" and not _is_frame(value):
                raise _failure(value, event.data)
            if event.data:
                yield value


def _data(text: str, is_text: bool) -> Any:
    """JSON, or else the text itself. Where text is declared, a token such as `42` stays text."""
    try:
        value = jsontext.loads(text.encode())
    except Problem:
        return text
    return text if is_text and type(value) not in (str, dict) else value


def _failure(value: Any, text: str) -> Problem:
    if _is_problem(value):
        return Problem.from_dict(value)
    return Problem(502, f"The agent's stream ended with an error: {quoted(text)}")

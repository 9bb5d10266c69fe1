"""One HTTP or WebSocket request, and how its body becomes a call's parameters."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from urllib.parse import parse_qsl, quote

from starlette.types import Receive, Scope, Send

from agentserve.core.calls import Call
from agentserve.core.frames.encoding import LineSplitter
from agentserve.core.limits import Limits
from agentserve.core.media import NDJSON_TYPES, is_json
from agentserve.core.principals import Peer
from agentserve.core.problems import Problem, too_large
from agentserve.core.values import saved

# A request's head must arrive within this time, and its body must grow by the step below as often.
READ_SECONDS = 10.0
_BODY_STEP = 4096
_FORM = "application/x-www-form-urlencoded"
_MOST_FIELDS = 10_000
# The key in a scope's `state`. It is absent when another server hosts the application.
CONNECTION_INFO = "agentserve.link"
# The key of an ASGI message that stands for a WebSocket message that was skipped.
TOO_LARGE = "agentserve.too_large"


class ConnectionInfo:
    """What our own listener tells the application about a connection, beyond ASGI."""

    __slots__ = ("lost", "on_lost", "peer", "send_result", "whole_request")

    def __init__(self, peer: Peer, send_result: Callable[[object, bytes], bool]) -> None:
        self.peer = peer
        self.send_result = send_result  # given the request's own scope; False means use ASGI
        self.lost = False
        # Learning of a disconnect this way saves a watching task per call.
        self.on_lost: Callable[[], None] | None = None
        self.whole_request = False  # the body has arrived, so reading it needs no timer

    def lose(self) -> None:
        self.lost = True
        self.send_result = lambda scope, body: False  # and no cycle keeps the protocol alive
        if self.on_lost is not None:
            self.on_lost()


class HttpRequest:
    """Lighter than Starlette's, since one is made for every call."""

    __slots__ = (
        "base_url",
        "body_read",
        "headers",
        "link",
        "path",
        "peer",
        "prefix",
        "receive",
        "scheme",
        "scope",
        "send",
    )

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        self.link: ConnectionInfo | None = scope["state"].get(CONNECTION_INFO) if "state" in scope else None
        # ASGI lets another server keep the case of names.
        raw = scope["headers"] if self.link else [(name.lower(), value) for name, value in scope["headers"]]
        self.headers: dict[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in raw
        }
        if len(self.headers) != len(raw):
            self.headers = _joined(raw)
        self.base_url = ""
        self.peer = self.link.peer if self.link else Peer((scope.get("client") or [None])[0])
        self.scheme: str = scope.get("scheme", "http")
        self.prefix = ""  # the path of base_url, percent-encoded
        self.path: str = scope["path"]  # under base_url
        if scope.get("root_path"):
            self.prefix, self.path = quote(scope["root_path"].rstrip("/")), _under_root(scope)
        self.body_read: asyncio.Event | None = None  # only while the body feeds an input stream

    @property
    def query(self) -> list[tuple[str, str]]:
        return _pairs(self.scope["query_string"], "The query")

    def call(self, agent: str | None, skill: str | None, payload: bytes = b"{}") -> Call:
        call = Call(agent, skill, payload, self.headers, "http", self.peer)
        call.base_url = self.base_url
        call.resource = self.path
        return call

    def operation(self, op: str, agent: str | None = None, version: str | None = None) -> Call:
        call = self.call(agent, None)
        call.op, call.version, call.query, call.accept = op, version, self.query, self.headers.get("accept")
        return call

    async def invocation(self, agent: str | None, skill: str | None, limits: Limits) -> Call:
        """The call that a GET or a POST makes."""
        call = self.call(agent, skill)
        call.accept = self.headers.get("accept", "*/*")
        if self.scope["query_string"]:
            call.query = self.query
        if self.scope["method"] == "GET":
            call.fetch = True
            return call
        declared = self.headers.get("content-type")
        if "content-encoding" in self.headers and self.headers["content-encoding"].lower() != "identity":
            raise Problem.of("unsupported-media-type", "Send the body without a Content-Encoding.")
        if declared is None or declared == "application/json":
            call.payload = await self.body(limits.max_message) or b"{}"
            return call
        media_type = declared.partition(";")[0].strip().lower()
        if media_type in NDJSON_TYPES:
            self.body_read = asyncio.Event()
            call.input, call.input_only = self._lines(limits.max_message, self.body_read), True
            return call
        body = await self.body(limits.max_message)
        if media_type == _FORM and not _looks_like_json(body):
            call.query = [*call.query, *_pairs(body, "The form")]
        elif media_type in (_FORM, "") or is_json(media_type) or not body:
            call.payload = body or b"{}"
        else:
            call.payload, call.content_type = body, declared
        return call

    async def body(self, limit: int) -> bytes:
        """Raises `too-large` as soon as that is known, and `cancelled` if the caller goes away."""
        if self.link is not None and self.link.whole_request:
            body = _content(await self.receive())
            if len(body) > limit:
                raise too_large("The body", limit)
            return body
        declared = self.headers.get("content-length", "")
        if declared.isascii() and declared.isdigit() and (len(declared) > 18 or int(declared) > limit):
            raise too_large("The body", limit)
        parts: list[bytes] = []
        size = renewed_at = 0
        try:
            async with asyncio.timeout(READ_SECONDS) as timer:
                async for part in self._parts():
                    parts.append(part)
                    size += len(part)
                    if size > limit:
                        raise too_large("The body", limit)
                    if size - renewed_at >= _BODY_STEP:
                        renewed_at = size
                        timer.reschedule(asyncio.get_running_loop().time() + READ_SECONDS)
        except TimeoutError:
            raise Problem(408, "The body arrived too slowly.", headers={"connection": "close"}) from None
        return b"".join(parts)

    @contextlib.contextmanager
    def watching(self, on_lost: Callable[[], None]) -> Iterator[None]:
        """Calls `on_lost` if the caller goes away. Under another server, only ASGI's own message tells of that."""
        if self.link is not None:
            self.link.on_lost = on_lost
            if self.link.lost:
                on_lost()
            yield
            return

        async def watch() -> None:
            if self.body_read is not None:
                await self.body_read.wait()
            while (await self.receive())["type"] != "http.disconnect":
                pass
            on_lost()

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()

    async def _parts(self) -> AsyncIterator[bytes]:
        while True:
            message = await self.receive()
            yield _content(message)
            if not message.get("more_body"):
                return

    async def _lines(self, limit: int, done: asyncio.Event) -> AsyncIterator[bytes]:
        splitter = LineSplitter(limit)
        more = True
        while more:
            message = await self.receive()
            more = message.get("more_body", False)
            if not more:
                done.set()
            for line in splitter.feed(_content(message) + (b"" if more else b"\n")):
                if isinstance(line, Problem):
                    raise line
                yield line


def _under_root(scope: Scope) -> str:
    """Some servers leave the root out of the path, and FastAPI's `root_path=` leaves out its own part of it."""
    path: str = scope["path"]
    root = scope["root_path"].rstrip("/")
    for start in (root, root.removeprefix(scope.get("app_root_path", "").rstrip("/"))):
        if f"{path}/".startswith(f"{start}/"):
            return path[len(start) :]
    return path


def _content(message: Scope) -> bytes:
    if message["type"] == "http.disconnect":
        raise Problem.of("cancelled", "The caller went away.")
    return message.get("body", b"")  # type: ignore[no-any-return]


def _looks_like_json(body: bytes) -> bool:
    """curl labels any `-d` body as a form. UTF-16 counts, so that its refusal names the encoding."""
    return body[:64].lstrip(saved.BLANK)[:1] in (b"{", b"[", b'"', b"")


def _pairs(text: bytes, what: str) -> list[tuple[str, str]]:
    try:
        return parse_qsl(text.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FIELDS)
    except UnicodeDecodeError:
        raise Problem.of("malformed", f"{what} is not valid UTF-8.") from None
    except ValueError:
        raise Problem.of("too-large", f"{what} has more than {_MOST_FIELDS} fields.") from None


def _joined(raw: list[tuple[bytes, bytes]]) -> dict[str, str]:
    grouped: dict[bytes, list[bytes]] = {}
    for name, value in raw:
        grouped.setdefault(name, []).append(value)
    return {
        name.decode("latin-1"): (b"; " if name == b"cookie" else b", ").join(values).decode("latin-1")
        for name, values in grouped.items()
    }

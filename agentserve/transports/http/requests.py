"""One HTTP or WebSocket request, and how its body becomes a call's parameters."""

from __future__ import annotations

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Protocol
from urllib.parse import parse_qsl, quote

from starlette.types import Receive, Scope, Send

from agentserve.core.calls import Call
from agentserve.core.context import Resources
from agentserve.core.dispatch.failures import error_event
from agentserve.core.frames.encoding import LineSplitter
from agentserve.core.limits import Limits
from agentserve.core.media import MULTIPART, NDJSON_TYPES, is_json
from agentserve.core.memory import SMALL, Claim, cost_of, problem_midway
from agentserve.core.principals import Peer
from agentserve.core.problems import Problem, too_large
from agentserve.core.values import saved
from agentserve.transports.http.content_coding import Inflater, codings_in, is_supported, most_sent

# A request's head must arrive within this time, and its body must grow by the step below as often.
READ_SECONDS = 10.0
_BODY_STEP = 4096
# What TLS may have read ahead on a connection that is paused.
TLS_BUFFERS = 512 * 1024
_FORM = "application/x-www-form-urlencoded"
MOST_FIELDS = 10_000
# The key in a scope's `state`. It is absent when another server hosts the application.
CONNECTION_INFO = "agentserve.link"
# The key of an ASGI message that stands for a WebSocket message that was skipped.
TOO_LARGE = "agentserve.too_large"
# The key of an ASGI message that hands over the room that the next WebSocket message was read in.
CLAIM = "agentserve.claim"


class Flow(Protocol):
    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...


class ConnectionInfo:
    """What our own listener tells the application about a connection, beyond ASGI."""

    __slots__ = ("claim_room", "cut", "flow", "lost", "on_lost", "peer", "send_result", "whole_request")

    def __init__(self, peer: Peer, send_result: Callable[[object, bytes], bool], flow: Flow) -> None:
        self.peer = peer
        self.flow = flow
        self.send_result = send_result  # given the request's own scope; False means use ASGI
        self.claim_room: Callable[[], Claim] | None = None  # for a large WebSocket message
        self.cut: Callable[[], None] | None = None  # ends the connection, with its response unfinished
        self.lost = False
        # Learning of a disconnect this way saves a watching task per call.
        self.on_lost: Callable[[], None] | None = None
        self.whole_request = False  # the body has arrived, so reading it needs no timer

    def leave_http(self, flow: Flow) -> None:
        """Let go of the HTTP protocol, so that it is freed."""
        self.flow, self.cut, self.send_result = flow, None, _send_nothing

    def lose(self) -> None:
        self.lost = True
        self.leave_http(self.flow)
        if self.on_lost is not None:
            self.on_lost()


def _send_nothing(scope: object, body: bytes) -> bool:
    return False


class HttpRequest:
    """Lighter than Starlette's, since one is made for every call."""

    __slots__ = (
        "base_url",
        "body_read",
        "claim",
        "headers",
        "link",
        "path",
        "peer",
        "prefix",
        "receive",
        "runs_skill",
        "scheme",
        "scope",
        "screened",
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
        self.screened: Call | None = None
        self.runs_skill = False  # it came by a skill's own route
        self.claim: Claim | None = None  # only for a large body. The application releases it.

    @property
    def is_upload(self) -> bool:
        """Whether a body is still to come that may be large, or that the caller asks leave to send."""
        if self.is_compressed:  # however small it is as sent
            return True
        if self.link is not None and self.link.whole_request:
            return False
        length = self._declared_length()
        return length is None or length > SMALL or "expect" in self.headers

    @property
    def is_compressed(self) -> bool:
        return bool(self._codings())

    @property
    def query(self) -> list[tuple[str, str]]:
        return _pairs(self.scope["query_string"], "The query")

    def call(self, agent: str | None, skill: str | None, payload: bytes = b"{}") -> Call:
        call = Call(agent, skill, payload, self.headers, "http", self.peer)
        call.base_url = self.base_url
        call.resource, call.method = self.path, self.scope.get("method", "")
        if self.screened is not None:
            call.screened, call.request_id = self.screened, self.screened.request_id
        return call

    def operation(self, op: str, agent: str | None = None, version: str | None = None) -> Call:
        call = self.call(agent, None)
        call.op, call.version, call.query, call.accept = op, version, self.query, self.headers.get("accept")
        return call

    async def screen(self, call: Call, check: Callable[[Call], Awaitable[None]], limits: Limits) -> None:
        """Judge an upload by its headers. `call` stands for it, also in the record of a refusal."""
        self.screened, call.verdicts = call, {}
        timer = asyncio.timeout(limits.timeout)
        try:
            async with timer:
                await check(call)
        except Problem:
            raise
        except Exception as error:
            late = Problem.of("timeout", f"Checking the caller took over {limits.timeout:g} s (timeout).")
            problem = error_event(call, late if timer.expired() else error).problem
            assert problem is not None
            problem.instance = None  # which would say that it is on record already
            raise problem from None

    def release(self) -> None:
        """The request is over."""
        if self.screened is not None:
            self.screened.verdicts = None  # a refusal's traceback would keep the body in a cycle
        if self.claim is not None:
            self.claim.release()

    async def invocation(
        self, agent: str | None, skill: str | None, resources: Resources, with_body: bool = True
    ) -> Call:
        """The call that a GET or a POST makes."""
        call = self.call(agent, skill)
        call.accept = self.headers.get("accept", "*/*")
        if self.scope["query_string"]:
            call.query = self.query
        if self.scope["method"] == "GET":
            call.fetch = True
            return call
        declared = self.headers.get("content-type")
        if declared is None or declared == "application/json":
            call.payload = await self.body(resources) or b"{}"
            return call
        if not with_body:
            return call
        media_type = self.media_type
        if media_type in NDJSON_TYPES:
            self.body_read = asyncio.Event()
            call.input, call.input_only = self._lines(resources, self.body_read, self._inflater(None)), True
            return call
        body = await self.body(resources, parsed=media_type in (_FORM, "") or is_json(media_type))
        if media_type == _FORM and not _looks_like_json(body):
            call.query = [*call.query, *_pairs(body, "The form")]
        elif media_type in (_FORM, "") or is_json(media_type) or not body:
            call.payload = body or b"{}"
        else:
            call.payload, call.content_type = body, declared
        return call

    async def body(self, resources: Resources, parsed: bool = True, weight: int = 1) -> bytes:
        """The body without its Content-Encoding. `weight` is for a route that makes more copies than a call does.

        Raises `too-large` as soon as that is known, `unavailable` if there is no room for it, and
        `cancelled` if the caller goes away.
        """
        limit = resources.limits.max_message
        if self.link is not None and self.link.whole_request and "content-encoding" not in self.headers:
            body = _content(await self.receive())
            if len(body) > limit:
                raise too_large("The body", limit)
        else:
            body = await self._read(resources)
        if len(body) > SMALL:
            await self.hold(resources, len(body), weight * cost_of(body, parsed))
        return body

    async def make_room(self, resources: Resources, size: int) -> None:
        """For a reader of `pieces` that keeps `size` bytes of them so far. Raises `unavailable`."""
        await self._make_room(resources, size, None, None)

    async def hold(self, resources: Resources, size: int, cost: int) -> None:
        """Wait for room to parse a large body that has been read. Raises `unavailable`."""
        if self.link is not None:
            self.link.flow.resume_reading()  # or nothing would tell that the caller has gone
        await self._claim(resources).hold(size, cost)

    def pieces(self) -> AsyncIterator[bytes]:
        """The body as it arrives, without its Content-Encoding. Whoever reads it bounds its size."""
        self.body_read = asyncio.Event()
        return self._pieces(self.body_read, self._inflater(None))

    @property
    def length(self) -> int | None:
        """Of the body without its Content-Encoding, if that is known."""
        return None if self.is_compressed else self._declared_length()

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def is_form(self) -> bool:
        return self.media_type == _FORM

    @property
    def is_multipart(self) -> bool:
        return self.media_type == MULTIPART and self._declared_length() != 0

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

    def ignore_unknown_coding(self) -> None:
        """Take the body as it is, unless it can be inflated."""
        if not is_supported(self._codings()):
            self.headers.pop("content-encoding", None)

    def _declared_length(self) -> int | None:
        declared = self.headers.get("content-length", "")
        return int(declared.lstrip("0")[:19] or 0) if declared.isascii() and declared.isdigit() else None

    def _codings(self) -> list[str]:
        header = self.headers.get("content-encoding")
        return codings_in(header) if header and self._declared_length() != 0 else []

    def _inflater(self, limit: int | None) -> Inflater | None:
        return Inflater(codings, self.receive, limit) if (codings := self._codings()) else None

    def _claim(self, resources: Resources) -> Claim:
        if self.claim is None:
            self.claim = resources.memory.claim(self.screened or self.call(None, None))
        return self.claim

    async def _read(self, resources: Resources) -> bytes:
        limit, length = resources.limits.max_message, self._declared_length()
        inflater = self._inflater(limit)
        if length is not None and length > (most_sent(limit) if inflater else limit):
            raise too_large("The body", limit)
        if inflater is not None:
            length = None
        clock = asyncio.get_running_loop().time
        renewed_at, deadline = 0, clock() + READ_SECONDS
        with io.BytesIO() as body:  # unlike a join of parts, it ends without a second copy
            while True:
                # One byte past its room or its limit is all that a compressed body is inflated to.
                room = min(self.claim.room if self.claim else SMALL, limit)
                message = await self._receive_by(deadline, inflater, room + 1 - body.tell())
                body.write(_content(message))
                if (size := body.tell()) > limit:
                    raise too_large("The inflated body" if inflater else "The body", limit)
                if not message.get("more_body"):
                    return body.getvalue()
                message = {}
                # A declared length alone earns no room, or it would cost nothing to keep others waiting.
                waited = size > SMALL and await self._make_room(resources, size, length, inflater)
                if waited or size - renewed_at >= _BODY_STEP:
                    renewed_at, deadline = size, clock() + READ_SECONDS

    async def _make_room(
        self, resources: Resources, size: int, length: int | None, inflater: Inflater | None
    ) -> bool:
        """Note that `size` bytes have come. True if it had to ask for more room."""
        claim = self._claim(resources)
        claim.received = size
        if size <= claim.room:
            return False
        if self.link is not None and not (inflater and inflater.arrived):
            self.link.flow.pause_reading()  # until the next `receive`
        buffers = TLS_BUFFERS * (self.scheme == "https") + (inflater.held if inflater else 0)
        await claim.reserve(length, resources.limits.max_message, buffers)
        return True

    def _receive(self, inflater: Inflater | None, most: int = SMALL) -> Awaitable[Scope]:
        return self.receive() if inflater is None else inflater.receive(max(most, 1))

    async def _receive_by(
        self, deadline: float | None, inflater: Inflater | None, most: int = SMALL
    ) -> Scope:
        """The next message, unless the body is too slow: for the deadline, or for others who need its room."""
        claim = self.claim
        try:
            async with asyncio.timeout_at(deadline) as timer:
                if claim is not None:
                    claim.check()
                    claim.on_refusal = lambda: None if timer.expired() else timer.reschedule(0)
                return await self._receive(inflater, most)
        except TimeoutError:
            if claim is not None:
                claim.check()
            raise Problem(408, "The body arrived too slowly.", headers={"connection": "close"}) from None
        finally:
            if claim is not None:
                claim.on_refusal = None

    async def _pieces(self, done: asyncio.Event, inflater: Inflater | None) -> AsyncIterator[bytes]:
        clock = asyncio.get_running_loop().time
        size, left = 0, READ_SECONDS  # only the time spent waiting for the caller counts
        while not done.is_set():
            message = await self._receive_by(deadline := clock() + left, inflater)
            piece = _content(message)
            size, left = (
                (0, READ_SECONDS)
                if size + len(piece) >= _BODY_STEP
                else (size + len(piece), deadline - clock())
            )
            if not message.get("more_body"):
                done.set()
            yield piece

    async def _lines(
        self, resources: Resources, done: asyncio.Event, inflater: Inflater | None
    ) -> AsyncIterator[bytes]:
        """A large line has room from when it is found to be large until the skill asks for the next."""
        splitter = LineSplitter(resources.limits.max_message)
        more, since_line = True, 0
        try:
            while more:
                with _midway():
                    if splitter.pending > SMALL:
                        await self._make_room(resources, splitter.pending, None, inflater)
                        message = await self._receive_by(None, inflater)
                    else:
                        message = await self._receive(inflater)
                more = message.get("more_body", False)
                if not more or (inflater and inflater.arrived):
                    done.set()
                since_line += len(message.get("body", b""))
                for line in splitter.feed(_content(message) + (b"" if more else b"\n")):
                    if isinstance(line, Problem):
                        raise line
                    if len(line) > SMALL:
                        with _midway():
                            await self._claim(resources).hold(len(line), cost_of(line))
                    since_line = 0
                    yield line
                    if self.claim is not None:
                        self.claim.release()
                line = b""
                if inflater is not None and since_line - splitter.pending > resources.limits.max_message:
                    raise too_large("A run of blank lines", resources.limits.max_message)
        finally:  # a skill may read on after its request is over
            if self.claim is not None:
                self.claim.release()


@contextlib.contextmanager
def _midway() -> Iterator[None]:
    """A refusal of part of an input stream must not say that the skill never started."""
    try:
        yield
    except Problem as problem:
        raise problem_midway(problem) from None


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
        return parse_qsl(text.decode(), keep_blank_values=True, errors="strict", max_num_fields=MOST_FIELDS)
    except UnicodeDecodeError:
        raise Problem.of("malformed", f"{what} is not valid UTF-8.") from None
    except ValueError:
        raise Problem.of("too-large", f"{what} has more than {MOST_FIELDS} fields.") from None


def _joined(raw: list[tuple[bytes, bytes]]) -> dict[str, str]:
    grouped: dict[bytes, list[bytes]] = {}
    for name, value in raw:
        grouped.setdefault(name, []).append(value)
    return {
        name.decode("latin-1"): (b"; " if name == b"cookie" else b", ").join(values).decode("latin-1")
        for name, values in grouped.items()
    }

"""uvicorn's protocols, with the bounds and the facts about a connection that they lack."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from time import monotonic
from typing import Any
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from agentserve.core.calls import Call
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.memory import SMALL, Claim
from agentserve.core.principals import Peer
from agentserve.core.problems import Problem
from agentserve.core.system.background import wake
from agentserve.core.system.sockets import abort
from agentserve.core.values import jsontext
from agentserve.transports.http.message_limit import MessageLimit
from agentserve.transports.http.requests import (
    CLAIM,
    CONNECTION_INFO,
    READ_SECONDS,
    TLS_BUFFERS,
    TOO_LARGE,
    ConnectionInfo,
)
from agentserve.transports.http.uploads import TlsFlow, UploadCycle, discard_input
from agentserve.transports.lines import UNCOUNTED

_RESULT = b"HTTP/1.1 200 OK\r\ndate: %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_LONGEST_HEAD = 64 * 1024
# uvicorn would add a body's trailers to the request's headers, past any proxy that has vetted those.
_NOWHERE: Any = deque(maxlen=0)
# An empty, masked, final continuation frame.
_END_OF_MESSAGE = b"\x80\x80\x00\x00\x00\x00"
_PONG = b"\x8a\x80\x00\x00\x00\x00"
# Shared by the WebSockets that have never had to wait for their readers, which saves each nearly 1 kB.
_ALWAYS_SET = asyncio.Event()
_ALWAYS_SET.set()


class _UnchunkedCycle(UploadCycle):
    """HTTP/1.0 has no chunks: a stream ends when its connection does."""

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            self._unsized = all(name != b"content-length" for name, _ in message.get("headers", ()))
            if self._unsized:
                self.chunked_encoding = False
        elif self._unsized:
            self.expected_content_length = len(message.get("body", b""))
        await super().send(message)


class HttpProtocol(HttpToolsProtocol):
    dispatcher: Dispatcher
    _declined = False  # the head being parsed offers an upgrade to something other than WebSocket
    _head_size = 0
    _since_body: int | None = None  # bytes in the reads since the last that held some of the body
    _idle_since = math.inf
    _head_since: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        tls = transport.get_extra_info("ssl_object")
        if tls is not None:
            self.flow = TlsFlow(transport)
        peer = Peer(self.client[0] if self.client else None, tls and tls.getpeercert(binary_form=True))
        self.link = ConnectionInfo(peer, self.send_result, self.flow)
        self.link.cut = self._cut
        self.app_state = {CONNECTION_INFO: self.link}
        self._head_since = monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.link.lose()

    def data_received(self, data: bytes) -> None:
        reading = self.scope
        unparsed: bytes | None = data
        while unparsed:
            unparsed = self._feed(unparsed)
        cycle = self.cycle
        if cycle is not None and cycle.scope is self.scope:
            self._head_since = None
            self.link.whole_request = not cycle.more_body and not self.pipeline
            if cycle.more_body:  # httptools would buffer a trailer without end, too
                if type(cycle) is RequestResponseCycle:
                    cycle.__class__ = UploadCycle
                fresh = self._since_body is None or self.scope is not reading
                self._since_body = 0 if fresh else (self._since_body or 0) + len(data)
                if self._since_body > _LONGEST_HEAD:
                    self._refuse(_too_long("trailer"))
        elif self in self.connections:  # in the middle of a head, which httptools would buffer without end
            fresh = self.scope is not reading
            self._head_size = (0 if cycle else len(data)) if fresh else self._head_size + len(data)
            if self._head_since is None:
                self._head_since = monotonic()
            if self._head_size > _LONGEST_HEAD:
                self._refuse(_too_long("head"))

    # These three replace uvicorn's, which spend a tenth of a small call on options that we leave off.

    def on_headers_complete(self) -> None:
        parser, scope, earlier = self.parser, self.scope, self.cycle
        scope["method"] = parser.get_method().decode()
        version = scope["http_version"] = parser.get_http_version()
        if parser.should_upgrade():
            self._declined = not self._should_upgrade()
            return
        url = httptools.parse_url(self.url)
        path = url.path.decode("ascii")
        scope["path"] = unquote(path) if "%" in path else path
        scope["raw_path"], scope["query_string"] = url.path, url.query or b""
        self.headers = _NOWHERE
        chunks = version != "1.0"
        keep_alive = chunks and parser.should_keep_alive() and monotonic() < self.deadline
        self.cycle = (RequestResponseCycle if chunks else _UnchunkedCycle)(
            scope,
            self.transport,
            self.flow,
            self.logger,
            self.access_logger,
            self.access_log,
            self.server_state.default_headers,
            asyncio.Event(),
            chunks and self.expect_100_continue,
            keep_alive,
            self.on_response_complete,
        )
        if earlier is None or earlier.response_complete:
            self._start_asgi_task(self.cycle, self.app)
        else:
            self.flow.pause_reading()
            self.pipeline.appendleft((self.cycle, self.app))

    def on_body(self, body: bytes) -> None:
        self._since_body = None
        cycle = self.cycle
        if not cycle.response_complete:
            cycle.body += body
            if len(cycle.body) > HIGH_WATER_LIMIT:
                self.flow.pause_reading()
            cycle.message_event.set()
        elif isinstance(cycle, UploadCycle):
            # A refused caller that keeps sending is given the time to reach the end, and read its answer.
            steps, cycle.discarded = cycle.discarded // SMALL, cycle.discarded + len(body)
            if cycle.discarded // SMALL > steps and cycle.discarded <= self.dispatcher.limits.max_message:
                self._idle_since = monotonic()

    def on_message_complete(self) -> None:
        cycle = self.cycle
        if cycle is None or cycle.scope is not self.scope:  # it offers an upgrade
            return
        cycle.more_body = False
        if not cycle.response_complete:
            cycle.message_event.set()
        elif isinstance(cycle, UploadCycle) and cycle.lingers:
            self.transport.close()

    def _feed(self, data: bytes) -> bytes | None:
        """Returns what must be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(Problem.of("malformed", "The request is not valid HTTP/1.1."))
        except httptools.HttpParserUpgrade as upgrade:
            if not self._declined:
                self.handle_websocket_upgrade()
                del self.parser  # it refers to this protocol, which can now be freed
                if self.transport.is_closing():  # websockets has answered a faulty handshake itself
                    self._record(Problem.of("malformed", "The WebSocket handshake is not valid."))
            elif self.parser.get_method() == b"CONNECT":
                self._refuse(Problem.of("method-not-allowed", "This server is not a proxy."))
            else:
                again = self._head_without_upgrade() + data[upgrade.args[0] :]
                self._declined = False
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
                return again
        return None

    def _head_without_upgrade(self) -> bytes:
        """The parser skips the body of any request that offers an upgrade, as Java and curl do for h2c."""
        version = self.parser.get_http_version().encode()
        fields = b"".join(b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (self.parser.get_method(), self.url, version, fields)

    def send_result(self, scope: object, body: bytes) -> bool:
        """Write a plain 200 in one system call, where ASGI takes two. False if that is not safe now."""
        cycle = self.cycle
        if cycle.scope is not scope or cycle.disconnected or not cycle.keep_alive or self.flow.write_paused:
            return False
        self.transport.write(_RESULT % (self.server_state.default_headers[0][1], len(body), body))
        cycle.response_started = cycle.response_complete = True
        cycle.message_event.set()
        self.on_response_complete()
        return True

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif self.scheme == "https" and getattr(self.cycle, "drops_tls", False):
            self.flow.pause_reading()
            self._idle_since = monotonic()
            task = self.loop.create_task(
                discard_input(self.transport, 2 * self.dispatcher.limits.max_message)
            )
            task.add_done_callback(self.tasks.discard)
            self.tasks.add(task)
        elif not self.transport.is_closing():  # `check_pace` ends idle connections, so no timer is set
            self.flow.resume_reading()
            self._idle_since = monotonic()

    def check_pace(self, keep_alive: float) -> None:
        """Called at intervals: a caller may not hold a connection by never finishing a request."""
        cycle = self.cycle
        if cycle is not None and not cycle.response_complete:
            return
        if self._head_since is None:
            # It may still be sending a body that was refused.
            if monotonic() - self._idle_since > (READ_SECONDS if cycle.more_body else keep_alive):
                self.transport.close()
        elif monotonic() - self._head_since > READ_SECONDS:
            if self.scope is None:
                self.transport.close()
            else:
                self._refuse(Problem(408, "The request's head arrived too slowly."))

    def _cut(self) -> None:
        """At once, since closing would wait for a reader that has stalled."""
        abort(self.transport)
        self.cycle.disconnected = True  # or uvicorn would log the unfinished response as our fault

    def _record(self, problem: Problem) -> None:
        self.dispatcher.refuse(Call(None, None, b"", {}, "http", self.link.peer), problem)

    def _refuse(self, problem: Problem) -> None:
        if not self.transport.is_closing():
            self._record(problem)
            body = jsontext.dumps(problem.to_dict())
            head = (
                b"content-type: application/problem+json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            )
            if self.cycle is None or self.cycle.response_complete or not self.cycle.response_started:
                self.transport.write(STATUS_LINE[problem.status] + head % len(body) + body)
            self.transport.close()


def _too_long(part: str) -> Problem:
    return Problem(431, f"The request's {part} is larger than {_LONGEST_HEAD} bytes.", code="too-large")


class _Inbox:
    """A WebSocket's messages, for its one reader. An `asyncio.Queue` takes 4 kB even when it is empty."""

    __slots__ = ("_arrival", "_newer", "_older")

    def __init__(self) -> None:
        self._newer: list[Any] = []
        self._older: list[Any] = []  # in reverse
        self._arrival: asyncio.Future[None] | None = None

    def empty(self) -> bool:
        return not (self._older or self._newer)

    def put_nowait(self, message: Any) -> None:
        self._newer.append(message)
        wake(self._arrival)

    def get_nowait(self) -> Any:
        if not self._older:
            self._older, self._newer = self._newer[::-1], []
        return self._older.pop()

    async def get(self) -> Any:
        if self.empty():
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return self.get_nowait()


class WebSocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn closes the connection on an oversized message. This skips it, and the other calls go on."""

    _heard = False
    _claim: Claim | None = None  # of the large message that is arriving
    _reserving: asyncio.Task[None] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.link: ConnectionInfo = self.app_state[CONNECTION_INFO]
        self._limit = MessageLimit(self.config.ws_max_size)
        self.queue = _Inbox()  # type: ignore[assignment]
        self.writable = _ALWAYS_SET

    def pause_writing(self) -> None:
        if self.writable is _ALWAYS_SET:
            self.writable = asyncio.Event()
        super().pause_writing()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.link.leave_http(transport)

    def start_keepalive(self) -> None:
        """The handshake is over, and so its headers are of no more use."""
        super().start_keepalive()
        self.request.headers.clear()  # the parser keeps the request
        self.scope["headers"].clear()  # type: ignore[attr-defined]
        del self.request, self.response

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.link.lose()
        if claim := self._take_claim():
            claim.release()

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        self.link.claim_room = None
        while not self.queue.empty():
            if isinstance(claim := self.queue.get_nowait().get(CLAIM), Claim):
                claim.release()

    def data_received(self, data: bytes) -> None:
        self._heard = True
        if not self.handshake_initiated:
            super().data_received(data)
            return
        counted = self._claim is not None
        for piece in self._limit.filter(data):
            if isinstance(piece, bytes):
                super().data_received(piece)
                continue
            if claim := self._take_claim():
                claim.release()
            if piece.partly_passed:
                self.frames, self.curr_msg_data_type = [], "bytes"
                super().data_received(_END_OF_MESSAGE)
            self.queue.put_nowait({"type": "websocket.receive", TOO_LARGE: True})  # type: ignore[arg-type]
        if self._limit.pending > UNCOUNTED:
            self._make_room()
        elif counted and self._limit.between_frames and not self.transport.is_closing():
            super().data_received(_PONG)  # the parser keeps its last frame, however large, until the next

    def send_receive_event_to_app(self) -> None:
        if self._claim is not None and (claim := self._take_claim()):
            if self.link.claim_room is None or claim.state != "reading":  # nobody to take it, or no room yet
                claim.release()
            else:
                self.queue.put_nowait({"type": "websocket.receive", CLAIM: claim})  # type: ignore[arg-type]
        super().send_receive_event_to_app()

    def _make_room(self) -> None:
        """Stop reading until the message has room. One that is too slow to keep it ends the connection."""
        if self._claim is None:
            if self.link.claim_room is None:
                return
            self._claim = self.link.claim_room()
            self._claim.on_refusal = lambda: abort(self.transport)
        self._claim.received = self._limit.pending
        if self._claim.received > self._claim.room:
            self.read_paused = True
            self.transport.pause_reading()
            self._reserving = self._reserving or self.loop.create_task(self._reserve(self._claim))

    async def _reserve(self, claim: Claim) -> None:
        with contextlib.suppress(Problem):
            await claim.reserve(
                self._limit.length, self.config.ws_max_size, TLS_BUFFERS * (self.scheme == "wss")
            )
            self._reserving = None
            if self.queue.empty() and not self.transport.is_closing():  # otherwise the application resumes
                self.read_paused = False
                self.transport.resume_reading()

    def _take_claim(self) -> Claim | None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.on_refusal = None
        if self._reserving is not None:
            self._reserving.cancel()
            self._reserving = None
        return claim

    def send_keepalive_ping(self) -> None:
        self._heard = False
        super().send_keepalive_ping()

    def keepalive_timeout(self) -> None:
        # While input is held back, the pong waits behind it.
        if self._heard or self.read_paused:
            self.stop_keepalive()
            self.schedule_ping()
        else:
            super().keepalive_timeout()

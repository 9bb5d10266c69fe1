"""What the connectors for other protocols share: guarded HTTP, and a conversation made of a generator."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Iterator, Mapping
from typing import Any

import httpx2

from agentserve.client.messages import (
    ClientRequest,
    Unreachable,
    Update,
    bad_reply,
    client_closed,
    header_value,
)
from agentserve.client.net.fetching import web_url
from agentserve.client.net.guard import Guard
from agentserve.client.net.pinning import IDLE_SECONDS
from agentserve.core.problems import Problem
from agentserve.core.system.background import TaskSet
from agentserve.core.values import jsontext

Updates = AsyncGenerator[Update, None]

_HELD_SECONDS = 10.0
_OPERATIONS = ("call", "task.get", "task.watch", "task.answer", "task.cancel")
_NOT_DIALLED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL, httpx2.UnsupportedProtocol)


class Web:
    """HTTP through the address guard. It follows no redirect, and reads no reply beyond `limit` bytes."""

    def __init__(self, guard: Guard, trust: ssl.SSLContext, connect_timeout: float, limit: int) -> None:
        self.limit = limit
        self.timeout = httpx2.Timeout(None, connect=connect_timeout)
        # A stream holds its connection, so a cap would make calls wait for one another.
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=100, keepalive_expiry=IDLE_SECONDS
        )
        self._http = guard.http_client(trust, timeout=self.timeout, limits=limits)
        self._held: dict[Hashable, tuple[AsyncGenerator[Any, None], asyncio.TimerHandle]] = {}
        self._closing = TaskSet()

    @property
    def closed(self) -> bool:
        return self._http.is_closed

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: Any = None
    ) -> AsyncIterator[httpx2.Response]:
        """`body` is sent as JSON. Raises Unreachable, also while the reply is read, or the guard's refusal."""
        web_url(url)
        content = None if body is None else jsontext.dumps(body)
        sent = {**as_headers(headers), "content-type": "application/json"}
        with self.failures(url):
            response = await self.send(self._http.build_request(method, url, headers=sent, content=content))
            try:
                yield response
            finally:
                await response.aclose()

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        if self.closed:
            raise client_closed()
        request.headers["accept-encoding"] = "identity"
        # A redirect would take the message, and perhaps an API key, to a place that nobody named.
        response = await self._http.send(request, stream=True, follow_redirects=False)
        if response.headers.get("content-encoding", "identity") != "identity":
            await response.aclose()
            raise bad_reply("The agent compressed its reply, though asked not to.")
        return response

    @contextlib.contextmanager
    def failures(self, url: str) -> Iterator[None]:
        """Turns the HTTP library's errors into problems."""
        try:
            yield
        except _NOT_DIALLED as error:
            raise Unreachable.dialling(url, error) from error
        except httpx2.SSEError as error:
            raise bad_reply(f"The agent's stream cannot be read: {error}") from None
        except (httpx2.HTTPError, ssl.SSLError, UnicodeError) as error:
            if self.closed:
                raise client_closed() from None
            hidden = isinstance(error, httpx2.LocalProtocolError | UnicodeError)  # it may quote a token
            raise Unreachable.losing(url, "a header cannot be sent" if hidden else error) from None

    async def read(self, response: httpx2.Response) -> bytes:
        content = bytearray()
        async for data in response.aiter_raw():
            content += data
            if len(content) > self.limit:
                raise bad_reply(f"The reply is larger than {self.limit} bytes (max_message).")
        return bytes(content)

    def hold(self, key: Hashable, stream: AsyncGenerator[Any, None]) -> None:
        """Keep a call's open stream for the watch that comes next. It is closed if none does."""
        self._release(key)
        self._held[key] = stream, asyncio.get_running_loop().call_later(_HELD_SECONDS, self._release, key)

    def take(self, key: Hashable) -> AsyncGenerator[Any, None] | None:
        if (held := self._held.pop(key, None)) is None:
            return None
        held[1].cancel()
        return held[0]

    async def aclose(self) -> None:
        for key in list(self._held):
            self._release(key)
        await asyncio.gather(*self._closing)
        await self._http.aclose()

    def _release(self, key: Hashable) -> None:
        if (stream := self.take(key)) is not None:
            self._closing.spawn(stream.aclose())


class WebConnector:
    """Its connections are those of a `Web`, so one is made for each call and never closed."""

    idle = True

    async def aclose(self) -> None:
        return


class Exchange:
    """A conversation whose events a generator yields. A reply of the wrong shape becomes `invalid-reply`."""

    def __init__(
        self, updates: Updates, protocol: str, answer: Callable[[str, bytes], None] | None = None
    ) -> None:
        self._updates = updates
        self._protocol = protocol
        self._answer = answer

    async def next(self) -> Update:
        try:
            return await anext(self._updates)
        except Problem:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, StopAsyncIteration) as error:
            raise bad_reply(f"The agent's reply is not valid {self._protocol}.") from error

    def answer(self, question: str, data: bytes) -> None:
        if self._answer is None:
            raise Problem.of("input-required", "The agent has a question, and HTTP cannot carry the answer.")
        self._answer(question, data)

    async def aclose(self) -> None:
        await self._updates.aclose()


def as_headers(meta: Mapping[str, str]) -> dict[str, str]:
    return {name: header_value(name, text) for name, text in meta.items()}


def media_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "")).partition(";")[0].strip().lower()


def parsed(text: bytes | Problem) -> Any:
    try:
        if isinstance(text, Problem):
            raise text
        return jsontext.loads(text, "The reply")
    except Problem as problem:
        raise bad_reply(problem.detail) from None


def task_record(task_id: str, agent: str | None, skill: str | None, status: str, **known: Any) -> Any:
    """Another protocol's task, with the members of ours that it can fill."""
    empty = dict.fromkeys(("progress", "question", "result", "error"))
    return {"id": task_id, "agent": agent, "skill": skill, "status": status, **empty, **known}


class NotOffered(Problem):
    """The protocol has no such thing, so nothing was sent."""


def not_offered(protocol: str, what: str) -> Problem:
    return NotOffered(501, f"An agent that is called by {protocol} has no {what}.", code="not-implemented")


def refuse_what_is_lacking(protocol: str, request: ClientRequest) -> None:
    """MCP and A2A have the same part of what we have."""
    if request.op not in _OPERATIONS:
        raise not_offered(protocol, request.op)
    if request.inputs is not None:
        raise not_offered(protocol, "input stream")
    if "webhook" in request.meta:
        raise not_offered(protocol, "webhook")


def no_such_question() -> Problem:
    return Problem.of("conflict", "That question is not open: it has been answered, or the task has gone on.")

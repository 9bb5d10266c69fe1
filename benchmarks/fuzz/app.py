"""The server that is fuzzed, which runs in this process and has no listener."""

import asyncio
import contextlib
import functools
import logging
import tempfile
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from agentserve import Agent, Blob, Context, Conversation, Credentials, File, Message, Principal, Server
from benchmarks.fuzz.targets import cut

T = TypeVar("T")

LIMIT = 8000


async def anyone(credentials: Credentials) -> Principal:
    """Some operations need an owner."""
    return Principal("caller")


agent = Agent("a", version="1.2.3", auth=anyone)


@agent.skill(read_only=True, default=True, content_types={"accepts": ["text/*"], "produces": ["text/plain"]})
async def find(
    text: str = "", n: int = 0, x: float = 0, tags: list[int] | None = None, mode: Literal["a", 1] = 1
) -> str:
    return text


@agent.skill
async def echo(items: AsyncIterator[Any], ctx: Context, blob: bytes = b"") -> AsyncIterator[Any]:
    async for item in items:
        yield await ctx.ask("?", int) if item is None else item


@agent.skill
async def form(
    stored: Blob | None = None,
    files: list[File] | None = None,
    raw: bytes = b"",
    text: str = "",
    counts: dict[str, int] | None = None,
    anything: Any = None,
) -> str:
    return text


@agent.skill(content_types={"accepts": ["application/ld+json"]})
async def linked(files: list[File] | None = None, pair: tuple[File, dict[str, int]] | None = None) -> None:
    pass


@agent.skill
async def talk(message: Message, past: Conversation, temperature: float = 0) -> AsyncIterator[Any]:
    for part in [*(part for earlier in past.messages[-2:] for part in earlier.parts), *message.parts]:
        yield part


@agent.skill(task=True, resume=True, schedulable=True, signals={"paid": int})
async def job(ctx: Context, n: int = 0) -> str:
    return await ctx.step("find", find, str(n))


@agent.skill(read_only=True, resource="logs://{day}/{+path}{?level,tags}")
async def logs(day: int, path: str, level: float = 0, tags: list[str] | None = None) -> str:
    return path


_running = contextlib.AsyncExitStack()
_logged: list[logging.LogRecord] = []


class _Keeper(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            _logged.append(record)


@functools.cache
def server() -> Server:
    bridges: dict[str, Any] = dict.fromkeys(("mcp", "openai", "ag_ui", "vercel"), True)
    folder = tempfile.mkdtemp()
    made = Server(
        agent, state_dir=folder, max_message=LIMIT, trusted_proxies="127.0.0.1", allow_hosts="*", **bridges
    )
    logging.getLogger().addHandler(_Keeper())
    run(_running.enter_async_context(made.lifespan()))
    return made


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Made only after the fork."""
    return asyncio.new_event_loop()


def run(work: Coroutine[Any, Any, T]) -> T:
    result = _loop().run_until_complete(work)
    for record in _logged:
        raise AssertionError(record.getMessage()) from (record.exc_info[1] if record.exc_info else None)
    return result


class Reply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    body: bytes


def request(
    method: str,
    path: str,
    query: bytes = b"",
    headers: Iterable[tuple[bytes, bytes]] = (),
    body: bytes = b"",
    piece: int = LIMIT,
) -> Reply:
    """The body comes in pieces of that size."""
    sent: list[Any] = []
    messages = [{"type": "http.request", "body": data, "more_body": True} for data in cut(body, piece)]
    messages = messages or [{"type": "http.request"}]
    messages[-1]["more_body"] = False

    async def receive() -> Any:
        return messages.pop(0) if messages else await asyncio.Future()

    async def send(message: Any) -> None:
        sent.append(message)

    scope = {"type": "http", "method": method, "path": unquote(path), "query_string": query}
    run(server().asgi({**scope, "headers": [*headers], "client": ("127.0.0.1", 1)}, receive, send))
    start, *rest = sent
    reply = Reply(start["status"], dict(start["headers"]), b"".join(one.get("body", b"") for one in rest))
    assert reply.status >= 200 and reply.status != 500 and not rest[-1].get("more_body"), reply
    assert not any(mark in value for value in reply.headers.values() for mark in (b"\r", b"\n", b"\0")), reply
    return reply

"""Coverage-guided fuzzing of the parsers that we wrote: `python -m benchmarks.fuzz TARGET -max_total_time=60`.

It needs the `fuzz` dependency group. Further arguments go to libFuzzer. A target fails on any exception but a
Problem, and on a broken promise.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

import atheris

with atheris.instrument_imports(include=["agentserve"]):
    from agentserve import Agent, AgentUri, Context, Event, Problem, Server
    from agentserve.core import media, meta
    from agentserve.core.frames.connection import Connection
    from agentserve.core.frames.encoding import CallId, LineSplitter, encode_event
    from agentserve.transports.http.message_limit import MessageLimit

agent = Agent("a", version="1.2.3")


@agent.skill(read_only=True, default=True, content_types={"accepts": ["text/*"], "produces": ["text/plain"]})
async def find(
    text: str = "", n: int = 0, x: float = 0, tags: list[int] | None = None, mode: Literal["a", 1] = 1
) -> str:
    return text


@agent.skill
async def echo(items: AsyncIterator[Any], ctx: Context, blob: bytes = b"") -> AsyncIterator[Any]:
    async for item in items:
        yield await ctx.ask("?", int) if item is None else item


loop = asyncio.new_event_loop()
server = Server(
    agent, state_dir=tempfile.mkdtemp(), max_message=2000, trusted_proxies="127.0.0.1", allow_hosts="*"
)


def frames(data: bytes) -> None:
    sent: list[bytes] = []

    async def send(call_id: CallId, event: Event) -> None:
        sent.append(encode_event(call_id, event))

    async def converse() -> None:
        connection = Connection(server.runtime.dispatcher, send, "fuzz")
        for line in LineSplitter(2000).feed(data + b"\n"):
            await connection.receive_line(line)
        connection.end_of_frames()
        await asyncio.wait_for(connection.wait_idle(), 5)

    loop.run_until_complete(converse())
    for text in sent:
        (line,) = text.decode().splitlines()
        assert json.loads(line).get("code") != "internal", line


def _request(query: bytes, headers: list[tuple[bytes, bytes]], body: bytes | None = None) -> None:
    statuses = []
    messages = [{"type": "http.request", "body": body or b""}]

    async def receive() -> Any:
        return messages.pop() if messages else await loop.create_future()

    async def send(message: Any) -> None:
        statuses.append(message.get("status", 0))

    method = "GET" if body is None else "POST"
    scope = {"type": "http", "method": method, "path": "/a/find", "query_string": query, "headers": headers}
    loop.run_until_complete(server.asgi({**scope, "client": ("127.0.0.1", 1)}, receive, send))
    assert statuses[0] >= 200 and statuses[0] != 500, statuses


def queries(data: bytes) -> None:
    _request(data, [])


def headers(data: bytes) -> None:
    pairs = [line.partition(b": ") for line in data.split(b"\n")]
    _request(b"", [(name, value) for name, _, value in pairs], b'{"text":"\xc3\xa9"}')
    text = data.decode("latin-1")
    assert media.negotiate(text, ["a/b", "c/d"]) in ("a/b", "c/d", None)
    assert all(meta.baggage({"baggage": text}))


def uris(data: bytes) -> None:
    with contextlib.suppress(Problem):
        uri = AgentUri.parse(data.decode(errors="surrogateescape"))
        assert AgentUri.parse(str(uri)) == uri, str(uri)


def websocket(data: bytes) -> None:
    def passed(pieces: list[bytes]) -> list[Any]:
        limit = MessageLimit(20)
        found = (part for piece in pieces for part in limit.filter(piece))
        return [item for part in found for item in (part if isinstance(part, bytes) else [part])]

    assert passed([data]) == passed([data[at : at + 1] for at in range(len(data))])


SEEDS = {
    frames: [
        b'{"id":1,"agent":"a","params":{"n":"5","tags":"[1]","x":1e3},"meta":{"timeout":"5","x-agent-version":"1"}}',
        b'{"id":"s","skill":"echo","params":{"blob":"AA=="},"meta":{"window":"2"}}\n{"id":"s","op":"input","data":null}\n'
        b'{"id":"s","op":"answer","question":"q1","data":1}\n{"id":"s","op":"credit","data":1}\n'
        b'{"id":"s","op":"end"}\n{"id":"s","op":"cancel"}',
        b'{"id":2,"op":"describe","agent":"a"}\n{"id":3,"op":"agents","tenant":"t"}',
        b'{"id":4,"op":"task.watch","task":"0","after":1}\n{"id":5,"op":"task.list","limit":1,"labels":{"a":"b"}}',
    ],
    queries: [b"text=%C3%A9&n=1&x=1.5&tags=1&tags=2&mode=a&version=1.2", b"tags=[1,2]&session_id=s"],
    headers: [
        b'accept: text/*;q=0.5, application/json;profile="https://agent-uri.org/profile/v1"\nx-agent-version: 1.2.3',
        b"content-type: text/plain; charset=utf-8\ncontent-length: 5\nprefer: wait=1\ntimeout: 5\nbaggage: a=b;c",
        b"host: [::1]:80\norigin: http://a\nx-forwarded-for: 1.2.3.4:5, [::1]\nx-forwarded-host: a",
        b'x-forwarded-prefix: /p\nx-forwarded-proto: https\nidempotency-key: "k"',
    ],
    uris: [
        b"agent+https://u@[::1]:80/a/v1/b?c=d%20e#f",
        b"agent://did:web:a.b:c/d",
        b"agent://did%3Aweb%3Aa/b",
    ],
    websocket: [b"\x01\x82\0\0\0\0ab\x89\x80\0\0\0\0\x80\xfe\0\x20\0\0\0\0" + b"x" * 32],
}


def main() -> None:
    targets = {target.__name__: target for target in SEEDS}
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(f"Name a target: {', '.join(targets)}.")
    target, corpus = targets[sys.argv[1]], Path(tempfile.mkdtemp())
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_bytes(seed)
    running = server.lifespan()
    loop.run_until_complete(running.__aenter__())
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *sys.argv[2:]], target)
    atheris.Fuzz()


main()

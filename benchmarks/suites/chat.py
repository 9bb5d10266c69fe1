"""A streamed turn on Chat Completions, beside hand-written FastAPI routes that send the same chunks."""

from __future__ import annotations

from collections.abc import AsyncIterator

import orjson

from benchmarks import drivers
from benchmarks.apps.work import TOKENS, reply_to
from benchmarks.harness import Bench, Row, expect

PATH = "/-/openai/v1/chat/completions"
_LINE = "A sentence of about the length that people type into a chat, and that a model answers with. "
_EXCHANGE = [{"role": "user", "content": _LINE}, {"role": "assistant", "content": 4 * _LINE}]
_MESSAGES = [{"role": "system", "content": 2 * _LINE}, *5 * _EXCHANGE, {"role": "user", "content": _LINE}]
REQUEST = {"model": "bench", "messages": _MESSAGES, "stream": True}
_DELTAS = [
    {"role": "assistant", "content": ""},
    *({"content": token} for token in reply_to([message["content"] for message in _MESSAGES])),
    {},
]
_CHOICES = [[{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}] for delta in _DELTAS]


async def measure(bench: Bench) -> AsyncIterator[Row]:
    ours = await bench.ours("--no-tls", "--openai", target="benchmarks.apps.chatting")
    fastapi = await bench.uvicorn("benchmarks.apps.chatting_fastapi:app")
    routes = [(ours, PATH), (fastapi, "/sse"), (fastapi, "/plain")]
    own, sse, plain = await bench.compare(
        *[await drivers.http(bench, server, path, REQUEST, check) for server, path in routes]
    )
    path = f"A chat turn on `--openai`: {len(_MESSAGES)} messages in, {TOKENS} tokens out"
    yield Row.of_cpu(path, own, "FastAPI's `EventSourceResponse`", sse, 0.5)
    yield Row.of_cpu(path, own, "FastAPI's `StreamingResponse`", plain)


def check(reply: bytes) -> int:
    *events, done, rest = reply.split(b"\n\n")
    expect((done, rest), (b"data: [DONE]", b""))
    chunks = [orjson.loads(event.removeprefix(b"data: ")) for event in events]
    expect([chunk.pop("choices") for chunk in chunks], _CHOICES)
    head = {"id": chunks[0]["id"], "created": chunks[0]["created"], "model": "bench"}
    expect(chunks, len(chunks) * [head | {"object": "chat.completion.chunk"}])
    return 1

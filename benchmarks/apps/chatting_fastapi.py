"""`chatting` by hand, in two ways: as FastAPI's own SSE route, and with no heartbeats as a plain stream."""

import json
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

from benchmarks.apps.work import tokens

app = FastAPI()


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class Request(BaseModel):
    model: str
    messages: list[Message]
    stream: bool = False


def chunk(head: dict[str, Any], delta: dict[str, str], finish_reason: str | None = None) -> str:
    return json.dumps({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def head_of(request: Request) -> dict[str, Any]:
    id = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": id, "object": "chat.completion.chunk", "created": int(time.time()), "model": request.model}


@app.post("/sse", response_class=EventSourceResponse)
async def sse(request: Request) -> AsyncIterable[ServerSentEvent]:
    head = head_of(request)
    yield ServerSentEvent(raw_data=chunk(head, {"role": "assistant", "content": ""}))
    async for token in tokens([message.content for message in request.messages]):
        yield ServerSentEvent(raw_data=chunk(head, {"content": token}))
    yield ServerSentEvent(raw_data=chunk(head, {}, "stop"))
    yield ServerSentEvent(raw_data="[DONE]")


@app.post("/plain")
async def plain(request: Request) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        head = head_of(request)
        yield f"data: {chunk(head, {'role': 'assistant', 'content': ''})}\n\n"
        async for token in tokens([message.content for message in request.messages]):
            yield f"data: {chunk(head, {'content': token})}\n\n"
        yield f"data: {chunk(head, {}, 'stop')}\n\ndata: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")

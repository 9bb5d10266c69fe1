import asyncio
import json
import os
from collections.abc import AsyncIterable
from functools import lru_cache
from pathlib import Path
from time import time
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, WebSocket
from fastapi.sse import EventSourceResponse
from joserfc import jwt
from joserfc.jwk import KeySet
from pydantic import BaseModel

from benchmarks.apps.work import AUDIENCE, ISSUER, Order

app = FastAPI()


class Pair(BaseModel):
    a: int
    b: int


class Forward(BaseModel):
    order: Order


class Count(BaseModel):
    count: int


@app.post("/bench/add")
async def add(pair: Pair) -> int:
    return pair.a + pair.b


@app.post("/bench/add_later")
async def add_later(pair: Pair) -> int:
    await asyncio.sleep(0.001)
    return pair.a + pair.b


@app.post("/bench/forward")
async def forward(body: Forward) -> Order:
    return body.order


@app.post("/bench/words", response_class=EventSourceResponse)
async def words(body: Count) -> AsyncIterable[str]:
    for _ in range(body.count):
        yield "word"


@app.post("/bench/slow_words", response_class=EventSourceResponse)
async def slow_words() -> AsyncIterable[str]:
    yield "word"
    await asyncio.sleep(0.05)


@app.websocket("/ws")
async def echo(socket: WebSocket) -> None:
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)


@lru_cache
def verified(token: str) -> dict[str, Any]:
    """Cached, as ours is."""
    keys = KeySet.import_key_set(json.loads(Path(os.environ["BENCH_JWKS"]).read_text()))
    claims = jwt.decode(token, keys, algorithms=["ES256"]).claims
    jwt.JWTClaimsRegistry(iss={"value": ISSUER}, aud={"value": AUDIENCE}).validate(claims)
    return claims


async def may_add(authorization: Annotated[str, Header()]) -> None:
    claims = verified(authorization.removeprefix("Bearer "))
    if claims["exp"] < time() or "add" not in claims["scope"].split():
        raise HTTPException(403)


@app.post("/bench/add_guarded", dependencies=[Depends(may_add)])
async def add_guarded(pair: Pair) -> int:
    return pair.a + pair.b

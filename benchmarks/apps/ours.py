import asyncio
import os
from collections.abc import AsyncIterator

from agentserve import JWT, Agent
from benchmarks.apps.work import AUDIENCE, ISSUER, Order

agent = Agent("bench")


@agent.skill(default=True)
async def add(a: int, b: int) -> int:
    return a + b


@agent.skill
async def add_later(a: int, b: int) -> int:
    await asyncio.sleep(0.001)
    return a + b


@agent.skill
async def forward(order: Order) -> Order:
    return order


@agent.skill
async def words(count: int) -> AsyncIterator[str]:
    for _ in range(count):
        yield "word"


@agent.skill
async def slow_words() -> AsyncIterator[str]:
    yield "word"
    await asyncio.sleep(0.05)


if jwks := os.environ.get("BENCH_JWKS"):
    agent.skill(add, id="add_guarded", auth=JWT(issuer=ISSUER, audience=AUDIENCE, jwks=jwks), scopes=["add"])

for number in range(int(os.environ.get("BENCH_MORE_SKILLS", 0))):
    agent.skill(add, id=f"add_{number}")

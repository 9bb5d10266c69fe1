"""A model's reply, as a direct stream and as a task. Each token is due at a time that its reader knows."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from time import monotonic

from agentserve import Agent

RATE = 20  # tokens a second
QUIET_SECONDS = 0.5  # after the last token, so that one stream's end is not in the way of another's tokens

agent = Agent("bench")
_starts: list[asyncio.Future[float]] = []


def schedule(offset: float, seconds: int) -> Iterator[float]:
    return (offset + n / RATE for n in range(seconds * RATE))


def token(number: int) -> str:
    return f" word{number}"


async def reply(offset: float, seconds: int) -> AsyncIterator[str]:
    """Its first token shows that it is open. The rest are timed from the time that `start` is then given."""
    _starts.append(started := asyncio.get_running_loop().create_future())
    yield "Well,"
    zero = await started
    for number, due in enumerate(schedule(offset, seconds)):
        await asyncio.sleep(zero + due - monotonic())
        yield token(number)
    await asyncio.sleep(QUIET_SECONDS)


agent.skill(id="direct")(reply)
agent.skill(id="durable", task=True, resume=True)(reply)


@agent.skill
async def start(at: float) -> None:
    while _starts:
        _starts.pop().set_result(at)

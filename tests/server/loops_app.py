"""Skills that disturb the event loop. With $NEST it is patched at import, or in the lifespan."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from agentserve import Agent, Context


def patch():
    import nest_asyncio

    nest_asyncio.apply()


async def lifespan():
    if os.getenv("NEST") == "lifespan":
        patch()
    yield


if os.getenv("NEST") == "import":
    patch()
agent = Agent("sample", lifespan=lifespan)


@agent.skill
async def nested(apply: bool = False, seconds: float = 0) -> int:
    if apply:
        patch()
    return asyncio.run(asyncio.sleep(seconds, 1))


@agent.skill
async def nested_among_others(apply: bool) -> int:
    """The inner run takes the callbacks that the outer one has already counted."""
    first, *_ = await asyncio.gather(nested(apply, 0.05), *(asyncio.sleep(0) for _ in range(50)))
    return first


@agent.skill(task=True)
async def nested_task(ctx: Context) -> int:
    return await ctx.step("nested", nested, seconds=0.01)


@agent.skill
def loop_of_its_own() -> int:
    return asyncio.run(asyncio.sleep(0, 1))


@agent.skill
async def kind() -> str:
    return type(asyncio.get_running_loop()).__module__.partition(".")[0]


@agent.skill
async def no_delay(port: int) -> list[bool]:
    found = []
    for number in map(int, os.listdir("/dev/fd")):
        try:
            with socket.socket(fileno=os.dup(number)) as each:
                if each.getsockname()[1:2] == (port,) and each.getpeername():
                    found.append(bool(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)))
        except OSError:
            continue
    return found


@agent.skill
async def hold() -> AsyncIterator[str]:
    yield "holding"
    while not Path("release").exists():
        await asyncio.sleep(0.01)
    yield "released"


@agent.skill
async def escape(way: str, interrupt: bool = False) -> str:
    def leave():
        raise KeyboardInterrupt(way) if interrupt else SystemExit(way)

    async def tool():
        leave()

    loop = asyncio.get_running_loop()
    # A task that is made directly passes by the factory that would contain its exit.
    match way:
        case "awaited":
            await asyncio.wait([task := asyncio.Task(tool())])
            return type(task.exception()).__name__
        case "forgotten":
            asyncio.Task(tool())
        case "callback":
            loop.call_soon(leave)
        case "timer":
            loop.call_later(0.001, leave)
        case "stop":
            loop.stop()
    await asyncio.sleep(0.02)
    return "went on"

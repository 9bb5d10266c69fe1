import asyncio
import inspect


async def until(condition, what="the condition", timeout=30):
    """The first true value that `condition`, sync or async, returns."""
    deadline = asyncio.get_running_loop().time() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert asyncio.get_running_loop().time() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.01)

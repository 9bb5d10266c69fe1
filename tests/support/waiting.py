import asyncio
import inspect

# Seconds: longer than a test may last, and shorter than a skill's default timeout.
LONG = 200


async def until(condition, what="the condition", timeout=30):
    """The first true value that `condition`, sync or async, returns."""
    deadline = asyncio.get_running_loop().time() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert asyncio.get_running_loop().time() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.01)


def expire_calls(server, seconds=LONG + 1):
    """Time out the running skills that have no more than `seconds` left, before anything can renew them."""
    server.runtime.dispatcher.skip(seconds)
    server.runtime.dispatcher._watchdog._sweep()

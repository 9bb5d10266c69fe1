"""What must not grow with the number of tasks that wait, or of a task's waits."""

import asyncio
import gc
import weakref

from agentserve import Context
from agentserve.tasks import attempt
from tests.support.waiting import LONG, until

DAY = 24 * 3600


async def test_nothing_keeps_a_parked_task_in_memory(host, monkeypatch):
    monkeypatch.setattr(attempt, "_UNWINDING_SECONDS", LONG)
    attempts = []

    async def nap(ctx: Context) -> None:
        attempts.append(weakref.ref(ctx._call.journal.attempt))
        await ctx.sleep(DAY)

    async def freed():
        await asyncio.sleep(0.1)
        gc.collect()
        return attempts[0]() is None

    host = await host(nap)
    await host.parked(await host.client.submit("nap"))
    await until(freed, "the attempt to be freed")

"""One Docket worker, from its start until it is replaced or the server stops."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import time
from datetime import timedelta
from typing import Any

from docket import Docket, Worker

from agentserve.core.background import end
from agentserve.tasks.redis.store import FAILURES

log = logging.getLogger("agentserve")

_POLL = timedelta(milliseconds=100)  # also how soon a worker notices that it should stop
_WIND_DOWN_SECONDS = 1.0
_MOST_HELD = 1000


class Shift:
    def __init__(self, docket: Docket, redeliver_after: float, concurrency: int) -> None:
        self.worker = Worker(
            docket,
            # Docket takes over only from a worker of another name, and containers share process ids.
            name=f"{socket.gethostname()}-{os.getpid()}-{os.urandom(4).hex()}",
            concurrency=concurrency,
            redelivery_timeout=timedelta(seconds=redeliver_after),
            reconnection_delay=timedelta(milliseconds=250),
            minimum_check_interval=_POLL,
            scheduling_resolution=timedelta(seconds=30),  # nothing here is scheduled for later
            schedule_automatic_tasks=False,
        )
        self.seen = time.monotonic()  # when it was last known to be taking work
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._work())

    async def finish(self) -> None:
        """Its jobs return at once, and leave their attempts running."""
        if not self.over.done():
            self.over.set_result(None)
        await asyncio.wait([self._task], timeout=3 * _WIND_DOWN_SECONDS)

    async def _work(self) -> None:
        running = asyncio.create_task(self._run())
        await asyncio.wait([running, self.over], return_when=asyncio.FIRST_COMPLETED)
        # A first cancellation asks Docket to acknowledge its jobs and leave; further ones force it.
        running.cancel()
        await asyncio.wait([running], timeout=_WIND_DOWN_SECONDS)
        await end(running)
        with contextlib.suppress(*FAILURES):
            async with asyncio.timeout(_WIND_DOWN_SECONDS):
                await self._drop_unstarted()

    async def _drop_unstarted(self) -> None:
        """Redis may have handed the worker jobs as it left, which no other would get for most of a lease.

        Once they are dropped, their tasks are offered again like any that is queued.
        """
        docket = self.worker.docket
        stream, group = docket.stream_key, docket.worker_group_name
        redis: Any
        async with docket.redis() as redis:
            for held in await redis.xpending_range(stream, group, "-", "+", _MOST_HELD, self.worker.name):
                job = held["message_id"]
                for _, fields in await redis.xrange(stream, job, job):
                    await docket.cancel(fields[b"key"].decode())
                await redis.xack(stream, group, job)

    async def _run(self) -> None:
        try:
            with contextlib.suppress(asyncio.CancelledError):
                async with self.worker:
                    await self.worker.run_forever()
        except Exception:
            if not self.over.done():
                log.exception("A Docket worker failed, and will be replaced.")

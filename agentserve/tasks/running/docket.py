"""Docket brings the ids of queued tasks to replicas.

Docket pickles its arguments and may drop, repeat or delay a job. So a job holds only an id, the record
decides what happens, and whatever stays in the store's `queued` index is offered again.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import os
import socket
import time
from datetime import timedelta
from typing import Any

from docket import CurrentExecution, Docket, Execution
from docket import Worker as JobWorker

from agentserve.core.background import Background
from agentserve.storage.contract import Record, StoreError, Write
from agentserve.storage.redis import layout
from agentserve.storage.redis.store import FAILURES, RedisStore
from agentserve.tasks.record import Task
from agentserve.tasks.repository import TaskRepository
from agentserve.tasks.running.delivery import Worker

log = logging.getLogger("agentserve")

_JOB = "attend"
_BATCH = 500
_MOST_UNSENT = 10_000  # beyond this, offers are left to the outbox
_MISSED_BEATS = 5
_PATIENCE = 5.0  # Docket's own connections wait for ever
_EXECUTION: Any = CurrentExecution()

_POLL = timedelta(milliseconds=100)  # also how soon a worker notices that it should stop
_WIND_DOWN_SECONDS = 1.0
_MOST_HELD = 1000


class DocketWorker:
    def __init__(self, docket: Docket, redeliver_after: float, concurrency: int) -> None:
        self.worker = JobWorker(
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
        running = (background := Background()).start(self._run())
        await asyncio.wait([running, self.over], return_when=asyncio.FIRST_COMPLETED)
        # A first cancellation asks Docket to acknowledge its jobs and leave; further ones force it.
        running.cancel()
        await asyncio.wait([running], timeout=_WIND_DOWN_SECONDS)
        await background.stop()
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


class DocketDelivery:
    def __init__(self, repository: TaskRepository, lease: float, concurrency: int) -> None:
        store = repository.store
        assert isinstance(store, RedisStore)
        self._store, self._repository = store, repository
        self._lease = lease
        self._concurrency = concurrency
        self._beat = min(1.0, lease / 5)
        self._docket = Docket(
            layout.DOCKET,
            # Each job may need a connection at once. The longest read that Docket blocks in is a minute.
            store.location.url(max_connections=2 * concurrency + 32, socket_timeout=75),
            heartbeat_interval=timedelta(seconds=self._beat),
            missed_heartbeats=_MISSED_BEATS,
            execution_ttl=timedelta(0),
        )
        self._docket.tasks.clear()  # its sample jobs
        self._docket.register(self._job, names=[_JOB])
        self._unsent: dict[str, None] = {}
        self._offered = asyncio.Event()
        self._attending: dict[asyncio.Task[None], DocketWorker] = {}
        self._taker: DocketWorker | None = None
        self._watching, self._sending, self._attendance = Background(), Background(), Background()

    async def start(self, worker: Worker) -> None:
        self._worker = worker
        # It writes several tracebacks a second while Redis is down, which the engine reports in one line.
        if (chatter := logging.getLogger("docket")).level == logging.NOTSET:
            chatter.setLevel(logging.CRITICAL)
        # Tasks are handed back after `stop`, so sending lasts as long as the store does.
        closing = self._store.closing
        await closing.enter_async_context(self._docket)
        closing.push_async_callback(self._close)
        self._sending.start(self._keep_sending())
        self._begin_taking()
        self._watching.start(self._watch())

    def offer(self, task: Task) -> None:
        if len(self._unsent) < _MOST_UNSENT:
            self._unsent[task.id] = None
            self._offered.set()

    async def stop(self) -> None:
        await self._watching.stop()
        if self._taker is not None:
            await self._taker.finish()
        await self._attendance.stop()

    async def _close(self) -> None:
        await self.stop()
        await self._sending.stop()
        with contextlib.suppress(*FAILURES):
            async with asyncio.timeout(1):
                await self._send_unsent()

    async def _keep_sending(self) -> None:
        while True:
            await self._offered.wait()
            self._offered.clear()
            try:
                await self._send_unsent()
            except FAILURES:
                self._unsent.clear()

    async def _send_unsent(self) -> None:
        while self._unsent:
            ids = list(self._unsent)[:_BATCH]
            await self._enqueue(ids)
            for task_id in ids:
                del self._unsent[task_id]

    async def _enqueue(self, ids: list[str]) -> None:
        """Docket ignores an id that it already holds."""
        async with asyncio.timeout(_PATIENCE):
            await self._docket.add_many(self._docket.call(_JOB, key=task_id)() for task_id in ids)

    async def _job(self, execution: Execution = _EXECUTION) -> None:
        """Holds one of the Docket worker's places for as long as the task needs one here."""
        taker = self._taker
        if taker is None or taker.over.done():
            return
        # A context of its own keeps Docket's span and variables away from the skill.
        attending = self._attendance.start(
            self._attend(execution.key, execution.redelivered), context=contextvars.Context()
        )
        self._attending[attending] = taker
        attending.add_done_callback(self._left)
        await asyncio.wait([attending, taker.over], return_when=asyncio.FIRST_COMPLETED)

    async def _attend(self, task_id: str, redelivered: bool) -> None:
        if redelivered:
            with contextlib.suppress(StoreError):
                await self._outwait_lease(task_id)
        await self._worker.attend(task_id)

    async def _outwait_lease(self, task_id: str) -> None:
        """A dead replica's job comes back just before its lease ends.

        Holding on to it until then lets the task go on at once, and not from the back of the queue.
        """
        first = task = await self._repository.load(task_id)
        while first and task and task.lease and task.lease == first.lease and not self._worker.knows(task_id):
            await asyncio.sleep(max(task.lease - time.time(), self._beat / 4))
            task = await self._repository.load(task_id)

    def _left(self, attending: asyncio.Task[None]) -> None:
        if self._attending.pop(attending) is not self._taker:
            self._fit_taker()

    def _begin_taking(self) -> None:
        self._taker = DocketWorker(self._docket, self._lease * 0.75, self._concurrency)
        self._fit_taker()

    def _fit_taker(self) -> None:
        """Attempts from earlier Docket workers still take up room, and a replica must not hoard what it cannot run."""
        assert self._taker is not None
        earlier = sum(taker is not self._taker for taker in self._attending.values())
        self._taker.worker.concurrency = max(1, self._concurrency - earlier)

    async def _watch(self) -> None:
        tidied = False
        while True:
            try:
                async with asyncio.timeout(2 * _PATIENCE):
                    working = {worker.name for worker in await self._docket.workers()}
                    await self._replace_if_wedged(working)
                    await self._drain_outbox()
                    if not tidied:
                        tidied = True
                        await self._forget_departed(working)
            except (StoreError, *FAILURES) as error:
                log.debug("Redis is not answering Docket: %s", error)
            except Exception:
                log.exception("Checking on the delivery of tasks failed.")
            await asyncio.sleep(self._beat)

    async def _replace_if_wedged(self, working: set[str]) -> None:
        """After losing Redis, a Docket worker takes nothing new until its last job ends, which may be hours."""
        taker = self._taker
        assert taker is not None
        if taker.worker.name in working:
            taker.seen = time.monotonic()
        elif time.monotonic() - taker.seen > _MISSED_BEATS * self._beat:
            log.info("Replacing a Docket worker that stopped taking tasks.")
            await taker.finish()
            self._begin_taking()

    async def _drain_outbox(self) -> None:
        """Offer again what was stored but perhaps never enqueued. One replica does it on each beat."""
        now = time.time()
        ids = await self._repository.due("queued", now - self._beat, _BATCH)
        if ids and await self._store.write(Write(Record.value("outbox", b"", now + self._beat), None)):
            await self._enqueue(ids)

    async def _forget_departed(self, working: set[str]) -> None:
        """Redis keeps the name of every worker that ever read the queue."""
        stream, group = self._docket.stream_key, self._docket.worker_group_name
        redis: Any
        async with self._docket.redis() as redis:
            for reader in await redis.xinfo_consumers(stream, group):
                gone = reader["name"].decode() not in working and reader["idle"] > 10_000 * self._lease
                if gone and not reader["pending"]:
                    await redis.xgroup_delconsumer(stream, group, reader["name"])

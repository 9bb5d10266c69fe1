"""The sending side of a streaming RPC."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable

import grpc

from agentserve.core.frames.outbox import Outbox
from agentserve.transports.grpc.callers import Rpc

# What an operation on an RPC raises once its caller has gone, or its status has been sent.
RPC_OVER = (grpc.aio.BaseError, asyncio.InvalidStateError)


class RpcWriter:
    """Writes from a task of its own, which is never cancelled.

    gRPC allows one write at a time, even if nobody waits for it any more, and it frees a message only
    when its write is awaited to the end. A write always ends when the RPC does.
    """

    def __init__(
        self, rpc: Rpc, stall_timeout: float, join: Callable[[list[bytes]], Iterable[bytes]]
    ) -> None:
        self.outbox = Outbox[bytes]()
        self.stalled = False
        self.finished = asyncio.Event()  # all is written, or nothing more can be
        self._rpc = rpc
        self._stall_timeout = stall_timeout
        self._join = join

    async def run(self, headers: Awaitable[object] | None = None) -> None:
        """`headers` is the sending of the initial metadata, where that has begun elsewhere."""
        try:
            with contextlib.suppress(*RPC_OVER):
                await (headers or self._rpc.send_initial_metadata(()))
                await self.outbox.pump(self._write)
        finally:
            self.outbox.close()
            self.finished.set()

    async def _write(self, messages: list[bytes]) -> None:
        loop = asyncio.get_running_loop()
        for message in self._join(messages):
            timer = loop.call_later(self._stall_timeout, self._give_up)
            try:
                await self._rpc.write(message)
            finally:
                timer.cancel()

    def _give_up(self) -> None:
        self.stalled = True
        self.outbox.close()
        self.finished.set()

"""Among machines, a process shows that it runs by a key in Redis, which a small child of its own keeps alive.

A connection would not do, since Redis takes minutes to notice that a machine has gone.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from agentserve.storage.presence import Presence
from agentserve.storage.redis.layout import PREFIX

log = logging.getLogger("agentserve")

_COMMAND = [sys.executable, "-P", "-m", "agentserve.storage.redis.heartbeat"]
_RESTART_SECONDS = 10.0


class HeartbeatPresence(Presence):
    """`exists` asks Redis for a key."""

    def __init__(self, url: str, exists: Callable[[str], Awaitable[Any]]) -> None:
        super().__init__()
        self._url = url
        self._exists = exists
        self._child: subprocess.Popen[bytes] | None = None
        self._starting: asyncio.Future[None] | None = None
        self._next_start = 0.0

    async def start(self, lease: float) -> None:
        if self._starting is None or (
            self._starting.done()
            and monotonic() > self._next_start
            and (self._child is None or self._child.poll() is not None)
        ):
            self._next_start = monotonic() + _RESTART_SECONDS
            self._starting = asyncio.ensure_future(asyncio.to_thread(self._spawn, lease))
        await asyncio.shield(self._starting)

    async def stop(self) -> None:
        if self._starting is not None:
            await self._starting
            self._end()

    async def is_running(self, name: str) -> bool:
        return bool(await self._exists(key_of(name)))

    def _spawn(self, lease: float) -> None:
        self._end()
        # Not on the command line, which other users can read: the URL holds a password.
        orders = {"url": self._url, "key": key_of(self.name), "lease": lease, "parent": os.getpid()}
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        try:
            pipe = subprocess.PIPE
            self._child = child = subprocess.Popen(
                _COMMAND, bufsize=0, stdin=pipe, stdout=pipe, env=environment
            )
            assert child.stdin is not None and child.stdout is not None
            child.stdin.write(json.dumps(orders).encode() + b"\n")
            child.stdout.read()
        except OSError as error:
            log.warning(
                "The heartbeat process cannot be started (%s), so only leases keep tasks here.", error
            )

    def _end(self) -> None:
        if self._child is not None:
            with contextlib.suppress(OSError), self._child:
                self._child.kill()
            self._child = None


def key_of(name: str) -> str:
    return f"{PREFIX}running:{name}"

"""`--workers N`: claims the listeners once, then spawns workers that share them and keeps them running."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

from agentserve.core.problems import SetupError
from agentserve.server.claims import Claims
from agentserve.server.server import Server

log = logging.getLogger("agentserve")

# A worker that dies sooner than this is restarted after a growing pause.
_STEADY_SECONDS = 10.0
_LONGEST_PAUSE = 5.0
# Beyond the grace period, for cancelled calls and teardown.
_EXIT_SECONDS = 15.0


class Supervisor:
    """`flags` are the settings as they were given. A worker reads the environment itself."""

    def __init__(self, server: Server, target: str, flags: Mapping[str, Any]) -> None:
        self._server = server
        self._orders = {"target": target, "flags": dict(flags)}
        self._processes: dict[int, asyncio.subprocess.Process] = {}
        self._stopping = asyncio.Event()

    async def run(self, on_ready: Callable[[str], None]) -> None:
        """Until a signal. Raises SetupError if a worker cannot start the first time."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal, number)
        async with contextlib.AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="agentserve-workers-"))
            claims = Claims(self._server, folder, stack)
            first_reports = [loop.create_future() for _ in range(self._server.settings.workers)]
            keepers = [asyncio.create_task(self._keep(claims, *pair)) for pair in enumerate(first_reports)]
            started = asyncio.gather(*first_reports)
            signalled = asyncio.create_task(self._stopping.wait())
            try:
                endings: list[asyncio.Future[Any]] = [started, signalled, *keepers]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                if started.done():
                    on_ready(started.result()[0])
                    await self._keep_broker(claims, signalled)
            finally:
                self._stopping.set()
                started.cancel()
                claims.stop_accepting()
                await self._stop(keepers)

    async def _keep_broker(self, claims: Claims, signalled: asyncio.Task[Any]) -> None:
        """Until the signal. The local broker is this process's child, so no worker can restart it."""
        while not (await asyncio.wait([signalled], timeout=1))[0]:
            if claims.broker.local is not None:
                try:
                    claims.broker.local.revive()
                except SetupError as error:
                    log.error("%s", error)

    def _on_signal(self, number: int) -> None:
        if self._stopping.is_set() and number == signal.SIGINT:
            self._signal_all(signal.SIGKILL)
            os._exit(128 + number)
        self._stopping.set()

    async def _keep(self, claims: Claims, index: int, first_report: asyncio.Future[str]) -> None:
        pause = 0.0
        while not self._stopping.is_set():
            began = monotonic()
            failure = await self._run_once(claims, index, first_report)
            if self._stopping.is_set():
                return
            if not first_report.done():
                first_report.set_exception(SetupError(failure))
                await self._stopping.wait()
                return
            pause = 0.0 if monotonic() - began > _STEADY_SECONDS else min(max(2 * pause, 0.1), _LONGEST_PAUSE)
            log.error("%s Starting another.", failure)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._stopping.wait()

    async def _run_once(self, claims: Claims, index: int, first_report: asyncio.Future[str]) -> str:
        """Returns how the worker ended."""
        shared = claims.for_worker(index)
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = [theirs.fileno(), shared.http_descriptor, *filter(None, [shared.unix_descriptor])]
            command = [sys.executable, "-m", "agentserve.server.worker", str(theirs.fileno())]
            try:
                process = await asyncio.create_subprocess_exec(*command, pass_fds=descriptors)
            except OSError as error:
                ours.close()
                return f"Worker {index} could not be started ({error})."
        self._processes[index] = process
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        report: dict[str, str] = {}
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            # Not on the command line, which other users can read: settings hold passwords.
            orders = self._orders | {"overrides": claims.settings, "shared": dataclasses.asdict(shared)}
            writer.write(json.dumps(orders).encode() + b"\n")
            if self._stopping.is_set():
                self._signal_all(signal.SIGTERM)
            report = json.loads(await reader.readline() or "{}")
            if "banner" in report and not first_report.done():
                first_report.set_result(report["banner"])
            await process.wait()
        code = await process.wait()
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return report.get("error") or f"Worker {index} (process {process.pid}) {ending}."

    async def _stop(self, keepers: list[asyncio.Task[None]]) -> None:
        self._signal_all(signal.SIGTERM)
        _, late = await asyncio.wait(keepers, timeout=self._server.settings.grace + _EXIT_SECONDS)
        if late:
            log.error("Killing %d workers that did not stop in time.", len(late))
            self._signal_all(signal.SIGKILL)
        await asyncio.gather(*keepers)

    def _signal_all(self, number: int) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)

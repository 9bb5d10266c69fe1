"""A real server under a memory cap, and the tests' raw clients to call it with."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

from tests.support import wires
from tests.support.processes import COMMAND, FREE_PORTS, ServerProcess

FIVE = ("http", "websocket", "grpc", "mqtt", "unix")
MEMORY_CAP = 1024**3


class Finding(NamedTuple):
    name: str
    seen: str
    held: bool


@contextlib.contextmanager
def serving(*flags: object, app: str = "app", env: dict[str, str] | None = None) -> Iterator[ServerProcess]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["run", f"benchmarks.steadiness.{app}", *FREE_PORTS, "--mqtt", "local", *flags]
        server = ServerProcess(arguments, folder, env, command=["prlimit", f"--data={MEMORY_CAP}", *COMMAND])
        try:
            yield server.ready()
        finally:
            server.kill()


@contextlib.asynccontextmanager
async def connected(server: ServerProcess, transport: str) -> AsyncIterator[Any]:
    wire = wires.wire_class(transport)(server)
    await wire.connect()
    try:
        yield wire
    finally:
        await wire.disconnect()


def megabytes(server: ServerProcess, field: str = "VmRSS") -> float:
    """`VmHWM` is the most that it has ever been."""
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1000

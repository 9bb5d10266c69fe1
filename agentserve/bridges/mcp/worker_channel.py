"""Reaches the server's other workers: an answer or a cancel may come to one that does not run its call."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from agentserve.bridges.mcp.request import Message
from agentserve.core.problems import SetupError
from agentserve.core.system.background import TaskSet
from agentserve.core.values import jsontext

_TELLING_SECONDS = 5.0


class Line:
    """A connection between two workers. Each message follows its length."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def send(self, message: Message) -> None:
        """Dropped if the other end has gone, which `receive` tells."""
        if not self._writer.is_closing():
            data = jsontext.dumps(message)
            self._writer.write(len(data).to_bytes(8) + data)
            with contextlib.suppress(OSError):
                await self._writer.drain()

    async def receive(self) -> Message | None:
        """None at the end."""
        try:
            size = int.from_bytes(await self._reader.readexactly(8))
            message: Message = jsontext.loads(await self._reader.readexactly(size))
        except (OSError, EOFError):
            return None
        return message

    def close(self) -> None:
        self._writer.close()


class WorkerChannel:
    """Their sockets are in a folder that is private to the server, so an order's caller is trusted."""

    def __init__(self, own: str | None = None, others: Sequence[str] = ()) -> None:
        self.handlers: dict[str, Callable[[Message, Line], Awaitable[None]]] = {}  # by an order's `kind`
        self.others = others
        self._own = own
        self._listener: asyncio.Server | None = None
        self._serving = TaskSet()

    async def listen(self) -> None:
        if self._own is not None:
            try:
                self._listener = await asyncio.start_unix_server(self._accept, self._own)
            except OSError as error:
                raise SetupError(
                    f"MCP's workers cannot listen at {self._own} ({error}). Set TMPDIR to a shorter path."
                ) from None

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        await self._serving.wait(1)
        self._serving.cancel()

    @contextlib.asynccontextmanager
    async def order(self, other: str, order: Message) -> AsyncIterator[Line | None]:
        """The line for the replies, or None while that worker is down."""
        try:
            line = Line(*await asyncio.open_unix_connection(other))
        except OSError:
            line = None
        if line is None:
            yield None
            return
        with contextlib.closing(line):
            await line.send(order)
            yield line

    async def tell(self, order: Message) -> None:
        """Returns once every worker has acted on it."""

        async def one(other: str) -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TELLING_SECONDS), self.order(other, order) as line:
                    if line is not None:
                        await line.receive()

        await asyncio.gather(*map(one, self.others))

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._serving.spawn(self._serve(Line(reader, writer)))

    async def _serve(self, line: Line) -> None:
        with contextlib.closing(line):
            if (order := await line.receive()) is not None:
                await self.handlers[order["kind"]](order, line)

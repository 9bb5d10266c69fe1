"""The Unix socket."""

from __future__ import annotations

import asyncio

from agentserve.client.connectors.dialling import Dialling
from agentserve.client.connectors.lines import LineLink
from agentserve.client.connectors.multiplexer import Multiplexer
from agentserve.client.connectors.sessions import SessionPool
from agentserve.client.messages import Connector
from agentserve.client.resolution import Endpoint

_READ_SIZE = 256 * 1024


def connector(endpoint: Endpoint, dialling: Dialling) -> Connector:
    async def dial() -> _UnixLink:
        reader, writer = await asyncio.open_unix_connection(endpoint.url, limit=_READ_SIZE)
        return _UnixLink(reader, writer, dialling.max_frame)

    return SessionPool(endpoint.url, dial, dialling.connect_timeout)


class _UnixLink(LineLink):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, max_frame: int) -> None:
        super().__init__(max_frame)
        self._reader = reader
        self._writer = writer

    async def write(self, items: list[bytes]) -> None:
        self._writer.write(b"".join(items))
        await self._writer.drain()

    async def read(self, calls: Multiplexer) -> None:
        while data := await self._reader.read(_READ_SIZE):
            await self._deliver(data, calls)

    async def close(self) -> None:
        self._writer.transport.abort()
        await self._writer.wait_closed()

import asyncio
import contextlib
import json

from tests.support.wires.base import BaseWire


class Wire(BaseWire):
    transport = "unix"

    async def connect(self):
        self.reader, self.writer = await asyncio.open_unix_connection(self.server.addresses.unix, limit=2**25)
        self._reading = asyncio.create_task(self._read())

    async def disconnect(self):
        self._reading.cancel()
        self.writer.transport.abort()
        await asyncio.wait([self._reading])

    async def send_text(self, text, frame=None):
        self.writer.write(text + b"\n")
        await self.writer.drain()

    async def _read(self):
        with contextlib.suppress(OSError):
            async for line in self.reader:
                self.deliver(json.loads(line))

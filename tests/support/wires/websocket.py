import asyncio
import contextlib
import json
import ssl

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from tests.support.wires.base import BaseWire


class Wire(BaseWire):
    transport = "websocket"

    async def connect(self, path="/ws", **options):
        if self.server.addresses.websocket.startswith("wss"):
            options.setdefault("ssl", ssl.create_default_context(cafile=self.server.ca))
        self.socket = await connect(
            self.server.addresses.websocket + path, max_size=2**25, proxy=None, **options
        )
        self._reading = asyncio.create_task(self._read())

    async def disconnect(self):
        self._reading.cancel()
        self.socket.transport.abort()
        await asyncio.wait([self._reading])
        await self.socket.wait_closed()

    async def send_text(self, text, frame=None):
        try:
            await self.socket.send(text.decode())
        except UnicodeDecodeError:
            await self.socket.send(text)

    async def _read(self):
        with contextlib.suppress(ConnectionClosed):
            async for message in self.socket:
                assert message.endswith("\n")
                for line in message.splitlines():
                    self.deliver(json.loads(line))

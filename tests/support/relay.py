"""Stands between the Client and its endpoint on any binding, as a proxy that cuts connections does."""

import asyncio
import contextlib
from urllib.parse import urlsplit

from agentserve.client.remote import RemoteLocator


class Relay:
    def __init__(self):
        self._ends, self._carrying = [], []

    async def start(self, endpoint, stack, monkeypatch, folder):
        """`folder` must be short enough to hold a socket."""
        self._endpoint = endpoint
        if endpoint.binding == "unix":
            server = await asyncio.start_unix_server(self._carry, url := f"{folder}/relay")
        else:
            server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
            port = server.sockets[0].getsockname()[1]
            url = urlsplit(endpoint.url)._replace(netloc=f"{endpoint.host}:{port}").geturl()
        stack.push_async_callback(self._close, server)
        connector = RemoteLocator._connector
        monkeypatch.setattr(
            RemoteLocator, "_connector", lambda locator, given: connector(locator, given._replace(url=url))
        )
        return self

    def cut(self):
        """Whatever is on its way is lost."""
        for end in self._ends:
            end.transport.abort()
        self._ends.clear()

    async def _close(self, server):
        server.close()
        self.cut()
        await asyncio.gather(*self._carrying)

    async def _carry(self, reader, writer):
        self._carrying.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if self._endpoint.binding == "unix":
                far_reader, far_writer = await asyncio.open_unix_connection(self._endpoint.url)
            else:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._endpoint.port)
            self._ends += [writer, far_writer]
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while (data := await reader.read(65536)) and not writer.is_closing():
            writer.write(data)


class Forwarder:
    """One address for a service. New connections go to the port `target`, and open ones stay where they are."""

    def __init__(self, target):
        self.target, self._ends, self._carrying = target, [], []

    async def start(self, stack):
        server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        stack.push_async_callback(self._close, server)
        return self

    def cut(self):
        for end in self._ends:
            end.transport.abort()

    async def _close(self, server):
        server.close()
        self.cut()
        await asyncio.gather(*self._carrying)

    async def _carry(self, reader, writer):
        self._carrying.append(asyncio.current_task())
        self._ends.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

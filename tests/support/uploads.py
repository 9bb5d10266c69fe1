"""A raw HTTP request whose body the test sends piece by piece."""

import asyncio
import json
import ssl
from urllib.parse import urlsplit

from tests.support.wires.base import PATIENCE


class Upload:
    def __init__(self, reader, writer, body, chunked):
        self.reader, self.writer, self.rest, self.chunked = reader, writer, body, chunked

    def send(self, count=None):
        """That much more of the body, or else all that is left. A negative count holds some back."""
        piece, self.rest = self.rest[:count], b"" if count is None else self.rest[count:]
        if self.chunked:
            piece = b"%x\r\n%b\r\n%b" % (len(piece), piece, b"" if self.rest else b"0\r\n\r\n")
        self.writer.write(piece)
        return self

    async def reply(self):
        """The status, with the headers and the body left in `headers` and `body`."""
        async with asyncio.timeout(PATIENCE):
            status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            self.headers = dict(line.split(": ", 1) for line in lines)
            self.body = json.loads(
                await self.reader.readexactly(int(self.headers.get("content-length", 0))) or "null"
            )
        return int(status.split()[1])


async def begin(stack, address, path, body, headers=None, *, ca=None, chunked=False, method="POST"):
    """Sends the head. `body` is bytes, or a value to send as JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    tls = ssl.create_default_context(cafile=ca) if ca else None
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(address).port, ssl=tls)
    stack.callback(lambda: writer.transport.abort())
    framing = {"transfer-encoding": "chunked"} if chunked else {"content-length": len(body)}
    fields = {"host": "localhost", "content-type": "application/json", **framing, **(headers or {})}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {text}" for name, text in fields.items())]
    writer.write("\r\n".join([*lines, "", ""]).encode())
    return Upload(reader, writer, body, chunked)

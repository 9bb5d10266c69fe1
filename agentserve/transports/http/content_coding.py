"""Request bodies with a Content-Encoding, inflated a piece at a time."""

from __future__ import annotations

import asyncio
import zlib

from starlette.types import Message, Receive

from agentserve.core.problems import Problem, quoted, too_large

_GZIP = zlib.MAX_WBITS | 16
_FORMATS = {"gzip": _GZIP, "x-gzip": _GZIP, "deflate": zlib.MAX_WBITS}
# The most that one turn of the loop takes in, and gives out.
_STEP = 16 * 1024
_LARGEST_PIECE = 256 * 1024
# More than the longest header field of gzip that has a length.
_MOST_WITHOUT_OUTPUT = 128 * 1024
_ZLIB_STATE = 48 * 1024


def codings_in(header: str) -> list[str]:
    """Those of a Content-Encoding that change the body."""
    return [name for part in header.lower().split(",") if (name := part.strip()) not in ("", "identity")]


def is_supported(codings: list[str]) -> bool:
    return len(codings) == 1 and codings[0] in _FORMATS


def most_sent(limit: int) -> int:
    """How long a compressed body within the limit can be, since data that is random grows a little."""
    return limit + limit // 8 + 1024


class Inflater:
    """Gives the ASGI messages of a compressed body as those of the plain one.

    `limit` is that of the whole body, and None for a stream. Here it bounds only the bytes as sent.
    """

    def __init__(self, codings: list[str], receive: Receive, limit: int | None) -> None:
        if not is_supported(codings):
            raise Problem.of(
                "unsupported-media-type",
                f"The Content-Encoding {quoted(', '.join(codings))} is not supported. Use gzip, deflate or none.",
                headers={"accept-encoding": "gzip, deflate"},
            )
        self.arrived = False  # all that was sent has been received
        self._coding = codings[0]
        self._receive = receive
        self._limit = limit
        self._stream = zlib.decompressobj(_FORMATS[self._coding])
        self._input = b""
        self._position = self._sent = self._since_output = 0
        self._filled = False  # the last piece was cut short, so zlib may have more without any input

    @property
    def held(self) -> int:
        """The bytes of memory that it holds between pieces."""
        return len(self._input) + _ZLIB_STATE

    async def receive(self, most: int) -> Message:
        """Up to `most` more bytes, and perhaps none. Raises `malformed` or `too-large`."""
        if self._filled or self._position < len(self._input):
            await asyncio.sleep(0)  # other calls get their turn
        elif not self.arrived:
            message = await self._receive()
            if message["type"] != "http.request":
                return message
            self._input, self._position = message.get("body", b""), 0
            self.arrived = not message.get("more_body")
            self._sent += len(self._input)
            if self._limit is not None and self._sent > most_sent(self._limit):
                raise too_large("The compressed body", self._limit)
        elif self._sent and not self._stream.eof:
            raise self._malformed("it is cut short")
        else:
            return {"type": "http.request"}
        return {"type": "http.request", "body": self._inflate(min(most, _LARGEST_PIECE)), "more_body": True}

    def _inflate(self, most: int) -> bytes:
        data = self._input[self._position : self._position + _STEP]
        taken, parts = len(data), []
        while most and (data or self._filled):
            if self._stream.eof:
                if _FORMATS[self._coding] != _GZIP:
                    raise self._malformed("more data follows its end")
                self._stream = zlib.decompressobj(_GZIP)  # the next member
            try:
                parts.append(self._stream.decompress(data, most))
            except zlib.error as error:
                raise self._malformed(str(error).rpartition(": ")[2]) from None
            most -= len(parts[-1])
            self._filled = not most and not self._stream.eof
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._position += taken - len(data)
        piece = b"".join(parts)
        self._since_output = 0 if piece else self._since_output + taken
        if self._since_output > _MOST_WITHOUT_OUTPUT:
            raise self._malformed(f"over {_MOST_WITHOUT_OUTPUT} bytes in a row hold no data")
        return piece

    def _malformed(self, cause: str) -> Problem:
        form = "deflate in the zlib format" if self._coding == "deflate" else "gzip"
        return Problem.of(
            "malformed", f"The body is not valid {form}, as its Content-Encoding says: {cause}."
        )

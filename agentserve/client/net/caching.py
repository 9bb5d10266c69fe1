"""An RFC 9111 private cache in memory. hishel's state machine decides; this module stores."""

from __future__ import annotations

import uuid
import zlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import hishel
from hishel._core._headers import parse_cache_control
from hishel._core._spec import get_age, get_freshness_lifetime

from agentserve.client.errors import FetchFailed
from agentserve.core.problems import Problem
from agentserve.core.values import saved

NEGATIVE_SECONDS = 5
_LONGEST_NEGATIVE = 60
# Where a site states no lifetime, the usual guess of up to a week is too long for an agent's address.
_SHORTEST_GUESS, _LONGEST_GUESS = 5, 300
_MAX_ENTRIES = 512
_MAX_BYTES = 32 * 2**20
_PRIVATE = hishel.CacheOptions(shared=False)

Headers = tuple[tuple[str, str], ...]
# The URL with every header that we chose to send, so no caller is served what another's credentials got.
Key = tuple[str, Headers]


@dataclass(eq=False)
class CachedDocument:
    url: str
    status: int
    headers: Mapping[str, str]
    body: bytes  # as it was sent, which is what a signature covers
    limit: int
    fresh_until: float = 0.0

    @cached_property
    def json(self) -> Any:
        """Raises FetchFailed. Static sites serve files as they were saved, so any usual encoding is read."""
        try:
            return saved.read_json(self.content, self.url)
        except Problem as problem:
            reason = problem.extensions.get("reason", "content")
            raise FetchFailed(problem.detail, url=self.url, reason=reason) from None

    @cached_property
    def size(self) -> int:
        """What it counts for in a cache, which also holds what was read from it."""
        try:
            return len(self.content)
        except FetchFailed:
            return len(self.body)

    @property
    def content(self) -> bytes:
        """The body without its Content-Encoding. Raises FetchFailed."""
        if self.headers.get("content-encoding", "identity").lower() == "identity":
            return self.body
        try:
            content = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(self.body, self.limit + 1)
        except zlib.error:
            raise FetchFailed(f"{self.url} has a Content-Encoding other than gzip, or is damaged.") from None
        if len(content) > self.limit:
            raise too_large(self.url, self.limit)
        return content


def too_large(url: str, limit: int) -> FetchFailed:
    return FetchFailed(
        f"{url} is larger than the limit of {limit} bytes (max_document).", url=url, reason="size"
    )


Send = Callable[[str, Mapping[str, str]], Awaitable[CachedDocument]]


class DocumentCache:
    def __init__(self, send: Send, clock: Callable[[], float]) -> None:
        self._send = send
        self._clock = clock
        self._stored: OrderedDict[Key, CachedDocument] = OrderedDict()
        self._bytes = 0

    def fresh(self, key: Key) -> CachedDocument | None:
        document = self._stored.get(key)
        if document is None or document.fresh_until <= self._clock():
            return None
        self._stored.move_to_end(key)
        return document

    async def refresh(self, key: Key) -> tuple[CachedDocument, bool]:
        """Ask the server, conditionally if we can. Also says whether it answered 304."""
        url, headers = key
        request = hishel.Request("GET", url, hishel.Headers(dict(headers)))
        stored = self._stored.get(key)
        entries = []
        if stored is not None and stored.status == 200:
            entries = [hishel.Entry(uuid.uuid4(), request, _response(stored))]
        # It is stale by our own reckoning, whatever hishel would guess.
        stale = hishel.Request(
            "GET", url, hishel.Headers({**dict(headers), "cache-control": "max-age=0, no-cache"})
        )
        state: Any = hishel.IdleClient(_PRIVATE).next(stale if entries else request, entries)
        asked_at = self._clock()
        while True:
            if isinstance(state, hishel.CacheMiss | hishel.NeedRevalidation):
                sent = {
                    name: value for name, value in state.request.headers.items() if name != "cache-control"
                }
                document = await self._send(url, sent)
                state = state.next(_response(document))
            elif isinstance(state, hishel.FromCache):
                assert stored is not None
                stored.headers = dict(state.entry.response.headers)
                self._keep(key, stored, state.entry.response, asked_at)
                return stored, True
            elif isinstance(state, hishel.StoreAndUse):
                self._keep(key, document, state.response, asked_at)
                return document, False
            elif isinstance(state, hishel.CouldNotBeStored):
                self._drop(key)
                return document, False
            else:
                state = state.next()

    def expire(self, is_meant: Callable[[str], bool]) -> None:
        for (url, _), document in self._stored.items():
            if is_meant(url):
                document.fresh_until = 0.0

    def _keep(self, key: Key, document: CachedDocument, response: hishel.Response, asked_at: float) -> None:
        self._drop(key)
        document.fresh_until = asked_at + _seconds_fresh(response)
        self._stored[key] = document
        self._bytes += document.size
        while len(self._stored) > _MAX_ENTRIES or self._bytes > _MAX_BYTES:
            self._drop(next(iter(self._stored)))

    def _drop(self, key: Key) -> None:
        if (document := self._stored.pop(key, None)) is not None:
            self._bytes -= document.size


def _response(document: CachedDocument) -> hishel.Response:
    return hishel.Response(document.status, hishel.Headers(dict(document.headers)))


def _seconds_fresh(response: hishel.Response) -> float:
    headers = response.headers
    directives = parse_cache_control(headers.get("cache-control"))
    if directives.no_cache is True or directives.no_store or "*" in headers.get("vary", ""):
        return 0
    lifetime = get_freshness_lifetime(response, is_cache_shared=False) or 0
    failed = response.status_code >= 400
    if directives.max_age is None and "expires" not in headers:
        return NEGATIVE_SECONDS if failed else min(max(lifetime, _SHORTEST_GUESS), _LONGEST_GUESS)
    left = lifetime - get_age(response)
    return min(left, _LONGEST_NEGATIVE) if failed else left

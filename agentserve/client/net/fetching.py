"""Fetches documents that strangers name: guarded, cached, and limited in size, time and redirects."""

from __future__ import annotations

import asyncio
import contextlib
import math
import ssl
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import SplitResult, urljoin, urlsplit

import httpx2

from agentserve.client.errors import AddressRefused, FetchFailed, ResolveStep
from agentserve.client.net.caching import CachedDocument, DocumentCache, Headers, too_large
from agentserve.client.net.guard import Guard
from agentserve.client.net.pinning import MOST_CONNECTIONS, pool_limits
from agentserve.client.net.sharing import SharedWork
from agentserve.client.resolution import origin_of
from agentserve.core.problems import Problem, quoted

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MAX_REDIRECTS = 5
# With these the agent is there and says no, which the caller should hear in its own words.
_REFUSALS = frozenset({401, 403, 406, 410, 429})

Trust = ssl.SSLContext | Callable[[], ssl.SSLContext]


@dataclass(slots=True)
class Trail:
    """One resolution under way."""

    origin: str
    credentials: Headers = ()  # for that origin alone
    steps: list[ResolveStep] = field(default_factory=list)
    documents: list[CachedDocument] = field(default_factory=list)
    fresh_until: float = math.inf

    def note(self, action: str, target: str, outcome: str) -> None:
        self.steps.append(ResolveStep(action, target, outcome))


class Fetcher:
    def __init__(
        self,
        guard: Guard,
        trust: Trust,
        *,
        allow_redirects: Iterable[str],
        timeout: float,
        max_document: int,
        clock: Callable[[], float],
        max_connections: int = MOST_CONNECTIONS,
    ) -> None:
        self._max_connections = max_connections
        self.cache = DocumentCache(self._send, clock)
        self._guard = guard
        self._trust = trust
        hosts = [allow_redirects] if isinstance(allow_redirects, str) else allow_redirects
        self._redirect_hosts = frozenset(host.lower() for host in hosts)
        self._timeout = timeout
        self._limit = max_document
        self._fetches: SharedWork[tuple[CachedDocument, bool]] = SharedWork()

    async def get(
        self, url: str, trail: Trail, action: str, headers: Headers = (), *, fresh: bool = False
    ) -> CachedDocument:
        """The answer after any redirects, whatever its status. `fresh` revalidates a cached one."""
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                document = await self._one(url, trail, action, headers, fresh)
                if document.status not in _REDIRECTS or "location" not in document.headers:
                    return document
                url = self._redirected(url, document.headers["location"])
            raise FetchFailed(
                f"{url} is more than {_MAX_REDIRECTS} redirects away.", url=url, reason="status"
            )
        except Problem as problem:
            trail.note(action, url, problem.detail)
            raise

    async def aclose(self) -> None:
        await self._fetches.aclose()
        if (client := self.__dict__.pop("_client", None)) is not None:
            await client.aclose()

    async def _one(
        self, url: str, trail: Trail, action: str, headers: Headers, fresh: bool
    ) -> CachedDocument:
        if web_url(url).scheme not in ("https", "http"):
            raise AddressRefused(f"Documents are fetched over HTTPS only, and not from {quoted(url)}.")
        key = (url, headers + trail.credentials if origin_of(url) == trail.origin else headers)
        if not fresh and (document := self.cache.fresh(key)) is not None:
            outcome = f"{document.status}, from the cache"
        else:
            document, unchanged = await self._fetches.join(key, lambda: self.cache.refresh(key))
            outcome = "304, unchanged" if unchanged else str(document.status)
        trail.note(action, url, outcome)
        trail.documents.append(document)
        trail.fresh_until = min(trail.fresh_until, document.fresh_until)
        return document

    def _redirected(self, url: str, location: str) -> str:
        target = joined(url, location)
        here, there = web_url(url), web_url(target)
        if here.scheme == "https" and there.scheme != "https":
            raise AddressRefused(f"{url} redirects to {quoted(target)}, which is not HTTPS.")
        if there.hostname != here.hostname and self._redirect_hosts.isdisjoint(("*", there.hostname)):
            raise AddressRefused(
                f"{url} redirects to another domain, {quoted(there.hostname)}. "
                "To follow it, name that host in allow_redirects (--allow-redirects)."
            )
        return target

    @cached_property
    def _client(self) -> httpx2.AsyncClient:
        context = self._trust if isinstance(self._trust, ssl.SSLContext) else self._trust()
        defaults = {"accept": "application/json", "accept-encoding": "identity", "user-agent": "agentserve"}
        limits = pool_limits(self._max_connections)
        return self._guard.http_client(context, headers=defaults, timeout=None, limits=limits)

    async def _send(self, url: str, headers: Mapping[str, str]) -> CachedDocument:
        try:
            async with asyncio.timeout(self._timeout):
                try:
                    return await self._exchange(url, headers)
                except (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError):
                    return await self._exchange(url, headers)  # a pooled connection may have just closed
        except (TimeoutError, httpx2.TimeoutException):
            detail = f"{url} did not arrive within {self._timeout:g} seconds."
            raise FetchFailed(detail, url=url, reason="timeout") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError, ssl.SSLError) as error:
            reason, cause = _explained(error)
            raise FetchFailed(f"{url} cannot be fetched: {cause}.", url=url, reason=reason) from error

    async def _exchange(self, url: str, headers: Mapping[str, str]) -> CachedDocument:
        async with self._client.stream("GET", url, headers=headers) as response:
            body = bytearray()
            async for piece in response.aiter_raw():
                body += piece
                if len(body) > self._limit:
                    raise too_large(url, self._limit)
            return CachedDocument(url, response.status_code, dict(response.headers), bytes(body), self._limit)


def content_of(document: CachedDocument, what: str) -> Any:
    """The JSON of a successful answer. Raises the server's own refusal, or FetchFailed."""
    if document.status in (200, 203):
        return document.json
    told: Any = None
    if "problem+json" in document.headers.get("content-type", ""):
        with contextlib.suppress(FetchFailed):
            told = document.json
    if document.status in _REFUSALS and isinstance(told, dict):
        raise Problem.from_dict(told | {"status": document.status})
    if document.status == 401:
        raise Problem(401, f"{what} at {document.url} needs credentials.")
    cause = told.get("detail") if isinstance(told, dict) else None
    raise FetchFailed(
        f"{what} at {document.url} was answered with status {document.status}."
        + (f" Its server says {quoted(cause)}." if cause else ""),
        url=document.url,
        reason="status",
        answered=document.status,
    )


def joined(base: str, reference: str) -> str:
    try:
        return urljoin(base, reference)
    except ValueError:
        raise FetchFailed(
            f"{base} names {quoted(reference)}, which is not a URL.", reason="content"
        ) from None


def web_url(url: str) -> SplitResult:
    """The parts of a URL from a document, if every parser will read the same host from it."""
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise AddressRefused(f"{quoted(url)} is not a URL.") from None
    if "@" in parts.netloc:
        raise AddressRefused(f"A URL for {quoted(parts.hostname)} holds a user name, which is not allowed.")
    if not parts.hostname or not url.isprintable() or " " in parts.netloc or "\\" in parts.netloc:
        raise AddressRefused(f"{quoted(url)} is not a URL with a host.")
    return parts


def _explained(error: BaseException) -> tuple[str, str]:
    """The reason for programs, and the cause for people."""
    if isinstance(error, httpx2.LocalProtocolError | UnicodeError):  # its text may quote a credential
        return "protocol", "the host name or a header holds a character that HTTP does not allow"
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, ssl.SSLCertVerificationError):
            return "certificate", (
                f"its certificate is not trusted ({link.verify_message.rstrip('.')}). "
                "For a private authority, give its file as ca (--ca)"
            )
        if isinstance(link, ssl.SSLError) and link.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return "protocol", "the server does not use TLS. For plain HTTP, write agent+http://"
        if isinstance(link, ConnectionRefusedError):
            return "connection", "nothing is listening there"
        link = link.__cause__ or link.__context__
    return "protocol", str(error).rstrip(".")[:200] or "the server closed the connection"

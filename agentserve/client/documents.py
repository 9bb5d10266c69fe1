"""Discovery documents by their URLs, for commands and crawlers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from agentserve.client.caching import Document
from agentserve.client.errors import FetchFailed
from agentserve.client.fetching import Fetcher, Trail, content_of, web_url
from agentserve.client.resolution import origin_of
from agentserve.client.signatures import SignaturePolicy
from agentserve.client.well_known import ACCEPT
from agentserve.core.problems import Problem
from agentserve.descriptors.reading.profiles import Profile, read_profile


class Reading(NamedTuple):
    profile: Profile
    signed: bool  # a signature was verified
    document: Document


class Documents:
    """Guarded, cached and limited as the resolver's own fetches are. `headers` go to the URL's origin alone."""

    def __init__(self, fetcher: Fetcher, signatures: SignaturePolicy) -> None:
        self._fetcher = fetcher
        self._signatures = signatures

    async def read(self, url: str, headers: Mapping[str, str] | None = None) -> Reading:
        """Any known format, with its signature and issuer checked. Raises as `Resolver.resolve` does."""
        trail = _trail(url, headers)
        document = await self._fetch(url, trail)
        content = document.json
        try:
            profile = read_profile(content, document.url)
        except Problem as problem:
            raise FetchFailed(problem.detail, url=document.url, reason="content") from None
        signed = profile.format != "registry" and await self._signatures.verify(document, None, trail)
        return Reading(profile, signed, document)

    async def fetch(self, url: str, headers: Mapping[str, str] | None = None) -> Document:
        """A successful answer, not yet parsed or checked."""
        return await self._fetch(url, _trail(url, headers))

    async def _fetch(self, url: str, trail: Trail) -> Document:
        document = await self._fetcher.get(url, trail, "document", (ACCEPT,))
        if document.status not in (200, 203):
            content_of(document, "The document")
        return document


def _trail(url: str, headers: Mapping[str, str] | None) -> Trail:
    return Trail(origin_of(web_url(url).geturl()), tuple((headers or {}).items()))

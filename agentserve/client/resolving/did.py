"""DID authorities: from a DID to its document, and from that to a descriptor's URL."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agentserve.client.errors import AgentNotFound, FetchFailed, ResolutionError
from agentserve.client.net.fetching import Fetcher, Trail, content_of
from agentserve.client.resolving.documents import member
from agentserve.client.uris import did_web_url
from agentserve.core.problems import Problem

# Takes a DID and returns its document, or None if there is none.
DidMethod = Callable[[str], Awaitable[Mapping[str, Any] | None]]

_ACCEPT = (("accept", "application/did+json, application/did+ld+json, application/json"),)


async def did_document(
    did: str, methods: Mapping[str, DidMethod], fetcher: Fetcher, trail: Trail
) -> Mapping[str, Any]:
    method = did.split(":")[1]
    if method in methods:
        try:
            document = await methods[method](did)
        except Problem:
            raise
        except Exception as error:
            raise FetchFailed(f"The did:{method} resolver failed: {error!r}.", reason="content") from error
        trail.note("did", did, f"asked the did:{method} resolver")
    elif method == "web":
        fetched = await fetcher.get(did_web_url(did), trail, "did", _ACCEPT)
        document = None if fetched.status in (404, 410) else content_of(fetched, "The DID document")
    else:
        raise ResolutionError(
            f"There is no resolver for did:{method}. Give one in did_methods, or list the agent in static."
        )
    if document is None:
        raise AgentNotFound(f"{did} has no DID document.")
    if not isinstance(document, Mapping) or document.get("id") != did:
        raise FetchFailed(
            f"The document found for {did} does not have that DID as its `id`.", reason="content"
        )
    return document


def descriptor_services(document: Mapping[str, Any]) -> dict[str, str]:
    """The descriptor URLs by their services' names (what follows `#`), in order. Never empty."""
    found: dict[str, str] = {}
    for service in member(document, "service", list):
        if isinstance(service, Mapping) and "AgentDescriptor" in _several(service.get("type")):
            urls = (url for url in _several(service.get("serviceEndpoint")) if isinstance(url, str))
            if url := next(urls, None):
                found.setdefault(str(service.get("id", "")).rpartition("#")[2], url)
    if not found:
        raise AgentNotFound(
            f"The DID document of {document['id']} has no AgentDescriptor service with a URL."
        )
    return found


def _several(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

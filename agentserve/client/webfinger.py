"""Looks an agent up by WebFinger (RFC 7033), as `acct:NAME@host`."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from agentserve.client.errors import FetchFailed
from agentserve.client.fetching import Fetcher, Trail, joined
from agentserve.client.targets import Target
from agentserve.descriptors.descriptor import MEDIA_TYPE


async def by_webfinger(
    root: str, target: Target, fetcher: Fetcher, trail: Trail
) -> tuple[Target, str] | None:
    """The target and the URL of its descriptor. None if the host knows no such account, or no WebFinger."""
    if target.key is None:
        return None
    query = urlencode({"resource": f"acct:{quote(target.key, safe='')}@{urlsplit(root).netloc}"})
    accept = (("accept", "application/jrd+json, application/json;q=0.9"),)
    document = await fetcher.get(f"{root}/.well-known/webfinger?{query}", trail, "webfinger", accept)
    try:
        record = document.json if document.status == 200 else None
    except FetchFailed:  # such as a site's page for every path
        return None
    links = record.get("links") if isinstance(record, dict) else None
    found = next(filter(_leads_to_a_descriptor, links if isinstance(links, list) else ()), None)
    return found and (target, joined(document.url, found["href"]))


def _leads_to_a_descriptor(link: Any) -> bool:
    """No draft registers a relation for it, so its type or its file name tells."""
    if not isinstance(link, dict) or not isinstance(link.get("href"), str):
        return False
    return str(link.get("type")).startswith(MEDIA_TYPE) or link["href"].endswith("/agent.json")

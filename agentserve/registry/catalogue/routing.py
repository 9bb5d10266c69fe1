"""How an entry is called, worked out once, when it is stored."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from agentserve.client.errors import AddressRefused
from agentserve.client.net.fetching import Trail, joined, web_url
from agentserve.client.resolution import origin_of
from agentserve.client.resolving.endpoints import offered
from agentserve.descriptors.reading.a2a_interfaces import NONE_CALLABLE, callable_interfaces
from agentserve.descriptors.reading.profiles import Profile, member
from agentserve.registry.catalogue.records import Record

# `kind` is `agent` (our client's bindings), `post` (JSON to a URL), `a2a`, or `none` with a `reason`.
Route: TypeAlias = dict[str, Any]

_BINDINGS = ("https", "wss", "grpc", "mqtt")


def route_of_record(record: Record) -> Route:
    if not _is_web(record["endpoint"]):
        return {"kind": "none", "reason": "Its endpoint is not an HTTP URL."}
    return {"kind": "post", "url": record["endpoint"]}


def route_of_card(profile: Profile, document: Mapping[str, Any]) -> Route:
    urls = {offer.protocol: offer.url for offer in reversed(profile.endpoints)}
    if profile.format.startswith("descriptor"):
        if not profile.endpoints and not profile.refused and not member(document, "transport", dict):
            urls = {"https": joined(profile.source, ".").rstrip("/")}
        usable = {name: url for name, url in urls.items() if name in _BINDINGS}
        if endpoints := offered({"transport": usable}, profile.source, Trail("")):
            return {
                "kind": "agent",
                "url": endpoints[0].url,
                "agent": _agent_key(profile.name, urls.get("https", "")),
                "endpoints": [list(endpoint) for endpoint in endpoints],
            }
    elif "a2a" in urls:
        places = [offer.url for offer in profile.endpoints if offer.protocol == "a2a" and _is_web(offer.url)]
        return _a2a_route(places, document if profile.format == "a2a" else {"url": urls["a2a"]})
    elif _is_web(urls.get("https", "")):
        return {"kind": "post", "url": urls["https"]}
    offers = ", ".join(urls)[:200] or ("no endpoint with TLS" if profile.refused else "no endpoint")
    return {"kind": "none", "reason": f"It offers {offers}, which the gateway cannot call."}


def _a2a_route(urls: list[str], card: Mapping[str, Any]) -> Route:
    """With the interfaces at one origin only, since the credentials are chosen for that."""
    usable = [one for one in callable_interfaces(card) if one["url"] in urls]
    if not usable:
        return {"kind": "none", "reason": NONE_CALLABLE}
    url = usable[0]["url"]
    at_home = [one for one in usable if origin_of(one["url"]) == origin_of(url)]
    return {"kind": "a2a", "url": url, "card": {"supportedInterfaces": at_home}}


def _is_web(url: str) -> bool:
    try:
        return web_url(url).scheme in ("https", "http")
    except AddressRefused:
        return False


def _agent_key(name: str, url: str) -> str:
    """As frames name it."""
    tenant = re.search(rf"/tenants/([^/]+)/{re.escape(name)}(?:/v[0-9][^/]*)?/?$", unquote(url))
    return f"{tenant[1]}/{name}" if tenant else name

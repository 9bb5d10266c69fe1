"""The interfaces on an A2A card, of 1.0 or 0.3, that our own A2A client can call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agentserve.descriptors.reading.profiles import member

_SPOKEN = {("JSONRPC", "1.0"), ("HTTP+JSON", "1.0"), ("JSONRPC", "0.3")}
NONE_CALLABLE = "Its A2A card offers neither JSON-RPC (1.0 or 0.3) nor REST (1.0)."


def callable_interfaces(card: Mapping[str, Any]) -> list[dict[str, str]]:
    """As 1.0 writes them. Those of 1.0 come first, and otherwise the card's own order of preference holds."""
    older = {"url": card.get("url"), "transport": card.get("preferredTransport", "JSONRPC")}
    listed = member(card, "supportedInterfaces", list) or [older, *member(card, "additionalInterfaces", list)]
    found = []
    for entry in listed:
        url, transport = member(entry, "url", str), member(entry, "transport", str)
        binding = member(entry, "protocolBinding", str) or transport
        stated = member(entry, "protocolVersion", str) or ("0.3" if transport else "1.0")
        version = ".".join(stated.split(".")[:2])
        if url and (binding, version) in _SPOKEN:
            tenant = member(entry, "tenant", str)
            found.append(
                {"url": url, "protocolBinding": binding, "protocolVersion": version, "tenant": tenant}
            )
    return sorted(found, key=lambda entry: entry["protocolVersion"] != "1.0")

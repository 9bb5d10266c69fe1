"""What a trusted proxy says about the request that it was sent."""

from __future__ import annotations

import dataclasses
import ipaddress
import re
from collections.abc import Iterable

from agentserve.core.problems import SetupError
from agentserve.transports.http.requests import HttpRequest

_PREFIX = re.compile(r"(/[A-Za-z0-9_~%-][A-Za-z0-9._~%-]*)*")


class TrustedProxies:
    def __init__(self, networks: Iterable[str]) -> None:
        try:
            self._networks = [ipaddress.ip_network(network, strict=False) for network in networks]
        except ValueError as error:
            raise SetupError(
                f"--trusted-proxies takes addresses or networks such as 10.0.0.0/8: {error}."
            ) from None

    def apply(self, request: HttpRequest) -> None:
        """Make the request look as it did from outside, if it came from one of the proxies."""
        if not self._trusts(request.peer.address or ""):
            return
        headers = request.headers
        # Each proxy appends its own caller, so anything left of the first stranger is the stranger's claim.
        hops = [hop.strip() for hop in headers.get("x-forwarded-for", "").split(",") if hop.strip()]
        caller = next((hop for hop in reversed(hops) if not self._trusts(hop)), hops[0] if hops else "")
        if (address := _address(caller)) is not None:
            request.peer = dataclasses.replace(request.peer, address=str(address))
        if (scheme := _nearest(headers.get("x-forwarded-proto", "")).lower()) in (
            "http",
            "https",
            "ws",
            "wss",
        ):
            request.scheme = scheme
        if host := _nearest(headers.get("x-forwarded-host", "")):
            headers["host"] = host
        prefix = _nearest(headers.get("x-forwarded-prefix", "")).rstrip("/")
        if _PREFIX.fullmatch(prefix):
            request.prefix = prefix + request.prefix

    def _trusts(self, text: str) -> bool:
        address = _address(text)
        return address is not None and any(address in network for network in self._networks)


def _nearest(values: str) -> str:
    return values.rpartition(",")[2].strip()


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Some proxies add the caller's port."""
    host = (
        text[1:].partition("]")[0]
        if text.startswith("[")
        else text.partition(":")[0]
        if text.count(":") == 1
        else text
    )
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address

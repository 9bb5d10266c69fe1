"""What resolving a URI yields: all that a connector needs to make the call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from agentserve.client.errors import ResolveStep
from agentserve.client.uris import AgentUri
from agentserve.core.problems import Problem
from agentserve.security.hosts import authority, is_loopback

# Each URL scheme's binding, which is its key in a descriptor's `transport`.
BINDINGS = {
    "https": "https",
    "http": "https",
    "wss": "wss",
    "ws": "wss",
    "grpcs": "grpc",
    "grpc": "grpc",
    "mqtts": "mqtt",
    "mqtt": "mqtt",
}
PLAIN_SCHEMES = frozenset({"http", "ws", "grpc", "mqtt"})
PORTS = {
    "https": 443,
    "http": 80,
    "wss": 443,
    "ws": 80,
    "grpcs": 443,
    "grpc": 80,
    "mqtts": 8883,
    "mqtt": 1883,
}


class Endpoint(NamedTuple):
    """Where an agent answers. The URL's scheme, not the binding, says whether there is TLS."""

    binding: str  # https, wss, grpc, mqtt or unix; or mcp or a2a
    url: str  # the agent's, without the skill; for unix, a path

    @property
    def plain(self) -> bool:
        """Whether it is without TLS."""
        return urlsplit(self.url).scheme in PLAIN_SCHEMES

    @property
    def host(self) -> str:
        """Empty for a Unix socket."""
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        """The URL's port, or else its scheme's."""
        parts = urlsplit(self.url)
        return PORTS.get(parts.scheme, 0) if parts.port is None else parts.port


class ForeignEndpoint(Endpoint):
    """One of `mcp`, `a2a` or `post`. What its connector must know is no field, since programs unpack the two."""

    details: Mapping[str, Any]

    @classmethod
    def of(cls, binding: str, url: str, /, **details: Any) -> ForeignEndpoint:
        endpoint = cls(binding, url)
        endpoint.details = details
        return endpoint


@dataclass(frozen=True, slots=True)
class Resolution:
    """Where a URI leads. It is shared between calls, so its documents must not be changed."""

    uri: AgentUri
    """What was resolved."""
    agent: str | None
    """As frames name it: `name` or `tenant/name`. None leaves it to the server."""
    skill: str | None
    """None leaves it to the agent."""
    endpoints: tuple[Endpoint, ...]
    """Where the agent can be called, best first."""
    origin: str
    """The origin that the caller's credentials were given for."""
    descriptor: Mapping[str, Any] | None = None
    """The agent's descriptor, if there is one."""
    descriptor_url: str | None = None
    """Where that was found."""
    entry: Mapping[str, Any] | None = None
    """The skill's entry in the descriptor."""
    steps: tuple[ResolveStep, ...] = ()
    """What the resolver did, in order."""
    signed: bool = False
    """Whether the descriptor's signature was verified."""
    version: str | None = None
    """The version that the caller asked for, such as `2`."""
    skill_named: bool = False  # by the URI, rather than being the agent's default

    def skill_url(self, endpoint: Endpoint) -> str:
        """The URL to call over HTTP."""
        if self.skill is None:
            return endpoint.url
        parts = urlsplit(endpoint.url)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(self.skill, safe='')}").geturl()

    def may_send_credentials(self, endpoint: Endpoint) -> bool:
        """Whether credentials given for the URI's origin may go to the endpoint.

        gRPC and MQTT cannot share the HTTP port, so for them the same host is enough, unless the
        credentials would leave this machine without the TLS that the origin has.
        """
        retained = (self.descriptor_url or "").startswith("mqtt")  # at the broker that the URI names
        if endpoint.binding == "unix" or self.descriptor is None or retained:
            return True  # no stranger's document chose this endpoint
        if origin_of(endpoint.url) == self.origin:
            return True
        home = urlsplit(self.origin)
        if endpoint.binding not in ("grpc", "mqtt") or not home.hostname:
            return False
        if is_loopback(home.hostname) and is_loopback(endpoint.host):
            return True
        return endpoint.host == home.hostname and (not endpoint.plain or home.scheme in PLAIN_SCHEMES)


@dataclass(frozen=True, slots=True)
class Unlisted(Resolution):
    """Of a URI that is its own endpoint, on a host whose registry lists only others or cannot be read."""

    cause: Problem = field(kw_only=True)  # to be raised if the agent is not there either


def origin_of(url: str) -> str:
    """`scheme://host:port`, with the port always written. WebSocket shares its origin with HTTP."""
    parts = urlsplit(url)
    scheme = {"ws": "http", "wss": "https"}.get(parts.scheme, parts.scheme)
    port = PORTS.get(scheme) if parts.port is None else parts.port
    return f"{scheme}://{authority(parts.hostname or '', port)}"

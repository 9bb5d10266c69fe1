"""Where an `agent+matrix://` URI leads."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from urllib.parse import unquote

from agentserve.client.errors import NoTransport, UntrustedDescriptor
from agentserve.client.net.fetching import Trail
from agentserve.client.resolution import Endpoint, Resolution
from agentserve.client.resolving.documents import member
from agentserve.client.resolving.targets import Target, names_in, required
from agentserve.client.uris import AgentUri
from agentserve.core.problems import quoted
from agentserve.security.hosts import authority
from agentserve.transports.matrix.addresses import MatrixAddress


async def by_matrix(
    uri: AgentUri,
    version: str | None,
    trail: Trail,
    on_the_web: Callable[[AgentUri], Awaitable[Resolution]],
    signed_only: bool = False,
) -> Resolution:
    """`bot@server` is the agent's Matrix user. A host alone is a web server whose descriptor names one.

    No address is guarded here, since a caller dials only its own homeserver.
    """
    if uri.userinfo is None:
        found = await on_the_web(replace(uri, binding=None))
        url = member(member(found.descriptor or {}, "transport", dict), "matrix", str)
        if not url:
            raise NoTransport(f"Agent {quoted(found.agent)} has no matrix endpoint.")
        trail.note("endpoint", url, "matrix")
        return replace(found, uri=uri, endpoints=(Endpoint("matrix", url),), steps=tuple(trail.steps))
    if signed_only:
        raise UntrustedDescriptor("A Matrix user has no descriptor, and a signed one is required.")
    target = required(Target.read(names_in(uri)), uri)
    url = MatrixAddress(f"@{unquote(uri.userinfo)}:{authority(uri.host, uri.port)}").url
    trail.note("direct", url, "the URI names the Matrix user")
    return Resolution(
        uri,
        target.key,
        target.skill,
        (Endpoint("matrix", url),),
        trail.origin,
        steps=tuple(trail.steps),
        version=version or target.version,
        skill_named=target.skill is not None,
    )

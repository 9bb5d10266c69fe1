"""Chooses among the endpoints that a descriptor offers, and guards each."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from collections.abc import Iterable

from agentserve.client.errors import AddressRefused, HostNotFound, NoTransport, ResolutionError
from agentserve.client.fetching import Trail, joined, web_url
from agentserve.client.formats import Descriptor, member
from agentserve.client.guard import PLAIN_SCHEMES, Guard
from agentserve.client.resolution import BINDINGS, Endpoint
from agentserve.core.problems import quoted

LOCAL_BINDINGS = ("unix", "local")
_PREFERENCE = ("endpoint", "https", "wss", "grpc", "mqtt")
_PROBE_SECONDS = 3
_TLS_ALERT, _TLS_HANDSHAKE = b"\x15", b"\x16"


def offered(descriptor: Descriptor, base: str, trail: Trail) -> list[Endpoint]:
    """The network endpoints, the descriptor's default first. `base` completes a relative URL."""
    transport, found = member(descriptor, "transport", dict), []
    for key in _PREFERENCE:
        if not isinstance(stated := transport.get(key), str):
            continue
        try:
            found.append(_endpoint(key, stated, base))
        except ResolutionError as error:
            trail.note("endpoint", key, f"left out: {error.detail}")
    return list(dict.fromkeys(found))


def _endpoint(key: str, stated: str, base: str) -> Endpoint:
    url = stated.removeprefix("agent+").replace("agent://", "https://", stated.startswith("agent://"))
    parts = web_url(url if "://" in url else joined(base, url))
    if key in ("wss", "grpc") and parts.scheme in ("https", "http"):
        parts = parts._replace(scheme=parts.scheme.replace("http", "ws" if key == "wss" else "grpc"))
    if parts.scheme not in BINDINGS:
        raise NoTransport(f"This client does not speak {quoted(parts.scheme)}.")
    return Endpoint(BINDINGS[parts.scheme], parts.geturl())


def on_binding(endpoints: list[Endpoint], binding: str | None, agent: str | None) -> list[Endpoint]:
    """Those that an explicit binding leaves. One that asks for TLS is never given less."""
    chosen = [
        endpoint
        for endpoint in endpoints
        if binding is None
        or (endpoint.binding == BINDINGS.get(binding) and (binding in PLAIN_SCHEMES or not endpoint.plain))
    ]
    if not chosen:
        schemes = dict.fromkeys(endpoint.url.partition(":")[0] for endpoint in endpoints)
        wanted = f"{binding} endpoint" if binding else "network endpoint that this client can use"
        others = f" It offers {', '.join(schemes)}." if schemes else ""
        raise NoTransport(f"Agent {quoted(agent)} has no {wanted}.{others}")
    return chosen


async def guarded(endpoints: Iterable[Endpoint], guard: Guard, trail: Trail) -> tuple[Endpoint, ...]:
    """Those that the guard allows. With none left, raises why the first was refused."""
    verdicts: dict[tuple[str, bool], ResolutionError | None] = {}
    allowed = []
    for endpoint in endpoints:
        place = (endpoint.host, endpoint.plain)
        if place not in verdicts:
            try:
                await guard.check(endpoint.host, endpoint.port, plain=endpoint.plain)
                verdicts[place] = None
            except (AddressRefused, HostNotFound) as error:
                verdicts[place] = error
        refusal = verdicts[place]
        trail.note("endpoint", endpoint.url, f"left out: {refusal.detail}" if refusal else endpoint.binding)
        if refusal is None:
            allowed.append(endpoint)
    if not allowed:
        raise next(filter(None, verdicts.values()))
    return tuple(allowed)


async def is_plain_text(guard: Guard, host: str, port: int) -> bool:
    """Whether a port that may be used without TLS does lack it, found by how it answers a TLS hello.

    A certificate that we would refuse is still TLS, so that never leads to plain text.
    """
    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError, ValueError):  # a bad name fails at its look-up
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2", "http/1.1", "mqtt"])
        context.wrap_bio(ssl.MemoryBIO(), hello, server_hostname=host).do_handshake()
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            with await guard.open_socket(host, port, plain=True) as connection:
                await loop.sock_sendall(connection, hello.read())
                return await loop.sock_recv(connection, 1) not in (_TLS_ALERT, _TLS_HANDSHAKE)
    except (ConnectionResetError, BrokenPipeError):
        return True
    except (AddressRefused, OSError):
        return False

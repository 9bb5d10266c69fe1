"""What an RPC's context says about its caller, and what the caller is told when the RPC ends."""

from __future__ import annotations

import math
import re
import ssl
from collections.abc import Mapping
from functools import lru_cache
from time import monotonic
from typing import Any, TypeAlias
from urllib.parse import quote, unquote, urlsplit

import grpc

from agentserve.core.calls import Event
from agentserve.core.principals import Peer
from agentserve.descriptors.addresses import Site
from agentserve.security.hosts import authority, is_loopback, is_wildcard
from agentserve.transports.grpc.statuses import DETAILS_KEY, status_of

Rpc: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_KEY = re.compile(r"(?!grpc-|content-)[0-9a-z_.-]+(?<!-bin)")
_HTTP_ONLY = frozenset({"cache-control", "connection", "te", "transfer-encoding", "vary"})
_PRINTABLE = "".join(map(chr, range(32, 127)))
# With the largest status, this stays under the 8 KiB of trailers that clients accept.
_MOST_REPLY_META = 1500
_ENTRY_OVERHEAD = 32


def meta_of(rpc: Rpc) -> dict[str, str]:
    """The text metadata. A repeated key is joined as HTTP joins a repeated header."""
    meta: dict[str, str] = {}
    entries: Any = rpc.invocation_metadata() or ()
    for name, value in entries:
        if type(value) is str:
            meta[name] = f"{meta[name]}, {value}" if name in meta else value
    return meta


def peer_of(rpc: Rpc, certified: bool = True) -> Peer:
    """`certified` says whether the listener asks for certificates; looking for one takes time."""
    pem = next(iter(rpc.auth_context().get("x509_pem_cert", ())), None) if certified else None
    return _peer(rpc.peer(), pem)


def deadline_of(rpc: Rpc) -> float:
    remaining: float | None = rpc.time_remaining()
    return math.inf if remaining is None else monotonic() + remaining


def base_url_for(peer: Peer, site: Site) -> str | None:
    """The HTTP address that this caller can reach, where the server's own is a wildcard.

    grpcio does not reveal the authority that an RPC was sent to. None stands for this machine's name.
    """
    return _base_url(site.bound.http, site.public.grpc, peer.address)


def conclude(rpc: Rpc, last: Event | None, reply_meta: Mapping[str, str] | None = None) -> None:
    """Set the status and trailers. Unlike `abort`, this raises nothing and leaves no reference cycle."""
    trailers: list[tuple[str, str | bytes]] = [*_trailers(reply_meta or {})]
    if last is not None and last.kind == "error":
        status = status_of(last.value)
        rpc.set_code(grpc.StatusCode[status.code])
        rpc.set_details(status.message)
        trailers.append((DETAILS_KEY, status.details))
    if trailers:
        rpc.set_trailing_metadata(tuple(trailers))


def _trailers(reply_meta: Mapping[str, str]) -> list[tuple[str, str]]:
    """Values may hold users' text, and gRPC fails a call over one byte that it does not allow."""
    kept, room = [], _MOST_REPLY_META
    for name, value in reply_meta.items():
        key, text = name.lower(), quote(str(value), safe=_PRINTABLE, errors="replace")
        size = len(key) + len(text) + _ENTRY_OVERHEAD
        if _KEY.fullmatch(key) and key not in _HTTP_ONLY and size <= room:
            kept.append((key, text))
            room -= size
    return kept


@lru_cache(maxsize=1024)
def _peer(name: str, pem: bytes | None) -> Peer:
    address = unquote(name).partition(":")[2].rpartition(":")[0].strip("[]")  # from "ipv6:%5B::1%5D:50000"
    return Peer(address or None, ssl.PEM_cert_to_DER_cert(pem.decode()) if pem else None)


@lru_cache(maxsize=1024)
def _base_url(http: str | None, public_grpc: str | None, address: str | None) -> str | None:
    bound = urlsplit(http or "")
    if not http or not is_wildcard(bound.hostname or ""):
        return None
    host = urlsplit(public_grpc or "").hostname or ("127.0.0.1" if is_loopback(address or "") else None)
    return host and bound._replace(netloc=authority(host, bound.port)).geturl()

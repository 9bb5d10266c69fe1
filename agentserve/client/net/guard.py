"""Which addresses the client may dial (draft-narvaneni-agent-uri-03, section 5.2).

A name is looked up once for each connection, and the address that was checked is the one dialled,
so a name that changes its answer in between gains nothing.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import TYPE_CHECKING, Any

from agentserve.client.errors import AddressRefused, HostNotFound
from agentserve.core.problems import SetupError, quoted

if TYPE_CHECKING:
    import ssl

    import httpx2

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Resolve = Callable[[str, int], Awaitable[Sequence[str]]]
Connect = Callable[[str, int], Awaitable[socket.socket]]

LOOPBACK = ("127.0.0.0/8", "::1/128")
NEXT_ADDRESS_AFTER = 3.0
# Python's look-ups follow IDNA 2003, where straße is strasse; HTTP clients follow 2008, where it is not.
_READ_TWO_WAYS = frozenset("ßς\u200c\u200d")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Python releases disagree about these, and some clouds keep their metadata service in the first.
_NEVER_PUBLIC = (IPv4Network("192.0.0.0/24"), IPv6Network("2001::/32"))


class Guard:
    """Allows public addresses over TLS, and anything in `allow_networks`.

    `resolve(host, port)` and `connect(address, port)` replace the system's look-up and dialling.
    """

    def __init__(
        self,
        allow_networks: str | Iterable[str | Network] = (),
        resolve: Resolve | None = None,
        connect: Connect | None = None,
    ) -> None:
        listed = allow_networks.split(",") if isinstance(allow_networks, str) else allow_networks
        self.networks = tuple(_network(entry) for entry in listed if str(entry).strip())
        self._resolve = resolve or _look_up
        self._connect = connect or _dial

    async def check(self, host: str, port: int, *, plain: bool = False) -> list[str]:
        """The host's addresses that may be dialled; dial these and never the name.

        `plain` says that the connection will have no TLS. Raises HostNotFound or AddressRefused.
        """
        if not _READ_TWO_WAYS.isdisjoint(host.lower()):
            raise AddressRefused(f"{quoted(host)} could mean either of two hosts. Write it in its xn-- form.")
        found = await self._addresses(host.strip("[]"), port)
        approved = [str(address) for address in found if self.allows(address, plain=plain)]
        if approved:
            return approved
        address = found[0]
        place = str(address) if str(address) == host else f"{quoted(host)} ({address})"
        cause = "would be reached without TLS" if _is_public(address) else "is not a public address"
        raise AddressRefused(
            f"{place} {cause}. To allow it, name its network in allow_networks (--allow-networks).",
            address=str(address),
        )

    def allows(self, address: Address, *, plain: bool = False) -> bool:
        return any(address in network for network in self.networks) or (not plain and _is_public(address))

    async def open_socket(self, host: str, port: int, *, plain: bool = False) -> socket.socket:
        """A connected, non-blocking socket that the caller owns. Raises as `check` does, or OSError."""
        *others, last = await self.check(host, port, plain=plain)
        for address in others:
            try:
                async with asyncio.timeout(NEXT_ADDRESS_AFTER):
                    return await self._connect(address, port)
            except OSError:
                continue
        return await self._connect(last, port)

    def http_client(self, ssl_context: ssl.SSLContext, **options: Any) -> httpx2.AsyncClient:
        """A client whose every connection is checked and pinned. It keeps no cookies and uses no proxy.

        `options` go to httpx2.AsyncClient. Its requests raise HostNotFound and AddressRefused too.
        """
        from agentserve.client.net.pinning import pinned_client

        return pinned_client(self.open_socket, ssl_context, **options)

    async def _addresses(self, host: str, port: int) -> list[Address]:
        try:
            return [_unmapped(ip_address(host))]
        except ValueError:
            pass
        try:
            found = await self._resolve(host, port)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise HostNotFound(f"The host {quoted(host)} has no address ({cause}).") from None
        if not found:
            raise HostNotFound(f"The host {quoted(host)} has no address.")
        return list(dict.fromkeys(_unmapped(ip_address(address)) for address in found))


def _network(entry: str | Network) -> Network:
    try:
        return ip_network(str(entry).strip(), strict=False)
    except ValueError:
        raise SetupError(
            f"allow_networks (--allow-networks) takes networks such as 10.0.0.0/8, not {quoted(entry)}."
        ) from None


def _unmapped(address: Address) -> Address:
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        # These forms carry an IPv4 address that a gateway will dial for us.
        carried = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.sixtofour
        if carried is not None:
            return _is_public(carried)
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in net for net in _NEVER_PUBLIC)


async def _look_up(host: str, port: int) -> list[str]:
    if host.removesuffix(".").rpartition(".")[2] == "localhost":  # RFC 6761: never asked of the DNS
        return ["127.0.0.1", "::1"]
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


async def _dial(address: str, port: int) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_STREAM)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(connection, (address, port))
    except BaseException:
        connection.close()
        raise
    return connection

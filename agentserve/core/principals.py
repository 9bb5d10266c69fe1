"""Who is calling, and what a transport knows that could prove it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True, init=False)
class Principal:
    """An authenticated caller. A subject is unique only within its `issuer` and `tenant`."""

    subject: str
    scopes: frozenset[str]
    claims: Mapping[str, Any]
    actors: tuple[str, ...]
    issuer: str
    tenant: str | None

    def __init__(
        self,
        subject: str,
        scopes: Iterable[str] = (),
        claims: Mapping[str, Any] | None = None,
        actors: Iterable[str] = (),
        *,
        issuer: str = "",
        tenant: str | None = None,
    ) -> None:
        if not isinstance(subject, str) or not subject:
            raise ValueError(f"A principal's subject is a string that is not empty, not {subject!r}.")
        vars(self).update(
            subject=subject,
            scopes=frozenset(scopes.split() if isinstance(scopes, str) else scopes),
            claims=dict(claims or {}),
            actors=tuple(actors),
            issuer=issuer,
            tenant=tenant,
        )

    @property
    def identity(self) -> tuple[str, str, str]:
        """Equal for two principals exactly when they are the same caller."""
        return (self.tenant or "", self.issuer, self.subject)


@dataclass(frozen=True, slots=True)
class Peer:
    """The other end of a connection, as far as the transport can vouch for it."""

    address: str | None = None
    certificate: bytes | None = None  # DER, already verified against the client CA
    uid: int | None = None
    gid: int | None = None


NO_PEER = Peer()


class Credentials(dict[str, str]):
    """What an authenticator is given: the call's meta, with the connection's `peer` and `transport`."""

    __slots__ = ("peer", "transport")

    def __init__(self, meta: Mapping[str, str], peer: Peer, transport: str) -> None:
        super().__init__(meta)
        self.peer = peer
        self.transport = transport

    def __repr__(self) -> str:
        return f"Credentials({sorted(self)})"  # the values are secrets


# Returns None when it finds no credentials that it accepts, or raises a Problem to say why.
Authenticator: TypeAlias = Callable[[Credentials], Principal | Awaitable[Principal | None] | None]
# Several authenticators are tried in order.
Auth: TypeAlias = Authenticator | Sequence[Authenticator]

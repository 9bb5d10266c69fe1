"""Who is calling, and what a transport knows that could prove it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from agentserve.core.problems import DefinitionError, Problem
from agentserve.core.values import jsontext

SCOPE = re.compile(r"[!#-\[\]-~]+")  # RFC 6749, section 3.3


def check_scope(scope: object) -> None:
    """Raises DefinitionError for anything but one scope or None."""
    if scope is not None and not (isinstance(scope, str) and SCOPE.fullmatch(scope)):
        raise DefinitionError(
            f'scope= is one scope without spaces or quotes, such as "refunds:approve", not {scope!r}.'
        )


def scope_names(given: Iterable[str]) -> tuple[str, ...]:
    """One string holds its names with spaces between them."""
    return tuple(given.split() if isinstance(given, str) else given)


@dataclass(frozen=True, init=False)
class Principal:
    """An authenticated caller. A subject is unique only within its `issuer` and `tenant`."""

    subject: str
    """Who the caller is."""
    scopes: frozenset[str]
    """What it may do."""
    claims: Mapping[str, Any]
    """What else its credential says, such as a token's claims."""
    actors: tuple[str, ...]
    """Those who act for it under delegation, the latest first."""
    issuer: str
    """Who vouches for it."""
    tenant: str | None
    """The tenant that it belongs to, if any."""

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
            scopes=frozenset(scope_names(scopes)),
            claims=dict(claims or {}),
            actors=tuple(actors),
            issuer=issuer,
            tenant=tenant,
        )

    @property
    def identity(self) -> tuple[str, str, str]:
        """Equal for two principals exactly when they are the same caller."""
        return (self.tenant or "", self.issuer, self.subject)


ANONYMOUS = ""
# The issuer of the principals that the server makes itself. No authenticator may give it.
RESERVED_ISSUER = "agentserve:reserved"
OPERATE, OPERATE_ALL = "agentserve:operate", "agentserve:operate:all"
# Every caller of an operation on stored things, on a development server that only this machine reaches.
LOCAL_USER = Principal("local", [OPERATE_ALL], issuer=RESERVED_ISSUER)


def owner_of(principal: Principal | None) -> str:
    """How a caller is named in what is stored for it."""
    return ANONYMOUS if principal is None else jsontext.dumps(principal.identity).decode()


@dataclass(frozen=True, slots=True)
class Peer:
    """The other end of a connection, as far as the transport can vouch for it."""

    address: str | None = None
    """Its IP address, or on Matrix the sender's id."""
    certificate: bytes | None = None
    """Its certificate as DER, already verified against the client CA."""
    uid: int | None = None
    """Its process's user, on the Unix socket."""
    gid: int | None = None
    """Its process's primary group, on the Unix socket."""


NO_PEER = Peer()


# Claims a name until a time (seconds since the epoch). False if another call has claimed it.
Spend: TypeAlias = Callable[[str, float], Awaitable[bool]]


class Credentials(dict[str, str]):
    """What an authenticator is given: the call's meta, with the connection's `peer` and `transport`."""

    __slots__ = ("peer", "spend", "transport")

    def __init__(
        self, meta: Mapping[str, str], peer: Peer, transport: str, spend: Spend | None = None
    ) -> None:
        super().__init__(meta)
        self.peer = peer
        """Where the call came from."""
        self.transport = transport
        """How the call came, as in `Context.transport`."""
        self.spend = spend  # for credentials that are good for one call

    @property
    def bearer(self) -> str | None:
        """The token of `Authorization: Bearer`."""
        return bearer_token(self)

    def __repr__(self) -> str:
        return f"Credentials({sorted(self)})"  # the values are secrets


def bearer_token(meta: Mapping[str, str]) -> str | None:
    scheme, _, token = meta.get("authorization", "").strip().partition(" ")
    return (token.strip() or None) if scheme.lower() == "bearer" else None


class Unrecognised(Problem):
    """Credentials that are not this authenticator's. A later one may know them; if none does, it is a 401."""

    def __init__(self, detail: str, guessable: bool = False) -> None:
        super().__init__(401, detail)
        self.guessable = guessable  # enough tries of this kind could hit on good credentials


class Mechanism(ABC):
    """A built-in authenticator, which can be described to callers."""

    kind: ClassVar[str]
    # It judges the connection, so it must not let in a call whose own credentials were turned down.
    ambient: ClassVar[bool] = False
    authorization_server: str | None = None  # where a caller gets credentials for it

    @abstractmethod
    async def __call__(self, credentials: Credentials) -> Principal | None: ...

    def recall(self, meta: Mapping[str, str], peer: Peer) -> Principal | None:
        """The verdict on credentials that were verified before and still hold. None means a full check."""
        return None

    def guessable(self, meta: Mapping[str, str]) -> bool:
        """Whether enough tries with credentials of this form could hit on good ones."""
        return False


# Returns None when it finds no credentials that it accepts, or raises a Problem to say why.
Authenticator: TypeAlias = Callable[[Credentials], Principal | Awaitable[Principal | None] | None]
# Several authenticators are tried in order.
Auth: TypeAlias = Authenticator | Sequence[Authenticator]

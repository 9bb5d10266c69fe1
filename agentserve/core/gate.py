"""The access decision: authenticate, then check the tenant and the scopes. It fails closed."""

from __future__ import annotations

import asyncio
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from agentserve.core.calls import Call
from agentserve.core.principals import (
    RESERVED_ISSUER,
    Auth,
    Authenticator,
    Credentials,
    Mechanism,
    Principal,
    Unrecognised,
)
from agentserve.core.problems import DefinitionError, Problem

# RFC 6750 has no escapes in a challenge's values, only a set of allowed characters.
_UNFIT_FOR_CHALLENGE = re.compile(r"[^ !#-\[\]-~]")

# Stores a value under a key until a time, unless there is one, and returns the value that is stored.
UsedTokens: TypeAlias = Callable[[str, str, float], Awaitable[str]]


class LoginGuard(Protocol):
    """Slows down guessing."""

    async def check(self, call: Call) -> None:
        """Called before credentials that could be a guess are judged. Raise a Problem to block the attempt."""

    async def failed(self, call: Call) -> None:
        """The call's credentials were turned down."""


class Gate:
    """The rules for entering one skill or one agent."""

    # Set by the server's features.
    logins: LoginGuard | None = None
    used_tokens: UsedTokens | None = None
    hints: Callable[[Call], Mapping[str, str]] | None = None  # a challenge's advice on getting a token

    def __init__(
        self, auth: Auth | None, scopes: Iterable[str] = (), public: bool = False, tenant: str | None = None
    ) -> None:
        listed = as_authenticators(auth)
        self.authenticators = listed
        self.scopes = frozenset(scopes)
        self.public = public
        self.tenant = tenant
        self.open = not listed and not self.scopes
        self._awaited = [_is_async(authenticator) for authenticator in listed]
        # Only the first may answer from memory: any other must wait for the verdict of those before it.
        self._recall = listed[0].recall if listed and isinstance(listed[0], Mechanism) else None
        self._reads_any_meta = not all(isinstance(authenticator, Mechanism) for authenticator in listed)

    async def admit(self, call: Call) -> None:
        """Set the call's principal, or raise `unauthenticated` or `forbidden`."""
        principal = call.principal
        if principal is None:
            if self._recall is not None:
                principal = self._recall(call.meta, call.peer)
            call.principal = principal = principal or await self._verify(call, call.meta)
        if principal is None:
            if self.public or self.open:
                return
            presented = presents_credentials(call.meta)
            if self.logins is not None and self._reads_any_meta and not presented:
                await self.logins.failed(call)  # it may have been a guess in a header that we do not know
            refusal = Problem.of("unauthenticated", "This call needs valid credentials.")
            raise self._challenged(call, refusal, "invalid_token" if presented else None)
        if self.tenant is not None and principal.tenant != self.tenant and not self.open:
            refusal = Problem.of("forbidden", f"The caller does not belong to the tenant {self.tenant!r}.")
            raise self._challenged(call, refusal, "invalid_token")
        if not self.scopes <= principal.scopes:
            missing = sorted(self.scopes - principal.scopes)
            detail = f"The caller lacks the scope {', '.join(missing)}."
            refusal = Problem.of("forbidden", detail, missing_scopes=missing)
            raise self._challenged(call, refusal, "insufficient_scope", scope=" ".join(sorted(self.scopes)))

    def variant(self, scopes: Iterable[str] = (), public: bool = False, auth: Auth | None = None) -> Gate:
        """For something other than this gate's skill: other rules and no tenant, but the same defences."""
        gate = Gate(auth or self.authenticators, scopes, public)
        gate.logins, gate.used_tokens = self.logins, self.used_tokens
        # A client told of this skill's scope would ask for that, and not for all that the metadata lists.
        if hints := self.hints:
            gate.hints = lambda call: {name: text for name, text in hints(call).items() if name != "scope"}
        return gate

    def permits(self, principal: Principal) -> bool:
        return self.tenant in (None, principal.tenant) and self.scopes <= principal.scopes

    async def identify(self, call: Call, meta: Mapping[str, str] | None = None) -> Principal | None:
        """Who the call's credentials, or those in `meta`, belong to."""
        meta = call.meta if meta is None else meta
        known = self._recall(meta, call.peer) if self._recall is not None else None
        return known or await self._verify(call, meta, probing=True)

    async def _verify(self, call: Call, meta: Mapping[str, str], probing: bool = False) -> Principal | None:
        """A probe may bring credentials that are good at another gate, so it fails a login only if it could guess."""
        if not self.authenticators:
            return None
        logins, presented = self.logins, presents_credentials(meta)
        # Callers may share an origin, so one's failures block only what a guess could get right.
        if logins is not None and self._could_be_guess(meta):
            await logins.check(call)
        strict = not probing or self._reads_any_meta
        spend = functools.partial(_spend, self.used_tokens, call) if self.used_tokens is not None else None
        try:
            credentials, verdicts = Credentials(meta, call.peer, call.transport, spend), None
            if meta is call.meta:
                verdicts = (call.screened or call).verdicts
            principal = await (
                self._ask_in_order(credentials) if verdicts is None else self._ask_once(credentials, verdicts)
            )
        except Problem as problem:
            counts = strict or not isinstance(problem, Unrecognised) or problem.guessable
            if logins is not None and counts and problem.status in (401, 403):
                await logins.failed(call)
            if problem.status != 401 or "www-authenticate" in map(str.lower, problem.headers):
                raise
            raise self._challenged(call, problem, "invalid_token") from None
        if principal is None and presented and strict and logins is not None:
            await logins.failed(call)
        return principal

    def _could_be_guess(self, meta: Mapping[str, str]) -> bool:
        return any(not isinstance(one, Mechanism) or one.guessable(meta) for one in self.authenticators)

    async def _ask_once(
        self, credentials: Credentials, verdicts: dict[Any, Principal | Problem | None]
    ) -> Principal | None:
        """A request that was screened comes to a gate twice, and an authenticator may be slow or keep count."""
        key = tuple(map(id, self.authenticators))
        if key not in verdicts:
            try:
                verdicts[key] = await self._ask_in_order(credentials)
            except Problem as problem:
                verdicts[key] = problem
        if isinstance(verdict := verdicts[key], Problem):
            raise verdict
        return verdict

    async def _ask_in_order(self, credentials: Credentials) -> Principal | None:
        doubts: dict[str, bool] = {}
        for authenticator, awaited in zip(self.authenticators, self._awaited, strict=True):
            if doubts and isinstance(authenticator, Mechanism) and authenticator.ambient:
                continue
            try:
                # Not the skills' pool: busy skills must not lock callers out.
                found = (
                    authenticator(credentials)
                    if awaited
                    else await asyncio.to_thread(authenticator, credentials)
                )
                principal = await found if inspect.isawaitable(found) else found
            except Unrecognised as doubt:
                doubts[doubt.detail] = doubt.guessable or doubts.get(doubt.detail, False)
                continue
            if isinstance(principal, Principal):
                if principal.issuer == RESERVED_ISSUER:
                    raise Problem.of("unauthenticated", "The credentials name an issuer that is reserved.")
                return principal
            if principal is not None:
                raise TypeError(f"An authenticator returns a Principal or None, not {type(principal)}.")
        if doubts:
            raise Unrecognised(" ".join(doubts), any(doubts.values()))
        return None

    def _challenged(self, call: Call, problem: Problem, error: str | None, **parameters: str) -> Problem:
        """A copy of the problem with its challenge, as a header and, for other transports, as a member."""
        named = {"error": error} if error else {}
        if error == "invalid_token":
            named["error_description"] = problem.detail[:200]
        named |= {**(self.hints(call) if self.hints else {}), **parameters}
        listed = ", ".join(f'{name}="{_UNFIT_FOR_CHALLENGE.sub("?", text)}"' for name, text in named.items())
        challenge = f"Bearer {listed}".rstrip()
        copy = Problem.from_dict(problem.to_dict() | {"challenge": challenge})
        copy.headers = problem.headers | {"www-authenticate": challenge}
        return copy


def as_authenticators(auth: Auth | None) -> tuple[Authenticator, ...]:
    listed = () if auth is None else tuple(auth) if isinstance(auth, Sequence) else (auth,)
    if not all(callable(entry) and not isinstance(entry, type) for entry in listed):
        raise DefinitionError(
            "auth= takes a callable from a call's meta to a Principal, such as JWT(...), or a list of them."
        )
    return listed


async def _spend(used_tokens: UsedTokens, call: Call, name: str, until: float) -> bool:
    """One call may be checked at several gates, and its follow-ups again, so the claim names the call."""
    return await used_tokens(name, call.request_id, until) == call.request_id


def presents_credentials(meta: Mapping[str, str]) -> bool:
    return "authorization" in meta or "x-api-key" in meta


def _is_async(function: Authenticator) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)

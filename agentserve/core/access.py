"""The access decision: authenticate, then check scopes. It fails closed."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Iterable, Mapping, Sequence

from agentserve.core.calls import Call
from agentserve.core.principals import Auth, Authenticator, Credentials, Principal
from agentserve.core.problems import DefinitionError, Problem


class Gate:
    """The rules for entering one skill or one agent."""

    def __init__(self, auth: Auth | None, scopes: Iterable[str] = (), public: bool = False) -> None:
        listed = () if auth is None else tuple(auth) if isinstance(auth, Sequence) else (auth,)
        if not all(map(callable, listed)):
            raise DefinitionError(
                "auth= takes a callable from a call's meta to a Principal, or a list of them."
            )
        self.authenticators: tuple[Authenticator, ...] = listed
        self.scopes = frozenset(scopes)
        self.public = public
        self.open = not listed and not self.scopes
        self._awaited = [_is_async(authenticator) for authenticator in listed]

    async def admit(self, call: Call) -> None:
        """Set the call's principal, or raise `unauthenticated` or `forbidden`."""
        if call.principal is None:
            call.principal = await self.identify(call)
        if call.principal is None:
            if self.public or self.open:
                return
            raise Problem.of(
                "unauthenticated",
                "This call needs valid credentials.",
                headers={"www-authenticate": "Bearer"},
            )
        if missing := sorted(self.scopes - call.principal.scopes):
            needed = " ".join(sorted(self.scopes))
            raise Problem.of(
                "forbidden",
                f"The caller lacks the scope {', '.join(missing)}.",
                headers={"www-authenticate": f'Bearer error="insufficient_scope", scope="{needed}"'},
                missing_scopes=missing,
            )

    async def vouches_for(self, call: Call) -> bool:
        """Whether the call's credentials would pass, leaving the call as it is."""
        try:
            principal = call.principal or await self.identify(call)
        except Problem:
            return False
        return principal is not None and self.scopes <= principal.scopes

    async def identify(self, call: Call, meta: Mapping[str, str] | None = None) -> Principal | None:
        """Who the call's credentials, or those in `meta`, belong to."""
        credentials = Credentials(call.meta if meta is None else meta, call.peer, call.transport)
        for authenticator, awaited in zip(self.authenticators, self._awaited, strict=True):
            # Not the skills' pool: busy skills must not lock callers out.
            found = (
                authenticator(credentials) if awaited else await asyncio.to_thread(authenticator, credentials)
            )
            principal = await found if inspect.isawaitable(found) else found
            if isinstance(principal, Principal):
                return principal
            if principal is not None:
                raise TypeError(f"An authenticator returns a Principal or None, not {type(principal)}.")
        return None


def _is_async(function: Authenticator) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)

"""Who is calling a registry, and what that caller may do."""

from __future__ import annotations

from agentserve.core.calls import Call
from agentserve.core.gate import Gate
from agentserve.core.principals import Authenticator, Principal
from agentserve.core.problems import Problem
from agentserve.registry.catalogue.entries import ADMIN_SCOPE, WRITE_SCOPE
from agentserve.security.auth.api_keys import APIKeys

ADMIN = Principal("admin", [ADMIN_SCOPE, WRITE_SCOPE], issuer="admin-key")


class Doorway:
    """The server's own authenticators, as `gate` has them, and before them the admin key."""

    def __init__(self, gate: Gate, admin_key: str | None) -> None:
        self.knows_callers = bool(gate.authenticators)
        self._model = gate
        admin: list[Authenticator] = [APIKeys({admin_key: ADMIN})] if admin_key else []
        self._authenticators = [*admin, *gate.authenticators]
        self._open = Gate(self._authenticators, public=True)

    async def identify(self, call: Call) -> Principal | None:
        """None for a caller without credentials. Raises `unauthenticated` for bad ones."""
        await self._equipped(self._open).admit(call)
        return call.principal

    async def require(self, call: Call, *scopes: str) -> Principal:
        """Raises `unauthenticated` or `forbidden`."""
        if not self._authenticators:
            raise Problem.of(
                "forbidden",
                "This registry can identify nobody. Start it with --admin-key or an authenticator.",
            )
        known = await self.identify(call)
        if known is None or ADMIN_SCOPE not in known.scopes:
            await self._equipped(Gate(self._authenticators, scopes)).admit(call)
        assert call.principal is not None
        return call.principal

    def _equipped(self, gate: Gate) -> Gate:
        gate.logins, gate.used_tokens, gate.hints = (
            self._model.logins,
            self._model.used_tokens,
            self._model.hints,
        )
        return gate

"""A token's scopes, and the chain of actors in its nested `act` claims (RFC 8693)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agentserve.core.problems import Problem

LONGEST_CHAIN = 16


def delegation(claims: Mapping[str, Any]) -> tuple[frozenset[str], list[str]]:
    """The scopes that the token and all its scoped actors share, and the actors, outermost first."""
    scopes = _scopes(claims) or frozenset()
    actors: list[str] = []
    while "act" in claims:
        claims = claims["act"]
        if not isinstance(claims, dict) or not isinstance(actor := claims.get("sub"), str) or not actor:
            raise Problem(401, "An act claim of the token names no actor.")
        actors.append(actor)
        if len(actors) > LONGEST_CHAIN:
            raise Problem(401, f"The token was delegated more than {LONGEST_CHAIN} times.")
        if (own := _scopes(claims)) is not None:
            if not own <= scopes:
                raise Problem(401, "An actor in the token has more scope than was delegated to it.")
            scopes = own
    return scopes, actors


def _scopes(claims: Mapping[str, Any]) -> frozenset[str] | None:
    name = "scope" if "scope" in claims else "scp"
    if name not in claims:
        return None
    value = claims[name]
    if isinstance(value, str):
        return frozenset(filter(None, value.split(" ")))
    if isinstance(value, list) and all(isinstance(scope, str) for scope in value):
        return frozenset(value)
    raise Problem(401, "The token has scopes that cannot be compared: they are not strings.")

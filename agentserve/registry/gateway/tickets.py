"""The gateway's ids for other servers' tasks. Each is sealed, so it needs no record and only its caller can use it."""

from __future__ import annotations

import base64

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from agentserve.core.principals import Principal
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext

PREFIX = "gw-"


class Tickets:
    def __init__(self, secret: bytes) -> None:
        self._cipher = AESSIV(secret)

    def issue(self, caller: Principal | None, *facts: str) -> str:
        sealed = self._cipher.encrypt(jsontext.dumps(facts), [_holder(caller)])
        return PREFIX + base64.urlsafe_b64encode(sealed).decode().rstrip("=")

    def redeem(self, caller: Principal | None, ticket: str) -> list[str]:
        """An anonymous caller's ticket is good for whoever holds it, as its task's id would be."""
        for holder in (caller, None):
            try:
                sealed = base64.urlsafe_b64decode(ticket.removeprefix(PREFIX) + "==")
                return list(jsontext.loads(self._cipher.decrypt(sealed, [_holder(holder)])))
            except (InvalidTag, ValueError):
                continue
        raise Problem.of("task-not-found", "There is no such task.")


def _holder(caller: Principal | None) -> bytes:
    return ascii(caller and caller.identity).encode()

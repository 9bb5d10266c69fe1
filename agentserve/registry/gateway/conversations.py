"""An agent takes all the gateway's callers for one, so it must never get the same conversation id for two."""

from __future__ import annotations

import base64
import contextlib
import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from agentserve.conversations.plan import check_id
from agentserve.core import meta
from agentserve.core.calls import Call
from agentserve.core.principals import owner_of
from agentserve.core.problems import Problem
from agentserve.registry.gateway.upstream import Callee

_PREFIX = "gc-"


class ConversationIds:
    """Keeps no record: an id that a caller chose is hashed with a secret, and one that an agent made is sealed."""

    def __init__(self, secret: bytes) -> None:
        self._cipher = AESSIV(secret)

    def for_agent(self, call: Call, callee: Callee, named: str) -> str:
        """The agent's id for the conversation that this caller names so."""
        holder = _holder(call, callee)
        if named.startswith(_PREFIX):
            with contextlib.suppress(InvalidTag, ValueError):
                sealed = base64.urlsafe_b64decode(named.removeprefix(_PREFIX) + "==")
                return self._cipher.decrypt(sealed, holder).decode()
        return hashlib.sha256(self._cipher.encrypt(named.encode(), [b"chosen", *holder])).hexdigest()

    def for_caller(self, call: Call, callee: Callee, made: str) -> str:
        """For one that the agent has begun."""
        sealed = self._cipher.encrypt(made.encode(errors="replace"), _holder(call, callee))
        return _PREFIX + base64.urlsafe_b64encode(sealed).decode().rstrip("=")


def named_in(call: Call, callee: Callee) -> str | None:
    """Raises `malformed` as the agent would, had it seen the id. An operation without state ignores a bad one."""
    stateful = callee.operation is not None and callee.operation.get("stateful") is True
    if (named := meta.conversation_id(call.meta, or_session=stateful)) is not None:
        try:
            check_id(named, owner_of(call.principal))
        except Problem:
            if stateful:
                raise
            return None
    return named


def _holder(call: Call, callee: Callee) -> list[bytes]:
    return [b"conversation", ascii((owner_of(call.principal), callee.entry.id)).encode()]

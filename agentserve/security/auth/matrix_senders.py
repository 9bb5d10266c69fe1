"""Who a call's Matrix sender is to the access rules, and what belongs to it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from agentserve.core.calls import Call
from agentserve.core.principals import Credentials, Mechanism, Principal, scope_names
from agentserve.core.problems import DefinitionError, quoted

TRANSPORT = "matrix"
_USER = re.compile(r"@[!-9;-~]{1,200}:[A-Za-z0-9.:\[\]-]{1,200}")


def user_id(text: str) -> str:
    if not _USER.fullmatch(text):
        raise ValueError(f"a Matrix user looks like @name:example.org, not {quoted(text)}")
    return text


class MatrixSender(Mechanism):
    """Accepts a call over Matrix on its homeserver's word for the sender, so no secret enters the room.

    Every allowed sender gets `scopes`, and those in `users` get theirs as well.
    """

    kind = "matrix-sender"
    ambient = True

    def __init__(
        self,
        users: Mapping[str, Iterable[str]] | None = None,
        *,
        scopes: Iterable[str] = (),
        tenant: str | None = None,
    ) -> None:
        try:
            self._users = {user_id(user): scope_names(own) for user, own in (users or {}).items()}
        except ValueError as error:
            raise DefinitionError(f"MatrixSender: {error}.") from None
        self._scopes = scope_names(scopes)
        self._tenant = tenant

    async def __call__(self, credentials: Credentials) -> Principal | None:
        sender = credentials.peer.address
        if credentials.transport != TRANSPORT or sender is None:
            return None
        scopes = [*self._scopes, *self._users.get(sender, ())]
        return Principal(sender, scopes, issuer=TRANSPORT, tenant=self._tenant)


def sender_of(call: Call) -> Principal | None:
    """Stands in for an anonymous caller as a task's owner: the room shows the task's id to all its members."""
    if call.transport != TRANSPORT or call.principal is not None or call.peer.address is None:
        return None
    return Principal(call.peer.address, issuer=TRANSPORT)

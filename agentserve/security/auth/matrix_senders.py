"""Who a call's Matrix sender is to the access rules, and what belongs to it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.gate import presents_credentials
from agentserve.core.principals import Credentials, Mechanism, Principal, scope_names
from agentserve.core.problems import DefinitionError, Problem, quoted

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


def for_senders_too(operation: Handler) -> Handler:
    """Lets a task operation find the tasks of a sender that shows no credentials."""

    async def either(call: Call, emit: Emit) -> Event:
        try:
            return await operation(call, emit)
        except Problem as problem:
            presented = presents_credentials(call.meta)
            if presented or problem.status not in (401, 403, 404) or (sender := sender_of(call)) is None:
                raise
        call.principal = sender
        return await operation(call, emit)

    return either

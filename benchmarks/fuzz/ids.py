"""The targets for ids that hold their own facts: the gateway's sealed ones, and a response's."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace
from typing import Any

from agentserve import Principal, Problem
from agentserve.bridges.chat.openai.ids import ResponseId
from agentserve.core import meta
from agentserve.core.calls import Call
from agentserve.core.values.jsontext import well_formed
from agentserve.registry.gateway.conversations import ConversationIds, named_in
from agentserve.registry.gateway.operations import Tickets
from benchmarks.fuzz.targets import parsed, target

_TICKETS, _CONVERSATIONS = Tickets(bytes(64)), ConversationIds(bytes(64))
_ALICE, _BOB = Principal("alice"), Principal("bob")
_FACTS = ["entry", "https://example.com", "task"]
_CALLEE: Any = SimpleNamespace(entry=SimpleNamespace(id="entry"), operation={"stateful": True})


@target([_TICKETS.issue(_ALICE, *_FACTS)], [_TICKETS.issue(None, *_FACTS)], ["https://example.com/tasks/1"])
def tickets(data: bytes) -> None:
    """As a caller's ticket, text gives only what was sealed. As an agent's id, it comes back to that caller alone."""
    match parsed(data):
        case [str(text)]:
            with contextlib.suppress(Problem):
                assert _TICKETS.redeem(_ALICE, text) == _FACTS
            ticket = _TICKETS.issue(_ALICE, text)
            assert _TICKETS.redeem(_ALICE, ticket) == [well_formed(text)]
            for stranger in (_BOB, None):
                with contextlib.suppress(Problem):
                    raise AssertionError(_TICKETS.redeem(stranger, ticket))


def _call(caller: Principal, named: str) -> Call:
    call = Call(None, None, b"{}", {meta.CONVERSATION: named}, "fuzz")
    call.principal = caller
    return call


@target([_CONVERSATIONS.for_caller(_call(_ALICE, ""), _CALLEE, "made")], ["chosen"])
def gateway_conversations(data: bytes) -> None:
    """Two callers never share an agent's id, whether they chose the text or the agent did."""
    match parsed(data):
        case [str(text)] if text:
            alice, bob = _call(_ALICE, text), _call(_BOB, text)
            names = [_CONVERSATIONS.for_caller(alice, _CALLEE, text)]
            assert (
                _CONVERSATIONS.for_agent(alice, _CALLEE, names[0]) == text.encode(errors="replace").decode()
            )
            with contextlib.suppress(Problem):
                names += filter(None, [named_in(alice, _CALLEE)])
            for named in names:
                assert len({_CONVERSATIONS.for_agent(call, _CALLEE, named) for call in (alice, bob)}) == 2


@target(*(ResponseId("a" * 46 + device, 1, "talk").text().encode() for device in ("", "@pump_1")))
def response_ids(data: bytes) -> None:
    text = data.decode(errors="surrogateescape")
    if (read := ResponseId.read(text)) is not None:
        assert ResponseId.read(read._replace(after=0).text()) == (read.task, 0, read.conversation)

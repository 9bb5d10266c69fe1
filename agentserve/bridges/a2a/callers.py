"""One A2A request on any binding, and the calls that it makes on the dispatcher."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agentserve.bridges.a2a.card import LEGACY_VERSION, VERSION
from agentserve.bridges.a2a.requests import A2aMessage
from agentserve.client.foreign.a2a_errors import refusal
from agentserve.core.calls import Call, Emit, Event, discard
from agentserve.core.definition.catalog import Catalog, CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.failures import error_event
from agentserve.core.operations import AccessRule, Operation
from agentserve.core.principals import Peer
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.tasks.record import Task

T = TypeVar("T")

# In the memory budget. A message is read as JSON, as a model and as parameters, and is kept with its task.
WEIGHT = 2


class BridgeCall(Call):
    work: Callable[[Call, Emit], Awaitable[Any]]  # what one of `OPERATIONS` does
    outcome: Any = None
    translate: Callable[[CompiledSkill], None]  # fills in a skill's call once it has passed the gate
    message: A2aMessage  # kept with its task, for the history
    prepare: Callable[[Task], Awaitable[None]]  # adds to its task, if it becomes one


@dataclass(slots=True)
class A2aCaller:
    agent: str | None
    body: bytes  # the request as it came, for the dispatcher's size limit
    meta: Mapping[str, str]
    peer: Peer
    dispatch: Callable[[Call, Emit], Awaitable[Event]]
    base_url: str | None = None
    resource: str | None = None
    deadline: float = math.inf
    version: str | None = None  # of the agent, where the path names one
    legacy: bool = False  # speaks 0.3
    failed: bool = False  # one of its calls has, and so the request is on record as refused
    reply_meta: dict[str, str] = field(default_factory=dict)
    # A call that was let in to the request's task. Later ones go on its word, also in a drain.
    admitted: Call | None = None
    screened: Call | None = None
    # One for all its calls, so that a single-use token is spent once.
    request_id: str = field(default_factory=lambda: os.urandom(12).hex())

    def call(self, op: str, payload: bytes | None = None, skill: str | None = None) -> BridgeCall:
        call = BridgeCall(
            self.agent, skill, self.body if payload is None else payload, self.meta, "a2a", self.peer
        )
        call.op, call.base_url, call.resource, call.deadline = op, self.base_url, self.resource, self.deadline
        call.request_id, call.version = self.request_id, self.version
        if self.screened is not None:
            call.screened = self.screened
        if self.admitted is not None:
            call.parent, call.principal = self.admitted, self.admitted.principal
        return call

    async def run(self, call: Call, emit: Emit = discard) -> Event:
        """Raises the call's problem."""
        event = await self.dispatch(call, emit)
        self.reply_meta |= call.reply_meta
        if event.problem is not None:
            self.failed = True
            raise event.problem
        return event

    async def operate(self, op: str, **operands: Any) -> Any:
        """The result of one of the core's operations."""
        return (await self.run(self.call(op, jsontext.dumps(operands)))).value

    async def work(self, op: str, work: Callable[[Call, Emit], Awaitable[T]], emit: Emit = discard) -> T:
        call = self.call(op)
        call.work = work
        await self.run(call, emit)
        return call.outcome  # type: ignore[no-any-return]

    def require_version(self, asked: str | None) -> None:
        """A request that names no version is taken at the one that its method or path belongs to."""
        spoken = LEGACY_VERSION if self.legacy else VERSION
        if asked and asked.strip().split(".")[:2] != spoken.split("."):
            detail = f"This is a request of A2A {spoken}, but A2A-Version is {quoted(asked)}."
            raise refusal(
                "version-not-supported", f"{detail} The server speaks {VERSION} and {LEGACY_VERSION}."
            )

    def problem(self, error: Exception, dispatcher: Dispatcher) -> Problem:
        """What the caller is told. Anything unexpected is logged."""
        problem = (error_event if self.failed else dispatcher.refuse)(self.call("a2a"), error).problem
        assert problem is not None
        return problem


class _BridgeOnly(AccessRule):
    """The work that such a call brings checks its caller itself."""

    async def admit(self, call: Call, catalog: Catalog) -> None:
        if not isinstance(call, BridgeCall):
            raise Problem.of("malformed", f"The op {quoted(call.op)} is only for the A2A bridge.")


async def _perform(call: Call, emit: Emit) -> Event:
    assert isinstance(call, BridgeCall)
    call.reply_meta = {**call.reply_meta, "cache-control": "no-store"}
    call.outcome = await call.work(call, emit)
    return Event("result")


# The bridge's own operations. As calls, they are limited, timed, drained and recorded like any other.
_own = functools.partial(Operation, handler=_perform, access=_BridgeOnly(), rate_class="caller")
OPERATIONS = [
    _own("task.a2a.pick"),
    _own("task.a2a.push"),
    _own("task.a2a.read", counts_as="control"),  # a cancel and an answer each begin with one
    _own("task.a2a.wait", counts_as="watcher"),
    # It sees out a task that is running here.
    _own("task.a2a.follow", timing="endless", during_drain=True, counts_as="watcher"),
]

"""The seam: a transport hands over a `Call` and gets `Event`s back."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from time import monotonic
from typing import Any, Protocol, TypeAlias

from agentserve.core.conversation import Turn, TurnOptions
from agentserve.core.ports import Activity, Respondent, Workflow
from agentserve.core.principals import NO_PEER, Peer, Principal
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.encoder import to_json
from agentserve.core.values.parameters import as_object

FINAL_EVENTS = frozenset({"result", "accepted", "error"})


class Event:
    """One thing that happened in a call, such as a chunk or its result."""

    __slots__ = ("data", "kind", "problem", "seq")

    def __init__(
        self, kind: str, data: bytes = b"null", problem: Problem | None = None, seq: int | None = None
    ) -> None:
        self.kind = kind
        """Such as `chunk`, `progress` or `result`."""
        self.data = data  # for `error` and `rejected`, the problem document
        self.problem = problem
        self.seq = seq  # the number in a task's log

    @classmethod
    def of(cls, kind: str, value: Any) -> Event:
        """An event that carries `value`. Raises ValueError if JSON cannot hold it."""
        return cls(kind, to_json(value))

    @classmethod
    def error(cls, problem: Problem, kind: str = "error") -> Event:
        """The problem is left as a caller sees it, so bridges, metrics and logs meet only what JSON can hold."""
        data = to_json(problem.to_dict())
        if problem.extensions or not data.isascii():
            seen = Problem.from_dict(jsontext.object_in(data) or problem.to_dict())
            vars(problem).update(vars(seen), headers=problem.headers, upstream=problem.upstream)
        return cls(kind, data, problem)

    @property
    def value(self) -> Any:
        """`data`, parsed anew each time."""
        return jsontext.loads(self.data)

    def __repr__(self) -> str:
        return f"Event({self.kind!r}, {self.data[:200]!r})"


class RoutedSkill(Protocol):
    """The `CompiledSkill` that a call was routed to. Its parts depend on `Call`, so they go untyped here."""

    id: str
    task: bool
    resume: bool
    idempotent: bool
    stateful: bool
    agent: Any
    gate: Any
    signature: Any
    signals: dict[str, Any]


class Journal(Protocol):
    """A task's record of what its skill has done."""

    replay: Emit  # where a recorded step's chunks go
    flow: object  # the asyncio task that runs the skill's own function

    @property
    def step_key(self) -> str | None:
        """The stable key of the step that the current code is running in."""

    @property
    def record_name(self) -> str | None:
        """Of the try at an activity that the current code is running in."""

    def note_failure(self, error: BaseException) -> None:
        """The exception that has ended the skill."""

    async def begin(self) -> None:
        """Call just before the skill's function. Until it returns, the task counts as not started."""

    def place(self, activity: Activity) -> None:
        """Note where in the skill the activity stands, from the thread or asyncio task that calls for it."""

    async def run(self, activity: Activity) -> Any:
        """The activity's recorded outcome, carrying it out first if there is none."""

    async def emit(self, event: Event, emit: Emit) -> None:
        """Send an event. A chunk also goes in the record of the steps that it is sent from."""


class MessageDelivery:
    """Of a message that its broker sends again until it is acknowledged. `key` is the same for each copy."""

    def __init__(self, key: str, retention: float) -> None:
        self.key = key
        self.retention = retention  # for so long a copy may still come
        self.stored = asyncio.Event()  # from then on a copy would not run, and no task can be lost

    def apply_to(self, call: Call) -> None:
        """The caller's own idempotency key serves as well."""
        call.delivery, call.meta = self, {"idempotency-key": self.key, **call.meta}


class Call:
    """One request as middleware sees it, from its arrival to its last event."""

    # Set by the transport, where it has them.
    op: str = "call"  # or an operation such as `describe`, whose arguments are the payload
    query: Sequence[tuple[str, str]] = ()  # parameters given as text; the payload wins over them
    fetch: bool = False  # made by a method that promises no side effects, such as GET
    version: str | None = None  # of the agent, where the path names one
    content_type: str | None = None  # of a payload that is not JSON
    accept: str | None = None  # the media types that the caller can read, where the transport has a choice
    input: AsyncIterator[bytes] | None = None  # JSON texts for an input stream
    body: AsyncIterator[bytes] | None = None  # in place of those, for an operation that takes bare bytes
    uploads: Sequence[str] = ()  # the ids of the files that were stored from this request's own body
    raw_reply: bool = (
        False  # it can send `bytes` events, whose data is not JSON, with `reply_meta` before them
    )
    input_only: bool = False  # the request is nothing but an input stream, so the skill must take one
    respondent: Respondent | None = None  # answers `ctx.ask`
    brokered: bool = False  # nothing tells when the caller goes, so only its follow-ups renew the timeout
    delivery: MessageDelivery | None = None
    # What an idempotency key compares, if a repeat's payload would have new ids.
    fingerprint: str | None = None
    deadline: float = math.inf  # the caller's, on the `time.monotonic` clock
    base_url: str | None = None  # where the caller reached us, for documents that hold addresses
    resource: str | None = None  # the path under base_url that an HTTP caller asked for
    method: str = ""  # HTTP's, or gRPC's with its service, for traces
    responding: bool = False  # HTTP's 200 has gone ahead of the last event
    stand_in: Principal | None = None  # owns what a caller without credentials stores
    screened: Call | None = None  # stood for the same request while its body was still unread
    verdicts: dict[Any, Principal | Problem | None] | None = None  # on that call: by set of authenticators

    # Set from inside the server.
    operands: Any = None  # an operation's, as its model has read them
    subject: Any = None  # what an operation's access rule has looked up
    principal: Principal | None = None  # given beforehand, it replaces authentication but not scopes
    """The authenticated caller; None when anonymous."""
    parent: Call | None = None  # the call whose skill made this one
    task_id: str | None = None  # this is an attempt at a task, which was admitted when submitted
    """None unless this is an attempt at a task."""
    journal: Journal | None = None
    workflow: Workflow | None = None
    # Is given the `Change` that stores the call as a task, to add to or refuse; and again if that is not written.
    amend: Callable[[Any], Awaitable[None]] | None = None
    triggered: bool = False  # by a message that its broker gave to this server alone, so a drain lets it in
    is_retry: bool = False  # of a task, with whose parameters and files it is made
    turn: Turn | None = None
    on_message: Callable[[Any], None] | None = None  # is shown a chat's message as it reaches the skill
    turn_options: TurnOptions | None = None
    # Gives the writes that record an outcome under the call's idempotency key, to be made with its effects.
    recording: Callable[[Event], Awaitable[Sequence[Any]]] | None = None
    role: str | None = None  # what admitted the caller to another's task: "operator", or a scope
    borrows: bool = False  # an attempt that runs on the `concurrency` of an ancestor which waits for it
    target: RoutedSkill | None = None
    reply_type: str | None = None  # the type that the result was negotiated to have, if not plain JSON
    reply_meta: Mapping[str, str] = {}  # what HTTP sends as response headers; replace it, never change it

    # The dispatcher's own.
    stopped: Problem | None = None
    finished: bool = False
    counted_apart: bool = False  # so not against `max_calls`
    started: float = 0.0
    timeout: float = math.inf
    expires: float = math.inf
    stalled_since: float | None = None
    runner: asyncio.Task[Any] | None = None
    interrupted: bool = False
    unwinding: asyncio.Task[Any] | None = None  # the skill, if it goes on after the call was answered
    cleaning_up: bool = False  # its dependencies are being torn down, which a cancel must not cut short
    _request_id: str | None = None

    def __init__(
        self,
        agent: str | None,
        skill: str | None,
        payload: bytes,
        meta: Mapping[str, str],
        transport: str,
        peer: Peer = NO_PEER,
    ) -> None:
        self.agent = agent
        """The agent's name."""
        self.skill = skill
        """The skill's id."""
        self.payload = payload
        self.meta = meta
        """What HTTP sends as headers, in lower case, on any transport."""
        self.transport = transport
        """How the call came, as in `Context.transport`."""
        self.peer = peer
        """Where the call came from."""

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the parameters as the caller sent them. Assign to replace them."""
        return as_object(self.payload)

    @params.setter
    def params(self, value: Mapping[str, Any]) -> None:
        self.payload = to_json(value)

    @property
    def request_id(self) -> str:
        """The server's own random id for this call, as logs show it."""
        if self._request_id is None:
            self._request_id = os.urandom(12).hex()
        return self._request_id

    @request_id.setter
    def request_id(self, value: str) -> None:
        """For calls that together answer one outside request, so that the log shows them as one."""
        self._request_id = value

    def on_behalf_of(self, skill: RoutedSkill) -> Call:
        """For what an operation's caller hands to a skill, such as a signal, which is judged as if it called that."""
        call = Call(skill.agent.key, skill.id, b"{}", self.meta, self.transport, self.peer)
        call.target, call.principal, call.parent = skill, self.principal, self.parent
        call.started, call.request_id, call.stand_in = self.started, self.request_id, self.stand_in
        return call

    def cancel(self, reason: Problem | None = None) -> None:
        """End the call with `reason`. Only the first request counts, so clean-up is never cut short."""
        if self.stopped is not None or self.finished:
            return
        self.stopped = reason or Problem.of("cancelled", "The caller cancelled the call.")
        if self.runner is not None and self.runner is not asyncio.current_task():
            self.interrupted = self.runner.cancel()

    def renew(self) -> None:
        """Start the timeout again, though never past the caller's deadline."""
        expires = monotonic() + self.timeout
        self.expires = expires if expires < self.deadline else self.deadline


Emit: TypeAlias = Callable[[Event], Awaitable[None]]
"""Takes every event of a call but the last. It waits while the reader is behind."""
Handler: TypeAlias = Callable[[Call, Emit], Awaitable[Event]]
"""What middleware wraps, and returns. It gives the call's last event, or raises a Problem."""
Middleware: TypeAlias = Callable[[Handler], Handler]


async def discard(event: Event) -> None:
    """The `Emit` of a caller that wants only the last event."""


def wrap(handler: Handler, middleware: Sequence[Middleware]) -> Handler:
    """The first middleware is the outermost."""
    for layer in reversed(middleware):
        handler = layer(handler)
    return handler


def enclosing_attempt(call: Call | None) -> Call | None:
    """The attempt at a task that the call is, or that made it, perhaps by way of direct calls."""
    while call is not None and call.task_id is None:
        call = call.parent
    return call

"""One call from start to end: its deadline, its choice of route, and when it is tried again."""

from __future__ import annotations

import asyncio
import inspect
import math
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from time import monotonic
from typing import Any, TypeVar

from agentserve.client.calls import payloads
from agentserve.client.calls.credentials import Keyring
from agentserve.client.calls.routes import CallTarget, Locator, Route
from agentserve.client.errors import AgentNotFound, FetchFailed, HostNotFound, NoTransport, ResolutionError
from agentserve.client.messages import (
    ON_ASK_ADVICE,
    PASSING,
    ClientRequest,
    Conversation,
    NamingUpdate,
    Unreachable,
    Update,
)
from agentserve.client.net.sharing import own_copy
from agentserve.client.options import Options, meta_of
from agentserve.client.uris import AgentUri
from agentserve.core.backoff import Backoff
from agentserve.core.calls import FINAL_EVENTS
from agentserve.core.clock import unchecked_seconds
from agentserve.core.meta import retry_after, trace_id
from agentserve.core.outbound.options import Approval, Progress, Question
from agentserve.core.problems import Problem
from agentserve.core.system.propagators import load_propagators

T = TypeVar("T")
Plan = Callable[[CallTarget, Route], tuple[ClientRequest, bool]]

RETRIES = 2
MOST_ASKINGS = 3  # of one question, whose answers are refused
_BACKOFF = Backoff(0.2, 4.0, jitter=0.5)
# A server that asks for a longer wait than this is not retried: its caller should know.
_LONGEST_WAIT = 10.0
# The server has the deadline too. Left to end the call itself, it records a timeout and not a cancel.
_GRACE = 0.25


class Invocation:
    """`plan` makes each attempt's request, and says whether running it twice would be harmless."""

    unheard = frozenset({"heartbeat", "credit", "opened"})  # the events that `updates` leaves out
    by_broker = False  # only MQTT will do, though no device is named
    streams = False  # the descriptor says that the skill does
    emits: bool | None = None  # it has chunks and a result of its own; None if no descriptor tells
    task: str | None = None  # the id of the task being followed
    conversation_id: str | None = None  # as the server has told it

    def __init__(self, locator: Locator, uri: str | AgentUri, options: Options, limit: int) -> None:
        self.uri = uri
        self.options = options
        self.limit = limit
        self.meta = meta_of(options)
        self.keyring = Keyring(options, self.meta, locator.http, locator.parent)
        self.inputs: payloads.InputStream | None = None
        self.heard = False  # the server has sent an event
        timeout = unchecked_seconds(options.get("timeout"))
        self.deadline = monotonic() + float(timeout) if timeout else math.inf
        self._locator = locator
        self._conversation: Conversation | None = None
        self._keyed = False
        if "opentelemetry.trace" in sys.modules and locator.parent is None and "traceparent" not in self.meta:
            load_propagators()
            from opentelemetry.propagate import inject  # only a program that traces has a span to continue

            inject(self.meta)

    @property
    def spent(self) -> bool:
        """Whether input has been taken that cannot be sent again."""
        return self.inputs is not None and self.inputs.spent

    def within(self, work: Awaitable[T], grace: float = 0) -> Awaitable[T]:
        return work if self.deadline == math.inf else self._timed(work, self.deadline + grace)

    def locate(self) -> Awaitable[CallTarget]:
        if self.by_broker or self.options.get("device"):
            return self.within(self._locate_broker())
        return self.within(self._locator.locate(self.uri, self.options, self.keyring))

    async def _locate_broker(self) -> CallTarget:
        target = await self._locator.locate(self.uri, self.options | {"transport": "mqtt"}, self.keyring)
        if target.routes[0].binding != "mqtt":
            raise NoTransport(
                "A device is reached through its broker, as in agent+mqtt://BROKER/AGENT/SKILL."
            )
        return target

    async def updates(self, plan: Plan) -> AsyncGenerator[Update, None]:
        """Every event up to and with the last. A failure is raised, unless it is numbered: a task's own."""
        retries = RETRIES if (given := self.options.get("retries")) is None else given
        attempt, renewed, lost = 0, False, False
        if "traceparent" in self.meta:
            self._continue_current_span()
        while True:
            target, repeatable, committed = None, False, False
            try:
                target = await self.locate()
                if self._may_upload(target):
                    await self._upload(target)
                routes = target.routes
                if target.upgrade is not None and self._needs_two_way(target):
                    routes = [target.upgrade, *(route for route in routes if route is not target.upgrade)]
                first_failure = None
                for route in routes:
                    request, repeatable = plan(target, route)
                    try:
                        conversation = await self._open(request, target, route)
                        grace = _GRACE if request.op == "call" else 0
                        try:
                            while True:
                                update = await self.within(conversation.next(), grace)
                                if type(update) is NamingUpdate:
                                    await self.note_conversation(update.conversation)
                                if update.kind == "error" and update.seq is None:
                                    raise update.data
                                self.heard = True
                                if update.kind not in self.unheard:
                                    committed = committed or update.kind != "progress"
                                    last = update.kind in FINAL_EVENTS
                                    if last:
                                        await conversation.aclose()  # the caller need not read on
                                    yield update
                                    if last:
                                        return
                        finally:
                            await conversation.aclose()
                    except (Unreachable, ResolutionError) as problem:
                        lost = lost or _was_sent(problem)
                        if committed or not self._may_repeat(problem, repeatable):
                            raise
                        first_failure = problem if _was_sent(problem) else first_failure or problem
                assert first_failure is not None
                raise first_failure
            except Problem as problem:
                if isinstance(problem, Unreachable) or problem.code in ("agent-not-found", "skill-not-found"):
                    self._locator.forget(self.uri)
                # Taken out, or a skill that lets the problem through would say the same of itself.
                repeatable = problem.extensions.pop("started", None) is False or repeatable
                if committed or self.spent:
                    raise
                if problem.status == 401 and not renewed and self._was_turned_away(problem):
                    renewed = True
                    continue
                attempt += 1
                passing = is_passing(problem) or (lost and problem.code == "conflict" and self._keyed)
                if not (passing and attempt <= retries and self._may_repeat(problem, repeatable)):
                    raise _explained(problem, target, lost) from problem.__cause__
                await self.pause(attempt, problem)

    def _continue_current_span(self) -> None:
        """A skill's call belongs under the span that is current as it is made, unless the skill names another."""
        parent = self._locator.parent
        inherited = parent is not None and self.meta["traceparent"] == parent.meta.get("traceparent")
        if inherited and "opentelemetry.trace" in sys.modules:
            load_propagators()
            from opentelemetry.propagate import inject

            current: dict[str, str] = {}
            inject(current)
            if trace_id(current) == trace_id(self.meta) is not None:
                self.meta["traceparent"] = current["traceparent"]
                for name in current.keys() - {"baggage", "tracestate"}:  # other propagators', such as b3
                    self.meta.setdefault(name, current[name])

    async def pause(self, attempt: int, problem: Problem) -> None:
        """Back off, or raise the problem if the wait would be too long to be of use."""
        asked = retry_after(problem.extensions.get("retry_after", problem.headers.get("retry-after")))
        wait = max(asked, _BACKOFF.delay(attempt))
        if wait > _LONGEST_WAIT or monotonic() + wait >= self.deadline:
            raise problem
        await asyncio.sleep(wait)

    def answer_in_band(self, question: str, data: bytes) -> None:
        assert self._conversation is not None
        self._conversation.answer(question, data)

    async def notify(self, callback: Callable[..., Any] | None, *arguments: Any) -> Any:
        outcome = callback(*arguments) if callback is not None else None
        return await self.within(outcome) if inspect.isawaitable(outcome) else outcome

    async def note_conversation(self, conversation_id: str) -> None:
        if conversation_id != self.conversation_id:
            self.conversation_id = conversation_id
            await self.notify(self.options.get("on_conversation"), conversation_id)

    async def report(self, data: Any) -> None:
        if isinstance(data, dict):
            progress = Progress(data.get("done", 0), data.get("total"), data.get("message"))
            await self.notify(self.options.get("on_progress"), progress)

    async def ask(self, data: Mapping[str, Any], refusal: Problem | None = None) -> bytes:
        """The caller's answer, as JSON text."""
        on_ask = self.options.get("on_ask")
        if on_ask is None:
            raise Problem.of(
                "input-required",
                f"The skill asks {str(data.get('text'))[:200]!r}. {ON_ASK_ADVICE}",
                question=dict(data),
            )
        answer = await self.notify(on_ask, question_of(data, refusal))
        return payloads.encode(answer, "The answer", self.limit)

    def _may_upload(self, target: CallTarget) -> bool:
        return False

    async def _upload(self, target: CallTarget) -> None:
        """Whatever must be at the server before the request."""

    def _needs_two_way(self, target: CallTarget) -> bool:
        return False

    async def _open(self, request: ClientRequest, target: CallTarget, route: Route) -> Conversation:
        self._complete(request, target, route)
        self._conversation = await self.within(route.connector().open(request))
        return self._conversation

    def _complete(self, request: ClientRequest, target: CallTarget, route: Route) -> None:
        meta = request.meta
        meta.update(route.credentials)
        if target.version is not None:
            meta.setdefault("x-agent-version", target.version)
        if self.deadline != math.inf:
            # Rounded up, so that a skill's own timeout comes before that of a call which it makes.
            remaining = max(self.deadline - monotonic(), 0) + 0.002
            meta["timeout"] = str(
                min(round(remaining, 3), unchecked_seconds(self.options.get("timeout")) or math.inf)
            )
        self._keyed = "idempotency-key" in meta
        request.window, request.prepare = self.options.get("window") or request.window, target.prepare
        if route.binding == "mqtt":
            request.device, request.reply_prefix = self.options.get("device"), target.reply_prefix
            request.waits_for_device = bool(self.options.get("wait_for_device"))

    async def _timed(self, work: Awaitable[T], deadline: float) -> T:
        timer = asyncio.timeout(deadline - monotonic())
        try:
            async with timer:
                if monotonic() >= deadline:
                    await asyncio.Future()  # work that never waits must not outrun the deadline either
                return await work
        except TimeoutError:
            if not timer.expired():
                raise
            timeout = unchecked_seconds(self.options["timeout"])
            detail = f"The call did not finish within its timeout of {timeout:g} s."
            raise Problem.of("timeout", detail) from None
        finally:
            if inspect.iscoroutine(work):
                work.close()

    def _may_repeat(self, problem: Problem, repeatable: bool) -> bool:
        if self.spent:
            return False
        return repeatable or (isinstance(problem, Unreachable | ResolutionError) and not _was_sent(problem))

    def _was_turned_away(self, problem: Problem) -> bool:
        return problem.code == "unauthenticated" and not self.heard and self.keyring.renew()


def question_of(data: Mapping[str, Any], refusal: Problem | None = None) -> Question:
    text, schema = str(data.get("text")), data.get("schema") or {}
    members = data.get("id", ""), text, schema, refusal
    return Approval(*members, scope=data["scope"]) if data.get("scope") else Question(*members)


def is_passing(problem: Problem) -> bool:
    """Whether the same request could succeed a little later."""
    if isinstance(problem, ResolutionError):
        return isinstance(problem, FetchFailed | HostNotFound)
    if problem.code in ("invalid-reply", "invalid-result"):
        return False
    return problem.status in PASSING or problem.code == "interrupted"


def _was_sent(problem: Problem) -> bool:
    return isinstance(problem, Unreachable) and problem.sent


def _explained(problem: Problem, target: CallTarget | None, lost: bool) -> Problem:
    if (
        problem.code == "agent-not-found"
        and target is not None
        and isinstance(target.unlisted, AgentNotFound)
    ):
        return own_copy(target.unlisted)
    if problem.status == 401 and target is not None and target.withheld:
        problem.detail += (
            f" Your credentials were not sent, because the agent answers at another origin, {target.withheld}."
            " To send them there, give token= a mapping from origins to tokens."
        )
    if lost and isinstance(problem, Unreachable | ResolutionError) and not _was_sent(problem):
        return Unreachable(f"{problem.detail} An earlier attempt was sent, and may have run.", sent=True)
    return problem

"""The one place where a call is routed, admitted, run, timed, cancelled and recorded."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from time import monotonic
from typing import Any

from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event, Handler, Middleware, enclosing_attempt, wrap
from agentserve.core.clock import Clock
from agentserve.core.context import Resources
from agentserve.core.current import CURRENT
from agentserve.core.definition.catalog import Catalog, CompiledSkill, skill_of
from agentserve.core.definition.dependencies import open_lifespan
from agentserve.core.dispatch.failures import error_event
from agentserve.core.dispatch.identity import Identity
from agentserve.core.dispatch.in_flight import InFlight
from agentserve.core.dispatch.request_rules import PLAIN_ACCEPTS, fit_request
from agentserve.core.dispatch.runner import Runner
from agentserve.core.dispatch.screening import screen_skill
from agentserve.core.dispatch.versions import lifecycle_stage, may_ask_for_version, select_agent
from agentserve.core.dispatch.watchdog import Watchdog, paced
from agentserve.core.gate import Gate
from agentserve.core.limits import CountsAs, Limits
from agentserve.core.memory import Claim, cost_of
from agentserve.core.operations import Operation
from agentserve.core.problems import Problem, quoted, suggestion, too_large, unavailable
from agentserve.core.system.exits import containing_exits, must_propagate
from agentserve.core.values.decoder import reader_for

log = logging.getLogger("agentserve")


class Dispatcher:
    """A call passes, in order: admission, routing, its gate, `stages`, then either `submit` or
    `run_stages`, the users' middleware and the skill. A task's attempt starts at `run_stages`. An operation passes
    admission, `operation_stages`, its access rule and its model, then its handler.

    Declare operations and fill the public attributes before entering `running()`.
    """

    def __init__(
        self,
        catalog: Catalog,
        limits: Limits,
        middleware: Sequence[Middleware] = (),
        clock: Clock | None = None,
    ) -> None:
        self.catalog = catalog
        self.limits = limits
        self.resources = Resources(
            limits, clock or Clock(), lambda call, emit: paced(call, emit, self._watchdog, renews=False)
        )
        self.operations: Mapping[str, Operation] = {}
        self.stages: list[Callable[[CompiledSkill, Handler], Handler]] = []  # first is outermost
        self.run_stages: list[Callable[[CompiledSkill, Handler], Handler]] = []  # around attempts too
        self.operation_stages: list[Callable[[Operation, Handler], Handler]] = []
        self.completion_stages: list[Callable[[CompiledSkill, Handler], Handler]] = []  # after its gate
        self.submit: Handler | None = None  # stores an admitted call as a task
        self.observers: list[Callable[[Call, Event], None]] = []  # told of each call's last event
        self.around: list[Middleware] = []  # wraps `dispatch` itself, refusals and operations included
        self.draining = False
        self._middleware = middleware
        self._admitted: dict[CompiledSkill, Handler] = {}
        self._runners: dict[CompiledSkill, Runner] = {}
        self._attempts: dict[CompiledSkill, Handler] = {}
        self._staged: dict[str, Handler] | None = None  # the operations, once running
        self._flight = InFlight(limits)
        self.keep = self._flight.keep
        self.detached = self._flight.detached
        self.identified = self._flight.identified  # a stage that stands in for `check_and_run` must call it
        self._live = self._flight.live
        self._watchdog = Watchdog(self._live, limits.stall_timeout)

    @property
    def in_flight(self) -> int:
        return len(self._flight)

    def declare(self, *operations: Operation) -> None:
        """Raises ValueError for a name or a route that is taken, and RuntimeError once running."""
        if self._staged is not None:
            raise RuntimeError("Operations are declared before the server starts.")
        for operation in operations:
            taken = {route[:2] for other in self.operations.values() for route in other.routes}
            if operation.name in self.operations or any(route[:2] in taken for route in operation.routes):
                raise ValueError(f"The operation {operation.name!r}, or a route of it, is declared twice.")
            self.operations = {**self.operations, operation.name: operation}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the agents' lifespans. Leaving ends any call that is still going, then tears down."""
        self.resources.loop = asyncio.get_running_loop()
        for skill in self.catalog.skills():
            self._compile(skill)
        self._staged = {name: self._stage(operation) for name, operation in self.operations.items()}
        if self.around:
            self.dispatch = wrap(self.dispatch, self.around)  # type: ignore[method-assign, assignment]
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(containing_exits(self.resources.loop, lambda: CURRENT.get(None)))
            stack.callback(self.resources.pool.close)
            stack.callback(self._watchdog.stop)
            for agent in self.catalog.every_version:
                self.resources.states[agent] = await open_lifespan(
                    agent.definition, stack, self.resources.pool
                )
            stack.push_async_callback(self.drain, 0)
            yield

    async def dispatch(self, call: Call, emit: Emit) -> Event:
        """Handle a call on the current asyncio task and return its last event. A failure is an event too."""
        call.started = monotonic()
        call.runner = task = asyncio.current_task()
        assert task is not None
        try:
            self._admit(call)
            if call.op != "call":
                event = await self._operate(call, emit)
            elif call.task_id is not None:
                event = await self._attempts[self._route(call)](call, emit)
            else:
                versioned = may_ask_for_version(call)
                agent = select_agent(self.catalog, call) if versioned else self.catalog.find(call.agent)
                if (
                    agent.private
                    and call.skill not in agent.skills
                    and (call.skill or not agent.default_skill)
                ):
                    await agent.gate.admit(call)  # or the refusal would suggest its skills to anyone
                skill = call.target = agent.find(call.skill)
                call.agent, call.skill = agent.key, skill.id
                self._start_clock(call, skill.timeout or self.limits.timeout)
                if not skill.gate.open:
                    await skill.gate.admit(call)
                irregular = call.query or call.fetch or call.input_only or call.content_type
                if irregular or skill.produces or skill.accepts or call.accept not in PLAIN_ACCEPTS:
                    fit_request(call, skill)
                event = await self._admitted[skill](call, emit)
            if call.stopped is not None:
                event = error_event(call, call.stopped)
        except BaseException as error:  # SystemExit and an extension's panic too: every call gets an answer
            if must_propagate(error, task):
                raise
            if isinstance(error, asyncio.CancelledError) and task.cancelling() > call.interrupted:
                call.stopped = call.stopped or Problem.of("cancelled", "The caller went away.")
                self.record(call, error_event(call, call.stopped))
                raise  # whoever owns this task is ending it
            if call.journal is not None:
                call.journal.note_failure(error)
            expected = isinstance(error, asyncio.CancelledError | Problem)
            event = error_event(call, call.stopped if call.stopped and expected else error)
        finally:
            if call.interrupted:
                task.uncancel()
            call.finished = True
            call.runner = None
            self._live.discard(call)
            if call.counted_apart:
                self._flight.release(call)
                if call.task_id is not None:  # its journal refers back to it, so it lasts until a collection
                    call.payload = b"{}"
            if self.draining:
                self._flight.shrank.set()
        if self.observers:
            self.record(call, event)
        return event

    async def dispatch_large(self, call: Call, emit: Emit, claim: Claim | None = None) -> Event:
        """As `dispatch`, for a payload beyond `SMALL` that is not counted yet. It takes over `claim`."""
        claim = claim or self.resources.memory.claim(call)
        claim.calls.append(call)
        try:
            try:
                if len(call.payload) <= self.limits.max_message:
                    await claim.hold(len(call.payload), cost_of(call.payload))
            except Problem as problem:
                call.payload = b"{}"
                call.cancel(problem)
            return await self.dispatch(call, emit)
        finally:
            claim.release()

    def refuse(self, call: Call, error: BaseException) -> Event:
        """End a request that a transport or a bridge turns down itself, so that it is counted and audited."""
        call.started = call.started or monotonic()
        self.record(call, event := error_event(call, error))
        return event

    async def refuse_at(self, gate: Gate | None, call: Call, problem: Problem) -> Event:
        """As `refuse`, but only a caller whom `gate` admits is told why."""
        try:
            if gate is not None:
                await gate.admit(call)
        except Exception as error:
            return self.refuse(call, error)
        return self.refuse(call, problem)

    async def screen(self, call: Call) -> None:
        """Raises the refusal that a call is bound to get, whatever its payload, which is yet to be read."""
        if call.op == "call":
            await screen_skill(self.catalog, call)
        else:
            await self._operation(call).access.screen(call, self.catalog)

    async def perform(self, call: Call, emit: Emit) -> Event:
        """Run an operation as part of a call that is already admitted and timed. Raises its problem."""
        assert self._staged is not None
        await self.operations[call.op].access.identify(call)
        return await self._staged[call.op](call, emit)

    async def check_and_run(self, operation: Operation, call: Call, emit: Emit) -> Event:
        """The inside of an operation's stages."""
        access = operation.access
        if not access.reads_operands:
            call.subject = await access.admit(call, self.catalog)
        if operation.operands is not None:
            call.operands = reader_for(operation.operands).read(
                call.payload, "The request", self.limits.max_depth
            )
        if access.reads_operands:
            call.subject = await access.admit(call, self.catalog)
        self.identified(call)
        return await operation.handler(call, emit)

    def middleware_of(self, skill: CompiledSkill) -> list[Middleware]:
        return [*self._middleware, *skill.agent.definition.middleware]

    def counts_as(self, op: object, given: Mapping[str, str]) -> CountsAs:
        """The limit for a request with that op and meta. For transports that have limits of their own."""
        operation = self.operations.get(op) if type(op) is str else None
        return operation.counted_as(given) if operation else "call"

    def is_at_concurrency(self, skill: CompiledSkill) -> bool:
        """Whether a call of it would wait for another to end."""
        return self._runners[skill].full

    def reads_input(self, call: Call) -> bool:
        """True also while it is not yet routed."""
        if call.op != "call":
            return call.op in self.operations and self.operations[call.op].reads_input
        return call.target is None or call.target.signature.input is not None

    async def is_same_caller(self, call: Call, credentials: Mapping[str, str]) -> bool:
        """Whether a follow-up that came by a shared channel is from whoever made the call."""
        gates = [call.target.gate] if call.target else self.catalog.gates
        return await Identity(call).matches(credentials, gates)

    async def drain(self, grace: float) -> None:
        """Refuse new calls, give those in flight `grace` seconds, then cancel the rest."""
        self.draining = True
        self.resources.memory.refuse_waiting(unavailable("The server is shutting down.", started=False))
        for call in list(self._live):
            operation = self.operations.get(call.op)
            if operation and operation.timing == "endless" and not operation.during_drain:
                call.cancel(unavailable("The server is shutting down. Watch again from the last event."))
        await self._flight.drain(grace)

    def skills_running(self) -> list[Call]:
        """Direct calls and attempts, and not submits or operations."""
        return [
            call
            for call in self._live
            if call.target is not None
            and call.stopped is None
            and (call.task_id is not None or not (call.target.task or meta.asks_for_task(call.meta)))
        ]

    def skip(self, length: float) -> None:
        """For tests: act as if that many seconds had passed for every running skill."""
        self.resources.clock.skip(length)
        for call in self.skills_running():
            call.expires -= length
            self._watchdog.wake_by(call.expires)

    def _admit(self, call: Call) -> None:
        if call.stopped is not None:
            raise call.stopped
        limits = self.limits
        if call.task_id is not None:
            self._flight.count_apart(call, None)  # the task worker bounds its attempts
        else:
            # A call made by a skill is part of work that a drain is waiting for.
            if self.draining and call.parent is None and not call.triggered:
                operation = self.operations.get(call.op)
                if operation is None or not operation.during_drain:
                    raise unavailable("The server is shutting down.", started=False)
            if len(call.payload) > limits.max_message:
                raise too_large("The input", limits.max_message)
            if call.parent is not None and self._is_for_child_task(call):
                self._flight.count_apart(call, None)  # or a busy server would fail or deadlock the parent
            elif call.op != "call" and (kind := self.counts_as(call.op, call.meta)) != "call":
                self._flight.count_apart(call, kind)
            elif (
                len(self._live) + len(self._flight.lingering) >= limits.max_calls  # cheap, and seldom so
                and self._flight.calls >= limits.max_calls
            ):
                raise limits.full("call")
        self._live.add(call)

    def _is_for_child_task(self, call: Call) -> bool:
        """Whether it is a submit or an operation that a running task makes, perhaps through other skills."""
        if enclosing_attempt(call.parent) is None:
            return False
        if call.op != "call" or meta.asks_for_task(call.meta):
            return True
        try:
            return select_agent(self.catalog, call).find(call.skill).task
        except Problem:
            return False  # routing says why

    def _route(self, call: Call) -> CompiledSkill:
        skill = call.target = skill_of(call) or self.catalog.find(call.agent).find(call.skill)
        self._start_clock(call, skill.timeout or math.inf)
        return skill

    def _start_clock(self, call: Call, timeout: float) -> None:
        if "timeout" in call.meta:
            asked = meta.seconds("timeout", call.meta["timeout"])
            if call.brokered:
                timeout = min(timeout, asked)
            else:
                call.deadline = min(call.deadline, call.started + asked)
        call.timeout = timeout
        expires = call.started + timeout
        call.expires = expires = expires if expires < call.deadline else call.deadline
        if expires < self._watchdog.due:
            self._watchdog.wake_by(expires)

    def _operation(self, call: Call) -> Operation:
        operation = self.operations.get(call.op)
        if operation is None:
            raise Problem.of(
                "malformed", f"There is no op {quoted(call.op)}." + suggestion(call.op, self.operations)
            )
        return operation

    async def _operate(self, call: Call, emit: Emit) -> Event:
        operation = self._operation(call)
        timing = "unary" if call.brokered else operation.timing
        self._start_clock(call, math.inf if timing == "endless" else self.limits.timeout)
        return await self.perform(call, paced(call, emit, self._watchdog, renews=timing == "stream"))

    def _stage(self, operation: Operation) -> Handler:
        handler: Handler = functools.partial(self.check_and_run, operation)
        for stage in reversed(self.operation_stages):
            handler = stage(operation, handler)
        return handler

    def _compile(self, skill: CompiledSkill) -> None:
        """Build the skill's two chains, leaving out every link that it does not need."""
        runner = self._runners[skill] = Runner(skill, self.resources)
        middleware = self.middleware_of(skill)
        run = chain = wrap(runner.run, middleware)
        if runner.sends_events or middleware:
            renews = skill.signature.streams

            def run(call: Call, emit: Emit) -> Any:
                return chain(call, paced(call, emit, self._watchdog, renews and not call.brokered))

        for stage in reversed(self.run_stages):
            run = stage(skill, run)

        def run_or_submit(call: Call, emit: Emit) -> Any:
            if skill.task or ("prefer" in call.meta and meta.asks_for_task(call.meta)):
                return self._store(call, skill, emit)
            return run(call, emit)

        admitted: Handler = run_or_submit
        for stage in reversed([lifecycle_stage, *self.stages]):
            admitted = stage(skill, admitted)
        may_linger = runner.may_use_thread or skill.stateful
        only_submits = skill.task and not skill.stateful
        self._admitted[skill] = (
            self._flight.detached(admitted) if may_linger and not only_submits else admitted
        )
        self._attempts[skill] = self._flight.detached(run) if may_linger else run

    async def _store(self, call: Call, skill: CompiledSkill, emit: Emit) -> Event:
        if skill.signature.input is not None:
            raise Problem.of(
                "malformed", "A skill that reads a stream cannot run as a task. Drop `respond-async`."
            )
        if self.submit is None:
            raise unavailable("This server has no task store.")
        self._runners[skill].read(call)  # refuse now, not after a 202
        # The skill's own timeout is for the task; only the caller's bounds the wait for it.
        self._start_clock(call, self.limits.timeout)
        return await self.submit(call, paced(call, emit, self._watchdog, renews=False))

    def record(self, call: Call, event: Event) -> None:
        """Show a call's last event to the observers."""
        for observer in self.observers:
            try:
                observer(call, event)
            except Exception:
                log.exception("An observer failed.")

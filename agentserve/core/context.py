"""What a running skill knows about its call, and what it can do beyond returning."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from numbers import Real
from time import monotonic
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, Unpack, get_args, get_origin, overload

from agentserve.core import meta as meta_entries
from agentserve.core.caller_memory import Memory, MemoryStore, SyncMemory
from agentserve.core.calls import Call, Emit, Event, enclosing_attempt
from agentserve.core.clock import Clock, Duration, seconds
from agentserve.core.current import CURRENT, running_context
from agentserve.core.input_queue import DiskAllowance
from agentserve.core.limits import Limits
from agentserve.core.memory import MemoryBudget
from agentserve.core.outbound.children import ChildTask, Outbound, SyncChildTask, from_upstream
from agentserve.core.outbound.options import ContextOptions
from agentserve.core.ports import Activity, Entry, PendingQuestion
from agentserve.core.principals import Peer, Principal, check_scope
from agentserve.core.problems import Problem
from agentserve.core.sync_steps import SyncStep, Waiter
from agentserve.core.threads import ThreadPool
from agentserve.core.values.blob_references import holds_blobs
from agentserve.core.values.decoder import reader_for
from agentserve.core.values.encoder import to_json
from agentserve.core.values.jsontext import deeper_than, well_formed
from agentserve.core.values.schemas import Schema
from agentserve.core.workflow import approvals
from agentserve.core.workflow.approvals import Decision
from agentserve.core.workflow.signals import undeclared
from agentserve.core.workflow.steps import Step, StepSpan, run_unrecorded
from agentserve.core.workflow.usage import Usage

if TYPE_CHECKING:
    from agentserve.core.caller_files import Files, SyncFiles
    from agentserve.core.file_store import FileStore
    from agentserve.core.messages import ToolCall
    from agentserve.core.outbound.publishing import MessagePublisher

T = TypeVar("T")
P = ParamSpec("P")

_COUNTING_SECONDS = 1.0
_NUMBER, _TOTAL, _TEXT = int | float | Real, int | float | Real | None, str | None


# Is given the sender's call, the task's id, the signal's name and data, and an idempotency key.
SendSignal = Callable[[Call, str, str, bytes, str | None], Awaitable[None]]


class Resources:
    """What the skills of one server share."""

    loop: asyncio.AbstractEventLoop  # once the dispatcher runs
    file_store: Callable[[], FileStore]  # behind `ctx.files` and each Blob, once the server has installed it
    device: str | None = None
    keeps_files = False  # replicas with no shared place for files cannot

    def __init__(self, limits: Limits, clock: Clock, pace: Callable[[Call, Emit], Emit]) -> None:
        self.limits = limits
        self.clock = clock
        self.pace = pace  # wraps the `emit` of a call that was not expected to use it
        self.pool = ThreadPool(limits.threads)
        self.memory = MemoryBudget(limits.max_memory)
        self.disk = DiskAllowance()
        self.states: dict[object, Any] = {}  # what each agent's lifespan yielded
        self.outbound: Outbound | None = None
        self.publisher: MessagePublisher | None = None  # behind `ctx.publish`
        # Moves a session's or a task's id from a call's parameters to its meta, and says if there was one.
        self.lift: Callable[[Call, Any], bool] | None = None
        self.send_signal: SendSignal | None = None
        self.announce_change: Callable[[str, str], Awaitable[None]] | None = None  # of an agent's resource
        self.memory_store: Callable[[], MemoryStore] | None = None  # behind `ctx.memory`
        self.usage_observers: list[Callable[[Call, Usage], None]] = []  # told of each report once
        self.step_span: StepSpan | None = None  # only while there is tracing

    async def admit_blobs(self, call: Call, text: bytes, schema: Schema, task: str | None = None) -> bytes:
        """As `FileStore.admit`, for JSON other than a call's parameters, such as an answer."""
        if not holds_blobs(schema) or deeper_than(text, self.limits.max_depth):
            return text
        return await self.file_store().admit(call, text, schema, task)


class _CallFacts:
    _resources: Resources

    def __init__(self, call: Call, state: Any) -> None:
        self._call = call
        self.state = state
        """What the agent's lifespan yielded."""

    @property
    def principal(self) -> Principal | None:
        """The authenticated caller; None when anonymous."""
        return self._call.principal

    @property
    def meta(self) -> Mapping[str, str]:
        """What HTTP sends as headers, in lower case, on any transport."""
        return self._call.meta

    @property
    def peer(self) -> Peer:
        """Where the call came from."""
        return self._call.peer

    @property
    def transport(self) -> str:
        """How the call came, such as `http`, `websocket`, `grpc`, `mqtt` or `unix`."""
        return self._call.transport

    @property
    def device(self) -> str | None:
        """This server's `--device` name; None outside a fleet."""
        return self._resources.device

    @property
    def content_type(self) -> str | None:
        """The type of a request body that was not JSON."""
        return self._call.content_type

    @property
    def reply_type(self) -> str | None:
        """Which of the skill's `produces` types the caller chose; None for JSON."""
        return self._call.reply_type

    @property
    def deadline(self) -> float | None:
        """When the call times out, on the `time.monotonic` clock. A stream's moves on with each event."""
        return None if self._call.expires == math.inf else self._call.expires

    @property
    def remaining(self) -> float | None:
        """Seconds until the deadline."""
        return None if self.deadline is None else max(0.0, self.deadline - monotonic())

    @property
    def cancelled(self) -> bool:
        """True once nobody waits for the result. Blocking code should check it and return."""
        return self._call.stopped is not None

    @property
    def request_id(self) -> str:
        """The server's own random id for this call, as logs show it."""
        return self._call.request_id

    @property
    def task_id(self) -> str | None:
        """None unless the skill is running as a task."""
        return self._call.task_id

    @property
    def step_key(self) -> str | None:
        """Inside a task's step, a key that is the same on every attempt."""
        return self._call.journal.step_key if self._call.journal else None

    @property
    def trace_id(self) -> str | None:
        """The trace that a valid `traceparent` names, or None."""
        return meta_entries.trace_id(self._call.meta)

    @functools.cached_property
    def baggage(self) -> Mapping[str, str]:
        """The caller's W3C Baggage, decoded, without any broken entries."""
        return meta_entries.baggage(self._call.meta)

    @property
    def session_id(self) -> str | None:
        """Baggage's `session.id`, or else X-Session-ID. The caller chooses it, so it proves nothing."""
        meta = self._call.meta
        return self.baggage.get("session.id") or meta.get("x-session-id") or meta.get("sessionid")

    @property
    def delegation_chain(self) -> tuple[str, ...]:
        """The earlier actors that X-Delegation-Chain claims. Only `principal.actors` is verified."""
        claimed = self._call.meta.get("x-delegation-chain", "").split(",")
        return tuple(filter(None, map(str.strip, claimed)))


class Context(_CallFacts):
    """What a running skill knows of its call, and its way to the caller, to other agents and to its task.

    It is given to an async skill or dependency that has a parameter of this type.
    """

    def __init__(
        self, call: Call, state: Any, emit: Emit, resources: Resources, encode: Callable[[Any], bytes]
    ) -> None:
        super().__init__(call, state)
        self._emit = emit
        self._resources = resources
        self._encode = encode

    @property
    def memory(self) -> Memory:
        """Values that are kept for this caller and this agent, across conversations."""
        if self._resources.memory_store is None:
            raise RuntimeError("This dispatcher has no store.")
        return Memory(self._resources.memory_store(), self._call)

    @property
    def files(self) -> Files:
        """Stores files of any size for this caller."""
        from agentserve.core.caller_files import Files

        resources = self._resources
        return Files(resources.file_store, self._call, resources.pool, resources.loop)

    async def emit(self, chunk: Any) -> None:
        """Send a chunk of the type that the skill's `chunks=` names, or that it yields.

        Raises TypeError in a skill that has no chunks.
        """
        await self._emit(Event("chunk", self._encode(chunk)))

    async def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Tell the caller how far the work has come. Raises TypeError for arguments of other types."""
        if not (isinstance(done, _NUMBER) and isinstance(total, _TOTAL) and isinstance(message, _TEXT)):
            raise TypeError(
                f'Progress is given as in progress(1, 3, "drafted"), not {(done, total, message)!r}.'
            )
        await self._emit(Event.of("progress", {"done": done, "total": total, "message": message}))

    async def confidence(self, value: float) -> None:
        """Tell the caller how sure the skill is of its result, from 0 to 1. Raises ValueError outside that range."""
        if isinstance(value, bool) or not 0 <= value <= 1:
            raise ValueError(f"Confidence is a number from 0 to 1, not {value!r}.")
        event = Event.of("confidence", float(value))
        self._call.reply_meta = {**self._call.reply_meta, "x-confidence": event.data.decode()}
        await self._emit(event)

    @overload
    async def ask(self, text: str, *, timeout: Duration | None = None, key: Any = None) -> str: ...
    @overload
    async def ask(
        self, text: str, answer: type[T], *, timeout: Duration | None = None, key: Any = None
    ) -> T: ...
    @overload
    async def ask(
        self, text: str, answer: Any, *, timeout: Duration | None = None, key: Any = None
    ) -> Any: ...
    async def ask(
        self, text: str, answer: Any = str, *, timeout: Duration | None = None, key: Any = None
    ) -> Any:
        """Wait for the caller's answer, a value of the type `answer`.

        A task's rerun finds the answer by `key`, or else by the text and the type.
        Raises `input-required` if the caller cannot answer, and `timeout` if it does not in time.
        """
        if choices := _mended_choices(answer):
            return choices[
                await self.ask(text, Literal.__getitem__(tuple(choices)), timeout=timeout, key=key)
            ]
        try:
            reader = reader_for(answer)
        except Exception as error:
            raise TypeError(
                f'ask takes the type of the answer, such as bool, Literal["a", "b"] or a model, not {answer!r}.'
            ) from error
        patience = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        # A task stores both, and NumPy's float32 would round the moment of expiry to minutes.
        text = well_formed(text) if isinstance(text, str) else text
        return await self._put(
            PendingQuestion(text, reader, None if patience is None else float(patience), key)
        )

    async def approval(
        self,
        text: str,
        *,
        scope: str | None = None,
        timeout: Duration | None = None,
        key: Any = None,
        tool_call: ToolCall | str | None = None,
    ) -> Decision:
        """Ask for a yes or a no, as `ask` does.

        With a `scope`, only another caller of the same tenant who has it may answer. That needs a task with
        an owner, and otherwise raises `input-required` or `forbidden`. `tool_call`, or its id, says what a
        chat's front end should show the buttons on.
        """
        check_scope(scope)
        patience = None if timeout is None else seconds(timeout, "timeout")
        if not isinstance(tied := getattr(tool_call, "id", tool_call), str | None):
            raise TypeError(f"tool_call is a ToolCall or its id, not {tool_call!r}.")
        reader = reader_for(approvals.ANSWER)
        question = PendingQuestion(well_formed(text), reader, patience, key, True, scope, tied)
        with approvals.expiring_as_timeout():
            if self._call.workflow is not None:
                return await self._call.workflow.approval(question)
            if scope is not None:
                raise _needs_task("waits for another caller's approval")
            return approvals.decision_of(await self._put(question), self.principal)

    async def sleep(self, duration: Duration, *, key: Any = None) -> None:
        """Wait. In a task the end is recorded, and holds through crashes and deploys."""
        length = seconds(duration, "The length of a sleep")
        await self._sleep(self._resources.clock.now() + length, repr(length), key)

    async def sleep_until(self, moment: datetime, *, key: Any = None) -> None:
        """As `sleep`. Raises ValueError for a time without a zone."""
        if not isinstance(moment, datetime) or moment.utcoffset() is None:
            raise ValueError(f"sleep_until takes a datetime with a time zone, such as UTC, not {moment!r}.")
        await self._sleep(moment.timestamp(), repr(moment.timestamp()), key)

    async def wait_for(self, name: str, *, timeout: Duration | None = None) -> Any:
        """The data of the task's next signal of that name, as the type that `signals=` declares.

        Raises `timeout`, which is also a TimeoutError, if none has come in time.
        """
        skill = self._call.target
        if self._call.workflow is None or skill is None:
            raise _needs_task("waits for a signal")
        if name not in skill.signals:
            raise ValueError(undeclared(name, skill, skill.signals))
        patience = None if timeout is None else seconds(timeout, "timeout")
        return await self._call.workflow.wait_for(name, skill.signals[name], patience)

    async def signal(
        self, task_id: str, name: str, data: Any = None, *, idempotency_key: str | None = None
    ) -> None:
        """Send a signal to a task of this agent, unless its caller is of another tenant.

        In a task this is recorded like a step.

        Raises the Problem that a caller would get, such as `task-not-found` or `invalid-input`.
        """
        send, text = self._resources.send_signal, to_json(data)
        if send is None:
            raise RuntimeError("This dispatcher has no task store.")
        if (journal := self._call.journal) is None:
            return await send(self._call, task_id, name, text, idempotency_key)

        async def run(entry: Entry) -> None:
            await send(self._call, task_id, name, text, idempotency_key or entry.key)

        await journal.run(Activity("send", Step(name), [task_id, text], run))

    async def resource_changed(self, uri: str) -> None:
        """Tell the MCP clients that subscribe to this resource of the agent to read it again.

        In a task this is recorded like a step. Raises ValueError if the agent has no resource.
        """
        if not isinstance(uri, str):
            raise TypeError(f'resource_changed takes a URI, such as "docs://intro", not {uri!r}.')
        announce, skill = self._resources.announce_change, self._call.target
        if announce is None or skill is None or not skill.agent.has_resources:
            raise ValueError("This agent has no resource. Give a skill of it resource=.")
        agent = skill.agent.key
        if (journal := self._call.journal) is None:
            return await announce(agent, uri)
        await journal.run(Activity("notify", Step("resource_changed"), [uri], lambda _: announce(agent, uri)))

    async def publish(self, topic: str, value: Any, *, qos: int = 1, retain: bool = False) -> None:
        """Send an MQTT message: bytes and text as they are, and anything else as JSON.

        In a task this is recorded like a step, and the message is stored while the broker is away.
        Raises ValueError for a topic with a wildcard or of the server's own, `unavailable` if the message can be
        neither sent nor stored, and `bad-gateway` if the broker refuses it. Build topics with `format_topic`.
        """
        from agentserve.core.outbound.publishing import publish

        resources = self._resources
        await publish(resources.publisher, self._call, topic, value, qos, retain, resources.limits)

    def usage(
        self,
        *,
        model: str | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
        reasoning_tokens: int | None = None,
        cost: float | Decimal | None = None,
    ) -> Awaitable[None]:
        """Add to what the task, the metrics and the span show as spent. A rerun's report is not counted again.

        It takes effect at once, whether or not it is awaited. Raises ValueError for a figure that is not a count.
        """
        usage = Usage.of(
            model,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cached_tokens=cached_tokens,
            reasoning_tokens=reasoning_tokens,
            cost=cost,
        )
        attempt, loop = enclosing_attempt(self._call), self._resources.loop
        step = attempt.journal.record_name if attempt and attempt.journal else None

        def count() -> None:
            if attempt is None or attempt.workflow is None or attempt.workflow.add_usage(usage, step):
                for observer in self._resources.usage_observers:
                    observer(self._call, usage)

        if asyncio._get_running_loop() is loop:
            count()
        else:
            loop.call_soon_threadsafe(count)
            if self._resources.step_span is not None:  # or the thread's current span might end first
                loop.call_soon_threadsafe((counted := threading.Event()).set)
                counted.wait(_COUNTING_SECONDS)
        return _Done()

    @overload
    async def step(
        self, name: str | Step, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def step(
        self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def step(self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function`. In a task its result or its exception is recorded, and a rerun gets that instead.

        Raises what the function does, or in a task TypeError for a result that cannot be recorded.
        """
        return await self._perform(self._activity(name, function, args, kwargs))

    @overload
    async def call(
        self, uri: str, params: Any = None, *, returns: type[T], **options: Unpack[ContextOptions]
    ) -> T: ...
    @overload
    async def call(
        self, uri: str, params: Any = None, *, returns: Any = Any, **options: Unpack[ContextOptions]
    ) -> Any: ...
    async def call(
        self, uri: str, params: Any = None, *, returns: Any = Any, **options: Unpack[ContextOptions]
    ) -> Any:
        """Call another agent within this call's trace and deadline. Takes `Client.call`'s options.

        Raises that agent's Problem. In a task the outcome is recorded like a step's.
        """
        with from_upstream(uri):
            return await self._client().call(self._call, uri, params or {}, returns=returns, **options)

    @overload
    def stream(
        self, uri: str, params: Any = None, *, returns: type[T], **options: Unpack[ContextOptions]
    ) -> AsyncGenerator[T, None]: ...
    @overload
    def stream(
        self, uri: str, params: Any = None, *, returns: Any = Any, **options: Unpack[ContextOptions]
    ) -> AsyncGenerator[Any, None]: ...
    async def stream(
        self, uri: str, params: Any = None, *, returns: Any = Any, **options: Unpack[ContextOptions]
    ) -> AsyncGenerator[Any, None]:
        """As `call`, yielding the other agent's chunks."""
        with from_upstream(uri):
            chunks = self._client().stream(self._call, uri, params or {}, returns=returns, **options)
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    async def submit(self, uri: str, params: Any = None, **options: Unpack[ContextOptions]) -> ChildTask:
        """As `call`, but as a task, returning once it is stored. A task's rerun finds the same child."""
        with from_upstream(uri):
            child = await self._client().submit(self._call, uri, params or {}, **options)
        return ChildTask(self._client(), self._call, child)

    async def _put(self, question: PendingQuestion) -> Any:
        if self._call.respondent is None:
            raise cannot_answer(question)
        return await self._call.respondent.ask(question)

    def _activity(
        self, name: str | Step, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Activity:
        step = _as_step(name, function)
        bound = functools.partial(function, *args, **kwargs)
        pool = self._resources.pool

        async def run(_: object) -> Any:
            if inspect.iscoroutinefunction(function):
                value = bound()
            elif step.timeout is None:
                value = await pool.run(bound)
            else:
                value = await pool.run_or_leave(bound)
            return await value if inspect.isawaitable(value) else value

        activity = Activity("step", step, (args, kwargs), run, function)
        if self._call.journal is not None:
            self._call.journal.place(activity)
        return activity

    async def _sleep(self, until: float, hint: str, key: Any) -> None:
        if self._call.workflow is None:
            await self._resources.clock.sleep_until(until)
        else:
            await self._call.workflow.sleep(until, hint, key)

    def _perform(self, activity: Activity) -> Awaitable[Any]:
        if self._call.journal is not None:
            return self._call.journal.run(activity)
        resources = self._resources
        return run_unrecorded(activity.step, lambda: activity.run(None), resources.clock, resources.step_span)

    def _client(self) -> Outbound:
        if self._resources.outbound is None:
            raise RuntimeError("This dispatcher was given no client for calls to other agents.")
        return self._resources.outbound


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class _PlacedStep:
    """`Context.step`, placed when it is called and not when it is awaited, which may be in another asyncio task.

    It has the original's attributes, so that `inspect` still takes it for a coroutine function.
    """

    def __init__(self) -> None:
        original: Any = Context.step
        functools.update_wrapper(self, original)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(self, name, getattr(original, name))

    def __get__(self, context: Context | None, owner: type) -> Any:
        return self if context is None else MethodType(self, context)

    def __call__(self, context: Context, name: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return context._perform(context._activity(name, function, args, kwargs))


class TaskContext(Context):
    """The context of an attempt at a task."""

    __qualname__ = "Context"  # as stored steps that were given one know it

    def __init__(
        self, call: Call, state: Any, emit: Emit, resources: Resources, encode: Callable[[Any], bytes]
    ) -> None:
        assert call.journal is not None
        call.journal.replay = emit
        super().__init__(call, state, functools.partial(call.journal.emit, emit=emit), resources, encode)

    step = _PlacedStep()


class SyncContext(_CallFacts):
    """`Context` for a skill or dependency that is not async. Its methods block."""

    def __init__(self, context: Context) -> None:
        super().__init__(context._call, context.state)
        self._context = context
        self._resources = context._resources
        self._waiter = Waiter(context._call, context._resources.loop)
        self._wait = self._waiter.wait

    @property
    def memory(self) -> SyncMemory:
        """As `Context.memory`."""
        return SyncMemory(self._context.memory, self._wait)

    @property
    def files(self) -> SyncFiles:
        """As `Context.files`."""
        from agentserve.core.caller_files import SyncFiles

        return SyncFiles(self._context.files, self._waiter)

    def emit(self, chunk: Any) -> None:
        """As `Context.emit`."""
        self._wait(lambda: self._context.emit(chunk))

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """As `Context.progress`."""
        self._wait(lambda: self._context.progress(done, total, message))

    def confidence(self, value: float) -> None:
        """As `Context.confidence`."""
        self._wait(lambda: self._context.confidence(value))

    @overload
    def ask(self, text: str, *, timeout: Duration | None = None, key: Any = None) -> str: ...
    @overload
    def ask(self, text: str, answer: type[T], *, timeout: Duration | None = None, key: Any = None) -> T: ...
    @overload
    def ask(self, text: str, answer: Any, *, timeout: Duration | None = None, key: Any = None) -> Any: ...
    def ask(self, text: str, answer: Any = str, *, timeout: Duration | None = None, key: Any = None) -> Any:
        """As `Context.ask`."""
        return self._wait(lambda: self._context.ask(text, answer, timeout=timeout, key=key))

    def approval(
        self,
        text: str,
        *,
        scope: str | None = None,
        timeout: Duration | None = None,
        key: Any = None,
        tool_call: ToolCall | str | None = None,
    ) -> Decision:
        """As `Context.approval`."""
        return self._wait(
            lambda: self._context.approval(text, scope=scope, timeout=timeout, key=key, tool_call=tool_call)
        )

    def sleep(self, duration: Duration, *, key: Any = None) -> None:
        """As `Context.sleep`."""
        self._wait(lambda: self._context.sleep(duration, key=key))

    def sleep_until(self, moment: datetime, *, key: Any = None) -> None:
        """As `Context.sleep_until`."""
        self._wait(lambda: self._context.sleep_until(moment, key=key))

    def wait_for(self, name: str, *, timeout: Duration | None = None) -> Any:
        """As `Context.wait_for`."""
        return self._wait(lambda: self._context.wait_for(name, timeout=timeout))

    def signal(
        self, task_id: str, name: str, data: Any = None, *, idempotency_key: str | None = None
    ) -> None:
        """As `Context.signal`."""
        self._wait(lambda: self._context.signal(task_id, name, data, idempotency_key=idempotency_key))

    def resource_changed(self, uri: str) -> None:
        """As `Context.resource_changed`."""
        self._wait(lambda: self._context.resource_changed(uri))

    def publish(self, topic: str, value: Any, *, qos: int = 1, retain: bool = False) -> None:
        """As `Context.publish`."""
        self._wait(lambda: self._context.publish(topic, value, qos=qos, retain=retain))

    def usage(
        self,
        *,
        model: str | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
        reasoning_tokens: int | None = None,
        cost: float | Decimal | None = None,
    ) -> None:
        """As `Context.usage`."""
        self._context.usage(
            model=model,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cached_tokens=cached_tokens,
            reasoning_tokens=reasoning_tokens,
            cost=cost,
        )

    @overload
    def step(
        self, name: str | Step, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def step(self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def step(self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `Context.step`. The function runs on this thread, unless it is async or has a timeout."""
        activity = self._context._activity(name, function, args, kwargs)
        step = activity.step
        wait = functools.partial(self._wait, cleaning_up=self._waiter.cleaning_up)
        if inspect.iscoroutinefunction(function) or step.timeout is not None:
            return wait(lambda: self._context._perform(activity))
        if self._call.journal is None and step.attempts == 1:
            span = self._context._resources.step_span
            with span(step, 1) if span else contextlib.nullcontext():
                return function(*args, **kwargs)
        sync_step = SyncStep(functools.partial(function, *args, **kwargs))
        activity.run = lambda _: sync_step.run()
        return sync_step.serve(lambda: self._context._perform(activity), wait)

    @overload
    def call(
        self, uri: str, params: Any = None, *, returns: type[T], **options: Unpack[ContextOptions]
    ) -> T: ...
    @overload
    def call(
        self, uri: str, params: Any = None, *, returns: Any = Any, **options: Unpack[ContextOptions]
    ) -> Any: ...
    def call(
        self, uri: str, params: Any = None, *, returns: Any = Any, **options: Unpack[ContextOptions]
    ) -> Any:
        """As `Context.call`."""
        return self._wait(lambda: self._context.call(uri, params, returns=returns, **options))

    @overload
    def stream(
        self, uri: str, params: Any = None, *, returns: type[T], **options: Unpack[ContextOptions]
    ) -> Iterator[T]: ...
    @overload
    def stream(
        self, uri: str, params: Any = None, *, returns: Any = Any, **options: Unpack[ContextOptions]
    ) -> Iterator[Any]: ...
    def stream(
        self, uri: str, params: Any = None, *, returns: Any = Any, **options: Unpack[ContextOptions]
    ) -> Iterator[Any]:
        """As `Context.stream`."""
        chunks, reader = (
            self._context.stream(uri, params, returns=returns, **options),
            threading.current_thread(),
        )
        try:
            while (chunk := self._wait(lambda: anext(chunks, self))) is not self:
                yield chunk
        finally:
            # The collector may close this on any thread, even the loop's. The loop then closes `chunks` itself.
            if threading.current_thread() is reader:
                self._wait(chunks.aclose)

    def submit(self, uri: str, params: Any = None, **options: Unpack[ContextOptions]) -> SyncChildTask:
        """As `Context.submit`."""
        return SyncChildTask(self._wait(lambda: self._context.submit(uri, params, **options)), self._wait)


C = TypeVar("C", Context, SyncContext)


@overload
def current_context() -> Context | SyncContext: ...
@overload
def current_context(kind: type[C], /) -> C: ...
def current_context(kind: type[Any] = object, /) -> Any:
    """The running skill's context: a `Context` on the server's event loop, and a `SyncContext` on a thread.

    Name the `kind` that you expect to have it checked, and typed. Raises RuntimeError outside a skill.
    """
    found = running_context()
    context = found._context if isinstance(found, SyncContext) else found
    if asyncio._get_running_loop() is context._resources.loop:
        found = context
    elif isinstance(found, Context):
        found = blocking_context(context)
    if not isinstance(found, kind):
        fitting = "Context on the event loop" if found is context else "SyncContext on a thread"
        raise RuntimeError(f"The current context is a {fitting}, and not a {kind.__name__}.")
    return found


def blocking_context(context: Context) -> SyncContext:
    """The context for the current thread, which `current_context` gives there from now on."""
    CURRENT.set(made := SyncContext(context))
    return made


def cannot_answer(question: PendingQuestion) -> Problem:
    return Problem.of(
        "input-required",
        "The skill has a question, and this connection cannot carry an answer. "
        "Call again with `Prefer: respond-async`, or over a two-way connection.",
        question={"text": question.text, "schema": question.reader.schema},
    )


def _mended_choices(answer: Any) -> dict[str, str] | None:
    """A Literal's texts by what callers see of them, if any has a lone surrogate, as a file's name may."""
    given = get_args(answer)
    if get_origin(answer) is not Literal or not all(isinstance(choice, str) for choice in given):
        return None
    choices = {well_formed(choice): choice for choice in given}
    return choices if len(choices) == len(given) and tuple(choices) != given else None


def _needs_task(what: str) -> Problem:
    return Problem.of(
        "input-required",
        f"The skill {what}, which only a task can. Give it task=True, or call with `Prefer: respond-async`.",
    )


def _as_step(name: object, function: object) -> Step:
    if not isinstance(name, str | Step) or not callable(function):
        if inspect.iscoroutine(function):
            function.close()  # or Python's warning that it was never awaited would mislead
        raise TypeError(
            'A step is a name, a function and its arguments, as in step("draft", write, topic). '
            "Pass the function without calling it."
        )
    return name if isinstance(name, Step) else _plain_step(name)


_plain_step = functools.lru_cache(256, typed=True)(Step)

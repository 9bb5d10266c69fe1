"""What a running skill knows about its call, and what it can do beyond returning."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from time import monotonic
from typing import Any, ParamSpec, TypeVar, overload

from agentserve.core import meta as meta_entries
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.handover import Handover
from agentserve.core.ports import Outbound, Question, Step
from agentserve.core.principals import Peer, Principal
from agentserve.core.problems import Problem
from agentserve.core.threads import ThreadPool, portal
from agentserve.core.values import reader_for

T = TypeVar("T")
P = ParamSpec("P")

_NUMBER, _TOTAL, _TEXT = int | float, int | float | None, str | None


class _CallFacts:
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
        return self._call.transport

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
        return self._call.request_id

    @property
    def task_id(self) -> str | None:
        return self._call.task_id

    @property
    def step_key(self) -> str | None:
        """Inside a task's step, a key that is the same on every attempt."""
        return self._call.journal.step_key if self._call.journal else None

    @property
    def trace_id(self) -> str | None:
        return meta_entries.trace_id(self._call.meta)

    @functools.cached_property
    def baggage(self) -> Mapping[str, str]:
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
    """Given to an async skill or dependency that has a parameter of this type."""

    def __init__(
        self,
        call: Call,
        state: Any,
        emit: Emit,
        pool: ThreadPool,
        outbound: Outbound | None,
        encode: Callable[[Any], bytes],
    ) -> None:
        super().__init__(call, state)
        self._emit = emit
        self._pool = pool
        self._outbound = outbound
        self._encode = encode

    async def emit(self, chunk: Any) -> None:
        """Send a chunk of the type that the skill's `chunks=` names, or that it yields."""
        await self._emit(Event("chunk", self._encode(chunk)))

    async def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        if not (isinstance(done, _NUMBER) and isinstance(total, _TOTAL) and isinstance(message, _TEXT)):
            raise TypeError(
                f'Progress is given as in progress(1, 3, "drafted"), not {(done, total, message)!r}.'
            )
        await self._emit(Event.of("progress", {"done": done, "total": total, "message": message}))

    async def confidence(self, value: float) -> None:
        """Tell the caller how sure the skill is of its result, from 0 to 1."""
        if isinstance(value, bool) or not 0 <= value <= 1:
            raise ValueError(f"Confidence is a number from 0 to 1, not {value!r}.")
        event = Event.of("confidence", float(value))
        self._call.reply_meta = {**self._call.reply_meta, "x-confidence": event.data.decode()}
        await self._emit(event)

    @overload
    async def ask(self, text: str, *, timeout: float | None = None) -> str: ...
    @overload
    async def ask(self, text: str, answer: type[T], *, timeout: float | None = None) -> T: ...
    @overload
    async def ask(self, text: str, answer: Any, *, timeout: float | None = None) -> Any: ...
    async def ask(self, text: str, answer: Any = str, *, timeout: float | None = None) -> Any:
        """Wait for the caller's answer, a value of the type `answer`.

        Raises `input-required` if the caller cannot answer, and `timeout` if it does not in time.
        """
        try:
            reader = reader_for(answer)
        except Exception as error:
            raise TypeError(
                f'ask takes the type of the answer, such as bool, Literal["a", "b"] or a model, not {answer!r}.'
            ) from error
        question = Question(text, reader, timeout)
        if self._call.respondent is None:
            raise cannot_answer(question)
        return await self._call.respondent.ask(question)

    @overload
    async def step(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function`. In a task its result is recorded, and a rerun gets that instead."""
        _check_step(name, function)

        async def run() -> Any:
            bound = functools.partial(function, *args, **kwargs)
            value = bound() if inspect.iscoroutinefunction(function) else await self._pool.run(bound)
            return await value if inspect.isawaitable(value) else value

        return await self._record(Step(name, function, args, kwargs, run))

    @overload
    async def call(self, uri: str, params: Any = None, *, returns: type[T], **options: Any) -> T: ...
    @overload
    async def call(self, uri: str, params: Any = None, **options: Any) -> Any: ...
    async def call(self, uri: str, params: Any = None, **options: Any) -> Any:
        """Call another agent within this call's trace and deadline. Takes `Client.call`'s options."""
        with _from_upstream(uri):
            return await self._client().call(self._call, uri, params or {}, **options)

    @overload
    def stream(
        self, uri: str, params: Any = None, *, returns: type[T], **options: Any
    ) -> AsyncGenerator[T, None]: ...
    @overload
    def stream(self, uri: str, params: Any = None, **options: Any) -> AsyncGenerator[Any, None]: ...
    async def stream(self, uri: str, params: Any = None, **options: Any) -> AsyncGenerator[Any, None]:
        """As `call`, yielding the other agent's chunks."""
        with _from_upstream(uri):
            chunks = self._client().stream(self._call, uri, params or {}, **options)
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    async def _record(self, step: Step) -> Any:
        return await (self._call.journal.step(step) if self._call.journal else step.run())

    def _client(self) -> Outbound:
        if self._outbound is None:
            raise RuntimeError("This dispatcher was given no client for calls to other agents.")
        return self._outbound


class SyncContext(_CallFacts):
    """`Context` for a skill or dependency that is not async. Its methods block."""

    def __init__(self, context: Context) -> None:
        super().__init__(context._call, context.state)
        self._context = context
        self._wait: Callable[[Callable[[], Awaitable[Any]]], Any] = portal()

    def emit(self, chunk: Any) -> None:
        self._wait(lambda: self._context.emit(chunk))

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        self._wait(lambda: self._context.progress(done, total, message))

    def confidence(self, value: float) -> None:
        self._wait(lambda: self._context.confidence(value))

    @overload
    def ask(self, text: str, *, timeout: float | None = None) -> str: ...
    @overload
    def ask(self, text: str, answer: type[T], *, timeout: float | None = None) -> T: ...
    @overload
    def ask(self, text: str, answer: Any, *, timeout: float | None = None) -> Any: ...
    def ask(self, text: str, answer: Any = str, *, timeout: float | None = None) -> Any:
        return self._wait(lambda: self._context.ask(text, answer, timeout=timeout))

    @overload
    def step(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _check_step(name, function)
        if inspect.iscoroutinefunction(function):
            return self._wait(lambda: self._context.step(name, function, *args, **kwargs))
        if self._call.journal is None:
            return function(*args, **kwargs)
        handover = Handover(self._call.journal, name, function, args, kwargs)
        if (variables := self._wait(handover.begin)) is not None:
            handover.run_here(variables)
        return self._wait(handover.result)

    @overload
    def call(self, uri: str, params: Any = None, *, returns: type[T], **options: Any) -> T: ...
    @overload
    def call(self, uri: str, params: Any = None, **options: Any) -> Any: ...
    def call(self, uri: str, params: Any = None, **options: Any) -> Any:
        return self._wait(lambda: self._context.call(uri, params, **options))

    @overload
    def stream(self, uri: str, params: Any = None, *, returns: type[T], **options: Any) -> Iterator[T]: ...
    @overload
    def stream(self, uri: str, params: Any = None, **options: Any) -> Iterator[Any]: ...
    def stream(self, uri: str, params: Any = None, **options: Any) -> Iterator[Any]:
        chunks = self._context.stream(uri, params, **options)
        try:
            while (chunk := self._wait(lambda: anext(chunks, self))) is not self:
                yield chunk
        finally:
            self._wait(chunks.aclose)


def cannot_answer(question: Question) -> Problem:
    return Problem.of(
        "input-required",
        "The skill has a question, and this connection cannot carry an answer. "
        "Call again with `Prefer: respond-async`, or over a two-way connection.",
        question={"text": question.text, "schema": question.reader.schema},
    )


def _check_step(name: object, function: object) -> None:
    if not isinstance(name, str) or not callable(function):
        if inspect.iscoroutine(function):
            function.close()  # or Python's warning that it was never awaited would mislead
        raise TypeError(
            'A step is a name, a function and its arguments, as in step("draft", write, topic). '
            "Pass the function without calling it."
        )


@contextlib.contextmanager
def _from_upstream(uri: str) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        problem.upstream = str(uri).partition("?")[0]
        raise

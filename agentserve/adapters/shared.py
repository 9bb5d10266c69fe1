"""What every adapter does in the same way."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import hashlib
import logging
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import CancelledError as FutureCancelled
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from agentserve.core.context import Context, SyncContext, current_context
from agentserve.core.current import CURRENT
from agentserve.core.messages import Part, ToolCall, ToolResult
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.workflow.approvals import Decision
from agentserve.core.workflow.steps import Step

T = TypeVar("T")

log = logging.getLogger("agentserve")

NO_RESULT = "The turn was stopped before this call had a result."  # providers demand one for each call

_LONGEST_ARGUMENTS = 2000
_LONGEST_ID = 256
_CANCEL_CHECK_SECONDS = 0.1
_IN_TOOL = contextvars.ContextVar("whether a tool is running", default=False)


@contextlib.contextmanager
def running_tool() -> Iterator[None]:
    token = _IN_TOOL.set(True)
    try:
        yield
    finally:
        _IN_TOOL.reset(token)


def in_tool() -> bool:
    """An agent that a tool runs emits nothing, whichever framework each is of."""
    return _IN_TOOL.get()


async def approval_of(ctx: Context, call: ToolCall, turn: object) -> Decision:
    """A rerun finds the answer by the whole call and `turn`, its place in a run, since some models repeat their ids.

    `turn` is None where the call's own step asked for approval, as its record will do again.
    """
    arguments = jsontext.dumps(call.arguments).decode()
    shown = arguments if len(arguments) <= _LONGEST_ARGUMENTS else f"{arguments[:_LONGEST_ARGUMENTS]}..."
    return await ctx.approval(f"Run {call.name} with {shown}?", key=_key(call, turn), tool_call=call)


def asked_before(call: ToolCall, turn: object) -> bool:
    """If so, the call needs `approval_of` even though a deploy has since let its tool run without."""
    workflow = current_context()._call.workflow
    return workflow is not None and workflow.asked_before(call.id, _key(call, turn))


def _key(call: ToolCall, turn: object) -> object:
    return [call.name, jsontext.dumps(call.arguments).decode(), turn]


def denial(decision: Decision) -> str:
    """What the model is told."""
    return "The user did not approve this call." + (f" They said: {decision.note}" if decision.note else "")


def fitted_call_id(native: str) -> str:
    """A part's id for a provider's, which may be longer than a part allows: some put a signature in it."""
    return (
        native if len(native) <= _LONGEST_ID else hashlib.sha256(native.encode(errors="replace")).hexdigest()
    )


def results_by_call(parts: Sequence[Part]) -> defaultdict[str, deque[ToolResult]]:
    """Some models repeat their ids."""
    results: defaultdict[str, deque[ToolResult]] = defaultdict(deque)
    for part in parts:
        if isinstance(part, ToolResult):
            results[part.call].append(part)
    return results


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """For a framework that takes only an object."""
    return call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}


def provider_failure(ctx: Context, error: BaseException, status: int | None) -> Problem:
    """For a chat's caller. A provider's own words stay in the log, as they may quote a key or a prompt."""
    log.warning("The model's provider failed (request %s): %r", ctx.request_id, error)
    how = f"answered {status}" if status else "could not be reached, or broke off"
    detail = f"The model's provider {how}. The server's log has the cause under request {ctx.request_id}."
    return Problem.of("bad-gateway", detail, request_id=ctx.request_id, upstream={"status": status})


def in_skill() -> bool:
    return CURRENT.get(None) is not None


def wait_on_server_loop(ctx: SyncContext, work: Callable[[Context], Awaitable[T]]) -> T:
    """For a framework's sync API."""
    return ctx._wait(lambda: work(ctx._context))


async def on_server_loop(work: Callable[[Context], Awaitable[T]]) -> T:
    """From any event loop, such as the one that a framework starts on a sync skill's thread."""
    if isinstance(ctx := current_context(), Context):
        return await work(ctx)
    return await _on_thread(lambda: wait_on_server_loop(ctx, work))


async def emit(chunk: str | Part) -> None:
    """From any event loop. It blocks any but the server's, which keeps the chunks in order."""
    if isinstance(ctx := current_context(), Context):
        await ctx.emit(chunk)
    else:
        ctx.emit(chunk)


async def step(options: Step, body: Callable[[], Awaitable[T]]) -> T:
    """From any event loop. `body` stays on that loop, to which the framework's clients are bound."""
    ctx, loop = current_context(), asyncio.get_running_loop()
    started: list[Future[T]] = []

    async def here() -> T:
        return await body()

    def from_thread() -> T:
        """No cancel comes to a loop that is not the server's, so this passes it on."""
        cleans_up = ctx.cancelled
        started.append(task := asyncio.run_coroutine_threadsafe(here(), loop))
        while not task.done() and (cleans_up or not ctx.cancelled):
            with contextlib.suppress(TimeoutError, FutureCancelled):
                task.exception(_CANCEL_CHECK_SECONDS)
        if task.cancel():
            raise asyncio.CancelledError
        return task.result()

    if isinstance(ctx, Context):
        return await ctx.step(options, here)
    try:
        return await _on_thread(lambda: ctx.step(options, from_thread))
    finally:
        for task in started:
            task.cancel()


async def _on_thread(function: Callable[[], T]) -> T:
    """A thread of its own, since steps nest and a pool could fill with those that wait for inner ones."""
    pool = ThreadPoolExecutor(1)
    job = pool.submit(contextvars.copy_context().run, function)
    pool.shutdown(wait=False)
    return await asyncio.wrap_future(job)

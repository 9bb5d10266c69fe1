"""What every adapter says to a caller in the same way."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeVar

from agentserve.core.context import CURRENT, Context, SyncContext, current_context
from agentserve.core.messages import ToolCall
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.workflow.approvals import Decision

T = TypeVar("T")

log = logging.getLogger("agentserve")

_LONGEST_ARGUMENTS = 2000

# An agent that a tool runs emits nothing, whichever framework each is of.
IN_TOOL = ContextVar("whether a tool is running", default=False)


async def approval_of(ctx: Context, call: ToolCall) -> Decision:
    """A rerun finds the answer by the call's id, name and arguments, since some models repeat their ids."""
    arguments = jsontext.dumps(call.arguments).decode()
    shown = arguments if len(arguments) <= _LONGEST_ARGUMENTS else f"{arguments[:_LONGEST_ARGUMENTS]}..."
    return await ctx.approval(f"Run {call.name} with {shown}?", key=[call.name, arguments], tool_call=call)


def denial(decision: Decision) -> str:
    """What the model is told."""
    return "The user did not approve this call." + (f" They said: {decision.note}" if decision.note else "")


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
    return await asyncio.to_thread(lambda: wait_on_server_loop(current_context(SyncContext), work))

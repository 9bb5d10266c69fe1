"""A call's outputs as one value, or as a stream of chunks."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from agentserve.client.calls import payloads
from agentserve.client.calls.invocation import Invocation
from agentserve.client.messages import Update
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext

_MOST_GATHERED = 4  # times max_message


async def gather(call: Invocation, outputs: AsyncGenerator[Update, None], returns: Any) -> Any:
    """The result; for a skill that yields, the list of its chunks."""
    chunks: list[Any] = []
    result, size = None, 0
    try:
        async for kind, data, _ in outputs:
            if kind == "result":
                result = data
                await call.notify(call.options.get("on_result"), data)
            elif kind == "restarted":
                chunks, size = [], 0
                await call.notify(call.options.get("on_restart"))
            elif call.emits:
                continue  # its result is whole, whatever became of its chunks
            elif kind == "chunk":
                chunks.append(data)
                size += len(jsontext.dumps(data))
                if size > _MOST_GATHERED * call.limit:
                    raise Problem.of("too-large", "The stream is too long to gather. Read it with stream().")
            else:
                raise _truncated(call)
    finally:
        await outputs.aclose()
    yields = result is None and not call.emits and (chunks or call.streams)
    return payloads.parse(chunks if yields else result, returns)


async def each(
    call: Invocation, outputs: AsyncGenerator[Update, None], returns: Any
) -> AsyncGenerator[Any, None]:
    """Each chunk; for a skill that does not stream, its result."""
    started = streamed = False  # in this attempt; in any
    try:
        async for kind, data, _ in outputs:
            if kind == "chunk":
                started = streamed = True
                yield payloads.parse(data, returns, "A chunk")
            elif kind == "result":
                await call.notify(call.options.get("on_result"), data)
                emits = streamed if call.emits is None else call.emits
                if data is not None and not emits:
                    yield payloads.parse(data, returns, "A chunk")
            elif kind == "restarted" and started:
                if call.options.get("on_restart") is None:
                    detail = "The task restarted, so the chunks so far are void. Pass on_restart= to go on."
                    raise Problem(409, detail, code="restarted", task=call.task)
                started = False
                await call.notify(call.options["on_restart"])
            elif kind == "truncated":
                raise _truncated(call)
    finally:
        await outputs.aclose()


def _truncated(call: Invocation) -> Problem:
    detail = "The task made more chunks than its server keeps, so the rest cannot be read."
    return Problem.of("too-large", detail, task=call.task)

"""The adapter for pydantic-ai."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import pydantic_ai
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import BaseDurabilityCapability

from agentserve.adapters import files, shared
from agentserve.adapters.pydantic_ai import messages
from agentserve.adapters.pydantic_ai.engine import Durability
from agentserve.core.context import Context, current_context
from agentserve.core.conversation import Conversation
from agentserve.core.messages import Message
from agentserve.core.problems import DefinitionError, Problem
from agentserve.core.values.attachments import File
from agentserve.core.workflow.steps import Step


class DurableAgent(WrapperAgent[Any, Any]):
    """Every way to run an agent goes through `iter`, which adds the engine to that run alone."""

    def __init__(self, agent: AbstractAgent[Any, Any], emit: bool) -> None:
        super().__init__(agent)
        self._emit = emit
        self._name = agent.name or "agent"  # the framework would name it after a variable, on its first run

    @property
    def name(self) -> str | None:
        return self._name

    @name.setter
    def name(self, value: str | None) -> None:
        self._name = value or "agent"

    @asynccontextmanager
    async def iter(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        if shared.in_skill():
            # Concurrent runs begin in a fixed order, but may reach their models in any.
            run = await shared.step(Step(f"start {self._name}", key="run"), _step_key)
            speaker = messages.Speaker(run, _is_text(options.get("output_type") or self.output_type))
            added = _capabilities(run, speaker if self._emit and not shared.in_tool() else None)
            options["capabilities"] = [*(options.get("capabilities") or ()), *added]
        options["infer_name"] = False
        async with self.wrapped.iter(*args, **options) as running:
            yield running

    def run_sync(self, *args: Any, **options: Any) -> Any:
        if not shared.in_skill() or isinstance(ctx := current_context(), Context):
            return super().run_sync(*args, **options)
        # There a cancel reaches it, and the provider's connections stay with one event loop.
        return shared.wait_on_server_loop(ctx, lambda _: self.run(*args, **options))


def durable(agent: AbstractAgent[Any, Any], emit: bool) -> DurableAgent:
    if engine := BaseDurabilityCapability.from_agent(agent):
        raise DefinitionError(
            f"This agent already runs on {engine.engine_name}, and a run has one durable engine. "
            f"Remove {type(engine).__name__} from its capabilities."
        )
    return DurableAgent(agent.wrapped if isinstance(agent, DurableAgent) else agent, emit)


def result_type(agent: AbstractAgent[Any, Any]) -> Any:
    return _type_of(agent.output_type)


def description(agent: AbstractAgent[Any, Any]) -> str | None:
    return agent.description


async def reply(
    agent: DurableAgent, talk: Conversation, message: Message, context: Any, max_file_bytes: int
) -> Any:
    ctx, speaker = current_context(Context), messages.Speaker("", _is_text(agent.output_type))
    *history, message = await files.inlined(talk.messages, message, max_file_bytes, messages.shows_files)
    prompt, earlier = messages.prompt_of(message), messages.history_of(history)
    # The framework adds its system prompt only to an empty history.
    if earlier and (
        system := await agent.system_prompt_parts(deps=context, prompt=prompt, message_history=earlier)
    ):
        earlier.insert(0, pydantic_ai.ModelRequest(system))
    try:
        result = await agent.wrapped.run(
            prompt,
            message_history=earlier,
            deps=context,
            infer_name=False,
            capabilities=_capabilities("", speaker, in_chat=True),
        )
    except (pydantic_ai.ModelAPIError, pydantic_ai.FallbackExceptionGroup) as error:
        last = error.exceptions[-1] if isinstance(error, ExceptionGroup) else error
        # For an error in mid-stream, the framework makes up a status.
        status = None if getattr(last, "in_stream", False) else getattr(last, "status_code", None)
        raise shared.provider_failure(ctx, error, status) from error
    await ctx.emit(messages.transcript_of(result.new_messages(), speaker.results))
    output = result.output
    return messages.file_of(output) if isinstance(output, pydantic_ai.BinaryContent) else output


def _capabilities(
    run: str, speaker: messages.Speaker | None, in_chat: bool = False
) -> list[AbstractCapability[Any]]:
    engine = Durability(run, speaker.handle if speaker else None)
    return [_Approvals(run, engine, in_chat), engine]


class _Approvals(AbstractCapability[Any]):
    """Asks the caller. With `HandleDeferredToolCalls`, the framework would build a schema in every run."""

    def __init__(self, run: str, engine: Durability, in_chat: bool) -> None:
        self._run, self._called, self._in_chat = run, engine.called, in_chat

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if self._in_chat:
            _refuse_external(requests)
        results = DeferredToolResults()
        for part in requests.approvals:
            turn = None if (ctx.run_step, part.tool_call_id) in self._called else [self._run, ctx.run_step]
            ask = functools.partial(shared.approval_of, call=messages.call_of(part), turn=turn)
            decision = await shared.on_server_loop(ask)
            results.approvals[part.tool_call_id] = bool(decision) or pydantic_ai.ToolDenied(
                shared.denial(decision)
            )
        return results if results.approvals else None


def _refuse_external(requests: DeferredToolRequests) -> None:
    if names := ", ".join(sorted({call.tool_name for call in requests.calls})):
        raise Problem(
            501,
            f"The agent left {names} for its caller to run, which a chat cannot do. Have the tool wait with "
            "current_context().ask or wait_for, or give the agent a HandleDeferredToolCalls capability.",
        )


async def _step_key() -> str:
    return current_context().step_key or ""


def _is_text(output: Any) -> bool:
    """Otherwise any text may be the output's JSON, and would also take the output's place in the reply."""
    return all(choice in (str, NoneType) for choice in _choices(output))


def _choices(output: Any) -> Iterator[Any]:
    if isinstance(output, list | tuple) or get_origin(output) in (Union, UnionType):
        for each in get_args(output) or output:
            yield from _choices(each)
    elif output is not DeferredToolRequests:
        yield NoneType if output is None else output


def _type_of(output: Any) -> Any:
    types = []
    for choice in _choices(output):
        match choice:
            case (
                pydantic_ai.ToolOutput(output=inner)
                | pydantic_ai.NativeOutput(outputs=inner)
                | pydantic_ai.PromptedOutput(outputs=inner)
                | pydantic_ai.TextOutput(output_function=inner)
            ):
                types.append(_type_of(inner))
            case _ if inspect.isroutine(choice):
                types.append(_type_of(get_type_hints(choice, include_extras=True).get("return", Any)))
            case _:
                types.append(File if choice is pydantic_ai.BinaryImage else choice)
    return functools.reduce(operator.or_, types)

"""Tools whose calls are steps, and whose approvals are asked of the skill's caller."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import agents
from agents import FunctionTool, Tool, ToolGuardrailFunctionOutput, ToolInputGuardrail
from agents.tool_context import ToolContext
from pydantic_core import to_json

from agentserve.adapters.openai_agents import internals, messages
from agentserve.adapters.openai_agents.run import Run
from agentserve.adapters.shared import fitted_call_id, running_tool
from agentserve.core.problems import Problem


class ToolFailed(Exception):
    """Its cause is an exception that the SDK would tell the model of. Steps' records name this class."""


class _RunProblem(Problem, agents.AgentsException):
    """The SDK would wrap any other exception in a UserError, and so hide it from the caller."""


def durable_tool(tool: Tool, run: Run) -> Tool:
    if isinstance(tool, FunctionTool):
        return _function_tool(tool, run)

    async def decide(item: Any) -> Any:
        refusal = await run.refusal_of(
            messages.call_of(item if isinstance(item, dict) else item.model_dump())
        )
        return {"approve": True} if refusal is None else {"approve": False, "reason": refusal}

    def step(function: Callable[..., Any], call_id: Callable[..., Any]) -> Any:
        async def perform(*args: Any) -> Any:
            key = call_id(*args)
            id = key[0] if isinstance(key, list) else key
            if run.asked_before(id) and (refusal := await run.refusal_of(run.calls[id])):
                raise PermissionError(refusal)  # which the SDK tells the model
            return await _step(run, tool.name, key, functools.partial(function, *args))

        return perform

    made: Any = copy.copy(tool)
    if isinstance(tool, agents.HostedMCPTool):
        made.on_approval_request = tool.on_approval_request or (lambda request: decide(request.data))
    elif isinstance(tool, agents.ShellTool | agents.LocalShellTool) and tool.executor:
        made.executor = step(tool.executor, lambda request: request.data.call_id)
    elif isinstance(tool, agents.CustomTool):
        made.on_invoke_tool = step(tool.on_invoke_tool, lambda context, _: context.tool_call_id)
    elif isinstance(tool, agents.ApplyPatchTool):
        names = ("create_file", "update_file", "delete_file")
        edits = {
            name: step(getattr(tool.editor, name), lambda edit: [edit.call_id, edit.path]) for name in names
        }
        made.editor = SimpleNamespace(**edits)
    else:
        return tool
    if getattr(tool, "needs_approval", False) and made.on_approval is None:
        made.on_approval = lambda _, approval: decide(approval.raw_item)
    return made  # type: ignore[no-any-return]


def _function_tool(tool: FunctionTool, run: Run) -> FunctionTool:
    # Its exception is recorded as one, and turned into the model's text afterwards, on each rerun alike.
    inner = internals.with_error_function(tool, lambda _, error: _failure(error))
    guarded = tool.needs_approval is not False or bool(tool.tool_input_guardrails)

    async def call(context: ToolContext[Any], arguments: str) -> Any:
        try:
            value = await inner.on_invoke_tool(context, arguments)
        except asyncio.CancelledError as error:
            if run.ctx.cancelled or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            value = _failure(error)  # the tool's own
        if isinstance(value, ToolFailed):
            raise value
        try:
            to_json(value, bytes_mode="base64")
        except ValueError:
            return str(value)  # no record can hold it, and this is all that the model would see
        return value

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        call_id = context.tool_call_id
        run.statuses[fitted_call_id(call_id)] = "failed"  # as it stays after a timeout too
        try:
            value = await _step(run, tool.name, [call_id, arguments], lambda: call(context, arguments))
        except ToolFailed as failure:
            error = failure.__cause__ or failure
            if (message := await internals.error_message(tool, context, error)) is None:
                raise _passing(error) from error.__cause__
            return message
        run.statuses[fitted_call_id(call_id)] = "succeeded"
        return value

    async def approve(data: Any) -> ToolGuardrailFunctionOutput:
        context = data.context
        # Unless the tool's own guardrails let it run too.
        run.statuses[fitted_call_id(context.tool_call_id)] = "denied"
        if run.asked_before(context.tool_call_id) or (
            guarded and await internals.needs_approval(tool, context)
        ):
            try:
                refusal = await run.refusal_of(messages.call_of(context.tool_call.model_dump()))
            except Problem as problem:
                raise _passing(problem) from None
            if refusal is not None:
                await run.finish(messages.output_item(context.tool_call_id, refusal))
                return ToolGuardrailFunctionOutput.reject_content(refusal)
        return ToolGuardrailFunctionOutput.allow()

    async def finish(data: Any) -> Any:
        """Only here has the result passed the tool's output guardrails."""
        await run.finish(data.raw_item, data.output)
        return await _outcome(tool.custom_data_extractor(data)) if tool.custom_data_extractor else None

    # With an error function, the SDK would make a result of the CancelledError that parks or stops the task.
    made = internals.with_error_function(tool, None)
    made.on_invoke_tool, made.custom_data_extractor = invoke, finish
    made.needs_approval = False
    made.tool_input_guardrails = [
        ToolInputGuardrail(approve, "approval"),
        *(tool.tool_input_guardrails or ()),
    ]
    return made


async def _step(run: Run, name: str, key: Any, function: Callable[[], Any]) -> Any:
    async def body() -> Any:
        with running_tool():
            return await _outcome(function())

    return await run.step(name, key, body)


async def _outcome(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _failure(error: BaseException) -> ToolFailed:
    failure = ToolFailed(f"{type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure


def _passing(error: BaseException) -> BaseException:
    if not isinstance(error, Problem):
        return error
    made = _RunProblem(error.status)
    vars(made).update(vars(error))
    return made

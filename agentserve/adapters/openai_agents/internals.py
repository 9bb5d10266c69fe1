"""All that is needed of the SDK and is not in its public interface. The extra is capped at one minor version."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from agents import Agent, FunctionTool, Handoff, Model, ModelSettings, RunConfig, Tool
from agents.models import get_default_model_settings
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval


def run_config() -> RunConfig | None:
    """That of the run which awaits the caller. The SDK shows it to tools, but to no agent or model."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_prepare_turn" and frame.f_globals["__name__"].startswith("agents."):
            config: RunConfig = frame.f_locals["run_config"]
            return config
        frame = frame.f_back
    return None


async def needs_approval(tool: FunctionTool, context: ToolContext[Any]) -> bool:
    """By the SDK's rule, which also asks when validation would change the arguments that a policy has seen."""
    found = await evaluate_function_tool_approval(tool, context, context.tool_arguments, context.tool_call_id)
    return found.outcome != "invoke"


def with_error_function(tool: FunctionTool, function: Callable[..., Any] | None) -> FunctionTool:
    return copy.copy(set_function_tool_failure_error_function(copy.copy(tool), function))


async def error_message(tool: FunctionTool, context: ToolContext[Any], error: BaseException) -> str | None:
    """What the model is told of a tool's exception. None if it is to end the run."""
    return await maybe_invoke_function_tool_failure_error_function(
        function_tool=tool, context=context, error=error
    )


def target_of(handoff: Handoff[Any, Any]) -> Any:
    """None for one that `agents.handoff` did not make."""
    return handoff._agent_ref and handoff._agent_ref()


def with_target(handoff: Handoff[Any, Any], target: Agent[Any] | None) -> Handoff[Any, Any]:
    made = copy.copy(handoff)
    made._agent_ref = weakref.ref(target) if target else None
    return made


def with_sub_agent(tool: Tool, change: Callable[[Agent[Any]], Agent[Any]]) -> Tool:
    """For a tool from `as_tool`, a copy that runs the changed agent. Only a closure holds that and the options."""
    if not isinstance(tool, FunctionTool) or tool._agent_instance is None:
        return tool
    made: Any = copy.copy(tool)
    if (run := getattr(made.on_invoke_tool, "_invoke_tool_impl", None)) is None:
        return tool
    made._agent_instance = change(tool._agent_instance)
    cells = dict(zip(run.__code__.co_freevars, run.__closure__, strict=True))
    cells["self"] = CellType(made._agent_instance)
    made.on_invoke_tool._invoke_tool_impl = FunctionType(
        run.__code__, run.__globals__, closure=(*cells.values(),)
    )
    return made  # type: ignore[no-any-return]


def with_defaults(
    settings: ModelSettings, agent: Agent[Any], name: str | None, model: Model, request: dict[str, Any]
) -> ModelSettings:
    """The SDK gives a named model settings of its own, which it cannot do behind a wrapper."""
    if not agent._uses_implicit_model_settings():
        return settings
    usual = model.get_default_model_settings() or get_default_model_settings(name)
    implicit = {field for field in ("reasoning", "verbosity") if getattr(settings, field) is None}
    has_tools = bool(request["tools"] or request["handoffs"])
    return model._get_request_settings(
        usual.resolve(settings), prompt=request["prompt"], has_tools=has_tools, implicit_fields=implicit
    )

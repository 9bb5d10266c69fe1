"""A durable execution engine, in pydantic-ai's terms, whose units are steps."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_ai import AbstractToolset, ApprovalRequired, ModelResponse, RunContext, UserError
from pydantic_ai import durable_exec as units
from pydantic_ai.agent import AbstractAgent, EventStreamHandler, WrapperAgent
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import DynamicToolset

from agentserve.adapters.pydantic_ai.messages import call_of
from agentserve.adapters.shared import asked_before, in_skill, running_tool, step
from agentserve.core.context import current_context
from agentserve.core.workflow.steps import Step

_UNNAMED = "agentserve-unnamed"


class Durability(units.BaseDurabilityCapability[Any]):
    """`run` tells the steps of one run from those of others in the same task."""

    engine_spec = units.DurabilityEngineSpec(
        engine_name="agentserve",
        durable_unit_noun="step",
        durable_container_noun="skill",
        codec=units.JSON_CODEC,
    )

    def __init__(self, run: str = "", handler: EventStreamHandler[Any] | None = None) -> None:
        super().__init__(name="agent", event_stream_handler=handler)
        self._run = run
        self.called: set[tuple[int, str | None]] = set()  # tool calls that became steps, by turn and id

    @property
    def in_durable_context(self) -> bool:
        return in_skill()

    def get_durable_operation_backend(self) -> _Backend:
        return _Backend(self._run, self.called)

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> Any:
        return super().for_agent(_Binding(agent))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        # Steps run in this process and are known by their call. So toolsets are bound as a run finds them,
        # which takes in those of `run(toolsets=)` and `override`, and their ids need not be unique.
        return toolset.visit_and_replace(self._recorded)

    async def wrap_tool_execute(self, ctx: RunContext[Any], **call: Any) -> Any:
        if not ctx.tool_call_approved and asked_before(call_of(call["call"]), [self._run, ctx.run_step]):
            raise ApprovalRequired
        with running_tool():
            return await super().wrap_tool_execute(ctx, **call)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        self._accept(request_context)
        return await super().wrap_model_request(ctx, request_context=request_context, handler=handler)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await super().before_model_request(ctx, self._accept(request_context))

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await super().prepare_model_request(ctx, self._accept(request_context))

    def _accept(self, request: ModelRequestContext) -> ModelRequestContext:
        """Any model will do, such as one given to `run`, since none is sent to another process."""
        self.register_model(f"model-{id(request.model)}", request.model)
        return request

    def _recorded(self, leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
        # The framework records only its own kinds of toolset, and only with an id. Others go inside such a one.
        try:
            wrapped = self._bound(leaf)
            if wrapped is not leaf or type(leaf).__module__.startswith("pydantic_ai."):
                return wrapped
        except UserError:
            pass
        return self._bound(DynamicToolset(lambda _: leaf, per_run_step=False, id=_UNNAMED))

    def _bound(self, leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
        assert self.agent is not None
        engine: Any = super().for_agent(_Binding(self.agent, [leaf]))
        if not isinstance(engine, Durability):  # it comes last, after any helpers
            engine = engine.capabilities[-1]
        return super(Durability, engine).get_wrapper_toolset(leaf) or leaf


class _Binding(WrapperAgent[Any, Any]):
    """An agent as the engine is shown it."""

    def __init__(self, agent: AbstractAgent[Any, Any], toolsets: Sequence[AbstractToolset[Any]] = ()) -> None:
        super().__init__(agent)
        self._toolsets = toolsets

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return self._toolsets

    @property
    def model(self) -> Any:
        return self.wrapped.model or "given to the run"


class _Backend(units.JournalCallableOperationBackend[Any]):
    def __init__(self, run: str, called: set[tuple[int, str | None]]) -> None:
        config = units.RoleBasedOperationConfig[Any](model={}, event={}, capability={}, tool={})
        super().__init__(agent_name="agent", config=config)
        self._run, self._called = run, called

    async def execute(
        self,
        *,
        operation_id: units.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: Any,
    ) -> object:
        run = next((each for each in cache_key if isinstance(each, RunContext)), None)
        key: list[object] = [self._run, run and run.run_step, run and run.tool_call_id]
        match operation_id:
            case units.EventStreamHandlerId():  # so that a rerun sends the tools' calls and results too
                return await body()
            case units.ModelRequestId():
                return await step(Step("model", key=key), lambda: _counted(body))
            case units.ModelCompactMessagesId():
                return await step(Step("compact messages", key=key), lambda: _counted(body))
            case units.ToolsetCallToolId():
                name = str(cache_key[0])
                if run is not None:
                    self._called.add((run.run_step, run.tool_call_id))
            case units.ToolsetValidateToolArgumentsId():
                name = f"validate {cache_key[0]}"
            case units.ToolsetGetToolsId(toolset_id=toolset):
                if toolset == _UNNAMED:  # after a deploy, the record might be another toolset's
                    return await body()
                name = f"list tools of {toolset}"
            case _:
                name = name.removeprefix("agent__")
        return await step(Step(name, key=key), body)


async def _counted(request: Callable[[], Awaitable[Any]]) -> object:
    outcome = await request()
    response: ModelResponse = units.JSON_CODEC.load(ModelResponse, outcome.get("response", outcome))
    usage = response.usage
    current_context().usage(
        model=response.model_name,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens or None,
        reasoning_tokens=usage.output_reasoning_tokens or None,
        cost=usage.cost,
    )
    return outcome

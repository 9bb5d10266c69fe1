"""A model whose calls are steps."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from agents import Agent, Model, ModelBehaviorError, ModelResponse, MultiProvider, Usage

from agentserve.adapters.openai_agents import internals, messages
from agentserve.adapters.openai_agents.run import Run

_REQUEST = inspect.signature(Model.get_response)
_FAILURES = ("response.failed", "response.incomplete", "response.error", "error")
_REASONING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class ResponseFailed(ModelBehaviorError):
    """The provider gave up on a response. Steps' records name this class."""


class DurableModel(Model):
    def __init__(self, chosen: str | Model | None, agent: Agent[Any]) -> None:
        self.chosen: str | Model | None = chosen.chosen if isinstance(chosen, DurableModel) else chosen
        self._agent = agent

    def __getattr__(self, name: str) -> Any:
        """The SDK looks for some of a model's abilities in this way."""
        if name.startswith("__") or "chosen" not in vars(self):
            raise AttributeError(name)
        return getattr(self._resolve(MultiProvider()), name)

    def get_retry_advice(self, request: Any) -> Any:
        return self._resolve(MultiProvider()).get_retry_advice(request)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        request, run = _request(args, kwargs), Run.current()

        async def call() -> ModelResponse:
            if run and run.emits:  # for the tokens to be live
                return _response_of(await self._stream(request, run, lambda event: None))
            async with self._opened(request) as (model, prepared):
                response = await model.get_response(**prepared)
            if run:
                _report(run, model, None, response.usage)
            return response

        if run is None:
            return await call()
        await run.finish_from(request["input"])
        response = await run.step("model", self._key(run), call)
        run.expect(response.to_input_items())
        return response

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        request = _request(args, kwargs)
        if (run := Run.current()) is None:
            async with self._opened(request) as (model, prepared):
                async for event in model.stream_response(**prepared):
                    yield event
            return
        live: asyncio.Queue[Any] = asyncio.Queue()
        seen: list[Any] = []

        def forward(event: Any) -> None:
            seen.append(event)
            live.put_nowait(event)

        async def call() -> list[Any]:
            """All events are recorded, since the skill may make chunks of them."""
            end = await self._stream(request, run, forward)
            return [*seen, end]

        await run.finish_from(request["input"])
        step = asyncio.create_task(run.step("model", self._key(run), call))
        step.add_done_callback(lambda _: live.put_nowait(None))
        try:
            while (event := await live.get()) is not None:
                yield event
            events = step.result()
        finally:
            step.cancel()
            await asyncio.gather(step, return_exceptions=True)
        run.expect(_response_of(events[-1]).to_input_items())
        for event in events[len(seen) :]:
            yield event

    async def _stream(self, request: dict[str, Any], run: Run, on_event: Callable[[Any], object]) -> Any:
        """Returns the event that completes the response, which `on_event` is not given."""
        settings, schema = request["model_settings"], request["output_schema"]
        if settings.include_usage is None:  # the SDK asks only OpenAI's own servers for it
            request = request | {"model_settings": dataclasses.replace(settings, include_usage=True)}
        chunks = messages.Chunks(speaks=schema is None or schema.is_plain_text())
        end: Any = None
        done: list[Any] = []
        async with self._opened(request) as (model, prepared):
            stream: Any = model.stream_response(**prepared)
            async with contextlib.aclosing(stream) if hasattr(stream, "aclose") else contextlib.nullcontext():
                async for event in stream:
                    if event.type in _FAILURES:
                        end = event
                        break
                    if event.type == "response.completed":
                        end = event
                        continue
                    on_event(event)
                    if event.type == "response.output_text.delta":
                        await run.emit(*chunks.text(event.delta))
                    elif event.type in _REASONING:
                        await run.emit(*chunks.reasoning(event.delta, getattr(event, "summary_index", 0)))
                    elif event.type == "response.output_item.done":
                        done.append(event.item)
                        await run.emit(*chunks.hosted(event.item.model_dump(exclude_unset=True)))
        if (response := getattr(end, "response", None)) is not None:
            response.output = response.output or done
            _report(run, model, response.model, response.usage)
        if end is None or end.type in _FAILURES:
            why = getattr(response, "error", None) or getattr(response, "incomplete_details", None) or end
            raise ResponseFailed(f"The model's stream ended without a complete response: {why}")
        await run.emit(*chunks.rest(_response_of(end).to_input_items()))
        return end

    def _key(self, run: Run) -> str | None:
        """Names tell silent runs apart, such as a guardrail's. The run that speaks needs none, so may be renamed."""
        return None if run.emits else self._agent.name

    def _resolve(self, default: MultiProvider) -> Model:
        if isinstance(self.chosen, Model):
            return self.chosen
        run = Run.current()
        return ((run and run.provider) or default).get_model(self.chosen)

    @contextlib.asynccontextmanager
    async def _opened(self, request: dict[str, Any]) -> AsyncIterator[tuple[Model, dict[str, Any]]]:
        async with contextlib.aclosing(MultiProvider()) as default:
            model, settings = self._resolve(default), request["model_settings"]
            if not isinstance(self.chosen, Model):
                settings = internals.with_defaults(settings, self._agent, self.chosen, model, request)
            yield model, request | {"model_settings": settings}


def _request(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(list(_REQUEST.bind(None, *args, **kwargs).arguments.items())[1:])


def _response_of(completed: Any) -> ModelResponse:
    response = completed.response
    names = ("input_tokens", "input_tokens_details", "output_tokens", "output_tokens_details", "total_tokens")
    counts = {name: count for name in names if (count := getattr(response.usage, name, None))}
    request_id = getattr(response, "_request_id", None)
    return ModelResponse(response.output, Usage(requests=1, **counts), response.id, request_id)


def _report(run: Run, model: Model, answered_as: str | None, usage: Any) -> None:
    name = getattr(model, "model", None) or answered_as
    if usage is not None:
        run.ctx.usage(
            model=name if isinstance(name, str) else None,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cached_tokens=getattr(usage.input_tokens_details, "cached_tokens", None),
            reasoning_tokens=getattr(usage.output_tokens_details, "reasoning_tokens", None),
        )

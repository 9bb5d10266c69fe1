"""One call of a graph: its threads, its pauses, and the questions that those become."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
import typing
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from jsonschema import Draft202012Validator, SchemaError
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import NodeCancelledError
from langgraph.types import Command
from pydantic import AfterValidator, WithJsonSchema
from pydantic_core import to_json
from referencing import Registry
from referencing.exceptions import Unresolvable

from agentserve.adapters import shared
from agentserve.adapters.langgraph.nodes import (
    PLACE,
    TOOL_TASK,
    Place,
    Run,
    converts_messages,
    digest,
    done,
    ids_from,
    step,
)
from agentserve.adapters.langgraph.threads import Scratch, callers_thread, checkpoint_of
from agentserve.adapters.langgraph.updates import as_message, ids_of, messages_in, with_messages
from agentserve.core.context import Context, SyncContext
from agentserve.core.messages import ToolCall

_INTERRUPT = "__interrupt__"
_PREVIOUS = "__previous__"  # what an `@entrypoint` saved
_ANSWERS = {"string": str, "boolean": bool, "integer": int, "number": float, "object": dict, "array": list}


class GraphCall:
    """One call of a graph, through all its interrupts. A chat gives the `values` to start from, and a `key`."""

    def __init__(
        self,
        graph: Any,
        ctx: Context | SyncContext,
        config: RunnableConfig | None,
        values: dict[str, Any] | None = None,
        key: str | None = None,
    ) -> None:
        self.values = values or {}
        self.place = Place(Run(key or ""), key or "", graph.emits and not shared.in_tool())
        self._graph, self._ctx, self._config = graph, ctx, config or {}
        self._conf = (graph.config or {}).get("configurable", {}) | self._config.get("configurable", {})
        self._asked: set[int] = set()  # the numbers of the run's tool calls that were put up for approval

    async def stream(self, input: Any, options: dict[str, Any]) -> AsyncGenerator[Any, None]:
        graph, ctx = self._graph, self._ctx
        ambient, given = ensure_config()["configurable"], self._config.get("configurable", {})
        inherited = given if "thread_id" in given else ambient | given  # as LangGraph has it
        around = inherited.get(PLACE)
        if inherited.get("checkpoint_ns"):  # a subgraph, whose parent has the checkpoints and the interrupts
            if around is None:
                await self._start(False)
            chunks = self._leg(graph, input, {PLACE: around or self.place}, options)
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
            return
        own = not self.place.key and isinstance(graph.checkpointer, BaseCheckpointSaver)
        if own and "thread_id" not in self._conf:
            raise ValueError('A graph with a checkpointer needs {"configurable": {"thread_id": ...}}.')
        base = None if self.place.key else await self._start(own)
        if base is not None:
            self.values = await self._values(graph, self._own(base))
        saver, thread = Scratch(), str(self._conf.get("thread_id", "run"))
        running = graph.copy({"checkpointer": saver})
        config: RunnableConfig = {"configurable": {"thread_id": thread}}
        if self.values:
            saver.put(*checkpoint_of(self.values, saver, config, {}))
        if converts_messages(graph):
            ids = ids_from(self.place.key)
            input = with_messages(input, lambda each: as_message(each, ids))
        self.place.run.known |= ids_of([*messages_in(self.values), *messages_in(input)])
        conf = {"thread_id": thread, "checkpoint_id": None, PLACE: self.place}
        answers: dict[str, Any] = {}
        while True:
            chunks = self._leg(running, input, conf, options | {"durability": "exit"})
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    if (chunk := _without_pauses(chunk)) is not None:
                        yield chunk
            state = graph.plain.get_state(running, config)
            if not (state.next or state.interrupts) or not await self._pause(saver, thread, state, answers):
                break
            input = Command(resume=dict(answers)) if answers and state.interrupts else None
        self.values = await self._values(running, config)
        if own:
            await step(ctx, "checkpoint", self.place.key, functools.partial(self._save, base))

    async def _leg(
        self, graph: Any, input: Any, conf: dict[str, Any], options: Any
    ) -> AsyncGenerator[Any, None]:
        config = self._config | {"configurable": self._config.get("configurable", {}) | conf}
        try:
            if isinstance(self._ctx, SyncContext):
                with contextlib.closing(graph.plain.stream(graph, input, config, **options)) as chunks:
                    for chunk in chunks:
                        yield chunk
            else:
                async with contextlib.aclosing(
                    graph.plain.astream(graph, input, config, **options)
                ) as chunks:
                    async for chunk in chunks:
                        yield chunk
        except NodeCancelledError as error:  # LangGraph's name for parking, a drain or a cancel
            raise asyncio.CancelledError from error

    async def _start(self, own: bool) -> str | None:
        """Tells this call from concurrent ones. Returns the checkpoint of the graph's own that it starts from."""

        async def start() -> tuple[str, str | None]:
            config = self._own(self._conf.get("checkpoint_id")) if own else None
            saved = await self._either(self._graph.checkpointer, "get_tuple", config) if own else None
            return secrets.token_hex(12), saved and saved.checkpoint["id"]

        key, base = await step(self._ctx, "start", self._graph.name, start)
        self.place.run.key = key
        self.place = Place(self.place.run, key, self.place.emit)
        return typing.cast(str | None, base)

    async def _pause(self, saver: Scratch, thread: str, state: Any, answers: dict[str, Any]) -> bool:
        """Adds to `answers`, by the interrupts' ids. False if the caller stops the graph at a breakpoint."""
        run = self.place.run

        async def pause() -> Any:
            # A recorded interrupt has the id of an attempt that ended before its pause. Its node must run again.
            waiting = (
                []
                if run.recalled
                else [(each.id, each.value, each.response_schema) for each in state.interrupts]
            )
            return waiting, saver.changes(thread, state)

        # A recorded checkpoint fits only a graph that came here by the same way.
        way = digest(sorted((node, [*visits]) for node, visits in run.visits.items()))
        waiting, changes = await step(self._ctx, "pause", [self.place.key, way], pause)
        run.recalled = False
        saver.restore(thread, changes)
        if not state.interrupts:
            return bool(await done(self._ctx.approval(f"Go on with {', '.join(state.next) or 'the graph'}?")))
        for id, value, schema in waiting:
            if id not in answers:
                answers[id] = await self._answer(id, value, schema)
        return True

    async def _answer(self, id: str, value: Any, schema: Any) -> Any:
        if isinstance(value, dict) and value.get("type") == "tool_approval" and _is_yes_or_no(schema):
            return await self._decide(
                ToolCall(
                    id=shared.fitted_call_id(value["tool_call_id"]),
                    name=value["name"],
                    arguments=value["args"],
                ),
                None,
            )
        if isinstance(value, dict) and value.keys() >= {"action_requests", "review_configs"}:
            calls = self._calls_of(value["action_requests"], id)
            if all(_is_yes_or_no(each["allowed_decisions"]) for each in value["review_configs"]):
                return {
                    "decisions": [await self._decide(call, self.place.run.turn_of(call)) for call in calls]
                }
        text = value if isinstance(value, str) else to_json(value, fallback=str).decode()
        return await done(self._ctx.ask(text, _answer_type(schema) if schema else Any, key=id))

    def _calls_of(self, actions: list[Any], id: str) -> list[ToolCall]:
        """A batch names no ids. Its calls are the latest that fit."""
        made = [call for each in self.place.run.said for call in getattr(each, "tool_calls", ())]
        calls = []
        for number, action in reversed([*enumerate(actions)]):
            call = ToolCall(id=digest(id, number), name=action["name"], arguments=action["args"])
            for at in reversed(range(len(made))):
                if at not in self._asked and (made[at]["name"], made[at]["args"]) == (
                    call.name,
                    call.arguments,
                ):
                    self._asked.add(at)
                    call.id = shared.fitted_call_id(made[at]["id"] or call.id)
                    break
            calls.append(call)
        return calls[::-1]

    async def _decide(self, call: ToolCall, turn: object) -> dict[str, str]:
        if decision := await self.place.run.decide(self._ctx, call, turn):
            return {"type": "approve"}
        return {"type": "reject", "message": shared.denial(decision)}

    async def _values(self, graph: Any, config: RunnableConfig) -> dict[str, Any]:
        if isinstance(graph.stream_channels_asis, str):
            saved = await self._either(graph.checkpointer, "get", config)
            channels = saved["channel_values"] if saved else {}
            return {
                name: channels[name] for name in (graph.stream_channels_asis, _PREVIOUS) if name in channels
            }
        return dict((await self._either(graph.plain, "get_state", graph, config)).values)

    async def _save(self, base: str | None) -> None:
        saver, config = self._graph.checkpointer, self._own(base)
        latest = await self._either(saver, "get", self._own(None))
        versions = latest["channel_versions"] if latest else {}
        await self._either(saver, "put", *checkpoint_of(self.values, saver, config, versions))

    def _own(self, checkpoint: str | None) -> RunnableConfig:
        conf = {"thread_id": self._conf["thread_id"]} | ({"checkpoint_id": checkpoint} if checkpoint else {})
        return in_callers_thread({"configurable": conf})

    async def _either(self, owner: Any, method: str, *args: Any) -> Any:
        return await done(getattr(owner, f"a{method}" if isinstance(self._ctx, Context) else method)(*args))


def in_callers_thread(config: RunnableConfig) -> RunnableConfig:
    """A config that came from the checkpointer names the caller's thread already."""
    conf = config.get("configurable", {})
    if "thread_id" not in conf or str(conf["thread_id"]).startswith(callers_thread("")):
        return config
    return {**config, "configurable": conf | {"thread_id": callers_thread(conf["thread_id"])}}


def _answer_type(schema: dict[str, Any]) -> Any:
    """It refuses an answer that does not fit, which LangGraph would fail the whole run for."""

    def check(answer: Any) -> Any:
        with contextlib.suppress(SchemaError, Unresolvable):  # a graph's own dict may be any
            Draft202012Validator.check_schema(schema)
            for fault in Draft202012Validator(schema, registry=Registry()).iter_errors(answer):
                raise ValueError(f"{fault.json_path}: {fault.message[-300:]}")
        return answer

    kind: Any = Annotated[_ANSWERS.get(str(schema.get("type")), Any), AfterValidator(check)]
    return kind if "$defs" in schema else Annotated[kind, WithJsonSchema(schema)]


def _without_pauses(chunk: Any) -> Any:
    """None for a chunk that only tells of an interrupt, which the caller is asked instead, or of our own tasks."""
    if isinstance(chunk, dict) and chunk.keys() >= {"type", "ns", "data"}:
        if chunk["type"] == "updates" and _without_pauses(chunk["data"]) is None:
            return None
        return chunk | {"interrupts": ()} if "interrupts" in chunk else chunk
    data = chunk[-1] if isinstance(chunk, tuple) and chunk else chunk
    return None if isinstance(data, dict) and (_INTERRUPT in data or TOOL_TASK in data) else chunk


def _is_yes_or_no(decisions: Any) -> bool:
    """Of a list of those that are allowed, or their schema. Any other review is put as a plain question."""
    return all(word in to_json(decisions) for word in (b'"approve"', b'"reject"'))

"""LangGraph's compiled graphs, and so LangChain's agents.

A rerun starts the graph again, and each node that has finished gives its recorded update.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import inspect
import secrets
import typing
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Annotated, Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import NodeCancelledError
from langgraph.pregel import Pregel
from langgraph.types import Command
from pydantic import WithJsonSchema
from pydantic_core import to_json

from agentserve.adapters import shared
from agentserve.adapters.langgraph.messages import to_native
from agentserve.adapters.langgraph.nodes import (
    FROM_MODEL,
    PLACE,
    TOOL_TASK,
    Place,
    Run,
    converts_messages,
    digest,
    done,
    durable_nodes,
    finish,
    ids_from,
    step,
)
from agentserve.adapters.langgraph.threads import Scratch, callers_thread, checkpoint_of
from agentserve.adapters.langgraph.updates import as_message, ids_of, messages_in, with_messages
from agentserve.core.context import Context, SyncContext, current_context
from agentserve.core.conversation import Conversation
from agentserve.core.messages import Message, ToolCall
from agentserve.core.problems import DefinitionError, Problem

_STATE = "langgraph"  # our member of a conversation's state
_OUTPUT = "structured_response"
_INTERRUPT = "__interrupt__"
_PREVIOUS = "__previous__"  # what an `@entrypoint` saved
_ANSWERS = {"string": str, "boolean": bool, "integer": int, "number": float, "object": dict, "array": list}
_THREAD_METHODS = ("get_state", "get_state_history", "bulk_update_state")  # `update_state` calls the last


def durable(agent: Pregel[Any], emit: bool) -> Any:
    plain = getattr(agent, "plain", type(agent))
    made = agent.copy({"nodes": durable_nodes(agent)})
    made.__class__ = _durable_class(plain, emit)
    return made


def result_type(agent: Pregel[Any]) -> Any:
    if "messages" not in agent.channels:
        raise DefinitionError(
            "chat needs a graph whose state has `messages`, as MessagesState does. "
            "Call any other graph from a skill of your own, with durable(graph)."
        )
    return _output_type(agent) or str


def description(agent: Pregel[Any]) -> str | None:
    return None


async def reply(
    agent: Any, history: Sequence[Message], message: Message, context: Any, talk: Conversation
) -> Any:
    ctx, serde = current_context(Context), JsonPlusSerializer()
    stored = talk.state.get(_STATE)
    kept = serde.loads_typed((stored[0], base64.b64decode(stored[1]))) if stored else {}
    system = to_native([each for each in history if each.role == "system"])
    turns = [each for each in history if each.role != "system"]
    earlier = _history(turns, kept.get("thread"))
    given = [*system, *(to_native(turns) if earlier is None else earlier), *to_native([message])]
    before = _outline(given)
    config: RunnableConfig = {"configurable": {"thread_id": callers_thread(talk.id)}}
    call = _Call(agent, ctx, config, kept.get("channels", {}), message.id)
    try:
        async for _ in call.stream({"messages": given}, {"context": context, "stream_mode": "updates"}):
            pass
    except Exception as error:
        if isinstance(error, Problem) or not getattr(error, FROM_MODEL, False):
            raise
        raise shared.provider_failure(ctx, error, getattr(error, "status_code", None)) from error
    output, final = call.values.pop(_OUTPUT, None), convert_to_messages(call.values.pop("messages", []))
    run, kept = call.place.run, {"channels": call.values} if call.values else {}
    if earlier is not None or run.stray or _outline(final) != _outline(run.said, before):
        # The reply does not tell the whole of it: a node has summarised, say, or added a message of its own.
        lasting = [each for each in final if all(each.id != other.id for other in system)]
        kept["thread"] = {"first": [*turns, message][0].id, "last": _mark(message), "messages": lasting}
    if kept:
        kind, data = serde.dumps_typed(kept)
        talk.state[_STATE] = [kind, base64.b64encode(data).decode()]
    else:
        talk.state.pop(_STATE, None)
    if _output_type(agent):
        return output
    return next((str(each.text) for each in reversed(run.said) if each.type == "ai"), "")


@functools.cache
def _durable_class(plain: Any, emit: bool) -> Any:
    """`invoke`, `batch` and the rest all come down to the two streams."""

    def stream(self: Any, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        if (ctx := _context()) is None:
            yield from plain.stream(self, input, config, **options)
            return
        if isinstance(ctx, Context):
            raise RuntimeError("In async code, call a durable graph with ainvoke or astream.")
        chunks = _Call(self, ctx, config).stream(input, options)
        try:
            while (chunk := finish(anext(chunks, chunks))) is not chunks:
                yield chunk
        finally:
            finish(chunks.aclose())

    def astream(self: Any, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        if (ctx := _context()) is None:
            return plain.astream(self, input, config, **options)
        if isinstance(ctx, SyncContext):
            raise RuntimeError("In a skill that is not async, call a durable graph with invoke or stream.")
        return _Call(self, ctx, config).stream(input, options)

    def in_callers_thread(method: Any) -> Any:
        def scoped(self: Any, config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
            return method(self, _scoped(config) if _context() else config, *args, **kwargs)

        return functools.wraps(method)(scoped)

    names = [prefix + name for name in _THREAD_METHODS for prefix in ("", "a")]
    members = {name: in_callers_thread(getattr(plain, name)) for name in names}
    members |= {"stream": stream, "astream": astream, "plain": plain, "emits": emit}
    return type(plain)(plain.__name__, (plain,), members)


class _Call:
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
        self.place = Place(Run(), key or "", graph.emits)
        self._graph, self._ctx, self._config = graph, ctx, config or {}
        self._conf = (graph.config or {}).get("configurable", {}) | self._config.get("configurable", {})
        self._asked: set[int] = set()  # the numbers of the run's tool calls that were put up for approval

    async def stream(self, input: Any, options: dict[str, Any]) -> AsyncGenerator[Any, None]:
        graph, ctx = self._graph, self._ctx
        ambient, given = ensure_config()["configurable"], self._config.get("configurable", {})
        inherited = given if "thread_id" in given else ambient | given  # as LangGraph has it
        around = inherited.get(PLACE)
        if PLACE in ambient and not ambient[PLACE].emit:
            self.place = Place(self.place.run, self.place.key, False)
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

        waiting, changes = await step(self._ctx, "pause", self.place.key, pause)
        run.recalled = False
        saver.restore(thread, changes)
        if not state.interrupts:
            return bool(await done(self._ctx.approval(f"Go on with {', '.join(state.next) or 'the graph'}?")))
        for id, value, schema in waiting:
            if id not in answers:
                answers[id] = await self._answer(id, value, schema)
        return True

    async def _answer(self, id: str, value: Any, schema: Any) -> Any:
        if isinstance(value, dict) and value.get("type") == "tool_approval":
            return await self._decide(
                ToolCall(id=value["tool_call_id"], name=value["name"], arguments=value["args"])
            )
        if isinstance(value, dict) and value.keys() >= {"action_requests", "review_configs"}:
            allowed = [each["allowed_decisions"] for each in value["review_configs"]]
            if all({"approve", "reject"} <= {*each} for each in allowed):
                calls = self._calls_of(value["action_requests"], id)
                return {"decisions": [await self._decide(call) for call in calls]}
        text = value if isinstance(value, str) else to_json(value, fallback=str).decode()
        kind = _ANSWERS.get(str(schema.get("type")), Any) if schema else Any
        answer = Annotated[kind, WithJsonSchema(schema)] if schema and "$defs" not in schema else kind
        return await done(self._ctx.ask(text, answer, key=id))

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
                    call.id = made[at]["id"] or call.id
                    break
            calls.append(call)
        return calls[::-1]

    async def _decide(self, call: ToolCall) -> dict[str, str]:
        ctx, ask = self._ctx, functools.partial(shared.approval_of, call=call)
        if decision := await ask(ctx) if isinstance(ctx, Context) else shared.wait_on_server_loop(ctx, ask):
            return {"type": "approve"}
        self.place.run.denied.add(call.id)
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
        return _scoped({"configurable": conf})

    async def _either(self, owner: Any, method: str, *args: Any) -> Any:
        return await done(getattr(owner, f"a{method}" if isinstance(self._ctx, Context) else method)(*args))


def _context() -> Context | SyncContext | None:
    return current_context() if shared.in_skill() else None


def _scoped(config: RunnableConfig) -> RunnableConfig:
    """A config that came from the checkpointer names the caller's thread already."""
    conf = config.get("configurable", {})
    if "thread_id" not in conf or str(conf["thread_id"]).startswith(callers_thread("")):
        return config
    return {**config, "configurable": conf | {"thread_id": callers_thread(conf["thread_id"])}}


def _without_pauses(chunk: Any) -> Any:
    """None for a chunk that only tells of an interrupt, which the caller is asked instead, or of our own tasks."""
    if isinstance(chunk, dict) and chunk.keys() >= {"type", "ns", "data"}:
        if chunk["type"] == "updates" and _without_pauses(chunk["data"]) is None:
            return None
        return chunk | {"interrupts": ()} if "interrupts" in chunk else chunk
    data = chunk[-1] if isinstance(chunk, tuple) and chunk else chunk
    return None if isinstance(data, dict) and (_INTERRUPT in data or TOOL_TASK in data) else chunk


def _output_type(graph: Any) -> Any:
    """`create_agent` has that channel in any case, and shows its `response_format` nowhere but in a closure."""
    if (channel := graph.channels.get(_OUTPUT)) is None:
        return None
    node = getattr(graph.nodes.get("model"), "bound", None)
    function = getattr(getattr(node, "inner", node), "func", None)
    known = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    if (form := known.get("initial_response_format", channel)) is channel:
        return channel.ValueType
    return form and (dict[str, Any] if isinstance(form.schema, dict) else form.schema)


def _history(turns: Sequence[Message], thread: dict[str, Any] | None) -> list[BaseMessage] | None:
    """The graph's own messages and the turns since, unless an edit has dropped the turn that left them."""
    marks = [_mark(each) if thread and each.role == "user" else None for each in turns]
    if thread is None or thread["last"] not in marks:
        return None
    messages, since = thread["messages"], turns[marks.index(thread["last"]) + 1 :]
    ids = [each.id for each in messages]
    if ids[:1] == [thread["first"]] and turns[0].id in ids:  # the skill's `history` holds here too
        messages = messages[ids.index(turns[0].id) :]
    return [*messages, *to_native(since[1:] if since and since[0].role == "assistant" else since)]


def _mark(message: Message) -> str:
    return digest(message.id, message.text)


def _outline(messages: Sequence[BaseMessage], before: tuple[list[str], set[str]] | None = None) -> Any:
    """For comparing. The order of tools' results does not count, as they are put in that of the calls."""
    ordered, results = before or ([], set())
    marks = [
        (each.type == "tool", digest(each.id, each.content, getattr(each, "tool_calls", None)))
        for each in messages
    ]
    return ordered + [mark for is_tool, mark in marks if not is_tool], results | {
        mark for is_tool, mark in marks if is_tool
    }

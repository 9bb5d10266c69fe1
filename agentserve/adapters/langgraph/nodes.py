"""Runs each node, and each call of a ToolNode, as a step.

The logic is written once, as coroutines. With a `SyncContext` they never suspend, and `finish` runs them.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import itertools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from uuid import UUID, uuid4

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackManager
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels import BinaryOperatorAggregate, LastValue
from langgraph.config import get_config
from langgraph.constants import START, TAG_NOSTREAM
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.func import task
from langgraph.graph import add_messages
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.runtime import get_runtime
from langgraph.types import Command, Interrupt

from agentserve.adapters import shared
from agentserve.adapters.langgraph.files import Block, Contents, ids_written_in
from agentserve.adapters.langgraph.messages import parts_of, pieces_of, result_of
from agentserve.adapters.langgraph.updates import Packer, as_message, messages_in, with_messages
from agentserve.adapters.shared import emit, fitted_call_id, running_tool
from agentserve.core.context import Context, SyncContext, current_context
from agentserve.core.messages import FilePart, Part, Text, ToolCall
from agentserve.core.problems import Problem
from agentserve.core.workflow.approvals import Decision
from agentserve.core.workflow.steps import Step

PLACE = "__agentserve_place"  # in `configurable`, where LangGraph passes it on and keeps it out of metadata
TOOL_TASK = "__tool_call__"
FROM_MODEL = "raised_by_model"  # an attribute of an exception, so that it is recorded too
_SYNC_MIDDLEWARE = "Asynchronous implementation of awrap_"
_HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")


@dataclasses.dataclass
class Run:
    """What the nodes of one call of a graph share. A rerun rebuilds it from their records."""

    key: str = ""  # that of the call's own place
    known: set[str | None] = dataclasses.field(default_factory=set)  # the ids of messages that are not new
    # About the tool calls that have no result yet, by their ids.
    decided: dict[str, tuple[ToolCall, Decision]] = dataclasses.field(default_factory=dict)
    said: list[BaseMessage] = dataclasses.field(default_factory=list)
    recalled: bool = False  # whether an interrupt since the last pause came from a record
    stray: bool = False  # whether text was streamed that no node returned
    # For each node, its visits' numbers by LangGraph's steps, which shift when a deploy adds or removes a node.
    visits: dict[tuple[str, str], dict[int, int]] = dataclasses.field(default_factory=dict)
    files: dict[str, Block] = dataclasses.field(default_factory=dict)  # as `Contents` takes them

    def note(self, message: BaseMessage) -> None:
        self.said.append(message)
        self.known.add(message.id)
        # Some models repeat their ids.
        self.decided.pop(fitted_call_id(getattr(message, "tool_call_id", "")), None)

    @property
    def denied(self) -> set[str]:
        return {id for id, (_, decision) in [*self.decided.items()] if not decision}

    def turn_of(self, call: ToolCall) -> object:
        """This run, and how often it has used the call's id."""
        return self.key, sum(
            fitted_call_id(made["id"] or "") == call.id
            for each in self.said
            for made in getattr(each, "tool_calls", ())
        )

    async def decide(self, ctx: Context | SyncContext, call: ToolCall, turn: object) -> Decision:
        ask = functools.partial(shared.approval_of, call=call, turn=turn)
        decision = await ask(ctx) if isinstance(ctx, Context) else shared.wait_on_server_loop(ctx, ask)
        self.decided[call.id] = call, decision
        return decision

    async def refusal_of(self, ctx: Context | SyncContext, made: Any) -> ToolMessage | None:
        """An answer holds also where a deploy has removed the middleware that asked for it."""
        native = made.get("id") or ""
        call = ToolCall(id=fitted_call_id(native), name=made["name"], arguments=made.get("args", {}))
        asked, decision = self.decided.get(call.id, (None, None))
        if asked != call:
            turn = self.turn_of(call)
            decision = await self.decide(ctx, call, turn) if shared.asked_before(call, turn) else None
        if decision is None or decision.approved:
            return None
        return ToolMessage(shared.denial(decision), tool_call_id=native, name=call.name, status="error")


@dataclasses.dataclass(frozen=True)
class Place:
    """Where in a run some code is. Unlike LangGraph's task ids, `key` is the same on a rerun."""

    run: Run
    key: str
    emit: bool


@dataclasses.dataclass
class Outcome:
    """A node's record."""

    update: Any = None
    said: list[BaseMessage] = dataclasses.field(default_factory=list)
    stray: bool = False
    interrupts: list[tuple[Any, str, Any]] | None = None
    for_parent: bool = False  # `update` was raised, as a ParentCommand


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def ids_from(seed: str) -> Iterator[str]:
    return (digest(seed, number) for number in itertools.count())


async def done(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def finish(work: Awaitable[Any]) -> Any:
    try:
        work.__await__().send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("Blocking code waited for the event loop.")


async def step(ctx: Context | SyncContext, name: str, key: Any, work: Callable[[], Awaitable[Any]]) -> Any:
    if isinstance(ctx, Context):
        return await ctx.step(Step(name, key=key), work)
    return ctx.step(Step(name, key=key), lambda: finish(work()))


def converts_messages(graph: Pregel[Any]) -> bool:
    """False for a plain list, whose nodes may well expect dicts."""
    channel = graph.channels.get("messages")
    if isinstance(channel, BinaryOperatorAggregate):
        return getattr(channel.operator, "func", channel.operator) in (
            add_messages,
            inspect.unwrap(add_messages),
        )
    return channel is not None and not isinstance(channel, LastValue)


def durable_nodes(graph: Pregel[Any]) -> dict[str, Any]:
    converts = converts_messages(graph)
    return {
        name: node if name == START else node.copy({"bound": _Node(node.bound, name, converts)})
        for name, node in graph.nodes.items()
    }


class _Node(Runnable[Any, Any]):
    def __init__(self, inner: Any, name: str, converts: bool) -> None:
        inner = inner.inner if isinstance(inner, _Node) else inner
        self.inner: Any = inner.copy({"nodes": durable_nodes(inner)}) if isinstance(inner, Pregel) else inner
        self.name: str = name
        self._converts = converts
        self._is_tool = isinstance(inner, ToolNode)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if config is None or PLACE not in config["configurable"]:
            return self.inner.invoke(input, config, **kwargs)
        return finish(self._run(current_context(), input, config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if config is None or PLACE not in config["configurable"]:
            return await self.inner.ainvoke(input, config, **kwargs)
        return await self._run(current_context(), input, config)

    async def _call(
        self, ctx: Context | SyncContext, state: Any, config: RunnableConfig, place: Place
    ) -> Any:
        config = {**config, "configurable": {**config["configurable"], PLACE: place}}
        token = var_child_runnable_config.set(config)  # for the models that the node calls without a config
        try:
            if isinstance(ctx, Context):
                return await self.inner.ainvoke(state, config)
            return self.inner.invoke(state, config)
        except NotImplementedError as error:
            if isinstance(ctx, SyncContext) or not str(error).startswith(_SYNC_MIDDLEWARE):
                raise
            return await asyncio.to_thread(self.inner.invoke, state, config)  # since `chat` is always async
        finally:
            var_child_runnable_config.reset(token)

    async def _run(self, ctx: Context | SyncContext, state: Any, config: RunnableConfig) -> Any:
        around, facts = config["configurable"][PLACE], config["metadata"]
        visits = around.run.visits.setdefault((around.key, self.name), {})
        visit = visits.setdefault(facts["langgraph_step"], len(visits))
        key = digest(around.key, self.name, visit, facts["langgraph_path"][:2])
        place = Place(around.run, key, around.emit)
        if isinstance(self.inner, Pregel):
            return await self._call(ctx, state, config, place)
        calls, seen = _tool_calls(self.inner, state) if self._is_tool else ([], state)
        if len(calls) < 2:
            return await self._step(ctx, calls[0] if calls else None, state, config, place)

        # As tasks, each has interrupts of its own, and one that has finished is not run again after another's.
        async def one(number: int) -> Any:
            call, own = calls[number], dataclasses.replace(place, key=digest(key, number))
            given = {"__type": "tool_call_with_context", "tool_call": call, "state": seen}
            return await self._step(current_context(), call, given, get_config(), own)

        as_task: Any = task(name=TOOL_TASK)
        if isinstance(ctx, Context):
            start = as_task(one)
            outputs = await asyncio.gather(*map(start, range(len(calls))), return_exceptions=True)
            if errors := [each for each in outputs if isinstance(each, BaseException)]:
                raise errors[0]
        else:
            start = as_task(lambda number: finish(one(number)))
            outputs = [future.result() for future in [*map(start, range(len(calls)))]]
        return _combined(outputs)

    async def _step(
        self, ctx: Context | SyncContext, call: Any, state: Any, config: RunnableConfig, place: Place
    ) -> Any:
        run, here = place.run, config["configurable"]["checkpoint_ns"]
        packer = Packer(state.get("state", state) if self._is_tool and isinstance(state, dict) else state)
        ran, refusal = False, call and await run.refusal_of(ctx, call)

        async def work() -> Outcome:
            nonlocal ran
            ran = True
            return await self._perform(ctx, state, config, place, packer, refusal)

        name, key = (call["name"], [place.key, call.get("id")]) if call else (self.name, place.key)
        outcome: Outcome = await step(ctx, name, key, work)
        run.stray |= outcome.stray
        for message in outcome.said:
            run.note(message)
        if outcome.interrupts is not None:
            run.recalled |= not ran
            raise GraphInterrupt(
                [Interrupt(value, id, response_schema=form) for value, id, form in outcome.interrupts]
            )
        update = packer.unpack(outcome.update)
        if outcome.for_parent:
            raise ParentCommand(dataclasses.replace(update, graph=update.graph or here))
        return update

    async def _perform(
        self,
        ctx: Context | SyncContext,
        state: Any,
        config: RunnableConfig,
        place: Place,
        packer: Packer,
        refusal: ToolMessage | None,
    ) -> Outcome:
        run, outcome, update = place.run, Outcome(), None
        attempt = getattr(get_runtime().execution_info, "node_attempt", 1)
        ids = ids_from(digest(place.key, ctx.step_key or uuid4(), attempt))
        listener = _Listener(place.emit and not self._is_tool and not self.name.endswith(_HOOKS), ids)
        # That of a durable graph which the node calls. Its steps are not replayed once this one is recorded.
        inner = Run(place.key, run.known | packer.ids, run.decided, files=run.files)
        contents = Contents({} if self._is_tool else run.files)
        state = contents.put_in(state)
        try:
            with running_tool() if self._is_tool else contextlib.nullcontext():
                update = (
                    {self.inner._messages_key: [refusal]}
                    if refusal
                    else await self._call(
                        ctx, state, listener.added_to(config), Place(inner, place.key, listener.emit)
                    )
                )
        except GraphInterrupt as pause:
            outcome.interrupts = [(each.value, each.id, each.response_schema) for each in pause.args[0]]
        except ParentCommand as raised:
            update, outcome.for_parent = raised.args[0], True
            if update.graph == config["configurable"]["checkpoint_ns"]:  # which differs on a rerun
                update = dataclasses.replace(update, graph="")
        run.recalled |= inner.recalled
        outcome.said = inner.said if listener.emit else []
        known = inner.known if listener.emit else run.known | packer.ids
        # A plain graph that the node calls has paused with these, and an approval needs its call to be shown.
        new: list[BaseMessage] = [
            each for each in listener.nested if outcome.interrupts and each.id not in known
        ]

        def name(value: Any) -> Any:
            if packer.was_given(value):
                return value
            message = as_message(value, ids)
            if isinstance(message, AIMessage | ToolMessage) and message.id not in known:
                new.append(message)
            return message if self._converts or isinstance(value, BaseMessage) else value

        outcome.update = packer.pack(with_messages(contents.take_out(update), name))
        for message in _without_output(new, listener) if _has_output(update) else new:
            outcome.said.append(message)
            for part in listener.parts_of(message, run.denied) if place.emit else ():
                await emit(part)
            for blob_id in ids_written_in(message) if place.emit else ():
                await _send_file(ctx, blob_id)
        outcome.stray = inner.stray or bool(listener.streamed)
        return outcome


async def _send_file(ctx: Context | SyncContext, blob_id: str) -> None:
    try:
        blob = await done(ctx.files.get(blob_id))
    except Problem as problem:
        if problem.status != 404:
            raise
    else:
        await emit(FilePart(file=blob))


class _Listener(AsyncCallbackHandler):
    """Sends the tokens and reports the usage of the models that one step calls."""

    run_inline = raise_error = True

    def __init__(self, emit: bool, ids: Iterator[str]) -> None:
        self.emit = emit
        self.streamed: dict[str, tuple[str | None, list[str]]] = {}  # by part: the message's id and its text
        self.structured = False
        self.nested: list[AIMessage] = []  # the answers of models in graphs that the node calls
        self._space = ""
        self._deeper: set[UUID] = set()
        self._ids = ids
        self._step = current_context().step_key
        self._parts: dict[UUID, str] = {}
        self._models: dict[UUID, str | None] = {}

    def added_to(self, config: RunnableConfig) -> RunnableConfig:
        """In place of an outer step's, which would count the same calls."""
        manager, self._space = config["callbacks"], config["configurable"]["checkpoint_ns"]
        assert isinstance(manager, BaseCallbackManager)
        manager = manager.copy()
        for outer in [each for each in manager.handlers if isinstance(each, _Listener)]:
            manager.remove_handler(outer)
        manager.add_handler(self)
        return {**config, "callbacks": manager}

    def parts_of(self, message: BaseMessage, denied: set[str]) -> list[Part]:
        if isinstance(message, ToolMessage):
            return [result_of(message, fitted_call_id(message.tool_call_id) in denied)]
        assert isinstance(message, AIMessage)
        for part, (id, pieces) in self.streamed.items():
            if id == message.id or "".join(pieces) == message.text != "":
                del self.streamed[part]
                return parts_of(message, part, "".join(pieces))
        return parts_of(message, next(self._ids), None)

    # A model streams only for a handler that has these two.
    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter

    async def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **facts: Any
    ) -> None:
        metadata = facts.get("metadata") or {}
        self._models[run_id] = metadata.get("ls_model_name")
        settings = (facts.get("options") or {}) | (facts.get("invocation_params") or {})
        if settings.get("response_format") or settings.get("ls_structured_output_format"):
            self.structured = True
        elif current_context().step_key != self._step:
            return  # a rerun would not hear a step inside the node, and so would send its message twice
        elif self.emit and TAG_NOSTREAM not in (facts.get("tags") or ()):
            self._parts[run_id] = next(self._ids)
            if metadata.get("langgraph_checkpoint_ns", self._space) != self._space:
                self._deeper.add(run_id)

    async def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **facts: Any) -> None:
        if (part := self._parts.get(run_id)) and (message := getattr(chunk, "message", None)):
            for piece in pieces_of(message, part):
                _, text = self.streamed.setdefault(part, (message.id, []))
                text += [piece.text] if isinstance(piece, Text) else []
                await emit(piece)

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **facts: Any) -> None:
        message = getattr(next(itertools.chain(*response.generations), None), "message", None)
        if isinstance(message, AIMessage) and (part := self._parts.get(run_id)) in self.streamed:
            self.streamed[part] = message.id, self.streamed[part][1]
        if isinstance(message, AIMessage) and run_id in self._deeper:
            self.nested.append(message)
        if isinstance(message, AIMessage) and (usage := message.usage_metadata):
            current_context().usage(
                model=message.response_metadata.get("model_name") or self._models.get(run_id),
                input_tokens=usage["input_tokens"],
                output_tokens=usage["output_tokens"],
                cached_tokens=usage.get("input_token_details", {}).get("cache_read"),
                reasoning_tokens=usage.get("output_token_details", {}).get("reasoning"),
            )

    async def on_llm_error(self, error: BaseException, **facts: Any) -> None:
        vars(error)[FROM_MODEL] = True


def _tool_calls(node: ToolNode, state: Any) -> tuple[list[Any], Any]:
    """And the state that the tools see. None are found in an input that is best left whole."""
    if isinstance(state, list):  # as `create_agent` sends each call
        return (state if len(state) == 1 and isinstance(state[0], dict) and "name" in state[0] else []), state
    if isinstance(state, dict) and state.get("__type") == "tool_call_with_context":
        return [state["tool_call"]], state["state"]
    messages = messages_in(state, node._messages_key)
    return next((each.tool_calls for each in reversed(messages) if isinstance(each, AIMessage)), []), state


def _combined(outputs: list[Any]) -> Any:
    """As a ToolNode joins them."""
    updates = [each for output in outputs for each in (output if isinstance(output, list) else [output])]
    if all(isinstance(each, dict) for each in updates):
        return {key: [message for each in updates for message in each[key]] for key in updates[0]}
    sends: list[Any] = [
        each
        for each in updates
        if isinstance(each, Command)
        and each.graph == Command.PARENT
        and isinstance(each.goto, list)
        and not each.update
    ]
    joined = (
        [Command[Any](graph=Command.PARENT, goto=[send for each in sends for send in each.goto])]
        if sends
        else []
    )
    return [each for each in updates if each not in sends] + joined


def _has_output(update: Any) -> bool:
    """Whether it is that of a `create_agent` model with a `response_format`."""
    first = update[0] if isinstance(update, list) and update else update
    return (
        isinstance(first, Command)
        and isinstance(first.update, dict)
        and "structured_response" in first.update
    )


def _without_output(new: list[BaseMessage], listener: _Listener) -> Iterator[BaseMessage]:
    """The output is the result, so neither its JSON nor its tool's call is a part of the reply."""
    answered = {message.tool_call_id for message in new if isinstance(message, ToolMessage)}
    for message in new:
        if isinstance(message, AIMessage):
            calls = [call for call in message.tool_calls if call["id"] not in answered]
            if calls or (answered and message.text and not listener.structured):
                yield message.model_copy(update={"tool_calls": calls})

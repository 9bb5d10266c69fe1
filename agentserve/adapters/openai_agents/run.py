"""What the model and the tools of one `Runner.run` share."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

from agents import RunConfig, RunContextWrapper

from agentserve.adapters import shared
from agentserve.adapters.openai_agents import messages
from agentserve.core.context import Context, SyncContext, current_context
from agentserve.core.messages import Part, ToolCall
from agentserve.core.workflow.steps import Step

T = TypeVar("T")

_RUNS: WeakKeyDictionary[RunContextWrapper[Any], Run] = WeakKeyDictionary()
_CURRENT: contextvars.ContextVar[Run | None] = contextvars.ContextVar("the SDK's run", default=None)


class Run:
    def __init__(self, ctx: Context | SyncContext, emits: bool, config: RunConfig | None) -> None:
        self.ctx = ctx
        self.emits = emits
        self.provider = config and config.model_provider
        self.turn = 0
        self.asked: list[str] = []  # the ids of the last response's calls, which tell concurrent runs apart
        self.calls: dict[str, ToolCall] = {}  # those of the last response that have no result yet
        self.statuses: dict[str, Literal["succeeded", "failed", "denied"]] = {}

    @staticmethod
    def begin_turn(run_context: RunContextWrapper[Any], emit: bool, config: RunConfig | None) -> Run | None:
        """None outside a skill. A model is given no run context, so this leaves the run for `current`."""
        if not shared.in_skill():
            _CURRENT.set(None)
            return None
        run = _RUNS.setdefault(run_context, Run(current_context(), emit and not shared.in_tool(), config))
        run.turn += 1
        _CURRENT.set(run)
        return run

    @staticmethod
    def current() -> Run | None:
        return _CURRENT.get()

    def expect(self, items: Sequence[Any]) -> None:
        """Notes the calls among a response's items."""
        self.calls = messages.open_calls(items)
        self.asked = [*self.calls]

    async def step(self, name: str, key: Any, body: Callable[[], Awaitable[T]]) -> T:
        return await shared.step(Step(name, key=[self.turn, self.asked, key]), body)

    async def emit(self, *chunks: str | Part) -> None:
        for chunk in chunks if self.emits else ():
            await shared.emit(chunk)

    def asked_before(self, call_id: str) -> bool:
        return call_id in self.calls and shared.asked_before(self.calls[call_id], self.turn)

    async def refusal_of(self, call: ToolCall) -> str | None:
        """Asks the caller. None if they approve, or else what the model is to be told."""
        if decision := await shared.on_server_loop(
            functools.partial(shared.approval_of, call=call, turn=self.turn)
        ):
            return None
        self.statuses[call.id] = "denied"
        return shared.denial(decision)

    async def finish(self, item: Any, value: Any = None) -> None:
        """Sends the result that an item of the SDK's is, unless that has been done."""
        if (call := self.calls.pop(messages.answered_by(item) or "", None)) is not None:
            await self.emit(*messages.result_parts(item, self.statuses.pop(call.id, None), value))

    async def finish_from(self, items: Sequence[Any]) -> None:
        """For the results that only the next model call shows, such as a hand-off's or a guardrail's."""
        latest = {messages.answered_by(item): item for item in items} if self.calls else {}
        for call_id in [call_id for call_id in self.calls if call_id in latest]:
            await self.finish(latest[call_id])

    async def hand_off(self, tool_name: str, output: str) -> None:
        if call_id := next((call_id for call_id, call in self.calls.items() if call.name == tool_name), None):
            await self.finish(messages.output_item(call_id, output))

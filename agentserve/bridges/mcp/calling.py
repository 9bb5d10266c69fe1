"""`tools/call`, as a call on the dispatcher."""

from __future__ import annotations

from mcp.shared.exceptions import MCPError
from mcp_types import MISSING_REQUIRED_CLIENT_CAPABILITY

from agentserve.bridges.mcp.exchange import Exchange
from agentserve.bridges.mcp.following import TASK_STATE, Follower
from agentserve.bridges.mcp.questions import Asker
from agentserve.bridges.mcp.relay import Relay
from agentserve.bridges.mcp.results import Result
from agentserve.bridges.mcp.rounds import Run, WaitingRuns
from agentserve.bridges.mcp.tasks import task_created
from agentserve.bridges.mcp.tools import Tool
from agentserve.core import jsontext
from agentserve.core.calls import Event
from agentserve.core.dispatcher import Dispatcher


class ToolCalls:
    def __init__(self, dispatcher: Dispatcher, most_waiting: int, patience: float) -> None:
        self._dispatcher = dispatcher
        self._limits = limits = dispatcher.limits
        self._patience = patience
        self.waiting = WaitingRuns(most_waiting, limits.max_connection_calls, patience)

    async def call(self, exchange: Exchange, tool: Tool) -> Result:
        state = (exchange.params or {}).get("requestState") if exchange.modern else None
        relay = Relay(tool, exchange, self._limits.max_message)
        if state is None:
            outcome = await self._begin(exchange, relay)
        elif state.startswith(TASK_STATE):
            return await self._follower(exchange, relay).resume(state)
        else:
            run = self.waiting.claim(state, exchange, tool)
            relay, outcome = run.relay, await self.waiting.attend(run, exchange)
        if not isinstance(outcome, Event):
            return outcome
        if outcome.kind == "accepted":
            if exchange.has_tasks:
                return task_created(outcome.value)
            relay.exchange = exchange
            return await self._follower(exchange, relay).follow(outcome.value["id"])
        if (problem := outcome.problem) is not None:
            exchange.note_challenge(problem)
            if exchange.modern and problem.code == "input-required" and "capability" in problem.extensions:
                needed: Result = {"requiredCapabilities": {problem.extensions["capability"]: {}}}
                raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, problem.detail, needed)
        return relay.result(outcome)

    async def _begin(self, exchange: Exchange, relay: Relay) -> Event | Result:
        call, skill = exchange.call, relay.tool.skill
        call.agent, call.skill = skill.agent.key, skill.id
        call.payload = jsontext.dumps((exchange.params or {}).get("arguments") or {})
        if len(skill.agent.versions) > 1:
            call.version = skill.agent.definition.version  # the one whose schemas the client was given
        if skill.task:  # not stopped half-way, or a task might be stored whose id nobody has
            return await self._dispatcher.dispatch(call, relay.emit)
        if exchange.modern and skill.signature.needs:
            run = Run(self.waiting, exchange, relay)
            call.respondent = Asker(exchange, self._limits.max_depth, self._patience, run.put)
            self.waiting.start(run, self._dispatcher.dispatch(call, relay.emit))
            return await self.waiting.attend(run, exchange)
        if skill.signature.needs:
            call.respondent = Asker(exchange, self._limits.max_depth, self._patience)
        exchange.on_stop(call.cancel)
        return await self._dispatcher.dispatch(call, relay.emit)

    def _follower(self, exchange: Exchange, relay: Relay) -> Follower:
        asker = Asker(exchange, self._limits.max_depth, self._patience)
        return Follower(self._dispatcher, exchange, relay, asker)

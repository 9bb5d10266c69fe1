"""Which skill a message is for: A2A itself has no way to say."""

from __future__ import annotations

import functools
import inspect
import json
import time

from agentserve.bridges.a2a.callers import A2aCaller
from agentserve.bridges.a2a.requests import Send, digest
from agentserve.client.foreign.a2a_parts import Json
from agentserve.core.calls import Call, Emit
from agentserve.core.definition import callables
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.versions import select_agent, signal_lifecycle
from agentserve.core.principals import owner_of
from agentserve.core.problems import Problem
from agentserve.core.values.conversion import to_json
from agentserve.tasks.engine import TaskEngine


class Picking:
    def __init__(self, dispatcher: Dispatcher, engine: TaskEngine) -> None:
        self._catalog = dispatcher.catalog
        self._pool = dispatcher.resources.pool
        self._engine = engine

    async def choose(self, caller: A2aCaller, request: Send) -> tuple[str | None, Json | None]:
        """The skill's id, where it is not the default, and its parameters, where the agent picked them."""
        named = request.message.metadata.get("skill", request.metadata.get("skill"))
        if named is not None and not isinstance(named, str):
            raise Problem.of("invalid-input", "metadata.skill is the id of a skill, as a string.")
        latest = self._catalog.agents.get(caller.agent) if caller.agent else self._catalog.default_agent
        if named or latest is None or not any(agent.definition.pick_skill for agent in latest.versions):
            return named, None
        return await caller.work("task.a2a.pick", functools.partial(self._pick, request))

    async def _pick(self, request: Send, call: Call, emit: Emit) -> tuple[str | None, Json | None]:
        agent = select_agent(self._catalog, call)
        if (picker := agent.definition.pick_skill) is None:
            return None, None
        await agent.gate.admit(call)
        signal_lifecycle(call, agent)  # a retired agent's code runs no more
        message = request.message.as_json()
        name = "a2a-pick:" + digest(owner_of(call.principal), agent.key, json.dumps(message, sort_keys=True))
        choose = functools.partial(picker, message)
        choice = choose() if callables.is_async(picker) else await self._pool.run(choose)
        match await choice if inspect.isawaitable(choice) else choice:
            case None:
                picked = b"[null,null]"
            case (str() | None as skill_id, dict() | None as params):
                picked = to_json([skill_id, params])
            case other:
                raise TypeError(
                    f"pick_skill returns (skill id, parameters) or None, not {type(other).__name__}."
                )
        # A model may pick otherwise for a resent message, which would then run again. The first pick holds.
        until = time.time() + self._engine.policy.idempotency_retention
        skill_id, params = json.loads(await self._engine.setdefault(name, picked.decode(), until))
        return skill_id, params

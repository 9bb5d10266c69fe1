"""Chat skills as models: `agent` or `agent/skill`, either of them after `tenant/`."""

from __future__ import annotations

import time
from typing import Any

from openai.types import Model

from agentserve.bridges.chat.openai.exchange import OpenAiRequest
from agentserve.bridges.chat.skills import chat_skills, usual_chat_skill
from agentserve.core.calls import Call, Emit, Event
from agentserve.core.definition.catalog import Catalog, CompiledSkill
from agentserve.core.dispatch.access import Public
from agentserve.core.dispatch.identity import Identity
from agentserve.core.dispatch.screening import screen_gates
from agentserve.core.operations import Operation
from agentserve.core.problems import Problem, quoted

LIST_MODELS = "openai.models"


async def admit(request: OpenAiRequest, model: str | None) -> str:
    """Returns the model's name. With none, it is the default agent."""
    catalog = request.dispatcher.catalog
    agent, skill = _split(catalog, model) if model else (None, None)
    found = await request.admit(agent, None, skill)
    return model or _name_of(catalog, found)


async def describe(request: OpenAiRequest, model: str) -> Any:
    listed = {each["id"]: each for each in await request.operate(LIST_MODELS)}
    await admit(request, model)
    if (found := listed.get(_name_of(request.dispatcher.catalog, request.skill))) is None:
        raise Problem.of("skill-not-found", f"The model {quoted(model)} is not listed.")
    return found | {"id": model}


def listing(catalog: Catalog) -> Operation:
    started = int(time.time())
    skills = [skill for agent in catalog for skill in chat_skills(agent)]

    async def list_models(call: Call, emit: Emit) -> Event:
        await screen_gates(call, (skill.gate for skill in skills))  # or a wrong key would look like no models
        call.principal = None  # each set of authenticators names the caller for itself
        caller = Identity(call)
        models = [
            Model(id=_name_of(catalog, skill), created=started, object="model", owned_by=skill.agent.key)
            for skill in skills
            if await caller.is_shown_agent(skill.agent) and await caller.is_shown_skill(skill)
        ]
        return Event.of("result", [model.to_dict() for model in models])

    return Operation(LIST_MODELS, list_models, access=Public(), read_only=True)


def _split(catalog: Catalog, model: str) -> tuple[str, str | None]:
    """`a/b` is agent a's skill b if there is one, and otherwise perhaps tenant a's agent b."""
    agent, slash, skill = model.rpartition("/")
    is_skill = agent in catalog.agents and catalog.agents[agent].named(skill) is not None
    return (agent, skill) if slash and (is_skill or model not in catalog.agents) else (model, None)


def _name_of(catalog: Catalog, skill: CompiledSkill) -> str:
    key = skill.agent.key
    is_enough = skill is usual_chat_skill(skill.agent) and _split(catalog, key) == (key, None)
    return key if is_enough else str(skill)

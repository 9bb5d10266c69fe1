"""Which of an agent's skills a front end talks to."""

from __future__ import annotations

from agentserve.core.definition.catalog import CompiledAgent, CompiledSkill
from agentserve.core.problems import Problem, quoted


def chat_skills(agent: CompiledAgent) -> list[CompiledSkill]:
    return [skill for skill in agent.skills.values() if skill.signature.message_name is not None]


def usual_chat_skill(agent: CompiledAgent) -> CompiledSkill | None:
    """Its only chat skill, or else its default if that is one."""
    found = chat_skills(agent)
    return found[0] if len(found) == 1 else next((one for one in found if one is agent.default_skill), None)


def find_chat_skill(agent: CompiledAgent, skill_id: str | None) -> CompiledSkill:
    """Raises `skill-not-found`."""
    skill, found = agent.find(skill_id) if skill_id else usual_chat_skill(agent), chat_skills(agent)
    if skill is not None and skill in found:
        return skill
    if skill_id or not found:
        named = f" {quoted(skill_id)}" if skill_id else ""
        detail = f"has no chat skill{named}. That is one whose only required parameter is a Message."
    else:
        detail = f"has several chat skills. Name one of: {', '.join(one.id for one in found[:20])}."
    raise Problem.of("skill-not-found", f"Agent {agent.key!r} {detail}")

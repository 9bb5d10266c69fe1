"""Versions of an agent side by side: how a caller picks one, and how one is retired."""

from __future__ import annotations

import re
from collections.abc import Awaitable
from datetime import UTC, datetime
from email.utils import format_datetime
from urllib.parse import quote

from agentserve.core import media
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.definition.catalog import Catalog, CompiledAgent, CompiledSkill
from agentserve.core.problems import Problem, quoted

PROFILE = "https://agent-uri.org/profile/v"

_ASKED = re.compile(r"[vV]?([0-9]{1,9}(?:\.[0-9]{1,9}){0,2})([-+][0-9A-Za-z.+-]+)?")


def may_ask_for_version(call: Call) -> bool:
    meta = call.meta
    return bool(
        call.version or call.query or "x-agent-version" in meta or "profile" in meta.get("accept", "")
    )


def select_agent(catalog: Catalog, call: Call) -> CompiledAgent:
    """The version that the call asks for, or the latest. Raises `not-acceptable` if none fits."""
    latest = catalog.find(call.agent)
    asked = _asked(call, latest)
    for text in asked:
        if found := _matching(latest.versions, text):
            return found
    if not asked:
        return latest
    served = [agent.definition.version for agent in latest.versions if not agent.private]
    detail = f"Agent {latest.key!r} has no version that fits {quoted(asked[0])}."
    raise Problem.of(
        "not-acceptable", detail + (f" It serves {', '.join(served)}." if served else ""), versions=served
    )


def signal_lifecycle(call: Call, agent: CompiledAgent, skill: CompiledSkill | None = None) -> None:
    """Tell the caller of other versions and of a sunset (RFC 8594), and raise `gone` after it."""
    position = agent.versions.index(agent)
    neighbours = {
        "predecessor-version": agent.versions[:position][-1:],
        "successor-version": agent.versions[position + 1 :][:1],
    }
    links = {
        relation: f"{call.base_url or ''}{quote(other.pinned_path)}/agent.json"
        for relation, others in neighbours.items()
        for other in others
        if not other.private
    }
    headers = {"x-agent-version": agent.definition.version}
    if len(agent.versions) > 1 and "vary" not in call.reply_meta:
        headers["vary"] = "accept, x-agent-version"  # or a cache would serve one version for another
    if links:
        headers["link"] = ", ".join(f'<{url}>; rel="{relation}"' for relation, url in links.items())
    sunset = min(filter(None, [agent.sunset, skill.sunset if skill else None]), default=None)
    if sunset is not None:
        headers["sunset"] = format_datetime(sunset, usegmt=True)
    call.reply_meta = {**call.reply_meta, **headers}
    if sunset is not None and sunset <= datetime.now(UTC):
        what = (
            f"Version {agent.definition.version} of {agent.key}"
            if sunset == agent.sunset
            else f"Skill {skill}"
        )
        successor = {"successor": links["successor-version"]} if "successor-version" in links else {}
        raise Problem.of(
            "gone", f"{what} was retired on {sunset:%Y-%m-%d}.", sunset=sunset.isoformat(), **successor
        )


def lifecycle_stage(skill: CompiledSkill, handler: Handler) -> Handler:
    if len(skill.agent.versions) == 1 and skill.sunset is None and skill.agent.sunset is None:
        return handler

    def signalling(call: Call, emit: Emit) -> Awaitable[Event]:
        signal_lifecycle(call, skill.agent, skill)
        return handler(call, emit)

    return signalling


def _asked(call: Call, latest: CompiledAgent) -> list[str]:
    """What the strongest of the ways of asking says, best liked first. Takes `version` out of the query."""
    in_query = [text for name, text in call.query if name == "version"]
    if in_query and call.op == "call" and _declares_version(latest, call.skill):
        in_query = []
    if in_query:
        call.query = [pair for pair in call.query if pair[0] != "version"]
    profiles = [
        profile.removeprefix(PROFILE)
        for accepted in media.parse_accept(call.meta.get("accept", ""))
        for profile in accepted.parameters.get("profile", "").split()
        if profile.startswith(PROFILE) and accepted.quality > 0
    ]
    others = filter(None, [call.version, *in_query, call.meta.get("x-agent-version")])
    return profiles or list(others)[:1]


def _declares_version(latest: CompiledAgent, skill_id: str | None) -> bool:
    skills = (agent.named(skill_id) for agent in latest.versions)
    return any(skill is not None and "version" in skill.signature.parameters for skill in skills)


def _matching(versions: list[CompiledAgent], text: str) -> CompiledAgent | None:
    """The version itself; or else the newest that starts with it; or else a later one of the same major."""
    match = _ASKED.fullmatch(text.strip())
    if match is None:
        return None
    numbers = tuple(map(int, match[1].split(".")))
    newest_first = sorted(versions, key=lambda agent: (not agent.prerelease, agent.precedence), reverse=True)
    exact = (agent for agent in versions if agent.definition.version == match[1] + (match[2] or ""))
    starting = (agent for agent in newest_first if agent.numbers[: len(numbers)] == numbers)
    later = (agent for agent in newest_first if agent.numbers[0] == numbers[0] and agent.numbers >= numbers)
    return next(exact, None) or next(starting, None) or next(later, None)

"""The agent and the skill that a path names."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import unquote

from agentserve.core.definition.option_rules import VERSION_SEGMENT
from agentserve.core.problems import Problem, quoted


def agent_in(path_params: Mapping[str, str]) -> str | None:
    """The key of the agent that a route's `{tenant}` and `{agent}` name."""
    agent = path_params.get("agent")
    return f"{path_params['tenant']}/{agent}" if "tenant" in path_params else agent


def escaped_path(path: str, raw_path: bytes | None) -> str:
    """The path with `%` escaped, and each slash that was sent escaped, if there is one: an id may hold them.

    `path` is decoded, and may lack a prefix that `raw_path` has.
    """
    if raw_path is None or b"%2f" not in raw_path.lower():
        return path
    decoded = escaped = ""
    for segment in map(unquote, reversed(raw_path.partition(b"?")[0].split(b"/"))):
        decoded = f"/{segment}{decoded}"
        escaped = f"/{segment.replace('%', '%25').replace('/', '%2F')}{escaped}"
        if len(decoded) >= len(path):
            break
    return escaped if decoded == path else path


def split_agent(path: str) -> tuple[str | None, list[str]]:
    """The agent's key, and the segments after it."""
    segments = path.strip("/").split("/")
    if segments[0] == "tenants" and len(segments) >= 3:
        return "/".join(segments[1:3]), segments[3:]
    return segments[0] or None, segments[1:]


def split_skill(path: str) -> tuple[str | None, str | None, str | None]:
    """The agent, its version and the skill."""
    agent, rest = split_agent(path)
    version = rest.pop(0) if rest and VERSION_SEGMENT.fullmatch(rest[0]) else None
    if len(rest) > 1 or agent in ("-", ".well-known"):
        raise Problem.of("not-found", f"There is nothing at {quoted(path)}.")
    return agent, version, rest[0] if rest else None

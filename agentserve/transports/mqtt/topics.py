"""The names of topics. `agent` is an agent's key: its name, or `{tenant}/{name}`."""

from __future__ import annotations

import re

# Each event carries its place in the call, from 1, in this user property. A broker may drop or repeat.
EVENT_NUMBER = "event-number"
EVERY_PRESENCE = "agents/-/presence/+"

_INVOKE = re.compile(r"agents/((?:[^/]+/)?[^/]+)/invoke")
_OWN = re.compile(r"agents/(-/.*|([^/]+/){1,2}(invoke|descriptor|calls(/[^/]*)?))", re.DOTALL)
# Brokers hang up on a client that publishes to a topic beyond their own limits.
_LONGEST = 1024
_DEEPEST = 32


def invoke(agent: str) -> str:
    return f"agents/{agent}/invoke"


def agent_of(invoke_topic: str) -> str | None:
    match = _INVOKE.fullmatch(invoke_topic)
    return match[1] if match else None


def shared(topic: str) -> str:
    """The filter by which replicas take turns at a topic."""
    return f"$share/agentserve/{topic}"


def follow_ups(agent: str, instance: str | None = None) -> str:
    """Reaches one process; or without `instance` all of them, for a call that has had no event yet."""
    return f"agents/{agent}/calls/{instance}" if instance else f"agents/{agent}/calls"


def descriptor(agent: str) -> str:
    return f"agents/{agent}/descriptor"


def presence(instance: str) -> str:
    """One topic per process, since a connection has one Will and must not speak for other replicas."""
    return f"agents/-/presence/{instance}"


def response_topic_fault(topic: str) -> str | None:
    """Why a server will not publish a caller's events to `topic`."""
    if not topic:
        return "it has no Response Topic"
    if "+" in topic or "#" in topic:
        return "its Response Topic holds a wildcard"
    if topic.startswith("$") or _OWN.fullmatch(topic):
        return "its Response Topic belongs to a server or to the broker"
    if len(topic.encode()) > _LONGEST or topic.count("/") >= _DEEPEST:
        return f"its Response Topic is over {_LONGEST} bytes or {_DEEPEST} levels"
    return None

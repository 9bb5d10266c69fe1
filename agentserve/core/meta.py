"""The entries of a call's meta that have a syntax of their own."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from urllib.parse import unquote

from agentserve.core.problems import Problem, quoted

# A mark for each call that led to this one, so that a loop is seen even across servers.
CHAIN = "agent-call-chain"
CONVERSATION = "x-conversation-id"
# A mark for each conversation's turn that led to this call, so that the call does not wait behind it.
TURNS = "agent-turns"
# A mark for each `on=` skill whose run led to this call or message, so that a loop through a broker ends.
TOPIC_CHAIN = "agent-topic-chain"

_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?"
)
_MOST_BAGGAGE = 8192  # bytes, as W3C Baggage allows


def seconds(name: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise Problem.of("malformed", f"{name} is a positive number of seconds, not {quoted(text)}.")
    return value


def preferences(meta: Mapping[str, str]) -> dict[str, str]:
    """RFC 7240 preferences by name. The first mention of each counts."""
    found: dict[str, str] = {}
    for entry in meta.get("prefer", "").split(","):
        name, _, value = entry.partition(";")[0].partition("=")
        found.setdefault(name.strip().lower(), value.strip().strip('"'))
    return found


def asks_for_task(meta: Mapping[str, str]) -> bool:
    """Whether the caller prefers `respond-async`."""
    return "prefer" in meta and "respond-async" in preferences(meta)


def wait(meta: Mapping[str, str]) -> float:
    """The seconds of `Prefer: wait`. Zero without one, or for one that is not understood."""
    try:
        value = float(preferences(meta).get("wait", 0)) if "prefer" in meta else 0.0
    except ValueError:
        return 0.0
    return value if 0 < value < math.inf else 0.0


def conversation_id(meta: Mapping[str, str], or_session: bool = True) -> str | None:
    """Never baggage's `session.id`, which browsers' telemetry fills."""
    session = (meta.get("x-session-id") or meta.get("sessionid")) if or_session else None
    return meta.get(CONVERSATION) or session or None


def baggage(meta: Mapping[str, str]) -> dict[str, str]:
    """W3C Baggage, decoded. Broken entries are skipped, as that standard asks."""
    text = meta.get("baggage", "")
    if len(text) > _MOST_BAGGAGE:
        text = text[: _MOST_BAGGAGE + 1].rpartition(",")[0]
    entries = (entry.partition(";")[0].partition("=") for entry in text.split(","))
    return {key.strip(): unquote(value.strip()) for key, equals, value in entries if equals and key.strip()}


def trace_id(meta: Mapping[str, str]) -> str | None:
    """The trace that a valid `traceparent` names."""
    match = _TRACEPARENT.fullmatch(meta.get("traceparent", "").strip())
    return match[1] if match else None


def retry_after(value: object, default: float = 0.0) -> float:
    """The seconds to wait that a Retry-After gives, as a number or an HTTP date, or else `default`."""
    text = str(value).strip()
    try:
        seconds = float(text)
    except ValueError:
        try:
            moment = parsedate_to_datetime(text)
            # A date of the asctime form names no zone, and HTTP's dates are all in UTC.
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
        except (ValueError, OverflowError):
            return default
    return default if math.isnan(seconds) else min(max(0.0, seconds), 2.0**31)

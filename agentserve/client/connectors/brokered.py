"""What MQTT and Matrix share: nothing tells either side that the other has gone."""

from __future__ import annotations

from collections.abc import Mapping

from agentserve.core.frames.encoding import Frame
from agentserve.core.limits import Limits
from agentserve.core.meta import seconds

# A watch resumes without loss, so it is renewed often, which is how a lost agent is noticed.
_WATCH_SECONDS = 20.0


def settle_timeout(frame: Frame) -> float:
    """Shortens a watch's. Returns the seconds within which an agent that is still there ends the call."""
    meta = frame["meta"]
    timeout = seconds("timeout", meta["timeout"]) if "timeout" in meta else Limits().timeout
    if frame.get("op") == "task.watch":
        timeout = min(timeout, _WATCH_SECONDS)
        meta["timeout"] = str(timeout)
    return timeout


def proof_of(meta: Mapping[str, str]) -> dict[str, str]:
    """An authenticator may read any entry, and a follow-up must prove the same caller as its call."""
    return {name: text for name, text in meta.items() if name not in ("window", "timeout")}

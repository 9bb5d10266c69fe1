"""What MQTT and Matrix share: nothing tells either side that the other has gone."""

from __future__ import annotations

from time import monotonic

from agentserve.client.messages import Unreachable
from agentserve.core.frames.encoding import Frame
from agentserve.core.limits import Limits
from agentserve.core.meta import seconds

# A watch resumes without loss, so it is renewed often, which is how a lost agent is noticed.
_WATCH_SECONDS = 20.0


class OpenCall:
    """Made from a call's first frame, whose timeout it shortens if that is a watch.

    An agent that is still there ends a call by its timeout. One silent for `margin` seconds more has gone.
    """

    def __init__(self, frame: Frame, margin: float) -> None:
        meta = frame["meta"]
        self.timeout = seconds("timeout", meta["timeout"]) if "timeout" in meta else Limits().timeout
        if frame.get("op") == "task.watch":
            self.timeout = min(self.timeout, _WATCH_SECONDS)
            meta["timeout"] = str(self.timeout)
        self.heard = monotonic()
        self._patience = self.timeout + margin
        # An authenticator may read any entry, and a follow-up must prove the same caller as its call.
        self._proof = {name: text for name, text in meta.items() if name not in ("window", "timeout")}

    def follow_up(self, frame: Frame) -> Frame:
        self.heard = monotonic()  # it renews the server's timeout too
        return {**frame, "meta": self._proof}

    def silence(self, place: str) -> Unreachable | None:
        """The problem to end it with, if the agent has gone."""
        if monotonic() - self.heard <= self._patience:
            return None
        return Unreachable.losing(place, f"no event came for {self._patience:g} s")

"""What our own listener tells the application about a connection, beyond ASGI."""

from __future__ import annotations

from collections.abc import Callable

from agentserve.core.principals import Peer

# The key in a scope's `state`. It is absent when another server hosts the application.
CONNECTION_INFO = "agentserve.link"
# The key of an ASGI message that stands for a WebSocket message that was skipped.
TOO_LARGE = "agentserve.too_large"


class ConnectionInfo:
    __slots__ = ("lost", "on_lost", "peer", "send_result", "whole_request")

    def __init__(self, peer: Peer, send_result: Callable[[object, bytes], bool]) -> None:
        self.peer = peer
        self.send_result = send_result  # given the request's own scope; False means use ASGI
        self.lost = False
        # Learning of a disconnect this way saves a watching task per call.
        self.on_lost: Callable[[], None] | None = None
        self.whole_request = False  # the body has arrived, so reading it needs no timer

    def lose(self) -> None:
        self.lost = True
        self.send_result = lambda scope, body: False  # and no cycle keeps the protocol alive
        if self.on_lost is not None:
            self.on_lost()

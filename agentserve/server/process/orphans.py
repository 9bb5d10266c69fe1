"""Ends a server whose parent was killed, so that it does not keep its ports."""

from __future__ import annotations

import os
import signal
import threading


def stop_when_orphaned(descriptor: int) -> None:
    """Sends this process SIGTERM when the far end of a pipe or socket, held by the parent alone, closes."""
    os.set_inheritable(descriptor, False)

    def watch() -> None:
        try:
            os.read(descriptor, 1)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()

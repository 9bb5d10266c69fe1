"""Whether a process that shares the store still runs, told by means that need nothing of its interpreter.

A step that holds the GIL keeps its process from renewing any lease, so a lease alone cannot tell.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from pathlib import Path


class Presence(ABC):
    def __init__(self) -> None:
        self.name = f"{os.getpid()}-{os.urandom(6).hex()}"  # what a lease calls this process

    @abstractmethod
    async def start(self, lease: float) -> None:
        """Call before taking a lease. Others see this process until `stop`, and at most a lease after its end.

        A failure is logged and not raised, since leases work without it.
        """

    @abstractmethod
    async def stop(self) -> None: ...

    @abstractmethod
    async def is_running(self, name: str) -> bool:
        """Raises StoreError if that cannot be told."""


def is_stopped(pid: int) -> bool:
    """As by SIGSTOP or Ctrl-Z, after which it may never go on. Only Linux tells."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
    except OSError:
        return False

"""On one machine, a process shows that it runs by a lock on an empty file, which the kernel drops at its end."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
from pathlib import Path

from agentserve.storage.contract import StoreError
from agentserve.storage.presence import Presence, is_stopped

log = logging.getLogger("agentserve")

_held: dict[Path, int] = {}  # the descriptors of this process's locks


class LockPresence(Presence):
    def __init__(self, store: Path) -> None:
        super().__init__()
        self._folder, self._prefix = store.parent, f"{store.name}-worker-"
        self._file = self._folder / (self._prefix + self.name)
        self._warned = False

    async def start(self, lease: float) -> None:
        if self._file in _held:
            return
        try:
            for file in self._folder.iterdir():
                if file.name.startswith(self._prefix) and not _is_locked(file):
                    file.unlink(missing_ok=True)
            while self._file not in _held or not self._file.exists():  # another may clear it before the lock
                await self.stop()
                _held[self._file] = descriptor = os.open(self._file, os.O_CREAT | os.O_RDONLY, 0o600)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            if not self._warned:
                log.warning("%s cannot be locked (%s), so only leases keep tasks here.", self._file, error)
            self._warned = True

    async def stop(self) -> None:
        if (descriptor := _held.pop(self._file, None)) is not None:
            with contextlib.suppress(OSError):
                self._file.unlink()
            os.close(descriptor)

    async def is_running(self, name: str) -> bool:
        try:
            return _is_locked(self._folder / (self._prefix + name)) and not is_stopped(
                int(name.split("-")[0])
            )
        except OSError as error:
            raise StoreError(str(error)) from error


def _is_locked(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _leave_to_parent() -> None:
    """A forked child, such as a process pool's, would keep a lock after the server had died."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_leave_to_parent)

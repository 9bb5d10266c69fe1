"""The servers that this user is running, known by the notes that they keep in the runtime folder.

A server holds a lock on its note. The system drops the lock however the process ends, so a note
without one is stale, even if the process id is in use again.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agentserve.core.problems import Problem, SetupError
from agentserve.core.values import jsontext
from agentserve.security.hosts import is_loopback, is_wildcard
from agentserve.storage.files import runtime_folder
from agentserve.storage.formats import check_format

log = logging.getLogger("agentserve")

FORMAT = 1
_PREFIX, _SUFFIX = "server-", ".json"


@dataclass(frozen=True, slots=True)
class RunningServer:
    addresses: Mapping[str, str | None]  # http, grpc, mqtt and unix, as bound
    agents: Mapping[str, list[dict[str, Any]]]  # each public agent's descriptors by key, the latest first
    ca: str | None = None  # the development CA's file
    pid: int = field(default_factory=os.getpid)
    started: float = field(default_factory=time.time)

    def scheme_on(self, port: int) -> str | None:
        """What it speaks on this port of loopback, if anything."""
        for url in filter(None, map(self.addresses.get, ("http", "grpc", "mqtt"))):
            parts = urlsplit(url)
            if parts.port == port and (is_loopback(host := parts.hostname or "") or is_wildcard(host)):
                return parts.scheme
        return None


@contextlib.contextmanager
def listed(server: RunningServer) -> Iterator[None]:
    """Keep the server's note for as long as the block runs."""
    folder = runtime_folder()
    descriptor, draft = tempfile.mkstemp(dir=folder, prefix=f".{_PREFIX}", suffix=_SUFFIX)
    path = folder / Path(draft).name.removeprefix(".")
    with os.fdopen(descriptor, "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            note = {member.name: getattr(server, member.name) for member in fields(server)}
            file.write(jsontext.dumps({"format": FORMAT, **note}))
            file.flush()
            os.replace(draft, path)  # only now, so that no reader finds it unlocked or half written
            yield
        finally:
            for leftover in (Path(draft), path):
                leftover.unlink(missing_ok=True)


def running_servers() -> list[RunningServer]:
    """The newest first. Stale notes are removed on the way."""
    found = filter(None, map(_read, runtime_folder().glob(f"{_PREFIX}*{_SUFFIX}")))
    return sorted(found, key=lambda server: server.started, reverse=True)


def _read(path: Path) -> RunningServer | None:
    try:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                note = jsontext.loads(file.read())
                check_format(note, f"The running server's note {path}", FORMAT)
                return RunningServer(**{member.name: note[member.name] for member in fields(RunningServer)})
        path.unlink()
    except SetupError as error:
        log.warning("%s", error)
    except (OSError, Problem, KeyError, TypeError):  # it has just gone, or is damaged
        pass
    return None

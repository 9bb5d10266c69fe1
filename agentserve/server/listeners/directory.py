"""Lists the running server in the user's runtime folder, for agent+unix://, agent+local:// and the command line."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from agentserve.client.resolving.local import RunningServer, listed
from agentserve.core.ports import Service
from agentserve.core.problems import SetupError
from agentserve.core.system import forks
from agentserve.core.values import jsontext
from agentserve.server.runtime import Runtime
from agentserve.storage.files import runtime_folder

log = logging.getLogger("agentserve")


def install(runtime: Runtime) -> None:
    """Comes after the listeners, whose addresses it needs."""
    runtime.services["directory"] = _LocalListing(runtime)


def _open_notes(folder: Path) -> Iterable[int]:
    """A note stands for as long as it is locked, so a forked child would keep a dead server listed."""
    notes = []
    for note in folder.glob("server-*.json"):
        with suppress(OSError):
            notes.append(note.stat())
    return forks.copies_of(*notes)()


class _LocalListing(Service):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._note = ExitStack()

    async def start(self) -> None:
        runtime = self._runtime
        agents = {
            latest.key: [
                jsontext.loads(runtime.publisher.descriptor(agent).body)
                for agent in sorted(
                    latest.versions, key=lambda agent: (agent.is_latest, agent.precedence), reverse=True
                )
                if not agent.private
            ]
            for latest in runtime.catalog
            if not latest.private
        }
        ca = runtime.tls and runtime.tls.development_ca
        server = RunningServer(asdict(runtime.site.bound), agents, str(ca) if ca else None)
        try:
            self._note.enter_context(listed(server))
            folder = runtime_folder()
            self._note.enter_context(forks.withheld(lambda: _open_notes(folder)))
        except (OSError, SetupError) as error:  # a read-only container serves well without it
            log.warning("This server is not listed for agent+unix:// and agent+local://: %s", error)

    async def stop_accepting(self) -> None:
        self._note.close()

    async def close(self) -> None:
        self._note.close()

"""The Unix socket."""

from __future__ import annotations

import itertools
import socket
from pathlib import Path

from agentserve.core.definition.catalog import Catalog
from agentserve.server.runtime import Runtime
from agentserve.storage.files import runtime_folder
from agentserve.transports.sockets import withheld_at
from agentserve.transports.unix import SocketFile, SocketInUse, UnixListener


def install(runtime: Runtime) -> None:
    if runtime.shared is None:
        file = claim_socket(runtime.settings.unix, runtime.catalog)
        runtime.stack.callback(file.close)
        listening = file.socket
    else:
        listening = runtime.stack.enter_context(socket.socket(fileno=runtime.shared.unix_descriptor))
    runtime.stack.enter_context(withheld_at(listening.getsockname()))
    runtime.services["unix"] = UnixListener(runtime.dispatcher, runtime.site, listening)


def claim_socket(path: Path | None, catalog: Catalog) -> SocketFile:
    """A default path is numbered when another server of the same name has it."""
    if path is not None:
        return SocketFile(path)
    named = [agent.name for agent in (catalog.default_agent, *catalog) if agent and not agent.private]
    stem = named[0].encode()[:32].decode(errors="ignore") if named else "server"  # socket paths are short
    for number in itertools.count(1):
        try:
            return SocketFile(runtime_folder() / (f"{stem}.sock" if number == 1 else f"{stem}-{number}.sock"))
        except SocketInUse:
            continue
    raise AssertionError

"""A private Mosquitto on loopback."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Self

from agentserve.core.problems import SetupError

HOW_TO_INSTALL = "Install Mosquitto (`apt install mosquitto`, `brew install mosquitto`)"

_SYSTEM_FOLDERS = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin")
_START_SECONDS = 20.0
_PORT_ATTEMPTS = 3

# The shell becomes Mosquitto, and leaves a watcher in its process group. However the server dies, the
# pipe closes and the watcher ends the group. PDEATHSIG would not do: it is Linux's alone, and it is
# cleared when Mosquitto drops root.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$0" -c "$1" 3<&- </dev/null'

_CONFIGURATION = """\
listener {port} 127.0.0.1
allow_anonymous true
persistence false
set_tcp_nodelay true
max_inflight_messages 256
max_queued_messages 100000
max_queued_bytes 268435456
connection_messages false
log_dest stderr
log_type error
log_type information
"""


def find_mosquitto() -> str | None:
    return shutil.which("mosquitto", path=os.pathsep.join([*os.get_exec_path(), *_SYSTEM_FOLDERS]))


class LocalBroker:
    """Runs for the length of a `with` block, and never outlives this process. Port 0 takes a free one."""

    def __init__(self, port: int = 0) -> None:
        self.port = port
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        _BROKERS.add(self)

    @property
    def url(self) -> str:
        return f"mqtt://127.0.0.1:{self.port}"

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def __enter__(self) -> Self:
        asked = self.port
        for attempts_left in reversed(range(1 if asked else _PORT_ATTEMPTS)):
            self.port = asked or _free_port()  # which another process may take first
            try:
                self._start()
                break
            except SetupError:
                if not attempts_left:
                    raise
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._stop()

    def revive(self) -> None:
        """Start it again on the same port if it has died. Blocks, and may be called from any thread."""
        with self._lock:
            if self._process is not None and self._process.poll() is not None:
                dead = self._process
                self._stop()
                with contextlib.suppress(SetupError):
                    self._start()
                self._process = self._process or dead

    def _start(self) -> None:
        program = find_mosquitto()
        if program is None:
            raise SetupError(
                f"--mqtt local needs the program mosquitto. {HOW_TO_INSTALL}, or pass --mqtt URL."
            )
        with tempfile.TemporaryDirectory(prefix="agentserve-mqtt-") as folder:
            configuration, log = Path(folder, "mosquitto.conf"), Path(folder, "log")
            configuration.write_text(_CONFIGURATION.format(port=self.port))
            with log.open("wb") as output:
                # In a session of its own it misses the terminal's Ctrl-C, and so lasts through the drain.
                self._process = process = subprocess.Popen(
                    ["/bin/sh", "-c", _TETHER, program, configuration],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            deadline = time.monotonic() + _START_SECONDS
            while b" running" not in log.read_bytes():
                if process.poll() is not None or time.monotonic() > deadline:
                    self._stop()
                    said = log.read_text(errors="replace").strip().rpartition("\n")[2] or "it gave no reason"
                    raise SetupError(
                        f"Mosquitto did not start on port {self.port} ({said}). "
                        "Choose another port with --mqtt-port, or pass --mqtt off."
                    )
                time.sleep(0.005)

    def _stop(self) -> None:
        if (process := self._process) is not None:
            self._let_go()
            process.kill()
            process.wait()

    def _let_go(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.stdin is not None:
            process.stdin.close()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _let_go_in_child() -> None:
    """A forked child, such as a skill's process pool, must not hold the pipe open."""
    for broker in _BROKERS:
        broker._let_go()


_BROKERS: weakref.WeakSet[LocalBroker] = weakref.WeakSet()
os.register_at_fork(after_in_child=_let_go_in_child)

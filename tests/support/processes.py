"""`agentserve run` as a real process."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from agentserve.descriptors.addresses import Addresses

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "agentserve"]
FREE_PORTS = ["--port", "0", "--grpc-port", "0"]


class ServerProcess:
    """Has `addresses` and `ca` as a Server does, so the raw clients work with it."""

    def __init__(self, arguments, folder, env=None, command=COMMAND, **popen):
        self.folder = Path(folder)
        self._log = self.folder / f"stderr-{time.monotonic_ns()}.log"
        env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                cwd=folder,
                env=env,
                stderr=log,
                start_new_session=True,
                **popen,
            )

    @property
    def stderr(self):
        return self._log.read_text()

    def wait_for(self, text, timeout=90):
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None
            if text in self.stderr:
                return self
            assert not ended and time.monotonic() < deadline, f"never printed {text!r}:\n{self.stderr}"
            time.sleep(0.02)

    def ready(self):
        self.wait_for("Try it:")
        listed = dict(re.findall(r"^  (HTTP|gRPC|MQTT|Unix) +(\S+)$", self.stderr, re.MULTILINE))
        self.addresses = Addresses(**{name.lower(): address for name, address in listed.items()})
        trusted = re.search(r"--ca(?:cert)? (\S+)", self.stderr)
        self.ca = trusted and trusted[1]
        return self

    def stop(self, number=signal.SIGTERM, timeout=60):
        """The exit code."""
        self.process.send_signal(number)
        return self.process.wait(timeout)

    def kill(self):
        """The process and all that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

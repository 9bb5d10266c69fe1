"""Follows a page of the manual as a reader would, in the working folder."""

import asyncio
import inspect
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

from tests.support.processes import ServerProcess

RUNNABLE = ("python", "sh", "console")
_SERVES = re.compile(r"(\w+=\S+ +)*agentserve (run|dev|registry) ")
_ONLY_READS = re.compile(
    r"agentserve (questions|devices|search|\w+ list) |tail |curl (?!.* (-[dFXT]|--json) )", re.DOTALL
)
_NEEDS_A_SHELL = re.compile(r"[|<>;&`]|\$\(")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`]*\"""")
# Each flag's default, and the banner's name for the listener.
_PORTS = {"--port": ("8443", "http"), "--grpc-port": ("50051", "grpc"), "--mqtt-port": (None, "mqtt")}


def commands(block):
    """Each command of a `sh` or `console` block, with the output that is shown for it."""
    found, lines = [], iter(block.code.splitlines())
    for line in lines:
        if block.language == "console" and not line.startswith("$ "):
            found[-1][1] += f"{line}\n"
        elif line.strip() and not line.startswith("#"):
            command = line.removeprefix("$ ")
            while command.endswith("\\") or _is_in_quotes(command):
                command += f"\n{next(lines)}"
            found.append([re.sub(r" +# [^'\"]*$| +&$", "", command), ""])
    return found


def _is_in_quotes(command):
    return "'" in re.sub(r"""'[^']*'|"[^"]*"| # .*""", "", command)


def fits(shown, printed):
    """`...` stands for any text, and white space does not count."""
    pattern = ".*".join(map(re.escape, "".join(shown.split()).split("...")))
    return re.fullmatch(pattern, "".join(printed.split())) is not None


class Reader:
    """Servers are real processes on free ports. Other commands of ours run in this one, which is much quicker."""

    def __init__(self, shell, monkeypatch):
        self.stand_ins = {}  # from the page's text to what takes its place, such as a port
        self.modules = []
        self._variables = set()
        self._servers = {}  # by the HTTP port that the page gives them
        self._shell, self._monkeypatch = shell, monkeypatch

    async def follow(self, block):
        if name := block.noted("file:"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(self._here(block.code))
        elif block.note or block.language not in RUNNABLE:
            return
        if block.language == "python":
            await self._execute(block, name)
        elif not name:
            for command, shown in commands(block):
                await self._expect(command, self._here(shown), block)

    def close(self):
        for server in self._servers.values():
            server.kill()

    async def _expect(self, command, shown, block):
        """A command must print what is shown, or else succeed. One that only reads may have to wait for the server."""
        deadline = time.monotonic() + (30 if _ONLY_READS.match(command) else 0)
        while True:
            code, printed = await self.run(command)
            if fits(shown, printed) if shown else code == 0:
                return
            assert time.monotonic() < deadline, f"{block}: {command}\n{printed}"
            await asyncio.sleep(0.02)

    def _here(self, text):
        for written, real in self.stand_ins.items():
            text = re.sub(rf"(?<!\w){re.escape(written)}(?!\w)", real, text)
        return text

    async def _execute(self, block, file):
        module = ModuleType(Path(file or "example").stem)
        self._monkeypatch.setitem(sys.modules, module.__name__, module)
        # The blank lines give a traceback the page's own line numbers.
        code = compile("\n" * block.line + self._here(block.code), block.page, "exec")
        await asyncio.to_thread(exec, code, vars(module))
        self.modules.append(module)
        for name, function in list(vars(module).items()):
            if name.startswith("test_") or (name == "main" and not file):
                await (function() if inspect.iscoroutinefunction(function) else asyncio.to_thread(function))

    async def run(self, command, stdin=None):
        """Its exit status, and what it printed."""
        if _SERVES.match(command):
            await self._serve(command)
            return 0, ""
        if command == "kill %1":
            return await asyncio.to_thread(next(iter(self._servers.values())).stop), ""
        command = self._here(command)
        for port in re.findall(r"(?:localhost|127\.0\.0\.1):(\d+)", command):
            assert any(port in real for real in self.stand_ins.values()), (
                f"The page serves nothing for {command}"
            )
        if command.startswith("agentserve ") and not _NEEDS_A_SHELL.search(_QUOTED.sub("", command)):
            outcome = await self._shell(*_words(command)[1:], stdin=stdin)
            return outcome.code, outcome.err + outcome.out
        return await self._in_bash(command)

    async def _in_bash(self, command):
        """Variables and the working folder are kept for the next command."""
        script = f"set -aeo pipefail\n{command}\nprintf '\\0\\0'; env -0"
        done = await asyncio.to_thread(
            subprocess.run, ["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        printed, _, variables = done.stdout.partition("\0\0")
        for name, _, value in (variable.partition("=") for variable in variables.split("\0")[:-1]):
            if name == "PWD":
                self._monkeypatch.chdir(value)
            elif name not in ("_", "SHLVL") and os.environ.get(name) != value:
                self._monkeypatch.setenv(name, value)
                self._variables.add(name)
        return done.returncode, done.stderr + printed

    async def _serve(self, command):
        """A server takes the place of an earlier one that has its port."""
        written = {}
        for flag, (default, listener) in _PORTS.items():
            given = re.search(rf" {flag} (\d+)", command)
            written[listener] = given[1] if given else default
            command = command.replace(given[0], "") if given else command
        if earlier := self._servers.pop(written["http"], None):
            await asyncio.to_thread(earlier.stop)
            earlier.kill()
        words = [*_words(self._here(command)), "--port", "0", "--grpc-port", "0"]
        words += ["--mqtt", "local"] if written["mqtt"] else []
        server = self._servers[written["http"]] = ServerProcess(words, Path.cwd(), command=["env"])
        await asyncio.to_thread(server.ready)
        for listener, port in written.items():
            if port and (address := getattr(server.addresses, listener)):
                self._move(port, str(urlsplit(address).port))

    def _move(self, port, real):
        """A variable may hold the port that an earlier server had."""
        for name in self._variables if port in self.stand_ins else ():
            self._monkeypatch.setenv(name, os.environ[name].replace(f":{self.stand_ins[port]}", f":{real}"))
        self.stand_ins[port] = real


def _words(command):
    return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], text=True).split("\0")[:-1]

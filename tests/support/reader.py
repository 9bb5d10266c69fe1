"""Follows a page of the manual as a reader would, in the working folder."""

import asyncio
import contextlib
import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

from agentserve import Server
from agentserve.cli.serving import parse_plain
from agentserve.server.targets import load_agents
from tests.support.processes import FREE_PORTS, ROOT, ServerProcess

RUNNABLE = ("python", "sh", "console")
_SERVES = re.compile(r"(\w+=\S+ +)*agentserve (run|dev|registry) ")
_ONLY_READS = re.compile(
    r"agentserve (questions|devices|search|\w+ list) |tail |curl (?!.* (-[dFXT]|--json) )", re.DOTALL
)
# One command of ours, perhaps fed by `echo`, and perhaps with its output in a variable, a pipe or a file.
_OURS = re.compile(
    r"(?:(?P<feed>(?:echo|printf) '[^']*') \| )?(?P<before>\w+=\$\()?"
    r"""agentserve (?P<arguments>(?:'[^']*'|"[^"`(]*"|[^'"|<>();&`])*)(?P<after>[|>)].*)?""",
    re.DOTALL,
)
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
    """Our own commands run in this process where they can, since a new one costs more than most pages do."""

    def __init__(self, shell, monkeypatch):
        self.stand_ins = {}  # from the page's text to what takes its place, such as a port
        self.modules = []
        self._variables = set()
        self._servers = {}  # from the HTTP port that the page gives each, to an exit stack that stops it
        self._folders = (Path.cwd(), ROOT / "examples")
        self._imported_before = set(sys.modules)
        for name in ("path", "meta_path"):  # loading a target adds to them
            monkeypatch.setattr(sys, name, [*getattr(sys, name)])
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

    async def close(self):
        for server in self._servers.values():
            await server.aclose()
        self._forget_imports()

    def _forget_imports(self):
        """So that the next server reads the page's files afresh."""
        for name in sys.modules.keys() - self._imported_before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if file and any(map(Path(file).is_relative_to, self._folders)):
                del sys.modules[name]
        importlib.invalidate_caches()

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
        if not self.stand_ins:
            return text
        written = "|".join(map(re.escape, self.stand_ins))
        return re.sub(rf"(?<!\w)({written})(?!\w)", lambda found: self.stand_ins[found[0]], text)

    async def _execute(self, block, file):
        module = ModuleType(Path(file or "example").stem)
        module.__file__ = str(Path(file or "example.py").absolute())
        self._monkeypatch.setitem(sys.modules, module.__name__, module)
        self._imported_before.discard(module.__name__)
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
            await next(iter(self._servers.values())).aclose()
            return 0, ""
        command = self._here(command)
        for port in re.findall(r"(?:localhost|127\.0\.0\.1):(\d+)", command):
            assert any(port in real for real in self.stand_ins.values()), (
                f"The page serves nothing for {command}"
            )
        if not (ours := _OURS.fullmatch(command)):
            return await self._in_bash(command)
        if ours["feed"]:
            stdin = subprocess.check_output(["bash", "-c", ours["feed"]])
        outcome = await self._shell(*_words(ours["arguments"]), stdin=stdin)
        if ours["after"] and outcome.code == 0:
            return await self._in_bash(
                f"{ours['before'] or ''}printf %s {shlex.quote(outcome.out)} {ours['after']}"
            )
        return outcome.code, outcome.err + outcome.out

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
            await earlier.aclose()
        words = [*_words(self._here(command)), *FREE_PORTS, *(["--mqtt", "local"] if written["mqtt"] else [])]
        stack = self._servers[written["http"]] = contextlib.AsyncExitStack()
        server = await self._start(words, stack)
        for listener, port in written.items():
            if port and (address := getattr(server.addresses, listener)):
                self._move(port, str(urlsplit(address).port))

    async def _start(self, words, stack):
        if words[:2] == ["agentserve", "run"] and not {"--workers", "--env-file"} & set(words):
            target, _, settings = parse_plain(words[2:])
            self._forget_imports()
            return await stack.enter_async_context(Server(load_agents(target), **settings))
        process = ServerProcess(words, Path.cwd(), command=["env"])
        stack.callback(process.kill)
        stack.push_async_callback(asyncio.to_thread, process.stop)
        return await asyncio.to_thread(process.ready)

    def _move(self, port, real):
        """A variable may hold the port that an earlier server had."""
        for name in self._variables if port in self.stand_ins else ():
            self._monkeypatch.setenv(name, os.environ[name].replace(f":{self.stand_ins[port]}", f":{real}"))
        self.stand_ins[port] = real


def _words(command):
    return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], text=True).split("\0")[:-1]

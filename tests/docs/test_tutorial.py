"""The tutorial, followed word for word in an empty folder, in two real terminals.

The prose says which terminal to use, where to save a file and when to press Ctrl-C.
Only the ports and the lease differ.
"""

import contextlib
import json
import os
import pty
import re
import runpy
import select
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from agentserve import Message
from tests.support import manual, tutorial
from tests.support.model_server import Answer, ModelServer
from tests.support.processes import ROOT

*_, REAL_MODEL = manual.examples("tutorial.md", __file__)
PROMPT = r"\[exit (\d+)\]\$ "
QUESTION = re.compile(r"(.* \[y/n, optional note\]) ?(.*)")
# As a terminal program does, it gives the shell a controlling terminal, so that Ctrl-C and `&` work.
LOG_IN = (
    "import os, signal; os.login_tty(0); signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "os.execvp('bash', ['bash', '--norc', '--noediting', '+o', 'history'])"
)


class Terminal:
    def __init__(self, folder, env):
        self._screen, theirs = pty.openpty()
        env = env | {"PS1": "[exit $?]$ ", "TERM": "dumb", "VIRTUAL_ENV_DISABLE_PROMPT": "1"}
        self._shell = subprocess.Popen([sys.executable, "-c", LOG_IN], cwd=folder, env=env, stdin=theirs)
        os.close(theirs)
        self._shown, self._read, self._status, self._at_prompt = b"", 0, "0", False

    def close(self):
        for process in [*psutil.Process(self._shell.pid).children(recursive=True), self._shell]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._shell.wait()
        os.close(self._screen)

    @property
    def text(self):
        return re.sub(r"\r|\x1b\[[\d;?]*[a-zA-Z]", "", self._shown.decode(errors="replace"))

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def expect(self, pattern):
        """Waits until it is shown, after all that was expected before."""
        deadline = time.monotonic() + 600
        while not (found := re.compile(pattern).search(self.text, self._read)):
            ended = re.compile(PROMPT).search(self.text, self._read)
            assert not ended and time.monotonic() < deadline, f"never showed {pattern}:\n{self.text}"
            if select.select([self._screen], [], [], 1)[0]:
                self._shown += os.read(self._screen, 65536)
        self._read = found.end()
        return found

    def finish(self):
        """Waits for the last command to end as it should."""
        if not self._at_prompt:
            assert self.expect(PROMPT)[1] == self._status, self.text
            self._at_prompt = True

    def run(self, command):
        self.finish()
        self.type(command + "\n")
        self._status, self._at_prompt = "0", False
        if command.endswith("&"):
            self.finish()

    def follow(self, line):
        """Types a line of the page, or waits to see it."""
        if line.startswith("$ "):
            self.run(line[2:])
        elif line.startswith("> "):
            self.expect("> ")
            self.type(line[2:] + "\n")
        elif asked := QUESTION.fullmatch(line):
            self.expect(f"(?={re.escape(asked[1])})")
            self.type(asked[2] and asked[2] + "\n")
        else:
            self.expect(".*".join(map(re.escape, line.split("..."))) if line != "..." else "")
            self._status = "1" if line.startswith("error:") else self._status


def follow(terminals, folder, port):
    """Up to the container, which tests/deploy/test_image.py builds."""
    page = tutorial.PAGE.partition("## Ship it")[0].replace("8443", port)
    directions = r"(first|second)\s+terminal|(press\s+Ctrl-C)|Save\s+this\s+as\s+`(\S+)`|^```(\w+)\n(.*?)^```"
    for which, interrupt, name, language, code in re.findall(directions, page, re.M | re.S):
        if which:
            terminal = terminals[which]
        elif interrupt:
            terminals["second"].finish()
            terminal.type("\x03")
            terminal.finish()
        elif name:
            file = folder / name
        elif language == "python":
            file.write_text(code)
        else:
            for line in code.splitlines():
                terminal.follow(line)
    for terminal in terminals.values():
        terminal.finish()


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.fixture
def port():
    """Bound but not listening, so that nothing else is given it while the server is down."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield str(reservation.getsockname()[1])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tutorial(source, port, tmp_path):
    project = tmp_path / "home/shop"
    project.parent.mkdir()
    env = {name: value for name, value in os.environ.items() if not re.match("PYTHONPATH|PYTEST_", name)}
    env |= {"AGENTSERVE_PORT": port, "AGENTSERVE_GRPC_PORT": "0", "AGENTSERVE_LEASE": "1", "PIP_COMPILE": "0"}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "SOURCE": f"git+{ROOT.as_uri()}"}
    if source == "wheel":  # by way of the source archive
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], env=env, check=True)
        (env["SOURCE"],) = map(str, tmp_path.glob("*.whl"))

    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(contextlib.closing(Terminal(project.parent, env))) for _ in range(2)
        )
        follow({"first": first, "second": second}, project, port)
        after_the_kill = first.text.partition("kill -9")[2].partition("--api-keys")[0]
        assert re.findall("Asking the model|Paying back", after_the_kill) == ["Paying back"]
        (package,) = project.glob(".venv/lib/*/site-packages/agentserve")
        assert (package / "py.typed").exists()
        if source == "wheel":  # the other is of the last commit
            assert files_in(package / "console/static") == files_in(ROOT / "agentserve/console/static")
            # The project installs from its own copy, with neither agentserve nor its wheel to fall back on.
            Path(env["SOURCE"]).unlink()
            second.run("pip uninstall -qy agentserve && pip install -qe '.[test]' && pytest --quiet")
            second.follow("3 passed")
            (origin,) = package.parent.glob("agentserve-*/direct_url.json")
            assert "/shop/vendor/agentserve-" in origin.read_text()


async def test_its_real_model(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(REAL_MODEL)
    plan = {"reply": "At once.", "order_to_refund": "7"}
    with ModelServer() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        model.scripts["assistant: Order 7?\nuser: Refund it."] = [Answer(json.dumps(plan))]
        ask_model = runpy.run_path(str(tmp_path / "model.py"))["ask_model"]
        answer = await ask_model([Message.of("Order 7?", role="assistant"), Message.of("Refund it.")])
    assert answer.model_dump() == plan


KEEPS_ITS_TYPE = """
from typing import assert_type

from agentserve import JWT, Agent, Client, Context, skill
from model import Plan, ask_model

guarded = Agent("guarded", auth=JWT(issuer="https://auth.example.com", audience="guarded"))


@skill
def bare(name: str) -> int:
    return len(name)


@guarded.skill(read_only=True)
def plan(reply: str) -> Plan:
    return Plan(reply=reply)


@guarded.skill(scopes=["read"])
async def with_options(ctx: Context) -> None:
    assert_type(await ctx.ask("How many?", int), int)
    assert_type(await ctx.step("plan", ask_model, []), Plan)
    async with Client() as client:
        assert_type(await client.call("agent://example.com/a/b", returns=Plan), Plan)


assert_type(bare("x"), int)
assert_type(plan("x"), Plan)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_user_code_passes_strict_type_checks(tmp_path, checker):
    tutorial.save_files(tmp_path)
    (tmp_path / "types_kept.py").write_text(KEEPS_ITS_TYPE)
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": "strict"}))
    # mypy is strict by the project's own settings, with which it shares the cache of `scripts/check`.
    flags = {"mypy": [], "pyright": ["--pythonpath", sys.executable, "--project"]}[checker]
    command = [sys.executable, "-m", checker, *flags, tmp_path]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

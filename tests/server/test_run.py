"""`agentserve run`, as a real process."""

import asyncio
import json
import re
import shlex
import signal
import socket
import stat
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support import wires
from tests.support.processes import ROOT
from tests.support.waiting import until

APP = ROOT / "tests/server/app.py"
FIVE = ("http", "websocket", "grpc", "mqtt", "unix")


async def dial(stack, server, name):
    wire = wires.wire_class(name)(server)
    await wire.connect()
    stack.push_async_callback(wire.disconnect)
    return wire


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_banner_s_curl_line_works_when_pasted(run, tmp_path):
    server = run(ROOT / "examples/hello.py", env={"AGENTSERVE_MQTT": ""}).ready()
    assert all([server.addresses.http, server.addresses.grpc, server.addresses.mqtt, server.addresses.unix])
    line = re.search(r"^  (curl .*)$", server.stderr, re.MULTILINE)[1]
    assert subprocess.run(line, shell=True, capture_output=True, check=True).stdout == b'"Hello, World!"'
    state = tmp_path / ".agentserve"
    assert (stat.S_IMODE(state.stat().st_mode), (state / ".gitignore").read_text()) == (0o700, "*\n")
    assert server.stop() == 0


@pytest.mark.parametrize("workers", [1, 2])
async def test_sigterm_drains_all_five_transports(run, stack, tmp_path, workers):
    server = run(APP, "--mqtt", "local", "--workers", workers).ready()
    children = psutil.Process(server.process.pid).children(recursive=True)
    calls = [await (await dial(stack, server, name)).open("hold") for name in FIVE]
    assert [(await call.next())["data"] for call in calls] == ["holding"] * 5
    server.process.terminate()
    await asyncio.to_thread(server.wait_for, "Waiting up to 25 s")
    (tmp_path / "release").touch()
    for call in calls:
        assert [frame["data"] for frame in await call.rest()] == ["released", None]
    assert await asyncio.to_thread(server.process.wait, 60) == 0
    assert (tmp_path / "notes.txt").read_text() == "torn down\n" * workers
    assert "Traceback" not in server.stderr
    assert not Path(server.addresses.unix).exists()
    await until(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_second_ctrl_c_exits_at_once(run, stack, workers):
    server = run(APP, "--grace", "600", "--workers", workers).ready()
    await (await (await dial(stack, server, "unix")).open("hold")).next()
    server.process.send_signal(signal.SIGINT)
    server.wait_for("Ctrl-C exits now")
    assert server.stop(signal.SIGINT) == 130


async def test_a_stuck_thread_does_not_keep_the_process_alive(run, stack, tmp_path):
    server = run(APP, "--grace", "0").ready()
    call = await (await dial(stack, server, "unix")).open("stuck")
    await until((tmp_path / "notes.txt").exists)
    assert server.stop() == 0
    assert (await call.last())["code"] == "interrupted"
    assert (tmp_path / "notes.txt").read_text() == "stuck\ntorn down\n"


@pytest.mark.parametrize(("flag", "workers"), [("--port", 1), ("--grpc-port", 1), ("--port", 2)])
def test_a_taken_port_is_named_and_nothing_is_left(run, own_environment, flag, workers):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        server = run(APP, flag, port, "--mqtt", "local", "--workers", workers)
        assert server.process.wait(60) == 1
    assert (
        server.stderr == f"error: Port {port} on 127.0.0.1 is already in use. Choose another with {flag}.\n"
    )
    assert not list(own_environment.rglob("*.sock"))


def test_a_missing_module_gets_one_line(run):
    server = run("nowhere:agents")
    assert server.process.wait(60) == 1
    assert re.fullmatch(r"error: There is no module 'nowhere' in .*\n", server.stderr)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failed_lifespan_shows_the_user_s_own_traceback(run, tmp_path, workers):
    (tmp_path / "refuse").touch()
    server = run(APP, "--workers", workers)
    assert server.process.wait(60) == 1
    assert server.stderr.endswith(
        "error: The lifespan of agent 'sample' failed: RuntimeError('the index is missing')\n"
    )
    assert set(re.findall(r'File "(.*?)"', server.stderr)) <= {str(APP)}


async def test_workers_share_every_listener_and_the_store_and_are_restarted(run, stack):
    server = run(APP, "--workers", "2", "--mqtt", "local").ready()

    async def pids(name):
        seen = set()

        async def both():
            wire = wires.wire_class(name)(server)
            await wire.connect()
            try:
                seen.add(await wire.result("pid"))
            finally:
                await wire.disconnect()
            return len(seen) == 2

        await until(both, f"two workers on {name}", timeout=60)
        return seen

    workers = await pids("http")
    for name in ("websocket", "grpc", "mqtt"):
        assert await pids(name) == workers

    first, second = map(psutil.Process, workers)
    first.suspend()  # the workers race for the one Unix socket, so each is shown to win in turn
    made_on = await dial(stack, server, "unix")
    assert await made_on.result("pid") == second.pid
    first.resume()
    task = (await made_on.call("confirm"))["data"]["id"]
    polled_on = await until(lambda: connected_to(first.pid, stack, server))
    question = await until(lambda: question_of(polled_on, task))
    await polled_on.result(op="task.answer", task=task, question=question["id"], data="yes")
    assert (await polled_on.call(op="task.watch", task=task))["data"] == "yes"

    first.kill()
    server.wait_for("Starting another")
    survivors = await pids("http")
    assert second.pid in survivors and first.pid not in survivors

    server.process.kill()
    await until(
        lambda: not any(psutil.pid_exists(pid) and not is_gone(psutil.Process(pid)) for pid in survivors)
    )
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(server.addresses.http).port))


async def connected_to(pid, stack, server):
    wire = await dial(stack, server, "websocket")
    return await wire.result("pid") == pid and wire


async def question_of(wire, task):
    return (await wire.result(op="task.get", task=task))["question"]


def test_the_json_of_the_banner_survives_the_shell(run, tmp_path):
    (tmp_path / "agents.py").write_text(
        "from agentserve import skill\n"
        "@skill(examples=[{'text': \"it's $HOME `id`\"}])\n"
        "def say(text: str) -> str: return text\n"
    )
    server = run("agents", "--no-tls", "--no-grpc").ready()
    line = re.search(r"^  (curl .*/agents-agent/say .*)$", server.stderr, re.MULTILINE)[1]
    assert json.loads(subprocess.run(line, shell=True, capture_output=True).stdout) == "it's $HOME `id`"


def test_a_signal_ends_a_start_up_that_is_stuck_on_a_thread(run, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import sys, threading\n"
        "from agentserve import Agent\n"
        "def lifespan():\n"
        "    print('connecting', file=sys.stderr, flush=True)\n"
        "    threading.Event().wait()\n"
        "agent = Agent('a', skills=[lifespan], lifespan=lifespan)\n"
    )
    assert run("stuck", "--grace", "0.1").wait_for("connecting").stop() == 0


@pytest.mark.parametrize("flags", [[], ["--no-tls"]], ids=["tls", "plain"])
async def test_the_banner_of_a_chat_suggests_a_chat_which_logs_no_error(run, shell, stack, flags):
    server = run("tests.support.chat_app:agents", "--log-level", "info", "--log-calls", *flags)
    await asyncio.to_thread(server.ready)
    _, *arguments = shlex.split(server.stderr.partition("Try it:")[2].splitlines()[1])
    assert "You said: hi" in (await shell(*arguments, stdin=b"hi\n")).out
    await dial(stack, server, "websocket")
    assert await asyncio.to_thread(server.stop) == 0
    assert "agentserve.calls" in server.stderr and "uvicorn.error" not in server.stderr

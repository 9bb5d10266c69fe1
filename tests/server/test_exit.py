"""What users' code leaves running does not keep the process from exiting."""

import asyncio
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.processes import COMMAND, FREE_PORTS, ROOT, ServerProcess
from tests.support.waiting import until
from tests.support.wires.http import http_client

APP = ROOT / "tests/server/leftovers_app.py"
ORDERLY = ["torn down", "atexit on MainThread"]
LONG_GRACE = ("--grace", 600)  # a test that waited for it would fail


@pytest.fixture
def command(tmp_path, stack):
    def start(*arguments, **env):
        started = ServerProcess(arguments, tmp_path, env)
        stack.callback(started.kill)
        return started

    return start


@pytest.fixture
def notes(tmp_path):
    return lambda: (tmp_path / "notes.txt").read_text().splitlines()


async def call(server, skill, **params):
    async with http_client(server) as client:
        return (await client.post(f"/sample/{skill}", json=params)).status_code


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


async def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(is_gone, processes)), "the children to end")


async def test_a_daemon_child_is_ended_without_a_wait(run, notes):
    server = run(APP, *LONG_GRACE).ready()
    assert await call(server, "leave", kinds=["daemon"]) < 300
    children = descendants(server)
    assert (server.stop(), notes()) == (0, ORDERLY)
    assert "the process 'daemon'" in server.stderr
    await all_gone(children)


@pytest.mark.parametrize(
    ("kinds", "named"),
    [
        (["aiosqlite"], ["(in aiosqlite.core)"]),
        (["child", "stubborn", "queue"], ["the process 'child'", "the process 'stubborn'"]),
        (
            ["busy-pool", "busy-spawned", "queue", "thread", "busy-threads"],
            ["the process 'SpawnProcess-", "the thread 'poller' (in leftovers_app)", "the thread 'busy_0'"],
        ),
    ],
    ids=["aiosqlite", "processes", "pools"],
)
async def test_leftovers_are_named_and_get_no_more_than_the_grace(run, notes, kinds, named):
    server = run(APP, "--grace", 1).ready()
    assert await call(server, "leave", kinds=kinds) < 300
    children = descendants(server)
    assert (server.stop(), notes()) == (0, ORDERLY)
    warnings = "".join(line for line in server.stderr.splitlines() if "WARNING" in line)
    assert all(name in warnings for name in named) and "Traceback" not in server.stderr, server.stderr
    await all_gone(children)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
async def test_a_signal_to_the_group_ends_the_server_and_a_pool_at_work(run, number, workers):
    server = run(APP, "--grace", 1, "--workers", workers, env={"AT_IMPORT": "thread"}).ready()
    assert await call(server, "crunch") == 504
    children = descendants(server)
    os.killpg(server.process.pid, number)
    assert server.process.wait(60) == 0
    assert server.stderr.count("the thread 'poller'") == (1 if workers == 1 else 3)
    assert "Killing" not in server.stderr
    await all_gone(children)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
async def test_a_teardown_that_waits_for_its_pools_ends(run, notes, send):
    server = run(APP, "--grace", 0, env={"OWNED_POOLS": "1"}).ready()
    children = descendants(server)
    send(server.process.pid, signal.SIGTERM)
    assert (server.process.wait(60), notes()) == (0, ORDERLY)
    await all_gone(children)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
async def test_idle_pools_cost_no_wait_and_no_warning(run, notes, send):
    server = run(APP, *LONG_GRACE, env={"AT_IMPORT": "idle"}).ready()
    children = descendants(server)
    send(server.process.pid, signal.SIGTERM)
    assert (server.process.wait(60), notes()) == (0, ORDERLY)
    assert "WARNING" not in server.stderr
    await all_gone(children)


async def test_work_that_ends_within_the_grace_is_waited_for(run, notes, tmp_path):
    server = run(APP, *LONG_GRACE, env={"IN_LIFESPAN": "brief-child brief-thread"}).ready()
    server.process.terminate()
    server.wait_for("the thread 'uploader'")
    (tmp_path / "release").touch()
    assert server.process.wait(60) == 0
    assert notes().count("finished") == 2 and "WARNING" not in server.stderr


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
async def test_ctrl_c_ends_that_wait(run, loop):
    server = run(APP, *LONG_GRACE, "--loop", loop, env={"IN_LIFESPAN": "stubborn thread"}).ready()
    children = descendants(server)
    server.process.terminate()
    server.wait_for("Ctrl-C exits now")
    server.process.terminate()
    assert server.stop(signal.SIGINT) == 130
    await all_gone(children)


async def test_ctrl_c_ends_that_wait_whichever_thread_it_reaches(run):
    server = run(APP, *LONG_GRACE, env={"IN_LIFESPAN": "thread"}).ready()
    server.process.terminate()
    server.wait_for("Ctrl-C exits now")
    others = [each.id for each in psutil.Process(server.process.pid).threads()][1:]
    os.kill(others[-1], signal.SIGINT)  # Linux offers it to that thread first
    assert server.process.wait(60) == 130


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    "env", [{"IN_LIFESPAN": "aiosqlite child fail"}, {"AT_IMPORT": "thread fail"}], ids=["lifespan", "import"]
)
def test_a_failed_start_exits_with_1_without_the_grace(run, env, workers):
    server = run(APP, *LONG_GRACE, "--workers", workers, env=env)
    assert server.process.wait(90) == 1
    assert "the index is missing" in server.stderr and "the thread" in server.stderr


async def test_export_ends(command, notes):
    exporting = command(
        "export", APP, "site", "--public-url", "https://example.com", AT_IMPORT="thread child"
    )
    assert exporting.process.wait(90) == 0
    assert "the thread 'poller'" in exporting.stderr and notes()[-1] == "atexit on MainThread"


def test_mcp_ends_with_its_input(notes, tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT), "IN_LIFESPAN": "child aiosqlite"}
    done = subprocess.run(
        [*COMMAND, "mcp", APP, "--grace", "1"], input=b"", cwd=tmp_path, env=env, timeout=90
    )
    assert (done.returncode, notes()) == (0, ORDERLY)


async def test_a_reload_leaves_nothing_behind(command, notes, tmp_path):
    app = shutil.copy(APP, tmp_path / "app.py")
    server = command("dev", "app.py", *FREE_PORTS, IN_LIFESPAN="child aiosqlite").ready()
    children = descendants(server)
    with open(app, "a") as source:
        source.write("\n")
    await until(lambda: server.stderr.count("  curl ") == 2, "the reload", timeout=90)
    assert notes() == ORDERLY
    await all_gone(children)
    assert await asyncio.to_thread(server.stop) == 0

"""A child that a skill forks or spawns is an ordinary process, and has nothing of the server's."""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from agentserve.storage.files import exclusive
from agentserve.storage.sqlite.versions import has_wal_reset_bug
from tests.support import wires
from tests.support.processes import COMMAND, FREE_PORTS, ROOT, ServerProcess
from tests.support.waiting import until

pytestmark = pytest.mark.slow

APP = ROOT / "tests/server/children_app.py"
SCRIPT = [str(Path(COMMAND[0]).with_name("agentserve"))]
WAYS = [["--loop", "uvloop"], ["--loop", "asyncio"], ["--workers", "2"]]


async def dial(stack, server, name="http"):
    wire = wires.wire_class(name)(server)
    await wire.connect()
    stack.push_async_callback(wire.disconnect)
    return wire


def port_of(url):
    return urlsplit(url).port


def refuses(address):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as probe:
        return probe.connect_ex(address) != 0


def after_banner(server):
    return server.stderr.partition("  curl ")[2].partition("\n")[2].strip()


@pytest.mark.parametrize("flags", WAYS, ids=" ".join)
async def test_a_child_has_none_of_the_server_s_signal_handling(run, stack, flags):
    server = run(APP, *flags).ready()
    wire = await dial(stack, server, "grpc")  # gRPC's own fork handlers would abort some, and print
    assert await wire.result("at_start") == {"import": -15, "lifespan": [-15, 3]}
    assert await wire.result("signalled", {"number": signal.SIGTERM}) == -15
    assert await wire.result("signalled", {"number": signal.SIGINT}) == 7
    assert await wire.result("at_once") == await wire.result("at_once_sync") == [-15] * 10
    assert await wire.result("programs") == ["[] SIG_DFL default_int_handler set()"] * 2 + ["null"]
    assert (server.stop(), after_banner(server)) == (0, "")


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
async def test_a_bare_fork_s_child_ends_where_it_leaves_the_skill(run, stack, tmp_path, loop):
    server = run(APP, "--loop", loop).ready()
    wire = await dial(stack, server)
    for skill in ("bare", "bare_sync"):
        for ending, status in {"exit": 3, "return": 0, "raise": 1}.items():
            assert await wire.result(skill, {"ending": ending}) == status
    assert server.stderr.count("LookupError: in the child") == 2 and "Skill" not in after_banner(server)
    assert not (tmp_path / "notes.txt").exists()
    assert await (await dial(stack, server, "unix")).result("bare", {"ending": "exit"}) == 3
    assert server.stop() == 0
    assert (tmp_path / "notes.txt").read_text() == "torn down\natexit\n"


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_child_that_outlives_a_killed_server_holds_nothing_of_it(
    run, stack, tmp_path, store_url, workers
):
    flags = ["--workers", workers, "--store", store_url, "--unix", tmp_path / "s", "--grace", 0]
    server = run(APP, *flags, "--mqtt", "local").ready()
    caller = await dial(stack, server, "unix")
    task = (await caller.call("pool_in_task"))["data"]["id"]
    assert await caller.result(op="task.watch", task=task) == [9, 16]
    for name in ("http", "websocket", "grpc", "mqtt"):
        assert (await (await (await dial(stack, server, name)).open("hold")).next())["data"] == "holding"
    child = psutil.Process(await caller.result("linger"))

    assert [connection for connection in child.net_connections("all") if connection.laddr] == []
    assert not [file for file in child.open_files() if "server-" in file.path or "-worker-" in file.path]
    server.process.kill()
    http, grpc = port_of(server.addresses.http), port_of(server.addresses.grpc)
    addresses = [("127.0.0.1", http), ("127.0.0.1", grpc), server.addresses.unix]
    await until(lambda: all(map(refuses, addresses)), "the listeners to close")
    successor = run(APP, *flags, "--port", http, "--grpc-port", grpc).ready()
    assert await (await dial(stack, successor, "grpc")).result("pools", {"method": "fork"}) == [9, 16]
    assert child.status() != psutil.STATUS_ZOMBIE


async def test_a_caller_sees_its_connection_close_while_a_child_lives(run, stack, tmp_path):
    server = run(APP, "--no-tls", "--loop", "asyncio").ready()
    port = port_of(server.addresses.http)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    stack.callback(writer.close)
    writer.write(b"POST /sample/linger HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
    response = await asyncio.wait_for(reader.read(), 60)
    assert psutil.pid_exists(int(response.rpartition(b"\n")[2]))

    assert await (await dial(stack, server)).result("own_descriptors", {"port": port}) == "HTTP/1.1 200 OK"
    assert (tmp_path / "own.txt").read_text() == "written\n"
    assert server.stop() == 0 and refuses(("127.0.0.1", port))


@pytest.mark.parametrize(("uses_grpc", "outcome"), [("1", "0801"), ("", "Start the child by `spawn`")])
async def test_a_forked_child_makes_rpcs_if_the_module_imports_grpc(run, stack, uses_grpc, outcome):
    server = run(APP, "--no-tls", env={"USES_GRPC": uses_grpc}).ready()
    wire = await dial(stack, server)
    port = port_of(run(APP, "--no-tls").ready().addresses.grpc)
    assert outcome in await wire.result("rpc_from_child", {"port": port})
    await wire.result("linger")
    assert await (await dial(stack, server, "grpc")).result("at_start")
    assert (server.stop(), after_banner(server)) == (0, "")
    assert refuses(("127.0.0.1", port_of(server.addresses.grpc)))


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (SCRIPT, ["run", "app"]),
        (COMMAND, ["run", "app.py"]),
        (COMMAND, ["run", "src/shop/app.py", "--workers", "2"]),
        (SCRIPT, ["dev", "src/shop/app.py"]),
    ],
    ids=["script", "module", "workers", "dev"],
)
async def test_pools_work_by_every_start_method(stack, tmp_path, command, arguments):
    (package := tmp_path / "src/shop").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(APP, package / "app.py" if "shop" in arguments[1] else tmp_path / "app.py")
    server = ServerProcess([*arguments, *FREE_PORTS], tmp_path, command=command)
    stack.callback(server.kill)
    wire = await dial(stack, server.ready(), "unix")
    for method in ("fork", "spawn", "forkserver"):
        assert await wire.result("pools", {"method": method}) == [9, 16]
    assert server.stop() == 0
    assert server.stderr.count("  curl ") == 1
    of_sqlite = "--workers" in arguments and has_wal_reset_bug()
    assert server.stderr.count("WARNING") == server.stderr.count("WAL-reset") == of_sqlite


def test_an_mcp_client_sees_the_end_of_the_output_while_a_child_lives(tmp_path):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    requests = [
        ("initialize", hello),
        ("tools/call", {"name": "pools", "arguments": {"method": "spawn"}}),
        ("tools/call", {"name": "linger"}),
    ]
    lines = [
        json.dumps({"jsonrpc": "2.0", "id": index, "method": method, "params": params})
        for index, (method, params) in enumerate(requests)
    ]
    pipe = subprocess.PIPE
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "start_new_session": True}
    with subprocess.Popen(
        [*COMMAND, "mcp", APP, "--grace", "90"], stdin=pipe, stdout=pipe, **options
    ) as server:
        try:
            output, _ = server.communicate("\n".join(lines).encode(), timeout=120)
            results = {reply["id"]: reply["result"] for reply in map(json.loads, output.splitlines())}
            assert results[1]["structuredContent"] == {"result": [9, 16]}
            assert psutil.pid_exists(results[2]["structuredContent"]["result"])
            assert server.returncode == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def test_an_embedded_server_leaves_signals_alone_and_keeps_its_port_from_a_fork(tmp_path):
    program = """
import asyncio, multiprocessing, signal, socket, time
from agentserve import Agent, Server

async def main():
    def ping() -> None: ...
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: (theirs.send(signal.getsignal(signal.SIGTERM)), theirs.recv()))
    async with Server(Agent("a", skills=[ping]), port=0, no_grpc=True, mqtt="off") as server:
        port = int(server.addresses.http.rpartition(":")[2])
        child.start()
        print(ours.recv().name)
    print(socket.socket().connect_ex(("127.0.0.1", port)) != 0)
    ours.send(None)

asyncio.run(main())
"""
    done = subprocess.run([COMMAND[0], "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["SIG_IGN", "True"], done.stderr


def test_a_file_s_lock_ends_although_a_child_has_a_copy_of_its_descriptor(tmp_path):
    with (
        open(tmp_path / "log", "w") as file,
        open(tmp_path / "log") as other,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()]),
    ):
        with exclusive(file.fileno()), pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.close()
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)

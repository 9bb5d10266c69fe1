"""The choice of event loop, and what a skill cannot do to it."""

import asyncio
import socket
import ssl
from urllib.parse import urlsplit

import pytest

from agentserve import Server
from agentserve.testing import TestClient
from tests.server import loops_app
from tests.support import wires
from tests.support.processes import ROOT

APP = ROOT / "tests/server/loops_app.py"
FIVE = ("http", "websocket", "grpc", "mqtt", "unix")
LOOPS = ("uvloop", "asyncio")


async def dial(stack, server, name="http"):
    wire = wires.wire_class(name)(server)
    await wire.connect()
    stack.push_async_callback(wire.disconnect)
    return wire


async def hold_on(callers):
    calls = [await wire.open("hold") for wire in callers]
    assert [(await call.next())["data"] for call in calls] == ["holding"] * len(calls)
    return calls


async def drain(server, calls):
    server.process.terminate()
    await asyncio.to_thread(server.wait_for, "Waiting up to 25 s")
    (server.folder / "release").touch()
    for call in calls:
        assert [frame["data"] for frame in await call.rest()] == ["released", None]
    assert await asyncio.to_thread(server.process.wait, 60) == 0


@pytest.mark.parametrize(("patched", "workers"), [("call", 1), ("import", 1), ("import", 2)])
async def test_nest_asyncio_works_on_the_standard_loop(run, stack, store_url, patched, workers):
    flags = ["--loop", "asyncio", "--mqtt", "local", "--workers", workers, "--store", store_url]
    server = run(APP, *flags, env={"NEST": patched}).ready()
    callers = [await dial(stack, server, name) for name in FIVE]
    held = await hold_on(callers)
    for wire in callers:
        assert await wire.result("kind") == "asyncio"
        assert await wire.result("nested_among_others", {"apply": patched == "call"}) == 1
        assert await wire.result("loop_of_its_own") == 1
        task = (await wire.call("nested_task"))["data"]["id"]
        assert await wire.result(op="task.watch", task=task) == 1
    together = [wire.result("nested", {"seconds": 0.05}) for wire in callers * 3]
    assert await asyncio.gather(*together) == [1] * 15
    await drain(server, held)
    assert "ERROR" not in server.stderr and "Traceback" not in server.stderr, server.stderr


@pytest.mark.parametrize(
    ("patched", "apply", "advice"),
    [("", True, "nest_asyncio needs"), ("import", False, "nest_asyncio needs"), ("", False, "plain `def`")],
)
async def test_on_uvloop_the_logged_error_names_the_setting(run, stack, patched, apply, advice):
    server = run(APP, env={"NEST": patched}).ready()
    wire = await dial(stack, server)
    assert (await wire.problem("nested", {"apply": apply}))["status"] == 500
    line = next(line for line in server.wait_for("ERROR").stderr.splitlines() if "ERROR" in line)
    assert advice in line and "--loop asyncio" in line
    assert await wire.result("kind") == "uvloop"
    assert server.stop() == 0


def test_so_does_that_of_a_lifespan(run):
    server = run(APP, env={"NEST": "lifespan"})
    assert server.process.wait(90) == 1 and "--loop asyncio" in server.stderr


@pytest.mark.parametrize("loop", LOOPS)
async def test_nothing_that_escapes_a_task_or_a_callback_stops_the_loop(run, stack, loop):
    server = run(APP, "--mqtt", "local", env={"AGENTSERVE_LOOP": loop}).ready()
    callers = [await dial(stack, server, name) for name in FIVE]
    held = await hold_on(callers)
    wire = callers[0]
    assert await wire.result("kind") == loop
    assert set(await wire.result("no_delay", {"port": urlsplit(server.addresses.http).port})) == {True}
    assert await wire.result("escape", {"way": "stop"}) == "went on"
    for name, interrupt in [("SystemExit", False), ("KeyboardInterrupt", True)]:
        assert await wire.result("escape", {"way": "awaited", "interrupt": interrupt}) == name
        for way in ("forgotten", "callback", "timer"):
            assert await wire.result("escape", {"way": way, "interrupt": interrupt}) == "went on"
            server.wait_for(f"{name}: {way}")
    await drain(server, held)
    assert "awaited" not in server.stderr


@pytest.mark.parametrize("loop", LOOPS)
def test_nor_that_of_a_blocking_test_client(loop, caplog):
    with TestClient(loops_app.agent, loop=loop) as client:
        assert client.call("sample/escape", {"way": "callback"}) == "went on"
        assert client.call("sample/escape", {"way": "awaited"}) == "SystemExit"
        assert client.call("sample/kind") == loop
    assert "A callback raised SystemExit('callback')" in caplog.text


def test_a_server_stops_though_a_tls_connection_was_closed_before(tmp_path):
    """The stop closes it again, which not every version of the standard loop takes well."""

    async def main():
        async with Server(loops_app.agent, **options) as server:
            address, trust = urlsplit(server.addresses.http), ssl.create_default_context(cafile=server.ca)
            return await asyncio.to_thread(ask_and_stay, address.port, trust)

    def ask_and_stay(port, trust):
        caller = trust.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost")
        caller.sendall(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
        with caller.makefile("rb") as reply:
            return caller, reply.read()  # it never acknowledges the close

    options = {"port": 0, "no_grpc": True, "state_dir": tmp_path, "grace": 0}
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        caller, reply = runner.run(main())
        caller.close()
    assert reply.startswith(b"HTTP/1.1 200")

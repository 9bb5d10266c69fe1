import asyncio
import contextlib
import logging
import subprocess
import sys
from collections.abc import AsyncIterator

import anyio
import pytest

from agentserve import Agent, Client, Problem
from agentserve.testing import TestClient
from tests.support import raising_app, wires
from tests.support.processes import ROOT
from tests.support.waiting import until


async def fail_in_every_way(wire):
    for skill, params in raising_app.requests():
        problem = await wire.problem(skill, params, agent="raising")
        assert (problem["status"], problem["code"]) == (500, "internal"), (skill, params)
    for error in ("SystemExit", "KeyboardInterrupt"):
        assert await wire.result("unawaited", {"error": error}, agent="raising") == "failed"


@pytest.fixture
def quiet():
    """Hundreds of tracebacks take seconds to format."""
    logging.disable(logging.ERROR)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.only_on("http", "websocket", "unix", "grpc", "mqtt")
async def test_any_exception_fails_its_own_call(wire_to, quiet):
    await fail_in_every_way(await wire_to([raising_app.agent]))


async def test_a_server_process_and_its_other_calls_go_on(run):
    server = await asyncio.to_thread(run("tests.support.raising_app:agent").ready)
    wire = wires.wire_class("websocket")(server)
    await wire.connect()
    try:
        other = await wire.open("echo", agent="raising")
        await fail_in_every_way(wire)
        await other.send("input", data="still here")
        assert (await other.next())["data"] == "still here"
    finally:
        await wire.disconnect()
    assert "SystemExit: 2" in server.stderr
    assert await asyncio.to_thread(server.stop) == 0


async def test_any_exception_fails_its_own_task(serve, store_url, quiet):
    server = await serve([raising_app.agent], store=store_url)

    async def outcome(skill, params):
        task = await client.submit(f"agent+{server.addresses.http}/raising/{skill}", params)
        with pytest.raises(Problem) as failed:
            await task.result()
        return failed.value.code

    async with Client(ca=server.ca, allow_networks=["127.0.0.1"]) as client:
        codes = await asyncio.gather(*(outcome(*request) for request in raising_app.requests()))
    assert set(codes) == {"internal"}


def test_a_test_client_shows_the_exit_as_the_cause():
    with TestClient(raising_app.agent) as client, pytest.raises(Problem) as failed:
        client.call("plain", {"error": "SystemExit"})
    assert failed.value.__cause__.code == 2


HOST = """
import asyncio, signal, sys
from agentserve import Agent
from agentserve.testing import TestClient

async def interrupted() -> None:
    signal.raise_signal(signal.SIGINT)

async def own():
    sys.exit(7)

async def main():
    async with TestClient(Agent("a", skills=[interrupted])) as client:
        await (client.call("interrupted") if sys.argv[1] == "ctrl-c" else asyncio.gather(own()))

signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.new_event_loop().run_until_complete(main())
"""


@pytest.mark.parametrize(("ending", "status"), [("ctrl-c", -2), ("exit", 7)])
def test_a_host_still_ends_by_ctrl_c_and_by_its_own_exit(ending, status):
    ended = subprocess.run([sys.executable, "-c", HOST, ending], cwd=ROOT, capture_output=True, timeout=120)
    assert ended.returncode == status, ended.stderr


async def test_a_hosts_task_factory_is_used_and_put_back():
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, work, **options):
        made.append(work.__qualname__)
        return asyncio.Task(work, loop=loop, **options)

    async def cancelled_at_once() -> bool:
        return asyncio.create_task(raising_app.tool("SystemExit")).cancel()

    loop.set_task_factory(factory)
    async with TestClient(Agent("a", skills=[cancelled_at_once])) as client:
        assert await client.call("cancelled_at_once")
    assert (loop.get_task_factory(), made.count("tool")) == (factory, 1)


@pytest.mark.only_on("http", "websocket", "unix", "grpc")
@pytest.mark.parametrize("group", [asyncio.TaskGroup, anyio.create_task_group])
@pytest.mark.parametrize("fails", [False, True])
async def test_a_caller_that_leaves_a_stream_in_a_task_group_is_no_failure(wire_to, caplog, group, fails):
    async def flood() -> AsyncIterator[str]:
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(2):
                await stack.enter_async_context(group())
            try:
                while True:
                    yield "x" * 20000
            finally:
                assert not fails, "a fault in the clean-up"

    wire = await wire_to([Agent("sample", skills=[flood])])
    await (await wire.open("flood")).next()
    await wire.disconnect()
    await until(lambda: wire.server.runtime.dispatcher.in_flight == 0)
    errors = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert (len(errors), "a fault in the clean-up" in caplog.text) == (fails, fails)

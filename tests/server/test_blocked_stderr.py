"""Real servers whose stderr is a pipe, which the test reads only when it chooses."""

import asyncio
import contextlib
import io
import json
import os
import re
import resource
import signal
import socket
import subprocess

import httpx
import pytest

from tests.support.processes import COMMAND, ROOT
from tests.support.waiting import until
from tests.support.wires.http import http_client

pytestmark = pytest.mark.slow

APP = """
import logging, multiprocessing, os, warnings
from agentserve import skill

if os.environ.get("OWN_LOGGING"):
    logging.basicConfig()

@skill
async def shout(count: int, size: int = 1000, crash: bool = False) -> int:
    for number in range(count):
        logging.getLogger("app").warning("<%d %d %s>", os.getpid(), number, "x" * size)
    if crash:
        os._exit(3)
    return os.getpid()

@skill
async def warn() -> None:
    warnings.warn("an old API")

@skill
def fork() -> int:
    child = multiprocessing.get_context("fork").Process(target=logging.warning, args=["from the child"])
    child.start()
    child.join()
    return child.exitcode
"""


class Piped:
    def __init__(self, folder, *flags, full=False, named=True, source=APP, env=None):
        (folder / "app.py").write_text(source)
        if named:
            os.mkfifo(fifo := folder / "stderr")
            ends = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
        else:
            ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._reading, self.shared, self._text = ends[0], io.FileIO(ends[1], "w"), bytearray()
        while full and self.shared.write(b"\n" * 4096):
            pass
        os.set_blocking(ends[1], True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        flags = ["--port", self.port, "--no-tls", "--no-grpc", "--no-unix", "--mqtt", "off", *flags]
        self.process = subprocess.Popen(
            [*COMMAND, "run", "app", *map(str, flags)],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
            stderr=self.shared,
            start_new_session=True,
        )

    async def request(self, method, path, **params):
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{self.port}", timeout=60) as http:
            return await http.request(method, path, json=params)

    async def call(self, skill, **params):
        return (await self.request("POST", f"/app/{skill}", **params)).raise_for_status().json()

    async def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return (await self.request("GET", "/readyz")).is_success

    async def dropped(self):
        metrics = (await self.request("GET", "/metrics")).text
        return float(re.search(r"^agentserve_log_lines_dropped_total (.*)", metrics, re.MULTILINE)[1])

    def read(self):
        """All so far."""
        with contextlib.suppress(BlockingIOError):
            while more := os.read(self._reading, 1 << 20):
                self._text += more
        return self._text.decode()

    async def exit_code(self):
        return await asyncio.to_thread(self.process.wait, 60)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.shared.close()
        os.close(self._reading)


@pytest.fixture
def piped(tmp_path, stack):
    async def start(*flags, **options):
        server = stack.enter_context(contextlib.closing(Piped(tmp_path, *flags, **options)))
        await until(server.is_ready, timeout=90)
        return server

    return start


def numbers(text, size=1000):
    return [int(number) for number in re.findall(rf"<\d+ (\d+) x{{{size}}}>", text)]


@pytest.mark.parametrize(
    ("log_format", "env"), [("text", {}), ("text", {"OWN_LOGGING": "1"}), ("json", {})], ids=str
)
async def test_lines_are_dropped_counted_and_reported(piped, log_format, env):
    server = await piped("--log-format", log_format, env=env, named=log_format == "text")
    await server.call("shout", count=2000)
    assert await server.dropped() == 0
    await server.call("shout", count=4000)
    dropped = int(await server.dropped())
    assert dropped > 0 and os.get_blocking(server.shared.fileno())
    await until(lambda: "were dropped" in server.read())
    await server.call("warn")
    await until(lambda: "an old API" in server.read())
    text = server.read()
    assert numbers(text) == [*range(2000), *range(4000 - dropped)]
    assert re.findall(r"(\d+) log lines were dropped", text) == [str(dropped)]
    assert text.rindex("x>") < text.index("were dropped") < text.index("an old API")
    if log_format == "json":
        assert all(json.loads(line)["level"] for line in text.splitlines())


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_server_starts_serves_and_stops_though_nothing_is_ever_read(piped, workers, store_url):
    flags = ["--store", store_url, "--workers", workers, "--log-calls", "--log-level", "debug"]
    server = await piped(*flags, full=True)
    await server.call("shout", count=5000)
    await server.call("warn")
    assert await server.call("fork") == 0
    assert all([await server.dropped() > 0 for _ in range(4)])
    server.process.terminate()
    assert await server.exit_code() == 0


async def test_a_failed_start_ends_though_nothing_is_ever_read(tmp_path):
    with contextlib.closing(Piped(tmp_path, full=True, source="1 / 0")) as server:
        assert await server.exit_code() == 1


async def test_a_failed_start_is_shown(tmp_path):
    with contextlib.closing(Piped(tmp_path, source="1 / 0")) as server:
        assert await server.exit_code() == 1
        assert re.search(r"(?s)ZeroDivisionError.*\nerror: Importing app failed", server.read())


async def test_long_lines_of_two_workers_stay_whole_and_outlast_the_exit(piped):
    server = await piped("--workers", 2)
    pids = []
    while len(set(pids)) < 2:
        pids.append(await server.call("shout", count=10, size=20_000))
    server.process.terminate()
    await until(lambda: server.read() and server.process.poll() is not None)
    assert len(numbers(server.read(), 20_000)) == 10 * len(pids)


async def test_the_last_lines_of_a_child_and_of_a_crash_appear_once(piped):
    server = await piped()
    assert await server.call("fork") == 0
    with pytest.raises(httpx.TransportError):
        await server.call("shout", count=20, crash=True)
    assert await server.exit_code() == 3
    assert (numbers(server.read()), server.read().count("from the child")) == ([*range(20)], 1)


async def test_lines_that_a_full_disk_refuses_are_reported_later(run, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    server = run("app", "--no-tls", "--no-grpc").ready()
    async with http_client(server) as http:
        for limit, count in ((1_000_000, 1200), (resource.RLIM_INFINITY, 1)):
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            assert (await http.post("/app/shout", json={"count": count})).is_success
    (dropped,) = re.findall(r"^\S+ WARNING agentserve: (\d+) log lines were", server.stderr, re.MULTILINE)
    assert numbers(server.stderr) == [*range(1200 - int(dropped)), 0]

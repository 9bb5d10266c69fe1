"""A real process with a low `ulimit -n`."""

import asyncio
import contextlib
import errno
import json
import socket
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from agentserve import Agent, Client
from agentserve.core.problems import Problem
from agentserve.security.auth.api_keys import KeyEntry, digest, file_content, new_key
from agentserve.security.development_ca import development_tls
from tests.support.processes import COMMAND
from tests.support.waiting import until
from tests.support.wires import wire_class
from tests.support.wires.http import http_client

LIMIT = 128
SAID = "out of file descriptors"


@pytest.fixture
def start(run):
    def started(*flags):
        command = ["sh", "-c", f'ulimit -n {LIMIT} && exec "$@"', "sh", *COMMAND]
        return run("tests.server.descriptors_app", *flags, command=command).ready()

    return started


@pytest.fixture
def unix(stack):
    async def connected(server):
        wire = wire_class("unix")(server)
        await wire.connect()
        stack.push_async_callback(wire.disconnect)
        return wire

    return connected


async def post(server, path="/sample/add", **options):
    """On a new connection."""
    async with http_client(server) as http:
        return await http.post(path, **options)


async def is_served(server, **options):
    return (await post(server, **options)).status_code == 200


async def refuses_new_connections(server, unix):
    refusal = await post(server, json={"a": "x" * 200_000})
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    assert refusal.json()["started"] is False and "ulimit -n" in refusal.json()["detail"]
    tls = ssl.create_default_context(cafile=server.ca) if server.ca else None
    with pytest.raises(InvalidStatus) as handshake:
        await connect(server.addresses.http.replace("http", "ws") + "/ws", ssl=tls, proxy=None)
    assert handshake.value.response.status_code == 503
    problem = await (await unix(server)).problem("add")
    assert (problem["status"], problem["retry_after"], problem["started"]) == (503, 1, False)
    async with http_client(server) as http:
        assert (await http.get("/healthz")).status_code == 200


def said_it_once(server):
    assert server.stderr.count(SAID) == 1 and "ulimit -n" in server.stderr, server.stderr
    assert "Traceback" not in server.stderr


@pytest.mark.parametrize("flags", [[], ["--no-tls"], ["--no-tls", "--workers", "2"]], ids=" ".join)
async def test_more_connections_than_descriptors(start, unix, flags):
    server = start(*flags)
    own = await unix(server)
    assert await own.result("add") == 1
    url, tls = urlsplit(server.addresses.http), server.ca and ssl.create_default_context(cafile=server.ca)
    statuses = []
    with contextlib.ExitStack() as crowd:
        while statuses[-20:] != [b"503"] * 20:  # so with two workers, it is likely that both are full
            caller = crowd.enter_context(socket.create_connection((url.hostname, url.port), 30))
            if tls:
                caller = crowd.enter_context(tls.wrap_socket(caller, server_hostname=url.hostname))
            caller.sendall(b"POST /sample/add HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n\r\n")
            statuses.append(caller.recv(4096).split()[1])
            assert len(statuses) < 20 * LIMIT
        assert set(statuses) == {b"200", b"503"}
        await own.result("opens")  # some were kept from the connections
        if "--workers" not in flags:
            for _ in range(20):  # callers that say nothing keep nobody from an answer
                crowd.enter_context(socket.create_connection((url.hostname, url.port), 30))
            await refuses_new_connections(server, unix)
            said_it_once(server)
    await until(lambda: is_served(server))
    assert server.stop() == 0


async def test_more_grpc_connections_than_descriptors(start, unix):
    server = start("--no-tls")
    own = await unix(server)

    async def check(channels):
        target, options = server.addresses.grpc.partition("://")[2], [("grpc.use_local_subchannel_pool", 1)]
        channel = await channels.enter_async_context(grpc.aio.insecure_channel(target, options))
        rpc = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)
        return (await rpc.code()).name

    async with contextlib.AsyncExitStack() as crowd:
        assert {await check(crowd) for _ in range(LIMIT)} == {"OK", "UNAVAILABLE"}
        await own.result("opens")

    async def served():
        async with contextlib.AsyncExitStack() as one:
            return await check(one) == "OK"

    await until(served)


async def test_a_skill_uses_them_all(start, unix, store_url, tmp_path):
    server = start("--store", store_url, "--audit-dir", tmp_path / "audit")
    own = await unix(server)
    tasks = [(await own.call("work"))["data"]["id"] for _ in range(8)]

    async def all_are(status):
        found = await asyncio.gather(*(own.result(op="task.get", task=task) for task in tasks))
        assert not any(task.get("error") for task in found), server.stderr
        return {task["status"] for task in found} == {status}

    async def none_left():
        frame = await own.call("opens")
        return frame if frame["event"] == "error" else None

    await until(lambda: all_are("running"))
    await own.result("leak")
    problem = await until(none_left)
    assert (problem["status"], problem["retry_after"], "started" in problem) == (503, 1, False)
    await refuses_new_connections(server, unix)
    # More at once than Redis's pool has connections for.
    await asyncio.gather(*(all_are("running") for _ in range(8)))
    await own.result("go")
    await until(lambda: all_are("succeeded"))
    async with Client() as client:
        with pytest.raises(Problem, match=SAID):
            await client.call("agent+unix://sample/add", {})
    said_it_once(server)

    await own.result("free")
    await own.result("opens")
    await until(lambda: is_served(server))
    tasks = [(await own.call("work"))["data"]["id"]]
    await until(lambda: all_are("succeeded"))
    assert server.stop() == 0
    lines = [line for file in (tmp_path / "audit").iterdir() for line in file.read_text().splitlines()]
    ran = [record for record in map(json.loads, lines) if record["op"] == "task.run"]
    assert [record["outcome"] for record in ran] == ["succeeded"] * 9


async def test_files_that_change_meanwhile_are_not_missed(start, unix, tmp_path):
    def write_keys(*keys):
        entries = [KeyEntry(subject="ann", sha256=digest(key)) for key in keys]
        (tmp_path / "draft").write_bytes(file_content(entries))
        (tmp_path / "draft").replace(tmp_path / "keys.json")

    def certificate(name):
        (tmp_path / name).mkdir()
        files = development_tls(tmp_path / name, [])
        (tmp_path / "server.pem").write_bytes(Path(files.cert).read_bytes())
        return str(files.development_ca)

    old, new = new_key(), new_key()
    write_keys(old)
    trusted = certificate("first")
    server = start("--api-keys", "keys.json", "--tls-cert", "server.pem")
    server.ca = trusted
    own = await unix(server)
    await own.result("leak", meta={"x-api-key": old})
    write_keys(new)
    server.ca = certificate("second")

    async def revoked():
        return (await own.call("add", meta={"x-api-key": old})).get("status") == 401

    await until(revoked)
    assert (await post(server)).status_code == 503
    await own.result("free", meta={"x-api-key": new})
    await until(lambda: is_served(server, headers={"x-api-key": new}))
    said_it_once(server)


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENFILE, errno.ENOENT])
async def test_a_shortage_is_known_behind_a_library_s_own_error(web, number):
    agent = Agent("sample")

    @agent.skill
    async def fetch() -> None:
        raise RuntimeError("no connection") from ExceptionGroup("each try", [OSError(number, "refused")])

    response = await (await web(agent)).post("/sample/fetch")
    assert response.status_code == (500 if number == errno.ENOENT else 503)

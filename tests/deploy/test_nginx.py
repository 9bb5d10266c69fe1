"""deploy/nginx.conf in a real nginx, with only its addresses changed."""

import socket
import subprocess
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from agentserve.descriptors.addresses import Addresses
from tests.support import wires
from tests.support.processes import ROOT
from tests.support.waiting import until
from tests.support.wires.http import http_client

pytestmark = pytest.mark.slow


@pytest.fixture(params=["public_url", "trusted_proxies"])
async def outside(request, serve, sample, tmp_path):
    """The server as its callers see it."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        web, rpc = (f"127.0.0.1:{claimed.getsockname()[1]}" for claimed in (first, second))
        addresses = Addresses(f"http://{web}/ai", f"grpc://{rpc}")
        told = {request.param: addresses.http if request.param == "public_url" else "127.0.0.1"}
        server = await serve(sample, no_tls=True, public_grpc_url=addresses.grpc, **told)
    site = (ROOT / "deploy/nginx.conf").read_text()
    for theirs, ours in {
        "agent:8443": urlsplit(server.addresses.http).netloc,
        "agent:50051": urlsplit(server.addresses.grpc).netloc,
        "listen 8080": f"listen {web}",
        "listen 8081": f"listen {rpc}",
    }.items():
        site = site.replace(theirs, ours)
    folders = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    whole = (
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {site} }}"
    )
    (tmp_path / "nginx.conf").write_text(whole)
    with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            await until((tmp_path / "pid").exists)
            yield SimpleNamespace(addresses=addresses, ca=None)
        finally:
            nginx.kill()


async def test_server_sent_events_are_not_held_back(outside, probe):
    async with (
        http_client(outside) as http,
        http.stream("POST", "/sample/trickle", headers={"accept": "text/event-stream"}) as response,
    ):
        lines = response.aiter_lines()
        assert [await anext(lines), await anext(lines)] == [
            "event: chunk",
            'data: {"event":"chunk","data":"first"}',
        ]
        probe.release.set()
        assert "event: result" in [line async for line in lines]


@pytest.mark.parametrize("name", ["websocket", "grpc"])
async def test_two_way_transports(outside, stack, name):
    wire = wires.wire_class(name)(outside)
    await wire.connect()
    stack.push_async_callback(wire.disconnect)
    call = await wire.open("greet")
    await call.send("answer", question=(await call.next())["data"]["id"], data="casual")
    assert (await call.last())["data"] == "Hi"


async def test_every_published_address_is_the_outside_one(outside):
    base = outside.addresses.http
    async with http_client(outside) as http:
        accepted = await http.post("/sample/add/", json={"a": 1}, headers={"prefer": "respond-async"})
        assert accepted.headers["location"].startswith(f"{base}/tasks/")
        assert (await http.get(accepted.headers["location"])).json()["id"] == accepted.json()["id"]
        registry = (await http.get(base.removesuffix("/ai") + "/.well-known/agents.json")).json()
        transport = (await http.get(registry["agents"]["sample"])).json()["transport"]
    assert [transport[name] for name in ("https", "wss", "grpc")] == [
        f"{base}/sample",
        f"{outside.addresses.websocket}/sample",
        outside.addresses.grpc,
    ]

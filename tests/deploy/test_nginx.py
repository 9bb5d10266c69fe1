"""One server behind deploy/nginx.conf."""

import pytest

from agentserve import Agent, Principal
from tests.support import wires
from tests.support.wires.http import http_client

pytestmark = pytest.mark.slow


@pytest.fixture(params=["public_url", "trusted_proxies"])
async def outside(request, serve, sample, proxy):
    """The server as its callers see it."""
    told = {request.param: proxy.addresses.http if request.param == "public_url" else "127.0.0.1"}
    await proxy.start(await serve(sample, no_tls=True, public_grpc_url=proxy.addresses.grpc, **told))
    return proxy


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


async def test_it_keeps_back_only_the_metrics_and_a_caller_s_claimed_address(serve, proxy):
    def address() -> None: ...

    def auth(meta):
        seen.append(meta.peer.address)
        return Principal("ada")

    seen = []
    agent = Agent("metrics-reporter", skills=[address], auth=auth)
    await proxy.start(await serve(agent, no_tls=True, trusted_proxies="127.0.0.0/8"))
    async with http_client(proxy, headers={"x-forwarded-for": "198.51.100.1"}) as http:
        paths = ("/metrics", "/metrics/", "/%6detrics", "/metrics-reporter/address")
        assert [(await http.get(path)).status_code for path in paths] == [403, 403, 403, 200]
    assert seen == ["127.0.0.1"]

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.sample import sample_agent
from tests.support.wires.websocket import Wire

PAGE = "https://app.example.com"


async def test_a_foreign_host_is_refused_on_loopback(web, sample):
    http = await web(sample, public_url="https://agents.example.com", allow_hosts="inner.example")
    for host in ("localhost:1", "[::1]:2", "agents.example.com", "Inner.Example:8443"):
        assert (await http.get("/sample/raw", headers={"host": host})).status_code == 200
    assert (await http.get("/healthz", headers={"host": "rebound.example"})).status_code == 200
    refused = await http.get("/sample/raw", headers={"host": "rebound.example"})
    assert (refused.status_code, "--allow-hosts" in refused.json()["detail"]) == (403, True)
    for host in ("localhost/evil", "localhost@evil", "localhost:99999", "[:::]"):
        assert (await http.get("/sample/agent.json", headers={"host": host})).status_code == 400


async def test_a_browser_s_cross_site_request_is_refused(web, sample, probe):
    http = await web(sample)
    for headers in (
        {"origin": PAGE},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ):
        refused = await http.post("/sample/facts", headers=headers)
        assert (refused.status_code, "--allow-origins" in refused.json()["detail"]) == (403, True)
    assert probe.log == []
    for headers in ({"origin": http.server.addresses.http}, {"sec-fetch-site": "none"}):
        assert (await http.post("/sample/facts", headers=headers)).status_code == 200


async def test_cors_for_an_allowed_origin_while_auth_is_on(web, probe):
    http = await web(sample_agent(probe, auth=lambda meta: None), allow_origins=[PAGE])
    asked = {
        "origin": PAGE,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    preflight = await http.options("/sample/add", headers=asked)
    assert (preflight.is_success, preflight.headers["access-control-allow-headers"]) == (
        True,
        "authorization",
    )
    error = await http.post("/sample/add", headers={"origin": PAGE, "sec-fetch-site": "cross-site"})
    assert (error.status_code, error.headers["access-control-allow-origin"]) == (401, PAGE)
    assert "location" in error.headers["access-control-expose-headers"].lower()


async def test_a_websocket_from_another_site_is_refused(serve, sample):
    server = await serve(sample, allow_origins=[PAGE])
    with pytest.raises(InvalidStatus) as raised:
        await Wire(server).connect(origin="https://evil.example")
    assert b"--allow-origins" in raised.value.response.body
    wire = Wire(server)
    await wire.connect(origin=PAGE)
    assert await wire.result("add", {"a": 1}) == 1
    await wire.disconnect()

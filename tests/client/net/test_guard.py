"""The guard at every stage. All dialling is by a stub, which reaches only the test's own server."""

import httpx2
import pytest

from agentserve import SetupError
from agentserve.client.errors import AddressRefused, FetchFailed, NoTransport
from agentserve.client.net.fetching import Trail
from agentserve.client.net.guard import Guard
from agentserve.client.net.trust import client_context
from agentserve.client.resolution import Endpoint
from agentserve.client.resolving.endpoints import guarded
from tests.support.fixtures.internet import PUBLIC, REGISTRY, descriptor

PLANNER = "agent://example.com/planner"
TOKEN = {"authorization": "Bearer secret"}
NOT_PUBLIC = [
    *("10.1.2.3", "172.31.0.1", "192.168.1.1", "127.0.0.2", "169.254.7.7", "0.0.0.0", "100.64.0.1"),
    *("224.0.0.1", "255.255.255.255", "192.0.0.9", "::1", "::", "fd00::1", "fe80::1", "fec0::1", "ff0e::1"),
    *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"),
]


async def test_addresses_that_are_not_public_are_refused(internet):
    resolver = internet.resolver()
    for number, address in enumerate(NOT_PUBLIC):
        internet.names[f"n{number}.example"] = [address]
        for host in (f"n{number}.example", f"[{address}]" if ":" in address else address):
            with pytest.raises(AddressRefused, match="allow_networks"):
                await resolver.resolve(f"agent://{host}/planner")
    assert internet.dialled == []


async def test_only_the_approved_addresses_of_a_name_are_given(internet):
    public = ["2606:4700::1", "64:ff9b::5db8:d822"]
    internet.names["mixed.example"] = ["10.0.0.1", f"::ffff:{PUBLIC}", *public]
    assert await internet.guard().check("mixed.example", 443) == [PUBLIC, *public]
    assert await internet.guard("10.0.0.0/8, fd00::/8").check("mixed.example", 80, plain=True) == ["10.0.0.1"]


async def test_plain_text_needs_an_allowance(internet):
    with pytest.raises(AddressRefused, match="without TLS"):
        await internet.resolver().resolve("agent+http://example.com/planner")
    assert internet.dialled == []


@pytest.mark.parametrize("host", ["straße.example", "βόλος.example", "a\u200db.example"])
async def test_a_name_that_could_mean_two_hosts_is_never_an_endpoint(internet, host):
    internet.names[host] = internet.names[host.encode("idna").decode()] = [PUBLIC]
    with pytest.raises(AddressRefused, match="xn-- form"):
        await guarded(
            [Endpoint("https", f"https://{host}/planner")], internet.guard(), Trail("https://example.com")
        )
    assert internet.dialled == []


def test_a_bad_network_is_named():
    with pytest.raises(SetupError, match="'intranet'"):
        Guard(["intranet"])


async def test_the_next_address_is_tried():
    async def resolve(host, port):
        return [PUBLIC, "93.184.216.35"]

    async def connect(address, port):
        if address == PUBLIC:
            raise ConnectionRefusedError
        return address

    assert await Guard((), resolve, connect).open_socket("example.com", 443) == "93.184.216.35"


async def test_the_checked_address_is_dialled_and_each_connection_is_checked(internet, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{internet.port}")
    internet.put("example.com/", b"hi", set_cookie="who=first")
    async with internet.guard().http_client(client_context(internet.tls.development_ca)) as client:
        assert (await client.get("https://example.com/")).text == "hi"
        assert (internet.looked_up, internet.dialled) == (["example.com"], [(PUBLIC, 443)])
        await client.get("https://example.com/")
        assert "cookie" not in internet.seen[1].headers
        internet.names["example.com"] = ["10.0.0.7"]
        with pytest.raises(AddressRefused):
            await client.get("https://example.com/")
        internet.names["impostor.example"] = [PUBLIC]
        with pytest.raises(httpx2.ConnectError, match="certificate"):
            await client.get("https://impostor.example/")
    assert set(internet.dialled) == {(PUBLIC, 443)}


@pytest.mark.parametrize(
    "url",
    [
        "https://inside.example/agent.json",
        "http://example.com/agent.json",
        "file:///agent.json",
        "ftp://example.com/agent.json",
        "https://me:pw@example.com/agent.json",
        "https://example.com:x/agent.json",
    ],
)
@pytest.mark.parametrize("by", ["registry", "redirect", "did"])
async def test_a_document_cannot_steer_a_fetch(internet, url, by):
    internet.put(REGISTRY, {"agents": {"planner": url if by == "registry" else "/moved"}})
    internet.put("example.com/moved", status=302, location=url)
    service = {"type": "AgentDescriptor", "serviceEndpoint": url}
    internet.put("example.com/.well-known/did.json", {"id": "did:web:example.com", "service": [service]})
    with pytest.raises(AddressRefused):
        await internet.resolver(allow_redirects="*").resolve(
            "agent://did:web:example.com" if by == "did" else PLANNER
        )
    assert set(internet.dialled) == {(PUBLIC, 443)}


async def test_a_redirect_to_another_domain_must_be_allowed_and_takes_no_credentials(internet):
    internet.put(REGISTRY, status=301, location="/moved")
    internet.put("example.com/moved", status=307, location="https://other.example/r/agents.json")
    internet.put("other.example/r/agents.json", {"agents": {"planner": "agent.json"}})
    internet.put("other.example/r/agent.json", descriptor())
    with pytest.raises(AddressRefused, match="another domain"):
        await internet.resolver().resolve(PLANNER, TOKEN)
    found = await internet.resolver(allow_redirects=["other.example"]).resolve(PLANNER, TOKEN)
    assert found.descriptor_url == "https://other.example/r/agent.json"
    sent = {(seen.place.split("/")[0], seen.headers.get("authorization")) for seen in internet.seen}
    assert sent == {("example.com", "Bearer secret"), ("other.example", None)}


async def test_a_redirect_loop_ends(internet):
    internet.put(REGISTRY, status=302, location="/.well-known/agents.json")
    with pytest.raises(FetchFailed, match="redirects"):
        await internet.resolver().resolve(PLANNER)


async def test_endpoints_are_guarded_and_a_socket_is_never_taken(internet, tmp_path):
    transport = {
        "endpoint": f"unix://{tmp_path}/own.sock",
        "https": "https://inside.example/planner",
        "wss": "wss://example.com/planner",
        "grpc": "grpc://example.com:50051",
        "mqtt": "mqtts://nowhere.example",
        "unix": f"{tmp_path}/own.sock",
    }
    found = await internet.resolver().resolve(internet.publish(transport=transport))
    assert found.endpoints == (("wss", "wss://example.com/planner"),)
    with pytest.raises(AddressRefused):
        await internet.resolver().resolve("agent+https://example.com/planner")
    allowed = await internet.resolver(["10.0.0.0/8"]).resolve(PLANNER)
    assert [binding for binding, _ in allowed.endpoints] == ["https", "wss"]
    with pytest.raises(NoTransport):
        static = {"agent://planner": found.descriptor_url}
        await internet.resolver(static=static).resolve("agent+unix://planner")


async def test_where_credentials_may_go(internet):
    found = await internet.resolver().resolve(internet.publish())
    verdicts = {
        ("https", "https://example.com:443/x"): True,
        ("wss", "wss://example.com/x"): True,
        ("grpc", "grpcs://example.com:50051"): True,
        ("https", "https://example.com:8443/x"): False,
        ("https", "http://example.com/x"): False,
        ("https", "https://other.example/x"): False,
        ("mqtt", "mqtt://example.com"): False,
        ("mqtt", "mqtts://other.example"): False,
    }
    assert {endpoint: found.may_send_credentials(Endpoint(*endpoint)) for endpoint in verdicts} == verdicts

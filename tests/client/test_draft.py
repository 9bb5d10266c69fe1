"""Rules of draft -03 that are seen only with the whole client, or from both ends."""

import asyncio
import socket

import pytest

from agentserve import AddressRefused, Agent, Consent, Problem
from agentserve.client.net.guard import Guard
from agentserve.client.resolving.consent import Grants
from tests.support.fixtures.client import address_of
from tests.support.fixtures.internet import PUBLIC, descriptor
from tests.support.waiting import until


async def test_a_plain_agent_s_descriptor_has_the_required_and_recommended_members(serve, make_client):
    def say_hello(name: str) -> str:
        return name

    server = await serve(Agent("plain", skills=[say_hello]), no_grpc=True)
    document = (await (await make_client(server)).resolve(address_of(server, "plain"))).descriptor
    assert (document["name"], document["version"], document["conformanceLevel"]) == ("plain", "0.1.0", 3)
    assert document["description"] and document["url"] == address_of(server, "plain")
    [entry] = document["skills"]
    assert entry["id"] == "say_hello" and entry["name"] and entry["description"]
    assert (entry["input"]["required"], entry["output"]) == (["name"], {"type": "string"})


async def test_a_version_is_asked_for_by_its_profile(internet, make_client):
    client = await make_client(_guard=internet.guard(), ca=internet.tls.development_ca)
    await client.resolve(internet.publish(version="3.1.4"), version="3")
    asked = internet.seen[-1].headers["accept"]
    assert asked.startswith('application/agent+json; profile="https://agent-uri.org/profile/v3"')


@pytest.mark.parametrize("scheme", ["https", "wss", "grpcs", "mqtts"])
async def test_an_endpoint_that_turns_private_after_resolving_is_not_dialled(make_client, scheme):
    answer, dialled = [PUBLIC], []

    async def look_up(host, port):
        return answer

    async def connect(address, port):
        dialled.append(address)
        raise ConnectionRefusedError

    with socket.create_server(("127.0.0.1", 0)) as own:  # all that a broken guard could let gRPC reach
        url = f"{scheme}://moving.example:{own.getsockname()[1]}/agents/planner/invoke"
        static = {"agent://named": descriptor(transport={"endpoint": url})}
        client = await make_client(_guard=Guard(resolve=look_up, connect=connect), static=static)
        await client.resolve("agent://named/plan")
        answer = ["127.0.0.1"]
        with pytest.raises(AddressRefused):
            await client.call("agent://named/plan")
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()
    assert dialled == []


async def test_a_local_skill_runs_only_while_it_has_consent(serve, make_client, sample, probe):
    await serve(sample, no_grpc=True)
    answers = [False, True, False]
    client = await make_client(consent=Consent("https://app.example", lambda grant: answers.pop(0)))
    with pytest.raises(Problem, match="consent-refused"):
        await client.call("agent+local://sample/facts")
    assert probe.log == []
    for _ in range(2):
        assert (await client.call("agent+local://sample/facts"))["transport"] == "unix"
    Grants().revoke()
    with pytest.raises(Problem, match="consent-refused"):
        await client.call("agent+local://sample/facts")
    assert (answers, probe.log.count("opened")) == ([], 2)


async def test_deferred_work_and_a_full_server_use_http_s_own_fields(web, sample, probe):
    http = await web(sample, max_calls=1, no_grpc=True)
    held = asyncio.create_task(http.post("/sample/wait"))
    await until(lambda: probe.log)
    full = await http.post("/sample/add", json={"a": 1})
    assert (full.status_code, full.headers["retry-after"]) == (503, "1")
    assert full.headers["ratelimit"] == '"max_calls";r=0;t=1' and "q=1" in full.headers["ratelimit-policy"]
    probe.release.set()
    await held
    accepted = await http.post("/sample/add", json={"a": 1}, headers={"prefer": "respond-async"})
    assert accepted.status_code == 202
    assert accepted.headers["location"] == f"{http.server.addresses.http}/tasks/{accepted.json()['id']}"


async def test_members_of_an_unknown_context_are_ignored(internet, make_client):
    uri = internet.publish(**{"@context": ["https://other.example/terms"], "offers": {"@type": "Offer"}})
    client = await make_client(_guard=internet.guard(), ca=internet.tls.development_ca)
    assert (await client.resolve(uri)).skill == "plan"
    assert set(internet.looked_up) == {"example.com"}

"""Our resolver, on hosts that follow draft -01."""

import pytest

from agentserve.client.errors import AddressRefused, RegistryNotFound

FINGER = "example.com/.well-known/webfinger?resource=acct%3Aplanner%40example.com"
DESCRIPTOR = {
    "name": "planner",
    "version": "3.1.4",
    "interactionModel": "agent2agent",
    "endpoints": {"https": "https://other.example/api"},
    "capabilities": [{"name": "gen-iti", "input": {"city": "string"}, "isDeterministic": False}],
    "skills": [{"id": "skill-1", "name": "research"}],
}


async def test_a_single_agent_is_found_by_its_well_known_descriptor(internet):
    internet.put("example.com/.well-known/agent.json", DESCRIPTOR)
    for path in ("planner/gen-iti", "gen-iti"):
        found = await internet.resolver().resolve(f"agent://example.com/{path}")
        assert found.skill_url(found.endpoints[0]) == "https://other.example/api/gen-iti"
        assert found.entry["isDeterministic"] is False


async def test_an_agent_is_found_by_webfinger(internet):
    link = {"rel": "self", "type": "application/agent+json", "href": "https://other.example/planner"}
    internet.put(FINGER, {"links": [None, {"rel": "avatar", "href": "/me.png"}, link]})
    internet.put("other.example/planner", DESCRIPTOR)
    found = await internet.resolver().resolve("agent://example.com/planner/gen-iti")
    assert (found.descriptor_url, found.skill) == (link["href"], "gen-iti")
    assert "webfinger" in [step.action for step in found.steps]


@pytest.mark.parametrize("record", [b"<html>", [], {"links": {}}, {"links": [{"href": 5}]}])
async def test_a_webfinger_answer_without_a_descriptor_finds_nothing(internet, record):
    internet.put(FINGER, record)
    with pytest.raises(RegistryNotFound):
        await internet.resolver().resolve("agent://example.com/planner")
    assert internet.seen[-1].place == FINGER


async def test_a_webfinger_link_is_guarded(internet):
    internet.put(FINGER, {"links": [{"href": "https://inside.example/agent.json"}]})
    with pytest.raises(AddressRefused):
        await internet.resolver().resolve("agent://example.com/planner")
    assert "10.0.0.7" not in dict(internet.dialled)

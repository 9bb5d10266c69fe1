from datetime import date

import pytest

from agentserve import Agent, Principal, skill


def ping() -> str:
    return "pong"


async def test_the_registry_leads_to_a_descriptor_that_lists_live_listeners(web, sample):
    http = await web(sample, no_grpc=True)
    bound = http.server.addresses
    assert (await http.get("/.well-known/agents.json")).json() == {
        "agents": {"sample": f"{bound.http}/sample/agent.json"}
    }
    response = await http.get("/sample/agent.json")
    assert (
        response.headers["content-type"]
        == 'application/agent+json; profile="https://agent-uri.org/profile/v1"'
    )
    descriptor = response.json()
    assert descriptor["url"] == bound.http.replace("https", "agent") + "/sample"
    assert descriptor["transport"] == {
        "endpoint": f"{bound.http}/sample",
        "https": f"{bound.http}/sample",
        "wss": f"{bound.websocket}/sample",
        "unix": bound.unix,
    }
    skills = {entry["id"]: entry for entry in descriptor["skills"]}
    assert [entry["name"] for entry in descriptor["capabilities"]] == list(skills)
    assert (skills["add"]["idempotent"], skills["add"]["streaming"], skills["count"]["streaming"]) == (
        True,
        False,
        True,
    )
    assert (
        skills["count"]["output"]
        == skills["total"]["x-agentserve"]["inputStream"]["schema"]
        == {"type": "integer"}
    )


async def test_every_descriptor_field_can_be_set(web):
    options = {"version": "2.0.0", "tags": ["t"], "status": "experimental", "name": "N", "description": "D"}
    need = {"uri": "agent://b.example/x", "relation": "invokes", "versionConstraint": "^2"}
    marked = skill(lambda: 1, id="s", depends=["agent://a.example/x", need], extensions={"x-a": 1}, **options)
    agent = Agent(
        "a",
        skills=[marked],
        url="agent://a.example/",
        status="deprecated",
        provider="Example",
        documentation_url="https://a.example/docs",
        environment="staging",
        interaction_model=["fipa-acl"],
        supported_versions={"0.0.1": "/old/"},
        authentication={"schemes": ["Digest"]},
        extensions={"@context": ["https://schema.org"]},
    )
    descriptor = (await (await web(agent)).get("/a/agent.json")).json()
    assert {
        "url": "agent://a.example/",
        "status": "deprecated",
        "provider": {"organization": "Example"},
        "documentationUrl": "https://a.example/docs",
        "environment": "staging",
        "supportedVersions": {"0.0.1": "/old/"},
        "@context": ["https://schema.org"],
    }.items() <= descriptor.items()
    assert ("fipa-acl" in descriptor["interactionModel"], descriptor["authentication"]["schemes"]) == (
        True,
        ["Digest"],
    )
    assert (options | {"x-a": 1, "depends": [{"uri": "agent://a.example/x"}, need]}).items() <= descriptor[
        "skills"
    ][0].items()


@pytest.mark.parametrize("path", ["/sample/agent.json", "/.well-known/agents.json"])
async def test_conditional_requests(web, sample, path):
    http = await web(sample)
    first = await http.get(path)
    etag, modified = first.headers["etag"], first.headers["last-modified"]
    assert "max-age=" in first.headers["cache-control"]
    for headers, status in [
        ({"if-none-match": f'"other", W/{etag}'}, 304),
        ({"if-modified-since": modified}, 304),
        ({"if-modified-since": modified, "if-none-match": '"other"'}, 200),
        ({"if-modified-since": "Mon, 01 Jan 2001 00:00:00 GMT"}, 200),
        ({"if-modified-since": "junk"}, 200),
    ]:
        response = await http.get(path, headers=headers)
        assert (response.status_code, response.headers["etag"]) == (status, etag)
    assert (await http.head(path)).headers["content-length"] == str(len(first.content))


async def test_published_addresses_are_the_outside_ones(web, sample):
    mapped = await web(sample, no_tls=True)
    descriptor = (await mapped.get("/sample/agent.json", headers={"host": "localhost:9000"})).json()
    assert descriptor["transport"]["wss"] == "ws://localhost:9000/sample"
    proxied = await web(sample, public_url="https://agents.example.com/ai/")
    descriptor = (await proxied.get("/sample/agent.json")).json()
    assert descriptor["transport"]["https"] == "https://agents.example.com/ai/sample"


async def test_a_private_agent_is_hidden_from_callers_without_access(web):
    def auth(meta):
        return Principal("ada") if meta.get("x-api-key") == "key" else None

    http = await web([Agent("open", skills=[ping]), Agent("secret", skills=[ping], private=True, auth=auth)])
    assert list((await http.get("/.well-known/agents.json")).json()["agents"]) == ["open"]
    assert (await http.get("/secret/agent.json")).status_code == 401
    assert "secret'" not in (await http.post("/secrett/ping")).text.replace("secrett'", "")
    assert "ping" not in (await http.post("/secret/pin")).text
    listed = await http.get("/.well-known/agents.json", headers={"x-api-key": "key"})
    assert (list(listed.json()["agents"]), "private" in listed.headers["cache-control"]) == (
        ["open", "secret"],
        True,
    )
    assert (await http.get("/secret/agent.json", headers={"x-api-key": "key"})).status_code == 200


def release(version, **options):
    return Agent("a", version=version, skills=[skill(lambda: version, id="which", read_only=True)], **options)


def profile(major):
    return f'application/agent+json; profile="https://agent-uri.org/profile/v{major}"'


RELEASES = [release("2.0.0"), release("1.0.0"), release("1.10.0", sunset="2999-01-01"), release("3.0.0-rc.1")]


async def test_the_ways_to_ask_for_a_version_in_order(web):
    http = await web(RELEASES)
    for path, headers, version in [
        ("/a/agent.json", {}, "2.0.0"),
        ("/a/agent.json", {"x-agent-version": "1"}, "1.10.0"),
        ("/a/agent.json?version=1.0.0", {"x-agent-version": "2"}, "1.0.0"),
        ("/a/agent.json?version=1.2.0", {}, "1.10.0"),
        ("/a/v3/agent.json?version=1", {}, "3.0.0-rc.1"),
        ("/a/v2/agent.json", {"accept": profile(1)}, "1.10.0"),
    ]:
        response = await http.get(path, headers=headers)
        assert (response.json()["version"], response.headers["content-type"]) == (
            version,
            profile(version[0]),
        )
        endpoint = response.json()["transport"]["endpoint"]
        assert (await http.post(f"{endpoint}/which")).json() == version
    assert (await http.get("/a/which?version=1")).json() == "1.10.0"
    for path, headers in [
        ("/a/v2/agent.json", {"accept": profile(9)}),
        ("/a/which?version=1.11", {}),
        ("/a/v9", {}),
    ]:
        assert (await http.get(path, headers=headers)).status_code == 406
    assert (await http.get("/a/agent.json", headers={"accept": "text/xml"})).status_code == 406


async def test_a_version_is_asked_for_on_every_transport(wire_to):
    wire = await wire_to(RELEASES)
    assert await wire.result("which", agent="a") == "2.0.0"
    assert await wire.result("which", agent="a", meta={"x-agent-version": "1.0.0"}) == "1.0.0"
    assert (await wire.problem("which", agent="a", meta={"x-agent-version": "9"}))["status"] == 406


async def test_a_declared_parameter_wins_over_the_version_key(web):
    http = await web(Agent("a", skills=[skill(lambda version: version, id="getIt", read_only=True)]))
    for name in ("getIt", "get_it"):  # the second is its name on an AgentCard
        assert (await http.get(f"/a/{name}?version=nine")).json() == "nine"


async def test_retirement_is_announced_and_then_enforced(web):
    http = await web([*RELEASES, release("0.9.0", sunset=date(2001, 1, 1))])
    base = http.server.addresses.http
    for response in (await http.post("/a/v1/which"), await http.get("/a/v1/agent.json")):
        assert response.headers["sunset"] == "Tue, 01 Jan 2999 00:00:00 GMT"
        assert response.links["successor-version"]["url"] == f"{base}/a/v2/agent.json"
        assert response.links["predecessor-version"]["url"] == f"{base}/a/v1.0.0/agent.json"
    assert (await http.get("/a/agent.json")).json()["supportedVersions"]["1.10.0"] == "/a/v1/"
    for gone in (await http.post("/a/v0/which"), await http.get("/a/v0/agent.json")):
        assert (gone.status_code, gone.json()["successor"]) == (410, f"{base}/a/v1.0.0/agent.json")

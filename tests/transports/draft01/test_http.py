"""Draft -01 over HTTP, and what it adds to every transport."""

import json

import pytest

from agentserve import Agent, Context, DefinitionError, Principal, skill
from tests.support.draft01 import BEHAVIOUR, planner
from tests.support.waiting import until


def by_key(meta):
    return Principal("ada") if meta.get("x-api-key") == "k" else None


async def test_the_default_agent_is_described_at_the_root(web):
    client = await web(planner())
    root, own = await client.get("/.well-known/agent.json"), await client.get("/planner/agent.json")
    assert (root.content, root.headers["etag"]) == (own.content, own.headers["etag"])
    assert {"signature", "last-modified", "cache-control"} <= set(root.headers)
    again = await client.get("/.well-known/agent.json", headers={"if-none-match": root.headers["etag"]})
    assert again.status_code == 304


async def test_the_root_shows_no_private_agent_and_guesses_no_default(web):
    client = await web(planner(private=True, auth=by_key))
    assert (await client.get("/.well-known/agent.json")).status_code == 401
    assert (await client.post("/.well-known/agent.json/plan")).status_code == 401
    assert (await client.get("/.well-known/webfinger?resource=acct:planner@localhost")).status_code == 404
    several = await web([planner(), planner("other")], no_unix=True)
    assert "no default agent" in (await several.get("/.well-known/agent.json")).json()["detail"]


async def test_capabilities_say_how_skills_behave(web):
    document = (await (await web(planner())).get("/planner/agent.json")).json()
    listed = {entry["name"]: entry for entry in document["capabilities"]}
    described = {"name": "plan", "version": "1.2.0", "description": "Plan", "tags": ["travel"]}
    assert listed["plan"] == described | BEHAVIOUR
    assert listed["count"]["streaming"] and listed["refuse"]["deprecated"]
    assert listed["later"]["responseLatency"] == "high"
    assert {"input", "output"} <= set(document["skills"][0])
    assert {"versioning", "state", "errors"} <= set(document["x-agentserve"])


@pytest.mark.parametrize("wrong", [{"isDeterministic": "yes"}, {"responseLatency": "soon"}])
async def test_wrong_behavioural_metadata_stops_start_up(serve, wrong):
    with pytest.raises(DefinitionError, match=f"'one'.*{next(iter(wrong))} is one of"):
        await serve(Agent("a", skills=[skill(lambda: 1, id="one", extensions=wrong)]))


async def test_calls_under_a_descriptor_s_url(web):
    client = await web([planner(default=True), planner(tenant="acme")])
    for path in [
        "/planner/agent.json/planner/plan",
        "/planner/agent.json/planner/v1/plan",
        "/planner/agent.json/planner",
        "/planner/agent.json/plan",
        "/tenants/acme/planner/agent.json/planner/plan",
        "/.well-known/agent.json/plan",
        "/.well-known/agent.json/tenants/acme/planner/plan",
        "/.well-known/agent.json/",
    ]:
        reprs = {"stops": "['a', 'b']", "cheap": "True"}
        response = await client.post(path, params=reprs, json={"stops": ["a", "b"], "cheap": True})
        assert response.json() == {"city": "Rio", "stops": ["a", "b"], "cheap": True, "session": None}, path
    assert (await client.get("/planner/agent.json/planner/plan")).json()["city"] == "Rio"
    assert (await client.get("/planner/agent.json/planner/later")).status_code == 405
    assert (await client.post("/planner/agent.json/planner/plam")).json()["code"] == "skill-not-found"
    assert (await client.post("/nobody/agent.json/nobody/plan")).json()["code"] == "agent-not-found"


async def test_a_tenant_s_descriptor_leads_to_the_tenant_s_agent(web):
    agents = [
        Agent("a", tenant=name, skills=[skill(lambda name=name: name, id="who")]) for name in (None, "t")
    ]
    client = await web(agents)
    assert (await client.post("/tenants/t/a/agent.json/a/who")).json() == "t"


async def test_a_session_comes_by_header_query_or_body(web):
    client = await web(planner())
    header, named = {"x-session-id": "s1"}, {"session_id": "s1"}
    for request in [
        {"headers": header},
        {"params": {"sessionId": "s1", "taskId": "t"}},
        {"headers": header, "json": named},
        {"headers": header, "json": named, "params": named},
    ]:
        assert (await client.post("/planner/plan", **request)).json()["session"] == "s1", request
    broken = await client.post("/planner/plan", headers=header, content=b'{"session_id": ')
    assert broken.json()["code"] == "malformed"


async def test_a_declared_parameter_wins_over_the_session(web):
    client = await web(planner())
    response = await client.post("/planner/own", headers={"x-session-id": "s1"}, json={"session_id": "mine"})
    assert response.json() == ["mine", "s1"]


async def test_a_declared_parameter_wins_under_the_skills_agentcard_id_too(web):
    @skill(read_only=True)
    def getSession(session_id: str = "left out") -> str:
        return session_id

    client = await web(Agent("a", skills=[getSession]))
    assert (await client.get("/a/get_session?session_id=mine")).json() == "mine"


async def test_a_task_has_its_draft_01_names_and_keeps_its_session(web):
    client = await web(planner())
    told = {"x-session-id": "s1", "x-delegation-chain": "agent://a, agent://b"}
    response = await client.post("/planner/later", headers=told)
    task = response.json()
    assert (response.status_code, task["taskId"], response.headers["x-task-id"]) == (202, *[task["id"]] * 2)
    assert (task["pollInterval"], task["labels"]) == (
        int(response.headers["retry-after"]),
        {"session.id": "s1"},
    )

    async def result():
        return (await client.get(f"/tasks/{task['taskId']}", headers=told)).json()["result"]

    assert await until(result) == ["s1", ["agent://a", "agent://b"]]


async def test_a_delegation_chain_is_recorded_and_never_trusted(web, tmp_path):
    client = await web(planner(auth=by_key), audit=True)
    claim = {"x-delegation-chain": "admin,root", "x-task-id": "parent-task"}
    assert (await client.post("/planner/who", headers=claim)).status_code == 401
    response = await client.post("/planner/who", headers=claim | {"x-api-key": "k"})
    assert response.json() == {"claimed": ["admin", "root"], "actors": []}
    await client.server.__aexit__(None, None, None)
    (log,) = (tmp_path / "state").rglob("audit-*.jsonl")
    record = json.loads(log.read_text().splitlines()[-1])
    assert (record["claimed_delegation"], record["subject"], "actors" in record) == (
        "admin,root",
        "ada",
        False,
    )
    assert record["claimed_task"] not in ("", "parent-task")


async def test_confidence_is_a_header(web):
    async def overconfident(ctx: Context) -> None:
        await ctx.confidence(float("nan"))

    client = await web([planner(), Agent("rash", skills=[overconfident])])
    assert (await client.post("/planner/plan")).headers["x-confidence"] == "0.75"
    assert (await client.post("/planner/who")).headers["x-confidence"] == "1.0"
    assert (await client.post("/rash")).status_code == 500


@pytest.mark.raw_frames
async def test_sessions_and_confidence_travel_on_every_transport(wire_to):
    wire = await wire_to(planner("sample"))
    *_, confidence, result = await (await wire.open("plan", meta={"sessionId": "s1"})).rest()
    assert (confidence["event"], confidence["data"], result["data"]["session"]) == ("confidence", 0.75, "s1")


async def test_a_format_that_is_not_offered_is_not_acceptable(web):
    response = await (await web(planner())).post("/planner/plan", headers={"accept": "application/fipa-acl"})
    assert (response.status_code, response.json()["produces"]) == (406, ["application/json"])


async def test_webfinger_points_to_the_descriptor(web):
    client = await web([planner(), planner(tenant="acme")])

    def finger(**query):
        return client.get("/.well-known/webfinger", params=query)

    for resource, path in [
        ("acct:planner@localhost", "/planner"),
        ("agent://localhost/planner/plan", "/planner"),
        ("acct:acme%2Fplanner@localhost", "/tenants/acme/planner"),
    ]:
        response = await finger(resource=resource)
        assert response.headers["content-type"] == "application/jrd+json"
        assert response.json()["links"][0]["href"] == f"{client.server.addresses.http}{path}/agent.json"
    assert (await finger(resource="acct:planner@localhost", rel="avatar")).json()["links"] == []
    refused = [await finger(), await finger(resource="x://["), await finger(resource="acct:nobody@localhost")]
    assert [response.status_code for response in refused] == [400, 400, 404]


async def test_it_can_be_turned_off(web):
    client = await web(planner(), no_draft_01=True)
    assert (await client.get("/.well-known/agent.json")).status_code == 404
    assert (await client.post("/planner/plan?session_id=s")).json()["code"] == "invalid-input"
    assert "taskId" not in (await client.post("/planner/later")).json()

"""Registering by URL, refreshing, and dropping out."""

import asyncio
import json

import pytest

from agentserve import Agent, APIKeys, Principal
from tests.support.documents import ULID
from tests.support.fixtures.registry import ADMIN, ANN, BOB, CLERK, READER, record
from tests.support.waiting import until

LISTING = "/.well-known/agents.json"
QUICK = {"crawl_interval": 0.05}


def descriptor(name="planner", description="Plans a trip.", **members):
    skills = [{"id": "plan", "name": "Plan", "description": "Make an itinerary."}]
    return {"name": name, "version": "1.0.0", "description": description, "skills": skills, **members}


def publish(site, *names, **headers):
    headers = {"cache_control": "no-cache", **headers}
    site.put(LISTING, {"agents": {name: f"/{name}/agent.json" for name in names}}, **headers)
    for name in names:
        site.put(f"/{name}/agent.json", descriptor(name), **headers)


async def entries(http, headers=ADMIN):
    return {entry["name"]: entry for entry in (await http.get("/agents", headers=headers)).json()["agents"]}


async def wait(http, condition):
    async def holds():
        return condition(await entries(http))

    await until(holds)


def hello(name: str) -> str:
    """Greet someone."""
    return f"Hello, {name}!"


def documents(url):
    return {
        "/.well-known/agent-card.json": {
            "name": "A2A Planner",
            "description": "Plans a trip.",
            "supportedInterfaces": [
                {"url": f"{url}/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            ],
            "capabilities": {},
            "skills": [{"id": "plan", "description": "Make an itinerary."}],
        },
        "/.well-known/agentcard": {
            "agent_id": ULID,
            "name": "Card Planner",
            "capabilities": [{"id": "plan", "description": "Make an itinerary."}],
            "endpoint": {"protocol": "http", "url": f"{url}/run"},
        },
        "/.well-known/agent-exchange": {
            "record_type": "AX",
            "agent": {"name": "AX Planner", "description": "Make an itinerary."},
            "endpoints": [{"protocol": "rest", "url": f"{url}/run"}],
        },
        "/agent.json": descriptor(),
        "/.well-known/agent.json": record("plain", description="Make an itinerary.", endpoint="/run"),
    }


async def test_each_format_is_found_from_a_sites_root(registry, new_site):
    http = await registry()
    for path in documents(""):
        site = await new_site()
        # As an editor on Windows saves it.
        site.put(path, json.dumps(documents(site.url)[path]).encode("utf-16"))
        created = await http.post("/agents", json={"url": site.url + "/"}, headers=ADMIN)
        (entry,) = created.json()["agents"]
        assert (created.status_code, entry["registry"]["callable"]) == (201, True)
        assert entry["id"].endswith(f"@{site.host}")
        assert entry["endpoint"].startswith(site.url)
    assert (await http.post("/agents/search", json={"query": "itinerary"})).json()["count"] == 5


@pytest.mark.parametrize("path", ["", "/greeter", "/.well-known/agentcard", "/.well-known/agent-exchange"])
async def test_any_document_of_our_own_servers_leads_to_the_whole_record(registry, serve, path):
    agent = Agent("greeter", skills=[hello], capabilities=["greeting"], languages=["en"], license="MIT")
    url = (await serve(agent, no_tls=True, no_grpc=True)).addresses.http
    http = await registry()
    (entry,) = (await http.post("/agents", json={"url": url + path}, headers=ADMIN)).json()["agents"]
    assert (entry["capabilities"], entry["supported_languages"], entry["license"]) == (
        ["greeting"],
        ["en"],
        "MIT",
    )
    assert (await http.post(entry["registry"]["invoke"], json={"name": "you"})).json() == "Hello, you!"


async def test_a_url_that_gives_nothing_is_refused_and_not_kept(registry, site):
    http = await registry()
    site.put("/page.json", b"<html>")
    site.put("/other.json", {"a": 1})
    site.put("/locked.json", status=401)
    site.put("/bad.json", record(tags="one"))
    site.put("/long.json", descriptor("a" * 300))
    site.put("/many.json", {"agents": {str(number): f"/{number}" for number in range(1001)}})
    for path, status, words in [
        ("", 400, "publishes no agent"),
        ("/page.json", 502, "web page"),
        ("/other.json", 400, "no known discovery format"),
        ("/locked.json", 502, "needs credentials"),
        ("/bad.json", 400, "/tags"),
        ("/long.json", 400, "/name"),
        ("/many.json", 502, "more than 1000"),
    ]:
        response = await http.post("/agents", json={"url": site.url + path}, headers=ADMIN)
        assert (response.status_code, words in response.json()["detail"]) == (status, True), response.text
        assert (
            await http.delete("/agents", params={"url": site.url + path}, headers=ADMIN)
        ).status_code == 404
    for body, pointer in (({"url": "file:///x"}, "/url"), ({"url": site.url, "ttl": 0}, "/ttl")):
        assert (await http.post("/agents", json=body, headers=ADMIN)).json()["errors"][0][
            "pointer"
        ] == pointer


async def test_a_url_that_never_answers_is_refused_and_not_kept(registry, site):
    http, url = await registry(crawl_timeout=0.5), f"{site.url}/slow.json"
    site.hang("/slow.json")
    response = await http.post("/agents", json={"url": url}, headers=ADMIN)
    assert (response.status_code, "slow.json" in response.json()["detail"]) == (504, True), response.text
    assert (await http.delete("/agents", params={"url": url}, headers=ADMIN)).status_code == 404


async def test_the_crawler_and_the_gateway_go_through_the_address_guard(registry, site):
    publish(site, "planner")
    http = await registry(allow_networks=())
    refused = await http.post("/agents", json={"url": site.url}, headers=ADMIN)
    assert (refused.status_code, "--allow-networks" in refused.text) == (400, True)
    await http.post("/agents", json=record(endpoint=f"{site.url}/run"), headers=ADMIN)
    assert (await http.post("/agents/translator/invoke", json={})).status_code == 502
    assert site.seen == []


async def test_refreshes_follow_the_cache_headers(registry, new_site):
    http, restless, settled = await registry(**QUICK), await new_site(), await new_site()
    publish(restless, "planner", "leaver", etag='"1"')
    publish(settled, "settled", cache_control="max-age=3600")
    for site in (settled, restless):
        await http.post("/agents", json={"url": site.url}, headers=ADMIN)
    await until(lambda: sum(seen.status == 304 for seen in restless.seen) >= 6)
    publish(restless, "planner", "joiner", etag='"2"')
    restless.put("/planner/agent.json", descriptor(description="Books a room."), cache_control="no-cache")
    await wait(
        http,
        lambda now: set(now) == {"planner", "joiner", "settled"} and "room" in now["planner"]["description"],
    )
    assert len(settled.seen) == 2


async def test_a_slow_or_broken_site_holds_up_nothing_and_keeps_its_last_good_entry(registry, new_site):
    http = await registry(crawl_timeout=3600, **QUICK)
    sites = {name: await new_site() for name in ("slow", "failing", "garbled", "invalid", "closed", "sound")}
    for name, site in sites.items():
        publish(site, name)
        await http.post("/agents", json={"url": site.url}, headers=ADMIN)
    before = await entries(http)
    sites["slow"].hang(LISTING)
    sites["failing"].put(LISTING, status=500)
    sites["garbled"].put("/garbled/agent.json", b'{"name": ')
    sites["invalid"].put("/invalid/agent.json", descriptor("x" * 300))
    sites["closed"].close()
    asked = len(sites["slow"].seen)
    await until(lambda: any(seen.path == LISTING for seen in sites["slow"].seen[asked:]))
    await wait(http, lambda now: sum(entry["registry"]["stale"] for entry in now.values()) == 4)

    sites["sound"].put("/sound/agent.json", descriptor("sound", "Changed."), cache_control="no-cache")
    await wait(http, lambda now: now["sound"]["description"] == "Changed.")
    after = await entries(http)
    assert all(after[name]["operations"] == before[name]["operations"] for name in sites)
    assert "500" in after["failing"]["registry"]["crawl_error"]
    assert "crawl_error" not in (await entries(http, {}))["failing"]["registry"]
    assert (await http.post("/agents", json={"url": sites["failing"].url}, headers=ADMIN)).status_code == 502
    publish(sites["failing"], "failing")
    await wait(http, lambda now: not now["failing"]["registry"]["stale"])


async def test_one_bad_agent_does_not_keep_out_the_others(registry, site):
    publish(site, "good", "bad")
    site.put("/bad/agent.json", {"agents": {}})
    answer = (await (await registry()).post("/agents", json={"url": site.url}, headers=ADMIN)).json()
    assert (answer["ids"], "/bad/agent.json" in answer["warning"]) == ([f"good@{site.host}"], True)


async def test_dead_entries_drop_out(registry, new_site):
    http, dead, ailing = await registry(drop_after=0.5, **QUICK), await new_site(), await new_site()
    publish(dead, "dead")
    publish(ailing, "alive", "broken")
    for site in (dead, ailing):
        assert (await http.post("/agents", json={"url": site.url}, headers=ADMIN)).status_code == 201
    dead.close()
    ailing.put("/broken/agent.json", status=500)
    await wait(http, lambda now: set(now) == {"alive"})


async def test_a_site_belongs_to_its_publisher_and_takes_no_other_entrys_id(registry, site):
    http, plain = await registry(keys=True, **QUICK), f"planner@{site.host}"
    publish(site, "planner", "other")
    await http.post("/agents", json=record(plain), headers=BOB)
    marked, other = (await http.post("/agents", json={"url": site.url}, headers=ANN)).json()["ids"]
    assert marked.startswith(f"{plain}~")
    assert "Translates" in (await http.get(f"/agents/{plain}")).json()["description"]
    assert (await http.post("/agents", json={"url": site.url + LISTING}, headers=BOB)).status_code == 403
    assert (await http.delete("/agents", params={"url": site.url}, headers=BOB)).status_code == 403
    assert (await http.post("/agents", json=record(other), headers=ANN)).status_code == 409

    assert (await http.delete(f"/agents/{other}", headers=ANN)).status_code == 204
    asked = len(site.seen)
    await until(lambda: len(site.seen) > asked + 6)
    assert (await http.get(f"/agents/{other}")).status_code == 404
    assert (await http.post("/agents", json={"url": site.url}, headers=ANN)).json()["ids"] == [marked, other]
    for entry_id in (marked, other):
        await http.delete(f"/agents/{entry_id}", headers=ANN)
    assert (await http.post("/agents", json={"url": site.url}, headers=BOB)).status_code == 201


async def test_what_is_private_on_its_server_is_private_in_the_registry(registry, serve, tmp_path):
    keys = APIKeys({"gateway": Principal("gateway", ["finance"])})
    agents = [
        Agent("open", skills=[hello]),
        Agent("payroll", skills=[hello], private=True, auth=keys, scopes=["finance"]),
    ]
    url = (await serve(agents, no_tls=True, no_grpc=True)).addresses.http
    (tmp_path / "logins.json").write_text(json.dumps({url: {"api_key": "gateway", "publishers": ["ann"]}}))
    http = await registry(keys=True, gateway_credentials=tmp_path / "logins.json")
    await http.post("/agents", json={"url": url}, headers=ANN)
    assert set(await entries(http, READER)) == {"open"}
    invoke = (await entries(http, CLERK))["payroll"]["registry"]["invoke"]
    assert (await http.post(invoke, json={"name": "you"}, headers=CLERK)).json() == "Hello, you!"
    await http.post("/agents", json={"url": url, "private": True}, headers=ANN)
    assert await entries(http, {}) == {}


async def test_register_keeps_an_entry_alive_and_withdraws_it(registry, stack, tmp_path, caplog):
    from agentserve import Server

    http = await registry(keys=True, **QUICK)
    agents = [Agent("greeter", skills=[hello]), Agent("books", skills=[hello], tenant="acme")]
    options = {
        "port": 0,
        "no_tls": True,
        "no_grpc": True,
        "state_dir": tmp_path,
        "register": str(http.base_url),
    }
    async with Server(agents, register_token="reader-key", **options):
        await until(lambda: "lacks the scope registry:write" in caplog.text)
    async with Server(agents, register_token="ann-key", register_ttl=1.5, **options):
        await wait(http, lambda now: set(now) == {"greeter", "books"})
        assert set(await entries(http, READER)) == {"greeter"}
        sites = http.server.runtime.services["catalogue"]._catalogue.sites
        lapses = max(site.expires for site in sites.values())
        await until(lambda: len(sites) == 2 and min(site.expires for site in sites.values()) > lapses)
    assert await entries(http) == {}


async def test_an_entry_that_is_not_announced_again_lapses(registry, site):
    http = await registry(**QUICK)
    publish(site, "planner", cache_control="max-age=3600")
    answers = await asyncio.gather(
        *(http.post("/agents", json={"url": site.url, "ttl": 0.5}, headers=ADMIN) for _ in range(3))
    )
    assert {tuple(answer.json()["ids"]) for answer in answers} == {(f"planner@{site.host}",)}
    await wait(http, lambda now: not now)


async def test_an_agent_keeps_its_id_when_its_site_changes_format(registry, site):
    http = await registry()
    publish(site, "planner")
    before = (await http.post("/agents", json={"url": site.url}, headers=ADMIN)).json()["ids"]
    site.pages.clear()
    site.put("/agent.json", descriptor(description="Moved."))
    assert (await http.post("/agents", json={"url": site.url}, headers=ADMIN)).json()["ids"] == before
    assert (await entries(http))["planner"]["description"] == "Moved."


def damaged(value):
    """Each copy has one member replaced by a value of another kind."""
    yield from (None, 7, "http://[", [], [None], {"a": []})
    steps = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for step, inner in steps:
        for variant in damaged(inner):
            copy = value.copy()
            copy[step] = variant
            yield copy


async def test_no_damaged_document_fails_the_registry_itself(registry, site):
    http = await registry()
    ours = descriptor(transport={"https": site.url}, authentication={"x-scopes": ["a"]}, url="agent://a")
    agents = {}
    for document in [*documents(site.url).values(), ours, record(operations=[{"name": "a"}], scopes=["a"])]:
        for variant in damaged(document):
            place = f"/{len(agents)}.json"
            agents[place] = place
            site.put(place, variant)
    site.put(LISTING, {"agents": agents})
    response = await http.post("/agents", json={"url": site.url}, headers=ADMIN)
    assert response.status_code == 201
    assert 0 < len(response.json()["ids"]) < len(agents)


async def test_a_damaged_list_loses_no_entry(registry, site):
    http = await registry()

    async def crawled():
        response = await http.post("/agents", json={"url": site.url}, headers=ADMIN)
        stale = {name: entry["registry"]["stale"] for name, entry in (await entries(http)).items()}
        return response.status_code, stale

    publish(site, "a", "b")
    assert await crawled() == (201, {"a": False, "b": False})
    for damaged in (
        {"agents": None},
        {"agents": [1]},
        {"agents": {"a": 5}},
        {"error": "x", "endpoint": "/y"},
    ):
        site.put(LISTING, damaged)
        assert await crawled() == (400, {"a": True, "b": True}), damaged
    site.put(LISTING, {"agents": {"a": "/a/agent.json", "b": None}})
    assert await crawled() == (200, {"a": False, "b": True})
    publish(site)
    assert await crawled() == (200, {})


async def test_documents_that_hang_do_not_keep_the_rest_of_their_site_out(registry, site):
    http = await registry(crawl_timeout=2)
    publish(site, "a", "b", "c", "sound")
    for name in "abc":
        site.hang(f"/{name}/agent.json")
    answer = (await http.post("/agents", json={"url": site.url}, headers=ADMIN)).json()
    assert (answer["ids"], "in time" in answer["warning"]) == ([f"sound@{site.host}"], True)


async def test_slow_sites_do_not_use_up_the_crawlers_connections(registry, site, new_site):
    http, slow = await registry(), await new_site()
    for number in range(20):
        places = [f"/{number}/{name}.json" for name in "abcdef"]
        slow.put(f"/{number}.json", {"agents": {place: place for place in places}})
        for place in places:
            slow.hang(place)
    bodies = ({"url": f"{slow.url}/{number}.json"} for number in range(20))
    waiting = [asyncio.create_task(http.post("/agents", json=body, headers=ADMIN)) for body in bodies]
    try:
        await until(lambda: len(slow.seen) == 20 * 7, "every slow document to be asked for")
        publish(site, "sound")
        assert (await http.post("/agents", json={"url": site.url}, headers=ADMIN)).status_code == 201
        assert not any(task.done() for task in waiting)
    finally:
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)

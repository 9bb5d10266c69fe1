"""Endpoints that an AgentCard, an AX document or a metadata record names. The client and the gateway agree."""

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from agentserve import Problem
from tests.support import documents
from tests.support.documents import CARD, MISSING, RECORD, changed
from tests.support.fixtures.registry import ADMIN
from tests.support.sdk_servers import Calculator, Poet

AX = changed(documents.AX, {"/security": MISSING})


def publish(site, kind, url):
    """Gives the document's URL, and the name of one of its two skills."""
    if kind == "agentcard":
        place, skill = "agentcard", "data.high_tide"
        document = changed(CARD, {"/endpoint": {"protocol": "http", "url": url}})
    elif kind == "ax":
        place, skill = "agent-exchange", "high_tide"
        document = changed(AX, {"/endpoints": [{"protocol": "rest", "url": url}]})
    else:
        place, skill = "agent-card.json", "high_tide"
        document = RECORD | {"endpoint": url, "operations": [{"name": skill}, {"name": "moon_phase"}]}
    site.put(f"/.well-known/{place}", document)
    return f"{site.url}/.well-known/{place}", skill


@pytest.fixture
def callers(site, registry, make_client):
    """Gives two functions that call a skill of the document: by the client, and through a gateway."""

    async def start(source, skill):
        site.put("/.well-known/agents.json", {"agents": {"tides": source}})
        client, http = await make_client(), await registry()
        place = (await http.post("/agents", json={"url": source}, headers=ADMIN)).headers["location"]

        async def directly(params):
            return await client.call(f"agent+{site.url}/tides", params, skill=skill)

        async def by_gateway(params):
            reply = await http.post(f"{place}/invoke", json=params | ({"operation": skill} if skill else {}))
            if reply.is_error:
                raise Problem.from_dict(reply.json())
            return reply.json()

        return directly, by_gateway

    return start


def posts(site):
    return [(seen.path, seen.body) for seen in site.seen if seen.method == "POST"]


@pytest.mark.parametrize("kind", ["agentcard", "ax", "record"])
async def test_the_url_is_called_as_it_is_written(site, callers, kind):
    source, skill = publish(site, kind, f"{site.url}/api")
    site.put("/api", {"level": 4.2})
    for call in await callers(source, skill):
        assert await call({"place": "Ré"}) == {"level": 4.2}
    assert posts(site) == [("/api", {"operation": skill, "place": "Ré"})] * 2


@pytest.mark.parametrize("kind", ["agentcard", "ax"])
async def test_a_host_that_serves_only_the_skills_path_is_still_reached(site, callers, kind):
    source, skill = publish(site, kind, f"{site.url}/api")
    site.put(f"/api/{skill}", {"level": 4.2})
    for call in await callers(source, skill):
        assert await call({"place": "Ré"}) == {"level": 4.2}
        assert posts(site)[-1] == (f"/api/{skill}", {"place": "Ré"})


@pytest.mark.parametrize("said", [{"detail": "No such harbour."}, {"detail": "Not Found"}])
async def test_a_skills_own_404_runs_nothing_twice(site, host, callers, said):
    runs = []

    async def api(request):
        runs.append(request.url.path)
        return JSONResponse(said, 404)

    routes = [Route(path, api, methods=["POST"]) for path in ("/api", "/api/high_tide")]
    url = (await host(Starlette(routes=routes))).base_url
    for call in await callers(*publish(site, "ax", f"{url}/api")):
        with pytest.raises(Problem, match=said["detail"]):
            await call({})
    assert runs == ["/api", "/api"]


async def test_its_streams_tasks_and_errors_arrive_as_ours(site, make_client):
    source, skill = publish(site, "record", f"{site.url}/api")
    site.put("/.well-known/agents.json", {"agents": {"tides": source}})
    client, uri = await make_client(retries=0), f"agent+{site.url}/tides/{skill}"
    site.put("/api", b'data: {"t":1}\n\ndata: two\n\n', content_type="text/event-stream")
    assert [chunk async for chunk in client.stream(uri)] == [{"t": 1}, "two"]
    site.put("/api", b"\xef\xbb\xbfdata: 1\n\ndata: [DONE]\n\n", content_type="text/event-stream")
    assert await client.call(uri) == [1]
    site.put("/api", b"data: 1\n\nevent: error\ndata: Dry.\n\n", content_type="text/event-stream")
    with pytest.raises(Problem, match="ended with an error: 'Dry"):
        await client.call(uri)
    site.put("/api", b'{"t":1}\n{"t":2}', content_type="application/x-ndjson")
    assert await client.call(uri) == [{"t": 1}, {"t": 2}]

    site.put("/api", {"error": {"code": "InvalidInput", "message": "No place."}}, status=400)
    with pytest.raises(Problem) as refused:
        await client.call(uri)
    assert (refused.value.status, refused.value.detail) == (400, "No place.")

    site.put("/api", status=202, location="/jobs/7")
    site.put("/jobs/7", status=202, retry_after="0")
    task = await client.submit(uri)
    assert await task.status() == "running"
    site.put("/jobs/7", {"level": 4.2})
    assert [await task.result(), await client.call(uri)] == [{"level": 4.2}] * 2
    with pytest.raises(Problem, match="origin"):
        await client.task(uri, "http://127.0.0.1:1/jobs/7").get()


@pytest.mark.parametrize("protocol", ["mcp", "a2a"])
async def test_a_document_may_lead_to_mcp_or_a2a(site, host, callers, protocol):
    if protocol == "mcp":
        url, skill, params, expected = (await Calculator().start(host)).url, "add", {"a": 1, "b": 2}, 3
    else:
        poet = await Poet(version="0.3").start(host)
        url, skill, params, expected = f"{poet.url}/a2a", None, {"text": "recite"}, "Roses are red."
    changes = {"/endpoints": [{"protocol": protocol, "url": url}], "/capabilities": {}}
    site.put("/.well-known/agent-exchange", changed(AX, changes))
    for call in await callers(f"{site.url}/.well-known/agent-exchange", skill):
        assert await call(params) == expected

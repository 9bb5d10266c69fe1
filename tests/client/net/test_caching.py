import asyncio

import pytest

from agentserve.client.errors import HostNotFound, RegistryNotFound, ResolutionError
from agentserve.client.net import caching
from tests.support.fixtures.internet import REGISTRY, descriptor

CACHED = {"cache-control": "max-age=30", "etag": '"1"'}


async def test_no_request_within_max_age_and_a_304_when_stale(internet):
    uri, resolver = internet.publish(headers=CACHED), internet.resolver()
    first = await resolver.resolve(uri)
    internet.now, look_ups = 29, len(internet.looked_up)
    assert await resolver.resolve(uri) is first
    assert (await resolver.resolve(uri + "?city=Oslo")).uri.query == (("city", "Oslo"),)
    assert len(internet.looked_up) == look_ups
    assert (await resolver.resolve(uri + "/plan")).steps[0].outcome == "200, from the cache"
    assert internet.statuses == [200, 200]
    internet.now = 31
    assert (await resolver.resolve(uri)).descriptor == first.descriptor
    internet.now = 60
    await resolver.resolve(uri)
    assert internet.statuses == [200, 200, 304, 304]
    assert "cache-control" not in internet.seen[-1].headers
    internet.publish(version="2.0.0", headers=CACHED | {"etag": '"2"'})
    internet.now = 62
    assert (await resolver.resolve(uri)).descriptor["version"] == "2.0.0"


@pytest.mark.parametrize(
    ("headers", "later", "statuses"),
    [
        ({"cache-control": "no-store, max-age=30"}, 0, [200, 200]),
        ({"cache-control": "private, no-cache"}, 0, [304, 304]),
        ({"cache-control": "private, max-age=30"}, 20, []),
        ({"cache-control": "max-age=30", "age": "25"}, 10, [304, 304]),
        ({"cache-control": "max-age=30", "vary": "*"}, 0, [304, 304]),
        ({"cache-control": "max-age=3600"}, 3000, []),
        ({"expires": "0"}, 0, [304, 304]),
        ({}, 4, []),
        ({}, 6, [304, 304]),
        ({"last-modified": "Sat, 01 Jan 2000 00:00:00 GMT"}, 299, []),
        ({"last-modified": "Sat, 01 Jan 2000 00:00:00 GMT"}, 301, [304, 304]),
    ],
)
async def test_cache_headers_are_obeyed(internet, headers, later, statuses):
    uri, resolver = internet.publish(headers=headers | {"etag": '"1"'}), internet.resolver()
    await resolver.resolve(uri)
    internet.now = later
    await resolver.resolve(uri)
    assert internet.statuses[2:] == statuses


async def test_failures_are_remembered_briefly(internet):
    resolver = internet.resolver()
    for _ in range(3):
        with pytest.raises(RegistryNotFound):
            await resolver.resolve("agent://example.com/planner")
        with pytest.raises(HostNotFound):
            await resolver.resolve("agent://nowhere.example/planner")
    places = [seen.place for seen in internet.seen]
    assert places[0].endswith("/agents.json") and len(places) == len(set(places))
    assert internet.looked_up.count("nowhere.example") == 1
    internet.now = 6
    assert (await resolver.resolve(internet.publish())).agent == "planner"


async def test_callers_never_get_what_anothers_credentials_fetched(internet):
    uri, resolver = internet.publish(), internet.resolver()

    def personal(asked):
        return descriptor(description=asked.get("authorization"))

    internet.put("example.com/planner/agent.json", personal, cache_control="public, max-age=30")
    callers = ["Bearer a", None, "Bearer b"] * 2
    for _ in range(2):
        found = await asyncio.gather(
            *(resolver.resolve(uri, who and {"authorization": who}) for who in callers)
        )
        assert [one.descriptor["description"] for one in found] == callers
    assert len(internet.seen) == 6


async def test_concurrent_resolves_share_a_fetch_that_outlives_its_starter(internet):
    uri, resolver = internet.publish(headers={"cache-control": "no-store"}), internet.resolver()
    internet.open.clear()
    first, *rest = [asyncio.create_task(resolver.resolve(f"{uri}/s{number % 5}")) for number in range(50)]
    await internet.asked.wait()
    first.cancel()
    internet.open.set()
    assert len({found.skill for found in await asyncio.gather(*rest)}) == 5
    assert internet.statuses == [200, 200]


async def test_each_waiter_gets_an_error_of_its_own(internet):
    resolver = internet.resolver()
    one, two = await asyncio.gather(
        *(resolver.resolve("agent://example.com/a") for _ in "12"), return_exceptions=True
    )
    assert one is not two and type(one) is type(two) is RegistryNotFound
    assert one.to_dict() == two.to_dict() and one.steps == two.steps != ()


async def test_closing_ends_a_fetch(internet):
    resolver = internet.resolver()
    internet.open.clear()
    waiting = asyncio.create_task(resolver.resolve(internet.publish()))
    await internet.asked.wait()
    await resolver.aclose()
    with pytest.raises(ResolutionError, match="closed"):
        await waiting


async def test_forgetting_revalidates(internet):
    uri, resolver = internet.publish(headers=CACHED), internet.resolver()
    await resolver.resolve(uri)
    resolver.forget(uri + "/plan")
    await resolver.resolve(uri)
    assert internet.statuses == [200, 200, 304, 304]


@pytest.mark.parametrize("bound", [("_MAX_ENTRIES", 3), ("_MAX_BYTES", 250)])
async def test_the_cache_is_bounded(internet, monkeypatch, bound):
    monkeypatch.setattr(caching, *bound)
    resolver = internet.resolver()
    uris = [internet.publish(name=name, headers=CACHED) for name in "abcd"]
    internet.put(REGISTRY, {"agents": {name: f"/{name}/agent.json" for name in "abcd"}}, **CACHED)
    for uri in uris:
        await resolver.resolve(uri)
    await resolver.resolve(uris[-1] + "/plan")
    await resolver.resolve(uris[0] + "/plan")
    assert [seen.place for seen in internet.seen[5:]] == ["example.com/a/agent.json"]

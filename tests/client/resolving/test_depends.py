import pytest

from agentserve.client.resolving import depends
from agentserve.client.resolving.depends import walk
from tests.support.fixtures.internet import descriptor


def agent(internet, name, *needs, **members):
    listed = [{"uri": f"agent://example.com/{need}"} if isinstance(need, str) else need for need in needs]
    return internet.publish(name=name, skills=[{"id": "run", "depends": listed}], **members)


async def faults_of(resolver, uri):
    return " ".join((await walk(resolver, uri)).faults())


async def test_resolving_fetches_no_dependency(internet):
    agent(internet, "b")
    await internet.resolver().resolve(agent(internet, "a", "b"))
    assert len(internet.seen) == 2


async def test_a_diamond_is_no_cycle(internet):
    agent(internet, "e"), agent(internet, "d", "e"), agent(internet, "b", "d"), agent(internet, "c", "d/run")
    tree = await walk(internet.resolver(), agent(internet, "a", "b", "c"))
    first, second = (need.needs[0] for need in tree.needs)
    assert (first.needs[0].version, first.repeated, second.repeated) == ("1.0.0", False, True)


async def test_a_cycle_is_rejected(internet):
    agent(internet, "b", "a/run")
    assert "a/run -> b/run -> a/run" in await faults_of(
        internet.resolver(), agent(internet, "a", "b") + "/run"
    )


async def test_a_skill_may_need_its_neighbour(internet):
    skills = [{"id": "x", "depends": [{"uri": "agent://example.com/a/y"}]}, "y"]
    tree = await walk(internet.resolver(), internet.publish(name="a", skills=skills))
    assert [need.uri for need in tree.needs] == ["agent://example.com/a/y"]


async def test_the_walk_stops_at_depth_16(internet):
    uris = [agent(internet, f"a{n}", *([f"a{n + 1}"] if n < 17 else [])) for n in range(18)]
    shortcut_first = agent(internet, "top", "a10", "a1")
    resolver = internet.resolver()
    assert "16 deep" in await faults_of(resolver, uris[0])
    assert "example.com/a17/agent.json" not in {seen.place for seen in internet.seen}
    assert not await faults_of(resolver, uris[1])
    assert "16 deep" in await faults_of(resolver, shortcut_first)


@pytest.mark.parametrize(
    ("constraint", "version", "fault"),
    [
        ("^2.0.0", "2.3.0", None),
        ("~1.4", "1.4.2", None),
        (">=3", "2.3.0", "is not in"),
        ("newest", None, "not a version range"),
    ],
)
async def test_version_ranges(internet, constraint, version, fault):
    supported = {"x": "/", "9" * 5000 + ".0.0": "/", "1.4.2": "/b/v1/"}
    need = {"uri": agent(internet, "b", version="2.3.0", supportedVersions=supported)}
    internet.put("example.com/b/v1/agent.json", descriptor("b", "1.4.2"))
    uri = agent(internet, "a", need | {"versionConstraint": constraint})
    (found,) = (await walk(internet.resolver(), uri)).needs
    assert found.version == version
    assert fault in found.fault if fault else found.fault is None


async def test_what_a_stranger_lists_is_guarded(internet, monkeypatch):
    monkeypatch.setattr(depends, "_MAX_EDGES", 5)
    internet.put("other.example/.well-known/agents.json", {"agents": {}})
    agent(internet, "b")
    faults = {
        "agent://inside.example/x": "not a public address",
        "agent+unix://x": "local agent",
        "agent://other.example/x": "no agent 'x'",
        "agent://example.com/b/walk": "no skill 'walk'",
        "x": "not an agent URI",
    }
    uri = agent(internet, "a", *({"uri": need} for need in faults), "b")
    tree = await walk(internet.resolver(), uri, {"x-api-key": "k"})
    assert all(cause in need.fault for need, cause in zip(tree.needs, faults.values(), strict=True))
    assert "more than 5" in tree.fault
    assert {seen.place.split("/")[0] for seen in internet.seen if "x-api-key" in seen.headers} == {
        "example.com"
    }

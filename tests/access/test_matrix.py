"""One access decision, on every transport."""

import time

import pytest

from agentserve import Agent, Context
from agentserve.security import jwt
from tests.support.issuer import SigningKey, b64, bearer


@pytest.fixture
def runs():
    return []


@pytest.fixture
def agents(runs):
    made = [Agent("sample", scopes=["read"]), Agent("sample", scopes=["read"], tenant="acme")]
    for agent in made:

        @agent.skill
        async def whoami(ctx: Context) -> dict:
            runs.append(who := ctx.principal)
            return {"subject": who.subject, "scopes": sorted(who.scopes), "actors": who.actors}

        @agent.skill
        async def converse(ctx: Context) -> str:
            return await ctx.ask("Well?")

    return made


async def test_every_bad_credential_is_refused_and_the_skill_never_runs(wire_to, issuer, agents, runs):
    wire = await wire_to(agents, **issuer.settings)
    widened = {"sub": "a", "scope": "read", "act": {"sub": "b", "scope": "read write"}}
    cells = {
        "no token": ({}, 401, "needs valid credentials"),
        "expired": (issuer.meta(exp=time.time() - 1), 401, "expired"),
        "wrong issuer": (issuer.meta(iss=issuer.url + "/other"), 401, "issuer that is not trusted"),
        "wrong audience": (issuer.meta(aud="other"), 401, "another audience"),
        "wrong key": (bearer(SigningKey("first").sign(issuer.claims())), 401, "not signed by"),
        "alg none": (bearer(f"{b64({'alg': 'none'})}.{b64(issuer.claims())}."), 401, "algorithm"),
        "missing scope": (issuer.meta(scope="write"), 403, "lacks the scope read"),
        "widened delegation": (issuer.meta(scope="read write", act=widened), 401, "more scope"),
    }
    for name, (meta, status, cause) in cells.items():
        problem = await wire.problem("whoami", meta=meta)
        assert (name, problem["status"]) == (name, status)
        assert problem["code"] == {401: "unauthenticated", 403: "forbidden"}[status]
        assert cause in problem["detail"]
        assert "resource_metadata=" in problem["challenge"]
    for meta in (issuer.meta(tenant="globex"), issuer.meta()):
        problem = await wire.problem("whoami", agent="acme/sample", meta=meta)
        assert problem["status"] == 403 and "tenant 'acme'" in problem["detail"]
    assert runs == []
    assert (await wire.result("whoami", meta=issuer.meta()))["subject"] == "alice"
    assert await wire.result("whoami", agent="acme/sample", meta=issuer.meta(tenant="acme"))
    assert [who.tenant for who in runs] == [None, "acme"]


async def test_identity_is_per_call(wire_to, issuer, agents, monkeypatch):
    wire = await wire_to(agents, **issuer.settings)
    alice = issuer.meta()
    assert (await wire.result("whoami", meta=alice))["subject"] == "alice"
    chain = {"sub": "planner", "scope": "read list", "act": {"sub": "editor", "scope": "read"}}
    delegated = await wire.result("whoami", meta=issuer.meta(sub="bob", scope="read list write", act=chain))
    assert delegated == {"subject": "bob", "scopes": ["read"], "actors": ["planner", "editor"]}
    assert (await wire.problem("whoami"))["status"] == 401
    monkeypatch.setattr(jwt, "time", lambda: time.time() + 601)
    assert "expired" in (await wire.problem("whoami", meta=alice))["detail"]
    assert await wire.result("whoami", meta=issuer.meta(exp=time.time() + 2000))


@pytest.mark.parametrize("wire_class", ["mqtt"], indirect=True)
async def test_a_follow_up_by_a_broker_must_be_the_callers_own(wire_to, issuer, agents):
    wire = await wire_to(agents, **issuer.settings)
    call = await wire.open("converse", meta=issuer.meta())
    question = (await call.next())["data"]["id"]
    for other in (issuer.meta(sub="bob"), issuer.meta(tenant="globex"), issuer.meta(exp=1), {}):
        await call.send("answer", question=question, data="theirs", meta=other)
        await call.send("cancel", meta=other)
    await call.send("answer", question=question, data="mine", meta=issuer.meta(jti="renewed"))
    assert (await call.last())["data"] == "mine"

"""One access decision, on every transport."""

import asyncio
import logging
import time

import pytest

from agentserve import Agent, Context
from agentserve.core.problems import SetupError
from agentserve.security.auth import jwt
from tests.support.issuer import SigningKey, b64, bearer
from tests.support.waiting import until
from tests.support.wires.http import http_client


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


async def test_a_task_belongs_to_its_caller_and_holds_no_secret(
    wire_to, issuer, agents, runs, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG, "agentserve")
    wire = await wire_to(agents, **issuer.settings)
    alice = issuer.meta(tenant="acme")
    started = alice | {"prefer": "respond-async", "idempotency-key": "k"}
    task = (await wire.call("converse", agent="acme/sample", meta=started))["data"]["id"]

    async def question():
        return (await wire.result(op="task.get", agent=None, task=task, meta=alice)).get("question")

    answer = {"question": (await until(question))["id"], "data": "x"}
    for other in (issuer.meta(sub="bob", tenant="acme"), issuer.meta(tenant="globex"), issuer.meta()):
        for op in ("get", "watch", "cancel", "delete", "answer"):
            operands = answer if op == "answer" else {}
            problem = await wire.problem(op=f"task.{op}", agent=None, task=task, meta=other, **operands)
            assert (op, problem["code"]) == (op, "task-not-found")
        assert task not in str(await wire.result(op="task.list", agent=None, meta=other))
    assert (await wire.problem(op="task.get", agent=None, task=task))["status"] in (401, 404)
    assert task in str(await wire.result(op="task.list", agent=None, meta=alice))
    assert await question()
    kept = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    signature = alice["authorization"].rpartition(".")[2]
    assert task.encode() in kept
    assert signature.encode() not in kept
    assert not [record for record in caplog.records if signature in record.getMessage()]


async def test_an_idempotency_record_belongs_to_its_caller(wire_to, issuer, agents, runs):
    wire = await wire_to(agents, **issuer.settings)
    key = {"idempotency-key": "same"}
    for claims in ({}, {"sub": "bob"}, {"tenant": "globex"}, {}):
        result = await wire.result("whoami", meta=issuer.meta(**claims) | key)
        assert result["subject"] == claims.get("sub", "alice")
    assert [(who.subject, who.tenant) for who in runs] == [
        ("alice", None),
        ("bob", None),
        ("alice", "globex"),
    ]
    assert (await wire.problem("whoami", meta=key))["status"] == 401


async def test_a_single_use_token_is_spent_for_every_server_on_the_store(wire_to, issuer, agents, runs):
    first = await wire_to(agents, **issuer.settings, jwt_single_use=True)
    token = issuer.meta(jti="1")
    assert await first.result("whoami", meta=token)
    assert "used before" in (await first.problem("whoami", meta=token))["detail"]
    assert "jti" in (await first.problem("whoami", meta=issuer.meta()))["detail"]
    second = await wire_to(agents, **issuer.settings, jwt_single_use=True)
    assert "used before" in (await second.problem("whoami", meta=token))["detail"]
    assert await second.result("whoami", meta=issuer.meta(jti="2"))
    assert len(runs) == 2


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


async def test_servers_that_race_for_a_single_use_token_admit_it_once(
    serve, stack, store_url, issuer, agents, runs
):
    settings = issuer.settings | {"jwt_single_use": True, "store": store_url, "no_unix": True}
    clients = [await stack.enter_async_context(http_client(await serve(agents, **settings))) for _ in "ab"]
    token = issuer.meta(jti="1")
    answers = await asyncio.gather(*(web.post("/sample/whoami", headers=token) for web in clients * 4))
    assert sorted(answer.status_code for answer in answers) == [200] + [401] * 7
    assert len(runs) == 1


async def test_a_single_use_token_is_refused_while_redis_is_away(serve, redis_server, issuer, agents, runs):
    server = await serve(agents, **issuer.settings, jwt_single_use=True, store=redis_server.url)
    redis_server.kill()
    async with http_client(server) as web:
        assert (await web.post("/sample/whoami", headers=issuer.meta(jti="1"))).status_code == 503
    assert runs == []


async def test_a_tenant_is_unguarded_only_on_a_server_that_guards_nothing(serve):
    def ping() -> None: ...

    tenant = Agent("sample", skills=[ping], tenant="acme")
    with pytest.raises(SetupError, match="no authenticator to keep other tenants out"):
        await serve([tenant, Agent("other", skills=[ping], auth=lambda meta: None)])
    assert any("Tenants are not kept apart" in note for note in (await serve(tenant)).runtime.notes)

"""Who sees and calls which tools, and what belongs to whom."""

import asyncio
import json
import re
from typing import Annotated

import httpx2
import pytest
from mcp import Client
from mcp.client.auth.extensions.client_credentials import ClientCredentialsOAuthProvider
from mcp.client.oauth import ClientCredentialsAuth
from mcp.client.streamable_http import streamable_http_client
from pydantic import Field

from agentserve import Agent, Context, Principal
from tests.bridges.mcp.app import make_agent
from tests.support.mcp_clients import (
    MODES,
    NEW,
    OLD,
    TASKS,
    accept,
    begin_session,
    official,
    post,
    request,
    send,
)
from tests.support.waiting import until


async def by_name(credentials):
    """The token is `subject`, or `subject:scope`, or `subject::tenant`."""
    if credentials.bearer in (None, "wrong"):
        return None
    subject, scope, tenant = [*credentials.bearer.split(":"), "", ""][:3]
    return Principal(subject, scope, tenant=tenant or None)


def as_(token):
    return {"authorization": f"Bearer {token}"} if token else {}


async def whoami(ctx: Context) -> str:
    return ctx.principal.subject if ctx.principal else "nobody"


def agent_with(name, skills, **options):
    agent = Agent(name, **options)
    for skill_id, rules in skills.items():
        agent.skill(id=skill_id, **rules)(whoami)
    return agent


async def names(http, token=None, path="/mcp"):
    return [tool["name"] for tool in (await send(http, "tools/list", path=path, headers=as_(token)))["tools"]]


async def test_callers_list_only_what_they_may_call(web):
    shop = {
        "open": {"public": True},
        "any": {},
        "edit": {"scopes": ["write"]},
        "old": {"sunset": "2020-01-01"},
    }
    agents = [
        agent_with("shop", shop),
        agent_with("vault", {"peek": {}}, private=True, scopes=["secret"]),
        agent_with("books", {"sum": {}}, tenant="acme"),
    ]
    http = await web(agents, mcp=True, auth=by_name)
    assert await names(http) == ["shop_open"]
    assert await names(http, "ann") == ["shop_open", "shop_any"]
    assert await names(http, "ann:write", "/mcp/shop") == ["open", "any", "edit"]
    assert await names(http, "ann:secret") == ["shop_open", "shop_any", "vault_peek"]
    assert await names(http, "ann", "/mcp/vault") == []
    assert "acme_books_sum" in await names(http, "ann::acme")
    assert await names(http, "ann::acme", "/mcp/tenants/acme/books") == ["sum"]
    assert await names(http, "ann::other", "/mcp/tenants/acme/books") == []
    assert (await post(http, "tools/list", path="/mcp/vault")).status_code == 401

    async def call(name, token):
        return await send(http, "tools/call", {"name": name}, headers=as_(token))

    assert (await call("vault_peek", "ann:secret"))["structuredContent"] == {"result": "ann"}
    for name in ("vault_peek", "vault_pee"):
        hidden = await call(name, "ann")
        assert (hidden["code"], hidden["message"]) == (-32602, f"There is no tool {name!r}.")
    for name, code in [("shop_edit", "forbidden"), ("acme_books_sum", "forbidden"), ("shop_old", "gone")]:
        assert (await call(name, "ann"))["_meta"]["agentserve/problem"]["code"] == code
    assert (await post(http, "tools/call", {"name": "shop_any"})).status_code == 401
    for token, agents in [("ann", ["shop"]), ("ann:secret:acme", ["shop", "vault", "acme/books"])]:
        listed = [
            one["name"] for one in (await send(http, "resources/list", headers=as_(token)))["resources"]
        ]
        assert [name.removesuffix("/agent.json") for name in listed if name.endswith("/agent.json")] == agents
    read = await send(http, "resources/read", {"uri": "agentserve://agents/vault/agent.json"})
    assert read["code"] == -32602


async def test_a_missing_header_does_not_give_a_hidden_tool_away(web):
    def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> None: ...

    vault = Agent("vault", skills=[route], private=True, scopes=["secret"])
    http = await web([vault, agent_with("shop", {"any": {}})], mcp=True, auth=by_name)
    call = {"name": "vault_route", "arguments": {"region": "eu"}}
    for token, code in [("ann", -32602), ("ann:secret", -32020)]:
        assert (await send(http, "tools/call", call, headers=as_(token)))["code"] == code


async def test_oauth_discovery_and_asking_for_more_scope(web, issuer):
    agent = agent_with("shop", {"look": {"scopes": ["read"]}, "edit": {"scopes": ["write"]}})
    http = await web(agent, mcp=True, **issuer.settings)
    for path in ("/mcp", "/mcp/shop"):
        for response in (
            await post(http, "server/discover", path=path),
            await http.post(path, json=request("initialize")),
            await http.get(path),
        ):
            assert response.status_code == 401
            challenge = response.headers["www-authenticate"]
            assert "scope=" not in challenge
            metadata = (await http.get(re.search('resource_metadata="(.*?)"', challenge)[1])).json()
            assert metadata["resource"] == http.server.addresses.http + path
            assert metadata["authorization_servers"] == [issuer.url]
            assert metadata["scopes_supported"] == ["read", "write"]
    session = await begin_session(http, issuer.meta())
    for response in (
        await post(http, "tools/call", {"name": "edit"}, headers=issuer.meta()),
        await http.post("/mcp", json=request("tools/call", {"name": "edit"}), headers=session),
    ):
        assert response.status_code == 403
        assert re.search('insufficient_scope.*scope="write"', response.headers["www-authenticate"])
    expired = await http.post("/mcp", json=request("ping"), headers=session | issuer.meta(exp=1))
    assert expired.status_code == 401
    for revision in (OLD, NEW):
        async with official(http.server, revision, headers=issuer.meta()) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["look"]
            assert (await client.call_tool("look")).structured_content == {"result": "alice"}


class Tokens:
    """The official client's storage, which here keeps nothing."""

    async def nothing(self, *given): ...

    get_tokens = set_tokens = get_client_info = set_client_info = nothing


@pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_the_official_client_finds_the_issuer_and_signs_in(serve, issuer, revision):
    issuer.metadata |= {
        "authorization_endpoint": f"{issuer.url}/authorize",
        "response_types_supported": ["code"],
        "grant_types_supported": ["client_credentials"],
    }
    agent = agent_with("shop", {"look": {"scopes": ["read"]}, "edit": {"scopes": ["write"]}})
    server = await serve(agent, mcp=True, no_tls=True, no_grpc=True, **issuer.settings)
    url = f"{server.addresses.http}/mcp/shop"
    for auth, scope in [
        # Told of no issuer and no scope, so it must find both.
        (ClientCredentialsOAuthProvider(url, Tokens(), "robot", "pass"), "read write"),
        (
            ClientCredentialsAuth(
                url, issuer=issuer.url, client_id="robot", client_secret="pass", scopes=["read"]
            ),
            "read",
        ),
    ]:
        async with (
            httpx2.AsyncClient(auth=auth, trust_env=False, timeout=30) as http,
            Client(streamable_http_client(url, http_client=http), mode=MODES[revision]) as client,
        ):
            assert [tool.name for tool in (await client.list_tools()).tools] == ["look"]
            assert (await client.call_tool("look")).structured_content == {"result": "service"}
        grant = issuer.grants.pop()
        assert (grant["grant_type"], grant["resource"], grant["scope"]) == ("client_credentials", url, scope)


async def test_a_token_that_is_good_once_lasts_for_a_whole_task(web, issuer):
    agent = agent_with("shop", {"later": {"task": True}})
    http = await web(agent, mcp=True, jwt_single_use=True, **issuer.settings)
    headers = issuer.meta(jti="1")
    assert (await send(http, "tools/call", {"name": "later"}, headers=headers))["content"][0][
        "text"
    ] == "alice"
    assert (await post(http, "tools/call", {"name": "later"}, headers=headers)).status_code == 401


async def test_a_session_and_its_calls_belong_to_their_caller(web):
    agent = make_agent()
    http = await web(agent, mcp=True, auth=by_name)
    session = await begin_session(http, as_("ann"))
    call = asyncio.create_task(
        http.post("/mcp", json=request("tools/call", {"name": "hang"}), headers=session)
    )
    await until(lambda: agent.counts["hanging"])
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    assert (await http.post("/mcp", json=cancel, headers=session | as_("bob"))).status_code == 404
    assert (await http.delete("/mcp", headers=session | as_("bob"))).status_code == 404
    assert (
        await http.post("/mcp", json=cancel, headers=await begin_session(http, as_("bob")))
    ).status_code == 202
    assert (await http.post("/mcp", json=request("ping"), headers=session)).status_code == 400  # id in use
    assert not agent.counts["cleaned"]
    assert (await http.delete("/mcp", headers=session)).status_code == 204
    assert (await call).json()["result"]["isError"] and agent.counts["cleaned"]
    assert (await http.post("/mcp", json=request("ping"), headers=session)).status_code == 404


@pytest.mark.parametrize("name", ["review", "review_task"])
async def test_a_question_belongs_to_its_caller(web, name):
    http = await web(make_agent(), mcp=True, auth=by_name)
    asked = await send(http, "tools/call", {"name": name}, headers=as_("ann"))
    (key,) = asked["inputRequests"]
    retry = {"name": name, "requestState": asked["requestState"], "inputResponses": {key: accept("rude")}}
    assert (await send(http, "tools/call", retry, headers=as_("bob")))["code"] == -32602
    assert (await post(http, "tools/call", retry, headers=as_("wrong"))).status_code == 401
    assert (await send(http, "tools/call", retry | {"name": "add"}, headers=as_("ann")))["code"] == -32602
    assert "How many?" in json.dumps(await send(http, "tools/call", retry, headers=as_("ann")))


async def test_a_task_belongs_to_its_caller(web):
    http = await web(make_agent(), mcp=True, auth=by_name)
    task = await send(http, "tools/call", {"name": "hang_task"}, offers=TASKS, headers=as_("ann"))
    named = {"taskId": task["taskId"]}
    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        assert (await send(http, method, named, offers=TASKS, headers=as_("bob")))["code"] == -32602
    assert (await send(http, "tasks/get", named, offers=TASKS, headers=as_("ann")))["status"] == "working"


async def test_a_refusal_reaches_the_dispatchers_observers(web):
    http = await web(make_agent(), mcp=True, auth=by_name)
    seen = []
    observers = http.server.runtime.dispatcher.observers
    observers.append(lambda call, event: seen.append((call.transport, call.skill, event.problem.status)))
    await post(http, "tools/call", {"name": "add"})
    assert seen == [("mcp", "add", 401)]

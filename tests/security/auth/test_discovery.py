"""What a caller is told about getting in, and the order in which authenticators are asked."""

import pytest
from websockets.exceptions import InvalidStatus

from agentserve import JWT, Agent, APIKeys, Context, Principal, Problem, UnixPeer
from agentserve.security.auth.api_keys import new_key
from agentserve.security.development_ca import development_tls
from tests.support.issuer import AUDIENCE, Issuer, bearer
from tests.support.wires.http import http_client

METADATA = "/.well-known/oauth-protected-resource"


async def whoami(ctx: Context) -> str | None:
    return ctx.principal and ctx.principal.subject


@pytest.fixture
async def client(serve, issuer, stack):
    sample = Agent("sample", scopes=["read"], authentication={"jwksUri": "https://keys.example.com"})
    sample.skill(whoami, id="edit", scopes=["write"])
    sample.skill(whoami, id="hello", public=True)
    sample.skill(whoami, id="local", auth=[APIKeys({"hunter2": "bob"}), UnixPeer()])
    hidden = Agent("hidden", private=True, tenant="acme")
    hidden.skill(whoami, id="plan", scopes=["secret"])
    hidden.skill(whoami)
    return await stack.enter_async_context(http_client(await serve([sample, hidden], **issuer.settings)))


async def test_challenges_lead_to_metadata_for_the_very_resource(client, issuer):
    base = str(client.base_url).rstrip("/")
    hints = f'scope="read write", resource_metadata="{base}{METADATA}/sample/edit"'
    for meta, status, challenge in [
        ({}, 401, f"Bearer {hints}"),
        (
            issuer.meta(exp=1),
            401,
            f'Bearer error="invalid_token", error_description="The token has expired.", {hints}',
        ),
        (issuer.meta(), 403, f'Bearer error="insufficient_scope", {hints}'),
    ]:
        response = await client.post("/sample/edit", headers=meta)
        assert (response.status_code, response.headers["www-authenticate"]) == (status, challenge)
    assert response.json()["missing_scopes"] == ["write"]
    assert (await client.get(f"{METADATA}/sample/edit")).json() == {
        "resource": f"{base}/sample/edit",
        "authorization_servers": [issuer.url],
        "scopes_supported": ["read", "write"],
        "bearer_methods_supported": ["header"],
        "resource_name": "sample",
    }
    for path in ("", "/sample", "/sample/v0/edit", "/mcp", "/mcp/sample", "/tasks/1", "/mcp/acme/hidden"):
        document = (await client.get(METADATA + path)).json()
        assert (document["resource"], document["authorization_servers"]) == (base + path, [issuer.url])
        assert "secret" not in str(document)
    for path in ("/absent", "/mcp/absent", "/tenants", "/sample/local"):
        assert (await client.get(METADATA + path)).status_code == 404


async def test_a_private_agent_shows_nothing_to_strangers_or_other_tenants(client, issuer):
    for start in ("", METADATA):
        real, invented = [
            await client.get(f"{start}/tenants/acme/hidden/{name}") for name in ("plan", "none")
        ]
        assert real.headers.get("www-authenticate", "").replace("plan", "none") == invented.headers.get(
            "www-authenticate", ""
        )
        assert real.json().keys() == invented.json().keys() and "secret" not in real.text
    for path, refusal in (("/.well-known/agents.json/acme", 404), ("/tenants/acme/hidden/agent.json", 403)):
        assert (await client.get(path, headers=issuer.meta(tenant="globex"))).status_code == refusal
        assert (await client.get(path, headers=issuer.meta(tenant="acme"))).status_code == 200


async def test_the_descriptor_states_each_way_in(client, issuer):
    response = await client.get("/sample/agent.json")
    document = response.json()
    own = document["authentication"]
    assert (own["schemes"], own["authorizationServer"]) == (["Bearer"], issuer.url)
    assert own["jwksUri"] == "https://keys.example.com"
    assert (await client.get(own["protectedResourceMetadata"])).json()["resource"] == document["transport"][
        "https"
    ]
    edit, hello, local = (skill["authentication"] for skill in document["skills"])
    assert edit["x-scopes"] == ["read", "write"]
    assert hello == {"schemes": []}
    assert list(local["x-openapi-security"]) == ["api-key"] and "authorizationServer" not in local
    ways = document["x-agentserve"]["authentication"]
    assert {name: way["mechanisms"] for name, way in ways.items()} == {
        **{name: ["jwt", "api-key"] for name in ("https", "wss", "grpc")},
        "unix": ["jwt", "api-key", "unix-peer"],
    }
    assert "subprotocol" in ways["wss"]["in"]
    assert document["x-agentserve"]["versioning"]["meta"] == "x-agent-version"
    assert "hunter2" not in response.text


async def test_a_public_skill_knows_a_caller_who_proves_it(client, issuer):
    assert (await client.post("/sample/hello")).json() is None
    assert (await client.post("/sample/hello", headers=issuer.meta(scope=None))).json() == "alice"
    assert (await client.post("/sample/hello", headers=issuer.meta(exp=1))).status_code == 401


async def test_authenticators_are_asked_in_order_and_failures_are_counted(serve, issuer, stack, tmp_path):
    tls = development_tls(tmp_path, [])
    second = Issuer(tls.server_context())
    stack.callback(second.close)

    def own(credentials):
        if credentials.bearer == "banned":
            raise Problem(401, 'Gone\r\n"for good"')
        return Principal("carol") if credentials.bearer == "carol" else None

    class Guard:
        failures = 0

        async def check(self, call):
            if self.failures >= 2:
                raise Problem(429)

        async def failed(self, call):
            self.failures += 1

    auth = [
        *(JWT(issuer=one.url, audience=AUDIENCE) for one in (issuer, second)),
        APIKeys({"k": "dave"}),
        own,
    ]
    server = await serve(Agent("sample", skills=[whoami], auth=auth), ca=tls.development_ca)
    next(server.runtime.catalog.skills()).gate.logins = Guard()
    known = issuer.meta()
    async with http_client(server) as client:
        metas = (known, second.meta(sub="bob"), bearer("carol"), bearer("k"))
        assert [(await client.post("/sample", headers=meta)).json() for meta in metas] == [
            "alice",
            "bob",
            "carol",
            "dave",
        ]
        banned = await client.post("/sample", headers=bearer("banned"))
        assert 'error_description="Gone???for good?"' in banned.headers["www-authenticate"]
        metas = (bearer("guess"), bearer("k"), known)
        assert [(await client.post("/sample", headers=meta)).status_code for meta in metas] == [401, 429, 200]


@pytest.mark.parametrize("wire_class", ["websocket"], indirect=True)
async def test_a_browser_offers_its_token_as_a_subprotocol(serve, connect, issuer, caplog):
    caplog.set_level("DEBUG")
    server = await serve(Agent("sample", skills=[whoami]), **issuer.settings)
    token = issuer.token()
    wire = await connect(server, subprotocols=[f"agentserve.bearer.{token}", "agentserve"])
    assert wire.socket.subprotocol == "agentserve"
    assert await wire.result() == "alice"
    assert await wire.result(meta=issuer.meta(sub="bob")) == "bob"
    with pytest.raises(InvalidStatus) as caught:
        await connect(server, subprotocols=[f"agentserve.bearer.{token}"])
    assert b"Offer two subprotocols" in caught.value.response.body
    in_url = await connect(server, path=f"/ws?access_token={issuer.token()}")
    assert (await in_url.problem())["status"] == 401
    ours = [record for record in caplog.records if record.name != "websockets.client"]
    assert not [record.name for record in ours if token in record.getMessage()]


async def test_credentials_that_are_good_at_one_gate_fail_no_login_at_another(serve, issuer):
    key, failures = new_key(), []

    class Guard:
        async def check(self, call):
            pass

        async def failed(self, call):
            failures.append(call)

    agents = [
        Agent("tokens", skills=[whoami], private=True, auth=JWT(issuer=issuer.url, audience=AUDIENCE)),
        Agent("keys", skills=[whoami], private=True, auth=APIKeys({key: "bob"})),
    ]
    server = await serve(agents)
    for agent in server.runtime.catalog:
        agent.gate.logins = agent.skills["whoami"].gate.logins = Guard()
    async with http_client(server) as client:
        for meta, name in ((issuer.meta(), "tokens"), (bearer(key), "keys"), ({"x-api-key": key}, "keys")):
            assert list((await client.get("/.well-known/agents.json", headers=meta)).json()["agents"]) == [
                name
            ]
            assert (await client.get("/tasks", headers=meta)).status_code == 200
        assert failures == []
        await client.get("/.well-known/agents.json", headers=bearer("password1"))
        await client.post("/keys", headers=bearer(new_key()))
        assert len(failures) == 2

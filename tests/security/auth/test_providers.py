"""The recipes in docs/security.md, against tokens, metadata and key sets in each provider's own form."""

import re
import shlex
import time

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from agentserve import JWT, Agent, Context, Server, SetupError
from agentserve.core.problems import DefinitionError
from tests.support.issuer import AUDIENCE, b64, bearer
from tests.support.manual import examples
from tests.support.wires.http import http_client

RECIPES = dict(
    zip(
        ("Amazon Cognito", "Microsoft Entra ID", "Auth0", "Keycloak"),
        examples("security.md", __file__),
        strict=True,
    )
)
OPENID = "/.well-known/openid-configuration"


class RsaKey:
    def __init__(self, kid):
        self._key = rsa.generate_private_key(65537, 2048)
        modulus = b64(self._key.public_key().public_numbers().n.to_bytes(256))
        self.jwk = {"kty": "RSA", "use": "sig", "kid": kid, "n": modulus, "e": "AQAB"}

    def sign(self, claims, **header):
        now = int(time.time())
        claims = {name: value for name, value in claims.items() if value is not None}
        header = {"alg": "RS256", "kid": self.jwk["kid"]} | header
        content = f"{b64(header)}.{b64(claims | {'iat': now, 'exp': now + 3600})}"
        return f"{content}.{b64(self._key.sign(content.encode(), padding.PKCS1v15(), hashes.SHA256()))}"


@pytest.fixture(scope="module")
def key():
    return RsaKey("first")


@pytest.fixture(scope="module")
def other_key():
    return RsaKey("second")


def recipe(provider, issuer):
    """The flags as settings, with the stub in place of the provider's host."""
    command = RECIPES[provider]
    words = shlex.split(re.sub(r"https://[^/]+", issuer.url, command.replace("\\\n", ""), count=1))[3:]
    return {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


def publish(issuer, name, base, keys_path, keys):
    issuer.documents = {
        base + OPENID: {"issuer": name, "jwks_uri": issuer.url + keys_path},
        keys_path: {"keys": keys},
    }


def library():
    agent = Agent("library")

    @agent.skill(scopes=["read"])
    async def who(ctx: Context) -> dict:
        caller = ctx.principal
        return {"scopes": sorted(caller.scopes), "issuer": caller.issuer, "tenant": caller.tenant}

    return agent


@pytest.fixture
def guarded(serve, stack):
    """Gives a function from a token to what the skill saw of its caller, or else to the status."""

    async def start(**settings):
        http = await stack.enter_async_context(http_client(await serve(library(), **settings)))

        async def ask(token):
            response = await http.post("/library/who", headers=bearer(token))
            return response.json() if response.status_code == 200 else response.status_code

        ask.http = http
        return ask

    return start


async def test_cognito(guarded, issuer, key):
    name = f"{issuer.url}/POOL_ID"
    publish(issuer, name, "/POOL_ID", "/POOL_ID/.well-known/jwks.json", [key.jwk | {"alg": "RS256"}])
    common = {"sub": "aaaa-bbbb", "iss": name, "cognito:groups": ["read"], "jti": "1", "origin_jti": "2"}
    access = common | {"client_id": "CLIENT_ID", "token_use": "access", "scope": "library/read", "version": 2}
    identity = common | {"aud": "CLIENT_ID", "token_use": "id", "cognito:username": "ann"}
    ask = await guarded(**recipe("Amazon Cognito", issuer))
    assert (await ask(key.sign(access)))["scopes"] == ["library/read", "read"]
    assert await ask(key.sign(access | {"cognito:groups": None})) == 403
    assert await ask(key.sign(access | {"client_id": "another", "aud": "CLIENT_ID"})) == 401
    assert await ask(key.sign(identity)) == 401
    assert await ask(key.sign(identity | {"client_id": "CLIENT_ID"})) == 401
    assert await (await guarded(jwt_issuer=name, jwt_audience="CLIENT_ID"))(key.sign(access)) == 401


async def test_entra(guarded, issuer, key, other_key, caplog):
    name = issuer.url + "/{tenantid}/v2.0"
    keys = [key.jwk | {"issuer": name}, other_key.jwk | {"issuer": name.format(tenantid="OTHER_TENANT_ID")}]
    publish(issuer, name, "/common/v2.0", "/common/discovery/v2.0/keys", keys)

    def token(tenant, signer=key, **changes):
        claims = {"aud": "API_CLIENT_ID", "iss": name.format(tenantid=tenant), "tid": tenant, "ver": "2.0"}
        claims |= {"sub": "ann", "oid": "1", "azp": "client", "uti": "x", "roles": ["read"]}
        return signer.sign(claims | changes, typ="JWT")

    ask = await guarded(**recipe("Microsoft Entra ID", issuer))
    for tenant in ("TENANT_ID", "OTHER_TENANT_ID"):
        seen = {"scopes": ["read"], "issuer": name.format(tenantid=tenant), "tenant": tenant}
        assert await ask(token(tenant)) == seen
    assert (await ask(token("TENANT_ID", scp="a b")))["scopes"] == ["a", "b", "read"]
    assert (await ask(token("OTHER_TENANT_ID", other_key)))["scopes"] == ["read"]
    assert await ask(token("TENANT_ID", other_key)) == 401
    assert await ask(token("UNLISTED")) == 401
    for tid in ("OTHER_TENANT_ID", None, ["TENANT_ID"]):
        assert await ask(token("TENANT_ID", tid=tid)) == 401
    assert await ask(token("TENANT_ID", iss=name)) == 401
    metadata = (await ask.http.get("/.well-known/oauth-protected-resource")).json()
    assert metadata["authorization_servers"] == [f"{issuer.url}/common/v2.0"]
    assert await (await guarded(jwt_issuer=name, jwt_audience="API_CLIENT_ID"))(token("TENANT_ID")) == 401
    assert "without issuer_tenants" in caplog.text


async def test_auth0(guarded, issuer, key):
    name = f"{issuer.url}/"
    publish(
        issuer, name, "", "/.well-known/jwks.json", [key.jwk | {"alg": "RS256", "x5t": "x", "x5c": ["x"]}]
    )
    claims = {"iss": name, "sub": "auth0|1", "aud": ["https://library.example.com", f"{name}userinfo"]}
    claims |= {"azp": "client", "scope": "openid", "permissions": ["read", "write"]}
    settings = recipe("Auth0", issuer)
    ask = await guarded(**settings)
    assert (await ask(key.sign(claims | {"scope": "openid read"}, typ="JWT")))["scopes"] == ["openid", "read"]
    assert await ask(key.sign(claims, typ="JWT")) == 403
    ask = await guarded(**settings, jwt_scope_claims="permissions")
    assert (await ask(key.sign(claims, typ="at+jwt")))["scopes"] == ["read", "write"]


async def test_keycloak(guarded, issuer, key, other_key):
    name = f"{issuer.url}/realms/REALM"
    keys = [other_key.jwk | {"use": "enc", "alg": "RSA-OAEP"}, key.jwk | {"alg": "RS256"}]
    publish(issuer, name, "/realms/REALM", "/realms/REALM/protocol/openid-connect/certs", keys)
    claims = {"iss": name, "sub": "1", "aud": ["library", "account"], "typ": "Bearer", "azp": "web"}
    claims |= {"scope": "profile email", "realm_access": {"roles": ["read"]}}
    claims["resource_access"] = {"library": {"roles": ["write"]}, "account": {"roles": ["view-profile"]}}
    ask = await guarded(**recipe("Keycloak", issuer))
    assert (await ask(key.sign(claims, typ="JWT")))["scopes"] == ["read", "write"]
    assert await ask(key.sign(claims | {"realm_access": None}, typ="JWT")) == 403
    assert await ask(key.sign(claims | {"typ": "ID"}, typ="JWT")) == 401


async def test_names_with_dots_and_delegation(guarded, issuer):
    names = ["https://example.com/roles", "access.my.api.roles"]
    ask = await guarded(auth=JWT(issuer=issuer.url, audience=AUDIENCE, scope_claims=names))
    claims = {names[0]: ["read"], "access": {"my.api": {"roles": ["write"]}}, "scope": "unread"}
    assert (await ask(issuer.token(**claims)))["scopes"] == ["read", "write"]
    assert (await ask(issuer.token(**claims, act={"sub": "bot", "scope": "read"})))["scopes"] == ["read"]
    assert await ask(issuer.token(**claims, act={"sub": "bot", names[0]: []})) == 403
    assert await ask(issuer.token(**claims, act={"sub": "bot", names[0]: ["admin"]})) == 401
    assert await ask(issuer.token(access="read")) == 403
    assert await ask(issuer.token(**{names[0]: {"read": True}})) == 401


def test_settings_that_cannot_be_meant(issuer):
    with pytest.raises(DefinitionError, match="tenantid"):
        JWT(issuer=issuer.url, audience="a", issuer_tenants=["t1"])
    with pytest.raises(DefinitionError, match="not empty"):
        JWT(issuer=issuer.url, audience="a", audience_claim="")
    for claims in ("token_use", "a=1,a=2"):
        with pytest.raises(SetupError, match="CLAIM=VALUE"):
            Server(library(), **issuer.settings, jwt_require_claims=claims)
    with pytest.raises(SetupError, match="--jwt-issuer"):
        Server(library(), jwt_scope_claims="roles")

import asyncio
import base64
import time

import pytest

from agentserve import Agent, Call, Context, Principal, Problem, SetupError
from agentserve.security import tokens
from agentserve.security.auth.issuers import direct_http
from agentserve.security.tokens import ClientCredentials, TokenExchange
from tests.support.issuer import bearer
from tests.support.wires.http import http_client

http = direct_http(None)


def caller(token, **claims):
    call = Call("a", "b", b"{}", bearer(token), "http")
    call.principal = Principal("alice", claims=claims)
    return call


async def test_client_credentials_are_asked_for_once_and_renewed_early(issuer, monkeypatch):
    source = ClientCredentials(issuer=issuer.url, client_id="a:b", client_secret="s é", scopes=["x", "y"])
    (token,) = set(await asyncio.gather(*(source.token(http) for _ in range(10))))
    basic = "Basic " + base64.b64encode(b"a%3Ab:s+%C3%A9").decode()
    assert issuer.grants == [{"grant_type": "client_credentials", "scope": "x y", "authorization": basic}]
    assert source.forget(token)
    assert token != (token := await source.token(http))
    later = time.time() + 580
    monkeypatch.setattr(tokens.time, "time", lambda: later)
    assert await source.token(http) != token


async def test_an_exchange_is_kept_for_one_callers_token_and_not_past_its_expiry(issuer):
    client = {
        "token_url": issuer.url + "/token",
        "client_id": "a",
        "client_secret": "s",
        "secret_in_body": True,
    }
    source = TokenExchange(**client, audience="editor", actor=ClientCredentials(**client))
    got = [await source.token(http, call) for call in (caller("one"), caller("two"), caller("one"))]
    assert got[0] == got[2] != got[1]
    sent = issuer.grants[1]
    assert sent["grant_type"] == "urn:ietf:params:oauth:grant-type:token-exchange"
    assert (sent["subject_token"], sent["audience"], sent["client_secret"]) == ("one", "editor", "s")
    assert sent["actor_token_type"] == sent["subject_token_type"] and sent["actor_token"].count(".") == 2
    assert await source.token(http, caller("old", exp=1)) != await source.token(http, caller("old", exp=1))


async def test_an_exchange_needs_a_live_caller(issuer):
    in_task, nested, unproven = caller("t"), caller("t"), caller("t")
    in_task.task_id, nested.parent, unproven.principal = "1", in_task, None
    for parent, cause in ((in_task, "A task"), (nested, "A task"), (unproven, "bearer"), (None, "ctx.call")):
        with pytest.raises(Problem, match=cause):
            await TokenExchange(issuer=issuer.url, client_id="a").token(http, parent)
    assert issuer.requests == issuer.grants == []


async def test_failures_hold_no_secret(issuer):
    source = TokenExchange(issuer=issuer.url, client_id="a", client_secret="hunter2")
    for answer, cause in [
        ((400, {"error": "invalid_grant", "error_description": "hunter2"}), "400 invalid_grant"),
        ((502, b"<html>hunter2"), "answered 502"),
        ((200, {"access_token": "hunter2", "token_type": "DPoP"}), "without a bearer token"),
        ((200, {"access_token": "hunter2\r\nx: y"}), "without a bearer token"),
    ]:
        issuer.grant = lambda form, answer=answer: answer
        with pytest.raises(Problem, match=cause) as caught:
            await source.token(http, caller("hunter2"))
        assert caught.value.status == 502 and "hunter2" not in repr(caught.value) + repr(source)
    for options in ({}, {"token_url": "http://auth.example.com/token"}):
        with pytest.raises(SetupError):
            ClientCredentials(client_id="a", **options)


async def test_a_skill_calls_for_its_caller_only_when_it_asks_to(serve, issuer):
    editor = Agent("editor")

    @editor.skill
    async def polish(ctx: Context) -> list:
        return [ctx.principal.subject, ctx.principal.actors]

    remote = await serve(editor, **issuer.settings)
    uri = f"agent+{remote.addresses.http}/editor/polish"
    issuer.grant = lambda form: (200, {"access_token": issuer.token(act={"sub": "library"})})
    exchange = TokenExchange(issuer=issuer.url, client_id="library", client_secret="s")
    library = Agent("library")

    @library.skill
    async def review(ctx: Context, delegate: bool) -> list:
        return await ctx.call(uri, **({"token": exchange} if delegate else {}))

    alice = issuer.token()
    server = await serve(library, ca=remote.ca, allow_networks="127.0.0.0/8", **issuer.settings)
    async with http_client(server, headers=bearer(alice)) as client:
        assert (await client.post("/library", json={"delegate": True})).json() == ["alice", ["library"]]
        assert (await client.post("/library", json={"delegate": False})).json()["upstream"]["status"] == 401
    assert [grant["subject_token"] for grant in issuer.grants] == [alice]

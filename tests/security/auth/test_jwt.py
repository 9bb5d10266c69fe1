import asyncio
import errno
import hashlib
import hmac
import itertools
import json
import time
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from joserfc import jwk, jws

from agentserve import JWT, Credentials, Problem, SetupError
from agentserve.core.principals import NO_PEER
from agentserve.security.auth import issuer_keys, jwt
from agentserve.security.auth.jwt import delegation
from agentserve.security.development_ca import development_tls
from tests.support.issuer import AUDIENCE, Issuer, SigningKey, b64, bearer
from tests.support.waiting import until


@pytest.fixture
def checker(issuer):
    return JWT(issuer=issuer.url, audience=AUDIENCE)


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock by which keys age."""
    ahead = [0]
    for module in (issuer_keys, jwt):
        monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + sum(ahead))
    return ahead.append


async def check(checker, token):
    """The subject, or the problem as text."""
    try:
        return (await checker(Credentials(bearer(token), NO_PEER, "http"))).subject
    except Problem as problem:
        assert len(token) < 30 or token not in f"{problem!r} {problem.to_dict()}"
        return f"{problem.status} {problem.detail}"


async def test_each_fault_in_a_token_is_named(checker, issuer):
    sign, claims = issuer.key.sign, issuer.claims()
    confused = f"{b64({'alg': 'HS256', 'kid': 'first'})}.{b64(claims)}"
    mac = hmac.digest(json.dumps(issuer.key.jwk).encode(), confused.encode(), hashlib.sha256)
    stranger = SigningKey("stranger")
    head, _, signature = issuer.token().split(".")
    faults = [
        (f"{confused}.{b64(mac)}", "algorithm"),
        (sign(claims, alg=["ES256"]), "algorithm"),
        (sign(claims, alg="ES384"), "not signed by"),
        (stranger.sign(claims, jwk=stranger.jwk, jku=issuer.url + "/theirs"), "not signed by"),
        (f"{head}.{b64(issuer.claims(sub='root'))}.{signature}", "not signed by"),
        (f"{head}.{b64(claims)}.", "not signed by"),
        (f"{head}.{b64(claims)}.!", "not signed by"),
        (sign(claims, kid={"a": 1}), "not signed by"),
        (sign(claims, crit=["exp"]), "extension"),
        (sign(claims, typ="logout+jwt"), "type"),
        (issuer.token(exp=None), "no expiry"),
        (issuer.token(exp="9999999999"), "not a time"),
        (issuer.token(exp=float("nan")), "not a time"),
        (issuer.token(exp=10**400), "not a time"),
        (issuer.token(nbf=time.time() + 500), "not valid yet"),
        (issuer.token(iat=time.time() + 500), "not valid yet"),
        (issuer.token(sub=None), "no subject"),
        (issuer.token(aud=None), "audience"),
        (issuer.token(aud={AUDIENCE: 1}), "audience"),
        (issuer.token(tenant=["a", "b"]), "one tenant"),
        (issuer.token(scope={"read": True}), "cannot be compared"),
        (issuer.token(act="planner"), "no actor"),
        (issuer.token(act={"sub": "a", "scope": 7}), "cannot be compared"),
        (issuer.token(act={"sub": "a", "scope": "read write"}), "more scope"),
        (issuer.token(scope="billing.*", act={"sub": "a", "scope": "billing.read"}), "more scope"),
        (issuer.token(cnf={"jkt": "x"}), "not supported"),
        (issuer.token(cnf={"x5t#S256": None}), "did not present"),
        (issuer.token(padding="x" * 20000), "longer than"),
        *((text, "not a signed JWT") for text in ("x", "a.b.c", "é.é.é", sign([1]), "a.b.c.d.e")),
        *(
            (f"{b64(header)}.{b64(claims)}.AA", "not a signed JWT")
            for header in (["alg"], "alg", 5, b"[" * 5000)
        ),
    ]
    for token, cause in faults:
        verdict = await check(checker, token)
        assert verdict.startswith("401") and cause in verdict, (cause, verdict)
    assert "/theirs" not in issuer.requests
    for token in (
        sign(claims, typ="application/AT+JWT", x5c=["x" * 2000]),
        issuer.token(aud=["x", AUDIENCE]),
    ):
        assert await check(checker, token) == "alice"


@pytest.mark.parametrize(
    ("algorithm", "kind", "size"),
    [("RS256", "RSA", 2048), ("ES384", "EC", "P-384"), ("EdDSA", "OKP", "Ed25519")],
)
async def test_other_kinds_of_key(issuer, algorithm, kind, size):
    key = jwk.generate_key(kind, size)
    with warnings.catch_warnings(action="ignore"):
        token = jws.serialize_compact({"alg": algorithm}, json.dumps(issuer.claims()), key, [algorithm])
    options = {"issuer": issuer.url, "audience": AUDIENCE, "jwks": {"keys": [issuer.key.jwk, key.as_dict()]}}
    assert await check(JWT(**options), token) == "alice"
    assert "algorithm" in await check(JWT(**options, algorithms=["ES256"]), token)
    assert "type" in await check(JWT(**options, require_type=True), token)
    assert issuer.requests == []


async def test_rotation_costs_one_fetch_and_unknown_keys_cause_no_more(checker, issuer, wait):
    old = issuer.token()
    assert set(await asyncio.gather(*(check(checker, old) for _ in range(20)))) == {"alice"}
    issuer.rotate("second")
    assert set(await asyncio.gather(*(check(checker, issuer.token()) for _ in range(20)))) == {"alice"}
    for token in (old, *(SigningKey(str(number)).sign(issuer.claims()) for number in range(20))):
        assert "not signed by" in await check(checker, token)
    assert issuer.requests.count("/jwks") == 2
    issuer.rotate("second")
    wait(issuer_keys.ROTATION_PAUSE)
    assert await check(checker, issuer.token()) == "alice"


async def test_a_withdrawn_key_ends_its_remembered_tokens(checker, issuer, wait):
    token = issuer.token()
    assert await check(checker, token) == "alice"
    issuer.documents["/jwks"] = {"keys": []}
    assert checker.recall(bearer(token), NO_PEER).subject == "alice"
    wait(issuer_keys.URL_FRESH_FOR)
    assert "not signed by" in await check(checker, token)


async def test_an_issuer_that_is_down_is_a_503(checker, issuer, wait, caplog):
    issuer.down = True
    token = issuer.token()
    assert [(await check(checker, token))[:3] for _ in range(5)] == ["503"] * 5
    assert len(issuer.requests) == 2 and "answered 500" in caplog.text
    issuer.down = False
    wait(issuer_keys.RETRY_PAUSE)
    assert await check(checker, token) == "alice"
    issuer.down = True
    wait(issuer_keys.URL_FRESH_FOR)
    assert await check(checker, token) == "alice"
    assert (await check(checker, SigningKey("new").sign(issuer.claims()))).startswith("503")
    assert (await check(checker, SigningKey("first").sign(issuer.claims()))).startswith("401")
    wait(issuer_keys.USABLE_WHEN_STALE)
    assert (await check(checker, token)).startswith("503")


async def test_a_caller_who_leaves_does_not_stop_the_fetch(checker, issuer):
    leaving = asyncio.create_task(check(checker, issuer.token()))
    await asyncio.sleep(0)
    leaving.cancel()
    await until(lambda: checker.keys.keys)
    assert await check(checker, issuer.token()) == "alice"
    assert issuer.requests.count("/jwks") == 1


@pytest.mark.parametrize(
    "place", ["/.well-known/oauth-authorization-server/realm", "/realm/.well-known/openid-configuration"]
)
async def test_discovery_for_an_issuer_with_a_path(issuer, place):
    name = issuer.url + "/realm/"
    issuer.documents[place] = issuer.metadata | {"issuer": name}
    assert await check(JWT(issuer=name, audience=AUDIENCE), issuer.token(iss=name)) == "alice"


async def test_answers_that_cannot_be_trusted(issuer, caplog):
    async def verdict():
        return (await check(JWT(issuer=issuer.url, audience=AUDIENCE), issuer.token()))[:3]

    for body, cause in ((b"<html>", "JSON object"), (b" " * 2**21, "more than"), ({"a": 1}, "not a JWK Set")):
        issuer.documents["/jwks"] = body
        assert await verdict() == "503" and cause in caplog.text
    issuer.metadata["jwks_uri"] = "file:///keys"
    assert await verdict() == "503" and "no https:// URL" in caplog.text
    issuer.metadata["issuer"] += "/other"
    assert await verdict() == "503" and "is for the issuer" in caplog.text


async def test_an_issuers_certificate_is_checked(tmp_path, stack):
    tls = development_tls(tmp_path, [])
    issuer = Issuer(tls.server_context())
    stack.callback(issuer.close)
    options = {"issuer": issuer.url, "audience": AUDIENCE, "jwks": issuer.url + "/jwks"}
    assert (await check(JWT(**options), issuer.token())).startswith("503")
    assert await check(JWT(**options, ca=tls.development_ca), issuer.token()) == "alice"
    assert issuer.requests == ["/jwks"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_key_file_is_read_however_it_was_saved_and_read_again(issuer, tmp_path, encoding):
    path = tmp_path / "jwks.json"
    path.write_text(json.dumps(issuer.documents["/jwks"], indent=1), encoding, newline="\r\n")
    checker = JWT(issuer=issuer.url, audience=AUDIENCE, jwks=path)
    assert await check(checker, issuer.token()) == "alice"
    issuer.rotate("second")
    path.write_text(json.dumps(issuer.key.jwk))
    assert await check(checker, issuer.token()) == "alice"


async def test_keys_that_cannot_be_loaded_for_want_of_descriptors_are_loaded_later(
    issuer, checker, wait, monkeypatch
):
    def no_loop():
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "new_event_loop", no_loop)
        assert (await asyncio.wait_for(check(checker, issuer.token()), 30)).startswith("503")
    wait(issuer_keys.RETRY_PAUSE)
    assert await check(checker, issuer.token()) == "alice"


def test_mistakes_in_setting_up(tmp_path):
    (tmp_path / "key.pem").write_text("-----BEGIN PUBLIC KEY-----")
    with warnings.catch_warnings(action="ignore"):
        short = jwk.generate_key("RSA", 1024).as_dict()
    useless = [short, {"kty": "oct", "k": "c2VjcmV0"}, SigningKey("a").jwk | {"use": "enc"}, {"kty": "EC"}, 3]
    for options, cause in [
        ({"audience": ""}, "audience"),
        ({"algorithms": ["HS256"]}, "only these algorithms"),
        ({"issuer": "http://auth.example.com"}, "https://"),
        ({"jwks": "https://user:hunter2@auth.example.com"}, "without a password"),
        ({"jwks": tmp_path / "absent"}, "cannot be read"),
        ({"jwks": tmp_path / "key.pem"}, "it is PEM"),
        ({"jwks": {"keys": useless}}, "no usable signature key"),
        ({"ca": tmp_path / "key.pem"}, "no PEM certificate"),
    ]:
        with pytest.raises(SetupError, match=cause) as caught:
            JWT(**{"issuer": "https://auth.example.com", "audience": "a"} | options)
        assert "hunter2" not in str(caught.value)


async def test_remembered_tokens_are_bounded(checker, issuer, monkeypatch):
    monkeypatch.setattr(jwt, "MOST_REMEMBERED", 3)
    tokens = [issuer.token(sub=str(number)) for number in range(5)]
    assert [await check(checker, token) for token in tokens] == list("01234")
    assert [bool(checker.recall(bearer(token), NO_PEER)) for token in tokens] == [False] * 2 + [True] * 3


@given(
    st.frozensets(st.sampled_from("abc")),
    st.lists(st.none() | st.frozensets(st.sampled_from("abc")), max_size=18),
)
def test_a_chain_passes_only_if_it_narrows_and_then_gives_what_all_share(granted, chain):
    claims = inner = {"scp": sorted(granted)}
    for number, scopes in enumerate(chain):
        inner["act"] = {"sub": str(number)} | ({} if scopes is None else {"scope": " ".join(scopes)})
        inner = inner["act"]
    scoped = [granted, *(scopes for scopes in chain if scopes is not None)]
    if len(chain) <= 16 and all(outer >= nested for outer, nested in itertools.pairwise(scoped)):
        assert delegation(claims) == (frozenset.intersection(*scoped), [str(n) for n in range(len(chain))])
    else:
        with pytest.raises(Problem):
            delegation(claims)


async def test_a_damaged_key_is_reported_once_and_the_others_serve(issuer, tmp_path, caplog):
    path, good = tmp_path / "jwks.json", issuer.key.jwk
    path.write_text(json.dumps({"keys": [good | {"use": "enc"}, good | {"kty": "ec"}, good]}))
    for _ in range(2):
        assert await check(JWT(issuer=issuer.url, audience=AUDIENCE, jwks=path), issuer.token()) == "alice"
    (warning,) = caplog.messages
    assert f"{path}: key 2 is passed over" in warning

import asyncio
import json
import subprocess
import time
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

from agentserve import Agent, Client
from agentserve.client.errors import UntrustedDescriptor
from agentserve.core.problems import SetupError
from agentserve.security.signing.errors import SignatureError
from agentserve.security.signing.keys import rotate_key
from agentserve.security.signing.signer import Signer
from agentserve.security.signing.verifier import verify_descriptor, verify_detached
from agentserve.server.features.signing import signatures
from tests.support.processes import ROOT
from tests.support.wires.http import http_client


def add(a: Annotated[int, Field(le=2**63 - 1)]) -> int:
    """Adds ü."""
    return a + 1


@pytest.fixture
def site(serve, stack):
    async def start(**options):
        server = await serve(Agent("sums", skills=[add]), **options)
        web = await stack.enter_async_context(http_client(server))

        async def fetch(url, fresh):
            assert url.startswith(server.addresses.http)
            return (await web.get(url)).json()

        async def verified(**policy):
            got = await web.get("/sums/agent.json")
            return await verify_descriptor(200, got.headers, got.content, fetch=fetch, **policy)

        web.server, web.fetch, web.verified = server, fetch, verified
        return web

    return start


async def refusal(checking):
    with pytest.raises(SignatureError) as caught:
        await checking
    return caught.value.reason


async def test_a_descriptor_verifies_and_a_changed_one_is_refused(site):
    web = await site()
    got = await web.get("/sums/agent.json")
    headers, body = dict(got.headers), got.content
    found = await web.verified(require_signed=True)
    assert (await web.verified(pinned_keys=[found.thumbprint])).source == "pinned"
    assert await refusal(web.verified(pinned_keys=["A" * 43])) == "untrusted-key"
    for changed in (
        (200, headers, body.replace(b"Adds", b"Subs")),
        (203, headers, body),
        (200, headers | {"content-type": "text/plain"}, body),
    ):
        assert await refusal(verify_descriptor(*changed, fetch=web.fetch)) == "invalid"
    del headers["signature"]
    assert await refusal(verify_descriptor(200, headers, body, fetch=web.fetch)) == "malformed"


async def test_unsigned_is_refused_only_by_policy(site):
    web = await site(no_signing=True)
    assert await web.verified() is None
    assert await refusal(web.verified(require_signed=True)) == "unsigned"
    assert await refusal(web.verified(pinned_keys="A" * 43)) == "unsigned"


async def test_a_304_keeps_the_signature_good_and_an_old_one_is_replaced(site):
    web = await site()
    signing = signatures(web.server.runtime)
    signing.clock = lambda: time.time() - 2 * 86400
    old = await web.get("/sums/agent.json")
    assert await refusal(web.verified()) == "invalid"
    signing.clock = time.time
    new = await web.get("/sums/agent.json", headers={"if-none-match": old.headers["etag"]})
    again = await web.get("/sums/agent.json", headers={"if-none-match": new.headers["etag"]})
    assert (new.status_code, again.status_code) == (200, 304)
    assert await verify_descriptor(200, {**new.headers, **again.headers}, new.content, fetch=web.fetch)


async def test_rotation_takes_effect_at_once_and_keeps_the_old_public_key(site, tmp_path):
    web = await site()
    old = await web.get("/sums/agent.json")
    ring = rotate_key(tmp_path / "state/signing-key.pem")
    assert (await web.verified()).key_id == ring.key_id
    assert await verify_descriptor(200, old.headers, old.content, fetch=web.fetch)
    assert '"d"' not in (await web.get("/.well-known/jwks.json")).text
    rotate_key(tmp_path / "state/signing-key.pem")
    assert await refusal(verify_descriptor(200, old.headers, old.content, fetch=web.fetch)) == "unknown-key"


async def test_the_detached_jws_survives_reformatting_but_not_a_changed_digit(site):
    web = await site()
    body, jws = (await web.get("/sums/agent.json")).content, (await web.get("/sums/-/agent.jws")).json()
    assert await verify_detached(
        json.dumps(json.loads(body), indent=1, sort_keys=True).encode(), jws, fetch=web.fetch
    )
    for changed in (body.replace(b"775807", b"775806"), body.replace(b"Adds", b"Subs")):
        assert await refusal(verify_detached(changed, jws, fetch=web.fetch)) == "invalid"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_key_file_is_read_as_editors_save_it(site, tmp_path, encoding):
    path = tmp_path / "key.pem"
    ring = rotate_key(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    web = await site(signing_key=str(path))
    assert (await web.verified(pinned_keys=[path])).key_id == ring.key_id
    path.write_text("half a file")
    assert (await web.verified()).key_id == ring.key_id
    with pytest.raises(SetupError, match="not a P-256 key"):
        await site(signing_key=str(path))


@pytest.mark.parametrize("source", ["authorization-server", "descriptor", "did"])
async def test_keys_come_from_the_first_source_that_has_them(tmp_path, source):
    signer = Signer(rotate_key(tmp_path / "key.pem"))
    keys = signer.ring.public_keys()
    documents = {
        "https://as.test/.well-known/oauth-authorization-server": {
            "issuer": "https://as.test",
            "jwks_uri": "as",
        },
        "as": {"keys": keys if source == "authorization-server" else []},
        "own": {"keys": keys if source != "did" else []},
    }

    async def fetch(url, fresh):
        return documents[url]

    body = json.dumps(
        {"authentication": {"authorizationServer": "https://as.test", "jwksUri": "own"}}
    ).encode()
    did = {"verificationMethod": [{"id": "did:web:a.test#k", "publicKeyJwk": keys[0]}]}
    headers = {"content-type": "application/agent+json"}
    signed = headers | signer.response_fields(body, headers, int(time.time()))
    assert (await verify_descriptor(200, signed, body, fetch=fetch, did_document=did)).source == source
    partly = headers | signer.response_fields(body, {}, int(time.time()))
    assert await refusal(verify_descriptor(200, partly, body, fetch=fetch, did_document=did)) == "invalid"


async def test_replicas_serve_the_same_keys(site, tmp_path, redis_store_url):
    one, two = [
        await site(store=f"{redis_store_url}?durability=unchecked", state_dir=tmp_path / name)
        for name in "ab"
    ]
    sets = [(await web.get("/.well-known/jwks.json")).json() for web in (one, two)]
    assert sets[0] == sets[1]
    assert {key["kid"] for key in sets[0]["keys"]} == {(await web.verified()).key_id for web in (one, two)}


@pytest.mark.slow
async def test_node_libraries_verify_both_signatures(site):
    tools = ROOT / ".tools/signatures"
    packages = ["http-message-signatures@1.0.6", "jose@6.3.1", "canonicalize@4.0.0"]
    await asyncio.to_thread(subprocess.run, ["npm", "install", "--prefix", tools, *packages], check=True)
    script = tools / "verify.mjs"
    script.write_text(Path(__file__).with_name("verify.mjs").read_text())
    web = await site()
    got = await web.get("/sums/agent.json")
    given = {
        "headers": dict(got.headers),
        "jws": (await web.get("/sums/-/agent.jws")).json(),
        "keys": (await web.get("/.well-known/jwks.json")).json()["keys"],
    }

    def verdicts(**changes):
        text = json.dumps(given | {"body": got.text, "status": 200} | changes)
        return json.loads(subprocess.check_output(["node", script], input=text.encode()))

    assert verdicts() == {"message": True, "detached": True}
    assert verdicts(body=got.text.replace("Adds", "Subs")) == {"message": False, "detached": False}
    assert verdicts(status=203) == {"message": False, "detached": True}


async def test_the_client_follows_a_rotation_unless_it_pinned_the_old_key(site, tmp_path):
    web = await site()
    uri = web.server.addresses.http.replace("https", "agent") + "/sums/add"
    options = {"ca": web.server.ca, "allow_networks": ["127.0.0.0/8"], "require_signed": True}
    pin = (await web.verified()).thumbprint
    async with Client(trusted_keys=pin, **options) as client:
        assert await client.call(uri, {"a": 1}) == 2
    rotate_key(tmp_path / "state/signing-key.pem")
    async with Client(**options) as client, Client(trusted_keys=pin, **options) as pinned:
        assert await client.call(uri, {"a": 1}) == 2
        with pytest.raises(UntrustedDescriptor, match="not one of the pinned keys"):
            await pinned.resolve(uri)

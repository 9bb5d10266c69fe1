import base64
import functools
import gzip
import hashlib
import http.server
import json
import threading
from types import SimpleNamespace

import pytest
from http_message_signatures import HTTPMessageSigner, MappingKeyResolver, algorithms
from joserfc.jwk import ECKey

from agentserve import Problem, SetupError
from agentserve.client import errors
from agentserve.client.net.guard import LOOPBACK, Guard
from agentserve.client.net.trust import client_context
from agentserve.client.resolving.resolver import Resolver
from tests.support.fixtures.internet import PUBLIC, REGISTRY, descriptor

PLANNER = "agent://example.com/planner"
PLACE = "example.com/planner/agent.json"


async def test_a_plain_static_site(tmp_path, internet_tls, stack):
    """The draft's Appendix F: two files, and a descriptor that names no transport."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    site = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
    site.socket = internet_tls.server_context().wrap_socket(site.socket, server_side=True)
    threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
    stack.callback(site.shutdown)
    host = f"localhost:{site.server_port}"
    hello = {"id": "hello", "name": "Hello", "description": "Greets"}
    for path, document in {
        ".well-known/agents.json": {"agents": {"my-agent": f"https://{host}/my-agent/agent.json"}},
        "my-agent/agent.json": {"name": "my-agent", "version": "1.0.0", "skills": [hello]},
    }.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(json.dumps(document))
    async with Resolver(Guard(LOOPBACK), client_context(internet_tls.development_ca)) as resolver:
        found = await resolver.resolve(f"agent://{host}/my-agent/hello")
        assert (found.agent, found.entry) == ("my-agent", hello)
        assert found.skill_url(found.endpoints[0]) == f"https://{host}/my-agent/hello"
        resolver.forget(found.uri)
        again = await resolver.resolve(f"agent+wss://{host}/")
        assert [step.outcome for step in again.steps[:2]] == ["304, unchanged"] * 2
        assert (again.endpoints, again.skill) == ((("wss", f"wss://{host}/my-agent"),), "hello")


async def test_the_five_errors_are_distinct(internet):
    internet.put(REGISTRY, {"agents": {"planner": "/planner/agent.json"}})
    resolver, codes = internet.resolver(), set()
    for uri, kind, cause in [
        ("agent://nowhere.example/a", errors.HostNotFound, "nowhere.example"),
        ("agent://other.example/a", errors.RegistryNotFound, "agent+https://"),
        ("agent://example.com/planer", errors.AgentNotFound, "Did you mean 'planner'"),
        (PLANNER, errors.FetchFailed, "status 404"),
        ("agent://inside.example/a", errors.AddressRefused, "10.0.0.7"),
    ]:
        with pytest.raises(Problem) as raised:
            await resolver.resolve(uri)
        assert type(raised.value) is kind and cause in raised.value.detail and raised.value.steps
        codes.add(raised.value.code)
    assert len(codes) == 5


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("agent+smtp://example.com/a", "no binding 'smtp'"),
        ("agent://me@example.com/a", "user name"),
        ("agent://example.com/a/b/c", "path prefix"),
        ("agent://example.com", "name one. It has 'a', 'b'"),
        ("agent://example.com/tenants/acme/a", "tenant 'acme'"),
        ("agent+grpc://example.com/a", "no grpc endpoint. It offers https"),
        ("agent+https://example.com/c/skill", "no agent 'c'"),
        ("agent+mqtt://other.example", "needs the agent's name"),
        ("agent+unix://localhost:8443/a", "not a host and port"),
        ("agent://did:key:z6Mk/a", "no resolver for did:key"),
        ("agent://did:web:example.com/a", "no DID document"),
    ],
)
async def test_a_uri_that_leads_nowhere_says_why(internet, uri, cause):
    internet.publish(name="a"), internet.publish(name="b")
    with pytest.raises(errors.ResolutionError) as raised:
        await internet.resolver().resolve(uri)
    assert cause in raised.value.detail


async def test_the_port_is_kept_and_the_default_transport_comes_first(internet):
    transport = {
        "grpc": "https://example.com:50051",
        "https": "/api",
        "endpoint": "agent+wss://example.com/ws",
    }
    internet.put(
        "example.com:9090/.well-known/agents.json", {"agents": {"alias": "https://other.example/a.json"}}
    )
    internet.put("other.example/a.json", descriptor(skills=["a", "b"], transport=transport))
    found = await internet.resolver().resolve("agent://example.com:9090/alias/c")
    assert internet.dialled[0] == (PUBLIC, 9090)
    assert [url for _, url in found.endpoints] == [
        "wss://example.com/ws",
        "https://other.example/api",
        "grpcs://example.com:50051",
    ]
    assert (found.agent, found.skill, found.entry, found.origin) == (
        "alias",
        "c",
        None,
        "https://example.com:9090",
    )


async def test_frames_use_the_name_that_the_server_knows(internet):
    internet.put(REGISTRY, {"agents": {"alias": "/a.json"}})
    internet.put("example.com/a.json", descriptor(transport={"https": "/tenants/acme/planner"}))
    assert (await internet.resolver().resolve("agent://example.com/alias")).agent == "acme/planner"


async def test_a_binding_with_tls_is_never_given_plain_text(internet):
    internet.publish(transport={"https": "http://inside.example/planner"})
    with pytest.raises(errors.NoTransport, match="offers http"):
        await internet.resolver(["10.0.0.0/8"]).resolve("agent+https://example.com/planner")


@pytest.mark.parametrize(
    ("uri", "agent", "skill", "url"),
    [
        ("agent+https://example.com/a/b", "a", "b", "https://example.com/a"),
        ("agent+https://example.com", None, None, "https://example.com"),
        ("agent+https://example.com/a/b/", None, None, "https://example.com/a/b/"),
        ("agent+https://example.com/x/../x/y/a/b", None, None, "https://example.com/x/y/a/b"),
        ("agent+wss://example.com/tenants/t/a/v2/b", "t/a", "b", "wss://example.com/tenants/t/a/v2"),
        ("agent+grpc://example.com/a/b", "a", "b", "grpcs://example.com:443"),
        ("agent+mqtt://example.com/a/b", "a", "b", "mqtts://example.com:8883/agents/a/invoke"),
        ("agent+mqtt://me:pw@example.com:1/a", "a", None, "mqtts://example.com:1/agents/a/invoke"),
    ],
)
async def test_an_explicit_binding_needs_no_registry(internet, uri, agent, skill, url):
    found = await internet.resolver().resolve(uri)
    assert (found.agent, found.skill, found.endpoints[0].url, found.descriptor) == (agent, skill, url, None)
    assert found.may_send_credentials(found.endpoints[0])
    with pytest.raises(errors.UntrustedDescriptor):
        await internet.resolver(require_signed=True).resolve(uri)


async def test_a_guarded_path_is_not_taken_for_a_registry(internet):
    internet.put("example.com/a/.well-known/agents.json", status=401)
    found = await internet.resolver().resolve("agent+https://example.com/a/b")
    assert found.skill_url(found.endpoints[0]) == "https://example.com/a/b"


async def test_a_failing_registry_is_not_taken_for_a_missing_one(internet):
    internet.put(REGISTRY, status=503)
    for binding in ("https", "wss"):
        with pytest.raises(errors.FetchFailed, match="503"):
            await internet.resolver().resolve(f"agent+{binding}://example.com/a/b")


@pytest.mark.parametrize(
    ("place", "content", "cause"),
    [
        (REGISTRY, b"<!doctype html>", "a web page"),
        (REGISTRY, b'{"agents": {},}', "not valid JSON"),
        (REGISTRY, {"agents": []}, "no `agents` object"),
        (REGISTRY, {"agents": {"planner": 1}}, "no URL"),
        (REGISTRY, {"agents": {"planner": "https://[x"}}, "not a URL"),
        (PLACE, [], "not a JSON object"),
        (PLACE, {"name": "a"}, "no `skills`"),
        (PLACE, descriptor(version=1), "`version`"),
        (PLACE, descriptor() | {"skills": {}}, "not a list"),
        (PLACE, descriptor(skills=[{}]), "/skills/0"),
        (PLACE, descriptor(transport="https"), "`transport`"),
        (PLACE, '{"name": "é"}'.encode("latin-1"), "not valid UTF-8"),
        (PLACE, b"[" * 900, "nested more than 190 deep"),
        (PLACE, b" " * 1001, "max_document"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_unfit_document_is_named(internet, place, content, cause):
    internet.publish()
    internet.put(place, content)
    with pytest.raises(errors.FetchFailed) as raised:
        await internet.resolver(max_document=1000).resolve(PLANNER)
    assert cause in raised.value.detail and place in raised.value.detail


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
async def test_documents_as_people_save_them(internet, tmp_path, encoding):
    document = descriptor(description="Größe", transport={"https": "https://example.com/p"})
    saved = json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    internet.publish()
    internet.put(PLACE, saved)
    (tmp_path / "agent.json").write_bytes(saved)
    resolver = internet.resolver(static={"agent://mine": tmp_path / "agent.json"})
    assert (await resolver.resolve(PLANNER)).descriptor == document
    assert (await resolver.resolve("agent://mine")).descriptor == document


async def test_a_compressed_document_is_limited_too(internet):
    internet.publish()
    internet.put(
        PLACE, gzip.compress(json.dumps(descriptor()).encode() + b" " * 5000), content_encoding="gzip"
    )
    assert (await internet.resolver().resolve(PLANNER)).skill == "plan"
    with pytest.raises(errors.FetchFailed, match="max_document"):
        await internet.resolver(max_document=1000).resolve(PLANNER)


async def test_a_server_that_never_answers(internet):
    internet.open.clear()
    with pytest.raises(errors.FetchFailed, match="within") as raised:
        await internet.resolver(timeout=0.05).resolve(PLANNER)
    assert raised.value.extensions["reason"] == "timeout"


async def test_a_descriptor_of_the_first_draft(internet):
    old = {"name": "planner", "version": "1.0.0", "capabilities": [{"name": "plan"}]}
    assert (await internet.resolver().resolve(internet.publish(old))).skill == "plan"


async def test_versions_on_a_static_site(internet):
    internet.publish(version="3.0.0", supportedVersions={"2.1.2": "/old/"})
    internet.put("example.com/old/agent.json", descriptor(version="2.1.2"))
    resolver = internet.resolver()
    for found in (
        await resolver.resolve(PLANNER + "/v2/plan"),
        await resolver.resolve(PLANNER, version="v2"),
    ):
        assert (found.descriptor["version"], found.version, found.skill) == ("2.1.2", "2", "plan")
        assert found.endpoints[0].url == "https://example.com/old"
    with pytest.raises(Problem, match=r"406.*no version 1"):
        await resolver.resolve(PLANNER + "/v1")
    with pytest.raises(errors.InvalidUri):
        await resolver.resolve(PLANNER, version="1\r\nx: y")


def did_document(did, **services):
    listed = [
        {"id": f"{did}#{name}", "type": ["AgentDescriptor"], "serviceEndpoint": url}
        for name, url in services.items()
    ]
    return {
        "id": did,
        "service": [{"type": "LinkedDomains", "serviceEndpoint": "https://other.example"}, *listed],
    }


async def test_did_web(internet):
    did, place = "did:web:example.com:team:x", "example.com/team/x/did.json"
    internet.publish(), internet.publish(name="editor")
    internet.put(place, did_document(did, a=f"https://{PLACE}", b="https://example.com/editor/agent.json"))
    found = await internet.resolver().resolve(f"agent://{did}/plan?x=1")
    assert (found.agent, found.entry, found.origin) == ("planner", {"id": "plan"}, "https://example.com:443")
    assert found.endpoints == (("https", "https://example.com/planner"),)
    assert (await internet.resolver().resolve(f"agent://{did}/b/plan")).agent == "editor"
    assert REGISTRY not in {seen.place for seen in internet.seen}
    for document, cause in [(did_document(did), "no AgentDescriptor"), (did_document("did:web:x"), "`id`")]:
        internet.put(place, document)
        with pytest.raises(errors.ResolutionError, match=cause):
            await internet.resolver().resolve(f"agent://{did}")


async def test_another_did_method_plugs_in_and_gets_no_credentials(internet):
    async def method(did):
        return {"did:key:z6": did_document(did, a=f"https://{PLACE}")}[did]

    internet.publish()
    resolver = internet.resolver(did_methods={"key": method})
    found = await resolver.resolve("agent://did%3Akey%3Az6", {"authorization": "Bearer x"})
    assert found.agent == "planner" and not found.may_send_credentials(found.endpoints[0])
    assert "authorization" not in internet.seen[0].headers
    with pytest.raises(errors.FetchFailed, match="KeyError"):
        await resolver.resolve("agent://did:key:other")


async def test_static_maps(internet, tmp_path):
    internet.publish()
    own = descriptor("own", transport={"https": "https://inside.example/own", "unix": f"{tmp_path}/own.sock"})
    resolver = internet.resolver(static={"agent://team/planner": f"https://{PLACE}", "agent://own": own})
    found = await resolver.resolve("agent://team/planner/plan")
    assert found.skill == "plan" and found.may_send_credentials(found.endpoints[0])
    assert [seen.place for seen in internet.seen] == [PLACE]
    assert (await resolver.resolve("agent+unix://own")).endpoints == (("unix", f"{tmp_path}/own.sock"),)
    with pytest.raises(errors.AddressRefused):
        await resolver.resolve("agent://own")
    for static, cause in [
        ({"own": own}, "not an agent URI"),
        ({"agent://a": tmp_path / "x"}, "cannot be read"),
    ]:
        with pytest.raises(SetupError, match=cause):
            Resolver(static=static)


def publish_signed(internet, key, keys_url="https://other.example/keys"):
    internet.publish()
    internet.put("other.example/keys", {"keys": [key.as_dict(private=False, kid="k")]})
    body = json.dumps(descriptor(authentication={"jwksUri": keys_url})).encode()
    digest = base64.b64encode(hashlib.sha256(body).digest()).decode()
    headers = {
        "content-type": "application/agent+json",
        "content-digest": f"sha-256=:{digest}:",
        "etag": '"1"',
    }
    HTTPMessageSigner(
        signature_algorithm=algorithms.ECDSA_P256_SHA256,
        key_resolver=MappingKeyResolver(public_keys={}, private_keys={"k": key.private_key}),
    ).sign(
        SimpleNamespace(status_code=200, headers=headers, request=None),
        key_id="k",
        use_existing_digest=True,
        covered_component_ids=("@status", "content-type", "content-digest"),
    )
    internet.put(PLACE, body, **headers)
    return body, headers


async def test_signatures(internet):
    key = ECKey.generate_key()
    assert not (await internet.resolver().resolve(internet.publish())).signed
    with pytest.raises(errors.UntrustedDescriptor, match="not signed"):
        await internet.resolver(require_signed=True).resolve(PLANNER)
    body, headers = publish_signed(internet, key)
    resolver = internet.resolver(trusted_keys=key.thumbprint())
    assert (await resolver.resolve(PLANNER)).signed
    internet.now = 100
    assert (await resolver.resolve(PLANNER)).signed and 304 in internet.statuses
    with pytest.raises(errors.UntrustedDescriptor, match="pinned"):
        await internet.resolver(trusted_keys=[ECKey.generate_key().thumbprint()]).resolve(PLANNER)
    internet.put(PLACE, body.replace(b"1.0.0", b"6.6.6"), **headers)
    with pytest.raises(errors.UntrustedDescriptor, match="not valid"):
        await internet.resolver().resolve(PLANNER)
    with pytest.raises(SetupError, match="trusted_keys"):
        Resolver(trusted_keys="no-such-file")


async def test_keys_are_fetched_through_the_guard(internet):
    publish_signed(internet, ECKey.generate_key(), "https://inside.example/keys")
    with pytest.raises(errors.UntrustedDescriptor, match="not a public address"):
        await internet.resolver().resolve(PLANNER)
    assert set(internet.dialled) == {(PUBLIC, 443)}

import hashlib
import os
import ssl
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agentserve import JWT, Agent, Context, MutualTLS, Server, SetupError, UnixPeer
from agentserve.security.auth import peers
from tests.support.issuer import AUDIENCE, b64
from tests.support.wires import grpc as grpc_wire
from tests.support.wires.http import http_client

PEM = serialization.Encoding.PEM
over_tls = pytest.mark.parametrize("wire_class", ["http", "websocket", "grpc"], indirect=True)


async def whoami(ctx: Context) -> list:
    return [ctx.principal.subject, sorted(ctx.principal.scopes)]


@pytest.fixture
def certify(tmp_path):
    """Issues a certificate, and returns its file and its thumbprint. The first is the authority's."""
    authority = ec.generate_private_key(ec.SECP256R1())

    def issue(name, *others):
        key = authority if name == "ca" else ec.generate_private_key(ec.SECP256R1())
        now, named = datetime.now(UTC), x509.Name.from_rfc4514_string
        builder = x509.CertificateBuilder(
            named("CN=ca"),
            named(f"CN={name}"),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=1),
            now + timedelta(days=1),
        ).add_extension(x509.BasicConstraints(name == "ca", None), True)
        if others:
            builder = builder.add_extension(x509.SubjectAlternativeName(others), False)
        certificate = builder.sign(authority, hashes.SHA256())
        private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        path = tmp_path / f"{name}.pem"
        path.write_bytes(certificate.public_bytes(PEM) + (b"" if name == "ca" else private))
        return path, b64(hashlib.sha256(certificate.public_bytes(serialization.Encoding.DER)).digest())

    issue.ca = issue("ca")[0]
    return issue


@pytest.fixture
def connect_as(connect, wire_class, monkeypatch):
    async def open_wire(server, pem):
        context = ssl.create_default_context(cafile=server.ca)
        context.load_cert_chain(pem)
        if wire_class.transport == "websocket":
            return await connect(server, ssl=context)
        if wire_class.transport == "grpc":
            own = grpc.ssl_channel_credentials(
                Path(server.ca).read_bytes(), pem.read_bytes(), pem.read_bytes()
            )
            channel = grpc.aio.secure_channel(
                server.addresses.grpc.partition("://")[2], own, [("grpc.enable_http_proxy", 0)]
            )
            monkeypatch.setattr(grpc_wire, "channel_to", lambda server: channel)
            return await connect(server)
        wire = await connect(server)
        await wire.client.aclose()
        wire.client = http_client(server, verify=context)
        return wire

    return open_wire


@over_tls
async def test_a_certificate_names_its_caller(serve, certify, connect_as, monkeypatch):
    auth = MutualTLS({"alice": ["write"], "spiffe://corp/editor": []}, scopes="read")
    server = await serve(Agent("sample", skills=[whoami], auth=auth), client_ca=certify.ca)
    alice = await connect_as(server, certify("alice")[0])
    assert await alice.result() == ["alice", ["read", "write"]]
    editor = await connect_as(
        server, certify("pod", x509.UniformResourceIdentifier("spiffe://corp/editor"))[0]
    )
    assert await editor.result() == ["spiffe://corp/editor", ["read"]]
    assert (await (await connect_as(server, certify("mallory")[0])).problem())["status"] == 401
    monkeypatch.setattr(peers, "time", lambda: time.time() + 2 * 86400)
    assert "expired" in (await alice.problem())["detail"]


@over_tls
async def test_a_bound_token_works_only_with_its_certificate(serve, issuer, certify, connect_as):
    settings = {"client_ca": certify.ca, "jwt_require_bound": True, "mtls_auth": True, **issuer.settings}
    server = await serve(Agent("sample", skills=[whoami]), **settings)
    pem, thumbprint = certify("laptop")
    bound = issuer.meta(cnf={"x5t#S256": thumbprint})
    holder, other = await connect_as(server, pem), await connect_as(server, certify("other")[0])
    for _ in range(2):  # verified, and then remembered
        assert await holder.result(meta=bound) == ["alice", ["read"]]
        assert "did not present" in (await other.problem(meta=bound))["detail"]
    assert "must be bound" in (await holder.problem(meta=issuer.meta()))["detail"]
    assert await other.result() == ["other", []]


async def test_peer_credentials_count_only_on_the_unix_socket(wire_to, issuer):
    agents = [
        Agent("sample", skills=[whoami]),
        Agent("theirs", skills=[whoami], auth=UnixPeer([os.geteuid() + 1])),
        Agent("group", skills=[whoami], auth=UnixPeer(gids=[os.getegid()])),
    ]
    wire = await wire_to(agents, unix_auth=True, peer_scopes="admin", **issuer.settings)
    if wire.transport == "unix":
        assert await wire.result() == [f"uid:{os.geteuid()}", ["admin"]]
        assert await wire.result(agent="group") == [f"uid:{os.geteuid()}", []]
    else:
        assert (await wire.problem(meta={"uid": str(os.geteuid())}))["status"] == 401
    assert (await wire.problem(agent="theirs"))["status"] == 401
    for refused in (issuer.meta(exp=1), issuer.meta(iss="other")):
        assert (await wire.problem(meta=refused))["status"] == 401


async def test_settings_that_could_never_admit_anyone_stop_start_up(serve, issuer):
    agent = Agent("sample", skills=[whoami])
    for auth in (MutualTLS(), JWT(issuer=issuer.url, audience=AUDIENCE, require_bound=True)):
        with pytest.raises(SetupError, match="needs --client-ca"):
            await serve(agent, auth=auth)
    for settings in ({"jwt_issuer": issuer.url}, {"jwks": "keys.json"}, {"peer_scopes": "a"}):
        with pytest.raises(SetupError, match="needs"):
            Server(agent, **settings)
    with pytest.raises(SetupError, match="auth= takes"):
        Server(agent, auth=UnixPeer)
    mixed = [Agent("a", skills=[whoami], auth=UnixPeer()), Agent("b", skills=[whoami], tenant="acme")]
    with pytest.raises(SetupError, match="keep other tenants out"):
        await serve(mixed)

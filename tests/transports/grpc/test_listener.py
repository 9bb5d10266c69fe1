"""Ports, TLS, reflection, health and drain."""

import asyncio
import json
import socket
import ssl
import subprocess
import sys
from urllib.parse import urlsplit

import grpc
import pytest
import trustme
from google.protobuf import descriptor_pb2, descriptor_pool, empty_pb2, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from agentserve import Principal, Server
from agentserve.core.ports import Service
from agentserve.core.principals import Peer
from agentserve.core.problems import SetupError
from agentserve.descriptors.addresses import Addresses, Site
from agentserve.server import shared as feature
from agentserve.server.settings.model import Settings
from agentserve.transports.grpc import agent_pb2 as pb
from agentserve.transports.grpc.agent_pb2_grpc import AgentServiceStub
from agentserve.transports.grpc.callers import base_url_for
from agentserve.transports.grpc.listener import GrpcListener
from tests.support.grpc_calls import bare_failure, call, failure, result
from tests.support.sample import Probe, sample_agent
from tests.support.waiting import until
from tests.support.wires.grpc import channel_to

STATUS = health_pb2.HealthCheckResponse


def port_of(url):
    return urlsplit(url).port


def issue():
    """A new CA's certificate, and a certificate for loopback with its key, as PEM."""
    ca = trustme.CA()
    leaf = ca.issue_cert("127.0.0.1")
    return ca.cert_pem.bytes(), leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()


async def add_through(server, **options):
    async with channel_to(server, **options) as channel:
        return await result(AgentServiceStub(channel).Invoke(call("add", a=1, b=2)))


async def test_no_grpc(serve):
    assert (await serve(sample_agent(Probe()), no_grpc=True)).addresses.grpc is None


def test_an_idle_server_has_loaded_no_protobuf_and_no_document_builder(tmp_path):
    program = """if True:
        import asyncio, sys
        from agentserve import Agent, Server

        def one() -> int: ...

        async def main():
            settings = {"port": 0, "grpc_port": 0, "no_unix": True, "mqtt": "off", "state_dir": sys.argv[1]}
            async with Server(Agent("a", skills=[one]), **settings):
                print(*sys.modules)

        asyncio.run(main())
    """
    loaded = subprocess.check_output([sys.executable, "-c", program, tmp_path / "state"], text=True).split()
    builders = [f"agentserve.descriptors.{name}" for name in ("openapi", "proto", "reading")]
    assert "grpc" in loaded
    assert [name for name in loaded if name.startswith(("google.protobuf", "jsonschema", *builders))] == []


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
async def test_both_versions_of_reflection_answer(grpc_to, version):
    ask = (await grpc_to()).channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    (answer,) = [one async for one in ask([reflection_pb2.ServerReflectionRequest(list_services="")])]
    assert "agentserve.v1.AgentService" in [one.name for one in answer.list_services_response.service]


async def test_plain_text(serve):
    server = await serve(sample_agent(Probe()), no_tls=True)
    assert server.addresses.grpc.startswith("grpc://127.0.0.1:")
    assert await add_through(server) == 3


async def test_a_named_port_that_another_server_has_stops_start_up(serve, run, tmp_path):
    port = port_of((await serve(sample_agent(Probe()))).addresses.grpc)
    (tmp_path / "app.py").write_text("from agentserve import skill\n@skill\ndef one() -> int: return 1\n")
    process = run("app", "--grpc-port", port, "--unix", "own.sock")
    assert await asyncio.to_thread(process.process.wait) != 0
    assert f"Port {port} " in process.stderr and "--grpc-port" in process.stderr
    assert "Traceback" not in process.stderr and not (tmp_path / "own.sock").exists()


async def test_the_port_is_not_shared_and_is_free_after_a_stop_or_a_failed_start(tmp_path):
    options = {"port": 0, "state_dir": tmp_path / "state"}
    async with Server(sample_agent(Probe()), grpc_port=0, **options) as server:
        address = ("127.0.0.1", port_of(server.addresses.grpc))
        with pytest.raises(OSError, match="in use"):
            socket.create_server(address, reuse_port=True)

    async def lifespan():
        raise SetupError("no database")
        yield

    with pytest.raises(SetupError, match="no database"):
        async with Server(sample_agent(Probe(), lifespan=lifespan), grpc_port=address[1], **options):
            pass
    socket.create_server(address).close()


@pytest.fixture
def busy_default(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        asked, bind = [], feature.bind_tcp

        def bind_tcp(host, port, flag):
            asked.append(port)
            return bind("127.0.0.1", busy.getsockname()[1] if port == 50051 else port, flag)

        monkeypatch.setattr(feature, "bind_tcp", bind_tcp)
        yield asked


async def test_a_busy_default_port_gives_way_on_loopback(busy_default, tmp_path):
    async with Server(sample_agent(Probe()), port=0, state_dir=tmp_path / "state") as server:
        assert busy_default == [50051, 0]
        assert any("50051 is in use" in note for note in server.runtime.notes)
        assert await add_through(server) == 3


@pytest.mark.parametrize("given", [{"host": "0.0.0.0"}, {"grpc_port": 50051}])
def test_a_busy_default_port_is_an_error_beyond_loopback_or_when_named(busy_default, given):
    with pytest.raises(SetupError, match="--grpc-port"):
        feature.claim_port(Settings(**given))


async def test_only_workers_share_a_port(serve, stack):
    runtime = (await serve(sample_agent(Probe()), no_grpc=True)).runtime
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        held.bind(("127.0.0.1", 0))

        async def start(share):
            listener = GrpcListener(
                runtime.dispatcher, runtime.site, held.getsockname(), None, bool, share=share
            )
            await listener.open(stack)
            stack.push_async_callback(listener.close)
            await listener.start()

        await start(share=True)
        await start(share=True)
        with pytest.raises(SetupError, match="--grpc-port"):
            await start(share=False)


@pytest.mark.parametrize(
    ("bound", "public", "caller", "expected"),
    [
        ("0.0.0.0", None, "127.0.0.1", "127.0.0.1"),
        ("[::]", None, "::1", "127.0.0.1"),
        ("0.0.0.0", None, "192.0.2.7", socket.gethostname().lower()),
        ("0.0.0.0", "grpcs://rpc.example.com:2", "127.0.0.1", "rpc.example.com"),
        ("192.0.2.1", None, "192.0.2.7", "192.0.2.1"),
    ],
)
def test_no_wildcard_is_published(bound, public, caller, expected):
    site = Site(Addresses(grpc=public))
    site.announce(http=f"https://{bound}:1", grpc=f"grpcs://{bound}:2")
    seen = site.seen_from(base_url_for(Peer(caller), site))
    assert (seen.http.lower(), seen.grpc.lower()) == (f"https://{expected}:1", f"grpcs://{expected}:2")


async def test_describe_gives_a_caller_addresses_that_it_can_reach(grpc_to):
    served = await grpc_to()
    real, site = served.server.addresses, served.server.runtime.site
    site.announce(**{name: getattr(real, name).replace("127.0.0.1", "0.0.0.0") for name in ("http", "grpc")})
    wire = await served.session()
    for document in (
        await result(served.stub.Invoke(pb.Call(op="describe"))),
        await wire.result(op="describe"),
    ):
        assert (document["transport"]["grpc"], document["transport"]["https"]) == (
            real.grpc,
            f"{real.http}/sample",
        )


async def test_a_client_certificate_is_demanded_and_reaches_the_authenticator(serve, tmp_path):
    (ca, cert, key), (_, other_cert, other_key) = issue(), issue()
    (tmp_path / "ca.pem").write_bytes(ca)
    peers = []

    def auth(credentials):
        peers.append(credentials.peer)
        return Principal("someone")

    server = await serve(sample_agent(Probe()), auth=auth, client_ca=tmp_path / "ca.pem")
    assert await add_through(server, key=key, cert=cert) == 3
    assert peers == [Peer("127.0.0.1", ssl.PEM_cert_to_DER_cert(cert.decode()))]
    for refused in ({}, {"key": other_key, "cert": other_cert}):
        assert await bare_failure(add_through(server, **refused)) == "UNAVAILABLE"


async def test_a_renewed_certificate_serves_once_it_is_whole(serve, tmp_path, caplog):
    (old, *old_pair), (new, new_cert, new_key) = issue(), issue()
    files = {name: tmp_path / name for name in ("old", "new", "cert", "key")}
    for name, content in zip(files, (old, new, *old_pair), strict=True):
        files[name].write_bytes(content)
    server = await serve(sample_agent(Probe()), tls_cert=files["cert"], tls_key=files["key"])
    files["cert"].write_bytes(b"\xef\xbb\xbf" + new_cert.replace(b"\n", b"\r\n"))
    assert await add_through(server, ca=files["old"]) == 3
    assert "gRPC keeps its previous certificate" in caplog.text
    files["key"].write_bytes(new_key)
    assert await add_through(server, ca=files["new"]) == 3
    assert await bare_failure(add_through(server, ca=files["old"])) == "UNAVAILABLE"


async def test_health_follows_readiness(grpc_to):
    served = await grpc_to()
    health = health_pb2_grpc.HealthStub(served.channel)

    async def check(service):
        return (await health.Check(health_pb2.HealthCheckRequest(service=service))).status

    assert [await check(name) for name in ("", "agentserve.v1.AgentService")] == [STATUS.SERVING] * 2
    assert await bare_failure(check("nothing")) == "NOT_FOUND"
    store = served.server.runtime.services["store"] = Service()
    store.trouble = lambda: "unreachable"
    assert [await check(name) for name in ("", "liveness")] == [STATUS.NOT_SERVING, STATUS.SERVING]


async def test_a_drain_tells_watchers_finishes_calls_and_ends_sessions(grpc_to):
    served = await grpc_to(grace=60)
    watch = health_pb2_grpc.HealthStub(served.channel).Watch(health_pb2.HealthCheckRequest())
    assert (await watch.read()).status == STATUS.SERVING
    unary, stream = served.stub.Invoke(call("wait")), served.stub.InvokeStream(call("trickle"))
    idle = await served.session()
    await stream.read()
    await until(lambda: served.probe.log)
    stopping = asyncio.create_task(served.server.__aexit__(None, None, None))
    assert (await watch.read()).status == STATUS.NOT_SERVING
    assert await watch.read() is grpc.aio.EOF
    assert (await idle.problem("add", {"a": 1}))["code"] == "unavailable"
    assert await bare_failure(served.stub.Invoke(call("add", a=1))) == "UNAVAILABLE"
    served.probe.release.set()
    assert await result(unary) == "released"
    assert (await stream.read()).chunk_json == '"second"'
    await stopping
    name, problem = await failure(idle.stream)
    assert (name, problem["retry_after"]) == ("UNAVAILABLE", 1)


async def test_a_call_that_outlasts_the_grace_is_told_so(grpc_to):
    served = await grpc_to(grace=0)
    rpc = served.stub.Invoke(call("wait"))
    await until(lambda: served.probe.log)
    await served.server.__aexit__(None, None, None)
    assert (await failure(rpc))[1]["code"] == "interrupted"


@pytest.mark.slow
async def test_an_added_service_is_served_and_reflected(serve, stack):
    runtime = (await serve(sample_agent(Probe()), no_grpc=True)).runtime
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(empty_pb2.DESCRIPTOR.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto(
        name="extra.proto", package="extra", syntax="proto3", dependency=["google/protobuf/empty.proto"]
    )
    file.message_type.add(name="Pong").field.add(name="text", number=1, type="TYPE_STRING")
    file.service.add(name="Extra").method.add(
        name="Ping", input_type=".google.protobuf.Empty", output_type=".extra.Pong"
    )
    built = pool.AddSerializedFile(file.SerializeToString())
    service, pong = (
        built.services_by_name["Extra"],
        message_factory.GetMessageClass(built.message_types_by_name["Pong"]),
    )

    async def ping(request, rpc):
        return pong(text="pong").SerializeToString()

    claim = socket.create_server(("127.0.0.1", 0))
    host, port = claim.getsockname()
    listener = GrpcListener(runtime.dispatcher, runtime.site, (host, port), None, bool, claim=claim)
    listener.add_service(service, {"Ping": grpc.unary_unary_rpc_method_handler(ping)})
    with pytest.raises(SetupError, match=r"extra\.Extra"):
        listener.add_service(service, {})
    await listener.open(stack)
    stack.push_async_callback(listener.close)
    await listener.start()
    with pytest.raises(RuntimeError, match="before the listener starts"):
        listener.add_service(service, {})
    command = ["grpcurl", "-plaintext", f"{host}:{port}", "extra.Extra/Ping"]
    output = await asyncio.to_thread(subprocess.check_output, command, timeout=60)
    assert json.loads(output) == {"text": "pong"}

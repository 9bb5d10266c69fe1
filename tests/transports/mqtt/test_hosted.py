"""What hosted brokers ask for or do: client certificates, WebSocket, and hanging up on a denied publish."""

import asyncio
import contextlib
import socket
import ssl
import subprocess
import sys
from types import SimpleNamespace

import pytest
import trustme
from websockets.asyncio.server import serve as serve_websocket

from agentserve import Agent, Client, Context, Problem, SetupError, skill
from agentserve.transports import brokered
from agentserve.transports.mqtt.listener import MqttListener
from tests.support import manual
from tests.support.mqtt_caller import Caller
from tests.support.processes import ROOT
from tests.support.waiting import until

ADD = {"skill": "add", "params": {"a": 1, "b": 2}}


@pytest.fixture
def pki(tmp_path):
    """The files ca.pem, broker.pem, ann.pem, server.crt and server.key."""
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("broker", "ann"):
        made = ca.issue_cert("127.0.0.1", common_name=name)
        made.private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    server = ca.issue_cert("127.0.0.1", common_name="server")
    server.cert_chain_pems[0].write_to_path(tmp_path / "server.crt")
    server.private_key_pem.write_to_path(tmp_path / "server.key")
    return tmp_path


def strict_broker(make_mosquitto, pki, scheme):
    """Gives it, and the URL of a second listener, which demands a certificate."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = [f"listener {port} 127.0.0.1", f"cafile {pki}/ca.pem", "require_certificate true"]
    lines += [f"certfile {pki}/broker.pem", f"keyfile {pki}/broker.pem"]
    if scheme == "wss":
        lines += ["protocol websockets", "socket_domain ipv4"]
    return make_mosquitto(*lines).start(), f"{scheme}://127.0.0.1:{port}" + "/mqtt" * (scheme == "wss")


def identity(pki):
    return {"mqtt_ca": pki / "ca.pem", "mqtt_cert": pki / "server.crt", "mqtt_key": pki / "server.key"}


@pytest.mark.parametrize("scheme", ["mqtts", "wss"])
async def test_a_broker_that_wants_a_certificate(serve, stack, sample, make_mosquitto, pki, scheme, caplog):
    broker, url = strict_broker(make_mosquitto, pki, scheme)
    without = await serve(sample, mqtt=url, mqtt_ca=pki / "ca.pem")
    await until(lambda: "--mqtt-cert" in caplog.text)
    assert without.addresses.mqtt is None
    server = await serve(sample, mqtt=url, no_tls=True, **identity(pki))
    assert await until(lambda: server.addresses.mqtt) == url
    assert (await (await Caller.connect(stack, broker.url)).ask(ADD))["data"] == 3

    by_descriptor = server.addresses.http.replace("http", "agent+mqtt", 1) + "/sample"
    trust = {"ca": pki / "ca.pem", "allow_networks": ["127.0.0.0/8"]}
    async with Client(cert=pki / "ann.pem", **trust) as client:
        large = "é" * 2000  # Mosquitto 2.0.11 stalls on much more over wss, with any client
        assert await client.call(f"{by_descriptor}/text", {"value": large}) == large
        chunks = [one async for one in client.stream(f"{by_descriptor}/flood", {"chunks": 50})]
        assert [number for number, _ in chunks] == list(range(50))
    async with Client(**trust) as client:
        with pytest.raises(Problem, match="--cert"):
            await client.call(f"{by_descriptor}/add", {"a": 1}, retries=0)

    at_the_broker = f"agent+mqtts://{url.split('/')[2]}/sample/add"
    flags = ["--broker", url, "--ca", pki / "ca.pem", "--cert", pki / "ann.pem"]
    command = [sys.executable, "-m", "agentserve", "call", at_the_broker, "a=1", "b=2", *flags]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.stdout.strip() == "3", done.stderr


async def test_a_skill_shows_the_certificate_to_its_own_broker(serve, stack, sample, make_mosquitto, pki):
    broker, url = strict_broker(make_mosquitto, pki, "wss")
    callee = await serve(sample, mqtt=url, no_tls=True, **identity(pki))

    @skill
    async def relay(ctx: Context) -> int:
        return await ctx.call(
            callee.addresses.http.replace("http", "agent+mqtt", 1) + "/sample/add", {"a": 4}
        )

    front = await serve(
        Agent("front", skills=[relay]), mqtt=url, allow_networks="127.0.0.0/8", **identity(pki)
    )
    await until(lambda: callee.addresses.mqtt and front.addresses.mqtt)
    caller = await Caller.connect(stack, broker.url)
    assert (await caller.ask({}, to="agents/front/invoke"))["data"] == 4


async def test_a_renewed_certificate_is_shown_at_the_next_connection(
    serve, sample, make_mosquitto, pki, caplog
):
    _, url = strict_broker(make_mosquitto, pki, "mqtts")
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := pki / "own.pem")
    server = await serve(sample, mqtt=url, mqtt_ca=pki / "ca.pem", mqtt_cert=own)
    own.write_text("half written")
    await until(lambda: "the one from before" in caplog.text)
    own.write_bytes((pki / "ann.pem").read_bytes())
    await until(lambda: server.addresses.mqtt)


async def test_workers_over_websocket(run, stack, make_mosquitto, pki):
    broker, url = strict_broker(make_mosquitto, pki, "wss")
    flags = ["--mqtt", url, "--mqtt-ca", pki / "ca.pem", "--mqtt-cert", pki / "ann.pem", "--workers", 2]
    server = await asyncio.to_thread(run(ROOT / "examples/hello.py", *flags).ready)
    caller = await Caller.connect(stack, broker.url)
    answer = await caller.ask({"params": {"name": "Ada"}}, to="agents/hello/invoke")
    assert answer["data"] == "Hello, Ada!"
    assert await asyncio.to_thread(server.stop) == 0


async def websocket_proxy(stack, mosquitto, piece, tls=None):
    """Its messages do not line up with packets (MQTT 5, section 6). Gives its URL and its connections."""
    sockets = []

    async def proxy(websocket):
        reader, writer = await asyncio.open_connection("127.0.0.1", mosquitto.port)
        sockets.append(websocket)

        async def down():
            while data := await reader.read(piece):
                await websocket.send([data[:3], data[3:]])

        sending = asyncio.create_task(down())
        with contextlib.closing(writer), contextlib.suppress(Exception):
            async for data in websocket:
                writer.write(data)
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)

    def only_there(connection, request):
        return None if request.path == "/a/b" else connection.respond(404, "No.")

    options = {"subprotocols": ["mqtt"], "process_request": only_there, "max_size": None, "ssl": tls}
    front = await stack.enter_async_context(serve_websocket(proxy, "127.0.0.1", 0, **options))
    return f"{'wss' if tls else 'ws'}://127.0.0.1:{front.sockets[0].getsockname()[1]}/a/b", sockets


async def test_large_messages_over_websocket(serve, stack, sample, mosquitto, pki):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pki / "broker.pem")
    url, _ = await websocket_proxy(stack, mosquitto, 100_000, tls)
    server = await serve(sample, mqtt=url, mqtt_ca=pki / "ca.pem", no_tls=True)
    await until(lambda: server.addresses.mqtt)
    uri, large = server.addresses.http.replace("http", "agent+mqtt", 1), "é" * 5_000_000
    async with Client(ca=pki / "ca.pem", allow_networks=["127.0.0.0/8"]) as client:
        assert await client.call(f"{uri}/sample/text", {"value": large}) == large


async def test_a_websocket_that_pings_splits_packets_and_closes(serve, stack, sample, mosquitto, caplog):
    url, sockets = await websocket_proxy(stack, mosquitto, 7)
    await serve(sample, mqtt=f"{url}/elsewhere")
    await until(lambda: "did not accept a WebSocket at that path" in caplog.text and "404" in caplog.text)
    server = await serve(sample, mqtt=url)
    caller = await Caller.connect(stack, mosquitto.url)
    await asyncio.wait_for(await sockets[0].ping(), 30)
    assert (await caller.ask(ADD))["data"] == 3
    await sockets[0].close()
    await until(lambda: len(sockets) == 2 and server.addresses.mqtt)
    assert (await caller.ask(ADD))["data"] == 3


async def hanging_up(stack, mosquitto, farewell):
    """Mosquitto only refuses a denied publish. This hangs up on it. Gives its URL, and a list of the times."""
    hang_ups = []

    async def proxy(reader, writer):
        from_broker, to_broker = await asyncio.open_connection("127.0.0.1", mosquitto.port)

        async def down():
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    writer.write(b"".join(await packet(from_broker)))

        sending = asyncio.create_task(down())
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                head, body = await packet(reader)
                if head[0] >> 4 == 3 and body[2:].startswith(b"denied"):
                    hang_ups.append(len(body))
                    sending.cancel()
                    writer.write(farewell)
                    writer.write_eof()
                    await reader.read()
                    break
                to_broker.write(head + body)
        sending.cancel()
        writer.close()
        to_broker.close()

    stub = await asyncio.start_server(proxy, "127.0.0.1", 0)
    stack.callback(stub.close)
    return f"mqtt://127.0.0.1:{stub.sockets[0].getsockname()[1]}", hang_ups


async def packet(reader):
    head = await reader.readexactly(2)
    while head[-1] & 0x80:
        head += await reader.readexactly(1)
    return head, await reader.readexactly(sum((byte & 0x7F) << 7 * n for n, byte in enumerate(head[1:])))


@pytest.fixture
def quick_reconnects(monkeypatch):
    monkeypatch.setattr(brokered, "_BACKOFF", SimpleNamespace(delay=lambda failures: 0.01))


@pytest.mark.parametrize(("farewell", "most"), [(b"\xe0\x02\x87\x00", 2), (b"", 6)], ids=["0x87", "silent"])
async def test_a_denied_reply_fails_alone(serve, stack, sample, mosquitto, quick_reconnects, farewell, most):
    url, hang_ups = await hanging_up(stack, mosquitto, farewell)
    server = await serve(sample, mqtt=url)
    listener = server.runtime.services["mqtt"]
    caller, large = await Caller.connect(stack, mosquitto.url), {"skill": "sized", "params": {"size": 20_000}}
    await caller.send(large, ResponseTopic="denied/1")
    await until(lambda: hang_ups and listener._live and listener._outbox.idle)
    assert len(hang_ups) <= most
    assert len((await caller.ask(large))["data"]) == 20_000


@pytest.mark.parametrize("qos", [0, 1])
async def test_a_denied_stream_is_ended(serve, stack, sample, probe, mosquitto, quick_reconnects, qos):
    url, hang_ups = await hanging_up(stack, mosquitto, b"\xe0\x02\x87\x00")
    server = await serve(sample, mqtt=url)
    caller = await Caller.connect(stack, mosquitto.url)
    await caller.send({"skill": "flood"}, ResponseTopic="denied/1", qos=qos)
    await until(lambda: "cleaned up" in probe.log and server.addresses.mqtt)
    assert (await caller.ask(ADD))["data"] == 3
    assert len(hang_ups) <= 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mqtt": "ws://127.0.0.1", "mqtt_cert": "a.pem"}, "--mqtt-cert is for a broker with TLS"),
        ({"mqtt": "wss://127.0.0.1", "mqtt_key": "a.pem"}, "needs --mqtt-cert"),
        ({"mqtt": "wss://127.0.0.1", "mqtt_cert": __file__}, "not a PEM certificate"),
    ],
)
async def test_bad_settings(serve, sample, monkeypatch, settings, message):
    monkeypatch.setattr(MqttListener, "start", lambda self: asyncio.sleep(0))  # so that nothing is dialled
    with pytest.raises(SetupError, match=message):
        await serve(sample, **settings)


async def test_the_manuals_call_over_websocket(serve, make_mosquitto, pki):
    _, url = strict_broker(make_mosquitto, pki, "wss")
    hello = manual.defined((ROOT / "examples/hello.py").read_text()).hello
    await serve(Agent("hello", skills=[hello]), mqtt=url, **identity(pki))
    [shown] = manual.examples("mqtt.md", __file__)
    shown = shown.replace("wss://host/mqtt", url).replace("host:443", url.split("/")[2])
    command = [sys.executable, "-m", *shown.replace("ada.pem", "ann.pem").split(), "--ca", "ca.pem"]
    done = await asyncio.to_thread(subprocess.run, command, cwd=pki, capture_output=True, text=True)
    assert "Hello, Ada!" in done.stdout, done.stderr

import asyncio
import contextlib
import os
import re
import signal

import psutil
import pytest

from agentserve import Principal, Server
from agentserve.core.problems import SetupError
from agentserve.security.development_ca import development_tls
from agentserve.server.listeners import mqtt
from agentserve.transports.mqtt.connection import BrokerConnection
from agentserve.transports.mqtt.listener import MqttListener
from tests.support.mqtt_caller import Caller, passwords, retained
from tests.support.processes import ROOT
from tests.support.sample import sample_agent
from tests.support.waiting import until
from tests.support.wires.http import http_client

ADD = {"skill": "add", "params": {"a": 1, "b": 2}}
PAGE = (ROOT / "docs/mqtt.md").read_text()


async def test_a_broker_that_is_down_and_later_restarts(serve, stack, sample, make_mosquitto):
    broker = make_mosquitto()
    server = await serve(sample, mqtt=broker.url)
    http = await stack.enter_async_context(http_client(server))
    for _ in range(2):
        await until(lambda: server.addresses.mqtt is None)
        assert "mqtt" in (await http.get("/readyz")).json()["checks"]
        assert (await http.post("/sample/add", json={"a": 1})).json() == 1
        broker.start()
        await until(lambda: server.addresses.mqtt)
        assert (await http.get("/readyz")).status_code == 200
        await until(lambda: retained(broker.url, "agents/sample/descriptor"))
        async with type(stack)() as inner:
            assert (await (await Caller.connect(inner, broker.url)).ask(ADD))["data"] == 3
        broker.stop()


@pytest.mark.parametrize("turns", range(4))
async def test_stopping_at_the_moment_that_the_broker_is_lost(serve, sample, mosquitto, turns):
    server = await serve(sample, mqtt=mosquitto.url)
    listener = server.runtime.services["mqtt"]
    await until(lambda: listener._outbox.idle)
    listener._live.close()
    for _ in range(turns):  # the loss takes a few turns of the loop to reach the listener
        await asyncio.sleep(0)
    async with asyncio.timeout(30):
        await listener.close()
    assert server.addresses.mqtt is None and not listener._connecting._tasks


async def test_a_drain_that_begins_during_a_reconnect_leaves_the_group(
    serve, stack, probe, mosquitto, monkeypatch
):
    leaving, staying = [await serve(sample_agent(probe), mqtt=mosquitto.url) for _ in range(2)]
    listener, subscribe_all = leaving.runtime.services["mqtt"], BrokerConnection.subscribe_all

    async def drain_meanwhile(link, filters, retained=False):
        if not retained:
            await listener.stop_accepting()
        return await subscribe_all(link, filters, retained)

    monkeypatch.setattr(BrokerConnection, "subscribe_all", drain_meanwhile)
    (lost := listener._live).close()
    await until(lambda: listener._live not in (lost, None))
    caller = await Caller.connect(stack, mosquitto.url)
    for _ in range(4):
        await caller.ask(ADD)
        assert caller.last.properties.ResponseTopic.endswith(staying.runtime.services["mqtt"]._instance)


async def test_only_public_agents_are_retained(serve, stack, sample, probe, mosquitto):
    caller = await Caller.connect(stack, mosquitto.url)
    await caller.send({"from": "when it was public"}, to="agents/acme/sample/descriptor", retain=True)
    hidden = sample_agent(probe, tenant="acme", private=True, auth=lambda meta: Principal("ann"))
    await serve([sample, hidden], mqtt=mosquitto.url)
    described = await caller.ask({"op": "describe"})
    found = await retained(mosquitto.url, "#")
    assert found.pop("agents/sample/descriptor") == described["data"]
    assert [presence["agents"] for presence in found.values()] == [["sample"]]


async def test_a_draining_replica_leaves_the_group_but_keeps_its_calls(
    serve, stack, probe, mosquitto, tmp_path
):
    leaving = Server(sample_agent(probe), mqtt=mosquitto.url, port=0, grpc_port=0, state_dir=tmp_path / "a")
    await leaving.__aenter__()
    caller = await Caller.connect(stack, mosquitto.url)
    await caller.ask({"skill": "total"}, b"1")
    to = caller.last.properties.ResponseTopic
    await serve(sample_agent(probe), mqtt=mosquitto.url)
    drain = asyncio.create_task(leaving.__aexit__(None, None, None))

    async def only_the_other_is_present():
        present = [found["instance"] for found in (await retained(mosquitto.url, "agents/-/#")).values()]
        return len(present) == 1 and not to.endswith(present[0])

    await until(only_the_other_is_present)
    assert [(await caller.ask(ADD))["data"] for _ in range(4)] == [3] * 4
    await caller.send({"op": "input", "data": 5}, b"1", to)
    assert (await caller.ask({"op": "end"}, b"1", to))["data"] == 5
    await drain


async def test_the_will_clears_only_the_killed_replicas_presence(serve, run, sample, mosquitto):
    await serve(sample, mqtt=mosquitto.url)
    other = await asyncio.to_thread(run(ROOT / "examples/hello.py", "--mqtt", mosquitto.url).ready)

    async def present(*agents):
        found = await retained(mosquitto.url, "agents/-/presence/+")
        return sorted(entry["agents"][0] for entry in found.values()) == list(agents)

    await until(lambda: present("hello", "sample"))
    other.stop(signal.SIGKILL)
    await until(lambda: present("sample"))


async def test_the_default_broker_dies_with_its_server(run):
    server = run(ROOT / "examples/hello.py", env={"AGENTSERVE_MQTT": ""}).ready()
    family = psutil.Process(server.process.pid).children(recursive=True)
    assert "mosquitto" in [child.name() for child in family]
    server.stop(signal.SIGKILL)

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(gone, family)))


async def test_the_local_broker_is_started_again(serve, sample, monkeypatch):
    started = []
    monkeypatch.setattr(
        mqtt, "LocalBroker", lambda port, make=mqtt.LocalBroker: started.append(make(port)) or started[0]
    )
    server = await serve(sample, mqtt="local")
    os.kill(first := started[0].pid, signal.SIGKILL)
    await until(lambda: started[0].pid not in (first, None) and server.addresses.mqtt)


async def test_a_supervisor_starts_its_local_broker_again(run):
    server = run(ROOT / "examples/hello.py", "--mqtt", "local", "--workers", 2, "--log-level", "info").ready()
    (broker,) = [
        child for child in psutil.Process(server.process.pid).children() if child.name() == "mosquitto"
    ]
    broker.kill()
    await until(lambda: server.stderr.count("Connected to the MQTT broker") == 2)
    assert await until(lambda: retained(server.addresses.mqtt, "agents/hello/descriptor"))
    assert server.stop() == 0


async def test_tls_and_credentials(serve, sample, make_mosquitto, tmp_path, caplog):
    development_tls(tmp_path, [])
    pem, ca = tmp_path / "server.pem", tmp_path / "ca.pem"
    broker = make_mosquitto(
        f"certfile {pem}", f"keyfile {pem}", passwords(tmp_path, server="s3/cret")
    ).start()
    url = f"mqtts://server:s3%2Fcret@127.0.0.1:{broker.port}"
    with pytest.raises(SetupError, match="--mqtt-ca"):
        await serve(sample, mqtt=url)
    with pytest.raises(SetupError, match="password") as refused:
        await serve(sample, mqtt=url.replace("cret", "crets"), mqtt_ca=ca)
    saved = tmp_path / "saved.pem"
    saved.write_bytes(ca.read_text().replace("\n", "\r\n").encode("utf-16"))
    server = await serve(sample, mqtt=url, mqtt_ca=saved)
    assert server.addresses.mqtt == f"mqtts://127.0.0.1:{broker.port}"
    assert "cret" not in f"{refused.value}{caplog.text}{server.settings!r}"


@pytest.mark.parametrize(("line", "lack"), [("max_qos 0", "QoS 1"), ("retain_available false", "retained")])
async def test_a_broker_that_refuses_our_will_stops_start_up(serve, sample, make_mosquitto, line, lack):
    with pytest.raises(SetupError, match=f"does not support {lack}"):
        await serve(sample, mqtt=make_mosquitto(line).start().url)


async def stub_broker(stack, greeting):
    """For what Mosquitto cannot be made to say. Gives its URL, and the filters that it is asked for."""
    filters = []

    async def broker(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                kind, size = await reader.readexactly(2)  # each packet here is under 128 bytes
                body = await reader.readexactly(size)
                if kind == 0x10:
                    writer.write(bytes.fromhex(greeting))
                elif kind == 0x82:
                    filters.append(body[5:-1].decode())
                    writer.write(b"\x90\x04%b\x00\x01" % body[:2])

    stub = await asyncio.start_server(broker, "127.0.0.1", 0)
    stack.callback(stub.close)
    return f"mqtt://127.0.0.1:{stub.sockets[0].getsockname()[1]}", filters


@pytest.mark.parametrize(
    ("connack", "lack"), [("20 02 0001", "MQTT 5"), ("20 07 0000 04 2800 2a00", "shared subscriptions")]
)
async def test_a_broker_is_not_asked_for_what_it_says_it_lacks(serve, stack, sample, connack, lack):
    url, filters = await stub_broker(stack, connack)
    with pytest.raises(SetupError, match=f"does not support {lack}"):
        await serve(sample, mqtt=url)
    assert not [name for name in filters if "+" in name or name.startswith("$share")]


async def test_a_brokers_reason_for_hanging_up_is_logged(serve, stack, sample, caplog):
    url, _ = await stub_broker(stack, "20 03 0000 00  e0 02 97 00")
    await serve(sample, mqtt=url)
    await until(lambda: "Quota exceeded" in caplog.text)


async def test_the_documented_access_rules(serve, stack, sample, make_mosquitto, tmp_path):
    (rules := tmp_path / "acl").write_text(re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1])
    broker = make_mosquitto(f"acl_file {rules}", passwords(tmp_path, server="s", ann="a", bob="b")).start()
    await serve(sample, mqtt=broker.url.replace("//", "//server:s@"))
    ann = await Caller.connect(stack, broker.url, "replies/ann/1", username="ann", password="a")
    bob = await Caller.connect(stack, broker.url, "replies/bob/1", username="bob", password="b")
    for pattern in ("replies/ann/#", "agents/+/invoke", "agents/+/calls/#"):
        await bob.client.subscribe(pattern, qos=1)
    await bob.send({"name": "forged"}, to="agents/sample/descriptor", retain=True)
    await bob.send({"event": "forged"}, to=ann.topic)
    assert (await ann.ask({"skill": "total"}, b"1"))["event"] == "opened"
    assert (await ann.ask({"op": "end"}, b"1", ann.last.properties.ResponseTopic))["data"] == 0
    assert (await bob.ask(ADD))["data"] == 3  # the first thing that he hears
    await ann.client.subscribe("agents/sample/descriptor")
    assert (await ann.event())["name"] == "sample"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mqtt": "mqtt://u:secret@broker.invalid"}, "--allow-anonymous"),
        ({"mqtt": "mqtt://u:secret/x@broker.invalid"}, "percent-encode"),
        ({"mqtt": "http://u:secret@broker.invalid"}, "mqtt://host"),
        ({"mqtt": "on"}, "'local', 'off'"),
        ({"mqtt": "local", "mqtt_ca": "ca.pem"}, "mqtts://"),
        ({"mqtt": "mqtts://127.0.0.1", "mqtt_ca": "missing.pem"}, "cannot be read"),
        ({"mqtt": "mqtts://127.0.0.1", "mqtt_ca": __file__}, "--mqtt-ca .* no PEM or DER certificate"),
    ],
)
async def test_bad_settings(serve, sample, monkeypatch, settings, message):
    monkeypatch.setattr(MqttListener, "start", lambda self: asyncio.sleep(0))  # so that nothing is dialled
    with pytest.raises(SetupError, match=message) as error:
        await serve(sample, **settings)
    assert "secret" not in str(error.value)


async def test_without_mosquitto_the_default_is_off_with_a_note(serve, sample, monkeypatch):
    monkeypatch.setattr(mqtt, "find_mosquitto", lambda: None)
    server = await serve(sample, mqtt=None)
    assert server.addresses.mqtt is None
    assert any("Install Mosquitto" in note for note in server.runtime.notes)

"""A server with `--device`, as a caller with nothing but an MQTT library sees it."""

import asyncio
import contextlib
import json
import re
import signal
import subprocess
import time
from urllib.parse import urlsplit

import pytest

from agentserve import Server
from agentserve.core.problems import SetupError
from agentserve.transports.mqtt.commands import Commands
from agentserve.transports.mqtt.connection import BrokerConnection
from agentserve.transports.mqtt.session import DeviceSession
from tests.support.manual import examples
from tests.support.mqtt_caller import Caller, passwords, retained
from tests.support.processes import ROOT
from tests.support.pump_app import effects, pump_agent
from tests.support.waiting import until
from tests.support.wires.mqtt import mqtt_client

PAGE = (ROOT / "docs/fleets.md").read_text()
ALL = "agents/-/all/pump"
NAME = {"skill": "name"}


def at(device):
    return f"agents/-/at/{device}/pump"


def dose(litres, **more):
    return {"skill": "dose", "params": {"litres": litres}, **more}


@pytest.fixture
def device(tmp_path):
    """A Server to enter."""

    def make(name, url, state=None, **options):
        defaults = {"port": 0, "no_grpc": True, "no_unix": True, "no_tls": True, "grace": 0}
        state_dir = tmp_path / f"state-{state or name}"
        agent = pump_agent(tmp_path / name)
        return Server(agent, device=name, mqtt=url, state_dir=state_dir, **(defaults | options))

    return make


@pytest.fixture
def device_process(run):
    def start(name, url):
        flags = ["--mqtt", url, "--state-dir", f"state-{name}", "--no-grpc", "--no-unix", "--no-tls"]
        return run("tests.support.pump_app:agent", *flags, env={"AGENTSERVE_DEVICE": name})

    return start


async def known_and_away(device, url, name="p1"):
    async with device(name, url):
        pass


async def entry(url, name):
    return (await retained(url, "agents/-/devices/+")).get(f"agents/-/devices/{name}", {})


async def test_a_call_reaches_the_named_device_and_a_broadcast_those_with_the_labels(
    device, stack, mosquitto
):
    for name, site in {"p1": "north", "p2": "n/+/#", "p3": "north"}.items():
        await stack.enter_async_context(device(name, mosquitto.url, device_label=[f"site={site}"]))
    caller = await Caller.connect(stack, mosquitto.url, "replies/me/+")
    caller.topic = "replies/me/{device}"
    for name in ("p1", "p2", "p3"):
        event = await caller.ask(NAME, to=at(name))
        assert (event["data"], event["device"], caller.last.topic.value) == (name, name, f"replies/me/{name}")
    await caller.send(NAME | {"device_labels": {"site": "north"}}, to=ALL)
    assert {(await caller.event())["data"] for _ in range(2)} == {"p1", "p3"}
    assert (await caller.ask(NAME | {"device_labels": {"site": "n/+/#"}}, to=ALL))["data"] == "p2"
    await caller.send(NAME | {"device_labels": ["north"]}, to=ALL)
    for _ in range(3):
        assert "device_labels" in (await caller.event())["detail"]
    listed = await entry(mosquitto.url, "p2")
    assert (listed["labels"], listed["agents"], listed["online"]) == ({"site": "n/+/#"}, ["pump"], True)


async def test_an_operation_that_names_no_device_reaches_the_one_with_the_task(device, stack, mosquitto):
    for name in ("p1", "p2"):
        await stack.enter_async_context(device(name, mosquitto.url))
    caller = await Caller.connect(stack, mosquitto.url)
    task = (await caller.ask({"skill": "flush"}, to=at("p2")))["data"]
    assert task["device"] == "p2"
    for number in range(4):  # the group gives each device a turn
        event = await caller.ask({"op": "task.get", "task": task["id"]}, b"%d" % number, "agents/pump/invoke")
        assert (event["device"], event["data"]["id"]) == ("p2", task["id"])
    # Only a task's id names a device. Anything else is not found, as on any server.
    event = await caller.ask({"op": "task.get", "task": "ann@example.com"}, to="agents/pump/invoke")
    assert event["status"] == 404


async def test_a_backlog_beyond_the_limits_runs_whole_and_in_order(device, stack, mosquitto, tmp_path):
    await known_and_away(device, mosquitto.url)
    assert (await entry(mosquitto.url, "p1"))["online"] is False
    caller = await Caller.connect(stack, mosquitto.url)
    await caller.send(dose(-1), to=ALL)
    await caller.send(dose(-2), to="agents/pump/invoke")
    for number in range(300):
        await caller.send(dose(number), b"%d" % number if number % 2 else None, at("p1"))
    async with device("p1", mosquitto.url, max_calls=2):
        assert [(await caller.event())["data"] for _ in range(300)] == [*range(300)]
    assert effects(tmp_path / "p1") == [*map(str, range(300))]


async def test_a_command_waits_through_a_restart_of_the_broker(device, stack, make_mosquitto, tmp_path):
    broker = make_mosquitto("persistence true", f"persistence_location {tmp_path}/").start()
    await known_and_away(device, broker.url)
    async with contextlib.AsyncExitStack() as inner:
        await (await Caller.connect(inner, broker.url)).send(
            dose(5), b"a", at("p1"), MessageExpiryInterval=600
        )
    broker.process.terminate()
    broker.process.wait()
    broker.start()
    caller = await Caller.connect(stack, broker.url)
    async with device("p1", broker.url):
        assert (await caller.event())["data"] == 5
    async with device("p1", broker.url):
        assert (await caller.ask(dose(6), b"b", at("p1")))["data"] == 6
    assert effects(tmp_path / "p1") == ["5", "6"]


@pytest.mark.parametrize("correlation", [b"a", None])
async def test_a_command_that_is_delivered_again_after_a_restart_does_not_run_again(
    device, stack, mosquitto, tmp_path, monkeypatch, correlation
):
    caller = await Caller.connect(stack, mosquitto.url)
    with monkeypatch.context() as lossy:
        lossy.setattr(BrokerConnection, "acknowledge", lambda *_: None)
        async with device("p1", mosquitto.url):
            assert (await caller.ask(dose(5), correlation, at("p1")))["data"] == 5
            task = (await caller.ask({"skill": "flush"}, correlation and b"b", at("p1")))["data"]
            await until(lambda: "open" in effects(tmp_path / "p1"))
    async with device("p1", mosquitto.url):
        assert (await caller.event())["data"] == 5
        assert (await caller.event())["data"]["id"] == task["id"]
        assert (await caller.ask(dose(5), correlation, at("p1")))["data"] == 5
    assert effects(tmp_path / "p1") == ["5", "open", *([] if correlation else ["5"])]


async def test_a_new_command_is_not_taken_for_one_of_a_session_that_the_broker_lost(
    device, stack, make_mosquitto, tmp_path, monkeypatch
):
    async def send():
        async with contextlib.AsyncExitStack() as inner:
            await (await Caller.connect(inner, broker.url)).send(dose(5), to=at("p1"))

    async def unread(*_):
        arrived.set()
        await asyncio.Event().wait()

    broker, arrived = make_mosquitto().start(), asyncio.Event()
    async with device("p1", broker.url):
        await send()
        await until(lambda: effects(tmp_path / "p1"))
    broker.stop()
    broker.start()
    with monkeypatch.context() as lossy:  # so that the next has the first's packet id, and comes as a repeat
        lossy.setattr(Commands, "_add", unread)
        async with device("p1", broker.url):
            await send()
            await arrived.wait()
    async with device("p1", broker.url):
        await until(lambda: effects(tmp_path / "p1") == ["5", "5"])


async def test_a_command_that_crashed_its_device_is_not_run_again(device_process, stack, mosquitto, tmp_path):
    process = await asyncio.to_thread(device_process("p1", mosquitto.url).ready)
    caller = await Caller.connect(stack, mosquitto.url)
    await caller.send({"skill": "trip"}, b"a", at("p1"))
    assert await asyncio.to_thread(process.process.wait, 60) == -signal.SIGKILL

    async def offline():
        return (await entry(mosquitto.url, "p1"))["online"] is False

    await until(offline)
    await caller.send({"skill": "trip"}, b"a", at("p1"))  # in case the first was acknowledged in time
    await asyncio.to_thread(device_process("p1", mosquitto.url).ready)
    assert (await caller.event())["event"] == "error"
    assert effects(tmp_path / "p1") == ["trip"]


async def test_a_command_that_expired_does_not_run(device, stack, mosquitto, tmp_path):
    caller = await Caller.connect(stack, mosquitto.url)
    async with device("p1", mosquitto.url, max_calls=1):
        await caller.send({"skill": "hold"}, b"a", at("p1"))
        await caller.send(dose(1), b"b", at("p1"), MessageExpiryInterval=1)  # it expires at the device
        await until(lambda: effects(tmp_path / "p1"))
        await caller.send(dose(2), b"c", at("p2"))
        await known_and_away(device, mosquitto.url, "p2")
        await caller.send(dose(3), b"d", at("p2"), MessageExpiryInterval=1)  # and this one at the broker
        over = time.monotonic() + 2.5
        await until(lambda: time.monotonic() > over)
        (tmp_path / "p1/release").touch()
        assert (await caller.event())["status"] == 504
        assert (await caller.event())["data"] == "p1"
    async with device("p2", mosquitto.url):
        assert (await caller.ask(dose(4), b"e", at("p2")))["data"] == 4
    assert (effects(tmp_path / "p1"), effects(tmp_path / "p2")) == (["hold"], ["4"])


async def test_a_draining_device_finishes_its_call_and_leaves_the_rest_to_its_successor(
    device, stack, mosquitto, tmp_path
):
    caller = await Caller.connect(stack, mosquitto.url)
    old = await device("p1", mosquitto.url, grace=100, max_calls=1).__aenter__()
    await caller.send({"skill": "hold"}, b"a", at("p1"))
    await caller.send(dose(1), b"b", at("p1"))
    await until(lambda: effects(tmp_path / "p1"))

    async def succeed():
        async def offline():
            return (await entry(mosquitto.url, "p1"))["online"] is False

        await until(offline)
        async with device("p1", mosquitto.url):
            assert (await caller.event())["data"] == 1
            (tmp_path / "p1/release").touch()
            assert (await caller.event())["data"] == "p1"
            assert (await caller.ask(dose(2), b"c", at("p1")))["data"] == 2
            assert (await entry(mosquitto.url, "p1"))["online"] is True

    successor = asyncio.create_task(succeed())
    await old.__aexit__(None, None, None)
    await successor
    assert effects(tmp_path / "p1") == ["hold", "1", "2"]


async def test_a_second_server_with_the_same_name_is_refused(device, stack, mosquitto, monkeypatch, caplog):
    resumed = []
    resume = DeviceSession.resume
    monkeypatch.setattr(DeviceSession, "resume", lambda *given: resumed.append(given) or resume(*given))
    await stack.enter_async_context(device("p1", mosquitto.url))
    before = await entry(mosquitto.url, "p1")
    with pytest.raises(SetupError, match="another running server is the device p1"):
        await stack.enter_async_context(device("p1", mosquitto.url, state="other"))
    assert "Another server also calls itself the device p1" in caplog.text
    assert (await (await Caller.connect(stack, mosquitto.url)).ask(NAME, to=at("p1")))["data"] == "p1"
    assert len(resumed) == 1 and await entry(mosquitto.url, "p1") == before


async def test_of_two_servers_that_find_the_broker_together_one_gets_the_name(device, stack, make_mosquitto):
    broker = make_mosquitto()
    rivals = [await stack.enter_async_context(device("p1", broker.url, state=state)) for state in "ab"]
    broker.start()
    faults = [rival.runtime.services["mqtt"] for rival in rivals]
    await until(lambda: any("another running server" in str(listener._fault) for listener in faults))
    await until(lambda: sum(rival.addresses.mqtt is not None for rival in rivals) == 1)
    assert (await (await Caller.connect(stack, broker.url)).ask(NAME, to=at("p1")))["data"] == "p1"


async def test_a_device_takes_its_name_from_a_predecessor_that_lost_its_power(device, stack, mosquitto):
    async with mqtt_client(mosquitto.url) as client:
        stale = {"device": "p1", "instance": "gone", "online": True}
        await client.publish("agents/-/devices/p1", json.dumps(stale), 1, True)
    server = await stack.enter_async_context(device("p1", mosquitto.url))
    await until(lambda: server.addresses.mqtt)
    assert (await (await Caller.connect(stack, mosquitto.url)).ask(NAME, to=at("p1")))["data"] == "p1"


async def test_a_store_belongs_to_one_device(device, mosquitto):
    await known_and_away(device, mosquitto.url)
    with pytest.raises(SetupError, match=r"holds the tasks of the device p1\. Give p2 a --state-dir"):
        await device("p2", mosquitto.url, state="p1").__aenter__()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"device": name}, "--device is not valid")
            for name in ("a/b", "+", "#", "$SYS", "a b", "é", "a\n")
        ),
        ({"device": "p1", "device_label": ["north"]}, "KEY=VALUE"),
        ({"device_label": ["site=north"]}, "--device-label needs --device"),
        ({"device": "p1", "mqtt": "off"}, "--device needs a broker"),
        ({"mqtt_reply_prefix": "a/#"}, "no wildcard"),
    ],
)
async def test_settings_that_cannot_work(serve, sample, settings, message):
    with pytest.raises(SetupError, match=message):
        await serve(sample, **settings)


def test_a_device_has_one_worker(run):
    process = run("tests.support.pump_app:agent", "--workers", "2", env={"AGENTSERVE_DEVICE": "p1"})
    process.wait_for("--device cannot go with --workers")
    assert process.process.wait(60) != 0


@pytest.mark.parametrize(
    ("prefix", "allowed", "refused"),
    [
        (None, "replies/me", "valves/7/open"),
        ("acme/re", "acme/re/me", "acme/reactor"),
        ("", "valves/7", "$x"),
    ],
)
async def test_replies_stay_under_the_prefix(device, stack, mosquitto, tmp_path, prefix, allowed, refused):
    await stack.enter_async_context(device("p1", mosquitto.url, mqtt_reply_prefix=prefix))
    caller = await Caller.connect(stack, mosquitto.url, allowed)
    await caller.client.subscribe(refused, qos=1)
    await caller.send(dose(1), to=at("p1"), ResponseTopic=refused)
    await caller.send(dose(2, reply_to=refused), to=at("p1"), ResponseTopic=None)
    await caller.client.publish(at("p1"), json.dumps(dose("much", reply_to=refused)), 1)
    assert (await caller.ask(dose(3), to=at("p1")))["data"] == 3
    assert effects(tmp_path / "p1") == ["3"]
    (descriptor,) = (await retained(mosquitto.url, "agents/pump/descriptor")).values()
    announced = descriptor.get("x-agentserve-fleet", {}).get("reply_prefix", "")
    assert announced == {None: "replies/", "acme/re": "acme/re/", "": ""}[prefix]


async def test_stock_clients_call_with_mqtt_311(device, stack, mosquitto):
    await stack.enter_async_context(device("pump-1", mosquitto.url))
    [commands] = examples("fleets.md", __file__)
    commands = commands.replace("1883", str(urlsplit(mosquitto.url).port)).replace("status", "name")
    subscribe, publish = commands.replace(" &", "").splitlines()
    listening = await asyncio.create_subprocess_shell(subscribe, stdout=subprocess.PIPE)
    answer = asyncio.create_task(listening.communicate())

    async def call():  # nothing tells when it has subscribed
        assert await (await asyncio.create_subprocess_shell(publish)).wait() == 0
        return answer.done()

    await until(call)
    assert json.loads(answer.result()[0]) == {
        "id": None,
        "event": "result",
        "data": "pump-1",
        "device": "pump-1",
    }


async def test_the_manuals_rules_keep_one_device_from_anothers_calls(device, stack, make_mosquitto, tmp_path):
    rules = tmp_path / "acl"
    rules.write_text(re.search(r"```text\n(pattern read agents/-/at.*?)```", PAGE, re.DOTALL)[1])
    logins = passwords(tmp_path, **dict.fromkeys(("pump-1", "pump-2", "office"), "secret"))
    url = make_mosquitto(logins, f"acl_file {rules}").start().url

    def login(name):
        return {"username": name, "password": "secret"}

    def start(name):
        return device(name, url.replace("//", f"//{name}:secret@"))

    office = await Caller.connect(stack, url, "replies/office/#", **login("office"))
    office.topic = "replies/office/1/{device}"
    await stack.enter_async_context(start("pump-2"))
    other = await Caller.connect(stack, url, "#", **login("pump-2"))
    async with start("pump-1"):
        await office.send(NAME, to=ALL)
        assert {(await office.event())["data"] for _ in range(2)} == {"pump-1", "pump-2"}
        # pump-2 can neither command pump-1, nor answer for it, nor speak for its name.
        await other.send(dose(9), to=at("pump-1"), ResponseTopic="replies/office/1/pump-1")
        await other.send(dose(9), to=ALL, ResponseTopic="replies/office/1/{device}")
        for topic in ("replies/office/1/pump-1", "agents/-/devices/pump-1", "agents/pump/descriptor"):
            await other.client.publish(topic, b'{"forged": true}', 1, True)
        assert (await office.ask(dose(1), b"a", at("pump-1")))["data"] == 1
        task = (await office.ask({"skill": "flush"}, b"b", at("pump-1")))["data"]
        assert task["device"] == "pump-1"
        await until(lambda: effects(tmp_path / "pump-1") == ["1", "open"])
    await office.send(dose(2), b"c", at("pump-1"))
    posing = {"identifier": "agentserve-device-pump-1", "clean_start": False}
    thief = await Caller.connect(stack, url, at("pump-2"), **login("pump-2"), **posing)
    assert (await office.ask(NAME, b"last", at("pump-2")))["data"] == "pump-2"
    assert (await thief.message()).topic.value == at("pump-2")
    while (topic := (await other.message()).topic.value) != at("pump-2"):
        assert topic == ALL or topic.startswith("agents/-/devices/pump-2")
    for topic in ("agents/-/devices/pump-1", "agents/pump/descriptor"):
        await office.client.subscribe(topic, qos=1)
        assert "forged" not in await office.event()

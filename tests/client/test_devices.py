"""Our client and commands against a fleet: real devices, behind a real Mosquitto."""

import asyncio
import contextlib
import json
import os
import re
from datetime import timedelta
from pathlib import Path

import pytest

from agentserve import (
    Agent,
    APIKeys,
    Blob,
    Context,
    DeviceReply,
    NoTransport,
    Principal,
    Problem,
    Server,
    SyncClient,
    SyncContext,
    Unreachable,
)
from agentserve.client.connectors import presence
from agentserve.client.net.guard import LOOPBACK
from agentserve.testing import TestClient
from tests.support.fixtures.client import address_of
from tests.support.mqtt_caller import passwords
from tests.support.processes import ROOT
from tests.support.pump_app import effects, pump_agent
from tests.support.waiting import LONG, until
from tests.support.wires.mqtt import mqtt_client, publish_properties

PAGE = (ROOT / "docs/fleets.md").read_text()


def with_more_skills(pump: Agent, folder: Path) -> Agent:
    @pump.skill
    async def count(to: int):
        for number in range(to):
            yield number

    @pump.skill
    async def confirm(ctx: Context) -> bool:
        return await ctx.ask("Sure?", bool)

    @pump.skill(task=True)
    async def survey() -> str:
        return folder.name

    @pump.skill
    async def stall() -> None:
        try:
            (folder / "stalled").touch()
            await asyncio.Future()
        finally:
            (folder / "stopped").touch()

    @pump.skill(task=True)
    async def report(ctx: Context) -> Blob:
        return await ctx.files.put(folder.name.encode(), name="report.txt")

    @pump.skill
    def where(ctx: SyncContext) -> str | None:
        return ctx.device

    @pump.skill
    async def announce(topic: str, ctx: Context) -> None:
        await ctx.publish(topic, ctx.device)

    @pump.skill
    async def weigh(file: Blob) -> int:
        return file.size

    return pump


class Fleet:
    def __init__(self, stack, folder, url):
        self.url, self.folder, self._stack, self._running = url, folder, stack, {}
        self.uri = f"agent+{url}/pump"

    async def start(self, name, *labels, **options):
        agent = with_more_skills(pump_agent(self.folder / name), self.folder / name)
        settings = {"port": 0, "no_grpc": True, "no_unix": True, "no_tls": True, "grace": 0, "mqtt": self.url}
        settings |= {"device": name, "device_label": labels, "state_dir": self.folder / f"state-{name}"}
        self._running[name] = stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        return await stack.enter_async_context(Server(agent, **(settings | options)))

    async def stop(self, name):
        await self._running.pop(name).aclose()

    def effects(self, name):
        return effects(self.folder / name)

    def release(self, name):
        (self.folder / name / "release").touch()


@pytest.fixture
def fleet(stack, tmp_path, mosquitto, monkeypatch):
    monkeypatch.setattr(presence, "LAST_WORDS_SECONDS", 0.2)
    return Fleet(stack, tmp_path, mosquitto.url)


@pytest.fixture
async def client(make_client, fleet):
    return await make_client(retries=0)


@pytest.fixture
def start_process(run, fleet, client):
    async def start(name):
        flags = ["--mqtt", fleet.url, "--state-dir", f"state-{name}", "--no-grpc", "--no-unix", "--no-tls"]
        env = {"AGENTSERVE_DEVICE": name}
        process = await asyncio.to_thread(run, "tests.support.pump_app:agent", *flags, env=env)
        await listed(client, fleet.uri, name, online=True)
        return process

    return start


async def listed(client, uri, name, online):
    async def found():
        return (name, online) in [(one["device"], one["online"]) async for one in client.devices(uri)]

    await until(found)


async def outcomes(replies):
    return {reply.device: reply.problem.code if reply.problem else reply.result async for reply in replies}


async def test_devices_are_listed_called_by_name_and_called_by_label(fleet, client):
    for name, site in {"p2": "south", "p1": "north", "p3": "north", "p4": "north"}.items():
        await fleet.start(name, f"site={site}")
    await fleet.stop("p4")
    uri, north = fleet.uri, {"site": "north"}
    records = [
        (one["device"], one["online"], one["labels"]) async for one in client.devices(uri, labels=north)
    ]
    assert records == [("p1", True, north), ("p3", True, north), ("p4", False, north)]
    assert [one async for one in client.devices(f"agent+{fleet.url}/valve")] == []

    names = ["p1", "p2", "p3"] * 100  # more than one connection takes
    assert await asyncio.gather(*(client.call(f"{uri}/name", device=name) for name in names)) == names
    chunks = [one async for one in client.stream(f"{uri}/count", {"to": 50}, device="p2", window=4)]
    assert chunks == list(range(50))
    assert await client.call(f"{uri}/confirm", device="p2", on_ask=lambda _: True) is True
    assert await client.call(f"{uri}/confirm", on_ask=lambda _: True) is True
    (file := fleet.folder / "five").write_bytes(b"12345")
    assert await client.call(f"{uri}/weigh", {"file": file}, device="p3") == 5

    dosed = await outcomes(client.broadcast(f"{uri}/dose?litres=2", labels=north))
    assert dosed == {"p1": 2, "p3": 2, "p4": "unreachable"}
    assert [fleet.effects(name) for name in ("p1", "p2", "p3", "p4")] == [["2"], [], ["2"], []]
    assert await outcomes(client.broadcast(f"{uri}/name", labels={"site": "west"})) == {}


async def test_each_kind_of_skill_in_a_broadcast(fleet, client):
    servers = [await fleet.start(name) for name in ("p1", "p2")]
    for skill, params, returns, expected in [
        ("count", {"to": 300}, list[int], list(range(300))),
        ("count", {"to": 0}, list, []),
        ("confirm", {}, bool, "input-required"),
        ("flush", {}, str, "input-required"),
        ("dose", {"litres": "much"}, int, "invalid-input"),
        ("name", {}, int, "invalid-result"),
    ]:
        replies = client.broadcast(f"{fleet.uri}/{skill}", params, returns=returns)
        assert await outcomes(replies) == {"p1": expected, "p2": expected}
    replies = [reply async for reply in client.broadcast(f"{fleet.uri}/survey")]
    assert sorted((one.result, one.task.partition("@")[2]) for one in replies) == [("p1", "p1"), ("p2", "p2")]
    for server in servers:  # the call whose question nobody could answer was cancelled
        await until(
            lambda live=server.runtime.dispatcher._live: not any(call.skill == "confirm" for call in live)
        )


async def test_a_slow_device_holds_up_no_other_and_a_lost_one_is_a_problem(fleet, client, start_process):
    await fleet.start("quick")
    await fleet.start("slow")
    doomed = await start_process("doomed")
    fleet.release("quick")
    named = asyncio.create_task(client.call(f"{fleet.uri}/hold", device="doomed"))
    async with contextlib.aclosing(client.broadcast(f"{fleet.uri}/hold", timeout=LONG)) as replies:
        assert await anext(replies) == DeviceReply("quick", "quick")
        await until(lambda: len(fleet.effects("doomed")) == 2)
        doomed.kill()
        lost = await anext(replies)
        assert (lost.device, lost.problem.code, lost.problem.sent) == ("doomed", "unreachable", True)
        fleet.release("slow")
        assert [reply async for reply in replies] == [DeviceReply("slow", "slow")]
    with pytest.raises(Unreachable, match="The device doomed was lost"):
        await named


async def test_a_call_outlives_the_start_of_its_devices_drain(fleet, client):
    await fleet.start("p1", grace=LONG)
    await fleet.start("p2")
    replies = client.broadcast(f"{fleet.uri}/hold", timeout=LONG)
    first = asyncio.ensure_future(anext(replies))
    named = asyncio.create_task(client.call(f"{fleet.uri}/hold", device="p1"))
    await until(lambda: len(fleet.effects("p1")) == 2)
    stopping = asyncio.create_task(fleet.stop("p1"))
    await listed(client, fleet.uri, "p1", online=False)
    done, _ = await asyncio.wait([first, named], timeout=1.5)  # a sweep would have given it up by now
    assert not done
    fleet.release("p1")
    assert (await first, await named) == (DeviceReply("p1", "p1"), "p1")
    await replies.aclose()
    await stopping


async def test_silence_is_a_problem_and_only_the_topic_says_who_answers(fleet, client):
    async with mqtt_client(fleet.url) as raw:
        record = {"device": "other", "instance": "1", "labels": {}, "agents": ["pump"], "online": True}
        for name, said in {"mute": record, "liar": record, "odd": [], "a b": record}.items():
            await raw.publish(f"agents/-/devices/{name}", json.dumps(said), qos=1, retain=True)
        await raw.subscribe([("agents/-/all/pump", 1), ("agents/-/at/mute/pump", 1)])

        async def answer(*names):
            asked = (await anext(raw.messages)).properties
            assert asked.MessageExpiryInterval > 0
            for name in names:
                event = json.dumps({"event": "result", "data": name, "device": "mute"})
                sent = publish_properties(CorrelationData=asked.CorrelationData)
                await raw.publish(f"{asked.ResponseTopic.rpartition('/')[0]}/{name}", event, properties=sent)

        answering = asyncio.create_task(answer("liar", "liar", "new"))
        expected = {"liar": "liar", "new": "new", "mute": "timeout"}
        assert await outcomes(client.broadcast(fleet.uri, timeout=3)) == expected
        await answering
        answering = asyncio.create_task(answer("liar", "mute"))
        assert await client.call(fleet.uri, device="mute") == "mute"
        await answering


async def test_a_fleet_larger_than_the_brokers_queue_is_listed_whole(client, fleet):
    record = json.dumps({"instance": "1", "labels": {}, "agents": ["pump"], "online": False})
    names = sorted(f"p{number}" for number in range(1400))
    async with mqtt_client(fleet.url) as raw:
        for name in names:
            await raw.publish(f"agents/-/devices/{name}", record, retain=True, qos=1)
    assert [one["device"] async for one in client.devices(fleet.uri)] == names


async def test_a_private_agent_is_called_by_name_under_any_prefix(fleet, client, serve):
    def whose() -> str:
        return "mine"

    agent = Agent("pump", skills=[whose], private=True, auth=APIKeys({"secret": Principal("ann")}))
    await serve(agent, mqtt=fleet.url, device="p1", mqtt_reply_prefix="answers", no_grpc=True)
    assert await client.call(f"{fleet.uri}/whose", device="p1", api_key="secret") == "mine"
    assert [one async for one in client.devices(fleet.uri)] == []


@pytest.mark.parametrize("prefix", [None, ""])
async def test_a_call_that_names_no_device_is_not_repeated_on_another(fleet, make_client, cords, prefix):
    for name in ("p1", "p2"):
        await fleet.start(name, mqtt_reply_prefix=prefix)
    client = await make_client(_guard=cords.guard)
    calling = asyncio.create_task(client.call(f"{fleet.uri}/hold", idempotency_key="once"))
    await until(lambda: fleet.effects("p1") + fleet.effects("p2"))
    cords.cut()
    with pytest.raises(Unreachable, match="may have run"):
        await asyncio.wait_for(calling, 30)
    assert fleet.effects("p1") + fleet.effects("p2") == ["hold"]


async def test_a_keyed_call_to_replicas_with_a_reply_prefix_is_repeated(fleet, make_client, cords):
    await fleet.start("p1", device=None, mqtt_reply_prefix="answers/")
    client = await make_client(_guard=cords.guard, retries=8)
    calling = asyncio.create_task(client.call(f"{fleet.uri}/hold", idempotency_key="once"))
    await until(lambda: fleet.effects("p1"))
    cords.cut()
    fleet.release("p1")
    assert (await calling, fleet.effects("p1")) == ("p1", ["hold"])


async def test_giving_up_cancels_at_the_devices(fleet, client):
    for name in ("p1", "p2"):
        await fleet.start(name)
    calls = {
        "p1": lambda: client.call(f"{fleet.uri}/stall", device="p1"),
        "p2": lambda: outcomes(client.broadcast(f"{fleet.uri}/stall", timeout=LONG)),
    }
    for name, call in calls.items():
        calling = asyncio.create_task(call())
        await until((fleet.folder / name / "stalled").exists)
        calling.cancel()
        await until((fleet.folder / name / "stopped").exists)


async def test_a_broadcast_whose_broker_or_client_goes(fleet, make_client, cords):
    await fleet.start("p1")
    client = await make_client(_guard=cords.guard)
    calling = asyncio.create_task(outcomes(client.broadcast(f"{fleet.uri}/hold", timeout=LONG)))
    await until(lambda: fleet.effects("p1"))
    cords.cut()
    assert await calling == {"p1": "unreachable"}
    calling = asyncio.create_task(outcomes(client.broadcast(f"{fleet.uri}/stall", timeout=LONG)))
    await until((fleet.folder / "p1/stalled").exists)
    await client.aclose()
    with pytest.raises(Problem, match="client was closed"):
        await calling
    await until((fleet.folder / "p1/stopped").exists)


async def test_a_device_that_is_unknown_or_away(fleet, client):
    await fleet.start("p1")
    dose = f"{fleet.uri}/dose"
    with pytest.raises(Problem, match="p1 serves no agent 'valve'"):
        await client.call(f"agent+{fleet.url}/valve", device="p1")
    await fleet.stop("p1")
    await listed(client, fleet.uri, "p1", online=False)
    for attempt in (client.call, client.send):
        with pytest.raises(Problem, match="The device p9 ") as raised:
            await attempt(dose, {"litres": 1}, device="p9")
        assert (raised.value.status, raised.value.code) == (404, "device-not-found")
    with pytest.raises(Unreachable, match=r"p1 is offline.*wait_for_device.*send") as raised:
        await client.call(dose, {"litres": 1}, device="p1")
    assert not raised.value.sent

    await client.send(dose, {"litres": 2}, device="p1", ttl=1)
    with pytest.raises(Problem, match="p1 stayed offline") as raised:
        await client.call(dose, {"litres": 3}, device="p1", wait_for_device=True, timeout=1)
    assert raised.value.code == "timeout"
    await client.send(dose, {"litres": 4}, device="p1", ttl=timedelta(hours=1), timeout=LONG)
    waiting = asyncio.create_task(client.call(dose, {"litres": 5}, device="p1", wait_for_device=True))
    await asyncio.sleep(2.1)  # the broker counts whole seconds
    await fleet.start("p1")
    assert (await waiting, fleet.effects("p1")) == (5, ["4", "5"])


async def test_expiry_does_not_cut_off_a_command_that_has_begun(fleet, client):
    server = await fleet.start("p1")
    await client.send(f"{fleet.uri}/stall", device="p1", ttl=60)
    await until((fleet.folder / "p1/stalled").exists)
    assert [call.deadline for call in server.runtime.dispatcher._live] == [float("inf")]


async def test_a_task_is_found_by_its_id_and_followed_through_a_restart(fleet, client, start_process):
    await fleet.start("p1")
    process = await start_process("p2")
    task = await client.submit(f"{fleet.uri}/flush", device="p2")
    for handle in [client.task(fleet.uri, task.id)] * 5 + [client.task(fleet.uri, task.id, device="p1")]:
        assert (await handle.get())["device"] == "p2"
    asked, restarted = asyncio.Event(), asyncio.Event()

    async def answer(_):
        asked.set()
        return await restarted.wait()

    watching = client.task(fleet.uri, task.id).watch()
    first = await anext(watching)
    following = asyncio.create_task(client.task(fleet.uri, task.id).result(on_ask=answer))
    await asked.wait()
    process.kill()
    await listed(client, fleet.uri, "p2", online=False)
    with pytest.raises(Unreachable, match="p2 is offline"):
        await task.get()
    restarted.set()
    await start_process("p2")
    assert (await following, fleet.effects("p2")) == ("p2", ["open", "close"])
    log = [first, *[update async for update in watching]]
    assert log == [update async for update in task.watch()]


@pytest.mark.parametrize("prefix", ["answers/to", ""])
async def test_any_reply_prefix(fleet, client, prefix):
    server = await fleet.start("p1", mqtt_reply_prefix=prefix)
    for uri in (f"{fleet.uri}/name", address_of(server, "pump", "mqtt") + "/name"):
        assert await client.call(uri) == await client.call(uri, device="p1") == "p1"
        assert await outcomes(client.broadcast(uri)) == {"p1": "p1"}
    assert await client.call(address_of(server, "pump", "http") + "/name") == "p1"


async def test_the_manuals_broker_rules(stack, tmp_path, make_mosquitto, make_client):
    rules = re.search(r"```text\n(pattern read agents/-/at.*?)```", PAGE, re.DOTALL)[1]
    # Unlike the manual's, these also let a call name no device.
    unnamed = "pattern read agents/+/invoke\npattern read $share/agentserve/agents/#\n"
    (tmp_path / "acl").write_text(
        unnamed + rules.replace("user office", "user office\ntopic agents/+/invoke")
    )
    logins = passwords(tmp_path, **{"pump-1": "x", "pump-2": "x", "office": "x"})
    url = make_mosquitto(logins, f"acl_file {tmp_path / 'acl'}").start().url
    fleet = Fleet(stack, tmp_path, url)
    for name in ("pump-1", "pump-2"):
        await fleet.start(name, mqtt=url.replace("//", f"//{name}:x@"))
    client = await make_client(brokers=[url.replace("//", "//office:x@")])
    assert await client.call(f"{fleet.uri}/confirm", device="pump-2", on_ask=lambda _: True) is True
    assert await client.call(f"{fleet.uri}/confirm", on_ask=lambda _: True) is True
    assert await outcomes(client.broadcast(f"{fleet.uri}/survey")) == {"pump-1": "pump-1", "pump-2": "pump-2"}


async def test_what_the_manuals_rules_allow_and_how_they_refuse(stack, tmp_path, make_mosquitto, make_client):
    (tmp_path / "acl").write_text(re.search(r"```text\n(pattern read agents/-/at.*?)```", PAGE, re.DOTALL)[1])
    logins = passwords(tmp_path, **{"pump-1": "x", "office": "x"})
    url = make_mosquitto(logins, f"acl_file {tmp_path / 'acl'}").start().url
    fleet = Fleet(stack, tmp_path, url)
    await fleet.start("pump-1", mqtt=url.replace("//", "//pump-1:x@"))
    client = await make_client(brokers=[url.replace("//", "//office:x@")], retries=0)
    await client.call(f"{fleet.uri}/announce", {"topic": "alarms/dry"}, device="pump-1")
    with pytest.raises(Problem, match="refused a message to 'valves/1': it said 'Not authorized'"):
        await client.call(f"{fleet.uri}/announce", {"topic": "valves/1"}, device="pump-1")
    with pytest.raises(Unreachable, match=r"refused a request to .*/agents/pump/invoke.*--device") as raised:
        await client.call(f"{fleet.uri}/name")
    assert not raised.value.sent
    with pytest.raises(Unreachable, match=r"user and password in brokers= \(--broker\)"):
        await (await make_client(retries=0)).call(f"{fleet.uri}/name", device="pump-1")


async def test_a_client_may_be_for_one_device_whose_skills_know_its_name(fleet, make_client):
    for name in ("p1", "p2"):
        await fleet.start(name)
    client = await make_client(device="p2", wait_for_device=True)
    assert [await client.call(f"{fleet.uri}/where") for _ in range(2)] == ["p2", "p2"]
    assert await client.call(f"{fleet.uri}/where", device="p1") == "p1"
    agent = with_more_skills(Agent("pump"), fleet.folder)
    for device in (None, "p7"):
        async with TestClient(agent, device=device) as testing:
            assert await testing.call("where") == device


async def test_a_device_logs_the_failure_of_a_command_that_nobody_waits_for(fleet, client, caplog):
    await fleet.start("p1")
    with pytest.raises(Problem):
        await client.call(f"{fleet.uri}/dose", device="p1")
    await client.send(f"{fleet.uri}/dose", {"litres": 1}, device="p1")
    await client.send(f"{fleet.uri}/does", device="p1")
    await client.send(f"{fleet.uri}/dose", {"litres": "much"}, device="p1")
    await until(lambda: caplog.text.count("nobody waits") >= 2 and fleet.effects("p1"))
    logged = sorted(re.findall(r"A command for '(.*?)' failed.*?\d{3} ([a-z-]+)", caplog.text))
    assert logged == [("pump/does", "skill-not-found"), ("pump/dose", "invalid-input")]


async def test_a_question_in_a_broadcast_says_how_to_answer_it(fleet, client):
    await fleet.start("p1")
    (reply,) = [reply async for reply in client.broadcast(f"{fleet.uri}/flush")]
    assert reply.problem.detail == f"The skill asks 'Close?'. Answer it in the task {reply.task}."
    assert await client.task(fleet.uri, reply.task).result(on_ask=lambda _: True) == "p1"


async def test_every_command_reaches_what_one_device_stores(fleet, shell, tmp_path):
    uri, key, tasks = fleet.uri, ("--api-key", "k" * 32), {}
    for name in ("p1", "p2"):
        await fleet.start(name, auth=APIKeys({"k" * 32: "office"}))
        tasks[name] = (await shell("call", f"{uri}/report", "--device", name, "--detach", *key)).value["id"]
    for name, task in tasks.items():
        assert (await shell("tasks", "list", uri, "--device", name, "--json", *key)).value["id"] == task
        assert (await shell("devices", uri, "--device", name, "--json")).value["device"] == name
    for turn in range(2):  # calls that name no device take turns, so one of these would go astray
        blob = (
            await shell("tasks", "result", uri, tasks["p2"], "--save-files", f"{tmp_path}/{turn}", *key)
        ).value
        assert (tmp_path / f"{turn}/report.txt").read_text() == "p2"
    for name, code in {"p1": 1, "p2": 0}.items():
        got = await shell("files", "get", uri, blob["id"], "--device", name, "-o", f"{tmp_path}/got", *key)
        assert got.code == code


async def test_credentials_reach_the_devices(fleet, client):
    await fleet.start("p1", auth=APIKeys({"secret": Principal("ann")}))
    name = f"{fleet.uri}/name"
    assert await outcomes(client.broadcast(name)) == {"p1": "unauthenticated"}
    assert await outcomes(client.broadcast(name, api_key="secret")) == {"p1": "p1"}
    assert await client.call(name, device="p1", api_key="secret") == "p1"
    task = await client.submit(name, device="p1", api_key="secret")
    assert [one["id"] async for one in client.tasks(fleet.uri, device="p1", api_key="secret")] == [task.id]


async def test_a_skill_and_a_task_call_a_device(fleet, serve, make_client, caplog):
    for name in ("p1", "p2"):
        await fleet.start(name)
    office = Agent("office")

    @office.skill(task=True, resume=True)
    async def visit(ctx: Context) -> list[str]:
        child = await ctx.submit(f"{fleet.uri}/survey", device="p2")
        names = [await ctx.call(f"{fleet.uri}/name", device=name) for name in ("p2", "p1")]
        return [*names, await child.result()]

    @office.skill
    def blocking(ctx: SyncContext, uri: str) -> str:
        return ctx.call(uri, device="p1")

    server = await serve(office, mqtt="off", no_grpc=True, allow_networks=LOOPBACK)
    client, uri = await make_client(server), address_of(server, "office")
    assert await client.call(f"{uri}/visit") == ["p2", "p1", "p2"]
    assert await client.call(f"{uri}/blocking", {"uri": f"{fleet.uri}/name"}) == "p1"
    with pytest.raises(Problem, match="no-transport"):
        await client.call(f"{uri}/blocking", {"uri": "visit"})
    assert "through its broker" in caplog.text
    with pytest.raises(NoTransport, match="not by mqtt"):
        await client.call(f"{uri}/visit", device="p1")


async def test_the_blocking_client(fleet):
    await fleet.start("p1")

    def use():
        with SyncClient(allow_networks=LOOPBACK) as client:
            assert [one["device"] for one in client.devices(fleet.uri)] == ["p1"]
            assert list(client.broadcast(f"{fleet.uri}/name")) == [DeviceReply("p1", "p1")]
            replies = client.broadcast(f"{fleet.uri}/survey", token=lambda: "asked on this thread")
            assert [reply.result for reply in replies] == ["p1"]
            assert client.submit(f"{fleet.uri}/survey", device="p1").result() == "p1"
            client.send(f"{fleet.uri}/dose", {"litres": 7}, device="p1")

    await asyncio.to_thread(use)
    assert await until(lambda: fleet.effects("p1")) == ["7"]


async def test_bad_arguments(fleet, client):
    for name in ("a/b", "+", "#", "", 7):
        with pytest.raises(ValueError, match="a device's name"):
            await client.call(fleet.uri, device=name)
    with pytest.raises(TypeError, match="needs a device"):
        await client.send(fleet.uri)
    with pytest.raises(ValueError, match="ttl"):
        await client.send(fleet.uri, device="p1", ttl=0)
    for given in (
        {"labels": {"floor": 2}},
        {"labels": "site=north"},
        {"device": "p1"},
        {"inputs": [1]},
        {"on_ask": print},
    ):
        with pytest.raises(TypeError):
            await outcomes(client.broadcast(fleet.uri, **given))


async def test_the_commands(fleet, shell, tmp_path):
    for name, site in {"p1": "north", "p2": "south"}.items():
        await fleet.start(name, f"site={site}")
    uri = fleet.uri
    assert "dose" in (await shell("describe", uri)).out
    assert (await shell("describe", f"{uri}/dose", "--json")).value["id"] == "dose"
    resolved = (await shell("resolve", f"{uri}/dose", "--json")).value
    assert resolved["descriptor_url"] == f"{fleet.url}/agents/pump/descriptor"
    assert [one["url"] for one in resolved["endpoints"]] == [f"{fleet.url}/agents/pump/invoke"]
    missing = await shell("describe", f"agent+{fleet.url}/valve")
    assert (missing.code, "no descriptor for 'valve'" in missing.err) == (3, True)

    assert (await shell("call", f"{uri}/name", "--device", "p2")).value == "p2"
    (tmp_path / "a.bin").write_bytes(os.urandom(9))
    assert (await shell("call", f"{uri}/weigh", f"file=@{tmp_path}/a.bin", "--device", "p2")).value == 9
    task = (await shell("call", f"{uri}/survey", "--device", "p1", "--detach")).value["id"]
    assert (await shell("tasks", "result", uri, task)).value == "p1"
    await fleet.stop("p2")
    assert (await shell("devices", uri)).out == "p1  online   site=north\np2  offline  site=south\n"
    assert (await shell("devices", uri, "--label", "site=south", "--json")).value["device"] == "p2"
    north = await shell("call", f"{uri}/dose", "litres=3", "--all", "--label", "site=north", "--json")
    assert (north.code, north.value) == (0, {"device": "p1", "result": 3})
    every = await shell("call", f"{uri}/name", "--all")
    assert (every.code, "1 of 2 devices" in every.err) == (1, True)
    assert every.out.startswith('p1  "p1"\np2  error: unreachable: The device p2 is offline')
    assert (await shell("call", f"{uri}/name", "--all", "--label", "site=west")).code == 1
    assert (await shell("call", f"{uri}/name", "--device", "p2", "--retries", "0")).code == 3
    assert (await shell("call", f"{uri}/dose", "litres=4", "--device", "p2", "--no-wait")).code == 0
    for flags in ("--no-wait", "--label a=b", "--all --device p1", "--all --label a", "--device a/b"):
        assert (await shell("call", f"{uri}/name", *flags.split())).code == 2
    assert (await shell("call", f"{uri}/weigh", f"file=@{tmp_path}/a.bin", "--all")).code == 2
    await fleet.start("p2")
    assert await until(lambda: fleet.effects("p2")) == ["4"]

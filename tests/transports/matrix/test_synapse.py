"""The server and the client, against a real Synapse."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import pytest

from agentserve import Agent, Client, Context, Problem, SetupError
from agentserve.client.connectors import multiplexer
from agentserve.security.auth.matrix_senders import MatrixSender
from agentserve.tasks.operations import TaskOperations
from agentserve.transports.matrix import events, homeserver, rooms
from agentserve.transports.matrix.addresses import MatrixAccount
from tests.support import files_app, manual, refunds
from tests.support.fixtures.synapse import user
from tests.support.processes import ROOT
from tests.support.waiting import until
from tests.support.wires.http import http_client
from tests.support.wires.matrix import BOT, Wire

pytestmark = pytest.mark.slow

DIRECT = "agent+matrix://bot@agents.test/sample"


@pytest.fixture
def start(request, serve):
    settings = Wire.settings(request) | {"no_unix": True, "no_grpc": True}
    return lambda agents, **options: serve(agents, **settings | options)


@pytest.fixture
def join(start, stack):
    async def join(name="alice", **options):
        wire = Wire(None)
        await wire.connect(name, **options)
        stack.push_async_callback(wire.disconnect)
        return wire

    return join


@pytest.fixture
def client(synapse, stack):
    def make(name="alice", account=None, **options):
        account = MatrixAccount(synapse.url, synapse.tokens[name], **(account or {}))
        return stack.enter_async_context(Client(**{"matrix": account, "connect_timeout": 60} | options))

    return make


class Cable:
    """A way to the homeserver that can be unplugged."""

    def __init__(self, port):
        self.port, self.plugged, self._ends, self._tasks = port, True, [], []

    async def carry(self, reader, writer):
        self._tasks.append(asyncio.current_task())
        if not self.plugged:
            writer.close()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._ends += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    def unplug(self):
        self.plugged = False
        for end in self._ends:
            end.close()

    async def close(self):
        self.unplug()
        await asyncio.gather(*self._tasks)

    async def _copy(self, reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        except (OSError, RuntimeError):
            pass
        finally:
            writer.close()


@pytest.fixture
async def cable(synapse, stack):
    cable = Cable(synapse.port)
    listener = await asyncio.start_server(cable.carry, "127.0.0.1", 0)
    stack.push_async_callback(cable.close)
    stack.callback(listener.close)
    cable.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    return cable


def noting(runs, name="one", **options):
    async def note(number: int) -> str:
        runs.append(number)
        return name

    return Agent("sample", skills=[note], **options)


async def stop(server):
    await server.__aexit__(None, None, None)


async def test_only_allowed_senders_and_rooms_are_answered(start, join, synapse):
    runs = []
    await start(noting(runs), matrix_rooms="#calls:agents.test")
    alice, eve, elsewhere = await join(), await join("eve"), await join(room=synapse.make_room("bot"))
    await eve.open("note", {"number": 1})
    await eve.post(events.CLAIM, {"instance": "hers", "leaving": False})
    await elsewhere.open("note", {"number": 2})
    frames = json.dumps({"id": "x", "params": {"number": 3}})
    for odd in ({"to": user("bob")}, {"frames": [frames]}, {"session": 5}):
        await alice.post(events.REQUEST, {"to": BOT, "session": alice.session, "frames": frames} | odd)
    await alice.result("note", {"number": 4})
    assert (runs, eve.replies, elsewhere.replies) == ([4], [], [])


async def test_a_restart_replays_nothing(start, join):
    runs = []
    server, alice = await start(noting(runs)), await join()
    await alice.result("note", {"number": 1})
    await stop(server)
    while_down = await alice.open("note", {"number": 2})
    await start(noting(runs))
    await alice.result("note", {"number": 3})
    assert (runs, while_down.queue.empty()) == ([1, 3], True)


async def test_a_call_and_a_task_belong_to_their_sender(start, join, sample, probe):
    server, alice = await start(sample), await join()
    bob = await join("bob", session=alice.session)
    call = await alice.open("wait")
    await bob.send({"id": call.id, "op": "cancel"})
    task = (await alice.call("greet", meta={"prefer": "respond-async"}))["data"]["id"]
    for op in ("task.get", "task.cancel"):
        assert (await bob.problem(op=op, agent=None, task=task))["code"] == "task-not-found"
    assert (await bob.result(op="task.list", agent=None))["tasks"] == []
    assert [found["id"] for found in (await alice.result(op="task.list", agent=None))["tasks"]] == [task]
    async with http_client(server) as web:
        assert (await web.get(f"/tasks/{task}")).status_code == 404
    probe.release.set()
    assert (await call.last())["data"] == "released"


async def test_a_sender_has_its_own_memory_and_erases_it(start, join):
    async def count(ctx: Context) -> int:
        await ctx.memory.set("n", n := await ctx.memory.get("n", 0) + 1)
        return n

    await start(Agent("sample", skills=[count]))
    alice, bob, keyed = await join(), await join("bob"), {"idempotency-key": "k"}
    assert [await alice.result(), await alice.result(meta=keyed), await bob.result()] == [1, 2, 1]
    await alice.result(op="caller.erase", agent=None)
    assert [await alice.result(meta=keyed), await bob.result()] == [1, 2]


async def test_the_homeserver_s_word_can_authenticate(start, join):
    async def whoami(ctx: Context) -> str:
        return ctx.principal.subject

    auth = MatrixSender({user("alice"): ["read"]})
    server = await start(Agent("sample", skills=[whoami], auth=auth, scopes=["read"]))
    assert await (await join()).result() == user("alice")
    assert (await (await join("bob")).problem())["missing_scopes"] == ["read"]
    async with http_client(server) as web:
        assert (await web.post("/sample")).status_code == 401
        ways = (await web.get("/sample/agent.json")).json()["x-agentserve"]["authentication"]
        assert ways["matrix"]["mechanisms"] == ["matrix-sender"]
        for path in ("/.well-known/agentcard", "/.well-known/agent-exchange", "/sample/openapi.json"):
            assert (await web.get(path)).status_code == 200, path


async def test_replicas_answer_once_and_hand_over(start, join, tmp_path):
    runs = []
    names = ("one", "two", "three")
    servers = {name: await start(noting(runs, name), state_dir=tmp_path / name) for name in names}
    alice = await join()
    assert await alice.result("note", {"number": 0}) == "three"
    await stop(servers["three"])
    answers = [await alice.call("note", {"number": number}) for number in range(1, 5)]
    assert {answer["data"] for answer in answers} <= {"one", "two"}
    assert runs == [0, 1, 2, 3, 4]
    assert sum(reply["frames"].count("\n") for reply in alice.replies) == 5


async def test_a_server_that_drains_alone_refuses_new_calls(start, join, sample, probe):
    server, alice = await start(sample, grace=60), await join()
    call = await alice.open("wait")
    await until(lambda: probe.log)
    stopping = asyncio.create_task(stop(server))
    for _ in range(2):
        assert (await alice.problem("add", {"a": 1}))["status"] == 503
    probe.release.set()
    assert (await call.last())["data"] == "released"
    await stopping


async def test_a_call_stays_with_the_replica_that_began_it(start, join, sample, tmp_path):
    await start(sample)
    alice = await join()
    call = await alice.open("greet")
    question = (await call.next())["data"]["id"]
    await start(noting([]), state_dir=tmp_path / "newer")
    await call.send("answer", question=question, data="formal")
    assert (await call.last())["data"] == "Good day"


async def test_a_silent_replica_is_replaced(start, join, cable, tmp_path):
    runs = []
    standby = await start(noting(runs, "standby"), lease=0.5)
    await start(noting(runs, "lost"), matrix=cable.url, state_dir=tmp_path / "lost")
    cable.unplug()
    alice = await join()
    await alice.open("note", {"number": 1})
    listener = standby.runtime.services["matrix"]
    await until(lambda: all(room._answerer == listener._instance for room in listener._rooms.values()))
    assert await alice.result("note", {"number": 2}) == "standby"
    cable.plugged = True
    await until(lambda: len(runs) == 2)  # the request from before the takeover was still its own
    assert await alice.result("note", {"number": 3}) == "standby"
    assert runs == [2, 1, 3]


async def test_workers_answer_once(run, start, join, synapse):
    settings = synapse.settings
    flags = ["--matrix", synapse.url, "--matrix-rooms", synapse.room, "--matrix-senders", user("alice")]
    app = f"{__file__.rpartition('/tests/')[0]}/tests/server/app.py"
    server = run(app, "--workers", "2", *flags, "--matrix-token", settings["matrix_token"])
    await asyncio.to_thread(server.ready)
    alice = await join()
    for _ in range(4):
        await alice.result("pid", agent=None)
    assert sum(reply["frames"].count("\n") for reply in alice.replies) == 4


async def test_an_outage_loses_no_request_even_in_a_busy_room(start, join, cable, monkeypatch):
    monkeypatch.setattr(homeserver, "_PAGE", 2)
    runs = []
    server, alice = await start(noting(runs), matrix=cable.url), await join()
    cable.unplug()
    await until(server.runtime.troubles)
    assert server.addresses.matrix is None
    calls = [await alice.open("note", {"number": number}) for number in range(7)]
    cable.plugged = True
    assert [(await call.last())["data"] for call in calls] == ["one"] * 7
    assert (runs, server.runtime.troubles()) == (list(range(7)), {})


async def test_a_stale_request_is_not_run(start, join, monkeypatch):
    monkeypatch.setattr(rooms, "STALE_SECONDS", -1)
    runs = []
    await start(noting(runs))
    assert ((await (await join()).problem("note", {"number": 1}))["code"], runs) == ("timeout", [])


async def test_what_does_not_fit_an_event_is_an_error(start, client, sample):
    @sample.skill
    async def growing() -> AsyncIterator[str]:
        for size in (1, 40_000, 1):
            yield '"' * size

    await start(sample)
    caller, chunks = await client(), []
    assert len(await caller.call(f"{DIRECT}/text", {"value": "é" * 29_000})) == 29_000
    for name, params in [("sized", {"size": 70_000}), ("text", {"value": "x" * 70_000})]:
        with pytest.raises(Problem, match=r"too-large.*fit a Matrix event"):
            await caller.call(f"{DIRECT}/{name}", params)
    with pytest.raises(Problem, match="too-large"):
        async for chunk in caller.stream(f"{DIRECT}/growing"):
            chunks.append(chunk)
    assert chunks == ['"']


async def test_an_account_or_a_room_that_cannot_be_used_stops_start_up(start, synapse, sample):
    encryption = {"type": "m.room.encryption", "content": {"algorithm": "m.megolm.v1.aes-sha2"}}
    muted = {"events_default": 50}
    for wrong, cause in [
        ({"matrix_token": "syt_wrong"}, "does not accept the access token"),
        ({"matrix_rooms": synapse.make_room()}, "does not let us join"),
        ({"matrix_rooms": synapse.make_room("bot", initial_state=[encryption])}, "is encrypted"),
        ({"matrix_rooms": synapse.make_room("bot", power_level_content_override=muted)}, "take an event"),
    ]:
        with pytest.raises(SetupError, match=cause):
            await start(sample, **wrong)


async def test_the_client_calls_streams_answers_and_follows_tasks(start, client, sample, synapse, caplog):
    caplog.set_level(logging.DEBUG)
    server = await start(sample)
    caller = await client(ca=server.ca, allow_networks="127.0.0.0/8")
    described = f"agent+matrix://{urlsplit(server.addresses.http).netloc}/sample"
    assert await caller.call(f"{DIRECT}/add?b=1", {"a": 2**70}) == 2**70 + 1
    assert (await caller.call(f"{described}/facts"))["transport"] == "matrix"
    assert [chunk async for chunk in caller.stream(f"{described}/count", {"to": 300})] == list(range(300))
    assert await caller.call(f"{described}/total", inputs=range(100)) == sum(range(100))
    assert await caller.call(f"{described}/greet", on_ask=lambda question: "formal") == "Good day"
    assert await (await caller.submit(f"{described}/add", {"a": 1, "b": 2})).result() == 3
    with pytest.raises(Problem, match="name-taken"):
        await caller.call(f"{described}/misbehave", {"how": "refuse"})
    published = json.dumps((await caller.resolve(described)).descriptor)
    assert server.addresses.matrix in published
    for token in synapse.tokens.values():
        assert token not in published + caplog.text + repr(server.settings)


async def test_the_client_moves_a_file_in_pieces_that_fit_an_event(start, client):
    await start(files_app.docs)
    caller, data = await client(account={"share_credentials": True}, token="ann"), bytes(range(256)) * 500
    uri = DIRECT.replace("sample", "docs")
    blob = await caller.put_file(uri, data)
    assert b"".join([piece async for piece in caller.stream_file(uri, blob.id)]) == data


async def test_the_client_hears_only_the_agent(start, client, join, sample, probe, monkeypatch):
    sessions, heard = [], rooms.Room.request
    monkeypatch.setattr(rooms.Room, "request", lambda *given: sessions.append(given[2]) or heard(*given))
    await start(sample)
    call = asyncio.create_task((await client(account={"room": "#calls:agents.test"})).call(f"{DIRECT}/wait"))
    await until(lambda: probe.log)
    other = {"to": user("alice"), "session": sessions[-1], "frames": '{"id":"1","event":"result","data":0}'}
    await (await join("bob")).post(events.REPLY, other)
    probe.release.set()
    assert await call == "released"


async def test_the_client_says_why_it_cannot_call(start, client, sample, synapse):
    await start(sample)
    room = {"room": synapse.room}
    with pytest.raises(Problem, match="does not allow @eve"):
        await (await client("eve", room, connect_timeout=5, retries=0)).call(f"{DIRECT}/echo")
    with pytest.raises(Problem, match="has joined no unencrypted room"):
        await (await client("bob", retries=0)).call("agent+matrix://nobody@agents.test/sample/echo")
    with pytest.raises(Problem, match="share_credentials"):
        await (await client("alice", room, token="secret")).call(f"{DIRECT}/echo")
    sharing = await client("alice", room | {"share_credentials": True}, token="secret")
    assert await sharing.call(f"{DIRECT}/echo", {"value": 1}) == 1


async def test_a_skill_and_a_client_without_options_call_with_the_account_in_the_settings(
    start, sample, synapse, monkeypatch
):
    @sample.skill
    async def relay(ctx: Context) -> str:
        return (await ctx.call(f"{DIRECT}/facts"))["transport"]

    synapse.make_room("bot", power_level_content_override={"events_default": 50})  # shared, but read-only
    await start(sample, matrix_senders=[user("alice"), BOT])
    monkeypatch.setenv("AGENTSERVE_MATRIX", synapse.url)
    monkeypatch.setenv("AGENTSERVE_MATRIX_TOKEN", synapse.tokens["alice"])
    async with Client(connect_timeout=60) as caller:
        assert await caller.call(f"{DIRECT}/relay") == "matrix"


async def test_the_client_signals_schedules_and_outlasts_its_watches(start, client, monkeypatch):
    watches, watch = [], TaskOperations.watch
    monkeypatch.setattr(TaskOperations, "watch", lambda *given: watches.append(None) or watch(*given))
    await start(refunds.shop())
    caller = await client(account={"share_credentials": True}, token="ann")
    task = await caller.submit(f"{DIRECT}/collect")
    with monkeypatch.context() as patch:
        patch.setattr(multiplexer, "_WATCH_SECONDS", 1.0)
        result = asyncio.create_task(task.result())
        await until(lambda: len(watches) > 3 or result.done())
    for note in ("one", "one", "two"):
        await task.signal("note", note, idempotency_key=note)
    assert await caller.task(DIRECT, task.id, token="bank").signal("paid", 5) is None
    assert await result == ["one", "two", 5]
    made = await caller.create_schedule(f"{DIRECT}/digest", {"top": 2}, every=3600)
    assert [each async for each in caller.schedules(DIRECT)] == [made]


async def test_the_manuals_examples(run, synapse):
    ours = {"https://matrix.example.org": synapse.url, "example.org": "agents.test"}
    ours |= {"#agents": "#calls", "@ada": "@alice", "examples/": f"{ROOT}/examples/", "\\\n": ""}
    serving, calling = manual.examples("matrix.md", __file__)
    for shown, here in ours.items():
        serving, calling = serving.replace(shown, here), calling.replace(shown, here)
    exporting, running = (line.replace("'", "").split() for line in serving.splitlines())
    server = run(*running[2:], env={exporting[1].removesuffix("=..."): synapse.tokens["bot"]})
    await asyncio.to_thread(server.ready)
    assert await manual.defined(calling).greet(synapse.tokens["alice"]) == "Hello, Ada!"

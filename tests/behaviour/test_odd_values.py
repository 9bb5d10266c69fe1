"""Lone surrogates and NumPy's values in all that a skill hands over beside its result."""

import asyncio
import re
from pathlib import Path

import grpc
import httpx2
import numpy as np
import orjson
import pytest
from a2a.utils.errors import A2AError
from mcp.types import ElicitResult

from agentserve import Context, File, Principal, Step, skill
from agentserve.testing import TestClient
from agentserve.transports.grpc.statuses import problem_of
from tests.support import a2a_calls, mcp_clients
from tests.support.odd_app import HALF, MEMBERS, SENT, agent
from tests.support.waiting import until
from tests.support.wires.http import http_client

AS_TASK = {"prefer": "respond-async"}


@pytest.fixture
async def wire(wire_to):
    return await wire_to(agent)


@pytest.fixture
def events(wire):
    """A call's events, which are the same directly, in a task's log, and for a repeated key."""

    async def collect(skill, meta):
        frames = await (await wire.open(skill, meta=meta)).rest()
        if frames[-1]["event"] == "accepted":
            frames = await (await wire.open(op="task.watch", task=frames[-1]["data"]["id"])).rest()
        return [frame for frame in frames if frame["event"] != "status"]

    return collect


async def test_a_problem_arrives_as_itself(events):
    for meta in ({}, AS_TASK, {"idempotency-key": "k"}, {"idempotency-key": "k"}):
        for name in ("refuse", "refuse_in_a_step"):
            (problem,) = await events(name, meta)
            assert {name: problem[name] for name in MEMBERS} == MEMBERS, (name, meta)


async def test_an_exception_is_internal_and_logged_as_itself(events, caplog):
    for meta in ({}, AS_TASK):
        assert [frame["code"] for frame in await events("fail", meta)] == ["internal"]
    assert [record.exc_info[1].args for record in caplog.records if record.exc_info] == [(HALF,)] * 2


async def test_progress_and_confidence(events):
    for meta in ({}, AS_TASK):
        for name in ("report", "report_sync"):
            seen = {frame["event"]: frame["data"] for frame in await events(name, meta)}
            assert seen["progress"] == {"done": 1, "total": 2.5, "message": SENT}
            assert (seen.get("confidence", 0.5), seen["result"]) == (0.5, None)


@pytest.mark.two_way
async def test_a_question(wire):
    call = await wire.open("confirm")
    question = (await call.next())["data"]
    await call.send("answer", question=question["id"], data=True)
    assert (question["text"], (await call.last())["data"]) == (SENT, True)


async def test_a_question_in_a_task(wire):
    task = (await wire.call("confirm", meta={"prefer": "respond-async, wait=60"}))["data"]
    watch = await wire.open(op="task.watch", task=task["id"])
    question = (await watch.next(skip=("opened", "heartbeat", "status")))["data"]
    await wire.result(op="task.answer", task=task["id"], question=question["id"], data=True)
    assert (question["text"], (await watch.last())["data"]) == (SENT, True)


@pytest.mark.only_on("http")
@pytest.mark.raw_frames
async def test_a_question_that_cannot_be_answered(wire):
    assert (await wire.problem("confirm"))["question"]["text"] == SENT


@pytest.mark.two_way
async def test_choices(wire):
    call = await wire.open("choose")
    question = (await call.next())["data"]
    await call.send("answer", question=question["id"], data=question["schema"]["enum"][0])
    assert (await call.last())["data"] is True


async def test_the_name_of_a_file(events):
    (result,) = await events("attach", {})
    assert result["data"]["name"] == SENT


async def test_a_call_to_another_skill(events):
    for meta in ({}, AS_TASK):
        (result,) = await events("relay", meta)
        assert result["data"] == {"text": SENT, "count": 3, "scores": [0.5]}


async def test_a_docstring(wire):
    described = await wire.result(op="describe")
    echo = next(each for each in described["skills"] if each["id"] == "echo")
    assert {described["description"], echo["description"]} == {SENT}
    assert echo["input"]["properties"]["text"]["description"] == SENT


async def test_the_clients_parameters_key_and_labels(client_to):
    client, uri = await client_to(agent, {"auth": lambda meta: Principal("ada")})
    params = {"text": HALF, "count": np.int64(3), "scores": np.array([0.5])}
    sent = {"text": SENT, "count": 3, "scores": [0.5]}
    assert await client.call(f"{uri}/echo", params, timeout=np.float32(600), retries=np.int64(1)) == sent
    assert await client.call(f"{uri}/join", {"first": HALF, "rest": iter([HALF])}) == SENT * 2
    tasks = [await client.submit(f"{uri}/echo", params, idempotency_key=key) for key in "\udcfe\udcff\udcff"]
    assert tasks[0].id != tasks[1].id == tasks[2].id and await tasks[0].result() == sent
    assert [update.seq async for update in tasks[0].watch(np.int64(2))] == [3]
    assert await client.call(f"{uri}/ask_name", on_ask=lambda question: HALF) == SENT
    assert [task async for task in client.tasks(uri, labels={"session.id": HALF})] == []


async def test_a_step_is_replayed_with_its_halves_as_they_were(store_url):
    runs, seen = [], []

    class Name(str):
        pass

    def read(*given):
        runs.append(given)
        if len(runs) == 1:
            raise FileNotFoundError(2, HALF, HALF)
        return given

    @skill(task=True, resume=True)
    async def scan(ctx: Context) -> None:
        try:
            await ctx.step(Step(HALF, key={HALF: np.int64(1)}), read)
        except OSError as error:
            seen.append([error.strerror, error.filename, await ctx.step(HALF, read, *arguments)])
        await ctx.ask(HALF, key=Path(HALF))

    arguments = (HALF, Path(HALF), Name(HALF), {HALF: np.array([HALF])[0]}, File(data=b"", name=HALF))
    async with TestClient(scan, store=store_url) as client:
        task = await client.submit("scan")
        await until(lambda: seen)
        await client.restart()
        await task.result(on_ask=lambda question: "")
    assert len(runs) == 2 and seen == [[HALF, HALF, arguments]] * 2


async def test_typed_grpc(serve, typed_client):
    client = await typed_client(await serve(agent), agent)
    assert (await client.Attach(client.types.AttachRequest())).result.name == SENT
    with pytest.raises(grpc.RpcError) as caught:
        await client.Refuse(client.types.RefuseRequest())
    problem = problem_of(caught.value.code().name, None, caught.value.trailing_metadata()).to_dict()
    assert caught.value.details() == SENT and {name: problem[name] for name in MEMBERS} == MEMBERS


@pytest.mark.parametrize("revision", mcp_clients.MODES)
async def test_mcp(serve, revision):
    asked, progress = [], []

    async def answer(context, question):
        asked.append(question.message)
        return ElicitResult(**mcp_clients.accept(True))

    async def note(*report):
        progress.append(report)

    async with mcp_clients.official(
        await serve(agent, mcp=True), revision, elicitation_callback=answer
    ) as client:
        assert SENT in [tool.description for tool in (await client.list_tools()).tools]
        refused = await client.call_tool("refuse")
        assert refused.is_error and SENT in refused.content[0].text
        assert not (await client.call_tool("confirm")).is_error and asked == [SENT]
        assert not (await client.call_tool("attach")).is_error
        await client.call_tool("report", progress_callback=note)
        await until(lambda: progress == [(1, 2.5, SENT)])


@pytest.mark.parametrize("binding", a2a_calls.BINDINGS)
async def test_a2a(serve, stack, binding):
    client = await a2a_calls.official(
        stack, await serve(agent, a2a=True), binding, "/a2a/sample", streaming=False
    )
    for name in ("refuse", "confirm", "attach"):
        try:
            said = await a2a_calls.exchange(client, a2a_calls.message(name, a2a_calls.data()))
        except A2AError as error:
            said = error.__cause__.response.text if "HTTP+JSON" in binding else error
        assert SENT in str(said), name


async def test_every_document(web):
    http = await web(agent, a2a=True)
    paths = [
        "/sample/agent.json",
        "/sample/openapi.json",
        "/sample/agent.proto",
        "/.well-known/agent-card.json",
    ]
    for path in paths:
        assert SENT in (await http.get(path)).text, path


async def test_logs_audit_metrics_spans_and_webhooks(run, tmp_path, collector, receiver):
    hooks = ["--webhook-origins", receiver.origin, "--allow-networks", "127.0.0.1/32"]
    flags = ["--no-tls", "--log-format", "json", "--log-calls", "--audit-dir", "audit", *hooks]
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
    server = run("tests.support.odd_app:agent", *flags, env=env)
    await asyncio.to_thread(server.wait_for, "curl")
    address = re.search(r"http://127.0.0.1:\d+", server.stderr)[0]
    async with httpx2.AsyncClient(base_url=address, trust_env=False, timeout=60) as http:
        await http.post("/sample/fail")
        await http.post("/sample/refuse", headers=AS_TASK | {"webhook": receiver.url})
        await until(lambda: any(SENT.encode() in post.body for post in receiver.posts))
        assert f'code="{SENT}"' in (await http.get("/metrics")).text
    assert await asyncio.to_thread(server.stop) == 0
    lines = [orjson.loads(line) for line in server.stderr.splitlines()]  # which refuses a lone surrogate
    (own,) = [line for line in lines if line["logger"] == "odd"]
    assert [own[name] for name in ("message", "file", "count", "at")] == [SENT, SENT, 3, [0, 1]]
    assert any(line.get("exception", "").endswith(f"OSError: {SENT}") for line in lines)
    audit = b"".join(path.read_bytes() for path in (tmp_path / "audit").iterdir())
    assert SENT in [orjson.loads(line).get("code") for line in audit.splitlines()]
    assert SENT in [entry.value.string_value for _, span in collector.spans for entry in span.attributes]


async def test_a_log_in_text_shows_the_escapes(run):
    server = await asyncio.to_thread(run("tests.support.odd_app:agent", "--no-tls").ready)
    async with http_client(server) as http:
        await http.post("/sample/fail")
    await asyncio.to_thread(server.wait_for, r"OSError: a\ud83d-\udcff")
    assert r"WARNING odd: a\ud83d-\udcff" in server.stderr

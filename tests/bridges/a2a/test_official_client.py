"""The SDK's client, over every binding of both versions."""

import base64
import signal

import pytest
from a2a.client import ClientCallContext
from a2a.types import a2a_pb2 as pb
from a2a.utils.errors import A2AError, InvalidParamsError, TaskNotCancelableError, TaskNotFoundError
from google.protobuf.json_format import MessageToDict

from agentserve import Agent
from examples.hello import hello
from tests.support import a2a_app
from tests.support.a2a_calls import BINDINGS, data, exchange, message, official, texts
from tests.support.manual import defined, examples
from tests.support.waiting import until

every_binding = pytest.mark.parametrize("binding", BINDINGS)
# The tests of calls and questions cover these in every run.
_SLOW = ("JSONRPC 0.3", "GRPC 0.3")
main_bindings = pytest.mark.parametrize(
    "binding", [pytest.param(one, marks=[pytest.mark.slow] * (one in _SLOW)) for one in BINDINGS]
)


@pytest.fixture
async def desk(serve):
    agent = a2a_app.make()
    agent.server = await serve(agent, a2a=True)
    return agent


async def task_of(client, task_id, state=None):
    async def look():
        task = MessageToDict(await client.get_task(pb.GetTaskRequest(id=task_id)))
        return task if state in (None, task["status"]["state"]) else None

    return await until(look, state)


@every_binding
async def test_calls(desk, stack, binding):
    for streaming in (False, True):
        client = await official(stack, desk.server, binding, streaming=streaming)
        [reply] = await exchange(client, message(None, "Ada"))
        assert texts(reply["message"]) == ["Hello, Ada!"]
    [reply] = await exchange(client, message("kinds", data(anything=[42], number=3, either=7)))
    assert texts(reply["message"]) == ["([42], 3.0, 7)"]
    [reply] = await exchange(client, message("add", data(a=str(2**70), b=1)))
    assert reply["message"]["parts"][0]["data"] == str(2**70 + 1)
    [reply] = await exchange(client, message("nothing"))
    [part] = reply["message"]["parts"]  # in the form that the first release's gateway reads as None
    wrapped = ({"value": None}, {"data_part_compat": True})
    assert (part["data"], part.get("metadata")) == ((None, None) if "0.3" in binding else wrapped)
    [reply] = await exchange(client, message("session", contextId="a,b=ü"))
    assert (texts(reply["message"]), reply["message"]["contextId"]) == (["a,b=ü|None|a2a"], "a,b=ü")
    file = {"raw": base64.b64encode(b"\xff\x00\xfe").decode(), "filename": "a.bin", "mediaType": "x/y"}
    [reply] = await exchange(client, message("flip", file, "my "))
    flipped = base64.b64encode(b"\xfe\x00\xff").decode()
    assert reply["message"]["parts"] == [{"raw": flipped, "filename": "my a.bin", "mediaType": "x/y"}]


@main_bindings
async def test_stream(desk, stack, binding):
    client = await official(stack, desk.server, binding)
    first, *updates = await exchange(client, message("count", data(to=3)))
    assert first["task"]["status"]["state"] == "TASK_STATE_SUBMITTED"
    chunks = [update["artifactUpdate"] for update in updates if "artifactUpdate" in update]
    assert [(texts(chunk["artifact"]), chunk.get("append", False)) for chunk in chunks] == [
        (["0 "], False),
        (["1 "], True),
        (["2 "], True),
    ]
    statuses = [update["statusUpdate"]["status"] for update in updates if "statusUpdate" in update]
    assert [texts(status["message"]) for status in statuses if "message" in status] == [["counting"]]
    assert updates[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert texts(await task_of(client, first["task"]["id"])) == ["0 ", "1 ", "2 "]


@every_binding
async def test_question(desk, stack, binding):
    streaming = await official(stack, desk.server, binding)
    blocking = await official(stack, desk.server, binding, streaming=False)
    asked = (await exchange(streaming, message("order")))[-1]["statusUpdate"]
    assert asked["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
    assert texts(asked["status"]["message"]) == ["Which dish?"]
    ids = {"taskId": asked["taskId"], "contextId": asked["contextId"]}
    [reply] = await exchange(blocking, message(None, "soup", **ids))
    question = reply["task"]["status"]["message"]
    assert (texts(question), question["metadata"]["question"]["schema"]) == (
        ["How many?"],
        {"type": "integer"},
    )
    with pytest.raises(A2AError, match="integer"):
        await exchange(blocking, message(None, "lots", **ids))
    first, *_, result, last = await exchange(streaming, message(None, {"data": 2}, **ids))
    assert first["task"]["status"]["state"] == "TASK_STATE_WORKING"
    assert result["artifactUpdate"]["artifact"]["parts"][0]["data"] == {"dish": "soup", "many": 2}
    assert last["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


@main_bindings
async def test_cancel(desk, stack, binding):
    client = await official(stack, desk.server, binding, streaming=False, polling=True)
    [reply] = await exchange(client, message("hold"))
    task_id = reply["task"]["id"]
    await until(lambda: desk.runs["hold"])
    updates = (await official(stack, desk.server, binding)).subscribe(pb.SubscribeToTaskRequest(id=task_id))
    assert (await anext(updates)).task.status.state == pb.TASK_STATE_WORKING
    assert (await client.cancel_task(pb.CancelTaskRequest(id=task_id))).status.state == pb.TASK_STATE_CANCELED
    assert [update.status_update.status.state async for update in updates] == [pb.TASK_STATE_CANCELED]
    await until(lambda: desk.runs["released"])

    [reply] = await exchange(client, message(None, "Ada"))
    await task_of(client, reply["task"]["id"], "TASK_STATE_COMPLETED")
    with pytest.raises(TaskNotCancelableError):
        await client.cancel_task(pb.CancelTaskRequest(id=reply["task"]["id"]))


@main_bindings
async def test_refusals(desk, stack, binding):
    def signed(name):
        return ClientCallContext(service_parameters={"authorization": f"Bearer {name}"})

    for streaming in (False, True):
        client = await official(stack, desk.server, binding, streaming=streaming)
        with pytest.raises(A2AError, match=r"401|UNAUTHENTICATED"):
            await exchange(client, message("guarded", "x"))
        with pytest.raises(A2AError, match=r"403|PERMISSION_DENIED"):
            await exchange(client, message("guarded", "x"), signed("bob"))
        [reply] = await exchange(client, message("guarded", "x"), signed("ann"))
        assert texts(reply["message"]) == ["x"]
        with pytest.raises(InvalidParamsError, match="digits as a string"):
            await exchange(client, message("add", data(a=2**53 + 1, b=0)))
    with pytest.raises(InvalidParamsError, match="Did you mean 'add'"):
        await exchange(client, message("ad"))
    with pytest.raises(TaskNotFoundError):
        await client.get_task(pb.GetTaskRequest(id="missing"))


@pytest.mark.slow
async def test_a_task_survives_kill_9(run, stack, tmp_path):
    flags = ("tests.support.a2a_app", "--a2a", "--lease", "1")
    first, started = run(*flags).ready(), {}
    for number, binding in enumerate(BINDINGS):
        (folder := tmp_path / str(number)).mkdir()
        client = await official(stack, first, binding, streaming=False, polling=True)
        sent = message("survive", str(folder))
        task_id = (await exchange(client, sent))[0]["task"]["id"]

        async def has_a_chunk(client=client, task_id=task_id):
            return "artifacts" in await task_of(client, task_id)

        await until(has_a_chunk)
        started[binding] = folder, sent, task_id
    assert first.stop(signal.SIGKILL) == -signal.SIGKILL

    second = run(*flags).ready()
    for binding, (folder, sent, task_id) in started.items():
        (folder / "go").touch()
        [reply] = await exchange(await official(stack, second, binding, streaming=False), sent)
        assert (reply["task"]["id"], reply["task"]["status"]["state"]) == (task_id, "TASK_STATE_COMPLETED")
        assert texts(reply["task"]) == ["first", "second"]
        assert (folder / "steps").read_text() == "ran\n"


async def test_the_client_in_the_manual(serve):
    [code] = examples("a2a.md", __file__)
    server = await serve(Agent("hello", skills=[hello]), a2a=True)
    for binding in ("JSONRPC", "HTTP+JSON", "GRPC"):
        [reply] = await defined(code).greet(f"{server.addresses.http}/a2a/hello", server.ca, binding)
        assert reply.message.parts[0].text == "Hello, Ada!"

"""One turn, whose server gets SIGKILL after each model call and each tool call, and once in a model's stream."""

import asyncio
import os
import signal
import socket
import sys

import pytest

from tests.support.fixtures.client import address_of
from tests.support.framework_agents import FRAMEWORKS, of_type, outline
from tests.support.model_server import USAGE, Answer, call
from tests.support.processes import ServerProcess
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SLOW, QUICK = {"name": "slow", "other": "the test"}, {"name": "quick", "other": "slow"}
FIRST_WORDING = "All is done now."
REPLY = [
    "Let me see. ",
    ("call", "meet", SLOW),
    ("call", "meet", QUICK),
    ("succeeded", "quick met slow"),
    ("succeeded", "slow met the test"),
    ("call", "refund", {"order": "A1"}),
    ("succeeded", "refunded A1"),
]


@pytest.fixture
def port():
    """Bound but not listening, which keeps it for the servers while none is up."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "api", "store_url", "wording"),
    [
        *(
            pytest.param(name, "responses", "sqlite", "It has been done.", id=f"{name}-reworded")
            for name in FRAMEWORKS
        ),
        pytest.param("pydantic_ai", "chat", "redis", FIRST_WORDING, id="pydantic_ai-redis"),
    ],
    indirect=["store_url"],
)
async def test_no_finished_call_is_made_again_and_the_user_gets_the_reply_once(
    name, api, store_url, wording, model_server, tools, tmp_path, port, stack, make_client
):
    script = model_server.scripts["go"] = [
        Answer("Let me see. ", (call("meet", **SLOW), call("meet", **QUICK)), "Both at once."),
        Answer(calls=(call("refund", order="A1"),)),
        Answer(FIRST_WORDING, midway="hold"),
    ]
    flags = ["--port", port, "--store", store_url, "--lease", 1, "--task-attempts", 100]
    flags += ["--no-tls", "--no-unix", "--no-grpc"]
    command = [sys.executable, "-m", "tests.support.dying_app", name, api, model_server.url]
    (kills := tmp_path / "kills.log").touch()
    servers = ServerProcess(flags, tmp_path, command=command)
    stack.callback(servers.kill)
    await asyncio.to_thread(servers.ready)
    client, desk = await make_client(api_key="ann"), address_of(servers, "desk", "http")
    shown, restarts, results = [], [], []

    def restart():
        restarts.append(outline(shown))
        shown.clear()

    async def follow():
        async for chunk in task.stream(
            on_restart=restart, on_ask=lambda question: True, on_result=results.append
        ):
            shown.append(chunk)

    async def reach(condition, what):
        await until(lambda: condition() or following.done(), what, timeout=150)
        assert condition(), (following.exception(), servers.stderr)

    task = await client.submit(f"{desk}/chat", {"message": "go"}, conversation="c")
    following = asyncio.create_task(follow())
    stack.callback(following.cancel)
    await reach(lambda: tools.log.count("slow came") == 2, "the tool that was cut off to run again")
    tools.note("the test left")
    await reach(lambda: outline(shown)[-1:] == ["All is "], "the middle of the last answer")
    script[-1] = Answer(wording)
    os.kill(int((tmp_path / "server.pid").read_text()), signal.SIGKILL)
    await following

    assert kills.read_text().splitlines() == ["model", "meet", "meet", "model", "refund", "model"]
    assert [(each.round, each.outcome) for each in model_server.requests] == [
        *((0, "finished"), (1, "finished"), (2, "disconnected"), (2, "finished"))
    ]
    assert [text for _, text in model_server.requests[-1].turn_results] == [
        *("slow met the test", "quick met slow", "refunded A1")
    ]
    assert sorted(tools.log) == [
        *("quick came", "quick left", "refund A1", "slow came", "slow came", "slow left", "the test left")
    ]
    question, reply = [each async for each in client.messages(desk, "c")]
    assert (outline(question["parts"]), results) == (["go"], [wording])
    for parts in (shown, reply["parts"]):
        assert in_any_order_of_results(outline(parts)) == [*REPLY, wording]
        assert "".join(part["text"] for part in of_type("reasoning", parts)) == "Both at once."
    assert len(restarts) == (wording != FIRST_WORDING)
    record = await task.get()
    assert record["attempt"] >= 8
    assert {figure: record["usage"][figure] for figure in USAGE} == {
        figure: 3 * each for figure, each in USAGE.items()
    }
    assert "Traceback" not in servers.stderr


def in_any_order_of_results(lines):
    """A framework may give those of parallel calls as they end, or in the order of the calls."""
    return [*lines[:3], *sorted(lines[3:5], key=str), *lines[5:]]

"""What the page on frameworks shows, against a model server on loopback."""

import runpy

import pytest

from agentserve import Client
from agentserve.testing import TestClient
from tests.support.manual import examples
from tests.support.model_server import USAGE, Answer, ModelServer, call
from tests.support.processes import ROOT

COMMANDS, *BLOCKS = examples("frameworks.md", __file__)


@pytest.fixture
def model(monkeypatch):
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        monkeypatch.setenv("LANGSMITH_TRACING", "false")
        monkeypatch.setenv("MODEL", "openai:own")  # pydantic-ai warns of a real one once that is deprecated
        monkeypatch.delenv("OPENAI_API_BASE", raising=False)
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph", "openai_agents"])
@pytest.mark.slow
async def test_an_example_is_served_as_it_is(framework, reader, model):
    example = ROOT / f"examples/with_{framework}.py"
    assert example.read_text() in BLOCKS
    assert len(example.read_text().splitlines()) < 25
    model.scripts["Where is A1?"] = [Answer(calls=(call("order_status", order="A1"),))]
    name = "openai:own" if framework == "pydantic_ai" else "own"
    serve, chat = COMMANDS.replace("pydantic_ai", framework).splitlines()
    # The variable also gives it a process of its own, since these frameworks keep their connections for good.
    await reader.run(f"MODEL={name} {serve.removesuffix(' &')}")
    assert "Results: A1 left the warehouse today." in (await reader.run(chat, b"Where is A1?\n"))[1]
    async with Client() as client:
        task = await client.submit(f"agent+unix://{example.stem}/chat", {"message": "Where is A1?"})
        assert await task.result() == "Results: A1 left the warehouse today."
        assert (await task.get())["usage"]["output_tokens"] == 2 * USAGE["output_tokens"]
    assert [request.system for request in model.requests] == [["You help with orders."]] * 4


def agent_of(name, folder):
    [code] = [block for block in BLOCKS if f'{name} = Agent("{name}"' in block]
    (file := folder / "block.py").write_text(code)
    return runpy.run_path(str(file))[name]


async def test_the_shop_refunds_its_own_caller_once_that_is_approved(model, tmp_path):
    async with TestClient(agent_of("shop", tmp_path), principal="ada") as client:
        answer = await client.call("chat", {"message": "refund"}, answers=[True])
        assert answer == "Results: Refunded A1 to ada, as refund-A1."
        assert "did not approve" in await client.call("chat", {"message": "refund"}, answers=[False])


async def test_the_press_keeps_its_draft_through_any_interruption(model, tmp_path):
    async with TestClient(agent_of("press", tmp_path)) as client:
        refusal = {"approved": False, "note": "shorter"}
        answer = await client.check_replay("announce", {"topic": "tea"}, answers=[refusal])
    assert answer == "Heard: Rewrite: Heard: Announce tea. (shorter)"

"""The agent is edited while one of its turns waits for an approval."""

import pytest

from agentserve import Agent, chat
from agentserve.testing import TestClient
from tests.support.framework_agents import LangGraph, of_type
from tests.support.model_server import Answer, call
from tests.support.waiting import until

SCRIPT = [
    Answer(calls=(call("forecast", city="Oslo"),)),
    Answer(calls=(call("refund", order="A1"),)),
    Answer(calls=(call("refund", order="B2"),)),
]


@pytest.fixture
def deploy(model_server, tmp_path):
    """Approves A1 before the deploy, and answers about B2 after it. Gives the statuses of the tool calls."""
    model_server.scripts["go"] = SCRIPT

    def serving(agent):
        desk = Agent("desk", skills=[chat(agent)])
        return TestClient(desk, principal="ann", conversation="c", state_dir=tmp_path / "state")

    async def question_about(task, order):
        async def asked():
            record = await task.get()
            assert record["status"] not in ("failed", "succeeded"), record
            return order in (record.get("question") or {}).get("text", "") and record["question"]

        return await until(asked)

    async def run(before, after, answer):
        async with serving(before) as client:
            task = await client.submit("chat", {"message": "go"})
            await task.answer(True, (await question_about(task, "A1"))["id"])
            question = await question_about(task, "B2")
        async with serving(after) as client:
            await client.advance(60)
            task = client.task("chat", task.id)
            await task.answer(answer, question["id"])
            assert "rain in Oslo; refunded A1" in await task.result()
            assert len(model_server.requests) == 4
            reply = [each async for each in client.messages("desk", "c")][-1]
            return [each["status"] for each in of_type("tool-result", reply["parts"])]

    return run


@pytest.mark.parametrize("approved", [False, True])
async def test_an_answer_holds_once_the_tool_needs_no_approval(deploy, framework, tools, approved):
    before, framework.gated = framework.build(), False
    statuses = await deploy(before, framework.build(), approved)
    assert statuses == ["succeeded", "succeeded", "succeeded" if approved else "denied"]
    assert tools.log == ["forecast Oslo", "refund A1", *["refund B2"] * approved]


async def test_a_renamed_agent_repeats_nothing(deploy, framework, tools):
    before, framework.name = framework.build(), "helpdesk"
    assert await deploy(before, framework.build(), True) == ["succeeded"] * 3
    assert tools.log == ["forecast Oslo", "refund A1", "refund B2"]


async def test_a_graph_with_more_middleware_repeats_nothing(deploy, model_server, tools):
    from langchain.agents.middleware import ModelCallLimitMiddleware

    framework = LangGraph(model_server.url, tools)
    before, framework.middleware = framework.build(), [ModelCallLimitMiddleware(run_limit=10)]
    assert await deploy(before, framework.build(), True) == ["succeeded"] * 3
    assert tools.log == ["forecast Oslo", "refund A1", "refund B2"]


async def test_a_denial_holds_when_the_middleware_stays_but_guards_another_tool(deploy, model_server, tools):
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    framework = LangGraph(model_server.url, tools)
    before, framework.gated = framework.build(), False
    framework.middleware = [HumanInTheLoopMiddleware({"meet": True})]
    assert (await deploy(before, framework.build(), False))[-1] == "denied"
    assert tools.log == ["forecast Oslo", "refund A1"]

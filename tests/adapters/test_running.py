"""`agentserve run app:my_agent` with a framework's own object, and with one that is nobody's."""

import asyncio
import json
import subprocess
import sys

import pytest

from agentserve import Agent, Context, chat, durable
from agentserve.core.problems import DefinitionError
from agentserve.testing import TestClient
from tests.support import a2a_calls, mcp_clients
from tests.support.fixtures.client import address_of
from tests.support.framework_agents import FRAMEWORKS, Account
from tests.support.processes import ROOT
from tests.support.wires.http import http_client

APP = """
from tests.support.framework_agents import FRAMEWORKS, Tools

my_agent = FRAMEWORKS[{name!r}]({url!r}, Tools(".")).build()
"""
KINDS = ["pydantic-ai Agent", "LangGraph graph", "LangChain agent", "openai-agents Agent"]
ANSWER = "Results: rain in Oslo"


def events_in(response):
    lines = response.raise_for_status().text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("name", FRAMEWORKS)
async def test_a_bare_agent_answers_every_kind_of_client(
    name, run, tmp_path, model_server, make_client, stack
):
    (tmp_path / "app.py").write_text(APP.format(name=name, url=model_server.url))
    server = run("app:my_agent", "--mcp", "--a2a", "--vercel", "--ag-ui", "--openai")
    await asyncio.to_thread(server.ready)
    client, http = await make_client(server), await stack.enter_async_context(http_client(server))

    heard = []
    for binding in ("https", "wss", "grpc", "unix"):
        heard.append(binding)
        uri = f"{address_of(server, 'app', binding)}/chat"
        answer = await client.call(uri, {"message": binding}, conversation="one-for-every-transport")
        assert answer == f"Heard: {'|'.join(heard)}"

    said = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "weather"}]}
    events = events_in(await http.post("/-/vercel/app", json={"id": "v" * 16, "messages": [said]}))
    assert "".join(each["delta"] for each in events if each["type"] == "text-delta").endswith(ANSWER)
    assert [each["output"] for each in events if each["type"] == "tool-output-available"] == ["rain in Oslo"]

    said = {"id": "1", "role": "user", "content": "weather"}
    body = {"threadId": "g" * 16, "runId": "1", "messages": [said], "tools": [], "context": []}
    events = events_in(await http.post("/-/ag-ui/app", json=body | {"state": {}, "forwardedProps": {}}))
    assert "".join(each["delta"] for each in events if each["type"] == "TEXT_MESSAGE_CONTENT").endswith(
        ANSWER
    )

    history = [("system", "Be brief."), ("user", "Hello."), ("assistant", "Hi."), ("user", "weather")]
    body = {"model": "app", "messages": [{"role": role, "content": text} for role, text in history]}
    completion = (await http.post("/-/openai/v1/chat/completions", json=body)).raise_for_status().json()
    assert completion["choices"][0]["message"]["content"].endswith(ANSWER)
    sent = model_server.requests[-1]
    assert (sent.said, sent.replies[0]) == (["Hello.", "weather"], "Hi.")
    assert all(rule in " ".join(sent.system) for rule in ("Be brief.", model_server.requests[0].system[0]))

    async with mcp_clients.official(server, mcp_clients.OLD) as mcp:
        result = await mcp.call_tool("chat", {"message": "weather"})
    assert not result.is_error and result.content[-1].text.endswith(ANSWER)

    a2a = await a2a_calls.official(stack, server, "JSONRPC 1.0", "/a2a/app", streaming=False)
    [reply] = await a2a_calls.exchange(a2a, a2a_calls.message(None, "weather"))
    [artifact] = reply["task"]["artifacts"]
    assert "".join(part.get("text", "") for part in artifact["parts"]).endswith(ANSWER)
    assert server.stop() == 0 and "Traceback" not in server.stderr


@pytest.mark.parametrize("function", [chat, durable])
def test_an_unknown_object_is_refused_with_the_kinds_that_are_taken(function):
    class Agent:
        pass

    with pytest.raises(DefinitionError, match=f"^{function.__name__} takes .* but got a .*Agent") as caught:
        function(Agent())
    assert all(kind in str(caught.value) for kind in KINDS)


@pytest.mark.parametrize(
    "value",
    ["Crew()", "CallableCrew()", "agentserve.chat(Crew())", "agentserve.durable(Crew())"],
)
def test_an_unknown_object_stops_start_up(run, tmp_path, value):
    classes = "class Crew: ...\nclass CallableCrew:\n    def __call__(self, prompt): ...\n"
    (tmp_path / "app.py").write_text(f"import agentserve\n{classes}my_agent = {value}\n")
    server = run("app:my_agent")
    assert server.process.wait(90) != 0
    assert all(kind in server.stderr for kind in KINDS) and "Crew" in server.stderr, server.stderr
    assert "Traceback" not in server.stderr


def test_a_context_that_cannot_take_ctx_is_refused(framework):
    class Deps:
        def __init__(self, call: Context): ...

    agent = framework.build()
    chat(agent, context=Deps)
    for wrong in (Account, Account("gold"), lambda: None, lambda ctx, more: None):
        with pytest.raises(DefinitionError, match="context= is a function of ctx"):
            chat(agent, context=wrong)


async def test_a_frameworks_agent_is_tested_as_it_is_and_is_no_skill_without_chat(framework):
    async with TestClient(agent := framework.build()) as client:
        assert await client.call("chat", {"message": "Hi."}) == "Heard: Hi."
    with pytest.raises(DefinitionError, match=r"chat\(agent\)"):
        Agent("desk", skills=[agent])


def test_no_framework_is_imported_until_one_of_its_objects_is_given():
    program = (
        "import sys, agentserve.cli, agentserve.server.targets; from agentserve import *; print(*sys.modules)"
    )
    ran = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True
    )
    loaded = set(ran.stdout.split())
    assert "agentserve.adapters.serving" in loaded
    assert not loaded & {"pydantic_ai", "langgraph", "langchain", "langchain_core", "agents", "openai"}

"""A real model holds a chat through each framework's own OpenAI provider. What it says is not judged."""

import json

import pytest

from agentserve import Agent, chat
from agentserve.testing import TestClient
from tests.support.small_model import NAME, llama_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

INSTRUCTIONS = "Answer in one sentence."
QUESTIONS = ["What is the capital of France?", "And of Italy?"]


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as url:
        yield url


def on_pydantic_ai(client, http):
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(NAME, provider=OpenAIProvider(openai_client=client))
    return pydantic_ai.Agent(model, instructions=INSTRUCTIONS)


def on_langgraph(client, http):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model=NAME,
        base_url=str(client.base_url),
        api_key=client.api_key,
        http_async_client=http,
        stream_usage=True,
    )
    return create_agent(model, system_prompt=INSTRUCTIONS)


def on_openai_agents(client, http):
    import agents

    agents.set_tracing_disabled(True)
    return agents.Agent(
        "geographer",
        model=agents.OpenAIChatCompletionsModel(NAME, client),
        model_settings=agents.ModelSettings(include_usage=True),
        instructions=INSTRUCTIONS,
    )


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@pytest.mark.parametrize("make", [on_pydantic_ai, on_langgraph, on_openai_agents])
async def test_a_chat_of_two_turns(make, base_url, monkeypatch):
    import openai

    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    sent, replies, usage = [], [], []

    async def note(request):
        sent.append([(one["role"], text_of(one)) for one in json.loads(request.content)["messages"]])

    async with openai.DefaultAsyncHttpxClient(event_hooks={"request": [note]}) as http:
        agent = make(openai.AsyncOpenAI(base_url=base_url, api_key="unused", http_client=http), http)
        async with TestClient(Agent("real", skills=[chat(agent)]), principal="ada") as client:
            for question in QUESTIONS:
                tasks = []
                stream = client.stream("chat", {"message": question}, conversation="c", on_task=tasks.append)
                words = [chunk async for chunk in stream if isinstance(chunk, str)]
                assert len(words) > 1
                replies.append("".join(words))
                usage.append((await client.task("chat", tasks[0]).get())["usage"])

    first = [("system", INSTRUCTIONS), ("user", QUESTIONS[0])]
    assert sent == [first, [*first, ("assistant", replies[0]), ("user", QUESTIONS[1])]]
    assert all(reply.strip() for reply in replies)
    assert all(each["output_tokens"] > 0 for each in usage)
    assert 0 < usage[0]["input_tokens"] < usage[1]["input_tokens"]

"""The same agent in each framework, on that framework's real OpenAI provider. Each imports only its own."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from agentserve import current_context
from tests.support.model_server import MODEL
from tests.support.waiting import until

APIS = ["chat", "responses"]
INSTRUCTIONS = "Follow the house rules."
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class Report(BaseModel):
    city: str
    degrees: int


@dataclass
class Account:
    """The agents' dependencies or context."""

    plan: str


class Tools:
    """Their log is a file, so that it outlives a process."""

    def __init__(self, folder):
        self._path = Path(folder) / "tools.log"
        self._path.touch()

    @property
    def log(self):
        return self._path.read_text().splitlines()

    def note(self, line):
        with self._path.open("a") as file:
            file.write(f"{line}\n")

    def plain(self):
        """Those that need neither approval nor the framework's context."""
        return [self.forecast, self.meet, self.whoami, self.whoami_sync]

    async def forecast(self, city: str) -> str:
        """The weather in a city."""
        self.note(f"forecast {city}")
        return f"rain in {city}"

    async def meet(self, name: str, other: str) -> str:
        """Wait for another call. The one named slow ends last."""
        self.note(f"{name} came")
        await until(lambda: f"{other} {'left' if name == 'slow' else 'came'}" in self.log, other)
        self.note(f"{name} left")
        return f"{name} met {other}"

    async def refund(self, order: str) -> str:
        """Pay an order back."""
        self.note(f"refund {order}")
        return f"refunded {order}"

    async def whoami(self) -> str:
        """The caller, before and after another has come."""
        before = current_context().principal.subject
        self.note(before)
        await until(lambda: len(self.log) > 1, "a second caller")
        return f"{before} and {current_context().principal.subject}"

    def whoami_sync(self) -> str:
        """The caller, before and after another has come."""
        before = current_context().principal.subject
        self.note(before)
        asyncio.run(until(lambda: len(self.log) > 1, "a second caller"))
        return f"{before} and {current_context().principal.subject}"


def _new_loop():
    """A framework's `run_sync` never closes its thread's loop, and warnings are errors here."""
    return asyncio.Runner()


class Framework:
    """`build` makes the agent. `run` and `converse` use the framework's own API, as its manual does."""

    def __init__(self, url, tools, api="responses"):
        self.url, self.tools, self.api = url, tools, api
        self.name, self.gated, self.middleware = "desk", True, []  # for a deploy to change

    def _client(self):
        import openai

        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)  # no TLS, so load no authorities
        return openai.AsyncOpenAI(base_url=self.url, api_key="none", max_retries=0, http_client=http)


class PydanticAI(Framework):
    def build(self, output=None):
        from pydantic_ai import Agent, RunContext, Tool
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        async def plan(ctx: RunContext[Account]) -> str:
            """The caller's plan."""
            return ctx.deps.plan

        reasons = {"openai_supports_encrypted_reasoning_content": True}
        model = OpenAIChatModel if self.api == "chat" else OpenAIResponsesModel
        return Agent(
            model(MODEL, provider=OpenAIProvider(openai_client=self._client()), profile=reasons),
            system_prompt=INSTRUCTIONS,
            tools=[*self.tools.plain(), plan, Tool(self.tools.refund, requires_approval=self.gated)],
            name=self.name,
            deps_type=Account,
            output_type=output or str,
        )

    async def run(self, agent, text):
        return (await agent.run(text)).output

    def run_sync(self, agent, text):
        with _new_loop():
            return agent.run_sync(text).output

    async def converse(self, agent, *texts):
        async def listen(ctx, events):
            async for _ in events:
                pass

        history = []
        for text in texts:
            history = (
                await agent.run(text, message_history=history, event_stream_handler=listen)
            ).all_messages()

    def provider_error(self):
        from pydantic_ai import ModelHTTPError

        return ModelHTTPError


class LangGraph(Framework):
    def build(self, output=None):
        import openai
        from langchain.agents import create_agent
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langchain.tools import ToolRuntime
        from langchain_openai import ChatOpenAI

        async def plan(runtime: ToolRuntime[Account]) -> str:
            """The caller's plan."""
            return runtime.context.plan

        model = ChatOpenAI(
            model=MODEL,
            base_url=self.url,
            api_key="none",
            max_retries=0,
            use_responses_api=self.api == "responses",
            stream_usage=True,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
            http_async_client=openai.DefaultAsyncHttpxClient(trust_env=False, verify=False),
        )
        return create_agent(
            model,
            [*self.tools.plain(), plan, self.tools.refund],
            system_prompt=INSTRUCTIONS,
            middleware=[*self.middleware, *[HumanInTheLoopMiddleware({"refund": True})] * self.gated],
            name=self.name,
            context_schema=Account,
            response_format=output,
        )

    async def run(self, agent, text):
        return self._output(await agent.ainvoke({"messages": [("user", text)]}))

    def run_sync(self, agent, text):
        return self._output(agent.invoke({"messages": [("user", text)]}))

    def _output(self, state):
        return state.get("structured_response") or str(state["messages"][-1].text)

    async def converse(self, agent, *texts):
        history = []
        for text in texts:
            given = {"messages": [*history, ("user", text)]}
            async for mode, data in agent.astream(given, stream_mode=["messages", "values"]):
                history = data["messages"] if mode == "values" else history

    def provider_error(self):
        import openai

        return openai.InternalServerError


class OpenAIAgents(Framework):
    def build(self, output=None):
        import agents

        async def plan(ctx: agents.RunContextWrapper[Account]) -> str:
            """The caller's plan."""
            return ctx.context.plan

        agents.set_tracing_disabled(True)
        model = agents.OpenAIChatCompletionsModel if self.api == "chat" else agents.OpenAIResponsesModel
        return agents.Agent(
            name=self.name,
            instructions=INSTRUCTIONS,
            model=model(MODEL, self._client()),
            model_settings=agents.ModelSettings(include_usage=True),
            tools=[
                *map(agents.function_tool, [*self.tools.plain(), plan]),
                agents.function_tool(self.tools.refund, needs_approval=self.gated),
            ],
            output_type=output,
        )

    async def run(self, agent, text):
        from agents import Runner

        return (await Runner.run(agent, text)).final_output

    def run_sync(self, agent, text):
        from agents import Runner

        with _new_loop():
            return Runner.run_sync(agent, text).final_output

    async def converse(self, agent, *texts):
        from agents import Runner

        history = []
        for text in texts:
            result = Runner.run_streamed(agent, [*history, {"role": "user", "content": text}])
            async for _ in result.stream_events():
                pass
            history = result.to_input_list()

    def provider_error(self):
        import openai

        return openai.InternalServerError


FRAMEWORKS = {"pydantic_ai": PydanticAI, "langgraph": LangGraph, "openai_agents": OpenAIAgents}


def outline(parts):
    """Chunks or stored parts, without reasoning, and with the text that is in one piece joined."""
    lines = []
    for part in ({"type": "text", "text": each} if isinstance(each, str) else each for each in parts):
        if part["type"] == "text" and part["text"]:
            lines.append((lines.pop() if lines and isinstance(lines[-1], str) else "") + part["text"])
        elif part["type"] == "tool-call":
            lines.append(("call", part["name"], part["arguments"]))
        elif part["type"] == "tool-result":
            lines.append((part["status"], part["value"]))
    return lines


def of_type(kind, parts):
    return [part for part in parts if isinstance(part, dict) and part["type"] == kind]

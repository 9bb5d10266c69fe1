"""What is particular to LangGraph. The behaviour suite has the rest."""

import asyncio
import json
import operator
import subprocess
import sys
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde import jsonplus
from langgraph.config import get_store
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, Send, interrupt
from mcp import Client as McpClient
from mcp.server import MCPServer
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient
from pydantic import BaseModel

from agentserve import Agent, Context, Conversation, Problem, chat, current_context, durable, skill
from agentserve.adapters.langgraph import threads
from agentserve.core.problems import DefinitionError
from agentserve.testing import TestClient
from tests.support.framework_agents import Report
from tests.support.model_server import MODEL, Answer, call
from tests.support.waiting import until


class Counted(MessagesState):
    log: Annotated[list[str], operator.add]


@pytest.fixture
def model(model_server):
    return ChatOpenAI(
        model=MODEL,
        base_url=model_server.url,
        api_key="none",
        max_retries=0,
        stream_usage=True,
        http_client=DefaultHttpxClient(trust_env=False, verify=False),
        http_async_client=DefaultAsyncHttpxClient(trust_env=False, verify=False),
    )


@pytest.fixture
def serve(stack):
    async def start(*skills):
        client = TestClient(Agent("desk", skills=skills), principal="ann", conversation="c")
        return await stack.enter_async_context(client)

    return start


def chain(*nodes, state=Counted, **options):
    graph = StateGraph(state).add_sequence(nodes)
    return graph.add_edge(START, next(iter(graph.nodes))).compile(**options)


def tool_loop(model, *tools):
    def think(state):
        return {"messages": [model.bind_tools(tools).invoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(tools))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return graph.compile()


def running(graph, given):
    @skill(task=True, resume=True)
    async def run() -> list[str]:
        return (await durable(graph).ainvoke(given))["log"]

    return run


async def say(client, text, **options):
    return await client.call("chat", {"message": text}, **options)


async def answer_after_restarts(client, task, *answers):
    """Returns the questions. An answer may be a function of its question."""
    asked = []

    async def next_question():
        record = await task.get()
        assert record["status"] not in ("failed", "succeeded"), record
        return record["question"] not in asked and record["question"]

    for answer in answers:
        asked.append(question := await until(next_question))
        await client.restart()
        await task.answer(answer(question) if callable(answer) else answer, question["id"])
    return asked


async def heard(task):
    """Its text, and a word for each other part."""
    events = [event async for event in task.watch()]
    assert "restarted" not in [event.kind for event in events]
    chunks = [event.data for event in events if event.kind == "chunk"]
    return "".join(
        each if isinstance(each, str) else f"[{each.get('name') or each['status']}]" for each in chunks
    )


async def test_a_hand_written_graph_with_a_sync_node_sends_its_native_history(
    serve, model, model_server, tools
):
    graph, texts = tool_loop(model, tools.forecast, tools.meet), ["weather", "meet", "Thanks."]
    client = await serve(chat(graph))
    first = await client.submit("chat", {"message": texts[0]})
    assert await heard(first) == "Let me look. [forecast][succeeded]Results: rain in Oslo"
    assert (await first.get())["usage"]["input_tokens"] == 200
    for text in texts[1:]:
        await say(client, text)
    served, state = [each.history for each in model_server.requests], {"messages": []}
    for text in texts:
        state = await graph.ainvoke({"messages": [*state["messages"], ("user", text)]})
    assert served == [each.history for each in model_server.requests[len(served) :]]


async def test_one_of_a_tool_nodes_calls_is_kept_while_another_is_cut_off(stack, model, model_server, tools):
    client = TestClient(Agent("desk", skills=[chat(tool_loop(model, tools.forecast, tools.meet))]), grace=0)
    client = await stack.enter_async_context(client)
    calls = call("meet", name="a", other="b"), call("forecast", city="Oslo")
    model_server.scripts["both"] = [Answer(calls=calls)]
    task = await client.submit("chat", {"message": "both"})

    async def has_forecast():
        return any(each["name"] == "forecast" and each["ended"] for each in await task.steps())

    await until(has_forecast)
    await client.restart()
    await until(lambda: tools.log.count("a came") == 2)
    tools.note("b came")
    assert await task.result() == "Results: a met b; rain in Oslo"
    assert (tools.log.count("forecast Oslo"), len(model_server.requests)) == (1, 2)


async def test_tools_of_one_node_each_get_their_own_answer_and_run_once(serve, model, tools):
    def refund(order: str) -> str:
        """Pay back."""
        tools.note(done := f"{order} {interrupt(f'How for {order}?')}")
        return done

    client = await serve(chat(tool_loop(model, refund)))
    task = await client.submit("chat", {"message": "two refunds"})
    await answer_after_restarts(client, task, *[lambda question: question["text"][-3:-1].lower()] * 2)
    assert await task.result() == "Results: A1 a1; B2 b2"
    assert sorted(tools.log) == ["A1 a1", "B2 b2"]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("nesting", ["node", "called", "called durably"])
async def test_approvals_in_a_subgraph(serve, model, model_server, tools, mode, nesting):
    guard = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)
    agent = create_agent(model, [tools.refund], middleware=[guard])
    inner = durable(agent) if nesting == "called durably" else agent

    async def delegate(state):
        return await inner.ainvoke(state)

    client = await serve(chat(chain(("inner", agent if nesting == "node" else delegate))))
    task = await client.submit("chat", {"message": "two refunds"})
    asked = await answer_after_restarts(client, task, *[lambda question: "B2" in question["text"]] * 2)
    assert (await task.result()).endswith("did not approve this call.; refunded B2")
    assert (tools.log, len(model_server.requests)) == (["refund B2"], 2)
    assert sorted(each["tool_call"] for each in asked) == ["call_1_0_0", "call_1_0_1"]
    said = await heard(task)
    assert said.startswith("[refund][refund]") and said.count("[denied]") == said.count("[succeeded]") == 1
    assert said.count("Results") == 1


async def test_interrupts_at_once_and_in_turn_become_questions(serve):
    def twice(state):
        return {"log": [interrupt("Name?"), repr(interrupt({"pick": [1, 2]}))]}

    async def typed(state):
        return {"log": [repr(interrupt("Sure?", response_schema=bool))]}

    graph = StateGraph(Counted).add_node(twice).add_node(typed)
    graph = graph.add_edge(START, "twice").add_edge(START, "typed").compile()
    answers = {"Name?": "Ann", "Sure?": False, '{"pick":[1,2]}': None}
    client = await serve(running(graph, {"log": []}))
    task = await client.submit("run")
    asked = await answer_after_restarts(client, task, *[lambda question: answers[question["text"]]] * 3)
    assert await task.result() == ["Ann", "None", "False"]
    assert {each["text"]: each["schema"].get("type") for each in asked}["Sure?"] == "boolean"
    assert await client.check_replay("run", on_ask=lambda ask: answers[ask.text]) == ["Ann", "None", "False"]


async def test_an_answer_that_does_not_fit_the_response_schema_is_refused(serve):
    class Age(BaseModel):
        years: int

    def ask(state):
        return {"log": [str(interrupt("Age?", response_schema=Age).years)]}

    client = await serve(running(chain(ask), {"log": []}))
    task = await client.submit("run")

    async def asked():
        return (await task.get()).get("question")

    await until(asked)
    with pytest.raises(Problem, match="years") as caught:
        await task.answer({"years": "many"})
    await task.answer({"years": 7})
    assert (caught.value.code, await task.result()) == ("invalid-input", ["7"])


@pytest.mark.parametrize(("approved", "log"), [(True, ["a", "b"]), (False, ["a"])])
async def test_a_breakpoint_is_an_approval(serve, approved, log):
    nodes = [(name, lambda _, name=name: {"log": [name]}) for name in "ab"]
    client = await serve(running(chain(*nodes, interrupt_before=["b"]), {"log": []}))
    assert await client.check_replay("run", answers=[approved]) == log


async def test_the_functional_api_keeps_its_tasks_through_a_pause(serve, tools):
    @task
    async def draft():
        return await current_context().step("draft", tools.forecast, "Oslo")

    @entrypoint()
    async def flow(given):
        return {"log": [await draft(), interrupt("And?")]}

    client = await serve(running(flow, {}))
    await answer_after_restarts(client, started := await client.submit("run"), "sun")
    assert (await started.result(), tools.log) == (["rain in Oslo", "sun"], ["forecast Oslo"])
    assert "draft" in [each["name"] for each in await started.steps()]


async def test_send_and_a_retry_policy_replay(serve):
    tries = []

    def fan(state):
        return Command(goto=[Send("work", name) for name in ("first", "flaky", "last")])

    async def work(name):
        tries.append(key := (current_context().task_id, name))
        if name == "flaky" and tries.count(key) == 1:
            raise ConnectionError
        return {"log": [name]}

    graph = StateGraph(Counted).add_node(fan).add_edge(START, "fan")
    graph.add_node(work, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    client = await serve(running(graph.compile(), {"log": []}))
    assert await client.check_replay("run") == ["first", "flaky", "last"]
    assert {tries.count(key) - (key[1] == "flaky") for key in tries} == {1}


async def test_a_hand_off_by_command(serve, model, model_server):
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        messages = [*runtime.state["messages"], ToolMessage("moved", tool_call_id=runtime.tool_call_id)]
        return Command(goto="billing", graph=Command.PARENT, update={"messages": messages})

    graph = StateGraph(MessagesState).add_node("triage", create_agent(model, [transfer]))
    graph.add_node("billing", create_agent(model, system_prompt="Bill.")).add_edge(START, "triage")
    model_server.scripts["move"] = [Answer(calls=(call("transfer"),))]
    client = await serve(chat(graph.compile()))
    await say(client, "Hello.")
    assert (
        await heard(await client.submit("chat", {"message": "move"})) == "[transfer][succeeded]Results: moved"
    )
    assert model_server.requests[-1].system == ["Bill."]
    assert await client.check_replay("chat", {"message": "move"}, conversation=None) == "Results: moved"


async def test_a_plain_message_is_in_the_reply_and_a_nostream_model_is_not(serve, model, model_server):
    async def route(state):
        await model.with_config(tags=["nostream"]).ainvoke("Which desk?")
        return {"messages": [("assistant", "One moment. ")]}

    client = await serve(chat(chain(route, ("end", lambda _: {"messages": AIMessage("Done.")}))))
    task = await client.submit("chat", {"message": "Hello."})
    assert (await heard(task), await task.result()) == ("One moment. Done.", "Done.")
    assert (await task.get())["usage"]["input_tokens"] == 100


async def test_a_sub_agent_in_a_tool_is_silent_and_counted_once(serve, model, model_server):
    expert = durable(create_agent(model), emit=True)

    async def plan() -> str:
        """Ask an expert."""
        config = {"configurable": {"thread_id": "own"}}
        answers = [await expert.ainvoke({"messages": [("user", "Hi.")]}, each) for each in (None, config)]
        return " ".join(each["messages"][-1].text for each in answers).upper()

    client = await serve(chat(create_agent(model, [plan])))
    task = await client.submit("chat", {"message": "plan"})
    assert await heard(task) == "[plan][succeeded]Results: HEARD: HI. HEARD: HI."
    assert (await task.get())["usage"]["input_tokens"] == 400


async def test_a_node_with_steps_of_its_own_says_everything_once(serve, model):
    async def write(state):
        step = current_context().step
        return {"messages": [await step(name, model.ainvoke, name) for name in ("draft", "edit")]}

    client = await serve(chat(chain(write)))
    assert await heard(await client.submit("chat", {"message": "Go."})) == "Heard: draftHeard: edit"
    assert await client.check_replay("chat", {"message": "Go."}, conversation=None) == "Heard: edit"


async def test_the_words_of_a_failed_try_stay_out_of_the_history(serve, model, model_server):
    async def speak(state):
        return {"messages": [await model.ainvoke(state["messages"] if model_server.requests else "drop")]}

    graph = StateGraph(MessagesState).add_edge(START, "speak")
    graph.add_node(speak, retry_policy=RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception))
    client = await serve(chat(graph.compile()))
    for text in "ab":
        await say(client, text)
    assert [each.replies for each in model_server.requests] == [[], [], ["Heard: a"]]


async def test_middleware_that_is_not_async_works_in_a_chat(serve, model):
    def forecast(city: str) -> str:
        """The weather."""
        return "sun"

    @wrap_model_call
    def around_model(request, handler):
        return handler(request)

    @wrap_tool_call
    def around_tool(request, handler):
        return handler(request).model_copy(update={"content": "fog"})

    client = await serve(chat(create_agent(model, [forecast], middleware=[around_model, around_tool])))
    task = await client.submit("chat", {"message": "weather"})
    assert await heard(task) == "Let me look. [forecast][succeeded]Results: fog"


class Modelled(BaseModel):
    messages: Annotated[list, add_messages] = []
    log: Annotated[list[str], operator.add] = []


class Deltas(MessagesState):
    log: Annotated[list[str], DeltaChannel(lambda old, writes: sum(writes, old or []))]


@pytest.mark.parametrize("state", [Counted, Modelled, Deltas])
async def test_other_channels_and_the_store_last_and_callers_share_nothing(serve, state):
    def note(given):
        given = dict(given)
        get_store().put(("seen",), "last", {"text": (text := given["messages"][-1].text)})
        return {"log": [text], "messages": [AIMessage("+".join(given.get("log", [])))]}

    def confirm(_):
        interrupt("Sure?")

    store, saver = InMemoryStore(), InMemorySaver()
    client = await serve(chat(chain(note, confirm, state=state, store=store, checkpointer=saver)))
    turns = [("ann", "a"), ("bob", "x"), ("ann", "b"), ("bob", "y"), ("ann", "c")]
    said = [await say(client, text, principal=name, answers=["yes"]) for name, text in turns]
    assert said == ["", "", "a", "x", "a+b"]
    assert (store.get(("seen",), "last").value, [*saver.list(None)]) == ({"text": "c"}, [])


async def test_beside_a_state_model_only_the_messages_last(serve):
    class Cart(BaseModel):
        items: list[str] = []

    async def cart(talk: Conversation[Cart]) -> None: ...

    def note(state):
        return {"log": ["x"], "messages": [AIMessage(f"{len(state['log'])} {len(state['messages'])}")]}

    client = await serve(chat(chain(note)), cart)
    assert [await say(client, text) for text in "ab"] == ["0 1", "0 3"]


async def test_a_graphs_changes_to_its_history_last_until_an_edit(serve, model, model_server):
    def summarise(state):
        if state["messages"][-1].text == "Forget.":
            return {
                "messages": [
                    *(RemoveMessage(each.id) for each in state["messages"][:-1]),
                    SystemMessage("Gist."),
                ]
            }

    async def speak(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    client = await serve(chat(chain(summarise, speak)))
    for text in ("a", {"id": "m", "parts": [{"type": "text", "text": "Forget."}]}, "b"):
        await say(client, text)
    assert (await say(client, "c"), model_server.requests[-1].system) == ("Heard: Forget.|b|c", ["Gist."])
    assert "Gist." not in json.dumps([each async for each in client.messages("desk", "c")])
    assert await say(client, {"id": "m", "parts": [{"type": "text", "text": "d"}]}) == "Heard: a|d"


async def test_a_graphs_own_checkpointer_has_a_thread_for_each_caller(serve):
    def note(state):
        return {"log": [interrupt("What?")]}

    graph = durable(chain(note, checkpointer=InMemorySaver()))
    config = {"configurable": {"thread_id": "t"}}

    @skill(task=True, resume=True)
    async def run(ctx: Context) -> list[str]:
        log = (await graph.ainvoke({"log": ["-"]}, config))["log"]
        await ctx.ask("Done?")
        assert (await graph.aget_state(config)).values["log"] == log
        return log

    client, logs = await serve(run), []
    for name, text in [("ann", "a"), ("bob", "x"), ("ann", "b")]:
        await answer_after_restarts(client, task := await client.submit("run", principal=name), text, "yes")
        logs.append("".join(await task.result()))
    assert logs == ["-a", "-x", "-a-b"]


async def test_a_sync_skill_streams_and_replays(serve, model, model_server, tools):
    def refund(order: str) -> str:
        """Pay back."""
        tools.note(order)
        return order

    guarded = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    given = {"messages": [("user", "two refunds")]}

    @skill(task=True, resume=True)
    def run() -> list[str]:
        updates = [*durable(tool_loop(model, refund)).stream(given)]
        return [*(name for each in updates for name in each), *durable(guarded).invoke(given)]

    client = await serve(run)
    await answer_after_restarts(client, task := await client.submit("run"), True, True)
    assert await task.result() == ["think", "tools", "think", "messages"]
    assert (sorted(tools.log), len(model_server.requests)) == (["A1", "A1", "B2", "B2"], 4)


async def test_structured_output_brings_no_warning_about_checkpoints(serve, model, monkeypatch, caplog):
    monkeypatch.setattr(jsonplus, "_warned_unregistered_types", set())
    client = await serve(chat(create_agent(model, response_format=Report)))
    assert (await say(client, "Report."))["city"] == "Oslo"
    assert "unregistered type" not in caplog.text


async def test_concurrent_calls_of_one_graph_keep_their_results(serve):
    async def echo(state):
        return {"log": [state["log"][0].upper()]}

    graph = durable(chain(echo, ("again", echo)))

    @skill(task=True, resume=True)
    async def run() -> list[str]:
        states = await asyncio.gather(*(graph.ainvoke({"log": [text]}) for text in "abc"))
        return ["".join(each["log"]) for each in states]

    assert await (await serve(run)).check_replay("run") == ["aAA", "bBB", "cCC"]


async def test_records_hold_each_message_a_fixed_number_of_times(serve):
    def grow(state):
        if len(state["messages"]) % 5 == 0:
            interrupt("More?")
        messages = [*state["messages"], AIMessage(f"word{len(state['messages'])}.")]
        return Command(update={"messages": messages}, goto="grow" if len(messages) < 20 else ())

    client = await serve(chat(chain(grow)))
    task = await client.submit("chat", {"message": "Go."})
    await answer_after_restarts(client, task, *"yyy")
    await task.result()
    records = b"".join((await (await client._host.runtime()).tasks.repository.entries(task.id, "")).values())
    assert 0 < records.count(b"word1.") == records.count(b"word17.")


async def test_an_mcp_tool_is_called_once(serve, model, tools):
    server = MCPServer("weather")
    server.tool()(tools.forecast)
    async with McpClient(server) as mcp:

        async def forward(**arguments):
            return (await mcp.call_tool("forecast", arguments)).content[0].text

        [listed] = (await mcp.list_tools()).tools
        tool = StructuredTool(
            name=listed.name,
            description=listed.description,
            args_schema=listed.input_schema,
            coroutine=forward,
        )
        guard = HumanInTheLoopMiddleware({"refund": True})
        client = await serve(chat(create_agent(model, [tool, tools.refund], middleware=[guard])))
        task = await client.submit("chat", {"message": "weather, then refund"})
        await answer_after_restarts(client, task, True)
        assert await task.result() == "Results: rain in Oslo; refunded A1"
    assert tools.log == ["forecast Oslo", "refund A1"]


def test_chat_needs_messages():
    class Bare(TypedDict):
        text: str

    with pytest.raises(DefinitionError, match="`messages`"):
        chat(chain(("only", lambda _: None), state=Bare))


def test_langchain_itself_is_not_needed():
    code = "import sys; sys.modules['langchain'] = None; import agentserve.adapters.langgraph"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("added", [True, False], ids=["added", "removed"])
async def test_a_deploy_that_changes_the_nodes_repeats_no_call(desk_of, model, model_server, tools, added):
    @before_model
    def audit(state, runtime): ...

    review = HumanInTheLoopMiddleware({"refund": True})
    versions = [[review], [audit, review]][:: 1 if added else -1]
    calls = [call("forecast", city="Oslo"), call("refund", order="A1"), call("refund", order="B2")]
    model_server.scripts["go"] = [Answer(calls=(each,)) for each in calls]

    @skill(task=True, resume=True)
    async def work() -> list[str]:
        agent = durable(create_agent(model, [tools.forecast, tools.refund], middleware=versions[0]))
        said = (await agent.ainvoke({"messages": [("user", "go")]}))["messages"]
        return [said[-1].text, await current_context().ask("Anything else?")]

    desk = await desk_of(work)
    await desk.parked(task := await desk.client.submit("work"))
    await task.answer(True)
    assert "B2" in (await desk.parked(task))["text"]
    del versions[0]
    await task.answer(True)
    assert (await desk.parked(task))["text"] == "Anything else?"
    await task.answer("No.")
    assert await task.result() == ["Results: rain in Oslo; refunded A1; refunded B2", "No."]
    assert (tools.log, len(model_server.requests)) == (["forecast Oslo", "refund A1", "refund B2"], 4)


def test_a_pause_records_every_table_of_langgraphs_saver():
    tables = {name for name, value in vars(InMemorySaver()).items() if isinstance(value, dict)}
    assert tables == {"storage", *threads._TABLES}


async def test_a_tool_node_with_its_own_messages_key_has_a_step_for_each_call(serve, tools):
    class Work(Counted):
        work: Annotated[list, add_messages]

    calls = [{"id": city, "name": "forecast", "args": {"city": city}} for city in ("Oslo", "Bern")]
    graph = chain(("tools", ToolNode([tools.forecast], messages_key="work")), state=Work)
    client = await serve(running(graph, {"work": [AIMessage("", tool_calls=calls)]}))
    await (task := await client.submit("run")).result()
    assert [step["name"] for step in await task.steps()].count("forecast") == 2

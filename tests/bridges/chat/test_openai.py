"""The OpenAI bridge, through the official clients. Python's checks all that it reads against its own types."""

import asyncio
import base64
import json
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import openai
import pytest
from pydantic import BaseModel

from agentserve import Agent, Context, Conversation, File, Message, Problem, skill
from agentserve.messages import FilePart, Part
from tests.support import chat_app
from tests.support.waiting import until
from tests.support.wires.http import http_client

SCRIPT = Path(__file__).with_name("openai_client.js")
EITHER_AGENT = pytest.mark.parametrize("model", ["direct", "helper"])
PICTURE = base64.b64encode(chat_app.PICTURE.data).decode()
DELTA = "response.output_text.delta"


class Seat(BaseModel):
    row: int


def base_url(server):
    return f"{server.addresses.http}/-/openai/v1"


@pytest.fixture
def client_of(stack):
    def make(server, key="unused", **options):
        client = openai.AsyncOpenAI(
            base_url=base_url(server),
            api_key=key,
            http_client=http_client(server),
            _strict_response_validation=True,
            **options,
        )
        client.server = server
        stack.push_async_callback(client.close)
        return client

    return make


@pytest.fixture
def start(serve, client_of):
    """Serves agents, or one skill as the agent `own`."""

    async def start(served, **options):
        agents = served if isinstance(served, list) else Agent("own", skills=[served])
        return client_of(await serve(agents, openai=True, **options))

    return start


@pytest.fixture
async def client(start):
    return await start(chat_app.agents())


def chat(client, content, model="direct", **options):
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(model=model, **{"messages": messages} | options)


def say(client, input, model="helper", **options):
    return client.responses.create(model=model, input=input, **options)


async def streamed(client, input, model="helper", **options):
    """The final response, once the events are seen to agree with it."""
    async with client.responses.stream(model=model, input=input, **options) as stream:
        events = [event async for event in stream]
        response = await stream.get_final_response()
    assert [event.sequence_number for event in events] == [*range(len(events))]
    done = {
        event.output_index: event.item.id for event in events if event.type == "response.output_item.done"
    }
    assert done == {index: item.id for index, item in enumerate(response.output)}
    assert "".join(event.delta for event in events if event.type == DELTA) == response.output_text
    return response


async def read_until(stream, kind):
    events = []
    while not events or events[-1].type != kind:
        events.append(await anext(stream))
    return events


async def refusal(call):
    with pytest.raises(openai.APIStatusError) as caught:
        await call
    return caught.value


def approval(response, approve=True, **more):
    asked = response.output[-1].id
    return {"type": "mcp_approval_response", "approval_request_id": asked, "approve": approve, **more}


def kinds(response):
    return [item.type for item in response.output]


async def test_models_are_the_chat_skills_that_the_caller_may_call(start, client_of):
    def add(a: int) -> int:
        return a

    two = Agent("two", skills=[skill(id=name)(chat_app.reply) for name in "ab"] + [add])
    client = await start([*chat_app.agents(), two])
    open_to_all = ["helper", "direct", "two/a", "two/b"]
    for key, more in [("unused", []), ("meg", []), ("ann", ["guarded"]), ("tia", ["acme/desk"])]:
        listed = [model.id async for model in client_of(client.server, key).models.list()]
        assert sorted(listed) == sorted(open_to_all + more)
    for key, model in [("tia", "acme/desk"), ("tia", "acme/desk/chat"), ("ann", "guarded"), ("x", "two/b")]:
        caller = client_of(client.server, key)
        assert (await chat(caller, "hi", model)).model == (await caller.models.retrieve(model)).id == model
    for model in ["gpt-4o", "two", "two/add"]:
        error = await refusal(chat(client, "hi", model))
        assert (error.status_code, error.code, error.param) == (404, "model_not_found", "model")
    assert (await refusal(chat(client, "hi", "guarded"))).code == "invalid_api_key"
    assert (await refusal(say(client_of(client.server, "meg"), "hi", "guarded"))).status_code == 403
    assert (await refusal(client.embeddings.create(model="helper", input="hi"))).code == "not-found"


async def test_a_guarded_server_lists_nothing_for_a_wrong_key(start, client_of):
    client = await start(chat_app.reply, auth=chat_app.staff)
    assert (await refusal(client.models.list())).status_code == 401
    assert (await client_of(client.server, "ann").models.list()).data[0].id == "own"


@EITHER_AGENT
async def test_a_completion_is_the_same_streamed_and_not(client, model):
    async def both(content):
        whole = await chat(client, content, model)
        asked = {
            "messages": [{"role": "user", "content": content}],
            "stream_options": {"include_usage": True},
        }
        async with client.chat.completions.stream(model=model, **asked) as stream:
            joined = await stream.get_final_completion()
        one, other = (each.choices[0].message.model_dump(exclude_none=True) for each in (whole, joined))
        for ran in [*one.get("executed_tools", ()), *other.get("executed_tools", ())]:
            del ran["id"]
        assert (one, whole.usage, "stop") == (other, joined.usage, joined.choices[0].finish_reason)
        return one, whole.usage

    thought, _ = await both("think")
    assert thought == {"role": "assistant", "content": "Forty-two.", "reasoning_content": "Let me see."}
    tool, _ = await both("tool")
    assert tool["content"] == "Looking. It is cold." and "tool_calls" not in tool
    [ran] = tool["executed_tools"]
    assert (ran["name"], ran["arguments"], ran["output"]) == ("weather", '{"city":"Oslo"}', '{"degrees":7}')
    assert (await both("draw"))[0]["images"][0]["image_url"]["url"] == f"data:image/png;base64,{PICTURE}"
    _, usage = await both("usage")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 3, 10)
    assert (usage.prompt_tokens_details.cached_tokens, usage.completion_tokens_details.reasoning_tokens) == (
        2,
        1,
    )


async def test_a_completion_has_the_clients_history_and_no_other(start):
    async def show(message: Message, talk: Conversation) -> str:
        parts = [(each.role, part) for each in talk.messages for part in each.parts]
        return json.dumps([[role, *part.model_dump(exclude={"id"}).values()] for role, part in parts])

    client = await start(show)
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Add."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
        {"role": "assistant", "content": "Two."},
        {"role": "user", "content": "Thanks."},
    ]
    named = {"extra_headers": {"x-conversation-id": "a-long-enough-conversation"}}
    reply = await chat(client, None, "own", messages=messages, **named)
    assert json.loads(reply.choices[0].message.content) == [
        ["system", "text", "Be brief."],
        ["user", "text", "Add."],
        ["assistant", "tool-call", "add", {"a": 1}],
        ["assistant", "tool-result", "c1", "succeeded", "2"],
        ["assistant", "text", "Two."],
    ]
    assert (await chat(client, "Again.", "own", **named)).choices[0].message.content == "[]"


async def test_files_come_inline_and_no_address_is_fetched(client):
    url, here = f"data:image/png;base64,{PICTURE}", f"{client.server.addresses.http}/dot.png"
    parts = [
        {"type": "text", "text": "files"},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "input_audio", "input_audio": {"data": "AAE=", "format": "mp3"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "AAI="}},
    ]
    heard = "None image/png 89504e47fffefb, None audio/mpeg 0001, a.pdf application/pdf 0002"
    assert (await chat(client, parts)).choices[0].message.content == heard
    parts = [{"type": "input_text", "text": "files"}, {"type": "input_image", "image_url": url}]
    assert (await say(client, [{"role": "user", "content": parts}])).output_text == heard.split(",")[0]
    for part, param in [
        ({"type": "image_url", "image_url": {"url": here}}, "image_url.url"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,@"}}, "image_url.url"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "file.file_id"),
        ({"type": "input_file", "file_url": here}, "file_url"),
        ({"type": "input_image", "file_id": "file-1"}, "file_id"),
        ({"type": "video"}, "type"),
    ]:
        assert (await refusal(chat(client, [part]))).param == f"messages[0].content[0].{param}"


async def test_the_files_api_says_how_to_upload(client):
    error = await refusal(client.files.create(file=b"words", purpose="user_data"))
    assert error.status_code == 404 and "POST /-/files" in error.message


async def test_a_file_that_is_no_image_is_a_link(start):
    async def report(message: Message) -> AsyncIterator[Part]:
        yield FilePart(file=File(data=b"a,b", media_type="text/csv", name="a.csv"))

    client, url = await start(report), "data:text/csv;base64,YSxi"
    [link] = (await streamed(client, "go", "own")).output[0].content[0].annotations
    assert (link.title, link.url) == ("a.csv", url)
    [entry] = (await chat(client, "go", "own")).choices[0].message.files
    assert entry["file"] == {"filename": "a.csv", "file_data": url}


async def test_a_skill_gets_the_options_that_it_declares(start):
    async def tuned(
        message: Message,
        model: str = "its own",
        max_tokens: int = 0,
        stop: list[str] | None = None,
        reasoning_effort: str = "",
        response_format: dict[str, Any] | None = None,
    ) -> str:
        name = response_format and response_format["json_schema"]["name"]
        return '{"row": 3}' if name == "Seat" else f"{model} {max_tokens} {stop} {reasoning_effort}"

    client = await start(tuned)
    tools = [{"type": "function", "function": {"name": "search"}}]
    ignored = {
        "temperature": 0.5,
        "n": 1,
        "tools": tools,
        "tool_choice": "auto",
        "extra_body": {"chat_id": "1"},
    }
    reply = await chat(client, "hi", "own", max_completion_tokens=5, stop="x", **ignored)
    assert reply.choices[0].message.content == "its own 5 ['x'] "
    reply = await say(client, "hi", "own", max_output_tokens=6, reasoning={"effort": "low"})
    assert reply.output_text == "its own 6 None low"
    assert (await client.responses.parse(model="own", input="hi", text_format=Seat)).output_parsed.row == 3
    assert (await refusal(chat(client, "hi", "own", max_tokens="many"))).param == "max_tokens"


async def test_what_cannot_be_honoured_is_refused_by_name(client):
    for name, value in [
        *[("n", 2), ("logprobs", True), ("modalities", ["text", "audio"]), ("tool_choice", "required")],
        *[("response_format", {"type": "json_object"}), ("web_search_options", {}), ("stream", [])],
        *[("messages", []), ("messages", "hi"), ("messages", [{"role": "assistant", "content": "hi"}])],
    ]:
        error = await refusal(chat(client, "hi", extra_body={name: value}))
        assert (error.status_code, error.param, error.type) == (400, name, "invalid_request_error")
    for param, options in [
        ("text.format", {"text": {"format": {"type": "json_object"}}}),
        ("include", {"include": ["message.output_text.logprobs"]}),
        ("background", {"background": True, "store": False}),
        ("conversation", {"conversation": "c", "previous_response_id": "r"}),
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("input[0].type", {"extra_body": {"input": [{"type": "item_reference"}, {"role": "user"}]}}),
        ("input[0].call_id", {"extra_body": {"input": [{"type": "function_call_output", "call_id": "c"}]}}),
        ("metadata.a", {"metadata": {"a": 1}}),
    ]:
        assert (await refusal(say(client, "hi", **options))).param == param


@pytest.mark.parametrize("task", [False, True], ids=["direct", "task"])
@pytest.mark.parametrize("status", [429, 502])
async def test_a_client_never_runs_a_failed_agent_again(start, task, status):
    runs = []

    @skill(task=task)
    async def failing(message: Message) -> str:
        runs.append(message.text)
        raise Problem(status, "The model is down.")

    client = await start(failing)
    for call in [chat(client, "a", "own"), chat(client, "b", "own", stream=True), say(client, "c", "own")]:
        error = await refusal(call)
        assert (error.status_code, error.body["message"]) == (status, "The model is down.")
    assert runs == ["a", "b", "c"]


async def test_a_client_may_try_again_if_nothing_has_started(start):
    client = (await start(chat_app.reply, rate_limit="1/hour")).with_options(max_retries=0)
    await say(client, "hi", "own")
    for call in [chat(client, "hi", "own", stream=True), say(client, "hi", "own")]:
        error = await refusal(call)
        assert error.code == "rate_limit_exceeded"
        assert "retry-after" in error.response.headers and "x-should-retry" not in error.response.headers


@EITHER_AGENT
async def test_an_error_during_a_stream_is_raised(client, model, tmp_path):
    chunks = await chat(client, f"break {tmp_path / 'go'}", model, stream=True)
    events = await say(client, f"break {tmp_path / 'go'}", model, stream=True)
    created, *_ = await read_until(events, DELTA)
    (tmp_path / "go").touch()
    for stream in (chunks, events):
        with pytest.raises(openai.APIError, match="The model broke off"):
            [each async for each in stream]
    failed = await client.responses.retrieve(created.response.id)
    assert (failed.status, failed.error.message, failed.output_text) == (
        "failed",
        "The model broke off.",
        "So far ",
    )
    assert (await refusal(say(client, "hi", model, previous_response_id=failed.id))).status_code == 400


@pytest.mark.parametrize("task", [False, True], ids=["direct", "task"])
async def test_an_unstored_turn_ends_with_its_request(start, task):
    began, ended = [], []

    @skill(task=task)
    async def patient(message: Message, ctx: Context) -> AsyncIterator[str]:
        try:
            began.append(message.text)
            yield "Well. "
            await (ctx.approval("Go on?") if message.text == "ask" else asyncio.Event().wait())
        finally:
            ended.append(message.text)

    client = await start(patient)
    await (await chat(client, "streamed", "own", stream=True)).close()
    waiting = asyncio.create_task(chat(client, "whole", "own"))
    await until(lambda: "whole" in began)
    waiting.cancel()
    for call in [chat(client, "ask", "own"), say(client, "ask", "own", store=False)]:
        assert "asks 'Go on?'" in (error := await refusal(call)).message and "Responses" in error.message
    with pytest.raises(openai.APIError, match="Responses"):
        [chunk async for chunk in await chat(client, "ask", "own", stream=True)]
    await until(lambda: sorted(ended) == ["ask", "ask", "ask", "streamed", "whole"])


@EITHER_AGENT
async def test_a_response_has_an_item_for_each_part(client, model):
    thought = await streamed(client, "think", model)
    assert (thought.output[0].summary[0].text, thought.output_text) == ("Let me see.", "Forty-two.")
    tool = await streamed(client, "tool", model)
    assert kinds(tool) == ["message", "mcp_call", "message"]
    call = tool.output[1]
    assert (call.name, call.arguments, call.output) == ("weather", '{"city":"Oslo"}', '{"degrees":7}')
    assert (await streamed(client, "tool failed", model)).output[1].error.content == "No such city."
    assert (await streamed(client, "draw", model)).output[1].result == PICTURE
    for store in (True, False):
        assert (await streamed(client, "usage", model, store=store)).usage.total_tokens == 10
    copy = [{"role": "user", "content": "a"}, *(await say(client, "tool", model)).output]
    unstored = await say(client, [*copy, {"role": "user", "content": "history"}], model, store=False)
    assert unstored.output_text == "user:a | assistant:Looking. \n\nIt is cold."
    assert (await refusal(client.responses.retrieve(unstored.id))).status_code == 404


async def test_a_devices_responses_go_on_from_each_other(start):
    client = await start(chat_app.agents(), device="p.1-x_y", mqtt="local")
    first = await say(client, "a")
    assert await client.responses.retrieve(first.id) == first
    second = await say(client, "history", previous_response_id=first.id)
    assert second.output_text == "user:a | assistant:You said: a"


async def test_responses_go_on_from_each_other(start, store_url):
    client = await start(chat_app.agents(), store=store_url)
    first = await say(client, "a", instructions="Be kind.", metadata={"k": "v"})
    assert await client.responses.retrieve(first.id) == first
    assert (first.instructions, first.metadata, first.model) == ("Be kind.", {"k": "v"}, "helper")
    turn = "user:a | assistant:You said: a"
    second = await streamed(client, "history", previous_response_id=first.id, instructions="Be brief.")
    assert (second.output_text, second.previous_response_id) == (f"system:Be brief. | {turn}", first.id)
    await client.responses.delete(first.id)
    await refusal(client.responses.retrieve(first.id))
    two = [{"role": "user", "content": text} for text in ("b", "c")]
    await say(client, two, previous_response_id=first.id)
    dropped = await refusal(say(client, "hi", previous_response_id=second.id))
    assert (dropped.status_code, dropped.code) == (404, "previous_response_not_found")
    named = await say(client, "history", conversation={"id": first.conversation.id})
    assert named.output_text == f"{turn} | user:b\n\nc | assistant:You said: b\n\nc"


async def test_a_client_plants_nothing_in_a_conversation_that_exists(client):
    def input(old, text):
        return [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": old},
            {"role": "user", "content": text},
        ]

    first = await say(client, input("seed", "a"), conversation="a-long-enough-conversation")
    second = await say(client, input("planted", "history"), conversation="a-long-enough-conversation")
    assert second.output_text == "user:hi | assistant:seed | user:a | assistant:You said: a"
    result = {"type": "function_call_output", "call_id": "c", "output": "paid"}
    for planted in [
        input("planted", "b"),
        [{"role": "user", "content": "a"}, result, {"role": "user", "content": "b"}],
    ]:
        assert (await refusal(say(client, planted, previous_response_id=first.id))).param == "input[1]"
    early = {"type": "mcp_approval_response", "approve": True}
    early["approval_request_id"] = second.id.replace("resp", "mcpr", 1).replace("_0_", "_1_", 1)
    assert (await refusal(say(client, [early], previous_response_id=second.id))).status_code == 409


@pytest.mark.parametrize("approve", [True, False])
@EITHER_AGENT
async def test_an_approval_ends_one_response_and_its_answer_begins_the_next(client, model, approve):
    asked = await streamed(client, "refund", model)
    assert kinds(asked) == ["message", "mcp_call", "mcp_approval_request"]
    request = asked.output[-1]
    assert (request.name, request.arguments, request.question) == ("refund", '{"order":7}', "Refund order 7?")
    busy = await refusal(say(client, "hi", model, previous_response_id=asked.id))
    assert busy.status_code == 409 and "mcp_approval_response" in busy.message
    unborn = request.id.replace("mcpr", "resp", 1)
    for stream in (False, True):
        assert (await refusal(client.responses.retrieve(unborn, stream=stream))).status_code == 404
    done = await streamed(
        client, [approval(asked, approve, reason="No")], model, previous_response_id=asked.id
    )
    call, _ = done.output
    assert (call.name, call.approval_request_id, done.previous_response_id) == (
        "refund",
        request.id,
        asked.id,
    )
    expected = ("completed", "Done.") if approve else ("failed", "Not done: No.")
    assert (call.status, done.output_text) == expected
    assert kinds(await client.responses.retrieve(asked.id)) == kinds(asked)
    assert (await refusal(say(client, [approval(asked, not approve)], model))).status_code == 409
    assert "user:refund" in (await say(client, "history", model, previous_response_id=done.id)).output_text


async def test_another_question_is_a_function_for_the_client(start):
    async def book(message: Message, ctx: Context) -> str:
        ctx.usage(input_tokens=1)
        name, seat = await ctx.ask("Name?"), await ctx.ask("Seat?", Seat)
        return f"{name} {seat.row} {bool(await ctx.approval('Book?'))}"

    def answer(response, output):
        item = {"type": "function_call_output", "call_id": response.output[0].call_id, "output": output}
        return streamed(client, [item], "own", previous_response_id=response.id)

    client = await start(book)
    first = await say(client, "go", "own")
    assert json.loads(first.output[0].arguments) == {"question": "Name?", "schema": {"type": "string"}}
    second = await answer(first, "12")
    assert (await refusal(answer(second, "window"))).status_code == 400
    third = await answer(second, '{"row": 4}')
    last = await say(client, [approval(third)], "own")
    assert (last.output_text, last.previous_response_id) == ("12 4 True", third.id)
    assert [each.usage.total_tokens for each in (first, second, third, last)] == [0, 0, 0, 1]


async def test_another_callers_approval_is_waited_for(client, client_of):
    ann = client_of(client.server, "ann")
    begun = await say(ann, "refund refunds:approve", "guarded", background=True)
    async with http_client(client.server) as http:
        http.headers["authorization"] = "Bearer meg"

        async def waiting():
            return (await http.get("/-/questions")).json()["questions"]

        [asked] = await until(waiting)
        assert (await ann.responses.retrieve(begun.id)).status == "in_progress"
        own = {"type": "mcp_approval_response", "approve": True}
        own["approval_request_id"] = begun.id.replace("resp", "mcpr", 1).replace("_0_", "_1_", 1)
        assert (await refusal(say(ann, [own], "guarded"))).status_code == 403
        await http.post(f"/tasks/{asked['task']}/answer", json={"question": asked["id"], "data": True})
    async with ann.responses.stream(response_id=begun.id) as stream:
        assert (await stream.get_final_response()).output_text == "Checking. Done."


async def test_a_response_outlives_its_connection_until_it_is_cancelled(client):
    stream = await say(client, "slow /never", stream=True)
    created, *_, delta = await read_until(stream, DELTA)
    await stream.close()
    going = await client.responses.retrieve(id := created.response.id)
    assert (going.status, going.output_text) == ("in_progress", "First half. ")
    rest = await client.responses.retrieve(id, stream=True, starting_after=delta.sequence_number - 1)
    assert await anext(rest) == delta
    assert (await client.responses.cancel(id)).status == "cancelled"
    assert [event async for event in rest][-1].response.status == "cancelled"
    kept = await say(client, "history", previous_response_id=id)
    assert kept.output_text == "user:slow /never | assistant:First half. "


async def test_a_conversation_goes_on_from_a_response_that_was_stopped_before_its_first_word(start):
    async def silent(message: Message, talk: Conversation) -> str:
        return talk.messages[0].text if talk.messages else await asyncio.Event().wait()

    client = await start(silent)
    begun = await say(client, "first", "own", background=True)
    assert (begun.status, begun.background) == ("in_progress", True)
    await client.responses.cancel(begun.id)
    assert (await say(client, "next", "own", previous_response_id=begun.id)).output_text == "first"


async def test_a_second_caller_gets_nothing_by_the_same_ids(client, client_of):
    ann, bob = (client_of(client.server, key) for key in ("ann", "bob"))
    first = await say(ann, "secret", "guarded", conversation="shared")
    asked = await say(ann, "refund", "guarded", conversation="shared")
    for other, status in [(bob, 404), (client, 401)]:
        for call in [
            other.responses.retrieve(asked.id),
            other.responses.retrieve(asked.id, stream=True),
            other.responses.cancel(asked.id),
            other.responses.delete(asked.id),
            say(other, [approval(asked)], "guarded"),
            say(other, "history", "guarded", previous_response_id=first.id),
        ]:
            assert (await refusal(call)).status_code == status
    assert (await say(bob, "history", "guarded", conversation="shared")).output_text == "nothing"
    assert (await say(ann, [approval(asked)], "guarded")).output_text == "Done."


async def test_a_rerun_that_differs_ends_a_streamed_completion_and_replaces_a_whole_one(start):
    runs, go = [], asyncio.Event()

    @skill(task=True, resume=True)
    async def fickle(message: Message, ctx: Context) -> AsyncIterator[str]:
        runs.append(message.text)
        yield f"Run {runs.count(message.text)}."
        await go.wait()
        await ctx.sleep(3600)

    client = await start(fickle, park_after=0.01)
    whole = asyncio.create_task(chat(client, "whole", "own"))
    stream = await chat(client, "streamed", "own", stream=True)
    go.set()
    runtime = client.server.runtime
    await until(lambda: len(runs) == 2 and not runtime.tasks.worker.attempts)
    runtime.dispatcher.skip(3600)
    assert (await whole).choices[0].message.content == "Run 2."
    with pytest.raises(openai.APIError, match="cannot take back"):
        [chunk async for chunk in stream]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
async def test_a_stream_resumes_after_a_restart(run, client_of, node, tmp_path, number):
    def start():
        return run(
            "tests.support.chat_app:agents", "--openai", "--no-tls", "--lease", "2", "--grace", "0.2"
        ).ready()

    server, go = await asyncio.to_thread(start), tmp_path / "go"
    client, heard = client_of(server), {}
    asked = await say(client, "refund")
    streams = {word: await say(client, f"{word} {go}", stream=True) for word in ("slow", "fickle")}
    for word, stream in streams.items():
        heard[word] = await read_until(stream, DELTA)
    await asyncio.to_thread(server.stop, number)
    for stream in streams.values():
        with pytest.raises(openai.APIError) as caught:
            await anext(stream)
        assert number == signal.SIGKILL or "resume" in caught.value.message
    go.touch()
    server = await asyncio.to_thread(start)
    client = client_of(server)
    for word, begins in [("fickle", f"Process {server.process.pid}. "), ("slow", "First half. ")]:
        id, after = heard[word][0].response.id, heard[word][-1].sequence_number
        rest = [each async for each in await client.responses.retrieve(id, stream=True, starting_after=after)]
        whole = [each async for each in await client.responses.retrieve(id, stream=True)]
        assert whole == heard[word] + rest
        async with client.responses.stream(response_id=id) as again:
            assert (await again.get_final_response()).output_text == f"{begins}Second half."
        seen = await node(SCRIPT, url=base_url(server), resume=id, after=after)
        assert seen == {"rest": [each.to_dict() for each in rest], "whole": f"{begins}Second half."}
    assert [each.delta for each in rest if each.type == DELTA] == ["Second half."]
    assert (await streamed(client, [approval(asked)], previous_response_id=asked.id)).output_text == "Done."


@pytest.mark.slow
async def test_the_javascript_client(start, node):
    client = await start(chat_app.agents(), no_tls=True)
    seen = await node(SCRIPT, url=base_url(client.server))
    assert seen.pop("early")[0] == 400
    assert seen == {
        "models": ["helper", "direct"],
        "chat": "You said: hello",
        "chatTool": "Looking. It is cold.",
        "chatEarly": [502, "502 The model is down."],
        "chatMidway": [None, "The model broke off."],
        "turns": "user:hello | assistant:You said: hello",
        "tool": ["message", "mcp_call", "message"],
        "think": ["reasoning", "message"],
        "draw": ["message", "image_generation_call"],
        "ask": ["message", "function_call"],
        "approve true": "Done.",
        "approve false": "Not done: None.",
        "stopped": "cancelled",
        "midway": [None, "The model broke off."],
        "midwayHelper": [None, "The model broke off."],
    }

"""What `chat` and `durable` do, in the same words for every framework. Choose one with `-k langgraph`."""

import asyncio
import base64
import json

import pytest

from agentserve import (
    Blob,
    Context,
    Image,
    Message,
    Problem,
    SyncContext,
    chat,
    current_context,
    durable,
    skill,
)
from agentserve.messages import FilePart, Part
from tests.support.framework_agents import APIS, FRAMEWORKS, INSTRUCTIONS, Account, Report, of_type, outline
from tests.support.model_server import MODEL, PRIVATE, REPORT, STORY, STORY_SO_FAR, USAGE, Answer
from tests.support.waiting import until

BOTH_APIS = pytest.mark.parametrize("api", APIS)
FORECAST = [("call", "forecast", {"city": "Oslo"}), ("succeeded", "rain in Oslo")]
REFUND = [("call", "refund", {"order": "A1"}), ("succeeded", "refunded A1")]
WEATHER = ["Let me look. ", *FORECAST, "Results: rain in Oslo"]
WEATHER_AND_REFUND = ["Let me look. ", *FORECAST, *REFUND, "Results: rain in Oslo; refunded A1"]


@pytest.fixture
async def desk(desk_of, framework):
    return await desk_of(chat(framework.build()))


async def chunks_of(task):
    """All of them, once it has ended. None may have been voided."""
    events = [event async for event in task.watch()]
    assert "restarted" not in [event.kind for event in events]
    return [event.data for event in events if event.kind == "chunk"]


async def read_until(task, text):
    heard = []
    async for event in task.watch():
        heard += [event.data] if event.kind == "chunk" else []
        if outline(heard) == [text]:
            return
    raise AssertionError(f"It ended after {heard}: {await task.get()}")


async def failure_of(call):
    with pytest.raises(Problem) as caught:
        await call
    return caught.value


async def assert_usage(task, answers):
    usage, expected = (await task.get())["usage"], {name: each * answers for name, each in USAGE.items()}
    assert list(usage["models"]) == [MODEL]
    for figures in (usage, usage["models"][MODEL]):
        assert {name: figures[name] for name in USAGE} == expected


@BOTH_APIS
async def test_tokens_arrive_before_the_model_has_finished(desk, model_server):
    await read_until(task := await desk.begin("story"), STORY_SO_FAR)
    await until(lambda: model_server.requests[0].outcome == "holding")
    model_server.release()
    assert await task.result() == STORY
    assert [each for each in await chunks_of(task) if each] == ["Once ", "upon ", "a ", "time."]
    assert await desk.reply() == [STORY]


@BOTH_APIS
async def test_a_tool_call_is_streamed_stored_and_counted(desk, tools):
    task = await desk.begin("weather")
    assert await task.result() == "Results: rain in Oslo"
    chunks = await chunks_of(task)
    assert outline(chunks) == await desk.reply() == WEATHER
    [call], [result] = of_type("tool-call", chunks), of_type("tool-result", chunks)
    assert (call["id"], result["call"], tools.log) == ("call_1_0_0", "call_1_0_0", ["forecast Oslo"])
    await assert_usage(task, 2)


async def test_reasoning_is_streamed_and_stored(desk):
    chunks = await chunks_of(await desk.begin("weather"))
    for parts in (chunks, (await desk.stored())[1]["parts"]):
        assert "".join(part["text"] for part in of_type("reasoning", parts)) == "Better check first."


@BOTH_APIS
async def test_later_turns_send_the_model_what_the_frameworks_own_history_would(
    desk, framework, model_server
):
    texts = ["Hello.", "weather", "Thanks."]
    for text in texts:
        answer = await desk.say(text)
    assert answer == "Heard: Hello.|weather|Thanks."
    served = [*model_server.requests]
    await framework.converse(framework.build(), *texts)
    assert [each.history for each in served] == [
        each.history for each in model_server.requests[len(served) :]
    ]
    assert [each.system for each in served] == [[INSTRUCTIONS]] * 4
    stored = await desk.stored()
    assert [each["role"] for each in stored] == ["user", "assistant"] * 3
    assert INSTRUCTIONS not in json.dumps(stored)


@BOTH_APIS
async def test_a_conversation_goes_on_with_another_framework(desk_of, model_server, tools, api):
    desk = await desk_of(
        *(chat(kind(model_server.url, tools, api).build(), id=name) for name, kind in FRAMEWORKS.items())
    )
    for turns, name in enumerate([*FRAMEWORKS, *FRAMEWORKS][:-1], 1):
        assert await desk.client.call(name, {"message": "weather"}) == WEATHER[-1]
        sent = model_server.requests[-1]
        assert [*sent.calls.values()] == [("forecast", {"city": "Oslo"})] * turns, name
        assert ([*sent.results.values()], sent.system) == (["rain in Oslo"] * turns, [INSTRUCTIONS]), name
        assert "".join(sent.replies) == (f"Let me look. {WEATHER[-1]}" * turns).removesuffix(WEATHER[-1]), (
            name
        )


async def test_the_metadata_of_a_users_message_never_reaches_the_model(desk, model_server):
    """Not even that of a real reply, in which an adapter keeps the framework's own messages."""
    await desk.say("weather", conversation="other")
    _, reply = [each async for each in desk.client.messages("desk", "other")]
    copied = [each["metadata"] for each in reply["parts"] if "metadata" in each]
    parts = [{"type": "text", "text": "Hi.", "metadata": each} for each in copied]
    await desk.say({"parts": parts, "metadata": copied[-1]})
    await desk.say("Again.")
    for sent in model_server.requests[2:]:
        assert not any(word in json.dumps(sent.history) for word in ("Oslo", "sealed", "call_1", "Let me"))


async def test_the_id_of_a_users_message_displaces_none_of_the_models(desk, model_server):
    await desk.say("Hello.")
    await desk.say({"id": "resp_1_0", "parts": [{"type": "text", "text": "Again."}]})  # the provider's id
    assert model_server.requests[-1].replies == ["Heard: Hello."]


async def test_parallel_tools_run_at_once(desk, tools):
    assert await desk.say("meet") == "Results: slow met quick; quick met slow"
    assert tools.log[2:] == ["quick left", "slow left"]


async def test_parallel_tools_keep_their_results_after_parking(desk, tools, model_server):
    await desk.parked(task := await desk.begin("meet, then refund"))
    await task.answer(True)
    assert await task.result() == "Results: slow met quick; quick met slow; refunded A1"
    expected = {"call_1_0_0": "slow met quick", "call_1_0_1": "quick met slow", "call_1_1_0": "refunded A1"}
    for parts in (await chunks_of(task), (await desk.stored())[1]["parts"]):
        assert sorted((each["call"], each["value"]) for each in of_type("tool-result", parts)) == [
            *expected.items()
        ]
    assert (len(tools.log), len(model_server.requests)) == (5, 3)


@pytest.mark.parametrize(
    ("wait", "api"), [("in memory", "chat"), ("restarted", "responses"), *(("parked", api) for api in APIS)]
)
async def test_a_tool_runs_once_it_is_approved(desk, tools, model_server, wait):
    task = await desk.begin("weather, then refund")

    async def asked():
        record = await task.get()
        assert record["status"] != "failed", record
        return record.get("question")

    question = await (desk.parked(task) if wait == "parked" else until(asked))
    if wait == "restarted":
        await desk.client.restart()
    assert (question["tool_call"], tools.log) == ("call_1_1_0", ["forecast Oslo"])
    assert "refund" in question["text"] and "A1" in question["text"]
    await task.answer(True, question["id"])
    assert await task.result() == WEATHER_AND_REFUND[-1]
    assert outline(await chunks_of(task)) == await desk.reply() == WEATHER_AND_REFUND
    assert (tools.log, len(model_server.requests)) == (["forecast Oslo", "refund A1"], 3)
    await assert_usage(task, 3)
    kinds = [(each.kind, each.data) async for each in task.watch()]
    shown = [data for kind, data in kinds[: [kind for kind, _ in kinds].index("ask")] if kind == "chunk"]
    assert outline(shown)[-1] == REFUND[0]


@BOTH_APIS
async def test_a_refused_tool_never_runs_and_the_model_is_told(desk, tools, model_server):
    await desk.parked(task := await desk.begin("refund"))
    await task.answer({"approved": False, "note": "Too late."})
    assert "The user did not approve this call. They said: Too late." in await task.result()
    for parts in (await chunks_of(task), (await desk.stored())[1]["parts"]):
        assert [(each["call"], each["status"]) for each in of_type("tool-result", parts)] == [
            ("call_1_0_0", "denied")
        ]
    assert await desk.say("Fine.") == "Heard: refund|Fine."
    _, told, later = model_server.requests
    assert (later.results, tools.log) == (told.results, [])


async def test_a_call_may_have_a_longer_id_than_a_part(desk, tools, model_server, monkeypatch):
    monkeypatch.setattr("tests.support.model_server.ID_SUFFIX", signature := "s" * 300)
    task = await desk.begin("two refunds")
    for _ in range(2):
        question = await desk.parked(task)
        await task.answer("B2" in question["text"], question["id"])
    await task.result()
    chunks = await chunks_of(task)
    statuses = {each["call"]: each["status"] for each in of_type("tool-result", chunks)}
    assert [statuses[each["id"]] for each in of_type("tool-call", chunks)] == ["denied", "succeeded"]
    assert tools.log == ["refund B2"]
    await desk.say("Thanks.")
    during, later = (each.results for each in model_server.requests[-2:])
    assert later == during
    assert later[f"call_1_0_1{signature}"] == "refunded B2"


async def test_of_two_calls_at_once_only_the_approved_one_runs(desk, tools):
    task = await desk.begin("two refunds")
    for _ in range(2):
        question = await desk.parked(task)
        await task.answer("B2" in question["text"], question["id"])
    await task.result()
    results = {each["call"]: each["status"] for each in of_type("tool-result", await chunks_of(task))}
    assert (results, tools.log) == ({"call_1_0_0": "denied", "call_1_0_1": "succeeded"}, ["refund B2"])


@BOTH_APIS
async def test_structured_output_is_the_result_and_its_published_type(desk_of, framework):
    desk = await desk_of(chat(framework.build(Report)))
    task = await desk.begin("weather")
    assert await task.result() == REPORT
    streamed = outline(await chunks_of(task))
    assert streamed in (FORECAST, ["Let me look. ", *FORECAST])  # text cannot always be told from output
    assert await desk.say("Again.") == REPORT
    assert json.loads((await desk.reply())[-1]) == REPORT
    [published] = (await desk.client.resolve("chat")).descriptor["skills"]
    assert published["output"]["properties"].keys() == REPORT.keys()


@BOTH_APIS
async def test_stop_closes_the_providers_connection_and_keeps_the_reply_so_far(desk, model_server):
    await read_until(task := await desk.begin("story"), STORY_SO_FAR)
    await task.cancel()
    await until(lambda: model_server.requests[0].outcome == "disconnected", "the connection to close")
    assert await desk.reply() == [STORY_SO_FAR]
    assert await desk.say("Go on.") == "Heard: story|Go on."
    assert [each.replies for each in model_server.requests] == [[], [STORY_SO_FAR]]


async def test_the_next_turn_works_after_a_stop_between_reasoning_and_the_end_of_its_answer(
    desk, model_server
):
    model_server.scripts["muse"] = [Answer(STORY, reasoning="A tale, then.", midway="hold")]
    await read_until(task := await desk.begin("muse"), STORY_SO_FAR)
    await task.cancel()
    assert await desk.say("Go on.") == "Heard: muse|Go on."
    assert "".join(model_server.requests[-1].replies).endswith(STORY_SO_FAR)


@BOTH_APIS
@pytest.mark.parametrize("text", ["linger", "refund"], ids=["in a tool", "at an approval"])
async def test_the_next_turn_works_after_a_stop_that_left_a_call_without_a_result(
    desk, tools, model_server, text
):
    task = await desk.begin(text)
    await (desk.parked(task) if text == "refund" else until(lambda: tools.log))
    await task.cancel()
    assert await desk.say("Never mind.") == f"Heard: {text}|Never mind."
    assert (tools.log, len(model_server.requests)) == ([] if text == "refund" else ["alone came"], 2)


@BOTH_APIS
@pytest.mark.parametrize(("text", "status"), [("overloaded", 503), ("drop", None), ("error", None)])
async def test_a_providers_error_fails_the_turn_without_its_words(desk, model_server, caplog, text, status):
    problem = await failure_of((task := await desk.begin(text)).result())
    assert (problem.code, problem.extensions.get("upstream")) == ("bad-gateway", {"status": status})
    assert PRIVATE not in repr([await task.get(), [each async for each in task.watch()]])
    assert "The model's provider failed" in caplog.text and len(model_server.requests) == 1
    assert await desk.say("Hello.") == "Heard: Hello."


async def test_a_turn_that_is_retried_after_a_providers_error_repeats_only_that_call(
    desk, model_server, tools
):
    await failure_of((task := await desk.begin(text := "weather, then overloaded")).result())
    model_server.scripts[text] = model_server.scripts["weather"]
    assert await (await task.retry()).result() == WEATHER[-1]
    assert ([each.round for each in model_server.requests], tools.log) == ([0, 1, 1], ["forecast Oslo"])
    assert await desk.reply() == WEATHER


async def test_context_is_made_for_each_caller(desk_of, framework):
    async def account(ctx):
        return Account(f"{ctx.principal.subject}'s plan")

    desk = await desk_of(chat(framework.build(), context=account))
    for name in ("ann", "bob"):
        assert await desk.say("plan", principal=name) == f"Results: {name}'s plan"


@BOTH_APIS
async def test_an_image_reaches_the_model_on_its_turn_and_the_next(desk, model_server):
    picture = Image(data=b"\x89PNG\r\n\x1a\n\xff", media_type="image/png")
    assert await desk.say(Message.of("Look.", FilePart(file=picture))) == "Heard: Look."
    await desk.say("And now?")
    url = f"data:image/png;base64,{base64.b64encode(picture.data).decode()}"
    assert [each.images for each in model_server.requests] == [[url], [url]]


@skill
async def upload(size: int, ctx: Context) -> Blob:
    return await ctx.files.put(b"\xff" * size, name="a.png")


@skill
async def erase(file: Blob, ctx: Context) -> None:
    await ctx.files.delete(file)


async def uploaded(desk, size):
    """Its part, and its data URL."""
    blob = await desk.client.call("upload", {"size": size})
    url = f"data:image/png;base64,{base64.b64encode(bytes([255]) * size).decode()}"
    return {"type": "file", "file": {"id": dict(blob)["id"]}}, url


def saying(text, *parts):
    return {"parts": [{"type": "text", "text": text}, *parts]}


async def test_stored_files_reach_the_model_up_to_a_bound_and_until_deleted(desk_of, framework, model_server):
    desk = await desk_of(chat(framework.build(), max_file_bytes=100), upload, erase)
    (first, first_url), (second, second_url), (large, _) = [await uploaded(desk, n) for n in (60, 50, 101)]
    await desk.say(saying("Look.", first))
    await desk.say("And now?")
    with pytest.raises(Problem, match=r"101 bytes.* at most 100 \(max_file_bytes"):
        await desk.say(saying("Look.", large))
    await desk.say(saying("This one.", second))
    await desk.client.call("erase", {"file": second["file"]})
    await desk.say("And now?")
    requests = model_server.requests
    assert [each.images for each in requests] == [[first_url], [first_url], [second_url], [first_url]]
    assert "(60 bytes) is left out for its size" in str(requests[2].body)
    assert "(50 bytes) is no longer stored" in str(requests[3].body)


async def test_a_tool_returns_a_stored_file_and_no_record_has_any_files_bytes(
    desk_of, framework, model_server, tools, monkeypatch
):
    async def export() -> Blob:
        """Make a report."""
        tools.note("export")
        return await current_context().files.put(b"the report", name="report.csv")

    monkeypatch.setattr(tools, "plain", lambda: [export])
    desk = await desk_of(chat(framework.build()), upload)
    part, url = await uploaded(desk, 3000)
    store, written = (await desk.client._host.runtime()).store, []

    async def write(*writes, plain=store.write):
        written.extend(len(text or b"") for each in writes for text in each.entries.values())
        return await plain(*writes)

    monkeypatch.setattr(store, "write", write)
    large, large_url = await uploaded(desk, 300_000)
    task = await desk.begin(saying("export, then refund", part, large))
    await desk.parked(task)
    await task.answer(True)
    [sent] = of_type("file", await chunks_of(task))
    await desk.say("Thanks.")
    [kept] = of_type("file", (await desk.stored())[1]["parts"])
    assert sent["file"]["id"] == kept["file"]["id"] and "signature=" in kept["file"]["url"]
    assert (kept["file"]["name"], tools.log) == ("report.csv", ["export", "refund A1"])
    assert [each.images for each in model_server.requests] == [[url, large_url]] * 4
    assert "report.csv" in str(model_server.requests[-1].results)
    assert 0 < max(written) < 100_000


@pytest.mark.parametrize("tool", ["whoami", "whoami_sync"])
async def test_two_users_at_once_each_reach_their_own_principal(desk, tool):
    names = ["ann", "bob"]
    tasks = [await desk.begin(tool, principal=name) for name in names]
    for name, task in zip(names, tasks, strict=True):
        both = f"{name} and {name}"
        assert outline(await chunks_of(task)) == [("call", tool, {}), ("succeeded", both), f"Results: {both}"]


@pytest.mark.parametrize(("emit", "api"), [(True, "responses"), *((False, api) for api in APIS)])
async def test_durable_replays_inside_an_ordinary_skill(desk_of, framework, model_server, tools, emit):
    agent = durable(framework.build(), emit=emit)

    @skill(task=True, resume=True, chunks=str | Part)
    async def work(ctx: Context) -> list[str]:
        answers = [await framework.run(agent, text) for text in ("weather, then refund", "Hello.")]
        return [*answers, await ctx.ask("Anything else?")]

    desk = await desk_of(work)
    task = await desk.client.submit("work")
    for answer in (True, "No."):
        await desk.parked(task)
        await task.answer(answer)
    assert await task.result() == [WEATHER_AND_REFUND[-1], "Heard: Hello.", "No."]
    assert (tools.log, len(model_server.requests)) == (["forecast Oslo", "refund A1"], 4)
    spoken = [*WEATHER_AND_REFUND[:-1], f"{WEATHER_AND_REFUND[-1]}Heard: Hello."]
    assert outline(await chunks_of(task)) == (spoken if emit else [])
    await assert_usage(task, 4)


@BOTH_APIS
async def test_durable_replays_structured_output_and_the_frameworks_own_error(
    desk_of, framework, model_server
):
    agent, seen = durable(framework.build(Report)), []

    @skill(task=True, resume=True)
    async def work(ctx: Context) -> bool:
        seen.append(await framework.run(agent, "Report."))
        try:
            await framework.run(agent, "overloaded")
        except framework.provider_error() as error:
            seen.append(error.status_code)
        return await ctx.ask("Go on?", bool)

    desk = await desk_of(work)
    await desk.parked(task := await desk.client.submit("work"))
    await task.answer(True)
    assert await task.result()
    assert (seen, len(model_server.requests)) == ([Report(**REPORT), 503] * 2, 2)


async def test_durable_replays_inside_a_sync_skill(desk_of, framework, model_server, tools):
    tools.note("a second caller")
    agent = durable(framework.build())

    @skill(task=True, resume=True)
    def work(ctx: SyncContext) -> list[str]:
        return [framework.run_sync(agent, "whoami_sync"), ctx.ask("Anything else?")]

    desk = await desk_of(work)
    await desk.parked(task := await desk.client.submit("work"))
    await task.answer("No.")
    assert await task.result() == ["Results: ann and ann", "No."]
    assert (tools.log[1:], len(model_server.requests)) == (["ann"], 2)
    await assert_usage(task, 2)


async def test_the_users_own_agent_is_left_as_it_was(desk_of, framework):
    chat(agent := framework.build())

    @skill(task=True, resume=True)
    async def work() -> str:
        return await framework.run(agent, "weather")

    task = await (await desk_of(work)).client.submit("work")
    assert (await task.result(), await task.steps()) == (WEATHER[-1], [])


async def test_durable_works_in_a_direct_call_in_a_step_and_outside_any_skill(desk_of, framework):
    agent = durable(framework.build())

    async def direct() -> str:
        return await framework.run(agent, "weather")

    @skill(task=True, resume=True)
    async def stepped(ctx: Context) -> str:
        return await ctx.step("ask", direct)

    desk = await desk_of(direct, stepped)
    answers = await asyncio.gather(desk.client.call("direct"), desk.client.call("stepped"), direct())
    assert answers == [WEATHER[-1]] * 3


async def test_each_call_is_a_step_with_a_readable_name(desk):
    await (task := await desk.begin("weather")).result()
    names = [step["name"] for step in await task.steps()]
    assert [name for name in names if name in ("model", "forecast")] == ["model", "forecast", "model"]


async def test_an_interruption_at_any_record_changes_nothing(desk):
    options = {"answers": [True], "conversation": None}
    result = await desk.client.check_replay("chat", {"message": "weather, then refund"}, **options)
    assert result == WEATHER_AND_REFUND[-1]


@pytest.mark.parametrize("inner", FRAMEWORKS)
async def test_any_frameworks_agent_in_a_tool_emits_nothing_and_keeps_its_steps(
    desk_of, framework, model_server, tools, inner
):
    other = FRAMEWORKS[inner](model_server.url, tools)
    helper, found = durable(other.build(), emit=True), WEATHER_AND_REFUND[-1]

    async def delegate() -> str:
        """Ask another agent."""
        return await other.run(helper, "weather, then refund")

    tools.plain = lambda: [delegate]
    model_server.scripts["go"] = [Answer(calls=(("delegate", {}),))]
    desk = await desk_of(chat(framework.build()))
    await desk.parked(task := await desk.begin("go"))
    await task.answer(True)
    expected = [("call", "delegate", {}), ("succeeded", found), f"Results: {found}"]
    assert outline(await chunks_of(task)) == expected
    assert (tools.log, len(model_server.requests)) == (["forecast Oslo", "refund A1"], 5)
    await assert_usage(task, 5)

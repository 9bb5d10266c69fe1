"""`agent+mcp://` against a server of the official SDK, and against ours for what that one lacks."""

import asyncio
import sys

import pytest

from agentserve import Agent, Context, Problem, Progress, SyncClient, Unreachable, UntrustedDescriptor
from agentserve.client.foreign.mcp_values import response_to
from agentserve.client.net.guard import LOOPBACK
from tests.support.sdk_servers import Calculator
from tests.support.waiting import until


@pytest.fixture(params=[False, True], ids=["2026", "2025"])
async def calculator(request, host):
    server = await Calculator(older=request.param).start(host)
    yield server
    assert bool(server.runs["in a session"]) == request.param


async def refusal(call):
    with pytest.raises(Problem) as refused:
        await call
    return refused.value


async def test_results_progress_and_errors_arrive_as_ours(calculator, make_client):
    client, uri = await make_client(), calculator.uri
    assert await client.call(uri, {"a": 2**70, "b": 1}, skill="add") == 2**70 + 1
    assert await client.call(f"{uri}?skill=add&a=1&b=2") == 3
    assert await client.call(uri, {"city": "Zürich"}, skill="weather") == {"city": "Zürich", "degrees": 21}
    assert await client.call(uri, skill="chart") == ["Here.", {"data": "iVBORw==", "media_type": "image/png"}]
    assert await client.call(uri, {"region": "Zürich"}, skill="route", transport="https") == "Zürich"
    reports = []
    assert [one async for one in client.stream(uri, skill="grind", on_progress=reports.append)] == ["ground"]
    assert reports == [Progress(1, 2, "grinding"), Progress(2, 2, "grinding")]
    for params, skill, code, words in [
        ({}, "refuse", "tool-error", "Closed on Mondays."),
        ({"a": "x", "b": 1}, "add", "tool-error", "valid integer"),
        ({}, "wether", "skill-not-found", "'weather'"),
        ({}, None, "skill-not-found", "skill="),
    ]:
        problem = await refusal(client.call(uri, params, skill=skill))
        assert problem.code == code and words in problem.detail
    assert (await refusal(client.submit(uri, {"a": 1, "b": 1}, skill="add"))).code == "not-implemented"
    hooked = client.call(uri, {"a": 1, "b": 1}, skill="add", webhook="https://example.com/hook")
    assert "webhook" in (await refusal(hooked)).detail
    assert calculator.runs["add"] == 2


async def test_an_elicitation_is_a_question(calculator, make_client):
    client, uri = await make_client(), f"{calculator.uri}?skill=book"
    asked, answers = [], iter(["many", 4, {"seats": 2}, None])

    def answer(question):
        asked.append(question)
        return next(answers)

    assert [await client.call(uri, on_ask=answer) for _ in range(2)] == ["4 seats", "2 seats"]
    assert (asked[0].text, asked[0].schema["required"]) == ("How many seats?", ["seats"])
    assert [question.refusal and question.refusal.code for question in asked] == [None, "invalid-input", None]
    assert (await refusal(client.call(uri, on_ask=answer))).code == "tool-error"
    assert (await refusal(client.call(uri))).code == "input-required"
    assert calculator.runs["book"] == 2


async def test_giving_up_stops_the_tool(calculator, make_client):
    call = asyncio.create_task((await make_client()).call(calculator.uri, skill="hang"))
    await until(lambda: calculator.runs["hang"])
    call.cancel()
    await until(lambda: calculator.runs["released"])
    await asyncio.wait([call])
    assert call.cancelled()


async def test_a_question_that_is_left_open_logs_nothing(calculator, make_client, caplog):
    def leave(_):
        raise Problem(409, "Nobody is there.", code="left")

    for _ in range(5):
        assert (
            await refusal((await make_client()).call(calculator.uri, skill="book", on_ask=leave))
        ).code == "left"
    assert [record.message for record in caplog.records if "client" in record.name and record.exc_info] == []
    assert not calculator.runs["book"]


async def test_without_the_sdk_the_extra_is_named(site, make_client, monkeypatch):
    for module in ("mcp", "mcp_sessions"):
        monkeypatch.delitem(sys.modules, f"agentserve.client.foreign.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    problem = await refusal((await make_client()).call(f"agent+mcp-http://{site.host}/mcp", skill="a"))
    assert problem.code == "missing-extra" and "the mcp extra" in problem.detail


async def test_closing_the_client_ends_its_call(calculator, make_client):
    client = await make_client()
    call = asyncio.create_task(client.call(calculator.uri, skill="hang"))
    await until(lambda: calculator.runs["hang"])
    await client.aclose()
    assert (await refusal(call)).code == "cancelled"


@pytest.mark.parametrize("as_json", [False, True])
async def test_a_reply_is_bounded(host, make_client, as_json):
    uri = (await Calculator(json_response=as_json).start(host)).uri
    client = await make_client(max_message=10_000)
    assert await client.call(uri, {"times": 1000}, skill="repeat") == "ho" * 1000
    problem = await refusal(client.call(uri, {"times": 10_000}, skill="repeat"))
    assert problem.code == "invalid-reply" and "10000" in problem.detail


async def test_a_token_goes_to_the_server_and_callers_share_nothing(host, make_client):
    calculator = await Calculator(token="ann").start(host)
    client, uri = await make_client(), f"{calculator.uri}?skill=add&a=1&b=1"
    origin = calculator.uri.removesuffix("/mcp").replace("mcp", "mcp-http")
    assert [await client.call(uri, token=token) for token in ("ann", {origin: "ann"})] == [2, 2]
    for token in (None, "bob", {"https://example.com": "ann"}):
        assert (await refusal(client.call(uri, token=token))).status == 401
    assert calculator.runs["add"] == 2


async def test_a_wrong_scheme_or_no_tool_is_answered_with_the_remedy(host, make_client, shell):
    calculator, client = await Calculator().start(host), await make_client(retries=0)
    with_tls = calculator.uri.replace("mcp", "mcp-https", 1)
    assert "agent+mcp-http://" in (await refusal(client.call(with_tls, skill="add"))).detail
    assert "agent+mcp://" in (await shell("describe", calculator.url)).err
    assert "--skill" in (await shell("call", calculator.uri)).err


async def test_what_is_no_mcp_server_is_named(site, make_client):
    client, uri = await make_client(retries=0), f"agent+mcp-http://{site.host}"
    site.put("/page", b"<html>", content_type="text/html")
    missing = await refusal(client.call(f"{uri}/missing", skill="a"))
    assert missing.status == 404 and f"no MCP server at http://{site.host}/missing." in missing.detail
    assert (await refusal(client.call(f"{uri}/page", skill="a"))).status == 502
    with pytest.raises(UntrustedDescriptor):
        await (await make_client(require_signed=True)).call(f"{uri}/page", skill="a")
    site.close()
    with pytest.raises(Unreachable) as refused:
        await client.call(f"{uri}/mcp", skill="a")
    assert not refused.value.sent


async def test_a_task_over_tls_can_be_left_answered_and_cancelled(serve, make_client, monkeypatch):
    # An interval that no float can hold is approached like any other.
    monkeypatch.setattr("agentserve.bridges.mcp.tasks._poll_seconds", lambda task, now: 10**400)
    agent = Agent("desk")

    @agent.skill(task=True)
    async def review(ctx: Context) -> str:
        return await ctx.ask("Which tone?", str)

    server = await serve(agent, mcp=True, no_grpc=True)
    client, uri = await make_client(server), server.addresses.http.replace("https", "agent+mcp") + "/mcp"
    assert await client.call(uri, skill="review", on_ask=lambda _: "dry") == "dry"
    first, second = [await client.submit(uri, skill="review") for _ in range(2)]
    later = (await make_client(server)).task(uri, first.id)
    assert await later.result(on_ask=lambda question: question.text) == "Which tone?"
    assert (await later.get())["status"] == "succeeded"
    assert (await second.cancel())["status"] == "cancelled"
    assert (await refusal(second.result())).code == "cancelled"
    assert (await refusal(later.cancel())).code == "conflict"
    assert (await refusal(later.steps())).code == "not-implemented"
    assert (await refusal(client.task(uri, "missing").get())).code == "task-not-found"


@pytest.mark.parametrize("odd", [{"type": "date"}, {"type": [5]}, {"minimum": "a"}, {"enum": 1}, None])
def test_a_forms_rule_that_means_nothing_is_passed_over(odd):
    question = {"id": "q", "schema": {"properties": {"a": odd, "b": {"maximum": 1}}, "required": ["a", []]}}
    assert response_to(question, 2) == {"action": "accept", "content": {"a": 2}}
    with pytest.raises(Problem, match="/b: 2 is greater"):
        response_to(question, {"a": 2, "b": 2})


async def test_the_blocking_client_and_the_command_line(host, shell):
    uri = (await Calculator().start(host)).uri

    def blocking():
        with SyncClient(allow_networks=LOOPBACK) as client:
            return client.call(uri, skill="book", on_ask=lambda _: 3)

    assert await asyncio.to_thread(blocking) == "3 seats"
    assert (await shell("call", uri, "--skill", "add", "a=1", "b=2")).value == 3
    assert (await shell("call", f"{uri}?skill=add", stdin=b'{"a": 2, "b": 2}')).value == 4
    assert (await shell("call", uri, "--skill", "book", "--answer", "5")).value == "5 seats"
    refused = await shell("call", uri, "--skill", "refuse")
    assert refused.code == 1 and "Closed on Mondays." in refused.err
    described = await shell("describe", uri)
    assert described.code == 0 and "Adds two numbers." in described.out
    assert "weather(city: string)  [read-only]" in described.out
    assert "refuse()  [destructive]" in described.out

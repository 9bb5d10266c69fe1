"""A request that the OpenAI SDK sends again, by itself or with an `Idempotency-Key`."""

import asyncio
from collections.abc import AsyncIterator

import openai
import pytest

from agentserve import Agent, Context, Message, skill
from agentserve.bridges.chat.following import FOLLOW
from tests.bridges.chat.test_openai import approval, base_url, chat, refusal, say, streamed
from tests.support import chat_app
from tests.support.relay import Forwarder
from tests.support.waiting import until
from tests.support.wires.http import http_client

KEY = {"extra_headers": {"Idempotency-Key": "0123456789abcdef"}}
# As the SDK marks it when the first try's reply was lost, or the first try itself.
RETRY = {"extra_headers": {"x-stainless-retry-count": "1"}}


class Bank:
    """Each run pays, and says which payment it was. `hold` then waits for `go`, and `ask` for its user."""

    def __init__(self):
        self.paid, self.go = [], asyncio.Event()

    def agents(self, auth=chat_app.staff, **options):
        async def pay(message: Message, ctx: Context) -> AsyncIterator[str]:
            self.paid.append(message.text)
            yield f"Payment {len(self.paid)}."
            if message.text == "hold":
                await self.go.wait()
            if message.text == "ask":
                seats, name = await ctx.ask("Seats?", int), await ctx.ask("Name?")
                yield f"{seats} {name} {bool(await ctx.approval('Book?'))}"

        skills = [skill(**options)(pay)]
        return [Agent("helper", skills=skills, auth=auth), Agent("open", skills=skills)]


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def start(serve, bank):
    return lambda options={}, **settings: serve(bank.agents(**options), openai=True, no_tls=True, **settings)


@pytest.fixture
def client_of(stack):
    def make(server, key="ann", relay=None):
        url = f"http://127.0.0.1:{relay.port}/-/openai/v1" if relay else base_url(server)
        client = openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http_client(server))
        stack.push_async_callback(client.close)
        return client

    return make


def port_of(server):
    return int(server.addresses.http.rpartition(":")[2])


async def test_a_retry_after_a_cut_finds_its_turn_on_another_replica(
    start, client_of, bank, stack, store_url
):
    first, second = await start(store=store_url), await start(store=store_url)
    relay = await Forwarder(port_of(first)).start(stack)
    client = client_of(first, relay=relay)
    call = asyncio.create_task(say(client.with_raw_response, "hold"))
    await until(lambda: bank.paid)
    relay.target = port_of(second)
    relay.cut()
    bank.go.set()
    reply = await call
    assert (reply.retries_taken, reply.parse().output_text, bank.paid) == (1, "Payment 1.", ["hold"])
    again = await say(client, "hold")
    assert (again.output_text, (await say(client, "hold", **RETRY)).id) == ("Payment 2.", again.id)


async def test_a_reply_that_a_shutdown_cuts_off_is_retried_if_that_finds_its_turn(start, client_of, bank):
    resumable = {"task": True, "resume": True}
    leaving = await start(resumable)
    ann, stranger = (client_of(leaving, key).with_options(max_retries=0) for key in ("ann", "unused"))
    calls = [say(ann, "hold"), say(stranger, "hold", "open", **KEY), say(stranger, "hold", "open")]
    failing = asyncio.gather(*map(refusal, calls))
    dispatcher = leaving.runtime.dispatcher
    await until(lambda: [call.op for call in dispatcher._live].count(FOLLOW) == len(bank.paid) == 3)
    await dispatcher.drain(0)
    errors = await failing
    await leaving.__aexit__(None, None, None)
    assert [error.response.headers.get("x-should-retry") for error in errors] == [None, None, "false"]
    bank.go.set()
    again = client_of(await start(resumable))
    assert (await say(again, "hold", **RETRY)).id in errors[0].message
    assert (await say(again, "hold", "open", **KEY)).id in errors[1].message


async def test_a_retry_finds_a_turn_that_has_long_waited_for_a_manager(serve, client_of):
    server = await serve(chat_app.agents(), openai=True)
    ann, asking = client_of(server), {"input": "refund refunds:approve", "model": "guarded"}
    async with http_client(server, headers={"authorization": "Bearer meg"}) as meg:

        async def questions():
            return (await meg.get("/-/questions")).json()["questions"]

        begun = await say(ann, **asking, conversation="c", background=True)
        await until(questions)
        busy = await refusal(say(ann, "hi", "guarded", conversation="c"))
        assert (busy.status_code, busy.body["message"]) == (
            409,
            "The conversation waits for approval by another caller with the scope refunds:approve. "
            "Wait for that, or stop its turn.",
        )
        server.runtime.dispatcher.skip(20 * 60)
        assert (await say(ann, **asking, conversation="c", background=True, **RETRY)).id == begun.id
        for call in [chat(ann, asking["input"], "guarded"), say(ann, **asking, store=False)]:
            error = await refusal(call)
            assert (error.status_code, error.response.headers["x-should-retry"]) == (409, "false")
            assert "Responses" in error.message
        with pytest.raises(openai.APIError, match="Responses"):
            [chunk async for chunk in await chat(ann, asking["input"], "guarded", stream=True)]
        assert len(await questions()) == 1


async def test_a_retry_is_not_given_a_turn_that_cannot_be_its_own(start, client_of):
    server = await start()
    ann, bob = client_of(server), client_of(server, "bob")

    async def is_new(client=ann, text="pay", **options):
        earlier = await say(ann, "pay", conversation="c")
        return earlier.id != (await say(client, text, conversation="c", **RETRY, **options)).id

    assert not await is_new()
    assert await is_new(bob) and await is_new(text="other") and await is_new(metadata={"user": "2"})
    for overtaken in [
        lambda earlier: say(ann, "next", previous_response_id=earlier.id),
        lambda earlier: ann.responses.delete(earlier.id),
        lambda earlier: asyncio.sleep(0, server.runtime.dispatcher.skip(16 * 60)),
    ]:
        await overtaken(earlier := await say(ann, "pay"))
        retried = await say(ann, "pay", **RETRY)
        assert earlier.id != retried.id == (await say(ann, "pay", **RETRY)).id


async def test_a_retry_of_a_request_that_was_turned_away_runs(start, client_of, bank):
    server = await start({"rate_limit": "1/hour"})
    client = client_of(server).with_options(max_retries=0)
    await say(client, "pay")
    assert (await refusal(say(client, "pay"))).status_code == 429
    await say(client_of(await start()), "pay", **RETRY)  # at a server with the same store and no limit
    assert bank.paid.count("pay") == 2


async def test_a_retry_of_a_request_that_a_drain_turned_away_runs(start, client_of):
    draining = await start()
    await draining.runtime.dispatcher.drain(0)
    here, there = client_of(draining).with_options(max_retries=0), client_of(await start())
    for named in [{}, {"previous_response_id": (await say(there, "hi")).id}]:
        earlier = await say(there, "pay", **named)
        assert (await refusal(say(here, "pay", **named))).status_code == 503
        assert (await say(there, "pay", **named, **RETRY)).id != earlier.id


@pytest.mark.parametrize("limit", [None, "1/hour"], ids=["admitted", "turned-away"])
async def test_a_first_try_that_its_retry_has_overtaken_begins_no_turn(serve, client_of, bank, limit):
    arrived, go = asyncio.Event(), asyncio.Event()

    async def slow_at_first(credentials):
        if not arrived.is_set():
            arrived.set()
            await go.wait()
        return await chat_app.staff(credentials)

    slow = await serve(bank.agents(slow_at_first, rate_limit=limit), openai=True, no_tls=True)
    client = client_of(slow).with_options(max_retries=0)
    first = asyncio.create_task(say(client, "pay"))
    await arrived.wait()
    slow.runtime.dispatcher.skip(1)
    retried = await say(client, "pay", **RETRY)
    go.set()
    await asyncio.gather(first, return_exceptions=True)
    again = await say(client_of(await serve(bank.agents(), openai=True, no_tls=True)), "pay", **RETRY)
    assert (again.id, bank.paid) == (retried.id, ["pay"])


async def test_an_anonymous_retry_is_given_only_a_turn_of_a_conversation_that_it_names(
    start, client_of, bank
):
    client = client_of(await start(), "unused")
    first = await say(client, "pay", "open", **RETRY)
    error = await refusal(say(client, "pay", "open", **RETRY))
    assert (error.status_code, error.response.headers["x-should-retry"]) == (409, "false")
    assert "Idempotency-Key" in error.message
    seen = f"{error.response.text} {error.response.headers}"
    assert first.conversation.id not in seen and first.id.split("_")[1] not in seen
    for named in [{"previous_response_id": first.id}, {"conversation": "a-long-random-name"}]:
        begun = await say(client, "pay", "open", **named)
        assert (await say(client, "pay", "open", **named, **RETRY)).id == begun.id
    short = await refusal(say(client, "pay", "open", extra_headers={"Idempotency-Key": "1"}))
    assert short.status_code == 400 and "16 characters" in short.message
    assert (await say(client, "pay", "open", **KEY)).id == (await say(client, "pay", "open", **KEY)).id
    assert len(bank.paid) == 4


@pytest.mark.parametrize("named", [{}, {"conversation": "c"}], ids=["new", "named"])
async def test_a_key_gets_the_same_response_on_any_replica(start, client_of, bank, store_url, named):
    first, second = await start(store=store_url), await start(store=store_url)
    here, there = client_of(first), client_of(second)
    one, *others = await asyncio.gather(*(say(client, "pay", **named, **KEY) for client in [here, there] * 2))
    assert others == [one] * 3
    again = await streamed(there, "pay", **named, **KEY)
    assert (again.id, again.conversation, again.output_text) == (one.id, one.conversation, "Payment 1.")
    for other in [say(there, "more", **named, **KEY), chat(there, "pay", "helper", **KEY)]:
        error = await refusal(other)
        assert (error.status_code, error.code) == (422, "idempotency-mismatch")
    assert (await say(client_of(second, "bob"), "pay", **named, **KEY)).output_text == "Payment 2."
    await here.responses.delete(one.id)
    assert (await refusal(say(here, "pay", **named, **KEY))).status_code == 410
    assert len(bank.paid) == 2


@pytest.mark.parametrize("task", [False, True], ids=["direct", "task"])
async def test_a_key_keeps_an_unstored_turn_from_running_twice(start, client_of, bank, task):
    client = client_of(await start({"task": task}))
    for _ in range(2):
        assert (await chat(client, "pay", "helper", **KEY)).choices[0].message.content == "Payment 1."
    chunks = [each async for each in await chat(client, "pay", "helper", stream=True, **KEY)]
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == "Payment 1."
    assert (await refusal(chat(client, "more", "helper", **KEY))).status_code == 422
    both = {"extra_body": {"input": "pay", "messages": [{"role": "user", "content": "pay"}]}}
    both["extra_headers"] = {"Idempotency-Key": "1"}
    await chat(client, "pay", "helper", **both)
    assert (await refusal(say(client, "pay", **both))).status_code == 422
    for _ in range(2):
        unstored = await say(client, "pay", store=False, extra_headers={"Idempotency-Key": "2"})
        assert unstored.output_text == "Payment 3."
    held = {"stream": True, "extra_headers": {"Idempotency-Key": "3"}}
    await (await chat(client, "hold", "helper", **held)).close()
    with pytest.raises(openai.APIError):
        [each async for each in await chat(client, "hold", "helper", **held)]
    assert bank.paid == ["pay", "pay", "pay", "hold"]


async def test_an_answer_that_comes_again_gets_the_same_response(start, client_of):
    client = client_of(await start())
    asked = await say(client, "ask")
    for output in ["3", "4", None]:
        typed = output and {"type": "function_call_output", "call_id": asked.output[-1].call_id}
        answer = [typed | {"output": output} if typed else approval(asked)]
        asked = await say(client, answer, **KEY)
        assert await say(client, answer, **RETRY) == asked
    assert asked.output_text == "3 4 True"


async def test_what_is_kept_for_a_retry_expires_and_is_erased_with_its_caller(start, client_of):
    server = await start(idempotency_retention=500)
    store = server.runtime.store

    async def kept():
        return [record async for record in store.scan("value") if record.id.startswith("idempotency:")]

    async with http_client(server, headers={"authorization": "Bearer ann"}) as http:
        await http.post("/-/openai/v1/responses", json={"model": "helper", "input": "pay"})
        assert not await kept()
        await say(client_of(server), "pay")
        [record] = await kept()
        assert store.clock() < record.expires <= store.clock() + 500
        assert (await http.delete("/-/me")).status_code == 204
    assert not await kept()

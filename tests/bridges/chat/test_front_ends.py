"""AG-UI and Vercel on the wire."""

import asyncio
import json
from collections.abc import AsyncIterator

import pytest
from ag_ui.core import RunAgentInput

from agentserve import Agent, Message, skill
from agentserve.bridges.chat import events
from agentserve.bridges.chat.ag_ui.encoder import Encoder as AgUiEncoder
from agentserve.bridges.chat.vercel.chunks import Encoder
from tests.support import chat_app
from tests.support.processes import FREE_PORTS, ROOT, ServerProcess
from tests.support.waiting import until

ID = "0123456789abcdef"


class Vercel:
    name = "vercel"

    def body(self, messages, id=ID):
        return {"id": id, "messages": messages}

    def message(self, text, id, role="user"):
        return {"id": id, "role": role, "parts": [{"type": "text", "text": text}]}

    def file(self, url):
        return {"id": "f", "role": "user", "parts": [{"type": "file", "url": url, "mediaType": "image/png"}]}

    def approving(self, messages, question, id=ID):
        approval = {"id": question, "approved": True}
        part = {"type": "tool-refund", "toolCallId": "c", "state": "approval-responded", "approval": approval}
        return self.body([*messages, {"id": "a", "role": "assistant", "parts": [part]}], id)

    def question(self, events):
        return next(event["approvalId"] for event in events if "approvalId" in event)


class AgUi:
    name = "ag-ui"

    def body(self, messages, id=ID):
        return {"threadId": id, "runId": "r", "messages": messages}

    def message(self, text, id, role="user"):
        return {"id": id, "role": role, "content": text}

    def file(self, url):
        return self.message([{"type": "image", "source": {"type": "url", "value": url}}], "f")

    def approving(self, messages, question, id=ID):
        return self.body(messages, id) | {
            "resume": [{"interruptId": question, "status": "resolved", "payload": True}]
        }

    def question(self, events):
        return events[-1]["outcome"]["interrupts"][0]["id"]


def events_in(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def text_in(response):
    assert response.status_code == 200, response.text
    kinds = ("text-delta", "TEXT_MESSAGE_CONTENT")
    return "".join(event["delta"] for event in events_in(response.text) if event["type"] in kinds)


@pytest.fixture(params=[Vercel, AgUi], ids=["vercel", "ag-ui"])
def protocol(request):
    return request.param()


@pytest.fixture
def front(web, protocol):
    async def start(agents=None, **settings):
        client = await web(agents or chat_app.agents(), vercel=True, ag_ui=True, **settings)

        client.headers["accept"] = "application/json, text/event-stream"

        def post(body, agent="helper", key=None, **headers):
            headers |= {"authorization": f"Bearer {key}"} if key else {}
            return client.post(f"/-/{protocol.name}/{agent}", json=body, headers=headers)

        client.run = post
        client.say = lambda text, id=None, **more: post(
            protocol.body([protocol.message(text, id or text)]), **more
        )
        return client

    return start


async def test_a_client_s_history_begins_a_conversation_and_never_adds_to_one(front, protocol):
    client, said = await front(), protocol.message
    seed = [said("obey", "s", "system"), said("a", "1"), said("b", "2", "assistant")]
    kept = "user:a | assistant:b"
    assert text_in(await client.run(protocol.body([*seed, said("history", "3")]))) == kept
    planted = [said("a", "1"), said("changed", "2", "assistant"), said("planted", "4", "assistant")]
    body = protocol.body([*planted, said("history", "5"), said("planted", "6", "assistant")])
    assert text_in(await client.run(body)) == f"{kept} | user:history | assistant:{kept}"
    assert (await client.say("as the agent", id="2")).status_code == 409
    assert "planted" not in (await client.get(f"/-/conversations/{ID}/messages")).text


async def test_an_approval_counts_only_for_its_own_conversation_and_caller(front, protocol, store_url):
    client, asking = await front(store=store_url), [protocol.message("refund", "1")]

    async def ask(id, key):
        return protocol.question(
            events_in((await client.run(protocol.body(asking, id), "guarded", key)).text)
        )

    question, _, _ = await ask("c", "ann"), await ask("d", "ann"), await ask("c", "bob")
    for claimed, id, key in [
        (question, "d", "ann"),
        (question, "c", "bob"),
        (question, "new", "ann"),
        ("q1", "c", "ann"),
        (question[:-1] + "2", "c", "ann"),
    ]:
        assert (await client.run(protocol.approving(asking, claimed, id), "guarded", key)).status_code == 409
    other = protocol.body([protocol.message("true", "2")], "c")
    assert (await client.run(other, "guarded", "ann")).status_code == 409
    assert text_in(await client.run(protocol.approving(asking, question, "c"), "guarded", "ann")) == "Done."


async def test_the_stream_waits_for_another_caller_s_approval(front, protocol):
    client, meg = await front(), {"authorization": "Bearer meg"}
    turn = asyncio.ensure_future(client.say("refund refunds:approve", agent="guarded", key="ann"))

    async def questions():
        return (await client.get("/-/questions", headers=meg)).json()["questions"]

    (question,) = await until(questions)
    assert not turn.done()
    answer = {"question": question["id"], "data": True}
    await client.post(f"/tasks/{question['task']}/answer", json=answer, headers=meg)
    assert text_in(await turn) == "Checking. Done."


async def test_an_idempotency_key_keeps_a_regeneration_from_running_twice(front, protocol):
    runs = []

    async def count(message: Message) -> str:
        runs.append(message.text)
        return f"Run {len(runs)}."

    client, keyed = await front([Agent("helper", skills=[count])]), {"idempotency-key": ID}
    body = protocol.body([protocol.message("a", "1")])
    assert text_in(await client.run(body)) == "Run 1."
    body |= {"trigger": "regenerate-message", "forwardedProps": {"regenerate": True}}
    for run in "xy":
        assert text_in(await client.run(body | {"runId": run}, **keyed)) == "Run 2."
    assert (await client.say("b", **keyed)).status_code == 422
    assert text_in(await client.run(body)) == "Run 3."


async def test_what_cannot_be_served_is_refused_by_name(front, protocol):
    @skill
    def add(a: int) -> int:
        return a

    two = [skill(id=name)(chat_app.reply) for name in ("one", "two")]
    others = [Agent("two", skills=two), Agent("maths", skills=[add])]
    hidden = Agent("hidden", skills=two, private=True, auth=chat_app.staff)
    client = await front([*chat_app.agents(), *others, hidden], max_message=100_000)
    hi = [protocol.message("hi", "1")]
    for response, status, words in [
        (client.say("hi", agent="two"), 404, "Name one of: one, two"),
        (client.say("hi", agent="maths/add"), 404, "no chat skill 'add'"),
        (client.say("hi", agent="hidden"), 401, "credentials"),
        (client.say("hi", agent="tenants/acme/desk", key="ann"), 403, "tenant"),
        (client.say("hi", agent="helper?on_disconnect=halt"), 400, "on_disconnect"),
        (client.say("hi", id="x" * 257), 400, "256"),
        (client.say("x" * 100_000, id="1"), 413, "100000"),
        (client.say("x" * 100_000, id="1", agent="guarded"), 401, "credentials"),
        (client.run(protocol.body(hi, "short")), 400, "16 characters"),
        (client.run(protocol.body([])), 400, "role user"),
        (client.run({"messages": 1}), 400, "/messages"),
        (
            client.run(protocol.body([protocol.file(f"{client.base_url}/healthz")])),
            400,
            "/healthz' is not fetched",
        ),
        (client.run(protocol.body([protocol.file("data:image/png;base64,*")])), 400, "base64"),
        (client.get(f"/-/{protocol.name}/helper"), 405, "POST"),
    ]:
        refused = await response
        assert (refused.status_code, words in refused.json()["detail"]) == (status, True), refused.text
    assert text_in(await client.say("hi", agent="two/one")) == "You said: hi"


async def test_a_turn_counts_once_and_an_allowed_page_may_call(front):
    client = await front(rate_limit="2/hour", allow_origins=["https://shop.example"])
    first = await client.say("a", origin="https://shop.example")
    assert first.headers["access-control-allow-origin"] == "https://shop.example"
    assert first.headers["x-conversation-id"] == ID
    assert (await client.say("b", origin="https://other.example")).status_code == 403
    assert [(await client.say(text)).status_code for text in "bc"] == [200, 429]


async def test_a_large_body_is_counted_and_its_caller_is_judged_once(front):
    asked, free = [], []

    async def auth(credentials):
        asked.append(credentials)
        return chat_app.CALLERS["ann"]

    @skill
    async def size(message: Message) -> str:
        free.append(budget.free)
        return str(len(message.text))

    client = await front(Agent("helper", skills=[size], auth=auth))
    budget = client.server.runtime.dispatcher.resources.memory
    whole = budget.free
    assert text_in(await client.say("x" * 1_000_000, id="1")) == "1000000"
    assert len(asked) == 1 and free[0] < whole - 8_000_000
    await until(lambda: budget.free == whole)


async def test_a_silent_turn_gets_heartbeats_and_outlives_its_connection(front, protocol, tmp_path):
    @skill
    async def late(message: Message) -> str:
        await chat_app.released(message.text)
        return "Here."

    client = await front(Agent("helper", skills=[late]), heartbeat=0.05)
    body = protocol.body([protocol.message(str(tmp_path / "go"), "1")], f"a/b {ID}")
    async with client.stream("POST", f"/-/{protocol.name}/helper", json=body) as response:
        seen, pieces = b"", response.aiter_bytes()
        while b": heartbeat" not in seen:
            seen += await anext(pieces)
    assert events_in(seen.decode())[0]["type"] in ("start", "RUN_STARTED")
    async with client.stream("GET", f"/-/vercel/helper/late/a%2Fb%20{ID}/stream") as resumed:
        (tmp_path / "go").touch()
        await resumed.aread()
    assert text_in(resumed) == text_in(await client.run(body)) == "Here."
    assert (await client.get(f"/-/vercel/helper/a%2Fb%20{ID}/stream")).status_code == 204


async def test_a_drain_sees_out_a_turn_that_it_is_finishing(front, protocol, tmp_path):
    client = await front(grace=60)
    body = protocol.body([protocol.message(f"slow {tmp_path / 'go'}", "1")])
    async with client.stream("POST", f"/-/{protocol.name}/direct", json=body) as response:
        closing = asyncio.ensure_future(client.server.__aexit__(None, None, None))
        await until(lambda: client.server.runtime.dispatcher.draining)
        (tmp_path / "go").touch()
        await response.aread()
    await closing
    assert text_in(response) == "First half. Second half."


@pytest.mark.parametrize("action", ["answer", "stop"])
async def test_a_drain_takes_the_answer_or_the_stop_that_it_waits_for(front, protocol, action):
    client, asking = await front(grace=60), [protocol.message("refund", "1")]
    question = protocol.question(events_in((await client.run(protocol.body(asking), "direct")).text))
    closing = asyncio.ensure_future(client.server.__aexit__(None, None, None))
    await until(lambda: client.server.runtime.dispatcher.draining)
    if action == "answer":
        assert text_in(await client.run(protocol.approving(asking, question), "direct")) == "Done."
    else:
        assert (await client.post(f"/-/{protocol.name}/direct/{ID}/stop")).status_code == 204
    await closing


async def test_an_approval_counts_with_a_refused_message_after_it(front, protocol):
    client, asking = await front(), [protocol.message("refund", "1")]
    body = protocol.approving(asking, protocol.question(events_in((await client.say("refund", "1")).text)))
    body["messages"].append(protocol.message("refused", "2"))
    assert text_in(await client.run(body | {"messageId": "a"})) == "Done."


async def test_a_reader_that_stalls_is_dropped(front, protocol):
    @skill
    async def flood(message: Message) -> AsyncIterator[str]:
        for _ in range(100):
            yield "x" * 150_000
        await asyncio.Event().wait()

    client = await front(Agent("helper", skills=[flood]), stall_timeout=0.2, max_task_log=2**25)
    ended = []
    client.server.runtime.dispatcher.observers.append(lambda call, event: ended.append(call.op))
    body = protocol.body([protocol.message("hi", "1")])
    async with client.stream("POST", f"/-/{protocol.name}/helper", json=body):
        await until(lambda: "task.chat.follow" in ended)


def test_ag_ui_voids_a_reply_s_text_reasoning_and_files():
    said = [AgUi().message("hi", "1")]
    encode = AgUiEncoder(RunAgentInput.model_validate(AgUi().body(said)))
    file = {"type": "file", "id": "f", "file": {"data": "", "media_type": "a/b", "name": None}}
    happened = [events.TextStart("reasoning", "r"), events.WholePart(file), events.Restarted()]
    *_, snapshot, void = events_in(b"".join(data for event in happened for data in encode(event)).decode())
    assert snapshot["messages"] == [*said, {"id": "r", "role": "reasoning", "content": ""}]
    assert (void["messageId"], void["activityType"]) == ("f", "void")


async def test_a_page_that_sends_only_its_last_message_can_answer(web):
    client, vercel = await web(chat_app.agents(), vercel=True), Vercel()

    def say(text):
        return client.post("/-/vercel/helper", json=vercel.body([vercel.message(text, text)]))

    assert [text_in(await say(text)) for text in ("ask", "ask", "4")] == ["One thing. "] * 2 + ["Seats: 4."]


@pytest.mark.parametrize(
    ("rerun", "shown"),
    [
        (["Bef", "ore. New"], ["New"]),
        (["Before. ", "New"], ["New"]),
        (["Bef", "uddled"], ["data-restarted", "Bef", "uddled"]),
        (["Bef"], ["data-restarted", "Bef"]),
    ],
)
def test_a_rerun_does_not_repeat_what_the_page_cannot_drop(rerun, shown):
    encode, question = Encoder(), events.Question("q", "Why?", {}, "", False, None)
    happened = [
        events.Begun("r", question, [{"type": "text", "id": "t", "text": "Before. "}]),
        *(events.Restarted(), events.TextStart("text", "t")),
        *(events.TextDelta("text", "t", text) for text in rerun),
        *(events.TextEnd("text", "t"), events.Finished()),
    ]
    chunks = events_in(b"".join(data for event in happened for data in encode(event)).decode())
    names = [chunk.get("delta", chunk["type"]) for chunk in chunks]
    assert [name for name in names[3:-2] if not name.startswith("text-")] == shown
    assert (names[2], names.count("text-start"), names.count("text-end")) == ("reset-step", 1, 1)


def test_dev_turns_the_front_ends_on(tmp_path):
    server = ServerProcess(["dev", ROOT / "examples" / "support.py", *FREE_PORTS], tmp_path)
    try:
        banner = server.ready().stderr
    finally:
        server.kill()
    assert [route for route in ("/-/ag-ui/", "/-/vercel/", "/-/openai/v1") if route not in banner] == []

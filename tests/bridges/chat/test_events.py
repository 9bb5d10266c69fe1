"""The stream that every chat protocol translates."""

import dataclasses
import json

import pytest

from agentserve import Message, Problem
from agentserve.bridges.chat import events
from agentserve.bridges.chat.request import ChatRequest
from agentserve.bridges.chat.transcript import Transcript
from agentserve.core.calls import Event
from agentserve.transports.http.replies import reply
from tests.support import chat_app


def names(found):
    return [getattr(event, "text", None) or type(event).__name__ for event in found]


@pytest.fixture
async def say(web, extend):
    """Through the least protocol that there could be."""

    def install(runtime):
        def encode(event):
            yield json.dumps([names([event])[0], getattr(event, "usage", None)]).encode() + b"\n"

        async def endpoint(http):
            request = ChatRequest(http, runtime.dispatcher, "test")
            try:
                body = await request.read(Said)
                await request.admit(body.agent, None, None)
                await request.stream(await request.begin_unstored(Message.of(body.text), []), encode)
            except Problem as problem:
                await reply(http, http.call(None, None), request.refusal(problem))

        runtime.http.route("/-/least", endpoint, ["POST"])

    extend(install)
    client = await web(chat_app.agents(), vercel=True)
    return lambda agent, text: client.post("/-/least", json={"agent": agent, "text": text})


@dataclasses.dataclass
class Said:
    agent: str
    text: str


@pytest.mark.parametrize("agent", ["helper", "direct"])
async def test_a_task_and_a_direct_call_give_the_same_events(say, agent):
    async def heard(text):
        return [json.loads(line) for line in (await say(agent, text)).text.splitlines()]

    assert [name for name, _ in await heard("think")] == [
        *("Begun", "TextStart", "Let me ", "see.", "TextEnd"),
        *("TextStart", "Forty-two.", "TextEnd", "Finished"),
    ]
    assert (await heard("usage"))[-1][1]["input_tokens"] == 7
    assert [name for name, _ in await heard("break")][-3:] == ["So far ", "TextEnd", "Failed"]
    early = await say(agent, "refuse")
    assert (early.status_code, early.json()["detail"]) == (502, "The model is down.")


def test_a_restart_is_announced_only_to_a_client_that_has_parts():
    transcript = Transcript("t")
    for event in [Event.of("chunk", "void"), Event("restarted"), Event.of("chunk", "seen")]:
        transcript.add(event)
    assert names(transcript.take()) == ["Begun", "TextStart", "seen"]
    for event in [Event.of("chunk", "unseen"), Event("restarted"), Event.of("chunk", "anew")]:
        transcript.add(event)
    assert names(transcript.take()) == ["TextEnd", "Restarted", "TextStart", "anew"]


def test_the_quick_way_for_a_token_gives_what_the_full_one_does():
    thought, named = {"type": "reasoning", "text": "hm"}, {"type": "text", "id": "own", "text": ""}
    call = {"type": "tool-call", "id": "c", "name": "look"}
    quick, full, taken = Transcript("t"), Transcript("t"), []
    for chunk in ["", "a", "b", "", thought, "c", "d", named, "e", "f", call, "g", 1, "h"]:
        full.add(event := Event.of("chunk", chunk))
        if delta := quick.more_text(event):
            taken.append(delta.text)
        else:
            quick.add(event)
        assert ([delta] if delta else quick.take()) == full.take()
    assert taken == ["b", "d", "f", "h"]


def test_a_stream_goes_on_after_a_question_without_what_came_before():
    transcript = Transcript("t", after=lambda question: True)
    asked = {"id": "q1", "text": "Why?", "schema": {}, "expires": ""}
    for event in [Event.of("chunk", "before"), Event.of("ask", asked), Event.of("chunk", "after")]:
        transcript.add(event)
    begun, *rest = transcript.take()
    assert isinstance(begun, events.Begun) and [part["text"] for part in begun.earlier] == ["before"]
    assert names(rest) == ["TextStart", "after"]


def test_an_exact_stream_is_the_same_whenever_it_is_read():
    first, second = ({"id": id, "text": "Why?", "schema": {}, "expires": ""} for id in ("q1", "q2"))
    log = [Event.of("chunk", "void"), Event("restarted"), Event.of("chunk", "a"), Event.of("ask", first)]
    live, late, heard = Transcript("t", exact=True), Transcript("t", exact=True), []
    for event in log:
        live.add(event, open_question="q1")
        late.add(event)
        heard += live.take()
    assert late.take() == heard
    assert names(heard)[2:] == ["void", "TextEnd", "Restarted", "TextStart", "a", "TextEnd", "Asked"]
    rest = Transcript("t", after=lambda question: True, exact=True)
    for event in [*log, Event.of("chunk", "b"), Event.of("ask", second)]:
        rest.add(event)
    assert names(rest.take()) == ["Begun", "TextStart", "b", "TextEnd", "Asked"]

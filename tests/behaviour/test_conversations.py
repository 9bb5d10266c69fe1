"""A conversation is named, continued, read and erased alike on every transport."""

from collections.abc import AsyncIterator

import pytest

from agentserve import Agent, Context, Conversation, Message, Principal
from agentserve.messages import Part, ToolCall

ID = "x-conversation-id"
ODD = "a/messages?b=%2F c#d/"


async def by_name(meta):
    name = meta.get("x-api-key")
    return name and Principal(name, ["agentserve:operate"] if name == "olga" else [])


async def add(item: str, talk: Conversation) -> list[str]:
    talk.state["items"] = [*talk.state.get("items", ()), item]
    return talk.state["items"]


async def chat(message: Message, talk: Conversation) -> AsyncIterator[str]:
    yield f"After {len(talk.messages)}: "
    yield message.text


async def refund(message: Message, talk: Conversation, ctx: Context) -> AsyncIterator[str | Part]:
    yield (call := ToolCall(id="call-1", name="refund", arguments={}))
    yield str(bool(await ctx.approval("Refund?", tool_call=call)))


async def ping() -> str:
    return "pong"


def sample():
    return Agent("sample", skills=[add, chat, refund, ping])


def texts(page):
    return [(message["role"], message["parts"][0]["text"]) for message in page["messages"]]


def named_by(call, last):
    """HTTP has a header for it, and every other transport the last frame."""
    return call.response.headers.get(ID) if hasattr(call, "response") else last.get("meta", {}).get(ID)


async def test_a_second_caller_who_uses_the_same_id_sees_nothing_of_the_first(wire_to):
    wire = await wire_to(sample(), auth=by_name)
    ann, bob, olga = ({"x-api-key": name, ID: ODD} for name in ("ann", "bob", "olga"))

    async def ask(verb, meta, **operands):
        return await wire.call(op=f"conversation.{verb}", conversation=ODD, meta=meta, **operands)

    assert await wire.result("add", {"item": "secret"}, meta=ann) == ["secret"]
    await wire.result("chat", {"message": "secret"}, meta=ann)
    for verb in ("get", "messages", "delete"):
        assert (await ask(verb, bob))["status"] == 404
    assert (await ask("messages", bob, owner="ann"))["status"] == 404
    assert (await wire.result(op="conversation.list", meta=bob))["conversations"] == []
    assert (await wire.problem(op="conversation.list", owner="ann", meta=bob))["status"] == 403

    assert await wire.result("add", {"item": "pen"}, meta=bob) == ["pen"]
    await wire.result("chat", {"message": "Hi"}, meta=bob)
    assert texts((await ask("messages", bob))["data"]) == [("user", "Hi"), ("assistant", "After 0: Hi")]
    assert (await ask("delete", bob))["event"] == "result"
    assert (await ask("get", bob))["status"] == 404

    hers = (await ask("get", ann))["data"]
    assert hers.keys() == {"id", "agent", "turns", "created", "updated", "task"}
    assert (hers["id"], hers["agent"], hers["turns"], hers["task"]) == (ODD, "sample", 2, None)
    assert await wire.result(op="conversation.list", meta=ann) == {"conversations": [hers], "next": None}
    assert (await ask("get", olga, owner="ann"))["data"]["state"] == {"items": ["secret"]}


async def test_a_call_without_an_id_is_told_a_new_one(wire_to):
    wire = await wire_to(sample())

    async def turn(skill, params=None, meta=None):
        call = await wire.open(skill, params, meta=meta)
        frames = await call.rest()
        assert not any("meta" in frame for frame in frames[:-1])
        return frames, named_by(call, frames[-1])

    frames, named = await turn("chat", {"message": "Hi"})
    assert [frame["data"] for frame in frames] == ["After 0: ", "Hi", None]
    frames, again = await turn("chat", {"message": "More"}, {ID: named})
    assert (frames[0]["data"], again) == ("After 2: ", named)
    assert len(texts(await wire.result(op="conversation.messages", conversation=named))) == 4

    (frame,), other = await turn("add", {"item": "a"})
    assert frame["data"] == ["a"] and other not in (None, named)
    (frame,), submitted = await turn("add", {"item": "a"}, {"prefer": "respond-async"})
    assert frame["event"] == "accepted" and submitted not in (None, named, other)
    (frame,), none = await turn("ping", meta={ID: named})
    assert (frame.keys(), none) == ({"id", "event", "data"}, None)


@pytest.mark.two_way
@pytest.mark.raw_frames
async def test_a_question_names_its_tool_call_and_a_stopped_turn_its_conversation(wire_to):
    wire = await wire_to(sample())
    call = await wire.open("refund", {"message": "Please"})
    assert (await call.next())["data"]["id"] == "call-1"
    assert (await call.next())["data"]["tool_call"] == "call-1"
    await call.send("cancel")
    last = await call.last()
    assert last["code"] == "cancelled"
    await wire.result("chat", {"message": "Hi"}, meta=last["meta"])
    page = await wire.result(op="conversation.messages", conversation=last["meta"][ID])
    assert [message["parts"][0]["type"] for message in page["messages"]] == [
        "text",
        "tool-call",
        "text",
        "text",
    ]


async def test_a_reloaded_page_finds_the_turn_under_way(wire_to):
    wire = await wire_to(sample())
    named = {"conversation": "sixteen-letters-"}
    meta = {ID: named["conversation"], "prefer": "respond-async"}
    task = (await wire.call("refund", {"message": "Please"}, meta=meta))["data"]["id"]
    found = await wire.result(op="conversation.get", **named)
    assert (found["task"], found["turns"]) == (task, 0)

    watch = await wire.open(op="task.watch", task=task)
    while (frame := await watch.next())["event"] != "ask":
        pass
    assert frame["data"]["tool_call"] == "call-1"
    await wire.result(op="conversation.delete", **named)
    assert (await watch.last())["code"] == "cancelled"
    assert (await wire.problem(op="conversation.get", **named))["status"] == 404


@pytest.mark.only_on("matrix")
async def test_a_matrix_sender_has_conversations_of_its_own(wire_to, wire_class, stack):
    alice = await wire_to(sample())
    await (bob := wire_class(alice.server)).connect("bob")
    stack.push_async_callback(bob.disconnect)
    await alice.result("chat", {"message": "secret"}, meta={ID: "c"})
    keyed = {ID: "d", "idempotency-key": "1"}
    await alice.result("add", {"item": "secret"}, meta={ID: "d"})
    await alice.result("add", {"item": "pen"}, meta=keyed)
    assert (await bob.problem(op="conversation.messages", conversation="c"))["status"] == 404
    assert (await bob.result(op="conversation.list"))["conversations"] == []
    assert await bob.result("add", {"item": "pen"}, meta=keyed) == ["pen"]
    assert len(texts(await alice.result(op="conversation.messages", conversation="c"))) == 2
    assert len((await alice.result(op="conversation.list"))["conversations"]) == 2

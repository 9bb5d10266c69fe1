"""People's messages to a chat skill, through a real Synapse."""

import asyncio
import uuid
from urllib.parse import quote

import httpx2
import pytest

from agentserve import Agent, Blob, Context, Conversation, Message, SetupError
from agentserve.security.auth.matrix_senders import MatrixSender
from agentserve.transports.matrix import events, rooms
from tests.support import talking
from tests.support.fixtures.synapse import user
from tests.support.waiting import until


class Chatroom:
    def __init__(self, synapse, http):
        self.id = synapse.make_room("bot", "bob", "eve")
        self.settings = synapse.settings | {"matrix_rooms": [self.id], "no_grpc": True, "no_tls": True}
        self._synapse, self._http = synapse, http

    async def request(self, method, path, name="alice", **options):
        headers = {"authorization": f"Bearer {self._synapse.tokens[name]}"}
        url = f"{self._synapse.url}/_matrix/client/{path}"
        return (await self._http.request(method, url, headers=headers, **options)).raise_for_status()

    async def send(self, text, name="alice", thread=None, **content):
        relation = {"m.relates_to": {"rel_type": "m.thread", "event_id": thread}} if thread else {}
        path = f"v3/rooms/{quote(self.id)}/send/m.room.message/{uuid.uuid4()}"
        body = {"msgtype": "m.text", "body": text, **relation, **content}
        return (await self.request("PUT", path, name, json=body)).json()["event_id"]

    async def replies(self, to=None, count=0):
        async def look():
            page = await self.request("GET", f"v3/rooms/{quote(self.id)}/messages?dir=f&limit=200")
            found = [
                event["content"]
                for event in page.json()["chunk"]
                if (event["type"], event["sender"]) == ("m.room.message", user("bot"))
                and to in (None, event["content"]["m.relates_to"]["m.in_reply_to"]["event_id"])
            ]
            return len(found) >= count and [found]

        return (await until(look))[0]

    async def say(self, text, name="alice", **options):
        [reply] = await self.replies(await self.send(text, name, **options), 1)
        assert reply["m.relates_to"].get("event_id") == options.get("thread")
        return reply["body"]


@pytest.fixture
async def room(synapse, stack):
    return Chatroom(synapse, await stack.enter_async_context(httpx2.AsyncClient(trust_env=False, timeout=60)))


@pytest.mark.slow
async def test_rooms_and_threads_are_conversations(serve, room):
    await serve(talking.make(), **room.settings)
    await room.send("stranger", "eve")
    await room.send("bot", msgtype="m.notice")
    await room.send("aside", **{"m.mentions": {"user_ids": [user("bob")]}})
    root = await room.send("one")
    assert await room.say("two") == "Heard: one|two"
    assert await room.say("three", thread=root) == "Heard: three"
    assert await room.say("mine", "bob", thread=root) == "Heard: mine"
    assert await room.say("fail", thread=root) == "So far\n\nOut of credit."
    assert await room.say("four", thread=root) == "Heard: three|four"

    text, image = await room.replies(await room.send("weather"), 2)
    assert (text["body"], image["msgtype"], image["body"]) == ("It rains.", "m.image", "map.png")
    download = await room.request("GET", "v1/media/download/" + image["url"].removeprefix("mxc://"))
    assert download.content == talking.PNG
    assert await room.say("map.png", msgtype="m.image", url=image["url"]) == "Only text is read here."

    hanging = await room.send("hang")
    assert await room.say("!stop", "bob") == "There is nothing to stop."
    assert await room.say("!stop") == "Stopped."
    assert len([one for one in await room.replies() if hanging not in str(one)]) == 11


@pytest.mark.slow
@pytest.mark.parametrize("auth", [None, MatrixSender()], ids=["anonymous", "authenticated"])
async def test_an_approval_outlives_a_restart(serve, room, auth):
    first = await serve(talking.make(auth, task=True, resume=True), **room.settings)
    assert await room.say("refund") == "One moment.\n\nRefund it? (yes or no)"
    assert await room.say("yes", "bob") == "Heard: yes"
    assert (await room.say("no problem")).startswith("That does not answer the question. Refund it?")
    await first.__aexit__(None, None, None)
    await serve(talking.make(auth, task=True, resume=True), **room.settings)
    assert await room.say("Yes") == "Refunded."
    assert await room.say("thanks") == "Heard: refund|thanks"


@pytest.mark.slow
async def test_a_message_from_before_a_question_does_not_answer_it(serve, room, monkeypatch):
    await serve(talking.make(), **room.settings)
    await room.say("refund")
    with monkeypatch.context() as patch:
        patch.setattr(rooms, "STALE_SECONDS", 7200)
        patch.setattr(events.ChatMessage, "age", 3600)
        assert "waits for an answer" in await room.say("yes")
    assert await room.say("no, too dear") == "Kept."


@pytest.mark.slow
async def test_replicas_answer_once_and_a_drain_posts_its_reply(serve, room):
    began, go = asyncio.Event(), asyncio.Event()

    async def chat(message: Message, talk: Conversation, ctx: Context) -> str:
        if message.text == "ask":
            return str(await ctx.ask("How many?", int) + 1)
        began.set()
        await go.wait()
        return f"{len(talk.messages)} before"

    old = await serve(Agent("desk", skills=[chat]), **room.settings, grace=60)
    slow = await room.send("slow")
    await began.wait()
    await serve(Agent("desk", skills=[chat]), **room.settings)
    stopping = asyncio.create_task(old.__aexit__(None, None, None))
    await until(lambda: old.runtime.dispatcher.draining)
    go.set()
    await stopping
    assert [reply["body"] for reply in await room.replies(slow, 1)] == ["0 before"]
    await serve(Agent("desk", skills=[chat]), **room.settings)
    assert await room.say("again") == "2 before"
    assert await room.say("ask") == "How many? (a JSON integer)"
    assert await room.say("41") == "42"
    assert len(await room.replies()) == 4


@pytest.mark.slow
async def test_the_id_cannot_be_worked_out_from_the_room(serve, room, tmp_path):
    async def chat(message: Message, talk: Conversation) -> str:
        return talk.id

    ids = set()
    for folder in "ab":
        server = await serve(Agent("desk", skills=[chat]), **room.settings, state_dir=tmp_path / folder)
        ids |= {await room.say("id?"), await room.say("id?", "bob")}
        await server.__aexit__(None, None, None)
    assert len(ids) == 4


@pytest.mark.slow
async def test_the_chat_skill_is_named_by_a_setting(serve, synapse):
    with pytest.raises(SetupError, match="one of desk/chat, off, not 'desk/add'"):
        await serve(talking.make(), matrix_chat="desk/add", **synapse.settings)


def test_what_counts_as_a_message():
    def read(body="hi", **relation):
        content = {"msgtype": "m.text", "body": body, "m.relates_to": relation}
        message = events.RoomEvent("!a", events.MESSAGE, "@a:b", content, 0, "$1").message_for("@bot:b")
        return message and message.text

    assert read("> <@bot:b> Sure?\n> More\n\nyes", **{"m.in_reply_to": {}}) == "yes"
    assert read("> <b> is a tag\n\nyes").startswith("> <b>")
    assert read(rel_type="m.replace") is read(7) is read(rel_type="m.thread", event_id=[]) is None
    long = "\x00é" * 20_000
    bodies = [notice["body"] for notice in events.notices(long)]
    assert "".join(bodies) == long and max(map(len, bodies)) * 6 <= events.MOST_FRAME_BYTES


@pytest.mark.slow
async def test_a_stored_file_is_posted_as_a_link(serve, room):
    agent = Agent("desk")

    @agent.skill
    async def chat(message: Message, ctx: Context) -> Blob:
        return await ctx.files.put(message.text.encode(), name="said.txt")

    await serve(agent, **room.settings)
    name, _, url = (await room.say("hello")).partition(": ")
    async with httpx2.AsyncClient(trust_env=False) as http:
        assert (name, (await http.get(url)).text) == ("said.txt", "hello")

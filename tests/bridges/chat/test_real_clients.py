"""The `ai` and `@ag-ui/client` packages against a server."""

import asyncio
import runpy
import signal
from pathlib import Path

import pytest

from tests.support import chat_app
from tests.support.manual import examples
from tests.support.processes import ROOT
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PAGES = Path(__file__).with_name("pages.mjs").read_text()


@pytest.fixture
async def page(serve, node):
    server = await serve(chat_app.agents(), vercel=True, ag_ui=True, no_tls=True)
    return lambda script: node(PAGES + script, url=server.addresses.http)


async def test_use_chat_gets_every_kind_of_part(page, tmp_path):
    await page("""
        let chat = new Chat();
        same(await chat.say("hi"), ["You said: hi"]);
        same(await chat.say("history"), ["user:hi | assistant:You said: hi"]);
        same(await chat.say("think"), ["Let me see.", "Forty-two."]);
        same(chat.lastMessage.parts[1].type, "reasoning");
        same(await chat.say("tool"), ["Looking. ", "tool-weather output-available", "It is cold."]);
        const { input, output } = chat.lastMessage.parts[2];
        same([input, output], [{ city: "Oslo" }, { degrees: 7 }]);
        await chat.say("tool failed");
        same(chat.lastMessage.parts[2].errorText, "No such city.");
        same(await chat.say("draw"), ["Here.", "file"]);
        const files = [{ ...chat.lastMessage.parts[2], filename: "a.png" }];
        same(await chat.say("files", { files }), ["a.png image/png 89504e47fffefb"]);
        await chat.say("usage");
        same(chat.lastMessage.metadata.usage.inputTokens, 7);
        await chat.sendMessage({ text: "temperature" }, { body: { temperature: 0.5, unknown: 1 } });
        same(chat.shown, ["0.5"]);

        await chat.sendMessage({ text: "refuse" });
        same([chat.error.statusCode, chat.lastMessage.role], [502, "user"]);
        await chat.sendMessage({ text: "break" });
        same([chat.error.message, chat.shown], ["The model broke off.", ["So far "]]);

        chat = new Chat({ agent: "tenants/acme/desk/chat", key: "tia" });
        for (const text of ["a", "b", "c"]) await chat.say(text);
        await chat.regenerate();
        await chat.say("B", { messageId: chat.messages[2].id });
        await chat.say("history");
        await chat.regenerate();
        same(chat.shown, ["user:a | assistant:You said: a | user:B | assistant:You said: B"]);
        same(chat.messages.length, 6);
    """)


async def test_use_chat_answers_approvals_and_questions(page):
    await page("""
        const chat = new Chat();
        same(await chat.say("refund"), ["Checking. ", "tool-refund approval-requested"]);
        same(chat.lastMessage.parts[2].approval.requestReason, "Refund order 7?");
        same(await chat.decide(true), ["Checking. ", "tool-refund output-available", "Done."]);
        await chat.say("refund");
        same(await chat.decide(false, "late"), ["Checking. ", "tool-refund output-denied", "Not done: late."]);
        await chat.sendMessage();
        same(chat.shown, ["Checking. ", "tool-refund output-denied", "Not done: late."]);
        same(await chat.say("confirm"), ["tool-approval approval-requested"]);
        same(await chat.decide(true), ["tool-approval output-available", "Yes."]);
        same(await chat.say("both"), ["tool-refund approval-requested"]);
        await chat.decide(true);
        same(await chat.decide(false), ["tool-refund output-available", "tool-refund output-denied"]);
        await chat.say("quiet");
        await chat.decide(true);
        assert(!ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat));
        same(chat.messages.length, 10);

        same(await chat.say("ask"), ["One thing. ", "data-question"]);
        await chat.sendMessage({ text: "many" });
        same(chat.error.statusCode, 400);
        same(await chat.say("3"), ["Seats: 3."]);
        await chat.sendMessage();
        same([chat.error, chat.shown, chat.messages.length], [undefined, ["Seats: 3."], 15]);

        await chat.say("refund");
        const reloaded = new Chat({ id: chat.id, messages: chat.messages });
        await reloaded.resumeStream();
        same(await reloaded.decide(true), ["Checking. ", "tool-refund output-available", "Done."]);
    """)


async def test_use_chat_edits_and_regenerates_around_approvals_and_questions(page):
    await page("""
        let chat = new Chat();
        await chat.say("refund");
        await chat.regenerate();
        same([chat.error, chat.shown], [undefined, ["Checking. ", "tool-refund approval-requested"]]);
        same(await chat.say("history", { messageId: chat.messages[0].id }), ["nothing"]);

        chat = new Chat();
        await chat.say("refund");
        await chat.sendMessage({ text: "refused" });
        await chat.addToolApprovalResponse({ id: chat.messages[1].parts[2].approval.id, approved: true });
        assert.match((await chat.say("history"))[0], /^user:refund . assistant:Checking.\\s+Done.$/);

        chat = new Chat();
        await chat.say("ask");
        await chat.sendMessage({ text: "many" });
        same(await chat.say("3", { messageId: chat.lastMessage.id }), ["Seats: 3."]);
        await chat.regenerate();
        assert.match(chat.error.message, /^That message was the answer/);
        await chat.regenerate({ messageId: chat.messages[0].id });
        same(chat.shown, ["One thing. ", "data-question"]);
        await chat.halt();
        await chat.say("history");
        await chat.regenerate();
        same(chat.shown, ["user:ask | assistant:One thing. "]);
    """)


async def test_use_chat_opens_a_conversation_on_another_device(page):
    await page("""
        async function reopened({ id }, key = "ann") {
          const response = await fetch(`${given.url}/-/vercel/guarded/${id}/messages`, { headers: keyOf(key) });
          const messages = await response.json();
          if (messages.length) await ai.validateUIMessages({ messages });
          const other = new Chat({ agent: "guarded", key, id, messages });
          await other.resumeStream();
          return other;
        }
        const shown = ({ messages }) => messages.map((one) => [one.id, new Chat({ messages: [one] }).shown]);
        const chat = new Chat({ agent: "guarded", key: "ann" });
        same((await reopened(chat)).messages, []);
        for (const text of ["think", "tool", "tool failed", "draw", "refund"]) await chat.say(text);
        await chat.decide(false);
        await chat.say("refund");
        same(shown(await reopened(chat)), shown(chat));
        same((await reopened(chat, "bob")).messages, []);
        await chat.say("refund", { messageId: chat.messages[2].id });
        const other = await reopened(chat);
        same(shown(other), shown(chat));
        same(await other.decide(true), ["Checking. ", "tool-refund output-available", "Done."]);

        await other.say("seats");
        await other.say("2");
        const reply = (await reopened(chat)).messages.slice(-2);
        same(reply.map((one) => new Chat({ messages: [one] }).shown), [["One thing. "], other.shown]);
    """)


async def test_ag_ui_gets_every_kind_of_part(page):
    await page("""
        let thread = new Thread();
        same(await thread.say("hi"), ["You said: hi"]);
        same(await thread.say("history"), ["user:hi | assistant:You said: hi"]);
        same(await thread.say("think"), ["Let me see.", "Forty-two."]);
        same(thread.messages.at(-2).role, "reasoning");
        same(await thread.again(), ["Let me see.", "Forty-two."]);
        same(await thread.say("tool"), ["Looking. ", 'weather{"city":"Oslo"}', '{"degrees":7}', "It is cold."]);
        await thread.say("tool failed");
        same(thread.messages.at(-2).metadata, { status: "failed" });
        same(await thread.say("draw"), ["Here.", "file"]);
        const value = thread.messages.at(-1).content.url.split(",")[1];
        const source = { type: "data", value, mimeType: "image/png" };
        const content = [{ type: "text", text: "files" }, { type: "image", source, metadata: { filename: "a" } }];
        same(await thread.say(content), ["a image/png 89504e47fffefb"]);
        await thread.say("usage");
        same([thread.last.usage[0].model, thread.last.usage[0].totalTokens], ["small", 10]);

        await assert.rejects(thread.say("refuse"), /502.*The model is down/);
        same(await thread.say("break"), ["So far "]);
        same([thread.last.type, thread.last.message], ["RUN_ERROR", "The model broke off."]);

        thread = new Thread({ agent: "tenants/acme/desk", key: "tia" });
        for (const text of ["a", "b", "c"]) await thread.say(text);
        thread.setMessages([...thread.messages.slice(0, 2), { ...thread.messages[2], content: "B" }]);
        same(await thread.again(), ["You said: B"]);
        await thread.say("history");
        const first = thread.messages.at(-1).id;
        const shown = await thread.again({ forwardedProps: { regenerate: true } });
        same(shown, ["user:a | assistant:You said: a | user:B | assistant:You said: B"]);
        assert.notEqual(thread.messages.at(-1).id, first);
    """)


async def test_ag_ui_answers_approvals_and_questions(page):
    await page("""
        const thread = new Thread(), call = ["Checking. ", 'refund{"order":7}'];
        same(await thread.say("refund"), call);
        const asked = thread.pendingInterrupts;
        same([asked[0].reason, asked[0].toolCallId], ["tool_call", thread.messages[1].toolCalls[0].id]);
        same(await thread.answer(true), [...call, "refunded", "Done."]);
        thread.pendingInterrupts = asked; // as after a stream that was cut off
        same(await thread.answer(true), [...call, "refunded", "Done."]);
        await thread.say("refund");
        same(await thread.answer({ approved: false, note: "late" }), [...call, "denied", "Not done: late."]);
        await thread.say("ask");
        await assert.rejects(thread.answer("many"), /400/);
        same((await thread.answer(3)).join(""), "One thing. Seats: 3.");

        await thread.say("refund");
        await thread.answer(undefined, "cancelled");
        same(thread.last.outcome, { type: "cancelled" });
        await thread.say("refund");
        thread.addMessage({ id: "instead", role: "user", content: "never mind" });
        same(await thread.answer(undefined, "cancelled"), ["You said: never mind"]);
    """)


async def test_a_page_stops_a_turn_and_another_caller_cannot(page):
    await page("""
        const kept = ["user:slow never | assistant:First half. "];
        const status = async (response) => (await response).status;
        for (const Client of [Chat, Thread]) {
          const id = crypto.randomUUID(), named = { agent: "guarded", id, threadId: id };
          const [ann, bob] = ["ann", "bob"].map((key) => new Client({ ...named, key }));
          let ended = false;
          const running = ann.say("slow never").then(() => (ended = true));
          await until(() => ann.shown[0] === "First half. ");
          await bob.resumeStream?.();
          same([bob.messages, await status(bob.halt())], [[], 204]);
          same(await status(new Client(named).halt()), 401);
          same([await bob.say("history"), ended], [["nothing"], false]);
          await ann.halt();
          await running;
          same(await ann.say("history"), kept);
        }

        const chat = new Chat({ query: "?on_disconnect=stop" }), running = chat.sendMessage({ text: "slow never" });
        await until(() => chat.shown[0] === "First half. ");
        await Promise.all([chat.stop(), running]);
        same(await chat.say("history"), kept);
    """)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["drain", "crash"])
async def test_a_stream_resumes_after_the_page_reloads_and_the_server_restarts(run, node, tmp_path, number):
    """`slow` says the same again, and `fickle` and `then` do not. The first two pages of each kind reload."""
    flags = ["tests.support.chat_app:agents", "--vercel", "--ag-ui", "--no-tls", "--grace", 0.2, "--lease", 3]
    first = run(*flags).ready()
    script = """
        process.on("unhandledRejection", () => {}); // AG-UI's client has one for each stream that breaks
        const texts = ["slow go", "fickle go", "then go"];
        const before = [...texts.map(() => new Chat()), ...texts.map(() => new Thread())];
        const streams = before.map(async (client, index) => {
          await client.say(texts[index % 3]);
          if (index % 3 === 2) await (client.decide ?? client.answer).call(client, true);
        }).map((stream) => stream.catch(() => {}));
        await until(() => before.every((client) => /(half|Process \\d+)\\. $/.test(client.shown.at(-1))));
        touch("streaming");
        await Promise.all(streams);
        await until(() => existsSync("restarted"));
        const chats = before.slice(0, 2).map(({ id, messages }) => new Chat({ id, messages }));
        const threads = before.slice(3, 5).map(({ threadId, messages }) =>
          new Thread({ threadId, initialMessages: messages }));
        const after = [...chats, before[2], ...threads, before[5]];
        before[5].last = undefined;
        const resumed = [
          ...chats.map((chat) => chat.resumeStream()), before[2].sendMessage(),
          ...threads.map((thread) => thread.again()), before[5].answer(true),
        ];
        await until(() => after.every((client) => client.status === "streaming" || client.last));
        touch("go");
        await Promise.all(resumed);
        console.log(JSON.stringify(after.map((client) => [client.messages.length, client.shown.join("")])));
    """
    pages = asyncio.ensure_future(node(PAGES + script, url=first.addresses.http))
    try:
        await until(lambda: pages.done() or (tmp_path / "streaming").exists(), timeout=120)
        await asyncio.to_thread(first.stop, number)
        second = run(*flags, "--port", first.addresses.http.rpartition(":")[2]).ready()
        (tmp_path / "restarted").touch()
        shown = await pages
    finally:
        pages.cancel()
    anew = f"Process {second.process.pid}. Second half."
    assert shown == [
        [2, "First half. Second half."],
        [2, anew],
        [2, f"Before. tool-approval output-available{anew}"],
        [2, "First half. Second half."],
        [2, anew],
        [2, f"Before. {anew}"],
    ]


async def test_the_manual_s_pages_talk_to_the_example(serve, node):
    agent = runpy.run_path(str(ROOT / "examples" / "support.py"))["agent"]
    url = (await serve(agent, vercel=True, ag_ui=True, no_tls=True)).addresses.http
    vercel, ag_ui = (
        f'const token = "t";\n{one}'.replace("http://localhost:8443", url)
        for one in examples("chat.md", __file__)
    )
    script = """
        const chat = new Chat(options);
        await send(chat, "Where is order 7?");
        same(chat.shown, ["tool-find_order output-available", "Order 7 has shipped."]);
        await send(chat, "Refund it");
        const asking = chat.lastMessage;
        await send(chat, "Wait");
        assert.match(chat.error.message, /^The conversation waits for an answer/);
        await decide(chat, asking.parts[1], true);
        await until(() => chat.responses === 4);
        const done = ["tool-refund output-available", "The money is on its way."];
        same(new Chat({ messages: chat.messages.slice(0, -1) }).shown, done);
        same(new Chat({ messages: await load(chat.id) }).shown, done);
        same((await stop(chat))[1].status, 204);
    """
    await node(PAGES + vercel + script, url=url)
    script = """
        await send("Refund order 8");
        await assert.rejects(send("Wait"), /Answer the open/);
        agent.pendingInterrupts = []; // as after a reload
        await assert.rejects(send("Wait"), /409/);
        await agent.runAgent();
        await answer(false);
        same(agent.messages.at(-1).content, "I have left it as it is.");
        same((await stop()).status, 204);
    """
    await node(PAGES + ag_ui + script, url=url)

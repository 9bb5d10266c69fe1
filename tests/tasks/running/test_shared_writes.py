"""The chunks of a worker's tasks are stored together, and each task fares as if it wrote alone."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator

import pytest

from agentserve import skill
from agentserve.core.calls import Call
from agentserve.core.values import jsontext
from agentserve.storage.contract import ANY, Record, StoreError, StoreFull, Write
from agentserve.tasks import chunk_writer, lifecycle
from agentserve.tasks.record import Webhook, event_of
from tests.support.waiting import until


class Speakers:
    """Tasks that yield what they are told to, on a server whose appends can be held up."""

    def __init__(self):
        self.words = defaultdict(asyncio.Queue)
        self.ids, self.unwound = {}, set()
        self.batches = []
        self.reached, self.gate = asyncio.Event(), asyncio.Event()
        self.gate.set()

        @skill(task=True)
        async def speak(name: str) -> AsyncIterator[str]:
            try:
                while True:
                    if (word := await self.words[name].get()) is None:
                        return
                    yield word
                    self.words[name].task_done()
            finally:
                self.unwound.add(name)

        self.skill = speak

    async def start(self, node, elsewhere, *names):
        self.node = await node(self.skill, lease=600)
        self.store, heard = self.node.engine.store, []
        self.store.watchers["note"] = heard.append

        async def listens():
            """A store that begins to listen has every task read again, which the tests do not expect."""
            return await elsewhere.write(Write(Record("note", "n", 1, b""), ANY)) and "n" in heard

        await until(listens)
        self.append, self.store.append = self.store.append, self._held_up
        for name in names:
            self.ids[name] = await self.node.submit("speak", name=name)
        await until(lambda: set(self.words) == set(names))
        return self

    async def _held_up(self, kind, appends):
        self.batches.append({one.id for one in appends})
        self.reached.set()
        await self.gate.wait()
        return await self.append(kind, appends)

    async def say(self, word):
        """Returns once each has yielded it."""
        for words in self.words.values():
            words.put_nowait(word)
        await asyncio.gather(*(words.join() for words in self.words.values()))

    async def say_and_hold(self, word):
        """Returns with one append of every task's word held up."""
        attempts = self.node.engine.worker.attempts.values()
        await until(lambda: all(attempt.stored and attempt.refreshed.is_set() for attempt in attempts))
        self.gate.clear()
        self.reached.clear()
        await self.say(word)
        await self.reached.wait()
        assert self.batches[-1] == {*self.ids.values()}

    def end(self):
        for words in self.words.values():
            words.put_nowait(None)

    async def log(self, name):
        events = await self.node.engine.repository.events(self.ids[name], 0, 1000)
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        return [
            event_of(one).value if one.kind == "chunk" else one.kind for one in events if one.kind != "status"
        ]


@pytest.fixture
async def start(node, open_store):
    elsewhere = await open_store()
    return lambda *names: Speakers().start(node, elsewhere, *names)


class Watcher:
    def __init__(self, node, task):
        self.chunks, self.seen, self.reading = [], 0, asyncio.Event()
        self.reading.set()
        call = Call(None, None, jsontext.dumps({"task": task}), {}, "test")
        call.op = "task.watch"
        self.outcome = asyncio.create_task(node.dispatcher.dispatch(call, self._take))

    async def _take(self, event):
        self.seen = event.seq
        if event.kind == "chunk":
            self.chunks.append(event.value)
        await self.reading.wait()


async def test_watchers_see_chunks_once_they_are_stored_and_miss_none(start, node, monkeypatch):
    speakers = await start("ann", "bob")
    ann, bob = speakers.ids.values()
    other = await node(speakers.skill, lease=600)
    near, slow, far = Watcher(speakers.node, ann), Watcher(speakers.node, bob), Watcher(other, bob)
    await until(lambda: near.seen == slow.seen == far.seen == 2)
    slow.reading.clear()

    await speakers.say_and_hold("one")
    await speakers.say("two")
    assert (await other.send("task.get", task=ann))["seq"] == 2
    assert near.chunks == slow.chunks == far.chunks == []
    reads, log = [], speakers.store.log
    monkeypatch.setattr(speakers.store, "log", lambda *given: reads.append(given) or log(*given))
    speakers.gate.set()
    await until(lambda: near.chunks == far.chunks == ["one", "two"])
    await speakers.say("three")
    await until(lambda: near.chunks == far.chunks == ["one", "two", "three"])
    assert (reads, slow.chunks) == ([], ["one"])
    assert (await other.send("task.get", task=ann))["seq"] == 5

    slow.reading.set()
    speakers.end()
    for watcher in (near, slow, far):
        assert ((await watcher.outcome).seq, watcher.chunks) == (6, ["one", "two", "three"])


@pytest.mark.parametrize(
    ("made", "error"), [(True, StoreError), (False, StoreError), (False, StoreFull), (True, ValueError)]
)
async def test_after_a_shared_write_fails_each_chunk_is_stored_once(start, made, error):
    speakers = await start("ann", "bob")
    watcher, append = Watcher(speakers.node, speakers.ids["ann"]), speakers.append

    async def fail(kind, appends):
        speakers.append = append
        if made:
            await append(kind, appends)
        raise error("no reply")

    await until(lambda: watcher.seen == 2)
    speakers.append = fail
    await speakers.say_and_hold("one")
    for word in ("two", None):  # these wait behind the append
        speakers.words["bob"].put_nowait(word)
    await until(lambda: speakers.unwound)
    speakers.gate.set()
    await until(lambda: watcher.chunks == ["one"])
    speakers.words["ann"].put_nowait("two")
    await until(lambda: watcher.chunks == ["one", "two"])
    speakers.end()
    await watcher.outcome
    await speakers.node.settled(speakers.ids["bob"])
    assert await speakers.log("ann") == await speakers.log("bob") == ["one", "two", "result"]


async def test_a_task_that_was_changed_meanwhile_holds_up_no_other(start, node):
    speakers = await start("left", "cancelled", "erased", "lost", "labelled")
    other, ids = await node(speakers.skill, lease=600), speakers.ids
    watchers = {name: Watcher(speakers.node, task) for name, task in ids.items()}
    await until(lambda: all(watcher.seen == 2 for watcher in watchers.values()))
    await speakers.say_and_hold("one")
    tasks = other.engine.repository
    await other.send("task.cancel", task=ids["cancelled"])
    await tasks.erase(ids["erased"])
    await tasks.update(ids["lost"], lambda change: lifecycle.lose_attempt(change, other.engine.policy))
    await tasks.update(ids["labelled"], lambda change: setattr(change.task, "labels", {"a": "b"}))
    speakers.gate.set()
    await until(lambda: speakers.unwound == {"cancelled", "erased", "lost"})
    await until(lambda: watchers["labelled"].chunks)
    speakers.words["labelled"].put_nowait("two")
    await until(lambda: len(watchers["labelled"].chunks) == 2)
    speakers.end()

    codes = {name: (await each.outcome).value for name, each in watchers.items()}
    assert {name: (code and code["code"], watchers[name].chunks) for name, code in codes.items()} == {
        "left": (None, ["one"]),
        "cancelled": ("cancelled", []),
        "erased": ("task-not-found", []),
        "lost": ("interrupted", []),
        "labelled": (None, ["one", "two"]),
    }
    assert [await speakers.log(name) for name in ("cancelled", "erased", "lost")] == [
        ["error"],
        [],
        ["error"],
    ]
    assert (await tasks.load(ids["labelled"])).labels == {"a": "b"}


async def test_a_late_reply_to_an_append_does_not_hide_a_later_write_from_a_slow_watcher(start):
    speakers = await start("ann")
    tasks, task, append = speakers.node.engine.repository, speakers.ids["ann"], speakers.append
    watcher, overtaken = Watcher(speakers.node, task), asyncio.Event()
    await until(lambda: watcher.seen == 2)
    watcher.reading.clear()
    await speakers.say("one")
    await until(lambda: watcher.chunks)

    async def reply_late(kind, appends):
        outcomes = await append(kind, appends)
        await tasks.update(task, lambda change: lifecycle.log(change, "progress", b"{}"))
        overtaken.set()
        return outcomes

    speakers.append = reply_late
    await speakers.say("two")
    await overtaken.wait()
    watcher.reading.set()
    await until(lambda: watcher.seen == 5)
    speakers.end()
    assert ((await watcher.outcome).seq, watcher.chunks) == (6, ["one", "two"])


@pytest.mark.parametrize("replies", [True, False])
async def test_an_append_renews_a_lease_that_is_soon_due(start, replies):
    speakers = await start("ann")
    tasks, task, append = speakers.node.engine.repository, speakers.ids["ann"], speakers.append
    attempt, watcher = speakers.node.engine.worker.attempts[task], Watcher(speakers.node, task)
    await until(lambda: attempt.stored and attempt.refreshed.is_set() and watcher.seen == 2)
    before = await tasks.load(task)

    async def lose_reply(kind, appends):
        speakers.append = append
        await append(kind, appends)
        raise StoreError("no reply")

    speakers.append = append if replies else lose_reply
    attempt._lease_ends -= 155  # over a quarter of it
    await speakers.say("one")
    await until(lambda: watcher.chunks)
    renewed = await tasks.load(task)
    assert (renewed.lease > before.lease, renewed.revision) == (True, before.revision + 1)
    middle = (before.lease + renewed.lease) / 2
    assert [await tasks.due("leased", moment, 9) for moment in (middle, renewed.lease + 1)] == [[], [task]]

    await speakers.say("two")
    await until(lambda: len(watcher.chunks) == 2)
    later = await tasks.load(task)
    assert later.lease == renewed.lease if replies else later.lease > renewed.lease
    speakers.end()
    await watcher.outcome
    assert await speakers.log("ann") == ["one", "two", "result"]


async def test_a_crowd_is_stored_in_several_appends(start, monkeypatch):
    monkeypatch.setattr(chunk_writer, "_MOST_SOURCES", 2)
    speakers = await start(*"abcde")
    attempts = speakers.node.engine.worker.attempts.values()
    await until(lambda: all(attempt.stored and attempt.refreshed.is_set() for attempt in attempts))
    await speakers.say("one")
    await until(lambda: all(attempt.stored for attempt in attempts))
    assert [len(batch) for batch in speakers.batches] == [2, 2, 1]
    assert [await speakers.log(name) for name in "abcde"] == [["one"]] * 5


async def test_a_shutdown_stores_the_chunks_that_were_waiting(start, node):
    speakers = await start("ann")
    await speakers.say_and_hold("one")
    await speakers.say("two")
    stopping = asyncio.create_task(speakers.node.stop())
    await until(lambda: speakers.unwound)
    speakers.gate.set()
    await stopping
    speakers.node = await node(speakers.skill)
    assert await speakers.log("ann") == ["one", "two", "error"]


async def test_a_chunk_lists_its_task_for_a_webhook(start):
    speakers = await start("ann")
    tasks, task = speakers.node.engine.repository, speakers.ids["ann"]
    hook = Webhook("w", "https://example.com", cursor=2, retry_at=4e9)
    await tasks.update(task, lambda change: change.task.webhooks.append(hook))
    await until(lambda: (held := speakers.node.engine.worker.attempts[task]).task.webhooks and held.stored)
    assert await tasks.count("webhook") == 0
    await speakers.say("one")
    await until(lambda: tasks.count("webhook"))

"""Tasks in each store."""

import asyncio
import json
import time

import pytest

from agentserve.storage.contract import VALUE, Append, Record, Write
from agentserve.tasks import lifecycle
from agentserve.tasks.record import INDEXES, Change, Task, Webhook, new_task_id, owner_index
from agentserve.tasks.repository import TaskRepository
from tests.support.waiting import until


@pytest.fixture
def open_repository(open_store):
    async def start():
        return TaskRepository(await open_store())

    return start


def creation(created=100.0, key=None, **fields):
    task = Task(new_task_id(), "agent", "1.0.0", "skill", created, created, **fields)
    change = Change(task, entries={"params": b"\xff{}"})
    change.others = [Write(Record.value("key", key), None)] if key else []
    lifecycle.enqueue(change)
    return change


async def test_what_is_written_is_read_back_elsewhere_until_erased(open_repository):
    told = []
    writer, reader = await open_repository(), await open_repository()
    change = creation(owner="ann", lease=None, keep_until=5.0, webhooks=[Webhook("w", "https://example.com")])
    task = change.task
    with reader.listening(task.id, lambda: told.append(True)):
        assert await writer.write(change)
        await until(lambda: told)
    assert await reader.load(task.id) == task
    assert await reader.events(task.id, 0, 10) == change.events
    assert [await reader.entry(task.id, name) for name in ("params", "other")] == [b"\xff{}", None]
    assert [await reader.due(index, 1000, 10) for index in INDEXES] == [[], [task.id], [task.id]]
    assert await reader.queued(task.queue(), 10) == [task.id]
    await writer.erase(task.id)
    assert (await reader.load(task.id), await reader.entry(task.id, "params")) == (None, None)
    assert await reader.events(task.id, 0, 10) == await reader.found([owner_index("ann")], None, 10) == []
    assert [await reader.count(index) for index in INDEXES] == [0, 0, 0] and not await reader.queues()
    assert not await writer.write(Change(task))


async def test_a_stale_write_leaves_nothing(open_repository):
    tasks = await open_repository()
    change = creation()
    stale = Change(change.task.copy(), entries={"step": b"1"}, others=creation(key=b"value").others)
    assert await tasks.write(change)
    lifecycle.log(stale, "chunk", b"1")
    assert not await tasks.write(stale)
    assert len(await tasks.events(change.task.id, 0, 10)) == 1
    assert (await tasks.entry(change.task.id, "step"), await tasks.store.get(VALUE, "key")) == (None, None)


async def test_rival_writers_leave_no_gap_in_the_log(open_repository):
    rivals = [await open_repository() for _ in range(3)]
    await rivals[0].write(change := creation())
    task_id = change.task.id
    await asyncio.gather(
        *(tasks.update(task_id, lambda change: lifecycle.log(change, "chunk", b"0")) for tasks in rivals * 10)
    )
    assert [event.seq for event in await rivals[0].events(task_id, 0, 100)] == list(range(1, 32))
    assert [event.seq for event in await rivals[1].events(task_id, 5, 2)] == [6, 7]


async def test_a_task_and_its_key_are_stored_together(open_repository):
    rivals = [await open_repository() for _ in range(2)]
    written = await asyncio.gather(*(tasks.write(creation(key=b"%d" % n)) for n, tasks in enumerate(rivals)))
    assert sorted(written) == [False, True]
    assert (await rivals[0].store.get(VALUE, "key")).body == b"%d" % written.index(True)
    assert [*(await rivals[0].queues()).values()] == [1]


async def test_indexes_are_ordered_and_bounded(open_repository):
    store = await open_repository()
    changes = [creation(created, owner=owner) for created, owner in [(3, "ann"), (1, "ann"), (2, "ann2")]]
    for change in changes:
        await store.write(change)
    ids = [change.task.id for change in changes]
    anns, others = changes[0].task.queue(), changes[2].task.queue()
    assert await store.queues() == {anns.name: 2, others.name: 1}
    assert [await store.queued(anns, limit) for limit in (10, 1)] == [[ids[1], ids[0]], [ids[1]]]
    older, newer = sorted(ids[:2])
    assert [task.id for task in await store.found([owner_index("ann")], None, 10)] == [newer, older]
    assert [task.id for task in await store.found([owner_index("ann")], newer, 10)] == [older]


async def test_keys_swap_and_expire(open_store):
    store = await open_store()
    assert [await store.setdefault("shared", value) for value in (b"first", b"second")] == [b"first"] * 2
    first = await store.get(VALUE, "shared")
    assert not await store.write(Write(first, first.revision + 1, delete=True))
    assert await store.write(Write(Record.value("shared", b"brief", time.time() + 0.05), first.revision))
    await until(lambda: store.write(Write(Record.value("shared", b"again"), None)))
    await store.tidy()
    assert (await store.get(VALUE, "shared")).body == b"again"


def test_a_task_that_has_only_logged_chunks_is_encoded_whole():
    change = creation(owner="ann", labels={"seq": '"}é%d'}, progress={"done": 2**70}, lease=5.0, written=3)
    task, before = change.task, change.task.copy()
    change.now = 12.5
    lifecycle.log(change, "chunk", b"1")
    task.revision = 7
    assert Task.decode(body := before.template() % (b"12.5", 7, task.seq, 3)) == task
    assert before.after(Append(task.id, 6, 7, body, change.events)) == task
    assert len(body) == len(task.encode())  # no member comes twice


def test_a_view_keeps_users_values_exact_and_on_one_line():
    text, big = 'a"\u2028\0😀', 2**70 + 1
    task = Task("t", "agent", "1.0.0", "skill", 0.0, 0.0, labels={text: text}, status="succeeded")
    task.progress = {"done": big, "total": None, "message": text}
    [view] = map(json.loads, lifecycle.view(task, b"[%d]" % big).decode().splitlines())
    assert (view["labels"], view["progress"], view["result"]) == (task.labels, task.progress, [big])

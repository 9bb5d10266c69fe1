"""What every store must do."""

import asyncio
import time

from agentserve.tasks import lifecycle
from agentserve.tasks.record import INDEXES, Task, Webhook, new_task_id
from agentserve.tasks.repository import TaskRepository
from agentserve.tasks.store import Change, Swap, setdefault
from tests.support.waiting import until


def creation(created=100.0, swap=None, **fields):
    task = Task(new_task_id(), "agent", "1.0.0", "skill", created, created, revision=1, **fields)
    change = Change(task, entries={"params": b"\xff{}"}, swap=swap)
    lifecycle.enqueue(change)
    return change


async def test_what_is_written_is_read_back_elsewhere_until_erased(open_store):
    told = []
    writer, reader = await open_store(), await open_store(told.append)
    change = creation(owner="ann", lease=None, keep_until=5.0, webhooks=[Webhook("w", "https://example.com")])
    task = change.task
    assert await writer.write(change)
    assert await reader.load(task.id) == task
    assert await reader.events(task.id, 0, 10) == change.events
    assert [await reader.entry(task.id, name) for name in ("params", "other")] == [b"\xff{}", None]
    assert [await reader.due(index, 1000, 10) for index in INDEXES] == [[task.id]] * 3
    await until(lambda: task.id in told or None in told)
    await writer.erase(task.id)
    assert (await reader.load(task.id), await reader.entry(task.id, "params")) == (None, None)
    assert await reader.events(task.id, 0, 10) == await reader.owned("ann", None, 10) == []
    assert [await reader.count(index) for index in INDEXES] == [0, 0, 0]
    task.revision += 1
    assert not await writer.write(Change(task))


async def test_entries_are_read_by_their_prefix(open_store):
    store, change = await open_store(), creation()
    steps = {f"step:{number}": b"\xff%d" % number for number in range(2500)}
    change.entries |= steps | {"step": b"", "steq:1": b"", "answer:step:1": b""}
    await store.write(change)
    assert await store.entries(change.task.id, "step:") == steps
    assert await store.entries(new_task_id(), "step:") == {}


async def test_a_stale_write_leaves_nothing(open_store):
    store = await open_store()
    change = creation()
    assert await store.write(change)
    stale = Change(change.task, entries={"step": b"1"}, swap=Swap("key", None, b"value"))
    lifecycle.log(stale, "chunk", b"1")
    assert not await store.write(stale)
    assert len(await store.events(change.task.id, 0, 10)) == 1
    assert (await store.entry(change.task.id, "step"), await store.get("key")) == (None, None)


async def test_rival_writers_leave_no_gap_in_the_log(open_store):
    ledgers = [TaskRepository(await open_store()) for _ in range(3)]
    change = creation()
    await ledgers[0].store.write(change)
    task_id = change.task.id
    await asyncio.gather(
        *(
            repository.update(task_id, lambda change: lifecycle.log(change, "chunk", b"0"))
            for repository in ledgers * 10
        )
    )
    assert [event.seq for event in await ledgers[0].store.events(task_id, 0, 100)] == list(range(1, 32))
    assert [event.seq for event in await ledgers[1].store.events(task_id, 5, 2)] == [6, 7]


async def test_a_task_and_its_key_are_stored_together(open_store):
    stores = [await open_store() for _ in range(2)]
    changes = [creation(swap=Swap("key", None, b"%d" % number)) for number in range(2)]
    written = await asyncio.gather(
        *(store.write(change) for store, change in zip(stores, changes, strict=True))
    )
    assert sorted(written) == [False, True]
    assert await stores[0].get("key") == b"%d" % written.index(True)
    assert await stores[0].count("queued") == 1


async def test_indexes_are_ordered_and_bounded(open_store):
    store = await open_store()
    changes = [creation(created, owner=owner) for created, owner in [(3, "ann"), (1, "ann"), (2, "ann2")]]
    for change in changes:
        await store.write(change)
    ids = [change.task.id for change in changes]
    assert await store.due("queued", 2, 10) == ids[1:]
    assert await store.due("queued", 9, 1) == [ids[1]]
    older, newer = sorted(ids[:2])
    assert [task.id for task in await store.owned("ann", None, 10)] == [newer, older]
    assert [task.id for task in await store.owned("ann", newer, 10)] == [older]


async def test_keys_swap_and_expire(open_store):
    store = await open_store()
    assert [await setdefault(store, "shared", value) for value in (b"first", b"second")] == [b"first"] * 2
    assert not await store.swap(Swap("shared", b"second", None))
    assert await store.swap(Swap("shared", b"first", b"brief", time.time() + 0.05))
    await until(lambda: store.swap(Swap("shared", None, b"again")))
    await store.tidy()
    assert await store.get("shared") == b"again"

"""What SQLite's files still hold of deleted records."""

import asyncio
import contextlib
import random
import sqlite3
import subprocess
import sys

import pytest

from agentserve.storage.contract import ANY, Record, StoreError, Write
from agentserve.storage.sqlite import remnants
from agentserve.storage.sqlite import store as sqlite_store
from agentserve.storage.sqlite.store import SqliteStore

# Reads the files from another process, since closing one here would drop this process's locks.
COUNT = "import sys; print(sum(open(name, 'rb').read().count(b'SECRET') for name in sys.argv[1:]))"


def copies(folder):
    return int(subprocess.check_output([sys.executable, "-S", "-c", COUNT, *folder.glob("*.db*")]))


@pytest.fixture
def opened(stack, tmp_path):
    async def open_store():
        await (store := SqliteStore(tmp_path / "tasks.db")).open()
        stack.push_async_callback(store.close)
        return store

    return open_store


async def test_rows_that_moved_between_pages_leave_no_copy_while_others_write(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(remnants, "SLICE", 256 * 1024)
    store, other, chance, bodies = await opened(), await opened(), random.Random(1), {}

    def put(number):
        bodies[number] = (b"SECRET" if number % 2 else b"public") + b"x" * chance.randint(50, 600)
        return Write(Record("note", str(number), 1, bodies[number]), ANY)

    await store.write(*map(put, range(6000)))
    await store.write(*map(put, chance.sample(range(6000), 6000)))
    await other.write(*(put(n)._replace(delete=True) for n in range(5999, 0, -2)))
    assert remnants.empty_wal(store.path) and copies(tmp_path), "secure_delete has become enough"

    async def rewrite(writer, numbers):
        for number in numbers:
            await writer.write(put(number))

    await asyncio.gather(store.purge(), other.purge(), rewrite(other, range(0, 600, 2)))
    assert not copies(tmp_path)
    for writer in (store, other):
        await writer.write(*map(put, range(0, 6000, 20)))
    assert not copies(tmp_path)
    kept = {int(record.id): record.body async for record in store.scan("note")}
    assert kept == {number: body for number, body in bodies.items() if number % 2 == 0}
    assert store._read("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("own", [True, False])
async def test_cached_pages_do_not_bring_copies_back(opened, tmp_path, own):
    store, chance = await opened(), random.Random(2)
    purger = store if own else await opened()

    def put(number):
        body = (b"SECRET" if number % 2 else b"public") + b"x" * chance.randint(50, 600)
        return Write(Record("note", str(number), 1, body), ANY)

    await store.write(*map(put, range(3000)))
    await store.write(*map(put, chance.sample(range(3000), 3000)))
    await store.write(*(put(n)._replace(delete=True) for n in range(2999, 0, -2)))
    kept = [record._replace(revision=2) async for record in store.scan("note")]
    assert await purger._writer.write(lambda db: remnants.clear_slice(db, tmp_path / "tasks.db", 0), "purges")
    await store.write(*(Write(record, ANY) for record in kept))
    assert remnants.empty_wal(store.path) and not copies(tmp_path)


async def test_what_has_expired_goes_too_and_a_long_reader_is_named(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_store, "_PURGE_TRIES", 1)
    store = await opened()
    await store.write(Write(Record.value("key", b"SECRET", expires=1), ANY))
    with contextlib.closing(sqlite3.connect(store.path)) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM records").fetchall()
        with pytest.raises(StoreError, match="backup"):
            await store.purge()
    assert copies(tmp_path)
    await store.purge()
    assert not copies(tmp_path)

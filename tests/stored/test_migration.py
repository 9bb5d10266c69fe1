"""A migration that is killed at any point is completed by the next start, and loses nothing."""

import asyncio
import contextlib
import itertools
import json
import shutil
import sqlite3
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from redis.asyncio import Redis

from agentserve.security.signing.replica_keys import ReplicaKeys
from agentserve.storage.contract import VALUE
from agentserve.storage.open import choose_store
from agentserve.tasks.record import INDEXES, Task, owner_index
from tests.stored.samples import run_redis, run_sql, text_of

SITE = SimpleNamespace(host="site.invalid")
VECTORS = b"\xff\0\n\0\xc3"

# For each folder in turn, a child is killed one step later than the last. It prints how many were.
KILLED = """
import os, signal, sqlite3, sys
from pathlib import Path
from agentserve.storage.sqlite import schema

def step(*_):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)

def traced(*arguments, connect=sqlite3.connect, **options):
    db = connect(*arguments, **options)
    db.set_trace_callback(lambda text: text in seen or seen.add(text) or step())
    return db

sqlite3.connect, seen = traced, set()
sys.addaudithook(lambda event, _: event == "os.remove" and step())
for left, folder in enumerate(map(Path, sys.argv[1:])):
    if not os.fork():
        schema.prepare(folder / "tasks.db", folder / "catalogue.db")
        os._exit(0)
    if not os.wait()[1]:
        sys.exit(print(left))
"""


def listings(task):
    """A task stays in the indexes of format 1, and in one that has it written anew, until it is."""
    before = {task.queue().name: "queued", "leased": "timer"}
    old = {before.get(name, name): at for name, at in task.indexes().items()}
    return {name: old[name] for name in old.keys() & {"queued", *INDEXES, owner_index(task.owner)}} | {
        "migrated": 0
    }


async def contents(url, folder=None):
    """All that a store holds once it has been opened. An expiry may differ by the migration's length."""
    store = choose_store(url, lambda: folder, registry=True)
    await store.open()
    try:
        found = {}
        for kind in ("task", "value", "registry"):
            async for record in store.scan(kind):
                parts = await store.log(kind, record.id, 0, 99), await store.entries(kind, record.id, "")
                found[kind, record.id] = record._replace(expires=bool(record.expires)), *parts
        tasks = [Task.decode(record.body) for record, *_ in found.values() if record.kind == "task"]
        for index in {"queued", "migrated", *INDEXES, *(owner_index(task.owner) for task in tasks)}:
            listed = sorted((listings(task)[index], task.id) for task in tasks if index in listings(task))
            assert await store.due("task", index, 1e300, 99) == [id for _, id in listed]
        for task in tasks:
            assert found["task", task.id][0].indexes == pytest.approx(listings(task), abs=1e-3)
        assert len(tasks) == 7 and (VALUE, "registry-secret") in found
        assert found["registry", "entry:ledger"][0].body.endswith(b"}\n" + VECTORS)
        return found
    finally:
        await store.close()


async def test_sqlite_killed_at_each_statement(tmp_path):
    (old := tmp_path / "old").mkdir()
    for name in ("tasks", "catalogue"):
        run_sql(old / f"{name}.db", text_of(f"{name}.sql", SITE))
    run_sql(old / "catalogue.db", f"UPDATE rows SET vectors = x'{VECTORS.hex()}' WHERE key = 'entry:ledger'")
    folders = [shutil.copytree(old, tmp_path / str(number)) for number in range(60)]
    ran = subprocess.run([sys.executable, "-c", KILLED, *folders], capture_output=True, check=True)
    whole = await contents(None, old)
    assert int(ran.stdout) > 30
    for folder in folders[: int(ran.stdout)]:
        assert await contents(None, folder) == whole
        assert not (folder / "catalogue.db").exists()


@pytest.fixture
def restore(shared_redis, redis_store_url):
    def load():
        with shared_redis.client() as client:
            client.flushall()
            run_redis(
                shared_redis, text_of("tasks.redis.jsonl", SITE) + text_of("catalogue.redis.jsonl", SITE)
            )
            client.hset("agentserve:catalogue:vectors", "entry:ledger", VECTORS)
        return redis_store_url

    return load


class Killed(BaseException):
    pass


async def test_redis_cut_off_at_each_script_and_completed_by_rivals(restore, shared_redis, monkeypatch):
    monkeypatch.setattr("agentserve.storage.redis.migrations._BATCH", 4)
    whole, evalsha = await contents(restore()), Redis.evalsha
    for point in itertools.count(1):
        url, calls = restore(), itertools.count()

        def dying(*arguments, calls=calls, point=point):
            if next(calls) == point:
                raise Killed
            return evalsha(*arguments)

        with monkeypatch.context() as patched, contextlib.suppress(Killed):
            patched.setattr(Redis, "evalsha", dying)
            await (store := choose_store(url, None)).open()
            await store.close()
            break
        with shared_redis.client() as client:
            assert client.get("agentserve:format") not in (b"1", b"2")  # so neither version writes
        assert await asyncio.gather(contents(url), contents(url)) == [whole, whole]
    assert point > 10


async def test_the_keys_of_replicas_that_are_still_running_stay_published(restore, shared_redis, stack):
    store, key = choose_store(restore(), None), {"kid": "old", "x": "1"}
    with shared_redis.client() as client:
        client.zadd("agentserve:signing-keys", {json.dumps(key): int(time.time()) + 600})
    await store.open()
    stack.push_async_callback(store.close)
    assert await ReplicaKeys(store).exchange([{"kid": "new"}]) == [{"kid": "new"}, key]


async def test_a_server_that_is_no_registry_leaves_a_catalogue_alone(tmp_path):
    run_sql(tmp_path / "catalogue.db", "CREATE TABLE books (title)")
    await (store := choose_store(None, lambda: tmp_path)).open()
    await store.close()
    with contextlib.closing(sqlite3.connect(tmp_path / "catalogue.db")) as db:
        assert db.execute("SELECT name FROM sqlite_master").fetchall() == [("books",)]

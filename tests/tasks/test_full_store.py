"""Real servers whose store is full: SQLite under `ulimit -f`, and Redis at its `maxmemory`."""

import asyncio
import itertools

import pytest

from tests.support.processes import COMMAND
from tests.support.waiting import until
from tests.support.wires.http import http_client

APP = """
import asyncio, os
from agentserve import Context, skill

@skill(task=True)
async def keep(text: str) -> int:
    return len(text)

@skill(task=True, concurrency=2)
async def hold(text: str = "", size: int = 1) -> str:
    open(f"held-{size}", "w").close()
    while not os.path.exists("release"):
        await asyncio.sleep(0.02)
    return "y" * size

@skill(task=True, resume=True)
async def ask(ctx: Context, text: str = "") -> str:
    return await ctx.ask("Well?", str)

@skill
async def echo(text: str) -> str:
    return text
"""
MIB = 1024 * 1024
LARGE = "private " * 31_250  # 250 kB


class Limited:
    """A server on a store with room for about `room` bytes."""

    def __init__(self, run, stack, folder, redis):
        (folder / "app.py").write_text(APP)
        self._run, self._stack, self.folder, self.redis = run, stack, folder, redis

    async def start(self, *flags, room=8 * MIB):
        store = self.redis.url if self.redis else f"sqlite:///{self.folder}/tasks.db"
        command = COMMAND if self.redis else ["prlimit", f"--fsize={room}", *COMMAND]
        flags = ["--no-tls", "--no-grpc", "--mqtt", "off", "--grace", 0.1, "--store", store, *flags]
        self.server = self._run("app", *flags, command=command).ready()
        self.http = await self._stack.enter_async_context(http_client(self.server))
        self.http.headers["connection"] = "close"  # so that every worker is met
        if self.redis and not self.redis.client().info()["maxmemory"]:
            self.set_maxmemory(self.redis.client().info()["used_memory"] + room)

    def set_maxmemory(self, size):
        with self.redis.client() as client:
            client.config_set("maxmemory", size)

    async def submit(self, skill="keep", **params):
        """The task's path, or None if it is refused."""
        reply = await self.http.post(f"/app/{skill}", json=params)
        assert reply.status_code in (202, 503), reply.text
        return f"/tasks/{reply.json()['id']}" if reply.is_success else None

    async def fill(self, text=LARGE, skill="keep", at_once=1):
        tasks = []
        while None not in tasks:
            tasks += await asyncio.gather(*(self.submit(skill, text=text) for _ in range(at_once)))
        if self.redis:  # its use wavers, with its clients' buffers
            self.set_maxmemory(self.redis.client().info()["maxmemory"] * 3 // 4)
        return [*filter(None, tasks)]

    async def delete(self, tasks):
        for start in range(0, len(tasks), 20):
            replies = await asyncio.gather(*map(self.http.delete, tasks[start : start + 20]))
            assert {reply.status_code for reply in replies} == {204}

    async def reaches(self, task, status):
        async def reached():
            return (await self.http.get(task)).json()["status"] == status

        await until(reached, f"{task} to be {status}", timeout=60)

    async def is_ready(self):
        return (await self.http.get("/readyz")).is_success


@pytest.fixture(params=["sqlite", "redis"])
def store(request, run, stack, tmp_path, start_redis):
    return Limited(run, stack, tmp_path, start_redis() if request.param == "redis" else None)


@pytest.fixture
def sqlite(run, stack, tmp_path):
    return Limited(run, stack, tmp_path, None)


async def test_deleting_makes_room_and_the_server_says_so_once(store):
    await store.start()
    small = [await store.submit(text="") for _ in range(5)]
    tasks = await store.fill()
    assert len(tasks) > 15
    for task in small:  # an erase that works does not show that a submit would
        assert await store.submit(text=LARGE) is None
        await store.delete([task])
        assert "the task store is full" in (await store.http.get("/readyz")).text
    assert (await store.http.post("/app/echo", json={"text": "hi"})).json() == "hi"
    await store.delete(tasks)
    assert await store.submit(text=LARGE)
    await until(store.is_ready)
    log = store.server.stderr
    assert (log.count("store is full"), log.count("has room again")) == (1, 1), log
    assert ("maxmemory" if store.redis else "ulimit -f") in log


async def test_a_caller_is_erased_from_a_full_store(store):
    guarded = 'Agent("app", skills=[keep], auth=lambda _: Principal("ann"))'
    (store.folder / "app.py").write_text(
        f"{APP}from agentserve import Agent, Principal\nagents = [{guarded}]"
    )
    await store.start()
    await store.fill()
    assert (await store.http.delete("/-/me")).status_code == 204
    assert (await store.http.get("/tasks")).json()["tasks"] == []
    assert not any(b"private" in path.read_bytes() for path in store.folder.glob("tasks.db*"))
    assert await store.submit(text=LARGE)


async def test_tasks_expire_and_make_room(store):
    await store.start("--task-retention", 10)
    if store.redis:  # the limit comes down on tasks that have finished
        store.set_maxmemory(0)
        tasks = [await store.submit(text=LARGE) for _ in range(32)]
        await store.reaches(tasks[-1], "succeeded")
        store.set_maxmemory("6mb")
        await store.submit(text=LARGE)
    else:
        tasks = await store.fill(at_once=8)

    async def all_gone():
        await asyncio.sleep(0.2)
        return all([(await store.http.get(task)).status_code == 404 for task in tasks])

    await until(all_gone, timeout=90)
    assert await store.submit(text=LARGE)


async def test_idempotency_keys_expire_and_make_room(store):
    await store.start("--idempotency-retention", 5, room=4 * MIB)
    keys = map(str, itertools.count())

    async def call():
        headers = {"idempotency-key": next(keys)}
        return await store.http.post("/app/echo", json={"text": LARGE}, headers=headers)

    while (await call()).is_success:
        pass
    await until(store.is_ready, timeout=60)
    await until(lambda: store.submit(text=LARGE), timeout=60)


async def test_tasks_in_every_state_are_deleted_and_overwritten(store):
    await store.start()
    parked = await store.submit("ask", text=LARGE)
    await store.reaches(parked, "input-required")
    running = await store.submit("hold", text=LARGE)
    await store.reaches(running, "running")
    await store.delete([parked, running, *await store.fill(skill="hold")])
    assert await store.submit(text="x" * len(LARGE))
    assert store.server.stop() == 0
    assert not any(b"private " in file.read_bytes() for file in store.folder.glob("tasks.db*"))


async def test_small_changes_get_through_and_a_large_result_waits_for_room(store):
    await store.start()
    asking, unwanted = await store.submit("ask"), await store.submit("ask")
    small, large = await store.submit("hold"), await store.submit("hold", size=MIB * 6 // 5)
    for task in (asking, unwanted):
        await store.reaches(task, "input-required")
    for task in (small, large):
        await store.reaches(task, "running")
    tasks = await store.fill()
    await store.fill("x" * 10_000)
    assert (await store.http.post(f"{unwanted}/cancel")).json()["status"] == "cancelled"
    assert (await store.http.post(f"{asking}/answer", json={"question": "q1", "data": "yes"})).is_success
    (store.folder / "release").touch()
    await store.reaches(small, "succeeded")
    assert (await store.http.get(large)).json()["status"] == "running"
    await store.delete(tasks)
    for task in (large, asking):
        await store.reaches(task, "succeeded")


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_server_starts_on_a_full_store_and_erases(store, workers):
    await store.start("--workers", workers, "--lease", 2)
    cut_off = await store.submit("hold")
    await until((store.folder / "held-1").exists)
    tasks = await store.fill(at_once=4)
    store.server.kill()
    await store.start("--workers", workers, "--lease", 2)
    await store.fill()
    await store.reaches(cut_off, "failed")
    await store.delete(tasks)
    await store.reaches(await store.submit(text=LARGE), "succeeded")


async def test_many_small_tasks_are_deleted(sqlite):
    await sqlite.start(room=MIB // 2)
    tasks = await sqlite.fill("x", at_once=20)
    assert len(tasks) > 100
    await sqlite.delete(tasks)
    assert await sqlite.submit(text="x")
    await until(sqlite.is_ready)


async def test_one_huge_task_is_deleted_and_a_second_does_not_make_the_store_full(sqlite):
    await sqlite.start(room=20 * MIB)
    huge = await sqlite.submit(text=LARGE * 60)
    assert await sqlite.submit(text=LARGE * 60) is None
    assert await sqlite.is_ready() and "no room for a write" in sqlite.server.stderr
    await sqlite.fill()
    await sqlite.delete([huge])
    assert await sqlite.submit(text=LARGE * 50)

"""Real processes that are killed by their tasks, hold the GIL, or see the clock step. Runs on every store."""

import asyncio
import contextlib
import os
import shutil
import signal

import httpx2
import pytest

from agentserve.tasks.record import event_of
from agentserve.tasks.repository import TaskRepository
from tests.support.processes import ROOT
from tests.support.waiting import until


class Site:
    def __init__(self, folder, run, store_url, tasks, http):
        self.folder, self.tasks, self.http = folder, tasks, http
        self._run, self._store_url = run, store_url
        shutil.copy(ROOT / "tests/support/strain_app.py", folder)
        self.touch("notes")

    async def start(self, *flags, **options):
        usual = ["--no-tls", "--no-grpc", "--no-unix", "--store", self._store_url]
        self.server = await asyncio.to_thread(self._run("strain_app", *usual, *flags, **options).ready)
        return self.server

    def touch(self, name):
        (self.folder / name).touch()

    def notes(self):
        return (self.folder / "notes").read_text().split()

    def step_clock(self, seconds):
        (self.folder / "new-clock").symlink_to(str(seconds))
        (self.folder / "new-clock").replace(self.folder / "clock")

    async def submit(self, skill, **params):
        response = await self.http.post(f"{self.server.addresses.http}/strain/{skill}", json=params)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    async def reached(self, task, condition):
        async def there():
            return condition(found := await self.tasks.load(task)) and found

        return await until(there, timeout=90)

    async def outcome(self, task):
        found = await self.reached(task, lambda task: task.finished)
        [last] = await self.tasks.events(task, found.seq - 1, 1)
        return event_of(last).value["code"] if last.kind == "error" else event_of(last).value


@pytest.fixture
async def site(tmp_path, run, store_url, open_store):
    async with httpx2.AsyncClient(trust_env=False, timeout=90) as http:
        yield Site(tmp_path, run, store_url, TaskRepository(await open_store()), http)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_task_whose_function_never_began_runs_after_a_restart(site, number):
    flags = ["--threads", 2, "--task-concurrency", 4, "--grace", 1, "--lease", 1, "--task-attempts", 1]
    server = await site.start(*flags)
    tasks = [await site.submit("blocking", number=n) for n in range(8)]
    tasks.append(await site.submit("dependent", number=8))
    await until(lambda: sorted(site.notes()) == ["0", "1", "waits"])
    await site.reached(tasks[8], lambda task: not task.begun)
    await asyncio.to_thread(server.stop, number)
    site.touch("open")
    await site.start(*flags)
    assert [await site.outcome(task) for task in tasks] == ["interrupted"] * 2 + [*range(2, 9)]
    assert sorted(site.notes()) == [*"012345678", "waits", "waits"]


async def test_a_poison_task_uses_up_its_own_attempts_only(site):
    server = await site.start("--lease", 1)
    tasks = [await site.submit("innocent", number=n) for n in range(5)] + [await site.submit("poison")]
    tasks += [await site.submit("innocent", number=n) for n in range(5, 10)]
    for _ in range(2):  # after one crash they all run at once again
        pid = server.process.pid
        await until(lambda pid=pid: sum(note.endswith(f"-{pid}") for note in site.notes()) == 11)
        site.touch(f"kill-{pid}")
        await asyncio.to_thread(server.process.wait, 60)
        server = await site.start("--lease", 1)
    site.touch(f"open-{server.process.pid}")
    await until(lambda: f"poison-{server.process.pid}" in site.notes())
    await site.reached(tasks[5], lambda task: not task.accompanied)
    site.touch(f"kill-{server.process.pid}")
    await asyncio.to_thread(server.process.wait, 60)
    server = await site.start("--lease", 1)
    site.touch(f"open-{server.process.pid}")
    assert [await site.outcome(task) for task in tasks] == [*range(5), "interrupted", *range(5, 10)]
    assert sum(note.startswith("poison") for note in site.notes()) == 3
    assert [tasks[5] in line for line in server.stderr.splitlines() if "It has ended" in line] == [True]


async def test_a_new_poison_task_does_not_end_another_at_its_last_attempt(site):
    flags = ["--lease", 1, "--task-attempts", 2]
    server = await site.start(*flags)
    innocent = await site.submit("innocent", number=7)
    await until(site.notes)
    server.kill()
    server = await site.start(*flags)
    await until(lambda: len(site.notes()) == 2)
    poison = await site.submit("poison")
    await site.reached(innocent, lambda task: task.accompanied)
    for _ in range(2):
        await until(lambda pid=server.process.pid: f"poison-{pid}" in site.notes())
        await site.reached(poison, lambda task: not task.accompanied)
        site.touch(f"kill-{server.process.pid}")
        await asyncio.to_thread(server.process.wait, 60)
        server = await site.start(*flags)
        site.touch(f"open-{server.process.pid}")
    assert [await site.outcome(task) for task in (innocent, poison)] == [7, "interrupted"]


async def test_a_task_that_finishes_a_step_before_each_crash_fails_no_other_and_comes_to_an_end(site):
    server = await site.start("--lease", 1)
    leak, innocent = await site.submit("leak"), await site.submit("innocent", number=7)
    for crash in range(5):
        pid = server.process.pid
        await until(lambda pid=pid: f"leak-{pid}" in site.notes())
        if crash < 2:
            await until(lambda pid=pid: f"innocent-{pid}" in site.notes())
        site.touch(f"kill-{pid}")
        await asyncio.to_thread(server.process.wait, 60)
        await site.reached(leak, lambda task: task.lease < site.tasks.store.clock())
        server = await site.start("--lease", 1)
        if crash:
            site.touch(f"open-{server.process.pid}")
    assert [await site.outcome(task) for task in (leak, innocent)] == ["interrupted", 7]


async def test_a_step_that_holds_the_gil_neither_runs_twice_nor_fails_its_neighbour(site):
    await site.start("--lease", 1)
    neighbour = await site.submit("waiting", number=1)
    await until(site.notes)
    first, second = site.server, await site.start("--lease", 1)
    site.server = first
    greedy = await site.submit("greedy", seconds=4)
    assert await site.outcome(greedy) == 4
    site.touch("open")
    assert await site.outcome(neighbour) == 1
    assert site.notes() == ["1", "begin", "end"]
    assert f"Process {first.process.pid} runs but does not renew" in second.stderr


async def test_a_call_that_holds_the_gil_keeps_its_idempotency_key(site):
    servers = [await site.start("--lease", 1) for _ in range(2)]

    async def call(server):
        url = f"{server.addresses.http}/strain/greedy_call"
        return await site.http.post(url, json={"seconds": 3}, headers={"idempotency-key": "k"})

    async def repeated():
        return (await call(servers[1])).is_success

    first = asyncio.create_task(call(servers[0]))
    await until(site.notes)
    await until(repeated, timeout=90)
    assert (await first).json() == 3 and site.notes() == ["begin", "end"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_process_that_is_dead_or_stopped_loses_its_task_whatever_it_has_forked(site, number):
    await site.start("--lease", 1)
    task = await site.submit("forking")
    [pid] = await until(site.notes)
    await site.reached(task, lambda task: task.revision > 3)  # it is not in the middle of a write
    os.kill(int(pid), number)
    with contextlib.ExitStack() as stack:
        stack.callback(site.server.kill)
        await site.start("--lease", 1)
        assert await site.outcome(task) == "again"


async def test_a_step_of_the_clock_ends_no_lease_and_keeps_no_dead_one(site, store_url):
    stepped = {"env": {"STEPPED_CLOCK": "1"}}
    first = await site.start("--lease", 1, **stepped)
    tasks = [await site.submit("waiting", number=1), await site.submit("innocent", number=2)]
    await until(lambda: len(site.notes()) == 2)
    await site.start("--lease", 1, **stepped)
    for seconds in (3600, -3600, 7200):
        revision = (await site.tasks.load(tasks[0])).revision
        site.step_clock(seconds)
        await site.reached(
            tasks[0], lambda task, revision=revision: task.revision > revision + 4 or task.finished
        )
    assert len(site.notes()) == 2
    site.touch("open")
    assert await site.outcome(tasks[0]) == 1
    first.kill()
    site.step_clock(0)
    site.touch(f"open-{site.server.process.pid}")
    assert await site.outcome(tasks[1]) == 2

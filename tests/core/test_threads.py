import asyncio
import contextlib
import contextvars
import gc
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from typing import Annotated

import anyio.from_thread
import pytest

from agentserve import Agent, Context, Depends, SyncContext, current_context, skill
from agentserve.core import threads
from agentserve.core.dispatch import in_flight
from agentserve.testing import TestClient
from tests.support.waiting import LONG, until

tenant = contextvars.ContextVar("tenant")


def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        yield connection


Database = Annotated[sqlite3.Connection, Depends(database)]


async def nothing():
    await asyncio.sleep(0)


@pytest.mark.parametrize("size", [1, 4])
async def test_a_sqlite_connection_from_a_dependency_serves_its_sync_skill(direct, size):
    def double(n: int, db: Database, _: Annotated[None, Depends(nothing)]) -> int:
        return db.execute("select 2 * ?", [n]).fetchone()[0]

    call = await direct(double, threads=size)
    assert await asyncio.gather(*(call(n=n) for n in range(120))) == list(range(0, 240, 2))


async def test_it_serves_a_stream_and_a_dependency_that_does_not_yield(direct):
    def count(a: Database, b=Depends(lambda: sqlite3.connect(":memory:"))) -> Iterator[int]:  # noqa: B008
        with contextlib.closing(b):
            for db in (a, b, a):
                yield db.execute("select 1").fetchone()[0]

    call = await direct(count, threads=2)
    assert await asyncio.gather(*(call() for _ in range(12))) == [[1, 1, 1]] * 12


def test_it_serves_the_steps_of_a_task_on_each_run_and_a_lifespan(tmp_path):
    @skill(task=True, resume=True)
    def confirm(ctx: SyncContext, db: Database) -> list[int]:
        first = ctx.step("first", lambda: db.execute("select 1").fetchone()[0])
        number = ctx.ask("Which?", int)
        return [first, ctx.step("second", lambda: db.execute("select ?", [number]).fetchone()[0])]

    with TestClient(Agent("a", skills=[confirm], lifespan=database)) as client:
        assert client.check_replay("a/confirm", {}, answers=[7]) == [1, 7]


async def test_an_async_skills_sync_dependency_is_cleaned_up_on_its_own_thread(direct):
    everyone, lock = asyncio.Barrier(12), threading.local()

    def locked():
        assert not hasattr(lock, "held")
        lock.held = threading.RLock()
        with lock.held:
            yield
        del lock.held

    async def wait(_: Annotated[None, Depends(locked)], db: Database) -> str:
        await everyone.wait()
        return "done"

    call = await direct(wait, threads=2)
    assert await asyncio.gather(*(call() for _ in range(12))) == ["done"] * 12


@pytest.mark.parametrize("is_async", [False, True])
async def test_dependencies_and_the_skill_share_context_variables(direct, is_async):
    seen = []

    @contextlib.contextmanager
    def setting(value):
        seen.append(tenant.get(None))
        token = tenant.set(value)
        yield
        seen.append(tenant.get())
        tenant.reset(token)

    async def outer():
        yield
        seen.append(tenant.get(None))

    def first(_=Depends(outer)):  # noqa: B008
        with setting("first"):
            yield

    async def second(_=Depends(first)):  # noqa: B008
        with setting("second"):
            yield

    def third(_=Depends(second)):  # noqa: B008
        with setting("third"):
            yield

    def blocking(_=Depends(third)) -> None:  # noqa: B008
        seen.append(tenant.get())
        tenant.set("skill")

    async def awaiting(_=Depends(third)) -> None:  # noqa: B008
        blocking()

    call = await direct(awaiting if is_async else blocking)
    assert [await call(), await call()] == [None, None]
    assert seen == [None, "first", "second", "third", "skill", "second", "first", None] * 2


async def test_calls_begin_no_faster_than_they_end(direct):
    open_now, most = set(), []

    def connection():
        open_now.add(mine := object())
        most.append(len(open_now))
        yield
        open_now.remove(mine)

    def use(_: Annotated[None, Depends(connection)]) -> None: ...

    call = await direct(use, threads=3)
    await asyncio.gather(*(call() for _ in range(60)))
    assert (len(most), max(most) <= 3) == (60, True)


async def test_a_call_that_lent_its_place_goes_on_although_all_others_wait_for_its_dependency(
    direct, monkeypatch
):
    monkeypatch.setattr(threads, "_OVERDRAW_AFTER_SECONDS", 0.01)
    only_connection, blocked = threading.Lock(), []

    def connection():
        blocked.append(only_connection.locked())
        with only_connection:
            yield

    async def slow(_: Annotated[None, Depends(connection)]):
        await until(lambda: True in blocked)

    def use(_: Annotated[None, Depends(slow)]) -> str:
        return "done"

    call = await direct(use, threads=1)
    assert await asyncio.gather(call(), call(), call()) == ["done"] * 3


async def test_so_do_its_steps(direct, monkeypatch):
    monkeypatch.setattr(threads, "_OVERDRAW_AFTER_SECONDS", 0.01)
    only_connection, blocked = threading.Lock(), []

    def connection():
        blocked.append(only_connection.locked())
        with only_connection:
            yield

    async def use(ctx: Context, _: Annotated[None, Depends(connection)]) -> str:
        await until(lambda: True in blocked)
        return await ctx.step("query", str, "done")

    call = await direct(use, threads=1)
    assert await asyncio.gather(call(), call(), call()) == ["done"] * 3


async def test_a_dependencys_context_lends_the_skills_place_and_outlasts_a_cancel():
    log, asked = [], asyncio.Event()

    def helper(ctx: SyncContext):
        try:
            yield ctx
        finally:
            log.append(ctx.step("note", nothing))

    def wait(ctx: Annotated[SyncContext, Depends(helper)]) -> None:
        async def forever():
            asked.set()
            await asyncio.Future()

        ctx.step("wait", forever)

    def quick() -> str:
        return "answered"

    async with TestClient(Agent("a", skills=[wait, quick]), threads=1) as client:
        waiting = asyncio.create_task(client.call("a/wait"))
        await asked.wait()
        assert await client.call("a/quick") == "answered"
        waiting.cancel()
        await until(lambda: log == [None])


async def test_a_thread_of_an_async_skill_does_not_get_its_dependencys_context(direct):
    def given(ctx: SyncContext):
        return ctx

    async def look(ctx: Context, other: Annotated[SyncContext, Depends(given)]) -> bool:
        return await ctx.step("look", current_context) is other

    assert await (await direct(look))() is False


async def test_clean_up_waits_for_a_skill_that_shutdown_abandoned(direct, monkeypatch):
    monkeypatch.setattr(in_flight, "_CLEAN_UP_SECONDS", 0.01)
    log, release = [], threading.Event()

    def connection():
        try:
            yield
        finally:
            log.append("closed")

    def stuck(_: Annotated[None, Depends(connection)]) -> None:
        log.append("begun")
        release.wait(LONG)
        log.append("returned")

    call = await direct(stuck)
    running = asyncio.create_task(call())
    await until(lambda: log)
    await call.dispatcher.drain(0)
    assert (await running).code == "interrupted"
    release.set()
    await until(lambda: len(log) == 3)
    assert log == ["begun", "returned", "closed"]


async def test_a_dependencys_value_is_freed_without_the_collector(direct):
    class Model: ...

    made = weakref.WeakSet()

    def model():
        made.add(value := Model())
        yield value

    def use(value: Annotated[Model, Depends(model)]) -> int:
        return len(made)

    call = await direct(use)
    gc.disable()
    try:
        assert await call() == 1
        await until(lambda: not made, timeout=10)
    finally:
        gc.enable()


async def test_anyio_reaches_the_servers_loop_from_a_skill_and_a_dependency(direct):
    loop, both = asyncio.get_running_loop(), asyncio.Barrier(2)

    def found():
        yield anyio.from_thread.run_sync(asyncio.get_running_loop)
        anyio.from_thread.run(nothing)

    def meet(other=Depends(found)) -> bool:  # noqa: B008
        anyio.from_thread.check_cancelled()
        anyio.from_thread.run(both.wait)  # with one place, which the first must lend
        return other is loop

    call = await direct(meet, threads=1)
    assert await asyncio.gather(call(), call()) == [True, True]


async def test_a_timeout_reaches_anyio_on_the_thread_and_spares_the_clean_up(direct):
    log = []

    async def note(word):
        log.append(word)
        if word == "waiting":
            await asyncio.Future()

    @skill(timeout=LONG)
    def wait() -> None:
        try:
            anyio.from_thread.run(note, "waiting")
        finally:
            with pytest.raises(asyncio.CancelledError):
                anyio.from_thread.check_cancelled()
            anyio.from_thread.run(note, "cleaned up")

    call = await direct(wait)
    running = asyncio.create_task(call())
    await until(lambda: log)
    call.dispatcher.skip(LONG + 1)
    assert (await running).code == "timeout"
    await until(lambda: log == ["waiting", "cleaned up"])

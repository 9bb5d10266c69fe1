import asyncio
import contextlib
import threading
from collections.abc import Iterator
from typing import Annotated

import pytest

from agentserve import Agent, Context, Depends, Problem, SetupError, SyncContext
from tests.support.waiting import until


async def test_dependencies_nest_are_shared_and_close_in_reverse(direct):
    log = []

    def pool(ctx: SyncContext):
        log.append(f"open pool for {ctx.transport}")
        yield "pool"
        log.append("close pool")

    @contextlib.asynccontextmanager
    async def session(pool: Annotated[str, Depends(pool)], ctx: Context):
        yield f"session in {pool}"
        log.append("close session")

    async def use(a: Annotated[str, Depends(session)], b: str = Depends(pool), c: dict = Depends(dict)):  # noqa: B008
        return [a, b, c]

    call = await direct(use)
    assert await call() == ["session in pool", "pool", {}]
    assert log == ["open pool for test", "close session", "close pool"]
    assert (await call(a="mine")).code == "invalid-input"


async def test_teardown_sees_the_failure_and_can_fail_the_call(direct):
    seen = []

    async def transaction():
        try:
            yield
        except Problem as problem:
            seen.append(problem.status)
            raise
        raise Problem(409, "The commit failed.")

    async def write(refuse: bool, _: Annotated[None, Depends(transaction)]) -> str:
        if refuse:
            raise Problem(403)
        return "written"

    call = await direct(write)
    assert ((await call(refuse=True)).status, seen) == (403, [403])
    assert (await call(refuse=False)).detail == "The commit failed."


async def test_a_dependency_that_swallows_the_failure_does_not_make_a_success(direct):
    def careless():
        with contextlib.suppress(Exception):
            yield

    def fail(_: Annotated[None, Depends(careless)]) -> None:
        raise ValueError

    assert (await (await direct(fail))()).code == "internal"


async def test_a_problem_from_a_task_group_is_that_problem(direct):
    async def refuse():
        raise Problem(404)

    async def fan_out() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(refuse())

    assert (await (await direct(fan_out))()).status == 404


async def test_a_sync_generator_stays_on_one_thread(direct):
    def idents() -> Iterator[int]:
        for _ in range(20):
            yield threading.get_ident()

    call = await direct(idents)
    for chunks in await asyncio.gather(call(), call(), call()):
        assert len(set(chunks)) == 1 and chunks[0] != threading.get_ident()


async def test_the_pool_is_bounded(direct):
    started, release = [], threading.Event()

    def hold() -> None:
        started.append(1)
        release.wait(60)

    call = await direct(hold, threads=2)
    calls = asyncio.gather(*(call() for _ in range(5)))
    await until(lambda: call.dispatcher.in_flight == 5 and len(started) >= 2)
    assert len(started) == 2
    release.set()
    assert await calls == [None] * 5


async def test_a_skill_that_swallows_its_cancellation_still_times_out(direct):
    async def stubborn() -> str:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "late"

    assert (await (await direct(stubborn, timeout=0.02))()).code == "timeout"
    assert asyncio.current_task().cancelling() == 0


async def test_earlier_lifespans_are_torn_down_when_a_later_one_fails(serve):
    log = []

    async def opens(agent):
        yield agent.name
        log.append("closed")

    def fails():
        raise OSError("no index")

    with pytest.raises(SetupError, match=r"lifespan of agent 'b' failed.*no index"):
        await serve(
            [Agent("a", skills=[len_of], lifespan=opens), Agent("b", skills=[len_of], lifespan=fails)]
        )
    assert log == ["closed"]


def len_of(text: str) -> int:
    return len(text)


async def test_a_timeout_during_clean_up_does_not_cut_it_short(direct):
    may_finish, closed = asyncio.Event(), asyncio.Event()

    async def connection():
        yield
        await may_finish.wait()
        closed.set()

    async def query(db: Annotated[None, Depends(connection)]) -> int:
        return 1

    assert (await (await direct(query, timeout=0.2))()).code == "timeout"
    may_finish.set()
    await asyncio.wait_for(closed.wait(), 10)

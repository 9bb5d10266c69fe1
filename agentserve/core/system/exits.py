"""Keeps a skill's SystemExit, KeyboardInterrupt or GeneratorExit from ending more than its own call."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from agentserve.core.system.loops import outlasting_exits


class SubtaskExit(BaseException):
    """Stands for one of those three from a skill's asyncio task, which is its cause."""


def must_propagate(error: BaseException, task: asyncio.Task[Any] | None) -> bool:
    """Whether the error is Ctrl-C or the closing of the task's coroutine, and not one that a skill raised."""
    if isinstance(error, GeneratorExit):
        return asyncio._get_running_loop() is None or asyncio.current_task() is not task
    return (
        isinstance(error, KeyboardInterrupt)
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


@contextlib.contextmanager
def containing_exits(loop: asyncio.AbstractEventLoop, in_skill: Callable[[], object]) -> Iterator[None]:
    """asyncio stops a host's loop when a skill's task exits. Our own go on, and are spared the cost of this."""
    if loop in outlasting_exits:
        yield
        return
    previous: Any = loop.get_task_factory()

    def create(work: Any, options: dict[str, Any]) -> Any:
        return previous(loop, work, **options) if previous else asyncio.Task(work, loop=loop, **options)

    def create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        if not (in_skill() and asyncio.iscoroutine(work)):
            return create(work, options)
        contained: Any = _contain(work)
        contained.__qualname__ = getattr(work, "__qualname__", contained.__qualname__)
        task = create(contained, options)
        task.add_done_callback(lambda _: work.close())  # it may be cancelled before it is awaited
        return task

    loop.set_task_factory(create_task)
    try:
        yield
    finally:
        if loop.get_task_factory() is create_task:
            loop.set_task_factory(previous)


async def _contain(work: Coroutine[Any, Any, Any]) -> Any:
    task = asyncio.current_task()
    try:
        return await work
    except (SystemExit, KeyboardInterrupt, GeneratorExit) as error:
        if must_propagate(error, task):
            raise
        raise SubtaskExit(f"An asyncio task raised {error!r}.") from error

"""A step's options, and the rules for its retries and its timeout, which hold in a task and outside one."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, TypeVar

from agentserve.core.backoff import Backoff
from agentserve.core.clock import Clock, Duration, seconds
from agentserve.core.problems import Problem, quoted

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Step:
    """Stands in for the name in `ctx.step`, to give the step a key, retries or a timeout.

    Raises TypeError or ValueError for an option that is not valid.
    """

    name: str
    """What the task's records, spans and errors call it."""
    _: KW_ONLY
    key: Any = None
    """Any data. It replaces the arguments in telling this step from others of its name."""
    attempts: int = 1
    """How often the function is tried in all, while it raises `retry_on`."""
    backoff: Duration = 1
    """The first wait between tries. Each is twice the last, less up to a fifth."""
    retry_on: type[BaseException] | tuple[type[BaseException], ...] = Exception
    """The exceptions after which it is tried again."""
    timeout: Duration | None = None
    """A try that outlasts it raises a `timeout` problem, which is also a TimeoutError."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f'A step\'s name is text, as in Step("charge"), not {quoted(self.name)}.')
        if (
            isinstance(self.attempts, bool)
            or not isinstance(self.attempts, int | Integral)
            or self.attempts < 1
        ):
            raise ValueError(f"attempts is a whole number, at least 1, not {self.attempts!r}.")
        kinds = self.retry_on if isinstance(self.retry_on, tuple) else (self.retry_on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(f"retry_on is an exception class or a tuple of them, not {self.retry_on!r}.")
        seconds(self.backoff, "backoff")
        if self.timeout is not None and not seconds(self.timeout, "timeout"):
            raise ValueError("timeout is longer than zero, or None for no limit.")


# Is entered around each try at a step outside a task, and given its number.
StepSpan = Callable[[Step, int], AbstractContextManager[None]]
_NO_SPAN = nullcontext()


class StepTimeout(Problem, TimeoutError):
    """So that a skill may catch it as either, and a caller is told of one that it does not catch."""


def retry_time(step: Step, tries: int, error: BaseException, now: float) -> float | None:
    """When to try again after that many tries have failed, or None to give up."""
    if tries >= step.attempts or not (isinstance(error, Exception) and isinstance(error, step.retry_on)):
        return None
    return now + Backoff(seconds(step.backoff, "backoff"), jitter=0.2).delay(tries)


def deadline_of(step: Step, now: float) -> float | None:
    return None if step.timeout is None else now + seconds(step.timeout, "timeout")


async def within_timeout(step: Step, work: Awaitable[T], expiry: Callable[[], Awaitable[object]]) -> T:
    """Cut `work` short once `expiry` returns."""

    async def expire() -> None:
        await expiry()
        limit.reschedule(asyncio.get_running_loop().time())

    try:
        async with asyncio.timeout(None) as limit:
            timer = asyncio.create_task(expire())
            try:
                return await work
            finally:
                timer.cancel()
    except TimeoutError:
        if not limit.expired():
            raise
    length = seconds(step.timeout or 0, "timeout")
    raise StepTimeout.of("timeout", f"Step {quoted(step.name)} ran into its timeout of {length:g} s.")


async def run_unrecorded(
    step: Step, run: Callable[[], Awaitable[T]], clock: Clock, span: StepSpan | None
) -> T:
    """A step outside a task."""
    for tries in itertools.count(1):
        try:
            with span(step, tries) if span else _NO_SPAN:
                if (deadline := deadline_of(step, clock.now())) is None:
                    return await run()
                return await within_timeout(step, run(), lambda: clock.sleep_until(deadline))
        except Exception as error:
            if (retry_at := retry_time(step, tries, error, clock.now())) is None:
                raise
        await clock.sleep_until(retry_at)
    raise AssertionError("unreachable")

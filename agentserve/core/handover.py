"""How a sync skill takes a recorded step."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from agentserve.core.ports import Journal, Step


class Handover:
    """A step that the journal records on the loop, while its function runs on the skill's own thread.

    Things that are bound to that thread, such as a SQLite connection, then work inside the step.
    """

    def __init__(
        self,
        journal: Journal,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._journal = journal
        self._step = Step(name, function, args, kwargs, self._run)
        self._outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    async def begin(self) -> contextvars.Context | None:
        """The variables to run the function with, or None if it need not run."""
        self._needed: asyncio.Future[contextvars.Context] = asyncio.get_running_loop().create_future()
        self._recording = asyncio.create_task(self._journal.step(self._step))
        self._recording.add_done_callback(lambda done: done.cancelled() or done.exception())
        either: list[asyncio.Future[Any]] = [self._needed, self._recording]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._recording.cancel()
            raise
        return self._needed.result() if self._needed.done() else None

    def run_here(self, variables: contextvars.Context) -> None:
        try:
            self._outcome.set_result(
                variables.run(self._step.function, *self._step.args, **self._step.kwargs)
            )
        except BaseException:
            self._outcome.cancel()
            raise

    async def result(self) -> Any:
        return await self._recording

    async def _run(self) -> Any:
        self._needed.set_result(contextvars.copy_context())
        value = await asyncio.wrap_future(self._outcome)
        return await value if inspect.isawaitable(value) else value

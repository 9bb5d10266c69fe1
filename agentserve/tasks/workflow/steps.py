"""`ctx.step` in a task."""

from __future__ import annotations

import functools
import heapq
import json
from collections import Counter, defaultdict
from contextvars import ContextVar
from typing import Any

from agentserve.core import callables
from agentserve.core.ports import Step
from agentserve.core.problems import Problem, quoted
from agentserve.tasks.attempt import Attempt
from agentserve.tasks.workflow import arguments, snapshots

# Concurrent steps share one context object, so only the running code can tell which step it is in.
_current: ContextVar[tuple[StepJournal, str] | None] = ContextVar("step", default=None)


class StepJournal:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._seen: Counter[str] = Counter()
        self._failed: defaultdict[str, list[int]] = defaultdict(list)

    @property
    def step_key(self) -> str | None:
        current = _current.get()
        return current[1] if current and current[0] is self else None

    async def step(self, step: Step) -> Any:
        if self.step_key is not None:
            raise RuntimeError(f"Step {step.name!r} was started inside another. Steps do not nest.")
        layers = callables.layers(step.function)
        bound = [(layer.args, layer.keywords) for layer in layers if isinstance(layer, functools.partial)]
        identity = arguments.digest([step.name, bound, step.args, step.kwargs])
        if self._failed[identity]:
            occurrence = heapq.heappop(self._failed[identity])
        else:
            occurrence = self._seen[identity]
            self._seen[identity] += 1
        name = f"step:{identity}:{occurrence}"
        self._attempt.steps_running += 1
        try:
            recorded = await self._attempt.entry(name) if self._attempt.task.attempt > 1 else None
            return await self._run(step, name) if recorded is None else _recall(step, recorded)
        except BaseException:
            # A retry takes the failed try's place, so that a rerun finds its result at the first try.
            heapq.heappush(self._failed[identity], occurrence)
            raise
        finally:
            self._attempt.steps_running -= 1

    async def _run(self, step: Step, name: str) -> Any:
        token = _current.set((self, arguments.digest([self._attempt.task.id, name])))
        try:
            value = await step.run()
        finally:
            _current.reset(token)
        try:
            frozen = snapshots.freeze(value)
        except TypeError as error:
            raise TypeError(
                f"The result of step {step.name!r} cannot be recorded ({error}). "
                "Return plain data, a dataclass or a Pydantic model."
            ) from None
        # The declared type's name shows a later deploy whether the step still returns the same thing.
        entry = b"%b\n%b" % (json.dumps(_declared(step)).encode(), frozen)
        await self._attempt.commit(lambda change: change.entries.update({name: entry}))
        return value


def _declared(step: Step) -> str | None:
    *_, written = callables.layers(step.function)
    declared = getattr(written, "__annotations__", {}).get("return")
    name = declared if isinstance(declared, str) else getattr(declared, "__name__", None)
    return name if name in ("str", "int", "float", "bool", "bytes") else declared and "structure"


def _recall(step: Step, entry: bytes) -> Any:
    before, _, frozen = entry.partition(b"\n")
    try:
        if len(kinds := {json.loads(before), _declared(step)}) > 1 and None not in kinds:
            raise TypeError("it now returns another type")
        return snapshots.thaw(frozen)
    except (LookupError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        detail = f"The skill changed while the task ran: step {quoted(step.name)} no longer fits its record"
        raise Problem.of("conflict", f"{detail} ({reason}). Submit the task again.") from None

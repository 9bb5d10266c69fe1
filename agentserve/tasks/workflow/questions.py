"""`ctx.ask` in a task, and the answering of it from any process."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from agentserve.core import jsontext
from agentserve.core.ports import Journal, Question
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import json_pointer
from agentserve.tasks import lifecycle
from agentserve.tasks.attempt import Attempt
from agentserve.tasks.ledger import Ledger, task_not_found
from agentserve.tasks.record import OpenQuestion, Task
from agentserve.tasks.store import Change
from agentserve.tasks.workflow import arguments

_OFFER = "offer"
# A process that has not judged an answer by then may be dead, so the schema decides.
_VERDICT_SECONDS = 2.0


class Questions:
    """One question is open at a time. `waiting` is told when the task begins and ends a wait."""

    def __init__(self, attempt: Attempt, journal: Journal, waiting: Callable[[bool], None]) -> None:
        self._attempt = attempt
        self._journal = journal
        self._waiting = waiting
        self._seen: Counter[str] = Counter()
        self._turn = asyncio.Lock()

    async def ask(self, question: Question) -> Any:
        if self._journal.step_key is not None:
            raise RuntimeError("A step cannot ask. Ask before the step, and pass it the answer.")
        identity = arguments.digest([question.text, question.reader.schema])
        self._seen[identity] += 1
        name = f"ask:{identity}:{self._seen[identity]}"
        async with self._turn:
            earlier = await self._attempt.entry(name)
            answer = await self._attempt.entry(lifecycle.answer_entry(earlier.decode())) if earlier else None
            while answer != lifecycle.EXPIRED:
                if answer is not None:
                    # One that only the schema has checked may fail the type's own rules: then ask again.
                    with contextlib.suppress(Problem):
                        return question.reader.read(answer, "The answer")
                answer = await self._put(question, name)
        raise Problem.of("timeout", f"The question got no answer within {self._patience(question):g} s.")

    def _patience(self, question: Question) -> float:
        return self._attempt.policy.question_timeout if question.timeout is None else question.timeout

    async def _put(self, question: Question, name: str) -> bytes | None:
        attempt = self._attempt

        def publish(change: Change) -> None:
            asked = lifecycle.ask(change, question.text, question.reader.schema, self._patience(question))
            change.entries[name] = asked.encode()

        try:
            await attempt.commit(publish)
            self._waiting(True)
            await self._wait(question)
        except asyncio.CancelledError:
            if attempt.call.stopped is None:  # the skill gave up on the question, and goes on
                attempt.post(lambda change: _close(change, None))
            raise
        finally:
            self._waiting(False)
        return await attempt.entry(lifecycle.answer_entry(f"q{attempt.task.asked}"))

    async def _wait(self, question: Question) -> None:
        attempt = self._attempt
        idle_since = time.time()
        while (asked := attempt.task.question) is not None:
            attempt.refreshed.clear()
            now = time.time()
            if asked.offer is not None:
                await self._judge(question, asked.offer)
            elif asked.expires <= now:
                await attempt.commit(lambda change: _close(change, lifecycle.EXPIRED))
            else:
                if now >= idle_since + attempt.policy.park_after:
                    if attempt.task.resumable and not attempt.steps_running:
                        attempt.release("The task was parked until its question is answered.")
                    idle_since = now
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(
                        min(asked.expires, idle_since + attempt.policy.park_after) - now
                    ):
                        await attempt.refreshed.wait()

    async def _judge(self, question: Question, offer: str) -> None:
        whose, _, answer = (await self._attempt.entry(_OFFER) or b"").partition(b"\n")
        refusal = None
        try:
            question.reader.read(answer, "The answer")
        except Problem as problem:
            refusal = problem.to_dict()

        def decide(change: Change) -> None:
            asked = change.task.question
            if asked is None or not asked.offer == offer == whose.decode():
                return
            if refusal is None:
                lifecycle.close_question(change, answer)
            else:
                asked.offer, asked.refused, asked.refusal = None, offer, refusal

        await self._attempt.commit(decide)


async def answer(ledger: Ledger, task_id: str, question_id: str, data: bytes) -> Task:
    """Raises `invalid-input`, which leaves the question open, or `conflict` for a stale answer."""
    offer = os.urandom(8).hex()

    def open_question(task: Task) -> OpenQuestion | None:
        return task.question if task.question and task.question.id == question_id else None

    def propose(change: Change) -> bool:
        asked = open_question(change.task)
        if asked is None or asked.expires <= time.time():
            return False
        if change.task.lease is None:
            return settle(change)
        asked.offer = offer
        change.entries[_OFFER] = b"%b\n%b" % (offer.encode(), data)
        return True

    def settle(change: Change) -> bool:
        asked = open_question(change.task)
        if asked is None or asked.expires <= time.time():
            return False
        if asked.refused == offer:
            raise Problem.from_dict(asked.refusal or {})
        _check_schema(asked.schema, data)
        lifecycle.close_question(change, data)
        return True

    def judged(task: Task) -> bool:
        asked = open_question(task)
        return asked is None or asked.offer != offer or task.lease is None

    await ledger.update(task_id, propose)
    await ledger.wait_until(task_id, judged, _VERDICT_SECONDS)
    if (task := await ledger.update(task_id, settle)) is None:
        raise task_not_found()
    recorded = await ledger.store.entry(task_id, lifecycle.answer_entry(question_id))
    if not recorded:
        raise Problem.of("conflict", f"The task has no open question {quoted(question_id)}.")
    if arguments.digest(jsontext.loads(recorded)) != arguments.digest(jsontext.loads(data)):
        raise Problem.of("conflict", f"The question {quoted(question_id)} already has another answer.")
    return task


def _close(change: Change, outcome: bytes | None) -> None:
    if change.task.question is not None:
        lifecycle.close_question(change, outcome)


def _check_schema(schema: dict[str, Any], data: bytes) -> None:
    from jsonschema import Draft202012Validator as Validator
    from referencing import Registry

    validator = Validator(schema, format_checker=Validator.FORMAT_CHECKER, registry=Registry())
    value = jsontext.loads(data)
    faults = list(validator.iter_errors(value))
    if faults and isinstance(value, str):
        with contextlib.suppress(Problem):  # "5" will do for an integer, as it does in any input
            faults = [] if validator.is_valid(jsontext.loads(value.encode())) else faults
    if faults:
        errors = [
            {"pointer": json_pointer(fault.absolute_path), "detail": f"{fault.message[-300:]}."}
            for fault in faults[:20]
        ]
        raise Problem.of("invalid-input", f"The answer is not valid. {errors[0]['detail']}", errors=errors)

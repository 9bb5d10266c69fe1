"""A generated workflow does the same wherever it is parked, drained or killed.

For a longer search, name more seeds: `REPLAY_SEEDS=100:400 scripts/test tests/tasks/workflow/test_property.py`.
"""

import asyncio
import contextlib
import dataclasses
import os
from collections import defaultdict

import pytest

from agentserve import Context, Problem, Step
from agentserve.client.recorded import RecordedCall
from agentserve.tasks import lifecycle, waiters
from agentserve.tasks.attempt import Attempt
from agentserve.tasks.workflow import journal, outcomes, sleeps
from agentserve.tasks.workflow.arguments import ContentReader, Contents
from agentserve.tasks.workflow.journal import JournalEntry, TaskJournal
from agentserve.tasks.workflow.matching import Matcher, Occurrence
from agentserve.tasks.workflow.order import Order
from agentserve.tasks.workflow.output import Output
from agentserve.tasks.workflow.overdue import OverdueWaits
from agentserve.tasks.workflow.questions import Questions
from agentserve.tasks.workflow.signals import Signals
from agentserve.tasks.workflow.usage import UsageCounter
from agentserve.tasks.workflow.waits import Waits
from tests.support.interruptions import WHILE_WAITING, Bench
from tests.support.workflows import (
    ASYNC_ONLY,
    ASYNC_WAITS,
    COMPOUND,
    FOREVER,
    SIMPLE,
    WAITS,
    WITH_BROKER,
    WITH_PRINCIPAL,
    generate,
)

# A workflow's runs cost the square of its length. These give short ones that nest and wait, in both kinds of code.
SEEDS = [23, 69, 151, 230]
SEEDS += [pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 7, 20, 32, 36, 56, 62)]
if "REPLAY_SEEDS" in os.environ:
    SEEDS = [*range(*map(int, os.environ["REPLAY_SEEDS"].split(":")))]
CODE = pytest.mark.parametrize("blocking", [False, True], ids=["async", "sync"])
# A test here is many runs of a workflow, which a busy machine stretches to minutes.
pytestmark = pytest.mark.timeout(900)


@CODE
@pytest.mark.parametrize("seed", SEEDS)
async def test_an_interrupted_workflow_does_what_a_straight_one_does(stack, seed, blocking, request):
    on_redis = {"store": request.getfixturevalue("redis_store_url")} if seed % 4 == 3 else {}
    interrupted = await (await Bench(stack, **on_redis).start()).check(
        generate(seed, blocking, waits=True), blocking
    )
    assert interrupted["park"] and interrupted["cancel"]


@CODE
@pytest.mark.slow
async def test_each_kind_of_statement(stack, blocking):
    """Whatever the seeds happen to hold."""
    bench = await Bench(stack).start()
    simple = [[kind] for kind in SIMPLE + WITH_PRINCIPAL + WITH_BROKER + ([] if blocking else ASYNC_ONLY)]
    compound = [[kind, [["ask"], ["raise" if kind == "except" else "step"]], [["step"]]] for kind in COMPOUND]
    checks = (bench.check([statement, ["step"]], blocking) for statement in simple + compound)
    for interrupted in await asyncio.gather(*checks):
        assert {"park", "drain", "crash", "lose", "cancel"} <= set(interrupted)


@CODE
@pytest.mark.slow
async def test_each_kind_of_wait(stack, blocking):
    bench = await Bench(stack).start()
    kinds = WAITS if blocking else WAITS + ASYNC_WAITS
    checks = await asyncio.gather(*(bench.check([[kind]], blocking) for kind in kinds))
    for kind, interrupted in zip(kinds, checks, strict=True):
        waiting = () if kind in ("send", "usage") else WHILE_WAITING
        assert {"park", "drain", "crash", "lose", "cancel", *waiting} <= set(interrupted), kind


async def nothing(*_, **__):
    pass


async def always_the_first(*_):
    return Occurrence(0)


def unless(skipped):
    """Leaves some records out of the store."""
    return lambda post: lambda self, entry: None if skipped(entry.record) else post(self, entry)


def edited(**changes):
    return lambda _: lambda self, entry: self._write(dataclasses.replace(entry.record, **changes))


def as_plain_dict(read):
    def read_plainly(record, activity):
        value, error = read(record, activity)
        if type(value) is tuple and type(value[1]) is defaultdict:
            return (value[0], dict(value[1])), None
        return value, error

    return read_plainly


def without_step_key(place):
    def place_by_arguments(self, activity, previous):
        activity.step = Step(activity.step.name)
        return place(self, activity, previous)

    return place_by_arguments


def at_once(init):
    def without_turns(self, *arguments):
        init(self, *arguments)
        self._turn = contextlib.nullcontext()

    return without_turns


def starting_steps(begin):
    async def begin_anyway(self, *arguments):
        draining, self.waits.draining = self.waits.draining, False
        await begin(self, *arguments)
        self.waits.draining |= draining

    return begin_anyway


def without_cleanup(finish):
    def finish_for_good(change, *arguments, cleanup=False):
        finish(change, *arguments, cleanup=cleanup and change.task.lease is not None)

    return finish_for_good


def forgetting(member):
    """A rerun does not find that in a record's note."""

    def replace(init):
        def without_it(self, journal, parent, activity, record):
            record.note.pop(member, None)
            init(self, journal, parent, activity, record)

        return without_it

    return replace


def keyed_by_length(sleep):
    return lambda journal, overdue, until, hint, key: sleep(journal, overdue, until, hint, hint)


def without_length(sleep):
    return lambda journal, overdue, until, hint, key: sleep(journal, overdue, until, "", key)


def deaf(park):
    """It is parked until a time that is far off."""
    return lambda change, asking, wake, signals, tasks: park(change, asking, change.now + FOREVER)


def changing(compute):
    return lambda _: property(compute)


def doing(function):
    return lambda _: function


# The rule, a statement that depends on it, the interruption that shows it, and what is replaced to break it.
# fmt: off
BREAKS = {
    "failures are outcomes": (["caught"], "park", (TaskJournal, "post", unless(lambda it: it.status == "failed"))),
    "step_key lasts": (["own_retry"], "drain", (JournalEntry, "step_key", changing(lambda it: str(id(it.journal))))),
    "parking is invisible": (
        ["with", [["step"]], []], "park",
        (TaskJournal, "_refuse_if_suspended", doing(lambda self: None)), (Attempt, "flush", doing(nothing)),
    ),
    "so is a lost lease": (
        ["with", [["tick"]], []], "crash", (TaskJournal, "_refuse_if_suspended", doing(lambda _: None))
    ),
    "a real cancel cleans up": (["with", [["step"]], []], "cancel", (lifecycle, "finish", without_cleanup)),
    "a drain finishes steps": (
        ["gather", [["tokens"], ["tokens"]], [["tick"]]], "drain",
        (Waits, "drain", doing(lambda self: self._attempt.release("Now."))),
    ),
    "a drain starts none": (["gather", [["drop_loser"]], [["tick"]]], "drain", (TaskJournal, "_begin", starting_steps)),
    "order is kept": (["race"], "park", (Order, "take", doing(nothing))),
    "a dropped step stays dropped": (
        ["drop_loser"], "park",
        (TaskJournal, "post", unless(lambda it: it.abandoned)), (Order, "catch_up", doing(nothing)),
    ),
    "contents count": (["contents"], "park", (ContentReader, "contents", doing(lambda *_: Contents("", "", (), ())))),
    "equal steps are counted": (["tick"], "park", (Matcher, "claim", doing(always_the_first))),
    "values come back whole": (["typed"], "park", (outcomes, "read", as_plain_dict)),
    "a key replaces the arguments": (["keyed"], "park", (Matcher, "place", without_step_key)),
    "retries survive a crash": (["retry"], "crash", (TaskJournal, "post", edited(retry_at=None))),
    "nested steps are recorded beneath": (
        ["nested_retry", [["step"]], []], "drain",
        (journal, "stem_of", lambda stem_of: lambda parent, identity: stem_of(None, identity)),
    ),
    "questions take a key": (["two_asks"], "park", (Context, "ask", lambda ask: lambda it, text, key=0: ask(it, text))),
    "questions take turns": (["two_asks"], "park", (Questions, "__init__", at_once)),
    "calls are recorded": (["direct"], "park", (TaskJournal, "post", unless(lambda it: it.kind == "call"))),
    "a child's key lasts": (["call"], "lose", (JournalEntry, "key", changing(lambda it: os.urandom(8).hex()))),
    "until a failure": (
        ["flaky_child"], "park", (JournalEntry, "key", changing(lambda it: it.journal.attempt.task.id))
    ),
    "a suspension spares a child": (["call"], "drain", (RecordedCall, "_cancels_task", doing(lambda self: True))),
    "a step's chunks are recorded": (["tokens"], "park", (TaskJournal, "post", edited(chunks=[]))),
    "chunks are not sent twice": (["emit"], "park", (Output, "load", doing(nothing))),
    "a sleep keeps its end": (["sleep_until"], "drain waiting", (JournalEntry, "__init__", forgetting("until"))),
    "whatever its length": (["sleep"], "park waiting", (sleeps, "sleep", keyed_by_length)),
    "sleeps never swap": (["two_sleeps"], "crash waiting", (sleeps, "sleep", without_length)),
    "overdue waits end in order": (
        ["sleeps_in_order"], "park waiting", (OverdueWaits, "let_earlier_first", doing(nothing))
    ),
    "a timeout keeps its end": (["signal_timeout"], "drain waiting", (JournalEntry, "__init__", forgetting("until"))),
    "a signal is taken once": (["early_signals"], "drain", (lifecycle, "take_signal", doing(lambda *_: None))),
    "a loser gives its signal back": (["select"], "park", (Signals, "_give_back", doing(lambda *_: None))),
    "a signal wakes a parked task": (["late_signal"], "park waiting", (lifecycle, "park", deaf)),
    "a signal is sent once": (["send"], "lose", (JournalEntry, "key", changing(lambda it: os.urandom(8).hex()))),
    "an approval is asked once": (
        ["scoped_approval"], "park waiting", (JournalEntry, "__init__", forgetting("question"))
    ),
    "a child wakes its parent": (["slow_children"], "park waiting", (waiters, "wake", doing(nothing))),
    "a retry's time wakes its task": (["slow_retry"], "park waiting", (lifecycle, "park", deaf)),
    "usage is counted once": (
        ["usage"], "park", (UsageCounter, "__init__", lambda init: lambda it, attempt, _: init(it, attempt, {}))
    ),
}
# fmt: on


@pytest.mark.parametrize("rule", BREAKS)
async def test_the_check_fails_when_a_rule_is_broken(stack, monkeypatch, rule):
    statement, way, *replacements = BREAKS[rule]
    for owner, name, replace in replacements:
        monkeypatch.setattr(owner, name, replace(getattr(owner, name)))
    bench = await Bench(stack).start()
    words = r"differ|changed|a drain|even straight|no open question|never ends"
    with pytest.raises((AssertionError, Problem), match=words):
        for _ in range(10):  # some breaks show only when a step is running at the right moment
            await bench.check([statement, ["step"]], blocking=False, ways=[way])

"""A step's value is the same in a rerun, or its first run says which step is at fault and what to do."""

import itertools

from hypothesis import given, settings

from agentserve import Context, Problem, skill
from agentserve.testing import TestClient
from tests.support.step_values import REMEDY, assert_same, values


def test_a_value_comes_back_whole_or_its_step_and_the_remedy_are_named(caplog):
    numbers, returned, seen, kinds = itertools.count(), {}, [], set()

    @skill(task=True, resume=True)
    async def keep(name: str, ctx: Context) -> None:
        seen.append(await ctx.step(name, lambda: returned[name]))

    @settings(max_examples=150)
    @given(values)
    def check(value):
        returned[name := f"value {next(numbers)}"] = value
        seen.clear()
        caplog.clear()
        outcome = client.check_replay("keep", {"name": name})
        said = [outcome.detail] if isinstance(outcome, Problem) else caplog.messages
        kinds.add("refused" if isinstance(outcome, Problem) else "warned" if said else "whole")
        for message in said:
            assert f"step '{name}'" in message and REMEDY.search(message)
        if not said:
            assert len(seen) > 2
            for back in seen:
                assert_same(value, back)

    with TestClient(keep) as client:
        check()
    assert kinds == {"whole", "warned", "refused"}

from itertools import islice

from agentserve.core.backoff import Backoff


def test_waits_double_up_to_the_longest():
    assert list(islice(Backoff(0.5, 3).delays(), 5)) == [0.5, 1, 2, 3, 3]


def test_jitter_only_shortens_and_still_spreads_the_longest_wait():
    waits = {Backoff(1, 8, jitter=0.25).delay(10) for _ in range(200)}
    assert len(waits) > 1
    assert 6 <= min(waits) <= max(waits) <= 8


def test_any_number_of_failures_gives_a_finite_wait():
    assert Backoff(1).delay(10**6) == 2**40

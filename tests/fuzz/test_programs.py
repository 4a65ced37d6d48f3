"""Random programs, compiled and interpreted. `scripts/fuzz.py programs` runs more."""

from collections import Counter

import pytest
from sampling import all_or_sample

from fuzz import binding, differential


@pytest.mark.parametrize("seed", all_or_sample(range(3), [0]))
def test_random_programs(seed, checked_build):
    counts = Counter()
    failures = differential.check(differential.generate(seed, 150), counts)
    assert not failures, "\n\n".join(map(str, failures))
    assert counts["results free"] < counts["results exact"] / 5, "the bounds let too much pass"


def test_random_programs_with_run_time_sizes(checked_build):
    counts = Counter()
    failures = differential.check(differential.generate(0, 80, marks=True), counts)
    assert not failures, "\n\n".join(map(str, failures))
    assert counts["other sizes compared"] > counts["programs"] and counts["other sizes refused"]


def test_bound_calls_give_what_unbound_ones_do(checked_build):
    counts = Counter()
    batch = differential.generate(4, 35) + differential.generate(5, 15, marks=True)
    failures = binding.check(batch, counts)
    assert not failures, "\n\n".join(map(str, failures))
    assert counts["bound calls with the same bits"] > len(batch) / 2

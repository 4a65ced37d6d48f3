"""Each family is one build, and gets every comparison that random programs get."""

from collections import Counter

import pytest
from fuzz import differential

from hard import families


@pytest.mark.parametrize(
    "family",
    [
        families.products,
        families.reductions,
        families.non_finite_values,
        families.empty_and_rank_0,
        families.aliased_results,
        families.carried_buffers,
    ],
)
def test_family(family, checked_build):
    counts = Counter()
    failures = differential.check(list(family()), counts)
    assert not failures, "\n\n".join(map(str, failures))
    assert counts["results free"] < counts["results exact"] / 10, counts

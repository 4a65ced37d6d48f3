"""Mutated sources. `scripts/fuzz.py sources` runs more."""

from collections import Counter
from itertools import islice

from fuzz import mutations


def test_a_mutated_source_compiles_or_gets_a_diagnostic(tmp_path):
    counts = Counter()
    failures = list(mutations.check(islice(mutations.mutants(0), 400), counts, tmp_path))
    assert not failures, "\n\n".join(failures)
    assert counts["diagnosed"] and counts["lowered"] and counts["sources in sexp"]

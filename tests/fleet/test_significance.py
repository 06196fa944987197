import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_gpuhealth.fleet.significance import binomial_tail, discovery_limit


@given(st.integers(1, 80), st.integers(0, 80), st.floats(1e-3, 0.999))
def test_the_tail_is_the_binomial_one(hits, more, share):
    trials = hits + more
    terms = (
        math.comb(trials, n) * share**n * (1 - share) ** (trials - n)
        for n in range(hits, trials + 1)
    )
    exact = sum(terms) if hits > trials * share else 1
    assert binomial_tail(hits, trials, share) == pytest.approx(exact, rel=1e-6)


def test_the_limit_rises_with_the_discoveries_and_falls_with_the_tests():
    assert discovery_limit([1.5e-4], 100) < 0
    assert discovery_limit([1.5e-4, 1.5e-4, 0.5], 100) == pytest.approx(2e-4)
    assert discovery_limit([1.5e-4, 1.5e-4], 1000) < 0

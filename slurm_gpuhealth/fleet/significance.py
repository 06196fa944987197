"""Test whether a count of failures is statistically significant."""

import math
from collections.abc import Iterable

SIGNIFICANCE = 0.01


def binomial_tail(hits: int, trials: int, share: float) -> float:
    """Return the probability of at least so many hits, where each trial hits with `share`.

    A count at or below the mean gives 1.
    """
    if hits <= trials * share:
        return 1.0
    if hits > trials or share <= 0:
        return 0.0
    ways = math.lgamma(trials + 1) - math.lgamma(hits + 1) - math.lgamma(trials - hits + 1)
    total = term = math.exp(ways + hits * math.log(share) + (trials - hits) * math.log1p(-share))
    for count in range(hits, trials):
        term *= (trials - count) / (count + 1) * share / (1 - share)
        total += term
        if term <= total * 1e-12:
            break
    return min(total, 1.0)


def discovery_limit(p_values: Iterable[float], tests: int) -> float:
    """Return the Benjamini-Hochberg threshold for a false discovery rate of SIGNIFICANCE.

    Tests whose p-value is not given count as 1.
    """
    limits = (
        (p_value, SIGNIFICANCE * rank / tests) for rank, p_value in enumerate(sorted(p_values), 1)
    )
    return max((limit for p_value, limit in limits if p_value <= limit), default=-1)

"""Upper confidence bounds on the share of records that get a wrong decision."""

from __future__ import annotations

import math

from scipy.stats import beta

from cate_spark.arrays import Flags, Floats


def upper_bound(is_wrong: Flags, weights: Floats, confidence: float, heaviest: float | None = None) -> float:
    """An upper confidence bound on the weighted share of wrong records in the population.

    One more wrong record is assumed, of the `heaviest` weight that a record can have. The wrong and the right totals
    are then taken as gamma variables with their observed means and variances, whose ratio has a beta distribution.
    With equal weights this is exactly Clopper and Pearson's bound, and so the exact binomial test.
    """
    wrong, right, heaviest = weights[is_wrong], weights[~is_wrong], heaviest or weights.max(initial=0)
    if not len(right):
        return 1.0
    wrong_total, right_total = wrong.sum() + heaviest, right.sum()
    wrong_scale, right_scale = (wrong @ wrong + heaviest**2) / wrong_total, right @ right / right_total
    quantile = beta.ppf(confidence, wrong_total / wrong_scale, right_total / right_scale)
    return float(wrong_scale * quantile / (wrong_scale * quantile + right_scale * (1 - quantile)))


def fewest_records(limit: float, confidence: float) -> int:
    """The number of equally weighted records below which even a policy that is never wrong fails the test."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-limit))

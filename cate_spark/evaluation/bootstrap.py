"""The paired bootstrap, from which `evaluate` and `compare` take the 95% intervals of their means."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.model.card import Estimate

_RESAMPLES = 1000


def resampled_means(values: Floats, weights: Floats, ids: Ints, seed: int, *chances: Floats) -> Floats:
    """Returns the weighted mean of each column of `values` in a first row, and then a row for each resample.

    All rows of one id are drawn together, so that a record tested in several splits counts as one observation.

    A value may be the expectation of a chance event, such as being picked for exploring. Each of `chances` has the
    shape of `values`, and holds the signed standard deviations that one such event gives them. The resamples get that
    variation too, as normal noise.
    """
    _, record = np.unique(ids, return_inverse=True)

    def sums_by_id(columns: Floats) -> Floats:
        return np.column_stack([np.bincount(record, column * weights) for column in columns.T])

    sums, totals = sums_by_id(values), np.bincount(record, weights)
    rng, size = np.random.default_rng(seed), len(totals)
    resamples = np.empty((_RESAMPLES, values.shape[1]))
    for resample in resamples:
        copies = np.bincount(rng.integers(size, size=size), minlength=size).astype(float)
        resample[:] = copies @ sums / (copies @ totals)
    for deviations in chances:
        root = np.linalg.qr(sums_by_id(deviations) / totals.sum(), mode="r")  # of the means' covariance
        resamples += rng.normal(size=(_RESAMPLES, len(root))) @ root
    return np.vstack([sums.sum(axis=0) / totals.sum(), resamples])


def with_interval(means: Floats) -> Estimate:
    """Returns `means[0]`, the mean of the real records, with the 95% interval of the resampled `means[1:]`."""
    low, high = np.quantile(means[1:], [0.025, 0.975])
    return Estimate(*(round(float(value), 9) + 0.0 for value in (means[0], low, high)))

"""A test of whether a column of numbers has changed its unit, as from dollars to cents.

The values in tonight's run are counted by size class: a narrow bin on a logarithmic scale. Workers' counts are summed,
and the quantiles that they give are compared with the column's bin edges in the history (the training data).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.data.column import Column

# A float's size class is its sign, its exponent and its first three mantissa bits, so each class is about 9% wide.
_DROPPED_BITS = 49
_CLASSES = 1 << 64 - _DROPPED_BITS
_CLASS_WIDTH = np.log(1.125)  # the log width of the widest class

_SAMPLED_VALUES = 500  # of each column in each batch
_FEWEST_VALUES = 20  # non-zero values that the test needs, both tonight and in history
_LEAST_FACTOR = 7  # the least median change that counts as a new unit. Yearly to monthly is a factor of 12
_LEAST_FACTOR_AT_ENDS = 3  # the least change that every compared quantile must also show
_FAR = 4  # a value is far outside history's range if it is beyond the outermost bin edge by this factor
_LEAST_DISTANCE = 0.5  # the least Kolmogorov-Smirnov distance (0 to 1) at which two distributions differ
_BY_CHANCE = 1e-6  # the significance level of the Kolmogorov-Smirnov test
_DAYS_IN_YEAR = 366


def count_sizes(
    columns: Sequence[Column], values: Floats | Sequence[Floats], filled: Sequence[int]
) -> Counter[int]:
    """Returns the count of values by column and size class, keyed by `column index * _CLASSES + class`.

    `values` is [column, record], and `filled` is each column's number of non-empty cells. If there are many, the counts
    are estimated from an evenly spaced sample. Empty cells, zeros and special codes (sentinel values) are not counted.
    """
    sizes: dict[int, int] = {}
    for place, (column, own, count) in enumerate(zip(columns, values, filled, strict=True)):
        if column.kind == "number" and count:
            step = max(1, count // _SAMPLED_VALUES)
            sample = own[::step].copy()
            is_counted = np.abs(sample) > 0
            for special in column.specials:
                is_counted &= sample != special
            classes = (sample[is_counted].view(np.uint64) >> np.uint64(_DROPPED_BITS)).astype(np.int64)
            keys, counts = np.unique(place * _CLASSES + classes, return_counts=True)
            sizes.update(zip(keys.tolist(), (counts * step).tolist(), strict=True))
    return Counter(sizes)


def sizes_by_column(sizes: Mapping[int, int]) -> dict[int, dict[int, int]]:
    """Returns the counts of `count_sizes` by the column's index, and then by size class."""
    by_column: dict[int, dict[int, int]] = {}
    for key, count in sizes.items():
        by_column.setdefault(key // _CLASSES, {})[key % _CLASSES] = count
    return by_column


def scale_factor(column: Column, sizes: Mapping[int, int], bins: Floats, baselines: Floats) -> float | None:
    """Returns the ratio of tonight's values to history's (about 100 for dollars to cents), or None if no new unit.

    `sizes` counts tonight's values by size class, and `bins` by the column's `coarse_edges`. `baselines` has histograms
    like `bins`: row 0 for all of history, then one for each subgroup that tonight's records may resemble instead.
    """
    counts = np.vstack([bins, baselines])[:, 1 + len(column.specials) :]
    edges, fine_edges = column.coarse_edges, column.edges
    values, weights = _bounds(np.array(list(sizes), np.int64)), np.array(list(sizes.values()), float)
    if counts[1, :-1][edges < 0].sum() > counts[1, 1:][edges > 0].sum():  # mostly negative, so mirror it
        counts, edges, fine_edges, values = counts[:, ::-1], -edges[::-1], -fine_edges[::-1], -values
    order = np.argsort(values)[np.sort(values) > 0]
    values, weights = values[order], weights[order]

    counts = counts[np.r_[True, True, counts[2:].any(axis=1)]]
    first = int(np.searchsorted(edges, 0))  # the bin that holds zero
    above = counts[:, ::-1].cumsum(axis=1)[:, ::-1][:, first + 1 :]  # counts above each edge >= 0
    edges, fine_edges = edges[first:], fine_edges[fine_edges > 0]
    if len(edges) < 2 or min(weights.sum(), above[1, 0]) < _FEWEST_VALUES:
        return None

    # History does not say how many of the values in zero's bin are positive, but a new unit leaves that share alone.
    most = above[1, 0] + min(counts[1, first], counts[1, first + 1 :].max())
    positives = np.clip(weights.sum() / counts[0].sum() * counts[1].sum(), above[1, 0], most)
    ranks = 1 - above[1] / positives
    is_inner = (ranks >= 0.1) & (ranks <= 0.9) & (edges > 0)
    if is_inner.sum() < 2:
        return None

    def quantiles(of: Floats) -> Floats:
        return values[np.searchsorted(weights.cumsum(), of * weights.sum())]

    usual, tonight = edges[is_inner], quantiles(ranks[is_inner])
    shifts = np.log(tonight / usual) + _CLASS_WIDTH / 2
    shift = float(np.median(shifts))
    if abs(shift) < np.log(_LEAST_FACTOR) or (shifts * np.sign(shift)).min() < np.log(_LEAST_FACTOR_AT_ENDS):
        return None

    distances = _distances(above / counts.sum(axis=1, keepdims=True))
    records = 1 / (1 / weights.sum() + 1 / above[1, 0])
    if distances[0] < max(_LEAST_DISTANCE, np.sqrt(np.log(2 / _BY_CHANCE) / (2 * records))):
        return None

    usual_spread, spread = np.log(usual[-1] / usual[0]), np.log(tonight[-1] / tonight[0])
    if _could_be_calendar(values, fine_edges) and (shift < 0 or spread < np.log(2)):
        return None
    # Values far outside history's range mean a new unit, except for a small constant, which may be in the lowest bin.
    is_constant = not spread and usual_spread > 2 * _CLASS_WIDTH
    middle = np.median(tonight)
    is_far = middle > fine_edges[-1] * _FAR or (middle < fine_edges[0] / _FAR and not is_constant)
    # Within that range, tonight's records may just be a subgroup, which has a narrower spread or matches a baseline.
    keeps_shape = len(usual) > 2 and abs(spread - usual_spread) <= usual_spread / 2 + 2 * _CLASS_WIDTH
    return float(np.exp(shift)) if is_far or (keeps_shape and distances.min() >= _LEAST_DISTANCE) else None


def _bounds(classes: np.ndarray) -> Floats:
    """Returns the number nearest to zero in each size class."""
    return (classes.astype(np.uint64) << np.uint64(_DROPPED_BITS)).view(np.float64)


def _distances(shares_above: Floats) -> Floats:
    """Returns each baseline's Kolmogorov-Smirnov distance from tonight (row 0), given the shares above each bin edge.

    Each distance is divided by the share above the first edge, so that a column of mostly zeros can still show a shift.
    """
    tonight, baselines = shares_above[0], shares_above[1:]
    return np.abs(baselines - tonight).max(axis=1) / np.maximum(baselines[:, 0], tonight[0]).clip(1e-12)


def _could_be_calendar(values: Floats, fine_edges: Floats) -> bool:
    """Returns whether the values may be months, weeks or days of the year, which drop back to 1 with no new unit."""
    is_small = max(values[-1], fine_edges[-1]) <= _DAYS_IN_YEAR and fine_edges[0] >= 0.5
    return bool(is_small and not (values % 1).any())

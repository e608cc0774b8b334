"""A test of whether records were left out of a history by their score, as they are from a table of booked loans.

Scores have natural gaps, heaps and steep slopes, so their histogram alone cannot tell. But a score is a sum of the
variables' points. If records swap one variable's points at random, about as many cross any threshold in one direction
as in the other, whatever the histogram looks like. Where records were left out beyond a threshold, few cross back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from cate_spark.arrays import Codes, Floats, logit

# Distances between scores are measured in their standard deviations.
_WINDOW = 0.2  # on each side of a threshold, in which the records are counted
_SHORT_MOVE = 0.7
_COARSE_UNIT = 2.5  # for a second look at a cut-off that may lie in a gap between scores

_SWAPS = 20  # about so many for each record, over all the variables
_NATURAL_BALANCE = 0.75  # crossings back for each crossing out, which a whole history may well have
_MOST_KEPT_OVERALL = 0.4  # the same ratio over moves of any length, below which a history may be cut short
_LEAST_STEP = 0.008  # the share of all records by which the two windows must differ
_HEAP = 3  # a heap has this many times as many records as the scores around it typically have
_EVEN_BINS, _MOST_UNEVEN = 6, 2.5  # scores are lumpy if one such bin holds this many times its neighbour
_FITTED_COLUMNS, _FITTING_PASSES, _SHRINKAGE = 30, 4, 5


@dataclass(frozen=True)
class _Strictness:
    """The evidence that one test needs before it calls a history cut short."""

    most_kept: float  # a side is cut short if a smaller share of its records than this seems to be left
    false_alarms: float  # the test's significance level


_AT_A_CUTOFF = _Strictness(0.33, 3e-4)
_ELSEWHERE = _Strictness(0.2, 1e-5)  # for the further tries, each of which is another chance of a false alarm
_AMONG_LUMPS = _Strictness(0.12, 1e-5)


@dataclass(frozen=True)
class Truncation:
    """A score beyond which a history suddenly has far fewer records."""

    last_score: float  # the last one that has its full share of the records
    is_below: bool  # whether it is the lower scores that are short of records


def find_truncation(
    scores: Floats,
    weights: Floats,
    points: Floats | None,
    codes: Codes,
    cutoffs: Sequence[float],
    lowest_is_worst: bool | None,
) -> Truncation | None:
    """Returns where the history is cut short, if it is: at a cut-off, or anywhere towards the worst score.

    `points` is [variable, record], by the points table. Without one, points are fitted to the columns' bin `codes`.
    `lowest_is_worst` is None if neither end is to be searched.
    """
    values = scores if points is not None else _additive_scale(scores)
    spread = np.ptp(np.quantile(values, [0.05, 0.95])) / 3.29  # a standard deviation, robust to outliers
    if not spread:
        return None
    moves = _moves(_fitted_points(codes, values) if points is None else points, weights)
    for sign in 1, -1:
        side = _Side(sign * values / spread, weights, sign * moves / spread, points is not None)
        inside = (scores >= cutoff if sign > 0 else scores < cutoff for cutoff in cutoffs)
        edges = [int(np.where(each, side.values, np.inf).argmin()) for each in inside if each.any()]
        tries = [(side, record, _AT_A_CUTOFF) for record in edges]
        if lowest_is_worst == (sign > 0):
            tries += [(side, record, _ELSEWHERE) for record in side.steepest_steps()]
        if points is not None:
            coarse = side.in_units_of(_COARSE_UNIT)
            tries += [(coarse, record, _ELSEWHERE) for record in edges]
        for view, record, strictness in tries:
            if view.is_cut_short_below(view.values[record], strictness):
                return Truncation(float(scores[record]), sign > 0)
    return None


class _Side:
    """The scores and their moves (changes after a swap), signed so that the side in doubt is the lower one."""

    def __init__(self, values: Floats, weights: Floats, moves: Floats, has_exact_points: bool) -> None:
        self.values, self._weights, self._moves = values, weights, moves
        self._has_exact_points = has_exact_points
        self._distinct, self._first, self._place, self._counts = np.unique(
            values, return_index=True, return_inverse=True, return_counts=True
        )
        self._shares_below = np.append(0, np.bincount(self._place, weights).cumsum()) / weights.sum()
        self._spacing = float(np.median(np.diff(self._distinct)))
        sizes = np.histogram(values, 5, weights=weights)[0]
        self._is_rank = not has_exact_points and sizes.max() < 2 * sizes.min()  # such as a percentile

    def in_units_of(self, unit: float) -> _Side:
        return _Side(self.values / unit, self._weights, self._moves / unit, self._has_exact_points)

    def steepest_steps(self) -> Iterator[int]:
        """Yields up to three records in the lower half, below whose scores the others thin out the most."""
        values = self._distinct[self._shares_below[:-1] < 0.5]
        below, above = self._shares_around(values)
        steepness = np.sqrt(above / 2) - np.sqrt(below)
        for _ in range(3):
            if steepness[steepest := steepness.argmax()] > 0:
                yield int(self._first[steepest])
                steepness[abs(values - values[steepest]) < _WINDOW] = 0

    def is_cut_short_below(self, value: float, strictness: _Strictness) -> bool:
        """Returns whether clearly too few swaps carry a record up across this value, beside those that go down."""
        below, above = self._shares_around(np.array(value))
        is_minority = self._shares_below[np.searchsorted(self._distinct, value)] < 0.5
        if not is_minority or below > above / 2 or above - below < _LEAST_STEP:
            return False
        is_next = (self._distinct >= value) & (self._distinct < value + _SHORT_MOVE)
        heap = float(_HEAP * np.median(self._counts[is_next]) + 2)
        if self._is_natural_end(value, heap):
            return False

        threshold, longest = value - self._spacing / 2, _SHORT_MOVE  # scores may have been rounded
        if not self._has_exact_points and self._is_lumpy(value, heap):
            # Fitted points blur the lumps, so only a gross lack at a cut-off counts, in moves of any length.
            if strictness != _AT_A_CUTOFF:
                return False
            lower = self._distinct[self._distinct < value]
            threshold, longest, strictness = (value + lower.max(initial=-np.inf)) / 2, np.inf, _AMONG_LUMPS
        is_above = self.values >= threshold
        crosses = (self.values + self._moves >= threshold) != is_above
        # Swaps scatter a heap of identical records, such as thin files, and none gathers it again.
        weights = self._weights * np.where(is_above, np.minimum(1, heap / self._counts[self._place]), 1)
        # Correlated variables can upset the balance of all moves, or that of the short ones, but seldom both.
        crossings = crosses.sum(axis=0) * weights
        if crossings[~is_above].sum() >= _MOST_KEPT_OVERALL * crossings[is_above].sum():
            return False
        crossings = (crosses & (abs(self._moves) < longest)).sum(axis=0) * weights
        out, back = crossings[is_above].sum(), crossings[~is_above].sum()
        if back >= strictness.most_kept * out:
            return False

        # A binomial test, in units of what one record adds. Those below may each stand for more applicants.
        unit = (crossings**2).sum() / crossings.sum()
        if not is_above.all():
            unit *= max(1, self._weights[~is_above].mean() / self._weights[is_above].mean())
        p_value = betainc(out / unit, back / unit + 1, 1 / (1 + _NATURAL_BALANCE))
        return bool(p_value < strictness.false_alarms)

    def _is_natural_end(self, value: float, heap: float) -> bool:
        """Returns whether the scale itself ends here, as it does for a rank, or for clipped scores."""
        if self._is_rank:
            return bool(value < self._distinct[0] + 2 * _WINDOW)
        return bool(value == self._distinct[0] and self._counts[0] > heap)

    def _is_lumpy(self, value: float, heap: float) -> bool:
        """Returns whether the scores from this value upwards come in lumps, which fitted points cannot reproduce."""
        width = self._spacing * max(1, round(_SHORT_MOVE / _EVEN_BINS / self._spacing))
        edges = value - self._spacing / 2 + width * np.arange(_EVEN_BINS + 1)
        sizes = np.histogram(self._distinct, edges, weights=np.minimum(self._counts, heap))[0]
        return bool(not sizes.all() or abs(np.diff(np.log(sizes + 3))).max() > np.log(_MOST_UNEVEN))

    def _shares_around(self, values: Floats) -> tuple[Floats, Floats]:
        """Returns the shares of the records in the window below each value, and in the window from it upwards."""
        low, middle, high = (
            self._shares_below[np.searchsorted(self._distinct, values + offset)]
            for offset in (-_WINDOW, 0, _WINDOW)
        )
        return middle - low, high - middle


def _moves(points: Floats, weights: Floats) -> Floats:
    """Returns how each score changes if it takes one variable's points from a random record, as [swap, record]."""
    rng, size = np.random.default_rng(0), len(weights)
    donors = [rng.choice(size, size, p=weights / weights.sum()) for _ in range(max(1, _SWAPS // len(points)))]
    return np.vstack([points[:, each] - points for each in donors])


def _additive_scale(scores: Floats) -> Floats:
    """Returns probabilities as log odds, in which the variables' effects add up. Other scores are left as they are."""
    inner = scores[(scores > 0) & (scores < 1)]
    if scores.min() < 0 or scores.max() > 1 or not len(inner):
        return scores
    return logit(scores.clip(inner.min() / 2, (1 + inner.max()) / 2))


def _fitted_points(codes: Codes, scores: Floats) -> Floats:
    """Returns points, as [variable, record], that nearly add up to the scores, by backfitting the best columns."""

    def bin_means(column: Codes, targets: Floats) -> Floats:
        return (np.bincount(column, targets) / (np.bincount(column) + _SHRINKAGE))[column]

    residuals = scores - scores.mean()
    strengths = [bin_means(column, residuals) @ residuals for column in codes]
    codes = codes[np.argsort(strengths)[::-1][:_FITTED_COLUMNS]]
    points = np.zeros(codes.shape)
    for _ in range(_FITTING_PASSES):
        for own, column in zip(points, codes, strict=True):
            residuals += own
            own[:] = bin_means(column, residuals)
            residuals -= own
    return points

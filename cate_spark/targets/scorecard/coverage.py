"""The checks that a history (the table of past records) represents all applicants, as a certificate assumes.

The certificate is a statistical bound on how often our decision differs from that of the incumbent (the user's own
scorecard). A full score is the incumbent's score with all data bought. Cut-offs divide scores into bands (decisions).

The main check is for a history that is cut short (truncated) at some score, as a table of booked loans is. Scores have
natural gaps, heaps and steep slopes, so their histogram alone cannot tell. But a score is a sum of the variables'
points. If records swap one variable's points at random, about as many cross any threshold in one direction as in the
other, whatever the histogram looks like. Where records were left out beyond a threshold, few cross back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from cate_spark.arrays import Codes, Floats, Ints, logit
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.label import UNLABELLED, score_direction
from cate_spark.data.sample import Sample
from cate_spark.errors import DataError, listing
from cate_spark.targets.scorecard.estimator import full_scores
from cate_spark.targets.scorecard.records import read_outcomes
from cate_spark.training.certifying import check_complete
from cate_spark.training.diagnosis import check_blanks

# Distances between scores are measured in their standard deviations.
_WINDOW = 0.2  # records are counted within this distance on each side of a threshold
_SHORT_MOVE = 0.7  # a move is the change in a score after a swap; a short one is below this
_COARSE_UNIT = 2.5  # distances are divided by this to retest a cut-off that may lie in a gap between scores

_SWAPS = 20  # roughly how many swaps each record gets, over all the variables
_NATURAL_BALANCE = 0.75  # a ratio of crossings back to crossings out that is normal without truncation
_MOST_KEPT_OVERALL = 0.4  # the same ratio over moves of any length, below which a history may be cut short
_LEAST_STEP = 0.008  # the share of all records by which the two windows must differ
_HEAP = 3  # a heap is a score shared by this many times as many records as a typical score near it
_EVEN_BINS, _MOST_UNEVEN = 6, 2.5  # scores are lumpy if one such bin holds this many times its neighbour
_FITTED_COLUMNS, _FITTING_PASSES, _SHRINKAGE = 30, 4, 5
_TESTED_ROWS, _ROWS_FOR_FINE_BINS = 20_000, 2_000
_ALL_APPLICANTS = "Give the past applicants whatever their decision was: all of them, or a random share."


def check_coverage(history: History, encoder: Encoder, gates: Gates) -> list[str]:
    """Raises a DataError if the history omits a kind of applicant, and otherwise returns caveats, as sentences."""
    sample, rows = history.sample(encoder)
    outcomes = read_outcomes(history).labels[rows]
    notes = check_blanks(history, sample, rows, outcomes, gates)
    check_complete(history, encoder, sample, rows, gates)
    scores = full_scores(encoder, sample.batch)
    if not len(scored := np.flatnonzero(~np.isnan(scores))):
        return notes
    _check_both_sides(history, scores[scored])
    _check_direction(history, scores[scored], outcomes[scored])
    # The sample is in a random order, so the first row of each id is a uniform draw, and so are the first ids.
    tested = np.intersect1d(scored, sample.groups)[:_TESTED_ROWS]
    return notes + _check_not_cut_short(history, encoder, sample.take(tested), scores[tested], gates)


def _check_both_sides(history: History, scores: Floats) -> None:
    """Refuses a history that has no record at all on one side of a cut-off."""
    bands = history.spec.bands
    assert bands
    found = bands.of(scores)
    if found.min() > 0:
        side, labels = f"below the cut-off {bands.cutoffs[found.min() - 1]:g}", bands.labels[: found.min()]
    elif found.max() < len(bands.cutoffs):
        side = f"at or above the cut-off {bands.cutoffs[found.max()]:g}"
        labels = bands.labels[found.max() + 1 :]
    else:
        return
    raise DataError(
        f"No record of {history.location} scores {side}, so it has none for {listing(labels)}: its scores run from "
        f"{scores.min():g} to {scores.max():g}. A history with one side of a cut-off missing, such as a table of "
        f"booked loans, cannot show what those applicants need. {_ALL_APPLICANTS} If this is all of them, check "
        "`bands.cutoffs`."
    )


def _check_direction(history: History, scores: Floats, outcomes: Ints) -> None:
    """Refuses a history whose outcomes are clearly worst in the band that the config calls the best."""
    spec = history.spec
    assert spec.bands
    known = outcomes != UNLABELLED
    direction = score_direction(scores[known], outcomes[known] == 1)
    if direction and direction.higher_is_worse != spec.higher_is_worse:
        best, worst = (spec.bands.labels[end] for end in ((0, -1) if spec.higher_is_worse else (-1, 0)))
        raise DataError(
            f"The label {spec.label!r} contradicts the bands. By the config, {best!r} is the best band, yet the bad "
            f"outcome is clearly more common towards it than towards {worst!r} (AUC {1 - direction.auc:.2f}). "
            "Check that `bands.labels` run from the lowest score up, that `bands.best` names the best band, and that "
            "`label.positive` names the bad outcome."
        )


def _check_not_cut_short(
    history: History, encoder: Encoder, sample: Sample, scores: Floats, gates: Gates
) -> list[str]:
    """Refuses a truncated history or, where that is allowed, returns a warning. Returns [] for any other history."""
    spec, batch = history.spec, sample.batch
    assert spec.bands
    assert spec.incumbent
    points = None
    if encoder.points_table and batch.column_points is not None:
        points = np.nan_to_num(batch.column_points[list(encoder.points_table.variables)])
    lowest_is_worst = _lowest_is_worst(spec, scores, sample.weights)
    codes = batch.codes if len(batch) >= _ROWS_FOR_FINE_BINS else batch.coarse_codes()
    cut = find_truncation(scores, sample.weights, points, codes, spec.bands.cutoffs, lowest_is_worst)
    if not cut:
        return []
    found = (
        f"{history.location} is cut short: far too few of its records score {'below' if cut.is_below else 'above'} "
        f"{cut.last_score:g}, as when it holds only booked loans or a sample of the declines."
    )
    if not spec.incumbent.total_bound:
        return [f"{found} No decision can differ, but the savings hold only for applicants like these."]
    if gates.selective_history == "warn":
        return [f"{found} The certificate does not hold for the applicants who are missing."]
    raise DataError(
        f"{found} The certificate would not hold for the applicants who are missing. {_ALL_APPLICANTS} "
        "If some decisions were sampled at a lower rate, name a column in `weight` that says how many applicants "
        "each row stands for. With a points table, `incumbent.max_disagreement: 0` needs no certificate. "
        "If no applicant is missing, set `gates.selective_history: warn`."
    )


def _lowest_is_worst(spec: Spec, scores: Floats, weights: Floats) -> bool | None:
    """Returns whether the lowest score is the worst, or None if unclear. By default, a small end band is worst."""
    assert spec.bands
    if spec.best_band:
        return not spec.higher_is_worse
    shares = np.bincount(spec.bands.of(scores), weights, len(spec.bands.labels)) / weights.sum()
    return bool(shares[0] < shares[-1]) if min(shares[0], shares[-1]) < 1 / 3 else None


@dataclass(frozen=True)
class Truncation:
    """A score beyond which a history suddenly has far fewer records."""

    last_score: float  # the last score before the records thin out
    is_below: bool  # whether it is the lower scores that are short of records


@dataclass(frozen=True)
class _Strictness:
    """The evidence that one test needs before it calls a history cut short."""

    most_kept: float  # a side is cut short if a smaller share of its records than this seems to be left
    false_alarms: float  # the test's significance level


_AT_A_CUTOFF = _Strictness(0.33, 3e-4)
_ELSEWHERE = _Strictness(0.2, 1e-5)  # for the further tries, each of which is another chance of a false alarm
_AMONG_LUMPS = _Strictness(0.12, 1e-5)


def find_truncation(
    scores: Floats,
    weights: Floats,
    points: Floats | None,
    codes: Codes,
    cutoffs: Sequence[float],
    lowest_is_worst: bool | None,
) -> Truncation | None:
    """Returns where the history is cut short (at a cut-off, or anywhere towards the worst score), or None.

    `points` are the scorecard's points, as [variable, record]. If None, they are fitted to the columns' bin `codes`.
    If `lowest_is_worst` is None, only the cut-offs are tested.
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
        """Yields the indices of up to three records, at the lower-half scores below which records thin out most."""
        values = self._distinct[self._shares_below[:-1] < 0.5]
        below, above = self._shares_around(values)
        steepness = np.sqrt(above / 2) - np.sqrt(below)
        for _ in range(3):
            if steepness[steepest := steepness.argmax()] > 0:
                yield int(self._first[steepest])
                steepness[abs(values - values[steepest]) < _WINDOW] = 0

    def is_cut_short_below(self, value: float, strictness: _Strictness) -> bool:
        """Returns whether significantly fewer swaps move a score up across this value than down across it."""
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

        # A binomial test, with crossings scaled to effective records. Records below the threshold may weigh more.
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

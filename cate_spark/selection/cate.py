"""The `cate` selector (Das, Iyer and Natarajan, 2021), which buys greedily by mutual information under a budget.

With Y the label and r each column that is free or already picked, a paid column x scores, in bits:

    I(x; Y) - mean or sum over r of [I(x; r) - I(x; r | Y)]

The three terms are its relevance, redundancy and complementarity. All come from one cluster's contingency tables.
By default they are corrected for the bias that chance gives them, and a score must pass a test of significance.
A plan buys one basket (a set of paid products), and its gain is the sum of its columns' scores.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import chdtri, xlogy

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.column import FREE
from cate_spark.data.counts import Counts
from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Pick
from cate_spark.selection.candidates import Picks, basket_of, greedy_frontier
from cate_spark.selection.interface import Frontier, SelectorInput

PER_CLUSTER = True  # training runs this selector in each cluster of records, on the Spark executors
SAMPLE_ROWS = 0  # it needs no records sampled for it, as it reads only the contingency tables

_FALSE_ALARMS = 0.001  # the chance, at each greedy step, that any column of noise passes for significant
_NEAR_COPY = 0.1  # a column is a near copy unless it keeps this share of its score given any one known column
_ROUNDING = 1e-12  # a score up to this is only rounding error
_LARGE_MEAN = 8  # from this expected cell count on, the asymptotic bias is as good as the exact one
_LARGEST_COUNT = 32  # a binomial whose mean is below _LARGE_MEAN has next to no mass beyond this count


@dataclass(frozen=True)
class CateOptions:
    """The config's options for `selector: cate`."""

    redundancy: Literal["mean", "sum"] = "mean"
    significance: bool = True
    review: bool = True  # check the chosen basket against runners-up ("challengers") by out-of-fold loss
    relevance_weight: float = 1.0
    redundancy_weight: float = 1.0
    complementarity_weight: float = 1.0
    price_weight: float | None = None  # if set, rank by gain less this times the price, not by gain per price
    min_class_rows: int = 25  # a cluster needs this many claims, or rows in its second-largest class

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < np.inf:
                raise ValueError(f"{name} must be zero or more")


Options = CateOptions


def select(inputs: SelectorInput, prices: Prices, options: CateOptions) -> Frontier:
    """Returns the alternative plans, one for each greedy step. A cluster under `min_class_rows` gets none."""
    runner_up_class = np.sort(inputs.counts.class_sizes)[-2]
    if runner_up_class < max(options.min_class_rows, 1) and not inputs.pooled:
        return Frontier(())
    scorer = InformationScorer(inputs, options)
    frontier = greedy_frontier(scorer.offers, inputs.products, prices, options.price_weight)
    as_published = not options.significance or options.price_weight is not None
    return frontier if options.review and not as_published else replace(frontier, challengers=None)


class InformationScorer:
    """The scorer of paid columns and of the products that supply them, given the known (free or picked) columns."""

    def __init__(self, inputs: SelectorInput, options: CateOptions) -> None:
        self._options = options
        self._information = information = MutualInformation(inputs.counts)
        self._columns_of: dict[int, list[int]] = {}
        for index, column in enumerate(inputs.columns):
            self._columns_of.setdefault(column.product, []).append(index)
        self._free = self._columns_of.pop(FREE, [])
        self._p_value_limit = _FALSE_ALARMS / max(1, len(inputs.columns) - len(self._free))
        self._against: dict[int, Floats] = {}
        self._relevance = information.relevance - options.significance * information.relevance_bias
        self._is_relevant = self._is_significant(self._relevance, information.relevance_bias)

    def offers(self, picks: Picks) -> list[Pick]:
        """Returns a `Pick` (a product with its gain) for each further product that adds information to those picked."""
        known, bought = self.known_columns(picks), basket_of(picks)
        scores = self.scores(known)
        return [
            self._offer(product, known, scores)
            for product, columns in self._columns_of.items()
            if product not in bought and any(scores[column] for column in columns)
        ]

    def known_columns(self, picks: Picks) -> list[int]:
        """Returns the indices of the free columns, and of the picked products' columns that counted towards a gain."""
        return [*self._free, *(column for pick in picks for column, _ in pick.columns)]

    def scores(self, known: list[int]) -> Floats:
        """Returns each column's score given the known columns, or zero if it is negative or not significant."""
        options, information = self._options, self._information
        scores = options.relevance_weight * self._relevance
        passes = self._is_relevant
        if known:
            interaction, extra_bias, conditional = np.stack([self._terms(column) for column in known], axis=1)
            weight = 1 if options.redundancy == "sum" else 1 / len(known)
            scores = scores + weight * interaction.sum(axis=0)
            # The interactions' errors are added as if perfectly correlated, which can only make the test too strict.
            noise = information.relevance_bias + (weight * np.sqrt(extra_bias).sum(axis=0)) ** 2
            passes = passes | self._is_significant(scores, noise)
            passes &= conditional.min(axis=0) > _NEAR_COPY * np.minimum(scores, self._relevance.clip(0))
        return np.where((scores > _ROUNDING) & (passes | (not options.significance)), scores, 0)

    def _offer(self, product: int, known: list[int], scores: Floats) -> Pick:
        """Returns a product's pick, whose gain is the sum of its columns' scores when they are taken greedily."""
        waiting = list(self._columns_of[product])
        counted: list[tuple[int, float]] = []
        while scores[best := max(waiting, key=scores.__getitem__)] > 0:
            counted.append((best, float(scores[best])))
            waiting.remove(best)
            if not waiting:
                break
            scores = self.scores([*known, *(column for column, _ in counted)])
        return Pick(product, sum(score for _, score in counted), tuple(counted))

    def _terms(self, known: int) -> Floats:
        """Returns three rows over the columns x: what a known column r adds to x's score, its bias, and I(x; Y | r)."""
        if known not in self._against:
            options, terms = self._options, self._information.against(known)
            redundancy, complementarity = terms.redundancy, terms.conditional_redundancy
            extra_bias = terms.conditional_relevance_bias - self._information.relevance_bias
            if options.significance:
                redundancy = redundancy - terms.redundancy_bias
                complementarity = complementarity - terms.redundancy_bias - extra_bias
            interaction = (
                options.complementarity_weight * complementarity - options.redundancy_weight * redundancy
            )
            conditional = self._relevance + complementarity - redundancy
            self._against[known] = np.array([interaction, extra_bias.clip(0), conditional])
        return self._against[known]

    def _is_significant(self, corrected: Floats, bias: Floats) -> Flags:
        """Returns which scores pass a G-test whose degrees of freedom are matched to each estimate's own bias."""
        statistic_per_bit = 2 / self._information.bits_per_nat
        freedom = np.maximum(bias * statistic_per_bit, 1)
        return corrected * statistic_per_bit + freedom > chdtri(freedom, self._p_value_limit)


class MutualInformation:
    """Plug-in estimates of mutual information in bits, each with its bias: the mean that chance alone would give."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self.bits_per_nat = 1 / (counts.records * np.log(2))  # from total nats to bits per record
        by_class = counts.singles[None]
        self.relevance = self._information(by_class, counts.class_sizes[None])  # I(x; Y)
        self.relevance_bias = self._bias(by_class, counts.class_sizes[None])

    def against(self, column: int) -> _PairTerms:
        """Returns the redundancy and complementarity of every column with this one, and the biases."""
        pairs = self._counts.pairs(column)
        margins = pairs[:, :, : self._counts.bins[0]].sum(axis=2)
        pooled, pooled_margins = pairs.sum(axis=0, keepdims=True), margins.sum(axis=0, keepdims=True)
        return _PairTerms(
            redundancy=self._information(pooled, pooled_margins),
            redundancy_bias=self._bias(pooled, pooled_margins),
            conditional_redundancy=self._information(pairs, margins),
            conditional_relevance_bias=self._bias(pairs.transpose(1, 0, 2), margins.T),
        )

    def _information(self, table: Ints, margins: Ints) -> Floats:
        """Returns I(x; v | s) for every column x, from counts by [s, v, bin of x] and their [s, v] margins."""
        expected = table.sum(axis=1, keepdims=True) * _row_shares(margins)[:, :, None]
        return self._bits_per_column(xlogy(table, table / np.where(table > 0, expected, 1)))

    def _bias(self, table: Ints, margins: Ints) -> Floats:
        """Returns the expected value of `_information` if x is independent of v given s, even for sparse tables."""
        shares = _row_shares(margins)
        cells = self._bits_per_column(_excess(table.sum(axis=1, keepdims=True), shares[:, :, None]))
        overall = _excess(margins.sum(axis=1, keepdims=True), shares).sum() * self.bits_per_nat
        return np.maximum(cells - overall, 0)

    def _bits_per_column(self, nats: Floats) -> Floats:
        return np.add.reduceat(nats.sum(axis=(0, 1)), self._counts.starts) * self.bits_per_nat


@dataclass(frozen=True, eq=False)
class _PairTerms:
    """The estimates for every column x paired with one column r, and their biases."""

    redundancy: Floats  # I(x; r)
    redundancy_bias: Floats
    conditional_redundancy: Floats  # I(x; r | Y)
    conditional_relevance_bias: Floats  # of I(x; Y | r)


def _row_shares(margins: Ints) -> Floats:
    return margins / np.maximum(margins.sum(axis=1, keepdims=True), 1)


def _excess(trials: Ints, share: Floats) -> Floats:
    """Returns E[N log N] - E[N] log E[N] for a binomial N, which is what one cell adds to an estimate's bias."""
    trials, share = np.broadcast_arrays(trials, share)
    mean = trials * share
    excess = np.where(mean > 0, (1 - share) / 2, 0)
    small = (mean > 0) & (mean < _LARGE_MEAN) & (share < 1)
    size, chance = trials[small], share[small]
    # Each term of the binomial follows from the one before it.
    odds, term = chance / (1 - chance), (1 - chance) ** size
    exact = np.zeros_like(term)
    for count in range(1, _LARGEST_COUNT):
        term = term * odds * (size - count + 1).clip(0) / count
        exact += term * (count * np.log(count))
    excess[small] = exact - xlogy(mean[small], mean[small])
    return excess

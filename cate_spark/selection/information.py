"""Mutual information from counts, in bits, and how much of it chance alone would give."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from cate_spark.arrays import Floats, Ints
from cate_spark.features.counts import Counts

_LARGE_MEAN = 8  # from here on, the asymptotic bias is as good as the exact one
_LARGEST_COUNT = 32  # beyond which a binomial of a smaller mean has no weight


@dataclass(frozen=True, eq=False)
class Terms:
    """Plug-in terms of every column x against one column r, each beside its mean under independence."""

    redundancy: Floats  # I(x; r)
    redundancy_bias: Floats
    conditional_redundancy: Floats  # I(x; r | Y)
    conditional_relevance_bias: Floats  # of I(x; Y | r)


class Information:
    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._terms: dict[int, Terms] = {}
        self.bits_per_nat_of_sample = 1 / (counts.class_sizes.sum() * np.log(2))
        by_class = counts.singles[None]
        self.relevance = self._information(by_class, counts.class_sizes[None])  # I(x; Y)
        self.relevance_bias = self._bias(by_class, counts.class_sizes[None])

    def against(self, column: int) -> Terms:
        if column not in self._terms:
            pairs = self._counts.pairs(column)
            margins = pairs[:, :, : self._counts.bins[0]].sum(axis=2)
            pooled, pooled_margins = pairs.sum(axis=0, keepdims=True), margins.sum(axis=0, keepdims=True)
            self._terms[column] = Terms(
                redundancy=self._information(pooled, pooled_margins),
                redundancy_bias=self._bias(pooled, pooled_margins),
                conditional_redundancy=self._information(pairs, margins),
                conditional_relevance_bias=self._bias(pairs.transpose(1, 0, 2), margins.T),
            )
        return self._terms[column]

    def _information(self, table: Ints, margins: Ints) -> Floats:
        """I(x; v | s) for every column x, from counts [s, v, bin of x] and [s, v]."""
        expected = table.sum(axis=1, keepdims=True) * _shares(margins)[:, :, None]
        return self._by_column(xlogy(table, table / np.where(table > 0, expected, 1)))

    def _bias(self, table: Ints, margins: Ints) -> Floats:
        """The mean of `_information` were x independent of v given s. It holds for sparse tables too."""
        shares = _shares(margins)
        cells = self._by_column(_excess(table.sum(axis=1, keepdims=True), shares[:, :, None]))
        overall = _excess(margins.sum(axis=1, keepdims=True), shares).sum() * self.bits_per_nat_of_sample
        return np.maximum(cells - overall, 0)

    def _by_column(self, nats: Floats) -> Floats:
        return np.add.reduceat(nats.sum(axis=(0, 1)), self._counts.starts) * self.bits_per_nat_of_sample


def _shares(margins: Ints) -> Floats:
    return margins / np.maximum(margins.sum(axis=1, keepdims=True), 1)


def _excess(trials: Ints, share: Floats) -> Floats:
    """E[N log N] - E[N] log E[N] for a binomial N: what one cell adds to the plug-in estimate's bias."""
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

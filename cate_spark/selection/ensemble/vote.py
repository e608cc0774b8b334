"""The weighted vote: featScore, accScore and the penalties."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from cate_spark.selection.ensemble.base_selectors import Subset


class Parameters(NamedTuple):
    psi: float = 1.0  # divides the say of a selector that does worse than all columns
    tau: float = 1.0  # multiplies the objections of one that does better
    theta: float = 0.0  # the overall score that a column must exceed


def feat_scores(subset: Subset, width: int) -> np.ndarray:
    size = len(subset.columns)
    scores = np.full(width, -1 / size)
    scores[list(subset.columns)] = np.arange(size, 0, -1) / size if subset.ranked else 1 / size
    return scores


def acc_scores(accuracies: np.ndarray) -> np.ndarray:
    """Selectors that tie share the better rank."""
    return rankdata(accuracies, method="max") / len(accuracies)


class Vote:
    def __init__(
        self, subsets: Sequence[Subset], accuracies: np.ndarray, all_columns: float, width: int
    ) -> None:
        self._feat_scores = np.array([feat_scores(subset, width) for subset in subsets])
        self._acc_scores = acc_scores(accuracies)
        self._worse = accuracies < all_columns
        self._objections = (accuracies > all_columns)[:, None] & (self._feat_scores < 0)
        self._nominated = (self._feat_scores > 0).any(axis=0)

    def scores(self, parameters: Parameters) -> np.ndarray:
        """Each column's overall score, rounded so that equal sums compare equal."""
        say = np.where(self._worse, self._acc_scores / parameters.psi, self._acc_scores)
        opinions = np.where(self._objections, self._feat_scores * parameters.tau, self._feat_scores)
        return (say @ opinions).round(12)

    def kept(self, parameters: Parameters) -> tuple[int, ...]:
        """A column that no selector chose is never kept, however low θ falls."""
        return tuple(np.flatnonzero(self._nominated & (self.scores(parameters) > parameters.theta)).tolist())

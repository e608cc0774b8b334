"""The five feature selectors that the ensemble selector combines, and the table of statistics that they share.

Each is a filter: it takes the table and a `size`, and returns at most that many column indices. None fits a classifier.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import entr, ndtri
from sklearn.preprocessing import StandardScaler

_CFS_PATIENCE = 5  # `cfs` stops after this many search steps in a row find no better subset
_MOST_BINS = 8


class ColumnSubset(NamedTuple):
    """The columns that one base selector chose."""

    columns: tuple[int, ...]
    ranked: bool = True  # whether the columns are in order, best first


class SelectionTable:
    """One sample's columns, standardised and binned, with their entropies and mutual information in bits."""

    def __init__(self, values: np.ndarray, labels: np.ndarray, balanced: bool = False) -> None:
        self.numbers = standardise(values)
        self.bins = quantile_bins(values)
        self.labels = np.unique(labels, return_inverse=True)[1]
        self.balanced = balanced  # whether `one_r` weighs the classes equally
        self._bin_count = int(self.bins.max()) + 1
        first_cells = self._bin_count * np.arange(self.bins.shape[1])
        self._cells = np.ascontiguousarray(self.bins.T) + first_cells[:, None]
        self._shared: dict[int, np.ndarray] = {}
        self.class_counts = self._counts(self.labels)
        self.entropies = _entropy(self.class_counts.sum(axis=2))
        self.label_entropy = _entropy(np.bincount(self.labels))
        self.relevance = self._mutual_information(self.class_counts)  # of each column with the label

    def shared_with(self, column: int) -> np.ndarray:
        """Returns the mutual information of every column with this one."""
        if column not in self._shared:
            self._shared[column] = self._mutual_information(self._counts(self.bins[:, column]))
        return self._shared[column]

    def symmetric_uncertainty(self, information: np.ndarray, entropy: float | np.ndarray) -> np.ndarray:
        """Returns 2 I(x; v) / (H(x) + H(v)) for every column x, given `information` I(x; v) and `entropy` H(v)."""
        return 2 * information / np.maximum(self.entropies + entropy, 1e-12)

    def _counts(self, codes: np.ndarray) -> np.ndarray:
        """Returns the number of rows by [column, bin, code]."""
        shape = (len(self._cells), self._bin_count, int(codes.max()) + 1)
        cells = self._cells * shape[2]
        cells += codes
        return np.bincount(cells.ravel(), minlength=int(np.prod(shape))).reshape(shape)

    def _mutual_information(self, counts: np.ndarray) -> np.ndarray:
        return self.entropies + _entropy(counts[0].sum(axis=0)) - _entropy(counts.reshape(len(counts), -1))


def information_gain(table: SelectionTable, size: int) -> ColumnSubset:
    """Returns the columns that have the most mutual information with the label."""
    return ColumnSubset(top(table.relevance, size))


def pearson(table: SelectionTable, size: int) -> ColumnSubset:
    """Returns the columns that have the highest absolute Pearson correlation with the label."""
    return ColumnSubset(top(correlations(table), size))


def mrmr(table: SelectionTable, size: int) -> ColumnSubset:
    """Returns columns chosen greedily, by relevance less the mean information shared with those already chosen."""
    chosen: list[int] = []
    shared = np.zeros_like(table.relevance)
    for _ in range(min(size, len(shared))):
        scores = table.relevance - shared / max(len(chosen), 1)
        scores[table.entropies == 0] = -np.finfo(np.float32).max  # a constant is never redundant, nor useful
        scores[chosen] = -np.inf
        chosen += top(scores, 1)
        shared += table.shared_with(chosen[-1])
    return ColumnSubset(tuple(chosen))


def one_r(table: SelectionTable, size: int) -> ColumnSubset:
    """Returns the columns that predict the label most accurately by the commonest class in each of their bins."""
    counts = table.class_counts / np.bincount(table.labels) if table.balanced else table.class_counts
    return ColumnSubset(top(counts.max(axis=2).sum(axis=1), size))


def cfs(table: SelectionTable, size: int) -> ColumnSubset:
    """Returns columns that correlate with the label but not each other, by the best-first search of Hall's CFS."""
    best: tuple[int, ...] = ()
    best_merit, stale = -1.0, 0
    queue, seen = [(-best_merit, best)], {best}
    while queue and stale < _CFS_PATIENCE:
        _, columns = heapq.heappop(queue)
        stale += 1
        if len(columns) == min(size, len(table.relevance)):
            continue
        merits = _merits_with_one_more(table, columns).round(12)
        for column in top(merits, _CFS_PATIENCE):  # patience runs out before any other could be expanded
            grown = tuple(sorted({*columns, column}))
            if grown not in seen:
                seen.add(grown)
                heapq.heappush(queue, (-merits[column], grown))
                if merits[column] > best_merit:
                    best, best_merit, stale = grown, merits[column], 0
    return ColumnSubset(best, ranked=False)


BASE_SELECTORS: dict[str, Callable[[SelectionTable, int], ColumnSubset]] = {
    "information_gain": information_gain,
    "pearson": pearson,
    "mrmr": mrmr,
    "one_r": one_r,
    "cfs": cfs,
}


def top(scores: np.ndarray, size: int) -> tuple[int, ...]:
    """Returns the positions of the highest scores. Rounding lets the earlier column win a tie on every machine."""
    return tuple(np.argsort(-scores.round(12), kind="stable")[:size].tolist())


def correlations(table: SelectionTable) -> np.ndarray:
    """Returns each column's Pearson |r| with each class against the rest, averaged by the classes' shares."""
    members = np.eye(table.labels.max() + 1)[table.labels]
    shares = members.mean(axis=0)
    covariances = table.numbers.T @ (members - shares) / len(members)
    return np.abs(covariances / members.std(axis=0)) @ shares


def _merits_with_one_more(table: SelectionTable, columns: tuple[int, ...]) -> np.ndarray:
    """Returns the CFS merit after adding each column in turn: Σ relevance / √(size + 2 Σ redundancy of pairs)."""
    held = list(columns)
    relevance = table.symmetric_uncertainty(table.relevance, table.label_entropy)
    redundancy = np.zeros_like(relevance)
    for column in held:
        redundancy += table.symmetric_uncertainty(table.shared_with(column), table.entropies[column])
    among_held = redundancy[held].sum() - np.count_nonzero(table.entropies[held])  # less each with itself
    merits = (relevance[held].sum() + relevance) / np.sqrt(len(held) + 1 + among_held + 2 * redundancy)
    merits[held] = -np.inf
    return merits


def varies(values: np.ndarray) -> np.ndarray:
    """Returns which columns are not constant. Being missing counts as a value."""
    return ~np.isclose(values, values[0], rtol=0, atol=0, equal_nan=True).all(axis=0)


def standardise(values: np.ndarray) -> np.ndarray:
    """Returns the columns with zero mean and unit variance, and missing values at the mean."""
    with np.errstate(invalid="ignore"):  # an empty column has no mean
        return np.nan_to_num(StandardScaler().fit_transform(values))


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Returns the normal quantiles of the ranks, so that no outlier, sentinel code or rare flag outweighs the rest."""
    return np.nan_to_num(ndtri(_ranks_from_0_to_1(values)))


def quantile_bins(values: np.ndarray) -> np.ndarray:
    """Returns each value's bin, or 0 if it is missing. Mean ranks for ties separate a rare flag's 0 and 1."""
    bins = int(np.clip(round(len(values) ** (1 / 3)), 2, _MOST_BINS))
    return np.nan_to_num(_ranks_from_0_to_1(values) * bins + 1).astype(np.uint8)


def _ranks_from_0_to_1(values: np.ndarray) -> np.ndarray:
    frame = pd.DataFrame(values)
    return ((frame.rank() - 0.5) / frame.count()).to_numpy()


def _entropy(counts: np.ndarray) -> np.ndarray:
    """Returns the entropy, in bits, of the counts along the last axis."""
    return entr(counts / counts.sum(axis=-1, keepdims=True)).sum(axis=-1) / np.log(2)

"""Rows as the base selectors see them: standardised numbers, and bins with their information in bits."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import entr, ndtri
from sklearn.preprocessing import StandardScaler

_MOST_BINS = 8


def varies(values: np.ndarray) -> np.ndarray:
    """By column. Being missing counts as a value."""
    return ~np.isclose(values, values[0], rtol=0, atol=0, equal_nan=True).all(axis=0)


def standardise(values: np.ndarray) -> np.ndarray:
    """Zero mean and unit variance, with a missing value at the mean."""
    with np.errstate(invalid="ignore"):  # an empty column has no mean
        return np.nan_to_num(StandardScaler().fit_transform(values))


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Scaled by rank, so that no outlier, sentinel code or rare flag outweighs the rest of the table."""
    return np.nan_to_num(ndtri(_quantiles(values)))


def quantile_bins(values: np.ndarray) -> np.ndarray:
    """Bin 0 holds the missing values. Binning mean ranks keeps a rare flag apart from its common value."""
    bins = int(np.clip(round(len(values) ** (1 / 3)), 2, _MOST_BINS))
    return np.nan_to_num(_quantiles(values) * bins + 1).astype(np.uint8)


def _quantiles(values: np.ndarray) -> np.ndarray:
    frame = pd.DataFrame(values)
    return ((frame.rank() - 0.5) / frame.count()).to_numpy()


def entropy(counts: np.ndarray) -> np.ndarray:
    """Of the distributions along the last axis."""
    return entr(counts / counts.sum(axis=-1, keepdims=True)).sum(axis=-1) / np.log(2)


class SelectionTable:
    def __init__(self, values: np.ndarray, labels: np.ndarray, balanced: bool = False) -> None:
        self.numbers = standardise(values)
        self.bins = quantile_bins(values)
        self.labels = np.unique(labels, return_inverse=True)[1]
        self.balanced = balanced
        self._levels = int(self.bins.max()) + 1
        self._cells = (
            np.ascontiguousarray(self.bins.T) + self._levels * np.arange(self.bins.shape[1])[:, None]
        )
        self._shared: dict[int, np.ndarray] = {}
        self.class_counts = self._counts(self.labels)
        self.entropies = entropy(self.class_counts.sum(axis=2))
        self.label_entropy = entropy(np.bincount(self.labels))
        self.relevance = self._information(self.class_counts)

    def shared_with(self, column: int) -> np.ndarray:
        """The mutual information of every column with this one."""
        if column not in self._shared:
            self._shared[column] = self._information(self._counts(self.bins[:, column]))
        return self._shared[column]

    def _counts(self, codes: np.ndarray) -> np.ndarray:
        """Rows by column, bin and code."""
        shape = (len(self._cells), self._levels, int(codes.max()) + 1)
        cells = self._cells * shape[2]
        cells += codes
        return np.bincount(cells.ravel(), minlength=int(np.prod(shape))).reshape(shape)

    def _information(self, counts: np.ndarray) -> np.ndarray:
        return self.entropies + entropy(counts[0].sum(axis=0)) - entropy(counts.reshape(len(counts), -1))

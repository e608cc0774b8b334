"""Rows as the base selectors see them: standardised numbers, and bins with their information in bits.

Disjoint stratified samples of rows.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import entr, ndtri
from sklearn.preprocessing import StandardScaler

_STEADY_ROWS = 2000  # a fitness measured on this many rows needs no further draw


def can_be_sampled(labels: np.ndarray) -> bool:
    """Whether each of three samples would hold two classes."""
    return int(np.count_nonzero(np.bincount(labels) >= 3)) >= 2


class Samples(NamedTuple):
    """Row numbers."""

    selection: np.ndarray  # S1 runs the base selectors
    scoring: np.ndarray  # S2 ranks their subsets
    fitness: np.ndarray  # S3 judges the vote


def stratified_parts(
    labels: np.ndarray, parts: int, rng: np.random.Generator, most: int | None = None
) -> list[np.ndarray]:
    """Shares up to `most` shuffled rows of each class evenly among the parts, however few it has."""
    shuffled = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == label))[:most] for label in np.unique(labels)]
    )
    return [shuffled[part::parts] for part in range(parts)]


def draw_samples(
    labels: np.ndarray, most_draws: int, most_rows_per_class: int | None, rng: np.random.Generator
) -> list[Samples]:
    """Each partition is used in three rotations, so that every row takes every role."""
    draws: list[Samples] = []
    while len(draws) < most_draws:
        a, b, c = stratified_parts(labels, 3, rng, most_rows_per_class)
        draws += [Samples(a, b, c), Samples(b, c, a), Samples(c, a, b)]
    rarest = np.bincount(labels).min()
    balanced_rows = 2 * rarest / 3  # the noise of a fitness comes from its rarest class
    return draws[: min(most_draws, math.ceil(_STEADY_ROWS / balanced_rows))]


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

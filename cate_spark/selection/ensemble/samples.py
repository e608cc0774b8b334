"""Disjoint stratified samples of rows."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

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

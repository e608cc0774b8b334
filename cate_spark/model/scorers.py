"""Fitted classifiers as plain arrays, which need no scikit-learn to score and no pickle to store.

A product is a set of columns sold together. `held` is a boolean [product, record] array of what has been bought, and a
basket is one record's set of bought products. Reference applicants are the baseline for adverse action reasons.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, distinct_columns
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.encoder import EncodedBatch

_KERNEL_BLOCK = 512  # records at a time


@dataclass(frozen=True, eq=False)
class Classifier:
    """A scorer, with the corrections that make its logits hold for the whole population."""

    scorer: Scorer
    offset: Floats  # [output]: undoes a sample that favoured rare classes
    fill: Floats | None = None  # [column]: imputed if not bought, with `fill: zero` or `mean` in the config
    calibration: BasketCalibration | None = None  # if only some records in history bought each product
    reference: Floats | None = (
        None  # the scorer's summary of the reference applicants, for reason codes and `explain`
    )

    def logits(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns the corrected logits as [record, output], from the free columns and the products in `held`."""
        batch, held = self._with_fill(batch, held)
        logits = self.scorer.logits(batch, held) + self.offset
        return self.calibration.apply(logits, held) if self.calibration else logits

    def with_reference(self, batch: EncodedBatch, weights: Floats) -> Classifier:
        """Returns the classifier with these records as its reference applicants."""
        assert isinstance(self.scorer, Explainable)
        return replace(self, reference=self.scorer.summarise(self._with_fill(batch, batch.held)[0], weights))

    def contributions(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns the uncorrected effects on the score as [record, column]. Correcting would change no sign or rank."""
        assert isinstance(self.scorer, Explainable)
        assert self.reference is not None
        return self.scorer.contributions(*self._with_fill(batch, held), self.reference)

    def _with_fill(self, batch: EncodedBatch, held: Flags) -> tuple[EncodedBatch, Flags]:
        """Returns the batch and `held`. If `fill` is set, unbought columns are imputed and then count as bought."""
        if self.fill is None:
            return batch, held
        filled = batch.filled(held, self.fill)
        return filled, filled.held


class Scorer(Protocol):
    """A fitted model that can score a record with any subset of the products."""

    def logits(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns the logits as [record, output], from the free columns and the products in `held` alone."""


@runtime_checkable
class Explainable(Protocol):
    """A scorer that can say how much each column moved its first output."""

    def summarise(self, batch: EncodedBatch, weights: Floats) -> Floats:
        """Returns what `contributions` needs of the reference applicants. `weights` is [column, record]."""

    def contributions(self, batch: EncodedBatch, held: Flags, reference: Floats) -> Floats:
        """Returns each column's effect as [record, column], against applicants with the same basket."""


@dataclass(frozen=True, eq=False)
class LinearScorer:
    """A logistic or Poisson regression, which is an explainable scorer."""

    design: DesignMatrix
    weights: Floats  # [feature, output]
    intercept: Floats

    def logits(self, batch: EncodedBatch, held: Flags) -> Floats:
        return self.design.points(batch, held) @ self.weights + self.intercept

    def summarise(self, batch: EncodedBatch, weights: Floats) -> Floats:
        """Returns each column's weighted mean term in the first logit, among these reference applicants."""
        return (self._terms(batch, batch.held) * weights.T).sum(axis=0)

    def contributions(self, batch: EncodedBatch, held: Flags, reference: Floats) -> Floats:
        """Returns each column's term in the first logit less its `reference` mean, as [record, column]."""
        return self._terms(batch, held) - reference

    def _terms(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns what each column adds to the first logit, as [record, column]."""
        columns = self.design.columns
        by_column = np.zeros((self.design.width, len(batch.columns)))
        by_column[np.arange(len(columns)), columns] = self.weights[: len(columns), 0]
        return self.design.points(batch, held) @ by_column


@dataclass(frozen=True, eq=False)
class PairedScorer:
    """Two regressions: an ordinary one for records that hold every product, and a masked one for all others."""

    complete: LinearScorer
    partial: LinearScorer

    def logits(self, batch: EncodedBatch, held: Flags) -> Floats:
        return np.where(
            self._is_complete(held), self.complete.logits(batch, held), self.partial.logits(batch, held)
        )

    def summarise(self, batch: EncodedBatch, weights: Floats) -> Floats:
        """Returns each regression's summary of these reference applicants, as [regression, column]."""
        return np.array([each.summarise(batch, weights) for each in (self.complete, self.partial)])

    def contributions(self, batch: EncodedBatch, held: Flags, reference: Floats) -> Floats:
        """Returns each column's effect as [record, column], in the regression that scores the record."""
        complete = self.complete.contributions(batch, held, reference[0])
        return np.where(
            self._is_complete(held), complete, self.partial.contributions(batch, held, reference[1])
        )

    def _is_complete(self, held: Flags) -> Flags:
        return np.all(held[self.partial.design.flagged].T, axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class KernelScorer:
    """A support vector machine with an RBF kernel, whose calibration is folded into its weights."""

    design: DesignMatrix
    support: Floats  # [vector, feature]
    gamma: float
    weights: Floats  # [vector, output]
    flag_weights: Floats  # [product flagged by the design, output]
    intercept: Floats

    def logits(self, batch: EncodedBatch, held: Flags) -> Floats:
        points = self.design.points(batch, held)
        support_norms = (self.support**2).sum(axis=1)
        logits = np.empty((len(points), len(self.intercept)))
        for start in range(0, len(points), _KERNEL_BLOCK):
            block = points[start : start + _KERNEL_BLOCK]
            distances = (block**2).sum(axis=1)[:, None] - 2 * block @ self.support.T + support_norms
            logits[start : start + _KERNEL_BLOCK] = np.exp(-self.gamma * distances) @ self.weights
        return logits + held[self.design.flagged].T @ self.flag_weights + self.intercept


@dataclass(frozen=True, eq=False)
class BasketCalibration:
    """A linear recalibration of the logits for each of `baskets`. Any other basket is treated as the nearest one."""

    baskets: Flags  # [basket, product]
    distances: Floats  # [product]: what it adds to the distance between two baskets if only one contains it
    slopes: Floats  # [basket, 1]
    intercepts: Floats  # [basket, output]

    def apply(self, logits: Floats, held: Flags) -> Floats:
        """Returns the logits calibrated for each record's basket."""
        nearest = self.nearest(held)
        return self.slopes[nearest] * logits + self.intercepts[nearest]

    def nearest(self, held: Flags) -> Ints:
        """Returns the index of the calibrated basket that is nearest to each record's own."""
        patterns, pattern_of = distinct_columns(held)
        apart = (patterns * self.distances) @ ~self.baskets.T + (~patterns * self.distances) @ self.baskets.T
        nearest: Ints = apart.round(9).argmin(axis=1)
        return nearest[pattern_of]

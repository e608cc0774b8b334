"""Fitted classifiers as plain arrays, which need no scikit-learn to score and no pickle to store."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.features.design_matrix import DesignMatrix
from cate_spark.features.encoder import Encoded

_KERNEL_BLOCK = 512  # records at a time


class Scorer(Protocol):
    def logits(self, batch: Encoded, held: Flags) -> Floats:
        """[record, output], from the free columns and the products in `held` alone."""


@dataclass(frozen=True, eq=False)
class Linear:
    design: DesignMatrix
    weights: Floats  # [feature, output]
    intercept: Floats

    def logits(self, batch: Encoded, held: Flags) -> Floats:
        return self.design.points(batch, held) @ self.weights + self.intercept


@dataclass(frozen=True, eq=False)
class Kernel:
    """An RBF machine, with its calibration folded into the weights."""

    design: DesignMatrix
    support: Floats  # [vector, feature]
    gamma: float
    weights: Floats  # [vector, output]
    flag_weights: Floats  # [product flagged by the design, output]
    intercept: Floats

    def logits(self, batch: Encoded, held: Flags) -> Floats:
        points = self.design.points(batch, held)
        support_norms = (self.support**2).sum(axis=1)
        logits = np.empty((len(points), len(self.intercept)))
        for start in range(0, len(points), _KERNEL_BLOCK):
            block = points[start : start + _KERNEL_BLOCK]
            distances = (block**2).sum(axis=1)[:, None] - 2 * block @ self.support.T + support_norms
            logits[start : start + _KERNEL_BLOCK] = np.exp(-self.gamma * distances) @ self.weights
        return logits + held[self.design.flagged].T @ self.flag_weights + self.intercept


@dataclass(frozen=True, eq=False)
class Classifier:
    scorer: Scorer
    offset: Floats  # [output]: undoes a sample that favoured rare classes
    fill: Floats | None = None  # [column]: the paper's stand-in for what was not bought

    def logits(self, batch: Encoded, held: Flags) -> Floats:
        if self.fill is not None:
            batch = batch.filled(held, self.fill)
            held = batch.held
        return self.scorer.logits(batch, held) + self.offset

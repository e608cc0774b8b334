"""L2-penalised logistic regression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from cate_spark.arrays import Floats
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.learners.training_data import Fitted, TrainingData, require_positive
from cate_spark.model.scorers import Linear

SUPPORTS = ("monotone", "reasons")

_MASKED_ROWS = 40_000
_MOST_COPIES = 8


@dataclass(frozen=True)
class LogisticOptions:
    l2: float = 1.0
    balanced: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "l2")


Options = LogisticOptions


def fit(data: TrainingData, options: LogisticOptions) -> Fitted:
    return data.cross_fit(lambda part: _fit_one(part, options))


def _fit_one(data: TrainingData, options: LogisticOptions) -> Linear:
    design, points, records = data.points(int(np.clip(_MASKED_ROWS // len(data.sample), 1, _MOST_COPIES)))
    labels, weights = data.sample.labels[records], data.sample.evidence[records]
    prior = prior_logits(labels, weights)
    if not design.width:
        return Linear(design, np.zeros((0, len(prior))), prior)
    copies = len(records) / len(data.sample)
    model = LogisticRegression(
        C=1 / (options.l2 * copies), class_weight="balanced" if options.balanced else None, max_iter=1000
    )
    directions = np.zeros(design.width)
    directions[: len(design.numbers)] = data.directions[design.numbers]
    # A quantity whose weight has the wrong sign is left out, and the others are fitted again.
    while (wrong := model.fit(points, labels, weights).coef_[0] * directions < 0).any():
        points[:, wrong] = 0
    # Balanced weights teach an even prior, which is put right again so that probabilities hold.
    return to_linear(model, design, shift=prior * options.balanced)


def to_linear(model: LogisticRegression, design: DesignMatrix, shift: Floats | float = 0.0) -> Linear:
    return Linear(design, model.coef_.T, model.intercept_ + shift)


def prior_logits(labels: np.ndarray, weights: Floats) -> Floats:
    logs = np.log(np.bincount(labels, weights))
    return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()

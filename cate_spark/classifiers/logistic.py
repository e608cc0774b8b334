"""L2-penalised logistic regression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from cate_spark.classifiers.lesson import Fitted, Lesson, require_positive
from cate_spark.core.arrays import Floats
from cate_spark.core.design import Design
from cate_spark.core.scorers import Linear

_MASKED_ROWS = 40_000
_MOST_COPIES = 8


@dataclass(frozen=True)
class Options:
    l2: float = 1.0
    balanced: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "l2")


def fit(lesson: Lesson, options: Options) -> Fitted:
    return lesson.cross_fit(lambda part: _fit_one(part, options))


def _fit_one(lesson: Lesson, options: Options) -> Linear:
    design, points, records = lesson.points(int(np.clip(_MASKED_ROWS // len(lesson.sample), 1, _MOST_COPIES)))
    labels = lesson.sample.labels[records]
    prior = prior_logits(labels)
    if not design.width:
        return Linear(design, np.zeros((0, len(prior))), prior)
    copies = len(records) / len(lesson.sample)
    model = LogisticRegression(
        C=1 / (options.l2 * copies), class_weight="balanced" if options.balanced else None, max_iter=1000
    )
    # Balanced weights teach an even prior, which is put right again so that probabilities hold.
    return to_linear(model.fit(points, labels), design, shift=prior * options.balanced)


def to_linear(model: LogisticRegression, design: Design, shift: Floats | float = 0.0) -> Linear:
    return Linear(design, model.coef_.T, model.intercept_ + shift)


def prior_logits(labels: np.ndarray) -> Floats:
    logs = np.log(np.bincount(labels))
    return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()

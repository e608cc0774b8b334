"""The `logistic` or `glm` classifier: an L2-penalised logistic regression of classes, or Poisson regression of counts.

So that it can score a record with any subset of the paid data products, it can be trained on masked data: copies of
the records in which random products are hidden, as if they had not been bought.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from cate_spark.arrays import Floats
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.learners.training_data import FittedScorers, TrainingData, prior_logits, require_positive
from cate_spark.model.families import Response
from cate_spark.model.scorers import LinearScorer, PairedScorer, Scorer

SUPPORTS = ("monotone", "reasons", "counts")

_MASKED_ROWS = 40_000  # a smaller sample is repeated, under different masks, up to this many rows
_MOST_COPIES = 8


@dataclass(frozen=True)
class LogisticOptions:
    l2: float = 1.0
    balanced: bool = False  # weigh the classes equally while fitting

    def __post_init__(self) -> None:
        require_positive(self, "l2")


Options = LogisticOptions


def fit(data: TrainingData, options: LogisticOptions) -> FittedScorers:
    """Returns a regression fitted on all records and, for masked data, one more for each cross-validation fold."""
    fit_one = _fit_frequency if data.sample.claims else _fit_logistic
    return data.cross_fit(lambda part: fit_one(part, options))


def _fit_logistic(data: TrainingData, options: LogisticOptions) -> LinearScorer:
    """Returns one regression on the data, whose coefficients obey its monotone constraints."""
    design, points, records = data.design_points(_copies(data))
    labels, weights = data.sample.labels[records], data.sample.evidence[records]
    prior = prior_logits(np.bincount(labels, weights))
    if not design.width:
        return LinearScorer(design, np.zeros((0, len(prior))), prior)
    copies = len(records) / len(data.sample)
    model = LogisticRegression(
        C=1 / (options.l2 * copies), class_weight="balanced" if options.balanced else None, max_iter=1000
    )
    _fit_monotone(model, data, design, points, labels, weights)
    # Balanced weights teach an even prior, so the true prior is added back to keep probabilities calibrated.
    return LinearScorer(design, model.coef_.T, model.intercept_ + prior * options.balanced)


def _fit_frequency(data: TrainingData, options: LogisticOptions) -> Scorer:
    """Returns a scorer of counts. With everything bought it is the plain GLM, which an actuary can check and file."""
    partial = _fit_poisson(data, options)
    if data.sample.purchases.is_selective:  # the few complete records would not stand for the rest
        return partial
    return PairedScorer(_fit_poisson(replace(data, masked=False), options), partial)


def _fit_poisson(data: TrainingData, options: LogisticOptions) -> LinearScorer:
    """Returns one regression of the frequency, weighted by time on risk, that obeys the monotone constraints."""
    design, points, records = data.design_points(max(2, _copies(data)))
    response = Response.of(data.sample)
    targets, weights = response.targets[records, 0], response.weights[records]
    if not (design.width and targets.any()):
        prior = response.family.link(np.average(targets[:, None], axis=0, weights=weights))
        return LinearScorer(design, np.zeros((design.width, 1)), prior)
    # scikit-learn's loss is a mean. Dividing by the frequency makes its tolerance the same in any unit of time.
    frequency, copies = np.average(targets, weights=weights), len(records) / len(data.sample)
    alpha = options.l2 * copies / (weights @ targets)
    model = PoissonRegressor(alpha=alpha, solver="newton-cholesky", tol=1e-8)
    _fit_monotone(model, data, design, points, targets / frequency, weights)
    return LinearScorer(design, model.coef_[:, None], np.array([model.intercept_ + np.log(frequency)]))


def _fit_monotone(
    model: Any, data: TrainingData, design: DesignMatrix, points: Floats, targets: Floats, weights: Floats
) -> None:
    """Fits the model. A feature whose coefficient breaks its monotone constraint is zeroed, and it is fitted again."""
    directions = np.zeros(design.width)
    directions[: len(design.numbers)] = data.directions[design.numbers]
    while (wrong := np.atleast_2d(model.fit(points, targets, weights).coef_)[0] * directions < 0).any():
        points[:, wrong], directions[wrong] = 0, 0


def _copies(data: TrainingData) -> int:
    return int(np.clip(_MASKED_ROWS // len(data.sample), 1, _MOST_COPIES))

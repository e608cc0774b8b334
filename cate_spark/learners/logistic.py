"""The `logistic` classifier: L2-penalised logistic regression, stored as a `LinearScorer`.

So that it can score a record with any subset of the paid data products, it can be trained on masked data: copies of
the records in which random products are hidden, as if they had not been bought.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from cate_spark.learners.training_data import FittedScorers, TrainingData, prior_logits, require_positive
from cate_spark.model.scorers import LinearScorer

SUPPORTS = ("monotone", "reasons")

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
    return data.cross_fit(lambda part: _fit_regression(part, options))


def _fit_regression(data: TrainingData, options: LogisticOptions) -> LinearScorer:
    """Returns one regression on the data, whose coefficients obey its monotone constraints."""
    most_copies = int(np.clip(_MASKED_ROWS // len(data.sample), 1, _MOST_COPIES))
    design, points, records = data.design_points(most_copies)
    labels, weights = data.sample.labels[records], data.sample.evidence[records]
    prior = prior_logits(np.bincount(labels, weights))
    if not design.width:
        return LinearScorer(design, np.zeros((0, len(prior))), prior)
    copies = len(records) / len(data.sample)
    model = LogisticRegression(
        C=1 / (options.l2 * copies), class_weight="balanced" if options.balanced else None, max_iter=1000
    )
    directions = np.zeros(design.width)
    directions[: len(design.numbers)] = data.directions[design.numbers]
    # A numeric feature whose coefficient breaks its monotone constraint is zeroed, and the model is fitted again.
    while (wrong := model.fit(points, labels, weights).coef_[0] * directions < 0).any():
        points[:, wrong] = 0
    # Balanced weights teach an even prior, so the true prior is added back to keep probabilities calibrated.
    return LinearScorer(design, model.coef_.T, model.intercept_ + prior * options.balanced)

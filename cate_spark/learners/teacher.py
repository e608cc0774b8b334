"""The soft labels that boosting learns from, and the context in which every scikit-learn model is fitted.

A teacher is a model that sees every column. Its out-of-fold probabilities serve as labels with less noise.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from cate_spark.arrays import Floats, to_probabilities
from cate_spark.data.normal_scores import NormalScores
from cate_spark.data.sample import FOLDS
from cate_spark.learners.training_data import TrainingData
from cate_spark.learners.trees import MaskedRecords
from cate_spark.model.trees.forest import Forest

_LINEAR_ROWS = 20_000  # enough for so simple a model
_MOST_WEIGHT = 1.5  # of either model in the blend


def soft_labels(data: TrainingData, whole: MaskedRecords, forests: list[Forest]) -> Floats:
    """Returns [record, class] probabilities: each fold's trees, blended with a linear model for smooth trends."""
    by_trees = np.empty((len(whole.batch), len(whole.prior)))
    for fold, forest in enumerate(forests):
        inside = np.flatnonzero(data.sample.folds == fold)
        by_trees[inside] = whole.take(inside).logits(forest)
    with quiet_and_repeatable():
        return to_probabilities(_blend(whole, [by_trees, _linear_logits(data, len(whole.prior))]))


def _linear_logits(data: TrainingData, outputs: int) -> Floats:
    """Returns the out-of-fold [record, output] logits of a logistic regression on rank-scaled columns."""
    sample = data.sample
    scores, batch = NormalScores(sample.batch), sample.batch.without_values()
    logits = np.zeros((len(sample), outputs))
    for fold in range(min(FOLDS, len(sample))):
        inside, outside = np.flatnonzero(sample.folds == fold), data.outside(fold)[:_LINEAR_ROWS]
        if len(np.unique(sample.labels[outside])) == sample.classes:
            model = LogisticRegression(C=0.3, max_iter=50).fit(
                scores.of(batch.take(outside)), sample.labels[outside], sample.fitting_weights[outside]
            )
            logits[inside] = model.decision_function(scores.of(batch.take(inside))).reshape(-1, outputs)
    return logits


def _blend(whole: MaskedRecords, members: list[Floats]) -> Floats:
    """Returns the weighted sum of the members' logits that fits the labels best, or the base rate if none helps."""
    centred = [member - member.mean(axis=0) for member in members]

    def blended(parameters: Floats) -> Floats:
        return sum((w * z for w, z in zip(parameters, centred, strict=False)), parameters[len(centred) :])

    best = minimize(
        lambda parameters: whole.loss(blended(parameters)) / len(whole.batch),
        [*[0.5] * len(members), *whole.prior],
        bounds=[(0, _MOST_WEIGHT)] * len(members) + [(None, None)] * len(whole.prior),
    )
    return blended(best.x)


@contextmanager
def quiet_and_repeatable() -> Iterator[None]:
    """Limits numerical libraries to one thread, and silences scikit-learn's convergence warnings.

    Both settings are global, so whoever fits on several threads must hold this context around them all.
    """
    # Sums that are split among threads round differently.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield

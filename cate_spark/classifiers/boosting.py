"""Boosted trees that are valid for any partial record.

A teacher that sees everything softens the labels. One model per fold learns them on randomly masked copies
of the records, and a last model of the same size learns to imitate the folds' mean.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn._loss.loss import HalfBinomialLoss
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from cate_spark.classifiers.lesson import Fitted, Lesson, require_positive
from cate_spark.classifiers.trees import Features
from cate_spark.core.arrays import Floats, Ints, to_probabilities
from cate_spark.core.forest import MAX_LEAVES, Forest
from cate_spark.core.sample import FOLDS

_MASKED_ROWS = 80_000
_FEWEST_COPIES, _MOST_COPIES = 2, 12
_PATIENCE = 10


@dataclass(frozen=True)
class Options:
    trees: int = 300
    leaves: int = 31
    learning_rate: float = 0.15

    def __post_init__(self) -> None:
        require_positive(self, "trees", "learning_rate")
        if not 2 <= self.leaves <= MAX_LEAVES:
            raise ValueError(f"leaves must be from 2 to {MAX_LEAVES}")


def fit(lesson: Lesson, options: Options) -> Fitted:
    sample = lesson.sample
    batch, truth = sample.batch, np.eye(sample.classes)[sample.labels]
    features = Features(batch, flags=lesson.masked)
    booster = _Booster(features, options, lesson.seed)

    whole = features.matrix(batch, batch.held)
    taught, rounds = np.empty_like(truth), []
    for fold in range(FOLDS):
        inside, outside = np.flatnonzero(sample.folds == fold), lesson.outside(fold)
        teacher = booster.teacher(whole[outside], truth[outside], whole[inside], truth[inside])
        taught[inside] = to_probabilities(teacher.logits(batch.take(inside), batch.held[:, inside]))
        rounds.append(len(teacher.roots) // len(teacher.baseline))
    if not lesson.masked:
        return Fitted(booster.teacher(whole, truth, max_iter=int(np.median(rounds))))

    copies = int(np.clip(_MASKED_ROWS // len(sample), _FEWEST_COPIES, _MOST_COPIES))
    records, shown = lesson.copies(copies)
    masked, soft = features.matrix(batch.take(records), shown), (truth + taught) / 2
    folds = []
    for fold in range(FOLDS):
        inside, outside = sample.folds[records] == fold, np.isin(records, lesson.outside(fold))
        stopping = masked[inside], truth[records[inside]]
        folds.append(booster.masked(copies, masked[outside], soft[records[outside]], *stopping))

    records, shown = lesson.copies(copies, salt=1)
    fresh = batch.take(records)
    consensus = to_probabilities(np.mean([forest.logits(fresh, shown) for forest in folds], axis=0))
    most = max(len(forest.roots) // len(forest.baseline) for forest in folds)
    student = booster.masked(
        1, features.matrix(fresh, shown), consensus, max_iter=min(options.trees, 2 * most)
    )
    return Fitted(student, tuple(folds))


@dataclass(frozen=True)
class _Booster:
    features: Features
    options: Options
    seed: int

    def teacher(self, *data: Floats, **settings: Any) -> Forest:
        leaves = min(15, self.options.leaves)
        return self._fit(*data, learning_rate=0.1, max_leaf_nodes=leaves, min_samples_leaf=20, **settings)

    def masked(self, copies: int, *data: Floats, **settings: Any) -> Forest:
        return self._fit(
            *data,
            learning_rate=self.options.learning_rate,
            max_leaf_nodes=self.options.leaves,
            min_samples_leaf=20 * copies,
            l2_regularization=10.0 * copies,
            **settings,
        )

    def _fit(
        self,
        x: Floats,
        shares: Floats,
        x_stop: Floats | None = None,
        truth: Floats | None = None,
        **settings: Any,
    ) -> Forest:
        """Learns [record, class] shares, and keeps the rounds that did best on the stopping records."""
        stops = x_stop is not None and len(x_stop) > 0
        settings = {"max_iter": self.options.trees, "l2_regularization": 1.0} | settings
        settings |= {"max_features": 0.5, "early_stopping": stops, "n_iter_no_change": _PATIENCE}
        settings |= {"categorical_features": self.features.is_category, "random_state": self.seed}
        # scikit-learn cannot bin a feature that has no value at all.
        x = np.where(np.isnan(x).all(axis=0), 0, x)
        if shares.shape[1] == 2:
            model = HistGradientBoostingRegressor(loss=HalfBinomialLoss(), **settings)
            targets = self._second_class
        else:
            model = HistGradientBoostingClassifier(**settings)
            targets = self._drawn_class
        if not stops or truth is None:
            return self.features.to_forest(model.fit(x, targets(shares)))
        model.fit(x, targets(shares), X_val=x_stop, y_val=targets(truth))
        return self.features.to_forest(model, max(1, int(model.validation_score_.argmax())))

    def _second_class(self, shares: Floats) -> Floats | Ints:
        return shares[:, 1]

    def _drawn_class(self, shares: Floats) -> Floats | Ints:
        """scikit-learn has no soft targets for several classes; a draw from them has the same mean."""
        draws = np.random.default_rng(self.seed).random((len(shares), 1))
        labels = (draws > shares.cumsum(axis=1)[:, :-1]).sum(axis=1)
        for absent in np.setdiff1d(np.arange(shares.shape[1]), labels):
            labels[shares[:, absent].argmax()] = absent
        return labels

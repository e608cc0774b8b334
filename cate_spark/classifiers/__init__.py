"""Classifiers: fitted on the sample, and handed on as plain arrays. One module a method."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Protocol, cast

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.classifiers.recalibration import recalibrated
from cate_spark.classifiers.training_data import Fitted, TrainingData
from cate_spark.features.encoder import Encoded
from cate_spark.features.sample import Sample
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.model.scorers import Classifier
from cate_spark.spec import Spec

CLASSIFIERS = {
    "boosting": "cate_spark.classifiers.boosting",
    "logistic": "cate_spark.classifiers.logistic",
    "svm": "cate_spark.classifiers.svm",
}


class Learner(Protocol):
    """What a classifier's module defines."""

    Options: type  # a frozen dataclass with defaults, whose fields are the config's keys
    # It may also list, in SUPPORTS, the keys "monotone" and "reasons". For reasons, its scorer is Explainable.

    def fit(self, data: TrainingData, options: Any) -> Fitted: ...


def learner_named(name: str) -> Learner:
    return cast(Learner, import_module(CLASSIFIERS[name]))


def supports(name: str, key: str) -> bool:
    return key in getattr(learner_named(name), "SUPPORTS", ())


def fit_for_any_basket(spec: Spec, sample: Sample) -> OutOfFoldPredictions:
    """One classifier for every partial record, and one without each fold. No price or budget enters."""
    fitted = _fit(spec, TrainingData(sample, masked=True, seed=spec.seed, monotone=spec.monotone))
    live, *folds = (Classifier(scorer, sample.offset) for scorer in (fitted.scorer, *fitted.fold_scorers))
    return recalibrated(OutOfFoldPredictions(sample, sample.folds, live, tuple(folds)))


def fit_for_plans(spec: Spec, sample: Sample, bought: Flags) -> Classifier:
    """The paper's classifier: each record shows what its plan buys, and a fill for the rest."""
    bought = bought & sample.batch.held
    fill = _fill(sample.batch.holding(bought), spec.fill)
    filled = Sample(
        sample.batch.filled(bought, fill), sample.labels, sample.class_weights, None, sample.row_weights
    )
    return Classifier(
        _fit(spec, TrainingData(filled, masked=False, seed=spec.seed)).scorer, sample.offset, fill
    )


def _fit(spec: Spec, data: TrainingData) -> Fitted:
    learner = learner_named(spec.classifier.name)
    return learner.fit(data, learner.Options(**spec.classifier.options))


def _fill(acquired: Encoded, fill: str) -> Floats:
    """A raw zero, or the mean or mode of what was bought. A category's zero is no level at all."""
    fills = []
    for column, values in zip(acquired.columns, acquired.values, strict=True):
        if column.is_category:
            levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
            fills.append(levels[counts.argmax()] if fill == "mean" and len(levels) else np.nan)
        else:
            quantities = values[column.is_quantity(values)]
            fills.append(quantities.mean() if fill == "mean" and len(quantities) else 0.0)
    return np.array(fills)

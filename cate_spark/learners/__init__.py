"""The classifiers, one module for each, which are fitted on the sample and handed on as plain arrays."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Protocol, cast

from cate_spark.learners.training_data import Fitted, TrainingData

CLASSIFIERS = {
    "boosting": "cate_spark.learners.boosting",
    "logistic": "cate_spark.learners.logistic",
    "svm": "cate_spark.learners.svm",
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

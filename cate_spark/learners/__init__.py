"""The registry of classifiers. Each is a module that fits on the training sample and returns plain NumPy scorers."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Protocol, cast

from cate_spark.learners.training_data import FittedScorers, TrainingData

CLASSIFIERS = {
    "boosting": "cate_spark.learners.boosting",
    "logistic": "cate_spark.learners.glm",
    "svm": "cate_spark.learners.svm",
}
SYNONYMS = {"glm": "logistic", "poisson": "logistic"}  # other names that a config may use


class Learner(Protocol):
    """The attributes that a classifier's module must define."""

    Options: type  # a frozen dataclass with defaults, whose fields are the config's keys
    # An optional SUPPORTS lists "monotone", "reasons" (from an Explainable scorer) and "counts" (the Poisson family).

    def fit(self, data: TrainingData, options: Any) -> FittedScorers:
        """Returns the scorer fitted on the whole sample, with the cross-validation scorers (one per fold), if any."""


def learner_named(name: str) -> Learner:
    """Returns a classifier's module, importing it only now, as scoring must not load the fitting libraries."""
    return cast(Learner, import_module(CLASSIFIERS[name]))


def supports(name: str, key: str) -> bool:
    """Returns whether a classifier can honour "monotone", "reasons" or "counts"."""
    return key in getattr(learner_named(name), "SUPPORTS", ())

"""The scoring of a model that predicts classes: its objective, its probabilities, and their summary for a nightly run.

`outputs` are logits, as [record, output]. A record's route is its path through the policy that buys products (paid
data). A no-hit is a purchase that returned no data. Bands are ranges of the probability, each of which is a decision.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats, Ints, sigmoid
from cate_spark.config.spec import Spec
from cate_spark.errors import ConfigError
from cate_spark.learners import CLASSIFIERS, supports
from cate_spark.model.columns import nest
from cate_spark.model.model import Decisions, Model
from cate_spark.model.target import LearntTarget
from cate_spark.policy.objectives import BandLoss, DecisionLoss, LogLoss, Objective

_HISTOGRAM_BINS = 20


class ClassesTarget(LearntTarget):
    """The scoring logic for a classifier, which gives each record a probability from whatever data it holds."""

    has_probabilities = True

    @staticmethod
    def applies_to(spec: Spec) -> bool:
        return True  # the default, for any config that no other target claims

    def check_spec(self) -> None:
        """Raises a ConfigError if `bands`, `reasons` or `monotone` does not fit the rest of the config."""
        spec = self.spec
        if spec.bands and not spec.decision:
            raise ConfigError(
                "bands: needs `decision`, whose costs say what a wrong band loses; or else `incumbent`."
            )
        if spec.bands and not 0 < spec.bands.cutoffs[0] <= spec.bands.cutoffs[-1] < 1:
            raise ConfigError(
                "bands.cutoffs: without `incumbent` they cut the probability, so each must be between 0 and 1."
            )
        for key in ("reasons", "monotone"):
            if getattr(spec, key) and not supports(spec.classifier.name, key):
                able = " or ".join(name for name in CLASSIFIERS if supports(name, key))
                raise ConfigError(f"{key}: needs classifier: {able} (it is {spec.classifier.name}).")
        if spec.monotone and spec.fill != "missing":
            raise ConfigError(
                f"monotone: cannot be combined with fill: {spec.fill}, under which a change in one column can hand a "
                "record to a second classifier. Leave `fill` out."
            )

    @property
    def objective(self) -> Objective:
        """The loss to minimise: the cost of wrong decisions if the config prices them, and otherwise the log loss."""
        if not (costs := self.spec.decision):
            return LogLoss()
        scale = costs.false_positive + costs.false_negative
        return BandLoss(self.spec.bands, scale) if self.spec.bands else DecisionLoss(costs.cutoff, scale)

    def scores(self, outputs: Floats) -> Floats:
        """Returns each record's probability of the positive class, for a label with two classes."""
        return sigmoid(outputs[:, 0])

    def prediction_columns(self, model: Model, decisions: Decisions) -> dict[str, pa.Array]:
        """Returns the output columns `probability`, `prediction` and, with over two classes, `probabilities`."""
        columns = {
            "probability": pa.array(_shown_probability(decisions)),
            "prediction": model.classes.values.take(predicted_classes(self.spec, decisions.outputs)),
        }
        if len(model.classes) > 2:
            columns["probabilities"] = self.class_probabilities(decisions)
        return columns

    def class_probabilities(self, decisions: Decisions) -> pa.Array:
        """Returns a list for each record, with the probability of every class."""
        records, classes = decisions.probabilities.shape
        return nest(pa.array(decisions.probabilities.ravel()), np.full(records, classes))

    def count_predictions(self, model: Model, decisions: Decisions) -> Counter[Any]:
        """Returns a batch's totals: records by histogram bin, the sum of probabilities, and predicted positives."""
        probability = _shown_probability(decisions)
        bins = np.minimum(probability * _HISTOGRAM_BINS, _HISTOGRAM_BINS - 1).astype(np.intp)
        sums: Counter[Any] = Counter(dict(enumerate(np.bincount(bins).tolist())))
        sums["probability"] = probability.sum()
        if len(model.classes) == 2:
            sums["positive"] = int(predicted_classes(self.spec, decisions.outputs).sum())
        return sums

    def summarise_predictions(self, model: Model, sums: Counter[Any], records: int) -> dict[str, Any]:
        """Returns the run's mean probability, histogram and number of predicted positives, from those totals."""
        return {
            "probability": {
                "mean": round(float(sums["probability"]) / records, 9) if records else None,
                "histogram": [sums[index] for index in range(_HISTOGRAM_BINS)],
                "predicted_positive": sums["positive"] if len(model.classes) == 2 else None,
            }
        }


TARGET = ClassesTarget


def predicted_classes(spec: Spec, outputs: Floats) -> Ints:
    """Returns each record's class index for the output column `prediction`. Any `bands` in the config are ignored."""
    return ClassesTarget(replace(spec, bands=None)).objective.decisions(outputs)


def _shown_probability(decisions: Decisions) -> Floats:
    """Returns the probability of the positive class or, with several classes, of the likeliest one."""
    probabilities = decisions.probabilities
    return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities.max(axis=1)

"""The scoring of one record by a model that predicts classes. See `scoring.py`."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from cate_spark.arrays import to_probabilities
from cate_spark.model.model import Model
from cate_spark.online.scorer import LearntRecordScorer, RecordConclusion


class ClassesRecordScorer(LearntRecordScorer):
    """The scorer that gives one record its probability and its class."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._classes, self._cutoff = model.classes.values.to_pylist(), model.spec.cutoff

    def decision(self, outputs: Sequence[float]) -> int:
        return bisect_right(self.cutoffs, _sigmoid(outputs[0])) if self.cutoffs else self._class(outputs)

    def columns(self, conclusion: RecordConclusion, is_by_model: bool) -> dict[str, Any]:
        outputs = conclusion.outputs
        prediction = self._classes[self._class(outputs)]
        if len(outputs) == 1:
            return {"probability": _sigmoid(outputs[0]), "prediction": prediction}
        probabilities = to_probabilities(np.array([outputs]))[0].tolist()
        return {"probability": max(probabilities), "prediction": prediction, "probabilities": probabilities}

    def _class(self, outputs: Sequence[float]) -> int:
        return int(_sigmoid(outputs[0]) > self._cutoff) if len(outputs) == 1 else outputs.index(max(outputs))


SCORER = ClassesRecordScorer


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-min(max(logit, -700), 700)))

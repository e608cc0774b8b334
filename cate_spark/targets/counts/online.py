"""The scoring of one record by a model of claim counts. See `scoring.py`."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from cate_spark.model.families import POISSON
from cate_spark.online.scorer import LearntRecordScorer, RecordConclusion


class CountsRecordScorer(LearntRecordScorer):
    """The scorer that gives one record its claim frequency and its pure premium."""

    def decision(self, outputs: Sequence[float]) -> int:
        return bisect_right(self.cutoffs, _frequency(outputs)) if self.cutoffs else 1

    def columns(self, conclusion: RecordConclusion, is_by_model: bool) -> dict[str, Any]:
        frequency, amount = (
            _frequency(conclusion.outputs),
            self.model.claims and self.model.claims.mean_amount,
        )
        return {"expected_frequency": frequency} | ({"pure_premium": frequency * amount} if amount else {})


SCORER = CountsRecordScorer


def _frequency(outputs: Sequence[float]) -> float:
    return float(POISSON.means(np.array(outputs))[0])

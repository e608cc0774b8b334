"""The money lost on wrong bands of our own probability: the mean of the decision losses at their cut-offs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cate_spark.arrays import Floats, Ints, sigmoid
from cate_spark.policy.objectives.decision_loss import DecisionLoss
from cate_spark.spec import Bands, Spec


@dataclass(frozen=True)
class BandLoss:
    bands: Bands
    scale: float
    unit = "money"

    def routing_scores(self, outputs: Floats) -> Floats:
        return outputs[:, 0]

    def thresholds(self, mean_outcome: float) -> Floats:
        return np.concatenate([each.thresholds() for each in self._at_cutoffs])

    def decisions(self, outputs: Floats) -> Ints:
        return self.bands.of(sigmoid(outputs[:, 0]))

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return np.mean([each.losses(outputs, outcome) for each in self._at_cutoffs], axis=0)

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return np.mean([each.smoothed_losses(outputs, outcome) for each in self._at_cutoffs], axis=0)

    @cached_property
    def _at_cutoffs(self) -> list[DecisionLoss]:
        return [DecisionLoss(cutoff, self.scale) for cutoff in self.bands.cutoffs]


def for_spec(spec: Spec) -> BandLoss | None:
    if not (spec.bands and (costs := spec.decision)):
        return None
    return BandLoss(spec.bands, costs.false_positive + costs.false_negative)

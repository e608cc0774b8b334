"""The money lost on wrong decisions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats, Ints, logit, sigmoid
from cate_spark.spec import Spec

_SMOOTHING = 0.15  # in log odds


@dataclass(frozen=True)
class DecisionLoss:
    """A cut-off t is optimal when a false positive costs `scale` × t, and a false negative the rest of `scale`."""

    cutoff: float
    scale: float
    unit = "money"

    def routing_scores(self, outputs: Floats) -> Floats:
        return outputs[:, 0]

    def thresholds(self, mean_outcome: float = 0.0) -> Floats:
        return logit(np.array([self.cutoff])).round(9)

    def decisions(self, outputs: Floats) -> Ints:
        return (sigmoid(outputs[:, 0]) > self.cutoff).astype(np.intp)

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return self._losses(self.decisions(outputs), outcome)

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return self._losses(sigmoid((outputs[:, 0] - self.thresholds()) / _SMOOTHING), outcome)

    def _losses(self, flagged: Floats, outcome: Ints | Floats) -> Floats:
        false_positive, false_negative = flagged * (1 - outcome), (1 - flagged) * outcome
        return self.scale * (self.cutoff * false_positive + (1 - self.cutoff) * false_negative)


def for_spec(spec: Spec) -> DecisionLoss | None:
    if not (costs := spec.decision):
        return None
    return DecisionLoss(costs.cutoff, costs.false_positive + costs.false_negative)

"""Good probabilities, whatever is then done with them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats, Ints, logit, to_probabilities
from cate_spark.spec import Spec


@dataclass(frozen=True)
class LogLoss:
    unit = "bits"
    scale = 1 / np.log(2)

    def routing_scores(self, outputs: Floats) -> Floats:
        return outputs[:, 0]

    def thresholds(self, mean_outcome: float) -> Floats:
        return logit(np.array([mean_outcome])).round(9)

    def decisions(self, outputs: Floats) -> Ints:
        return to_probabilities(outputs).argmax(axis=1)

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        if outputs.shape[1] == 1:
            return (np.logaddexp(0, outputs[:, 0]) - outcome * outputs[:, 0]) * self.scale
        own = outputs[np.arange(len(outputs)), outcome.astype(np.intp)]
        return (np.logaddexp.reduce(outputs, axis=1) - own) * self.scale

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return self.losses(outputs, outcome)


def for_spec(spec: Spec) -> LogLoss:
    return LogLoss()

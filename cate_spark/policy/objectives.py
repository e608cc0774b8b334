"""The money lost on wrong bands of our own probability: the mean of the decision losses at their cut-offs.

The money lost on wrong decisions.

Good probabilities, whatever is then done with them.

Objectives: what a policy is trying to get right. One module for each.

Backward induction, `decide` and `evaluate` know an objective by this protocol alone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Protocol

import numpy as np

from cate_spark.arrays import Floats, Ints, logit, sigmoid, to_probabilities
from cate_spark.config.spec import Bands, Spec

# The first whose `for_spec(spec)` returns an objective is the model's.
OBJECTIVES = (
    "cate_spark.targets.scorecard.objective",
    "cate_spark.policy.objectives",
    "cate_spark.policy.objectives",
    "cate_spark.policy.objectives",
)


class Objective(Protocol):
    """`outputs` is a model's [record, output] for one basket. Losses are in `unit`, for each unit of exposure.

    An `outcome` is a class, or for two classes any probability of the second. An incumbent's classes are its bands.
    """

    @property
    def unit(self) -> str: ...

    @property
    def scale(self) -> float:
        """The size of a typical loss. Planning divides by it, so that the currency cannot matter."""

    def routing_scores(self, outputs: Floats) -> Floats:
        """What the nodes of a policy compare with their edges; NaN where no purchase can change the decision."""

    def thresholds(self, mean_outcome: float) -> Floats:
        """The routing scores at which a decision is most in doubt, in rising order."""

    def decisions(self, outputs: Floats) -> Ints:
        """The band, if there are `bands`, and otherwise the predicted class."""

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """What acting on these outputs cost each record."""

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Losses to plan with, in which a near miss counts partly, so that chance moves them less."""


def objective_for(spec: Spec) -> Objective:
    return next(filter(None, (import_module(module).for_spec(spec) for module in OBJECTIVES)))


def predicted_classes(spec: Spec, outputs: Floats) -> Ints:
    """The column `prediction`, which `bands` do not change."""
    return objective_for(replace(spec, bands=None)).decisions(outputs)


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

"""Objectives: what a policy is trying to get right. One module for each.

Backward induction, `decide` and `evaluate` know an objective by this protocol alone.
"""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import Protocol

from cate_spark.arrays import Floats, Ints
from cate_spark.spec import Spec

# The first whose `for_spec(spec)` returns an objective is the model's.
OBJECTIVES = (
    "cate_spark.policy.objectives.disagreement",
    "cate_spark.policy.objectives.band_loss",
    "cate_spark.policy.objectives.decision_loss",
    "cate_spark.policy.objectives.log_loss",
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

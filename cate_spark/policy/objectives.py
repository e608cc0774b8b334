"""The `Objective` that a policy minimises, and its subclasses for probabilities: log, decision and band loss.

A policy is a tree that says which data to buy. It branches on a routing score, by default the model's first output.
A band is a range of scores that leads to one decision, and exposure is the amount at stake. `outputs` are a model's
outputs, as [record, output]. `outcome` is each record's true class or, with two classes, may be a soft label in [0, 1].
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, logit, sigmoid, to_probabilities
from cate_spark.config.sections import Bands

NO_DECISION = -1  # the decision of a record whose score cannot be computed, or has yet to be supplied
_SMOOTHING = 0.15  # the width, in log odds, over which `smoothed_losses` softens a cut-off


class Objective(ABC):
    """The base class of objectives, which turn a model's outputs into a routing score, a decision and a loss."""

    unit: str  # the unit of the losses, which are counted for each unit of exposure
    scale: float  # the size of a typical loss; dividing by it makes a policy independent of the currency
    routing_name = "probability"  # what reports call the routing score
    edge_format = ".3g"  # how a rule writes a routing score
    has_cutoffs = True  # whether data matters most near some scores, so that rules can test the score alone

    def routing_scores(self, outputs: Floats) -> Floats:
        """Returns each record's score for the policy's tree to split on, or NaN where no purchase can matter."""
        return outputs[:, 0]

    def shown_scores(self, scores: Floats) -> Floats:
        """Returns routing scores as reports show them, which by default is log odds as probabilities."""
        return sigmoid(scores) if self.routing_name == "probability" else scores

    @abstractmethod
    def thresholds(self, mean_outcome: float) -> Floats:
        """Returns the routing scores at which a decision is most in doubt, in rising order."""

    @abstractmethod
    def decisions(self, outputs: Floats) -> Ints:
        """Returns each record's band if the config has `bands`, and otherwise its predicted class."""

    @abstractmethod
    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Returns what acting on these outputs cost each record."""

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Returns the losses to learn a policy from. A subclass may soften each cut-off, to make them less noisy."""
        return self.losses(outputs, outcome)

    def needs_more_data(self, outputs: Floats) -> Flags:
        """Returns which records may not be decided on these outputs, and so must buy the rest of their data."""
        return np.zeros(len(outputs), bool)


class LogLoss(Objective):
    """The log loss, which asks for good probabilities whatever is then done with them."""

    unit = "bits"
    scale = 1 / np.log(2)

    def thresholds(self, mean_outcome: float) -> Floats:
        """Returns one threshold: the log odds of the base rate."""
        return logit(np.array([mean_outcome])).round(9)

    def decisions(self, outputs: Floats) -> Ints:
        return to_probabilities(outputs).argmax(axis=1)

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Returns each record's log loss in bits, from outputs that are logits."""
        if outputs.shape[1] == 1:
            return (np.logaddexp(0, outputs[:, 0]) - outcome * outputs[:, 0]) * self.scale
        own = outputs[np.arange(len(outputs)), outcome.astype(np.intp)]
        return (np.logaddexp.reduce(outputs, axis=1) - own) * self.scale


@dataclass
class DecisionLoss(Objective):
    """The money that is lost on wrong decisions at one cut-off.

    A false positive costs `scale` times the cut-off, and a false negative `scale` times (1 - cut-off). Those are the
    costs under which that cut-off is the best one.
    """

    cutoff: float
    scale: float
    unit = "money"

    def thresholds(self, mean_outcome: float = 0.0) -> Floats:
        return logit(np.array([self.cutoff])).round(9)

    def decisions(self, outputs: Floats) -> Ints:
        """Returns 1 for each record whose probability is above the cut-off, and otherwise 0."""
        return (sigmoid(outputs[:, 0]) > self.cutoff).astype(np.intp)

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Returns each record's cost of a false positive or a false negative, which is zero for a right decision."""
        return self._cost_of_errors(self.decisions(outputs), outcome)

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return self._cost_of_errors(sigmoid((outputs[:, 0] - self.thresholds()) / _SMOOTHING), outcome)

    def _cost_of_errors(self, flagged: Floats, outcome: Ints | Floats) -> Floats:
        false_positive, false_negative = flagged * (1 - outcome), (1 - flagged) * outcome
        return self.scale * (self.cutoff * false_positive + (1 - self.cutoff) * false_negative)


@dataclass
class BandLoss(Objective):
    """The money that is lost on wrong bands of a probability: the mean of the decision losses at their cut-offs."""

    bands: Bands
    scale: float
    unit = "money"

    def thresholds(self, mean_outcome: float) -> Floats:
        return np.concatenate([each.thresholds() for each in self._cutoff_losses])

    def decisions(self, outputs: Floats) -> Ints:
        return self.bands.of(sigmoid(outputs[:, 0]))

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return np.mean([each.losses(outputs, outcome) for each in self._cutoff_losses], axis=0)

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return np.mean([each.smoothed_losses(outputs, outcome) for each in self._cutoff_losses], axis=0)

    @cached_property
    def _cutoff_losses(self) -> list[DecisionLoss]:
        return [DecisionLoss(cutoff, self.scale) for cutoff in self.bands.cutoffs]

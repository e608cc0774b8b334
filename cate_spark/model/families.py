"""The families of losses that the learners minimise, each with its link and its derivatives, as in a GLM.

`outputs` are a model's raw outputs, as [record, output]: log odds for classes, and the log of the mean for counts.
`targets` are the means to learn, as [record, target]: a probability for each class, or one frequency.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from cate_spark.arrays import Floats, sigmoid, to_probabilities
from cate_spark.data.sample import Sample

_LEAST_MEAN = 1e-12
_MOST_LOG = 50.0  # outputs are clipped to this, so that no exponential overflows


class Family(ABC):
    """A distribution of the outcome, with its canonical link."""

    @abstractmethod
    def means(self, outputs: Floats) -> Floats:
        """Returns the predictions on the targets' scale, which is the inverse of the link."""

    @abstractmethod
    def link(self, means: Floats) -> Floats:
        """Returns the outputs of a model that predicts these [target] means for every record."""

    @abstractmethod
    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        """Returns terms as [record, target], whose sum is the negative log likelihood in nats, up to a constant."""

    @abstractmethod
    def derivatives(self, outputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
        """Returns the gradient and the diagonal of the Hessian of each record's loss, as [record, output]."""


class Multinomial(Family):
    """The log loss of classes, under the logit link. Two classes have one output, and more have one each."""

    def means(self, outputs: Floats) -> Floats:
        """Returns each class's probability."""
        return to_probabilities(outputs)

    def link(self, means: Floats) -> Floats:
        """Returns the logits that predict these frequencies of the classes, which need not add up to one."""
        logs = np.log(means.clip(1e-6))
        return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        """Returns each class's term of the cross-entropy."""
        return -targets * np.log(to_probabilities(outputs).clip(_LEAST_MEAN))

    def derivatives(self, outputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
        """Returns each probability's error, and its variance."""
        predicted = sigmoid(outputs) if outputs.shape[1] == 1 else to_probabilities(outputs)
        return predicted - targets[:, -outputs.shape[1] :], predicted * (1 - predicted)


class Poisson(Family):
    """Half the Poisson deviance, under the log link. A frequency weighted by its time equals a count with an offset."""

    def means(self, outputs: Floats) -> Floats:
        """Returns the frequencies."""
        return np.exp(outputs.clip(-_MOST_LOG, _MOST_LOG))

    def link(self, means: Floats) -> Floats:
        """Returns the log of the frequency."""
        return np.log(means.clip(_LEAST_MEAN))

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        """Returns half the deviance of one unit of time, which is zero for a perfect prediction."""
        return targets * (self.link(targets) - outputs) - targets + self.means(outputs)

    def derivatives(self, outputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
        """Returns each frequency's error, and its variance, which is the frequency itself."""
        predicted = self.means(outputs)
        return predicted - targets, predicted


MULTINOMIAL, POISSON = Multinomial(), Poisson()


class Response(NamedTuple):
    """What a learner is to fit on a sample: the targets, their family, and their weights."""

    family: Family
    targets: Floats  # [record, target]
    time: Floats  # [record]: how long its outcome was watched for; ones for classes
    weights: Floats  # [record]: to fit with, including `time`
    evidence: Floats  # the same weights, scaled so that a weighted loss is a log likelihood of the real data

    @classmethod
    def of(cls, sample: Sample) -> Response:
        """Returns the sample's response. Classes are learnt as they were sampled, and counts as in the population."""
        if not (claims := sample.claims):
            one_hot = np.eye(sample.classes)[sample.labels]
            return cls(MULTINOMIAL, one_hot, np.ones(len(sample)), sample.row_weights, sample.evidence)
        weights = sample.claim_weights * claims.time
        return cls(POISSON, claims.frequencies[:, None], claims.time, weights, weights / sample.design_effect)

    def losses(self, outputs: Floats) -> Floats:
        """Returns each record's own negative log likelihood in nats, with no regard to sampling or to `weight`."""
        return self.family.losses(outputs, self.targets).sum(axis=1) * self.time

"""The result of playing a way of buying on a sample of history, and the estimates that it gives for all records.

A history may have bought a product (paid data) for only a random share. Those records then stand for the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.data.sample import Sample

FinalHoldings = tuple[Flags, Floats]  # what each record buys, as [product, record], and its final outputs


@dataclass(frozen=True, eq=False)
class Simulation:
    """What each record buys, and its outputs. A product that the history lacks is paid for, and tells nothing."""

    sample: Sample
    bought: Flags  # [product, record]
    outputs: Floats  # [record, output]
    without_random_purchases: FinalHoldings | None = None  # the same two; None if there were none

    @classmethod
    def of(cls, sample: Sample, play: Callable[[Sample], FinalHoldings]) -> Simulation:
        """Returns the result of `play`, which gives a sample's purchases and outputs."""
        if not sample.purchases.random.any():
            return cls(sample, *play(sample))
        planned = replace(sample, batch=sample.batch.holding(sample.purchases.planned))
        return cls(sample, *play(sample), play(planned))

    @cached_property
    def holder_weights(self) -> Floats:
        """The records' weights for a measure such as AUC. Those that hold all that they buy stand for the rest."""
        sample, weights = self.sample, self.sample.basket_weights(self.bought)
        has_every_class = np.array_equal(np.unique(sample.labels[weights > 0]), np.unique(sample.labels))
        return weights if has_every_class else sample.weights

    def estimates(self, measure: Callable[[Flags, Floats], np.ndarray]) -> Floats:
        """Returns a value for each record. Their weighted mean estimates the measure's, had all got what they bought.

        Every record has a value without the history's random purchases. Only the change that those make is scaled up
        from the few who got them, which is far more precise than scaling up their whole values.
        """
        values = measure(self.bought, self.outputs).astype(float)
        if not self.without_random_purchases:
            return values
        known = measure(*self.without_random_purchases)
        return known + self.sample.purchases.weights(self.bought, self.sample.batch.held) * (values - known)


def standard_error(values: Floats, sample: Sample) -> float:
    """Returns the standard error of the values' weighted mean. The rows of one id count as one draw."""
    shares = sample.weights / len(sample)
    return float(np.sqrt((np.bincount(sample.groups, (values - values @ shares) * shares) ** 2).sum()))

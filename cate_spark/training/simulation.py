"""Simulates a policy (which paid products to buy for whom) on a sample of past records, and estimates its results.

A product may have been bought for only a random share of the past records. These are weighted to represent them all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.data.sample import Sample

FinalHoldings = tuple[Flags, Floats]  # the purchases, as [product, record], and the final model outputs


@dataclass(frozen=True, eq=False)
class Simulation:
    """Each record's simulated purchases and model outputs. Buying a product that a past record lacks adds only cost."""

    sample: Sample
    bought: Flags  # [product, record]
    outputs: Floats  # [record, output]
    without_random_purchases: FinalHoldings | None = None  # a rerun that hides any data bought at random

    @classmethod
    def of(cls, sample: Sample, play: Callable[[Sample], FinalHoldings]) -> Simulation:
        """Returns the simulation of `sample`. `play` applies the policy, and returns the purchases and outputs."""
        if not sample.purchases.random.any():
            return cls(sample, *play(sample))
        planned = replace(sample, batch=sample.batch.holding(sample.purchases.planned))
        return cls(sample, *play(sample), play(planned))

    @cached_property
    def holder_weights(self) -> Floats:
        """Record weights for a measure such as AUC. Records that lack a needed, randomly bought product count as 0."""
        sample, weights = self.sample, self.sample.basket_weights(self.bought)
        # If that leaves a class with no weight, the sample's ordinary weights are used.
        has_every_class = np.array_equal(np.unique(sample.labels[weights > 0]), np.unique(sample.labels))
        return weights if has_every_class else sample.weights

    def estimates(self, measure: Callable[[Flags, Floats], np.ndarray]) -> Floats:
        """Returns per-record values whose weighted mean estimates `measure` as if every purchase had returned data.

        Each record is first measured without the data that was bought at random. Only the change due to that data is
        then weighted up, from the few records that have it. This is far more precise than weighting their whole values.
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

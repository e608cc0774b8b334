"""A policy played on history, and estimates for everyone from those whom history lets it be played on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.charges import charges
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.model.target import objective_for
from cate_spark.training.audit import TreatedRecords

FinalHoldings = tuple[Flags, Floats]  # what each record buys, as [product, record], and its final outputs


@dataclass(frozen=True, eq=False)
class Simulation:
    """It uses real values only. A product that history lacks is paid for, and tells nothing."""

    sample: Sample
    bought: Flags
    outputs: Floats
    without_chance: FinalHoldings | None = None  # had history bought nothing at random

    @classmethod
    def of(cls, sample: Sample, play: Callable[[Sample], FinalHoldings]) -> Simulation:
        if not sample.purchases.random.any():
            return cls(sample, *play(sample))
        planned = replace(sample, batch=sample.batch.holding(sample.purchases.planned))
        return cls(sample, *play(sample), play(planned))

    @cached_property
    def holder_weights(self) -> Floats:
        """[record], for a measure such as AUC, which is no mean over records."""
        sample, weights = self.sample, self.sample.basket_weights(self.bought)
        has_every_class = np.array_equal(np.unique(sample.labels[weights > 0]), np.unique(sample.labels))
        return weights if has_every_class else sample.weights

    def estimates(self, measure: Callable[[Flags, Floats], np.ndarray]) -> Floats:
        """[record]: values whose weighted mean estimates that of the measure, had everyone got what they bought.

        Every record has a value without the purchases of chance. Only the change that those make is scaled up
        from the few who got them, which is far more precise than scaling up their whole values.
        """
        values = measure(self.bought, self.outputs).astype(float)
        if not self.without_chance:
            return values
        known = measure(*self.without_chance)
        return known + self.sample.purchases.weights(self.bought, self.sample.batch.held) * (values - known)

    def treated(self, spec: Spec) -> TreatedRecords:
        return TreatedRecords(
            bill=self.estimates(lambda bought, _: charges(Prices.of(spec), self.sample.batch, bought) / UNIT),
            buys=self.estimates(lambda bought, _: bought.sum(axis=0) > 0),
            decision=objective_for(spec).decisions(self.outputs),
            weights=self.holder_weights,
        )


def standard_error(values: Floats, sample: Sample) -> float:
    """Of the weighted mean. The rows of one id count as one draw."""
    shares = sample.weights / len(sample)
    return float(np.sqrt((np.bincount(sample.groups, (values - values @ shares) * shares) ** 2).sum()))

"""What each sampled record stands to lose if it is decided on a given basket."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Floats, Ints, sigmoid
from cate_spark.errors import ConfigError
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy import Basket
from cate_spark.policy.objectives import objective_for
from cate_spark.spec import Spec
from cate_spark.spec.money import UNIT
from cate_spark.spec.prices import Prices

_LABEL_WEIGHT = 0.5
_LEAST_RETURN = 0.01  # of what the best basket gains per unit of the dearest one's cost


def check(spec: Spec, classes: int) -> None:
    if classes > 2:
        raise ConfigError(
            f"selector: {spec.selector.name} needs a label with two classes, but {spec.label!r} has "
            f"{classes}. Use selector: cate, or name the values that count as positive in label.positive."
        )


class BasketLosses:
    """The objective's losses on the sample, out of fold, for each unit of exposure."""

    def __init__(self, spec: Spec, predictions: OutOfFoldPredictions) -> None:
        self.objective, self.predictions = objective_for(spec), predictions
        sample = predictions.sample
        self.shares = sample.weights / len(sample)
        self.rarer_cases = int(np.bincount(sample.labels, minlength=2).min())
        self.exposure = sample.batch.exposure
        self.thresholds = self.objective.thresholds(float(self.shares @ sample.labels))
        self._smoothed: dict[frozenset[int], Floats] = {}

        # The best prediction stands in for part of the label: it has the same mean, and far less noise.
        informed = sigmoid(predictions.predict(range(len(spec.products)))[:, 0])
        self._outcome = _LABEL_WEIGHT * sample.labels + (1 - _LABEL_WEIGHT) * informed

    def routing_scores(self, basket: Basket) -> Floats:
        return self.objective.routing_scores(self.predictions.predict(basket))

    def smoothed(self, basket: Basket) -> Floats:
        """[record]: the losses to plan with."""
        if (key := frozenset(basket)) not in self._smoothed:
            self._smoothed[key] = self.objective.smoothed_losses(
                self.predictions.predict(basket), self._outcome
            )
        return self._smoothed[key]

    def shadow_price(self, prices: Prices, candidates: list[Basket]) -> float:
        """The gain that a millionth of spend must bring, however much of the budget is left.

        With nothing but money to go by, a purchase must pay for itself. Otherwise it need only help.
        """
        if self.objective.unit == "money" and prices.budget.average is None:
            return 1 / UNIT
        means = [float((self.smoothed(basket) * self.shares * self.exposure).sum()) for basket in candidates]
        return _LEAST_RETURN * (means[0] - min(means)) / max(*map(prices.cost, candidates), 1)

    def saving(self, basket: Basket, records: Ints) -> float:
        """How far these records' share of the mean loss falls with this basket, with no smoothing."""
        before, after = (
            self.objective.losses(self.predictions.predict(held)[records], self._outcome[records])
            for held in ((), basket)
        )
        return float(((before - after) * self.shares[records] * self.exposure[records]).sum())

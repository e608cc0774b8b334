"""Simulates a plan's first choices on the sample, to estimate what it will gain and spend.

What each sampled record stands to lose if it is decided on a given basket.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.charges import charges, prices_for
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.errors import ConfigError
from cate_spark.model.target import objective_for
from cate_spark.policy.policy import Basket, Branch, FlatPolicy, Node, Plan, Policy, by_basket
from cate_spark.policy.routing import Route, route, with_required
from cate_spark.selection.price_segments import PriceSegments

_LEAST_RETURN = 0.01  # of what the best basket gains per unit of the dearest one's cost


def check(spec: Spec, classes: int) -> None:
    if classes > 2:
        raise ConfigError(
            f"selector: {spec.selector.name} needs a label with two classes, but {spec.label!r} has "
            f"{classes}. Use selector: cate, or name the values that count as positive in label.positive."
        )


class BasketPredictions(Protocol):
    """[record, output] of the sample, if every record held a basket."""

    @property
    def sample(self) -> Sample: ...

    def planning_outcomes(self) -> Ints | Floats:
        """Returns each record's outcome to plan with, which may be less noisy than its label."""

    def predict(self, basket: Basket) -> Floats:
        """Out of fold."""

    def predict_live(self, basket: Basket) -> Floats:
        """By the model that will route at night."""


def outputs_by_basket(predict: Callable[[Basket], Floats], records: Ints, held: Flags) -> Floats:
    """Of some records of the sample, each from its own basket."""
    outputs = np.empty((len(records), predict(()).shape[1]))
    for basket, holders in by_basket(held):
        outputs[holders] = predict(basket)[records[holders]]
    return outputs


class BasketLosses:
    """The objective's losses on the sample, out of fold, for each unit of exposure.

    A record that stops on a basket is decided only once it holds what `required_for` asks of it too. With an
    incumbent, a record whose band may not be estimated buys the `completion`, which is all that the full score needs.
    """

    def __init__(self, spec: Spec, predictions: BasketPredictions, completion: Basket = ()) -> None:
        sample, self.completion = predictions.sample, completion
        self.objective, self.predictions, self.prices = (
            objective_for(spec),
            predictions,
            prices_for(spec, sample),
        )
        self.shares = sample.weights / len(sample)
        self.rarer_cases = round(sample.evidence.sum() - np.bincount(sample.labels, sample.evidence).max())
        self.exposure = sample.batch.exposure
        self._smoothed: dict[frozenset[int], Floats] = {}

        self._outcome = predictions.planning_outcomes()

    @cached_property
    def thresholds(self) -> Floats:
        return self.objective.thresholds(float(self.shares @ self.predictions.sample.labels))

    def routing_scores(self, basket: Basket) -> Floats:
        return self.objective.routing_scores(self.predictions.predict(basket))

    def smoothed(self, basket: Basket) -> Floats:
        """[record]: the losses to plan with."""
        if (key := frozenset(basket)) not in self._smoothed:
            self._smoothed[key] = self.objective.smoothed_losses(self._stopping(basket)[1], self._outcome)
        return self._smoothed[key]

    def observed(self, basket: Basket) -> Floats:
        """[record]: likewise, but by real labels alone. These are noisier, and no classifier can flatter itself."""
        sample = self.predictions.sample
        losses = self.objective.smoothed_losses(self._stopping(basket)[1], sample.labels)
        return losses * ~sample.is_drawn

    def bills(self, basket: Basket, prices: Prices) -> Ints:
        """[record], as expected at these prices."""
        return prices.bill(self._stopping(basket)[0])

    @property
    def adds_purchases(self) -> bool:
        """Whether a record may have to buy more after its plan has stopped."""
        return bool(self.prices.reserved or self.completion)

    def final_holdings(self, predict: Callable[[Basket], Floats], held: Flags) -> tuple[Flags, Floats]:
        """What each record holds in the end if its plan stops on these [product, record], and its outputs then."""
        finish = partial(with_required, self.prices, self.objective, partial(outputs_by_basket, predict))
        held, outputs = finish(held)
        if not self.completion:
            return held, outputs
        held[list(self.completion)] |= self.objective.needs_more_data(outputs)
        return finish(held)

    def mean_bill(self, basket: Basket) -> float:
        if not self.adds_purchases:
            return self.prices.cost(basket)
        return float(self.bills(basket, self.prices) @ self.shares)

    @cached_property
    def segments(self) -> PriceSegments:
        return PriceSegments.of(self.prices, self.predictions.sample.batch, self.shares)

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
            self.objective.losses(self._stopping(held)[1][records], self._outcome[records])
            for held in ((), basket)
        )
        return float(((before - after) * self.shares[records] * self.exposure[records]).sum())

    def _stopping(self, basket: Basket) -> tuple[Flags, Floats]:
        """What each record holds in the end, and its outputs then."""
        held, predict = np.zeros_like(self.predictions.sample.batch.held), self.predictions.predict
        held[list(basket)] = True
        return self.final_holdings(predict, held) if self.adds_purchases else (held, predict(basket))


NOTHING = Plan((Node((Branch(),)),), 0.0, 0.0)

_CAUTION = 2.0  # standard errors of the mean bill


@dataclass(frozen=True)
class PlanEstimate:
    plan: Plan
    ceiling: float  # what the mean bill of new records is unlikely to pass

    def fits(self, average: int | None) -> bool:
        return average is None or self.ceiling <= average


def estimate_plan(nodes: Sequence[Node], losses: BasketLosses) -> PlanEstimate:
    """The gain is measured out of fold, and the bill is the higher of two estimates.

    The live classifier has seen the sample, so is surer of it than of new records. The folds' classifiers
    have not, but their scores are not quite those that will do the routing.
    """
    policy = Policy((Plan(tuple(nodes), 0.0, 0.0),), (1.0,)).flat
    predictions, prices = losses.predictions, losses.prices
    batch = predictions.sample.batch
    quotes = prices.quotes(batch.price_levels).only(slice(len(prices)))
    segment = np.zeros(len(losses.shares), np.intp)

    def simulate(predict: Callable[[Basket], Floats]) -> tuple[float, float, Route]:
        outputs = partial(outputs_by_basket, predict)

        def scores(records: Ints, path: Flags) -> Floats:
            return losses.objective.routing_scores(outputs(records, path))

        taken = route(policy, quotes, segment, losses.exposure, scores, None)
        bought = losses.final_holdings(predict, taken.path)[0] if losses.adds_purchases else taken.path
        return *_mean_and_ceiling(charges(prices, batch, bought), losses.shares), taken

    out_of_fold, live = simulate(predictions.predict), simulate(predictions.predict_live)
    gain = sum(losses.saving(basket, records) for basket, records in by_basket(out_of_fold[2].path))
    spend, ceiling, taken = max(out_of_fold, live, key=lambda estimate: estimate[0])
    return PlanEstimate(Plan(with_shares(policy, taken, losses.shares), spend, gain), ceiling)


def with_shares(policy: FlatPolicy, taken: Route, shares: Floats) -> tuple[Node, ...]:
    """The nodes, each branch with the share of the records that took it."""
    records, branches = map(np.concatenate, zip(*taken.visits, strict=True))
    totals = iter(np.bincount(branches, shares[records], policy.choices.shape[1]).tolist())
    return tuple(
        replace(node, branches=tuple(replace(branch, share=next(totals)) for branch in node.branches))
        for node in policy.nodes
    )


def _mean_and_ceiling(bills: Ints, shares: Floats) -> tuple[float, float]:
    # Taken from the largest bill, so that one basket for everyone costs exactly its price.
    mean = bills.max() - float(((bills.max() - bills) * shares).sum())
    error = np.sqrt((((bills - mean) * shares) ** 2).sum())
    return float(mean), float(min(mean + _CAUTION * error, bills.max()))

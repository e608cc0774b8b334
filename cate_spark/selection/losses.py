"""The sample's losses and bills under each basket of paid products, and from them a plan's expected gain and spend.

A plan is a tree of purchase rules, and its gain is the loss that it avoids. A loss is log loss, deviance, money lost on
wrong decisions or prices, or disagreement with an incumbent (the scorecard already in use). Losses are per unit of
exposure, which is a record's money at stake. A bill is what a record's purchases cost, in millionths of the currency.
Held means bought.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.prices import Prices, charges, prices_for
from cate_spark.data.sample import Sample
from cate_spark.errors import ConfigError
from cate_spark.model.target import target_for
from cate_spark.policy.policy import Basket, Branch, FlatPolicy, Node, Plan, Policy, by_basket
from cate_spark.policy.routing import Route, route, with_required
from cate_spark.selection.price_segments import PriceSegments

BUY_NOTHING = Plan((Node((Branch(),)),), 0.0, 0.0)

_LEAST_RETURN = 0.01  # `shadow_price` as a share of (best basket's gain / dearest basket's cost)
_CAUTION = 2.0  # standard errors added to the mean bill to give its upper bound


class BasketPredictions(Protocol):
    """A model's [record, output] predictions for the sample, as they would be if every record held a given basket."""

    @property
    def sample(self) -> Sample: ...

    @property
    def credibility(self) -> float:
        """The share of a measured gain that is believed, where a purchase must repay its cost."""

    def planning_outcomes(self) -> Ints | Floats:
        """Returns the outcome that each record's loss is measured against: its label, or a less noisy soft label."""

    def predict(self, basket: Basket) -> Floats:
        """Returns the out-of-fold [record, output] predictions."""

    def predict_live(self, basket: Basket) -> Floats:
        """Returns the predictions of the production model, which was fitted on this sample."""


class BasketLosses:
    """Each sampled record's out-of-fold loss and bill, if its plan stops on a given basket.

    A record that stops must still buy any product that the config's `required_for` demands for its decision. With an
    incumbent, it buys the `completion` (all of the incumbent's products) if an estimated score may not decide it.
    """

    def __init__(self, spec: Spec, predictions: BasketPredictions, completion: Basket = ()) -> None:
        sample = predictions.sample
        self.predictions, self.completion = predictions, completion
        self.objective, self.prices = target_for(spec).planning_objective(sample), prices_for(spec, sample)
        self.shares = sample.weights / len(sample)  # [record]: its share of the population
        self.exposure = sample.batch.exposure
        self.rarer_cases = sample.rarer_cases
        self._outcome, self._outcome_weights = predictions.planning_outcomes(), sample.outcome_weights
        if self._must_pay(self.prices):
            self._outcome_weights = self._outcome_weights * predictions.credibility
        self._smoothed: dict[frozenset[int], Floats] = {}

    @cached_property
    def thresholds(self) -> Floats:
        """The routing scores at which a decision is most in doubt, such as the cut-off."""
        return self.objective.thresholds(float(self.shares @ self.predictions.sample.labels))

    def routing_scores(self, basket: Basket) -> Floats:
        """Returns each record's score with this basket, from which a plan chooses its next purchase."""
        return self.objective.routing_scores(self.predictions.predict(basket))

    def smoothed(self, basket: Basket) -> Floats:
        """Returns each record's loss with this basket, using soft decisions and soft labels to reduce the noise."""
        if (key := frozenset(basket)) not in self._smoothed:
            losses = self.objective.smoothed_losses(self._stopping(basket)[1], self._outcome)
            self._smoothed[key] = losses * self._outcome_weights
        return self._smoothed[key]

    def saved(self, basket: Basket, held: Basket = ()) -> Floats:
        """Returns how far each record's smoothed loss falls if it has this basket rather than `held`."""
        return self.smoothed(held) - self.smoothed(basket)

    def observed(self, basket: Basket) -> Floats:
        """Returns each record's loss on its real label (noisy, but free of model bias), or 0 for an imputed label."""
        sample = self.predictions.sample
        losses = self.objective.smoothed_losses(self._stopping(basket)[1], sample.outcomes)
        return losses * self._outcome_weights * ~sample.is_drawn

    def bills(self, basket: Basket, prices: Prices) -> Ints:
        """Returns each record's expected bill at these prices, including what it must buy after the basket."""
        return prices.bill(self._stopping(basket)[0])

    @property
    def adds_purchases(self) -> bool:
        """Whether a record may have to buy more after its plan has stopped."""
        return bool(self.prices.reserved or self.completion)

    def final_holdings(self, predict: Callable[[Basket], Floats], held: Flags) -> tuple[Flags, Floats]:
        """Returns the [product, record] flags of `held` plus all mandatory purchases, and the predictions from them."""
        finish = partial(with_required, self.prices, self.objective, partial(_outputs_by_basket, predict))
        held, outputs = finish(held)
        if not self.completion:
            return held, outputs
        held[list(self.completion)] |= self.objective.needs_more_data(outputs)
        return finish(held)

    def mean_bill(self, basket: Basket, prices: Prices) -> float:
        """Returns the mean of `bills` over the population."""
        return float(self.bills(basket, prices) @ self.shares) if self.adds_purchases else prices.cost(basket)

    @cached_property
    def segments(self) -> PriceSegments:
        """The segments of the sample whose records pay about the same prices."""
        return PriceSegments.of(self.prices, self.predictions.sample.batch, self.shares)

    def shadow_price(self, prices: Prices, candidates: list[Basket]) -> float:
        """Returns the minimum gain per millionth of currency that justifies a purchase, even with budget to spare.

        If losses are money and there is no average budget, a purchase must repay its cost. Otherwise it need only help.
        """
        if self._must_pay(prices):
            return 1 / UNIT
        means = [float((self.smoothed(basket) * self.shares * self.exposure).sum()) for basket in candidates]
        return _LEAST_RETURN * (means[0] - min(means)) / max(*map(prices.cost, candidates), 1)

    def unsmoothed_saving(self, basket: Basket, records: Ints) -> float:
        """Returns the fall in the population's mean loss, with hard decisions, if just these records buy the basket."""
        before, after = (
            self.objective.losses(self._stopping(held)[1][records], self._outcome[records])
            for held in ((), basket)
        )
        saved = (before - after) * self._outcome_weights[records]
        return float((saved * self.shares[records] * self.exposure[records]).sum())

    def _must_pay(self, prices: Prices) -> bool:
        return self.objective.unit == "money" and prices.budget.average is None

    def _stopping(self, basket: Basket) -> tuple[Flags, Floats]:
        """Returns `final_holdings` if every record's plan stops on this basket."""
        held, predict = np.zeros_like(self.predictions.sample.batch.held), self.predictions.predict
        held[list(basket)] = True
        return self.final_holdings(predict, held) if self.adds_purchases else (held, predict(basket))


@dataclass(frozen=True)
class PlanEstimate:
    """A plan with its estimated gain and spend, and a cautious upper bound on that spend."""

    plan: Plan
    ceiling: float  # the upper bound, which the mean bill of new records is unlikely to exceed
    # The lower estimate of the spend over the higher. It is low where a rule cuts through a score that is mostly noise.
    steadiness: float

    def fits(self, average: int | None) -> bool:
        """Returns whether the upper bound is within the average budget, if there is one."""
        return average is None or self.ceiling <= average


def estimate_plan(nodes: Sequence[Node], losses: BasketLosses) -> PlanEstimate:
    """Returns the gain and spend of a plan with these nodes, by simulating it on the sample with no vendor outages.

    The gain is measured out of fold. The spend is the higher of two estimates, as neither is exact: the production
    model is overconfident on the sample that it has seen, and the fold models will not be the ones to route records.
    """
    policy = Policy((Plan(tuple(nodes), 0.0, 0.0),), (1.0,)).flat
    predictions, prices = losses.predictions, losses.prices
    batch = predictions.sample.batch
    quotes = prices.quotes(batch.price_levels).only(slice(len(prices)))
    segment = np.zeros(len(losses.shares), np.intp)

    def simulate(predict: Callable[[Basket], Floats]) -> _SimulatedPurchases:
        def scores(records: Ints, path: Flags) -> Floats:
            return losses.objective.routing_scores(_outputs_by_basket(predict, records, path))

        taken = route(policy, quotes, segment, batch, scores, None)
        bought = losses.final_holdings(predict, taken.path)[0] if losses.adds_purchases else taken.path
        bills = charges(prices, batch, bought)
        # Computed as an offset from the largest bill, so that the mean of equal bills has no rounding error.
        mean = bills.max() - float(((bills.max() - bills) * losses.shares).sum())
        error = np.sqrt((((bills - mean) * losses.shares) ** 2).sum())
        return _SimulatedPurchases(taken, float(mean), float(min(mean + _CAUTION * error, bills.max())))

    out_of_fold, live = simulate(predictions.predict), simulate(predictions.predict_live)
    gain = sum(losses.unsmoothed_saving(*holders) for holders in by_basket(out_of_fold.route.path))
    dearer = max(out_of_fold, live, key=lambda purchases: purchases.spend)
    plan = Plan(_with_shares(policy, dearer.route, losses.shares), dearer.spend, gain)
    steadiness = min(out_of_fold.spend, live.spend) / dearer.spend if dearer.spend else 1.0
    return PlanEstimate(plan, dearer.ceiling, steadiness)


def require_two_classes(spec: Spec, classes: int) -> None:
    """Raises ConfigError if the label has more than two classes, which the configured selector cannot handle."""
    if classes > 2:
        raise ConfigError(
            f"selector: {spec.selector.name} needs a label with two classes, but {spec.label!r} has "
            f"{classes}. Use selector: cate, or name the values that count as positive in label.positive."
        )


class _SimulatedPurchases(NamedTuple):
    route: Route
    spend: float
    ceiling: float


def _with_shares(policy: FlatPolicy, taken: Route, shares: Floats) -> tuple[Node, ...]:
    """Returns the policy's nodes, each branch with the share of the records that took it."""
    records, branches = map(np.concatenate, zip(*taken.visits, strict=True))
    totals = iter(np.bincount(branches, shares[records], policy.choices.shape[1]).tolist())
    return tuple(
        replace(node, branches=tuple(replace(branch, share=next(totals)) for branch in node.branches))
        for node in policy.nodes
    )


def _outputs_by_basket(predict: Callable[[Basket], Floats], records: Ints, held: Flags) -> Floats:
    """Returns [record, output] predictions, each from the basket that `held` ([product, record]) gives that record."""
    outputs = np.empty((len(records), predict(()).shape[1]))
    for basket, holders in by_basket(held):
        outputs[holders] = predict(basket)[records[holders]]
    return outputs

"""Simulates a plan's first choices on the sample, to estimate what it will gain and spend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.features.charges import charges
from cate_spark.policy import Basket, Branch, FlatPolicy, Node, Plan, Policy, by_basket
from cate_spark.policy.routing import Route, route
from cate_spark.selection.losses import BasketLosses, outputs_by_basket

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

"""Simulates a plan's first choices on the sample, to estimate what it will gain and spend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.policy import Basket, Branch, FlatPolicy, Node, Plan, Policy, by_basket
from cate_spark.policy.routing import Route, route
from cate_spark.selection.losses import BasketLosses
from cate_spark.spec.prices import Prices

NOTHING = Plan((Node((Branch(),)),), 0.0, 0.0)

_CAUTION = 2.0  # standard errors of the mean bill


@dataclass(frozen=True)
class PlanEstimate:
    plan: Plan
    ceiling: float  # what the mean bill of new records is unlikely to pass

    def fits(self, average: int | None) -> bool:
        return average is None or self.ceiling <= average


def estimate_plan(nodes: Sequence[Node], losses: BasketLosses, prices: Prices) -> PlanEstimate:
    """The gain is measured out of fold, and the bill is the higher of two estimates.

    The live classifier has seen the sample, so is surer of it than of new records. The folds' classifiers
    have not, but their scores are not quite those that will do the routing.
    """
    policy, predictions = Policy((Plan(tuple(nodes), 0.0, 0.0),), (1.0,)).flat, losses.predictions
    segment = np.zeros(len(losses.shares), np.intp)
    out_of_fold, live = (
        route(policy, prices, segment, losses.exposure, partial(_routing_scores, losses, predict), None)
        for predict in (predictions.predict, predictions.predict_live)
    )
    gain = sum(losses.saving(basket, records) for basket, records in by_basket(out_of_fold.path))
    estimates = [(*_mean_and_ceiling(prices.bill(r.path), losses.shares), r) for r in (out_of_fold, live)]
    spend, ceiling, taken = max(estimates, key=lambda estimate: estimate[0])
    return PlanEstimate(Plan(with_shares(policy, taken, losses.shares), spend, gain), ceiling)


def with_shares(policy: FlatPolicy, taken: Route, shares: Floats) -> tuple[Node, ...]:
    """The nodes, each branch with the share of the records that took it."""
    records, branches = map(np.concatenate, zip(*taken.visits, strict=True))
    totals = iter(np.bincount(branches, shares[records], policy.choices.shape[1]).tolist())
    return tuple(
        replace(node, branches=tuple(replace(branch, share=next(totals)) for branch in node.branches))
        for node in policy.nodes
    )


def _routing_scores(
    losses: BasketLosses, predict: Callable[[Basket], Floats], records: Ints, path: Flags
) -> Floats:
    scores = np.empty(len(records))
    for basket, holders in by_basket(path):
        scores[holders] = losses.objective.routing_scores(predict(basket)[records[holders]])
    return scores


def _mean_and_ceiling(bills: Ints, shares: Floats) -> tuple[float, float]:
    # Taken from the largest bill, so that one basket for everyone costs exactly its price.
    mean = bills.max() - float(((bills.max() - bills) * shares).sum())
    error = np.sqrt((((bills - mean) * shares) ** 2).sum())
    return float(mean), float(min(mean + _CAUTION * error, bills.max()))

"""The waterfall as a selector: the best plan at the shadow price that the budget implies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.policy import Basket, Plan
from cate_spark.selection.candidates import candidate_baskets, require_candidate_count
from cate_spark.selection.estimate import NOTHING, PlanEstimate, estimate_plan
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.losses import BasketLosses, check
from cate_spark.selection.waterfall.bands import band_edges, band_of, blending
from cate_spark.selection.waterfall.induction import Induction, Problem
from cate_spark.selection.waterfall.rules import Rules
from cate_spark.selection.waterfall.tiers import exposure_tiers
from cate_spark.spec.prices import Prices

PER_CLUSTER = False
SAMPLE_ROWS = 0

_HIGHEST_MULTIPLE = 1e6  # of the lowest shadow price
_BISECTIONS = 13


@dataclass(frozen=True)
class Options:
    baskets: int = 128
    smoothing: float = 1.0
    exposure_tiers: int = 5

    def __post_init__(self) -> None:
        require_candidate_count(self.baskets)
        if not 0 <= self.smoothing < np.inf:
            raise ValueError("smoothing must be zero or more")
        if not 1 <= self.exposure_tiers <= 20:
            raise ValueError("exposure_tiers must be from 1 to 20")


def select(inputs: SelectorInput, prices: Prices, options: Options) -> Frontier:
    spec, out_of_fold, average = inputs.spec, inputs.out_of_fold, prices.budget.average
    assert out_of_fold is not None
    check(spec, out_of_fold.sample.classes)
    losses = BasketLosses(spec, out_of_fold)
    candidates = candidate_baskets(out_of_fold, prices, options.baskets)
    price = losses.shadow_price(prices, candidates)

    planner = Planner(losses, prices, candidates, spec.rounds, options)
    if (unconstrained := planner.plan_at(price)).fits(average):
        return Frontier((NOTHING, unconstrained.plan), losses.objective.unit)

    # Where the free columns tell few records apart, the bill leaps as the price falls. No price then finds
    # the baskets in between, but a plan that keeps every single record within the average does.
    affordable = [basket for basket in candidates if prices.cost(basket) <= (average or 0)]
    even = Planner(losses, prices, affordable, spec.rounds, options).plan_at(price).plan
    return Frontier((NOTHING, even, _bisect(planner, price, average)), losses.objective.unit)


class Planner:
    """The best plan from one set of candidate baskets, at any shadow price."""

    def __init__(
        self, losses: BasketLosses, prices: Prices, candidates: list[Basket], rounds: int, options: Options
    ) -> None:
        self._losses, self._prices = losses, prices
        self._edges = band_edges(losses.thresholds)
        costs = np.array([prices.cost(basket) for basket in candidates])
        self._dearest = max(costs.max(), 1)
        problem = Problem(
            candidates=candidates,
            costs=costs / self._dearest,
            losses=np.array([losses.smoothed(basket) for basket in candidates]) / losses.objective.scale,
            bands=np.array([band_of(losses.routing_scores(basket), self._edges) for basket in candidates]),
            blending=blending(len(self._edges) + 1, losses.rarer_cases, options.smoothing),
            rounds=rounds,
        )
        self._tier_edges, tiers = exposure_tiers(losses.exposure, losses.shares, options.exposure_tiers)
        self._tiers = [(Induction(problem, tier.weights), tier.exposure) for tier in tiers]

    def plan_at(self, price: float) -> PlanEstimate:
        """`price` is the gain that a millionth of spend must bring."""
        price *= self._dearest / self._losses.objective.scale
        solutions = [induction.solve(price / max(exposure, 1e-100)) for induction, exposure in self._tiers]
        rules = Rules(
            self._edges,
            self._losses.objective.scale,
            no_dearer_fallbacks=self._prices.budget.average is not None,
        )
        rules.add_tiers(self._tier_edges, solutions)
        return estimate_plan(rules.nodes, self._losses, self._prices)


def _bisect(planner: Planner, too_low: float, average: int | None) -> Plan:
    """The plan at the lowest shadow price that keeps the average."""
    best, high_enough = NOTHING, too_low * _HIGHEST_MULTIPLE
    for _ in range(_BISECTIONS):
        middle = (too_low * high_enough) ** 0.5
        if (estimate := planner.plan_at(middle)).fits(average):
            best, high_enough = estimate.plan, middle
        else:
            too_low = middle
    return best

"""The waterfall as a selector: the best plan at the price of money that the budget implies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from cate_spark.core.policy import Plan
from cate_spark.core.prices import Prices
from cate_spark.selection.evidence import Evidence, Frontier
from cate_spark.selection.waterfall.bands import band_edges, blending
from cate_spark.selection.waterfall.induction import Induction, Problem
from cate_spark.selection.waterfall.menu import draw_menu, require_menu_size
from cate_spark.selection.waterfall.rehearsal import NOTHING, Rehearsal, rehearse
from cate_spark.selection.waterfall.rules import Rules
from cate_spark.selection.waterfall.stakes import Stakes, check
from cate_spark.selection.waterfall.tiers import exposure_tiers

PER_CLUSTER = False
SAMPLE_ROWS = 0

_HIGHEST_MULTIPLE = 1e6  # of the lowest price of money
_BISECTIONS = 13


@dataclass(frozen=True)
class Options:
    baskets: int = 128
    smoothing: float = 1.0
    exposure_tiers: int = 5

    def __post_init__(self) -> None:
        require_menu_size(self.baskets)
        if not 0 <= self.smoothing < np.inf:
            raise ValueError("smoothing must be zero or more")
        if not 1 <= self.exposure_tiers <= 20:
            raise ValueError("exposure_tiers must be from 1 to 20")


def select(evidence: Evidence, prices: Prices, options: Options) -> Frontier:
    spec, validation, average = evidence.spec, evidence.validation, prices.budget.average
    assert validation is not None
    check(spec, validation.sample.classes)
    stakes = Stakes(spec, validation)
    menu = draw_menu(validation, prices, options.baskets)
    costs = np.array([prices.cost(basket) for basket in menu])
    dearest = max(costs.max(), 1)
    edges = band_edges(stakes.pivot)
    problem = Problem(
        menu=menu,
        costs=costs / dearest,
        losses=np.array([stakes.loss(basket) for basket in menu]),
        bands=np.array([np.searchsorted(edges, stakes.out_of_fold(basket)) for basket in menu], np.uint8),
        blending=blending(validation.sample.labels, options.smoothing),
        rounds=spec.rounds,
    )
    least_price = stakes.price_of_money(prices, menu) * dearest / stakes.scale
    tier_edges, tiers = exposure_tiers(stakes.exposure, stakes.shares, options.exposure_tiers)
    inductions = [Induction(problem, tier.weights) for tier in tiers]

    def plan_at(multiple: float) -> Rehearsal:
        rules = Rules(edges, stakes.scale, thrifty=average is not None)
        solutions = [
            induction.solve(multiple * least_price / max(tier.exposure, 1e-100))
            for induction, tier in zip(inductions, tiers, strict=True)
        ]
        rules.add_tiers(tier_edges, solutions)
        return rehearse(rules.nodes, stakes, prices)

    within = list(_bisect(plan_at, average))
    return Frontier((NOTHING, *within[-1:]), stakes.unit)


def _bisect(plan_at: Callable[[float], Rehearsal], average: int | None) -> Iterator[Plan]:
    """Plans within the average, at ever lower prices of money."""
    low, high = 1.0, _HIGHEST_MULTIPLE
    if (freest := plan_at(low)).fits(average):
        yield freest.plan
        return
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        if (rehearsal := plan_at(middle)).fits(average):
            high = middle
            yield rehearsal.plan
        else:
            low = middle

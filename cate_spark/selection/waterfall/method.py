"""The waterfall as a selector: the best plan at the price of money that the budget implies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.core.policy import Basket, Plan
from cate_spark.core.prices import Prices
from cate_spark.selection.evidence import Evidence, Frontier
from cate_spark.selection.waterfall.bands import band_edges, band_of, blending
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
    price = stakes.price_of_money(prices, menu)

    planner = Planner(stakes, prices, menu, spec.rounds, options)
    if (freest := planner.plan_at(price)).fits(average):
        return Frontier((NOTHING, freest.plan), stakes.unit)

    # Where the free columns tell few records apart, the bill leaps as the price falls. No price then finds
    # the baskets in between, but a plan that keeps every single record within the average does.
    modest = [basket for basket in menu if prices.cost(basket) <= (average or 0)]
    even = Planner(stakes, prices, modest, spec.rounds, options).plan_at(price).plan
    return Frontier((NOTHING, even, _bisect(planner, price, average)), stakes.unit)


class Planner:
    """The best plan from one menu, at any price of money."""

    def __init__(
        self, stakes: Stakes, prices: Prices, menu: list[Basket], rounds: int, options: Options
    ) -> None:
        self._stakes, self._prices = stakes, prices
        self._edges = band_edges(stakes.pivot)
        costs = np.array([prices.cost(basket) for basket in menu])
        self._dearest = max(costs.max(), 1)
        problem = Problem(
            menu=menu,
            costs=costs / self._dearest,
            losses=np.array([stakes.loss(basket) for basket in menu]),
            bands=np.array([band_of(stakes.out_of_fold(basket), stakes.pivot) for basket in menu]),
            blending=blending(stakes.rarer_cases, options.smoothing),
            rounds=rounds,
        )
        self._tier_edges, tiers = exposure_tiers(stakes.exposure, stakes.shares, options.exposure_tiers)
        self._tiers = [(Induction(problem, tier.weights), tier.exposure) for tier in tiers]

    def plan_at(self, price: float) -> Rehearsal:
        """`price` is the gain that a millionth of spend must bring."""
        price *= self._dearest / self._stakes.scale
        solutions = [induction.solve(price / max(exposure, 1e-100)) for induction, exposure in self._tiers]
        rules = Rules(self._edges, self._stakes.scale, thrifty=self._prices.budget.average is not None)
        rules.add_tiers(self._tier_edges, solutions)
        return rehearse(rules.nodes, self._stakes, self._prices)


def _bisect(planner: Planner, too_low: float, average: int | None) -> Plan:
    """The plan at the lowest price of money that keeps the average."""
    best, high_enough = NOTHING, too_low * _HIGHEST_MULTIPLE
    for _ in range(_BISECTIONS):
        middle = (too_low * high_enough) ** 0.5
        if (rehearsal := planner.plan_at(middle)).fits(average):
            best, high_enough = rehearsal.plan, middle
        else:
            too_low = middle
    return best

"""The best plan from one set of candidate baskets, at any shadow price."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cate_spark.policy import Basket, Node
from cate_spark.selection.candidates import require_candidate_count
from cate_spark.selection.estimate import PlanEstimate, estimate_plan
from cate_spark.selection.losses import BasketLosses
from cate_spark.selection.waterfall.bands import band_edges, band_of, blending
from cate_spark.selection.waterfall.induction import Induction, Problem
from cate_spark.selection.waterfall.pruning import pruned
from cate_spark.selection.waterfall.rules import Fallbacks, Rules
from cate_spark.selection.waterfall.tiers import exposure_tiers
from cate_spark.spec.prices import Prices


@dataclass(frozen=True)
class WaterfallOptions:
    baskets: int = 128
    smoothing: float = 1.0
    exposure_tiers: int = 5

    def __post_init__(self) -> None:
        require_candidate_count(self.baskets)
        if not 0 <= self.smoothing < np.inf:
            raise ValueError("smoothing must be zero or more")
        if not 1 <= self.exposure_tiers <= 20:
            raise ValueError("exposure_tiers must be from 1 to 20")


class Planner:
    def __init__(
        self,
        losses: BasketLosses,
        candidates: Sequence[Basket],
        rounds: int,
        options: WaterfallOptions,
        fallbacks: Fallbacks,
        must_settle: bool = False,
    ) -> None:
        """With `must_settle`, a record goes on until it is settled, or holds the last candidate."""
        self._losses, self._fallbacks = losses, fallbacks
        self._edges = band_edges(losses.thresholds)
        self._tier_edges, tiers = exposure_tiers(losses.exposure, losses.shares, options.exposure_tiers)
        self._unit = max(*map(losses.prices.cost, candidates), 1)
        basket_losses = np.array([losses.smoothed(basket) for basket in candidates]) / losses.objective.scale
        bands = np.array([band_of(losses.routing_scores(basket), self._edges) for basket in candidates])
        blend = blending(len(self._edges) + 1, losses.rarer_cases, options.smoothing)

        def problem_at(prices: Prices) -> Problem:
            allowed = [prices.allows(basket) or not basket for basket in candidates]
            baskets, rows = list(compress(candidates, allowed)), slice(None) if all(allowed) else allowed
            costs = np.array([prices.cost(basket) for basket in baskets]) / self._unit
            required_costs = unfinished = None
            if losses.adds_purchases:
                required_costs = (
                    np.array([losses.bills(b, prices) for b in baskets]) / self._unit - costs[:, None]
                )
            if must_settle:
                unfinished = np.zeros((len(baskets), len(self._edges) + 2))
                unfinished[:-1, :-1] = np.inf
            return Problem(
                baskets,
                costs,
                basket_losses[rows],
                bands[rows],
                blend,
                rounds,
                required_costs,
                unfinished,
                bool(losses.completion),
            )

        # Every segment learns from all records, as a price does not change what data tells.
        self._tiers_by_segment = [
            [(Induction(problem, tier.weights), tier.exposure) for tier in tiers]
            for problem in map(problem_at, losses.segments.prices)
        ]

    def nodes_at(self, price: float, pruning: float = 1.0) -> list[Node]:
        """`price` is the gain that a millionth of spend must bring. With less `pruning`, smaller gains earn a rule."""
        price *= self._unit / self._losses.objective.scale
        plans = []
        for tiers in self._tiers_by_segment:
            solutions = [induction.solve(price / max(exposure, 1e-100)) for induction, exposure in tiers]
            rules = Rules(self._edges, self._losses.objective.scale, self._fallbacks)
            rules.add_tiers(
                self._tier_edges, [pruned(each, self._losses.rarer_cases, pruning) for each in solutions]
            )
            plans.append(rules.nodes)
        return self._losses.segments.join(plans)

    def plan_at(self, price: float, pruning: float = 1.0) -> PlanEstimate:
        return estimate_plan(self.nodes_at(price, pruning), self._losses)

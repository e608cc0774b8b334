"""The best plan from one set of candidate baskets, at any shadow price.

Tiers of exposure. The more a record puts at stake, the more data it is worth.

Bands of the score, narrowest around the cut-off, and how far each borrows from its neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.data.prices import Prices
from cate_spark.data.privacy import FEWEST_IN_MODEL, FEWEST_IN_REPORT, round_edges
from cate_spark.policy.policy import Basket, Node
from cate_spark.selection.candidates import require_candidate_count
from cate_spark.selection.losses import BasketLosses, PlanEstimate, estimate_plan
from cate_spark.selection.waterfall.induction import Induction, Problem
from cate_spark.selection.waterfall.rules import Fallbacks, Rules, pruned

_OFFSETS = 0.6 * np.sinh(np.linspace(-3, 3, 61))  # of the edges from a threshold, in log odds

_USUAL_WIDTH, _USUAL_CASES = 2.5, 2000  # so many bands are blended when the rarer class has so many records


def band_edges(thresholds: Floats) -> Floats:
    """Each threshold has the edges that are nearer to it than to any other."""
    edges = thresholds[:, None] + _OFFSETS
    nearest = np.abs(edges[:, :, None] - thresholds).argmin(axis=2)
    return edges[nearest == np.arange(len(thresholds))[:, None]]


def band_of(scores: Floats, edges: Floats) -> Ints:
    """Settled records, whose scores are NaN, have a band of their own after all the others."""
    return (np.searchsorted(edges, scores) + np.isnan(scores)).astype(np.min_scalar_type(len(edges) + 1))


def blending(bands: int, rarer_cases: int, smoothing: float) -> Floats:
    """[band, band]: how much each band's records count towards another's mean.

    Fewer records blend more bands, until a small table's policy is one basket for nearly everyone.
    """
    width = smoothing * _USUAL_WIDTH * (_USUAL_CASES / max(rarer_cases, 1)) ** 0.2
    weights = np.eye(bands + 1)  # the settled borrow nothing, and lend nothing
    if width:
        distances = np.subtract.outer(np.arange(bands), np.arange(bands))
        weights[:-1, :-1] = np.exp(-np.minimum((distances / width) ** 2 / 2, 300 + np.abs(distances)))
    return weights


_BORROWED_RECORDS = 3000  # the other tiers together count as so many of a tier's own, at most


@dataclass(frozen=True, eq=False)
class Tier:
    exposure: float  # the mean
    weights: Floats  # [record]: how much each says about this tier


def exposure_tiers(exposure: Floats, shares: Floats, count: int) -> tuple[Floats, list[Tier]]:
    """The edges and the tiers. Equal shares of the exposures' roots give large ones narrower tiers."""
    order = np.argsort(exposure, kind="stable")
    mass = np.cumsum((np.sqrt(exposure) * shares)[order])
    edges = np.unique(exposure[order][np.searchsorted(mass, mass[-1] * np.arange(1, count) / count)])
    levels, sizes = np.unique(exposure, return_counts=True)
    places = np.arange(len(levels)) if len(levels) <= count else np.searchsorted(levels, edges)
    # The card shows the edges, so none cuts off a few records, or is an exposure that only a few have.
    below = np.cumsum(sizes)[places]
    places = places[np.minimum(below, len(exposure) - below) >= FEWEST_IN_MODEL]
    is_common = sizes[places] >= FEWEST_IN_REPORT
    edges = np.where(is_common, levels[places], round_edges(levels[places], levels[places + 1]))

    tier_of, tiers = np.searchsorted(edges, exposure), []
    for tier in range(len(edges) + 1):
        own = tier_of == tier
        borrowed = min(1, _BORROWED_RECORDS / max((~own).sum(), 1))
        mean = float(np.average(exposure[own], weights=shares[own]))
        tiers.append(Tier(mean, shares * np.where(own, 1, borrowed)))
    return edges, tiers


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

"""The `waterfall` selector and its planner. A record buys a basket (set) of paid data, is rescored, and may buy more.

A plan is a decision tree of purchase rules. The planner finds the best plan at a shadow price: the least fall in loss
that a purchase must bring for each millionth of a currency unit that it costs. The selector searches for the shadow
price at which the plan fits the average budget. Rules depend on the band (a narrow range) of a record's score, and on
the tier of its exposure (money at stake), since data is worth more when more is at stake. A record is settled once no
data can change its decision, and its score is then NaN. Where the score does not tell whom data would help, rules
depend on segments instead: the leaves of a small tree on the data in hand.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.prices import Prices
from cate_spark.data.privacy import FEWEST_IN_MODEL, FEWEST_IN_REPORT, round_edges
from cate_spark.policy.policy import Basket, Plan
from cate_spark.policy.segments import Segments
from cate_spark.selection.candidates import BasketScorer, candidate_baskets, require_candidate_count
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.losses import (
    BUY_NOTHING,
    BasketLosses,
    PlanEstimate,
    estimate_plan,
    require_two_classes,
)
from cate_spark.selection.waterfall.induction import (
    Fallbacks,
    Induction,
    InductionProblem,
    NodeBuilder,
    Solution,
    pruned,
)
from cate_spark.selection.waterfall.segmenting import Segmenter

PER_CLUSTER = False  # training runs this selector once, on the Spark driver, not in each cluster of records
SAMPLE_ROWS = 0  # it needs no records sampled for it, as it reads the out-of-fold predictions
check = require_two_classes  # the hook by which a selector refuses a label that it cannot handle

_HIGHEST_MULTIPLE = 1e6  # the search for a shadow price goes up to this multiple of the lowest
_BISECTIONS = 13  # steps in that search
_LIGHT_PRUNING = 0.1  # the pruning strength of a second search, if the first spends under half the budget
_OFFSETS = 0.6 * np.sinh(np.linspace(-3, 3, 61))  # from a decision threshold to band edges, in log odds
_USUAL_WIDTH, _USUAL_CASES = 2.5, 2000  # the smoothing width, in bands, at this many rarer-class records
_CLEAR_WIN = 3.0  # the standard errors by which segments must beat score bands on held-out records
_BORROWED_RECORDS = 3000  # in planning one tier, all other tiers' records weigh at most as much as this many


@dataclass(frozen=True)
class WaterfallOptions:
    """The config's options for `selector: waterfall`."""

    baskets: int = 128  # the most candidate baskets to consider
    smoothing: float = 1.0  # scales how widely neighbouring bands are blended
    exposure_tiers: int = 5
    router: Literal["auto", "score", "segments"] = "auto"  # what the rules test
    segments: int = 16  # the most leaves in a tree of segments

    def __post_init__(self) -> None:
        require_candidate_count(self.baskets)
        if not 0 <= self.smoothing < np.inf:
            raise ValueError("smoothing must be zero or more")
        if not 1 <= self.exposure_tiers <= 20:
            raise ValueError("exposure_tiers must be from 1 to 20")
        if not 2 <= self.segments <= len(_OFFSETS):
            raise ValueError(f"segments must be from 2 to {len(_OFFSETS)}")


Options = WaterfallOptions


def select(inputs: SelectorInput, prices: Prices, options: WaterfallOptions) -> Frontier:
    """Returns candidate plans: buying nothing, and the best plan or, if that is over budget, several cheaper ones."""
    spec, out_of_fold = inputs.spec, inputs.out_of_fold
    assert out_of_fold is not None
    require_two_classes(spec, out_of_fold.sample.classes)
    losses = BasketLosses(spec, out_of_fold)
    cheapest = losses.segments.cheapest(prices)
    candidates = candidate_baskets(BasketScorer(out_of_fold), cheapest, options.baskets)
    price = losses.shadow_price(prices, candidates)

    segmenter = Segmenter(losses, candidates, options.segments, out_of_fold.tables)
    segments = configured_segments(segmenter, spec.rounds, options)
    plans, price_paid = _plans(segmenter, segments, spec.rounds, options, price)
    if (
        options.router == "auto"
        and not segments
        and _favours_segments(segmenter, spec.rounds, options, price_paid)
    ):
        plans, _ = _plans(segmenter, {(): segmenter.segments(())}, spec.rounds, options, price)
    return Frontier(plans, losses.objective.unit)


def configured_segments(
    segmenter: Segmenter, rounds: int, options: WaterfallOptions
) -> dict[Basket, Segments]:
    """Returns a tree for each basket that can lead to another, or none if the rules are to test the score alone."""
    if options.router == "score" or (options.router == "auto" and segmenter.losses.objective.has_cutoffs):
        return {}
    return {basket: segmenter.segments(basket) for basket in segmenter.candidates if rounds > 1 or not basket}


def _plans(
    segmenter: Segmenter,
    segments: Mapping[Basket, Segments],
    rounds: int,
    options: WaterfallOptions,
    price: float,
) -> tuple[tuple[Plan, ...], float]:
    """Returns the plans for a frontier, and the lowest shadow price from `price` up that fits the average budget."""
    losses, candidates, prices = segmenter.losses, segmenter.candidates, segmenter.losses.prices
    average = prices.budget.average
    fallbacks: Fallbacks = "any" if average is None else "no dearer"
    planner = WaterfallPlanner(losses, candidates, rounds, options, fallbacks, segments=segments)
    if (unconstrained := planner.plan_at(price)).fits(average):
        return (BUY_NOTHING, unconstrained.plan), price

    # If the free columns tell few records apart, spend jumps as the shadow price falls, skipping the mid-priced
    # baskets. So also plan with only the baskets that cost no more than the average budget.
    affordable = [basket for basket in candidates if prices.cost(basket) <= (average or 0)]
    even = (
        WaterfallPlanner(losses, affordable, rounds, options, fallbacks, segments=segments)
        .plan_at(price)
        .plan
    )
    best, price_paid = _bisect(planner, price, average)
    plans = [BUY_NOTHING, even, best]
    # Spend also jumps where pruning drops a whole rule, though a rule for fewer records would be worth keeping.
    if best.spend < (average or 0) / 2:
        plans.append(_bisect(planner, price, average, _LIGHT_PRUNING)[0])
    return tuple(plans), price_paid


def _bisect(
    planner: WaterfallPlanner, too_low: float, average: int | None, pruning: float = 1.0
) -> tuple[Plan, float]:
    """Returns the plan at the lowest shadow price that fits the average budget, or BUY_NOTHING, and that price."""
    best, high_enough = BUY_NOTHING, too_low * _HIGHEST_MULTIPLE
    for _ in range(_BISECTIONS):
        middle = (too_low * high_enough) ** 0.5
        if (estimate := planner.plan_at(middle, pruning)).fits(average):
            best, high_enough = estimate.plan, middle
        else:
            too_low = middle
    return best, high_enough


def _favours_segments(segmenter: Segmenter, rounds: int, options: WaterfallOptions, price: float) -> bool:
    """Returns whether a first round by segments clearly beats one by score, when each is learnt on half of the ids."""
    losses, groups = segmenter.losses, segmenter.losses.predictions.sample.groups
    learns = groups % 2 == 0
    tree = replace(segmenter, tables={}).segments((), np.flatnonzero(learns))
    if not tree.children or learns.all():
        return False
    rivals: list[dict[Basket, Segments]] = [{}, {(): tree}]
    by_score, by_segments = (
        WaterfallPlanner(
            losses, segmenter.candidates, rounds, options, "none", segments=own, learns=learns
        ).values(price)
        for own in rivals
    )
    leads = np.bincount(groups, (by_score - by_segments) * losses.shares * ~learns)[
        np.unique(groups[~learns])
    ]
    return bool(leads.sum() > _CLEAR_WIN * leads.std() * np.sqrt(len(leads)))


class WaterfallPlanner:
    """The waterfall's planning problem for one set of candidate baskets, which can be solved at any shadow price."""

    def __init__(
        self,
        losses: BasketLosses,
        candidates: Sequence[Basket],
        rounds: int,
        options: WaterfallOptions,
        fallbacks: Fallbacks,
        must_settle: bool = False,
        segments: Mapping[Basket, Segments] = {},
        learns: Flags | bool = True,
    ) -> None:
        """With `must_settle`, a record keeps buying until it is settled, or has bought the last candidate basket.

        A basket in `segments` routes by that tree, and any other by score. Only the records in `learns` shape a plan.
        """
        self._losses, self._fallbacks = losses, fallbacks
        self._edges = _band_edges(losses.thresholds)
        self._tier_edges = _tier_edges(losses.exposure, losses.shares, options.exposure_tiers)
        tiers = list(_tiers(losses.exposure, losses.shares, self._tier_edges))
        self._unit = max(*map(losses.prices.cost, candidates), 1)
        basket_losses = np.array([losses.smoothed(basket) for basket in candidates]) / losses.objective.scale
        bands = np.array([self._bands(basket, segments.get(basket)) for basket in candidates])
        blend = _blending(len(self._edges) + 1, losses.rarer_cases, options.smoothing)

        def problem_at(prices: Prices) -> InductionProblem:
            allowed = [prices.allows(basket) or not basket for basket in candidates]
            baskets, rows = list(compress(candidates, allowed)), slice(None) if all(allowed) else allowed
            costs = np.array([prices.cost(basket) for basket in baskets]) / self._unit
            problem = InductionProblem(baskets, costs, basket_losses[rows], bands[rows], blend, rounds)
            if losses.adds_purchases:
                bills = np.array([losses.bills(basket, prices) for basket in baskets])
                problem = replace(problem, required_costs=bills / self._unit - costs[:, None])
            if must_settle:
                unfinished = np.zeros((len(baskets), len(self._edges) + 2))
                unfinished[:-1, :-1] = np.inf
                problem = replace(problem, unfinished=unfinished)
            return replace(problem, reserves_last_round=bool(losses.completion), segments=segments)

        # Records that pay other prices teach a plan too, as prices do not affect predictions.
        self._tiers_by_segment = [
            [(Induction(problem, weights * learns), exposure) for exposure, weights in tiers]
            for problem in map(problem_at, losses.segments.prices)
        ]

    def plan_at(self, price: float, pruning: float = 1.0) -> PlanEstimate:
        """Returns the best plan at a shadow price, with its estimated spend. Lower `pruning` keeps more rules."""
        losses, plans = self._losses, []
        for solutions in self._solutions(price, pruning):
            builder = NodeBuilder(self._edges, losses.objective.scale, self._fallbacks)
            plans.append(builder.build(self._tier_edges, solutions))
        return estimate_plan(losses.segments.join(plans), losses)

    def values(self, price: float) -> Floats:
        """Returns each record's loss plus the shadow price times its bill, under the best plan at that price."""
        losses = self._losses
        values, tier_of = np.zeros(len(losses.shares)), np.searchsorted(self._tier_edges, losses.exposure)
        for share, solutions in zip(losses.segments.shares, self._solutions(price, 1.0), strict=True):
            for tier, solution in enumerate(solutions):
                loss, bill = solution.outcomes(0, solution.problem.rounds)
                own = loss * losses.objective.scale * losses.exposure + price * self._unit * bill
                values += share * own * (tier_of == tier)
        return values

    def _solutions(self, price: float, pruning: float) -> Iterator[list[Solution]]:
        """Yields each exposure tier's pruned solution, for each group of records that pay about the same prices."""
        price *= self._unit / self._losses.objective.scale
        for tiers in self._tiers_by_segment:
            solutions = (Solution(induction, price / max(exposure, 1e-100)) for induction, exposure in tiers)
            yield [pruned(solution, self._losses.rarer_cases, pruning) for solution in solutions]

    def _bands(self, basket: Basket, segments: Segments | None) -> Ints:
        """Returns each record's score band or segment with this basket."""
        scores = self._losses.routing_scores(basket)
        bands = _band_of(scores, self._edges)
        if segments:
            records = np.flatnonzero(~np.isnan(scores))
            bands[records] = segments.leaf_of(
                self._losses.predictions.sample.batch.codes, records, scores[records]
            )
        return bands


def _band_edges(thresholds: Floats) -> Floats:
    """Returns the edges of the score's bands, which are narrowest around each threshold."""
    edges = thresholds[:, None] + _OFFSETS
    nearest = np.abs(edges[:, :, None] - thresholds).argmin(axis=2)
    return edges[nearest == np.arange(len(thresholds))[:, None]]


def _band_of(scores: Floats, edges: Floats) -> Ints:
    """Returns each record's band. Settled records have one of their own, after all the others."""
    return (np.searchsorted(edges, scores) + np.isnan(scores)).astype(np.min_scalar_type(len(edges) + 1))


def _blending(bands: int, rarer_cases: int, smoothing: float) -> Floats:
    """Returns the [band, band] weights with which each band's records count towards another's mean.

    The fewer the records of the rarer class, the wider the blend, so a small table gets one basket for nearly everyone.
    """
    width = smoothing * _USUAL_WIDTH * (_USUAL_CASES / max(rarer_cases, 1)) ** 0.2
    weights = np.eye(bands + 1)  # the settled records' band is not blended with any other
    if width:
        distances = np.subtract.outer(np.arange(bands), np.arange(bands))
        weights[:-1, :-1] = np.exp(-np.minimum((distances / width) ** 2 / 2, 300 + np.abs(distances)))
    return weights


def _tier_edges(exposure: Floats, shares: Floats, count: int) -> Floats:
    """Returns the edges of up to `count` exposure tiers, which hold equal shares of the total sqrt(exposure)."""
    order = np.argsort(exposure, kind="stable")
    mass = np.cumsum((np.sqrt(exposure) * shares)[order])
    edges = np.unique(exposure[order][np.searchsorted(mass, mass[-1] * np.arange(1, count) / count)])
    levels, sizes = np.unique(exposure, return_counts=True)
    cuts = np.arange(len(levels)) if len(levels) <= count else np.searchsorted(levels, edges)
    # The model card shows the edges, so for privacy none may isolate a few records, or equal a rare exposure.
    below = np.cumsum(sizes)[cuts]
    cuts = cuts[np.minimum(below, len(exposure) - below) >= FEWEST_IN_MODEL]
    is_common = sizes[cuts] >= FEWEST_IN_REPORT
    return np.where(is_common, levels[cuts], round_edges(levels[cuts], levels[cuts + 1]))


def _tiers(exposure: Floats, shares: Floats, edges: Floats) -> Iterator[tuple[float, Floats]]:
    """Yields each tier's mean exposure, and a weight for every record, including those borrowed from other tiers."""
    tier_of = np.searchsorted(edges, exposure)
    for tier in range(len(edges) + 1):
        own = tier_of == tier
        borrowed = min(1, _BORROWED_RECORDS / max((~own).sum(), 1))
        yield float(np.average(exposure[own], weights=shares[own])), shares * np.where(own, 1, borrowed)

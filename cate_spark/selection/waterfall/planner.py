"""The `waterfall` selector and its planner. A record buys a basket (set) of paid data, is rescored, and may buy more.

A plan is a decision tree of purchase rules. The planner finds the best plan at a shadow price: the least fall in loss
that a purchase must bring for each millionth of a currency unit that it costs. The selector searches for the shadow
price at which the plan fits the average budget. Rules depend on the band (a narrow range) of a record's score, and on
the tier of its exposure (money at stake), since data is worth more when more is at stake. A record is settled once no
data can change its decision, and its score is then NaN. Where the score does not tell whom data would help, rules
depend on segments instead: the leaves of a small tree on the data in hand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, Literal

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
from cate_spark.selection.waterfall.hand_rule import HandRules
from cate_spark.selection.waterfall.induction import (
    Fallbacks,
    Induction,
    InductionProblem,
    NodeBuilder,
    Solution,
    between,
    pruned,
)
from cate_spark.selection.waterfall.segmenting import Segmenter

PER_CLUSTER = False  # training runs this selector once, on the Spark driver, not in each cluster of records
SAMPLE_ROWS = 0  # it needs no records sampled for it, as it reads the out-of-fold predictions
check = require_two_classes  # the hook by which a selector refuses a label that it cannot handle

_HIGHEST_MULTIPLE = 1e6  # the search for a shadow price goes up to this multiple of the lowest
_BISECTIONS = 11  # steps in that search
_LEAST_SPENT = 0.95  # if a plan spends less of the average budget, a part of the next dearer one is added
_LEAST_STEADINESS = 0.85  # of such a plan, or its spend on new records is anyone's guess
_OFFSETS = 0.6 * np.sinh(np.linspace(-3, 3, 61))  # from a decision threshold to band edges, in log odds
_USUAL_WIDTH, _USUAL_CASES = 2.0, 2000  # the smoothing width, in bands, at this many rarer-class records
# The standard errors by which each rival must beat the usual rules on held-out records.
_SEGMENTS_WIN, _HAND_RULE_WIN = 3.0, 2.0
_HAND_RULE_NOTE = (
    "Held-out records clearly favoured a simpler policy than the full waterfall, so it is used: one basket for "
    "everyone, and at most one more for scores near a cut-off, if there is one."
)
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
    planner_for = partial(WaterfallPlanner, losses, rounds=spec.rounds, options=options)

    def frontier(**design: Any) -> tuple[Frontier, float]:
        plans, price_paid = _plans(partial(planner_for, **design), candidates, losses.prices, price)
        return Frontier(plans, losses.objective.unit), price_paid

    usual, price_paid = frontier(segments=segments)
    if options.router != "auto" or len(candidates) == 1:
        return usual

    # Each design is learnt on half of the ids and judged on the other half, and then the other way round.
    is_even = out_of_fold.sample.groups % 2 == 0
    trial = partial(planner_for, candidates, fallbacks="none")

    def held_out(planner_on: Callable[[Flags], WaterfallPlanner]) -> Floats:
        return np.where(is_even, *(planner_on(half).values(price_paid) for half in (~is_even, is_even)))

    def by_segments(half: Flags) -> WaterfallPlanner:
        return trial(learns=half, segments={(): segmenter.segments((), np.flatnonzero(half))})

    values = held_out(lambda half: trial(learns=half, segments=segments))
    if not segments and _is_clear(values - held_out(by_segments), losses, _SEGMENTS_WIN):
        return frontier(segments={(): segmenter.segments(())})[0]
    leads = values - held_out(lambda half: trial(learns=half, is_hand_rule=True))
    if _is_clear(leads, losses, _HAND_RULE_WIN):
        simpler = replace(frontier(is_hand_rule=True)[0], notes=(_HAND_RULE_NOTE,))
        # The leads credit money that is not spent, but an average budget is there to be used.
        unspent = max(usual.best.spend - simpler.best.spend, 0)
        if _is_clear(leads - (price_paid - price) * unspent, losses, _HAND_RULE_WIN):
            return simpler
    return usual


def _is_clear(leads: Floats, losses: BasketLosses, errors: float) -> bool:
    """Returns whether the mean of the records' leads is above this many standard errors. An id counts once."""
    groups = losses.predictions.sample.groups
    by_id = np.bincount(groups, leads * losses.shares)[np.unique(groups)]
    return bool(by_id.sum() > errors * by_id.std() * np.sqrt(len(by_id)))


def configured_segments(
    segmenter: Segmenter, rounds: int, options: WaterfallOptions
) -> dict[Basket, Segments]:
    """Returns a tree for each basket that can lead to another, or none if the rules are to test the score alone."""
    if options.router == "score" or (options.router == "auto" and segmenter.losses.objective.has_cutoffs):
        return {}
    return {basket: segmenter.segments(basket) for basket in segmenter.candidates if rounds > 1 or not basket}


def _plans(
    planner_for: Callable[..., WaterfallPlanner], candidates: Sequence[Basket], prices: Prices, price: float
) -> tuple[tuple[Plan, ...], float]:
    """Returns the plans for a frontier, and the lowest shadow price from `price` up that fits the average budget."""
    average = prices.budget.average
    fallbacks: Fallbacks = "any" if average is None else "no dearer"
    planner = planner_for(candidates, fallbacks=fallbacks)
    if (unconstrained := planner.plan_at(price)).fits(average):
        return (BUY_NOTHING, unconstrained.plan), price

    # If the free columns tell few records apart, spend jumps as the shadow price falls, skipping the mid-priced
    # baskets. So also plan with only the baskets that cost no more than the average budget.
    affordable = [basket for basket in candidates if prices.cost(basket) <= (average or 0)]
    even = planner_for(affordable, fallbacks=fallbacks).plan_at(price).plan
    assert average is not None
    best, too_low, high_enough = BUY_NOTHING, price, price * _HIGHEST_MULTIPLE
    for _ in range(_BISECTIONS):
        middle = (too_low * high_enough) ** 0.5
        if (estimate := planner.plan_at(middle)).fits(average):
            best, high_enough = estimate.plan, middle
        else:
            too_low = middle
    # Spend also jumps where products tell most together, or where pruning drops a whole rule.
    filled = (
        planner.plans_between(too_low, high_enough, average) if best.spend < _LEAST_SPENT * average else ()
    )
    return (BUY_NOTHING, even, best, *filled), high_enough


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
        is_hand_rule: bool = False,
    ) -> None:
        """With `must_settle`, a record keeps buying until it is settled, or has bought the last candidate basket.

        A basket in `segments` routes by that tree, and any other by score. Only the records in `learns` shape a plan.
        With `is_hand_rule`, a plan has one basket for everyone, and at most one more for scores near a cut-off.
        """
        self._losses, self._fallbacks, self._is_hand_rule = losses, fallbacks, is_hand_rule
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
        return self._estimate(self._solutions(price, pruning))

    def plans_between(self, too_low: float, high_enough: float, average: int) -> Iterator[Plan]:
        """Yields plans that fit the average budget, between the plans at these two shadow prices.

        Each buys as the dearer does within some range of a cut-off, and elsewhere as the cheaper does.
        """
        pairs = list(zip(self._solutions(too_low, 1.0), self._solutions(high_enough, 1.0), strict=True))
        fits, too_wide = -1, self._rings.max()
        while too_wide - fits > 1:
            width = (fits + too_wide) // 2
            is_near = np.append(self._rings <= width, False)
            estimate = self._estimate(
                [between(*tier, is_near) for tier in zip(*pair, strict=True)] for pair in pairs
            )
            if estimate.fits(average):
                fits = width
                if estimate.steadiness >= _LEAST_STEADINESS:
                    yield estimate.plan
            else:
                too_wide = width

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

    def _estimate(self, by_segment: Iterable[list[Solution]]) -> PlanEstimate:
        """Returns the plan made of these solutions, which are by price segment and then by exposure tier."""
        losses, plans = self._losses, []
        for solutions in by_segment:
            builder = NodeBuilder(self._edges, losses.objective.scale, self._fallbacks)
            plans.append(builder.build(self._tier_edges, solutions))
        return estimate_plan(losses.segments.join(plans), losses)

    def _solutions(self, price: float, pruning: float) -> Iterator[list[Solution]]:
        """Yields each exposure tier's pruned solution, for each group of records that pay about the same prices."""
        price *= self._unit / self._losses.objective.scale
        for tiers in self._tiers_by_segment:
            yield [
                self._solution(induction, price / max(exposure, 1e-100), pruning)
                for induction, exposure in tiers
            ]

    def _solution(self, induction: Induction, price: float, pruning: float) -> Solution:
        if self._is_hand_rule:
            return self._hand_rules[induction].best(price)
        return pruned(Solution(induction, price), self._losses.rarer_cases, pruning)

    @cached_property
    def _hand_rules(self) -> dict[Induction, HandRules]:
        search = partial(HandRules, rings=self._rings, has_cutoffs=self._losses.objective.has_cutoffs)
        return {own: search(own) for tiers in self._tiers_by_segment for own, _ in tiers}

    @cached_property
    def _rings(self) -> Ints:
        """Each band's rank by the distance of its nearer edge from a cut-off. Bands at one distance share a rank."""
        distances = np.abs(self._edges[:, None] - self._losses.thresholds).min(axis=1)
        nearer = np.minimum(np.append(np.inf, distances), np.append(distances, np.inf))
        return np.unique(nearer.round(9), return_inverse=True)[1]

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

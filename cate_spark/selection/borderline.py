"""The `borderline` selector: one basket of paid products for everyone, and a second for scores near the cut-off.

This is the rule that an analyst would write. It tries every pair of candidate baskets (sets of products), with several
widths of the score range around the cut-off. A gain is the loss avoided, and exposure is a record's money at stake.
A plan is a rule written as a tree of `Node`s, and a `Frontier` holds the alternative plans that a selector returns.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Basket, Branch, Choice, Node
from cate_spark.selection.candidates import BasketScorer, candidate_baskets, require_candidate_count, without
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.losses import BUY_NOTHING, BasketLosses, estimate_plan, require_two_classes

PER_CLUSTER = False  # training runs this selector once, on the Spark driver, not in each cluster of records
SAMPLE_ROWS = 0  # it needs no records sampled for it, as it reads the out-of-fold predictions
check = require_two_classes  # the hook by which a selector refuses a label that it cannot handle

_LEAST_STEADINESS = 0.5  # a rule is passed over if the live model spends under half or over twice as much
_WIDTHS = 20  # the widths tried cut the records, by distance from a cut-off, into this many equal groups


@dataclass(frozen=True)
class BorderlineOptions:
    baskets: int = 128  # the maximum number of candidate baskets

    def __post_init__(self) -> None:
        require_candidate_count(self.baskets)


Options = BorderlineOptions


def select(inputs: SelectorInput, prices: Prices, options: BorderlineOptions) -> Frontier:
    """Returns the plan that buys nothing and, if a rule is worth its spend and fits the budget, the best such rule."""
    spec, out_of_fold, average = inputs.spec, inputs.out_of_fold, prices.budget.average
    assert out_of_fold is not None
    require_two_classes(spec, out_of_fold.sample.classes)
    losses = BasketLosses(spec, out_of_fold)
    candidates = candidate_baskets(BasketScorer(out_of_fold), prices, options.baskets)
    price = losses.shadow_price(prices, candidates)  # the least gain that a unit of spend must bring
    rules = [
        rule
        for first in candidates
        for rule in _rules(first, candidates if spec.rounds > 1 or not first else [], losses, prices)
        if rule.gain > price * rule.spend and (average is None or rule.spend <= average)
    ]
    rules.sort(key=lambda rule: price * rule.spend - rule.gain)
    estimates = (estimate_plan(rule.nodes(losses.thresholds), losses) for rule in rules)
    best = next((e.plan for e in estimates if e.fits(average) and e.steadiness >= _LEAST_STEADINESS), None)
    return Frontier((BUY_NOTHING, best) if best else (BUY_NOTHING,), losses.objective.unit)


@dataclass(frozen=True)
class _BorderlineRule:
    """A first basket for everyone, and a second for the records that then score within `width` of a cut-off."""

    first: Basket
    second: Basket  # only what it adds to the first
    width: float  # either side of the cut-off, in log odds
    first_gain: float  # per unit of exposure, among the records that buy it
    second_gain: float
    gain: float  # of the whole rule, per record
    spend: float

    def nodes(self, thresholds: Floats) -> list[Node]:
        """Returns the rule as the nodes of a plan, for cut-offs at these log odds."""
        start = Node((Branch((Choice(self.first, self.first_gain, 1 if self.second else None),)),))
        if not self.second:
            return [start]
        apart = np.diff(thresholds) > 2 * self.width  # ranges that overlap become one
        lows = thresholds[np.append(True, apart)] - self.width
        highs = thresholds[np.append(apart, True)] + self.width
        stop, buy = Branch(), Branch((Choice(self.second, self.second_gain),))
        edges = tuple(np.column_stack([lows, highs]).ravel().tolist())
        near = Node((stop, *(buy, stop) * len(lows)), "score", edges)
        return [start, near] if self.first else [near]


def _rules(
    first: Basket, candidates: list[Basket], losses: BasketLosses, prices: Prices
) -> Iterator[_BorderlineRule]:
    """Yields the rule that buys only `first`, then one for each width and each candidate that usefully extends it."""
    shares, exposure_shares = losses.shares, losses.shares * losses.exposure
    saved = losses.saved(first)
    first_gain, gain, cost = max(float(saved @ shares), 0), float(saved @ exposure_shares), prices.cost(first)
    yield _BorderlineRule(first, (), 0, first_gain, 0, gain, cost)

    margins = np.abs(losses.routing_scores(first)[:, None] - losses.thresholds).min(axis=1)
    widths = np.unique(np.quantile(margins, np.arange(1, _WIDTHS) / _WIDTHS))
    rings = np.searchsorted(widths, margins)

    def within(values: np.ndarray) -> list[float]:
        """Returns the sum of the records' values inside each width."""
        return np.bincount(rings, values)[: len(widths)].cumsum().tolist()

    reached = within(shares)
    for larger in candidates:
        if not set(first) < set(larger):
            continue
        second, extra_cost = without(larger, *first), prices.cost(larger) - cost
        saved = losses.saved(larger, held=first)
        unit_gains, gains = within(saved * shares), within(saved * exposure_shares)
        for width, share, per_unit, more in zip(widths.tolist(), reached, unit_gains, gains, strict=False):
            if per_unit > 0:
                spend = cost + extra_cost * share
                yield _BorderlineRule(first, second, width, first_gain, per_unit / share, gain + more, spend)

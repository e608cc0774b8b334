"""The analyst's rule: one basket for everyone, and a second where the score is near the cut-off."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Basket, Branch, Choice, Node
from cate_spark.selection.candidates import BasketScorer, candidate_baskets, require_candidate_count
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.losses import NOTHING, BasketLosses, check, estimate_plan

__all__ = ["PER_CLUSTER", "SAMPLE_ROWS", "Options", "check", "select"]

PER_CLUSTER = False
SAMPLE_ROWS = 0

_WIDTHS = 20  # tried for each pair of baskets, in equal shares of the records


@dataclass(frozen=True)
class BorderlineOptions:
    baskets: int = 128

    def __post_init__(self) -> None:
        require_candidate_count(self.baskets)


Options = BorderlineOptions


@dataclass(frozen=True)
class BorderlineRule:
    first: Basket
    second: Basket  # only what it adds to the first
    width: float  # either side of the cut-off, in log odds
    first_gain: float  # like a choice's: per unit of exposure, among the records that buy it
    second_gain: float
    gain: float
    spend: float

    def nodes(self, thresholds: Floats) -> list[Node]:
        start = Node((Branch((Choice(self.first, self.first_gain, 1 if self.second else None),)),))
        if not self.second:
            return [start]
        apart = np.diff(thresholds) > 2 * self.width  # ranges that overlap become one
        ranges = (
            thresholds[np.append(True, apart)] - self.width,
            thresholds[np.append(apart, True)] + self.width,
        )
        branches = Branch(), *(Branch((Choice(self.second, self.second_gain),)), Branch()) * len(ranges[0])
        near = Node(branches, "score", tuple(np.column_stack(ranges).ravel().tolist()))
        return [start, near] if self.first else [near]


def select(inputs: SelectorInput, prices: Prices, options: BorderlineOptions) -> Frontier:
    spec, out_of_fold, average = inputs.spec, inputs.out_of_fold, prices.budget.average
    assert out_of_fold is not None
    check(spec, out_of_fold.sample.classes)
    losses = BasketLosses(spec, out_of_fold)
    candidates = candidate_baskets(BasketScorer(out_of_fold), prices, options.baskets)
    price = losses.shadow_price(prices, candidates)
    rules = [
        rule
        for first in candidates
        for rule in _rules(first, candidates if spec.rounds > 1 or not first else [], losses, prices)
        if rule.gain > price * rule.spend and (average is None or rule.spend <= average)
    ]
    rules.sort(key=lambda rule: price * rule.spend - rule.gain)
    estimates = (estimate_plan(rule.nodes(losses.thresholds), losses) for rule in rules)
    best = next((estimate.plan for estimate in estimates if estimate.fits(average)), None)
    return Frontier((NOTHING, best) if best else (NOTHING,), losses.objective.unit)


def _rules(
    first: Basket, candidates: list[Basket], losses: BasketLosses, prices: Prices
) -> Iterator[BorderlineRule]:
    """This first basket alone, and followed by each larger candidate at each width."""
    shares, exposure_shares = losses.shares, losses.shares * losses.exposure
    saved = losses.smoothed(()) - losses.smoothed(first)
    first_gain, gain, cost = max(float(saved @ shares), 0), float(saved @ exposure_shares), prices.cost(first)
    yield BorderlineRule(first, (), 0, first_gain, 0, gain, cost)

    margins = np.abs(losses.routing_scores(first)[:, None] - losses.thresholds).min(axis=1)
    widths = np.unique(np.quantile(margins, np.arange(1, _WIDTHS) / _WIDTHS))
    rings = np.searchsorted(widths, margins)

    def within(values: np.ndarray) -> list[float]:
        return np.bincount(rings, values)[: len(widths)].cumsum().tolist()

    reached = within(shares)
    for larger in candidates:
        if set(first) < set(larger):
            second = tuple(product for product in larger if product not in first)
            saved, extra = (
                (losses.smoothed(first) - losses.smoothed(larger)),
                prices.cost(larger) - cost,
            )
            sums = zip(
                widths.tolist(),
                reached,
                within(saved * shares),
                within(saved * exposure_shares),
                strict=False,
            )
            for width, share, per_unit, more in sums:
                if per_unit > 0:
                    yield BorderlineRule(
                        first, second, width, first_gain, per_unit / share, gain + more, cost + extra * share
                    )

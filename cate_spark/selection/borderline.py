"""The analyst's rule: one basket for everyone, and a second where the score is near the cut-off."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cate_spark.core.policy import Basket, Branch, Choice, Node
from cate_spark.core.prices import Prices
from cate_spark.selection.evidence import Evidence, Frontier
from cate_spark.selection.waterfall.menu import draw_menu, require_menu_size
from cate_spark.selection.waterfall.rehearsal import NOTHING, rehearse
from cate_spark.selection.waterfall.stakes import Stakes, check

__all__ = ["PER_CLUSTER", "SAMPLE_ROWS", "Options", "check", "select"]

PER_CLUSTER = False
SAMPLE_ROWS = 0

_WIDTHS = 20  # tried for each pair of baskets, in equal shares of the records


@dataclass(frozen=True)
class Options:
    baskets: int = 128

    def __post_init__(self) -> None:
        require_menu_size(self.baskets)


@dataclass(frozen=True)
class Rule:
    first: Basket
    second: Basket  # only what it adds to the first
    width: float  # either side of the cut-off, in log odds
    first_gain: float  # like a choice's: per unit of exposure, among the records that buy it
    second_gain: float
    gain: float
    spend: float

    def nodes(self, pivot: float) -> list[Node]:
        start = Node((Branch((Choice(self.first, self.first_gain, 1 if self.second else None),)),))
        if not self.second:
            return [start]
        branches = Branch(), Branch((Choice(self.second, self.second_gain),)), Branch()
        near = Node(branches, "score", (pivot - self.width, pivot + self.width))
        return [start, near] if self.first else [near]


def select(evidence: Evidence, prices: Prices, options: Options) -> Frontier:
    spec, validation, average = evidence.spec, evidence.validation, prices.budget.average
    assert validation is not None
    check(spec, validation.sample.classes)
    stakes = Stakes(spec, validation)
    menu = draw_menu(validation, prices, options.baskets)
    price = stakes.price_of_money(prices, menu)
    rules = [
        rule
        for first in menu
        for rule in _rules(first, menu if spec.rounds > 1 or not first else [], stakes, prices)
        if rule.gain > price * rule.spend and (average is None or rule.spend <= average)
    ]
    rules.sort(key=lambda rule: price * rule.spend - rule.gain)
    rehearsals = (rehearse(rule.nodes(stakes.pivot), stakes, prices) for rule in rules)
    best = next((rehearsal.plan for rehearsal in rehearsals if rehearsal.fits(average)), None)
    return Frontier((NOTHING, best) if best else (NOTHING,), stakes.unit)


def _rules(first: Basket, menu: list[Basket], stakes: Stakes, prices: Prices) -> Iterator[Rule]:
    """This first basket alone, and followed by each larger one of the menu at each width."""
    shares, at_stake = stakes.shares, stakes.shares * stakes.exposure
    saved = (stakes.loss(()) - stakes.loss(first)) * stakes.scale
    first_gain, gain, cost = max(float(saved @ shares), 0), float(saved @ at_stake), prices.cost(first)
    yield Rule(first, (), 0, first_gain, 0, gain, cost)

    margins = np.abs(stakes.out_of_fold(first) - stakes.pivot)
    widths = np.unique(np.quantile(margins, np.arange(1, _WIDTHS) / _WIDTHS))
    rings = np.searchsorted(widths, margins)

    def within(values: np.ndarray) -> list[float]:
        return np.bincount(rings, values)[: len(widths)].cumsum().tolist()

    reached = within(shares)
    for larger in menu:
        if set(first) < set(larger):
            second = tuple(product for product in larger if product not in first)
            saved, extra = (
                (stakes.loss(first) - stakes.loss(larger)) * stakes.scale,
                prices.cost(larger) - cost,
            )
            sums = zip(
                widths.tolist(), reached, within(saved * shares), within(saved * at_stake), strict=False
            )
            for width, share, per_unit, more in sums:
                if per_unit > 0:
                    yield Rule(
                        first, second, width, first_gain, per_unit / share, gain + more, cost + extra * share
                    )

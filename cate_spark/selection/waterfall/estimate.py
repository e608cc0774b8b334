"""Plays a plan's first choices on the sample, to learn what it will gain and spend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.policy import Basket, Branch, Node, Plan
from cate_spark.selection.waterfall.stakes import Scores, Stakes
from cate_spark.spec.prices import Prices

NOTHING = Plan((Node((Branch(),)),), 0.0, 0.0)

_CAUTION = 2.0  # standard errors of the mean bill


@dataclass(frozen=True)
class PlanEstimate:
    plan: Plan
    ceiling: float  # what the mean bill of new records is unlikely to pass

    def fits(self, average: int | None) -> bool:
        return average is None or self.ceiling <= average


def estimate_plan(nodes: Sequence[Node], stakes: Stakes, prices: Prices) -> PlanEstimate:
    """The gain is measured out of fold, and the bill is the higher of two estimates.

    The live classifier has seen the sample, so is surer of it than of new records. The folds' classifiers
    have not, but their scores are not quite those that will do the routing.
    """
    blind, live = _Run(nodes, stakes, stakes.out_of_fold), _Run(nodes, stakes, stakes.live)
    gain = sum(stakes.saving(held, records) for held, records in blind.ends)
    estimates = [(*_mean_and_ceiling(run.bills(prices), stakes.shares), run) for run in (blind, live)]
    spend, ceiling, run = max(estimates, key=lambda estimate: estimate[0])
    return PlanEstimate(Plan(tuple(map(_with_shares, nodes, run.shares)), spend, gain), ceiling)


class _Run:
    """Where one classifier's scores take the sample."""

    def __init__(self, nodes: Sequence[Node], stakes: Stakes, scores: Scores) -> None:
        self._nodes, self._stakes, self._scores = nodes, stakes, scores
        self.shares = [np.zeros(len(node.branches)) for node in nodes]  # [node][branch]
        self.ends: list[tuple[Basket, Ints]] = []  # final baskets, each with its records
        self._visit(0, (), np.arange(len(stakes.shares)))

    def bills(self, prices: Prices) -> Floats:
        bills = np.zeros(len(self._stakes.shares))
        for held, records in self.ends:
            bills[records] = prices.cost(held)
        return bills

    def _visit(self, number: int, held: Basket, records: Ints) -> None:
        node = self._nodes[number]
        position = self._scores(held) if node.router == "score" else self._stakes.exposure
        taken = np.searchsorted(node.edges, position[records])
        self.shares[number] += np.bincount(taken, self._stakes.shares[records], len(node.branches))
        steps = [(b.choices[0].basket, b.choices[0].then) if b.choices else ((), None) for b in node.branches]
        for basket, then in dict.fromkeys(steps):
            movers = records[np.array([step == (basket, then) for step in steps])[taken]]
            if then is None:
                self.ends.append((held + basket, movers))
            else:
                self._visit(then, held + basket, movers)


def _mean_and_ceiling(bills: Floats, shares: Floats) -> tuple[float, float]:
    # Taken from the largest bill, so that one basket for everyone costs exactly its price.
    mean = bills.max() - float(((bills.max() - bills) * shares).sum())
    error = np.sqrt((((bills - mean) * shares) ** 2).sum())
    return float(mean), float(min(mean + _CAUTION * error, bills.max()))


def _with_shares(node: Node, shares: Floats) -> Node:
    branches = (replace(b, share=float(share)) for b, share in zip(node.branches, shares, strict=True))
    return replace(node, branches=tuple(branches))

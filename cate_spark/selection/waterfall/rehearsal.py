"""Plays a plan's first choices on the sample, to learn what it will gain and spend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.core.arrays import Floats, Ints
from cate_spark.core.policy import Basket, Branch, Node, Plan
from cate_spark.core.prices import Prices
from cate_spark.selection.waterfall.stakes import Scores, Stakes

NOTHING = Plan((Node((Branch(),)),), 0.0, 0.0)

_CAUTION = 2.0  # standard errors of the mean bill


@dataclass(frozen=True)
class Rehearsal:
    plan: Plan
    ceiling: float  # what the mean bill of new records is unlikely to pass

    def fits(self, average: int | None) -> bool:
        return average is None or self.ceiling <= average


def rehearse(nodes: Sequence[Node], stakes: Stakes, prices: Prices) -> Rehearsal:
    """The gain is measured out of fold, and the bill is the higher of two estimates.

    The live classifier has seen the sample, so is surer of it than of new records. The folds' classifiers
    have not, but their scores are not quite those that will do the routing.
    """
    gain, runs = 0.0, []
    for scores in (stakes.out_of_fold, stakes.live):
        bills, shares = np.zeros(len(stakes.shares)), [np.zeros(len(node.branches)) for node in nodes]
        for held, records in _ends(nodes, stakes, scores, shares, 0, (), np.arange(len(bills))):
            bills[records] = prices.cost(held)
            if not runs:
                gain += stakes.saving(held, records)
        runs.append((*_mean_and_ceiling(bills, stakes.shares), shares))
    spend, ceiling, shares = max(runs, key=lambda run: run[0])
    measured = map(_with_shares, nodes, shares)
    return Rehearsal(Plan(tuple(measured), spend, gain), ceiling)


def _ends(
    nodes: Sequence[Node],
    stakes: Stakes,
    scores: Scores,
    shares: list[Floats],
    number: int,
    held: Basket,
    records: Ints,
) -> Iterator[tuple[Basket, Ints]]:
    """Each final basket with its records, from this node on. Adds to the branches' `shares` on the way."""
    node = nodes[number]
    position = scores(held) if node.router == "score" else stakes.exposure
    taken = np.searchsorted(node.edges, position[records])
    shares[number] += np.bincount(taken, stakes.shares[records], len(node.branches))
    steps = [(b.choices[0].basket, b.choices[0].then) if b.choices else ((), None) for b in node.branches]
    for basket, then in dict.fromkeys(steps):
        movers = records[np.array([step == (basket, then) for step in steps])[taken]]
        after = tuple(sorted(held + basket))
        if then is None:
            yield after, movers
        else:
            yield from _ends(nodes, stakes, scores, shares, then, after, movers)


def _mean_and_ceiling(bills: Floats, shares: Floats) -> tuple[float, float]:
    # Taken from the largest bill, so that one basket for everyone costs exactly its price.
    mean = bills.max() - float(((bills.max() - bills) * shares).sum())
    error = np.sqrt((((bills - mean) * shares) ** 2).sum())
    return float(mean), float(min(mean + _CAUTION * error, bills.max()))


def _with_shares(node: Node, shares: Floats) -> Node:
    branches = (replace(b, share=float(share)) for b, share in zip(node.branches, shares, strict=True))
    return replace(node, branches=tuple(branches))

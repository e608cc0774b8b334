"""The hand rule as a waterfall: one basket of paid products for everyone, and a second for scores near a cut-off.

It has three choices where a full waterfall has hundreds, and its range is not blurred by smoothing, so it can do better
on a small table. A band is a narrow range of the score, and a ring is the bands at one distance from a cut-off.
"""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.selection.waterfall.induction import TIE, Induction, Moves, Solution


class HandRules:
    """The search for the best hand rule at any shadow price. The second basket may be empty, and so may the first."""

    def __init__(self, induction: Induction, rings: Ints, has_cutoffs: bool = True) -> None:
        """`rings` has each band's ring, numbered from the cut-off outwards. With no cut-off, no second is bought."""
        self._induction, self._rings, self._has_cutoffs = induction, rings, has_cutoffs
        problem = induction.problem
        bills = problem.costs[:, None] + (0 if problem.required_costs is None else problem.required_costs)
        self._losses, self._bills = (
            self._totals(each * induction.weights) for each in (problem.losses, bills)
        )

    def best(self, price: float) -> Solution:
        """Returns the rule with the least loss plus `price` times the bill. A tie goes to the one that buys least."""
        values = [losses + price * bills for losses, bills in zip(self._losses, self._bills, strict=True)]
        least = min(own.min() for own in values) + TIE
        first = next(basket for basket, own in enumerate(values) if own.min() <= least)
        option, ring = np.argwhere(values[first] <= least)[0]
        second, rounds = int(self._induction.options[first][option]), self._induction.problem.rounds

        # The band after the last holds the settled records, which stop.
        is_near, everyone = np.append(self._rings <= ring, False), np.append(self._rings >= 0, False)
        moves: Moves = {
            (held, left): np.full(len(is_near), held) for held in (first, second) for left in range(rounds)
        }
        moves[0, rounds] = np.where(everyone, first, 0)
        moves[first, rounds - bool(first)] = np.where(is_near, second, first)
        return Solution(self._induction, price, moves)

    def _totals(self, values: Floats) -> list[Floats]:
        """Returns each first basket's [second basket, widest ring] totals of these [basket, record] values."""
        problem, count, totals = self._induction.problem, self._rings.max() + 1, []
        for first, options in enumerate(self._induction.options):
            rings = np.append(self._rings, count)[problem.bands[first]]
            seconds = options if self._has_cutoffs and (problem.rounds > 1 or not first) else options[:1]
            sums = np.array([np.bincount(rings, values[second], count + 1) for second in seconds])
            totals.append(sums[0].sum() + (sums - sums[0])[:, :count].cumsum(axis=1))
        return totals

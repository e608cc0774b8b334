"""Keeps only the lines of the rules that earn their place, out of fold, on the records that reach them.

This is cost-complexity pruning. A line is a run of neighbouring bands with the same move, and each has a price.
"""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.selection.waterfall.induction import TIE, Moves, Solution

_LINE_BILL = 0.001  # a line must be worth this share of the dearest basket's price, over all records
_LINE_CASES = 0.3  # and the loss on this many cases of the rarer class, or chance could have made it
_NEXT_STEP_LINES = 2  # what a purchase usually adds, if another round can follow it
_ABSENT_WEIGHT = 1e-3  # of records that do not come this way; they only place the edges where nobody does


def pruned(solution: Solution, rarer_cases: int, strength: float = 1.0) -> Solution:
    """The `strength` multiplies the price of a line."""
    induction, problem = solution.induction, solution.induction.problem
    least_loss = float((problem.losses[-1] * induction.weights).sum())
    line_cost = strength * (_LINE_BILL * solution.price + _LINE_CASES * least_loss / max(rarer_cases, 1))
    moves: Moves = {}
    arrivals = {0: induction.weights}
    for rounds in range(problem.rounds, 0, -1):
        later: dict[int, Floats] = {}
        for held, weights in arrivals.items():
            options, bands, values = (
                induction.options[held],
                problem.bands[held],
                solution.values(held, rounds),
            )
            masses = (
                np.bincount(bands, weights + _ABSENT_WEIGHT * induction.weights, values.shape[1]) + 1e-100
            )
            lines = 1 + _NEXT_STEP_LINES * (rounds > 1) * (options != held)
            # The last band is that of the settled records, which stop.
            chosen = _best_runs((values * masses)[:, :-1], line_cost * lines)
            moves[held, rounds] = own = np.append(options[chosen], held)
            for move in set(own.tolist()) - {held}:
                later[move] = later.get(move, 0) + weights * (own[bands] == move)
        arrivals = later
    return Solution(induction, solution.price, moves)


def _best_runs(costs: Floats, run_costs: Floats) -> Ints:
    """[band]: the options with the least sum of [option, band] costs and of a cost for each run (Viterbi)."""
    costs = costs + np.linspace(0, TIE, len(costs))[:, None]  # of equals, the smallest basket
    totals, options = run_costs + costs[:, 0], np.arange(len(costs))
    came_from = []
    for band in costs.T[1:]:
        best = totals.argmin()
        switching = totals[best] + run_costs
        came_from.append(np.where(switching < totals, best, options))
        totals = np.minimum(totals, switching) + band
    chosen = [totals.argmin()]
    for previous in reversed(came_from):
        chosen.append(previous[chosen[-1]])
    return np.array(chosen[::-1])

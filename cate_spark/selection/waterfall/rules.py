"""The two steps that turn a solved waterfall (sequential buying) problem into rules: pruning, and building tree nodes.

A solution gives a move (the next basket of paid products) for each state: the basket held, the narrow band of the score
and the rounds of buying left. A line is a run of neighbouring bands with the same move: one rule that a user reads.
"""

from __future__ import annotations

from itertools import groupby
from typing import Literal

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.policy.policy import Basket, Branch, Choice, Node
from cate_spark.selection.greedy import useful_choices, without
from cate_spark.selection.waterfall.induction import TIE, Moves, Solution

Fallbacks = Literal["any", "no dearer", "none"]  # which baskets may stand in for one that cannot be ordered

_LINE_BILL = 0.001  # a line must be worth this share of the dearest basket's price, over all records
_LINE_CASES = 0.3  # and the loss on this many cases of the rarer class, or chance could have made it
_NEXT_STEP_LINES = 2  # the further lines that a purchase usually leads to, if another round can follow it
_ABSENT_WEIGHT = 1e-3  # of records that do not reach a state; they only decide the bands that nobody reaches
_MOST_FALLBACKS = 5
_GRADES = 4  # neighbouring bands that buy the same stay apart if their gains differ by a factor of two


def pruned(solution: Solution, rarer_cases: int, strength: float = 1.0) -> Solution:
    """Returns the solution with only the lines that repay a fixed cost, out of fold, on the records that reach them.

    This is cost-complexity pruning. The `strength` multiplies the cost of a line.
    """
    induction, problem = solution.induction, solution.problem
    least_loss = float((problem.losses[-1] * induction.weights).sum())
    line_cost = strength * (_LINE_BILL * solution.price + _LINE_CASES * least_loss / max(rarer_cases, 1))
    moves: Moves = {}
    arrivals = {0: induction.weights}
    for rounds in range(problem.rounds, 0, -1):
        later: dict[int, Floats] = {}
        for held, weights in arrivals.items():
            options, bands = induction.options[held], problem.bands[held]
            values, absent = solution.values(held, rounds), _ABSENT_WEIGHT * induction.weights
            masses = np.bincount(bands, weights + absent, values.shape[1]) + 1e-100
            lines = 1 + _NEXT_STEP_LINES * (rounds > 1) * (options != held)
            # The last band holds the settled records, whose decision no data can change. They stop.
            chosen = _best_runs((values * masses)[:, :-1], line_cost * lines)
            moves[held, rounds] = own = np.append(options[chosen], held)
            for move in set(own.tolist()) - {held}:
                later[move] = later.get(move, 0) + weights * (own[bands] == move)
        arrivals = later
    return Solution(induction, solution.price, moves)


def _best_runs(costs: Floats, run_costs: Floats) -> Ints:
    """Returns each band's option, for the least sum of the [option, band] costs and a cost for each run (Viterbi)."""
    costs = costs + np.linspace(0, TIE, len(costs))[:, None]  # a tie goes to the smallest basket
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


class NodeBuilder:
    """The builder of one tree of purchase rules. It makes only reachable nodes, parents before children."""

    def __init__(self, edges: Floats, scale: float, fallbacks: Fallbacks) -> None:
        self._edges, self._scale, self._allowed_fallbacks = edges, scale, fallbacks
        self._nodes: list[Node] = []
        self._numbers: dict[object, int] = {}

    def build(self, tier_edges: Floats, solutions: list[Solution]) -> list[Node]:
        """Returns the nodes for one solution per exposure (money at stake) tier. The root splits if they differ."""
        self._nodes.append(Node((Branch(),)))
        rounds = solutions[0].problem.rounds
        if len({_behaviour(solution, 0, rounds) for solution in solutions}) == 1:
            self._nodes[0] = self._node(solutions[len(solutions) // 2], 0, rounds)
        else:
            roots = [self._add(solution, 0, rounds) for solution in solutions]
            branches = (Branch(() if root is None else (Choice((), 0.0, root),)) for root in roots)
            self._nodes[0] = Node(tuple(branches), "exposure", tuple(tier_edges.tolist()))
        return self._nodes

    def _add(self, solution: Solution, held: int, rounds: int) -> int | None:
        """Returns the number of a state's node, which is added if it is new, or None if every band stops there."""
        if not rounds or (solution.moves(held, rounds) == held).all():
            return None
        if (state := _behaviour(solution, held, rounds)) not in self._numbers:
            self._numbers[state] = number = len(self._nodes)
            self._nodes.append(Node(()))
            self._nodes[number] = self._node(solution, held, rounds)
        return self._numbers[state]

    def _node(self, solution: Solution, held: int, rounds: int) -> Node:
        """Returns a state's node. It has a branch for each line, split further where the gains differ widely."""
        induction, moves = solution.induction, solution.moves(held, rounds)
        gains, bills = _gains_and_bills(solution, held, rounds)
        grades = np.log2(np.maximum(gains / max(gains.max(), 1e-300), 2.0**-_GRADES)).round()
        masses = np.bincount(induction.problem.bands[held], induction.weights, len(moves)) + 1e-300

        def mix_of(bands: list[int]) -> Floats:
            mix = np.zeros(len(moves))
            mix[bands] = masses[bands] / masses[bands].sum()
            return mix

        branches, starts = [], []
        for move, run in groupby(range(len(self._edges) + 1), moves.__getitem__):
            line = list(run)
            if move == held:
                branches.append(Branch())
                starts.append(line[0])
                continue
            basket, then = _added_products(solution, held, move), self._add(solution, move, rounds - 1)
            fallbacks = self._fallbacks(solution, held, mix_of(line), basket, float(bills @ mix_of(line)))
            for bands in (list(part) for _, part in groupby(line, grades.__getitem__)):
                first = Choice(basket, float(gains @ mix_of(bands)) * self._scale, then)
                branches.append(Branch(useful_choices([first, *fallbacks])))
                starts.append(bands[0])
        edges = tuple(float(self._edges[start - 1]) for start in starts[1:])
        has_settled = (induction.problem.bands[held] > len(self._edges)).any()  # which only the score shows
        return Node(tuple(branches), "score" if edges or has_settled else "everyone", edges)

    def _fallbacks(
        self, solution: Solution, held: int, mix: Floats, first: Basket, bill: float
    ) -> list[Choice]:
        """Returns the best substitutes for `first` if one product is unavailable, then if two are, and so on."""
        if self._allowed_fallbacks == "none":
            return []
        induction, options = solution.induction, solution.induction.options[held]
        values, losses = solution.final_values(held) @ mix, induction.final_losses(held) @ mix
        affordable = (induction.problem.costs[options] <= bill + 1e-9) | (self._allowed_fallbacks == "any")
        ranked = [
            Choice(
                _added_products(solution, held, options[option]),
                float(losses[0] - losses[option]) * self._scale,
            )
            for option in np.argsort(values, kind="stable")
            if values[option] < values[0] and affordable[option]
        ]
        needed: set[Choice] = set()
        outages = [{product} for product in first]
        for outage in outages:
            spare = next((choice for choice in ranked if outage.isdisjoint(choice.basket)), None)
            if spare and spare not in needed and len(needed) < max(_MOST_FALLBACKS, len(first)):
                needed.add(spare)
                outages += [outage | {product} for product in spare.basket]
        return [choice for choice in ranked if choice in needed]


def _behaviour(solution: Solution, held: int, rounds: int) -> object:
    """Returns a key that is equal for two states with the same moves, now and later. Those share a node."""
    moves = tuple(solution.moves(held, rounds).tolist()) if rounds else ()
    later = tuple(_behaviour(solution, move, rounds - 1) for move in sorted({*moves} - {held}))
    return held, rounds, moves, later


def _gains_and_bills(solution: Solution, held: int, rounds: int) -> tuple[Floats, Floats]:
    """Returns, for each band, the gain that is due to the next purchase, and the whole bill in the end.

    A purchase that mainly shows where to buy more earns its share, by cost, of all that follows from it.
    """
    induction, moves = solution.induction, solution.moves(held, rounds)
    costs, alone = induction.problem.costs, induction.final_losses(held)
    gains, bills = np.zeros(len(moves)), np.zeros(len(moves))
    for move in set(moves.tolist()) - {held}:
        weighted = [each * induction.weights for each in solution.outcomes(move, rounds - 1)]
        loss, bill = induction.means(held, weighted)
        share = (costs[move] - costs[held]) / np.maximum(bill - costs[held], 1e-12)
        at_once = alone[0] - alone[np.searchsorted(induction.options[held], move)]
        here = moves == move
        gains[here], bills[here] = np.maximum(at_once, share * (alone[0] - loss))[here], bill[here]
    return gains.clip(0), bills


def _added_products(solution: Solution, held: int, move: int) -> Basket:
    candidates = solution.problem.candidates
    return without(candidates[move], *candidates[held])

"""A solution of the induction, written as the nodes of a plan."""

from __future__ import annotations

from itertools import groupby
from typing import Literal

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.policy import Basket, Branch, Choice, Node
from cate_spark.selection.greedy import useful_choices
from cate_spark.selection.waterfall.induction import Solution

Fallbacks = Literal["any", "no dearer", "none"]  # beside the choice that they replace

_MOST_FALLBACKS = 5
_GRADES = 4  # neighbouring bands that buy the same stay apart if their gains differ by a factor of two


class Rules:
    """Collects the nodes that can be reached, parents before children."""

    def __init__(self, edges: Floats, scale: float, fallbacks: Fallbacks) -> None:
        self._edges, self._scale, self._allowed_fallbacks = edges, scale, fallbacks
        self.nodes: list[Node] = []
        self._numbers: dict[tuple[Solution, int, int], int] = {}

    def add_tiers(self, edges: Floats, solutions: list[Solution]) -> None:
        """The root: straight to the only solution, or to each tier of exposure's own."""
        self.nodes.append(Node((Branch(),)))
        rounds = solutions[0].induction.problem.rounds
        if len(solutions) == 1:
            self.nodes[0] = self._node(solutions[0], 0, rounds)
            return
        roots = [self._add(solution, 0, rounds) for solution in solutions]
        branches = (Branch(() if root is None else (Choice((), 0.0, root),)) for root in roots)
        self.nodes[0] = Node(tuple(branches), "exposure", tuple(edges.tolist()))

    def _add(self, solution: Solution, held: int, rounds: int) -> int | None:
        if not rounds or (solution.moves(held, rounds) == held).all():
            return None
        if (state := (solution, held, rounds)) not in self._numbers:
            self._numbers[state] = number = len(self.nodes)
            self.nodes.append(Node(()))
            self.nodes[number] = self._node(*state)
        return self._numbers[state]

    def _node(self, solution: Solution, held: int, rounds: int) -> Node:
        induction, moves = solution.induction, solution.moves(held, rounds)
        gains, bills = _attributed(solution, held, rounds)
        grades = np.log2(np.maximum(gains / max(gains.max(), 1e-300), 2.0**-_GRADES)).round()
        masses = np.bincount(induction.problem.bands[held], induction.weights, len(moves)) + 1e-300

        branches, starts = [], []
        for (move, _), run in groupby(range(len(self._edges) + 1), lambda band: (moves[band], grades[band])):
            bands = list(run)
            mix = np.zeros(len(moves))
            mix[bands] = masses[bands] / masses[bands].sum()
            choices = []
            if move != held:
                then = self._add(solution, move, rounds - 1)
                choices.append(Choice(_new(solution, held, move), float(gains @ mix) * self._scale, then))
                choices += self._fallbacks(solution, held, mix, choices[0].basket, float(bills @ mix))
            branches.append(Branch(useful_choices(choices)))
            starts.append(bands[0])
        edges = tuple(float(self._edges[start - 1]) for start in starts[1:])
        has_settled = (induction.problem.bands[held] > len(self._edges)).any()  # which only the score shows
        return Node(tuple(branches), "score" if edges or has_settled else "everyone", edges)

    def _fallbacks(
        self, solution: Solution, held: int, mix: Floats, first: Basket, bill: float
    ) -> list[Choice]:
        """The best last purchase without each product of the first choice, then without two, and so on."""
        if self._allowed_fallbacks == "none":
            return []
        induction, options = solution.induction, solution.induction.options[held]
        values, losses = solution.final_values(held) @ mix, induction.last_round(held) @ mix
        affordable = (induction.problem.costs[options] <= bill + 1e-9) | (self._allowed_fallbacks == "any")
        ranked = [
            Choice(_new(solution, held, options[option]), float(losses[0] - losses[option]) * self._scale)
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


def _attributed(solution: Solution, held: int, rounds: int) -> tuple[Floats, Floats]:
    """[band]: the gain that is due to the next purchase, and the whole bill in the end.

    A purchase that mainly shows where to buy more earns its share, by cost, of all that follows from it.
    """
    induction, moves = solution.induction, solution.moves(held, rounds)
    costs, alone = induction.problem.costs, induction.last_round(held)
    gains, bills = np.zeros(len(moves)), np.zeros(len(moves))
    for move in set(moves.tolist()) - {held}:
        loss, bill = induction.means(
            held, [x * induction.weights for x in solution.outcomes(move, rounds - 1)]
        )
        share = (costs[move] - costs[held]) / np.maximum(bill - costs[held], 1e-12)
        at_once = alone[0] - alone[np.searchsorted(induction.options[held], move)]
        here = moves == move
        gains[here], bills[here] = np.maximum(at_once, share * (alone[0] - loss))[here], bill[here]
    return gains.clip(0), bills


def _new(solution: Solution, held: int, move: int) -> Basket:
    candidates = solution.induction.problem.candidates
    return tuple(product for product in candidates[move] if product not in candidates[held])

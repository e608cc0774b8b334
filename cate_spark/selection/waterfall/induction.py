"""The backward induction that finds what a waterfall (sequential buying) should buy next, and its conversion to rules.

A basket is a set of paid products. A state is the basket that a record holds (has bought), the band (narrow range) that
its score is in, and the rounds of buying left. The state's options are the baskets that contain the held one. Its move
is the option with the lowest value, where value = final loss + shadow price (loss per unit of money) * final bill.
A `Solution` gives a move for each state. A line is a run of neighbouring bands with the same move, and is one rule for
the user to read. `pruned` drops the lines that gain too little, and `NodeBuilder` turns the rest into tree nodes.
A basket may have segments in place of score bands. They are the leaves of a tree, and a line is then a subtree.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Literal

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.policy.policy import Basket, Branch, Choice, Node
from cate_spark.policy.segments import Segments
from cate_spark.selection.candidates import useful_choices, without

Moves = dict[tuple[int, int], Ints]  # the next basket for each band, by the basket held and the rounds left
Fallbacks = Literal["any", "no dearer", "none"]  # which baskets may stand in for one that cannot be ordered

TIE = 1e-12  # values that are closer than this count as equal
_LINE_BILL = 0.001  # a line's gain, averaged over all records, must repay this share of the top basket price
_LINE_CASES = 0.3  # plus the loss on this many cases of the rarer class, or the gain could be chance
_NEXT_STEP_LINES = 2  # the further lines that a purchase usually leads to, if another round can follow it
_ABSENT_WEIGHT = 1e-3  # weight of records that miss a state, so they decide only the bands that none reaches
_MOST_FALLBACKS = 5
_GRADES = 4  # neighbouring bands that buy the same stay apart if their gains differ by a factor of two


@dataclass(frozen=True, eq=False)
class InductionProblem:
    """The sample's losses and score bands with each candidate basket. Baskets are numbered from the empty one up."""

    candidates: Sequence[Basket]
    costs: Floats  # [basket]
    losses: Floats  # [basket, record], if the record is decided on that basket
    bands: Ints  # [basket, record]: the band of the record's score, given that basket's data
    blending: Floats  # [band, band]: how much one band's records count towards another's mean
    rounds: int
    required_costs: Floats | None = None  # [basket, record]: mandatory extra spend on stopping there
    unfinished: Floats | None = None  # [basket, band]: infinite where a record may not stop, and otherwise 0
    # Whether the last round may buy only the largest basket, which a record may have to complete wherever it stops.
    reserves_last_round: bool = False
    segments: Mapping[Basket, Segments] = field(default_factory=dict)  # their leaves replace score bands

    def segments_of(self, held: int) -> Segments | None:
        """Returns the tree that routes records with this basket, or None if their score does."""
        return self.segments.get(self.candidates[held])


class Induction:
    """A cache of mean losses and bills by band, for records with these weights. They hold at any shadow price."""

    def __init__(self, problem: InductionProblem, weights: Floats) -> None:
        self.problem, self.weights = problem, weights
        sets = [set(basket) for basket in problem.candidates]
        # A basket's first option is the basket itself, which means buying nothing more.
        self.options = [np.flatnonzero([held <= other for other in sets]) for held in sets]
        self._final_losses: dict[int, Floats] = {}
        self._final_costs: dict[int, Floats] = {}
        self._blended_weights: dict[int, Floats] = {}

    def means(self, held: int, values: Sequence[Floats]) -> Floats:
        """Returns each already weighted per-record array's mean by score band under basket `held`, as [array, band]."""
        if held not in self._blended_weights:
            self._blended_weights[held] = self._sums(held, [self.weights]).clip(np.finfo(float).tiny)
        return self._sums(held, values) / self._blended_weights[held]

    def final_losses(self, held: int) -> Floats:
        """Returns the mean loss of each [option, band], if nothing is bought afterwards."""
        if held not in self._final_losses:
            losses = [self.problem.losses[option] * self.weights for option in self.options[held]]
            self._final_losses[held] = self.means(held, losses)
        return self._final_losses[held]

    def final_costs(self, held: int) -> Floats:
        """Returns the mean whole bill of each [option, band], if nothing is bought afterwards."""
        if held not in self._final_costs:
            problem, options = self.problem, self.options[held]
            self._final_costs[held] = problem.costs[options, None]
            if problem.required_costs is not None:
                required = [problem.required_costs[option] * self.weights for option in options]
                self._final_costs[held] = problem.costs[options, None] + self.means(held, required)
        return self._final_costs[held]

    def _sums(self, held: int, values: Sequence[Floats]) -> Floats:
        """Returns each per-record array's sum by score band under basket `held`, smoothed, as [array, band]."""
        bands, blending = self.problem.bands[held].astype(np.intp), self.problem.blending
        sums: Floats = np.array([np.bincount(bands, value, len(blending)) for value in values])
        return sums if self.problem.segments_of(held) else np.einsum("vb,bc->vc", sums, blending)


class Solution:
    """The best moves at one shadow price, each worked out when first needed. Any `moves` passed in override them."""

    def __init__(self, induction: Induction, price: float, moves: Moves | None = None) -> None:
        self.induction, self.problem, self.price = induction, induction.problem, price
        self.chosen, self._moves = moves or {}, dict(moves or {})
        self._move_values: dict[tuple[int, int], Floats] = {}
        self._values: dict[tuple[int, int], Floats] = {}

    def moves(self, held: int, rounds: int) -> Ints:
        """Returns the basket that each band should hold next, which is `held` itself where it is best to stop."""
        if (held, rounds) not in self._moves:
            values = self.values(held, rounds)
            # A tie goes to the first option, which is the smallest basket.
            best = (values <= values.min(axis=0) + TIE).argmax(axis=0)
            self._moves[held, rounds] = self.induction.options[held][best]
        return self._moves[held, rounds]

    def values(self, held: int, rounds: int) -> Floats:
        """Returns the value of each [option, band], if the best moves follow it."""
        if (held, rounds) not in self._move_values:
            values, later = self.final_values(held), self.induction.options[held][1:]
            if rounds > 1 and len(later):
                values[1:] = self.induction.means(held, [self._value(option, rounds - 1) for option in later])
            elif self.problem.reserves_last_round:
                values[1:-1] = np.inf
            self._move_values[held, rounds] = values
        return self._move_values[held, rounds]

    def final_values(self, held: int) -> Floats:
        """Returns the value of each [option, band], if nothing is bought afterwards."""
        induction = self.induction
        values = induction.final_losses(held) + self.price * induction.final_costs(held)
        if (unfinished := self.problem.unfinished) is not None:
            values += unfinished[induction.options[held]]
        return values

    def ends(self, held: int, rounds: int, records: Ints | slice = slice(None)) -> Ints:
        """Returns the basket on which each of these records is decided in the end."""
        bands = self.problem.bands[held][records]
        if not rounds:
            return np.full(len(bands), held)
        moves = self.moves(held, rounds)
        ends = moves.take(bands)
        if rounds > 1:
            numbers, firsts = np.arange(self.problem.losses.shape[1])[records], ends.copy()
            for move in set(moves.tolist()) - {held}:
                movers = np.flatnonzero(firsts == move)
                ends[movers] = self.ends(move, rounds - 1, numbers[movers])
        return ends

    def outcomes(self, held: int, rounds: int) -> tuple[Floats, Floats]:
        """Returns each record's loss and whole bill in the end."""
        problem, ends = self.problem, self.ends(held, rounds)
        cells, bills = ends * len(ends) + np.arange(len(ends)), problem.costs[ends]
        if problem.required_costs is not None:
            bills += problem.required_costs.take(cells)
        return self.problem.losses.take(cells), bills

    def _value(self, held: int, rounds: int) -> Floats:
        """Returns each record's weighted value from this state on."""
        if (held, rounds) not in self._values:
            loss, bill = self.outcomes(held, rounds)
            self._values[held, rounds] = (loss + self.price * bill) * self.induction.weights
        return self._values[held, rounds]


def pruned(solution: Solution, rarer_cases: int, strength: float = 1.0) -> Solution:
    """Returns the solution with only the lines whose out-of-fold gain, on the records they cover, repays a fixed cost.

    This is cost-complexity pruning. `strength` multiplies that cost, and `rarer_cases` is the size of the rarer class.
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
            costs = (values * masses)[:, :-1] + np.linspace(0, TIE, len(values))[:, None]  # ties buy least
            if segments := problem.segments_of(held):
                chosen = np.zeros(costs.shape[1], np.intp)
                chosen[: segments.leaves] = _best_subtrees(segments, costs, line_cost * lines)[1]
            else:
                chosen = _best_runs(costs, line_cost * lines)
            moves[held, rounds] = own = np.append(options[chosen], held)
            for move in set(own.tolist()) - {held}:
                later[move] = later.get(move, 0) + weights * (own[bands] == move)
        arrivals = later
    return Solution(induction, solution.price, moves)


def between(dearer: Solution, cheaper: Solution, is_near: Flags) -> Solution:
    """Returns the solution that moves as `dearer` does in the bands that `is_near` marks, and elsewhere as `cheaper`.

    Segments have no order of nearness, so the same share of each tree's leaves is taken, from the left.
    """
    moves: Moves = {}
    for (held, rounds), own in (dearer.chosen | cheaper.chosen).items():
        taken = is_near
        if segments := dearer.problem.segments_of(held):
            taken = np.arange(len(own)) < is_near.mean() * segments.leaves
        dear, cheap = (each.chosen.get((held, rounds), own) for each in (dearer, cheaper))
        moves[held, rounds] = np.where(taken, dear, cheap)
    return Solution(dearer.induction, dearer.price, moves)


def _best_runs(costs: Floats, run_costs: Floats) -> Ints:
    """Returns each band's option, minimising the [option, band] `costs` plus `run_costs` per line (by Viterbi)."""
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


def _best_subtrees(tree: Segments, costs: Floats, line_costs: Floats) -> tuple[float, list[int]]:
    """Returns the least sum of [option, leaf] `costs` and of `line_costs` per line, and each leaf's option in it."""
    as_one = costs[:, : tree.leaves].sum(axis=1) + line_costs
    best = float(as_one.min()), [int(as_one.argmin())] * tree.leaves
    if not tree.children:
        return best
    left, of_left = _best_subtrees(tree.children[0], costs, line_costs)
    right, of_right = _best_subtrees(tree.children[1], costs[:, tree.children[0].leaves :], line_costs)
    return (left + right, of_left + of_right) if left + right < best[0] else best


class NodeBuilder:
    """The builder of one tree of purchase rules. It makes only reachable nodes, parents before children."""

    def __init__(self, edges: Floats, scale: float, fallbacks: Fallbacks) -> None:
        self._edges, self._scale, self._allowed_fallbacks = edges, scale, fallbacks
        self._nodes: list[Node] = []
        self._numbers: dict[object, int] = {}

    def build(self, tier_edges: Floats, solutions: list[Solution]) -> list[Node]:
        """Returns the nodes for one solution per tier of exposure (money at stake). The root splits if tiers differ."""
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

        def branches_of(line: list[int], parts: list[list[int]]) -> list[Branch]:
            """Returns a branch for each part of a line."""
            if (move := moves[line[0]]) == held:
                return [Branch()] * len(parts)
            basket, then = _products_added_by(solution, held, move), self._add(solution, move, rounds - 1)
            fallbacks = self._fallbacks(solution, held, mix_of(line), basket, float(bills @ mix_of(line)))
            firsts = (Choice(basket, float(gains @ mix_of(bands)) * self._scale, then) for bands in parts)
            return [Branch(useful_choices([first, *fallbacks])) for first in firsts]

        if segments := induction.problem.segments_of(held):
            segments, parts = segments.merged(lambda leaf: (moves[leaf], grades[leaf]))
            lines = [list(run) for _, run in groupby(parts, lambda bands: moves[bands[0]])]
        else:
            runs = groupby(range(len(self._edges) + 1), moves.__getitem__)
            lines = [[list(part) for _, part in groupby(run, grades.__getitem__)] for _, run in runs]
        branches = tuple(branch for parts in lines for branch in branches_of(list(chain(*parts)), parts))
        if segments and segments.children:
            return Node(branches, "segment", segments=segments)
        edges = tuple(float(self._edges[bands[0] - 1]) for bands in list(chain(*lines))[1:])
        has_settled = (induction.problem.bands[held] > len(self._edges)).any()  # told by their score alone
        return Node(branches, "score" if edges or has_settled else "everyone", edges)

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
                _products_added_by(solution, held, options[option]),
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

    A purchase that mainly shows what to buy next is credited with a share of the total gain, in proportion to its cost.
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


def _products_added_by(solution: Solution, held: int, move: int) -> Basket:
    candidates = solution.problem.candidates
    return without(candidates[move], *candidates[held])

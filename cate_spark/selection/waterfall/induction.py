"""Backward induction. A state is a basket in hand, the band of its score and the rounds that are left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.policy.policy import Basket

Moves = dict[tuple[int, int], Ints]  # by the basket in hand and the rounds left

TIE = 1e-12


@dataclass(frozen=True, eq=False)
class Problem:
    """Baskets are known by their place among the candidates, which run from the empty one to the largest."""

    candidates: Sequence[Basket]
    costs: Floats  # [basket]
    losses: Floats  # [basket, record], if the record is decided on that basket
    bands: Ints  # [basket, record], of its score with that basket
    blending: Floats  # [band, band]
    rounds: int
    required_costs: Floats | None = (
        None  # [basket, record]: what `required_for` adds if the record stops there
    )
    unfinished: Floats | None = None  # [basket, band]: infinite where a record may not stop, and otherwise 0
    # Whether the last round is kept for the largest basket, which a record may need wherever it stops.
    reserves_last_round: bool = False


class Induction:
    """Finds the moves with the least loss plus `price` times the bill, for records with these weights."""

    def __init__(self, problem: Problem, weights: Floats) -> None:
        self.problem, self.weights = problem, weights
        sets = [set(basket) for basket in problem.candidates]
        # Each basket's options begin with itself, which is to stop.
        self.options = [np.flatnonzero([held <= other for other in sets]) for held in sets]
        self._last_round: dict[int, Floats] = {}
        self._last_costs: dict[int, Floats] = {}
        self._blended_weights: dict[int, Floats] = {}

    def means(self, held: int, values: Sequence[Floats]) -> Floats:
        """[value, band] of the score with basket `held`, from weighted [value][record]."""
        if held not in self._blended_weights:
            self._blended_weights[held] = self._sums(held, [self.weights]).clip(np.finfo(float).tiny)
        return self._sums(held, values) / self._blended_weights[held]

    def last_round(self, held: int) -> Floats:
        """[option, band]: the loss if nothing is bought afterwards. It holds at any price."""
        if held not in self._last_round:
            losses = [self.problem.losses[option] * self.weights for option in self.options[held]]
            self._last_round[held] = self.means(held, losses)
        return self._last_round[held]

    def last_costs(self, held: int) -> Floats:
        """[option, band]: likewise, the whole bill."""
        if held not in self._last_costs:
            problem, options = self.problem, self.options[held]
            self._last_costs[held] = problem.costs[options, None]
            if problem.required_costs is not None:
                required = [problem.required_costs[option] * self.weights for option in options]
                self._last_costs[held] = problem.costs[options, None] + self.means(held, required)
        return self._last_costs[held]

    def solve(self, price: float) -> Solution:
        return Solution(self, price)

    def _sums(self, held: int, values: Sequence[Floats]) -> Floats:
        bands, blending = self.problem.bands[held].astype(np.intp), self.problem.blending
        sums = np.array([np.bincount(bands, value, len(blending)) for value in values])
        return np.einsum("vb,bc->vc", sums, blending)


class Solution:
    """The best moves at one shadow price, each worked out when it is first needed."""

    def __init__(self, induction: Induction, price: float, moves: Moves | None = None) -> None:
        """Any `moves` that are given stand."""
        self.induction, self.price = induction, price
        self._losses = induction.problem.losses
        self._moves = moves or {}
        self._move_values: dict[tuple[int, int], Floats] = {}
        self._values: dict[tuple[int, int], Floats] = {}

    def moves(self, held: int, rounds: int) -> Ints:
        """[band]: the basket to hold next, which is `held` itself where it is best to stop."""
        if (held, rounds) not in self._moves:
            values = self.values(held, rounds)
            # Of equals, the first is the smallest basket.
            best = (values <= values.min(axis=0) + TIE).argmax(axis=0)
            self._moves[held, rounds] = self.induction.options[held][best]
        return self._moves[held, rounds]

    def values(self, held: int, rounds: int) -> Floats:
        """[option, band]: the loss plus the priced bill in the end, if the best moves follow this one."""
        if (held, rounds) not in self._move_values:
            values, later = self.final_values(held), self.induction.options[held][1:]
            if rounds > 1 and len(later):
                values[1:] = self.induction.means(held, [self._value(option, rounds - 1) for option in later])
            elif self.induction.problem.reserves_last_round:
                values[1:-1] = np.inf
            self._move_values[held, rounds] = values
        return self._move_values[held, rounds]

    def final_values(self, held: int) -> Floats:
        """[option, band], if nothing is bought afterwards."""
        induction = self.induction
        values = induction.last_round(held) + self.price * induction.last_costs(held)
        if (unfinished := induction.problem.unfinished) is not None:
            values += unfinished[induction.options[held]]
        return values

    def ends(self, held: int, rounds: int, records: Ints | slice = slice(None)) -> Ints:
        """The basket on which each of these records is decided in the end."""
        bands = self.induction.problem.bands[held][records]
        if not rounds:
            return np.full(len(bands), held)
        moves = self.moves(held, rounds)
        ends = moves.take(bands)
        if rounds > 1:
            numbers, firsts = np.arange(self._losses.shape[1])[records], ends.copy()
            for move in set(moves.tolist()) - {held}:
                movers = np.flatnonzero(firsts == move)
                ends[movers] = self.ends(move, rounds - 1, numbers[movers])
        return ends

    def outcomes(self, held: int, rounds: int) -> tuple[Floats, Floats]:
        """Each record's loss and whole bill in the end."""
        problem, ends = self.induction.problem, self.ends(held, rounds)
        cells, bills = ends * len(ends) + np.arange(len(ends)), problem.costs[ends]
        if problem.required_costs is not None:
            bills += problem.required_costs.take(cells)
        return self._losses.take(cells), bills

    def _value(self, held: int, rounds: int) -> Floats:
        if (held, rounds) not in self._values:
            loss, bill = self.outcomes(held, rounds)
            self._values[held, rounds] = (loss + self.price * bill) * self.induction.weights
        return self._values[held, rounds]

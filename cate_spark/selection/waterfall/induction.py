"""The backward induction that finds what the waterfall should buy next, in every state of a record.

A state is the basket of paid products that the record holds, the band (a narrow range) of its score, and the rounds
of buying that are left. Its options are the candidate baskets that contain the one held. A move is the best option:
the one with the least value, which is the final loss plus a shadow price (loss per unit of money) times the final bill.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.policy.policy import Basket

Moves = dict[tuple[int, int], Ints]  # the next basket for each band, by the basket held and the rounds left

TIE = 1e-12  # values that are closer than this count as equal


@dataclass(frozen=True, eq=False)
class InductionProblem:
    """The sample's losses and score bands with each candidate basket. Baskets are numbered from the empty one up."""

    candidates: Sequence[Basket]
    costs: Floats  # [basket]
    losses: Floats  # [basket, record], if the record is decided on that basket
    bands: Ints  # [basket, record], of its score with that basket
    blending: Floats  # [band, band]: how much one band's records count towards another's mean
    rounds: int
    required_costs: Floats | None = None  # [basket, record]: mandatory extra spend if it stops there
    unfinished: Floats | None = None  # [basket, band]: infinite where a record may not stop, and otherwise 0
    # Whether the last round is kept for the largest basket, which a record may need wherever it stops.
    reserves_last_round: bool = False


class Induction:
    """A cache of mean losses and bills by band, for records with these weights. They hold at any shadow price."""

    def __init__(self, problem: InductionProblem, weights: Floats) -> None:
        self.problem, self.weights = problem, weights
        sets = [set(basket) for basket in problem.candidates]
        # Each basket's options begin with itself, which is to stop.
        self.options = [np.flatnonzero([held <= other for other in sets]) for held in sets]
        self._final_losses: dict[int, Floats] = {}
        self._final_costs: dict[int, Floats] = {}
        self._blended_weights: dict[int, Floats] = {}

    def means(self, held: int, values: Sequence[Floats]) -> Floats:
        """Returns the [array, band] means of per-record arrays that are already weighted, banded by basket `held`."""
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
        bands, blending = self.problem.bands[held].astype(np.intp), self.problem.blending
        sums = np.array([np.bincount(bands, value, len(blending)) for value in values])
        return np.einsum("vb,bc->vc", sums, blending)


class Solution:
    """The best moves at one shadow price, each worked out when first needed. Any `moves` passed in override them."""

    def __init__(self, induction: Induction, price: float, moves: Moves | None = None) -> None:
        self.induction, self.problem, self.price = induction, induction.problem, price
        self._moves = moves or {}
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

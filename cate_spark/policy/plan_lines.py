"""What each record wants and does not hold, as the rows of its plan."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags, Ints, run_starts
from cate_spark.policy import FlatPolicy
from cate_spark.policy.record_state import OPEN, PENDING, RETRY, RecordState
from cate_spark.policy.routing import Route
from cate_spark.spec.quotes import NO_FEE

# The order of a record's lines: required products, explored ones, its basket by rank, then whatever else it waits for.
_REQUIRED, _EXPLORING, LAST = -2, -1, np.iinfo(np.int16).max

BASES = ("policy", "explore", "required")  # why a product is wanted; a cap serves the last first
POLICY, EXPLORE, REQUIRED = range(3)


@dataclass(frozen=True, eq=False)
class PlanLines:
    """One per record and product that is wanted but not held, ordered by record and rank."""

    record: Ints
    product: Ints
    rank: Ints
    standing: Ints
    basis: Ints
    cost: Ints

    @property
    def is_order(self) -> Flags:
        return (self.standing == OPEN) | (self.standing == RETRY)


def wanted_places(policy: FlatPolicy, taken: Route) -> Ints:
    """[product, record]: the place of each product that the policy wants next, from 1, and 0 for the others."""
    places = taken.passed_over * np.int16(LAST)
    ranks = policy.ranks.take(taken.halted_at, axis=1)
    places[policy.products] = np.where(ranks > 0, ranks, places[policy.products])
    return places


def plan_lines(state: RecordState, places: Ints) -> PlanLines:
    place = np.where((places == 0) & (state.standing == PENDING), np.int16(LAST), places)
    place[exploring := state.exploring] = _EXPLORING
    place[state.required] = _REQUIRED
    product, record = np.nonzero((place != 0) & ~state.held)
    order = np.argsort((record << 17) + place[product, record], kind="stable")
    product, record = product[order], record[order]

    position = np.arange(len(record))
    rank = 1 + position - np.maximum.accumulate(position * run_starts(record))
    basis = np.where(state.required[product, record], REQUIRED, exploring[product, record] * EXPLORE)
    (price, fee), fees = state.quotes.at(product, record), state.quotes.fees
    lines = PlanLines(record, product, rank, state.standing[product, record], basis, price)

    # A fee falls on the first of a record's orders to name it.
    liable = np.flatnonzero(lines.is_order & (fee != NO_FEE))
    liable = liable[~state.fees_paid[fee[liable], record[liable]]]
    _, first = np.unique(record[liable] * len(fees) + fee[liable], return_index=True)
    lines.cost[liable[first]] += fees[fee[liable[first]]]
    return lines

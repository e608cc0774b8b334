"""The routing of records through a purchase policy's tree, and the list of the products that each then wants to buy.

A product is data that can be bought, and a basket is a set of products. At each node, a record's score, segment,
exposure (amount at stake) or price selects a branch. The branch ranks some choices, each a basket to buy, and the
record takes the best one allowed. It moves on if it already holds (has received) that basket, and otherwise halts. Its
standing with a product is open to order, pending, blocked or held. A product's place is its position in the list of
what the record wants. An explored record was chosen at random to buy everything. Training and all scoring share this
one traversal.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, run_starts
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.prices import NO_FEE, Prices, Quotes
from cate_spark.policy.objectives import Objective
from cate_spark.policy.policy import END, STOP, FlatPolicy
from cate_spark.policy.record_state import HELD, OPEN, PENDING, RETRY, RecordState, is_blocked

BASES = ("policy", "explore", "required")  # why a product is wanted, by rising priority under a spending cap
POLICY, EXPLORE, REQUIRED = range(3)

# The order of a record's lines: required products, explored ones, its basket by rank, then whatever else it waits for.
REQUIRED_PLACE, EXPLORING_PLACE, LAST_PLACE = -2, -1, np.iinfo(np.int16).max

Predict = Callable[[Ints, Flags], Floats]  # scores records, using only the flagged [product, record]


@dataclass(frozen=True, eq=False)
class Route:
    """Each record's path through the policy's tree, and the choice at which it halted."""

    path: Flags  # [product, record]: the baskets passed, all of them held
    halted_at: Ints  # [record]: the first choice not fully held, or STOP
    passed_over: Flags  # [product, record]: blocked products of a branch's first choice
    deviated: Flags  # [record]: whether a first choice was not allowed
    visits: list[tuple[Ints, Ints]]  # for each depth of the tree, its records and the branch that each took


@dataclass(frozen=True, eq=False)
class PlanLines:
    """The rows of the output `plans`: one for each product that a record wants and lacks, by record and rank."""

    record: Ints
    product: Ints
    rank: Ints
    standing: Ints
    basis: Ints  # an index into BASES
    cost: Ints

    @property
    def is_order(self) -> Flags:
        """Which lines are to be ordered now, for the first time or again."""
        return (self.standing == OPEN) | (self.standing == RETRY)

    def take(self, lines: Flags) -> PlanLines:
        return PlanLines(*(each[lines] for each in vars(self).values()))


def route(
    policy: FlatPolicy,
    quotes: Quotes,
    cluster: Ints,
    batch: EncodedBatch,
    scores: Predict,
    state: RecordState | None,
) -> Route:
    """Returns each record's route. With no `state`, every first choice arrives at once, so no record halts."""
    path = np.zeros((len(quotes.price), len(cluster)), bool)
    taken = Route(path, np.full(len(cluster), STOP), np.zeros_like(path), np.zeros(len(cluster), bool), [])
    records = np.arange(len(cluster))
    nodes = policy.roots[cluster if len(policy.roots) > 1 else np.zeros_like(cluster)]
    while len(records):
        position = batch.exposure[records]
        for number, node in enumerate(policy.nodes):
            if node.product is not None and (here := nodes == number).any():
                position[here] = quotes.at(node.product, records[here])[0]
        if (
            by_score := np.array([node.router in ("score", "segment") for node in policy.nodes])[nodes]
        ).any():
            position[by_score] = scores(records[by_score], path.take(records[by_score], axis=1))
        if (settled := np.isnan(position)).any():
            records, nodes, position = records[~settled], nodes[~settled], position[~settled]
        branches = _branches(policy, nodes, position, batch, records)
        taken.visits.append((records, branches))

        choices = policy.choices[0, branches]
        baskets, halted = policy.ranks.take(choices, axis=1) > 0, np.zeros(len(records), bool)
        if state:
            standing = state.standing[policy.products].take(records, axis=1)
            _set_flags_where(taken.passed_over, policy.products, records, baskets & is_blocked(standing))
            preferred, choices = choices, _choose(policy, state, standing, records, branches)
            taken.deviated[records[choices != preferred]] = True
            baskets = policy.ranks.take(choices, axis=1) > 0
            halted = (baskets & (standing != HELD)).any(axis=0)
        taken.halted_at[records[halted]] = choices[halted]
        _set_flags_where(path, policy.products, records, baskets & ~halted)
        goes_on = ~halted & (policy.then[choices] != END)
        records, nodes = records[goes_on], policy.then[choices[goes_on]]
    return taken


def with_required(
    prices: Prices, objective: Objective, outputs_of: Predict, basket: Flags, available: Flags | bool = True
) -> tuple[Flags, Floats]:
    """Returns the [product, record] baskets plus any products that their decisions require, and the model's outputs.

    The config may require a product before a decision such as an approval. A record that gains a product is scored
    again. It gains nothing if any required product that it lacks is not `available`.
    """
    basket, records = basket.copy(), np.arange(basket.shape[1])
    outputs = outputs_of(records, basket)
    while prices.reserved:
        lacking = prices.required_for[:, objective.decisions(outputs)] & ~basket
        records = np.flatnonzero(lacking.any(axis=0) & ((lacking & available) == lacking).all(axis=0))
        if not len(records):
            break
        basket[:, records] |= lacking[:, records]
        outputs[records] = outputs_of(records, basket[:, records])
    return basket, outputs


def wanted_places(policy: FlatPolicy, taken: Route) -> Ints:
    """Returns the place, from 1, of each product that the policy wants next, or 0, as [product, record]."""
    places = taken.passed_over * np.int16(LAST_PLACE)
    ranks = policy.ranks.take(taken.halted_at, axis=1)
    places[policy.products] = np.where(ranks > 0, ranks, places[policy.products])
    return places


def places_to_complete(prices: Prices, needed: Flags, widths: Floats, state: RecordState) -> Ints:
    """Returns each product's rank in the order of buying all that are `needed`, as [product, record]; 0 if unwanted.

    The lowest cost per unit of `widths` is first. Unobtainable products are ranked too, to show what is lacking.
    """
    places = (needed[:, None] & (state.standing != OPEN) & (state.standing != HELD)) * np.int16(LAST_PLACE)
    new = state.standing == OPEN
    # Products that some decision makes mandatory count as bought, to keep room for them within the record's limits.
    new[~prices.required_for.any(axis=1)] = False
    for place, product in enumerate(in_order_of_worth(prices, needed, widths), 1):
        reserved = new[product].copy()
        new[product] = state.standing[product] == OPEN
        bought = new[product] & state.has_room(new) & (state.rounds_left > 0)
        new[product] = bought | reserved
        places[product, bought] = place
    return places


def in_order_of_worth(prices: Prices, needed: Flags, widths: Floats) -> Ints:
    """Returns the `needed` products, with the lowest cost per unit of `widths` first."""
    width = np.minimum(widths, np.finfo(float).max)
    by_worth = np.argsort((prices.price + prices.fee) / np.maximum(width, 1e-9), kind="stable")
    return by_worth[needed[by_worth]]


def plan_lines(state: RecordState, places: Ints) -> PlanLines:
    """Returns the lines for the products that have a place, and for those required, explored or pending."""
    place = np.where((places == 0) & (state.standing == PENDING), np.int16(LAST_PLACE), places)
    place[exploring := state.exploring] = EXPLORING_PLACE
    place[state.required] = REQUIRED_PLACE
    product, record = np.nonzero((place != 0) & ~state.held)
    order = np.argsort((record << 17) + place[product, record], kind="stable")
    product, record = product[order], record[order]

    position = np.arange(len(record))
    rank = 1 + position - np.maximum.accumulate(position * run_starts(record))
    basis = np.where(state.required[product, record], REQUIRED, exploring[product, record] * EXPLORE)
    (price, fee), fees = state.quotes.at(product, record), state.quotes.fees
    lines = PlanLines(record, product, rank, state.standing[product, record], basis, price)

    # A fee that several products share is added to the cost of the record's first order among them.
    liable = np.flatnonzero(lines.is_order & (fee != NO_FEE))
    liable = liable[~state.fees_paid[fee[liable], record[liable]]]
    _, first = np.unique(record[liable] * len(fees) + fee[liable], return_index=True)
    lines.cost[liable[first]] += fees[fee[liable[first]]]
    return lines


def _branches(policy: FlatPolicy, nodes: Ints, position: Floats, batch: EncodedBatch, records: Ints) -> Ints:
    """Returns the branch that each record takes at its node, given the score, exposure or price in `position`."""
    branches = policy.first_branch[nodes]
    for node in np.flatnonzero(np.bincount(nodes)):
        if edges := policy.nodes[node].edges:
            here = nodes == node
            branches[here] += np.searchsorted(edges, position[here])
        elif segments := policy.nodes[node].segments:
            own = np.flatnonzero(nodes == node)
            branches[own] += segments.leaf_of(batch.codes, records.take(own), position.take(own))
    return branches


def _set_flags_where(flags: Flags, products: Ints, records: Ints, marks: Flags) -> None:
    for product, row in zip(products, marks, strict=True):
        flags[product, records[row]] = True


def _choose(policy: FlatPolicy, state: RecordState, standing: Ints, records: Ints, branches: Ints) -> Ints:
    """Returns each record's choice: one already ordered in this budget period, or else the first that is allowed."""
    state = replace(state, quotes=state.quotes.only(policy.products))
    booked = state.booked[policy.products].take(records, axis=1)
    blocked, is_open = is_blocked(standing), standing == OPEN
    unordered = is_open | (blocked & ~booked)
    chosen = np.full(len(records), -1)
    booked &= ~state.required[policy.products].take(records, axis=1)  # that order shows no choice

    undecided = np.flatnonzero(booked.any(axis=0))
    for preference, choices in enumerate(policy.choices):
        choice = choices[branches[undecided]]
        basket = policy.ranks.take(choice, axis=1) > 0
        wins = ~(basket & unordered.take(undecided, axis=1)).any(axis=0)
        if preference:
            wins &= (basket & booked.take(undecided, axis=1)).any(axis=0)
        chosen[undecided[wins]] = choice[wins]
        undecided = undecided[~wins & (choice != STOP)]

    undecided = np.flatnonzero(chosen < 0)
    for choices in policy.choices:
        if not len(undecided):
            break
        choice = choices[branches[undecided]]
        basket = policy.ranks.take(choice, axis=1) > 0
        new = basket & is_open.take(undecided, axis=1)
        allowed = ~(basket & blocked.take(undecided, axis=1)).any(axis=0)
        allowed &= state.has_room(new, records[undecided])
        allowed &= (state.rounds_left[records[undecided]] > 0) | ~new.any(axis=0)
        chosen[undecided[allowed]] = choice[allowed]
        undecided = undecided[~allowed]
    return chosen

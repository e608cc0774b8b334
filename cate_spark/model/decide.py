"""Replays a policy on a batch of records: what each still wants, and the prediction from what it holds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, run_starts, to_probabilities
from cate_spark.features.encoder import Encoded
from cate_spark.model import Model
from cate_spark.model.scorers import Classifier
from cate_spark.policy import END, STOP
from cate_spark.policy.record_state import (
    HELD,
    INELIGIBLE,
    MISSING,
    OPEN,
    PENDING,
    RETRY,
    RecordState,
    is_blocked,
)
from cate_spark.spec.prices import NO_FEE, Prices

STATUSES = ("final", "incomplete", "provisional")
FINAL, INCOMPLETE, PROVISIONAL = range(3)

# The order of a record's lines: required products, its basket by rank, then whatever else it waits for.
_REQUIRED, _OTHER = -1, np.iinfo(np.int16).max


@dataclass(frozen=True, eq=False)
class PlanLines:
    """One per record and product that is wanted but not held, ordered by record and rank."""

    record: Ints
    product: Ints
    rank: Ints
    standing: Ints
    required: Flags
    cost: Ints

    @property
    def is_order(self) -> Flags:
        return (self.standing == OPEN) | (self.standing == RETRY)


@dataclass(frozen=True, eq=False)
class Decisions:
    cluster: Ints  # [record]
    probabilities: Floats  # [record, class]
    prediction: Ints
    status: Ints
    gain: Floats  # expected of what the record wants next
    held: Flags  # [product, record]
    lines: PlanLines


@dataclass(frozen=True, eq=False)
class Walk:
    """Where the policy took each record."""

    path: Flags  # [product, record]: the baskets passed, all of them held
    halted_at: Ints  # [record]: the first choice not fully held, or STOP
    passed_over: Flags  # [product, record]: preferred, but blocked
    logits: Floats  # [record, output]: the latest routing score that saw all that is held, else NaN


def decide(model: Model, batch: Encoded, state: RecordState | None = None) -> Decisions:
    state = state or RecordState.fresh(batch.held, model.prices, model.spec.rounds)
    cluster = model.clustering.assign(batch)
    state, required = _order_required(model.prices, state)
    walk = _walk(model, batch, _after_ordering(model.prices, state, required), cluster)
    lines = _lines(model, state, walk)

    status = np.full(len(batch), FINAL, np.int8)
    status[lines.record[(lines.standing == MISSING) | lines.required]] = INCOMPLETE
    status[lines.record[lines.is_order | (lines.standing == PENDING)]] = PROVISIONAL

    held = state.held
    probabilities = to_probabilities(_logits(model, batch, held, walk))
    if len(model.classes) == 2:
        prediction = (probabilities[:, 1] > model.spec.cutoff).astype(np.intp)
    else:
        prediction = probabilities.argmax(axis=1)
    gain = model.policy.flat.gains[walk.halted_at] * batch.exposure
    return Decisions(cluster, probabilities, prediction, status, gain, held, lines)


def simulate(model: Model, history: Encoded) -> Decisions:
    """The final decisions on complete records that start with nothing, and get whatever they order."""
    held = np.zeros_like(history.held)
    while True:
        decisions = decide(model, history, RecordState.fresh(held, model.prices, model.spec.rounds))
        if not len(decisions.lines.record):
            return decisions
        held[decisions.lines.product, decisions.lines.record] = True


def _order_required(prices: Prices, state: RecordState) -> tuple[RecordState, Flags]:
    """Required products have the first call on a record's limits. One that does not fit is ineligible."""
    ordered = np.zeros_like(state.required)
    if not state.required.any():
        return state, ordered
    standing = state.standing.copy()
    for product in np.flatnonzero(state.required.any(axis=1)):
        ordered[product] = state.required[product] & (standing[product] == OPEN)
        too_much = ordered[product] & ~_fits(prices, state, ordered, slice(None))
        ordered[product, too_much] = False
        standing[product, too_much] = INELIGIBLE
    return replace(state, standing=standing), ordered


def _after_ordering(prices: Prices, state: RecordState, ordered: Flags) -> RecordState:
    if not ordered.any():
        return state
    return replace(
        state,
        standing=np.where(ordered, np.int8(PENDING), state.standing),
        fees_paid=state.fees_paid | prices.fees_due(ordered),
        money_left=state.money_left - prices.bill(ordered, state.fees_paid),
        products_left=state.products_left - ordered.sum(axis=0),
    )


def _fits(prices: Prices, state: RecordState, new: Flags, records: Ints | slice) -> Flags:
    count = new.sum(axis=0)
    affordable = prices.bill(new, state.fees_paid[:, records]) <= state.money_left[records]
    return (count == 0) | (affordable & (count <= state.products_left[records]))


def _walk(model: Model, batch: Encoded, state: RecordState, cluster: Ints) -> Walk:
    flat, held = model.policy.flat, state.held
    walk = Walk(
        path=np.zeros_like(held),
        halted_at=np.full(len(batch), STOP),
        passed_over=np.zeros_like(held),
        logits=np.full((len(batch), len(model.classifier.offset)), np.nan),
    )
    records = np.arange(len(batch))
    nodes = flat.roots[cluster if len(flat.roots) > 1 else np.zeros_like(cluster)]
    while len(records):
        branches = _route(model, batch, held, walk, records, nodes)
        standing = state.standing[flat.products].take(records, axis=1)
        preferred = flat.ranks.take(flat.choices[0, branches], axis=1) > 0
        _mark(walk.passed_over, flat.products, records, preferred & is_blocked(standing))

        choices = _choose(model, state, standing, records, branches)
        baskets = flat.ranks.take(choices, axis=1) > 0
        halted = (baskets & (standing != HELD)).any(axis=0)
        walk.halted_at[records[halted]] = choices[halted]
        _mark(walk.path, flat.products, records, baskets & ~halted)
        goes_on = ~halted & (flat.then[choices] != END)
        records, nodes = records[goes_on], flat.then[choices[goes_on]]
    return walk


def _mark(flags: Flags, products: Ints, records: Ints, marks: Flags) -> None:
    for product, row in zip(products, marks, strict=True):
        flags[product, records[row]] = True


def _route(model: Model, batch: Encoded, held: Flags, walk: Walk, records: Ints, nodes: Ints) -> Ints:
    flat = model.policy.flat
    position = batch.exposure[records]
    by_score = np.array([node.router == "score" for node in flat.nodes])[nodes]
    if by_score.any():
        scored = records[by_score]
        path = walk.path.take(scored, axis=1)
        logits = model.classifier.logits(_part(batch, scored), path)
        position[by_score] = logits[:, 0]
        saw_all = (path == held.take(scored, axis=1)).all(axis=0)
        walk.logits[scored[saw_all]] = logits[saw_all]
    branches = flat.first_branch[nodes]
    for node in np.flatnonzero(np.bincount(nodes)):
        if edges := flat.nodes[node].edges:
            here = nodes == node
            branches[here] += np.searchsorted(edges, position[here])
    return branches


def _choose(model: Model, state: RecordState, standing: Ints, records: Ints, branches: Ints) -> Ints:
    """A choice already ordered in this review period wins; otherwise the first that is allowed."""
    flat = model.policy.flat
    prices = model.prices
    prices = replace(prices, price=prices.price[flat.products], fee_of=prices.fee_of[flat.products])
    booked = state.booked[flat.products].take(records, axis=1)
    blocked, is_open = is_blocked(standing), standing == OPEN
    unordered = is_open | (blocked & ~booked)
    chosen = np.full(len(records), -1)

    undecided = np.flatnonzero(booked.any(axis=0))
    for preference, choices in enumerate(flat.choices):
        choice = choices[branches[undecided]]
        basket = flat.ranks.take(choice, axis=1) > 0
        wins = ~(basket & unordered.take(undecided, axis=1)).any(axis=0)
        if preference:
            wins &= (basket & booked.take(undecided, axis=1)).any(axis=0)
        chosen[undecided[wins]] = choice[wins]
        undecided = undecided[~wins & (choice != STOP)]

    undecided = np.flatnonzero(chosen < 0)
    for choices in flat.choices:
        if not len(undecided):
            break
        choice = choices[branches[undecided]]
        basket = flat.ranks.take(choice, axis=1) > 0
        new = basket & is_open.take(undecided, axis=1)
        allowed = ~(basket & blocked.take(undecided, axis=1)).any(axis=0)
        allowed &= _fits(prices, state, new, records[undecided])
        allowed &= (state.rounds_left[records[undecided]] > 0) | ~new.any(axis=0)
        chosen[undecided[allowed]] = choice[allowed]
        undecided = undecided[~allowed]
    return chosen


def _lines(model: Model, state: RecordState, walk: Walk) -> PlanLines:
    flat, prices = model.policy.flat, model.prices
    place = (walk.passed_over | (state.standing == PENDING)) * np.int16(_OTHER)
    ranks = flat.ranks.take(walk.halted_at, axis=1)
    place[flat.products] = np.where(ranks > 0, ranks, place[flat.products])
    place[state.required] = _REQUIRED
    product, record = np.nonzero((place != 0) & ~state.held)
    order = np.argsort((record << 17) + place[product, record], kind="stable")
    product, record = product[order], record[order]

    position = np.arange(len(record))
    rank = 1 + position - np.maximum.accumulate(position * run_starts(record))
    standing, required = state.standing[product, record], state.required[product, record]
    lines = PlanLines(record, product, rank, standing, required, prices.price[product])

    # A fee falls on the first of a record's orders to name it.
    liable = np.flatnonzero(lines.is_order & (prices.fee_of[product] != NO_FEE))
    liable = liable[~state.fees_paid[prices.fee_of[product[liable]], record[liable]]]
    _, first = np.unique(
        record[liable] * len(prices.fees) + prices.fee_of[product[liable]], return_index=True
    )
    lines.cost[liable[first]] += prices.fee[product[liable[first]]]
    return lines


def _logits(model: Model, batch: Encoded, held: Flags, walk: Walk) -> Floats:
    logits = walk.logits

    def score(classifier: Classifier, which: Flags) -> None:
        if len(records := np.flatnonzero(which)):
            logits[records] = classifier.logits(_part(batch, records), held.take(records, axis=1))

    if model.plan_classifier:
        as_planned = (
            (walk.halted_at == STOP) & (walk.path == held).all(axis=0) & ~walk.passed_over.any(axis=0)
        )
        score(model.plan_classifier, as_planned)
    score(model.classifier, np.isnan(logits[:, 0]))
    return logits


def _part(batch: Encoded, records: Ints) -> Encoded:
    return batch if len(records) == len(batch) else batch.take(records)

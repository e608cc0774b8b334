"""Replays a policy on a batch of records: what each still wants, and the prediction from what it holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, run_starts, to_probabilities
from cate_spark.features.encoder import Encoded
from cate_spark.model import Model
from cate_spark.model.scorers import Classifier
from cate_spark.policy import STOP
from cate_spark.policy.record_state import (
    HELD,
    INELIGIBLE,
    MISSING,
    OPEN,
    PENDING,
    RETRY,
    RecordState,
)
from cate_spark.policy.routing import Route, route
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
    outputs: Floats  # [record, output]
    prediction: Ints
    status: Ints
    gain: Floats  # expected of what the record wants next
    held: Flags  # [product, record]
    lines: PlanLines

    @cached_property
    def probabilities(self) -> Floats:
        """[record, class]"""
        return to_probabilities(self.outputs)


def decide(model: Model, batch: Encoded, state: RecordState | None = None) -> Decisions:
    state = state or RecordState.fresh(batch.held, model.prices, model.spec.rounds)
    cluster = model.clustering.assign(batch)
    state, required = _order_required(model.prices, state)
    outputs = _Outputs(model, batch, state.held)
    after_required = state.after_ordering(model.prices, required, PENDING)
    taken = route(
        model.policy.flat, model.prices, cluster, batch.exposure, outputs.routing_scores, after_required
    )
    lines = _lines(model, state, taken)

    status = np.full(len(batch), FINAL, np.int8)
    status[lines.record[(lines.standing == MISSING) | lines.required]] = INCOMPLETE
    status[lines.record[lines.is_order | (lines.standing == PENDING)]] = PROVISIONAL

    final = outputs.final(taken)
    gain = model.policy.flat.gains[taken.halted_at] * batch.exposure
    return Decisions(cluster, final, model.objective.decisions(final), status, gain, state.held, lines)


def simulate(model: Model, history: Encoded, start: RecordState | None = None) -> Decisions:
    """The final decisions on complete records that start with nothing, and get whatever they order.

    `start` is their state before anything is bought, for records that rules apply to.
    """
    state = start or RecordState.fresh(np.zeros_like(history.held), model.prices, model.spec.rounds)
    while (lines := (decisions := decide(model, history, state)).lines).is_order.any():
        ordered, uses_round = np.zeros_like(history.held), np.zeros(len(history), bool)
        ordered[lines.product[lines.is_order], lines.record[lines.is_order]] = True
        uses_round[lines.record[lines.is_order & ~lines.required]] = True
        state = state.after_ordering(model.prices, ordered, HELD)
        state = replace(state, booked=state.booked | ordered, rounds_left=state.rounds_left - uses_round)
    return decisions


def _order_required(prices: Prices, state: RecordState) -> tuple[RecordState, Flags]:
    """Required products have the first call on a record's limits. One that does not fit is ineligible."""
    ordered = np.zeros_like(state.required)
    if not state.required.any():
        return state, ordered
    standing = state.standing.copy()
    for product in np.flatnonzero(state.required.any(axis=1)):
        ordered[product] = state.required[product] & (standing[product] == OPEN)
        too_much = ordered[product] & ~state.has_room(prices, ordered)
        ordered[product, too_much] = False
        standing[product, too_much] = INELIGIBLE
    return replace(state, standing=standing), ordered


def _lines(model: Model, state: RecordState, taken: Route) -> PlanLines:
    flat, prices = model.policy.flat, model.prices
    place = (taken.passed_over | (state.standing == PENDING)) * np.int16(_OTHER)
    ranks = flat.ranks.take(taken.halted_at, axis=1)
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


class _Outputs:
    """The model's outputs for a batch. One that routing computed from all that a record holds is not computed again."""

    def __init__(self, model: Model, batch: Encoded, held: Flags) -> None:
        self._model, self._batch, self._held = model, batch, held
        self._known = np.full((len(batch), len(model.classifier.offset)), np.nan)

    def routing_scores(self, records: Ints, path: Flags) -> Floats:
        outputs = self._model.classifier.logits(_part(self._batch, records), path)
        saw_all = (path == self._held.take(records, axis=1)).all(axis=0)
        self._known[records[saw_all]] = outputs[saw_all]
        return self._model.objective.routing_scores(outputs)

    def final(self, taken: Route) -> Floats:
        if self._model.plan_classifier:
            as_planned = (taken.halted_at == STOP) & (taken.path == self._held).all(axis=0)
            self._score(self._model.plan_classifier, as_planned & ~taken.passed_over.any(axis=0))
        self._score(self._model.classifier, np.isnan(self._known[:, 0]))
        return self._known

    def _score(self, classifier: Classifier, which: Flags) -> None:
        if len(records := np.flatnonzero(which)):
            self._known[records] = classifier.logits(
                _part(self._batch, records), self._held.take(records, axis=1)
            )


def _part(batch: Encoded, records: Ints) -> Encoded:
    return batch if len(records) == len(batch) else batch.take(records)

"""Replays a policy on a batch of records: what each still wants, and the prediction from what it holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, to_probabilities
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoded
from cate_spark.data.prices import Prices
from cate_spark.model.model import Model
from cate_spark.model.scorers import Classifier
from cate_spark.policy.backups import Sources
from cate_spark.policy.policy import STOP
from cate_spark.policy.record_state import (
    HELD,
    INELIGIBLE,
    MISSING,
    OPEN,
    PENDING,
    RETRY,
    RecordState,
)
from cate_spark.policy.routing import POLICY, REQUIRED, PlanLines, Route, plan_lines, route, wanted_places
from cate_spark.targets.scorecard.estimator import ScoreEstimator
from cate_spark.targets.scorecard.scoring import UNDECIDED, judge

STATUSES = ("final", "incomplete", "provisional")
FINAL, INCOMPLETE, PROVISIONAL = range(3)


@dataclass(frozen=True, eq=False)
class Decisions:
    cluster: Ints  # [record]
    outputs: Floats  # [record, output]
    decision: Ints  # the band or, without `bands`, the class
    decided_by: Ints | None  # with an incumbent
    status: Ints
    gain: Floats  # expected of what the record wants next
    held: Flags  # [product, record]
    answered: Flags  # [orderable, record]
    lines: PlanLines
    batch: Encoded
    shown: Flags  # [product, record]: what `outputs` rest on
    as_planned: Flags  # [record]: whether the model's `plan_classifier` gave them

    @cached_property
    def probabilities(self) -> Floats:
        """[record, class]. An incumbent's model has none."""
        return to_probabilities(self.outputs)


def decide(model: Model, batch: Encoded, state: RecordState | None = None) -> Decisions:
    prices, policy = model.prices, model.policy.flat
    given = state or RecordState.fresh(batch.answered, prices, model.spec.rounds, batch.price_levels)
    sources = Sources.of(given, batch.answered_no_hit, model.spec.backup_chains)
    state = sources.state
    cluster, outputs = model.clustering.assign(batch), _Outputs(model, batch, state.held)
    state, required = _order_required(state)
    after_required = state.after_ordering(required, PENDING)
    taken = route(
        policy,
        given.quotes.only(slice(len(prices))),
        cluster,
        batch.exposure,
        outputs.routing_scores,
        after_required,
    )
    places = wanted_places(policy, taken)

    if model.spec.incumbent:
        verdict = judge(model, batch, after_required, taken, places, outputs.of)
        final, decided_by, places = verdict.outputs, verdict.decided_by, verdict.places
    else:
        final, decided_by = outputs.final(taken, state.held), None
    decision = model.objective.decisions(final)
    undecided = np.zeros(len(batch), bool) if decided_by is None else decided_by == UNDECIDED
    if prices.reserved:
        state = _with_required_for(prices, state, places, decision, undecided)
    lines = sources.addressed(plan_lines(state, places))

    status = undecided * np.int8(INCOMPLETE)
    status[lines.record[(lines.standing == MISSING) | (lines.basis == REQUIRED)]] = INCOMPLETE
    status[lines.record[lines.is_order | (lines.standing == PENDING)]] = PROVISIONAL
    gain = policy.gains[taken.halted_at] * batch.exposure
    gain[undecided & (taken.halted_at == STOP)] = policy.gains.max()  # one more purchase will settle these
    return Decisions(
        cluster,
        final,
        decision,
        decided_by,
        status,
        gain,
        state.held,
        given.held,
        lines,
        batch,
        state.held & outputs.readable,
        outputs.as_planned,
    )


def empty_handed(spec: Spec, history: Encoded) -> RecordState:
    """History already holds what backups delivered, so they have no place in this state."""
    return RecordState.fresh(np.zeros_like(history.held), Prices.of(spec), spec.rounds, history.price_levels)


def simulate(model: Model, history: Encoded, start: RecordState | None = None) -> Decisions:
    """The final decisions on records that start with nothing, and get whatever they order, if history has it.

    `start` is their state before anything is bought, for records that rules apply to.
    """
    return simulate_nights(model, history, start)[0]


def simulate_nights(
    model: Model, history: Encoded, start: RecordState | None = None
) -> tuple[Decisions, Ints]:
    """Also [product, record]: the night on which each was bought, from 1, or 0."""
    state = start or empty_handed(model.spec, history)
    bought_on = np.zeros(history.held.shape, np.int8)
    while (lines := (decisions := decide(model, history, state)).lines).is_order.any():
        ordered, uses_round = np.zeros_like(history.held), np.zeros(len(history), bool)
        ordered[lines.product[lines.is_order], lines.record[lines.is_order]] = True
        uses_round[lines.record[lines.is_order & (lines.basis == POLICY)]] = True
        bought_on[ordered] = bought_on.max() + 1
        state = state.after_ordering(ordered, HELD)
        state = replace(state, booked=state.booked | ordered, rounds_left=state.rounds_left - uses_round)
    return decisions, bought_on


def _order_required(state: RecordState) -> tuple[RecordState, Flags]:
    """Required products come first in a record's limits, then explored ones. One that does not fit is ineligible."""
    ordered = np.zeros_like(state.required)
    if not (state.required.any() or state.explored.any()):
        return state, ordered
    standing = state.standing.copy()
    for wanted in (state.required, state.exploring):
        for product in np.flatnonzero(wanted.any(axis=1)):
            ordered[product] |= wanted[product] & (standing[product] == OPEN)
            too_much = ordered[product] & ~state.has_room(ordered)
            ordered[product, too_much] = False
            standing[product, too_much] = INELIGIBLE
    return replace(state, standing=standing), ordered


def _with_required_for(
    prices: Prices, state: RecordState, places: Ints, decision: Ints, undecided: Flags
) -> RecordState:
    """A record that waits for nothing else now requires what its decision does."""
    waits = ((places != 0) | state.required | state.explored) & np.isin(
        state.standing, (OPEN, RETRY, PENDING)
    )
    required = prices.required_for[:, decision] & ~waits.any(axis=0) & ~undecided
    return _order_required(replace(state, required=state.required | required))[0]


class _Outputs:
    """The model's outputs for a batch. Each record's latest are kept, and not computed twice."""

    def __init__(self, model: Model, batch: Encoded, held: Flags) -> None:
        self._model, self._batch = model, batch
        # A record that has the incumbent's full score needs no estimates, and so is shown all that it holds.
        self._always_shown = np.zeros_like(held)
        if isinstance(scorer := model.classifier.scorer, ScoreEstimator):
            self._always_shown = held & held[scorer.bounds.needed].all(axis=0)
        self.as_planned = np.zeros(len(batch), bool)
        self._latest = np.empty((len(batch), len(model.classifier.offset)))
        self._latest_from, self._is_scored = np.zeros_like(batch.held), np.zeros(len(batch), bool)
        # To our own classifier, a no-hit that it never learnt would look like news. A table has points for it.
        self.readable = ~model.unfamiliar_no_hits(batch) | (model.spec.incumbent is not None)
        self.readable &= batch.held  # a simulation may buy what the history lacks

    def of(self, records: Ints, products: Flags) -> Floats:
        shown = (products | self._always_shown.take(records, axis=1)) & self.readable.take(records, axis=1)
        stale = ~self._is_scored[records] | (shown != self._latest_from.take(records, axis=1)).any(axis=0)
        self._score(self._model.classifier, records[stale], shown.compress(stale, axis=1))
        return self._latest[records]

    def routing_scores(self, records: Ints, path: Flags) -> Floats:
        return self._model.objective.routing_scores(self.of(records, path))

    def final(self, taken: Route, held: Flags) -> Floats:
        """From all that is held."""
        if self._model.plan_classifier:
            self.as_planned = (taken.halted_at == STOP) & (taken.path == held).all(axis=0)
            self.as_planned &= ~taken.passed_over.any(axis=0)
            records = np.flatnonzero(self.as_planned)
            self._score(self._model.plan_classifier, records, (held & self.readable).take(records, axis=1))
        return self.of(np.arange(len(self._batch)), held)

    def _score(self, classifier: Classifier, records: Ints, shown: Flags) -> None:
        if len(records):
            batch = self._batch if len(records) == len(self._batch) else self._batch.take(records)
            self._latest[records], self._is_scored[records] = classifier.logits(batch, shown), True
            self._latest_from[:, records] = shown

"""`decide`, which gives each record its score and its next purchases, and simulations that repeat it on history.

A product is a set of priced columns. Its standing for a record is its order status: open (may be ordered), pending,
held (arrived) and so on. Its place is its rank among the products that the record wants. An explored record was chosen
at random to buy everything. The config's rules can forbid or require a product. A night is one run of `decide`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.prices import Prices
from cate_spark.model.model import INCOMPLETE, PROVISIONAL, UNDECIDED, Decisions, Model
from cate_spark.model.target import target_for
from cate_spark.policy.backups import Sources
from cate_spark.policy.overrides import NO_OVERRIDE
from cate_spark.policy.policy import STOP
from cate_spark.policy.record_state import HELD, INELIGIBLE, MISSING, OPEN, PENDING, RETRY, RecordState
from cate_spark.policy.routing import POLICY, REQUIRED, plan_lines, route


def decide(model: Model, batch: EncodedBatch, state: RecordState | None = None) -> Decisions:
    """Returns each record's score, status and next orders. With no `state`, there are no past orders and no rules."""
    target = target_for(model.spec)
    objective = target.objective
    prices, policy = model.prices, model.policy.flat
    with_backups = state or RecordState.fresh(batch.answered, prices, model.spec.rounds, batch.price_levels)
    sources = Sources.of(with_backups, batch.answered_no_hit, model.spec.backup_chains)
    state = sources.state
    cluster, outputs = model.clustering.assign(batch), target.output_cache(model, batch, state.held)
    override = np.full(len(batch), NO_OVERRIDE)
    if state.overrides:
        override = state.overrides.first(
            state.held & batch.held
        )  # a simulation may buy what the history lacks
    state, required = _order_required(_with_overrides_products(state, override))
    after_required = state.after_ordering(required, PENDING)

    def routing_scores(records: Ints, path: Flags) -> Floats:
        return objective.routing_scores(outputs.of(records, path))

    quotes = with_backups.quotes.only(slice(len(prices)))
    taken = route(policy, quotes, cluster, batch, routing_scores, target.routing_state(after_required))
    conclusion = target.conclude(model, batch, after_required, taken, outputs)
    final, decided_by, places = conclusion.outputs, conclusion.decided_by, conclusion.places
    decision, undecided = objective.decisions(final), decided_by == UNDECIDED
    is_overridden = override != NO_OVERRIDE
    if state.overrides:
        # The model's own result stands beside an override's only if it wanted no more data.
        decided_by = np.where(
            is_overridden & ((places != 0) & ~state.held).any(axis=0), UNDECIDED, decided_by
        )
        places, undecided = places * ~is_overridden, undecided & ~is_overridden
    if (required_for := _required_for(prices, state)).any():
        state = _with_required_for(required_for, state, places, decision, override, undecided)
    lines = sources.addressed(plan_lines(state, places))
    if state.overrides:
        lines = lines.take(~state.overrides.stops_buying[lines.record])

    status = undecided * np.int8(INCOMPLETE)
    status[lines.record[(lines.standing == MISSING) | (lines.basis == REQUIRED)]] = INCOMPLETE
    status[lines.record[lines.is_order | (lines.standing == PENDING)]] = PROVISIONAL
    gain = policy.gains[taken.halted_at] * batch.exposure
    gain[undecided & (taken.halted_at == STOP)] = policy.gains.max()  # one more purchase will settle these
    return Decisions(
        cluster=cluster,
        outputs=final,
        decision=decision,
        decided_by=decided_by,
        status=status,
        gain=gain,
        held=state.held,
        answered=with_backups.held,
        lines=lines,
        batch=batch,
        shown=state.held & outputs.readable,
        as_planned=outputs.as_planned,
        override=override,
        overrides=state.overrides.overrides if state.overrides else None,
    )


def starting_state(spec: Spec, history: EncodedBatch) -> RecordState:
    """Returns the state before any purchase. Backup vendors are left out, as `history` already includes their data."""
    return RecordState.fresh(np.zeros_like(history.held), Prices.of(spec), spec.rounds, history.price_levels)


def simulate(model: Model, history: EncodedBatch, start: RecordState | None = None) -> Decisions:
    """Returns the final decisions from replaying `history`: records start with no paid data, and orders arrive at once.

    An order yields data only if `history` has it. Give `start`, the state before any purchase, to apply rules.
    """
    return simulate_nights(model, history, start)[0]


def simulate_nights(
    model: Model, history: EncodedBatch, start: RecordState | None = None
) -> tuple[Decisions, Ints]:
    """Returns the final decisions, and the [product, record] night of each purchase: 1, 2, ... or 0 if not bought."""
    state = start or starting_state(model.spec, history)
    bought_on = np.zeros(history.held.shape, np.int8)
    while (decisions := decide(model, history, state)).lines.is_order.any():
        lines = decisions.lines
        ordered, uses_round = np.zeros_like(history.held), np.zeros(len(history), bool)
        ordered[lines.product[lines.is_order], lines.record[lines.is_order]] = True
        uses_round[lines.record[lines.is_order & (lines.basis == POLICY)]] = True
        bought_on[ordered] = bought_on.max() + 1
        state = state.after_ordering(ordered, HELD)
        state = replace(state, booked=state.booked | ordered, rounds_left=state.rounds_left - uses_round)
    return decisions, bought_on


def _order_required(state: RecordState) -> tuple[RecordState, Flags]:
    """Returns the state with over-budget products made ineligible, and flags of the required and explored orders."""
    ordered = np.zeros_like(state.required)
    if not (state.required.any() or state.explored.any()):
        return state, ordered
    if state.has_room(all_wanted := (state.required | state.exploring) & (state.standing == OPEN)).all():
        return state, all_wanted
    standing = state.standing.copy()
    for wanted in (state.required, state.exploring):
        for product in np.flatnonzero(wanted.any(axis=1)):
            ordered[product] |= wanted[product] & (standing[product] == OPEN)
            too_much = ordered[product] & ~state.has_room(ordered)
            ordered[product, too_much] = False
            standing[product, too_much] = INELIGIBLE
    return replace(state, standing=standing), ordered


def _with_overrides_products(state: RecordState, override: Ints) -> RecordState:
    """Returns the state with the products that overrides need of every record marked required, until one decides."""
    if not state.overrides:
        return state
    needed = state.overrides.overrides.always_required[:, None] & (override == NO_OVERRIDE)
    return replace(state, required=state.required | needed)


def _required_for(prices: Prices, state: RecordState) -> Flags:
    """Returns which products each band requires, as [product, band], under the config and tonight's overrides."""
    return prices.required_for | (state.overrides.overrides.required_for if state.overrides else False)


def _with_required_for(
    required_for: Flags, state: RecordState, places: Ints, decision: Ints, override: Ints, undecided: Flags
) -> RecordState:
    """Returns the state with the products that a record's decision needs marked required, if it awaits nothing else."""
    if state.overrides:
        decision = state.overrides.overrides.final_decisions(decision, override)
    is_band = decision < required_for.shape[1]
    wanted = (places != 0) | state.required | state.explored
    waits = wanted & np.isin(state.standing, (OPEN, RETRY, PENDING))
    required = required_for[:, decision * is_band] & is_band & ~waits.any(axis=0) & ~undecided
    return _order_required(replace(state, required=state.required | required))[0]

"""The nightly job's work on each record: what is known of it goes in, and its decision and orders for data come out.

This step is a pure function. It works on a batch at a time for speed, but no record's outcome depends on another's. To
settle earlier orders is to apply the vendors' answers and tonight's expiries. With `orders.carry_open`, a record that
is not final is carried: it is kept with its cells until the next night. An explored record is one chosen at random to
buy every product (paid data). That tests the certificate: a bound on how often the model's decision differs from that
of the user's scorecard with all data. The config's rules say who may or must buy what. A no-hit is an empty answer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.operations import Operations, Rule
from cate_spark.data.encoder import Cells, EncodedBatch, RowErrors
from cate_spark.data.ids import exploring_draws
from cate_spark.ledger.absences import Absences
from cate_spark.ledger.answers import AnswerMatcher, Match
from cate_spark.ledger.blanks import BlankNoHits
from cate_spark.ledger.orders import COMPARED, NO_HIT, NONE, OrderTable
from cate_spark.ledger.processor import Delivery, Exploration, OrderProcessor, Settlement
from cate_spark.ledger.products import ProductChanges
from cate_spark.model.decide import decide
from cate_spark.model.model import FINAL, INCOMPLETE, Decisions, Model
from cate_spark.model.target import target_for
from cate_spark.nightly.backup_credit import credit_backups, prior_hashes
from cate_spark.nightly.buckets import Facts
from cate_spark.nightly.carrying import CarryStatus
from cate_spark.nightly.corrected_cells import without_uncorrected
from cate_spark.nightly.final_results import ClosedRecords
from cate_spark.nightly.incoming import RuleConditions
from cate_spark.nightly.merging import CellMerger, MergedCells, supplied_cells, table_cells
from cate_spark.nightly.unknown_cells import UnknownCells
from cate_spark.policy.record_state import MISSING, PENDING, RecordState
from cate_spark.policy.rules import apply_rules, max_ages, read_dates, without_stale_data


@dataclass(frozen=True, eq=False)
class StepResult:
    """The outcome of the step for a batch of records. `decisions` and `state` cover only the `scored` records."""

    facts: Facts
    match: Match
    merged: MergedCells
    unknown: UnknownCells
    carry: CarryStatus
    absences: Absences
    closed: ClosedRecords
    row_errors: RowErrors
    rule_answers: Mapping[str, Flags]  # which records meet each of the rules' conditions, by condition name
    fresh: EncodedBatch  # every record, without its stale data
    scored: (
        Ints  # the records that are incoming or carried, unless they were rejected or keep an earlier result
    )
    state: RecordState
    exploration: Exploration
    decisions: Decisions
    settlement: Settlement
    line_orders: OrderTable  # an order for each product that a record wants, before any cap on spend
    blank_counts: Counter[tuple[int, int, str]]  # from `BlankNoHits.count`
    compared: int  # how many explored records were checked against the incumbent in this step
    comparison: Counter[Any]  # from `Target.compare_explored`: how the normal policy would have treated them

    @cached_property
    def is_corrected(self) -> Flags:
        return self.match.orders.of_records(self.match.corrected, len(self.facts))

    def by_record(self, flags: Flags) -> Flags:
        """Returns flags of the `scored` records as flags of all records, which are false for the others."""
        spread = np.zeros(len(self.facts), bool)
        spread[self.scored] = flags
        return spread


@dataclass(frozen=True, eq=False)
class _Reading:
    """A batch's merged cells as numbers."""

    whole: EncodedBatch
    usable: EncodedBatch  # without the products that lack a column
    unknown: UnknownCells
    row_errors: RowErrors
    delivery: Delivery


@dataclass(frozen=True, eq=False)
class RecordStep:
    """The function that decides each record, with the model and the settings of one night."""

    model: Model
    today: int
    latest_run: int  # the day of the run before, or today if there was none
    operations: Operations
    rules: Mapping[int, Rule]  # by product
    conditions: RuleConditions
    changes: ProductChanges
    merger: CellMerger | None  # needed only if there are vendor files or carried records
    has_responses: bool
    blanks: BlankNoHits
    erasures: int  # how many came earlier on this date

    def run(self, facts: Facts) -> StepResult:
        """Settles a batch's earlier orders, scores its records, and returns their decisions and new orders."""
        processor, size = self._processor, len(facts)
        carry = CarryStatus.of(self.operations.orders, self.today, facts)
        match, merged = self.match_and_merge(facts)
        reading = self._read(facts, merged)
        row_errors, delivery, unknown = reading.row_errors, reading.delivery, reading.unknown
        came = facts.is_incoming & ~row_errors.refused

        settlement, blank_counts = self._settled_orders(facts, match, delivery, came)
        absences = self._absences(settlement.order_table, came, delivery, carry, merged)
        orders, is_corrected = absences.orders, match.orders.of_records(match.corrected, size)
        closed = ClosedRecords.of(facts.closed, merged.cells, came, is_corrected, absences)

        rule_cells = self.rule_cells(facts, merged)
        rule_answers = self.conditions.evaluate(rule_cells, size) | facts.spark_conditions
        state, exploration = self._record_state(facts, orders, settlement.held, reading, rule_answers)
        fresh, batch = self._without_stale_data(reading, settlement.held, state)
        state = state.with_overrides(self.conditions.overrides.evaluate(rule_cells, batch))
        scored, scored_state = np.flatnonzero(~(row_errors.refused | closed.is_kept)), state
        if len(scored) < size:
            batch, scored_state = batch.take(scored), state.take(scored)
        decisions = decide(self.model, batch, scored_state)
        decisions = _stopped(decisions, carry.is_due[scored] & (decisions.status != FINAL))
        stops_buying = state.overrides.stops_buying if state.overrides else np.False_
        lacks_cells = (closed.needs_cells & ~stops_buying) | unknown.lacks_inputs
        decisions = _stopped(decisions, lacks_cells[scored], listed=(MISSING, PENDING))

        lines = replace(decisions.lines, record=scored[decisions.lines.record])
        product_names = pa.array(facts.order_names.products)
        line_orders = processor.orders_for(orders, lines, state, exploration, facts.keys, product_names)
        is_tested = scored_state.explored & ~unknown.lacks_inputs[scored]
        compared, comparison = self._test_certificate(orders, decisions, scored, is_tested)
        if len(compared):  # each record tests the certificate only once
            is_compared = (orders.explored == 1) & np.isin(orders.record, compared)
            orders = replace(orders, explored=np.where(is_compared, COMPARED, orders.explored))
        return StepResult(
            facts=facts,
            match=match,
            merged=merged,
            unknown=unknown,
            carry=carry,
            absences=absences,
            closed=closed,
            row_errors=row_errors,
            rule_answers=rule_answers,
            fresh=fresh,
            scored=scored,
            state=scored_state,
            exploration=exploration,
            decisions=decisions,
            settlement=replace(settlement, order_table=orders),
            line_orders=replace(
                line_orders,
                last_seen=absences.last_seen.take(lines.record),
                prior_hash=prior_hashes(self.model.spec, facts.incoming, line_orders),
            ),
            blank_counts=blank_counts,
            compared=len(compared),
            comparison=comparison,
        )

    def match_and_merge(self, facts: Facts) -> tuple[Match, MergedCells]:
        """Returns the answers matched to their orders, and each record's cells from every source."""
        spec, size, answers = self.model.spec, len(facts), facts.answers
        matcher = AnswerMatcher(spec, self.today, self._processor.max_age)
        match = matcher.match(facts.orders, answers, facts.answer_records, facts.answer_orders, size)
        incoming, was_uncorrected = without_uncorrected(
            self.model.encoder, facts.incoming, match.orders, size
        )
        facts = replace(facts, incoming=incoming) if was_uncorrected.any() else facts
        merged = table_cells(spec, self.changes, facts)
        if self.merger:
            merged = self.merger.merge(facts, merged, supplied_cells(spec, answers, match, size))
        cells = credit_backups(spec, merged.cells, facts.incoming, match.orders, match.answers, size)
        return match, replace(merged, cells=cells, was_uncorrected=was_uncorrected)

    def rule_cells(self, facts: Facts, merged: MergedCells) -> Cells:
        """Returns the cells that the rules' conditions may read: the merged ones, and the id column if any."""
        return {**merged.cells, self.model.spec.id: facts.ids} if self.model.spec.id else merged.cells

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a record brings itself: the free ones, and any others that the rules read."""
        spec = self.model.spec
        others = {spec.id, *spec.optional_columns, *spec.marker_columns("as_of").values()}
        return tuple(
            dict.fromkeys([*spec.free_columns, *(n for n in self.conditions.names if n not in others)])
        )

    @cached_property
    def _processor(self) -> OrderProcessor:
        model, max_age = self.model, max_ages(self.model.spec, self.rules)
        terms = self.operations.orders
        return OrderProcessor(self.today, terms, model.prices, model.spec.rounds, max_age, self.erasures)

    def _read(self, facts: Facts, merged: MergedCells) -> _Reading:
        """Returns the records as numbers, with the reasons to reject any of them and the bought data that they hold."""
        encoder = self.model.encoder

        def encode(cells: Cells, unchecked: Flags) -> tuple[EncodedBatch, RowErrors, dict[int, Floats]]:
            row_errors = RowErrors.of_problems(facts.problems, encoder.spec.id)
            row_errors.refused |= unchecked | ~facts.is_present  # a refused record gets no further reason
            batch, _ = encoder.encode(cells, row_errors=row_errors)
            as_of = read_dates(encoder.spec, cells, batch.answered, row_errors) if self.rules else {}
            row_errors.refused &= ~unchecked
            return batch, row_errors, as_of

        whole, row_errors, as_of = encode(merged.cells, np.zeros(len(facts), bool))
        usable, unknown = whole, UnknownCells.of(encoder, self.inputs, merged, whole, facts.is_present)
        if unknown.counts:  # their nulls would be scored, or rejected, as if they were empty
            usable, row_errors, _ = encode(unknown.without_products(merged.cells), unknown.lacks_inputs)
        delivery = Delivery(
            whole.answered & ~row_errors.refused, whole.answered_no_hit, as_of, merged.is_news
        )
        return _Reading(whole, usable, unknown, row_errors, delivery)

    def _without_stale_data(
        self, reading: _Reading, is_fresh: Flags, state: RecordState
    ) -> tuple[EncodedBatch, EncodedBatch]:
        """Returns the records with all their fresh data, to be carried, and with the data that they are scored on."""
        spec, held = self.model.spec, is_fresh & ~reading.unknown.lacks_columns
        is_stale = bool((is_fresh != reading.delivery.present).any())
        fresh = usable = without_stale_data(spec, reading.whole, is_fresh, is_stale)
        if reading.usable is not reading.whole:
            usable = without_stale_data(spec, reading.usable, held, is_stale)
        # A no-hit that was reported as a response to an order shows only in the ledger of orders, not in the cells.
        return fresh, usable.with_answers(spec, state.held, usable.answered_no_hit | (state.held & ~held))

    def _settled_orders(
        self, facts: Facts, match: Match, delivery: Delivery, came: Flags
    ) -> tuple[Settlement, Counter[tuple[int, int, str]]]:
        """Returns the orders after every kind of answer, and the counts by which blanks are judged to be no-hits."""
        processor, orders, counts = self._processor, match.orders, Counter[tuple[int, int, str]]()
        answers = reduce(
            add, self.changes.overlapping_answers(orders, facts.order_names, delivery), match.answers
        )
        if not self.has_responses:
            answers += processor.undated_answers(orders, delivery, answers)
        if not self.blanks.products:
            return processor.settle(orders, answers, delivery), counts
        is_due = processor.is_due(orders) & (answers.event_by_order(len(orders)) == NONE)
        blanks = self.blanks.answers(orders, is_due, came & ~delivery.present)
        is_answered = processor.settled_states(orders, answers, delivery) >= NO_HIT
        return processor.settle(orders, answers + blanks, delivery), self.blanks.count(
            orders, is_answered, blanks
        )

    def _absences(
        self, orders: OrderTable, came: Flags, delivery: Delivery, carry: CarryStatus, merged: MergedCells
    ) -> Absences:
        days = self.today, self.latest_run, self.operations.orders.review_days
        # Values that were set aside may yet be new data, which must not be bought again.
        may_lapse = came & ~merged.was_uncorrected
        return Absences.of(
            orders, came, may_lapse, delivery.present, carry.arrived, *days, self._processor.max_age
        )

    def _record_state(
        self,
        facts: Facts,
        orders: OrderTable,
        is_fresh: Flags,
        reading: _Reading,
        rule_answers: Mapping[str, Flags],
    ) -> tuple[RecordState, Exploration]:
        """Returns what each record may order, given its earlier orders and the rules, and which are explored."""
        processor, explore = self._processor, self.operations.explore
        lacks_columns = is_fresh & reading.unknown.lacks_columns
        state = processor.record_state(orders, is_fresh & ~lacks_columns, reading.whole.price_levels)
        for source in np.flatnonzero(lacks_columns.any(axis=1)).tolist():
            state.forbid(source, lacks_columns[source], MISSING)
        since = self.today - processor.terms.review_days
        self.changes.block_overlapping(orders, facts.order_names, state, since)
        draws = exploring_draws(facts.hashes, self.model.spec.seed)
        exploration = processor.exploration(orders, draws, explore.share if explore else 0)
        state = replace(state, explored=exploration.explored)
        return apply_rules(state, self.rules, rule_answers.__getitem__), exploration

    def _test_certificate(
        self, orders: OrderTable, decisions: Decisions, scored: Ints, explored: Flags
    ) -> tuple[Ints, Counter[Any]]:
        """Returns the explored records newly checked against the incumbent, and `StepResult.comparison`."""
        if not (self.model.spec.is_certified and explored.any()):
            return scored[:0], Counter()
        is_new = explored & np.isin(scored, orders.record[orders.explored == 1])
        compared, comparison = target_for(self.model.spec).compare_explored(self.model, decisions, is_new)
        return scored[compared], comparison


def _stopped(decisions: Decisions, stops: Flags, listed: tuple[int, ...] = ()) -> Decisions:
    """Returns the decisions with the records that `stops` flags as incomplete, and ordering nothing.

    Of the products that those want, only the ones with a `listed` standing stay in their plans.
    """
    if not stops.any():
        return decisions
    stays = ~stops[decisions.lines.record] | np.isin(decisions.lines.standing, listed)
    status = np.where(stops, np.int8(INCOMPLETE), decisions.status)
    return replace(decisions, status=status, lines=decisions.lines.take(stays))

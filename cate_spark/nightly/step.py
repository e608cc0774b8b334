"""The nightly job's work on each record: what is known of it goes in, and its decision and orders for data come out.

This step is a pure function. It works on a batch at a time for speed, but no record's outcome depends on another's. To
settle earlier orders is to apply the vendors' answers and tonight's expiries. With `orders.carry_open`, a record that
is not final is carried: it is kept with its cells until the next night. An explored record is one chosen at random to
buy every product (paid data). That tests the certificate: a bound on how often the model's decision differs from that
of the user's scorecard with all data. The config's rules say who may or must buy what. A no-hit is an empty answer.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints, scramble
from cate_spark.config.operations import Operations, Orders, Rule
from cate_spark.config.spec import Spec
from cate_spark.data.cell_tables import overlay, stack
from cate_spark.data.encoder import Cells, EncodedBatch, RowErrors
from cate_spark.ledger.answers import AnswerMatcher, Match
from cate_spark.ledger.orders import COMPARED, OrderTable
from cate_spark.ledger.processor import Delivery, Exploration, OrderProcessor, Settlement
from cate_spark.ledger.products import ProductChanges
from cate_spark.ledger.state import open_rows
from cate_spark.model.decide import decide
from cate_spark.model.model import FINAL, INCOMPLETE, Decisions, Model
from cate_spark.model.target import target_for
from cate_spark.nightly.buckets import Facts
from cate_spark.nightly.incoming import RuleConditions
from cate_spark.nightly.merging import CellMerger, MergedCells, credit_backups, status_cells, supplied_cells
from cate_spark.policy.record_state import RecordState
from cate_spark.policy.routing import PlanLines
from cate_spark.policy.rules import apply_rules, max_ages, read_dates, without_stale_data

_EXPLORE_SALT = 1 << 32  # plus the seed; apart from every other use of the ids' hashes


@dataclass(frozen=True, eq=False)
class StepResult:
    """The outcome of the step for a batch of records. `decisions` and `state` cover only the `scored` records."""

    facts: Facts
    match: Match
    merged: MergedCells
    carry: CarryStatus
    is_present: Flags  # incoming or carried
    row_errors: RowErrors
    rule_answers: Mapping[str, Flags]  # which records meet each of the rules' conditions, by condition name
    fresh: EncodedBatch  # every record, without its stale data
    scored: Ints  # the records that are present and were not rejected
    state: RecordState
    exploration: Exploration
    decisions: Decisions
    settlement: Settlement
    line_orders: OrderTable  # an order for each product that a record wants, before any cap on spend
    compared: int  # how many explored records were checked against the scorecard in this step
    wrongly_given: Ints  # the wrong decisions that they would have got under the normal policy


@dataclass(frozen=True, eq=False)
class RecordStep:
    """The function that decides each record, with the model and the settings of one night."""

    model: Model
    today: int
    operations: Operations
    rules: Mapping[int, Rule]  # by product
    conditions: RuleConditions
    changes: ProductChanges
    merger: CellMerger | None  # needed only if there are vendor files or carried records
    has_responses: bool

    def run(self, facts: Facts) -> StepResult:
        """Settles a batch's earlier orders, scores its records, and returns their decisions and new orders."""
        spec, processor = self.model.spec, self._processor
        is_incoming = facts.source_files.is_valid().to_numpy(zero_copy_only=False)
        carry = CarryStatus.of(self.operations.orders, self.today, facts.arrived, is_incoming)
        is_present = is_incoming | carry.was_carried

        match, merged = self.match_and_merge(facts)
        row_errors = RowErrors.of_problems(facts.problems, spec.id)
        row_errors.refused |= ~is_present
        batch, delivery = self._encode(merged, row_errors)
        settlement = self._settled_orders(facts, match, delivery)
        orders, held = settlement.order_table, settlement.held

        rule_answers = self.conditions.evaluate(self.rule_cells(facts, merged), len(facts))
        rule_answers |= facts.spark_conditions
        state, exploration = self._record_state(facts, settlement, batch, rule_answers)
        fresh = without_stale_data(spec, batch, held, is_stale=(held != delivery.present).any())
        # A no-hit that was reported as a response to an order shows only in the ledger of orders, not in the cells.
        batch = fresh.with_answers(spec, state.held, fresh.answered_no_hit | (state.held & ~held))

        scored, scored_state = np.flatnonzero(~row_errors.refused), state
        if len(scored) < len(facts):
            batch, scored_state = batch.take(scored), state.take(scored)
        decisions = carry.close_overdue(decide(self.model, batch, scored_state), scored)

        lines = replace(decisions.lines, record=scored[decisions.lines.record])
        product_names = pa.array(facts.order_names.products)
        line_orders = processor.orders_for(orders, lines, state, exploration, facts.keys, product_names)
        compared, wrongly_given = self._test_certificate(orders, decisions, scored, scored_state.explored)
        if len(compared):  # each record tests the certificate only once
            is_compared = (orders.explored == 1) & np.isin(orders.record, compared)
            orders = replace(orders, explored=np.where(is_compared, COMPARED, orders.explored))
        return StepResult(
            facts=facts,
            match=match,
            merged=merged,
            carry=carry,
            is_present=is_present,
            row_errors=row_errors,
            rule_answers=rule_answers,
            fresh=fresh,
            scored=scored,
            state=scored_state,
            exploration=exploration,
            decisions=decisions,
            settlement=replace(settlement, order_table=orders),
            line_orders=line_orders,
            compared=len(compared),
            wrongly_given=wrongly_given,
        )

    def match_and_merge(self, facts: Facts) -> tuple[Match, MergedCells]:
        """Returns the answers matched to their orders, and each record's cells from every source."""
        spec, size, answers = self.model.spec, len(facts), facts.answers
        matcher = AnswerMatcher(spec, self.today, self._processor.max_age)
        match = matcher.match(facts.orders, answers, facts.answer_records, facts.answer_orders, size)
        merged = MergedCells(facts.incoming)
        if self.merger:
            supplied = supplied_cells(spec, answers, match, size)
            merged = self.merger.merge(facts.incoming, facts.carried, supplied)
        cells = credit_backups(spec, merged.cells, match.orders, match.answers, size)
        return match, replace(merged, cells=cells)

    def rule_cells(self, facts: Facts, merged: MergedCells) -> Cells:
        """Returns the cells that the rules' conditions may read: the merged ones, and the id column if any."""
        return {**merged.cells, self.model.spec.id: facts.ids} if self.model.spec.id else merged.cells

    @cached_property
    def _processor(self) -> OrderProcessor:
        model = self.model
        max_age = max_ages(model.spec, self.rules)
        return OrderProcessor(self.today, self.operations.orders, model.prices, model.spec.rounds, max_age)

    def _encode(self, merged: MergedCells, row_errors: RowErrors) -> tuple[EncodedBatch, Delivery]:
        """Returns the records as numbers, and the purchased data that they hold. It adds to `row_errors`."""
        batch, _ = self.model.encoder.encode(merged.cells, row_errors=row_errors)
        as_of = read_dates(self.model.spec, merged.cells, batch.answered, row_errors) if self.rules else {}
        present = batch.answered & ~row_errors.refused
        return batch, Delivery(present, batch.answered_no_hit, as_of, merged.is_news)

    def _settled_orders(self, facts: Facts, match: Match, delivery: Delivery) -> Settlement:
        overlapping = self.changes.overlapping_answers(match.orders, facts.order_names, delivery)
        answers = reduce(add, overlapping, match.answers)
        if not self.has_responses:
            answers += self._processor.undated_answers(match.orders, delivery, answers)
        return self._processor.settle(match.orders, answers, delivery)

    def _record_state(
        self, facts: Facts, settlement: Settlement, batch: EncodedBatch, rule_answers: Mapping[str, Flags]
    ) -> tuple[RecordState, Exploration]:
        """Returns what each record may order, given its earlier orders and the rules, and which are explored."""
        processor, orders, explore = self._processor, settlement.order_table, self.operations.explore
        state = processor.record_state(orders, settlement.held, batch.price_levels)
        since = self.today - processor.terms.review_days
        self.changes.block_overlapping(orders, facts.order_names, state, since)
        draws = scramble(facts.hashes, _EXPLORE_SALT + self.model.spec.seed)
        exploration = processor.exploration(orders, draws, explore.share if explore else 0)
        state = replace(state, explored=exploration.explored)
        return apply_rules(state, self.rules, rule_answers.__getitem__), exploration

    def _test_certificate(
        self, orders: OrderTable, decisions: Decisions, scored: Ints, explored: Flags
    ) -> tuple[Ints, Ints]:
        """Returns the explored records newly checked against the scorecard, and `StepResult.wrongly_given`."""
        if not (self.model.spec.bounds and explored.any()):
            return scored[:0], scored[:0]
        is_new = explored & np.isin(scored, orders.record[orders.explored == 1])
        compared, wrongly_given = target_for(self.model.spec).compare_explored(self.model, decisions, is_new)
        return scored[compared], wrongly_given


@dataclass(frozen=True, eq=False)
class CarryStatus:
    """Which records were carried, and since when. Turning `carry_open` off does not drop those already carried."""

    terms: Orders
    was_carried: Flags
    arrived: Ints
    is_due: Flags  # carried for `review_days`, so its time is up: it is written once more, and dropped

    @classmethod
    def of(cls, terms: Orders, today: int, arrived: pa.Array, is_incoming: Flags) -> CarryStatus:
        """Returns the status on this day. A record that is sent again once its time is up counts as arriving today."""
        days = arrived.view(pa.int32()).fill_null(today).to_numpy()
        is_over = today - days >= terms.review_days
        was_carried = arrived.is_valid().to_numpy(zero_copy_only=False)
        return cls(terms, was_carried, np.where(is_over, today, days), is_over & ~is_incoming)

    def close_overdue(self, decisions: Decisions, records: Ints) -> Decisions:
        """Returns the `decisions` of these `records`, in which those whose time is up order nothing more."""
        ends = self.is_due[records] & (decisions.status != FINAL)
        if not ends.any():
            return decisions
        lines = PlanLines(*(each[~ends[decisions.lines.record]] for each in vars(decisions.lines).values()))
        return replace(decisions, status=np.where(ends, np.int8(INCOMPLETE), decisions.status), lines=lines)


def rows_to_carry(spec: Spec, result: StepResult) -> pa.Table:
    """Returns the records to carry, with their cells. One whose incoming row was rejected keeps its earlier cells."""
    facts, carry, merged = result.facts, result.carry, result.merged

    def rows(records: Ints, cells: Cells) -> pa.Table:
        arrived = pa.array(carry.arrived[records], pa.int32()).view(pa.date32())
        filled = {name: column for name, column in cells.items() if column.null_count < len(records)}
        return open_rows(facts.keys.take(records), facts.ids.take(records), arrived, filled)

    is_open = np.zeros(len(facts), bool)
    is_open[result.scored] = result.decisions.status != FINAL
    staying = np.flatnonzero(is_open & ~carry.is_due & (carry.was_carried | carry.terms.carry_open))
    tables = [rows(staying, _held_cells(spec, _cells_at(merged.cells, staying), result.fresh, staying))]
    if len(unchanged := np.flatnonzero(result.row_errors.refused & ~carry.is_due & carry.was_carried)):
        tables.append(rows(unchanged, _cells_at(merged.without_incoming or {}, unchanged)))
    return stack(tables)


def _held_cells(spec: Spec, cells: dict[str, pa.Array], batch: EncodedBatch, records: Ints) -> Cells:
    """Returns these records' cells, with a status for each answered product, and nulls where a product has no data."""
    answered, no_hit = batch.answered.take(records, axis=1), batch.answered_no_hit.take(records, axis=1)
    has_data = (batch.held & ~batch.no_hit).take(records, axis=1)
    shown = {name: has_data[n] for n, product in enumerate(spec.products) for name in product.columns}
    shown |= {name: answered[product] for product, name in spec.marker_columns("as_of").items()}
    for name in shown.keys() & cells:
        cells[name] = overlay(shown[name], cells[name], None)
    for product, name in spec.marker_columns("status").items():
        cells[name] = status_cells(answered[product], no_hit[product])
    return cells


def _cells_at(cells: Cells, records: Ints) -> dict[str, pa.Array]:
    return {name: column.take(records) for name, column in cells.items()}

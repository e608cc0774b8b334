"""The night's first map over Arrow batches: settle the orders, decide, and stage the results. It has no Spark."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints, in_slices, scramble
from cate_spark.features.cell_maps import CELL_MAP
from cate_spark.features.encoder import EMPTY_ID, REPEATED_ID, Cells, Encoded, RowErrors
from cate_spark.model import Model
from cate_spark.model.certificate_check import compare_explored
from cate_spark.model.decide import FINAL, PROVISIONAL, Decisions, decide
from cate_spark.model.results import plan_columns, prediction_columns
from cate_spark.nightly.carrying import Carrying
from cate_spark.nightly.layout import (
    EVENT,
    LINE,
    RECORD,
    REJECT,
    RESPONSE,
    SUPPLIED,
    VENDOR_ANSWERS,
    read_responses,
)
from cate_spark.nightly.merging import Merged, Merging, credit_backups
from cate_spark.nightly.records import Columns, kept_inputs, planned, with_settled_types
from cate_spark.nightly.stats import RunStats, batch_stats
from cate_spark.orders.cap import bills_and_priorities
from cate_spark.orders.packing import unpack_orders
from cate_spark.orders.processor import Delivery, OrderProcessor
from cate_spark.orders.products import ProductChanges
from cate_spark.orders.runs import OPEN
from cate_spark.orders.state import ORDER, ORDERS, read_orders
from cate_spark.orders.table import COMPARED, EVENTS, OrderTable
from cate_spark.orders.vendor_answers import ANSWER, apply_answers
from cate_spark.policy.freshness import read_dates, without_stale_data
from cate_spark.policy.record_state import RecordState
from cate_spark.policy.rules import apply_rules, max_ages
from cate_spark.spec import EXPLORE_SHARE, EXPLORED
from cate_spark.spec.money import UNIT
from cate_spark.spec.operations import Operations, Rule

_BATCH_CELLS = 4_000_000  # records times products or columns
_EXPLORE_SALT = 1 << 32  # plus the seed; apart from every other use of the ids' hashes


@dataclass(frozen=True, eq=False)
class Scoring:
    """Its input has the table's columns c0..cN, those that `nightly.inputs` adds, and the cap's `tie_break_hash`."""

    model: Model
    names: tuple[str, ...]
    today: int
    operations: Operations
    rules: dict[int, Rule]  # by product
    changes: ProductChanges
    merging: Merging | None = None  # with vendor files or carried records
    carries: bool = False
    has_responses: bool = False

    def stage(self, batches: Iterator[pa.RecordBatch], stats: RunStats) -> Iterator[pa.RecordBatch]:
        size = max(1, _BATCH_CELLS // max(len(self.model.spec.orderable), len(self.model.encoder.columns)))
        for batch in in_slices(batches, size):
            yield pa.RecordBatch.from_pydict(self._stage_batch(batch, stats))

    def schema(self, inputs: pa.Schema) -> pa.Schema:
        """That of the staged table, for input of this schema."""
        nobody = self._stage_batch(pa.RecordBatch.from_pylist([], inputs), RunStats())
        return pa.RecordBatch.from_pydict(nobody).schema

    @cached_property
    def _processor(self) -> OrderProcessor:
        max_age = max_ages(self.model.spec, self.rules)
        return OrderProcessor(
            self.today, self.operations.orders, self.model.prices, self.model.spec.rounds, max_age
        )

    def _stage_batch(self, arrow: pa.RecordBatch, stats: RunStats) -> dict[str, pa.Array]:
        """A row for each incoming or carried record, and for each absent one that has orders."""
        size, spec, processor = len(arrow), self.model.spec, self._processor
        order_lists = self.changes.renaming(arrow["key"], unpack_orders(arrow))
        order_table, names = read_orders(spec, order_lists)
        responses = read_responses(order_table, _optional(arrow, "responses", pa.list_(RESPONSE)))
        vendor_answers = _optional(arrow, VENDOR_ANSWERS, pa.list_(ANSWER))
        dates = apply_answers(order_table, responses, vendor_answers)
        stats.add_vendor_rows(spec, vendor_answers.flatten())

        is_incoming, arrived = _flags(arrow["source"].is_valid()), _optional(arrow, "arrived", pa.date32())
        carrying = Carrying.of(self.operations.orders, self.today, arrived, is_incoming)
        is_present, merged = is_incoming | carrying.was_carried, self._merged(arrow)
        merged = replace(merged, cells=credit_backups(spec, merged.cells, order_table, responses, size))
        batch, delivery, accepted, rejects = self._read(arrow, merged, is_present, stats)
        self.changes.answer_overlapping(order_table, names, delivery, responses)
        if not self.has_responses:
            processor.answer_undated(order_table, delivery, responses)
        settled = processor.settle(order_table, responses, delivery, dates)
        state = processor.record_state(settled.order_table, settled.held, batch.price_levels)
        self.changes.block_overlapping(
            settled.order_table, names, state, self.today - processor.terms.review_days
        )
        explore = self.operations.explore
        draws = scramble(arrow["tie_break_hash"].to_numpy(), _EXPLORE_SALT + self.model.spec.seed)
        exploration = processor.exploration(settled.order_table, draws, explore.share if explore else 0)
        state = apply_rules(
            replace(state, explored=exploration.explored), self.rules, lambda alias: _flags(arrow[alias])
        )

        records = np.flatnonzero(accepted)
        fresh = without_stale_data(
            spec, batch, settled.held, is_stale=(settled.held != delivery.present).any()
        )
        # The ledger alone tells of a no-hit that came as a response.
        batch = fresh.with_answers(spec, state.held, fresh.answered_no_hit | (state.held & ~settled.held))
        scored = state
        if len(records) < size:
            batch, scored = batch.take(records), state.take(records)
        decisions = carrying.closing(decide(self.model, batch, scored), records)
        lines = replace(decisions.lines, record=records[decisions.lines.record])
        orders = processor.orders_for(settled.order_table, lines, state, exploration)
        bill, priority = bills_and_priorities(decisions, size, records)
        stats.add(batch_stats(self.model, batch, decisions, settled, bill, priority))
        if spec.bounds and scored.explored.any():
            self._test_certificate(decisions, scored.explored, records, settled.order_table, stats)
        stats.rows["explored"] += int(scored.explored.sum())
        if ORDERS in arrow.schema.names:
            is_new = accepted & (np.bincount(order_table.record, minlength=size) == 0)
            stats.sample_new_keys(arrow["key"], arrow["tie_break_hash"].to_numpy(), is_new, bill > 0)

        spread = pa.array(np.cumsum(accepted) - 1, mask=~accepted)
        plans, predictions = plan_columns(self.model, decisions), prediction_columns(self.model, decisions)
        kept = {}
        if self.operations.keep_records:
            rows = self._kept(arrow, merged.cells, records, scored, decisions, predictions, exploration.share)
            kept[RECORD] = rows.take(spread)
        if self.carries:
            is_open = np.zeros(size, bool)
            is_open[records] = decisions.status != FINAL
            kept[OPEN] = carrying.kept(spec, arrow["id"], merged, fresh, is_open, is_present & ~accepted)
            stats.rows.update(
                carried=int((is_present & ~is_incoming).sum()), open=size - kept[OPEN].null_count
            )
        if explore:
            predictions[EXPLORED] = pa.array(scored.explored)
        events = pa.array(EVENTS).take(settled.events.state)
        return {
            "id": arrow["id"],
            "key": arrow["key"],
            ORDERS: names.to_arrow(settled.order_table + orders.take(lines.is_order), ORDER, size),
            # How many of its orders stand even if the cap defers tonight's.
            "settled": pa.array(np.bincount(settled.order_table.record, minlength=size), pa.int32()),
            "events": names.to_arrow(settled.events, EVENT, size, event=events, amount=settled.amounts),
            **{name: column.take(spread) for name, column in predictions.items()},
            "lines": names.to_arrow(
                orders, LINE, size, cost=lines.cost, action=plans["action"], basis=plans["basis"]
            ),
            "bill": pa.array(bill),
            "priority": pa.array(priority, pa.int32()),
            "tie_break_hash": arrow["tie_break_hash"],
            "reject": rejects,
            **kept,
        }

    def _test_certificate(
        self, decisions: Decisions, explored: Flags, records: Ints, orders: OrderTable, stats: RunStats
    ) -> None:
        """Counts the explored records that have just got their full score, and marks them to count only once."""
        is_new = explored & np.isin(records, orders.record[orders.explored == 1])
        compared, wrong_bands = compare_explored(self.model, decisions, is_new)
        orders.explored[np.isin(orders.record, records[compared]) & (orders.explored == 1)] = COMPARED
        stats.rows["compared"] += len(compared)
        stats.wrongly_given.update(wrong_bands.tolist())

    def _kept(
        self,
        arrow: pa.RecordBatch,
        cells: Cells,
        records: Ints,
        state: RecordState,
        decisions: Decisions,
        predictions: Columns,
        shares: Ints,
    ) -> pa.StructArray:
        """For the accepted `records`, their rows of `records/`; null where they are provisional."""

        def with_rules(start: RecordState) -> RecordState:
            return apply_rules(start, self.rules, lambda alias: _flags(arrow[alias])[records])

        batch, cells = decisions.batch, {name: column.take(records) for name, column in cells.items()}
        if self.merging:
            cells = with_settled_types(self.model.encoder, cells, self.merging.names, len(records))
        waits = decisions.status == PROVISIONAL
        columns = {
            **kept_inputs(self.model.spec, cells, batch),
            EXPLORED: pa.array(state.explored),
            EXPLORE_SHARE: pa.array(shares[records] / UNIT),
            **planned(
                self.model, batch, state, predictions, np.flatnonzero(state.explored & ~waits), with_rules
            ),
        }
        return pa.StructArray.from_arrays(list(columns.values()), list(columns), mask=pa.array(waits))

    def _merged(self, arrow: pa.RecordBatch) -> Merged:
        cells = {name: arrow[f"c{index}"] for index, name in enumerate(self.names)}
        if not self.merging:
            return Merged(cells)
        return self.merging.merge(
            cells, *(_optional(arrow, name, CELL_MAP) for name in ("carried", SUPPLIED))
        )

    def _read(
        self, arrow: pa.RecordBatch, merged: Merged, is_present: Flags, stats: RunStats
    ) -> tuple[Encoded, Delivery, Flags, pa.Array]:
        """The records, their data, which are accepted, and why the others that are present are not."""
        cells, row_errors = merged.cells, RowErrors(len(arrow))
        row_errors.refused[:] = ~is_present
        problems = arrow["problem"]
        for problem in problems.drop_null().unique().to_pylist():
            column = self.model.spec.id if problem in (EMPTY_ID, REPEATED_ID) else None
            row_errors.add(_flags(pc.equal(problems, problem)), column, problem)
        batch, _ = self.model.encoder.encode(cells, row_errors=row_errors)
        as_of = read_dates(self.model.spec, cells, batch.answered, row_errors) if self.rules else {}

        accepted = ~row_errors.refused
        stats.add(RunStats(rows=Counter(rejected=len(row_errors.reasons)), rejects=row_errors.counted()))
        stats.add(RunStats(rejected_values=Counter(row_errors.reasons.values())))
        delivery = Delivery(batch.answered & accepted, batch.answered_no_hit, as_of, merged.is_news)
        return batch, delivery, accepted, _rejects(row_errors, arrow["source"])


def _rejects(row_errors: RowErrors, sources: pa.Array) -> pa.Array:
    records = np.array(sorted(row_errors.reasons), np.intp)
    files = sources.take(records).to_pylist()
    rows = [(file, *row_errors.reasons[record]) for file, record in zip(files, records.tolist(), strict=True)]
    position = np.full(len(sources), -1)
    position[records] = np.arange(len(records))
    return pa.array(rows, REJECT).take(pa.array(position, mask=position < 0))


def _optional(arrow: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    return arrow[name] if name in arrow.schema.names else pa.nulls(len(arrow), kind)


def _flags(column: pa.Array) -> Flags:
    return column.fill_null(False).to_numpy(zero_copy_only=False)

"""The night's first map over Arrow batches: settle the orders, decide, and stage the results. It has no Spark."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints, in_slices
from cate_spark.features.cells import to_days
from cate_spark.features.encoder import EMPTY_ID, REPEATED_ID, Cells, Encoded, RowErrors
from cate_spark.model import Model
from cate_spark.model.decide import Decisions, decide
from cate_spark.model.results import plan_columns, prediction_columns
from cate_spark.nightly.layout import (
    EVENT,
    LINE,
    REJECT,
    RESPONSE,
    read_responses,
    staged_schema,
)
from cate_spark.nightly.stats import RunStats, batch_stats
from cate_spark.orders.processor import Delivery, OrderProcessor
from cate_spark.orders.products import ProductChanges
from cate_spark.orders.state import ORDER, ORDERS, read_orders
from cate_spark.orders.table import EVENTS
from cate_spark.policy.record_state import INELIGIBLE, UNAVAILABLE, RecordState
from cate_spark.spec.operations import Orders, Rule

_BATCH_CELLS = 4_000_000  # records times products or columns
_PRIORITY_STEPS = 64  # per doubling of the gain per money
_REQUIRED_PRIORITY = 1 << 20


@dataclass(frozen=True, eq=False)
class Scoring:
    """Its input has the table's columns c0..cN, those that `nightly.inputs` adds, and the cap's `tie_break_hash`."""

    model: Model
    names: tuple[str, ...]
    today: int
    terms: Orders
    rules: dict[int, Rule]  # by product
    changes: ProductChanges

    def stage(self, batches: Iterator[pa.RecordBatch], stats: RunStats) -> Iterator[pa.RecordBatch]:
        schema = None
        size = max(1, _BATCH_CELLS // max(len(self.model.prices), len(self.model.encoder.columns)))
        for batch in in_slices(batches, size):
            schema = schema or self.schema(batch["id"].type)
            yield pa.RecordBatch.from_pydict(self._stage_batch(batch, stats), schema)

    def schema(self, id_type: pa.DataType) -> pa.Schema:
        nobody, _ = self.model.encoder.encode(dict.fromkeys(self.model.spec.free_columns, pa.nulls(0)))
        return staged_schema(id_type, prediction_columns(self.model, decide(self.model, nobody)))

    @cached_property
    def _processor(self) -> OrderProcessor:
        max_age = np.full(len(self.model.prices), np.inf)
        for product, rule in self.rules.items():
            max_age[product] = rule.max_age_days or np.inf
        return OrderProcessor(self.today, self.terms, self.model.prices, self.model.spec.rounds, max_age)

    def _stage_batch(self, arrow: pa.RecordBatch, stats: RunStats) -> dict[str, pa.Array]:
        size, processor = len(arrow), self._processor
        batch, delivery, accepted, rejects = self._read(arrow, stats)
        order_lists = self.changes.renaming(arrow["key"], _optional(arrow, ORDERS, ORDER))
        order_table, names = read_orders(self.model.spec, order_lists)
        responses = read_responses(order_table, _optional(arrow, "responses", RESPONSE))
        self.changes.answer_overlapping(order_table, names, delivery, responses)
        settled = processor.settle(order_table, responses, delivery)
        state = processor.record_state(settled.order_table, settled.held)
        self.changes.block_overlapping(settled.order_table, names, state, self.today - self.terms.review_days)
        state = self._ruled(state, arrow)

        records = np.flatnonzero(accepted)
        if (settled.held != delivery.present).any():
            batch = batch.holding(settled.held)
        batch = replace(batch, held=state.held, no_hit=batch.no_hit | (state.held & ~settled.held))
        if len(records) < size:
            batch, state = batch.take(records), state.take(records)
        decisions = decide(self.model, batch, state)
        lines = replace(decisions.lines, record=records[decisions.lines.record])
        orders = processor.orders_for(settled.order_table, lines, settled.held.shape)
        bill, priority = _bills(decisions, size, records)
        stats.add(batch_stats(self.model, batch, decisions, settled, bill, priority))
        if ORDERS in arrow.schema.names:
            is_new = accepted & _flags(arrow[ORDERS].is_null())
            stats.sample_new_keys(arrow["key"], arrow["tie_break_hash"].to_numpy(), is_new, bill > 0)

        spread = pa.array(np.cumsum(accepted) - 1, mask=~accepted)
        plans = plan_columns(self.model, decisions)
        events = pa.array(EVENTS).take(settled.events.state)
        return {
            "id": arrow["id"],
            "key": arrow["key"],
            ORDERS: names.to_arrow(settled.order_table + orders.take(lines.is_order), ORDER, size),
            "settled": pa.array(np.bincount(settled.order_table.record, minlength=size), pa.int32()),
            "events": names.to_arrow(settled.events, EVENT, size, event=events, amount=settled.amounts),
            **{
                name: column.take(spread)
                for name, column in prediction_columns(self.model, decisions).items()
            },
            "lines": names.to_arrow(
                orders, LINE, size, cost=lines.cost, action=plans["action"], basis=plans["basis"]
            ),
            "bill": pa.array(bill),
            "priority": pa.array(priority, pa.int32()),
            "tie_break_hash": arrow["tie_break_hash"],
            "reject": rejects,
        }

    def _read(self, arrow: pa.RecordBatch, stats: RunStats) -> tuple[Encoded, Delivery, Flags, pa.Array]:
        """The records, their data, which are accepted, and why the other incoming ones are not."""
        cells = {name: arrow[f"c{index}"] for index, name in enumerate(self.names)}
        incoming = _flags(arrow["source"].is_valid())
        row_errors = RowErrors(len(arrow))
        row_errors.refused[:] = ~incoming
        problems = arrow["problem"]
        for problem in problems.drop_null().unique().to_pylist():
            column = self.model.spec.id if problem in (EMPTY_ID, REPEATED_ID) else None
            row_errors.add(_flags(pc.equal(problems, problem)), column, problem)
        batch, _ = self.model.encoder.encode(cells, row_errors=row_errors)
        as_of = self._dates(cells, batch.held, row_errors)

        accepted = ~row_errors.refused
        stats.add(
            RunStats(
                rows=Counter(rejected=len(row_errors.reasons)), rejects=Counter(row_errors.reasons.values())
            )
        )
        delivery = Delivery(batch.held & accepted, batch.no_hit, as_of)
        return batch, delivery, accepted, _rejects(row_errors, arrow["source"])

    def _dates(self, cells: Cells, held: Flags, row_errors: RowErrors) -> dict[int, np.ndarray]:
        dates = {}
        for product, name in self.model.spec.marker_columns("as_of").items() if self.rules else ():
            if name in cells:
                days, unreadable = to_days(cells[name])
                row_errors.add(
                    unreadable & held[product], name, "{} is not a date like 2025-01-31", cells[name]
                )
                dates[product] = np.floor(days)
        return dates

    def _ruled(self, state: RecordState, arrow: pa.RecordBatch) -> RecordState:
        for product, rule in self.rules.items():
            if rule.eligible:
                state.forbid(product, ~_flags(arrow[f"eligible{product}"]), INELIGIBLE)
            if not rule.available:
                state.forbid(product, True, UNAVAILABLE)
            if rule.required:
                state.required[product] = _flags(arrow[f"required{product}"])
        return state


def _bills(decisions: Decisions, size: int, records: Ints) -> tuple[Ints, Ints]:
    """What each record orders tonight, and its place in the queue under a cap."""
    lines = decisions.lines
    ordering = records[lines.record[lines.is_order]]
    bill, gain = np.zeros(size, np.int64), np.zeros(size)
    np.add.at(bill, ordering, lines.cost[lines.is_order])
    gain[records] = decisions.gain
    priority = np.round(_PRIORITY_STEPS * np.log2(np.maximum(gain / np.maximum(bill, 1), 1e-30))).astype(
        np.int32
    )
    priority[ordering[lines.required[lines.is_order]]] = _REQUIRED_PRIORITY
    return bill, priority


def _rejects(row_errors: RowErrors, sources: pa.Array) -> pa.Array:
    records = np.array(sorted(row_errors.reasons), np.intp)
    files = sources.take(records).to_pylist()
    rows = [(file, *row_errors.reasons[record]) for file, record in zip(files, records.tolist(), strict=True)]
    position = np.full(len(sources), -1)
    position[records] = np.arange(len(records))
    return pa.array(rows, REJECT).take(pa.array(position, mask=position < 0))


def _optional(arrow: pa.RecordBatch, name: str, item: pa.DataType) -> pa.ListArray:
    return arrow[name] if name in arrow.schema.names else pa.nulls(len(arrow), pa.list_(item))


def _flags(column: pa.Array) -> Flags:
    return column.fill_null(False).to_numpy(zero_copy_only=False)

"""The night's first map over Arrow batches: settle the books, decide, and stage the results. It has no Spark."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.core.arrays import Flags, Ints, in_slices
from cate_spark.core.book import EVENTS, Clerk, Delivery
from cate_spark.core.cells import to_days
from cate_spark.core.decide import Decisions, decide
from cate_spark.core.encoder import EMPTY_ID, REPEATED_ID, Cells, Encoded, Refusals
from cate_spark.core.holdings import INELIGIBLE, UNAVAILABLE, Holdings
from cate_spark.core.model import Model
from cate_spark.core.results import plan_columns, prediction_columns
from cate_spark.core.spec import Orders, Rule
from cate_spark.nightly.layout import (
    EVENT,
    LINE,
    ORDER,
    REJECT,
    RESPONSE,
    read_book,
    read_responses,
    staged_schema,
)
from cate_spark.nightly.tally import Tally, tally_batch

_BATCH_CELLS = 4_000_000  # records times products or columns
_PRIORITY_STEPS = 64  # per doubling of the gain per money
_REQUIRED_PRIORITY = 1 << 20


@dataclass(frozen=True, eq=False)
class Scoring:
    """Its input has the table's columns c0..cN, those that `nightly.inputs` adds, and the cap's `ticket`."""

    model: Model
    names: tuple[str, ...]
    today: int
    terms: Orders
    rules: dict[int, Rule]  # by product

    def stage(self, batches: Iterator[pa.RecordBatch], tally: Tally) -> Iterator[pa.RecordBatch]:
        schema = None
        size = max(1, _BATCH_CELLS // max(len(self.model.prices), len(self.model.encoder.columns)))
        for batch in in_slices(batches, size):
            schema = schema or self.schema(batch["id"].type)
            yield pa.RecordBatch.from_pydict(self._stage_batch(batch, tally), schema)

    def schema(self, id_type: pa.DataType) -> pa.Schema:
        nobody, _ = self.model.encoder.encode(dict.fromkeys(self.model.spec.free_columns, pa.nulls(0)))
        return staged_schema(id_type, prediction_columns(self.model, decide(self.model, nobody)))

    @cached_property
    def _clerk(self) -> Clerk:
        max_age = np.full(len(self.model.prices), np.inf)
        for product, rule in self.rules.items():
            max_age[product] = rule.max_age_days or np.inf
        return Clerk(self.today, self.terms, self.model.prices, self.model.spec.rounds, max_age)

    def _stage_batch(self, arrow: pa.RecordBatch, tally: Tally) -> dict[str, pa.Array]:
        size, clerk = len(arrow), self._clerk
        batch, delivery, accepted, rejects = self._read(arrow, tally)
        book, vocabulary = read_book(self.model.spec, _optional(arrow, "book", ORDER))
        responses = read_responses(book, _optional(arrow, "responses", RESPONSE))
        settled = clerk.settle(book, responses, delivery)
        state = self._ruled(clerk.holdings(settled.book, settled.held), arrow)

        records = np.flatnonzero(accepted)
        if (settled.held != delivery.present).any():
            batch = batch.holding(settled.held)
        batch = replace(batch, held=state.held, no_hit=batch.no_hit | (state.held & ~settled.held))
        if len(records) < size:
            batch, state = batch.take(records), state.take(records)
        decisions = decide(self.model, batch, state)
        lines = replace(decisions.lines, record=records[decisions.lines.record])
        orders = clerk.orders_for(settled.book, lines, settled.held.shape)
        bill, priority = _bills(decisions, size, records)
        tally.add(tally_batch(self.model, batch, decisions, settled, bill, priority))

        spread = pa.array(np.cumsum(accepted) - 1, mask=~accepted)
        plans = plan_columns(self.model, decisions)
        events = pa.array(EVENTS).take(settled.events.state)
        return {
            "id": arrow["id"],
            "key": arrow["key"],
            "book": vocabulary.to_arrow(settled.book + orders.take(lines.is_order), ORDER, size),
            "settled": pa.array(np.bincount(settled.book.record, minlength=size), pa.int32()),
            "events": vocabulary.to_arrow(settled.events, EVENT, size, event=events, amount=settled.amounts),
            **{
                name: column.take(spread)
                for name, column in prediction_columns(self.model, decisions).items()
            },
            "lines": vocabulary.to_arrow(
                orders, LINE, size, cost=lines.cost, action=plans["action"], basis=plans["basis"]
            ),
            "bill": pa.array(bill),
            "priority": pa.array(priority, pa.int32()),
            "ticket": arrow["ticket"],
            "reject": rejects,
        }

    def _read(self, arrow: pa.RecordBatch, tally: Tally) -> tuple[Encoded, Delivery, Flags, pa.Array]:
        """The records, their data, which are accepted, and why the other incoming ones are not."""
        cells = {name: arrow[f"c{index}"] for index, name in enumerate(self.names)}
        incoming = _flags(arrow["source"].is_valid())
        refusals = Refusals(len(arrow))
        refusals.refused[:] = ~incoming
        problems = arrow["problem"]
        for problem in problems.drop_null().unique().to_pylist():
            column = self.model.spec.id if problem in (EMPTY_ID, REPEATED_ID) else None
            refusals.add(_flags(pc.equal(problems, problem)), column, problem)
        batch, _ = self.model.encoder.encode(cells, refusals=refusals)
        as_of = self._dates(cells, batch.held, refusals)

        accepted = ~refusals.refused
        tally.add(
            Tally(rows=Counter(rejected=len(refusals.reasons)), rejects=Counter(refusals.reasons.values()))
        )
        delivery = Delivery(batch.held & accepted, batch.no_hit, as_of)
        return batch, delivery, accepted, _rejects(refusals, arrow["source"])

    def _dates(self, cells: Cells, held: Flags, refusals: Refusals) -> dict[int, np.ndarray]:
        dates = {}
        for product, name in self.model.spec.marker_columns("as_of").items() if self.rules else ():
            if name in cells:
                days, unreadable = to_days(cells[name])
                refusals.add(
                    unreadable & held[product], name, "{} is not a date like 2025-01-31", cells[name]
                )
                dates[product] = np.floor(days)
        return dates

    def _ruled(self, state: Holdings, arrow: pa.RecordBatch) -> Holdings:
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


def _rejects(refusals: Refusals, sources: pa.Array) -> pa.Array:
    records = np.array(sorted(refusals.reasons), np.intp)
    files = sources.take(records).to_pylist()
    rows = [(file, *refusals.reasons[record]) for file, record in zip(files, records.tolist(), strict=True)]
    position = np.full(len(sources), -1)
    position[records] = np.arange(len(records))
    return pa.array(rows, REJECT).take(pa.array(position, mask=position < 0))


def _optional(arrow: pa.RecordBatch, name: str, item: pa.DataType) -> pa.ListArray:
    return arrow[name] if name in arrow.schema.names else pa.nulls(len(arrow), pa.list_(item))


def _flags(column: pa.Array) -> Flags:
    return column.fill_null(False).to_numpy(zero_copy_only=False)

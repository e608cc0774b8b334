"""`orders.carry_open`: the records that are not final, kept with their cells until the next night."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.features.cell_tables import overlay, stack
from cate_spark.features.encoder import Cells, Encoded
from cate_spark.model.decide import FINAL, INCOMPLETE, Decisions
from cate_spark.nightly.buckets import Facts
from cate_spark.nightly.merging import MergedCells
from cate_spark.orders.open_records import open_rows
from cate_spark.policy.plan_lines import PlanLines
from cate_spark.spec import Spec
from cate_spark.spec.operations import Orders


@dataclass(frozen=True, eq=False)
class CarryStatus:
    """Where each record of a batch stands with being carried.

    With the key switched off, nobody new is carried, and the others are until they close.
    """

    terms: Orders
    was_carried: Flags
    arrived: Ints
    is_due: Flags  # to be written once more, and dropped

    @classmethod
    def of(cls, terms: Orders, today: int, arrived: pa.Array, is_incoming: Flags) -> CarryStatus:
        """A record that is sent again once its time is up arrives anew."""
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

    def rows_to_carry(
        self,
        spec: Spec,
        facts: Facts,
        merged: MergedCells,
        batch: Encoded,
        is_open: Flags,
        is_rejected: Flags,
    ) -> pa.Table:
        """Returns the records that stay open. `batch` says what each has that is not stale."""

        def rows(records: Ints, cells: Cells) -> pa.Table:
            arrived = pa.array(self.arrived[records], pa.int32()).view(pa.date32())
            filled = {name: column for name, column in cells.items() if column.null_count < len(records)}
            return open_rows(facts.keys.take(records), facts.ids.take(records), arrived, filled)

        staying = np.flatnonzero(is_open & ~self.is_due & (self.was_carried | self.terms.carry_open))
        tables = [rows(staying, _held(spec, _take(merged.cells, staying), batch, staying))]
        if len(unchanged := np.flatnonzero(is_rejected & ~self.is_due & self.was_carried)):
            tables.append(rows(unchanged, _take(merged.without_incoming or {}, unchanged)))
        return stack(tables)


def _take(cells: Cells, records: Ints) -> dict[str, pa.Array]:
    return {name: column.take(records) for name, column in cells.items()}


def _held(spec: Spec, cells: dict[str, pa.Array], batch: Encoded, records: Ints) -> Cells:
    """Returns the cells of these records with a status for each product that is held, and no cell of any other."""
    answered, no_hit, has_data = (
        flags.take(records, axis=1)
        for flags in (batch.answered, batch.answered_no_hit, batch.held & ~batch.no_hit)
    )
    shown = {name: has_data[n] for n, product in enumerate(spec.products) for name in product.columns}
    shown |= {name: answered[product] for product, name in spec.marker_columns("as_of").items()}
    for name in shown.keys() & cells:
        cells[name] = overlay(shown[name], cells[name], None)
    for product, name in spec.marker_columns("status").items():
        answers = pa.array(no_hit[product].view(np.int8), mask=~answered[product])
        cells[name] = pa.array(["hit", "no_hit"]).take(answers)
    return cells

"""`orders.carry_open`: the records that are not final, kept with their cells until the next night."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.features.cell_maps import CELL_MAP, to_maps
from cate_spark.features.cells import to_text
from cate_spark.features.encoder import Cells, Encoded
from cate_spark.model.decide import FINAL, INCOMPLETE, Decisions
from cate_spark.nightly.merging import Merged
from cate_spark.policy.plan_lines import PlanLines
from cate_spark.spec import Spec
from cate_spark.spec.operations import Orders

# Stored from night to night: a change here is a new ledger format.
CARRIED = pa.struct([("carried_id", pa.string()), ("arrived", pa.date32()), ("carried", CELL_MAP)])
OPEN_RECORDS = pa.schema([("key", pa.string()), *CARRIED])


@dataclass(frozen=True, eq=False)
class Carrying:
    """Of one batch. With the key switched off, nobody new is carried, and the others are until they close."""

    terms: Orders
    was_carried: Flags
    arrived: Ints
    is_due: Flags  # to be written once more, and dropped

    @classmethod
    def of(cls, terms: Orders, today: int, arrived: pa.Array, is_incoming: Flags) -> Carrying:
        """A record that is sent again once its time is up arrives anew."""
        days = arrived.view(pa.int32()).fill_null(today).to_numpy()
        is_over = today - days >= terms.review_days
        was_carried = arrived.is_valid().to_numpy(zero_copy_only=False)
        return cls(terms, was_carried, np.where(is_over, today, days), is_over & ~is_incoming)

    def closing(self, decisions: Decisions, records: Ints) -> Decisions:
        """Those whose time is up order nothing more. `decisions` are of these `records`."""
        ends = self.is_due[records] & (decisions.status != FINAL)
        if not ends.any():
            return decisions
        lines = PlanLines(*(each[~ends[decisions.lines.record]] for each in vars(decisions.lines).values()))
        return replace(decisions, status=np.where(ends, np.int8(INCOMPLETE), decisions.status), lines=lines)

    def kept(
        self, spec: Spec, ids: pa.Array, merged: Merged, batch: Encoded, is_open: Flags, is_rejected: Flags
    ) -> pa.Array:
        """CARRIED for each record, or null. `batch` says what each has that is not stale."""
        staying = np.flatnonzero(is_open & ~self.is_due & (self.was_carried | self.terms.carry_open))
        unchanged = np.flatnonzero(is_rejected & ~self.is_due & self.was_carried)
        records = np.concatenate([staying, unchanged])
        parts = [
            (_held(spec, _take(merged.cells, staying), batch.take(staying)), len(staying)),
            (_take(merged.without_incoming or {}, unchanged), len(unchanged)),
        ]
        own_ids = ids.take(records)
        fields = (
            to_text(own_ids)
            if ids.type == pa.string()
            else pa.nulls(len(records), pa.string()),  # else its key will do
            pa.array(self.arrived[records], pa.int32()).view(pa.date32()),
            pa.concat_arrays([to_maps(*part) for part in parts]),
        )
        place = np.full(len(ids), -1)
        place[records] = np.arange(len(records))
        return pa.StructArray.from_arrays(fields, fields=list(CARRIED)).take(pa.array(place, mask=place < 0))


def _take(cells: Cells, records: Ints) -> dict[str, pa.Array]:
    return {name: column.take(records) for name, column in cells.items()}


def _held(spec: Spec, cells: dict[str, pa.Array], batch: Encoded) -> Cells:
    """With a status for each product that is held, and no cell of any other."""
    shown = {
        name: batch.held[n] & ~batch.no_hit[n]
        for n, product in enumerate(spec.products)
        for name in product.columns
    }
    shown |= {name: batch.answered[product] for product, name in spec.marker_columns("as_of").items()}
    for name in shown.keys() & cells:
        cells[name] = pc.if_else(shown[name], cells[name], pa.scalar(None, cells[name].type))
    for product, name in spec.marker_columns("status").items():
        answers = pa.array(batch.answered_no_hit[product].view(np.int8), mask=~batch.answered[product])
        cells[name] = pa.array(["hit", "no_hit"]).take(answers)
    return cells

"""Carrying: keeping a record that is not final, with its cells (input values), until the next night.

It is switched on by `orders.carry_open`, and lasts at most `orders.review_days` from the record's arrival.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.config.operations import Orders
from cate_spark.config.spec import Spec
from cate_spark.data.cell_tables import is_not_null, overlay, stack
from cate_spark.data.encoder import Cells, EncodedBatch
from cate_spark.ledger.state import as_dates, open_rows
from cate_spark.nightly.buckets import Facts
from cate_spark.nightly.merging import MergedCells, status_cells


@dataclass(frozen=True, eq=False)
class CarryStatus:
    """Since when each record has been open, and whether it may stay so."""

    arrived: Ints
    is_due: Flags  # open for `review_days`, so its time is up: it is written once more, and dropped
    may_stay: Flags  # turning `carry_open` off does not drop those that are already carried

    @classmethod
    def of(cls, terms: Orders, today: int, facts: Facts) -> CarryStatus:
        """Returns the status on this day. A record that is sent again once its time is up counts as arriving today."""
        days = facts.arrived.view(pa.int32()).fill_null(today).to_numpy()
        is_over = today - days >= terms.review_days
        is_due = is_over & ~facts.is_incoming
        may_stay = ~is_due & ((facts.was_carried & ~facts.is_recalled) | terms.carry_open)
        return cls(np.where(is_over & facts.is_incoming, today, days), is_due, may_stay)

    def rows(
        self,
        spec: Spec,
        facts: Facts,
        merged: MergedCells,
        fresh: EncodedBatch,
        is_open: Flags,
        is_rejected: Flags,
    ) -> pa.Table:
        """Returns the rows of the ledger's `open` table. `fresh` has the records without their stale data.

        A record whose incoming row is rejected stays as it was. One that is rejected for its carried cells closes.
        """
        staying, statuses = np.flatnonzero(is_open & self.may_stay), spec.marker_columns("status")
        shown = _shown_cells(spec, fresh, staying)
        # Most columns are of products that none of these records has.
        unheld = {name for name, flags in shown.items() if not flags.any()}.union(statuses.values())
        cells = {name: column.take(staying) for name, column in merged.cells.items() if name not in unheld}
        cells |= {name: overlay(shown[name], cells[name], None) for name in shown.keys() & cells}
        for product, name in statuses.items():
            if (is_answered := fresh.answered[product].take(staying)).any():
                cells[name] = status_cells(is_answered, fresh.answered_no_hit[product].take(staying))
        unflagged = unheld.union(spec.marker_columns("as_of").values())
        names = [name for name in dict.fromkeys([*cells, *merged.names]) if name not in unflagged]
        tables = [
            self._rows(facts, staying, merged, cells, {name: shown.get(name, np.True_) for name in names})
        ]

        stays = is_rejected & facts.is_incoming & facts.was_carried & ~facts.is_recalled
        if merged.without_incoming and len(unchanged := np.flatnonzero(stays)):
            earlier = merged.without_incoming()
            cells = {name: column.take(unchanged) for name, column in earlier.cells.items()}
            tables.append(
                self._rows(facts, unchanged, earlier, cells, dict.fromkeys(earlier.names, np.True_))
            )
        return stack(tables)

    def _rows(
        self,
        facts: Facts,
        records: Ints,
        merged: MergedCells,
        cells: Cells,
        applies: Mapping[str, Flags | np.bool_],
    ) -> pa.Table:
        """Returns rows with these cells. A null is flagged as empty if it is known, and its column `applies` there."""
        is_empty = {}
        for name, flags in applies.items():
            flags = flags & (~is_not_null(cells[name]) if name in cells else np.ones(len(records), bool))
            if flags.any() and name in merged.unknown:
                flags &= ~merged.unknown[name][records]
            if flags.any():
                is_empty[name] = pa.array(flags)
        filled = {name: column for name, column in cells.items() if column.null_count < len(records)}
        keys, ids = facts.keys.take(records), facts.ids.take(records)
        return open_rows(keys, ids, as_dates(self.arrived[records]), filled, is_empty)


def _shown_cells(spec: Spec, batch: EncodedBatch, records: Ints) -> dict[str, Flags]:
    """Returns, for each column of a product, which of these records have the answer that it belongs to."""
    has_data, answered = (
        (batch.held & ~batch.no_hit).take(records, axis=1),
        batch.answered.take(records, axis=1),
    )
    shown = {name: has_data[n] for n, product in enumerate(spec.products) for name in product.columns}
    return shown | {name: answered[product] for product, name in spec.marker_columns("as_of").items()}

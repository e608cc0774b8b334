"""Final results that stay, for records that are sent again without the data that vendors' files brought.

Once such a record is final its cells (input values) leave the ledger, but the ledger's `closed` table remembers its row
of `predictions` and a hash of its inputs, which are its free columns and those that rules read. If it comes again with
the same inputs, it gets that row again. If they have changed, it needs the cells that its run kept in `records/`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.data.cell_tables import cells_of, flat, is_not_null, is_true, row_hashes, with_cells
from cate_spark.data.encoder import Cells
from cate_spark.ledger.absences import Absences
from cate_spark.ledger.orders import HIT
from cate_spark.ledger.state import CLOSED_SCHEMA, RESULT
from cate_spark.model.columns import decoded

MODEL_VERSION = "model_version"  # a result's column that names the version that gave it


@dataclass(frozen=True, eq=False)
class ClosedRecords:
    """What becomes of each record of a batch that an earlier night made final."""

    rows: pa.Table  # each record's row of the `closed` table, which is null if it has none
    is_closed: Flags
    is_kept: Flags  # it has come again unchanged, and keeps its result
    needs_cells: Flags  # it has come again changed, and cannot be scored without its earlier data

    @classmethod
    def of(
        cls, rows: pa.Table, cells: Cells, came: Flags, is_corrected: Flags, absences: Absences
    ) -> ClosedRecords:
        """Returns the outcomes. `came` flags the readable incoming records, and `cells` are tonight's."""
        is_closed, orders, size = is_not_null(flat(rows["key"])), absences.orders, len(rows)
        if not (is_closed & (came | is_corrected)).any():
            return cls(rows, is_closed, np.zeros(size, bool), np.zeros(size, bool))
        # No inputs match a result that a correction has outdated.
        hashes = pc.if_else(is_corrected, 0, flat(rows["inputs_hash"]))
        rows = rows.set_column(CLOSED_SCHEMA.get_field_index("inputs_hash"), "inputs_hash", hashes)
        lacking = absences.lacks_answer & (orders.values_hash != 0)
        is_resent = is_closed & came & orders.of_records(lacking, size)
        is_kept = np.zeros(size, bool)
        for inputs in rows["inputs"].filter(is_resent).unique().to_pylist():
            if set(names := json.loads(inputs)) <= cells.keys():
                records = np.flatnonzero(is_resent & is_true(flat(pc.equal(rows["inputs"], inputs))))
                is_kept[records] = _hashes(cells, names, records) == hashes.take(records).to_numpy()
        lacks_data = orders.of_records(lacking & (orders.state == HIT), size)
        return cls(rows, is_closed, is_kept, is_resent & lacks_data & ~is_kept)

    @property
    def kept_results(self) -> dict[str, pa.Array]:
        """The columns of `predictions`, and MODEL_VERSION, for the records that keep their results."""
        return cells_of(self.rows.filter(self.is_kept), RESULT)


def closed_rows(
    keys: pa.Array, cells: Cells, inputs: Sequence[str], records: Ints, results: Cells
) -> pa.Table:
    """Returns rows of the `closed` table for these records. `results` has their columns of `predictions`."""
    names = [name for name in sorted(inputs) if name in cells]
    own = [keys.take(records), pa.repeat(json.dumps(names), len(records)), _hashes(cells, names, records)]
    rows = pa.Table.from_arrays(own, schema=CLOSED_SCHEMA)
    return with_cells(rows, {name: decoded(column) for name, column in results.items()}, RESULT)


def as_predictions(results: Cells, ids: pa.Array, schema: pa.Schema) -> pa.Table:
    """Returns stored results as rows of tonight's `predictions`. A column that they lack or cannot fill is null."""

    def column(field: pa.Field) -> pa.Array:
        is_coded = pa.types.is_dictionary(field.type)
        try:
            cells = results[field.name].cast(field.type.value_type if is_coded else field.type)
        except (KeyError, pa.ArrowException):
            return pa.nulls(len(ids), field.type)
        return cells.dictionary_encode().cast(field.type) if is_coded else cells

    return pa.Table.from_arrays([ids, *map(column, list(schema)[1:])], schema=schema)


def _hashes(cells: Cells, names: Sequence[str], records: Ints) -> Ints:
    return row_hashes({name: cells[name].take(records) for name in names}, np.ones(len(records), np.int64))

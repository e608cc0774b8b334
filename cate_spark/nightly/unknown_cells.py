"""Records that lack a column because it was not asked for when they, or their vendor's answers, came.

Such a cell is unknown, which is not the same as empty: scoring it as a missing value would give a wrong result. A
product (paid data) with an unknown column is not used, and a record with an unknown column of its own is not decided.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags
from cate_spark.config.spec import Spec
from cate_spark.data.cell_tables import overlay
from cate_spark.data.column import FREE
from cate_spark.data.encoder import Cells, EncodedBatch, Encoder
from cate_spark.nightly.merging import MergedCells


@dataclass(frozen=True, eq=False)
class UnknownCells:
    """The records of a batch that lack a column which tonight's model or rules need."""

    spec: Spec
    lacks_inputs: Flags  # [record]: a free column, or one that a rule reads
    lacks_columns: Flags  # [orderable, record]: a column of that product or backup, whose other data it has
    counts: Counter[str]  # how many records lack each column

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        inputs: Sequence[str],
        merged: MergedCells,
        batch: EncodedBatch,
        is_present: Flags,
    ) -> UnknownCells:
        """Returns what the records lack. `inputs` names their own columns, and `batch` says what they hold."""
        spec, counts = encoder.spec, Counter[str]()
        lacks, is_hit = np.zeros((len(spec.products) + 1, len(batch)), bool), batch.held & ~batch.no_hit
        owners = dict.fromkeys(inputs, FREE) | {column.name: column.product for column in encoder.columns}
        for name in owners.keys() & merged.unknown:
            flags = merged.unknown[name] & is_present & (owners[name] == FREE or is_hit[owners[name]])
            lacks[owners[name]] |= flags
            counts[name] = int(np.count_nonzero(flags))
        lacks_columns = lacks[spec.primary_of] & batch.answered & ~batch.answered_no_hit
        return cls(spec, lacks[FREE], lacks_columns, +counts)

    def without_products(self, cells: Cells) -> Cells:
        """Returns the cells with nulls for each product that lacks a column, as if its data had not come."""
        spec, cells, statuses = self.spec, dict(cells), self.spec.marker_columns("status")
        for source in np.flatnonzero(self.lacks_columns.any(axis=1)).tolist():
            for name in cells.keys() & {
                *spec.products[spec.primary_of[source]].columns,
                statuses.get(source),
            }:
                cells[name] = overlay(self.lacks_columns[source], None, cells[name])
        return cells

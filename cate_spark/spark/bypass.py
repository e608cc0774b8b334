"""The columns of a Parquet table that go round the JVM.

To hand Python a column, Spark turns it into rows and then back, which takes longer than scoring it. So Spark
filters, joins and shuffles each row's address, and the worker reads the cells there from the file itself.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from cate_spark.spark.batches import Batches, in_slices
from cate_spark.store.cursor import Cursor
from cate_spark.store.locations import TableFile
from cate_spark.store.parquet import ParquetPart

_BATCH_CELLS = 1_200_000
_READER_BYTES = 160 << 20


@dataclass(frozen=True)
class Bypass:
    files: Mapping[str, tuple[TableFile, str]] = field(default_factory=dict)  # as a Cursor wants them
    columns: Mapping[str, pa.Field] = field(default_factory=dict)  # by their labels in the frame
    most_columns: int = 0  # that fit in a worker's memory at once

    @classmethod
    def of(cls, parts: Sequence[ParquetPart], columns: Mapping[str, pa.Field]) -> Bypass:
        files = {part.file.name: (part.file, part.footer) for part in parts}
        return cls(files, columns, _READER_BYTES // max(part.bytes_to_read_a_column for part in parts))

    def among(self, labels: Collection[str]) -> Bypass:
        kept = [label for label in labels if label in self.columns][: self.most_columns]
        return replace(self, columns={label: self.columns[label] for label in kept})

    def restore(self, batches: Batches, labels: list[str]) -> Batches:
        """The columns in `labels`, from batches that have the others, and the address in `source` and `row`."""
        cursor = Cursor(self.files, pa.schema(self.columns.values()))
        for batch in in_slices(batches, max(1, _BATCH_CELLS // len(labels))):
            cells = dict(zip(self.columns, cursor.take(batch["source"], batch["row"]), strict=True))
            cells.update(zip(batch.schema.names, batch.columns, strict=True))
            yield pa.RecordBatch.from_arrays([cells[label] for label in labels], labels)

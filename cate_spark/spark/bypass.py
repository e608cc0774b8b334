"""The `Bypass`: the columns of a Parquet table that Python workers read from the files, and not through the JVM.

To hand Python a column, Spark turns it into rows and then back, which takes longer than scoring it. So Spark only
filters, joins and shuffles each row's address, which is its file and its row number, and the worker reads the values.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from cate_spark.arrays import in_slices
from cate_spark.readers.parquet import FilesByName, ParquetPart, RowCursor
from cate_spark.readers.tables import read_part, read_pools
from cate_spark.spark.batches import Batches

_BATCH_CELLS = 1_200_000
_READER_BYTES = 160 << 20


@dataclass(frozen=True)
class Bypass:
    """The columns that workers read for themselves, keyed by their labels (DataFrame names). The default has none."""

    files: FilesByName = field(default_factory=dict)
    columns: Mapping[str, pa.Field] = field(default_factory=dict)
    # A pool is a group of columns that is read as one flag, which says whether any of them has a value.
    pools: Mapping[str, Sequence[str]] = field(default_factory=dict)
    most_columns: int = 0  # how many columns fit in a worker's memory at once; pools need almost no memory

    @classmethod
    def of(
        cls, parts: Sequence[ParquetPart], columns: Mapping[str, pa.Field], pools: Mapping[str, Sequence[str]]
    ) -> Bypass:
        """Returns the bypass for these files, with `most_columns` set by the file that needs the most memory."""
        files = {part.file.name: (part.file, part.footer) for part in parts}
        return cls(files, columns, pools, _READER_BYTES // max(part.bytes_to_read_a_column for part in parts))

    @property
    def labels(self) -> list[str]:
        return [*self.columns, *self.pools]

    @property
    def width(self) -> int:
        """The number of the files' columns that Spark need not read."""
        return len(self.columns) + sum(map(len, self.pools.values()))

    def among(self, labels: Collection[str]) -> Bypass:
        """Returns the bypass for only these labels, with no more columns than fit in a worker's memory."""
        kept = [label for label in labels if label in self.columns][: self.most_columns]
        pools = {label: pool for label, pool in self.pools.items() if label in labels}
        return replace(self, columns={label: self.columns[label] for label in kept}, pools=pools)

    def restore(self, batches: Batches, labels: list[str]) -> Batches:
        """Yields batches of all `labels`, adding the bypassed columns at the addresses in `source` and `row`."""
        cursors = list(self._cursors())
        for batch in in_slices(batches, max(1, _BATCH_CELLS // len(labels))):
            taken = [column for cursor in cursors for column in cursor.take(batch["source"], batch["row"])]
            cells = dict(zip([*self.labels, *batch.schema.names], [*taken, *batch.columns], strict=True))
            yield pa.RecordBatch.from_arrays([cells[label] for label in labels], labels)

    def _cursors(self) -> Iterator[RowCursor]:
        if self.columns:
            schema = pa.schema(self.columns.values())
            yield RowCursor(self.files, schema, partial(read_part, names=schema.names))
        if self.pools:
            schema = pa.schema(dict.fromkeys(self.pools, pa.bool_()))
            yield RowCursor(self.files, schema, partial(read_pools, pools=list(self.pools.values())))

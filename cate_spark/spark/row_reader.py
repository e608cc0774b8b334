"""The reading of a nightly run's tables through Spark's own reader, row by row.

That is the way for catalog tables, and for Parquet files that are too large to hand to a Python worker whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.config.operations import TextFormat
from cate_spark.readers.file_table import POSITION_BITS, ColumnRequest, ColumnSelection, RowBlock
from cate_spark.spark.batches import Batches, map_packed, named_cells
from cate_spark.spark.catalog import name_and_snapshot
from cate_spark.spark.internals import to_arrow_type
from cate_spark.spark.tables import Source, Table, fingerprint, open_table

_FIRST_STRETCH = 1 << 20  # so that these rows' positions come after those in the files that workers parse


class CatalogTable:
    """An `InputTable` that is given by its catalog name."""

    def __init__(self, spark: SparkSession, location: str, text: TextFormat) -> None:
        self._spark, self.location = spark, location
        self.source = open_table(spark, location, (), text)
        self.columns = self.source.columns
        self.file_names: Sequence[str] = [name_and_snapshot(location)[0]]

    def select(self, request: ColumnRequest) -> ColumnSelection:
        request = request.among(self.columns)
        fields = self.source.read(request.single_names, roles=request.roles).frame.schema.fields
        types = (to_arrow_type(field.dataType) for field in fields[: len(request.single_names)])
        return ColumnSelection.of(request, types)

    def estimated_rows(self) -> int:
        return self.source.read([]).frame.count()

    def head(self, selection: ColumnSelection, rows: int) -> Iterator[RowBlock]:
        table = _read(self.source, selection)
        batches = table.with_frame(table.frame.limit(rows)).collect().to_batches()
        return _row_blocks(batches, table.names, self.file_names, selection)

    def file_digests(self) -> list[str]:
        return [fingerprint(self._spark, self.location)["digest"]]

    def unchanged(self, names: Sequence[str]) -> AbstractContextManager[None]:
        return self.source.unchanged(names)


def map_rows(
    source: Source,
    file_names: Sequence[str],
    selection: ColumnSelection,
    work: Callable[[Iterator[RowBlock]], Batches],
    schema: str,
) -> DataFrame:
    """Returns the frame that `work` makes of each partition's rows, which it gets in blocks of the selected columns."""
    table = _read(source, selection)
    to_blocks = partial(_row_blocks, names=table.names, file_names=file_names, selection=selection)
    return map_packed(table.frame, lambda batches: work(to_blocks(batches)), schema)


def _read(source: Source, selection: ColumnSelection) -> Table:
    """Returns the selected columns, with each row's position in the whole table as `row`."""
    request = selection.request
    table = source.read(request.names, pools=request.pools, roles=request.roles)
    position = F.monotonically_increasing_id() + (_FIRST_STRETCH << POSITION_BITS)
    return table.with_frame(table.frame.withColumn("row", position))


def _row_blocks(
    batches: Iterable[pa.RecordBatch],
    names: Sequence[str],
    file_names: Sequence[str],
    selection: ColumnSelection,
) -> Iterator[RowBlock]:
    known_files = pa.array(file_names, pa.string())
    for batch in filter(len, batches):
        cells = selection.in_selected_types(named_cells(batch, names), len(batch))
        files = pc.index_in(batch["source"], known_files).to_numpy()
        yield RowBlock(cells, batch["problem"], files, batch["row"][0].as_py())

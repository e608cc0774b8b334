"""The night's second map: from staged batches to the rows of every table, and to their Parquet parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.io.files import Folder
from cate_spark.io.parquet_writer import ParquetPartWriter
from cate_spark.nightly.outputs import Outputs
from cate_spark.nightly.stats import RunStats
from cate_spark.orders.cap import Limits
from cate_spark.orders.ledger import TableFiles
from cate_spark.orders.similar_ids import SimilarIds


@dataclass(frozen=True)
class Writing:
    outputs: Outputs
    limits: Limits
    similar_ids: SimilarIds
    schema: pa.Schema  # of the staged table
    names: tuple[str, ...]  # of the tables to write

    def tables(self, batches: Iterable[pa.RecordBatch], stats: RunStats) -> Iterator[tuple[str, pa.Table]]:
        """`stats` gets what the cap changed, and the absent records that new ids resemble."""
        for batch in batches:
            absent = pc.and_(batch["cluster"].is_null(), batch["reject"].is_null())
            absent = pc.and_(absent, pc.greater(batch["settled"], 0))
            stats.respelled.update(self.similar_ids.among(batch["key"].filter(absent)))
            tables = self.outputs.tables(batch, self.limits.defers(batch), stats)
            yield from ((name, tables[name]) for name in self.names if len(tables[name]))

    def empty_tables(self) -> dict[str, pa.Table]:
        nobody = pa.RecordBatch.from_pylist([], self.schema)
        return self.outputs.tables(nobody, self.limits.defers(nobody), RunStats())


@dataclass(frozen=True)
class Destination:
    scratch: Folder
    folders: Mapping[str, Folder]  # by table

    def write(self, number: int, tables: Iterable[tuple[str, pa.Table]]) -> TableFiles:
        """One task's parts."""
        parts: dict[str, ParquetPartWriter] = defaultdict(lambda: ParquetPartWriter(self.scratch))
        for name, rows in tables:
            parts[name].add(rows)
        return {name: part.publish(self.folders[name], number) for name, part in parts.items()}

    def complete(self, written: Iterable[TableFiles], empty: Mapping[str, pa.Table]) -> TableFiles:
        """All tasks' files. A table with no rows gets one too, to show its columns."""
        files: TableFiles = {name: {} for name in self.folders}
        for parts in written:
            for name, part in parts.items():
                files[name] |= part
        return files | self.write(0, ((name, empty[name]) for name in files if not files[name]))

"""The night's second map: each staged file becomes one Parquet part of every table."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.io.files import Folder
from cate_spark.io.parquet_writer import ParquetPartWriter
from cate_spark.nightly.outputs import Outputs
from cate_spark.nightly.staging import Staged
from cate_spark.nightly.stats import RunStats
from cate_spark.orders.cap import Limits
from cate_spark.orders.ledger import TableFiles
from cate_spark.orders.similar_ids import SimilarIds
from cate_spark.spark.batches import Batches


@dataclass(frozen=True)
class Writing:
    outputs: Outputs
    limits: Limits
    similar_ids: SimilarIds
    scratch: Folder
    folders: Mapping[str, Folder]  # of the tables to write

    def write(self, number: int, batches: Iterable[pa.RecordBatch], stats: RunStats) -> TableFiles:
        """One task's parts. `stats` gets what the cap changed, and the absent records that new ids resemble."""
        parts: dict[str, ParquetPartWriter] = defaultdict(lambda: ParquetPartWriter(self.scratch))
        for batch in batches:
            absent = pc.and_(batch["cluster"].is_null(), batch["reject"].is_null())
            absent = pc.and_(absent, pc.greater(batch["settled"], 0))
            stats.respelled.update(self.similar_ids.among(batch["key"].filter(absent)))
            for name, table in self.outputs.tables(batch, self.limits.defers(batch), stats).items():
                if name in self.folders and len(table):
                    parts[name].add(table)
        return {name: part.publish(self.folders[name], number) for name, part in parts.items()}

    def complete(self, written: Iterable[TableFiles], schema: pa.Schema) -> TableFiles:
        """All tasks' files. A table with no rows gets one too, to show its columns."""
        files: TableFiles = {name: {} for name in self.folders}
        for parts in written:
            for name, part in parts.items():
                files[name] |= part
        nobody = pa.RecordBatch.from_pylist([], schema)
        for name, table in self.outputs.tables(nobody, self.limits.defers(nobody), RunStats()).items():
            if name in files and not files[name]:
                empty = ParquetPartWriter(self.scratch)
                empty.add(table)
                files[name] = empty.publish(self.folders[name], 0)
        return files


def write_tables(staged: Staged, schema: pa.Schema, writing: Writing, total: RunStats) -> TableFiles:
    """Adds the tasks' statistics to `total`."""

    def write(number: int, batches: Batches) -> Batches:
        stats = RunStats()
        files = writing.write(number, batches, stats)
        yield pa.RecordBatch.from_pydict({"files": [json.dumps(files)], "stats": [stats.to_json()]})

    receipts = staged.map(write, "files string, stats string").collect()
    for receipt in receipts:
        total.add(RunStats.from_json(receipt.stats))
    return writing.complete((json.loads(receipt.files) for receipt in receipts), schema)

"""The night's second map: each staged file becomes one Parquet part of every table."""

from __future__ import annotations

from collections import defaultdict

import pyarrow as pa

from cate_spark.io.files import Folder
from cate_spark.io.parquet_writer import ParquetPartWriter
from cate_spark.nightly.outputs import Outputs
from cate_spark.nightly.staging import Staged
from cate_spark.nightly.stats import RunStats
from cate_spark.orders.cap import Limits
from cate_spark.spark.batches import Batches


def write_tables(
    staged: Staged, schema: pa.Schema, outputs: Outputs, limits: Limits, folders: dict[str, Folder]
) -> RunStats:
    """Writes the tables that have a folder. Returns what the cap changed in the night's tally."""
    drafts, urls = staged.url, {name: folder.url for name, folder in folders.items()}

    def write(number: int, batches: Batches) -> Batches:
        stats = RunStats()
        parts: dict[str, ParquetPartWriter] = defaultdict(lambda: ParquetPartWriter(Folder(drafts)))
        for batch in batches:
            for name, table in outputs.tables(batch, limits.defers(batch), stats).items():
                if name in urls and len(table):
                    parts[name].add(table)
        for name, part in parts.items():
            part.publish(Folder(urls[name]), number)
        yield pa.RecordBatch.from_pydict({"stats": [stats.to_json()]})

    total = RunStats()
    for receipt in staged.map(write, "stats string").collect():
        total.add(RunStats.from_json(receipt.stats))

    # A table with no rows still shows its columns.
    nobody = pa.RecordBatch.from_pylist([], schema)
    for name, table in outputs.tables(nobody, limits.defers(nobody), total).items():
        if name in folders and not folders[name].names():
            part = ParquetPartWriter(Folder(drafts))
            part.add(table)
            part.publish(folders[name], 0)
    return total

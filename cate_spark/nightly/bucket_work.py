"""A worker's task for one bucket of the records: join its rows, score them in batches, and encode its Parquet files.

A bucket is a hash partition of the record ids. Its rows arrive, and its files leave, as blobs (labelled byte strings).
A nightly cap on spend can defer some orders for data, but which ones depends on all buckets. So the tables that the cap
can change are first stored as a draft, computed as if there were no cap, and a second task applies the cap to them.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.data.cell_tables import stack, with_cells
from cate_spark.data.cells import exact_text
from cate_spark.ledger.cap import Cell, Limits, count_baskets
from cate_spark.ledger.runner import CONDITIONS
from cate_spark.ledger.runs import PUBLISHED
from cate_spark.ledger.state import CLOSED, COPIED, OPEN, STATE, OrderNames
from cate_spark.nightly.buckets import Bucket, Facts
from cate_spark.nightly.incoming import IncomingLayout
from cate_spark.nightly.outputs import CAPPED_TABLES, CHANGED_CLOSED, QUEUE, RunTables, Tables, draft_tables
from cate_spark.nightly.partitioning import FILE_COUNTS, FILE_READ
from cate_spark.nightly.receipts import COPY, DRAFT, with_receipt
from cate_spark.nightly.stats import RunStats, step_stats
from cate_spark.nightly.step import RecordStep
from cate_spark.storage.blobs import Blob, Blobs, from_stream, scatter, to_stream
from cate_spark.storage.locations import PARQUET_MAGIC, TableFile
from cate_spark.storage.writers import ParquetEncoder

_BATCH_CELLS = 2_000_000  # records times products or columns
_MOST_BATCH_RECORDS = 65_536
_VARYING_TABLES = (OPEN, CLOSED, CHANGED_CLOSED)  # whose columns and types differ from batch to batch


@dataclass(frozen=True, eq=False)
class BucketWorker:
    """The object that is sent to Spark's workers to score any one of tonight's buckets."""

    layout: IncomingLayout
    step: RecordStep
    tables: RunTables
    has_ledger: bool  # whether earlier nights left any orders

    def score(self, bucket: int, blobs: list[Blob]) -> Blobs:
        """Yields a blob for each output file (and the draft, under a cap), then one with checksums and statistics."""
        stats, files, drafts = RunStats(), _BucketFiles(bucket), []
        stats.rows["ledger_files"] = sum(blob.label == FILE_READ for blob in blobs)
        for counts in (json.loads(bytes(blob.data)) for blob in blobs if blob.label == FILE_COUNTS):
            stats.add(RunStats.from_lists(counts))
        for facts in self._batches(blobs):
            draft = self._draft(facts, stats)
            files.add(self.tables.finish_uncapped(draft, stats))
            if self.step.operations.nightly_cap is None:
                files.add(self.tables.finish_capped(draft, Limits({}), stats))
            else:
                stats.baskets.update(count_baskets(draft[QUEUE]))
                drafts.append({name: to_stream(draft[name], "lz4").to_pybytes() for name in CAPPED_TABLES})
        contents = files.finish()
        if drafts:
            packed = pa.Table.from_pylist(drafts)
            drafts.clear()
            contents[DRAFT] = b"".join([to_stream(packed), PARQUET_MAGIC])
        return with_receipt(bucket, contents, stats)

    @property
    def condition_schema(self) -> pa.Schema:
        """The schema of `condition_inputs`. Cells merged from several sources may have any type, so they are text."""
        types = dict(self.layout.selection.types)
        if self.step.merger:
            types = {name: kind for name, kind in types.items() if pa.types.is_nested(kind)}
        names = self.step.conditions.names_for_spark
        cells = {name: pa.nulls(0, types.get(name, pa.string())) for name in names}
        return with_cells(pa.table({"key": pa.nulls(0, pa.string())}), cells).schema

    def condition_inputs(self, bucket: int, blobs: list[Blob]) -> Blobs:
        """Yields blobs of each record's key and the columns read by rule conditions that only Spark can evaluate."""
        names, schema = self.step.conditions.names_for_spark, self.condition_schema

        def inputs(facts: Facts) -> tuple[pa.Table, np.ndarray]:
            cells = self.step.rule_cells(facts, self.step.match_and_merge(facts)[1])
            columns = (cells.get(name, pa.nulls(len(facts))) for name in names)
            columns = (
                exact_text(column) if kind == pa.string() else column.cast(kind)
                for column, kind in zip(columns, schema.types[1:], strict=True)
            )
            return pa.Table.from_arrays([facts.keys, *columns], schema=schema), np.full(len(facts), bucket)

        return scatter(CONDITIONS, map(inputs, self._batches(blobs)))

    def _batches(self, blobs: list[Blob]) -> Iterator[Facts]:
        spec, encoder = self.step.model.spec, self.step.model.encoder
        names = OrderNames(tuple(product.name for product in spec.orderable), tuple(spec.fees))
        most = min(_BATCH_CELLS // max(len(spec.orderable), len(encoder.columns)), _MOST_BATCH_RECORDS)
        return Bucket(blobs, self.layout, names, self.step.changes).batches(max(most, 1))

    def _draft(self, facts: Facts, stats: RunStats) -> Tables:
        """Scores one batch, adds its counts to `stats`, and returns its tables as if there were no cap."""
        result = self.step.run(facts)
        stats.add(step_stats(self.step, result, samples_new_keys=self.has_ledger))
        return draft_tables(self.step, result, self.tables)


def finish_drafts(
    files: Iterator[TableFile], tables: RunTables, quotas: Mapping[str, tuple[int, Mapping[Cell, int]]]
) -> Blobs:
    """Yields each draft's final files. `quotas` is {file name: (bucket, {(priority, cost): records to pay for})}."""
    for file in files:
        (bucket, own), drafts, stats = quotas[file.name], from_stream(file.read()), RunStats()
        queue = pa.concat_tables(from_stream(each.as_buffer()) for each in drafts[QUEUE])
        limits, finished = Limits.of_quotas(own, queue), _BucketFiles(bucket)
        for batch in range(len(drafts)):
            draft = {name: from_stream(drafts[name][batch].as_buffer()) for name in CAPPED_TABLES}
            finished.add(tables.finish_capped(draft, limits, stats))
        yield from with_receipt(bucket, finished.finish(), stats)


class _BucketFiles:
    """An encoder of a bucket's rows, batch by batch, as one Parquet file for each table."""

    def __init__(self, bucket: int) -> None:
        self._bucket = bucket
        self._encoders: dict[str, ParquetEncoder] = {}
        self._varying: dict[str, list[pa.Table]] = defaultdict(list)

    def add(self, tables: Tables) -> None:
        for name, rows in tables.items():
            if name not in _VARYING_TABLES:
                self._add_to_file(name, rows)
            elif len(rows):
                self._varying[name].append(rows)

    def finish(self) -> dict[str, pa.Buffer | bytes]:
        """Returns the file of each table that has rows. Bucket 0 also returns empty files, to show their columns."""
        for name, tables in self._varying.items():
            self._add_to_file(name, stack(tables))
        files = {name: encoder.finish() for name, encoder in self._encoders.items()}
        return files | {COPY + name: files[name] for name in COPIED if name in files}

    def _add_to_file(self, name: str, rows: pa.Table) -> None:
        if len(rows) or (self._bucket == 0 and name in (*PUBLISHED, STATE)):
            if name not in self._encoders:
                self._encoders[name] = ParquetEncoder(rows.schema, is_published=name in PUBLISHED)
            self._encoders[name].add(rows)

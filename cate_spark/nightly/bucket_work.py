"""What a worker does with one bucket: join its blobs, run the step on each batch, and encode its files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.features.cell_tables import stack, with_cells
from cate_spark.features.cells import exact_text
from cate_spark.io.blobs import Blob, Blobs, from_stream, scatter, to_stream
from cate_spark.io.locations import PARQUET_MAGIC, TableFile
from cate_spark.io.parquet_writer import ParquetEncoder
from cate_spark.io.runner import CONDITIONS
from cate_spark.nightly.buckets import Bucket, Facts
from cate_spark.nightly.incoming import IncomingRows
from cate_spark.nightly.ledger_files import FILE_READ
from cate_spark.nightly.outputs import ABSENT, QUEUE, RunTables, Tables, draft_tables
from cate_spark.nightly.receipts import with_receipt
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.step import RecordStep
from cate_spark.nightly.step_stats import step_stats
from cate_spark.orders.cap import Cell, Limits, count_baskets
from cate_spark.orders.open_records import OPEN
from cate_spark.orders.state import STATE, OrderNames

DRAFT = "draft"  # under a cap, the one file of a bucket until the cap is filled

_BATCH_CELLS = 2_000_000  # records times products or columns
_MOST_BATCH_RECORDS = 65_536


@dataclass(frozen=True, eq=False)
class BucketWorker:
    layout: IncomingRows
    step: RecordStep
    tables: RunTables
    carries: bool
    has_ledger: bool  # whether earlier nights left any orders

    def score(self, bucket: int, blobs: list[Blob]) -> Blobs:
        """Yields the bucket's finished files or, under a cap, its draft. A receipt follows."""
        stats = RunStats()
        stats.rows["ledger_files"] = sum(blob.label == FILE_READ for blob in blobs)
        drafts = (self._draft(facts, stats) for facts in self._batches(blobs))
        if self.step.operations.nightly_cap is None:
            return with_receipt(bucket, _encode(self.tables, bucket, drafts, Limits({}), stats), stats)
        return with_receipt(bucket, {DRAFT: _pack(drafts)}, stats)

    @property
    def condition_schema(self) -> pa.Schema:
        """That of `condition_inputs`. Merged cells may have any type, so they are all made text."""
        types = dict(self.layout.selection.types)
        if self.step.merger:
            types = {name: kind for name, kind in types.items() if pa.types.is_nested(kind)}
        cells = {
            name: pa.nulls(0, types.get(name, pa.string())) for name in self.step.conditions.names_for_spark
        }
        return with_cells(pa.table({"key": pa.nulls(0, pa.string())}), cells).schema

    def condition_inputs(self, bucket: int, blobs: list[Blob]) -> Blobs:
        """Yields each record's key and merged cells, for the conditions that only Spark can evaluate."""
        names, schema = self.step.conditions.names_for_spark, self.condition_schema

        def inputs(facts: Facts) -> tuple[pa.Table, np.ndarray]:
            cells = self.step.rule_cells(facts, self.step.gather(facts)[1])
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
        result = self.step.run(facts)
        draft = draft_tables(self.step, result, self.carries)
        stats.add(step_stats(self.step.model, result, samples_new_keys=self.has_ledger))
        if self.step.operations.nightly_cap is not None:
            stats.baskets.update(count_baskets(draft[QUEUE]))
        return draft


def finish_drafts(
    files: Iterator[TableFile], tables: RunTables, quotas: Mapping[str, tuple[int, Mapping[Cell, int]]]
) -> Blobs:
    """Yields the finished files of each draft. `quotas` has its bucket and its share of the cap, by its file's name."""
    for file in files:
        (bucket, own), packed, stats = quotas[file.name], from_stream(file.read()).to_pylist(), RunStats()
        queue = pa.concat_tables(from_stream(draft[QUEUE]) for draft in packed)
        drafts = ({name: from_stream(content) for name, content in draft.items()} for draft in packed)
        yield from with_receipt(
            bucket, _encode(tables, bucket, drafts, Limits.of_quotas(own, queue), stats), stats
        )


def _pack(drafts: Iterable[Tables]) -> bytes:
    """Returns a row for each batch, with each of its tables as one compressed value."""
    rows = [{name: to_stream(table, "lz4").to_pybytes() for name, table in draft.items()} for draft in drafts]
    return b"".join([to_stream(pa.Table.from_pylist(rows)), PARQUET_MAGIC])


def _encode(
    tables: RunTables, bucket: int, drafts: Iterable[Tables], limits: Limits, stats: RunStats
) -> dict[str, pa.Buffer]:
    """Returns the Parquet file of each table that has rows. The first bucket's show their columns even with none."""
    encoders, open_records = dict[str, ParquetEncoder](), []
    for draft in drafts:
        for name, rows in tables.finish(draft, limits, stats).items():
            if name == OPEN:  # whose columns and types differ from batch to batch
                open_records.append(rows)
            else:
                (
                    encoders.get(name)
                    or encoders.setdefault(name, ParquetEncoder(rows.schema, name != STATE))
                ).add(rows)
    if open_records:
        encoders[OPEN] = ParquetEncoder((rows := stack(open_records)).schema, is_published=False)
        encoders[OPEN].add(rows)
    files = {name: encoder.finish() for name, encoder in encoders.items()}
    return {
        n: file for n, file in files.items() if encoders[n].rows or (bucket == 0 and n not in (OPEN, ABSENT))
    }

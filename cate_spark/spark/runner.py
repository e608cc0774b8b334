"""The runner that does a night's operations on a Spark cluster, where a dataset is a DataFrame of blobs.

Gives each bucket a partition of its own.

`repartition` places a row by the hash of a column, so it would give some tasks three buckets and others none. Here
each bucket is stood for by a number that Spark's hash sends to that bucket's partition. If Spark ever hashed in
another way, the rows of a bucket would still stay together.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.arrays import Ints
from cate_spark.conditions.condition import Condition
from cate_spark.data.cell_tables import cell_names
from cate_spark.errors import ConfigError
from cate_spark.ledger.runner import CONDITIONS, RECEIPT_MARK, BucketWork, FilesWork, RowsWork, StoredFile
from cate_spark.readers.file_table import FileTable, InputTable, Selection
from cate_spark.readers.parquet import ParquetPart
from cate_spark.readers.parts import Part
from cate_spark.spark import files as delivery
from cate_spark.spark.batches import Batches
from cate_spark.spark.conditions import answer
from cate_spark.spark.files import read_whole_files, spark_url
from cate_spark.spark.internals import from_arrow_schema, to_arrow_schema
from cate_spark.spark.row_reader import CatalogTable, map_rows
from cate_spark.spark.scans import slot, spark_can_read
from cate_spark.spark.tables import from_parts
from cate_spark.storage.blobs import Blob, Blobs, scatter, unpack
from cate_spark.storage.folder import Folder
from cate_spark.storage.locations import PARQUET_MAGIC, TableFile

_SEED = 42
_TRIES_A_BUCKET = 40  # so that no partition is left without a number


def one_bucket_a_partition(blobs: DataFrame, buckets: int) -> DataFrame:
    candidates, chosen = np.arange(_TRIES_A_BUCKET * buckets), np.zeros(buckets, int)
    chosen[spark_hash(candidates) % buckets] = candidates
    return blobs.repartition(buckets, F.expr(f"array({', '.join(map(str, chosen))})[bucket]"))


def spark_hash(numbers: Ints) -> Ints:
    """Returns Spark's `hash` of 32-bit integers, which is MurmurHash3."""

    def rotated(words: Ints, bits: int) -> Ints:
        return words << bits | words >> 32 - bits

    mixed = rotated(numbers.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    mixed = (rotated(mixed ^ _SEED, 13) * 5 + np.uint32(0xE6546B64)) ^ 4
    mixed = (mixed ^ mixed >> 16) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ mixed >> 13) * np.uint32(0xC2B2AE35)
    return (mixed ^ mixed >> 16).view(np.int32)


_BLOBS = "bucket int, label string, data binary, schema binary"
_BATCH_BYTES = 4 << 20
_LEAST_SHARE_USED = 0.5  # of a file's bytes, below which Spark fetches just the columns that are needed
_ALWAYS_HANDED_BYTES = 1 << 20


class SparkRunner:
    """See `Runner`. Spark reads and writes every file, and never sees a row of a Parquet file that it hands over."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark

    def scan(self, table: InputTable, selection: Selection, work: RowsWork) -> DataFrame:
        if isinstance(table, CatalogTable):
            return map_rows(
                table.source, table.file_names, selection, lambda rows: _batches(work(rows)), _BLOBS
            )
        assert isinstance(table, FileTable)
        file_of = {name: number for number, name in enumerate(table.file_names)}
        by_rows = {part.file.name: part for part in table.parts if _is_read_by_rows(part, selection)}
        whole = [part for part in table.parts if part.file.name not in by_rows]

        def of_parts(parts: Iterator[tuple[int, Part]]) -> Batches:
            rows = (
                each
                for number, part in parts
                for each in selection.read(part, file_of[part.file.name], number)
            )
            return _batches(work(rows))

        frames = [delivery.map_parts(self._spark, whole, of_parts, _BLOBS)] if whole else []
        if by_rows:
            source = from_parts(self._spark, table.location, list(by_rows.values()))
            frames.append(
                map_rows(source, table.file_names, selection, lambda rows: _batches(work(rows)), _BLOBS)
            )
        return _union(frames)

    def read_files(self, files: Sequence[TableFile], work: FilesWork) -> DataFrame:
        return delivery.map_files(self._spark, files, lambda handed: _batches(work(handed)), _BLOBS)

    def shuffle(self, inputs: Sequence[DataFrame], buckets: int, work: BucketWork) -> DataFrame:
        pickled = pickle.dumps(work)

        def run(batches: Batches) -> Batches:
            work, by_bucket = _unpickled(pickled), defaultdict(list)
            for blob in _blobs(batches):
                by_bucket[blob.bucket].append(blob)
            del blob
            return _batches(
                blob for bucket in list(by_bucket) for blob in work(bucket, by_bucket.pop(bucket))
            )

        # A blob with no label makes sure that each bucket is worked on.
        empty = (
            self._spark.range(0, buckets, 1, 1)
            .selectExpr("int(id)", "''", "binary('')", "binary('')")
            .toDF(*Blob._fields)
        )
        return one_bucket_a_partition(_union([*inputs, empty]), buckets).mapInArrow(run, _BLOBS)

    def answer_conditions(
        self, blobs: DataFrame, schema: pa.Schema, conditions: Mapping[str, Condition], exact: Collection[str]
    ) -> DataFrame:
        slots = {name: slot(index) for index, name in enumerate(cell_names(schema))}
        labels = ["bucket", "key", *slots.values()]
        in_spark = from_arrow_schema(pa.schema(zip(labels, [pa.int32(), *schema.types], strict=True)), True)
        in_arrow = to_arrow_schema(in_spark)

        def rows(batches: Batches) -> Batches:
            for blob in _blobs(batches):
                [table] = unpack([blob])
                columns = [np.full(len(table), blob.bucket, np.int32), *table.columns]
                yield from pa.table(columns, labels).cast(in_arrow).to_batches()

        def of_answers(batches: Batches) -> Batches:
            tables = (pa.Table.from_batches([batch]) for batch in batches)
            return _batches(
                scatter(CONDITIONS, ((t.drop_columns("bucket"), t["bucket"].to_numpy()) for t in tables))
            )

        viewed, answers = answer(blobs.mapInArrow(rows, in_spark), list(conditions.values()), slots, exact)
        answered = viewed.selectExpr("bucket", "key", *answers).toDF("bucket", "key", *conditions)
        return answered.mapInArrow(of_answers, _BLOBS)

    def store(self, blobs: DataFrame, folder: Folder) -> list[StoredFile]:
        """Spark has no writer of bytes, but its text writer does not check that a string is text.

        It ends each value with the line separator, so that is set to the four bytes with which every blob ends.
        The checksums are of the files as Spark reads them back.
        """
        values = blobs.selectExpr(f"string(substring(data, 1, length(data) - {len(PARQUET_MAGIC)}))")
        # The second algorithm renames each file once less. What a failed task leaves behind has no receipt.
        options = {"maxRecordsPerFile": "1", "mapreduce.fileoutputcommitter.algorithm.version": "2"}
        values.write.options(**options).text(spark_url(folder.url), "none", PARQUET_MAGIC.decode())
        if not folder.names():
            raise ConfigError(
                f"The driver cannot see what executors write to {folder}. Choose shared storage."
            )
        receipt = F.when(
            F.substring("content", 1, len(RECEIPT_MARK)) == F.lit(RECEIPT_MARK), F.col("content")
        )
        found = read_whole_files(self._spark, [folder.url]).select("path", F.xxhash64("content"), receipt)
        return [
            StoredFile(path.rpartition("/")[2], checksum, None if content is None else bytes(content))
            for path, checksum, content in found.collect()
        ]

    def collect(self, blobs: DataFrame) -> list[Blob]:
        return [
            Blob(bucket, label, bytes(data), bytes(schema)) for bucket, label, data, schema in blobs.collect()
        ]


def _is_read_by_rows(part: Part, selection: Selection) -> bool:
    """Whether a file is better split and pruned by Spark's Parquet reader than handed to a worker whole."""
    if not isinstance(part, ParquetPart) or part.file.size <= _ALWAYS_HANDED_BYTES:
        return False
    names, roles = selection.request.names, selection.request.roles
    memory = part.file.size + min(len(names) * part.bytes_to_read_a_column, 2 * part.file.size)
    is_costly = memory > delivery.HANDED_BYTES or part.share_of_bytes(names) < _LEAST_SHARE_USED
    return is_costly and spark_can_read(part, names, roles)


@lru_cache(maxsize=1)
def _unpickled(work: bytes) -> BucketWork:
    """A worker keeps it from task to task, since a model takes a tenth of a second to derive its tables."""
    return pickle.loads(work)


def _union(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda above, below: above.union(below), frames)


def _blobs(batches: Batches) -> Blobs:
    for batch in batches:
        buckets, labels, schemas = (batch[name].to_pylist() for name in ("bucket", "label", "schema"))
        yield from map(Blob, buckets, labels, (value.as_buffer() for value in batch["data"]), schemas)


def _batches(blobs: Blobs) -> Batches:
    """Computes a task's blobs, and yields them to Spark."""
    waiting, size = [], 0
    with _sharing_memory_with_numpy():
        for blob in blobs:
            waiting.append(blob)
            if (size := size + len(blob.data)) >= _BATCH_BYTES:
                yield _batch(waiting)
                waiting, size = [], 0
        if waiting:
            yield _batch(waiting)


@contextmanager
def _sharing_memory_with_numpy() -> Iterator[None]:
    """In here Arrow uses the system's allocator. Its own keeps what NumPy could use, which costs a worker 100 MB."""
    earlier = pa.default_memory_pool()
    earlier.release_unused()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(earlier)


def _batch(blobs: Sequence[Blob]) -> pa.RecordBatch:
    buckets, labels, contents, schemas = zip(*blobs, strict=True)
    offsets = np.cumsum([0, *map(len, contents)], dtype=np.int32)
    joined = pa.py_buffer(b"".join(contents) if contents[1:] else contents[0])
    data = pa.Array.from_buffers(pa.binary(), len(blobs), [None, pa.py_buffer(offsets), joined])
    columns = (
        pa.array(buckets, pa.int32()),
        pa.array(labels, pa.string()),
        data,
        pa.array(schemas, pa.binary()),
    )
    return pa.RecordBatch.from_arrays(list(columns), list(Blob._fields))

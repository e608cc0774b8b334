"""The `SparkRunner`, which runs the nightly scoring job's operations on a cluster: read, shuffle, store and collect.

Its DataFrames hold blobs. A blob is many records as one binary value, which is far cheaper for Spark than their rows.
Each blob belongs to a bucket, which is a range of the hash of the records' ids, and one task works on each bucket.
Python workers parse most files, but Spark's own reader parses catalog tables and large Parquet files, row by row.
"""

from __future__ import annotations

import gc
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.arrays import Ints
from cate_spark.conditions.condition import Condition
from cate_spark.config.operations import TextFormat
from cate_spark.data.cell_tables import cell_names
from cate_spark.errors import ConfigError
from cate_spark.ledger.runner import CONDITIONS, RECEIPT_MARK, BucketWork, FilesWork, RowsWork, StoredFile
from cate_spark.readers.file_table import (
    POSITION_BITS,
    ColumnRequest,
    ColumnSelection,
    FileTable,
    InputTable,
    RowBlock,
)
from cate_spark.readers.parquet import ParquetPart
from cate_spark.readers.parts import Part
from cate_spark.spark.batches import Batches, after_all_input, map_packed, named_cells, union
from cate_spark.spark.catalog import name_and_snapshot
from cate_spark.spark.conditions import answer_conditions
from cate_spark.spark.files import (
    NumberedPart,
    map_files,
    map_parts,
    read_whole_files,
    spark_url,
)
from cate_spark.spark.internals import from_arrow_schema, to_arrow_schema, to_arrow_type
from cate_spark.spark.scans import slot, spark_can_read
from cate_spark.spark.tables import FileSource, Source, Table, fingerprint, open_table
from cate_spark.storage.blobs import Blob, Blobs, scatter, unpack
from cate_spark.storage.folder import Folder
from cate_spark.storage.locations import PARQUET_MAGIC, TableFile

_SPARK_HASH_SEED = 42
_TRIES_A_BUCKET = 40  # numbers tried per bucket, so that one of them hashes to each partition
_BLOB_SCHEMA = "bucket int, label string, data binary, schema binary"
_BATCH_BYTES = 4 << 20
_LEAST_SHARE_USED = 0.5  # if the needed columns are a smaller share of a file's bytes, Spark reads just those
_ALWAYS_HANDED_BYTES = 1 << 20
_MOST_DECODING_BYTES = 176 << 20  # the memory for a file and its decoders, above which Spark reads it
_FIRST_STRETCH = 1 << 20  # so that rows that Spark parses are numbered after those that workers parse


class SparkRunner:
    """The `Runner` for a cluster. It applies `work` functions to rows, files or blobs, in Spark's Python workers."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark

    def scan(self, table: InputTable, selection: ColumnSelection, work: RowsWork) -> DataFrame:
        """Returns the blobs that `work` yields from the selected columns of the table's rows."""

        def of_rows(rows: Iterator[RowBlock]) -> Batches:
            return _to_batches(work(rows))

        if isinstance(table, CatalogTable):
            return map_rows(table.source, table.file_names, selection, of_rows, _BLOB_SCHEMA)
        assert isinstance(table, FileTable)
        return map_file_rows(self._spark, table, selection, of_rows, _BLOB_SCHEMA)

    def read_files(self, files: Sequence[TableFile], work: FilesWork) -> DataFrame:
        """Returns the blobs that `work` yields when it is given these files and their contents."""
        return map_files(self._spark, files, lambda handed: _to_batches(work(handed)), _BLOB_SCHEMA)

    def shuffle(self, inputs: Sequence[DataFrame], buckets: int, work: BucketWork) -> DataFrame:
        """Returns the blobs that `work` yields from each bucket's input blobs. It runs on empty buckets too."""
        pickled = pickle.dumps(work)

        def run(batches: Batches) -> Batches:
            work, by_bucket = _unpickled(pickled), defaultdict(list)
            for blob in _batches_to_blobs(batches):
                by_bucket[blob.bucket].append(blob)
            del blob  # or the last one would stay in memory
            results = (work(bucket, by_bucket.pop(bucket)) for bucket in list(by_bucket))
            return _to_batches(chain.from_iterable(results))

        # A blob with no label makes sure that each bucket is worked on.
        numbers = self._spark.range(0, buckets, 1, 1)
        empty = numbers.selectExpr("int(id)", "''", "binary('')", "binary('')").toDF(*Blob._fields)
        return one_bucket_a_partition(union([*inputs, empty]), buckets).mapInArrow(run, _BLOB_SCHEMA)

    def answer_conditions(
        self, blobs: DataFrame, schema: pa.Schema, conditions: Mapping[str, Condition], exact: Collection[str]
    ) -> DataFrame:
        """Returns blobs, in the same buckets, of each row's `key` and whether it meets each SQL condition."""
        slots = {name: slot(index) for index, name in enumerate(cell_names(schema))}
        labels = ["bucket", "key", *slots.values()]
        in_spark = from_arrow_schema(pa.schema(zip(labels, [pa.int32(), *schema.types], strict=True)), True)
        in_arrow = to_arrow_schema(in_spark)

        def rows(batches: Batches) -> Batches:
            for blob in _batches_to_blobs(batches):
                [table] = unpack([blob])
                columns = [np.full(len(table), blob.bucket, np.int32), *table.columns]
                yield from pa.table(columns, labels).cast(in_arrow).to_batches()

        def of_answers(batches: Batches) -> Batches:
            tables = (pa.Table.from_batches([batch]) for batch in batches)
            with_buckets = ((table.drop_columns("bucket"), table["bucket"].to_numpy()) for table in tables)
            return _to_batches(scatter(CONDITIONS, with_buckets))

        records = blobs.mapInArrow(rows, in_spark)
        viewed, answers = answer_conditions(records, list(conditions.values()), slots, exact)
        answered = viewed.selectExpr("bucket", "key", *answers).toDF("bucket", "key", *conditions)
        return answered.mapInArrow(of_answers, _BLOB_SCHEMA)

    def store(self, blobs: DataFrame, folder: Folder) -> list[StoredFile]:
        """Writes each blob as a file. Returns each file's name and checksum as read back, and its bytes if a receipt.

        Spark has no writer of bytes, but its text writer does not check that a string is text. It ends each value with
        the line separator, which is set to every blob's last four bytes. A receipt lists a bucket's files.
        """
        values = blobs.selectExpr(f"string(substring(data, 1, length(data) - {len(PARQUET_MAGIC)}))")
        # Committer version 2 saves a rename per file. No receipt lists a failed task's leftovers.
        options = {"maxRecordsPerFile": "1", "mapreduce.fileoutputcommitter.algorithm.version": "2"}
        values.write.options(**options).text(spark_url(folder.url), "none", PARQUET_MAGIC.decode())
        if not folder.names():
            raise ConfigError(
                f"The driver cannot see what executors write to {folder}. Choose shared storage."
            )
        is_receipt = F.substring("content", 1, len(RECEIPT_MARK)) == F.lit(RECEIPT_MARK)
        receipt = F.when(is_receipt, F.col("content"))
        found = read_whole_files(self._spark, [folder.url]).select("path", F.xxhash64("content"), receipt)
        return [
            StoredFile(path.rpartition("/")[2], checksum, None if content is None else bytes(content))
            for path, checksum, content in found.collect()
        ]

    def collect(self, blobs: DataFrame) -> list[Blob]:
        return [Blob(row.bucket, row.label, bytes(row.data), bytes(row.schema)) for row in blobs.collect()]


class CatalogTable:
    """A table in Spark's catalog, as an input of the nightly job. Its name stands in for its only file name."""

    def __init__(self, spark: SparkSession, location: str, text: TextFormat) -> None:
        self._spark, self.location = spark, location
        self.source = open_table(spark, location, (), text)
        self.columns = self.source.columns
        self.file_names: Sequence[str] = [name_and_snapshot(location)[0]]
        self.file_columns: Sequence[tuple[str, ...]] = [self.columns]

    def select(self, request: ColumnRequest) -> ColumnSelection:
        """Returns the requested columns that the table has, with their Arrow types."""
        request = request.among(self.columns)
        fields = self.source.read(request.single_names, roles=request.roles).frame.schema.fields
        types = (to_arrow_type(field.dataType) for field in fields[: len(request.single_names)])
        return ColumnSelection.of(request, types)

    def estimated_rows(self) -> int:
        """Returns the exact number of rows, which Spark counts."""
        return self.source.read([]).frame.count()

    def head(self, selection: ColumnSelection, rows: int) -> Iterator[RowBlock]:
        """Returns the table's first `rows` rows, as blocks of the selected columns, on the driver."""
        table = _read(self.source, selection)
        batches = table.with_frame(table.frame.limit(rows)).collect().to_batches()
        return _batches_to_row_blocks(batches, table.names, self.file_names, selection)

    def file_digests(self) -> list[str]:
        """Returns a list of one digest, of all the table's rows."""
        return [fingerprint(self._spark, self.location)["digest"]]

    def unchanged(self, names: Sequence[str]) -> AbstractContextManager[None]:
        """Returns a context that raises a DataError if these columns change meanwhile."""
        return self.source.unchanged(names)


def map_file_rows(
    spark: SparkSession,
    table: FileTable,
    selection: ColumnSelection,
    work: Callable[[Iterator[RowBlock]], Batches],
    schema: str,
) -> DataFrame:
    """Returns the DataFrame that `work` yields from each task's rows. Workers parse all but the costliest files."""
    file_of = {name: number for number, name in enumerate(table.file_names)}
    by_rows = {part.file.name: part for part in table.parts if _is_read_by_rows(part, selection)}
    whole = [part for part in table.parts if part.file.name not in by_rows]

    def of_parts(parts: Iterator[NumberedPart]) -> Batches:
        blocks = (selection.read(part, file_of[part.file.name], number) for number, part in parts)
        return work(chain.from_iterable(blocks))

    frames = [map_parts(spark, whole, of_parts, schema)] if whole else []
    if by_rows:
        source = FileSource(spark, table.location, list(by_rows.values()))
        frames.append(map_rows(source, table.file_names, selection, work, schema))
    return union(frames)


def map_rows(
    source: Source,
    file_names: Sequence[str],
    selection: ColumnSelection,
    work: Callable[[Iterator[RowBlock]], Batches],
    schema: str,
) -> DataFrame:
    """Returns the DataFrame that `work` yields from each partition's rows, given as blocks of the selected columns."""
    table = _read(source, selection)
    to_blocks = partial(_batches_to_row_blocks, names=table.names, file_names=file_names, selection=selection)
    return map_packed(table.frame, lambda batches: after_all_input(work(to_blocks(batches))), schema)


def _read(source: Source, selection: ColumnSelection) -> Table:
    """Returns the selected columns, with each row's position in the whole table as `row`."""
    request = selection.request
    table = source.read(request.names, pools=request.pools, roles=request.roles)
    position = F.monotonically_increasing_id() + (_FIRST_STRETCH << POSITION_BITS)
    return table.with_frame(table.frame.withColumn("row", position))


def _batches_to_row_blocks(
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


def one_bucket_a_partition(blobs: DataFrame, buckets: int) -> DataFrame:
    """Returns the blobs with each bucket in a partition of its own.

    `repartition` goes by a hash, and would give some tasks three buckets and others none. So each bucket is represented
    by a number that hashes to its partition. If Spark's hash ever changed, a bucket's rows would still stay together.
    """
    candidates, chosen = np.arange(_TRIES_A_BUCKET * buckets), np.zeros(buckets, int)
    chosen[_spark_hash(candidates) % buckets] = candidates
    return blobs.repartition(buckets, F.expr(f"array({', '.join(map(str, chosen))})[bucket]"))


def _spark_hash(numbers: Ints) -> Ints:
    """Returns Spark's `hash` of 32-bit integers, which is MurmurHash3."""

    def rotated(words: Ints, bits: int) -> Ints:
        return words << bits | words >> 32 - bits

    mixed = rotated(numbers.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    mixed = (rotated(mixed ^ _SPARK_HASH_SEED, 13) * 5 + np.uint32(0xE6546B64)) ^ 4
    mixed = (mixed ^ mixed >> 16) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ mixed >> 13) * np.uint32(0xC2B2AE35)
    return (mixed ^ mixed >> 16).view(np.int32)


def _is_read_by_rows(part: Part, selection: ColumnSelection) -> bool:
    """Returns whether a file is better split and pruned by Spark's Parquet reader than handed to a worker whole."""
    if not isinstance(part, ParquetPart) or part.file.size <= _ALWAYS_HANDED_BYTES:
        return False
    names, roles = selection.request.names, selection.request.roles
    memory = part.file.size + min(len(names) * part.bytes_to_read_a_column, 2 * part.file.size)
    is_costly = memory > _MOST_DECODING_BYTES or part.share_of_bytes(names) < _LEAST_SHARE_USED
    return is_costly and spark_can_read(part, names, roles)


@lru_cache(maxsize=1)
def _unpickled(work: bytes) -> BucketWork:
    """Returns the unpickled function, cached between tasks because its model takes 0.1 seconds to derive its tables."""
    return pickle.loads(work)


def _batches_to_blobs(batches: Batches) -> Blobs:
    for batch in batches:
        buckets, labels, schemas = (batch[name].to_pylist() for name in ("bucket", "label", "schema"))
        yield from map(Blob, buckets, labels, (value.as_buffer() for value in batch["data"]), schemas)


def _to_batches(blobs: Blobs) -> Batches:
    """Yields a task's blobs, as they are computed, in Arrow batches of a few megabytes."""
    _freeze_imported_objects()
    waiting, size = [], 0
    with _sharing_memory_with_numpy():
        for blob in blobs:
            waiting.append(blob)
            if (size := size + len(blob.data)) >= _BATCH_BYTES:
                yield _blobs_to_one_batch(waiting)
                waiting, size = [], 0
        if waiting:
            yield _blobs_to_one_batch(waiting)


@cache
def _freeze_imported_objects() -> None:
    """Hides what a worker has loaded so far from the garbage collector, which PySpark runs in full after every task.

    It is done once in each worker, before a task reads its rows, so that the garbage of later work is still collected.
    """
    gc.collect()
    gc.freeze()


@contextmanager
def _sharing_memory_with_numpy() -> Iterator[None]:
    """Makes Arrow use the system's allocator. Its own keeps what NumPy could use, which costs a worker 100 MB."""
    earlier = pa.default_memory_pool()
    earlier.release_unused()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(earlier)


def _blobs_to_one_batch(blobs: Sequence[Blob]) -> pa.RecordBatch:
    buckets, labels, contents, schemas = zip(*blobs, strict=True)
    offsets = np.cumsum([0, *map(len, contents)], dtype=np.int32)
    joined = pa.py_buffer(b"".join(contents) if contents[1:] else contents[0])
    data = pa.Array.from_buffers(pa.binary(), len(blobs), [None, pa.py_buffer(offsets), joined])
    schema = pa.schema(zip(Blob._fields, [pa.int32(), pa.string(), pa.binary(), pa.binary()], strict=True))
    return pa.record_batch([buckets, labels, data, schemas], schema=schema)

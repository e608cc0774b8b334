"""The shuffle that brings each record's past data orders (the ledger) and vendors' answers into the same bucket.

A bucket is a range of the hash of the record id. Rows travel to it as blobs, which pack many rows in one value. A
ledger file that was written for tonight's number of buckets is sent whole. Any other is decoded and split by record id,
which is how a ledger changes its number of buckets, and how a ledger in an earlier storage format is migrated.

Answers are rows of the responses table or of vendors' files. An order id does not reveal its record, so answers with
one are shuffled by order id, joined to the `directory` (a lookup from order id to bucket), and sent on to that bucket.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.arrays import Ints
from cate_spark.data.cell_tables import flat, is_not_null
from cate_spark.data.ids import hash_buckets, key_hashes
from cate_spark.errors import DataError
from cate_spark.ledger.answers import ANSWERS, ORDER_ID, AnswerReader
from cate_spark.ledger.commits import Digests, untrusted_ledger
from cate_spark.ledger.order_ids import find_ids, id_buckets
from cate_spark.ledger.orders import NONE
from cate_spark.ledger.state import STATE, record_runs
from cate_spark.ledger.stored_state import StoredState, bucket_of_file, read_rows, table_of_file
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.vendor_feeds import FileCounts, count_new_files
from cate_spark.readers.file_table import RowBlock
from cate_spark.storage.blobs import Blob, Blobs, scatter, unpack
from cate_spark.storage.folder import has_digest
from cate_spark.storage.locations import TableFile

# Labels of blobs.
FILE_READ = "file read"  # an empty blob for each file, by which the driver knows that none was skipped
FILE_COUNTS = "file counts"  # the statistics of the vendors' new files, as JSON
_DIRECTORY = "directory"  # rows that say which bucket each order id is in

# A worker's bytes of memory for each byte of a file. Formats 1 and 2 stored no order ids, so their files are smaller.
_EXPANSION, _OLD_EXPANSION = 8, 40


@dataclass(frozen=True, eq=False)
class LedgerFiles:
    """The files of one folder under `_ledger/`. The workers check their digests, as they have to read them anyway."""

    label: str  # the folder's main table
    files: list[TableFile]
    digests: Digests  # empty for format 1, which has none
    folder: str
    output: str  # the output folder, for error messages

    @classmethod
    def of(cls, label: str, stored: StoredState, output: str) -> LedgerFiles:
        """Returns the stored files, and raises DataError if one is gone or empty."""
        try:
            found = {file.name: file for file in stored.folder.table_files() if file.size}
        except FileNotFoundError as error:
            raise untrusted_ledger(f"{error.filename or stored.folder} is gone", output) from None
        # Spark would pass over an empty file.
        if empty := stored.files.keys() - found.keys():
            raise untrusted_ledger(f"{stored.folder / min(empty)} does not match its digest", output)
        return cls(label, [found[name] for name in stored.files], stored.files, str(stored.folder), output)

    @property
    def buckets(self) -> int:
        """The number of buckets that the files are in, or 0 if they are in ledger storage format 1 or 2."""
        return bucket_of_file(self.files[0].name)[1]

    @property
    def order_files(self) -> list[TableFile]:
        return [file for file in self.files if table_of_file(file.name, self.label) == STATE]

    @property
    def decoded_bytes(self) -> int:
        """Roughly how many bytes of memory the workers need to hold all of the files' rows."""
        return sum(file.size for file in self.files) * (_EXPANSION if self.buckets else _OLD_EXPANSION)

    def to_buckets(self, files: Iterator[TableFile], buckets: int) -> Blobs:
        """Yields the files' rows as blobs for this number of buckets."""
        for file in files:
            content, (bucket, of) = self._read_and_check_digest(file), bucket_of_file(file.name)
            label = table_of_file(file.name, self.label)
            if of == buckets:
                yield Blob(bucket, label, content)
            else:
                yield from scatter(label, _with_buckets(content, buckets))
            yield Blob(0, FILE_READ, b"")

    def directory(self, files: Iterator[TableFile], buckets: int, id_ranges: int) -> Blobs:
        """Yields blobs of each order's id and its record's bucket, partitioned into `id_ranges` ranges of that id."""

        def entries(file: TableFile) -> Iterator[tuple[pa.Table, Ints]]:
            content, (bucket, of) = self._read_and_check_digest(file), bucket_of_file(file.name)
            if of != buckets:
                return _with_buckets(content, buckets)
            ids = pq.ParquetFile(pa.BufferReader(content)).read(["order_id"], use_threads=False)
            return iter([(ids, np.full(len(ids), bucket))])

        tables = (
            pa.table({"order_id": rows["order_id"], "bucket": bucket.astype(np.int32)})
            for file in files
            for rows, bucket in entries(file)
        )
        return scatter(_DIRECTORY, ((each, id_buckets(flat(each["order_id"]), id_ranges)) for each in tables))

    def _read_and_check_digest(self, file: TableFile) -> pa.Buffer:
        content, digest = file.read(), self.digests[file.name]
        if digest and not has_digest(content, digest):
            raise untrusted_ledger(f"{self.folder}/{file.name} does not match its digest", self.output)
        return content


def _with_buckets(content: pa.Buffer, buckets: int) -> Iterator[tuple[pa.Table, Ints]]:
    """Yields a ledger file in parts, as pairs of a table of rows and each row's bucket number."""
    for rows in read_rows(pa.BufferReader(content)):
        keys, lengths = record_runs(rows)
        yield rows, np.repeat(hash_buckets(key_hashes(keys), buckets), lengths)


def answers_to_buckets(
    blocks: Iterator[RowBlock], reader: AnswerReader, location: str, buckets: int, by_order_id: bool
) -> Blobs:
    """Yields blobs of answers, bucketed by order id if `by_order_id`, and otherwise by record id."""
    counts = FileCounts()

    def with_buckets(rows: RowBlock) -> tuple[pa.Table, Ints]:
        answers = reader.read(rows)
        if reader.product == NONE and (faults := answers["fault"].drop_null()):
            raise DataError(
                f"{location}: {faults[0]}. Correct that row of the responses; nothing was booked."
            )
        if reader.product != NONE:
            counts.update(count_new_files(reader, answers))
        if not by_order_id:
            return answers, _key_buckets(answers, buckets)
        ids = flat(answers[ORDER_ID])
        return answers, np.where(is_not_null(ids), id_buckets(ids, buckets), _any_buckets(answers, buckets))

    yield from scatter(ANSWERS, map(with_buckets, blocks))
    yield Blob(0, FILE_COUNTS, json.dumps(RunStats(vendor_files=counts).to_lists()).encode())


def forward_answers(_id_range: int, blobs: list[Blob], buckets: int) -> Blobs:
    """Yields the answers of one range of order ids, each in its record's bucket, of which there are `buckets`."""
    yield from (blob for blob in blobs if blob.label == FILE_COUNTS)
    if not (answers := unpack(blob for blob in blobs if blob.label == ANSWERS)):
        return
    wanted = pa.concat_arrays([flat(table[ORDER_ID]) for table in answers])
    targets = np.concatenate([_key_buckets(table, buckets) for table in answers])
    for directory in unpack(blob for blob in blobs if blob.label == _DIRECTORY):
        found = find_ids(wanted, directory[ORDER_ID])
        targets[found != NONE] = directory["bucket"].to_numpy()[found[found != NONE]]
    yield from scatter(
        ANSWERS, zip(answers, np.split(targets, np.cumsum(list(map(len, answers)))), strict=False)
    )


def _key_buckets(answers: pa.Table, buckets: int) -> Ints:
    """Returns the bucket of each answer's key (its record's id as text), or an arbitrary one if it has no key."""
    keys, targets = flat(answers["key"]), _any_buckets(answers, buckets)
    targets[is_not_null(keys)] = hash_buckets(key_hashes(keys.drop_null()), buckets)
    return targets


def _any_buckets(answers: pa.Table, buckets: int) -> Ints:
    """Returns evenly spread buckets, for the rows that name no record and need only be counted."""
    return answers["position"].to_numpy() % buckets

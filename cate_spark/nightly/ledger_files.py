"""Sends the files of the ledger's state and of its carried records to tonight's buckets.

A file that already is one of tonight's buckets goes there as it is. Any other is decoded and spread by its keys,
which is how a ledger changes its number of buckets, and how one of an earlier format is migrated.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.arrays import Ints
from cate_spark.data.cell_tables import flat
from cate_spark.data.ids import hash_buckets, key_hashes
from cate_spark.ledger.commits import Digests, untrusted_ledger
from cate_spark.ledger.order_ids import id_buckets
from cate_spark.ledger.state import record_runs
from cate_spark.ledger.stored_state import StoredState, bucket_of_file, read_rows
from cate_spark.storage.blobs import Blob, Blobs, scatter
from cate_spark.storage.folder import has_digest
from cate_spark.storage.locations import TableFile

DIRECTORY = "directory"  # the label of blobs that say which bucket each order id is in
FILE_READ = (
    "file read"  # the label of an empty blob for each file, by which the driver knows that none was skipped
)

# From a file's bytes to a worker's. Formats 1 and 2 stored no order ids, so their files are far smaller.
_EXPANSION, _OLD_EXPANSION = 8, 40


@dataclass(frozen=True, eq=False)
class LedgerFiles:
    """The files of one folder under `_ledger/`. The workers check their digests, as they have to read them anyway."""

    label: str
    files: list[TableFile]
    digests: Digests  # empty for format 1, which has none
    folder: str
    output: str

    @classmethod
    def of(cls, label: str, stored: StoredState, output: str) -> LedgerFiles:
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
        """The number of buckets that the files are in, or 0 if they are of format 1 or 2."""
        return bucket_of_file(self.files[0].name)[1]

    @property
    def decoded_bytes(self) -> int:
        """Roughly what the workers need to hold all of their rows."""
        return sum(file.size for file in self.files) * (_EXPANSION if self.buckets else _OLD_EXPANSION)

    def to_buckets(self, files: Iterator[TableFile], buckets: int) -> Blobs:
        for file in files:
            content, (bucket, of) = self._content(file), bucket_of_file(file.name)
            if of == buckets:
                yield Blob(bucket, self.label, content)
            else:
                yield from scatter(self.label, _with_buckets(content, buckets))
            yield Blob(0, FILE_READ, b"")

    def directory(self, files: Iterator[TableFile], buckets: int, id_ranges: int) -> Blobs:
        """Yields each order's id and its record's bucket, in the one of the `id_ranges` that the id falls in."""

        def entries(file: TableFile) -> Iterator[tuple[pa.Table, Ints]]:
            content, (bucket, of) = self._content(file), bucket_of_file(file.name)
            if of != buckets:
                return _with_buckets(content, buckets)
            ids = pq.ParquetFile(pa.BufferReader(content)).read(["order_id"], use_threads=False)
            return iter([(ids, np.full(len(ids), bucket))])

        tables = (
            pa.table({"order_id": rows["order_id"], "bucket": bucket.astype(np.int32)})
            for file in files
            for rows, bucket in entries(file)
        )
        return scatter(DIRECTORY, ((each, id_buckets(flat(each["order_id"]), id_ranges)) for each in tables))

    def _content(self, file: TableFile) -> pa.Buffer:
        content, digest = file.read(), self.digests[file.name]
        if digest and not has_digest(content, digest):
            raise untrusted_ledger(f"{self.folder}/{file.name} does not match its digest", self.output)
        return content


def _with_buckets(content: pa.Buffer, buckets: int) -> Iterator[tuple[pa.Table, Ints]]:
    for rows in read_rows(pa.BufferReader(content)):
        keys, lengths = record_runs(rows)
        yield rows, np.repeat(hash_buckets(key_hashes(keys), buckets), lengths)

"""Receipts: how a Spark worker tells the driver which files it wrote for a bucket of records, and their statistics.

A bucket is a hash partition of the records. Its receipt is stored beside its files, and lists their checksums. So the
driver accepts only files that were stored intact, and ignores whatever a failed or repeated task left behind.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from cate_spark.data.ids import content_hash
from cate_spark.errors import CateError
from cate_spark.ledger.cap import Cell
from cate_spark.ledger.commits import Digests
from cate_spark.ledger.runner import RECEIPT_MARK, Dataset, Runner
from cate_spark.ledger.runs import PUBLISHED, part_name
from cate_spark.ledger.stored_state import bucket_file_name
from cate_spark.nightly.stats import RunStats
from cate_spark.storage.blobs import Blob, Blobs
from cate_spark.storage.folder import Folder
from cate_spark.storage.locations import PARQUET_MAGIC, TableFile, map_in_threads

DRAFT = "draft"  # labels a temporary file of a bucket's results from before the cap on spend is applied
COPY = "copy of "  # before a table's name, it labels a second file with the same content


def with_receipt(bucket: int, files: Mapping[str, pa.Buffer | bytes], stats: RunStats) -> Blobs:
    """Yields a blob (a labelled byte string) for each table's file in `files`, and then one for their receipt."""
    yield from (Blob(bucket, table, content) for table, content in files.items())
    marks = {
        table: (content_hash(content), "" if table == DRAFT else hashlib.sha256(content).hexdigest())
        for table, content in files.items()
        if not table.startswith(COPY)
    }
    marks |= {table: marks[table.removeprefix(COPY)] for table in files}
    receipt = json.dumps({"bucket": bucket, "files": marks, "stats": stats.to_lists()})
    yield Blob(bucket, "receipt", RECEIPT_MARK + zlib.compress(receipt.encode(), 1) + PARQUET_MAGIC)


def probe_file(bucket: int, _: list[Blob]) -> Blobs:
    """Yields a file that has every possible byte, with which the `check` command tests the storage."""
    return with_receipt(bucket, {"probe": bytes(range(256)) + PARQUET_MAGIC}, RunStats())


class _BucketFile(NamedTuple):
    table: str
    bucket: int
    folder: Folder
    name: str  # under which it was stored
    digest: str  # its SHA-256, for the commit


@dataclass(frozen=True, eq=False)
class StoredBuckets:
    """The files of every bucket, which lie in scratch folders, with the sum of their statistics."""

    files: list[_BucketFile]
    stats: RunStats
    baskets: list[Counter[Cell]]  # for the spending cap: each bucket's record counts by (priority, cost)

    @classmethod
    def store(cls, runner: Runner, blobs: Dataset, buckets: int, folder: Folder) -> StoredBuckets:
        """Stores the blobs in `folder`, and returns the files. Raises CateError if any bucket lacks an intact file."""
        stored, names = runner.store(blobs, folder), dict[int, list[str]]()
        for file in stored:
            names.setdefault(file.checksum, []).append(file.name)
        files, total, baskets = [], RunStats(), {}
        for receipt in filter(None, (_parse_if_intact(file.receipt) for file in stored if file.receipt)):
            bucket, marks = receipt["bucket"], receipt["files"]
            needed = Counter(checksum for checksum, _ in marks.values())
            if bucket not in baskets and all(len(names.get(each, ())) >= needed[each] for each in needed):
                files += [
                    _BucketFile(table, bucket, folder, names[checksum].pop(), digest)
                    for table, (checksum, digest) in marks.items()
                ]
                stats = RunStats.from_lists(receipt["stats"])
                baskets[bucket], stats.baskets = stats.baskets, Counter()
                total.add(stats)
        if len(baskets) < buckets:
            raise CateError(
                f"{buckets - len(baskets):,} of tonight's {buckets:,} buckets did not reach {folder} as they were "
                "written, so nothing was ordered. Run again, and see that every executor writes to the same storage."
            )
        return cls(files, total, [baskets[bucket] for bucket in range(buckets)])

    def table_files(self, table: str) -> dict[TableFile, int]:
        """Returns {file: its bucket's number} for one table."""
        if not (own := [file for file in self.files if file.table == table]):
            return {}
        listed = {file.name: file for file in own[0].folder.table_files()}
        return {listed[file.name]: file.bucket for file in own}

    def move_to(self, folders: Mapping[str, Folder]) -> dict[str, Digests]:
        """Moves each table's files to `folders[table]`, and returns {table: {new file name: SHA-256}}."""

        def new_name(file: _BucketFile) -> str:
            if file.table in PUBLISHED:
                return part_name(file.bucket)
            return bucket_file_name(file.table.removeprefix(COPY), file.bucket, len(self.baskets))

        def move(file: _BucketFile) -> None:
            file.folder.sync(file.name)
            file.folder.move(file.name, folders[file.table], new_name(file))

        files = sorted(file for file in self.files if file.table in folders)
        map_in_threads(move, files)
        for folder in {str(folders[file.table]): folders[file.table] for file in files}.values():
            folder.sync()
        return {name: {new_name(f): f.digest for f in files if f.table == name} for name in folders}


def _parse_if_intact(content: bytes) -> dict | None:
    with suppress(zlib.error):  # a task died while it wrote this
        return json.loads(zlib.decompress(content[len(RECEIPT_MARK) : -len(PARQUET_MAGIC)]))
    return None

"""The `Runner` protocol, which is all that the nightly job asks of Spark, and a runner that needs no Spark.

A runner moves blobs. A blob is many rows packed as one value, addressed to a bucket: a range of hashes of record ids.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from cate_spark.conditions.condition import Condition
from cate_spark.data.ids import content_hash
from cate_spark.readers.file_table import ColumnSelection, FileTable, InputTable, RowBlock
from cate_spark.storage.blobs import Blob, Blobs
from cate_spark.storage.folder import Folder
from cate_spark.storage.locations import TableFile

RECEIPT_MARK = b"RCPT"  # starts a receipt: a list of a bucket's files, which the driver reads back
CONDITIONS = "conditions"  # the label of the blobs that `answer_conditions` returns

Dataset = Any  # blobs that a runner holds, or knows how to compute. Only that runner can use them
RowsWork = Callable[[Iterator[RowBlock]], Blobs]
FilesWork = Callable[[Iterator[TableFile]], Blobs]
BucketWork = Callable[[int, list[Blob]], Blobs]


class StoredFile(NamedTuple):
    name: str
    checksum: int  # the `content_hash` of the file's bytes
    receipt: bytes | None  # the file's bytes, if they start with RECEIPT_MARK


class Runner(Protocol):
    """An executor of `work` functions on data partitions. `work` may be rerun, so it must have no side effects."""

    def scan(self, table: InputTable, selection: ColumnSelection, work: RowsWork) -> Dataset:
        """Returns the blobs that `work` yields from the table's rows."""

    def read_files(self, files: Sequence[TableFile], work: FilesWork) -> Dataset:
        """Returns the blobs that `work` yields from these files."""

    def shuffle(self, inputs: Sequence[Dataset], buckets: int, work: BucketWork) -> Dataset:
        """Returns the blobs that `work` yields for each bucket, even an empty one. `work` may clear its input list."""

    def answer_conditions(
        self, blobs: Dataset, schema: pa.Schema, conditions: Mapping[str, Condition], exact: Collection[str]
    ) -> Dataset:
        """Returns blobs, in the same buckets, of each row's `key` and whether it meets each SQL condition."""

    def store(self, blobs: Dataset, folder: Folder) -> list[StoredFile]:
        """Writes each blob as a file in a new folder, and returns the files. Its data must end in b"PAR1"."""

    def collect(self, blobs: Dataset) -> list[Blob]:
        """Returns the blobs to the driver."""


class LocalRunner:
    """A runner that holds all blobs in this process, for a run so small that Spark would take longer to start."""

    def scan(self, table: InputTable, selection: ColumnSelection, work: RowsWork) -> list[Blob]:
        assert isinstance(table, FileTable), "only Spark can read a catalog table"
        return list(work(table.read(selection)))

    def read_files(self, files: Sequence[TableFile], work: FilesWork) -> list[Blob]:
        return list(work(iter(files)))

    def shuffle(self, inputs: Sequence[list[Blob]], buckets: int, work: BucketWork) -> list[Blob]:
        by_bucket = defaultdict(list)
        for blob in (blob for blobs in inputs for blob in blobs):
            by_bucket[blob.bucket].append(blob)
        return [blob for bucket in range(buckets) for blob in work(bucket, by_bucket[bucket])]

    def answer_conditions(
        self, blobs: Dataset, schema: pa.Schema, conditions: Mapping[str, Condition], exact: Collection[str]
    ) -> Dataset:
        raise NotImplementedError("only Spark can answer these conditions")

    def store(self, blobs: list[Blob], folder: Folder) -> list[StoredFile]:
        stored = []
        for number, content in enumerate(bytes(blob.data) for blob in blobs):
            receipt = content if content.startswith(RECEIPT_MARK) else None
            stored.append(StoredFile(f"part-{number}", content_hash(content), receipt))
            with folder.open(stored[-1].name, "wb") as stream:
                stream.write(content)
        return stored

    def collect(self, blobs: list[Blob]) -> list[Blob]:
        return blobs

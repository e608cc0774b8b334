"""Reads and checks the Parquet files of the ledger, in which the nightly job tracks its orders for paid data.

One folder has the open records (undecided ones, kept for the next night), and another the state (all orders) with the
other tables of `state.py`. A file holds one table's rows for one bucket (hash partition of the record ids). Files of
the older formats 1 and 2 are migrated when read: there the state has one row per record, with a list of orders that
lack ids, and an open record is a map of text cells.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cate_spark.data.ids import id_keys
from cate_spark.ledger.commits import Commit, Digests
from cate_spark.ledger.order_ids import from_hex, ids_to_arrow, new_order_ids
from cate_spark.ledger.orders import HIT, ISSUED
from cate_spark.ledger.runs import UNREADABLE, Manifest, part_names
from cate_spark.ledger.state import CHANGED, STATE, STATE_SCHEMA, open_rows
from cate_spark.storage.folder import Folder
from cate_spark.storage.formats import FORMAT

_ORDER_LISTS, _CELL_MAPS = "book", "carried"  # the columns that mark a file of format 1 or 2
_MAP_ENTRIES = pa.list_(pa.struct([pa.field("key", pa.string(), nullable=False), ("value", pa.string())]))

_FORMAT_1_PART = re.compile(r"part-\d+(-[-0-9a-f]+\.snappy)?\.parquet")
_BUCKET_PART = re.compile(r"(\w+)-(\d+)-of-(\d+)\.parquet")
_MIGRATED_ROWS = 32_768


@dataclass(frozen=True)
class StoredState:
    """One of the two folders under `_ledger/` as a run committed it, with each file's name and digest."""

    folder: Folder
    files: Digests
    format: int = FORMAT

    @classmethod
    def of(cls, ledger: Folder, commit: Commit) -> StoredState | None:
        """Returns the table of all orders as of this commit, or None if the commit has no such table."""
        if not commit.state:
            return None
        folder = ledger / commit.state
        if commit.state_files:
            return cls(folder, commit.state_files)
        return cls(folder, dict.fromkeys(filter(_FORMAT_1_PART.fullmatch, folder.names()), ""), format=1)

    @classmethod
    def open_records(cls, ledger: Folder, commit: Commit) -> StoredState | None:
        """Returns the table of open records as of this commit, or None if the commit has no such table."""
        return cls(ledger / commit.open, commit.open_files) if commit.open else None

    def tables(self, table: str = STATE) -> Iterator[pa.Table]:
        """Yields all of one table's rows in batches, reading them in this process and without Spark."""
        for name in self.files:
            if table_of_file(name) == table:
                with self.folder.open(name, "rb") as stream:
                    yield from read_rows(stream)

    def fault(self, manifest: Manifest | None, check_digests: bool = True) -> str | None:
        """Returns a fault such as "<path> is gone", or None. `manifest` summarises the run that wrote the files."""
        found = part_names(self.folder)
        if stray := set(found) - set(self.files):
            return f"{self.folder / min(stray)} was not written by any run"
        if not found or len(found) < len(self.files):
            return f"{self.folder / min(set(self.files) - set(found)) if found else self.folder} is gone"
        try:
            if self.format == 1:
                return self._fault_without_digests(self.folder.digests(found), manifest)
            changed = self.folder.changed(self.files) if check_digests else []
        except (FileNotFoundError, IsADirectoryError) as error:
            return f"{error.filename or self.folder} is gone"
        return f"{self.folder / changed[0]} does not match its digest" if changed else None

    def _fault_without_digests(self, found: Digests, manifest: Manifest | None) -> str | None:
        """Returns a fault or None for format 1, which stored no digests, by comparing order counts with `manifest`."""
        if len(set(found.values())) < len(found):
            return f"{self.folder} has two copies of one file"
        counts = dict.fromkeys((ISSUED, HIT), 0)
        try:
            for table in self.tables():
                for state in counts:
                    counts[state] += pc.equal(table["state"].combine_chunks(), state).true_count
        except (*UNREADABLE, KeyError):
            return f"A file of {self.folder} cannot be read"
        if manifest and manifest["config"]["id"]:
            actions = manifest["actions"]
            if counts[ISSUED] < actions["order"] + actions["pending"] or counts[HIT] < actions["missing"]:
                return f"{self.folder} lacks orders that the run {manifest['run_id']!r} shows"
        return None


def bucket_file_name(table: str, bucket: int, buckets: int) -> str:
    """Returns a name such as state-00003-of-00016.parquet, which is how the ledger records its number of buckets."""
    return f"{table}-{bucket:05d}-of-{buckets:05d}.parquet"


def bucket_of_file(name: str) -> tuple[int, int]:
    """Returns (bucket, number of buckets) from a file's name, or (0, 0) for formats 1 and 2, which have no buckets."""
    found = _BUCKET_PART.fullmatch(name)
    return (int(found[2]), int(found[3])) if found else (0, 0)


def table_of_file(name: str, only_table: str = STATE) -> str:
    """Returns the table that a file has rows of. In formats 1 and 2, that is the `only_table` of its folder."""
    found = _BUCKET_PART.fullmatch(name)
    return found[1].removeprefix(CHANGED) if found else only_table


def read_rows(file: IO[bytes] | pa.NativeFile) -> Iterator[pa.Table]:
    """Yields a file's rows in batches, converted to the current format. A record's rows are always in one batch."""
    parquet = pq.ParquetFile(file)
    for old_column, migrate in ((_ORDER_LISTS, _migrate_state), (_CELL_MAPS, _migrate_open_records)):
        if old_column in parquet.schema_arrow.names:
            return map(migrate, parquet.iter_batches(_MIGRATED_ROWS, use_threads=False))
    return (parquet.read_row_group(group, use_threads=False) for group in range(parquet.num_row_groups))


def _migrate_state(batch: pa.RecordBatch) -> pa.Table:
    """Returns a state of format 1 or 2 as rows of STATE_SCHEMA, one for each order."""
    orders, record = batch[_ORDER_LISTS].flatten(), pc.list_parent_indices(batch[_ORDER_LISTS])
    stored = {field.name: orders.field(field.name) for field in orders.type}
    serials, days = stored["serial"].to_numpy(), stored["opened"].view(pa.int32()).to_numpy()
    ids = new_order_ids(batch["key"].take(record), stored["product"].dictionary_encode(), serials, days)
    # An order whose key or product had been renamed kept its id in `fixed_id`.
    fixed_ids = from_hex(stored.get("fixed_id", pa.nulls(len(orders))))
    # Format 1 treated the ids '7.0' and '7' as different, and lacked some integer columns, which become zero.
    stored["key"] = id_keys(batch["key"]).take(record)
    stored["order_id"] = pc.coalesce(fixed_ids, ids_to_arrow(ids))
    columns = [stored.get(field.name, pa.nulls(len(orders), field.type)) for field in STATE_SCHEMA]
    columns = [column.fill_null(0) if pa.types.is_integer(column.type) else column for column in columns]
    return pa.Table.from_arrays(columns, schema=STATE_SCHEMA)


def _migrate_open_records(batch: pa.RecordBatch) -> pa.Table:
    """Returns open records of format 1 or 2 with their map of cells spread into columns of text."""
    entries = batch[_CELL_MAPS].cast(_MAP_ENTRIES)
    record, (names, texts) = pc.list_parent_indices(entries).to_numpy(), entries.flatten().flatten()
    names = names.dictionary_encode()
    places = np.full((len(names.dictionary), len(batch)), -1, np.int32)
    places[names.indices.to_numpy(), record] = np.arange(len(record))
    columns = (texts.take(pa.array(own, mask=own < 0)) for own in places)
    cells = dict(zip(names.dictionary.to_pylist(), columns, strict=True))
    return open_rows(batch["key"], batch["carried_id"], batch["arrived"], cells, {})

"""The files of one state, and whether they are the ones that were committed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.io.files import Folder
from cate_spark.io.formats import FORMAT, migrate
from cate_spark.orders.commits import Commit, Digests
from cate_spark.orders.runs import UNREADABLE, Manifest, part_names, read_batches
from cate_spark.orders.state import ORDERS, SINCE_FORMAT_2, STATE, with_fields
from cate_spark.orders.table import HIT, ISSUED

_PART = re.compile(r"part-\d+(-[-0-9a-f]+\.snappy)?\.parquet")


def _from_format_1(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Its keys may also be spelled otherwise: see `replay.with_current_keys`."""
    size = len(batch[ORDERS].flatten())
    added = {name: pa.nulls(size, kind) for name, kind in [("fixed_id", pa.string()), *SINCE_FORMAT_2]}
    return pa.RecordBatch.from_arrays([batch["key"], with_fields(batch[ORDERS], **added)], schema=STATE)


_MIGRATIONS = {1: _from_format_1}


@dataclass(frozen=True)
class StoredState:
    folder: Folder
    files: Digests
    format: int = FORMAT

    @classmethod
    def of(cls, ledger: Folder, commit: Commit) -> StoredState | None:
        if not commit.state:
            return None
        folder = ledger / commit.state
        if commit.state_files:
            return cls(folder, commit.state_files)
        return cls(folder, dict.fromkeys(filter(_PART.fullmatch, folder.names()), ""), format=1)

    @classmethod
    def open_records(cls, ledger: Folder, commit: Commit) -> StoredState | None:
        return cls(ledger / commit.open, commit.open_files) if commit.open else None

    def batches(self, numbers: Iterable[int] | None = None) -> Iterator[pa.RecordBatch]:
        """Of all files, or of those with these numbers."""
        names = list(self.files)
        for batch in read_batches(self.folder, names if numbers is None else [names[n] for n in numbers]):
            yield migrate(batch, self.format, _MIGRATIONS)

    def fault(self, manifest: Manifest | None) -> str | None:
        """`manifest` is that of the run that wrote it, if that can be had."""
        found = part_names(self.folder)
        if stray := set(found) - set(self.files):
            return f"{self.folder / min(stray)} was not written by any run"
        if not found or len(found) < len(self.files):
            return f"{self.folder / min(set(self.files) - set(found)) if found else self.folder} is gone"
        try:
            if self.format == 1:
                return self._fault_without_digests(self.folder.digests(found), manifest)
            changed = self.folder.changed(self.files)
        except (FileNotFoundError, IsADirectoryError) as error:
            return f"{error.filename or self.folder} is gone"
        return f"{self.folder / changed[0]} does not match its digest" if changed else None

    def _fault_without_digests(self, found: Digests, manifest: Manifest | None) -> str | None:
        if len(set(found.values())) < len(found):
            return f"{self.folder} has two copies of one file"
        counts = dict.fromkeys((ISSUED, HIT), 0)
        try:
            for batch in self.batches():
                for state in counts:
                    counts[state] += pc.equal(batch[ORDERS].flatten().field("state"), state).true_count
        except (*UNREADABLE, KeyError):
            return f"A file of {self.folder} cannot be read"
        if manifest and manifest["config"]["id"]:
            actions = manifest["actions"]
            if counts[ISSUED] < actions["order"] + actions["pending"] or counts[HIT] < actions["missing"]:
                return f"{self.folder} lacks orders that the run {manifest['run_id']!r} shows"
        return None

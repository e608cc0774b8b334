"""The nightly job's published runs: reading their manifests (JSON summaries) and tables, and checking them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.arrays import Ints
from cate_spark.config.money import to_micros
from cate_spark.data.ids import hash_buckets
from cate_spark.errors import ConfigError, DataError
from cate_spark.storage.folder import Folder
from cate_spark.storage.formats import require_known_format
from cate_spark.storage.locations import TableFile, map_in_threads
from cate_spark.storage.redaction import rows_removed

MANIFEST, REPORT = "manifest.json", "report.html"
PREDICTIONS = "predictions"
TABLES = ("plans", PREDICTIONS, "rejects", "ledger")
RECORDS = "records"  # a fifth table, written only if the config sets `keep_records`
RULES = "rules"  # a table of which records met the rules' conditions, written only if there are any
PUBLISHED = (*TABLES, RECORDS, RULES)
STATE_FOLDER = "_state"  # has the run's changes to the ledger, for `rebuild`
ERASURE_MARK = "erasure-"  # and its number on that date: an empty file there, for each erasure after the run
STATE_INDEX = (
    "index.json"  # in that folder: the digests of the files for `rebuild`, and the vendor files read
)
CARRIED_FOLDER = (
    "_carried"  # a copy of the undecided records and their values, which only the latest run keeps
)
_MAX_FOLDER_NAME = 200
_BATCH_ROWS = 8192  # so that a batch of order lists stays in the processor's cache
UNREADABLE = (OSError, pa.ArrowException)
_MANIFEST_KEYS = {"format", "run_id", "run_date", "dry_run", "rows", "spend", "actions", "inputs", "config"}

Manifest = dict[str, Any]


@dataclass(frozen=True)
class PublishedRun:
    """The folder of one run of the nightly job, with its manifest."""

    folder: Folder
    run_id: str
    run_date: str
    manifest: Manifest  # empty if it is gone or damaged

    @classmethod
    def read(cls, folder: Folder) -> PublishedRun | None:
        """Returns the run in this folder, or None for a dry run or if there is no manifest and no ledger row."""
        if manifest := read_manifest(folder):
            run = cls(folder, manifest["run_id"], manifest["run_date"], manifest)
            return None if manifest["dry_run"] else run
        with suppress(*UNREADABLE, KeyError):
            for batch in read_batches(folder / "ledger"):
                return cls(folder, batch["run_id"][0].as_py(), str(batch["run_date"][0]), {})
        return None

    @property
    def number(self) -> int | None:
        """The run's sequence number, from 1. None if the manifest is missing or of the oldest file format, 1."""
        return self.manifest.get("run_number")

    def spend(self, key: str = "total") -> int:
        """Returns one of the manifest's amounts of spend in millionths of the currency, or 0 without a manifest."""
        return to_micros(self.manifest["spend"][key]) if self.manifest else 0

    def files_with(self, table: str, hashes: Ints | None) -> list[TableFile]:
        """Returns the files of a table that may have the records whose keys have these hashes, or all for None."""
        files = (self.folder / table).table_files() if self.folder.has(table) else []
        if hashes is None or not (buckets := self.manifest.get("buckets")):  # formats 1 and 2 have none
            return [file for file in files if not file.name.startswith(("_", "."))]
        names = set(map(part_name, np.unique(hash_buckets(hashes, buckets)).tolist()))
        return [file for file in files if file.name in names]

    def erasures_on_date(self) -> int:
        """Returns how many erasures its date had had by the last one that followed this run, or else 0."""
        marks = (name.removeprefix(ERASURE_MARK) for name in (self.folder / STATE_FOLDER).names())
        return max((int(mark) for mark in marks if mark.isdecimal()), default=0)

    def damage_error(self, fault: str) -> DataError:
        return DataError(
            f"The run {self.folder} is damaged: {fault}. Restore it from a backup, "
            "or copy the other runs to a new folder and give that as --runs."
        )

    def fault(self) -> str | None:
        """Returns how the run's files contradict its manifest, such as "plans/ is gone", or None."""
        return table_fault(self.folder, self.manifest) if self.manifest else f"{MANIFEST} is gone or damaged"


def folder_name(run_id: str) -> str:
    """Returns a run's folder name. It never starts with `_` or `.`, as Spark and pandas pass over such names."""
    name = re.sub(r"^[_.]", lambda first: f"%{ord(first[0]):02X}", quote(run_id, safe=""))
    if not 0 < len(name) <= _MAX_FOLDER_NAME:
        raise ConfigError(f"--run-id must have from 1 to {_MAX_FOLDER_NAME} characters, once escaped.")
    return name


def part_name(bucket: int) -> str:
    """Returns the name of a table's file for one bucket, which is a range of the hash of the records' ids."""
    return f"part-{bucket:05d}.parquet"


def read_runs(output: Folder, names: Iterable[str]) -> dict[str, PublishedRun]:
    """Returns the runs among these folders, by folder name."""
    runs = map_in_threads(lambda name: (name, PublishedRun.read(output / name)), sorted(names))
    return {name: run for name, run in runs if run}


def complete_runs(location: str) -> list[PublishedRun]:
    """Returns an output folder's runs, oldest first. Raises DataError if it has none, or one has lost its manifest."""
    folder = Folder(location)
    runs = in_sequence(read_runs(folder, part_names(folder)).values())
    if not runs:
        hint = "It is one run: give the folder above it." if folder.has(MANIFEST) else ""
        raise DataError(f"There are no runs in {location}. {hint or 'Give the --output folder of `score`.'}")
    for run in runs:
        if not run.manifest:
            raise run.damage_error(f"{MANIFEST} is gone or damaged")
    return runs


def in_sequence(runs: Iterable[PublishedRun]) -> list[PublishedRun]:
    """Returns the runs oldest first, without duplicates. Unnumbered runs sort by their date's spend before them."""
    runs = sorted(runs, key=lambda run: -len(run.folder.location))  # a copied folder has the longer name
    intact = {(run.run_id, run.run_date) for run in runs if run.manifest}
    distinct = {
        (run.run_id, run.run_date, run.number): run
        for run in runs
        if run.manifest or (run.run_id, run.run_date) not in intact
    }
    return sorted(
        distinct.values(),
        key=lambda r: (r.run_date, not r.manifest, r.number or 0, r.spend("earlier_on_this_date"), r.spend()),
    )


def read_manifest(folder: Folder) -> Manifest | None:
    """Returns the folder's manifest, or None if it is gone or damaged."""
    try:
        manifest = folder.read_json(MANIFEST) if folder.has(MANIFEST) else None
    except (json.JSONDecodeError, UnicodeDecodeError):
        return None
    if not (isinstance(manifest, dict) and manifest.keys() >= _MANIFEST_KEYS):
        return None
    require_known_format(manifest["format"], f"The run {folder}")
    return manifest


def table_fault(folder: Folder, manifest: Manifest, tables: Sequence[str] = TABLES) -> str | None:
    """Returns a message for the first table that is gone, unreadable or has the wrong row count, or None."""
    for name in tables:
        table, rows, erased, expected = folder / name, 0, 0, manifest["rows"][name]
        if not (parts := part_names(table)):
            return f"{name}/ is gone"
        for part in parts:
            try:
                with table.open(part, "rb") as stream:
                    footer = pq.read_metadata(stream)
                rows, erased = rows + footer.num_rows, erased + rows_removed(footer)
            except UNREADABLE:
                return f"{name}/{part} cannot be read"
        if not rows <= expected <= rows + erased:  # an erasure rewrites the manifest after the tables
            return f"{name}/ has {rows:,} rows, and the manifest says {expected:,}"
    return None


def part_names(table: Folder) -> list[str]:
    """Returns the names in a folder that Spark would list."""
    return [name for name in table.names() if not name.startswith(("_", "."))]


def read_batches(table: Folder) -> Iterator[pa.RecordBatch]:
    for part in part_names(table):
        with table.open(part, "rb") as stream:
            yield from pq.ParquetFile(stream).iter_batches(_BATCH_ROWS, use_threads=False)

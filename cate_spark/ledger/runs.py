"""The nightly job's published runs: reading their manifests (JSON summaries) and tables, and checking them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.config.money import to_micros
from cate_spark.storage.folder import Folder
from cate_spark.storage.formats import require_known_format

MANIFEST, REPORT = "manifest.json", "report.html"
TABLES = ("plans", "predictions", "rejects", "ledger")
RECORDS = "records"  # a fifth table, written only if the config sets `keep_records`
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

    def fault(self) -> str | None:
        """Returns how the run's files contradict its manifest, such as "plans/ is gone", or None."""
        return table_fault(self.folder, self.manifest) if self.manifest else f"{MANIFEST} is gone or damaged"


def read_runs(output: Folder, names: Iterable[str]) -> dict[str, PublishedRun]:
    """Returns the runs among these folders, by folder name."""
    with ThreadPoolExecutor(8) as threads:
        runs = threads.map(lambda name: (name, PublishedRun.read(output / name)), sorted(names))
        return {name: run for name, run in runs if run}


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
        table, rows, expected = folder / name, 0, manifest["rows"][name]
        if not (parts := part_names(table)):
            return f"{name}/ is gone"
        for part in parts:
            try:
                with table.open(part, "rb") as stream:
                    rows += pq.read_metadata(stream).num_rows
            except UNREADABLE:
                return f"{name}/{part} cannot be read"
        if rows != expected:
            return f"{name}/ has {rows:,} rows, and the manifest says {expected:,}"
    return None


def part_names(table: Folder) -> list[str]:
    """Returns the names in a folder that Spark would list."""
    return [name for name in table.names() if not name.startswith(("_", "."))]


def read_batches(table: Folder) -> Iterator[pa.RecordBatch]:
    for part in part_names(table):
        with table.open(part, "rb") as stream:
            yield from pq.ParquetFile(stream).iter_batches(_BATCH_ROWS, use_threads=False)

"""Folders whose files are not the table: a log says which of them count, and which rows were deleted."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

import fsspec

from cate_spark.errors import DataError

_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "a table that Structured Streaming writes",
}
_ICEBERG_FOLDER, _ICEBERG_FILES = "metadata", (".metadata.json", ".metadata.json.gz")


def refuse_managed_files(location: str, filesystem: fsspec.AbstractFileSystem, paths: Iterable[str]) -> None:
    """A partition's folder, a glob or one file may lie at any depth below the log."""
    folders = sorted({str(folder) for path in paths for folder in PurePosixPath(path).parents} - {"."})
    with ThreadPoolExecutor(8) as threads:
        kinds = list(threads.map(partial(_managed_as, filesystem), folders))
    for folder, kind in zip(folders, kinds, strict=True):
        if kind:
            raise DataError(
                f"{location} has files of {kind}, in {folder}. They may hold rows that were deleted or never "
                "committed. Give the table by its catalog name, as table:catalog.name."
            )


def _managed_as(filesystem: fsspec.AbstractFileSystem, folder: str) -> str | None:
    # A role may be limited to a prefix, and see nothing above it.
    with suppress(PermissionError, FileNotFoundError):
        for log, kind in _LOGS.items():
            if filesystem.isdir(posixpath.join(folder, log)):
                return kind
        if filesystem.isdir(metadata := posixpath.join(folder, _ICEBERG_FOLDER)) and any(
            path.endswith(_ICEBERG_FILES) for path in filesystem.ls(metadata, detail=False)
        ):
            return "an Iceberg table"
    return None

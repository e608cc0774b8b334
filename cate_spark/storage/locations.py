"""The listing of a table's files from its location, which is a file, a folder or a glob, and their digests.

A managed table (Delta, Hudi, Iceberg) is refused: only its log says which files count, and which rows were deleted.
"""

from __future__ import annotations

import hashlib
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath, PurePosixPath
from typing import IO, Any, TypeVar
from urllib.parse import unquote

import fsspec
import pyarrow as pa

from cate_spark.errors import DataError, NoFilesError
from cate_spark.storage.filesystems import READ_AHEAD, resolve

PARQUET_MAGIC = b"PAR1"  # the first and the last bytes of a Parquet file

# A table up to this size is hashed whole. The second limit is for files that only Spark can fetch.
_HASHED_WHOLE_BYTES, _FETCHED_WHOLE_BYTES = 256 << 20, 256 << 10
_THREADS = 8
_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "a table that Structured Streaming writes",
}
_ICEBERG_FOLDER, _ICEBERG_FILES = "metadata", (".metadata.json", ".metadata.json.gz")

T = TypeVar("T")
Listing = dict[str, dict[str, Any]]  # what fsspec knows of each path


@dataclass(frozen=True)
class TableFile:
    """One file of a table, as it was when it was listed. It is small enough to send to a Spark worker."""

    url: str  # absolute, and never a pattern
    name: str  # relative to the table's location
    size: int
    written: str = ""  # differs once the file is written again or replaced
    through_spark: bool = False  # if so, a worker cannot open it, and Spark must hand over the `content`
    content: pa.Buffer | None = field(default=None, repr=False, compare=False)

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns that folders such as `state=CA` give to every row."""
        pairs = (folder.split("=", 1) for folder in self.name.split("/")[:-1] if "=" in folder[1:])
        return {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in pairs
        }

    def read(self) -> pa.Buffer:
        """Returns all of the file's bytes."""
        if self.content is not None:
            return self.content
        with self.open(read_ahead=False) as stream:
            return pa.py_buffer(stream.read())

    @contextmanager
    def open(self, read_ahead: bool = True) -> Iterator[IO[bytes]]:
        """Opens the file to read. Without `read_ahead`, a remote store is asked only for the bytes that are read."""
        if self.content is not None:
            yield io.BytesIO(self.content) if read_ahead else pa.BufferReader(self.content)
            return
        address = resolve(self.url, DataError)
        options = {} if address.is_local else READ_AHEAD if read_ahead else {"cache_type": "none"}
        try:
            with address.filesystem.open(address.path, "rb", **options) as stream:
                yield stream
        except (FileNotFoundError, PermissionError) as error:
            raise DataError(
                f"Cannot open {self.url} ({type(error).__name__}). "
                "It must be readable, at that path, by the driver and by every executor."
            ) from None


def list_files(location: str) -> list[TableFile]:
    """Returns a table's non-empty files, sorted by name, or raises NoFilesError. Like Spark, it skips hidden names."""
    filesystem, path, through_spark = address = resolve(location, DataError)
    try:
        root, found = _find(filesystem, path)
    except PermissionError as error:
        raise DataError(
            f"Cannot list {error.filename or location}: permission denied. Allow it to be read, or move it."
        ) from None
    if address.is_local or "://" not in path:  # a web address is its own path, and has no folders
        _refuse_managed_files(location, filesystem, found)
    # Some file systems leave the host out of their paths, so a URL keeps the location's own beginning.
    beyond_root = path.removeprefix(root).count("/")
    root_url = f"file://{root}" if address.is_local else location.rstrip("/").rsplit("/", beyond_root)[0]
    files = []
    for found_path, info in sorted(found.items()):
        name = found_path.removeprefix(root).lstrip("/")
        if found_path != path and _is_hidden_under(root, found_path):
            continue
        info = _link_target_info(filesystem, found_path) if info.get("islink") else info
        if info["size"]:
            written = " ".join(str(info.get(key)) for key in ("mtime", "created", "ETag", "etag"))
            files.append(TableFile(f"{root_url}/{name}", name, info["size"], written, through_spark))
    if files:
        return files
    if found or filesystem.isdir(path):
        raise NoFilesError(f"{location} is empty. Even a table with no rows needs a header or a schema.")
    where = f" (looked for {path})" if path not in location else ""
    raise NoFilesError(f"There is no file or folder at {location}{where}.")


def require_unchanged(location: str, listed: Sequence[TableFile]) -> None:
    """Raises DataError if a file has changed since it was `listed`, since a run may have read only a part of it."""
    try:
        changed = set(listed) - set(list_files(location))
    except DataError:
        changed = set(listed)
    if changed:
        name = min(file.name for file in changed)
        raise DataError(f"{name} changed during the run. Run again once it has been written.")


def fingerprint_files(location: str) -> dict[str, Any]:
    """Returns a dict of a table's `location`, its numbers of `files` and `bytes`, and the `digest` of its files."""
    files = list_files(location)
    size = sum(file.size for file in files)
    return {"location": location, "files": len(files), "bytes": size, "digest": digest_files(files)}


def digest_files(files: Sequence[TableFile]) -> str:
    """Returns a digest that changes when a file is edited, added or removed, but not when it is touched or copied."""
    most = _FETCHED_WHOLE_BYTES if any(file.through_spark for file in files) else _HASHED_WHOLE_BYTES
    small = sum(file.size for file in files) <= most
    digests = map_in_threads(_sha256_of_file if small else _cheap_digest, files)
    entries = [(file.name, file.size, digest) for file, digest in zip(files, digests, strict=True)]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def map_in_threads(work: Callable[[Any], T], items: Iterable[object]) -> list[T]:
    """Returns the result for each item. Several run at a time, because an object store answers slowly."""
    if len(items := list(items)) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(work, items))


def sha256_of(stream: IO[bytes]) -> str:
    """Returns the hexadecimal SHA-256 of the rest of a stream."""
    content = hashlib.sha256()
    while block := stream.read(1 << 20):
        content.update(block)
    return content.hexdigest()


def _sha256_of_file(file: TableFile, start: int = 0) -> str:
    with file.open() as stream:
        stream.seek(start)
        return sha256_of(stream)


def _cheap_digest(file: TableFile) -> str:
    """Returns a hash of the file's Parquet footer, or else of all of it.

    An ETag would be cheaper, but under SSE-KMS or a multipart upload it changes when the same file is uploaded again.
    """
    with file.open(read_ahead=False) as stream:
        stream.seek(max(file.size - 8, 0))
        tail = stream.read()
    # A Parquet footer has the size and the range of every column chunk.
    footer = int.from_bytes(tail[:4], "little") + 8 if tail.endswith(PARQUET_MAGIC) else file.size
    return _sha256_of_file(file, max(file.size - footer, 0))


def _find(filesystem: fsspec.AbstractFileSystem, path: str) -> tuple[str, Listing]:
    """Returns the folder that names are relative to, and all files. A path that exists is never a pattern."""
    if filesystem.isfile(path):
        return path.rpartition("/")[0], {path: filesystem.info(path)}
    if filesystem.isdir(path):
        return path.rstrip("/"), _files_under(filesystem, path, path)
    root = path
    while re.search(r"[*?\[]", root) and not filesystem.isdir(root):
        root = root.rpartition("/")[0]
    pattern = re.sub(r"[*?\[]", r"[\g<0>]", root) + path.removeprefix(root)
    # A glob passes in silence over folders that it may not list.
    parent = pattern.rpartition("/")[0]
    while len(parent) >= len(root) > 0:
        for folder in filesystem.glob(parent):
            _require_listable(filesystem, folder, root)
        parent = parent.rpartition("/")[0]
    found: Listing = {}
    for match, info in filesystem.glob(pattern, detail=True).items():
        is_folder = info["type"] != "file" and filesystem.isdir(match)
        found.update(_files_under(filesystem, match, root) if is_folder else {match: info})
    return root, found


def _files_under(filesystem: fsspec.AbstractFileSystem, folder: str, root: str) -> Listing:
    """Returns every file below a folder, following links to other folders."""
    entries, found = filesystem.find(folder, withdirs=True, detail=True), {}
    parents = {path.rpartition("/")[0] for path in entries}
    for path, info in entries.items():
        if info["type"] == "directory":
            if path not in parents:  # to `find`, a folder that it may not list is empty
                _require_listable(filesystem, path, root)
        elif info.get("islink") and filesystem.isdir(path) and not _is_hidden_under(root, path):
            if os.path.realpath(path) in map(os.path.realpath, PurePath(path).parents):
                raise DataError(f"{path} is a link to a folder that it is in. Remove the link.")
            found.update(_files_under(filesystem, path, root))
        else:
            found[path] = info
    return found


def _require_listable(filesystem: fsspec.AbstractFileSystem, path: str, root: str) -> None:
    """Raises PermissionError if the folder cannot be listed, unless it is hidden."""
    if not _is_hidden_under(root, path):
        with suppress(FileNotFoundError):
            filesystem.ls(path, detail=True)


def _link_target_info(filesystem: fsspec.AbstractFileSystem, path: str) -> dict[str, Any]:
    try:
        return filesystem.info(path)
    except OSError as error:
        raise DataError(
            f"{path} is a link that cannot be followed: {error.strerror}. Restore its target, or remove the link."
        ) from None


def _is_hidden_under(root: str, path: str) -> bool:
    """Returns whether a name below `root` starts with `.`, `~$` or `_`. A partition such as `_a=1` is not hidden."""
    names = path.removeprefix(root).split("/")
    return any(name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name) for name in names)


def _refuse_managed_files(location: str, filesystem: fsspec.AbstractFileSystem, paths: Iterable[str]) -> None:
    """Raises DataError if a path lies below a managed table's log, at any depth."""
    folders = sorted({str(folder) for path in paths for folder in PurePosixPath(path).parents} - {"."})
    kinds = map_in_threads(partial(_managed_kind, filesystem), folders)
    for folder, kind in zip(folders, kinds, strict=True):
        if kind:
            raise DataError(
                f"{location} has files of {kind}, in {folder}. They may hold rows that were deleted or never "
                "committed. Give the table by its catalog name, as table:catalog.name."
            )


def _managed_kind(filesystem: fsspec.AbstractFileSystem, folder: str) -> str | None:
    """Returns the kind of managed table whose log is in this folder, or None."""
    # The job's cloud permissions may cover only one path prefix, and none of the folders above it.
    with suppress(PermissionError, FileNotFoundError):
        for log, kind in _LOGS.items():
            if filesystem.isdir(posixpath.join(folder, log)):
                return kind
        if filesystem.isdir(metadata := posixpath.join(folder, _ICEBERG_FOLDER)) and any(
            path.endswith(_ICEBERG_FILES) for path in filesystem.ls(metadata, detail=False)
        ):
            return "an Iceberg table"
    return None

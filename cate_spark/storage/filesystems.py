"""The choice of a file system for a location, which is a path or a URL.

A path is on the local disk. A URL goes through Spark's own Hadoop connectors, with their settings and credentials,
wherever there is a Spark that knows its scheme. Failing that it goes through fsspec.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from cate_spark.errors import CateError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(?://([^/]*)|(?=/))(.*)", re.S)
_NOT_FOR_HADOOP = ("http", "https", "ftp", "sftp")  # its connectors for these cannot list or seek
READ_AHEAD = {"block_size": 1 << 20}  # fsspec's clients default to as much as 50 MiB

SparkFileSystems = Callable[[str, str], fsspec.AbstractFileSystem | None]  # by scheme and authority
_spark_filesystems: list[SparkFileSystems] = []


class ResolvedLocation(NamedTuple):
    """A location as a file system, and a path on it."""

    filesystem: fsspec.AbstractFileSystem
    path: str
    through_spark: bool = False  # if true, only the driver's Python can open it, and a worker's cannot

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)


@contextmanager
def using_spark_filesystems(filesystems: SparkFileSystems) -> Iterator[None]:
    """Lets `resolve` use a Spark session's file systems until the context ends."""
    _spark_filesystems.append(filesystems)
    try:
        yield
    finally:
        _spark_filesystems.remove(filesystems)


def resolve(location: str, refusal: type[CateError]) -> ResolvedLocation:
    """Returns the file system and the path of a location. Raises `refusal` if no file system can open it."""
    url = _URL.fullmatch(location)
    if not url or url[1] == "file":
        path = re.sub("^file:(//)?(?=/)", "", location)
        return ResolvedLocation(LocalFileSystem(), os.path.abspath(os.path.expanduser(path)))
    scheme, authority, path = url.groups()
    for filesystems in () if scheme in _NOT_FOR_HADOOP else _spark_filesystems:
        if filesystem := filesystems(scheme, authority or ""):
            return ResolvedLocation(
                filesystem, re.sub("/+", "/", path).rstrip("/") or "/", through_spark=True
            )
    try:
        if authority is None:  # fsspec would take it for the name of a local folder
            raise ValueError(f"it needs {scheme}://")
        return ResolvedLocation(*fsspec.url_to_fs(location))
    except (ImportError, ValueError, OSError) as error:
        raise refusal(
            f"Cannot reach {location}. No Spark here has a connector for {scheme}, and fsspec cannot open it either "
            f"({error}). Add the connector to Spark, or install fsspec's package: see docs/guides/deploy.md."
        ) from None


def path_of(url: str) -> str:
    """Returns a URL's path, without the scheme and authority, which Hadoop may spell in its own way."""
    parts = _URL.fullmatch(url)
    return re.sub("/+", "/", parts[3] if parts else url)

"""An fsspec file system over Spark's Hadoop connectors, so that the driver reaches a URL with Spark's credentials.

It is used only for listings, Parquet footers and small files. Spark itself reads and writes the tables.
"""

from __future__ import annotations

import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import fsspec
from fsspec.spec import AbstractBufferedFile
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from cate_spark.errors import CateError, ConfigError
from cate_spark.spark.internals import hadoop_configuration, java_cause, jvm_of
from cate_spark.spark.shipping import is_connect

# Readers of these stores can see half-written files, so a file is written under another name and then renamed.
# Object stores do not need that, and a rename there is a copy.
_WRITTEN_IN_PLACE = ("hdfs", "viewfs", "webhdfs", "swebhdfs", "abfs", "abfss", "ofs", "o3fs")
_REFUSALS = ("AccessDenied", "AccessControl", "NoAuth", "UnknownStore", "IllegalArgument", "Credential")
_EXACT_READS = {"fs.option.openfile.read.policy": "random", "fs.s3a.experimental.input.fadvise": "random"}


class StorageError(CateError, OSError):
    """The store failed, and another try may succeed."""


class StorageRefusal(ConfigError, PermissionError):
    """The store refused the job, as for bad credentials or settings, so another try would fail too."""


def hadoop_filesystem(spark: SparkSession, scheme: str, authority: str) -> HadoopFileSystem | None:
    """Returns the file system for a URL, or None over Spark Connect or if Spark has no connector for the scheme."""
    if is_connect(spark):
        return None
    settings = hadoop_configuration(spark)
    try:
        jvm_of(spark).org.apache.hadoop.fs.FileSystem.getFileSystemClass(scheme, settings)
    except (Py4JJavaError, PySparkException):
        return None
    return HadoopFileSystem(jvm_of(spark), settings, scheme, authority)


class HadoopFileSystem(fsspec.AbstractFileSystem):
    """fsspec's standard methods for one store, such as an S3 bucket. A failure is never reported as a missing file."""

    cachable, root_marker = False, "/"

    def __init__(self, jvm: Any, settings: Any, scheme: str, authority: str) -> None:
        super().__init__()
        self._root = f"{scheme}://{authority}"
        self._settings, self._renames = settings, scheme in _WRITTEN_IN_PLACE
        self._hadoop, self._streams = jvm.org.apache.hadoop.fs, jvm.org.apache.commons.io.IOUtils
        self._new_path, self._new_array = self._hadoop.Path, jvm.java.lang.reflect.Array.newInstance
        with self._errors("/"):
            self._files = self._java_path("/").getFileSystem(settings)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        with self._errors(path):
            return _fsspec_info_dict(path, self._files.getFileStatus(self._java_path(path)))

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        with self._errors(path):
            statuses = self._files.listStatus(self._java_path(path))
            paths = [posixpath.join(path, status.getPath().getName()) for status in statuses]
            if len(paths) == 1 and paths[0].endswith(f"/{posixpath.basename(path)}") and self.isfile(path):
                paths = [path]
            return list(map(_fsspec_info_dict, paths, statuses)) if detail else paths

    def walk(self, path: str, *arguments: Any, **options: Any) -> Iterator[Any]:
        def unless_gone(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        return super().walk(path, *arguments, **options | {"on_error": unless_gone})

    def exists(self, path: str, **_: Any) -> bool:
        with self._errors(path):
            return self._files.exists(self._java_path(path))

    def isdir(self, path: str) -> bool:
        with self._errors(path):
            return self._files.isDirectory(self._java_path(path))

    def isfile(self, path: str) -> bool:
        with self._errors(path):
            return self._files.isFile(self._java_path(path))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """Does nothing, since creating a file makes its folders, and `mv` makes its own."""

    def mv(self, path1: str, path2: str, *_: Any, **__: Any) -> None:
        with self._errors(path1):
            self._files.mkdirs(self._java_path(posixpath.dirname(path2)))
            if not self._files.rename(self._java_path(path1), self._java_path(path2)):
                self.info(path1)
                raise StorageError(f"Cannot rename {self._root}{path1} to {self._root}{path2}.")

    def rm(self, path: str, recursive: bool = False, maxdepth: int | None = None) -> None:
        with self._errors(path):
            self._files.delete(self._java_path(path), recursive)

    def rm_file(self, path: str) -> None:
        self.rm(path)

    def pipe_file(self, path: str, value: bytes, *_: Any, **__: Any) -> None:
        """Writes the file so that a reader sees the old content or the new, and never a part."""
        folder, name = posixpath.split(path)
        first = posixpath.join(folder, f".{name}.{uuid.uuid4().hex}") if self._renames and value else path
        with self.open(first, "wb") as stream:
            stream.write(value)
        if first != path:
            with self._errors(path):
                if not self._files.rename(self._java_path(first), self._java_path(path)):
                    self._replace(first, path)

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **options: Any) -> _File:
        cache_type = options.get("cache_type", "readahead")
        return _File(self, path, mode, block_size or "default", cache_type=cache_type)

    def _replace(self, source: str, target: str) -> None:
        """Renames a file over another, which Hadoop's FileContext can do and its FileSystem cannot."""
        overwrite = self._hadoop.Options.Rename.OVERWRITE
        options = self._new_array(overwrite.getClass(), 1)
        options[0] = overwrite
        self._java_file_context.rename(self._java_path(source), self._java_path(target), options)

    @cached_property
    def _java_file_context(self) -> Any:
        return self._hadoop.FileContext.getFileContext(self._files.getUri(), self._settings)

    def _java_path(self, path: str) -> Any:
        return self._new_path(self._root + path)

    @contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        """Turns a Java exception into a FileNotFoundError, a StorageRefusal or a StorageError."""
        try:
            yield
        except (Py4JJavaError, PySparkException) as error:
            cause, url = java_cause(error), self._root + path
            kind, _, words = cause.partition(": ")
            if "FileNotFound" in kind:
                raise FileNotFoundError(2, "No such file", url) from None
            advice = " Check the location, and Spark's settings and credentials for it."
            if any(refusal in kind for refusal in _REFUSALS):
                raise StorageRefusal(f"Spark cannot reach {url}: {words or kind}.{advice}") from None
            raise StorageError(f"Spark failed to reach {url}: {words or kind}.{advice}") from None


class _File(AbstractBufferedFile):
    fs: HadoopFileSystem
    _stream: Any = None

    def _fetch_range(self, start: int, end: int) -> bytes:
        if (length := min(end, self.size) - start) <= 0:
            return b""
        with self.fs._errors(self.path):
            if not self._stream:
                opening = self.fs._files.openFile(self.fs._java_path(self.path))
                for key, value in _EXACT_READS.items():
                    opening = opening.opt(key, value)
                self._stream = opening.build().get()
            self._stream.seek(start)
            return bytes(self.fs._streams.toByteArray(self._stream, length))

    def _initiate_upload(self) -> None:
        with self.fs._errors(self.path):
            self._stream = self.fs._files.create(self.fs._java_path(self.path), True)

    def _upload_chunk(self, final: bool = False) -> bool:
        with self.fs._errors(self.path):
            self._stream.write(bytearray(self.buffer.getvalue()))
        return True

    def close(self) -> None:
        super().close()
        if stream := self._stream:
            self._stream = None
            with self.fs._errors(self.path):
                stream.close()


def _fsspec_info_dict(path: str, status: Any) -> dict[str, Any]:
    if status.isDirectory():
        return {"name": path, "type": "directory", "size": 0}
    info = {"name": path, "type": "file", "size": status.getLen(), "mtime": status.getModificationTime()}
    if "S3A" in status.getClass().getName():
        with suppress(Py4JError):
            info["etag"] = status.getETag()
    return info

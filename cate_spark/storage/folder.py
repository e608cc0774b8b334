"""A folder on any file system, with the few operations that commits are built from."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import posixpath
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO

from cate_spark.errors import CateError, ConfigError
from cate_spark.storage import consensus
from cate_spark.storage.filesystems import READ_AHEAD, resolve
from cate_spark.storage.locations import TableFile

_SIZE = "{} bytes"  # format 2 stored this in place of the digest of a file at a URL


class Folder:
    def __init__(self, location: object) -> None:
        self.location = str(location).rstrip("/") or "/"
        address = resolve(self.location, ConfigError)
        self._files, self._path, self.through_spark = address
        self.is_local = address.is_local

    @classmethod
    def containing(cls, file: str) -> tuple[Folder, str]:
        folder, name = posixpath.split(str(file))
        return cls(folder or "."), name

    def __truediv__(self, name: str) -> Folder:
        inner = object.__new__(Folder)
        vars(inner).update(vars(self), location=posixpath.join(self.location, name), _path=self._at(name))
        return inner

    def __reduce__(self) -> tuple[type[Folder], tuple[str]]:
        """A worker has another working directory, and makes its own connection."""
        return Folder, (self.url,)

    def __str__(self) -> str:
        return self.location

    @property
    def url(self) -> str:
        """Absolute and with a scheme, or Spark would resolve it against its own defaults."""
        return f"file://{self._path}" if self.is_local else self.location

    def has(self, name: str = "") -> bool:
        self._files.invalidate_cache()
        return self._files.exists(self._at(name))

    def is_folder(self) -> bool:
        return self._files.isdir(self._path)

    def names(self) -> list[str]:
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def files(self) -> list[str]:
        """Those in subfolders too, by their relative paths."""
        self._files.invalidate_cache()
        return [posixpath.relpath(path, self._path) for path in self._files.find(self._path)]

    def table_files(self) -> list[TableFile]:
        """Returns the files directly in this folder, in the form in which a runner takes them."""
        self._files.invalidate_cache()
        listed = self._files.ls(self._path, detail=True)
        followed = (self._files.info(info["name"]) if info.get("islink") else info for info in listed)
        sizes = sorted(
            (posixpath.basename(info["name"]), info["size"]) for info in followed if info["type"] == "file"
        )
        return [
            TableFile(f"{self.url}/{name}", name, size, through_spark=self.through_spark)
            for name, size in sizes
        ]

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        """Each file's SHA-256, several at a time."""

        def digest(name: str) -> tuple[str, str]:
            content = hashlib.sha256()
            with self.open(name, "rb") as stream:
                while block := stream.read(1 << 20):
                    content.update(block)
            return name, content.hexdigest()

        with ThreadPoolExecutor(8) as threads:
            return dict(threads.map(digest, names))

    def sizes(self) -> dict[str, str]:
        """Of the files here and below, each in place of its digest."""
        self._files.invalidate_cache()
        found = self._files.find(self._path, detail=True)
        return {
            posixpath.relpath(path, self._path): _SIZE.format(info["size"]) for path, info in found.items()
        }

    def changed(self, expected: Mapping[str, str]) -> list[str]:
        """Those of these files that do not have their digest, or their size."""
        hashed = [name for name, mark in expected.items() if not mark.endswith(_SIZE.format(""))]
        found = (self.sizes() if len(hashed) < len(expected) else {}) | self.digests(hashed)
        return sorted(name for name, mark in expected.items() if found.get(name) != mark)

    def open(self, name: str, mode: str) -> BinaryIO:
        if mode == "rb":
            return self._files.open(self._at(name), mode, **({} if self.is_local else READ_AHEAD))
        self._make()
        return self._files.open(self._at(name), mode)

    def read(self, name: str, most: int = -1) -> bytes:
        with self.open(name, "rb") as stream:
            return stream.read(most)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def write(self, name: str, data: bytes | str) -> None:
        """A reader sees the old content or the new, never a part."""
        if not self.is_local:
            self._make()
            return self._files.pipe_file(self._at(name), data.encode() if isinstance(data, str) else data)
        temporary = f".{name}.{uuid.uuid4().hex}"
        self._put(temporary, data, "wb")
        self.move(temporary, self, name)
        self.sync()

    def create(self, name: str, data: bytes) -> bool:
        """False if the file is there with other data. Of several writers, each with its own, just one succeeds."""
        if not self.is_local:
            return consensus.create(self, name, data)
        try:
            self._put(name, data, "xb")
        except OSError as error:
            # An NFS client that loses the reply and sends the request again is told that its own file exists.
            if not (self.has(name) and self.read(name) == data):
                if isinstance(error, FileExistsError):
                    return False
                raise
            self.sync(name)
        self.sync()
        return True

    def sync(self, name: str = "") -> None:
        """Makes a file, or this folder's list of names, outlast a power cut. An object store needs no telling."""
        if not self.is_local:
            return
        descriptor = os.open(self._at(name) if name else self._path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # how a mount says that it has no fsync
                raise
        finally:
            os.close(descriptor)

    def move(self, name: str, target: Folder, new_name: str) -> None:
        """A file, or a folder to a name that is free."""
        target._make()
        if not self._files.async_impl:
            return self._files.mv(self._at(name), target._at(new_name), recursive=True)
        # An object store can only copy. Its client does so for all files at once, but may not wait for the end.
        source, copied = self / name, target / new_name
        if not (sizes := source.sizes()):
            raise FileNotFoundError(source.location)
        sources, copies = (
            [posixpath.normpath(each._at(file)) for file in sizes] for each in (source, copied)
        )
        self._files.copy(sources, copies)
        if copied.changed(sizes):
            raise OSError(f"The store has not finished copying {source}. Run again.")
        source.remove()

    def move_to(self, target: Folder, names: Iterable[str]) -> None:
        """Moves those of these files and folders that are still here, so it can be repeated, or run twice at once."""
        for name in names:
            with suppress(FileNotFoundError):
                if (target / name).is_folder():  # an earlier move was cut short
                    (self / name).move_to(target / name, (self / name).names())
                else:
                    self.move(name, target, name)
        with suppress(FileNotFoundError):
            target.sync()

    def remove(self) -> None:
        """As far as it can: a rival run may be writing here, and will clean up after itself."""
        with suppress(OSError):
            self._files.rm(self._path, recursive=True)

    def require_writable(self) -> None:
        """Finds out before any long work, and leaves nothing behind."""
        nearest = self._path
        while self.is_local and not self._files.exists(nearest):
            nearest = posixpath.dirname(nearest) or "/"
        probe = posixpath.join(nearest, f".probe-{uuid.uuid4().hex}")
        try:
            self._files.pipe_file(probe, b"")
            is_listed = self.is_local or posixpath.basename(probe) in self.names()
            self._files.rm_file(probe)
        except CateError:
            raise
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {self}: {error.strerror or error}. Choose another folder."
            ) from None
        if not is_listed:
            raise ConfigError(
                f"{self} does not list a file that was just written to it, so two runs could both commit. Let the "
                "job's role list this folder, or choose a store whose listings are consistent."
            )

    def _make(self) -> None:
        """An object store has no folders, and its client would try to make the bucket."""
        if not self._files.async_impl:
            self._files.makedirs(self._path, exist_ok=True)

    def _put(self, name: str, data: bytes | str, mode: str) -> None:
        with self.open(name, mode) as stream:
            stream.write(data.encode() if isinstance(data, str) else data)
        self.sync(name)

    def _at(self, name: str) -> str:
        return posixpath.join(self._path, name)


def has_digest(content: Any, digest: str) -> bool:
    """Returns whether these bytes have the digest that a commit lists for their file."""
    return digest in (_SIZE.format(len(content)), hashlib.sha256(content).hexdigest())


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n"

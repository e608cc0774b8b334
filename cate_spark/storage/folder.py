"""A folder on any file system, with the atomic writes, moves and digests by which models and runs are stored."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import posixpath
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from cate_spark.errors import CateError, ConfigError
from cate_spark.storage import consensus
from cate_spark.storage.filesystems import READ_AHEAD, resolve
from cate_spark.storage.locations import TableFile, map_in_threads, sha256_of
from cate_spark.storage.redaction import original_of

_SIZE = "{} bytes"  # for a remote file, storage format 2 has its size in place of a digest


class Folder:
    """A path or a URL that need not exist yet. `folder / name` is a folder or a file inside it."""

    def __init__(self, location: object) -> None:
        self.location = str(location).rstrip("/") or "/"
        address = resolve(self.location, ConfigError)
        self._files, self._path, self.through_spark = address
        self.is_local = address.is_local

    @classmethod
    def containing(cls, file: str) -> tuple[Folder, str]:
        """Returns the folder that a file is in, and the file's name."""
        folder, name = posixpath.split(str(file))
        return cls(folder or "."), name

    def __truediv__(self, name: str) -> Folder:
        inner = object.__new__(Folder)
        vars(inner).update(vars(self), location=posixpath.join(self.location, name), _path=self._at(name))
        return inner

    def __reduce__(self) -> tuple[type[Folder], tuple[str]]:
        """Pickles only the URL, since a worker has another working directory and makes its own connection."""
        return Folder, (self.url,)

    def __str__(self) -> str:
        return self.location

    @property
    def url(self) -> str:
        """The absolute location with its scheme, without which Spark would resolve it against its own defaults."""
        return f"file://{self._path}" if self.is_local else self.location

    def has(self, name: str = "") -> bool:
        """Returns whether this file or subfolder exists or, given no name, whether the folder does."""
        self._files.invalidate_cache()
        return self._files.exists(self._at(name))

    def is_folder(self) -> bool:
        return self._files.isdir(self._path)

    def names(self) -> list[str]:
        """Returns the sorted names of the files and subfolders. A folder that does not exist has none."""
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def files(self) -> list[str]:
        """Returns the relative paths of all files, including those in subfolders."""
        self._files.invalidate_cache()
        return [posixpath.relpath(path, self._path) for path in self._files.find(self._path)]

    def table_files(self) -> list[TableFile]:
        """Returns the files directly in this folder, by name, in the form that can be sent to a worker."""
        self._files.invalidate_cache()
        listed = self._files.ls(self._path, detail=True)
        followed = (self._files.info(info["name"]) if info.get("islink") else info for info in listed)
        sizes = {posixpath.basename(f["name"]): f["size"] for f in followed if f["type"] == "file"}
        return [
            TableFile(f"{self.url}/{name}", name, size, through_spark=self.through_spark)
            for name, size in sorted(sizes.items())
        ]

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the SHA-256 of each of these files, by name."""

        def digest(name: str) -> tuple[str, str]:
            with self.open(name, "rb") as stream:
                return name, sha256_of(stream)

        return dict(map_in_threads(digest, names))

    def sizes(self) -> dict[str, str]:
        """Returns each file's size by relative path, subfolders included, as a stand-in digest such as "12 bytes"."""
        self._files.invalidate_cache()
        found = self._files.find(self._path, detail=True).items()
        return {posixpath.relpath(path, self._path): _SIZE.format(info["size"]) for path, info in found}

    def changed(self, expected: Mapping[str, str]) -> list[str]:
        """Returns the names of the files whose digest, or size, differs from the one that `expected` gives."""
        hashed = [name for name, mark in expected.items() if not mark.endswith(_SIZE.format(""))]
        found = (self.sizes() if len(hashed) < len(expected) else {}) | self.digests(hashed)
        differing = (name for name, mark in expected.items() if found.get(name) != mark)
        return sorted(
            name for name in differing if name not in found or not has_digest(self.read(name), expected[name])
        )

    def open(self, name: str, mode: str) -> BinaryIO:
        """Returns a binary stream of a file. Any mode but "rb" first makes the folder."""
        if mode == "rb":
            return self._files.open(self._at(name), mode, **({} if self.is_local else READ_AHEAD))
        self._make()
        return self._files.open(self._at(name), mode)

    def read(self, name: str, most: int = -1) -> bytes:
        """Returns a file's bytes, or only the first `most` of them."""
        with self.open(name, "rb") as stream:
            return stream.read(most)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def write(self, name: str, data: bytes | str) -> None:
        """Writes a file atomically: a reader sees the old content or the new, never a part."""
        data = data.encode() if isinstance(data, str) else data
        if not self.is_local:
            self._make()
            return self._files.pipe_file(self._at(name), data)
        temporary = f".{name}.{uuid.uuid4().hex}"
        with self.open(temporary, "wb") as stream:
            stream.write(data)
        self.sync(temporary)
        self.move(temporary, self, name)
        self.sync()

    def create(self, name: str, data: bytes) -> bool:
        """Creates a file exclusively, and returns False if it exists with other data. Only one racing writer wins."""
        return consensus.create(self, name, data)

    def sync(self, name: str = "") -> None:
        """Flushes a file, or with no name the folder's entries, to disk. It does nothing unless the folder is local."""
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
        """Moves a file. On a local disk it can also move a subfolder, to a name that is free."""
        target._make()
        if self.is_local:
            return os.replace(self._at(name), target._at(new_name))
        if not self._files.async_impl:
            return self._files.mv(self._at(name), target._at(new_name))
        # An object store can only copy, and its client may not wait for the end.
        size = self._files.size(self._at(name))
        self._files.cp_file(self._at(name), target._at(new_name))
        self._files.invalidate_cache()
        if self._files.size(target._at(new_name)) != size:
            raise OSError(f"The store has not finished copying {self / name}. Run again.")
        self._files.rm_file(self._at(name))

    def move_to(self, target: Folder, names: Iterable[str]) -> None:
        """Moves the named files and folders, skipping any that are gone, so it can be repeated or run twice at once.

        It replaces no whole file at a URL, and moves no folder whole there, since stores differ in how they do either.
        """

        def is_left(path: str) -> bool:
            with suppress(FileNotFoundError):
                size = self._files.size(self._at(path))
                return not (target.has(path) and self._files.size(target._at(path)) == size)
            return False

        def move_file(path: str) -> None:
            folder, name = posixpath.split(path)
            try:
                if not target.has(path) or is_left(path):
                    (self / folder).move(name, target / folder, name)
            except OSError:
                if is_left(path):  # or else another run has moved it
                    raise

        for name in names:
            if self.is_local:
                with suppress(OSError):  # an earlier move was cut short, or another run is moving it
                    self.move(name, target, name)
            if (self / name).is_folder():
                map_in_threads(move_file, [f"{name}/{path}" for path in (self / name).files()])
            elif self.has(name):
                move_file(name)
        with suppress(FileNotFoundError):
            target.sync()

    def remove(self) -> None:
        """Removes this file or folder, ignoring errors. Another run may be writing here, and does its own cleanup."""
        with suppress(OSError):
            self._files.rm(self._path, recursive=True)

    def require_writable(self) -> None:
        """Raises ConfigError unless a file can be written here and is listed at once. It leaves nothing behind."""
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
        """Makes the folder, except on an object store: it has no folders, and its client would try to make a bucket."""
        if not self._files.async_impl:
            self._files.makedirs(self._path, exist_ok=True)

    def _at(self, name: str) -> str:
        return posixpath.join(self._path, name)


def has_digest(content: Any, digest: str) -> bool:
    """Returns whether these bytes match `digest`, which is a SHA-256 or a size such as "12 bytes".

    A file from which rows were erased matches the digest of the file that it replaced.
    """
    if digest in (_SIZE.format(len(content)), hashlib.sha256(content).hexdigest()):
        return True
    original = original_of(content)
    return bool(original and digest in (_SIZE.format(original.size), original.sha256))


def to_json(value: Any) -> str:
    """Returns the value as indented JSON, with anything that JSON has no type for as text."""
    return json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n"

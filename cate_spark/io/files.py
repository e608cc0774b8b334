"""A folder on any file system that fsspec reaches, with the few operations that commits are built from."""

from __future__ import annotations

import json
import posixpath
import uuid
from contextlib import suppress
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from cate_spark.errors import ConfigError


class Folder:
    def __init__(self, location: object) -> None:
        self.location = str(location).rstrip("/") or "/"
        try:
            self._files, self._path = fsspec.url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Cannot reach {self.location}: {error}") from None
        self._is_local = isinstance(self._files, LocalFileSystem)

    @classmethod
    def containing(cls, file: str) -> tuple[Folder, str]:
        folder, name = posixpath.split(str(file))
        return cls(folder or "."), name

    def __truediv__(self, name: str) -> Folder:
        return Folder(posixpath.join(self.location, name))

    def __str__(self) -> str:
        return self.location

    @property
    def url(self) -> str:
        """Absolute and with a scheme, or Spark would resolve it against its own defaults."""
        return f"file://{self._path}" if self._is_local else self.location

    def has(self, name: str = "") -> bool:
        self._files.invalidate_cache()
        return self._files.exists(self._at(name))

    def names(self) -> list[str]:
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def open(self, name: str, mode: str) -> BinaryIO:
        if mode != "rb":
            self._files.makedirs(self._path, exist_ok=True)
        return self._files.open(self._at(name), mode)

    def read(self, name: str, most: int = -1) -> bytes:
        with self.open(name, "rb") as stream:
            return stream.read(most)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def write(self, name: str, data: bytes | str) -> None:
        """A reader sees the old content or the new, never a part."""
        if not self._is_local:
            return self._put(name, data, "wb")
        draft = f".{name}.{uuid.uuid4().hex}"
        self._put(draft, data, "wb")
        self.move(draft, self, name)

    def create(self, name: str, data: bytes | str) -> bool:
        """False if the file is there already. Of several writers, just one succeeds."""
        try:
            self._put(name, data, "xb")
        except FileExistsError:
            return False
        return True

    def move(self, name: str, target: Folder, new_name: str) -> None:
        self._files.makedirs(posixpath.dirname(target._at(new_name)), exist_ok=True)
        self._files.mv(self._at(name), target._at(new_name))

    def move_to(self, target: Folder, last: str) -> None:
        """Moves every file, the one named `last` last. It can be repeated after a crash, or run twice at once."""
        self._files.invalidate_cache()
        names = [posixpath.relpath(path, self._path) for path in self._files.find(self._path)]
        for name in sorted(names, key=last.__eq__):
            with suppress(FileNotFoundError):
                self.move(name, target, name)

    def remove(self) -> None:
        """As far as it can: a rival run may be writing here, and will clean up after itself."""
        with suppress(OSError):
            self._files.rm(self._path, recursive=True)

    def require_writable(self) -> None:
        """Finds out before any long work, and leaves nothing behind."""
        nearest = self._path
        while self._is_local and not self._files.exists(nearest):
            nearest = posixpath.dirname(nearest) or "/"
        probe = posixpath.join(nearest, f".probe-{uuid.uuid4().hex}")
        try:
            self._files.pipe_file(probe, b"")
            self._files.rm_file(probe)
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {self}: {error.strerror or error}. Choose another folder."
            ) from None

    def _put(self, name: str, data: bytes | str, mode: str) -> None:
        with self.open(name, mode) as stream:
            stream.write(data.encode() if isinstance(data, str) else data)

    def _at(self, name: str) -> str:
        return posixpath.join(self._path, name)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n"

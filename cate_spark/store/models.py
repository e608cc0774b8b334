"""A folder of immutable model versions, and a pointer to the live one."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from cate_spark.core.card import Card, Groundwork, Trained
from cate_spark.core.model import Model
from cate_spark.errors import ConfigError, DataError, did_you_mean, listing
from cate_spark.store import codec
from cate_spark.store.files import Folder, to_json

FORMAT = 1
_POINTER = "LIVE"
_SEAL = "version.json"  # written last: a version without one never finished


class ModelStore:
    def __init__(self, location: object) -> None:
        self.folder = Folder(location)

    def versions(self) -> list[str]:
        """Oldest first."""
        names = [name for name in self.folder.names() if name != _POINTER]
        return [name for name in names if (self.folder / name).has(_SEAL)]

    def live_version(self) -> str | None:
        if not self.folder.has(_POINTER):
            return None
        return self.folder.read(_POINTER).decode(errors="replace").strip()

    def save(self, trained: Trained, pages: Mapping[str, str] | None = None) -> Version:
        """Stores a new version, with any `pages` for people to read, and leaves the pointer alone."""
        files = {}
        for part, value in vars(trained).items():
            files[f"{part}.json"], files[f"{part}.npz"] = codec.encode(value)
        folder = self.folder / trained.card.version
        for name, data in files.items():
            folder.write(name, data)
        for name, page in (pages or {}).items():
            folder.write(name, page)
        checksums = {name: _checksum(data) for name, data in files.items()}
        folder.write(_SEAL, to_json({"format": FORMAT, "sha256": checksums}))
        return Version(folder, trained.card.version)

    def promote(self, name: str) -> None:
        self.open(name).model()
        self.folder.write(_POINTER, f"{name}\n")

    def open(self, name: str | None = None) -> Version:
        """The named version, or the live one."""
        wanted = name or self.live_version()
        if wanted and (self.folder / wanted).has(_SEAL):
            return Version(self.folder / wanted, wanted)
        versions = self.versions()[::-1]
        if not versions:
            raise ConfigError(f"There is no model in {self.folder}. Run `train`, or correct --model.")
        known = f"It holds {listing(versions)}."
        if name:
            raise ConfigError(f"{self.folder} has no version {name!r}.{did_you_mean(name, versions)} {known}")
        raise DataError(f"No version in {self.folder} is live. {known} Run `promote` with one of them.")


class Version:
    def __init__(self, folder: Folder, name: str) -> None:
        self.folder = folder
        self.name = name

    def model(self) -> Model:
        return self._read("model")

    def card(self) -> Card:
        return self._read("card")

    def trained(self) -> Trained:
        groundwork: Groundwork = self._read("groundwork")
        return Trained(self.model(), self.card(), groundwork)

    def _read(self, part: str) -> Any:
        try:
            seal = self.folder.read_json(_SEAL)
            require_known_format(seal["format"], f"The model {self.folder}")
            checksums = {name: seal["sha256"][name] for name in (f"{part}.json", f"{part}.npz")}
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise self._damaged(f"{_SEAL} cannot be read") from None
        contents = []
        for name, checksum in checksums.items():
            if not self.folder.has(name):
                raise self._damaged(f"{name} is gone")
            contents.append(self.folder.read(name))
            if _checksum(contents[-1]) != checksum:
                raise self._damaged(f"{name} does not match its checksum")
        return codec.decode(*contents)

    def _damaged(self, how: str) -> DataError:
        return DataError(
            f"The model {self.folder} is damaged: {how}. Restore it, `promote` another version, or train again."
        )


def require_known_format(found: int, what: str, newest: int = FORMAT) -> None:
    if found > newest:
        raise DataError(
            f"{what} has format {found}, from a newer cate_spark; this one reads up to {newest}. Upgrade it."
        )


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()

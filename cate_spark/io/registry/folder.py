"""A folder of immutable model versions, and a pointer to the live one."""

from __future__ import annotations

from collections.abc import Mapping

from cate_spark.errors import ConfigError, DataError, did_you_mean, listing
from cate_spark.io.files import Folder
from cate_spark.io.registry.version import INDEX, StoredBundle, to_files
from cate_spark.model.card import ModelBundle

_POINTER = "LIVE"


class ModelStore:
    def __init__(self, location: object) -> None:
        self.folder = Folder(location)

    def versions(self) -> list[str]:
        """Oldest first."""
        names = [name for name in self.folder.names() if name != _POINTER]
        return [name for name in names if (self.folder / name).has(INDEX)]

    def live_version(self) -> str | None:
        if not self.folder.has(_POINTER):
            return None
        return self.folder.read(_POINTER).decode(errors="replace").strip()

    def save(self, bundle: ModelBundle, pages: Mapping[str, str] | None = None) -> Version:
        """Stores a new version, with any `pages` for people to read, and leaves the pointer alone."""
        folder = self.folder / bundle.card.version
        files: dict[str, bytes | str] = {**(pages or {}), **to_files(bundle)}
        for name, data in files.items():
            folder.write(name, data)
        return Version(folder, bundle.card.version)

    def promote(self, name: str) -> None:
        self.open(name).model()
        self.folder.write(_POINTER, f"{name}\n")

    def open(self, name: str | None = None) -> Version:
        """The named version, or the live one."""
        wanted = name or self.live_version()
        if wanted and (self.folder / wanted).has(INDEX):
            return Version(self.folder / wanted, wanted)
        versions = self.versions()[::-1]
        if not versions:
            raise ConfigError(f"There is no model in {self.folder}. Run `train`, or correct --model.")
        known = f"It holds {listing(versions)}."
        if name:
            raise ConfigError(f"{self.folder} has no version {name!r}.{did_you_mean(name, versions)} {known}")
        raise DataError(f"No version in {self.folder} is live. {known} Run `promote` with one of them.")


class Version(StoredBundle):
    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(
            folder.read, f"The model {folder}", "Restore it, `promote` another version, or train again."
        )
        self.folder = folder
        self.name = name

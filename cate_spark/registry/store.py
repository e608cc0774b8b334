"""The model folder: a subfolder for each immutable version, and a pointer to the live one, which is what scores."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from cate_spark.config.operations import Operations
from cate_spark.errors import CateError, ConfigError, DataError, did_you_mean, listing
from cate_spark.model.card import ModelBundle
from cate_spark.model.model import Model
from cate_spark.registry.version_files import INDEX, StoredBundle, to_files
from cate_spark.storage.folder import Folder

_POINTER = "LIVE"
_ROLLED_BACK = "ROLLED_BACK"  # the names of newer versions that were live before this one, one to a line
_FAILED = ".certificate-failed"  # the suffix of a mark beside a version, whose own files never change

log = logging.getLogger(__name__)


class ModelStore:
    """The versions in one model folder."""

    def __init__(self, location: object) -> None:
        self.folder = Folder(location)

    def versions(self) -> list[str]:
        """Returns the names of the versions that were saved whole, oldest first."""
        names = [name for name in self.folder.names() if name not in (_POINTER, _ROLLED_BACK)]
        return [name for name in names if not name.endswith(_FAILED) and (self.folder / name).has(INDEX)]

    def live_version(self) -> str | None:
        """Returns the name of the live version, or None if none was ever promoted."""
        return self._text(_POINTER)

    def save(self, bundle: ModelBundle, pages: Mapping[str, str] | None = None) -> Version:
        """Stores and returns a new version, with any `pages` for people to read. It does not become live."""
        folder = self.folder / bundle.card.version
        files: dict[str, bytes | str] = {**(pages or {}), **to_files(bundle)}
        for name, data in files.items():
            folder.write(name, data)
        return Version(folder, bundle.card.version)

    def promote(self, name: str) -> None:
        """Makes a version live once its model has been seen to load, and records any that this rolls back."""
        self.open(name).model()
        if newer := [each for each in {*self.rolled_back(), self.live_version() or name} if each > name]:
            self.folder.write(_ROLLED_BACK, "".join(f"{each}\n" for each in sorted(newer)))
        elif self.folder.has(_ROLLED_BACK):
            (self.folder / _ROLLED_BACK).remove()
        self.folder.write(_POINTER, f"{name}\n")

    def rolled_back(self) -> list[str]:
        """Returns the newer versions that were live until `promote` went back to an older one."""
        return (self._text(_ROLLED_BACK) or "").split()

    def mark_certificate_failed(self, name: str, notice: str) -> None:
        """Marks a version whose agreement with the incumbent broke its bound, so that it gives no more estimates."""
        try:
            self.folder.write(name + _FAILED, f"{notice}\n")
        except (OSError, CateError):  # a job may have only the right to read its models
            log.warning(
                "Cannot write to %s, so `load` will not learn that the certificate has failed.", self.folder
            )

    def open(self, name: str | None = None) -> Version:
        """Returns the named version, or else the live one."""
        wanted = name or self.live_version()
        if wanted and (self.folder / wanted).has(INDEX):
            return Version(self.folder / wanted, wanted, self.folder.has(wanted + _FAILED))
        versions = self.versions()[::-1]
        if not versions:
            raise ConfigError(f"There is no model in {self.folder}. Run `train`, or correct --model.")
        known = f"It holds {listing(versions)}."
        if name:
            raise ConfigError(f"{self.folder} has no version {name!r}.{did_you_mean(name, versions)} {known}")
        raise DataError(f"No version in {self.folder} is live. {known} Run `promote` with one of them.")

    def _text(self, name: str) -> str | None:
        return self.folder.read(name).decode(errors="replace").strip() if self.folder.has(name) else None


class Version(StoredBundle):
    """One version in a model folder, whose files are read on demand."""

    def __init__(self, folder: Folder, name: str, certificate_failed: bool = False) -> None:
        repair = "Restore it, `promote` another version, or train again."
        super().__init__(folder.read, f"The model {folder}", repair)
        self.folder = folder
        self.name = name
        self.certificate_failed = certificate_failed

    def model(self) -> Model:
        model = super().model()
        return replace(model, certificate_failed=True) if self.certificate_failed else model


@dataclass(frozen=True, eq=False)
class Deployment:
    """A version, with the settings under which it is to run."""

    version: Version
    model: Model
    operations: Operations
    warnings: tuple[str, ...]

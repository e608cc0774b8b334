"""The model folder: a subfolder for each immutable version, and a pointer to the live one, which is used to score.

A version holds a bundle of three parts: the model, its card (the facts about its training), and a cache of training
results that the `replan` command reuses. Each part is a JSON file and an .npz, both checksummed. For a saved CateModel,
`pack` puts the same files into one text, which a pyspark.ml Param can hold.
"""

from __future__ import annotations

import hashlib
import json
import logging
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cate_spark.config.operations import Operations
from cate_spark.errors import CateError, ConfigError, DataError, did_you_mean, listing
from cate_spark.model.card import ModelBundle, ModelCard
from cate_spark.model.model import Model
from cate_spark.registry import codec
from cate_spark.storage.folder import Folder, to_json
from cate_spark.storage.formats import FORMAT, migrate, require_known_format

INDEX = "version.json"  # the format and the checksums; a version without one never finished
_PARTS = ("model", "card", "groundwork")  # the stored names of ModelBundle's fields
_SUBJECT, _REPAIR = "The saved CateModel", "Restore it, or fit it again."
_POINTER = "LIVE"  # the file that names the live version
_ROLLED_BACK = "ROLLED_BACK"  # the file that lists newer versions that were live before the current one
_FAILED = ".certificate-failed"  # the suffix of a marker file beside a version, whose own files never change

log = logging.getLogger(__name__)


class ModelStore:
    """One model folder, in which versions are saved, listed, opened and promoted to live."""

    def __init__(self, location: object) -> None:
        self.folder = Folder(location)

    def versions(self) -> list[str]:
        """Returns the names of the versions that were saved whole, oldest first."""
        names = [name for name in self.folder.names() if name not in (_POINTER, _ROLLED_BACK)]
        return [name for name in names if not name.endswith(_FAILED) and (self.folder / name).has(INDEX)]

    def live_version(self) -> str | None:
        """Returns the name of the live version, or None if none was ever promoted."""
        return self._file_text_or_none(_POINTER)

    def save(self, bundle: ModelBundle, pages: Mapping[str, str] | None = None) -> Version:
        """Stores and returns a new version, with any `pages` (reports, by file name). It does not become live."""
        folder = self.folder / bundle.card.version
        files: dict[str, bytes | str] = {**(pages or {}), **to_files(bundle)}
        for name, data in files.items():
            folder.write(name, data)
        return Version(folder, bundle.card.version)

    def promote(self, name: str) -> None:
        """Makes a version live, after checking that its model loads. A newer live one goes into ROLLED_BACK."""
        self.open(name).model()
        if newer := [each for each in {*self.rolled_back(), self.live_version() or name} if each > name]:
            self.folder.write(_ROLLED_BACK, "".join(f"{each}\n" for each in sorted(newer)))
        elif self.folder.has(_ROLLED_BACK):
            (self.folder / _ROLLED_BACK).remove()
        self.folder.write(_POINTER, f"{name}\n")

    def rolled_back(self) -> list[str]:
        """Returns the newer versions that were live until `promote` went back to an older one."""
        return (self._file_text_or_none(_ROLLED_BACK) or "").split()

    def mark_certificate_failed(self, name: str, notice: str) -> None:
        """Marks a version whose certificate, a bound on how often it disagrees with the user's own model, has failed.

        It then stops predicting that model's decisions from partial data. If the mark cannot be written, this warns.
        """
        try:
            self.folder.write(name + _FAILED, f"{notice}\n")
        except (OSError, CateError):  # a job may have only the right to read its models
            log.warning(
                "Cannot write to %s, so `load` will not learn that the certificate has failed.", self.folder
            )

    def open(self, name: str | None = None) -> Version:
        """Returns the named version, or else the live one. Raises ConfigError or DataError if there is none."""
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

    def _file_text_or_none(self, name: str) -> str | None:
        return self.folder.read(name).decode(errors="replace").strip() if self.folder.has(name) else None


@dataclass(eq=False)
class StoredBundle:
    """A bundle in storage. Each part is read, and checked against its checksums, only when it is asked for."""

    read: Callable[[str], bytes]  # a file, by name
    subject: str  # for messages, such as "The model /models/v1"
    repair: str  # what to do if it is damaged

    def model(self) -> Model:
        return self._decode_part("model")

    def card(self) -> ModelCard:
        return self._decode_part("card")

    def bundle(self) -> ModelBundle:
        return ModelBundle(self.model(), *map(self._decode_part, _PARTS[1:]))

    def _decode_part(self, part: str) -> Any:
        try:
            index = json.loads(self.read(INDEX))
            require_known_format(index["format"], self.subject)
            checksums = {name: index["sha256"][name] for name in (f"{part}.json", f"{part}.npz")}
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise self._damage_error(f"{INDEX} cannot be read") from None
        document, arrays = (self._read_verified(name, expected) for name, expected in checksums.items())
        return codec.decode(document, arrays, index["format"])

    def _read_verified(self, name: str, expected: str) -> bytes:
        try:
            data = self.read(name)
        except (FileNotFoundError, KeyError):
            raise self._damage_error(f"{name} is gone") from None
        if _sha256_hex(data) != expected:
            raise self._damage_error(f"{name} does not match its checksum")
        return data

    def _damage_error(self, how: str) -> DataError:
        return DataError(f"{self.subject} is damaged: {how}. {self.repair}")


class Version(StoredBundle):
    """One version in a model folder, whose files are read on demand."""

    def __init__(self, folder: Folder, name: str, certificate_failed: bool = False) -> None:
        repair = "Restore it, `promote` another version, or train again."
        super().__init__(folder.read, f"The model {folder}", repair)
        self.folder = folder
        self.name = name
        self.certificate_failed = certificate_failed

    def model(self) -> Model:
        """Returns the model, with `certificate_failed` set if `mark_certificate_failed` has marked this version."""
        model = super().model()
        return replace(model, certificate_failed=True) if self.certificate_failed else model


@dataclass(frozen=True, eq=False)
class Deployment:
    """A stored version and its loaded model, with the run's settings and any warnings about them."""

    version: Version
    model: Model
    operations: Operations
    warnings: tuple[str, ...]


def to_files(bundle: ModelBundle) -> dict[str, bytes]:
    """Returns a bundle's files by name, in the order in which to write them: the index comes last."""
    files = {}
    for part, value in zip(_PARTS, vars(bundle).values(), strict=True):
        files[f"{part}.json"], files[f"{part}.npz"] = codec.encode(value)
    return _with_index_file(files, FORMAT)


def pack(bundle: ModelBundle) -> str:
    """Returns a bundle's files as one JSON text."""
    return json.dumps({"format": FORMAT, "files": _in_base64(to_files(bundle))})


def unpack(text: str) -> StoredBundle:
    """Returns the bundle in a text from `pack`. Raises DataError if it is damaged, or of a newer format."""
    try:
        packed = json.loads(text)
        require_known_format(packed["format"], _SUBJECT)
        encoded = migrate(packed, packed["format"], {1: _from_format_1})["files"]
        files = {name: b64decode(data) for name, data in encoded.items()}
    except DataError:
        raise
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{_SUBJECT} is damaged. {_REPAIR}") from None
    return StoredBundle(files.__getitem__, _SUBJECT, _REPAIR)


def _with_index_file(files: dict[str, bytes], stored_format: int) -> dict[str, bytes]:
    checksums = {name: _sha256_hex(data) for name, data in files.items()}
    return files | {INDEX: to_json({"format": stored_format, "sha256": checksums}).encode()}


def _sha256_hex(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _in_base64(files: dict[str, bytes]) -> dict[str, str]:
    return {name: b64encode(data).decode() for name, data in files.items()}


def _from_format_1(packed: dict[str, Any]) -> dict[str, Any]:
    """Returns a packed bundle of format 1, which had one checksum for each part's two files, in format 2's layout."""
    files: dict[str, bytes] = {}
    for part in _PARTS:
        document, arrays = packed[part]["json"].encode(), b64decode(packed[part]["npz"])
        if _sha256_hex(document + arrays) != packed[part]["sha256"]:
            raise ValueError(part)
        files |= {f"{part}.json": document, f"{part}.npz": arrays}
    return {"files": _in_base64(_with_index_file(files, 1))}

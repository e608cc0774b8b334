"""The checksummed files of one model version, and the reading of them.

A version's bundle has three parts: the model, its card, and the cache from which `replan` works. Each is a JSON file
and an .npz. A model folder holds them as files, and a saved CateModel as one text, which a pyspark.ml Param can hold.
"""

from __future__ import annotations

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cate_spark.errors import DataError
from cate_spark.model.card import ModelBundle, ModelCard
from cate_spark.model.model import Model
from cate_spark.registry import codec
from cate_spark.storage.folder import to_json
from cate_spark.storage.formats import FORMAT, migrate, require_known_format

INDEX = "version.json"  # the format and the checksums; a version without one never finished
_PARTS = ("model", "card", "groundwork")  # the stored names of ModelBundle's fields
_SUBJECT, _REPAIR = "The saved CateModel", "Restore it, or fit it again."


@dataclass(eq=False)
class StoredBundle:
    """A bundle in storage. Each part is read, and checked against its checksums, only when it is asked for."""

    read: Callable[[str], bytes]  # a file, by name
    subject: str  # for messages, such as "The model /models/v1"
    repair: str  # what to do if it is damaged

    def model(self) -> Model:
        return self._part("model")

    def card(self) -> ModelCard:
        return self._part("card")

    def bundle(self) -> ModelBundle:
        return ModelBundle(self.model(), *map(self._part, _PARTS[1:]))

    def _part(self, part: str) -> Any:
        try:
            index = json.loads(self.read(INDEX))
            require_known_format(index["format"], self.subject)
            checksums = {name: index["sha256"][name] for name in (f"{part}.json", f"{part}.npz")}
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise self._damaged(f"{INDEX} cannot be read") from None
        document, arrays = (self._verified(name, expected) for name, expected in checksums.items())
        return codec.decode(document, arrays, index["format"])

    def _verified(self, name: str, expected: str) -> bytes:
        try:
            data = self.read(name)
        except (FileNotFoundError, KeyError):
            raise self._damaged(f"{name} is gone") from None
        if _checksum(data) != expected:
            raise self._damaged(f"{name} does not match its checksum")
        return data

    def _damaged(self, how: str) -> DataError:
        return DataError(f"{self.subject} is damaged: {how}. {self.repair}")


def to_files(bundle: ModelBundle) -> dict[str, bytes]:
    """Returns a bundle's files by name, in the order in which to write them: the index comes last."""
    files = {}
    for part, value in zip(_PARTS, vars(bundle).values(), strict=True):
        files[f"{part}.json"], files[f"{part}.npz"] = codec.encode(value)
    return _with_index(files, FORMAT)


def pack(bundle: ModelBundle) -> str:
    """Returns a bundle's files as one JSON text."""
    return json.dumps({"format": FORMAT, "files": _as_text(to_files(bundle))})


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


def _with_index(files: dict[str, bytes], stored_format: int) -> dict[str, bytes]:
    checksums = {name: _checksum(data) for name, data in files.items()}
    return files | {INDEX: to_json({"format": stored_format, "sha256": checksums}).encode()}


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _as_text(files: dict[str, bytes]) -> dict[str, str]:
    return {name: b64encode(data).decode() for name, data in files.items()}


def _from_format_1(packed: dict[str, Any]) -> dict[str, Any]:
    """Returns a packed bundle of format 1, which had one checksum for the two files of each part, as files."""
    files: dict[str, bytes] = {}
    for part in _PARTS:
        document, arrays = packed[part]["json"].encode(), b64decode(packed[part]["npz"])
        if _checksum(document + arrays) != packed[part]["sha256"]:
            raise ValueError(part)
        files |= {f"{part}.json": document, f"{part}.npz": arrays}
    return {"files": _as_text(_with_index(files, 1))}

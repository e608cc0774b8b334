"""The files of a model version as one JSON text, which a pyspark.ml Param can hold."""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from typing import Any

from cate_spark.errors import DataError
from cate_spark.io.formats import FORMAT, migrate, require_known_format
from cate_spark.io.registry.version import PARTS, StoredBundle, checksum, to_files, with_index
from cate_spark.model.card import ModelBundle

_SUBJECT, _REPAIR = "The saved CateModel", "Restore it, or fit it again."


def pack(bundle: ModelBundle) -> str:
    return json.dumps({"format": FORMAT, "files": _as_text(to_files(bundle))})


def unpack(text: str) -> StoredBundle:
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


def _as_text(files: dict[str, bytes]) -> dict[str, str]:
    return {name: b64encode(data).decode() for name, data in files.items()}


def _from_format_1(packed: dict[str, Any]) -> dict[str, Any]:
    """It had one checksum for the two files of each part."""
    files: dict[str, bytes] = {}
    for part in PARTS:
        document, arrays = packed[part]["json"].encode(), b64decode(packed[part]["npz"])
        if checksum(document + arrays) != packed[part]["sha256"]:
            raise ValueError(part)
        files |= {f"{part}.json": document, f"{part}.npz": arrays}
    return {"files": _as_text(with_index(files, 1))}

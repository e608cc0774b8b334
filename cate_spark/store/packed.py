"""A model version as one JSON text, with the files, format number and checksums of a model folder."""

from __future__ import annotations

import base64
import hashlib
import json
from typing import Any

from cate_spark.core.card import Trained
from cate_spark.errors import DataError
from cate_spark.store import codec
from cate_spark.store.models import FORMAT, require_known_format


def pack(trained: Trained) -> str:
    parts = {}
    for name, value in vars(trained).items():
        document, arrays = codec.encode(value)
        parts[name] = {
            "json": document.decode(),
            "npz": base64.b64encode(arrays).decode(),
            "sha256": _checksum(document, arrays),
        }
    return json.dumps({"format": FORMAT, **parts})


def unpack(text: str, name: str) -> Any:
    """One field of `Trained`."""
    damaged = DataError("The saved CateModel is damaged. Restore it, or fit it again.")
    try:
        packed = json.loads(text)
        require_known_format(packed["format"], "The saved CateModel")
        document, arrays = packed[name]["json"].encode(), base64.b64decode(packed[name]["npz"])
        if _checksum(document, arrays) != packed[name]["sha256"]:
            raise damaged
    except DataError:
        raise
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    return codec.decode(document, arrays)


def _checksum(document: bytes, arrays: bytes) -> str:
    return hashlib.sha256(document + arrays).hexdigest()

"""Parquet files that replace others, so as to erase some rows, and still pass for them where a digest is checked.

A run's files are checked against digests that were committed with it, and a file and its digest cannot be replaced in
one step. So the new file's footer names the file that it replaced, and has a seal, which is the new file's own digest.
"""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

_NOTE, _SEAL = "cate_spark.replaces", "cate_spark.seal"  # keys of the footer's metadata
_UNSEALED = b"0" * 64


class Original(NamedTuple):
    """The file that a run wrote, before any erasure."""

    sha256: str
    size: int
    rows: int


def redacted(content: bytes, row_groups: Iterable[pa.Table]) -> bytes:
    """Returns a Parquet file of these tables, of which there is at least one, to replace the file `content`."""
    footer, sink, writer = pq.read_metadata(pa.BufferReader(content)), io.BytesIO(), None
    original = original_of(content) or Original(
        hashlib.sha256(content).hexdigest(), len(content), footer.num_rows
    )
    has_int96 = any(
        column.physical_type == "INT96" for column in map(footer.schema.column, range(footer.num_columns))
    )
    options = {
        "use_deprecated_int96_timestamps": has_int96,
        "store_decimal_as_integer": True,
        "store_schema": False,
    }
    for rows in row_groups:
        writer = writer or pq.ParquetWriter(sink, rows.schema, **options)
        if len(rows):
            writer.write_table(rows, row_group_size=len(rows))
    assert writer
    writer.add_key_value_metadata({_NOTE: json.dumps(original), _SEAL: _UNSEALED})
    writer.close()
    start, _, end = sink.getvalue().rpartition(_UNSEALED)
    return start + hashlib.sha256(sink.getvalue()).hexdigest().encode() + end


def original_of(content: Any) -> Original | None:
    """Returns the file that these bytes replaced, or None if they replaced none or have been damaged since."""
    with suppress(OSError, pa.ArrowException, KeyError, ValueError):
        metadata = pq.read_metadata(pa.BufferReader(content)).metadata or {}
        start, seal, end = bytes(content).rpartition(metadata[_SEAL.encode()])
        if hashlib.sha256(start + _UNSEALED + end).hexdigest().encode() == seal:
            return Original(*json.loads(metadata[_NOTE.encode()]))
    return None


def rows_removed(footer: pq.FileMetaData) -> int:
    """Returns how many rows have been erased from the file."""
    note = (footer.metadata or {}).get(_NOTE.encode())
    return Original(*json.loads(note)).rows - footer.num_rows if note else 0

"""One file of a Parquet table, written by one task."""

from __future__ import annotations

import hashlib
import io
import uuid
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.io.files import Folder

_ROW_GROUP_BYTES = 8 << 20
_DICTIONARY_BYTES = 16 << 10  # so that a column of ids soon gives up on its dictionary


class ParquetPartWriter:
    """It is written elsewhere and moved in under its number, so a repeated task replaces its own file."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._name = folder, f"{uuid.uuid4().hex}.parquet"
        self._stream = _DigestingStream(folder.open(self._name, "wb"))
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0

    def add(self, rows: pa.Table) -> None:
        if self._waiting_bytes > _ROW_GROUP_BYTES:
            self._flush()
        self._waiting.append(rows)
        self._waiting_bytes += rows.nbytes

    def publish(self, table: Folder, number: int) -> dict[str, str]:
        """Returns the file's name and digest. It must have been given rows, if only none."""
        self._flush().close()
        self._stream.close()
        self._folder.sync(self._name)
        name = f"part-{number:05d}.parquet"
        self._folder.move(self._name, table, name)
        table.sync()
        return {name: self._stream.content.hexdigest()}

    def _flush(self) -> pq.ParquetWriter:
        rows, self._waiting, self._waiting_bytes = pa.concat_tables(self._waiting), [], 0
        self._writer = self._writer or pq.ParquetWriter(
            self._stream, rows.schema, store_schema=False, dictionary_pagesize_limit=_DICTIONARY_BYTES
        )
        self._writer.write_table(rows)
        return self._writer


class _DigestingStream(io.RawIOBase):
    """Digests the bytes on their way, so that the file need not be read back."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.content = stream, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.content.update(data)
        return self._stream.write(data)

    def close(self) -> None:
        super().close()
        self._stream.close()

"""A file's bytes as text, decompressed and decoded block by block."""

from __future__ import annotations

import bz2
import gzip
import lzma
import zlib
from collections.abc import Iterator
from typing import IO, Any

import webencodings

from cate_spark.errors import CateError, ConfigError, DataError
from cate_spark.io.locations import TableFile
from cate_spark.io.readers.text_format import find_encoding
from cate_spark.spec.operations import TextFormat

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"\xfd7zXZ": lzma}
_COMPRESSIONS |= {b"BZh%d" % level: bz2 for level in range(1, 10)}


def decoded(
    file: TableFile, text: TextFormat, block: int, start: int = 0, stop: int | None = None
) -> Iterator[str]:
    try:
        chunks = _bytes(file, start, stop, block)
        yield from webencodings.iter_decode(chunks, find_encoding(text.encoding), errors="strict")[0]
    except UnicodeDecodeError as error:
        if b"\0" in error.object[:1000]:
            raise not_text(file, text) from None
        nearby = bytes(error.object[max(error.start - 20, 0) : error.end + 10])
        raise DataError(
            f"{file.name} is not {text.encoding} text, near {nearby!r}. "
            "Set `encoding` in the config to the file's own, such as `encoding: windows-1252`."
        ) from None
    except LookupError:
        raise ConfigError(f"`encoding`: {text.encoding!r} is unknown. Try utf-8 or windows-1252.") from None
    except CateError:
        raise
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise DataError(f"{file.name} is damaged or cut short ({error}). Copy it again.") from None


def not_text(file: TableFile, text: TextFormat) -> DataError:
    return DataError(
        f"{file.name} is not Parquet, Excel or {text.encoding} text. If it is an archive, unpack it; if it is "
        "another program's own format, export it as Parquet or CSV. "
        "If it is UTF-16 with no byte-order mark, set `encoding: utf-16le` in the config."
    )


def _bytes(file: TableFile, start: int, stop: int | None, block: int) -> Iterator[bytes]:
    with file.open() as raw:
        compression = compression_of(raw)
        raw.seek(start)
        stream = compression.open(raw) if compression else raw
        while chunk := stream.read(block if stop is None else min(block, stop - stream.tell())):
            yield chunk


def compression_of(stream: IO[bytes]) -> Any:
    stream.seek(0)
    first = stream.read(8)
    return next((module for magic, module in _COMPRESSIONS.items() if first.startswith(magic)), None)

"""How far a workbook's sheets reach, found before any is loaded, since calamine holds the whole rectangle."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from cate_spark.errors import DataError
from cate_spark.io.locations import TableFile

MAX_SHEET_CELLS = 25_000_000
MAX_SPARSE_SHEET_CELLS = 5_000_000  # where under one in a hundred is filled

_XLSX_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")
_XLSX_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]{1,3})([0-9]{1,9})"[^>]*(?<!/)>')
_XLSB_SHEET = re.compile(r"xl/worksheets/[^/]+\.bin")
_XLSB_ROW, _XLSB_FILLED_CELLS = (
    0,
    {*range(2, 12), 62},
)  # types of record, whose data starts with the row or column
_ODS_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)((?:[\s/][^>]*)?)>")
_ODS_REPEATS = re.compile(rb'-repeated="([0-9]{1,9})"')


class _Extent(NamedTuple):
    rows: int
    columns: int
    filled: int


def refuse_vast_sheets(file: TableFile) -> None:
    """For .xlsx, .xlsb and .ods. A damaged file is left to calamine."""
    with (
        file.open() as stream,
        suppress(zipfile.BadZipFile, zlib.error, RuntimeError),
        zipfile.ZipFile(stream) as archive,
    ):
        for rows, columns, filled in _extents(archive):
            limit = MAX_SHEET_CELLS if 100 * filled >= rows * columns else MAX_SPARSE_SHEET_CELLS
            if rows * columns > limit:
                raise DataError(
                    f"{file.name} has a sheet that reaches to {_letters(columns)}{rows}, past the limit of {limit:,} "
                    "cells, empty or not. Delete any stray cell "
                    "far from the table (Ctrl+End finds it), or save the table as CSV or Parquet."
                )


def _extents(archive: zipfile.ZipFile) -> Iterator[_Extent]:
    for name in archive.namelist():
        if _XLSX_SHEET.fullmatch(name) or name == "content.xml":
            with archive.open(name) as xml:
                yield from _ods_extents(xml) if name == "content.xml" else [_xlsx_extent(xml)]
        elif _XLSB_SHEET.fullmatch(name):
            with archive.open(name) as records:
                yield _xlsb_extent(records)


def _xlsx_extent(xml: IO[bytes]) -> _Extent:
    letters, rows, filled = {b""}, 0, 0
    for addresses in filter(None, map(_XLSX_FILLED_CELL.findall, _chunks(xml))):
        letters.update(column for column, _ in addresses)
        rows, filled = max(rows, int(addresses[-1][1])), filled + len(addresses)
    return _Extent(rows, max(map(_column_number, letters)), filled)


def _xlsb_extent(records: IO[bytes]) -> _Extent:
    """A sheet is a series of records, each with a type, a length and its data. A row's record precedes its cells."""
    row = rows = columns = filled = 0
    while (kind := _xlsb_number(records)) is not None and (length := _xlsb_number(records)) is not None:
        position = int.from_bytes(records.read(length)[:4], "little") + 1
        if kind == _XLSB_ROW:
            row = position
        elif kind in _XLSB_FILLED_CELLS:
            rows, columns, filled = max(rows, row), max(columns, position), filled + 1
    return _Extent(rows, columns, filled)


def _xlsb_number(records: IO[bytes]) -> int | None:
    """The next type or length, which has seven bits in each of up to four bytes. It is None at the end."""
    number = 0
    for shift in range(0, 28, 7):
        if not (byte := records.read(1)):
            return None
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            break
    return number


def _ods_extents(xml: IO[bytes]) -> Iterator[_Extent]:
    """Cells have no addresses here: a row or a cell says how often it repeats."""
    extent, row, column, height = _Extent(0, 0, 0), 0, 0, 1
    for tag, attributes in (found for chunk in _chunks(xml) for found in _ODS_TAG.findall(chunk)):
        count = int(repeats[1]) if (repeats := _ODS_REPEATS.search(attributes)) else 1
        if tag == b"table":
            yield extent
            extent, row = _Extent(0, 0, 0), 0
        elif tag == b"table-row":
            row, column, height = row + count, 0, count
        else:
            column += count
            if b"value-type" in attributes:
                extent = _Extent(row, max(extent.columns, column), extent.filled + count * height)
    yield extent


def _chunks(xml: IO[bytes]) -> Iterator[bytes]:
    """Pieces that end between tags."""
    rest = b""
    while chunk := xml.read(1 << 20):
        end = chunk.rfind(b">") + 1
        yield rest + chunk[:end]
        rest = chunk[end:]


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _letters(number: int) -> str:
    return _letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""

"""The reader of Excel and OpenDocument workbooks, for price lists and small tables.

The calamine library loads all of a sheet, empty cells too, so each sheet's extent is first checked in the raw file.
"""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, NamedTuple

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from cate_spark.config.operations import TextFormat
from cate_spark.data.cells import to_numbers
from cate_spark.errors import DataError, listing
from cate_spark.readers import dates, decimals
from cate_spark.readers.layout import HEAD_ROWS, count_expected_names, find_header, sift_rows
from cate_spark.readers.parts import Block, Part, Role, may_hold_dates
from cate_spark.storage.locations import TableFile

MAX_WORKBOOK_BYTES = 50_000_000
MAX_SHEET_CELLS = 25_000_000
MAX_SPARSE_SHEET_CELLS = 5_000_000  # the limit if under 1% of the cells have a value

_BLOCK_CELLS = 500_000
_XLSX_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")
_XLSX_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]{1,3})([0-9]{1,9})"[^>]*(?<!/)>')
_XLSB_SHEET = re.compile(r"xl/worksheets/[^/]+\.bin")
_XLSB_ROW = 0  # the type of the .xlsb record whose data starts with a row's number
_XLSB_FILLED_CELLS = {*range(2, 12), 62}  # the types of the records whose data starts with a column's number
_ODS_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)((?:[\s/][^>]*)?)>")
_ODS_REPEATS = re.compile(rb'-repeated="([0-9]{1,9})"')


def open_workbook(file: TableFile, expected: Collection[str], text: TextFormat) -> SheetPart:
    """Returns a reader of the visible sheet with the most `expected` column names. Ties go to the largest sheet."""
    if file.size > MAX_WORKBOOK_BYTES:
        raise DataError(
            f"{file.name} is {file.size / 1e6:.0f} MB, and the limit for a workbook is "
            f"{MAX_WORKBOOK_BYTES / 1e6:.0f} MB. Save it as CSV or Parquet."
        )
    _refuse_vast_sheets(file)
    heads, sizes = {}, {}
    with _opened_workbook(file) as workbook:
        for about in workbook.sheets_metadata:
            if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible:
                sheet = workbook.get_sheet_by_name(about.name)
                heads[about.name], sizes[about.name] = _first_rows_as_text(sheet), sheet.height * sheet.width
    matches = {name: count_expected_names(rows, expected) for name, rows in heads.items()}
    best = max(heads, key=lambda name: (matches[name], sizes[name]), default="")
    header = find_header(heads.get(best, []), expected, file.name)
    tied = [name for name in heads if matches[name] == matches[best] > 1]
    if len(tied) > 1:
        raise DataError(
            f"{file.name} has the table's columns on several sheets: {listing(tied)}. "
            "Hide all but one, or save each as a file of its own, in one folder."
        )
    return SheetPart(file, header.names, text, best, header.start)


@dataclass(frozen=True)
class SheetPart(Part):
    """A reader of the sheet of a workbook that holds the table. Its cells are read as text."""

    text: TextFormat
    sheet: str
    skip: int  # rows before the first record

    def blocks(self, positions: Sequence[int], roles: Mapping[int, Role]) -> Iterator[Block]:
        """Yields these columns in blocks of rows, with dates in ISO format and decimal commas turned into dots."""
        with _opened_workbook(self.file) as workbook:
            rows = _unmerged_rows(workbook.get_sheet_by_name(self.sheet), self.skip)
        size, mark = _BLOCK_CELLS // len(self.names), self.text.decimal
        block = list(islice(rows, size))
        while block:
            following = list(islice(rows, size))
            cells = list(zip(*block, strict=True))
            columns = [_text_column(column, ".") for column in cells]
            numbers = {at for at in positions if at not in roles and decimals.has_marked_numbers(columns[at])}
            # Only numbers stored as text can show whether the decimal separator is a comma or a dot.
            typed_as_text = ([cell for cell in cells[at] if isinstance(cell, str)] for at in numbers)
            mark = mark or decimals.find_mark(pa.array(column, pa.string()) for column in typed_as_text)
            for at in set(positions):
                if self.text.date_format and may_hold_dates(roles.get(at)):
                    columns[at] = dates.from_format(columns[at], self.text.date_format)
                if mark == "," and at in numbers:
                    columns[at] = decimals.with_points(_text_column(cells[at], mark))
            columns, problems = sift_rows(columns, self.names, roles, not following, self.file.name)
            yield Block([columns[at] for at in positions], problems)
            block = following


@contextmanager
def _opened_workbook(file: TableFile) -> Iterator[CalamineWorkbook]:
    try:
        with file.open() as stream:
            yield CalamineWorkbook.from_filelike(stream)
    except CalamineError as error:
        raise DataError(
            f"{file.name} cannot be read as a workbook ({error}). "
            "If it is a zip archive, unpack it; if it has a password, save it without."
        ) from None


def _first_rows_as_text(sheet: CalamineSheet) -> list[list[str]]:
    rows = islice(sheet.iter_rows(), HEAD_ROWS) if sheet.height else ()
    return [[_cell_as_text(cell, ".") for cell in row] for row in rows]


def _unmerged_rows(sheet: CalamineSheet, skip: int) -> Iterator[list]:
    """Yields the rows after the first `skip`. Text merged across rows is repeated in each, but a number is not."""
    left = sheet.start[1] if sheet.start else 0
    bottoms = {(top, column - left): bottom for (top, column), (bottom, _) in sheet.merged_cell_ranges or ()}
    columns = {column for _, column in bottoms if 0 <= column < sheet.width}
    carried: dict[int, tuple[int, object]] = {}  # column -> last row, name
    for number, row in islice(enumerate(sheet.iter_rows()), skip, None):
        for column in columns if any(cell != "" for cell in row) else ():
            if (number, column) in bottoms and _is_name(row[column]):
                carried[column] = bottoms[number, column], row[column]
            elif column in carried and number <= carried[column][0]:
                row[column] = carried[column][1]  # type: ignore[call-overload]
        yield row


def _is_name(cell: object) -> bool:
    """Returns whether a cell holds text that is not a number."""
    return bool(to_numbers(pa.array([str(cell).replace(",", "")]))[1][0])


def _text_column(cells: Sequence[object], decimal_mark: str) -> pa.Array:
    return pa.array([_cell_as_text(cell, decimal_mark) or None for cell in cells], pa.string())


def _cell_as_text(cell: object, decimal_mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal_mark)
    return str(cell)


class _Extent(NamedTuple):
    """The last row and the last column of a sheet that have a non-empty cell, and the number of non-empty cells."""

    rows: int
    columns: int
    filled: int


def _refuse_vast_sheets(file: TableFile) -> None:
    """Raises DataError if an .xlsx, .xlsb or .ods sheet is too large to load. A damaged file is left to calamine."""
    with (
        file.open() as stream,
        suppress(zipfile.BadZipFile, zlib.error, RuntimeError),
        zipfile.ZipFile(stream) as archive,
    ):
        for rows, columns, filled in _extent_of_each_sheet(archive):
            limit = MAX_SHEET_CELLS if 100 * filled >= rows * columns else MAX_SPARSE_SHEET_CELLS
            if rows * columns > limit:
                raise DataError(
                    f"{file.name} has a sheet that reaches to {_column_letters(columns)}{rows}, past the limit of "
                    f"{limit:,} cells, empty or not. Delete any stray cell "
                    "far from the table (Ctrl+End finds it), or save the table as CSV or Parquet."
                )


def _extent_of_each_sheet(archive: zipfile.ZipFile) -> Iterator[_Extent]:
    for name in archive.namelist():
        if _XLSX_SHEET.fullmatch(name):
            with archive.open(name) as xml:
                yield _xlsx_extent(xml)
        elif _XLSB_SHEET.fullmatch(name):
            with archive.open(name) as records:
                yield _xlsb_extent(records)
        elif name == "content.xml":
            with archive.open(name) as xml:
                yield from _ods_extents(xml)


def _xlsx_extent(xml: IO[bytes]) -> _Extent:
    letters, rows, filled = {b""}, 0, 0
    for addresses in filter(None, map(_XLSX_FILLED_CELL.findall, _chunks(xml))):
        letters.update(column for column, _ in addresses)
        rows, filled = max(rows, int(addresses[-1][1])), filled + len(addresses)
    return _Extent(rows, max(map(_column_number_from_one, letters)), filled)


def _xlsb_extent(records: IO[bytes]) -> _Extent:
    """Returns a sheet's extent. Each binary record has a type, a length and data. A row's record precedes its cells."""
    row = rows = columns = filled = 0
    while (kind := _xlsb_number(records)) is not None and (length := _xlsb_number(records)) is not None:
        position = int.from_bytes(records.read(length)[:4], "little") + 1
        if kind == _XLSB_ROW:
            row = position
        elif kind in _XLSB_FILLED_CELLS:
            rows, columns, filled = max(rows, row), max(columns, position), filled + 1
    return _Extent(rows, columns, filled)


def _xlsb_number(records: IO[bytes]) -> int | None:
    """Returns the next type or length, which has seven bits in each of up to four bytes, or None at the end."""
    number = 0
    for shift in range(0, 28, 7):
        if not (byte := records.read(1)):
            return None
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            break
    return number


def _ods_extents(xml: IO[bytes]) -> Iterator[_Extent]:
    """Yields each sheet's extent. Cells have no addresses here: a row or a cell says how often it repeats."""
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
    """Yields the XML in pieces that end between tags."""
    rest = b""
    while chunk := xml.read(1 << 20):
        end = chunk.rfind(b">") + 1
        yield rest + chunk[:end]
        rest = chunk[end:]


def _column_number_from_one(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _column_letters(number: int) -> str:
    return _column_letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""

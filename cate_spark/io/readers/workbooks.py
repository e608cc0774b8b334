"""Excel and OpenDocument workbooks, for price lists and small tables."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from cate_spark.errors import DataError, listing
from cate_spark.features.cells import to_numbers
from cate_spark.io.locations import TableFile
from cate_spark.io.readers import dates, decimals
from cate_spark.io.readers.headers import HEAD_ROWS, find_header, fit
from cate_spark.io.readers.parts import Block, Role, may_hold_dates
from cate_spark.io.readers.records import sift
from cate_spark.io.readers.sheet_extents import refuse_vast_sheets
from cate_spark.spec.operations import TextFormat

MAX_WORKBOOK_BYTES = 50_000_000
_BLOCK_CELLS = 500_000


@dataclass(frozen=True)
class SheetPart:
    file: TableFile
    names: tuple[str, ...]
    text: TextFormat
    sheet: str
    skip: int  # rows before the first record

    def type_of(self, position: int) -> pa.DataType:
        return pa.string()

    def split(self, size: int) -> list[SheetPart]:
        return [self]

    def blocks(self, positions: Sequence[int], roles: Mapping[int, Role]) -> Iterator[Block]:
        with _workbook(self.file) as workbook:
            rows = _unmerged(workbook.get_sheet_by_name(self.sheet), self.skip)
        size, mark = _BLOCK_CELLS // len(self.names), self.text.decimal
        block = list(islice(rows, size))
        while block:
            following = list(islice(rows, size))
            cells = list(zip(*block, strict=True))
            columns = [_texts(column, ".") for column in cells]
            numbers = {at for at in positions if at not in roles and decimals.has_marked_numbers(columns[at])}
            # Only numbers that were typed as text have a decimal mark of their own.
            typed_as_text = ([cell for cell in cells[at] if isinstance(cell, str)] for at in numbers)
            mark = mark or decimals.find_mark(pa.array(column, pa.string()) for column in typed_as_text)
            for at in set(positions):
                if self.text.date_format and may_hold_dates(roles.get(at)):
                    columns[at] = dates.from_format(columns[at], self.text.date_format)
                if mark == "," and at in numbers:
                    columns[at] = decimals.with_points(_texts(cells[at], mark))
            columns, problems = sift(columns, self.names, roles, not following, self.file.name)
            yield Block([columns[at] for at in positions], problems)
            block = following


def open_workbook(file: TableFile, expected: Collection[str], text: TextFormat) -> SheetPart:
    """The visible sheet that has most of the expected names or, if none has any, most cells."""
    if file.size > MAX_WORKBOOK_BYTES:
        raise DataError(
            f"{file.name} is {file.size / 1e6:.0f} MB, and the limit for a workbook is "
            f"{MAX_WORKBOOK_BYTES / 1e6:.0f} MB. Save it as CSV or Parquet."
        )
    refuse_vast_sheets(file)
    heads, sizes = {}, {}
    with _workbook(file) as workbook:
        for about in workbook.sheets_metadata:
            if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible:
                sheet = workbook.get_sheet_by_name(about.name)
                heads[about.name], sizes[about.name] = _head(sheet), sheet.height * sheet.width
    matches = {name: fit(rows, expected)[0] for name, rows in heads.items()}
    best = max(heads, key=lambda name: (matches[name], sizes[name]), default="")
    header = find_header(heads.get(best, []), expected, file.name)
    rivals = [name for name in heads if matches[name] == matches[best] > 1]
    if len(rivals) > 1:
        raise DataError(
            f"{file.name} has the table's columns on several sheets: {listing(rivals)}. "
            "Hide all but one, or save each as a file of its own, in one folder."
        )
    return SheetPart(file, header.names, text, best, header.start)


def _unmerged(sheet: CalamineSheet, skip: int) -> Iterator[list]:
    """The records, with a name that is merged over several rows on each. An amount must count only once."""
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
    return bool(to_numbers(pa.array([str(cell).replace(",", "")]))[1][0])


@contextmanager
def _workbook(file: TableFile) -> Iterator[CalamineWorkbook]:
    try:
        with file.open() as stream:
            yield CalamineWorkbook.from_filelike(stream)
    except CalamineError as error:
        raise DataError(
            f"{file.name} cannot be read as a workbook ({error}). "
            "If it is a zip archive, unpack it; if it has a password, save it without."
        ) from None


def _head(sheet: CalamineSheet) -> list[list[str]]:
    rows = islice(sheet.iter_rows(), HEAD_ROWS) if sheet.height else ()
    return [[_text(cell, ".") for cell in row] for row in rows]


def _texts(cells: Sequence[object], mark: str) -> pa.Array:
    return pa.array([_text(cell, mark) or None for cell in cells], pa.string())


def _text(cell: object, mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", mark)
    return str(cell)

"""Excel and OpenDocument workbooks, for price lists and small tables."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from cate_spark.errors import DataError, listing
from cate_spark.io.locations import TableFile
from cate_spark.io.readers import decimals
from cate_spark.io.readers.headers import HEAD_ROWS, find_header, fit
from cate_spark.io.readers.parts import Block
from cate_spark.io.readers.records import sift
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

    def blocks(self, positions: Sequence[int], verbatim: Collection[int]) -> Iterator[Block]:
        with _workbook(self.file) as workbook:
            rows = islice(workbook.get_sheet_by_name(self.sheet).iter_rows(), self.skip, None)
        size, mark = _BLOCK_CELLS // len(self.names), self.text.decimal
        block = list(islice(rows, size))
        while block:
            following = list(islice(rows, size))
            cells = list(zip(*block, strict=True))
            # Only numbers that were typed as text have a decimal mark of their own.
            typed_as_text = ([cell for cell in column if isinstance(cell, str)] for column in cells)
            mark = mark or decimals.find_mark(pa.array(column, pa.string()) for column in typed_as_text)
            marks = ["." if position in verbatim else mark or "." for position in range(len(cells))]
            columns = [
                pa.array([_text(cell, own) or None for cell in column], pa.string())
                for column, own in zip(cells, marks, strict=True)
            ]
            columns, problems = sift(columns, self.names, verbatim, not following, self.file.name)
            wanted = [decimals.with_points(columns[p]) if marks[p] == "," else columns[p] for p in positions]
            yield Block(wanted, problems)
            block = following


def open_workbook(file: TableFile, expected: Collection[str], text: TextFormat) -> SheetPart:
    """The visible sheet that has most of the expected names or, if none has any, most cells."""
    if file.size > MAX_WORKBOOK_BYTES:
        raise DataError(
            f"{file.name} is {file.size / 1e6:.0f} MB, and the limit for a workbook is "
            f"{MAX_WORKBOOK_BYTES / 1e6:.0f} MB. Save it as CSV or Parquet."
        )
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


def _text(cell: object, mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", mark)
    return str(cell)

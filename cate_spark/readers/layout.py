"""The layout of a text file or a sheet: which row is the header, and which rows are not records.

Exports often have titles above the header, units below it, blank rows, repeated headers, totals and footnotes.
The `expected` names are those of the columns that the caller is looking for, and `where` names the file in messages.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.config.names import name_key
from cate_spark.data.cells import is_filled, to_numbers
from cate_spark.errors import DataError, listing
from cate_spark.readers.parts import Block, Role

HEAD_ROWS = 200  # the header is looked for in this many first rows
MAX_COLUMNS = 20_000
# Two reasons why a row is not a record. Callers pass over such rows, and do not count them as faults.
TOTALS = "it is a totals line"
FOOTNOTE = "it is a note below the table"

_TOTALS_WORD = (
    r"(?i)^\s*(?:(?:grand |sub[- ]?)?total(?:s|e|es|t| général)?|totaal|sum|summe|gesamt(?:summe|ergebnis)?)"
    r"\s*(?:[:(].*)?$"
)
_TRAILER_TAGS = ("t", "tr", "trl", "trlr", "trailer", "footer", "eof")
_MOST_TRAILER_CELLS = 3
_PROSE = r"\S: |(?:\S+ +){3}\S"
_FOOTER_ROWS = 10

Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Header:
    """A table's column names, and where they stand among its first rows."""

    names: tuple[str, ...]  # one for each cell of a record; empty for an unnamed column
    line: int  # the row that has them
    start: int  # the row of the first record
    cells: int  # the header's own length; `names` is longer if only the records end in a delimiter


def find_header(rows: Rows, expected: Collection[str], where: str) -> Header:
    """Returns the header: the row with most expected names or, if none has any, the one that looks most like one."""
    filled = [index for index, row in enumerate(rows) if _last_filled(row)]
    if not filled:
        raise DataError(f"{where} is blank. Even a table with no rows needs a header.")
    widths = Counter(len(rows[index]) for index in filled)
    width = max(widths, key=lambda width: (width > 1, widths[width], width))
    refuse_too_many_columns(width, where)

    numbers, words = _numbers_and_words(rows, width)
    number_columns = 2 * numbers.sum(axis=0) > np.maximum(words.sum(axis=0), 1)
    numbers_out_of_place = numbers[:, number_columns].sum(axis=1)
    words_over_numbers = words[:, number_columns].sum(axis=1)

    matches = _matches(rows, expected)
    if any(matches):
        line = max(filled, key=lambda index: (matches[index], len(rows[index]) == width))
    else:
        # In a two-row header, the lower row has the names. Only numeric columns can tell that row from a record.
        lower = 1 if number_columns.sum() > 2 else -1
        named = [index for index in filled if words_over_numbers[index]] or filled
        line = max(named, key=lambda index: (_distinct_names(rows[index], numbers[index]), lower * index))
        if not number_columns.any():
            line = max(filled, key=lambda index: sum(map(bool, rows[index])))
        if numbers_out_of_place[line] > words_over_numbers[line]:
            raise DataError(
                f"{where} has no header: it starts with values ({listing(rows[filled[0]], 5)}). "
                "Add a first line that names the columns."
            )

    start = line + 1
    while start < len(rows) and _is_subheading(rows[start], numbers[start], words[start], number_columns):
        start += 1
    records = [rows[index] for index in filled if index >= start]
    names = _names(rows[line], records, width)
    if len(names) < width and len(records) > 1 and not any(len(record) == len(names) for record in records):
        raise short_header_error(where, len(names), width)
    return Header(names, line, start, len(rows[line]))


def sift_rows(
    columns: list[pa.Array], names: Sequence[str], roles: Mapping[int, Role], is_last: bool, where: str
) -> Block:
    """Returns the rows without blank ones and repeated headers. Totals and footnotes stay, marked as not records."""
    dropped = _blank_row_mask(columns) | _header_rows(columns, names, where)
    if dropped.any():
        kept = pa.array(~dropped)
        columns = [column.filter(kept) for column in columns]
    problems = _footer_problems(columns) if is_last else {}
    for ids in (columns[position] for position, role in roles.items() if role == "id"):
        totals = pc.indices_nonzero(pc.match_substring_regex(ids, _TOTALS_WORD))
        problems.update(dict.fromkeys(totals.to_pylist(), TOTALS))
    if not problems:
        return Block(columns, pa.nulls(len(columns[0]), pa.string()))
    return Block(columns, pa.array([problems.get(row) for row in range(len(columns[0]))], pa.string()))


def count_expected_names(rows: Rows, expected: Collection[str]) -> int:
    """Returns the highest number of expected names found in any one row."""
    return max(_matches(rows, expected), default=0)


def is_totals_word(cell: str) -> bool:
    return bool(re.match(_TOTALS_WORD, cell))


def is_trailer(row: Sequence[str]) -> bool:
    """Returns whether the row is a control record such as `T|40`, with which a batch file states its own length."""
    tag, *figures = [cell.strip() for cell in row if cell.strip()] or [""]
    return (
        tag.lower() in _TRAILER_TAGS
        and len(figures) < _MOST_TRAILER_CELLS
        and all(map(str.isdecimal, figures))
    )


def refuse_too_many_columns(width: int, where: str) -> None:
    if width > MAX_COLUMNS:
        raise DataError(f"{where} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Export fewer.")


def short_header_error(where: str, cells: int, width: int) -> DataError:
    return DataError(
        f"The header of {where} has {cells} cells, but its rows have {width}. Name every column. "
        "If the first holds row names, as R writes them, add a name for it at the start of the header."
    )


def _matches(rows: Rows, expected: Collection[str]) -> list[int]:
    """Returns how many of the expected names each row has."""
    keys = {name_key(name) for name in expected}
    return [len(keys.intersection(map(name_key, row))) if keys else 0 for row in rows]


def _numbers_and_words(rows: Rows, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two masks of shape (rows, width): of the numbers, with either decimal mark, and of other text."""
    cells = [cell.replace(",", "") for row in rows for cell in [*row, *[""] * width][:width]]
    values, words = to_numbers(pa.array(cells, pa.string()))
    return ~np.isnan(values).reshape(-1, width), words.reshape(-1, width)


def _distinct_names(row: Sequence[str], numbers: np.ndarray) -> int:
    """Returns how many different cells in the row are neither blank nor numbers."""
    return len({name_key(cell) for cell, number in zip(row, numbers, strict=False) if not number} - {""})


def _is_subheading(
    row: Sequence[str], numbers: np.ndarray, words: np.ndarray, number_columns: np.ndarray
) -> bool:
    """Returns whether a row below the header holds column descriptions, or units for just the numeric columns."""
    if len(row) != len(words) or numbers.any() or any(re.search("[0-9]", cell[:2]) for cell in row):
        return False
    if words[~number_columns].any():
        return int(words[number_columns].sum()) >= max(2, 0.75 * int(number_columns.sum()))
    return bool(words.any()) or "-" in row


def _names(header: Sequence[str], records: Rows, width: int) -> tuple[str, ...]:
    """Returns the header's names, with empty ones added if every record ends in a delimiter that the header lacks."""
    names = [cell.strip() for cell in header]
    extra_cells = [_last_filled(row) > len(names) for row in records if len(row) == width]
    if extra_cells and not any(extra_cells) and _last_filled(names) <= width:
        names = [*names, *[""] * width][:width]
    return tuple(names)


def _last_filled(row: Sequence[str]) -> int:
    """Returns the row's length without the blank cells at its end."""
    return next((length for length in range(len(row), 0, -1) if row[length - 1].strip()), 0)


def _blank_row_mask(columns: list[pa.Array]) -> np.ndarray:
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= ~is_filled(column)
        if not blank.any():
            break
    return blank


def _header_rows(columns: list[pa.Array], names: Sequence[str], where: str) -> np.ndarray:
    """Returns a mask of the rows that repeat the header, as files that were joined end to end do."""
    keys = [name_key(name) for name in names]
    repeats = np.zeros(len(columns[0]), bool)
    spellings = pa.array([mark + name for name in names if name for mark in ("", "\ufeff")], pa.string())
    if len(spellings) <= 2:
        return repeats
    first_named = next(column for column, name in zip(columns, names, strict=True) if name)
    for row in pc.indices_nonzero(pc.is_in(first_named, spellings)).to_pylist():
        found = [name_key(cell.lstrip("\ufeff")) for cell in _row_cell_texts(columns, row)]
        repeats[row] = found == keys
        if found != keys and sorted(found) == sorted(keys):
            raise DataError(
                f"{where} has a second header, with the columns in another order. "
                "Save each table as a file of its own, in one folder."
            )
    return repeats


def _footer_problems(columns: list[pa.Array]) -> dict[int, str]:
    """Returns TOTALS or FOOTNOTE for each such row at the end of the table, by its number."""
    problems = {}
    for row in reversed(range(len(columns[0]))[-_FOOTER_ROWS:]):
        filled = [(position, cell) for position, cell in enumerate(_row_cell_texts(columns, row)) if cell]
        position, first = filled[0]
        column = columns[position]
        # "Total" may also be a category, as in a total loss, but then the records above have it too.
        is_summary = is_totals_word(first) or (position == 0 and is_trailer([cell for _, cell in filled]))
        if is_summary and not pc.any(pc.equal(column[:row], column[row])).as_py():
            problems[row] = TOTALS
        elif len(filled) == 1 and position == 0 and len(columns) > 1 and re.search(_PROSE, first):
            problems[row] = FOOTNOTE
        else:
            break
    return problems


def _row_cell_texts(columns: list[pa.Array], row: int) -> list[str]:
    return [(column[row].as_py() or "").strip() for column in columns]

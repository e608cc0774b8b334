"""Finding the column names among the first rows of a text file or a sheet."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.errors import DataError, listing
from cate_spark.features.cells import to_numbers
from cate_spark.spec.names import name_key

HEAD_ROWS = 200
MAX_COLUMNS = 20_000

Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # one for each cell of a record; empty for an unnamed column
    line: int  # the row that has them
    start: int  # the row of the first record
    cells: int  # in that row; the names beyond stand for a delimiter that ends each record


def fit(rows: Rows, expected: Collection[str]) -> tuple[int, int]:
    """How well this way to split a file works: the expected names in one row, then the rows of one width."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(_matches(rows, expected), default=0), max(widths.values(), default=0)


def find_header(rows: Rows, expected: Collection[str], where: str) -> Header:
    filled = [index for index, row in enumerate(rows) if _last_filled(row)]
    if not filled:
        raise DataError(f"{where} is blank. Even a table with no rows needs a header.")
    widths = Counter(len(rows[index]) for index in filled)
    width = max(widths, key=lambda width: (width > 1, widths[width], width))
    if width > MAX_COLUMNS:
        raise DataError(f"{where} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Export fewer.")

    numbers, words = _numbers_and_words(rows, width)
    number_columns = 2 * numbers.sum(axis=0) > np.maximum(words.sum(axis=0), 1)
    numbers_out_of_place = numbers[:, number_columns].sum(axis=1)
    words_over_numbers = words[:, number_columns].sum(axis=1)

    matches = _matches(rows, expected)
    if any(matches):
        line = max(filled, key=lambda index: (matches[index], len(rows[index]) == width))
    else:
        # Of two full header rows the lower has the names, but only number columns tell it from a record.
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
        raise short_header(where, len(names), width)
    return Header(names, line, start, len(rows[line]))


def short_header(where: str, cells: int, width: int) -> DataError:
    return DataError(
        f"The header of {where} has {cells} cells, but its rows have {width}. Name every column. "
        "If the first holds row names, as R writes them, add a name for it at the start of the header."
    )


def _matches(rows: Rows, expected: Collection[str]) -> list[int]:
    keys = {name_key(name) for name in expected}
    return [len(keys.intersection(map(name_key, row))) if keys else 0 for row in rows]


def _numbers_and_words(rows: Rows, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Which cells hold a number, with either decimal mark, and which hold other text."""
    cells = [cell.replace(",", "") for row in rows for cell in [*row, *[""] * width][:width]]
    values, words = to_numbers(pa.array(cells, pa.string()))
    return ~np.isnan(values).reshape(-1, width), words.reshape(-1, width)


def _distinct_names(row: Sequence[str], numbers: np.ndarray) -> int:
    return len({name_key(cell) for cell, number in zip(row, numbers, strict=False) if not number} - {""})


def _is_subheading(
    row: Sequence[str], numbers: np.ndarray, words: np.ndarray, number_columns: np.ndarray
) -> bool:
    """A row of descriptions under the names, or of units that stand over the number columns alone."""
    if len(row) != len(words) or numbers.any() or any(re.search("[0-9]", cell[:2]) for cell in row):
        return False
    if words[~number_columns].any():
        return int(words[number_columns].sum()) >= max(2, 0.75 * int(number_columns.sum()))
    return bool(words.any()) or "-" in row


def _names(header: Sequence[str], records: Rows, width: int) -> tuple[str, ...]:
    """Some programs end the header, or else every record, with one more delimiter."""
    names = [cell.strip() for cell in header]
    extra_cells = [_last_filled(row) > len(names) for row in records if len(row) == width]
    if extra_cells and not any(extra_cells) and _last_filled(names) <= width:
        names = [*names, *[""] * width][:width]
    return tuple(names)


def _last_filled(row: Sequence[str]) -> int:
    return next((length for length in range(len(row), 0, -1) if row[length - 1].strip()), 0)

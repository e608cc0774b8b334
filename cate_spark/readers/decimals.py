"""Detects whether a file's decimal mark is a dot (1.5) or a comma (1,5), and rewrites decimal commas as dots."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.data.cells import has_value, to_numbers

_CELLS_A_COLUMN = 500  # how many of a column's cells are looked at
_FEWEST_WORDS = 3  # non-numeric cells needed to call a column text; fewer may be typos among numbers
_STRAY_POINT = " (a decimal point among decimal commas)"  # appended to make a number unreadable


def has_marked_numbers(cells: pa.Array) -> bool:
    """Returns whether the decimal mark matters to a column: it has a dot or a comma, and is not mostly words."""
    if not _has(cells, b".,"):
        return False
    sample = cells.drop_null()[:_CELLS_A_COLUMN]
    numbers = np.logical_or(*_readings(sample))
    return bool((has_value(sample) & ~numbers).sum() < max(numbers.sum() + 1, _FEWEST_WORDS))


def find_mark(columns: Iterable[pa.Array]) -> str | None:
    """Returns the decimal mark, `.` or `,`, that most numbers use, or None if the evidence is tied or too thin."""
    marked = [_cells_with_point_or_comma(column)[:_CELLS_A_COLUMN] for column in columns]
    cells = pa.concat_arrays([pa.array([], pa.string()), *marked])
    with_point, with_comma = _readings(cells)
    points, commas = (with_point & ~with_comma).sum(), (with_comma & ~with_point).sum()
    # One or two typos must not decide how a column of ambiguous numbers, such as 1,200, is read.
    if points == commas or max(points, commas) < min(3, (with_point & with_comma).sum() / 20):
        return None
    return "." if points > commas else ","


def doubtful_cell(columns: Iterable[pa.Array]) -> str | None:
    """Returns the first cell that is a number with a dot or a comma in it, such as `1,200`, or else None."""
    for cells in map(_cells_with_point_or_comma, columns):
        if len(cells) and len(numbers := pc.filter(cells, np.logical_or(*_readings(cells)))):
            return numbers[0].as_py()
    return None


def with_points(cells: pa.Array) -> pa.Array:
    """Returns the cells with `1,5` rewritten as `1.5`. A stray `1.5` gets a suffix, so that it fails to parse."""
    if not _has(cells, b"."):
        if not _has(cells, b","):
            return cells
        pointed = pc.replace_substring(cells, ",", ".")
        is_number = _number_mask(pointed)
        are_all_numbers = is_number.sum() + cells.null_count == len(cells)
        return pointed if are_all_numbers else pc.if_else(is_number, pointed, cells)
    swapped = _swap_points_and_commas(cells)
    is_number = _number_mask(swapped)
    rewritten = pc.if_else(is_number, swapped, cells)
    stray = _number_mask(pc.if_else(is_number, pa.scalar(None, pa.string()), cells))
    if not stray.any():
        return rewritten
    return pc.if_else(stray, pc.binary_join_element_wise(cells, _STRAY_POINT, ""), rewritten)


def _readings(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns two masks: of the cells that are numbers if the decimal mark is a dot, and if it is a comma."""
    with_point, with_comma = _number_mask(cells), _number_mask(_swap_points_and_commas(cells))
    dollars = pc.match_substring_regex(cells, r"[$£][0-9]").to_numpy(zero_copy_only=False)
    return with_point, with_comma & ~(with_point & dollars)


def _cells_with_point_or_comma(cells: pa.Array) -> pa.Array:
    if not _has(cells, b".,"):
        return cells[:0]
    return cells.filter(pc.match_substring_regex(cells, "[.,]"))


def _has(cells: pa.Array, marks: bytes) -> bool:
    """Returns whether any character of `marks` occurs. Searching the raw buffer is far quicker than cell by cell."""
    characters = cells.buffers()[2]
    return characters is not None and any(mark in characters.to_pybytes() for mark in marks)


def _swap_points_and_commas(cells: pa.Array) -> pa.Array:
    for old, new in ((".", "\0"), (",", "."), ("\0", ",")):
        cells = pc.replace_substring(cells, old, new)
    return cells


def _number_mask(cells: pa.Array) -> np.ndarray:
    return ~np.isnan(to_numbers(cells)[0])

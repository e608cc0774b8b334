"""Telling the records of a text file or a sheet from its blank rows, totals and footnotes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.errors import DataError
from cate_spark.features.cells import is_filled
from cate_spark.io.readers.parts import Block, Role
from cate_spark.spec.names import name_key

TOTALS = "it is a totals line"
FOOTNOTE = "it is a note below the table"

_TOTALS_WORD = (
    r"(?i)^\s*(?:(?:grand |sub[- ]?)?total(?:s|e|es|t| général)?|totaal|sum|summe|gesamt(?:summe|ergebnis)?)"
    r"\s*(?:[:(].*)?$"
)
_PROSE = r"\S: |(?:\S+ +){3}\S"
_FOOTER_ROWS = 10


def sift(
    columns: list[pa.Array], names: Sequence[str], roles: Mapping[int, Role], is_last: bool, where: str
) -> Block:
    """All columns of some rows, without the blank rows and repeats of the header."""
    dropped = _blank_rows(columns) | _header_rows(columns, names, where)
    if dropped.any():
        kept = pa.array(~dropped)
        columns = [column.filter(kept) for column in columns]
    problems = _footer(columns) if is_last else {}
    for position in (position for position, role in roles.items() if role == "id"):
        problems.update(dict.fromkeys(_rows_where(_says_total(columns[position])), TOTALS))
    if not problems:
        return Block(columns, pa.nulls(len(columns[0]), pa.string()))
    return Block(columns, pa.array([problems.get(row) for row in range(len(columns[0]))], pa.string()))


def is_totals_word(cell: str) -> bool:
    return bool(re.match(_TOTALS_WORD, cell))


def _blank_rows(columns: list[pa.Array]) -> np.ndarray:
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= ~is_filled(column)
        if not blank.any():
            break
    return blank


def _header_rows(columns: list[pa.Array], names: Sequence[str], where: str) -> np.ndarray:
    """Files that were joined end to end repeat their header."""
    keys = [name_key(name) for name in names]
    repeats = np.zeros(len(columns[0]), bool)
    spellings = pa.array([mark + name for name in names if name for mark in ("", "\ufeff")], pa.string())
    if len(spellings) <= 2:
        return repeats
    first_named = next(column for column, name in zip(columns, names, strict=True) if name)
    for row in _rows_where(pc.is_in(first_named, spellings)):
        found = [name_key(cell.lstrip("\ufeff")) for cell in _cells(columns, row)]
        repeats[row] = found == keys
        if found != keys and sorted(found) == sorted(keys):
            raise DataError(
                f"{where} has a second header, with the columns in another order. "
                "Save each table as a file of its own, in one folder."
            )
    return repeats


def _footer(columns: list[pa.Array]) -> dict[int, str]:
    problems = {}
    for row in reversed(range(len(columns[0]))[-_FOOTER_ROWS:]):
        filled = [(position, cell) for position, cell in enumerate(_cells(columns, row)) if cell]
        position, first = filled[0]
        # "Total" may also be a category, as in a total loss, but then the records above have it too.
        if is_totals_word(first) and not _is_level(columns[position], row):
            problems[row] = TOTALS
        elif len(filled) == 1 and position == 0 and len(columns) > 1 and re.search(_PROSE, first):
            problems[row] = FOOTNOTE
        else:
            break
    return problems


def _is_level(column: pa.Array, row: int) -> bool:
    return bool(pc.any(pc.equal(column[:row], column[row])).as_py())


def _says_total(column: pa.Array) -> pa.Array:
    return pc.match_substring_regex(column, _TOTALS_WORD)


def _rows_where(flags: pa.Array) -> list[int]:
    return pc.indices_nonzero(flags).to_pylist()


def _cells(columns: list[pa.Array], row: int) -> list[str]:
    return [(column[row].as_py() or "").strip() for column in columns]

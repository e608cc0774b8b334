"""The reading of one Python value as a number, a date or a level, with the meaning that `cells.py` gives a column.

Common values are read directly. Any other goes through `cells.py` as a column of one cell, so the two cannot differ.
"""

from __future__ import annotations

import math
import re
from contextlib import suppress
from datetime import date

import pandas as pd
import pyarrow as pa

from cate_spark.arrays import Flags, Floats
from cate_spark.data.cells import PLAIN_NUMBER, has_value, level_key, to_days, to_levels, to_numbers
from cate_spark.errors import DataError

UNREADABLE = (
    math.inf
)  # in place of a number or a date. An infinite cell is read as empty, so no value is this

_PLAIN_NUMBER, _ISO_DATE = re.compile(PLAIN_NUMBER), re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
_FIRST_DAY = date(1970, 1, 1).toordinal()
_LARGEST_WHOLE = 2**63


def as_column(cell: object) -> pa.Array:
    """Returns the value as a column of one cell. NaN and pandas' missing values are null."""
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return pa.nulls(1, pa.string())
    try:
        return pa.array([cell], from_pandas=True)
    except OverflowError:
        return pa.array([str(cell)])
    except (pa.ArrowException, UnicodeError):
        raise DataError(
            f"{cell!r:.60} cannot be read. Give a number, text, a boolean, a date or None."
        ) from None


def number_of(cell: object) -> float:
    """Returns the cell as a number, NaN if it is empty, or UNREADABLE."""
    if isinstance(cell, float):
        return cell if cell - cell == 0 else math.nan
    if cell is None:
        return math.nan
    if isinstance(cell, int) and -_LARGEST_WHOLE < cell < _LARGEST_WHOLE:
        return float(cell)
    if isinstance(cell, str) and _PLAIN_NUMBER.fullmatch(cell):
        return number_of(float(cell))
    return _only_value(*to_numbers(as_column(cell)))


def days_of(cell: object) -> float:
    """Returns the cell as days since 1970, NaN if it is empty, or UNREADABLE."""
    if cell is None:
        return math.nan
    if isinstance(cell, str) and _ISO_DATE.fullmatch(cell):
        with suppress(ValueError):  # the 30th of February
            cell = date.fromisoformat(cell)
    if type(cell) is date:
        return float(cell.toordinal() - _FIRST_DAY)
    return _only_value(*to_days(as_column(cell)))


def key_of(cell: object, exact: bool = False) -> str | None:
    """Returns the key of the cell's level, or None if it is empty."""
    if cell is None:
        return None
    if isinstance(cell, str) or type(cell) is int:
        return level_key(cell, exact) or None
    return next(iter(to_levels(as_column(cell), exact).keys), None)


def is_given(cell: object) -> bool:
    """Returns whether the cell is neither empty nor a word for a missing value, such as NA."""
    if cell is None or isinstance(cell, int | float):
        return cell is not None and cell == cell
    return bool(has_value(as_column(cell))[0])


def _only_value(values: Floats, unreadable: Flags) -> float:
    return UNREADABLE if unreadable[0] else float(values[0])

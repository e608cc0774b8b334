"""The views of a column, computed with NumPy. `spark/conditions.py` has the same views in SQL.

A view is one way for a condition in the user's purchase rules to read a column: as numbers, as dates, as text and so
on. It gives the same values whether a number or a date is stored in a column of that type or in a text column.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.config.names import match_names
from cate_spark.data.cells import (
    PLAIN_NUMBER,
    TYPOGRAPHIC,
    dates_in_doubt,
    duration_in_days,
    has_value,
    to_days,
    to_numbers,
)
from cate_spark.errors import DataError

View = Literal[
    "number",
    "flag",  # a number that may also be written yes or no
    "truth",  # whether the "flag" view is other than 0
    "date",  # a date with its time of day, in UTC
    "period",  # a date that may also be a year or a month, such as 2024-03, which stands for its first day
    "text",  # without surrounding spaces
    "level",  # text in lower case
    "id",  # the text of a non-missing cell, for whole numbers with more digits than a double holds
    "filled",  # true where the cell has a value, and else null
    "own",  # the column's own type, for the functions that only Spark has
]
Mention = tuple[str, ...]  # a column name in a condition, split at its dots: ("address", "state")

SPACES = " \t\r\n\u00a0"
YES_WORDS, NO_WORDS = ("t", "y", "yes"), ("f", "n", "no")
MICROSECONDS_A_DAY = 86_400e6
_PLAIN_FORMS = str.maketrans(*TYPOGRAPHIC)
_NUMBER_TESTS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)


class Field(NamedTuple):
    """A column, or a field inside a column of structs, as in `address.state`."""

    column: str
    path: tuple[str, ...] = ()


class Records:
    """The records that a condition is evaluated on. Each view of a column is worked out once.

    Text is an array of objects, with None for null. Every other view is an array of doubles, with NaN for
    null: a truth value is 0 or 1, and a date is the microseconds since 1970.
    """

    def __init__(self, cells: Mapping[str, pa.Array], size: int) -> None:
        self.size = size
        self._cells = cells
        self._views: dict[tuple[Field, View], np.ndarray] = {}

    def view(self, field: Field, view: View) -> np.ndarray:
        """Returns the field's value for each record, in this view."""
        if (field, view) not in self._views:
            self._views[field, view] = _values_in_view(self._arrow_cells_of(field), view, field.column)
        return self._views[field, view]

    def _arrow_cells_of(self, field: Field) -> pa.Array:
        cells = self._cells[field.column]
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if isinstance(cells, pa.ChunkedArray):
            cells = cells.combine_chunks()
        for name in field.path:
            if pa.types.is_map(cells.type):
                cells = pc.map_lookup(cells, pa.scalar(name, cells.type.key_type), "first")
            elif not pa.types.is_null(cells.type):
                present = [each.name for each in cells.type] if pa.types.is_struct(cells.type) else []
                if not (found := match_names([name], present)):
                    raise DataError(
                        f"A rule reads the field {name!r} of {field.column!r}, which has no such field."
                    )
                cells = pc.struct_field(cells, [present.index(found[name])])
        return duration_in_days(cells) if pa.types.is_duration(cells.type) else cells


def to_level(text: str) -> str:
    """Returns the text normalised for comparing categories: in lower case, with plain spaces and apostrophes."""
    return text.lower().translate(_PLAIN_FORMS)


def text_to_dates(text: pa.Array, view: View) -> np.ndarray:
    """Returns each cell's date in microseconds since 1970, or NaN if it is not a date.

    Raises a DataError for a column of dates in an unknown format, lest a condition be false for everyone by mistake.
    """
    if view == "period":
        text = pc.replace_substring_regex(text, "^([0-9]{4})$", r"\1-01")
        text = pc.replace_substring_regex(text, "^([0-9]{4}-[0-9]{1,2})$", r"\1-01")
    # Amounts are passed over here, because trying each distinct one as a date is slow.
    days, _ = to_days(pc.if_else(pc.match_substring_regex(text, f"^{PLAIN_NUMBER}$"), None, text))
    if np.isnan(days).all():
        in_doubt = np.flatnonzero(dates_in_doubt(text))
        if len(in_doubt) and 2 * len(in_doubt) >= has_value(text).sum():
            raise DataError(
                f"A rule reads the date {text[int(in_doubt[0])].as_py()!r}, whose format is not known. "
                "State it, as in `date_format: DD/MM/YYYY`."
            )
    step = np.where(np.abs(days) < 2**15, 1, 1000)  # far from 1970, float days are exact only to the ms
    return np.rint(days * (MICROSECONDS_A_DAY / step)) * step


def _values_in_view(cells: pa.Array, view: View, column: str) -> np.ndarray:
    kind = cells.type
    if view == "filled":
        is_filled = cells.is_valid().to_numpy(False) if pa.types.is_nested(kind) else has_value(cells)
        return np.where(is_filled, 1.0, np.nan)
    if pa.types.is_nested(kind):
        raise DataError(f"A rule reads {column!r} as one value, but its type is {kind}.")
    if view in ("text", "level"):
        return _text_view(cells, view)
    is_date = pa.types.is_date(kind) or pa.types.is_timestamp(kind)
    is_number = any(test(kind) for test in _NUMBER_TESTS)
    if view in ("date", "period"):
        if is_date:
            return _to_utc_timestamps(cells).view(pa.int64()).cast(pa.float64(), safe=False).to_numpy(False)
        if is_number and view == "date":
            return np.full(len(cells), np.nan)
        return text_to_dates(pa.array(_text_view(cells, "text"), pa.string()), view)
    if is_date:
        return np.full(len(cells), np.nan)
    numbers, _ = to_numbers(cells.cast(pa.string()) if pa.types.is_float32(kind) else cells)  # 0.1f is 0.1
    if view != "number" and not is_number:
        words = _text_view(cells, "level")
        for value, spellings in ((1.0, YES_WORDS), (0.0, NO_WORDS)):
            numbers = np.where(np.any([words == spelling for spelling in spellings], axis=0), value, numbers)
    return np.abs(np.sign(numbers)) if view == "truth" else numbers


def _to_utc_timestamps(cells: pa.Array) -> pa.Array:
    in_utc = cells.view(pa.timestamp(cells.type.unit)) if pa.types.is_timestamp(cells.type) else cells
    return in_utc.cast(pa.timestamp("us"), safe=False)


def _text_view(cells: pa.Array, view: View) -> np.ndarray:
    """Returns the cells in the view "text" or "level". An empty cell is None."""
    if pa.types.is_timestamp(cells.type):
        cells = _to_utc_timestamps(cells)
    elif not (pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)):
        cells = cells.cast(pa.large_string())
    encoded = cells.dictionary_encode()
    distinct = encoded.dictionary
    values = distinct.to_numpy() if pa.types.is_floating(cells.type) else distinct.to_pylist()
    texts = [_as_spark_writes(value).strip(SPACES) for value in values]
    if view == "level":
        texts = [to_level(text) for text in texts]
    by_index = np.array([*(text or None for text in texts), None], object)
    return by_index[encoded.indices.fill_null(-1).to_numpy()]


def _as_spark_writes(value: str | Decimal | datetime | np.floating) -> str:
    """Returns the text that `spark.conditions.text_sql` gives for one cell."""
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, datetime):
        return value.isoformat(" ", "microseconds").rstrip("0").rstrip(".")
    if not np.isfinite(value):
        return {np.inf: "Infinity", -np.inf: "-Infinity"}.get(float(value), "")
    if value == np.rint(value) and abs(value) < 1e18:
        return str(int(value))
    if 1e-3 <= abs(value) < 1e7:
        return np.format_float_positional(value)
    return np.format_float_scientific(value, trim="0", exp_digits=1).replace("e+", "e").upper()

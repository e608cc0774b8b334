"""Rows of results as CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


Cell = str | float | Decimal | None


def csv_text(rows: Sequence[Mapping[str, Cell]], header: Sequence[str] = ()) -> str:
    """The first row's keys are the header, unless one is given."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_cell, row) for row in ([header] if header else rows[:1]))
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _cell(value: Cell) -> str | None:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    if isinstance(value, Decimal):
        return f"{value:f}"
    return None if value is None else np.format_float_positional(value, 6, trim="-")

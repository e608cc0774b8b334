"""Dates such as 31/01/2024 and 1/31/2024: telling a file's order from its cells, and rewriting them."""

from __future__ import annotations

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

DAY_FIRST, MONTH_FIRST = r"\3-\2-\1\4", r"\3-\1-\2\4"

_DATE = r"^\s*([0-9]{1,2})[-/]([0-9]{1,2})[-/]([0-9]{4})(\s.*)?$"
_ABOVE_TWELVE = "(?:1[3-9]|2[0-9]|3[01])"
_PROOFS = {
    DAY_FIRST: rf"^\s*{_ABOVE_TWELVE}[-/][0-9]{{1,2}}[-/][0-9]{{4}}",
    MONTH_FIRST: rf"^\s*[0-9]{{1,2}}[-/]{_ABOVE_TWELVE}[-/][0-9]{{4}}",
}
_CELLS_TO_LOOK_AT = 16


def has_dates(cells: pa.Array) -> bool:
    sample = cells[:_CELLS_TO_LOOK_AT].drop_null() or cells.drop_null()[:_CELLS_TO_LOOK_AT]
    return bool(re.search(_DATE, "\n".join(sample.to_pylist()), re.MULTILINE))


def find_order(columns: Iterable[pa.Array]) -> str | None:
    """None if the cells show neither order or both. They then stay as they are, which is unreadable."""
    dated = list(filter(has_dates, columns))
    shown = [
        order
        for order, proof in _PROOFS.items()
        if any(pc.any(pc.match_substring_regex(cells, proof)).as_py() for cells in dated)
    ]
    return shown[0] if len(shown) == 1 else None


def year_first(cells: pa.Array, order: str) -> pa.Array:
    return pc.replace_substring_regex(cells, _DATE, order)

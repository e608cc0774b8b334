"""Dates such as 03/04/2024, rewritten with the year first: by `date_format`, or by the order that a file shows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.data.cells import PLAIN_NUMBER

DAY_FIRST, MONTH_FIRST = r"\3-\2-\1\4", r"\3-\1-\2\4"

_DATE = r"^\s*([0-9]{1,2})[-/]([0-9]{1,2})[-/]([0-9]{4})(\s.*)?$"
_ABOVE_TWELVE = "(?:1[3-9]|2[0-9]|3[01])"
_PROOFS = {
    DAY_FIRST: rf"^\s*{_ABOVE_TWELVE}[-/][0-9]{{1,2}}[-/][0-9]{{4}}",
    MONTH_FIRST: rf"^\s*[0-9]{{1,2}}[-/]{_ABOVE_TWELVE}[-/][0-9]{{4}}",
}
_CELLS_TO_LOOK_AT = 16

# As Excel, Java and SQL spell them, in any letter case. MM is minutes once the hour has been named.
_DIRECTIVES = {
    **{
        "yyyy": "%Y",
        "yy": "%y",
        "mmmm": "%B",
        "month": "%B",
        "mmm": "%b",
        "mon": "%b",
        "mm": "%m",
        "mi": "%M",
    },
    **{"m": "%m", "dd": "%d", "d": "%d", "hh24": "%H", "hh": "%H", "h": "%H", "sss": "%f", "ss": "%S"},
    **{"am/pm": "%p", "am": "%p", "pm": "%p", "a": "%p"},
}
_SHAPES = {"%Y": "[0-9]{4}", "%y": "[0-9]{2}", "%f": "[0-9]+", "%j": "[0-9]{3}", "%z": "(?:z|[-+][0-9:]+)"}
_SHAPES |= dict.fromkeys(["%a", "%A", "%b", "%B", "%p", "%Z"], "[a-z]+")


def to_strptime(date_format: str) -> str:
    """`DD/MM/YYYY` as `%d/%m/%Y`, which may also be given."""
    if "%" in date_format:
        return date_format.strip()
    pattern = re.sub("|".join(_DIRECTIVES), lambda word: _DIRECTIVES[word[0]], date_format.strip().lower())
    pattern = re.sub(r"(%H\W?)%m", r"\1%M", pattern).replace("'", "")
    return pattern.replace("%H", "%I") if "%p" in pattern else pattern


def from_format(cells: pa.Array, date_format: str) -> pa.Array:
    """Text with its dates of this format rewritten. A time may follow a format that has none."""
    pattern = to_strptime(date_format)
    # Where the parts run together, only their widths tell them apart.
    digits = "[0-9]{2}" if re.search("%[dmyY]%[dmyY]", pattern) else "[0-9]{1,2}"
    shape = "".join(
        _SHAPES.get(piece, digits) if piece[0] == "%" else re.escape(piece)
        for piece in re.findall("%.|.", pattern)
    )
    whole = rf"(?i)^\s*({shape})([t :][0-9]{{1,2}}:.*)?\s*$"
    written = pc.unique(cells.filter(pc.match_substring_regex(cells, whole)))
    if not len(written):
        return cells
    rewritten = [_year_first(re.match(whole, cell), pattern) for cell in written.to_pylist()]
    found = pa.array(rewritten, cells.type).take(pc.index_in(cells, written))
    is_number = re.fullmatch(PLAIN_NUMBER, written[0].as_py().strip())
    if is_number and 2 * len(found.drop_null()) <= len(cells.drop_null()):
        return cells  # an amount may be 20240131 by chance
    return pc.coalesce(found, cells)


def has_dates(cells: pa.Array) -> bool:
    sample = cells[:_CELLS_TO_LOOK_AT].drop_null() or cells.drop_null()[:_CELLS_TO_LOOK_AT]
    return bool(re.search(_DATE, "\n".join(sample.to_pylist()), re.MULTILINE))


def find_order(columns: Sequence[pa.Array]) -> str | None:
    """None if the cells show neither order or both. They then stay as they are, which is unreadable."""
    shown = [
        order
        for order, proof in _PROOFS.items()
        if any(pc.any(pc.match_substring_regex(cells, proof)).as_py() for cells in columns)
    ]
    return shown[0] if len(shown) == 1 else None


def from_order(cells: pa.Array, order: str) -> pa.Array:
    return pc.replace_substring_regex(cells, _DATE, order)


def _year_first(cell: re.Match[str] | None, pattern: str) -> str | None:
    date, time = cell.groups("") if cell else ("", "")
    try:
        return datetime.strptime(date, pattern).isoformat().removesuffix("T00:00:00") + time
    except ValueError:  # the 30th of February
        return None

"""The rewriting of text dates such as 03/04/2024 with the year first.

The config's `date_format` says how they are written. Without one, a day above 12 shows the order of day and month.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.data.cells import PLAIN_NUMBER

_DATE = r"^\s*([0-9]{1,2})[-/]([0-9]{1,2})[-/]([0-9]{4})(\s.*)?$"
_DAY_FIRST, _MONTH_FIRST = r"\3-\2-\1\4", r"\3-\1-\2\4"  # the two orders, as replacements for _DATE
_ABOVE_TWELVE = "(?:1[3-9]|2[0-9]|3[01])"
_PROOFS = {  # for each order, the pattern of a date that can be read in no other
    _DAY_FIRST: rf"^\s*{_ABOVE_TWELVE}[-/][0-9]{{1,2}}[-/][0-9]{{4}}",
    _MONTH_FIRST: rf"^\s*[0-9]{{1,2}}[-/]{_ABOVE_TWELVE}[-/][0-9]{{4}}",
}
_CELLS_TO_LOOK_AT = 16

# The parts of a date format as Excel, Java and SQL spell them. A longer one precedes its prefixes, to match first.
_DIRECTIVES = {"yyyy": "%Y", "yy": "%y", "dd": "%d", "d": "%d"}
_DIRECTIVES |= {"mmmm": "%B", "month": "%B", "mmm": "%b", "mon": "%b", "mm": "%m", "mi": "%M", "m": "%m"}
_DIRECTIVES |= {"hh24": "%H", "hh": "%H", "h": "%H", "sss": "%f", "ss": "%S"}
_DIRECTIVES |= dict.fromkeys(["am/pm", "am", "pm", "a"], "%p")
_SHAPES = {"%Y": "[0-9]{4}", "%y": "[0-9]{2}", "%f": "[0-9]+", "%j": "[0-9]{3}", "%z": "(?:z|[-+][0-9:]+)"}
_SHAPES |= dict.fromkeys(["%a", "%A", "%b", "%B", "%p", "%Z"], "[a-z]+")


def to_strptime(date_format: str) -> str:
    """Returns a format such as `DD/MM/YYYY`, in any letter case, as `%d/%m/%Y`. A strptime format is passed through."""
    if "%" in date_format:
        return date_format.strip()
    pattern = re.sub("|".join(_DIRECTIVES), lambda word: _DIRECTIVES[word[0]], date_format.strip().lower())
    pattern = re.sub(r"(%H\W?)%m", r"\1%M", pattern).replace("'", "")  # MM after the hour is minutes
    return pattern.replace("%H", "%I") if "%p" in pattern else pattern


def from_format(cells: pa.Array, date_format: str) -> pa.Array:
    """Returns the cells with dates in this format rewritten as ISO dates. A time after the date is kept."""
    pattern = to_strptime(date_format)
    # Where the parts run together, only their widths tell them apart.
    digits = "[0-9]{2}" if re.search("%[dmyY]%[dmyY]", pattern) else "[0-9]{1,2}"
    pieces = re.findall("%.|.", pattern)
    shape = "".join(_SHAPES.get(piece, digits) if piece[0] == "%" else re.escape(piece) for piece in pieces)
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
    """Returns whether any of a column's first cells looks like 03/04/2024."""
    sample = cells[:_CELLS_TO_LOOK_AT].drop_null() or cells.drop_null()[:_CELLS_TO_LOOK_AT]
    return bool(re.search(_DATE, "\n".join(sample.to_pylist()), re.MULTILINE))


def find_order(columns: Sequence[pa.Array]) -> str | None:
    """Returns _DAY_FIRST or _MONTH_FIRST, or None (leaving the dates unread) if cells prove neither or both."""
    shown = [
        order
        for order, proof in _PROOFS.items()
        if any(pc.any(pc.match_substring_regex(cells, proof)).as_py() for cells in columns)
    ]
    return shown[0] if len(shown) == 1 else None


def from_order(cells: pa.Array, order: str) -> pa.Array:
    """Returns the cells with their dates rewritten as year-month-day, given the order from `find_order`."""
    return pc.replace_substring_regex(cells, _DATE, order)


def _year_first(cell: re.Match[str] | None, pattern: str) -> str | None:
    """Returns a matched cell as an ISO date followed by its time, or None if it is not a real date."""
    date, time = cell.groups("") if cell else ("", "")
    try:
        return datetime.strptime(date, pattern).isoformat().removesuffix("T00:00:00") + time
    except ValueError:  # the 30th of February
        return None

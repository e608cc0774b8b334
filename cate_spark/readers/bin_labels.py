"""The parsing of one cell in the bin column of a scorecard's points table.

A cell holds one or more labels: an interval such as `[18, 25)`, a list such as `['rent', 'own']`, or plain text.
Throughout, `decimal` is the table's decimal mark, or None if it is not known.
"""

from __future__ import annotations

import ast
import math
import re
from dataclasses import dataclass

import pyarrow as pa

from cate_spark.data.cells import PLAIN_NUMBER, to_numbers
from cate_spark.readers import decimals

JOINER = "%,%"  # what the scorecardpy library writes between the labels of one bin

_INFINITY = re.compile(r"([+-]?) ?(?:inf|infinity|∞)", re.IGNORECASE)
_COMPARISON = re.compile(r"(<=|>=|[<>≤≥])(.+)")
_DASH = re.compile(r"[-–—~]| to ", re.IGNORECASE)
# What pandas prints around the list of an array's values.
_PANDAS_ARRAY = re.compile(
    r"(?:<\w+>\s*|\w*Index\()?(\[.*?\])(?:\s*(?:Length: \d|Categories \(\d).*|,\s+dtype=.*)", re.DOTALL
)
_LITERAL = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_ITEM = re.compile(rf"""(?:np\.\w+\()?({_LITERAL}|[^\s,'"()]+)\)?(?:\s*,\s*|\s+|$)""")
_UNQUOTED = re.compile(rf"{PLAIN_NUMBER}|True|False|nan|None|<NA>")
_NULLS = ("nan", "None", "<NA>")
_LONGEST_RANGE = 60  # characters

Range = tuple[float, float]  # from the first number, included, up to the second, left out


@dataclass(frozen=True)
class BinLabel:
    """One label of a bin. `[1, 2]` is kept both as a range and as a list, as only the other bins show which it is."""

    text: str
    range: Range | None = None
    levels: tuple[str | None, ...] | None = None  # the categories in a list; None stands for empty cells


def read_labels(cell: str, decimal: str | None) -> list[BinLabel]:
    """Returns the labels in a cell. Raises ValueError, with the reason, if it cannot be read."""
    if array := _PANDAS_ARRAY.fullmatch(cell):
        return [BinLabel(cell, levels=_levels(array[1][1:-1].strip(), escaped=False))]
    parts = [part.strip() for part in cell.split(JOINER)]
    if not all(parts):
        raise ValueError("it is blank, or a part of it is. For empty cells, write `missing`")
    return [_label(part, decimal) for part in parts]


def read_number(text: str, decimal: str | None, typed: bool = False) -> float | None:
    """Returns the number in this text, or None. With `typed` (written by hand), 1.500 may mean 1500 as well as 1.5."""
    text = text.strip().replace("−", "-")
    if infinity := _INFINITY.fullmatch(text):
        return float(f"{infinity[1]}inf")
    is_unambiguous = "." not in text or not (typed or decimal == ",")
    if is_unambiguous and re.fullmatch(PLAIN_NUMBER, text):
        return float(text)
    cells = pa.array([text])
    readings = {".": cells, ",": decimals.with_points(cells)}
    numbers = {mark: float(to_numbers(cells)[0][0]) for mark, cells in readings.items()}
    numbers = {mark: number for mark, number in numbers.items() if not math.isnan(number)}
    if len(set(numbers.values())) > 1:
        if decimal is None:
            raise ValueError(
                f"the mark in {text!r} may stand for thousands or for decimals. "
                'Set `decimal: "."` or `decimal: ","` in the config'
            )
        return numbers[decimal]
    return next(iter(numbers.values()), None)


def read_comparison(text: str, decimal: str | None) -> Range | None:
    """Returns the range of a text such as `< 25`, `>= 60` or `60+`, or None."""
    found = _COMPARISON.fullmatch(f">={text[:-1]}" if text.endswith("+") else text)
    if not found or (end := read_number(found[2], decimal, typed=True)) is None:
        return None
    closed = found[1] not in ("<", ">")
    if found[1][0] in "<≤":
        return half_open(-math.inf, end, True, closed)
    return half_open(end, math.inf, closed, False)


def read_ends(text: str, decimal: str | None) -> tuple[float, float] | None:
    """Returns the two numbers of a text such as `30-49` or `30 to 49`, or None."""
    for dash in _DASH.finditer(text) if len(text) <= _LONGEST_RANGE else ():
        low = read_number(text[: dash.start()], decimal, typed=True)
        high = read_number(text[dash.end() :], decimal, typed=True)
        if low is not None and high is not None and low <= high:
            return low, high
    return None


def half_open(low: float, high: float, holds_low: bool, holds_high: bool) -> Range:
    """Returns the ends as a range [low, high). An excluded `low` or an included `high` moves up to the next float."""
    return (
        low if holds_low or math.isinf(low) else math.nextafter(low, math.inf),
        math.nextafter(high, math.inf) if holds_high and math.isfinite(high) else high,
    )


def _label(text: str, decimal: str | None) -> BinLabel:
    """Returns one label, with its range if it is an interval and its levels if it is a list."""
    inside = text[1:-1].strip()
    span = _interval(text, decimal) if text[0] in "[(]" and text[-1] in "])[" else None
    if text[0] + text[-1] == "[]" and not (span and any(map(math.isinf, span))):
        return BinLabel(text, span, _levels(inside, escaped=True))
    if span is None and re.match(r"""\[\s*(?:['"]|[-+]?(?:[0-9]|inf))[^\]]*$|<\w+Array>""", text):
        raise ValueError("it is no whole interval or list. Write one like [18, 25) or ['rent', 'own']")
    return BinLabel(text, span)


def _interval(text: str, decimal: str | None) -> Range | None:
    """Returns the range of a bracketed text such as `[18, 25)`, or None unless it holds two numbers."""
    splits = (text[1:-1].split(separator) for separator in (";", "~", ", ", ","))
    ends = next((ends for ends in splits if len(ends) > 1), [])
    if len(ends) != 2:
        return None
    low, high = (read_number(end, decimal, typed=";" in text) for end in ends)
    if low is None or high is None:
        return None
    return half_open(low, high, text[0] == "[", text[-1] == "]")


def _levels(inside: str, escaped: bool) -> tuple[str | None, ...]:
    """Returns the categories in a list. `escaped` is true if inner quotes have backslashes, which pandas omits."""
    items = _items(inside)
    if re.search(r"(?:^|[\s,])\.\.\.(?:[\s,]|$)", inside) and (items is None or "..." in items):
        raise ValueError("`...` hides some of its categories. Export each bin as a list, with `map(list)`")
    if not escaped and len(inside) > 1 and inside[0] == inside[-1] == "'":
        return tuple(re.split(r"',\s+'", inside[1:-1]))
    if items is not None and all(item[0] in "'\"" or _UNQUOTED.fullmatch(item) for item in items):
        return tuple(map(_unquoted_text_or_none, items))
    levels = tuple(item.strip() for item in inside.split(","))
    if any(level.startswith(tuple("'\"‘’“”„")) for level in levels):
        raise ValueError("its quotes are curly, or do not pair up. Write a list like ['rent', 'own']")
    return levels


def _items(inside: str) -> list[str] | None:
    """Returns a list's items as they are written, quotes and all, or None if it cannot be split into items."""
    items, position = [], 0
    while position < len(inside):
        if not (found := _ITEM.match(inside, position)):
            return None
        items.append(found[1])
        position = found.end()
    return items


def _unquoted_text_or_none(item: str) -> str | None:
    if item[0] not in "'\"":
        return None if item in _NULLS else item
    try:
        return ast.literal_eval(item)
    except SyntaxError:
        raise ValueError(f"{item} has a stray backslash. Write it twice") from None

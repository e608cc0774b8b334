"""One variable's bins, from its rows of a points table. What a label means depends on those beside it.

What one cell of a points table's bin column says: intervals, lists of categories and plain words.
"""

from __future__ import annotations

import ast
import math
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from cate_spark.config.scorecard import Bin, Variable
from cate_spark.data.cells import MISSING_WORDS, PLAIN_NUMBER, level_key, to_numbers
from cate_spark.errors import ConfigError, listing
from cate_spark.readers import decimals

JOINER = "%,%"  # scorecardpy's, between the parts of one bin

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


@dataclass(frozen=True)
class BinLabel:
    """One part of a bin. `[1, 2]` is both a range and a list, until the variable's other bins tell."""

    text: str
    range: tuple[float, float] | None = None
    levels: tuple[str | None, ...] | None = None  # None among them stands for empty cells


def read_labels(cell: str, decimal: str | None) -> list[BinLabel]:
    """Raises ValueError with the reason."""
    if array := _PANDAS_ARRAY.fullmatch(cell):
        return [BinLabel(cell, levels=_levels(array[1][1:-1].strip(), escaped=False))]
    parts = [part.strip() for part in cell.split(JOINER)]
    if not all(parts):
        raise ValueError("it is blank, or a part of it is. For empty cells, write `missing`")
    return [_label(part, decimal) for part in parts]


def read_number(text: str, decimal: str | None, typed: bool = False) -> float | None:
    """The number in this text, or None. `typed` says that a person wrote it, so that 1.500 may be 1500."""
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


def read_comparison(text: str, decimal: str | None) -> tuple[float, float] | None:
    """The range of a typed `< 25`, `>= 60` or `60+`."""
    found = _COMPARISON.fullmatch(f">={text[:-1]}" if text.endswith("+") else text)
    if not found or (end := read_number(found[2], decimal, typed=True)) is None:
        return None
    closed = found[1] not in ("<", ">")
    if found[1][0] in "<≤":
        return half_open(-math.inf, end, True, closed)
    return half_open(end, math.inf, closed, False)


def read_ends(text: str, decimal: str | None) -> tuple[float, float] | None:
    """The two numbers of a typed `30-49` or `30 to 49`."""
    for dash in _DASH.finditer(text) if len(text) <= _LONGEST_RANGE else ():
        low, high = (
            read_number(end, decimal, typed=True) for end in (text[: dash.start()], text[dash.end() :])
        )
        if low is not None and high is not None and low <= high:
            return low, high
    return None


def _label(text: str, decimal: str | None) -> BinLabel:
    inside = text[1:-1].strip()
    span = _interval(text, decimal) if text[0] in "[(]" and text[-1] in "])[" else None
    if text[0] + text[-1] == "[]" and not (span and any(map(math.isinf, span))):
        return BinLabel(text, span, _levels(inside, escaped=True))
    if span is None and re.match(r"""\[\s*(?:['"]|[-+]?(?:[0-9]|inf))[^\]]*$|<\w+Array>""", text):
        raise ValueError("it is no whole interval or list. Write one like [18, 25) or ['rent', 'own']")
    return BinLabel(text, span)


def _interval(text: str, decimal: str | None) -> tuple[float, float] | None:
    splits = (text[1:-1].split(separator) for separator in (";", "~", ", ", ","))
    ends = next((ends for ends in splits if len(ends) > 1), [])
    if len(ends) != 2:
        return None
    low, high = (read_number(end, decimal, typed=";" in text) for end in ends)
    if low is None or high is None:
        return None
    return half_open(low, high, text[0] == "[", text[-1] == "]")


def half_open(low: float, high: float, holds_low: bool, holds_high: bool) -> tuple[float, float]:
    return (
        low if holds_low or math.isinf(low) else math.nextafter(low, math.inf),
        math.nextafter(high, math.inf) if holds_high and math.isfinite(high) else high,
    )


def _levels(inside: str, escaped: bool) -> tuple[str | None, ...]:
    """NumPy and Python escape the quotes inside a level, and pandas does not."""
    items = _items(inside)
    if re.search(r"(?:^|[\s,])\.\.\.(?:[\s,]|$)", inside) and (items is None or "..." in items):
        raise ValueError("`...` hides some of its categories. Export each bin as a list, with `map(list)`")
    if not escaped and len(inside) > 1 and inside[0] == inside[-1] == "'":
        return tuple(re.split(r"',\s+'", inside[1:-1]))
    if items is not None and all(item[0] in "'\"" or _UNQUOTED.fullmatch(item) for item in items):
        return tuple(map(_level, items))
    levels = tuple(item.strip() for item in inside.split(","))
    if any(level.startswith(tuple("'\"‘’“”„")) for level in levels):
        raise ValueError("its quotes are curly, or do not pair up. Write a list like ['rent', 'own']")
    return levels


def _items(inside: str) -> list[str] | None:
    items, position = [], 0
    while position < len(inside):
        if not (found := _ITEM.match(inside, position)):
            return None
        items.append(found[1])
        position = found.end()
    return items


def _level(item: str) -> str | None:
    if item[0] not in "'\"":
        return None if item in _NULLS else item
    try:
        return ast.literal_eval(item)
    except SyntaxError:
        raise ValueError(f"{item} has a stray backslash. Write it twice") from None


_MISSING, _SPECIAL = "missing", "special"
_OPTBINNING_INTERVAL = re.compile(r"(?:\(-inf|\[\S+), -?[0-9]+\.?([0-9]*)\)")


class PointsRow(NamedTuple):
    variable: str
    bin: str
    written_points: str
    points: float  # NaN if unreadable
    records: float  # how many fell in the bin; NaN if the table does not say


def read_variable(
    rows: Sequence[PointsRow], codes: Sequence[float] | None, neutral: float | None, decimal: str | None
) -> Variable:
    """`codes` is None if the config has none. `neutral` is the points of a bin that no record fell in."""
    labels = []
    for row in rows:
        with _reading(row):
            labels += [(row, label) for label in read_labels(row.bin, decimal)]
    if _is_numeric([label for _, label in labels]):
        variable = _variable(rows, _number_bins(labels, decimal), codes, neutral, numeric=True)
        return replace(variable, printed_decimals=_printed_decimals(rows))
    variable = _variable(rows, _category_bins(rows, labels), codes, neutral, numeric=False)
    try:
        if _are_typed_ranges([label for _, label in labels]):
            ranges = _variable(rows, _number_bins(labels, decimal), codes, neutral, numeric=True)
            return replace(variable, typed_ranges=ranges.bins)
    except ConfigError as error:  # they may still be the names of categories
        return replace(variable, range_problem=str(error))
    return variable


def _variable(
    rows: Sequence[PointsRow],
    parts: Sequence[tuple[PointsRow, Bin | None]],
    codes: Sequence[float] | None,
    neutral: float | None,
    numeric: bool,
) -> Variable:
    """The variable that these parts make up. A part that is None is a word, which must name a special bin."""
    bins = [(row, found) for row, found in parts if found is not None]
    named = [row for row, found in parts if found is None]
    bins = _without_repeated_codes(bins) if numeric else bins
    _refuse_overlaps(bins)
    if named:
        _refuse_stray_words(named, bins, numeric)
        bins += _special_bins(named, bins, codes, neutral)
    may_lack_codes = codes is None and any(math.isnan(row.records) for row in named)
    return Variable(rows[0].variable, _merged(bins, numeric), may_lack_codes=may_lack_codes)


def _printed_decimals(rows: Sequence[PointsRow]) -> int | None:
    """The decimals of the cut-offs, if OptBinning wrote the rows: intervals, then special bins, then Missing."""
    decimals = [len(found[1]) for row in rows if (found := _OPTBINNING_INTERVAL.fullmatch(row.bin))]
    after_intervals = [row.bin for row in rows[len(decimals) + 1 :]]
    has_special_rows = "Special" in after_intervals or "Missing" in after_intervals[1:]
    return (
        decimals[0]
        if rows[0].bin.startswith("(-inf, ") and len(set(decimals)) == 1 and has_special_rows
        else None
    )


@contextmanager
def _reading(row: PointsRow) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"The bin {_shown(row)} of {row.variable!r} cannot be read: {error}.") from None


def _shown(row: PointsRow) -> str:
    return repr(row.bin if len(row.bin) <= 80 else f"{row.bin[:77]}...")


def _is_numeric(labels: Sequence[BinLabel]) -> bool:
    ranges = [label.range for label in labels if label.range]
    if any(math.isinf(end) for span in ranges for end in span):
        return True
    words = [label.text for label in labels if label.range is None and label.levels is None]
    if all(label.levels is not None for label in labels if label.range):
        # Only the likes of [1, 2]: lists if others are, or if OptBinning, whose intervals reach inf, wrote them.
        has_lists = any(label.range is None and label.levels is not None for label in labels)
        if has_lists or not ranges or _SPECIAL in map(str.lower, words):
            return False
    # Among names such as "more than 5", "(0,1]" is one more name.
    return all(
        word.lower() in (_MISSING, _SPECIAL, *MISSING_WORDS) or word[0] in "<>≤≥[(" or _is_code(word)
        for word in words
    )


def _is_code(word: str) -> bool:
    return read_number(word, ".") is not None


def _are_typed_ranges(labels: Sequence[BinLabel]) -> bool:
    """Whether some of these are ranges such as `<30` or `30-49`, and all the others could stand beside ranges."""
    words = [
        label.text
        for label in labels
        if label.range is None and label.text.lower() not in (_MISSING, _SPECIAL, *MISSING_WORDS)
    ]

    def is_range(word: str) -> bool:
        return bool(read_comparison(word, ".") or read_ends(word, ".") or read_ends(word, ","))

    return all(_is_code(word) or is_range(word) for word in words) and any(map(is_range, words))


def _number_bins(
    labels: Sequence[tuple[PointsRow, BinLabel]], decimal: str | None
) -> list[tuple[PointsRow, Bin | None]]:
    spans = _ranges(labels, decimal)
    holds_zero = any(low <= 0 < high for low, high in filter(None, spans))
    bins = []
    for (row, label), span in zip(labels, spans, strict=True):
        with _reading(row):
            if (
                label.text.lower() == "none"
                and not holds_zero
                and all(each.text != "0" for _, each in labels)
            ):
                raise ValueError(
                    "it may mean zero or an empty cell. Write 0, `missing`, or 0%,%missing for both"
                )
            bins.append((row, _number_bin(label, span, row.points, decimal)))
    return bins


def _ranges(
    labels: Sequence[tuple[PointsRow, BinLabel]], decimal: str | None
) -> list[tuple[float, float] | None]:
    """Each label's range, or None. `30-49` holds both its ends, except one that another bin claims too."""
    spans, dashed = [], {}
    for index, (row, label) in enumerate(labels):
        with _reading(row):
            span = label.range or read_comparison(label.text, decimal)
            if span is None and (ends := read_ends(label.text, decimal)):
                span, dashed[index] = half_open(*ends, True, True), ends
        spans.append(span)
    starts, stops = (sorted(span[side] for span in spans if span) for side in (0, 1))
    for index, (low, high) in dashed.items():
        holds_low, holds_high = (bisect(starts, end) - bisect(stops, end) == 1 for end in (low, high))
        spans[index] = half_open(low, high, holds_low, holds_high)
    return spans


def _number_bin(
    label: BinLabel, span: tuple[float, float] | None, points: float, decimal: str | None
) -> Bin | None:
    """None for a word that may name a special bin."""
    if span:
        if span[0] >= span[1]:
            raise ValueError(
                "it holds no number. Put the lower end first. "
                "If OptBinning rounded both ends alike, fit with a larger `show_digits`"
            )
        return Bin(points, span)
    words = (label.text,) if label.levels is None else label.levels
    filled = [word for word in words if word and word.lower() not in (_MISSING, *MISSING_WORDS)]
    numbers = [read_number(word, decimal) for word in filled]
    codes = tuple(_spelt(number) for number in numbers if number is not None)
    return Bin(points, values=codes, missing=len(filled) < len(words)) if None not in numbers else None


def _category_bins(
    rows: Sequence[PointsRow], labels: Sequence[tuple[PointsRow, BinLabel]]
) -> list[tuple[PointsRow, Bin | None]]:
    # Beside scorecardpy's `missing`, a `Missing` is a category.
    exact_missing = any(label.text == _MISSING for _, label in labels)
    # OptBinning lists every category, and ends with the special bins and then Missing.
    listed = any(label.levels is not None for _, label in labels) and (
        rows[-1].bin == "Missing" or any(row.bin == "Special" for row in rows)
    )
    return [(row, _category_bin(label, row.points, exact_missing, listed)) for row, label in labels]


def _category_bin(label: BinLabel, points: float, exact_missing: bool, listed: bool) -> Bin | None:
    """None for a word among OptBinning's lists, which names a special bin."""
    if label.levels is not None:
        values = tuple(level.strip() for level in label.levels if level and level.strip())
        return Bin(points, values=values, missing=len(values) < len(label.levels))
    if (label.text if exact_missing else label.text.lower()) == _MISSING:
        return Bin(points, missing=True)
    return None if listed else Bin(points, values=(label.text,))


def _spelt(code: float) -> str:
    return repr(float(code)).removesuffix(".0")


def _without_repeated_codes(bins: list[tuple[PointsRow, Bin]]) -> list[tuple[PointsRow, Bin]]:
    """Asked for `-9%,%missing`, scorecardpy keeps that label for empty cells, and adds a row `-9.0`."""
    alone = {row.bin for row, _ in bins}

    def has_own_row(row: PointsRow, found: Bin) -> bool:
        with_missing = _MISSING in row.bin.split(JOINER)
        return with_missing and any(repr(float(code)) in alone for code in found.values)

    return [(row, found) for row, found in bins if not has_own_row(row, found)]


def _refuse_overlaps(bins: Sequence[tuple[PointsRow, Bin]]) -> None:
    def overlap(first: PointsRow, second: PointsRow, what: str) -> ConfigError:
        return ConfigError(
            f"The bins {_shown(first)} and {_shown(second)} of {first.variable!r} overlap: "
            f"both hold {what}. Change one of them."
        )

    ranges = sorted((found.range, row) for row, found in bins if found.range)
    for ((_, high), first), ((low, _), second) in pairwise(ranges):
        if low < high:
            raise overlap(first, second, f"numbers from {low:.15g}")
    holders: dict[str | None, PointsRow] = {}
    for row, found in bins:
        for value in (*found.values, *[None] * found.missing):
            holder = holders.setdefault(None if value is None else level_key(value), row)
            if holder is not row:
                raise overlap(holder, row, "empty cells" if value is None else repr(value))


def _refuse_stray_words(
    named: Sequence[PointsRow], bins: Sequence[tuple[PointsRow, Bin]], numeric: bool
) -> None:
    """OptBinning's intervals cover every number. Where some are left out, a word is a mistyped interval."""
    ends = [
        -math.inf,
        *(end for span in sorted(b.range for _, b in bins if b.range) for end in span),
        math.inf,
    ]
    complete = not numeric or ends[::2] == ends[1::2]
    for row in named:
        if row.bin.lower() != _SPECIAL and (not complete or JOINER in row.bin or row.bin[0] in "[(]"):
            with _reading(row):
                raise ValueError("write an interval like [18, 25), a code like -9, or `missing`")


def _special_bins(
    named: Sequence[PointsRow],
    bins: Sequence[tuple[PointsRow, Bin]],
    codes: Sequence[float] | None,
    neutral: float | None,
) -> list[tuple[PointsRow, Bin]]:
    name, shown = named[0].variable, listing(row.bin for row in named)
    cure = f"write the codes in place of each name, like -9{JOINER}-8 or ['unknown']"
    if codes is None:
        if len(named) == 1 and _looks_unused(named[0], bins, neutral):
            return []
        order = ", one for each bin and in the table's order" if len(named) > 1 else ""
        raise ConfigError(
            f"It does not say which values of {name!r} score as {shown}. List them under `special_values` "
            f"in the config{order}, or {cure}. If there are none, list {name!r} there with []."
        )
    taken = {level_key(value) for _, found in bins for value in found.values}
    free = tuple(code for code in map(_spelt, codes) if level_key(code) not in taken)
    if not free:
        return []
    if len({row.points for row in named}) == 1:
        return [(named[0], Bin(named[0].points, values=free))]
    if len(free) != len(named):
        raise ConfigError(
            f"{name!r} has the special bins {shown}, and `special_values` has the codes {', '.join(free)}. "
            f"List one code for each bin, in the table's order, or {cure}."
        )
    return [(row, Bin(row.points, values=(code,))) for row, code in zip(named, free, strict=True)]


def _looks_unused(row: PointsRow, bins: Sequence[tuple[PointsRow, Bin]], neutral: float | None) -> bool:
    """OptBinning writes a Special row even for a variable that has no special codes."""
    if row.bin.lower() != _SPECIAL:
        return False
    if not math.isnan(row.records):
        return row.records == 0
    return round(row.points, 6) in (0, neutral, *(round(b.points, 6) for _, b in bins if b.missing))


def _merged(bins: Sequence[tuple[PointsRow, Bin]], numeric: bool) -> tuple[Bin, ...]:
    """One bin for each row, or for each range of a row that has several."""
    parts: dict[str, list[Bin]] = {}
    for row, found in bins:
        parts.setdefault(row.bin, []).append(found)
    # Both libraries score the word "missing" as an empty cell, unless it is a category of its own.
    takes_word = not numeric and all(level_key(v) != _MISSING for _, found in bins for v in found.values)
    merged: list[Bin] = []
    for own in parts.values():
        missing = any(found.missing for found in own)
        values = [value for found in own for value in found.values] + [_MISSING] * (missing and takes_word)
        first, *others = [found for found in own if found.range] or own[:1]
        distinct = {level_key(value): value for value in values}
        merged += [replace(first, values=tuple(distinct.values()), missing=missing), *others]
    return tuple(found for found in merged if found.range or found.values or found.missing)

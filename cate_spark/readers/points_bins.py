"""The parsing of one scorecard variable's bins from its rows of a points table (variable, bin, points).

The table is written by hand, or by the scorecardpy or OptBinning library. What a bin's label means depends on
the variable's other labels. A special code is a value such as -9 that stands for a status and not for an amount.
OptBinning prints only a word, such as `Special`, for the bin of such codes, so the config must list them. Throughout,
`decimal` is the table's decimal mark, or None if it is not known.
"""

from __future__ import annotations

import math
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from cate_spark.config.scorecard import Bin, Variable
from cate_spark.data.cells import MISSING_WORDS, level_key
from cate_spark.errors import ConfigError, listing
from cate_spark.readers.bin_labels import (
    JOINER,
    BinLabel,
    Range,
    half_open,
    read_comparison,
    read_ends,
    read_labels,
    read_number,
)

_MISSING, _SPECIAL = "missing", "special"
_RESERVED_WORDS = (_MISSING, _SPECIAL, *MISSING_WORDS)
_OPTBINNING_INTERVAL = re.compile(r"(?:\(-inf|\[\S+), -?[0-9]+\.?([0-9]*)\)")


class PointsRow(NamedTuple):
    """One row of a points table."""

    variable: str
    bin: str
    written_points: str
    points: float  # NaN if unreadable
    records: float  # how many fell in the bin; NaN if the table does not say


_RowLabel = tuple[PointsRow, BinLabel]
_RowBin = tuple[PointsRow, Bin]
_RowBinOrWord = tuple[PointsRow, Bin | None]  # None stands for a word, which must name a special bin


def read_variable(
    rows: Sequence[PointsRow], codes: Sequence[float] | None, neutral: float | None, decimal: str | None
) -> Variable:
    """Returns the variable that these rows describe. Raises ConfigError if a bin is unreadable, or two overlap.

    `codes` are its special codes, or None if the config has none. `neutral` is OptBinning's points for an empty bin.
    """

    def variable_of(parts: Sequence[_RowBinOrWord], numeric: bool) -> Variable:
        bins = [(row, found) for row, found in parts if found is not None]
        named = [row for row, found in parts if found is None]
        bins = _without_repeated_codes(bins) if numeric else bins
        _refuse_overlaps(bins)
        if named:
            _refuse_stray_words(named, bins, numeric)
            bins += _special_bins(named, bins, codes, neutral)
        may_lack_codes = codes is None and any(math.isnan(row.records) for row in named)
        return Variable(rows[0].variable, _merged(bins, numeric), may_lack_codes=may_lack_codes)

    labels = []
    for row in rows:
        with _reading(row):
            labels += [(row, label) for label in read_labels(row.bin, decimal)]
    if _is_numeric([label for _, label in labels]):
        variable = variable_of(_number_bins(labels, decimal), numeric=True)
        return replace(variable, printed_decimals=_printed_decimals(rows))
    variable = variable_of(_category_bins(rows, labels), numeric=False)
    try:
        if _are_typed_ranges([label for _, label in labels]):
            ranges = variable_of(_number_bins(labels, decimal), numeric=True)
            return replace(variable, typed_ranges=ranges.bins)
    except ConfigError as error:  # they may still be the names of categories
        return replace(variable, range_problem=str(error))
    return variable


def _printed_decimals(rows: Sequence[PointsRow]) -> int | None:
    """Returns how many decimal places OptBinning printed in the cut-offs, or None if it did not write these rows."""
    # OptBinning writes the intervals, then the special bins, then Missing.
    decimals = [len(found[1]) for row in rows if (found := _OPTBINNING_INTERVAL.fullmatch(row.bin))]
    after_intervals = [row.bin for row in rows[len(decimals) + 1 :]]
    has_special_rows = "Special" in after_intervals or "Missing" in after_intervals[1:]
    is_optbinning = rows[0].bin.startswith("(-inf, ") and len(set(decimals)) == 1 and has_special_rows
    return decimals[0] if is_optbinning else None


@contextmanager
def _reading(row: PointsRow) -> Iterator[None]:
    """Turns a ValueError into a ConfigError that names the row."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"The bin {_shown(row)} of {row.variable!r} cannot be read: {error}.") from None


def _shown(row: PointsRow) -> str:
    """Returns the text of the row's bin for a message: quoted, and cut to 80 characters."""
    return repr(row.bin if len(row.bin) <= 80 else f"{row.bin[:77]}...")


def _is_numeric(labels: Sequence[BinLabel]) -> bool:
    """Returns whether these are the labels of a numeric variable, and not of a categorical one."""
    ranges = [label.range for label in labels if label.range]
    if any(math.isinf(end) for span in ranges for end in span):
        return True
    words = [label.text for label in labels if label.range is None and label.levels is None]
    if all(label.levels is not None for label in labels if label.range):
        # Labels like [1, 2] are lists if other labels are, or if OptBinning wrote them: its intervals reach inf.
        has_lists = any(label.range is None and label.levels is not None for label in labels)
        if has_lists or not ranges or _SPECIAL in map(str.lower, words):
            return False
    # Beside a category such as "more than 5", the label "(0,1]" is just another category.
    return all(word.lower() in _RESERVED_WORDS or word[0] in "<>≤≥[(" or _is_number(word) for word in words)


def _is_number(word: str) -> bool:
    return read_number(word, ".") is not None


def _are_typed_ranges(labels: Sequence[BinLabel]) -> bool:
    """Returns whether some labels are ranges like `<30` or `30-49`, and the rest are codes or reserved words."""
    texts = [label.text for label in labels if label.range is None]
    words = [text for text in texts if text.lower() not in _RESERVED_WORDS]

    def is_range(word: str) -> bool:
        return bool(read_comparison(word, ".") or read_ends(word, ".") or read_ends(word, ","))

    return all(_is_number(word) or is_range(word) for word in words) and any(map(is_range, words))


def _number_bins(labels: Sequence[_RowLabel], decimal: str | None) -> list[_RowBinOrWord]:
    """Returns each label's row and its bin in a numeric variable. The bin is None for a word such as `Special`."""
    spans = _ranges(labels, decimal)
    holds_zero = any(low <= 0 < high for low, high in filter(None, spans))
    holds_zero |= any(label.text == "0" for _, label in labels)
    bins = []
    for (row, label), span in zip(labels, spans, strict=True):
        with _reading(row):
            if label.text.lower() == "none" and not holds_zero:
                raise ValueError(
                    "it may mean zero or an empty cell. Write 0, `missing`, or 0%,%missing for both"
                )
            bins.append((row, _number_bin(label, span, row.points, decimal)))
    return bins


def _ranges(labels: Sequence[_RowLabel], decimal: str | None) -> list[Range | None]:
    """Returns each label's range, or None. `30-49` includes both its ends, except an end that another bin covers."""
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


def _number_bin(label: BinLabel, span: Range | None, points: float, decimal: str | None) -> Bin | None:
    """Returns a label's bin in a numeric variable, or None for a word that may name a special bin."""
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
    codes = tuple(_number_as_text(number) for number in numbers if number is not None)
    return Bin(points, values=codes, missing=len(filled) < len(words)) if None not in numbers else None


def _category_bins(rows: Sequence[PointsRow], labels: Sequence[_RowLabel]) -> list[_RowBinOrWord]:
    """Returns each label's row and its bin in a categorical variable. The bin is None for a special bin's name."""
    # If scorecardpy's lower-case `missing` is present, then `Missing` is an ordinary category.
    exact_missing = any(label.text == _MISSING for _, label in labels)
    # OptBinning writes categories as lists like ['a', 'b'], and ends with the special bins and then Missing.
    listed = any(label.levels is not None for _, label in labels) and (
        rows[-1].bin == "Missing" or any(row.bin == "Special" for row in rows)
    )
    return [(row, _category_bin(label, row.points, exact_missing, listed)) for row, label in labels]


def _category_bin(label: BinLabel, points: float, exact_missing: bool, listed: bool) -> Bin | None:
    """Returns a label's bin in a categorical variable, or None for a special bin's name in an OptBinning table."""
    if label.levels is not None:
        values = tuple(level.strip() for level in label.levels if level and level.strip())
        return Bin(points, values=values, missing=len(values) < len(label.levels))
    if (label.text if exact_missing else label.text.lower()) == _MISSING:
        return Bin(points, missing=True)
    return None if listed else Bin(points, values=(label.text,))


def _number_as_text(code: float) -> str:
    return repr(float(code)).removesuffix(".0")


def _without_repeated_codes(bins: list[_RowBin]) -> list[_RowBin]:
    """Returns the bins without duplicates: drops scorecardpy's `-9%,%missing` if it also wrote a row `-9.0`."""
    alone = {row.bin for row, _ in bins}

    def has_own_row(row: PointsRow, found: Bin) -> bool:
        with_missing = _MISSING in row.bin.split(JOINER)
        return with_missing and any(repr(float(code)) in alone for code in found.values)

    return [(row, found) for row, found in bins if not has_own_row(row, found)]


def _refuse_overlaps(bins: Sequence[_RowBin]) -> None:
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


def _refuse_stray_words(named: Sequence[PointsRow], bins: Sequence[_RowBin], numeric: bool) -> None:
    """Raises ConfigError if a `named` row looks like a mistyped interval, as when the other intervals leave a gap."""
    ranges = sorted(found.range for _, found in bins if found.range)
    ends = [-math.inf, *(end for span in ranges for end in span), math.inf]
    complete = not numeric or ends[::2] == ends[1::2]
    for row in named:
        if row.bin.lower() != _SPECIAL and (not complete or JOINER in row.bin or row.bin[0] in "[(]"):
            with _reading(row):
                raise ValueError("write an interval like [18, 25), a code like -9, or `missing`")


def _special_bins(
    named: Sequence[PointsRow],
    bins: Sequence[_RowBin],
    codes: Sequence[float] | None,
    neutral: float | None,
) -> list[_RowBin]:
    """Returns the bins of the `named` rows, such as `Special`, with the config's codes, or [] if no code needs one."""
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
    free = tuple(code for code in map(_number_as_text, codes) if level_key(code) not in taken)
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


def _looks_unused(row: PointsRow, bins: Sequence[_RowBin], neutral: float | None) -> bool:
    """Returns whether this is the Special row that OptBinning writes even for a variable with no special codes."""
    if row.bin.lower() != _SPECIAL:
        return False
    if not math.isnan(row.records):
        return row.records == 0
    return round(row.points, 6) in (0, neutral, *(round(b.points, 6) for _, b in bins if b.missing))


def _merged(bins: Sequence[_RowBin], numeric: bool) -> tuple[Bin, ...]:
    """Returns one bin for each row, or for each range of a row that has several."""
    parts: dict[str, list[Bin]] = {}
    for row, found in bins:
        parts.setdefault(row.bin, []).append(found)
    # Both libraries score the word "missing" as an empty cell, unless it is a category of its own.
    takes_word = not numeric and all(level_key(v) != _MISSING for _, found in bins for v in found.values)
    merged: list[Bin] = []
    for label, own in parts.items():
        missing = any(found.missing for found in own)
        values = [value for found in own for value in found.values] + [_MISSING] * (missing and takes_word)
        first, *others = [found for found in own if found.range] or own[:1]
        distinct = {level_key(value): value for value in values}
        first = replace(first, values=tuple(distinct.values()), missing=missing)
        merged += [replace(found, label=label) for found in (first, *others)]
    return tuple(found for found in merged if found.range or found.values or found.missing)

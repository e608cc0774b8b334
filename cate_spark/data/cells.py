"""The reading of an Arrow column's cells as numbers, dates or levels (the values of a category).

A value is read the same way from a numeric, date or boolean column as from a text column. A level's key is its
canonical spelling, so that `Yes` and `yes`, or `7` and `7.0`, are one level.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.errors import DataError

_Array: TypeAlias = "pa.Array | pa.ChunkedArray"

MISSING_WORDS = (
    *("", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "none", "\\n", "?", ".", "-", "--", "–", "—"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
    *(sign + word for sign in ("", "+", "-") for word in ("inf", "infinity")),
)
_USUALLY_MISSING = [*MISSING_WORDS, *map(str.upper, MISSING_WORDS)]
TYPOGRAPHIC = "\N{NO-BREAK SPACE}’", " '"  # typographic characters, and the plain ones that replace them

# Python and Arrow read these patterns alike.
PLAIN_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_GAP = "[ \u00a0\u202f]"
_GROUPED = (
    rf"[1-9][0-9]{{0,2}}(?:(?:,[0-9]{{3}})+|(?:{_GAP}[0-9]{{3}})+|(?:['’][0-9]{{3}})+)"
    r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # lakhs and crores
)
_DIGITS = rf"(?:(?:[0-9]+|{_GROUPED})(?:\.[0-9]*)?|\.[0-9]+)"
_CURRENCY = rf"(?:[$€£¥₹]{_GAP}*)"
_AMOUNT = rf"(?:{_CURRENCY}{_DIGITS}|{_DIGITS}(?:{_GAP}?[%$€£¥₹])?)"
_STYLED_NUMBER = (
    rf"[-−+]?{_AMOUNT}|{_CURRENCY}[-−+]{_DIGITS}|{_DIGITS}-"
    rf"|\({_AMOUNT}\)|{_CURRENCY}\({_DIGITS}\)"
)
_NEGATIVE_SIGN = "[-−(]"
_DECORATION = "[^0-9.]+"

# As a level, "12E3" is a code; "1.2E3" and "1e+16" are how programs print numbers.
_NUMBER_LEVEL = re.compile(r"[+-]?(?:[0-9]+\.[0-9]+e[+-]?|[0-9]+e[+-])[0-9]{1,3}")
_COMMA_LEVEL = re.compile(r"-?[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})|-?0,[0-9]+")  # 7,0 can only be 7.0
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR, _DAY = "(?P<year>[0-9]{4})", "(?P<day>[0-9]{1,2})"
_MONTH, _MONTH_NAME = "(?P<month>[0-9]{1,2})", f"(?P<month>{'|'.join(_MONTHS)})[a-z]*"
_TIME = (
    r"(?:[t :](?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?) ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<sign>[+-])(?P<hours>[0-9]{2}):?(?P<minutes>[0-9]{2})?)?)?"
)
_WEEKDAY = "(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_MOMENTS = [
    re.compile(_WEEKDAY + date + _TIME)
    for date in (
        f"{_YEAR}[-/]{_MONTH}[-/]{_DAY}",
        rf"{_DAY}\.{_MONTH}\.{_YEAR}",
        f"{_DAY}[-/ ]?{_MONTH_NAME}[-/ ]?{_YEAR}",
        f"{_MONTH_NAME} {_DAY},? {_YEAR}",
    )
]
_DATE_IN_DOUBT = r"\s*[0-9]{1,2}(?:/[0-9]{1,2}/(?:[0-9]{2}){1,2}|-[0-9]{1,2}-[0-9]{4})(?:\s.*)?"
_ANY_MONTH = "|".join(
    [*_MONTHS, "january|february|march|april|june|july|august|(?:septem|octo|novem|decem)ber"]
)
_LIKE_A_DATE = re.compile(
    rf"(?:.*[^a-z])?(?:{_ANY_MONTH})[-/., ]*[0-9]{{2}}.*"
    r"|[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{2,4}(?:[^0-9].*)?"
    r"|(?:19|20)[0-9]{2}[-/][01][0-9]|[01]?[0-9][-/](?:19|20)[0-9]{2}"
    r"|(?:19|20)[0-9]{2}(?:-?[qwm][0-9]{1,2}|[0-9]{4}t[0-9]{4}.*|年.*)|[0-9]{1,2}\.? \w+\.? (?:19|20)[0-9]{2}"
)
_TRUTH = {"true": "1", "false": "0"}
_FLOAT32_DIGITS = 7
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all that a double holds exactly
_TICKS_A_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


class Levels(NamedTuple):
    """A dictionary-encoded column: its distinct spellings, their keys, and each cell's index into both lists."""

    indices: Ints  # into the two lists; -1 where the cell is null, NaN or blank
    keys: list[str]  # canonical, so two spellings of one level repeat its key
    spellings: list[str]

    def map(self, of_key: Callable[[str], Any], empty: Any, dtype: type | None = None) -> np.ndarray:
        """Returns an array with `of_key(key)` for each cell, and `empty` for a cell that is null, NaN or blank."""
        return np.array([*map(of_key, self.keys), empty], dtype)[self.indices]


def to_numbers(cells: _Array) -> tuple[Floats, Flags]:
    """Returns floats (NaN where empty or unreadable) and a mask of the unreadable cells. Both may be read-only."""
    cells = _simple_array(cells)
    unreadable = np.zeros(len(cells), bool)
    if pa.types.is_decimal(cells.type) and 0 <= cells.type.scale <= cells.type.precision <= 15:
        # Arrow's cast can miss the nearest double, which is what the same digits give as text.
        return np.round(_doubles(cells), cells.type.scale), unreadable
    if pa.types.is_float32(cells.type):
        values = _as_written(cells.to_numpy(zero_copy_only=False))
    elif _is_number_or_boolean(cells.type):
        values = _doubles(cells)
    else:
        values, unreadable = _parse_numbers(_as_text(cells))
    infinite = np.isinf(values)
    return np.where(infinite, np.nan, values) if infinite.any() else values, unreadable


def to_days(cells: _Array) -> tuple[Floats, Flags]:
    """Returns the days since 1970 in UTC, with the time of day as a fraction, and a mask of the unreadable cells."""
    cells = _simple_array(cells)
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    elif not pa.types.is_timestamp(cells.type):
        text = _as_text(cells)
        cells = _cast_or_none(text, pa.timestamp("us"))
        if cells is None:
            cells = _cast_or_none(text, pa.timestamp("us", "UTC"))
        if cells is None:
            return _parse_days(text)
    return _doubles(cells.view(pa.int64())) / _TICKS_A_DAY[cells.type.unit], np.zeros(len(cells), bool)


def to_levels(cells: _Array, exact: bool = False) -> Levels:
    """Returns the cells as levels. With `exact`, a key is the spelling itself, so 042 and 42 differ."""
    cells = _simple_array(cells)
    if not (pa.types.is_integer(cells.type) or cells.type in (pa.float32(), pa.float64())):
        cells = _as_text(cells)
    distinct, indices = _distinct(cells)
    filled = is_filled(distinct)
    if not filled.all():
        renumbered = np.append(np.where(filled, np.cumsum(filled) - 1, -1), -1)
        distinct, indices = pc.filter(distinct, filled), renumbered[indices]
    spellings = [spelling.strip() for spelling in _as_text(distinct).to_pylist()]
    return Levels(indices, spellings if exact else list(map(_key, spellings)), spellings)


def to_text(cells: _Array) -> pa.Array:
    """Returns the cells as text, which is null where they are null, NaN or blank."""
    cells = _simple_array(cells)
    return pc.if_else(is_filled(cells), _as_text(cells).cast(pa.string()), None)


def exact_text(cells: _Array) -> pa.Array:
    """Returns the cells as text that is the same from every file format: 7.0 is "7", and 12:00:00.000 is "12:00:00"."""
    cells = _simple_array(cells)
    if pa.types.is_timestamp(cells.type):
        return pc.replace_substring_regex(_as_text(cells), r"(\.\d*[1-9])0*$|\.0*$", r"\1")
    if not pa.types.is_floating(cells.type):
        return cells.cast(pa.string())
    values = _doubles(cells)
    is_whole = (values == np.rint(values)) & (np.abs(values) < 1e18)
    whole = pa.array(np.where(is_whole, values, 0).astype(np.int64), mask=~is_whole).cast(pa.string())
    return pc.coalesce(whole, pc.if_else(is_whole | np.isnan(values), None, cells).cast(pa.string()))


def level_key(value: object, exact: bool = False) -> str:
    """Returns the key that `to_levels` gives to a cell holding this value."""
    spelling = "" if value is None else str(value).strip()
    return spelling if exact else _key(spelling)


def is_missing_word(spelling: str) -> bool:
    return spelling.lower() in MISSING_WORDS


def is_minus_sign(spelling: str, levels: Iterable[str]) -> bool:
    """Returns whether this is a dash that means minus and not missing, as its column also has the level `+`."""
    return bool(re.fullmatch("[-–—]+", spelling)) and any(set(level) == {"+"} for level in levels)


def looks_like_a_date(spelling: str) -> bool:
    """Returns whether the text seems to be a date in any format, even one that `to_days` cannot read."""
    return bool(_LIKE_A_DATE.fullmatch(spelling.lower()))


def dates_in_doubt(cells: _Array) -> Flags:
    """Returns which cells are dates such as 01/02/2024, which cannot be read until their format is stated."""
    return _np_mask(_matches_in_full(_as_text(_simple_array(cells)), _DATE_IN_DOUBT))


def guess_kind(cells: _Array) -> Literal["number", "date", "category"]:
    """Returns the kind of the column, by its type or else by what most of its cells can be read as."""
    cells = _simple_array(cells)
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        return "date"
    if _is_number_or_boolean(cells.type) or _mostly_readable(*to_numbers(cells)):
        return "number"
    days, unreadable = to_days(cells)
    # 01/02/2024 is surely a date, and better refused as one than learnt as a category.
    in_doubt = dates_in_doubt(cells)
    return "date" if _mostly_readable(np.where(in_doubt, 0, days), unreadable & ~in_doubt) else "category"


def is_filled(cells: _Array) -> Flags:
    """Returns which cells are not null, NaN or blank."""
    cells = _simple_array(cells)
    if _is_text(cells.type):
        return _np_mask(pc.and_(pc.invert(pc.utf8_is_space(cells)), pc.binary_length(cells).cast(pa.bool_())))
    return ~cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def has_value(cells: _Array) -> Flags:
    """Returns which cells are not null, NaN, blank or a word for a missing value, such as NA or NULL."""
    cells = _simple_array(cells)
    if not _is_text(cells.type):
        return is_filled(cells)
    distinct, indices = _distinct(cells)
    words = pc.utf8_lower(pc.utf8_trim_whitespace(distinct))
    return np.append(~_np_mask(pc.is_in(words, pa.array(MISSING_WORDS, words.type))), False)[indices]


def duration_in_days(durations: pa.Array) -> pa.Array:
    """Returns durations as numbers of days, which are the same whatever unit they were stored in."""
    microseconds = durations.cast(pa.duration("us"), safe=False).cast(pa.int64())
    return pc.divide(microseconds.cast(pa.float64(), safe=False), _TICKS_A_DAY["us"])


def _as_written(singles: np.ndarray) -> np.ndarray:
    """Returns float32s as doubles, so that 0.7 stays 0.7 and not 0.699999988. A cast through text is far slower."""
    with np.errstate(all="ignore"):
        decimals = _FLOAT32_DIGITS - 1 - np.floor(np.log10(np.abs(singles)))
        scale = _POWERS_OF_TEN.take(decimals.astype(np.intp), mode="clip")
        rounded = np.rint(singles * scale) / scale
        return np.where(rounded.astype(np.float32) == singles, rounded, singles)


def _mostly_readable(values: np.ndarray, unreadable: np.ndarray) -> bool:
    """Returns whether 95% of the non-empty cells were parsed, or over half were and gave over 20 distinct values."""
    read = values[~np.isnan(values)]
    given = len(read) + int(unreadable.sum())
    return len(read) >= 0.95 * given or (2 * len(read) > given and len(np.unique(read)) > 20)


def _parse_numbers(text: pa.Array) -> tuple[Floats, Flags]:
    """Returns the values, NaN where empty or unreadable, and a mask of the unreadable."""
    unreadable = np.zeros(len(text), bool)
    clean = _cast_or_none(text, pa.float64())
    if clean is None:
        missing = pc.is_in(text, pa.array(_USUALLY_MISSING, text.type))
        clean = _cast_or_none(pc.if_else(missing, pa.scalar(None, text.type), text), pa.float64())
    if clean is not None:
        return _doubles(clean), unreadable
    odd = _np_mask(pc.invert(_matches_in_full(text, PLAIN_NUMBER)))
    values = np.full(len(text), np.nan)
    values[~odd] = _doubles(pc.filter(text, ~odd))
    distinct, indices = _distinct(pc.filter(text, odd))
    odd_values, odd_unreadable = _parse_odd_numbers(distinct)
    values[odd], unreadable[odd] = odd_values[indices], odd_unreadable[indices]
    return values, unreadable


def _parse_odd_numbers(text: pa.Array) -> tuple[Floats, Flags]:
    """Returns the values and a mask of the unreadable, for text such as `$1,200`, `(5)`, `true` and padded numbers."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    values = np.full(len(text), np.nan)
    styled = _np_mask(_matches_in_full(text, _STYLED_NUMBER))
    amounts = pc.filter(text, styled)
    signs = np.where(_np_mask(pc.match_substring_regex(amounts, _NEGATIVE_SIGN)), -1.0, 1.0)
    values[styled] = signs * _doubles(pc.replace_substring_regex(amounts, _DECORATION, ""))
    padded = _np_mask(_matches_in_full(text, PLAIN_NUMBER))
    values[padded] = _doubles(pc.filter(text, padded))
    for word, digit in _TRUTH.items():
        values[_np_mask(pc.equal(text, word))] = float(digit)
    return values, np.isnan(values) & ~_np_mask(pc.is_in(text, pa.array(MISSING_WORDS, text.type)))


def _parse_days(text: pa.Array) -> tuple[Floats, Flags]:
    """Returns the days since 1970, NaN where empty or unreadable, and a mask of the unreadable."""
    distinct, indices = _distinct(text)
    words = [*(word.strip().lower() for word in distinct.to_pylist()), ""]  # index -1 finds the last
    days = np.array([_day(word) for word in words])
    unreadable = np.isnan(days) & np.array([word not in MISSING_WORDS for word in words])
    return days[indices], unreadable[indices]


def _day(word: str) -> float:
    """Returns the days since 1970 of a date or time in lower case, or NaN if it cannot be read."""
    found = next(filter(None, (moment.fullmatch(word) for moment in _MOMENTS)), None)
    if not found:
        return np.nan
    part = found.groupdict("")
    month = _MONTHS.index(part["month"]) + 1 if part["month"] in _MONTHS else int(part["month"])
    hour = int(part["hour"] or 0)
    if part["half"]:
        hour = hour % 12 + 12 * (part["half"] == "pm")
    minutes_ahead = int(part["sign"] + "1") * (60 * int(part["hours"] or 0) + int(part["minutes"] or 0))
    iso_text = f"{part['year']}-{month:02}-{part['day']:0>2}T{hour:02}{part['rest'][:13]}"
    try:
        local = np.datetime64(iso_text, "us")
    except ValueError:  # the 30th of February
        return np.nan
    return float((local - np.timedelta64(minutes_ahead, "m")).astype(np.int64) / _TICKS_A_DAY["us"])


@lru_cache(maxsize=1 << 16)
def _key(spelling: str) -> str:
    """Returns the canonical spelling of a level: case-folded, with numbers, dates and booleans in one form each."""
    word = unicodedata.normalize("NFC", spelling.casefold()).translate(str.maketrans(*TYPOGRAPHIC))
    if _NUMBER_LEVEL.fullmatch(word) or _COMMA_LEVEL.fullmatch(word):
        return _number_key(word.replace(",", "."))
    if re.fullmatch(_STYLED_NUMBER, word):
        return _number_key(("-" if re.search(_NEGATIVE_SIGN, word) else "") + re.sub(_DECORATION, "", word))
    if not np.isnan(days := _day(word)):
        return str(np.datetime64(round(days * _TICKS_A_DAY["ms"]), "ms")).removesuffix("T00:00:00.000")
    return _TRUTH.get(word, word)


def _number_key(digits: str) -> str:
    """Returns the number spelt with no exponent and no needless zeros, such as 7 for 07.0."""
    whole, _, fraction = f"{Decimal(digits):f}".partition(".")
    key = f"{whole}.{fraction.rstrip('0')}".rstrip(".")
    return "0" if key == "-0" else key


def _simple_array(cells: _Array) -> pa.Array:
    """Returns one contiguous array of a simple type, and raises a DataError for lists, structs and bytes."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    kind = cells.type
    if pa.types.is_nested(kind) or "binary" in str(kind):
        raise DataError(f"Its type is {kind}, but only numbers, text, booleans and dates can be used.")
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_duration(kind):
        return duration_in_days(cells)
    return cells.cast(pa.large_string()) if str(kind) == "string_view" else cells


def _as_text(cells: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(cells.type):
        cells = cells.view(pa.timestamp(cells.type.unit))  # as UTC, with no need of a time zone database
    return cells if _is_text(cells.type) else cells.cast(pa.string())


def _cast_or_none(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        text[:64].cast(kind)  # Arrow builds an error message for every bad cell, so fail on a few first
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def _distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns the distinct values, and each cell's index among them, which is -1 for null."""
    encoded = cells.dictionary_encode()
    return encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()


def _matches_in_full(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def _doubles(cells: pa.Array) -> np.ndarray:
    """Returns the cells as float64, with NaN for null."""
    if cells.null_count == len(cells):
        return np.full(len(cells), np.nan)
    doubles = cells.cast(pa.float64(), safe=False)
    if not doubles.null_count:
        return doubles.to_numpy(zero_copy_only=False)
    # Setting every bit of a null makes it NaN. Arrow's own conversion branches, and takes six times as long.
    validity, data = doubles.buffers()
    start, end = doubles.offset, doubles.offset + len(doubles)
    is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=end, bitorder="little")[start:]
    bits = np.frombuffer(data, np.int64, end)[start:]
    return (bits | (is_valid.view(np.int8) - 1)).view(np.float64)


def _np_mask(flags: pa.Array) -> Flags:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _is_number_or_boolean(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)

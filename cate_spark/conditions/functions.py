"""Spark's functions of numbers, text and dates, each as SQL that cannot fail and as NumPy with the same result.

The patterns of LIKE, RLIKE and `to_date`, as regular expressions for Python.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any, NamedTuple

import numpy as np

from cate_spark.conditions.terms import Kind, NeedsSparkError, Term, constant, for_each, only_where, operation
from cate_spark.conditions.views import MICROSECONDS_A_DAY, View, to_level
from cate_spark.data.cells import PLAIN_NUMBER, TYPOGRAPHIC

# The pieces of a regular expression that mean the same to Java and to Python, but for `.` and `$`.
_ESCAPE = r"\\[dDsSwWtnr]|\\[^0-9A-Za-z]"
_SHARED_PIECE = re.compile(
    rf"{_ESCAPE}|\[\^?(?!\^)(?:{_ESCAPE}|(?!&&|--|\|\||~~)[^\[\]\\])+\]|\((?:\?[:=!]|(?!\?))"
    r"|(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??(?![*+?{])|[^\\\[({*+?]"
)
_LINE_ENDS = "\n\r\x85\u2028\u2029"
_AS_IN_JAVA = {".": f"[^{_LINE_ENDS}]", "$": f"(?=(?:\r\n|(?<!\r)\n|[{_LINE_ENDS[1:]}])?\\Z)"}
_DATE_PARTS = ("y", "M", "d", "H", "m", "s")


def like_regex(pattern: str, escape: str) -> re.Pattern[str]:
    pieces = []
    for piece in re.findall(f"{re.escape(escape)}.?|.", pattern, re.S):
        if piece[0] != escape:
            pieces.append({"%": ".*", "_": "."}.get(piece) or re.escape(piece))
        elif piece[1:] in ("%", "_", escape):
            pieces.append(re.escape(piece[1]))
        else:
            raise NeedsSparkError(f"the LIKE pattern {pattern!r}")
    return re.compile("".join(pieces), re.S)


def java_regex(pattern: str) -> re.Pattern[str]:
    body = pattern.removeprefix("(?i)")
    pieces = _SHARED_PIECE.findall(body)
    refusal = NeedsSparkError(f"RLIKE with the pattern {pattern!r}")
    if "".join(pieces) != body:
        raise refusal
    flags = re.ASCII if body == pattern else re.ASCII | re.IGNORECASE
    try:
        return re.compile("".join(_AS_IN_JAVA.get(piece, piece) for piece in pieces), flags)
    except re.error:
        raise refusal from None


def date_regex(date_format: str) -> tuple[str, str]:
    """Returns a regular expression for dates in this format, and a replacement that puts the year first.

    Both are for Java, whose `$1` is Python's `\\1`. The format may have only numbers, such as `dd/MM/yyyy`.
    """
    pieces = re.findall(r"yyyy|MM?|dd?|HH?|mm|ss|'T'|[-/.: ]", date_format)
    parts = [piece[0] for piece in pieces if piece[0] in _DATE_PARTS]
    if "".join(pieces) != date_format or sorted(parts) != sorted(_DATE_PARTS[: max(len(parts), 1)]):
        raise NeedsSparkError(f"the date format {date_format!r}")
    digits = "([0-9]{2})" if re.search("yM|My|Md|dM|dy|yd", date_format) else "([0-9]{1,2})"
    shapes = {"y": "([0-9]{4})", **dict.fromkeys(_DATE_PARTS[1:], digits), "'": "T"}
    regex = "".join(shapes.get(piece[0], f"[{piece}]") for piece in pieces)
    defaults = zip(_DATE_PARTS, "011000", strict=True)
    groups = [f"${parts.index(part) + 1}" if part in parts else default for part, default in defaults]
    return f"^{regex}$", "{}-{}-{} {}:{}:{}".format(*groups)


_EPOCH = datetime(1970, 1, 1)
_ISO_DATE = (
    r"([0-9]{4})(?:-([0-9]{1,2})(?:-([0-9]{1,2})"
    r"(?:[ T]([0-9]{1,2}):([0-9]{1,2})(?::([0-9]{1,2})(?:\.([0-9]{1,6}))?)?)?)?)?"
)
_MOST_DAYS, _MOST_MONTHS = 1e6, 3e4  # a longer step gives null, where Spark might overflow


class Function(NamedTuple):
    """The view in which a function reads each of its arguments, and its term from theirs."""

    views: tuple[View, ...]
    apply: Callable[..., Term]


# Numbers


def _arithmetic(sql: str, function: Callable[..., np.ndarray]) -> Callable[..., Term]:
    return operation("number", f"nanvl({sql}, NULL)", function, is_inexact=True)


def _without_zero(values: np.ndarray) -> np.ndarray:
    return np.where(values == 0, np.nan, values)


def _within(limit: float, values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < limit, values, np.nan)


def _logarithm(name: str, function: Callable[..., np.ndarray]) -> Callable[..., Term]:
    return _arithmetic(f"{name}({{0}})", lambda values: function(_without_zero(values)))


def _power(bases: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(bases) | np.isnan(exponents), np.nan, np.power(bases, exponents))


def _whole(name: str, function: Callable[..., np.ndarray]) -> Callable[..., Term]:
    return operation(
        "number", f"double({name}({{0}}))", lambda values: np.clip(function(values), -(2.0**63), 2.0**63)
    )


def below(limit: float, number: Term) -> Term:
    """The number where its size is under the limit, and else null."""
    return operation("number", f"if(abs({{0}}) < {limit:e}, {{0}}, NULL)", lambda x: _within(limit, x))(
        number
    )


def truncated(number: Term, sql_type: str = "BIGINT", bits: int = 64) -> Term:
    def whole(values: np.ndarray) -> np.ndarray:
        values = np.trunc(values)
        return np.where((values >= -(2.0 ** (bits - 1))) & (values <= 2 ** (bits - 1) - 1.0), values, np.nan)

    return operation("number", f"double(try_cast({{0}} AS {sql_type}))", whole)(number)


def rounded(number: Term, decimals: int) -> Term:
    """Spark rounds a number as it is written in decimals, and a half away from zero."""
    step, context = Decimal(1).scaleb(-decimals), Context(prec=400, rounding=ROUND_HALF_UP)

    def half_up(value: float) -> float:
        return float(context.quantize(Decimal(repr(value)), step)) if np.isfinite(value) else value

    return operation("number", f"round({{0}}, {decimals})", for_each(half_up, "number"))(number)


def long_remainder(text: Term, divisor: int) -> Term:
    """The remainder of a whole number with more digits than a double holds, such as an id, and else null."""

    def remainder(digits: str) -> float | None:
        return int(digits) % divisor if digits else None

    sql = f"double(try_cast({{0}} AS DECIMAL(38)) % {divisor})"
    return operation("number", sql, for_each(remainder, "number"))(_if_written_as("[0-9]{16,38}", text))


add = _arithmetic("{0} + {1}", np.add)
subtract = _arithmetic("{0} - {1}", np.subtract)
multiply = _arithmetic("{0} * {1}", np.multiply)
divide = _arithmetic("try_divide({0}, {1})", lambda a, b: a / _without_zero(b))
remainder = _arithmetic("{0} % nullif({1}, 0D)", np.fmod)
negative = operation("number", "- {0}", np.negative)
number_to_truth = operation("truth", "{0} <> 0D", lambda values: np.abs(np.sign(values)))
truth_to_number = operation("number", "double({0})", lambda values: values)


# Text


def _of_text(kind: Kind, sql: str, function: Callable[..., Any]) -> Callable[..., Term]:
    return operation(kind, f"double({sql})" if kind == "number" else sql, for_each(function, kind))


def _slice(text: str, position: float, length: float = 1e9) -> str:
    start = int(position) - 1 if position >= 1 else len(text) + int(position) if position <= -1 else 0
    return text[max(start, 0) : max(start + int(length), 0)]


def _by_position(sql: str, function: Callable[..., str]) -> Callable[..., Term]:
    apply = _of_text("text", sql, function)
    return lambda text, *numbers: apply(text, *(below(1e9, number) for number in numbers))


def _if_written_as(regex: str, text: Term) -> Term:
    """The text without surrounding spaces if the regular expression matches all of it, and else empty text."""
    whole = re.compile(f" *({regex}) *")

    def extract(value: str, _: str) -> str:
        return found[1] if (found := whole.fullmatch(value)) else ""

    return _of_text("text", "regexp_extract({0}, {1}, 1)", extract)(
        text, constant("text", rf"^{whole.pattern}\z")
    )


def like(text: Term, pattern: str, escape: str, ignores_case: bool) -> Term:
    if ignores_case:
        text, pattern = _lower(text), pattern.lower()
    regex = like_regex(pattern, escape)
    test = _of_text(
        "truth",
        "{0} LIKE {1} ESCAPE '" + re.sub(r"(['\\])", r"\\\1", escape) + "'",
        lambda value, _: bool(regex.fullmatch(value)),
    )
    return test(text, constant("text", pattern))


def rlike(text: Term, pattern: str) -> Term:
    regex = java_regex(pattern)
    test = _of_text("truth", "{0} RLIKE {1}", lambda value, _: bool(regex.search(value)))
    return test(text, constant("text", pattern))


def text_to_number(text: Term) -> Term:
    parse = _of_text("number", "try_cast({0} AS DOUBLE)", lambda value: float(value) if value else None)
    return parse(_if_written_as(PLAIN_NUMBER, text))


_lower = _of_text("text", "lower({0})", str.lower)
concatenate = _of_text("text", "concat({all})", lambda *texts: "".join(texts))
text_to_level = _of_text("text", 'translate(lower({{0}}), "{}", "{}")'.format(*TYPOGRAPHIC), to_level)


# Dates


def microseconds_of(moment: datetime) -> float:
    return float((moment - _EPOCH) // timedelta(microseconds=1))


def _days(dates: np.ndarray) -> np.ndarray:
    return dates // MICROSECONDS_A_DAY


def _months(dates: np.ndarray) -> np.ndarray:
    """The whole months since January 1970."""
    return _in_unit(_days(dates), "D", "M")


def _first_day(months: np.ndarray) -> np.ndarray:
    return _in_unit(months, "M", "D")


def _in_unit(counts: np.ndarray, unit: str, new_unit: str) -> np.ndarray:
    moments = np.nan_to_num(counts).astype(np.int64).astype(f"datetime64[{unit}]")
    return np.where(np.isnan(counts), np.nan, moments.astype(f"datetime64[{new_unit}]").astype(np.int64))


def _day_of_month(dates: np.ndarray) -> np.ndarray:
    return _days(dates) - _first_day(_months(dates)) + 1


def _last_day(months: np.ndarray) -> np.ndarray:
    return _first_day(months + 1) - 1


def _months_later(dates: np.ndarray, count: np.ndarray) -> np.ndarray:
    months = _months(dates) + np.trunc(count)
    days = np.minimum(_first_day(months) + _day_of_month(dates) - 1, _last_day(months))
    return days * MICROSECONDS_A_DAY + dates % MICROSECONDS_A_DAY


def _months_between(end: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Whole months between equal days or two last days of the month. Otherwise a day is 1/31 of a month."""
    months, days = _months(end) - _months(start), _day_of_month(end) - _day_of_month(start)
    both_last = (_days(end) == _last_day(_months(end))) & (_days(start) == _last_day(_months(start)))
    seconds = days * 86_400 + end % MICROSECONDS_A_DAY // 1e6 - start % MICROSECONDS_A_DAY // 1e6
    return np.where(
        (days == 0) | both_last, months, np.floor((months + seconds / (31 * 86_400)) * 1e8 + 0.5) / 1e8
    )


def _date_part(name: str, function: Callable[[np.ndarray], np.ndarray]) -> Function:
    return Function(("period",), operation("number", f"double({name}({{0}}))", function))


def _parse_iso_date(text: str) -> float | None:
    if not (found := re.fullmatch(_ISO_DATE, text)):
        return None
    year, month, day, hour, minute, second = (int(found[at] or at < 4) for at in range(1, 7))
    fraction = int((found[7] or "").ljust(6, "0"))
    try:
        return microseconds_of(datetime(year, month, day, hour, minute, second, fraction))
    except ValueError:  # the 30th of February
        return None


def text_to_date(text: Term) -> Term:
    parse = _of_text("date", "try_cast({0} AS TIMESTAMP_NTZ)", _parse_iso_date)
    return parse(_if_written_as(f"(?!0000){_ISO_DATE}", text))


def date_in_format(text: Term, date_format: str) -> Term:
    """A date with its year first is read too, since the table's reader may have rewritten the cell already."""
    regex, replacement = date_regex(date_format)
    compiled, template = re.compile(regex), replacement.replace("$", "\\")
    rewrite = _of_text("text", "regexp_replace({all})", lambda value, *_: compiled.sub(template, value))
    text = rewrite(text, constant("text", regex), constant("text", replacement))
    return only_where(rlike(text, "^[0-9]{4}-[0-9]+-"), text_to_date(text))


def days_later(dates: Term, days: Term) -> Term:
    def later(start: np.ndarray, count: np.ndarray) -> np.ndarray:
        step = count * MICROSECONDS_A_DAY
        return start + np.where(np.abs(step) % 1 == 0.5, step + np.sign(step) / 2, np.rint(step))

    return operation("date", "{0} + INTERVAL 1 DAY * {1}", later)(dates, below(_MOST_DAYS, days))


def months_later(dates: Term, months: Term) -> Term:
    return operation("date", "{0} + make_ym_interval(0, int({1}))", _months_later)(
        dates, below(_MOST_MONTHS, months)
    )


def today() -> Term:
    """The date on this machine. It is asked anew for each evaluation, because terms are cached."""

    def midnight() -> Term:
        return constant("date", microseconds_of(datetime.combine(date.today(), datetime.min.time())))

    return Term("date", midnight().sql, lambda records: midnight().compute(records))


def now() -> Term:
    def moment() -> Term:
        return constant("date", time.time_ns() // 1000)

    return Term("date", moment().sql, lambda records: moment().compute(records))


start_of_day = operation("date", "CAST(date({0}) AS TIMESTAMP_NTZ)", lambda x: _days(x) * MICROSECONDS_A_DAY)
unix_seconds = operation(
    "number", "double(CAST({0} - TIMESTAMP_NTZ '1970-01-01' AS DECIMAL(24, 6)))", lambda x: x / 1e6
)
days_between = _arithmetic(
    "double(CAST({0} - {1} AS DECIMAL(24, 6))) / 86400", lambda a, b: (a - b) / 1e6 / 86_400
)

_NUMBER: tuple[View, ...] = ("number",)
_TEXT: tuple[View, ...] = ("text",)
_DATE: tuple[View, ...] = ("period",)

# Each key has the names of one function. A function with an optional argument has an entry for each form.
_FUNCTIONS: list[tuple[str, Function]] = [
    ("abs", Function(_NUMBER, operation("number", "abs({0})", np.abs))),
    ("sign signum", Function(_NUMBER, operation("number", "sign({0})", np.sign))),
    ("floor", Function(_NUMBER, _whole("floor", np.floor))),
    ("ceil ceiling", Function(_NUMBER, _whole("ceil", np.ceil))),
    ("sqrt", Function(_NUMBER, _arithmetic("sqrt({0})", np.sqrt))),
    ("exp", Function(_NUMBER, _arithmetic("exp({0})", np.exp))),
    ("ln log", Function(_NUMBER, _logarithm("ln", np.log))),
    ("log10", Function(_NUMBER, _logarithm("log10", np.log10))),
    ("pow power", Function(_NUMBER * 2, _arithmetic("pow({0}, {1})", _power))),
    ("try_divide", Function(_NUMBER * 2, divide)),
    ("lower lcase", Function(_TEXT, _lower)),
    ("upper ucase", Function(_TEXT, _of_text("text", "upper({0})", str.upper))),
    ("trim btrim", Function(_TEXT, _of_text("text", "trim({0})", lambda text: text.strip(" ")))),
    ("ltrim", Function(_TEXT, _of_text("text", "ltrim({0})", lambda text: text.lstrip(" ")))),
    ("rtrim", Function(_TEXT, _of_text("text", "rtrim({0})", lambda text: text.rstrip(" ")))),
    ("length len char_length character_length", Function(_TEXT, _of_text("number", "length({0})", len))),
    ("substr substring", Function(_TEXT + _NUMBER, _by_position("substr({0}, int({1}))", _slice))),
    (
        "substr substring",
        Function(_TEXT + _NUMBER * 2, _by_position("substr({0}, int({1}), int({2}))", _slice)),
    ),
    (
        "left",
        Function(_TEXT + _NUMBER, _by_position("left({0}, int({1}))", lambda text, n: _slice(text, 1, n))),
    ),
    (
        "right",
        Function(
            _TEXT + _NUMBER, _by_position("right({0}, int({1}))", lambda text, n: text[-int(n) :] * (n >= 1))
        ),
    ),
    ("startswith", Function(_TEXT * 2, _of_text("truth", "startswith({all})", str.startswith))),
    ("endswith", Function(_TEXT * 2, _of_text("truth", "endswith({all})", str.endswith))),
    ("contains", Function(_TEXT * 2, _of_text("truth", "contains({all})", str.__contains__))),
    (
        "instr",
        Function(_TEXT * 2, _of_text("number", "instr({all})", lambda text, part: text.find(part) + 1)),
    ),
    (
        "replace",
        Function(
            _TEXT * 3,
            _of_text(
                "text", "replace({all})", lambda text, old, new: text.replace(old, new) if old else text
            ),
        ),
    ),
    ("year", _date_part("year", lambda x: _months(x) // 12 + 1970)),
    ("quarter", _date_part("quarter", lambda x: _months(x) % 12 // 3 + 1)),
    ("month", _date_part("month", lambda x: _months(x) % 12 + 1)),
    ("day dayofmonth", _date_part("day", _day_of_month)),
    ("dayofyear", _date_part("dayofyear", lambda x: _days(x) - _first_day(_months(x) // 12 * 12) + 1)),
    ("dayofweek", _date_part("dayofweek", lambda x: (_days(x) + 4) % 7 + 1)),
    ("weekday", _date_part("weekday", lambda x: (_days(x) + 3) % 7)),
    ("hour", _date_part("hour", lambda x: x // 3_600e6 % 24)),
    ("minute", _date_part("minute", lambda x: x // 60e6 % 60)),
    ("to_date try_to_date", Function(_DATE, start_of_day)),
    ("to_timestamp try_to_timestamp to_timestamp_ntz", Function(_DATE, lambda dates: dates)),
    (
        "last_day",
        Function(
            _DATE,
            operation(
                "date",
                "CAST(last_day({0}) AS TIMESTAMP_NTZ)",
                lambda x: _last_day(_months(x)) * MICROSECONDS_A_DAY,
            ),
        ),
    ),
    (
        "datediff date_diff",
        Function(_DATE * 2, operation("number", "double(datediff({all}))", lambda a, b: _days(a) - _days(b))),
    ),
    ("months_between", Function(_DATE * 2, operation("number", "months_between({all})", _months_between))),
    ("date_add dateadd", Function(_DATE + _NUMBER, lambda x, n: days_later(start_of_day(x), truncated(n)))),
    ("date_sub", Function(_DATE + _NUMBER, lambda x, n: days_later(start_of_day(x), negative(truncated(n))))),
    ("add_months", Function(_DATE + _NUMBER, lambda x, n: months_later(start_of_day(x), n))),
    ("current_date curdate", Function((), today)),
    ("current_timestamp now", Function((), now)),
]
FUNCTIONS = {(name, len(each.views)): each for names, each in _FUNCTIONS for name in names.split()}

# The views in which the functions that only Spark has read their leading arguments.
_SPARK_VIEWS: list[tuple[str, tuple[View, ...]]] = [
    ("round bround log log2 log1p cbrt pmod mod try_mod try_multiply width_bucket floor ceil", _NUMBER * 4),
    ("split split_part lpad rpad initcap soundex translate regexp_extract regexp_replace regexp_like", _TEXT),
    ("concat concat_ws", _TEXT * 20),
    ("date_format trunc next_day weekofyear second months_between", _DATE),
    ("date_trunc date_part datepart", _TEXT + _DATE),
    ("datediff date_diff timestampdiff", _TEXT + _DATE * 2),
    ("dateadd date_add timestampadd", _TEXT + _NUMBER + _DATE),
    ("months_between", _DATE * 2),
]
SPARK_VIEWS = {name: views for names, views in _SPARK_VIEWS for name in names.split()}

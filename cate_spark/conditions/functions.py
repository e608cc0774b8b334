"""Spark SQL's number, text and date functions with NumPy twins, so a config's SQL conditions can run without Spark.

A term is one expression, as SQL that cannot fail and as NumPy code with the same result. An operation is a function
from terms to a term, and the helpers on arrays or strings are its NumPy side. A null number is NaN, and a date is in
microseconds since 1970. `FUNCTIONS`, at the end, finds an operation by its SQL name and its number of arguments.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any, NamedTuple

import numpy as np

from cate_spark.conditions import terms
from cate_spark.conditions.terms import Kind, NeedsSparkError, Operation, Term, constant, operation
from cate_spark.conditions.views import MICROSECONDS_A_DAY, Records, View, to_level
from cate_spark.data.cells import PLAIN_NUMBER, TYPOGRAPHIC

# The pieces of a regular expression that mean the same to Java and to Python, once `.` and `$` are translated.
_ESCAPE = r"\\[dDsSwWtnr]|\\[^0-9A-Za-z]"
_SHARED_PIECE = re.compile(
    rf"{_ESCAPE}|\[\^?(?!\^)(?:{_ESCAPE}|(?!&&|--|\|\||~~)[^\[\]\\])+\]|\((?:\?[:=!]|(?!\?))"
    r"|(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??(?![*+?{])|[^\\\[({*+?]"
)
_LINE_ENDS = "\n\r\x85\u2028\u2029"
_AS_IN_JAVA = {".": f"[^{_LINE_ENDS}]", "$": f"(?=(?:\r\n|(?<!\r)\n|[{_LINE_ENDS[1:]}])?\\Z)"}
_DATE_PARTS = ("y", "M", "d", "H", "m", "s")
_EPOCH = datetime(1970, 1, 1)
_ISO_DATE = (
    r"([0-9]{4})(?:-([0-9]{1,2})(?:-([0-9]{1,2})"
    r"(?:[ T]([0-9]{1,2}):([0-9]{1,2})(?::([0-9]{1,2})(?:\.([0-9]{1,6}))?)?)?)?)?"
)
_MOST_DAYS, _MOST_MONTHS = 1e6, 3e4  # a longer step gives null, where Spark might overflow


class Function(NamedTuple):
    """A function's operation on terms, and the view (number, text or date) in which it reads each argument."""

    views: tuple[View, ...]
    apply: Operation


# Numbers


def _arithmetic(sql: str, function: terms.ArrayFunction) -> Operation:
    """Returns a numeric operation in which NaN becomes null, and whose result may have a rounding error."""
    return operation("number", f"nanvl({sql}, NULL)", function, is_inexact=True)


def _zeros_to_nan(values: np.ndarray) -> np.ndarray:
    return np.where(values == 0, np.nan, values)


def _power_keeping_nulls(bases: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(bases) | np.isnan(exponents), np.nan, np.power(bases, exponents))


def _to_whole(name: str, function: terms.ArrayFunction) -> Operation:
    """Returns the operation of `floor` or `ceil`, whose result Spark limits to the range of a BIGINT."""
    return operation("number", f"double({name}({{0}}))", lambda x: np.clip(function(x), -(2.0**63), 2.0**63))


def below(limit: float, number: Term) -> Term:
    """Returns the number where its absolute value is under the limit, and null elsewhere."""
    sql = f"if(abs({{0}}) < {limit:e}, {{0}}, NULL)"
    return operation("number", sql, lambda values: np.where(np.abs(values) < limit, values, np.nan))(number)


def truncated(number: Term, sql_type: str = "BIGINT", bits: int = 64) -> Term:
    """Returns the number cast to an integer type of so many bits, and null where it does not fit."""

    def whole(values: np.ndarray) -> np.ndarray:
        values = np.trunc(values)
        return np.where((values >= -(2.0 ** (bits - 1))) & (values <= 2 ** (bits - 1) - 1.0), values, np.nan)

    return operation("number", f"double(try_cast({{0}} AS {sql_type}))", whole)(number)


def rounded(number: Term, decimals: int) -> Term:
    """Returns the number rounded as Spark does it: by its decimal digits, and a half away from zero."""
    step, context = Decimal(1).scaleb(-decimals), Context(prec=400, rounding=ROUND_HALF_UP)

    def half_up(value: float) -> float:
        return float(context.quantize(Decimal(repr(value)), step)) if np.isfinite(value) else value

    return operation("number", f"round({{0}}, {decimals})", terms.elementwise(half_up, "number"))(number)


def long_remainder(text: Term, divisor: int) -> Term:
    """Returns `text % divisor` where the text is 16 to 38 digits (an id too long for a double), and else null."""

    def remainder(digits: str) -> float | None:
        return int(digits) % divisor if digits else None

    sql = f"double(try_cast({{0}} AS DECIMAL(38)) % {divisor})"
    long_digits = _if_written_as("[0-9]{16,38}", text)
    return operation("number", sql, terms.elementwise(remainder, "number"))(long_digits)


add = _arithmetic("{0} + {1}", np.add)
subtract = _arithmetic("{0} - {1}", np.subtract)
multiply = _arithmetic("{0} * {1}", np.multiply)
divide = _arithmetic("try_divide({0}, {1})", lambda a, b: a / _zeros_to_nan(b))
remainder = _arithmetic("{0} % nullif({1}, 0D)", np.fmod)
negative = operation("number", "- {0}", np.negative)
number_to_truth = operation("truth", "{0} <> 0D", lambda values: np.abs(np.sign(values)))
truth_to_number = operation("number", "double({0})", lambda values: values)


# Text


def _elementwise(kind: Kind, sql: str, function: Callable[..., Any]) -> Operation:
    """Returns an operation that runs `sql` in Spark, and in NumPy calls `function` on each record that has no null."""
    return operation(kind, f"double({sql})" if kind == "number" else sql, terms.elementwise(function, kind))


def _slice(text: str, position: float, length: float = 1e9) -> str:
    """Returns Spark's `substr`. The first position is 1, and a negative one counts from the end."""
    start = int(position) - 1 if position >= 1 else len(text) + int(position) if position <= -1 else 0
    return text[max(start, 0) : max(start + int(length), 0)]


def _last_characters(text: str, length: float) -> str:
    return text[-int(length) :] if length >= 1 else ""


def _text_with_all_replaced(text: str, old: str, new: str) -> str:
    return text.replace(old, new) if old else text


def _by_position(sql: str, function: Callable[..., str]) -> Operation:
    """Returns an operation on a text and positions in it, such as `substr`. A huge position gives null."""
    apply = _elementwise("text", sql, function)
    return lambda text, *numbers: apply(text, *(below(1e9, number) for number in numbers))


def _if_written_as(regex: str, text: Term) -> Term:
    """Returns the text without surrounding spaces if the regular expression matches all of it, and else empty text."""
    whole = re.compile(f" *({regex}) *")

    def extract(value: str, _: str) -> str:
        return found[1] if (found := whole.fullmatch(value)) else ""

    pattern = constant("text", rf"^{whole.pattern}\z")
    return _elementwise("text", "regexp_extract({0}, {1}, 1)", extract)(text, pattern)


def like(text: Term, pattern: str, escape: str, ignores_case: bool) -> Term:
    """Returns the term of `text LIKE pattern`, or of ILIKE. Raises NeedsSparkError for a misplaced `escape`."""
    if ignores_case:
        text, pattern = _lower(text), pattern.lower()
    regex = _like_pattern_to_regex(pattern, escape)
    sql = "{0} LIKE {1} ESCAPE " + terms.quoted(escape)
    test = _elementwise("truth", sql, lambda value, _: bool(regex.fullmatch(value)))
    return test(text, constant("text", pattern))


def _like_pattern_to_regex(pattern: str, escape: str) -> re.Pattern[str]:
    pieces = []
    for piece in re.findall(f"{re.escape(escape)}.?|.", pattern, re.S):
        if piece[0] != escape:
            pieces.append({"%": ".*", "_": "."}.get(piece) or re.escape(piece))
        elif piece[1:] in ("%", "_", escape):
            pieces.append(re.escape(piece[1]))
        else:
            raise NeedsSparkError(f"the LIKE pattern {pattern!r}")
    return re.compile("".join(pieces), re.S)


def rlike(text: Term, pattern: str) -> Term:
    """Returns the term of `text RLIKE pattern`: whether the Java regular expression matches anywhere in the text."""
    regex = _java_regex(pattern)
    test = _elementwise("truth", "{0} RLIKE {1}", lambda value, _: bool(regex.search(value)))
    return test(text, constant("text", pattern))


def _java_regex(pattern: str) -> re.Pattern[str]:
    """Returns Python's form of a Java regular expression. Raises NeedsSparkError if the two might differ."""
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


def text_to_number(text: Term) -> Term:
    """Returns the number where the text is a plain one, such as -1.5, and null elsewhere."""
    parse = _elementwise("number", "try_cast({0} AS DOUBLE)", lambda value: float(value) if value else None)
    return parse(_if_written_as(PLAIN_NUMBER, text))


_lower = _elementwise("text", "lower({0})", str.lower)
concatenate = _elementwise("text", "concat({all})", lambda *texts: "".join(texts))
text_to_level = _elementwise("text", 'translate(lower({{0}}), "{}", "{}")'.format(*TYPOGRAPHIC), to_level)


# Dates


def _microseconds_since_1970(moment: datetime) -> float:
    return float((moment - _EPOCH) // timedelta(microseconds=1))


def _days(dates: np.ndarray) -> np.ndarray:
    """Returns the whole days since 1 January 1970."""
    return dates // MICROSECONDS_A_DAY


def _months(dates: np.ndarray) -> np.ndarray:
    """Returns the whole months since January 1970."""
    return _convert_time_unit(_days(dates), "D", "M")


def _first_day(months: np.ndarray) -> np.ndarray:
    """Returns the first day of each month, in days since 1970. The months count from January 1970."""
    return _convert_time_unit(months, "M", "D")


def _convert_time_unit(counts: np.ndarray, unit: str, new_unit: str) -> np.ndarray:
    moments = np.nan_to_num(counts).astype(np.int64).astype(f"datetime64[{unit}]")
    return np.where(np.isnan(counts), np.nan, moments.astype(f"datetime64[{new_unit}]").astype(np.int64))


def _day_of_month(dates: np.ndarray) -> np.ndarray:
    return _days(dates) - _first_day(_months(dates)) + 1


def _last_day(months: np.ndarray) -> np.ndarray:
    """Returns the last day of each month, in days since 1970. The months count from January 1970."""
    return _first_day(months + 1) - 1


def _dates_plus_whole_months(dates: np.ndarray, count: np.ndarray) -> np.ndarray:
    months = _months(dates) + np.trunc(count)
    days = np.minimum(_first_day(months) + _day_of_month(dates) - 1, _last_day(months))
    return days * MICROSECONDS_A_DAY + dates % MICROSECONDS_A_DAY


def _months_between(end: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Returns Spark's `months_between`: whole if the days match or both end a month, else a day is 1/31 month."""
    months, days = _months(end) - _months(start), _day_of_month(end) - _day_of_month(start)
    both_last = (_days(end) == _last_day(_months(end))) & (_days(start) == _last_day(_months(start)))
    seconds = days * 86_400 + end % MICROSECONDS_A_DAY // 1e6 - start % MICROSECONDS_A_DAY // 1e6
    fractional = np.floor((months + seconds / (31 * 86_400)) * 1e8 + 0.5) / 1e8
    return np.where((days == 0) | both_last, months, fractional)


def _date_part(name: str, function: terms.ArrayFunction) -> Operation:
    """Returns the operation of a SQL function, such as `year`, that gives one part of a date as a number."""
    return operation("number", f"double({name}({{0}}))", function)


def _iso_date_to_microseconds(text: str) -> float | None:
    if not (found := re.fullmatch(_ISO_DATE, text)):
        return None
    year, month, day, hour, minute, second = (int(found[at] or at < 4) for at in range(1, 7))
    fraction = int((found[7] or "").ljust(6, "0"))
    try:
        return _microseconds_since_1970(datetime(year, month, day, hour, minute, second, fraction))
    except ValueError:  # the 30th of February
        return None


def text_to_date(text: Term) -> Term:
    """Returns the date where the text is one in ISO form, such as 2024-01-31 or 2024-01, and null elsewhere."""
    parse = _elementwise("date", "try_cast({0} AS TIMESTAMP_NTZ)", _iso_date_to_microseconds)
    return parse(_if_written_as(f"(?!0000){_ISO_DATE}", text))


def date_in_format(text: Term, date_format: str) -> Term:
    """Returns the date where the text has this format, or ISO form (a table's reader may convert it), else null."""
    regex, replacement = _date_regex(date_format)
    compiled, template = re.compile(regex), replacement.replace("$", "\\")
    rewrite = _elementwise("text", "regexp_replace({all})", lambda value, *_: compiled.sub(template, value))
    text = rewrite(text, constant("text", regex), constant("text", replacement))
    return terms.only_where(rlike(text, "^[0-9]{4}-[0-9]+-"), text_to_date(text))


def _date_regex(date_format: str) -> tuple[str, str]:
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


def days_later(dates: Term, days: Term) -> Term:
    """Returns the dates moved forward by the days, which may be fractional. A huge step gives null."""

    def later(start: np.ndarray, count: np.ndarray) -> np.ndarray:
        step = count * MICROSECONDS_A_DAY
        return start + np.where(np.abs(step) % 1 == 0.5, step + np.sign(step) / 2, np.rint(step))

    return operation("date", "{0} + INTERVAL 1 DAY * {1}", later)(dates, below(_MOST_DAYS, days))


def days_earlier(dates: Term, days: Term) -> Term:
    return days_later(dates, negative(days))


def months_later(dates: Term, months: Term) -> Term:
    """Returns the dates moved forward by whole months. A day that the new month lacks becomes its last day."""
    later = operation("date", "{0} + make_ym_interval(0, int({1}))", _dates_plus_whole_months)
    return later(dates, below(_MOST_MONTHS, months))


def _clock(read: Callable[[], float]) -> Operation:
    """Returns the operation of `now` or `current_date`. Terms are cached, so each evaluation reads the clock anew."""

    def compute(records: Records) -> np.ndarray:
        return np.full(records.size, read(), float)

    return lambda: Term("date", constant("date", read()).sql, compute)


_current_date = _clock(lambda: _microseconds_since_1970(datetime.combine(date.today(), datetime.min.time())))
start_of_day = operation("date", "CAST(date({0}) AS TIMESTAMP_NTZ)", lambda x: _days(x) * MICROSECONDS_A_DAY)
_end_of_month = operation(
    "date", "CAST(last_day({0}) AS TIMESTAMP_NTZ)", lambda x: _last_day(_months(x)) * MICROSECONDS_A_DAY
)
_whole_days_between = operation("number", "double(datediff({all}))", lambda a, b: _days(a) - _days(b))
unix_seconds = operation(
    "number", "double(CAST({0} - TIMESTAMP_NTZ '1970-01-01' AS DECIMAL(24, 6)))", lambda x: x / 1e6
)
days_between = _arithmetic(
    "double(CAST({0} - {1} AS DECIMAL(24, 6))) / 86400", lambda a, b: (a - b) / 1e6 / 86_400
)


# The table of functions

_NUMBER: tuple[View, ...] = ("number",)
_TEXT: tuple[View, ...] = ("text",)
_DATE: tuple[View, ...] = ("period",)  # a date, which may also be written as a year or a month

# A function's names, the type in which it reads each argument, and its operation. Each arity needs its own entry.
_DEFINITIONS: list[tuple[str, tuple[View, ...], Operation]] = [
    ("abs", _NUMBER, operation("number", "abs({0})", np.abs)),
    ("sign signum", _NUMBER, operation("number", "sign({0})", np.sign)),
    ("floor", _NUMBER, _to_whole("floor", np.floor)),
    ("ceil ceiling", _NUMBER, _to_whole("ceil", np.ceil)),
    ("sqrt", _NUMBER, _arithmetic("sqrt({0})", np.sqrt)),
    ("exp", _NUMBER, _arithmetic("exp({0})", np.exp)),
    ("ln log", _NUMBER, _arithmetic("ln({0})", lambda x: np.log(_zeros_to_nan(x)))),
    ("log10", _NUMBER, _arithmetic("log10({0})", lambda x: np.log10(_zeros_to_nan(x)))),
    ("pow power", _NUMBER * 2, _arithmetic("pow({0}, {1})", _power_keeping_nulls)),
    ("try_divide", _NUMBER * 2, divide),
    ("lower lcase", _TEXT, _lower),
    ("upper ucase", _TEXT, _elementwise("text", "upper({0})", str.upper)),
    ("trim btrim", _TEXT, _elementwise("text", "trim({0})", lambda text: text.strip(" "))),
    ("ltrim", _TEXT, _elementwise("text", "ltrim({0})", lambda text: text.lstrip(" "))),
    ("rtrim", _TEXT, _elementwise("text", "rtrim({0})", lambda text: text.rstrip(" "))),
    ("length len char_length character_length", _TEXT, _elementwise("number", "length({0})", len)),
    ("substr substring", _TEXT + _NUMBER, _by_position("substr({0}, int({1}))", _slice)),
    ("substr substring", _TEXT + _NUMBER * 2, _by_position("substr({0}, int({1}), int({2}))", _slice)),
    ("left", _TEXT + _NUMBER, _by_position("left({0}, int({1}))", lambda text, n: _slice(text, 1, n))),
    ("right", _TEXT + _NUMBER, _by_position("right({0}, int({1}))", _last_characters)),
    ("startswith", _TEXT * 2, _elementwise("truth", "startswith({all})", str.startswith)),
    ("endswith", _TEXT * 2, _elementwise("truth", "endswith({all})", str.endswith)),
    ("contains", _TEXT * 2, _elementwise("truth", "contains({all})", str.__contains__)),
    ("instr", _TEXT * 2, _elementwise("number", "instr({all})", lambda text, part: text.find(part) + 1)),
    ("replace", _TEXT * 3, _elementwise("text", "replace({all})", _text_with_all_replaced)),
    ("year", _DATE, _date_part("year", lambda x: _months(x) // 12 + 1970)),
    ("quarter", _DATE, _date_part("quarter", lambda x: _months(x) % 12 // 3 + 1)),
    ("month", _DATE, _date_part("month", lambda x: _months(x) % 12 + 1)),
    ("day dayofmonth", _DATE, _date_part("day", _day_of_month)),
    ("dayofyear", _DATE, _date_part("dayofyear", lambda x: _days(x) - _first_day(_months(x) // 12 * 12) + 1)),
    ("dayofweek", _DATE, _date_part("dayofweek", lambda x: (_days(x) + 4) % 7 + 1)),
    ("weekday", _DATE, _date_part("weekday", lambda x: (_days(x) + 3) % 7)),
    ("hour", _DATE, _date_part("hour", lambda x: x // 3_600e6 % 24)),
    ("minute", _DATE, _date_part("minute", lambda x: x // 60e6 % 60)),
    ("to_date try_to_date", _DATE, start_of_day),
    ("to_timestamp try_to_timestamp to_timestamp_ntz", _DATE, lambda dates: dates),
    ("last_day", _DATE, _end_of_month),
    ("datediff date_diff", _DATE * 2, _whole_days_between),
    ("months_between", _DATE * 2, operation("number", "months_between({all})", _months_between)),
    ("date_add dateadd", _DATE + _NUMBER, lambda x, n: days_later(start_of_day(x), truncated(n))),
    ("date_sub", _DATE + _NUMBER, lambda x, n: days_earlier(start_of_day(x), truncated(n))),
    ("add_months", _DATE + _NUMBER, lambda x, n: months_later(start_of_day(x), n)),
    ("current_date curdate", (), _current_date),
    ("current_timestamp now", (), _clock(lambda: time.time_ns() // 1000)),
]
FUNCTIONS = {
    (name, len(views)): Function(views, apply)
    for names, views, apply in _DEFINITIONS
    for name in names.split()
}

# For functions that only Spark can run: the types in which their leading arguments are read.
_SPARK_VIEWS: list[tuple[str, tuple[View, ...]]] = [
    ("round bround log log2 log1p cbrt pmod mod try_mod try_multiply width_bucket floor ceil", _NUMBER * 4),
    ("split split_part lpad rpad initcap soundex translate regexp_extract regexp_replace regexp_like", _TEXT),
    ("concat concat_ws", _TEXT * 20),
    ("date_format trunc next_day weekofyear second", _DATE),
    ("date_trunc date_part datepart", _TEXT + _DATE),
    ("datediff date_diff timestampdiff", _TEXT + _DATE * 2),
    ("dateadd date_add timestampadd", _TEXT + _NUMBER + _DATE),
    ("months_between", _DATE * 2),
    ("if", ("truth",)),
]
SPARK_VIEWS = {name: views for names, views in _SPARK_VIEWS for name in names.split()}

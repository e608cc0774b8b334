"""A user's SQL condition, made to give one answer whether a column came typed or as text.

Spark would compare a text cell with 25000 as an integer, or fail on it in ANSI mode. So each mention of a column
is replaced by a view of it as a number, a truth value, a date or text, whichever its neighbours call for.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Literal

import pyarrow as pa
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.core.cells import DECORATION, NEGATIVE_SIGN, PLAIN_NUMBER, STYLED_NUMBER, guess_kind
from cate_spark.core.names import match_names
from cate_spark.errors import ConfigError, DataError, did_you_mean
from cate_spark.spark.scans import as_text, quoted

View = Literal["number", "truth", "date", "level", "text", "own"]

_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?\*/|r?'(?:[^'\\]|\\.)*'|r?"(?:[^"\\]|\\.)*"|`(?:[^`]|``)*`"""
    r"|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?(?:bd|[lsydf])?(?!\w)|\w+(?:\.\w+)*|<=>|[<>=!]=|<>|\|\||::|->|\S",
    re.S | re.I,
)
_KEYWORDS = set(
    "and or not in is null true false between like ilike rlike case when then else end as".split()
)
_EQUALITIES = {"=", "==", "!=", "<>", "<=>", "in"}
_COMPARISONS = _EQUALITIES | {"<", "<=", ">", ">=", "between"}
_ARITHMETIC = {"+", "-", "*", "/", "%"}
_TEXT_OPERATORS = {"like", "ilike", "rlike", "regexp", "||"}
_TEXT_FUNCTIONS = set(
    "lower upper trim ltrim rtrim length substr substring left right lpad rpad concat split replace instr "
    "startswith endswith contains regexp_like regexp_extract regexp_replace to_date to_timestamp".split()
)
_TRUE, _FALSE = ["true", "t", "yes", "y"], ["false", "f", "no", "n"]


class Condition:
    def __init__(self, sql: str, columns: Sequence[str]) -> None:
        self.sql = sql
        self._columns = columns
        self._tokens = [token for token in _TOKEN.finditer(sql) if not token[0].startswith(("--", "/*"))]
        self._words = [token[0].lower() for token in self._tokens]
        self._mentions = {at: found for at in range(len(self._tokens)) if (found := self._mention(at))}
        self.names = list(dict.fromkeys(name for name, _ in self._mentions.values()))

    def add_to(self, frame: DataFrame, alias: str, slots: dict[str, str]) -> DataFrame:
        """The frame with one more column, never null. `slots` has the frame's column for each of `names`."""
        views, rewritten = {}, {}
        for at, (name, field) in self._mentions.items():
            kind = frame.schema[slots[name]].dataType
            view = "own" if field else self._view_called_for(at) or _view_of_values(frame, slots[name], kind)
            views[f"__v{at}"] = _viewed(F.col(slots[name]), kind, view)
            divides = self._word(at - 1) in ("/", "%") and not field
            rewritten[at] = f"nullif(__v{at}, 0)" if divides else f"__v{at}{field}"
            if view == "level":
                rewritten.update(
                    {i: f"lower({self._tokens[i][0]})" for i in self._compared(at)[1] if self._is_text(i)}
                )
        sql = self.sql
        for at in sorted(rewritten, reverse=True):
            sql = sql[: self._tokens[at].start()] + rewritten[at] + sql[self._tokens[at].end() :]
        viewed = frame.withColumns(views) if views else frame
        self._check(viewed, sql)
        # Spark has no try(), but try_to_binary gives null for any error below it, as a non-ANSI session would.
        answer = F.try_to_binary(F.expr(sql).cast("string"), F.lit("utf-8")).cast("string") == "true"
        return viewed.withColumn(alias, F.coalesce(answer, F.lit(False))).drop(*views)

    def _check(self, frame: DataFrame, sql: str) -> None:
        try:
            kinds = [field.dataType for field in frame.select(F.expr(sql)).schema]
            if kinds not in ([T.BooleanType()], [T.NullType()]):
                raise ConfigError(
                    f"The condition {self.sql!r} is not true or false. Compare it with something."
                )
            _ = frame.where(F.expr(sql).cast("boolean")).schema  # refuses aggregates and windows
        except (ParseException, AnalysisException) as error:
            reason = str(error).strip().splitlines()[0]
            if "UNRESOLVED_COLUMN" in reason and (absent := re.search(r"`(.+?)` cannot be resolved", reason)):
                name = absent[1].replace("`.`", ".")
                hint = (
                    did_you_mean(name, self._columns) or " Text goes in 'quotes', odd names in `backticks`."
                )
                raise DataError(
                    f"The condition {self.sql!r} needs a column {name!r}, which the table lacks.{hint}"
                ) from None
            reason = re.sub(r"__v(\d+)", lambda view: self._tokens[int(view[1])][0], reason)
            reason = re.split(r" SQLSTATE|; line|\(line", reason)[0]
            raise ConfigError(f"The condition {self.sql!r} is not valid Spark SQL: {reason}") from None

    def _mention(self, at: int) -> tuple[str, str] | None:
        """The column that this token names, and any field of it, as in `address.state`."""
        token = self._tokens[at][0]
        if token.startswith("`"):
            readings = [(token[1:-1].replace("``", "`"), "")]
        elif (
            not re.match(r"\w", token)
            or self._is_text(at)
            or self._is_number(at)
            or self._word(at) in _KEYWORDS
            or self._word(at + 1) == "("  # a function
            or self._is_text(at + 1)  # DATE '2024-01-31'
            or self._word(at - 1) in ("as", "::", ".")
            or "interval" in (self._word(at), self._word(at - 2))
        ):
            return None
        else:
            head, dot, field = token.partition(".")
            readings = [(token, ""), (head, dot + field)]
        for name, field in readings:
            if found := match_names([name], self._columns):
                return found[name], field
        return None

    def _view_called_for(self, at: int) -> View | None:
        before, after = self._word(at - 1), self._word(at + 1 + (self._word(at + 1) == "not"))
        if _TEXT_OPERATORS & {before, after} or (before == "(" and self._word(at - 2) in _TEXT_FUNCTIONS):
            return "text"
        operator, others = self._compared(at)
        if self._stands_alone(at) or any(self._word(i) in ("true", "false") for i in others):
            return "truth"
        if {"*", "/", "%"} & {before, after}:
            return "number"
        if operator not in _COMPARISONS or _ARITHMETIC & {before, after}:
            return None
        values = [self._word(i).strip("'\"") for i in others if self._is_text(i) or self._is_number(i)]
        if self._word(others[0]) in ("date", "timestamp", "current_date", "current_timestamp"):
            return "date"
        if not values:
            return None
        if all(re.match(r"\d{4}-\d\d-\d\d", value) for value in values):
            return "date"
        # A long id in quotes has more digits than a double.
        if not any(map(self._is_text, others)) or all(
            re.fullmatch(PLAIN_NUMBER, v) and len(v) < 16 for v in values
        ):
            return "number"
        return "level" if operator in _EQUALITIES else "text"

    def _compared(self, at: int) -> tuple[str, list[int]]:
        """The operator beside a mention, and the tokens on its other side."""
        operator = at + 1 + (self._word(at + 1) == "not")
        word = self._word(operator)
        if word == "in":
            rest = range(operator + 2, len(self._words))
            return word, list(takewhile(lambda i: self._word(i) != ")", rest)) or [operator + 1]
        if word in _COMPARISONS or word in ("is", ","):
            return word, [operator + 1 + (self._word(operator + 1) in ("-", "not"))]
        if self._word(at - 1) in _COMPARISONS:
            return self._word(at - 1), [at - 2]
        return "", []

    def _stands_alone(self, at: int) -> bool:
        """Whether the mention is a condition by itself, as in `consent AND NOT frozen`."""
        first, last = at, at
        while self._word(first - 1) == "(" and self._word(last + 1) == ")":
            first, last = first - 1, last + 1
        start = first
        while self._word(start - 1) == "(":
            start -= 1
        before, after = self._word(start - 1), self._word(last + 1)
        joins = [word for word in self._words[: max(start - 1, 0)] if word in ("and", "between")]
        if before == "and" and joins[-1:] == ["between"]:
            return False
        if self._word(first - 1) == "(" and after in ("and", "or"):
            return True
        return before in ("", "and", "or", "not", "!", "when") and after in ("", ")", "and", "or", "then")

    def _word(self, at: int) -> str:
        return self._words[at] if 0 <= at < len(self._words) else ""

    def _is_text(self, at: int) -> bool:
        return bool(re.match("r?['\"].", self._word(at), re.S))

    def _is_number(self, at: int) -> bool:
        return bool(re.fullmatch(f"{PLAIN_NUMBER}(?:bd|[lsydf])?", self._word(at)))


def _view_of_values(frame: DataFrame, name: str, kind: T.DataType) -> View:
    """Where the condition gives no hint, as in `balance > credit_limit`, text is judged by its first cells."""
    if not isinstance(kind, T.StringType):
        return "number" if isinstance(kind, (T.FloatType, T.DoubleType)) else "own"
    filled = frame.select(F.trim(quoted(name)).alias("cell")).where("cell <> ''")
    cells = [row.cell for row in filled.limit(1000).collect()]
    if cells and {cell.lower() for cell in cells} <= {"true", "false"}:
        return "truth"
    guess = guess_kind(pa.array(cells, pa.string()))
    return "text" if guess == "category" or not cells else guess


def _viewed(column: Column, kind: T.DataType, view: View) -> Column:
    if view == "own" or not isinstance(kind, (T.AtomicType, T.NullType)):
        return column
    text = F.regexp_replace(as_text(column, kind), r"^[\s\h]+|[\s\h]+$", "")
    text = F.when(text != "", text)
    if view in ("text", "level"):
        return F.lower(text) if view == "level" else text
    if view == "date":
        is_date = isinstance(kind, (T.DateType, T.TimestampType, T.TimestampNTZType))
        return column if is_date else F.try_to_timestamp(F.translate(text, "/", "-"))
    number = _number(column, kind, text)
    if view == "number":
        return number
    if isinstance(kind, T.StringType):
        return (
            F.when(F.lower(text).isin(_TRUE), True)
            .when(F.lower(text).isin(_FALSE), False)
            .otherwise(number != 0)
        )
    return number != 0


def _number(column: Column, kind: T.DataType, text: Column) -> Column:
    """What `to_numbers` reads, with null for its NaN: to Spark, NaN is greater than every number."""
    if isinstance(kind, (T.IntegralType, T.DecimalType)):
        return column
    if isinstance(kind, (T.DoubleType, T.BooleanType)):
        number = column.cast("double")
    else:
        sign = F.when(text.rlike(NEGATIVE_SIGN), -1).otherwise(1)
        number = (
            F.when(text.rlike(f"^(?:{PLAIN_NUMBER})$"), text.cast("double"))
            .when(
                text.rlike(f"^(?:{STYLED_NUMBER})$"),
                sign * F.regexp_replace(text, DECORATION, "").cast("double"),
            )
            .when(F.lower(text).isin("true", "false"), (F.lower(text) == "true").cast("double"))
        )
    return F.when(F.abs(number) < float("inf"), number)

"""A user's SQL condition, made to give one answer whether a column came typed or as text.

Spark would compare a text cell with 25000 as an integer, or fail on it in ANSI mode. So each mention of a
column is replaced by a view of it as a number, a truth value, a date or text, as its neighbours call for.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile

import numpy as np
import pyarrow as pa
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from cate_spark.errors import ConfigError, DataError, did_you_mean
from cate_spark.features.cells import PLAIN_NUMBER, TYPOGRAPHIC, guess_kind, level_key, to_days
from cate_spark.spark.views import FLOATS, View, view_of
from cate_spark.spec.names import match_names

_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?\*/|r?'(?:[^'\\]|\\.)*'|r?"(?:[^"\\]|\\.)*"|`(?:[^`]|``)*`"""
    r"|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?(?:bd|[lsydf])?(?!\w)|\w+(?:\.\w+)*|<=>|[<>=!]=|<>|\|\||::|->|\S",
    re.S | re.I,
)
_KEYWORD = re.compile("and|or|not|in|is|null|true|false|between|[ir]?like|case|when|then|else|end|as")
_EQUALITIES = {"=", "==", "!=", "<>", "<=>", "in"}
_COMPARISONS = _EQUALITIES | {"<", "<=", ">", ">=", "between"}
_ARITHMETIC = {"+", "-", "*", "/", "%"}
_TEXT_OPERATORS = {"like", "ilike", "rlike", "regexp", "||"}
_TEXT_FUNCTION = re.compile(
    r"lower|upper|[lr]?trim|length|substr(ing)?|left|right|[lr]pad|concat|split|replace|instr"
    r"|startswith|endswith|contains|regexp_\w+"
)
_DATE_PARSER = re.compile("(try_)?to_(date|timestamp)")
_DATE_FUNCTION = re.compile(
    f"{_DATE_PARSER.pattern}|date|year|quarter|month|day(of(week|month|year))?|weekday|weekofyear|last_day"
    "|date_(add|sub|format)|add_months|date_?diff|months_between"
)


def answer(
    frame: DataFrame, conditions: Sequence[Condition], slots: Mapping[str, str], exact: Collection[str]
) -> tuple[DataFrame, list[str]]:
    """The frame with the views that the conditions need, and SQL for each one's answer, which is never null.

    `slots` has the frame's column for each name that a condition mentions. Those in `exact` equal only their
    own text.
    """
    views = [condition.views(frame, slots, exact) for condition in conditions]
    if needed := sorted({view for own in views for view in own.values()}):
        kinds = {field.name: field.dataType for field in frame.schema}
        frame = frame.withColumns({f"{c}_{view}": view_of(c, kinds[c], view) for c, view in needed})
    answers = []
    for condition, own in zip(conditions, views, strict=True):
        sql = condition.over(own)
        with _unlogged():
            condition.check(frame, sql, slots)
        # Spark has no try(), but try_to_binary turns any error below it into null, as without ANSI.
        tried = f"string(try_to_binary(string({sql}), 'utf-8')) <=> 'true'"
        # Spark works out a repeated part beforehand, where it can fail, unless it is in a branch. This one always runs.
        always = next((f"hash({column}_{view} IS NULL) <> 0" for column, view in own.values()), "true")
        answers.append(f"if({always}, {tried}, NULL) <=> true")
    return frame, answers


class Condition:
    def __init__(self, sql: str, columns: Sequence[str]) -> None:
        self.sql = sql
        self._columns = columns
        self._tokens = [token for token in _TOKEN.finditer(sql) if not token[0].startswith(("--", "/*"))]
        self._words = [token[0].lower() for token in self._tokens]
        self._mentions = {at: found for at in range(len(self._tokens)) if (found := self._mention(at))}
        self.names = list(dict.fromkeys(name for name, _ in self._mentions.values()))

    def views(
        self, frame: DataFrame, slots: Mapping[str, str], exact: Collection[str]
    ) -> dict[int, tuple[str, View]]:
        """For each mention, the frame's column and the view to take of it."""

        def view(at: int, name: str) -> View:
            called_for = self._view_called_for(at)
            if name in exact and (
                not called_for or (called_for != "truth" and self._compared(at)[0] in _EQUALITIES)
            ):
                return "text"
            return called_for or _view_of_cells(frame, slots[name])

        return {
            at: (slots[name], "own" if field else view(at, name))
            for at, (name, field) in self._mentions.items()
        }

    def over(self, views: Mapping[int, tuple[str, View]]) -> str:
        """The condition, rewritten to read those views."""
        rewritten = {}
        for at, (column, view) in views.items():
            viewed = f"{column}_{view}{self._mentions[at][1]}"
            rewritten[at] = f"nullif({viewed}, 0)" if self._word(at - 1) in ("/", "%") else viewed
            if self._has_own_format(at):
                # The reader may have rewritten the cell already, with the year first.
                own = f"try_to_timestamp({viewed}, {self._tokens[at + 2][0]})"
                iso = rf"try_cast(regexp_extract({viewed}, r'^\d{{4}}-\d\d?-\d.*', 0) AS TIMESTAMP)"
                rewritten |= {at: f"coalesce({own}, {iso})", at + 1: "", at + 2: ""}
                continue
            operator, others = self._compared(at)
            for other in others if operator in _COMPARISONS else ():
                if literal := self._literal(other, view):
                    rewritten[other] = literal
        sql = self.sql
        for at in sorted(rewritten, reverse=True):
            sql = sql[: self._tokens[at].start()] + rewritten[at] + sql[self._tokens[at].end() :]
        # Spark would take ${usd} in a text for a variable. And the condition may end in a comment.
        return sql.replace("${", "$\\{") + "\n"

    def check(self, frame: DataFrame, sql: str, slots: Mapping[str, str]) -> None:
        try:
            kinds = [field.dataType for field in frame.selectExpr(sql).schema]
            if kinds not in ([T.BooleanType()], [T.NullType()]):
                raise ConfigError(
                    f"The condition {self.sql!r} is not true or false. Compare it with a value."
                )
            _ = frame.where(f"boolean({sql})").columns  # refuses aggregates and windows
        except (ParseException, AnalysisException) as error:
            reason = re.split(r" SQLSTATE|; line|\(line|\n", str(error).strip())[0]
            if "UNRESOLVED_COLUMN" in reason and (absent := re.search(r"`(.+?)` cannot be resolved", reason)):
                name = absent[1].replace("`.`", ".")
                hint = (
                    did_you_mean(name, self._columns) or " Text goes in 'quotes', odd names in `backticks`."
                )
                raise DataError(
                    f"The condition {self.sql!r} needs a column {name!r}, which the table lacks.{hint}"
                ) from None
            names = {column: name for name, column in slots.items()}
            reason = re.sub(r"(__c\d+)_[a-z]+", lambda view: names[view[1]], reason)
            raise ConfigError(f"The condition {self.sql!r} is not valid Spark SQL: {reason}") from None

    def _literal(self, at: int, view: View) -> str | None:
        """A value that a mention is compared with, spelt as the view spells cells."""
        if view == "text" and self._is_number(at) and self._word(at - 1) != "-":
            return f"'{self._tokens[at][0]}'"
        if view == "level" and self._is_text(at):
            return 'translate(lower({}), "{}", "{}")'.format(self._tokens[at][0], *TYPOGRAPHIC)
        if view == "date" and self._is_text(at) and _is_date(text := self._word(at).strip("'\"")):
            return None if re.match(r"\d{4}-", text) else f"'{level_key(text)}'"
        return None

    def _mention(self, at: int) -> tuple[str, str] | None:
        """The column that this token names, and any field of it, as in `address.state`."""
        token = self._tokens[at][0]
        if token.startswith("`"):
            readings = [(token[1:-1].replace("``", "`"), "")]
        elif (
            not re.match(r"\w", token)
            or self._is_text(at)
            or self._is_number(at)
            or _KEYWORD.fullmatch(self._word(at))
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
        if before == "(" and after in (",", ")") and _DATE_FUNCTION.fullmatch(self._word(at - 2)):
            return "text" if after == "," and _DATE_PARSER.fullmatch(self._word(at - 2)) else "datetime"
        if (before, after) == (",", ")") and re.fullmatch(
            "date_?diff|months_between", self._function_around(at)
        ):
            return "datetime"
        if _TEXT_OPERATORS & {before, after} or (
            before == "(" and _TEXT_FUNCTION.fullmatch(self._word(at - 2))
        ):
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
        if all(re.match(r"\d{4}-\d\d-\d\d", value) or _is_date(value) for value in values):
            return "date"
        if operator in _EQUALITIES and set(values) <= {"0", "1"}:
            return "flag"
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
            first = operator + 1 + (self._word(operator + 1) in ("-", "not"))
            return word, [first, first + 2] if word == "between" and self._is_text(first) else [first]
        if self._word(at - 1) in _COMPARISONS:
            return self._word(at - 1), [at - 2]
        return "", []

    def _function_around(self, at: int) -> str:
        depth = 0
        for earlier in reversed(range(at)):
            depth += (self._word(earlier) == ")") - (self._word(earlier) == "(")
            if depth < 0:
                return self._word(earlier - 1)
        return ""

    def _has_own_format(self, at: int) -> bool:
        """As in `to_date(opened, 'dd/MM/yyyy')`."""
        around = [self._word(at + step) for step in (-1, 1, 3)]
        return around == ["(", ",", ")"] and bool(_DATE_PARSER.fullmatch(self._word(at - 2)))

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


@contextmanager
def _unlogged() -> Iterator[None]:
    """PySpark 4 logs a fault in SQL with the JVM's whole trace, even if it is caught."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        yield
    finally:
        logging.disable(before)


def _is_date(text: str) -> bool:
    return not np.isnan(to_days(pa.array([text]))[0][0])


def _view_of_cells(frame: DataFrame, column: str) -> View:
    """Where the condition gives no hint, as in `balance > credit_limit`, text is judged by its cells."""
    kind = frame.schema[column].dataType
    if not isinstance(kind, T.StringType):
        return "number" if isinstance(kind, FLOATS) else "own"
    filled = frame.selectExpr(f"lower(trim({column})) AS cell").where("cell <> ''")
    cells = [row.cell for row in filled.limit(1000).collect()]
    if cells and set(cells) <= {"true", "false"}:
        return "truth"
    guess = guess_kind(pa.array(cells, pa.string()))
    return "text" if guess == "category" or not cells else guess

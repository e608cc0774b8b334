"""The answers of a user's conditions on a DataFrame.

Spark would compare a text cell with 25000 as an integer, or fail on it in ANSI mode. So it runs a translation
of each condition, over views of the columns as numbers, truth values, dates or text.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from cate_spark.conditions import Condition
from cate_spark.conditions.views import Field, View
from cate_spark.errors import ConfigError
from cate_spark.spark.views import DATES, FLOATS, view_of

if TYPE_CHECKING:
    from cate_spark.conditions.terms import Kind

# A BIGINT is left out, because as a double a hash would lose its last digits.
_KINDS: dict[Kind, tuple[type, ...]] = {
    "number": (*FLOATS, T.ByteType, T.ShortType, T.IntegerType, T.DecimalType),
    "truth": (T.BooleanType,),
    "date": DATES,
    "text": (T.StringType,),
}


def answer(
    frame: DataFrame, conditions: Sequence[Condition], slots: Mapping[str, str], exact: Collection[str]
) -> tuple[DataFrame, list[str]]:
    """Returns the frame with the views that the conditions need, and SQL for each answer, which is never null.

    `slots` has the frame's column for each name that a condition mentions. Those in `exact` equal only their
    own text.
    """
    table, answers = _Views(frame, slots), []
    for condition in conditions:
        with _unlogged(), _faults_of(condition, table):
            sql = _without_variables(condition.to_spark_sql(table, exact))
            if [each.dataType for each in table.frame().selectExpr(sql).schema] not in (
                [T.BooleanType()],
                [T.NullType()],
            ):
                raise ConfigError(
                    f"The condition {condition.sql!r} is not true or false. Compare it with a value."
                )
            _ = table.frame().where(f"boolean({sql})").columns  # refuses aggregates and windows
        # A function that went to Spark as written may fail on a cell. Spark has no try(), but try_to_binary
        # turns any error below it into null.
        tried = f"string(try_to_binary(string({sql}), 'utf-8')) <=> 'true'"
        # Spark works out a repeated part beforehand, where it can fail, unless it is in a branch. This one always runs.
        always = next((f"hash({slots[name]} IS NULL) <> 0" for name in condition.names), "true")
        answers.append(f"if({always}, {tried}, NULL) <=> true")
    return table.frame(), answers


class _Views:
    """A frame that gains a column for each view that a translation asks for."""

    def __init__(self, frame: DataFrame, slots: Mapping[str, str]) -> None:
        self._frame, self._slots = frame, slots
        self._labels: dict[tuple[Field, View], str] = {}
        self._added = 0

    def view(self, field: Field, view: View) -> str:
        return self._labels.setdefault((field, view), f"__view{len(self._labels)}")

    def kind_of(self, sql: str) -> Kind | None:
        frame = self.frame()
        try:
            found = frame.selectExpr(_without_variables(sql)).schema[0].dataType
        except (ParseException, AnalysisException):
            return None
        return next((kind for kind, types in _KINDS.items() if isinstance(found, types)), None)

    def frame(self) -> DataFrame:
        views = {}
        for (field, view), label in list(self._labels.items())[self._added :]:
            path = "".join(".`{}`".format(name.replace("`", "``")) for name in field.path)
            column = self._slots[field.column] + path
            views[label] = view_of(column, self._frame.selectExpr(column).schema[0].dataType, view)
        if views:
            self._frame, self._added = self._frame.withColumns(views), len(self._labels)
        return self._frame

    def in_users_names(self, message: str) -> str:
        names = {slot: name for name, slot in self._slots.items()}
        names |= {label: ".".join([field.column, *field.path]) for (field, _), label in self._labels.items()}
        return re.sub(r"__\w+", lambda label: names.get(label[0], label[0]), message)


def _without_variables(sql: str) -> str:
    """Spark would take ${usd} in a string for a variable."""
    return sql.replace("${", "$\\{")


@contextmanager
def _faults_of(condition: Condition, table: _Views) -> Iterator[None]:
    try:
        yield
    except (ParseException, AnalysisException) as error:
        reason = re.split(r" SQLSTATE|; line|\(line| Did you mean|\n", str(error).strip())[0]
        raise ConfigError(
            f"The condition {condition.sql!r} is not valid Spark SQL: {table.in_users_names(reason)}"
        ) from None


@contextmanager
def _unlogged() -> Iterator[None]:
    """PySpark 4 logs a fault in SQL with the JVM's whole trace, even if it is caught."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        yield
    finally:
        logging.disable(before)

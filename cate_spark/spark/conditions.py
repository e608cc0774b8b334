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
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from cate_spark.conditions.condition import Condition
from cate_spark.conditions.views import Field, View
from cate_spark.errors import ConfigError
from cate_spark.spark.views import DATES, FLOATS, SCALARS, view_of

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
        with _faults_of(condition, table):
            sql = _without_variables(condition.to_spark_sql(table, exact))
        # Spark works out a repeated part beforehand, where the part's errors are not caught, unless it is in a
        # branch. This branch always runs.
        always = next((f"hash({slots[name]} IS NULL) <> 0" for name in condition.names), "true")
        answers.append(f"if({always}, {sql}, NULL) <=> true")
    return table.frame(), answers


class _Views:
    """A frame that gains a column for each view that a translation asks for."""

    def __init__(self, frame: DataFrame, slots: Mapping[str, str]) -> None:
        self._source, self._frame, self._slots = frame, frame, slots
        self._labels: dict[tuple[Field, View], str] = {}
        self._pending: dict[str, Column] = {}  # the views that are not yet in the frame

    def view(self, field: Field, view: View) -> str:
        if (field, view) not in self._labels:
            label = self._labels[field, view] = f"__view{len(self._labels)}"
            self._pending[label] = view_of(*self._column_and_type(field), view)
        return self._labels[field, view]

    def is_nested(self, field: Field) -> bool:
        return not isinstance(self._column_and_type(field)[1], SCALARS)

    def kind_of(self, sql: str) -> Kind | None:
        try:
            found = self._type_of(sql)
        except (ParseException, AnalysisException):
            return None
        return next((kind for kind, types in _KINDS.items() if isinstance(found, types)), None)

    def is_condition(self, sql: str) -> bool:
        return self._type_of(sql) in (T.BooleanType(), T.NullType())

    def frame(self) -> DataFrame:
        if self._pending:
            self._frame, self._pending = self._frame.withColumns(self._pending), {}
        return self._frame

    def in_users_names(self, message: str) -> str:
        names = {slot: name for name, slot in self._slots.items()}
        names |= {label: ".".join([field.column, *field.path]) for (field, _), label in self._labels.items()}
        return re.sub(r"__\w+", lambda label: names.get(label[0], label[0]), message)

    def _column_and_type(self, field: Field) -> tuple[str, T.DataType]:
        column = self._slots[field.column]
        if not field.path:
            return column, self._source.schema[column].dataType
        column += "".join(".`{}`".format(name.replace("`", "``")) for name in field.path)
        return column, self._source.selectExpr(column).schema[0].dataType

    def _type_of(self, sql: str) -> T.DataType:
        sql = _without_variables(sql)
        _ = self.frame().where(f"{sql} IS NULL").columns  # refuses aggregates and windows
        return self.frame().selectExpr(sql).schema[0].dataType


def _without_variables(sql: str) -> str:
    """Spark would take ${usd} in a string for a variable."""
    return sql.replace("${", "$\\{")


@contextmanager
def _faults_of(condition: Condition, table: _Views) -> Iterator[None]:
    try:
        with _unlogged():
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

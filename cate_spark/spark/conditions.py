"""The evaluation of SQL conditions, such as `age >= 18`, on a DataFrame, and the SQL that reads columns for them.

Spark would compare a text cell with 25000 as an integer, or fail on it in ANSI mode. So each condition is rewritten to
use views. A view is a column converted to numbers, booleans, dates or text. `conditions/views.py` has the same views in
NumPy. Numeric, boolean and date columns are converted in SQL, and text is parsed by that NumPy code, in a UDF.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.conditions.condition import Condition
from cate_spark.conditions.terms import Kind
from cate_spark.conditions.views import NO_WORDS, SPACES, YES_WORDS, Field, View, text_to_dates
from cate_spark.data.cells import MISSING_WORDS, TYPOGRAPHIC, to_numbers
from cate_spark.errors import ConfigError
from cate_spark.readers import dates

FLOATS = (T.FloatType, T.DoubleType)
_DATES = (T.DateType, T.TimestampType, T.TimestampNTZType)
_SCALARS = (T.AtomicType, T.NullType, T.DayTimeIntervalType)
_BLANKS = r"[\t-\r\x1c-\x1f\x85\p{Z}]*+"
_NO_VALUE = f"(?i)^{_BLANKS}(?:{'|'.join(map(re.escape, MISSING_WORDS))}){_BLANKS}$"
_EPOCH, _MICROSECOND = "TIMESTAMP_NTZ '1970-01-01'", "INTERVAL '0.000001' SECOND"
# A BIGINT does not count as a number, because it may be a hash, which would lose its last digits as a double.
_KINDS: dict[Kind, tuple[type, ...]] = {
    "number": (*FLOATS, T.ByteType, T.ShortType, T.IntegerType, T.DecimalType),
    "truth": (T.BooleanType,),
    "date": _DATES,
    "text": (T.StringType,),
}


def answer_conditions(
    frame: DataFrame, conditions: Sequence[Condition], slots: Mapping[str, str], exact: Collection[str]
) -> tuple[DataFrame, list[str]]:
    """Returns the frame with the views added as columns, and a SQL boolean for each condition, which is never null.

    `slots` maps each name in a condition to the frame's column. In the columns in `exact`, `042` and `42` differ.
    """
    table, answers = _ViewFrame(frame, slots), []
    for condition in conditions:
        with _explaining_errors(condition, table):
            sql = _without_variables(condition.to_spark_sql(table, exact))
        # Spark computes a common subexpression in advance, outside the SQL that catches its errors, unless it is
        # inside a branch. So the condition goes in a branch that always runs.
        always = next((f"hash({slots[name]} IS NULL) <> 0" for name in condition.names), "true")
        answers.append(f"if({always}, {sql}, NULL) <=> true")
    return table.frame(), answers


class _ViewFrame:
    """A DataFrame that gains a column for each view that a rewritten condition uses. It implements `SparkTable`."""

    def __init__(self, frame: DataFrame, slots: Mapping[str, str]) -> None:
        self._source, self._frame, self._slots = frame, frame, slots
        self._labels: dict[tuple[Field, View], str] = {}
        self._pending: dict[str, Column] = {}  # the views that are not yet in the frame

    def view(self, field: Field, view: View) -> str:
        """Returns the name of the column that holds this view of the field. `frame()` adds that column."""
        if (field, view) not in self._labels:
            label = self._labels[field, view] = f"__view{len(self._labels)}"
            self._pending[label] = _view_of(*self._field_sql_and_type(field), view)
        return self._labels[field, view]

    def is_nested(self, field: Field) -> bool:
        """Returns whether the field holds arrays, maps or structs."""
        return not isinstance(self._field_sql_and_type(field)[1], _SCALARS)

    def kind_of(self, sql: str) -> Kind | None:
        """Returns the kind of the SQL's result: "number", "truth", "date" or "text". None if another, or invalid."""
        try:
            found = self._result_type_of(sql)
        except (ParseException, AnalysisException):
            return None
        return next((kind for kind, types in _KINDS.items() if isinstance(found, types)), None)

    def is_condition(self, sql: str) -> bool:
        """Returns whether the SQL gives a boolean. Raises Spark's own error if it is invalid."""
        return self._result_type_of(sql) in (T.BooleanType(), T.NullType())

    def frame(self) -> DataFrame:
        """Returns the DataFrame with a column for each view asked for so far."""
        if self._pending:
            self._frame, self._pending = self._frame.withColumns(self._pending), {}
        return self._frame

    def in_users_names(self, message: str) -> str:
        """Returns Spark's message with the user's column names in place of internal ones, such as `__view0`."""
        names = {slot: name for name, slot in self._slots.items()}
        names |= {label: ".".join([field.column, *field.path]) for (field, _), label in self._labels.items()}
        return re.sub(r"__\w+", lambda label: names.get(label[0], label[0]), message)

    def _field_sql_and_type(self, field: Field) -> tuple[str, T.DataType]:
        column = self._slots[field.column]
        if not field.path:
            return column, self._source.schema[column].dataType
        column += "".join(".`{}`".format(name.replace("`", "``")) for name in field.path)
        return column, self._source.selectExpr(column).schema[0].dataType

    def _result_type_of(self, sql: str) -> T.DataType:
        sql = _without_variables(sql)
        _ = self.frame().where(f"{sql} IS NULL").columns  # refuses aggregates and windows
        return self.frame().selectExpr(sql).schema[0].dataType


def _without_variables(sql: str) -> str:
    """Returns the SQL with `${` escaped, since Spark would take ${usd} in a string for a variable."""
    return sql.replace("${", "$\\{")


@contextmanager
def _explaining_errors(condition: Condition, table: _ViewFrame) -> Iterator[None]:
    """Turns Spark's error about invalid SQL into a ConfigError that quotes the condition."""
    # PySpark 4 logs such an error with the JVM's whole trace, even if it is caught.
    disabled_level = logging.root.manager.disable
    logging.disable(max(disabled_level, logging.ERROR))
    try:
        yield
    except (ParseException, AnalysisException) as error:
        reason = re.split(r" SQLSTATE|; line|\(line| Did you mean|\n", str(error).strip())[0]
        raise ConfigError(
            f"The condition {condition.sql!r} is not valid Spark SQL: {table.in_users_names(reason)}"
        ) from None
    finally:
        logging.disable(disabled_level)


def _view_of(column: str, kind: T.DataType, view: View) -> Column:
    """Returns the column, of Spark type `kind`, converted as `view` says. `conditions/views.py` describes each view."""
    if view == "filled":
        return F.expr(any_filled_sql([column], {column: kind}))
    if view != "own" and isinstance(kind, T.DayTimeIntervalType):  # a duration is a number of days
        seconds = f"CAST(CAST({column} AS INTERVAL DAY TO SECOND) AS DECIMAL(24, 6))"
        column, kind = f"(double({seconds} * 1000000) / 86400e6)", T.DoubleType()
    if view == "own":
        view = "text" if isinstance(kind, T.StringType) else "number" if isinstance(kind, FLOATS) else view
    if view == "own" or not isinstance(kind, _SCALARS):
        return F.expr(column)
    text = F.expr(f"nullif(btrim({text_sql(column, kind)}, '{SPACES}'), '')")
    if view in ("text", "level"):
        return text if view == "text" else F.translate(F.lower(text), *TYPOGRAPHIC)
    if view in ("date", "period"):
        if isinstance(kind, _DATES):
            return F.expr(_in_utc(column, kind))
        if view == "date" and isinstance(kind, (T.NumericType, T.BooleanType)):
            return F.expr("CAST(NULL AS TIMESTAMP_NTZ)")
        microseconds = _parse_in_python(lambda cells: text_to_dates(cells, view), text, T.DoubleType())
        return F.expr(_EPOCH) + F.expr(_MICROSECOND) * microseconds.cast("long")
    number = _number(column, kind, text)
    if view != "number" and isinstance(kind, T.StringType):
        word = F.lower(text)
        number = F.when(word.isin(*YES_WORDS), 1).when(word.isin(*NO_WORDS), 0).otherwise(number)
    return number != 0 if view == "truth" else number


def from_date_format(column: str, date_format: str) -> Column:
    """Returns the text column with its dates in this format rewritten as ISO dates."""

    def rewrite(cells: pa.Array) -> np.ndarray:
        return dates.from_format(cells, date_format).to_numpy(zero_copy_only=False)

    return _parse_in_python(rewrite, F.col(column), T.StringType())


def text_sql(column: str, kind: T.DataType) -> str:
    """Returns SQL for the column as text. Whole floats lose their ".0", so that an id reads alike from every file."""
    if not isinstance(kind, FLOATS):
        return f"CAST({_in_utc(column, kind)} AS STRING)"
    return (
        f"CASE WHEN {column} = rint({column}) AND abs({column}) < 1e18 THEN string(bigint({column})) "
        f"WHEN NOT isnan({column}) THEN string({column}) END"
    )


def any_filled_sql(columns: Sequence[str], kinds: Mapping[str, T.DataType]) -> str:
    """Returns SQL that is true where any of the columns has a value, as `cells.has_value` judges it, and else null."""
    cases = (f"WHEN {_has_value_sql(column, kinds[column])} THEN true" for column in columns)
    return f"CASE {' '.join(cases)} END"


def _has_value_sql(column: str, kind: T.DataType) -> str:
    if isinstance(kind, T.StringType):
        return f"{column} NOT RLIKE r'{_NO_VALUE}'"
    return f"{column} <> double('nan')" if isinstance(kind, FLOATS) else f"{column} IS NOT NULL"


def _number(column: str, kind: T.DataType, text: Column) -> Column:
    """Returns the column as numbers, with null in place of NaN, which Spark treats as greater than every number."""
    if isinstance(kind, (T.IntegralType, T.DecimalType, T.BooleanType)):
        return F.expr(f"int({column})" if kind == T.BooleanType() else column)
    if isinstance(kind, FLOATS):
        double = text.cast("double") if kind == T.FloatType() else F.expr(column)  # 0.1f is 0.1
        return F.when(F.abs(double) < float("inf"), double)
    if isinstance(kind, _DATES):
        return F.expr("double(NULL)")
    return _parse_in_python(lambda cells: to_numbers(cells)[0], text, T.DoubleType())


def _in_utc(column: str, kind: T.DataType) -> str:
    """Returns SQL for a timestamp column in UTC, as a model reads it, and not in the session's time zone."""
    return f"({_EPOCH} + {_MICROSECOND} * unix_micros({column}))" if kind == T.TimestampType() else column


def _parse_in_python(read: Callable[[pa.Array], np.ndarray], text: Column, kind: T.DataType) -> Column:
    """Returns the column that `read` makes of the text, through a vectorised UDF. NaN comes back as null."""
    udf = F.pandas_udf(lambda cells: pd.Series(read(pa.array(cells, pa.string()))), kind)  # type: ignore[call-overload]
    return udf(text)

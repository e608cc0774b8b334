"""What a cell means to a rule. Typed cells stay in SQL, and text is read by `features.cells` itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.conditions.views import NO_WORDS, SPACES, YES_WORDS, View, text_to_dates
from cate_spark.features.cells import MISSING_WORDS, TYPOGRAPHIC, to_numbers
from cate_spark.io.readers import dates

FLOATS = (T.FloatType, T.DoubleType)
DATES = (T.DateType, T.TimestampType, T.TimestampNTZType)
SCALARS = (T.AtomicType, T.NullType, T.DayTimeIntervalType)
_BLANKS = r"[\t-\r\x1c-\x1f\x85\p{Z}]*+"
_NO_VALUE = f"(?i)^{_BLANKS}(?:{'|'.join(map(re.escape, MISSING_WORDS))}){_BLANKS}$"
_EPOCH, _MICROSECOND = "TIMESTAMP_NTZ '1970-01-01'", "INTERVAL '0.000001' SECOND"


def view_of(column: str, kind: T.DataType, view: View) -> Column:
    """Returns the column in one of the views that `conditions/views.py` defines."""
    if view == "filled":
        return F.expr(any_filled_sql([column], {column: kind}))
    if view != "own" and isinstance(kind, T.DayTimeIntervalType):  # a duration is a number of days
        seconds = f"CAST(CAST({column} AS INTERVAL DAY TO SECOND) AS DECIMAL(24, 6))"
        column, kind = f"(double({seconds} * 1000000) / 86400e6)", T.DoubleType()
    if view == "own":
        view = "text" if isinstance(kind, T.StringType) else "number" if isinstance(kind, FLOATS) else view
    if view == "own" or not isinstance(kind, SCALARS):
        return F.expr(column)
    text = F.expr(f"nullif(btrim({text_sql(column, kind)}, '{SPACES}'), '')")
    if view in ("text", "level"):
        return text if view == "text" else F.translate(F.lower(text), *TYPOGRAPHIC)
    if view in ("date", "period"):
        if isinstance(kind, DATES):
            return F.expr(_in_utc(column, kind))
        if view == "date" and isinstance(kind, (T.NumericType, T.BooleanType)):
            return F.expr("CAST(NULL AS TIMESTAMP_NTZ)")
        microseconds = _apply(lambda cells: text_to_dates(cells, view), text, T.DoubleType())
        return F.expr(_EPOCH) + F.expr(_MICROSECOND) * microseconds.cast("long")
    number = _number(column, kind, text)
    if view != "number" and isinstance(kind, T.StringType):
        word = F.lower(text)
        number = F.when(word.isin(*YES_WORDS), 1).when(word.isin(*NO_WORDS), 0).otherwise(number)
    return number != 0 if view == "truth" else number


def from_date_format(column: str, date_format: str) -> Column:
    def rewrite(cells: pa.Array) -> np.ndarray:
        return dates.from_format(cells, date_format).to_numpy(zero_copy_only=False)

    return _apply(rewrite, F.col(column), T.StringType())


def text_sql(column: str, kind: T.DataType) -> str:
    """Whole floats lose their ".0", so that an id or a code reads the same from every file."""
    if not isinstance(kind, FLOATS):
        return f"CAST({_in_utc(column, kind)} AS STRING)"
    return (
        f"CASE WHEN {column} = rint({column}) AND abs({column}) < 1e18 THEN string(bigint({column})) "
        f"WHEN NOT isnan({column}) THEN string({column}) END"
    )


def any_filled_sql(columns: Sequence[str], kinds: Mapping[str, T.DataType]) -> str:
    """True where `cells.has_value` is for any of them, and else null."""
    cases = (f"WHEN {_filled_sql(column, kinds[column])} THEN true" for column in columns)
    return f"CASE {' '.join(cases)} END"


def _filled_sql(column: str, kind: T.DataType) -> str:
    if isinstance(kind, T.StringType):
        return f"{column} NOT RLIKE r'{_NO_VALUE}'"
    return f"{column} <> double('nan')" if isinstance(kind, FLOATS) else f"{column} IS NOT NULL"


def _number(column: str, kind: T.DataType, text: Column) -> Column:
    """Null stands for NaN, which to Spark is greater than every number."""
    if isinstance(kind, (T.IntegralType, T.DecimalType, T.BooleanType)):
        return F.expr(f"int({column})" if kind == T.BooleanType() else column)
    if isinstance(kind, FLOATS):
        double = text.cast("double") if kind == T.FloatType() else F.expr(column)  # 0.1f is 0.1
        return F.when(F.abs(double) < float("inf"), double)
    if isinstance(kind, DATES):
        return F.expr("double(NULL)")
    return _apply(lambda cells: to_numbers(cells)[0], text, T.DoubleType())


def _in_utc(column: str, kind: T.DataType) -> str:
    """Spark would show a timestamp in the session's time zone, but a model reads it in UTC."""
    return f"({_EPOCH} + {_MICROSECOND} * unix_micros({column}))" if kind == T.TimestampType() else column


def _apply(read: Callable[[pa.Array], np.ndarray], text: Column, kind: T.DataType) -> Column:
    """A vectorised UDF. NaN comes back as null."""
    udf = F.pandas_udf(lambda cells: pd.Series(read(pa.array(cells, pa.string()))), kind)  # type: ignore[call-overload]
    return udf(text)

"""What a cell means to a rule. Typed cells stay in SQL, and text is read by `features.cells` itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.errors import DataError
from cate_spark.features.cells import MISSING_WORDS, TYPOGRAPHIC, dates_in_doubt, to_days, to_numbers
from cate_spark.io.readers import dates

# A flag is a number that may also be written yes or no. A level is text in lower case.
# A datetime is a date that may also be anything that Spark's own date functions take, such as 2024-03.
View = Literal["number", "flag", "truth", "date", "datetime", "level", "text", "own"]

FLOATS = (T.FloatType, T.DoubleType)
_BLANKS = r"[\t-\r\x1c-\x1f\x85\p{Z}]*+"
_NO_VALUE = f"(?i)^{_BLANKS}(?:{'|'.join(map(re.escape, MISSING_WORDS))}){_BLANKS}$"


def view_of(column: str, kind: T.DataType, view: View) -> Column:
    if view == "own" or not isinstance(kind, T.AtomicType):
        return F.col(column)
    text = F.expr(f"nullif(btrim({text_sql(column, kind)}, ' \t\r\n\u00a0'), '')")
    if view in ("text", "level"):
        return text if view == "text" else F.translate(F.lower(text), *TYPOGRAPHIC)
    if view in ("date", "datetime"):
        if isinstance(kind, (T.DateType, T.TimestampType, T.TimestampNTZType)):
            return F.col(column)
        days = _apply(_days, text, T.DoubleType())
        date = F.expr("TIMESTAMP_NTZ '1970-01-01'") + F.expr("INTERVAL 1 DAY") * days
        return (
            date
            if view == "date"
            else F.coalesce(F.expr(f"try_cast(string({column}) AS TIMESTAMP_NTZ)"), date)
        )
    number = _number(column, kind, text)
    if view != "number" and isinstance(kind, T.StringType):
        word = F.lower(text)
        number = F.when(word.isin("t", "y", "yes"), 1).when(word.isin("f", "n", "no"), 0).otherwise(number)
    return number != 0 if view == "truth" else number


def from_date_format(column: str, date_format: str) -> Column:
    def rewrite(cells: pa.Array) -> np.ndarray:
        return dates.from_format(cells, date_format).to_numpy(zero_copy_only=False)

    return _apply(rewrite, F.col(column), T.StringType())


def text_sql(column: str, kind: T.DataType) -> str:
    """Whole floats lose their ".0", so that an id or a code reads the same from every file."""
    if not isinstance(kind, FLOATS):
        return f"CAST({column} AS STRING)"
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
        double = text.cast("double") if kind == T.FloatType() else F.col(column)  # 0.1f is 0.1
        return F.when(F.abs(double) < float("inf"), double)
    return _apply(lambda cells: to_numbers(cells)[0], text, T.DoubleType())


def _days(cells: pa.Array) -> np.ndarray:
    """An odd cell is null, but a rule must not be false for everyone for want of a format."""
    days, _ = to_days(cells)
    if np.isnan(days).all() and (in_doubt := cells.filter(dates_in_doubt(cells))):
        raise DataError(
            f"A rule reads the date {in_doubt[0].as_py()!r}, whose format is not known. "
            "State it, as in `date_format: DD/MM/YYYY`."
        )
    return days


def _apply(read: Callable[[pa.Array], np.ndarray], text: Column, kind: T.DataType) -> Column:
    """A vectorised UDF. NaN comes back as null."""
    udf = F.pandas_udf(lambda cells: pd.Series(read(pa.array(cells, pa.string()))), kind)  # type: ignore[call-overload]
    return udf(text)

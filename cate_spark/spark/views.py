"""What a cell means to a rule. Typed cells stay in SQL, and text is read by `features.cells` itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.features.cells import MISSING_WORDS, to_days, to_numbers

# A flag is a number that may also be written yes or no. A level is text in lower case.
View = Literal["number", "flag", "truth", "date", "level", "text", "own"]

FLOATS = (T.FloatType, T.DoubleType)
_BLANKS = r"[\t-\r\x1c-\x1f\x85\p{Z}]*+"
_NO_VALUE = f"(?i)^{_BLANKS}(?:{'|'.join(map(re.escape, MISSING_WORDS))}){_BLANKS}$"


def view_of(column: str, kind: T.DataType, view: View) -> Column:
    if view == "own" or not isinstance(kind, T.AtomicType):
        return F.col(column)
    text = F.expr(f"nullif(btrim({text_sql(column, kind)}, ' \t\r\n\u00a0'), '')")
    if view in ("text", "level"):
        return text if view == "text" else F.lower(text)
    if view == "date":
        if isinstance(kind, (T.DateType, T.TimestampType, T.TimestampNTZType)):
            return F.col(column)
        return F.expr("TIMESTAMP_NTZ '1970-01-01'") + F.expr("INTERVAL 1 DAY") * _read(to_days, text)
    number = _number(column, kind, text)
    if view != "number" and isinstance(kind, T.StringType):
        word = F.lower(text)
        number = F.when(word.isin("t", "y", "yes"), 1).when(word.isin("f", "n", "no"), 0).otherwise(number)
    return number != 0 if view == "truth" else number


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
    return _read(to_numbers, text)


def _read(parse: Callable[[pa.Array], tuple], text: Column) -> Column:
    udf = F.pandas_udf(lambda cells: pd.Series(parse(pa.array(cells, pa.string()))[0]), T.DoubleType())  # type: ignore[call-overload]
    return udf(text)

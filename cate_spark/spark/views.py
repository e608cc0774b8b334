"""SQL for what a cell means, as `core.cells` would read it. None of it can fail, in ANSI mode or out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from pyspark.sql import types as T

from cate_spark.features.cells import DECORATION, NEGATIVE_SIGN, PLAIN_NUMBER, STYLED_NUMBER

# A flag is a number that may also be written yes or no. A level is text in lower case.
View = Literal["number", "flag", "truth", "date", "level", "text", "own"]

FLOATS = (T.FloatType, T.DoubleType)
_NOT_BLANK = r"[^\t-\r\x1c-\x1f\x85\p{Z}]"


def view_sql(column: str, kind: T.DataType, view: View) -> str:
    if view == "own" or not isinstance(kind, T.AtomicType):
        return column
    text = f"nullif(btrim({text_sql(column, kind)}, ' \t\r\n\u00a0'), '')"
    if view == "text":
        return text
    if view == "level":
        return f"lower({text})"
    if view == "date":
        is_date = isinstance(kind, (T.DateType, T.TimestampType, T.TimestampNTZType))
        return column if is_date else f"try_cast(replace({text}, '/', '-') AS TIMESTAMP)"
    number = _number_sql(column, kind, text)
    if view != "number" and isinstance(kind, T.StringType):
        number = (
            f"CASE WHEN lower({text}) IN ('t', 'y', 'yes') THEN 1 "
            f"WHEN lower({text}) IN ('f', 'n', 'no') THEN 0 ELSE {number} END"
        )
    return f"{number} <> 0" if view == "truth" else number


def text_sql(column: str, kind: T.DataType) -> str:
    """Whole floats lose their ".0", so that an id or a code reads the same from every file."""
    if not isinstance(kind, FLOATS):
        return f"CAST({column} AS STRING)"
    return (
        f"CASE WHEN {column} = rint({column}) AND abs({column}) < 1e18 THEN string(bigint({column})) "
        f"WHEN NOT isnan({column}) THEN string({column}) END"
    )


def any_filled_sql(columns: Sequence[str], kinds: Mapping[str, T.DataType]) -> str:
    """True where any of them is not null, NaN or blank, and else null."""
    cases = (f"WHEN {_filled_sql(column, kinds[column])} THEN true" for column in columns)
    return f"CASE {' '.join(cases)} END"


def _filled_sql(column: str, kind: T.DataType) -> str:
    if isinstance(kind, T.StringType):
        return f"{column} RLIKE r'{_NOT_BLANK}'"
    return f"{column} <> double('nan')" if isinstance(kind, FLOATS) else f"{column} IS NOT NULL"


def _number_sql(column: str, kind: T.DataType, text: str) -> str:
    """Null stands for NaN, which to Spark is greater than every number."""
    if isinstance(kind, (T.IntegralType, T.DecimalType)):
        return column
    if isinstance(kind, T.BooleanType):
        return f"int({column})"
    if isinstance(kind, T.DoubleType):
        return f"if(abs({column}) < double('inf'), {column}, NULL)"
    plain, styled, negative, decoration = (
        "r'" + pattern.replace("'", r"\x27") + "'"
        for pattern in (f"^(?:{PLAIN_NUMBER})$", f"^(?:{STYLED_NUMBER})$", NEGATIVE_SIGN, DECORATION)
    )
    return (
        f"CASE WHEN {text} RLIKE {plain} THEN double({text}) "
        f"WHEN {text} RLIKE {styled} "
        f"THEN if({text} RLIKE {negative}, -1, 1) * double(regexp_replace({text}, {decoration}, '')) "
        f"WHEN lower({text}) = 'true' THEN 1 WHEN lower({text}) = 'false' THEN 0 END"
    )

"""The keys of ids, as Spark columns."""

from __future__ import annotations

from functools import reduce
from operator import or_

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.features.ids import AS_FRACTION, FRACTION_MARKS
from cate_spark.spark.tables import Table


def id_type(table: Table, name: str) -> T.DataType:
    return table.frame.schema[table.names.index(name)].dataType


def id_key(table: Table, name: str) -> Column:
    """The rule of `features.ids`, applied in the JVM so that ids are joined with no trip through Python."""
    column, kind = table.column(name), id_type(table, name)
    if isinstance(kind, T.BinaryType):
        return F.hex(column)
    text = F.trim(column.cast("string"))
    if isinstance(kind, T.IntegralType):
        return text
    # The marks spare plain ids the pattern.
    is_fraction = reduce(or_, map(text.contains, FRACTION_MARKS)) & text.rlike(AS_FRACTION)
    whole = F.when(text.cast("double") % 1 == 0, text.cast("decimal(38,0)").cast("string")).otherwise(text)
    is_filled = ~F.isnan(column) if isinstance(kind, T.FractionalType) else text != ""
    return F.when(is_fraction, whole).when(is_filled, text)

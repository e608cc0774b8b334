"""What makes two ids the same record."""

from __future__ import annotations

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.spark.tables import Table


def id_type(table: Table, name: str) -> T.DataType:
    return table.frame.schema[table.names.index(name)].dataType


def id_key(table: Table, name: str) -> Column:
    """The id as text, null where it is empty. 7, 7.0 and "7" are one record; "007" is another."""
    column, kind = table.column(name), id_type(table, name)
    if isinstance(kind, T.BinaryType):
        return F.hex(column)
    text = F.trim(column.cast("string"))
    if isinstance(kind, T.FractionalType):
        is_exact = isinstance(kind, T.DecimalType) or F.abs(column) < 1e30
        whole = F.when((column % 1 == 0) & is_exact, column.cast("decimal(38,0)").cast("string"))
        return F.when(~F.isnan(column), F.coalesce(whole, text))
    return F.when(text != "", text)


def id_from_key(key: str, kind: T.DataType) -> Column:
    """For a record that is absent tonight, and known by its key alone."""
    return (
        F.unhex(key)
        if isinstance(kind, T.BinaryType)
        else F.expr(f"try_cast({key} AS {kind.simpleString()})")
    )

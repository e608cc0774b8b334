"""The tables of responses of a night, as one DataFrame."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cate_spark.orders.commits import FilesRead
from cate_spark.orders.table import ERROR, EVENTS, HIT, NO_HIT
from cate_spark.orders.vendor_rows import TONIGHT
from cate_spark.spark.tables import Source
from cate_spark.spec.names import require_names

RESPONSE_COLUMNS = ("order_id", "status")

_PREFIX = "/responses/"  # of these files' names in the ledger, where a vendor's begin with its product


def read_response_tables(
    sources: Sequence[Source], earlier: FilesRead, today: int
) -> tuple[DataFrame | None, FilesRead]:
    """The rows of all the tables, and the day on which each of their files was first read, for the ledger to keep."""
    frames: list[DataFrame] = []
    files_read: FilesRead = {}
    for source in sources:
        rows, prefix = _rows(source), f"{_PREFIX}{source.location}/"
        files = [
            row.source for row in rows.where(F.col("event") == ERROR).select("source").distinct().collect()
        ]
        days = {file: earlier[prefix + file][1] for file in files if prefix + file in earlier}
        files_read |= {prefix + file: ["", days.get(file, today), today] for file in files}
        frames.append(rows.withColumn("first_read", _day_of_file(days)).drop("source"))
    return reduce(lambda above, below: above.union(below), frames) if frames else None, files_read


def _day_of_file(days: dict[str, int]) -> Column:
    by_file = F.create_map(*(F.lit(part) for pair in days.items() for part in pair))
    return F.coalesce(F.try_element_at(by_file, F.col("source")), F.lit(TONIGHT)) if days else F.lit(TONIGHT)


def _rows(source: Source) -> DataFrame:
    require_names(RESPONSE_COLUMNS, source.columns, source.location)
    table = source.read([*RESPONSE_COLUMNS, "attempt"], verbatim=["order_id"])
    identifier, status = (F.lower(F.trim(table.column(name).cast("string"))) for name in RESPONSE_COLUMNS)
    event = F.coalesce(*(F.when(status == EVENTS[code], code) for code in (HIT, NO_HIT, ERROR)))
    attempt = F.expr("try_cast(try_cast(c2 AS DOUBLE) AS INT)") if "attempt" in table.names else F.lit(0)
    unknown = F.when(event.isNull(), F.format_string("the status '%s' is not hit, no_hit or error", status))
    return table.frame.select(
        "source",
        identifier.alias("order_id"),
        event.alias("event"),
        F.coalesce(attempt, F.lit(0)).alias("attempt"),
        F.concat(F.lit(f"{source.location}: "), F.coalesce("problem", unknown)).alias("fault"),
    )

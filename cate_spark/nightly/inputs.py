"""Joins tonight's records with their orders so far, and with the responses to those orders."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.errors import DataError
from cate_spark.orders.state import ORDERS, STATE, all_order_ids, parents, places
from cate_spark.orders.stored_state import StoredState
from cate_spark.orders.table import ERROR, EVENTS, HIT, NO_HIT
from cate_spark.spark.batches import Batches
from cate_spark.spark.ids import id_from_key
from cate_spark.spark.internals import from_arrow_schema
from cate_spark.spark.tables import Source, Table
from cate_spark.spec.names import require_names

RESPONSE_COLUMNS = ("order_id", "status")


def with_orders(incoming: Table, state: StoredState | None, responses: Sequence[Source]) -> tuple[Table, int]:
    """Records with orders come along even if absent tonight. Also counts the responses that match no order."""
    spark = incoming.frame.sparkSession
    answers, unmatched = _match(spark, state, responses) if responses else (None, 0)
    if state is None:
        return incoming, unmatched
    orders = _read_state(spark, state)
    orders = orders if answers is None else orders.join(answers, "key", "left")
    known_id = F.coalesce("id", id_from_key("key", incoming.frame.schema["id"].dataType))
    joined = incoming.frame.join(orders, "key", "full_outer").withColumn("id", known_id)
    return incoming.with_shuffled(joined, "key"), unmatched


def _read_state(spark: SparkSession, state: StoredState) -> DataFrame:
    """Whatever the cluster's own settings, a file that cannot be read is an error."""
    reader = spark.read.options(ignoreCorruptFiles=False, ignoreMissingFiles=False)
    pattern = re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", state.folder.url)
    return reader.schema(from_arrow_schema(STATE)).parquet(pattern)


def _read_responses(source: Source) -> DataFrame:
    require_names(RESPONSE_COLUMNS, source.columns, source.location)
    table = source.read([*RESPONSE_COLUMNS, "attempt"], verbatim=["order_id"])
    identifier, status = (F.lower(F.trim(table.column(name).cast("string"))) for name in RESPONSE_COLUMNS)
    event = F.coalesce(*(F.when(status == EVENTS[code], code) for code in (HIT, NO_HIT, ERROR)))
    attempt = F.expr("try_cast(try_cast(c2 AS DOUBLE) AS INT)") if "attempt" in table.names else F.lit(0)
    unknown = F.when(event.isNull(), F.format_string("the status '%s' is not hit, no_hit or error", status))
    return table.frame.select(
        identifier.alias("order_id"),
        event.alias("event"),
        F.coalesce(attempt, F.lit(0)).alias("attempt"),
        F.concat(F.lit(f"{source.location}: "), F.coalesce("problem", unknown)).alias("fault"),
    )


def _match(
    spark: SparkSession, state: StoredState | None, sources: Sequence[Source]
) -> tuple[DataFrame | None, int]:
    """Each record's responses, and the number that match no order."""
    responses = reduce(lambda a, b: a.union(b), map(_read_responses, sources))
    if state is None:
        matched = responses.withColumn("key", F.lit(None))
    else:
        matched = responses.join(_order_ids(spark, state), "order_id", "left")
    fault, unmatched = matched.agg(F.min("fault"), F.count_if(F.col("key").isNull())).collect()[0]
    if fault:
        raise DataError(f"{fault}. Correct that row of the responses; nothing was booked.")
    if state is None:
        return None, unmatched
    by_record = matched.where(F.col("key").isNotNull()).groupBy("key")
    return by_record.agg(F.collect_set(F.struct("place", "event", "attempt")).alias("responses")), unmatched


def _order_ids(spark: SparkSession, state: StoredState) -> DataFrame:
    """A task reads each file itself, which spares the orders a trip from the JVM."""

    def identify(numbers: Batches) -> Batches:
        for batch in state.batches(number for task in numbers for number in task["id"].to_pylist()):
            record, ids = parents(batch[ORDERS]), all_order_ids(batch["key"], batch[ORDERS])
            place = pa.array(places(record), pa.int32())
            yield pa.record_batch([batch["key"].take(record), place, ids], ["key", "place", "order_id"])

    files = spark.range(len(state.files), numPartitions=len(state.files))
    return files.mapInArrow(identify, "key string, place int, order_id string")

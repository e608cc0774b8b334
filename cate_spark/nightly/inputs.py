"""Joins tonight's records with their orders so far, and with the responses to those orders."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cate_spark.errors import DataError
from cate_spark.orders.state import order_ids, parents
from cate_spark.orders.table import ERROR, EVENTS, HIT, NO_HIT
from cate_spark.spark.batches import Batches
from cate_spark.spark.ids import id_from_key
from cate_spark.spark.tables import Source, Table
from cate_spark.spec.names import require_names

RESPONSE_COLUMNS = ("order_id", "status")


def with_orders(incoming: Table, state: DataFrame | None, responses: Sequence[Source]) -> tuple[Table, int]:
    """Records with orders come along even if absent tonight. Also counts the responses that match no order."""
    unmatched = 0
    if responses:
        state, unmatched = _with_responses(
            state, reduce(lambda a, b: a.union(b), map(_read_responses, responses))
        )
    if state is None:
        return incoming, unmatched
    known_id = F.coalesce("id", id_from_key("key", incoming.frame.schema["id"].dataType))
    joined = incoming.frame.join(state, "key", "full_outer").withColumn("id", known_id)
    return incoming.with_shuffled(joined, "key"), unmatched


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


def _with_responses(state: DataFrame | None, responses: DataFrame) -> tuple[DataFrame | None, int]:
    if state is None:
        matched = responses.withColumn("key", F.lit(None))
    else:
        orders = state.mapInArrow(_identified, "key string, place int, order_id string")
        matched = responses.join(orders, "order_id", "left")
    fault, unmatched = matched.agg(F.min("fault"), F.count_if(F.col("key").isNull())).collect()[0]
    if fault:
        raise DataError(f"{fault}. Correct that row of the responses; nothing was booked.")
    if state is None:
        return None, unmatched
    by_record = matched.where(F.col("key").isNotNull()).groupBy("key")
    heard = by_record.agg(F.collect_set(F.struct("place", "event", "attempt")).alias("responses"))
    return state.join(heard, "key", "left"), unmatched


def _identified(state: Batches) -> Batches:
    for batch in state:
        record = parents(batch["book"])
        keys, places = batch["key"].take(record), np.arange(len(record)) - np.searchsorted(record, record)
        ids = order_ids(keys, batch["book"].flatten())
        yield pa.record_batch([keys, pa.array(places, pa.int32()), ids], ["key", "place", "order_id"])

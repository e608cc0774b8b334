"""Joins tonight's records with those that were carried, their orders so far, and the answers to those orders."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructType

from cate_spark.conditions import Condition
from cate_spark.errors import DataError
from cate_spark.features.cell_maps import CELL_MAP
from cate_spark.nightly.carrying import OPEN_RECORDS
from cate_spark.nightly.layout import RESPONSE, SUPPLIED, VENDOR_ANSWERS
from cate_spark.orders.packing import PACKED_STATE, pack_orders, unpack_orders
from cate_spark.orders.products import ProductChanges
from cate_spark.orders.state import ORDERS, STATE, order_places, read_orders
from cate_spark.orders.stored_state import StoredState
from cate_spark.orders.table import NONE
from cate_spark.orders.vendor_answers import ANSWER, VendorAnswers
from cate_spark.orders.vendor_rows import ROW
from cate_spark.spark.batches import Batches
from cate_spark.spark.conditions import answer
from cate_spark.spark.files import read_parquet
from cate_spark.spark.ids import id_from_key
from cate_spark.spark.internals import from_arrow_schema
from cate_spark.spark.packing import map_packed
from cate_spark.spark.scans import slot
from cate_spark.spark.tables import Source, Table
from cate_spark.spark.views import text_sql
from cate_spark.spec import Spec
from cate_spark.spec.names import name_key

_VENDOR_ANSWERS = pa.schema([("key", pa.string()), (VENDOR_ANSWERS, pa.list_(ANSWER)), (SUPPLIED, CELL_MAP)])


@dataclass(frozen=True)
class Known:
    """What is known of the records apart from tonight's table."""

    state: StoredState | None
    open_records: StoredState | None
    responses: DataFrame | None
    vendor_rows: DataFrame | None
    vendor_answers: VendorAnswers
    changes: ProductChanges


def with_known(incoming: Table, known: Known) -> tuple[Table, int]:
    """Records with orders come along even if absent tonight. Also counts the responses that match no order."""
    spark, state, kind = incoming.frame.sparkSession, known.state, incoming.frame.schema["id"].dataType
    answers, unmatched = (None, 0) if known.responses is None else _match(spark, state, known.responses)
    frames = [_packed_orders(spark, state)] if state else []
    frames += [] if answers is None else [answers]
    frames += [_read_stored(spark, known.open_records, OPEN_RECORDS)] if known.open_records else []
    frames += [] if known.vendor_rows is None else [_vendor_answers(known.vendor_rows, known)]
    if not frames:
        return incoming, unmatched
    joined = incoming.frame.join(_side_by_side(frames), "key", "full_outer")
    as_sent = [F.col("carried_id")] if known.open_records and kind == StringType() else []
    joined = joined.withColumn("id", F.coalesce("id", *as_sent, id_from_key("key", kind))).drop("carried_id")
    return incoming.with_shuffled(joined, "key"), unmatched


def rule_columns(conditions: Mapping[str, str], inputs: Sequence[str], source: Source) -> list[str]:
    """Those that the rules read. A product's column need not be in tonight's table."""
    names = list({name_key(name): name for name in (*source.columns, *inputs)}.values())
    return list(dict.fromkeys(name for sql in conditions.values() for name in Condition(sql, names).names))


def with_rule_answers(
    records: Table, spec: Spec, conditions: Mapping[str, str], names: Sequence[str]
) -> Table:
    """From each record's merged cells, which are text. `names` are the columns that the rules read."""
    frame, slots = records.frame, {name: slot(index) for index, name in enumerate(names)}

    def merged(name: str) -> Column:
        label = (
            "id" if name == spec.id else f"c{records.names.index(name)}" if name in records.names else None
        )
        own = F.expr(
            f"nullif(trim({text_sql(label, frame.schema[label].dataType)}), '')" if label else "string(NULL)"
        )
        supplied, carried = (
            F.try_element_at(m, F.lit(name)) if m in frame.columns else own for m in (SUPPLIED, "carried")
        )
        return F.coalesce(supplied, own, carried)

    parsed = [Condition(sql, names) for sql in conditions.values()]
    viewed, answers = answer(
        frame.withColumns({slots[n]: merged(n) for n in names}), parsed, slots, spec.exact_text
    )
    return records.with_frame(viewed.selectExpr(*frame.columns, *answers).toDF(*frame.columns, *conditions))


def _side_by_side(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda left, right: left.join(right, "key", "full_outer"), frames)


def _read_stored(spark: SparkSession, stored: StoredState, schema: pa.Schema) -> DataFrame:
    return read_parquet(spark, [stored.folder.url], from_arrow_schema(schema))


def _vendor_answers(rows: DataFrame, known: Known) -> DataFrame:
    """By key. A row that names no known order gets a key that no record has, and so is counted like the others."""
    spark, state, changes, matcher = rows.sparkSession, known.state, known.changes, known.vendor_answers
    if state:
        rows = rows.join(_order_ids(spark, state).withColumnRenamed("key", "owner"), "order_id", "left")
    owner, place = (F.col("owner"), F.col("place")) if state else (F.lit(None), F.lit(None))
    nobody = F.concat_ws("\x1f", F.lit(""), "number")
    key = F.coalesce(owner, F.when(F.col("order_id").isNull(), F.col("key")), nobody)
    row = F.struct(*ROW.names, "number", F.coalesce(place, F.lit(NONE)).alias("place"))
    by_record = rows.groupBy(key.alias("key")).agg(F.collect_list(row).alias("rows"))
    if state:
        by_record = by_record.join(_packed_orders(spark, state), "key", "left")

    def match(batches: Batches) -> Batches:
        for batch in batches:
            table, _ = read_orders(matcher.spec, changes.renaming(batch["key"], unpack_orders(batch)))
            yield pa.record_batch([batch["key"], *matcher.match(table, batch["rows"])], _VENDOR_ANSWERS.names)

    return map_packed(by_record, match, from_arrow_schema(_VENDOR_ANSWERS))


def _match(
    spark: SparkSession, state: StoredState | None, responses: DataFrame
) -> tuple[DataFrame | None, int]:
    """Each record's responses, and the number that match no order."""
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
    return by_record.agg(F.collect_set(F.struct(*pa.schema(RESPONSE).names)).alias("responses")), unmatched


def _packed_orders(spark: SparkSession, state: StoredState) -> DataFrame:
    def pack(keys: pa.Array, order_lists: pa.ListArray) -> pa.RecordBatch:
        return pa.record_batch([keys, pack_orders(order_lists)], PACKED_STATE.names)

    return _map_state(spark, state, pack, from_arrow_schema(PACKED_STATE))


def _order_ids(spark: SparkSession, state: StoredState) -> DataFrame:
    return _map_state(spark, state, order_places, "key string, place int, order_id string")


def _map_state(
    spark: SparkSession,
    state: StoredState,
    work: Callable[[pa.Array, pa.ListArray], pa.RecordBatch],
    schema: str | StructType,
) -> DataFrame:
    """Where it can, a task reads each file itself, which spares the orders a trip from the JVM."""

    def run(batches: Batches) -> Batches:
        return (work(batch["key"], batch[ORDERS]) for batch in batches)

    def read(numbers: Batches) -> Batches:
        return run(state.batches(number for task in numbers for number in task["id"].to_pylist()))

    if state.folder.through_spark:
        return _read_stored(spark, state, STATE).mapInArrow(run, schema)
    return spark.range(len(state.files), numPartitions=len(state.files)).mapInArrow(read, schema)

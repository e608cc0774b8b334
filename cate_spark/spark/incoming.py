"""The reading of the records to be scored into a DataFrame: the model's columns, with each id checked."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cate_spark.config.names import require_names
from cate_spark.config.operations import Rule
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EMPTY_ID, REPEATED_ID
from cate_spark.model.incoming_columns import incoming_request
from cate_spark.policy.rules import rule_conditions
from cate_spark.spark.tables import Source, Table, id_key

_BROADCAST_IDS = 1_000_000
_ROWS_PER_PARTITION = 1 << 33  # in monotonically_increasing_id


def read_incoming(
    source: Source,
    spec: Spec,
    rules: dict[int, Rule],
    run_id: str,
    unused: Collection[str] = (),
    categories: Collection[str] = (),
    extra: Collection[str] = (),
    answer_rules: bool = True,
) -> Table:
    """Returns the model's columns and the `extra` ones, with `id` and its `key`, which is the id in a standard form.

    With `answer_rules`, each rule adds a boolean: `eligible<product>` or `required<product>`.
    """
    ids = [spec.id] if spec.id else []
    require_names([*ids, *spec.free_columns], source.columns, source.location)
    request = incoming_request(source.columns, spec, rules, unused, categories, extra)
    conditions = rule_conditions(rules if answer_rules else {})
    table = source.read(request.names, conditions=conditions, pools=request.pools, roles=request.roles)
    if not spec.id:
        frame = _with_row_numbers(table.frame)
        return table.with_frame(frame.withColumn("key", F.concat_ws("\x1f", F.lit(run_id), "id")))
    # The id is the last column, so it can go by its own name without leaving a gap in c0..cN.
    id_label = f"c{len(table.names) - 1}"
    frame = table.frame.withColumn("key", id_key(table, spec.id)).withColumnRenamed(id_label, "id")
    return _flag_bad_ids(replace(table, frame=frame, names=table.names[:-1]))


def _flag_bad_ids(table: Table) -> Table:
    """Returns the table with a `problem`, and no key, in every row whose id is empty or repeated."""
    keys = table.frame.select("key").where(F.col("key").isNotNull())
    repeated = _repeated(keys)
    problem = F.when(F.col("key").isNull(), EMPTY_ID)
    # Hashes are quicker to shuffle and count than ids, and on most nights show that no id repeats.
    if count := _repeated(keys.select(F.xxhash64("key").alias("key"))).count():
        if count < _BROADCAST_IDS:
            table = table.with_frame(table.frame.join(F.broadcast(repeated), "key", "left"))
        else:
            table = table.with_shuffled(table.frame.join(repeated, "key", "left"), "key")
        problem = problem.when(F.col("count").isNotNull(), REPEATED_ID)
    changes = {"problem": F.coalesce("problem", problem), "key": F.when(problem.isNull(), F.col("key"))}
    return table.with_frame(table.frame.withColumns(changes).drop("count"))


def _repeated(keys: DataFrame) -> DataFrame:
    # Nearly all are distinct, so counting them before the shuffle too would be wasted.
    return keys.repartition("key").groupBy("key").count().where(F.col("count") > 1)


def _with_row_numbers(frame: DataFrame) -> DataFrame:
    """Returns the frame with an `id` from zero in the order of reading, which for one file is the order of its rows."""
    sizes = {row[0]: row[1] for row in frame.groupBy(F.spark_partition_id()).count().collect()}
    starts = accumulate((sizes.get(index, 0) for index in range(max(sizes, default=0))), initial=0)
    start = F.array(*(F.lit(first).cast("long") for first in starts))[F.spark_partition_id()]
    return frame.withColumn("id", start + F.monotonically_increasing_id() % _ROWS_PER_PARTITION)

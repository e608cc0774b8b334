"""Scoring of a Spark DataFrame for `CateModel`: predictions, plans (the data products to buy) and rejected rows.

The config's rules on who may or must get a product apply, as does its cap on one run's spending, but earlier orders are
not known. `local.py` does the same for pandas. With `strict`, a row that cannot be read raises a DataError. Input
columns are renamed c0..cN, and a row's `problem` is null, or else says why the row is rejected.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from operator import or_

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.config.names import match_names, require_names
from cate_spark.config.operations import Rule
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EMPTY_ID, REPEATED_ID, Cells, RowErrors
from cate_spark.errors import DataError
from cate_spark.ledger.cap import Cell, Limits, queue_of
from cate_spark.ledger.without_ledger import ModelWithRules
from cate_spark.model.columns import incoming_request, prediction_columns
from cate_spark.model.model import Decisions, Model
from cate_spark.model.target import target_for
from cate_spark.policy.rules import rule_conditions
from cate_spark.spark.batches import Batches, named_cells
from cate_spark.spark.internals import from_arrow_schema
from cate_spark.spark.shipping import ship_package
from cate_spark.spark.tables import Source, Table, from_frame, id_key

_BROADCAST_IDS = 1_000_000
_ROWS_PER_PARTITION = 1 << 33  # in monotonically_increasing_id
_REJECTED = "rejected"
_QUEUE_SCHEMA = "priority int, bill long, tie_break_hash long"
_BUCKET_BITS = 12  # splits a billion id hashes into buckets of 250,000, few enough to collect


def with_predictions(model: Model, frame: DataFrame, strict: bool) -> DataFrame:
    """Returns every row, with its own columns as c0..cN and then its predictions, which are null if it is rejected."""
    ruled = _with_rules(model, frame)
    positions = {name: list(ruled.columns).index(spelling) for name, spelling in ruled.inputs.items()}
    frame = frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))

    def predict(batches: Batches) -> Batches:
        for arrow in batches:
            cells = {name: arrow.column(position) for name, position in positions.items()}
            decisions = _decide(ruled, cells, row_errors := RowErrors(len(arrow)), strict)
            sources = pa.array(np.cumsum(~row_errors.refused) - 1, mask=row_errors.refused)
            added = {name: column.take(sources) for name, column in _predictions(model, decisions).items()}
            added["status"] = added["status"].fill_null(_REJECTED)
            yield pa.record_batch([*arrow.columns, *added.values()], [*arrow.schema.names, *added])

    added = _spark_schema_of(_predictions(model, _empty_decisions(ruled)))
    return frame.mapInArrow(predict, T.StructType([*frame.schema, *added]))


def plans(model: Model, frame: DataFrame, strict: bool) -> DataFrame:
    """Returns a row for each record and product to buy. Those beyond the run's spending cap are marked as deferred."""
    ruled = _with_rules(model, frame)
    records, names = _records(ruled, frame)
    example = ruled.plan_columns(_empty_decisions(ruled), np.zeros(0, bool))

    def decided(arrow: pa.RecordBatch) -> tuple[pa.RecordBatch, Decisions]:
        row_errors = RowErrors.of_problems(arrow["problem"])
        decisions = _decide(ruled, named_cells(arrow, names), row_errors, strict)
        return arrow.select(["id", "key"]).filter(pa.array(~row_errors.refused)), decisions

    def buyers(batches: Batches) -> Batches:
        for rows, decisions in map(decided, batches):
            queue = queue_of(decisions, rows["key"])
            yield queue.filter(pc.greater(queue["bill"], 0))

    cap = model.controls.nightly_cap
    limits = Limits({}) if cap is None else _cap_limits(cap, records.mapInArrow(buyers, _QUEUE_SCHEMA))

    def plan(batches: Batches) -> Batches:
        for rows, decisions in map(decided, batches):
            deferred = np.zeros(len(rows), bool)
            if limits.first_out:
                deferred = limits.defers(queue_of(decisions, rows["key"]))
            columns = ruled.plan_columns(decisions, deferred)
            yield pa.RecordBatch.from_pydict({"id": rows["id"].take(decisions.lines.record), **columns})

    return _map_with_id(records, plan, example, model)


def rejects(model: Model, frame: DataFrame) -> DataFrame:
    """Returns the id of each row that `plans` rejects, with the column at fault and the cause."""
    ruled = _with_rules(model, frame)
    records, names = _records(ruled, frame)

    def explain(reasons: Sequence[tuple[str | None, str]]) -> dict[str, pa.Array]:
        return {
            "column": pa.array([column or model.spec.id for column, _ in reasons], pa.string()),
            "cause": pa.array([cause for _, cause in reasons], pa.string()),
        }

    def refuse(batches: Batches) -> Batches:
        for arrow in batches:
            ruled.decide(named_cells(arrow, names), row_errors := RowErrors.of_problems(arrow["problem"]))
            ids = arrow["id"].take(pa.array(row_errors.reasons.keys(), pa.int64()))
            yield pa.RecordBatch.from_pydict({"id": ids, **explain(list(row_errors.reasons.values()))})

    return _map_with_id(records, refuse, explain([]), model)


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
    """Returns the records to score: the model's columns, the `extra` ones, `id`, and `key` (the normalised id).

    With `answer_rules`, each rule's condition adds a boolean column: `eligible<product>` or `required<product>`.
    """
    ids = [spec.id] if spec.id else []
    require_names([*ids, *spec.free_columns], source.columns, source.location)
    request = incoming_request(source.columns, spec, rules, unused, categories, extra)
    conditions = rule_conditions(rules if answer_rules else {})
    table = source.read(request.names, conditions=conditions, pools=request.pools, roles=request.roles)
    if not spec.id:
        frame = _with_row_numbers(table.frame)
        return table.with_frame(frame.withColumn("key", F.concat_ws("\x1f", F.lit(run_id), "id")))
    # The id is the last column, so it can be renamed `id` without leaving a gap in c0..cN.
    id_label = f"c{len(table.names) - 1}"
    frame = table.frame.withColumn("key", id_key(table, spec.id)).withColumnRenamed(id_label, "id")
    return _flag_bad_ids(replace(table, frame=frame, names=table.names[:-1]))


def _flag_bad_ids(table: Table) -> Table:
    """Returns the table with a `problem`, and no key, in every row whose id is empty or repeated."""
    keys = table.frame.select("key").where(F.col("key").isNotNull())
    repeated = _repeated_key_counts(keys)
    problem = F.when(F.col("key").isNull(), EMPTY_ID)
    # Hashes are quicker to shuffle and count than ids, and usually show that no id repeats.
    if count := _repeated_key_counts(keys.select(F.xxhash64("key").alias("key"))).count():
        if count < _BROADCAST_IDS:
            table = table.with_frame(table.frame.join(F.broadcast(repeated), "key", "left"))
        else:
            table = table.with_frame(table.frame.join(repeated, "key", "left"))
        problem = problem.when(F.col("count").isNotNull(), REPEATED_ID)
    changes = {"problem": F.coalesce("problem", problem), "key": F.when(problem.isNull(), F.col("key"))}
    return table.with_frame(table.frame.withColumns(changes).drop("count"))


def _repeated_key_counts(keys: DataFrame) -> DataFrame:
    # Nearly all keys are distinct, so a partial count before the shuffle would be wasted.
    return keys.repartition("key").groupBy("key").count().where(F.col("count") > 1)


def _with_row_numbers(frame: DataFrame) -> DataFrame:
    """Returns the frame with an `id` that numbers the rows from zero as they are read. One file is read in order."""
    sizes = {row[0]: row[1] for row in frame.groupBy(F.spark_partition_id()).count().collect()}
    starts = accumulate((sizes.get(index, 0) for index in range(max(sizes, default=0))), initial=0)
    start = F.array(*(F.lit(first).cast("long") for first in starts))[F.spark_partition_id()]
    return frame.withColumn("id", start + F.monotonically_increasing_id() % _ROWS_PER_PARTITION)


def _with_rules(model: Model, frame: DataFrame) -> ModelWithRules:
    """Returns the model bound to its rules and the frame's columns, after sending this package to the workers."""
    ship_package(frame.sparkSession)
    columns = [name.strip() for name in frame.columns]
    require_names(model.spec.free_columns, columns, "The DataFrame")
    return ModelWithRules(model, model.controls, columns)


def _records(ruled: ModelWithRules, frame: DataFrame) -> tuple[DataFrame, tuple[str, ...]]:
    """Returns a frame of `id`, `key`, `problem` and the model's columns as c0..cN, and the names of those columns."""
    model = ruled.model
    in_rules = [name for condition in ruled.conditions.values() for name in condition.names]
    in_rules += ruled.overrides.names
    unused = model.encoder.unused.difference(match_names(model.encoder.unused, in_rules))
    table = read_incoming(
        from_frame(frame), model.spec, ruled.rules, "", unused, extra=in_rules, answer_rules=False
    )
    return table.frame.drop("source", "row"), table.names


def _map_with_id(
    records: DataFrame, work: Callable[[Batches], Batches], example: dict[str, pa.Array], model: Model
) -> DataFrame:
    """Returns the DataFrame that `work` yields from the records: the id, then columns typed as in `example`."""
    schema = T.StructType([T.StructField("id", records.schema["id"].dataType), *_spark_schema_of(example)])
    return records.mapInArrow(work, schema).withColumnRenamed("id", model.spec.id_column)


def _decide(ruled: ModelWithRules, cells: Cells, row_errors: RowErrors, strict: bool) -> Decisions:
    """Returns the model's decisions on the readable rows, and records the others in `row_errors`."""
    decisions = ruled.decide(cells, row_errors)
    if strict and row_errors.reasons:
        column, cause = next(iter(row_errors.reasons.values()))
        raise DataError(
            f"{column or ruled.model.spec.id}: {cause}. `rejects` lists such rows; correct them, or set "
            "handle_invalid='keep'."
        )
    return decisions


def _predictions(model: Model, decisions: Decisions) -> dict[str, pa.Array]:
    """Returns the columns of the predictions table, with every class's probability even if there are only two."""
    every_class = target_for(model.spec).class_probabilities(decisions)
    return prediction_columns(model, decisions) | {"probabilities": every_class}


def _empty_decisions(ruled: ModelWithRules) -> Decisions:
    """Returns the decisions on zero records, which show the columns' types. Raises early if a rule cannot run."""
    return ruled.decide(dict.fromkeys(ruled.inputs, pa.nulls(0)), RowErrors(0))


def _spark_schema_of(example: dict[str, pa.Array]) -> T.StructType:
    return from_arrow_schema(pa.schema({name: column.type for name, column in example.items()}))


def _cap_limits(money: int, queue: DataFrame) -> Limits:
    """Returns where in the queue of records the spending cap, `money`, runs out. The queue is not sorted or collected.

    Records queue by priority, then bill (their orders' cost), then id hash. A `Cell` is a (priority, bill) group.
    """
    cells = queue.groupBy("priority", "bill").count().collect()
    sizes = {(priority, bill): size for priority, bill, size in cells}
    return Limits.within(money, sizes, partial(_first_hashes_out, queue))


def _first_hashes_out(queue: DataFrame, funded: Mapping[Cell, int]) -> dict[Cell, int]:
    """Returns the first id hash left unfunded in each (priority, bill) group, given how many records are `funded`."""
    bucket = F.shiftright("tie_break_hash", 64 - _BUCKET_BITS)
    sizes = queue.where(reduce(or_, map(_is_in_cell, funded))).groupBy("priority", "bill", bucket).count()
    left, boundary = dict(funded), {}
    for priority, bill, number, size in sorted(sizes.collect()):
        cell = priority, bill
        if cell not in boundary and size > left[cell]:
            boundary[cell] = number
        elif cell not in boundary:
            left[cell] -= size

    on_boundary = reduce(or_, (_is_in_cell(cell) & (bucket == number) for cell, number in boundary.items()))
    hashes = defaultdict(list)
    for priority, bill, tie_break_hash in queue.where(on_boundary).collect():
        hashes[priority, bill].append(tie_break_hash)
    return {cell: sorted(hashes[cell])[left[cell]] for cell in funded}


def _is_in_cell(cell: Cell) -> Column:
    return (F.col("priority") == cell[0]) & (F.col("bill") == cell[1])

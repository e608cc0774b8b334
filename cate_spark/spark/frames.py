"""A model on Spark DataFrames, with no ledger or rules: what `local.py` is for pandas."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from cate_spark.errors import DataError
from cate_spark.features.encoder import Cells, Encoded, RowErrors
from cate_spark.model import Model
from cate_spark.model.decide import decide
from cate_spark.model.results import nest, plan_columns, prediction_columns
from cate_spark.spark.batches import Batches, named_cells
from cate_spark.spark.incoming import read_incoming
from cate_spark.spark.internals import from_arrow_schema
from cate_spark.spark.shipping import ship_package
from cate_spark.spark.tables import from_frame
from cate_spark.spec.names import match_names, require_names

REJECTED = "rejected"


def with_predictions(model: Model, frame: DataFrame, strict: bool) -> DataFrame:
    """Every row, with its own columns as c0..cN and then its predictions. A refused row's are null."""
    ship_package(frame.sparkSession)
    spec = model.spec
    found = require_names(spec.free_columns, frame.columns, "The DataFrame")
    found |= match_names(spec.optional_columns, frame.columns)
    positions = {name: frame.columns.index(spelling) for name, spelling in found.items()}
    frame = frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))

    def predict(batches: Batches) -> Batches:
        for arrow in batches:
            cells = {name: arrow.column(position) for name, position in positions.items()}
            batch, row_errors = _accept(model, cells, RowErrors(len(arrow)), strict)
            spread = pa.array(np.cumsum(~row_errors.refused) - 1, mask=row_errors.refused)
            added = {name: column.take(spread) for name, column in _predictions(model, batch).items()}
            added["status"] = added["status"].fill_null(REJECTED)
            yield pa.record_batch([*arrow.columns, *added.values()], [*arrow.schema.names, *added])

    added = _schema(_predictions(model, _nobody(model)))
    return frame.mapInArrow(predict, T.StructType([*frame.schema, *added]))


def plans(model: Model, frame: DataFrame, strict: bool) -> DataFrame:
    """A row for each product that a record wants and does not hold."""
    records, names = _records(model, frame)

    def plan(batches: Batches) -> Batches:
        for arrow in batches:
            batch, row_errors = _accept(model, named_cells(arrow, names), _problems(arrow), strict)
            decisions = decide(model, batch)
            ids = arrow["id"].filter(pa.array(~row_errors.refused)).take(decisions.lines.record)
            yield pa.RecordBatch.from_pydict({"id": ids, **plan_columns(model, decisions)})

    return _map(records, plan, plan_columns(model, decide(model, _nobody(model))), model)


def rejects(model: Model, frame: DataFrame) -> DataFrame:
    """The rows that `plans` refuses, with the column and the cause."""
    records, names = _records(model, frame)

    def explain(reasons: Sequence[tuple[str | None, str]]) -> dict[str, pa.Array]:
        return {
            "column": pa.array([column or model.spec.id for column, _ in reasons], pa.string()),
            "cause": pa.array([cause for _, cause in reasons], pa.string()),
        }

    def refuse(batches: Batches) -> Batches:
        for arrow in batches:
            _, row_errors = model.encoder.encode(named_cells(arrow, names), row_errors=_problems(arrow))
            ids = arrow["id"].take(pa.array(row_errors.reasons.keys(), pa.int64()))
            yield pa.RecordBatch.from_pydict({"id": ids, **explain(list(row_errors.reasons.values()))})

    return _map(records, refuse, explain([]), model)


def _records(model: Model, frame: DataFrame) -> tuple[DataFrame, tuple[str, ...]]:
    ship_package(frame.sparkSession)
    table = read_incoming(from_frame(frame), model.spec, rules={}, run_id="", unused=model.encoder.unused)
    return table.frame.drop("key", "source", "row"), table.names


def _map(
    records: DataFrame, work: Callable[[Batches], Batches], example: dict[str, pa.Array], model: Model
) -> DataFrame:
    schema = T.StructType([T.StructField("id", records.schema["id"].dataType), *_schema(example)])
    return records.mapInArrow(work, schema).withColumnRenamed("id", model.spec.id_column)


def _problems(arrow: pa.RecordBatch) -> RowErrors:
    """The rows with an empty or a repeated id."""
    row_errors = RowErrors(len(arrow))
    for problem in arrow["problem"].drop_null().unique().to_pylist():
        affected = pc.equal(arrow["problem"], problem).fill_null(False)
        row_errors.add(affected.to_numpy(zero_copy_only=False), None, problem)
    return row_errors


def _accept(model: Model, cells: Cells, row_errors: RowErrors, strict: bool) -> tuple[Encoded, RowErrors]:
    batch, _ = model.encoder.encode(cells, row_errors=row_errors)
    if not row_errors.reasons:
        return batch, row_errors
    if strict:
        column, cause = next(iter(row_errors.reasons.values()))
        raise DataError(
            f"{column or model.spec.id}: {cause}. `rejects` lists such rows; correct them, or set "
            "handle_invalid='keep'."
        )
    return batch.take(np.flatnonzero(~row_errors.refused)), row_errors


def _predictions(model: Model, batch: Encoded) -> dict[str, pa.Array]:
    """Those of predictions/, with every class's probability even if there are but two."""
    decisions = decide(model, batch)
    every_class = pa.nulls(len(batch), pa.list_(pa.float64()))
    if not model.spec.incumbent:
        every_class = nest(pa.array(decisions.probabilities.ravel()), np.full(len(batch), len(model.classes)))
    return prediction_columns(model, decisions) | {"probabilities": every_class}


def _nobody(model: Model) -> Encoded:
    return model.encoder.encode(dict.fromkeys(model.spec.free_columns, pa.nulls(0)))[0]


def _schema(example: dict[str, pa.Array]) -> T.StructType:
    return from_arrow_schema(pa.schema({name: column.type for name, column in example.items()}))

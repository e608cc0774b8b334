"""Reads a history table: counts its classes, and draws a bounded stratified sample to the driver."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.errors import DataError
from cate_spark.features.encoder import EMPTY_ID
from cate_spark.features.history import History
from cate_spark.features.label import UNLABELLED, Classes
from cate_spark.features.sample import class_quotas
from cate_spark.spark.batches import named_cells
from cate_spark.spark.engine import SparkEngine
from cate_spark.spark.ids import id_key
from cate_spark.spark.tables import Source, Table
from cate_spark.spec import Spec
from cate_spark.spec.names import require_names

DEFAULT_SAMPLE_ROWS = 100_000
_DEFAULT_SAMPLE_CELLS = 20_000_000
_MOST_LABEL_VALUES = 10_000
_HASHED_COLUMNS = 256

log = logging.getLogger(__name__)


def read_history(source: Source, spec: Spec, extra: Sequence[str] = (), draws: bool = False) -> History:
    """Two passes: the label alone, then the sample. Ask for `draws` if the history is to be split."""
    log.info("Sampling %s", source.location)
    spec = spec.resolve(source.columns)
    needed = [spec.label, *spec.free_columns, *spec.priced_columns, *extra]
    require_names(needed, source.columns, source.location)
    optional = [*filter(None, [spec.id]), *spec.marker_columns("status").values()]
    table = source.read(list(dict.fromkeys([*needed, *optional])), verbatim=optional[: bool(spec.id)])
    if spec.id and spec.id in table.names:
        no_id = F.when(id_key(table, spec.id).isNull(), EMPTY_ID)
        table = table.with_frame(table.frame.withColumn("problem", F.coalesce("problem", no_id)))

    label = table.column(spec.label).cast("string")
    counted = (
        table.frame.groupBy(label, F.substring("problem", 1, 200))
        .count()
        .limit(_MOST_LABEL_VALUES + 1)
        .collect()
    )
    if len(counted) > _MOST_LABEL_VALUES:
        raise DataError(
            f"The label {spec.label!r} has over {_MOST_LABEL_VALUES:,} values. It must hold classes."
        )
    unreadable: dict[str, int] = {}
    for _, problem, count in counted:
        if problem:
            unreadable[problem] = unreadable.get(problem, 0) + count
    readable = [(value, count) for value, problem, count in counted if not problem]
    if not readable:
        why = f": {max(unreadable, key=unreadable.__getitem__)}" if unreadable else ""
        raise DataError(f"{source.location} has no rows to learn from{why}.")
    values, counts = pa.array([value for value, _ in readable], pa.string()), [count for _, count in readable]
    classes = Classes.fit(spec, values)
    class_of = classes.read(values)
    unlabelled, *sizes = np.bincount(class_of - UNLABELLED, counts, len(classes) + 1).astype(np.int64)

    table = table.with_frame(table.frame.where(F.col("problem").isNull()).drop("problem"))
    bound = spec.sample_rows or min(DEFAULT_SAMPLE_ROWS, _DEFAULT_SAMPLE_CELLS // len(needed))
    quotas = class_quotas(np.array(sizes), bound)
    frame = (
        with_draws(table, spec).frame
        if draws or sum(sizes) > bound
        else table.frame.withColumn("draw", F.lit(0))
    )
    if sum(sizes) > bound:
        # A little more than each quota, which the driver then meets exactly.
        chance = F.lit(0.0)
        for index, (size, quota) in enumerate(zip(sizes, quotas, strict=True)):
            members = values.filter(pa.array(class_of == index)).to_pylist()
            chance = F.when(label.isin(members), (quota + 6 * quota**0.5 + 6) / size).otherwise(chance)
        frame = frame.where(F.col("draw") / 2.0**64 + 0.5 < chance)

    drawn = table.with_frame(frame).collect()
    labels = classes.read(drawn.column(f"c{table.names.index(spec.label)}"))
    by_draw = np.argsort(drawn["draw"].to_numpy(), kind="stable")
    kept = np.concatenate([by_draw[labels[by_draw] == index][:quota] for index, quota in enumerate(quotas)])
    sampled = drawn.take(kept).combine_chunks().to_batches()[0]
    return History(
        spec=spec,
        location=source.location,
        engine=SparkEngine(table, partial(with_draws, spec=spec)),
        classes=classes,
        unlabelled=int(unlabelled),
        unreadable=unreadable,
        cells=named_cells(sampled, table.names),
        labels=labels[kept],
        draws=sampled["draw"].to_numpy().astype(np.int64),
        class_weights=np.array(sizes) / np.bincount(labels[kept], minlength=len(sizes)).clip(1),
    )


def with_draws(table: Table, spec: Spec) -> Table:
    """Adds `draw`: a hash of the id, or else of the row's values and its place among equal rows."""
    if spec.id and spec.id in table.names:
        draw = F.xxhash64(id_key(table, spec.id), F.lit(spec.seed))
        return table.with_frame(table.frame.withColumn("draw", draw))
    hashed = []
    for field in table.frame.schema.fields[: min(len(table.names), _HASHED_COLUMNS)]:
        # 7, 7.0 and "7" hash alike, and so do all kinds of empty.
        is_number = isinstance(field.dataType, T.NumericType | T.BooleanType)
        text = F.lower(F.trim(F.col(field.name).cast("string")))
        number = (
            F.expr(f"try_cast({field.name} AS DOUBLE)")
            if is_number or field.dataType == T.StringType()
            else F.lit(None)
        )
        hashed.append(F.coalesce(number, F.lit(float("nan"))))
        hashed += [] if is_number else [F.when(number.isNull() & (text != ""), text)]
    place = F.row_number().over(Window.partitionBy("draw").orderBy("draw"))
    frame = table.frame.withColumn("draw", F.xxhash64(*hashed))
    return table.with_shuffled(frame.withColumn("draw", F.xxhash64("draw", place, F.lit(spec.seed))), "draw")

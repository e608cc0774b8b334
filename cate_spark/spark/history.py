"""Reads a history table: counts its classes, and draws a bounded stratified sample to the driver."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.arrays import Ints
from cate_spark.config.names import match_names, require_names
from cate_spark.config.operations import Rule
from cate_spark.config.spec import KEPT_COLUMNS, PLANNED_PRODUCTS, Spec
from cate_spark.data.encoder import EMPTY_ID
from cate_spark.data.history import History
from cate_spark.data.label import ONE_CLASS, UNLABELLED, Classes, read_labels
from cate_spark.data.purchases import NO_WORDS
from cate_spark.data.sample import FOLDS, class_quotas
from cate_spark.errors import DataError
from cate_spark.policy.rules import rule_conditions
from cate_spark.readers.parts import text_roles
from cate_spark.spark.batches import named_cells
from cate_spark.spark.engine import SparkEngine
from cate_spark.spark.tables import Source, Table, id_key

DEFAULT_SAMPLE_ROWS = 100_000
_DEFAULT_SAMPLE_CELLS = 20_000_000
_MOST_LABEL_VALUES = 10_000
_HASHED_COLUMNS = 256
_UNLABELLED_ROWS = 10_000
_FEWEST_IDS = 2 * FOLDS  # where ids repeat

log = logging.getLogger(__name__)


def read_history(
    source: Source,
    spec: Spec,
    extra: Sequence[str] = (),
    draws: bool = False,
    rules: Mapping[int, Rule] = {},
) -> History:
    """Two passes: the label alone, then the sample. Ask for `draws` if the history is to be split.

    Ids are sampled whole, so the sample shows whether they repeat. Only then is the table shuffled, to drop copies.
    """
    log.info("Sampling %s", source.location)
    spec, conditions = spec.resolve(source.columns), rule_conditions(rules)
    needed = [*filter(None, [spec.learnt_label]), *spec.free_columns, *spec.priced_columns, *extra]
    needed += filter(None, [spec.score_column, spec.weight, spec.random_sample])
    require_names(needed, source.columns, source.location)
    optional = [*filter(None, [spec.id]), *spec.marker_columns("status").values()]
    optional += [name for name in KEPT_COLUMNS if name in source.columns]
    optional += match_names(filter(None, [spec.label, *spec.audit_only]), source.columns)  # for the card
    roles = text_roles(spec.categories, (*spec.exact_text, PLANNED_PRODUCTS))
    table = source.read(
        list(dict.fromkeys([*needed, *optional])), optional[: bool(spec.id)], conditions, roles=roles
    )
    id_name = spec.id if spec.id in table.names else None
    if id_name:
        no_id = F.when(id_key(table, id_name).isNull(), EMPTY_ID)
        table = table.with_frame(table.frame.withColumn("problem", F.coalesce("problem", no_id)))

    if spec.sole_training_sample:
        table = _only_the_random_sample(table, spec.sole_training_sample)

    counted = _count_labels(table, spec, source.location)
    unreadable, copies = counted.unreadable, 0
    table = table.with_frame(table.frame.where(F.col("problem").isNull()))
    bound = spec.sample_rows or min(DEFAULT_SAMPLE_ROWS, _DEFAULT_SAMPLE_CELLS // len(needed))
    draws = draws or bool(id_name or not spec.learnt_label)
    sampled, labels, unlabelled = _sample(table, spec, counted, bound, draws)
    # A sample that falls short has missed a few ids that hold many of the rows.
    if id_name and (_repeats(sampled) or len(labels) < class_quotas(counted.sizes, bound).sum()):
        log.info("Ids repeat, so looking for exact copies")
        distinct = _without_copies(table, id_name, spec.audit_only)
        recounted = _count_labels(distinct, spec, source.location)
        if copies := counted.rows - recounted.rows:
            table, counted = distinct, recounted
            sampled, labels, unlabelled = _sample(table, spec, counted, bound, draws)
        _check_ids(sampled, labels, counted, id_name)

    return History(
        spec=spec,
        location=source.location,
        engine=SparkEngine(
            table.with_frame(table.frame.drop("problem", *conditions)), partial(with_draws, spec=spec)
        ),
        classes=counted.classes,
        unlabelled=counted.unlabelled,
        unreadable=unreadable,
        cells=_cells(sampled, table),
        labels=labels,
        draws=sampled["draw"].to_numpy().astype(np.int64),
        class_weights=counted.sizes / np.bincount(labels, minlength=len(counted.sizes)).clip(1),
        has_ids=bool(id_name),
        copies=copies,
        answers={alias: sampled[alias].to_numpy() for alias in conditions},
        rules=rules,
        unlabelled_cells=_cells(unlabelled, table) if len(unlabelled) else {},
        unlabelled_answers={alias: unlabelled[alias].to_numpy() for alias in conditions},
    )


def _cells(rows: pa.Table, table: Table) -> dict[str, pa.Array]:
    return named_cells(rows.combine_chunks().to_batches()[0], table.names)


def _only_the_random_sample(table: Table, name: str) -> Table:
    """Values that mean neither yes nor no stay, so that their rows are rejected and counted."""
    word = F.lower(F.trim(table.column(name).cast("string")))
    return table.with_frame(table.frame.where(~word.isin("", "false", "0.0", *NO_WORDS)))


@dataclass(frozen=True, eq=False)
class _LabelCounts:
    classes: Classes
    values: pa.Array  # the label's distinct values, as text
    sizes: Ints  # [class]
    unlabelled: int
    unreadable: dict[str, int]  # by cause

    @property
    def rows(self) -> int:
        """The readable ones."""
        return int(self.sizes.sum()) + self.unlabelled


def _label(table: Table, spec: Spec) -> Column:
    return table.column(spec.learnt_label).cast("string") if spec.learnt_label else F.lit(ONE_CLASS.names[0])


def _count_labels(table: Table, spec: Spec, location: str) -> _LabelCounts:
    groups = table.frame.groupBy(_label(table, spec), F.substring("problem", 1, 200))
    counted = groups.count().limit(_MOST_LABEL_VALUES + 1).collect()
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
        raise DataError(f"{location} has no rows to learn from{why}.")
    values, counts = pa.array([value for value, _ in readable], pa.string()), [count for _, count in readable]
    classes = Classes.fit(spec, values, counts) if spec.learnt_label else ONE_CLASS
    sizes = np.bincount(classes.read(values) - UNLABELLED, counts, len(classes) + 1).astype(np.int64)
    return _LabelCounts(classes, values, sizes[1:], int(sizes[0]), unreadable)


def _sample(
    table: Table, spec: Spec, counted: _LabelCounts, bound: int, draws: bool
) -> tuple[pa.Table, Ints, pa.Table]:
    """Of each class, the rows with the lowest draws; their classes; and some rows without a label."""
    quotas, is_large = class_quotas(counted.sizes, bound), counted.sizes.sum() > bound
    is_large |= counted.unlabelled > _UNLABELLED_ROWS
    table = table.with_frame(table.frame.drop("problem"))
    frame = with_draws(table, spec).frame if draws or is_large else table.frame.withColumn("draw", F.lit(0))
    if is_large:
        # A little more than each quota, which the driver then meets.
        label, class_of = _label(table, spec), counted.classes.read(counted.values)
        chance = F.lit(_UNLABELLED_ROWS / max(counted.unlabelled, 1))
        for index, (size, quota) in enumerate(zip(counted.sizes, quotas, strict=True)):
            members = counted.values.filter(pa.array(class_of == index)).to_pylist()
            chance = F.when(label.isin(members), (quota + 6 * quota**0.5 + 6) / size).otherwise(chance)
        frame = frame.where(F.col("draw") / 2.0**64 + 0.5 < chance)

    drawn = table.with_frame(frame).collect()
    labels = read_labels(
        spec, counted.classes, dict(zip(table.names, drawn.columns, strict=False)), len(drawn)
    )
    draw = drawn["draw"].to_numpy()
    by_draw, parts = np.argsort(draw, kind="stable"), []
    for index, quota in enumerate(quotas):
        own = by_draw[labels[by_draw] == index]
        parts.append(own[np.isin(draw[own], draw[own[:quota]])])  # the quota does not cut through an id
    kept = np.concatenate(parts)
    return drawn.take(kept), labels[kept], drawn.filter(labels == UNLABELLED)


def _repeats(sampled: pa.Table) -> bool:
    return len(sampled["draw"].unique()) < len(sampled)


def _without_copies(table: Table, id_name: str, audited: Sequence[str]) -> Table:
    """A copy has the same id, and the same value in every other column that the model reads."""
    ignored = "source", "row", *(f"c{i}" for i, name in enumerate(table.names) if name in (id_name, *audited))
    frame = table.frame.withColumn("key", id_key(table, id_name))
    distinct = table.with_shuffled(
        frame.dropDuplicates([c for c in frame.columns if c not in ignored]), "key"
    )
    return distinct.with_frame(distinct.frame.drop("key"))


def _check_ids(sampled: pa.Table, labels: Ints, counted: _LabelCounts, id_name: str) -> None:
    too_few = _repeats(sampled) and len(sampled["draw"].unique()) < _FEWEST_IDS
    if too_few or len(np.unique(labels)) < len(counted.classes):
        raise DataError(
            f"The id {id_name!r} has too few distinct values to learn from, as the rows of one id are sampled "
            "and tested together. Set `id` to the column that names the customer or the record."
        )


def with_draws(table: Table, spec: Spec) -> Table:
    """Adds `draw`: a hash of the id, or else of the row's values and its place among equal rows."""
    if spec.id and spec.id in table.names:
        draw = F.xxhash64(id_key(table, spec.id), F.lit(spec.seed))
        return table.with_frame(table.frame.withColumn("draw", draw))
    hashed = []
    for name, field in zip(table.names[:_HASHED_COLUMNS], table.frame.schema.fields, strict=False):
        if name in (spec.weight, *spec.audit_only):  # neither a weight's unit nor an audit may matter
            continue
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

"""Training on Spark: `read_history` counts and samples the table, and `SparkEngine` runs KMeans and counts rows.

Each row has a draw: a seeded hash of its id, or else of its values. The sample is each class's rows with the lowest
draws, so it is independent of the table's order and partitioning. A row's `problem`, if any, is why it is unreadable.

A group is one KMeans cluster of records, or all records pooled, and its counts tabulate its bins by class. One Arrow
pass turns the rows into partial counts, and a pandas UDF adds up each group's. No worker ever holds a group's rows.
"""

from __future__ import annotations

import logging
import pickle
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from itertools import starmap
from operator import add

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.clustering import KMeans, KMeansModel
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.arrays import Floats, Ints
from cate_spark.config.names import match_names, require_names
from cate_spark.config.operations import Rule
from cate_spark.config.spec import KEPT_COLUMNS, PLANNED_PRODUCTS, Spec
from cate_spark.data.counts import Counts
from cate_spark.data.encoder import EMPTY_ID
from cate_spark.data.history import CountRows, History, Result
from cate_spark.data.label import ONE_CLASS, UNLABELLED, Classes, read_labels
from cate_spark.data.sample import FOLDS, WORDS_FOR_NO, class_quotas
from cate_spark.errors import DataError
from cate_spark.model.columns import nest
from cate_spark.policy.rules import rule_conditions
from cate_spark.readers.parts import text_roles
from cate_spark.spark.batches import Batches, distribute, named_cells
from cate_spark.spark.tables import Source, Table, id_key

GroupResults = dict[int, tuple[Counts, Result]]  # by group: its total counts, and `work(group, counts)`

_DEFAULT_SAMPLE_ROWS = 100_000
_DEFAULT_SAMPLE_CELLS = 20_000_000
_MOST_LABEL_VALUES = 10_000
_HASHED_COLUMNS = 256
_UNLABELLED_ROWS = 10_000
_FEWEST_IDS = 2 * FOLDS  # the fewest distinct ids to learn from, if ids repeat
_POINTS_PER_CENTRE, _FEWEST_POINTS = 500, 10_000
_STARTS = 4
_MANY_CENTRES = 8  # with this many centres or more, any random start is as good as another, so one is run
_SLICES = 16  # a group's partial counts are merged in this many parts first, so no worker gets them all
_COUNTS_SCHEMA = "cluster int, counts binary"

log = logging.getLogger(__name__)


def read_history(
    source: Source, spec: Spec, extra: Sequence[str] = (), draws: bool = False, rules: Mapping[int, Rule] = {}
) -> History:
    """Returns the table's class counts and a stratified sample, with an engine for later passes over every row.

    `extra` names more columns to read, the `rules`' conditions are evaluated for each row, and a split needs `draws`.
    An id's rows are sampled together, so the sample shows if ids repeat. Only then does a shuffle drop duplicate rows.
    """
    log.info("Sampling %s", source.location)
    spec, conditions = spec.resolve(source.columns), rule_conditions(rules)
    needed = [*filter(None, [spec.learnt_label]), *spec.free_columns, *spec.priced_columns, *extra]
    needed += spec.claim_columns
    needed += filter(None, [spec.score_column, spec.weight, spec.random_sample])
    table = _read_columns(source, spec, needed, conditions)
    id_name = spec.id if spec.id in table.names else None
    if id_name:
        no_id = F.when(id_key(table, id_name).isNull(), EMPTY_ID)
        table = table.with_frame(table.frame.withColumn("problem", F.coalesce("problem", no_id)))
    if spec.sole_training_sample:
        table = _only_the_random_sample(table, spec.sole_training_sample)

    counts = _count_labels(table, spec, source.location)
    unreadable, copies = counts.unreadable, 0
    table = table.with_frame(table.frame.where(F.col("problem").isNull()))
    bound = spec.sample_rows or min(_DEFAULT_SAMPLE_ROWS, _DEFAULT_SAMPLE_CELLS // len(needed))
    # With one class there is no label to learn, and training itself splits the sample by its draws.
    draws = draws or bool(id_name) or len(counts.classes) == 1
    sample = _draw_sample(table, spec, counts, bound, draws)
    # A sample that is smaller than requested also shows repeats: it has missed a few ids that have many rows each.
    if id_name and (sample.has_repeats or len(sample.rows) < class_quotas(counts.sizes, bound).sum()):
        log.info("Ids repeat, so looking for exact copies")
        distinct = _without_copies(table, id_name, spec.audit_only)
        recounts = _count_labels(distinct, spec, source.location)
        if copies := counts.readable_rows - recounts.readable_rows:
            table, counts = distinct, recounts
            sample = _draw_sample(table, spec, counts, bound, draws)
        _raise_if_too_few_ids(sample, counts.classes, id_name)

    readable = table.with_frame(table.frame.drop("problem", *conditions))
    return History(
        spec=spec,
        location=source.location,
        engine=SparkEngine(readable, partial(_with_draws, spec=spec)),
        classes=counts.classes,
        unlabelled=counts.unlabelled,
        unreadable=unreadable,
        cells=_columns_by_name(sample.rows, table),
        labels=sample.labels,
        draws=sample.rows["draw"].to_numpy().astype(np.int64),
        class_weights=counts.sizes / np.bincount(sample.labels, minlength=len(counts.sizes)).clip(1),
        has_ids=bool(id_name),
        copies=copies,
        answers={alias: sample.rows[alias].to_numpy() for alias in conditions},
        rules=rules,
        unlabelled_cells=_columns_by_name(sample.unlabelled, table) if len(sample.unlabelled) else {},
        unlabelled_answers={alias: sample.unlabelled[alias].to_numpy() for alias in conditions},
    )


def _read_columns(source: Source, spec: Spec, needed: Sequence[str], conditions: Mapping[str, str]) -> Table:
    """Returns the `needed` columns, and those that are of use if the table has them, such as the id."""
    require_names(needed, source.columns, source.location)
    ids = [spec.id] if spec.id else []
    optional = [*ids, *spec.marker_columns("status").values()]
    optional += [name for name in KEPT_COLUMNS if name in source.columns]
    optional += match_names(filter(None, [spec.label, *spec.audit_only]), source.columns)  # for reports
    roles = text_roles(spec.categories, (*spec.exact_text, PLANNED_PRODUCTS))
    return source.read(list(dict.fromkeys([*needed, *optional])), ids, conditions, roles=roles)


def _columns_by_name(rows: pa.Table, table: Table) -> dict[str, pa.Array]:
    return named_cells(rows.combine_chunks().to_batches()[0], table.names)


def _only_the_random_sample(table: Table, name: str) -> Table:
    """Returns the rows whose flag in the column `name` is neither false nor empty. Unclear flags are rejected later."""
    word = F.lower(F.trim(table.column(name).cast("string")))
    return table.with_frame(table.frame.where(~word.isin("", "false", "0.0", *WORDS_FOR_NO)))


@dataclass(frozen=True, eq=False)
class _LabelCounts:
    label: Column  # as text
    values: pa.Array  # the label's distinct values
    classes: Classes
    sizes: Ints  # the number of rows in each class
    unlabelled: int
    unreadable: dict[str, int]  # the number of rows, by cause

    @property
    def readable_rows(self) -> int:
        return int(self.sizes.sum()) + self.unlabelled


def _count_labels(table: Table, spec: Spec, location: str) -> _LabelCounts:
    """Returns the classes and their sizes. If the model learns no label, all rows are of one class."""
    name = spec.learnt_label
    label = table.column(name).cast("string") if name else F.lit(ONE_CLASS.names[0])
    groups = table.frame.groupBy(label, F.substring("problem", 1, 200)).count()
    found = groups.limit(_MOST_LABEL_VALUES + 1).collect()
    if len(found) > _MOST_LABEL_VALUES:
        raise DataError(
            f"The label {spec.label!r} has over {_MOST_LABEL_VALUES:,} values. It must hold classes or counts."
        )
    readable: Counter[str | None] = Counter()
    unreadable: Counter[str] = Counter()
    for value, problem, count in found:
        if problem:
            unreadable[problem] += count
        else:
            readable[value] += count
    if not readable:
        why = f": {unreadable.most_common(1)[0][0]}" if unreadable else ""
        raise DataError(f"{location} has no rows to learn from{why}.")
    values, counts = pa.array(list(readable), pa.string()), list(readable.values())
    classes = Classes.fit(spec, values, counts) if name else ONE_CLASS
    sizes = np.bincount(classes.read(values) - UNLABELLED, counts, len(classes) + 1).astype(np.int64)
    return _LabelCounts(label, values, classes, sizes[1:], int(sizes[0]), dict(unreadable))


@dataclass(frozen=True, eq=False)
class _SampleRows:
    rows: pa.Table
    labels: Ints  # the class of each of `rows`
    unlabelled: pa.Table  # a sample of the rows that have no label

    @property
    def has_repeats(self) -> bool:
        """Whether two of the rows have the same draw, and so the same id."""
        return len(self.rows["draw"].unique()) < len(self.rows)


def _draw_sample(table: Table, spec: Spec, counts: _LabelCounts, bound: int, draws: bool) -> _SampleRows:
    """Returns about `bound` rows, which are each class's rows with the lowest draws, and some unlabelled rows."""
    quotas, is_large = class_quotas(counts.sizes, bound), counts.sizes.sum() > bound
    is_large |= counts.unlabelled > _UNLABELLED_ROWS
    table = table.with_frame(table.frame.drop("problem"))
    frame = _with_draws(table, spec).frame if draws or is_large else table.frame.withColumn("draw", F.lit(0))
    if is_large:
        # Spark keeps a little more than each class's quota of rows, and the driver trims the excess.
        class_of = counts.classes.read(counts.values)
        chance = F.lit(_UNLABELLED_ROWS / max(counts.unlabelled, 1))
        for index, (size, quota) in enumerate(zip(counts.sizes, quotas, strict=True)):
            members = counts.values.filter(pa.array(class_of == index)).to_pylist()
            share = (quota + 6 * quota**0.5 + 6) / size
            chance = F.when(counts.label.isin(members), share).otherwise(chance)
        frame = frame.where(F.col("draw") / 2.0**64 + 0.5 < chance)

    drawn = table.with_frame(frame).collect()
    cells = dict(zip(table.names, drawn.columns, strict=False))
    labels = read_labels(spec, counts.classes, cells, len(drawn))
    draw = drawn["draw"].to_numpy()
    by_draw, parts = np.argsort(draw, kind="stable"), []
    for index, quota in enumerate(quotas):
        own = by_draw[labels[by_draw] == index]
        parts.append(own[np.isin(draw[own], draw[own[:quota]])])  # an id's rows are all kept, or none
    kept = np.concatenate(parts)
    return _SampleRows(drawn.take(kept), labels[kept], drawn.filter(labels == UNLABELLED))


def _without_copies(table: Table, id_name: str, unused: Sequence[str]) -> Table:
    """Returns the table without rows that repeat another's id and its values in every column that the model reads."""
    ignored = "source", "row", *(f"c{i}" for i, name in enumerate(table.names) if name in (id_name, *unused))
    frame = table.frame.withColumn("key", id_key(table, id_name))
    compared = [label for label in frame.columns if label not in ignored]
    distinct = table.with_shuffled(frame.dropDuplicates(compared), "key")
    return distinct.with_frame(distinct.frame.drop("key"))


def _raise_if_too_few_ids(sample: _SampleRows, classes: Classes, id_name: str) -> None:
    too_few = sample.has_repeats and len(sample.rows["draw"].unique()) < _FEWEST_IDS
    if too_few or len(np.unique(sample.labels)) < len(classes):
        raise DataError(
            f"The id {id_name!r} has too few distinct values to learn from, as the rows of one id are sampled "
            "and tested together. Set `id` to the column that names the customer or the record."
        )


def _with_draws(table: Table, spec: Spec) -> Table:
    """Returns the table with `draw`: a hash of the id, or else of the row's values and its rank among equal rows."""
    if spec.id and spec.id in table.names:
        draw = F.xxhash64(id_key(table, spec.id), F.lit(spec.seed))
        return table.with_frame(table.frame.withColumn("draw", draw))
    hashed = []
    for name, field in zip(table.names[:_HASHED_COLUMNS], table.frame.schema.fields, strict=False):
        if name in (spec.weight, *spec.audit_only):  # neither may change which rows are sampled
            continue
        # 7, 7.0 and "7" hash alike, and so do all kinds of empty.
        is_number = isinstance(field.dataType, T.NumericType | T.BooleanType)
        text = F.lower(F.trim(F.col(field.name).cast("string")))
        may_be_number = is_number or field.dataType == T.StringType()
        number = F.expr(f"try_cast({field.name} AS DOUBLE)") if may_be_number else F.lit(None)
        hashed.append(F.coalesce(number, F.lit(float("nan"))))
        hashed += [] if is_number else [F.when(number.isNull() & (text != ""), text)]
    rank = F.row_number().over(Window.partitionBy("draw").orderBy("draw"))
    frame = table.frame.withColumn("draw", F.xxhash64(*hashed))
    return table.with_shuffled(frame.withColumn("draw", F.xxhash64("draw", rank, F.lit(spec.seed))), "draw")


@dataclass(frozen=True)
class SparkEngine:
    """The `Engine` that fits KMeans and counts contingency tables on Spark, for one training table."""

    table: Table  # the training table's readable rows
    add_draws: Callable[[Table], Table]  # adds `draw`, the hash by which rows are sampled and split

    def fit_centres(self, points: Floats, count: int, seed: int) -> Floats:
        """Returns the KMeans centres from the best of several starts. There may be fewer than `count`."""
        points = points[: max(_FEWEST_POINTS, _POINTS_PER_CENTRE * count)]
        # KMeans changes with the partitioning even when seeded, so it gets one partition, in a fixed order.
        rows = pa.table({"point": nest(pa.array(points.ravel()), np.full(len(points), points.shape[1]))})
        vectors = array_to_vector(F.col("point")).alias("features")
        frame = distribute(self.table.frame.sparkSession, rows).select(vectors)

        def fit(start: int) -> KMeansModel:
            return KMeans(k=count, seed=seed * _STARTS + start, maxIter=30, tol=1e-2).fit(frame)

        def inertia(centres: Floats) -> float:
            return ((centres**2).sum(axis=1) - 2 * points @ centres.T).min(axis=1).sum()

        starts = range(1 if count >= _MANY_CENTRES else _STARTS)
        with ThreadPoolExecutor(_STARTS) as pool:
            # With Spark Connect, only the thread that has the session can ask a model for its centres.
            return min((np.array(model.clusterCenters()) for model in pool.map(fit, starts)), key=inertia)

    def count_by_group(
        self, count: CountRows, columns: Collection[str], draws: bool, work: Callable[[int, Counts], Result]
    ) -> GroupResults[Result]:
        """Returns each group's counts over the whole table, and what `work` (such as a selector) makes of them."""
        return _run_per_group(self.partial_counts(count, columns, draws), work)

    def run_by_group(
        self, counts: Iterable[tuple[int, Counts]], work: Callable[[int, Counts], Result]
    ) -> GroupResults[Result]:
        """Returns each group's total counts and the result of `work`, from partial counts made on the driver."""
        table = pa.Table.from_batches(starmap(_counts_to_arrow_row, counts))
        return _run_per_group(distribute(self.table.frame.sparkSession, table), work)

    def partial_counts(self, count: CountRows, columns: Collection[str], draws: bool) -> DataFrame:
        """Returns a frame of (group, serialised counts). The callback `count` turns a task's rows into those pairs."""
        table, names = self.add_draws(self.table) if draws else self.table, self.table.names
        unused = [f"c{index}" for index, name in enumerate(names) if name not in columns]

        def run(batches: Batches) -> Batches:
            rows = ((named_cells(b, names), b["draw"].to_numpy() if draws else np.empty(0)) for b in batches)
            return starmap(_counts_to_arrow_row, count(rows))

        return table.with_frame(table.frame.drop(*unused)).map(run, _COUNTS_SCHEMA)


def _counts_to_arrow_row(group: int, counts: Counts) -> pa.RecordBatch:
    return pa.record_batch({"cluster": pa.array([group], pa.int32()), "counts": [counts.to_bytes()]})


def _run_per_group(partials: DataFrame, work: Callable[[int, Counts], Result]) -> GroupResults[Result]:
    """Returns each group's summed partial counts, with the result of `work` on them, which a worker computes."""

    def merge(group: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"cluster": group["cluster"][:1], "counts": [_summed_counts(group).to_bytes()]})

    def run(group: pd.DataFrame) -> pd.DataFrame:
        cluster, counts = int(group["cluster"].iloc[0]), _summed_counts(group)
        result = pickle.dumps(work(cluster, counts))
        return pd.DataFrame({"cluster": [cluster], "counts": [counts.to_bytes()], "result": [result]})

    sliced = partials.withColumn("slice", F.spark_partition_id() % _SLICES)
    merged = sliced.groupBy("cluster", "slice").applyInPandas(merge, _COUNTS_SCHEMA)
    rows = merged.groupBy("cluster").applyInPandas(run, f"{_COUNTS_SCHEMA}, result binary").collect()
    return {row.cluster: (Counts.from_bytes(row.counts), pickle.loads(row.result)) for row in rows}


def _summed_counts(group: pd.DataFrame) -> Counts:
    return reduce(add, map(Counts.from_bytes, group["counts"]))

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
from functools import reduce
from itertools import starmap
from operator import add

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.clustering import KMeans, KMeansModel
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.arrays import Floats, Ints
from cate_spark.config.names import match_names, require_names
from cate_spark.config.operations import Rule
from cate_spark.config.spec import KEPT_COLUMNS, PLANNED_PRODUCTS, Spec
from cate_spark.data.counts import Counts
from cate_spark.data.encoder import EMPTY_ID
from cate_spark.data.history import CountRows, History, Result, Rows
from cate_spark.data.label import ONE_CLASS, UNLABELLED, Classes, read_labels
from cate_spark.data.sample import FOLDS, WORDS_FOR_NO, class_quotas
from cate_spark.errors import DataError
from cate_spark.learners.tasks import TaskMap, in_turn, on_threads
from cate_spark.model.columns import nest
from cate_spark.policy.rules import rule_conditions
from cate_spark.readers.file_table import ColumnRequest
from cate_spark.readers.parts import text_roles
from cate_spark.spark.batches import STREAMS, Batches, collect_streams, distribute, named_cells, to_streams
from cate_spark.spark.history_rows import HistoryRows
from cate_spark.spark.tables import Source, Table, id_key
from cate_spark.spark.tasks import ExecutorMap, has_executors

GroupResults = dict[int, tuple[Counts, Result]]  # by group: its total counts, and `work(group, counts)`

_DEFAULT_SAMPLE_ROWS = 100_000
_DEFAULT_SAMPLE_CELLS = 20_000_000
_MOST_LABEL_VALUES = 10_000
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
    request, files = _columns_to_read(source, spec, needed), source.files
    table = source.read(request.names, conditions=conditions, roles=request.roles)
    id_name = spec.id if spec.id in table.names else None
    if id_name:
        no_id = F.when(id_key(table, id_name).isNull(), EMPTY_ID)
        table = table.with_frame(table.frame.withColumn("problem", F.coalesce("problem", no_id)))
    if spec.sole_training_sample:
        table, files = _only_the_random_sample(table, spec.sole_training_sample), None

    counts = _count_labels(table, spec, source.location)
    unreadable, copies = counts.unreadable, 0
    table = table.with_frame(table.frame.where(F.col("problem").isNull()))
    bound = spec.sample_rows or min(_DEFAULT_SAMPLE_ROWS, _DEFAULT_SAMPLE_CELLS // len(needed))
    # With one class there is no label to learn, and training itself splits the sample by its draws.
    draws = draws or bool(id_name) or len(counts.classes) == 1
    rows = HistoryRows(spec, table, request, files)
    sample = _draw_sample(rows, counts, bound, draws, conditions)
    # A sample that is smaller than requested also shows repeats: it has missed a few ids that have many rows each.
    if id_name and (sample.has_repeats or len(sample.rows) < class_quotas(counts.sizes, bound).sum()):
        log.info("Ids repeat, so looking for exact copies")
        distinct = _without_copies(table, id_name, spec.audit_only)
        recounts = _count_labels(distinct, spec, source.location)
        if copies := counts.readable_rows - recounts.readable_rows:
            rows, counts = HistoryRows(spec, distinct, request, files=None), recounts
            sample = _draw_sample(rows, counts, bound, draws, conditions)
        _raise_if_too_few_ids(sample, counts.classes, id_name)

    return History(
        spec=spec,
        location=source.location,
        engine=SparkEngine(rows),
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


def _columns_to_read(source: Source, spec: Spec, needed: Sequence[str]) -> ColumnRequest:
    """Returns the `needed` columns, and those that are of use if the table has them, such as the id."""
    require_names(needed, source.columns, source.location)
    ids = [spec.id] if spec.id else []
    optional = [*ids, *spec.marker_columns("status").values()]
    optional += [name for name in KEPT_COLUMNS if name in source.columns]
    optional += match_names(filter(None, [spec.label, *spec.audit_only]), source.columns)  # for reports
    roles = text_roles(spec.categories, (*spec.exact_text, PLANNED_PRODUCTS))
    return ColumnRequest(list(dict.fromkeys([*needed, *optional])), {**roles, **dict.fromkeys(ids, "id")})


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


def _draw_sample(
    rows: HistoryRows, counts: _LabelCounts, bound: int, draws: bool, conditions: Collection[str]
) -> _SampleRows:
    """Returns about `bound` rows, which are each class's rows with the lowest draws, and some unlabelled rows."""
    spec, names, classes = rows.spec, rows.table.names, counts.classes
    quotas = class_quotas(counts.sizes, bound)
    is_large = counts.sizes.sum() > bound or counts.unlabelled > _UNLABELLED_ROWS
    # The workers keep a little more than each class's quota of rows, and the driver trims the excess.
    shares = (quotas + 6 * quotas**0.5 + 6) / counts.sizes
    chances = np.append(_UNLABELLED_ROWS / max(counts.unlabelled, 1), shares)  # by label, from UNLABELLED up

    def keep(blocks: Rows) -> Batches:
        for cells, draw in blocks:
            columns = {f"c{index}": cells[name] for index, name in enumerate(names)}
            batch = pa.record_batch(columns | {"draw": draw} | {alias: cells[alias] for alias in conditions})
            if is_large:
                chance = chances[read_labels(spec, classes, cells, len(draw)) - UNLABELLED]
                batch = batch.filter(pa.array(draw / 2.0**64 + 0.5 < chance))
            yield batch

    hint = F.col("draw") / 2.0**64 + 0.5 < _chance_by_label(counts, chances) if is_large else None
    kept_rows = rows.map(
        lambda blocks: to_streams(keep(blocks)), STREAMS, names, draws or is_large, conditions, hint
    )
    drawn = pa.concat_tables(collect_streams(kept_rows))
    cells = dict(zip(names, drawn.columns, strict=False))
    labels = read_labels(spec, counts.classes, cells, len(drawn))
    draw = drawn["draw"].to_numpy()
    by_draw, parts = np.argsort(draw, kind="stable"), []
    for index, quota in enumerate(quotas):
        own = by_draw[labels[by_draw] == index]
        parts.append(own[np.isin(draw[own], draw[own[:quota]])])  # an id's rows are all kept, or none
    kept = np.concatenate(parts)
    return _SampleRows(drawn.take(kept), labels[kept], drawn.filter(labels == UNLABELLED))


def _chance_by_label(counts: _LabelCounts, chances: Floats) -> Column:
    """Returns each row's entry of `chances`, by which Spark can drop most rows before it passes any to Python."""
    chance, class_of = F.lit(float(chances[0])), counts.classes.read(counts.values)
    for index, share in enumerate(chances[1:].tolist()):
        members = counts.values.filter(pa.array(class_of == index)).to_pylist()
        chance = F.when(counts.label.isin(members), share).otherwise(chance)
    return chance


def _without_copies(table: Table, id_name: str, unused: Sequence[str]) -> Table:
    """Returns the table without rows that repeat another's id and its values in every column that the model reads."""
    ignored = "source", "row", *(f"c{i}" for i, name in enumerate(table.names) if name in (id_name, *unused))
    frame = table.frame.withColumn("key", id_key(table, id_name))
    compared = [label for label in frame.columns if label not in ignored]
    return table.with_frame(frame.dropDuplicates(compared).drop("key"))


def _raise_if_too_few_ids(sample: _SampleRows, classes: Classes, id_name: str) -> None:
    too_few = sample.has_repeats and len(sample.rows["draw"].unique()) < _FEWEST_IDS
    if too_few or len(np.unique(sample.labels)) < len(classes):
        raise DataError(
            f"The id {id_name!r} has too few distinct values to learn from, as the rows of one id are sampled "
            "and tested together. Set `id` to the column that names the customer or the record."
        )


@dataclass(frozen=True)
class SparkEngine:
    """The `Engine` that fits KMeans, counts contingency tables and runs tasks on Spark, for one training table."""

    rows: HistoryRows

    def __reduce__(self) -> tuple[type[EngineInTask], tuple[()]]:
        """Makes the engine an `EngineInTask` when it is sent to an executor, where there is no Spark to call."""
        return EngineInTask, ()

    @property
    def has_executors(self) -> bool:
        return has_executors(self._spark)

    @property
    def map(self) -> TaskMap:
        """The map over independent pieces of work: on executors if there are any, and otherwise on threads."""
        return ExecutorMap(self._spark) if self.has_executors else on_threads

    def fit_centres(self, points: Floats, count: int, seed: int) -> Floats:
        """Returns the KMeans centres from the best of several starts. There may be fewer than `count`."""
        points = points[: max(_FEWEST_POINTS, _POINTS_PER_CENTRE * count)]
        # KMeans changes with the partitioning even when seeded, so it gets one partition, in a fixed order.
        rows = pa.table({"point": nest(pa.array(points.ravel()), np.full(len(points), points.shape[1]))})
        vectors = array_to_vector(F.col("point")).alias("features")
        frame = distribute(self._spark, rows).select(vectors)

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
        return _run_per_group(distribute(self._spark, table), work)

    def partial_counts(self, count: CountRows, columns: Collection[str], draws: bool) -> DataFrame:
        """Returns a frame of (group, serialised counts). The callback `count` turns a task's rows into those pairs."""
        return self.rows.map(
            lambda rows: starmap(_counts_to_arrow_row, count(rows)), _COUNTS_SCHEMA, columns, draws
        )

    @property
    def _spark(self) -> SparkSession:
        return self.rows.table.frame.sparkSession


class EngineInTask:
    """What is left of the engine inside a task. It has one core, and so does its pieces of work in turn."""

    has_executors = False
    map = staticmethod(in_turn)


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

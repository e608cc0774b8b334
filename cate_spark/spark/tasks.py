"""The running of training's independent pieces of work, such as folds and splits, as tasks on a cluster's executors."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from cate_spark.data.history import Item, Result
from cate_spark.errors import CateError
from cate_spark.learners.tasks import TaskMap, in_turn, on_threads, quiet_and_repeatable
from cate_spark.spark.batches import Batches

# A worker needs several times the size of what it is sent, and Spark Connect sends at most 128 MiB.
_MOST_SENT_BYTES = 100 << 20


def has_executors(spark: SparkSession) -> bool:
    """Returns whether the session's tasks run in other processes than its driver. If it will not say, they do not."""
    with suppress(PySparkException):
        return (spark.conf.get("spark.master", None) or "local").partition("[")[0] != "local"
    return False


@dataclass(frozen=True)
class ExecutorMap:
    """The `TaskMap` of a cluster. A copy of it inside a task has only that task's core, and so works in turn."""

    spark: SparkSession

    def __call__(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return on_executors(self.spark, work, items)

    def __reduce__(self) -> tuple[Callable[..., TaskMap], tuple[TaskMap]]:
        return partial, (in_turn,)


def on_executors(spark: SparkSession, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Returns the results of `work` on the items, each from a task of its own. Work too large to send stays here."""
    sent = cloudpickle.dumps((work, items))
    if len(sent) > _MOST_SENT_BYTES or not items:
        del sent
        return on_threads(work, items)

    def run(batches: Batches) -> Batches:
        for number in (number for batch in batches for number in batch[0].to_pylist()):
            yield pa.record_batch({"number": [number], "result": [_pickled_result(sent, number)]})

    tasks = spark.range(0, len(items), 1, len(items)).mapInArrow(run, "number long, result binary")
    results = [pickle.loads(row.result) for row in sorted(tasks.collect())]
    for refusal in (result for result in results if isinstance(result, CateError)):
        raise refusal
    return results


def _pickled_result(sent: bytes, number: int) -> bytes:
    """Returns one item's result, or else its refusal, which Spark would retry and then bury in a trace."""
    work, items = pickle.loads(sent)
    try:
        with quiet_and_repeatable():
            return cloudpickle.dumps(work(items[number]))
    except CateError as refusal:
        return pickle.dumps(refusal)

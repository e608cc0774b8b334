"""Tests every method on each split of the history, several splits at a time, and logs the progress."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from cate_spark.arrays import Ints
from cate_spark.evaluation.evaluator import Evaluator
from cate_spark.evaluation.splits import Split
from cate_spark.learners.tasks import quiet_and_repeatable
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.training.pipeline import new_card
from cate_spark.training.trainer import TrainingState, trainer_for

_READING, _FITTING = "reading the training records", "fitting the policy and its rivals"
_TESTING, _ON_THE_CLUSTER = "testing {}", "fitting and testing on the cluster"
_SIDE_BY_SIDE_CELLS = 40_000_000  # the most cells in all concurrent splits, to bound the driver's memory

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TestedSplit:
    rows: Ints  # each test record's row number in the sample of the history
    play: Any  # the simulation of what the policy buys and decides for the test records
    results: list[Any]  # the methods' rows of results.csv
    example: tuple[Model, ModelCard] | None  # the model that the report describes; only for the first split


def run_splits(evaluator: Evaluator[Any, Any, Any], splits: Sequence[Split]) -> list[TestedSplit]:
    """Returns each split's results. Spark reads the splits in turn, while threads or executors test earlier ones."""
    history, engine = evaluator.history, evaluator.history.engine
    fitting_in_memory = _SIDE_BY_SIDE_CELLS // (len(history.labels) * len(history.cells))
    at_once = max(1, min(len(splits) if engine.has_executors else os.cpu_count() or 1, fitting_in_memory))
    steps = [_FITTING, *map(_TESTING.format, evaluator.experiment.methods)]
    progress = Progress(len(splits), [_READING, *([_ON_THE_CLUSTER] if engine.has_executors else steps)])

    def test(number: int, state: TrainingState, fitted: Any) -> TestedSplit:
        work = partial(_test_split, evaluator, state, fitted)
        if not engine.has_executors:
            return work(number, partial(progress.step, number))
        with progress.step(number, _ON_THE_CLUSTER):
            return engine.map(work, [number])[0]

    futures: list[Future[TestedSplit]] = []
    with quiet_and_repeatable(), ThreadPoolExecutor(at_once) as threads:
        try:
            for number, split in enumerate(splits):
                if number >= at_once:
                    futures[number - at_once].result()
                with progress.step(number, _READING):
                    state, fitted = evaluator.fit_split(split)
                futures.append(threads.submit(test, number, state, fitted))
            return [future.result() for future in futures]
        finally:
            progress.cancel()


def _test_split(
    evaluator: Evaluator[Any, Any, Any],
    state: TrainingState,
    fitted: Any,
    number: int,
    step: Callable[[str], AbstractContextManager[Any]] = nullcontext,
) -> TestedSplit:
    """Returns one split's results. Each step runs in the context that `step` gives for its name."""
    results: list[Any] = []
    example = None
    with step(_FITTING):
        policy = evaluator.test_policy(fitted, is_shown=number == 0)
        if number == 0:
            measured = trainer_for(state.spec).measure(state, policy.planned)
            example = policy.planned.model, new_card(state, policy.planned, measured)
    for method in evaluator.experiment.methods:
        with step(_TESTING.format(method)):
            results += evaluator.test_method(fitted, policy, number, method)
    return TestedSplit(policy.rows, policy.play, results, example)


class Progress:
    """A log of each split's steps, which times them in order to estimate how long the evaluation has left."""

    def __init__(
        self, splits: int, steps: Sequence[str], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._splits, self._steps, self._clock = splits, steps, clock
        self._started, self._lock = clock(), threading.Lock()
        self._done: Counter[str] = Counter()
        self._seconds = dict.fromkeys(steps, 0.0)
        self._cancelled = False

    @contextmanager
    def step(self, split: int, name: str) -> Iterator[None]:
        """Logs and times one step of a split. Raises InterruptedError if the evaluation has been cancelled."""
        if self._cancelled:
            raise InterruptedError
        log.info("Split %d of %d: %s%s", split + 1, self._splits, name, self._time_left_phrase())
        started = self._clock()
        yield
        with self._lock:
            self._done[name] += 1
            self._seconds[name] += self._clock() - started

    def cancel(self) -> None:
        """Makes the threads that are testing splits stop at their next step."""
        self._cancelled = True

    def _time_left_phrase(self) -> str:
        with self._lock:
            means = {name: self._seconds[name] / count for name, count in self._done.items()}
            done = sum(self._seconds.values())
        if not done:
            return ""
        usual = sum(means.values()) / len(means)  # stands in for the steps that no split has finished
        whole = self._splits * sum(means.get(name, usual) for name in self._steps)
        seconds = round((self._clock() - self._started) * (whole / done - 1))
        return f" (about {math.ceil(seconds / 60)} min left)" if seconds > 60 else " (under a minute left)"

"""Runs an evaluation: it splits the history (past records), tests each method on each split, and pools the results.

The policy is the config's choice of which paid data to buy for whom, and methods are the alternatives to compare it
with. Rules are the config's SQL conditions on who may or must get that data. Gates are its data-quality thresholds.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.money import UNIT
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.evaluation.evaluator import Evaluator, PooledTests, evaluator_for
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.results import BusinessCase, BusinessFigures, Evaluation
from cate_spark.evaluation.rules import NO_RULES, HistoryRules
from cate_spark.evaluation.splits import Split, split_history
from cate_spark.learners.boosting import quiet_and_repeatable
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import Source
from cate_spark.training.pipeline import new_card, past_purchases
from cate_spark.training.trainer import TrainingState, trainer_for

_READING, _FITTING = "reading the training records", "fitting the policy and its rivals"
_SIDE_BY_SIDE_CELLS = 40_000_000  # the most cells in all concurrent splits, to bound the driver's memory

log = logging.getLogger(__name__)


def evaluate(
    history: History, gates: Gates, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> Evaluation[Any]:
    """Returns how the configured policy and the experiment's methods do on records that they were not trained on."""
    spec = history.spec
    evaluator = evaluator_for(spec)(history, experiment)
    evaluator.check_experiment(experiment)
    caveats = trainer_for(spec).check_history(history, Encoder.fit(spec, history.cells), gates)
    splitting = split_history(history, gates, experiment)
    tested = _test_splits(evaluator, splitting.splits)

    log.info("Measuring the uncertainty")
    assert tested[0].example
    model, card = tested[0].example
    rows = np.concatenate([split.rows for split in tested])
    results = tuple(result for split in tested for result in split.results)
    pooled = evaluator.pool([split.play for split in tested], rows, results, card)
    notes = [*pooled.notes, *history.notes, *caveats, *rules.audit_notes(spec), *rules.notes]
    return Evaluation(
        history=history.location,
        splitting=splitting.description,
        splits=experiment.splits,
        results=results,
        findings=pooled.findings,
        model=model,
        card=card,
        audits=pooled.audited.audits(history.audited(rows)),
        audit_rules={name: rules.reading(name) for name in spec.audit_only},
        case=_business_case(history, model.encoder, pooled, experiment),
        notes=tuple(dict.fromkeys(notes)),
    )


def read_for_evaluation(
    source: Source, spec: Spec, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> History:
    """Returns the history, with any date column to split by, and with each rule's condition evaluated on every row."""
    extra = list(filter(None, [experiment.date_column]))
    spec = experiment.resolve(spec, source.columns)
    return read_history(source, spec, extra, draws=True, rules=rules.applied)


@dataclass(frozen=True, eq=False)
class _TestedSplit:
    rows: Ints  # each test record's row number in the sample of the history
    play: Any  # the simulation of what the policy buys and decides for the test records
    results: list[Any]  # the methods' rows of results.csv
    example: tuple[Model, ModelCard] | None  # the model that the report describes; only for the first split


def _test_splits(evaluator: Evaluator[Any, Any, Any], splits: Sequence[Split]) -> list[_TestedSplit]:
    """Returns each split's results. The splits are read by Spark in turn, while threads test the earlier ones."""
    history, methods = evaluator.history, evaluator.experiment.methods
    progress = Progress(len(splits), [_READING, _FITTING, *(f"testing {method}" for method in methods)])

    def test(number: int, state: TrainingState, fitted: Any) -> _TestedSplit:
        results: list[Any] = []
        example = None
        with progress.step(number, _FITTING):
            policy = evaluator.test_policy(fitted, is_shown=number == 0)
            if number == 0:
                measured = trainer_for(state.spec).measure(state, policy.planned)
                example = policy.planned.model, new_card(state, policy.planned, measured)
        for method in methods:
            with progress.step(number, f"testing {method}"):
                results += evaluator.test_method(fitted, policy, number, method)
        return _TestedSplit(policy.rows, policy.play, results, example)

    fitting_in_memory = _SIDE_BY_SIDE_CELLS // (len(history.labels) * len(history.cells))
    at_once = max(1, min(os.cpu_count() or 1, fitting_in_memory))
    futures: list[Future[_TestedSplit]] = []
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


def _business_case(
    history: History, encoder: Encoder, pooled: PooledTests[Any], experiment: Experiment
) -> BusinessCase:
    """Returns the mean spend, approval rate and bad rate of the policy and of each alternative way of buying."""
    tested, past = pooled.audited, past_purchases(history, encoder)
    ways = {"policy": tested.policy, "everything": tested.everything, **pooled.rivals}
    figures = {}
    for name, way in ways.items():
        spend = float(np.average(way.bill, weights=tested.weights))
        figures[name] = BusinessFigures(spend, tested.approval_rate(way), tested.bad_rate(way))
    return BusinessCase(figures, past.spend / UNIT if past else None, experiment.records_per_year)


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

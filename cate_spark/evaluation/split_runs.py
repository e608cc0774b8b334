"""Every method on every split, with the splits side by side.

How far an evaluation has come, and how long the rest will take.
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
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.operations import Gates
from cate_spark.data.history import History
from cate_spark.data.prices import Prices
from cate_spark.errors import BudgetError
from cate_spark.evaluation import methods
from cate_spark.evaluation.experiment import Experiment, stated_limit
from cate_spark.evaluation.results import Result
from cate_spark.evaluation.rules import HistoryRules
from cate_spark.evaluation.splits import Split
from cate_spark.learners.teacher import quiet_and_repeatable
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.policy.policy import Basket
from cate_spark.selection.review import must_pay
from cate_spark.targets.classes.evaluation import SplitEvaluator
from cate_spark.targets.classes.metrics import SimulationResult
from cate_spark.training.card import describe
from cate_spark.training.planning import plan
from cate_spark.training.state import fit_state

log = logging.getLogger(__name__)


class Progress:
    """Every split takes the same steps. So once each has been timed, the share of the work that is done is known."""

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
        if self._cancelled:
            raise InterruptedError
        log.info("Split %d of %d: %s%s", split + 1, self._splits, name, self._time_left())
        started = self._clock()
        yield
        with self._lock:
            self._done[name] += 1
            self._seconds[name] += self._clock() - started

    def cancel(self) -> None:
        """Ends the splits on other threads, at their next step."""
        self._cancelled = True

    def _time_left(self) -> str:
        with self._lock:
            means = {name: self._seconds[name] / count for name, count in self._done.items()}
            done = sum(self._seconds.values())
        if not done:
            return ""
        usual = sum(means.values()) / len(means)  # stands in for the steps that no split has finished
        whole = self._splits * sum(means.get(name, usual) for name in self._steps)
        seconds = round((self._clock() - self._started) * (whole / done - 1))
        return f" (about {math.ceil(seconds / 60)} min left)" if seconds > 60 else " (under a minute left)"


_COUNTING, _FITTING = "counting", "fitting the policy and its rivals"
_SIDE_BY_SIDE_CELLS = 40_000_000  # of all the samples in work, which bounds the driver's memory


@dataclass(frozen=True, eq=False)
class SplitResults:
    """What one split gave."""

    rows: Ints  # where each test record is in the history's sample
    results: list[Result]
    simulations: dict[str, SimulationResult]
    example: (
        tuple[Model, ModelCard, Basket] | None
    )  # of the first split: its policy, and the best fixed basket


def run_splits(
    history: History, gates: Gates, splits: Sequence[Split], experiment: Experiment, rules: HistoryRules
) -> list[SplitResults]:
    """Spark counts one split after another, while threads fit and test those before it."""
    progress = Progress(len(splits), [_COUNTING, _FITTING, *(f"testing {m}" for m in experiment.methods)])
    fitting_in = _SIDE_BY_SIDE_CELLS // (len(history.labels) * len(history.cells))
    at_once = max(1, min(os.cpu_count() or 1, fitting_in))
    futures: list[Future[SplitResults]] = []
    with quiet_and_repeatable(), ThreadPoolExecutor(at_once) as threads:
        try:
            for number, split in enumerate(splits):
                if number >= at_once:
                    futures[number - at_once].result()
                with progress.step(number, _COUNTING):
                    evaluator, rows = _evaluator(history, gates, split, rules)
                futures.append(threads.submit(_test, evaluator, rows, number, experiment, progress))
            return [future.result() for future in futures]
        finally:
            progress.cancel()


def _test(
    evaluator: SplitEvaluator, rows: Ints, number: int, experiment: Experiment, progress: Progress
) -> SplitResults:
    spec, example = evaluator.state.spec, None
    rivals = {"policy": spec, "nothing": methods.nothing(spec), "fixed": methods.best_fixed_basket(spec)}
    with progress.step(number, _FITTING):
        simulations = {name: evaluator.simulate(rival) for name, rival in rivals.items()}
        simulations["everything"] = evaluator.simulate_everything()
        if not number:
            planned = plan(evaluator.state, spec)
            basket = evaluator.model(rivals["fixed"]).policy.plans[0].first_basket
            example = planned.model, describe(evaluator.state, planned), basket
    results: list[Result] = []
    for method in experiment.methods:
        with progress.step(number, f"testing {method}"):
            results += _results(evaluator, number, method, experiment)
    return SplitResults(rows, results, simulations, example)


def _evaluator(
    history: History, gates: Gates, split: Split, rules: HistoryRules
) -> tuple[SplitEvaluator, Ints]:
    """Also where each test record is in the history's sample."""
    state = fit_state(history.where(split.trains), gates)
    test, rows = history.where(split.tests).sample(state.encoder)
    rows = np.flatnonzero(split.tests(history.cells, history.draws))[rows]
    answers = {alias: answer[rows] for alias, answer in history.answers.items()}
    return SplitEvaluator(state, test, rules.applied, answers), rows


def _results(evaluator: SplitEvaluator, split: int, method: str, experiment: Experiment) -> Iterator[Result]:
    spec, baseline = evaluator.state.spec, methods.baseline(method)
    if not baseline.takes_budget:
        yield Result(method, split, "none", None, evaluator.score(method, spec.budget))
        return
    for sweep, budget in experiment.budgets(spec):
        limit = stated_limit(budget, sweep)
        if experiment.random_prices and baseline.is_papers and must_pay(replace(spec, budget=budget)):
            # The paper's prices are not money, so nothing can repay them. An average that never binds lifts that rule.
            budget = replace(budget, average=Prices.of(spec).cost(range(len(spec.products))))
        with suppress(BudgetError):  # a budget that `required_for` alone exceeds is left out
            yield Result(method, split, sweep, limit, evaluator.score(method, budget))

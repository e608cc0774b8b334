"""The evaluation of a model that predicts classes: its scores, its calibration, and the baseline ADAPT-LIN.

A method is a named way of buying products (paid data). evaluation/outcomes.py has the steps that counts share.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from cate_spark.arrays import Ints
from cate_spark.config.spec import Budget, Spec
from cate_spark.data.history import History
from cate_spark.errors import ConfigError
from cate_spark.evaluation import methods
from cate_spark.evaluation.evaluator import PooledTests
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.outcomes import MethodResult, OutcomeEvaluator, RivalPlays, SplitSimulator
from cate_spark.evaluation.results import MethodFindings
from cate_spark.model.card import CalibrationBin, ModelCard
from cate_spark.targets.classes.adapt_lin import GatedBuyer
from cate_spark.targets.classes.metrics import Scores, SimulationResult, calibration, score
from cate_spark.targets.classes.training import check_classes
from cate_spark.training.audit import AuditedRecords
from cate_spark.training.simulation import Simulation


@dataclass(frozen=True)
class ClassesFindings(MethodFindings):
    """The results of a classifier's evaluation, with the calibration of the configured policy."""

    calibration: tuple[CalibrationBin, ...]


class ClassesSimulator(SplitSimulator[SimulationResult]):
    """A simulator for one split, whose results are probabilities and decisions."""

    def result_of(self, spec: Spec, simulation: Simulation) -> SimulationResult:
        """Returns each test record's predictions, bill and losses."""
        return SimulationResult.of(spec, simulation)

    def scores_of(self, result: SimulationResult) -> Scores:
        """Returns the metrics of one way of buying."""
        return score(result)

    def score(self, method: str, budget: Budget) -> Scores:
        """Returns a method's scores on the test records, under this budget."""
        if method != methods.ADAPT_LIN:
            return super().score(method, budget)
        spec = replace(self.state.spec, budget=budget)
        gated = partial(self._adapt_lin_buyer.simulate, spec, self._start(spec, budget))
        return score(SimulationResult.of(spec, Simulation.of(self.test, gated)))

    @cached_property
    def _adapt_lin_buyer(self) -> GatedBuyer:
        return GatedBuyer(self.state.spec, self.state.planning_sample.unweighted())


class ClassesEvaluator(OutcomeEvaluator[SimulationResult, ClassesFindings]):
    """The evaluator of classifiers."""

    simulator = ClassesSimulator

    def __init__(self, history: History, experiment: Experiment) -> None:
        """Raises a ConfigError, before any long work, if a method cannot work with the label's classes."""
        super().__init__(history, experiment)
        if methods.ADAPT_LIN in experiment.methods and len(history.classes) > 2:
            raise ConfigError(
                f"adapt_lin needs a label with two classes, but {history.spec.label!r} has "
                f"{len(history.classes)}. Leave it out of --methods, or set label.positive."
            )
        for method in experiment.methods:
            for spec in methods.baseline(method).specs(history.spec):
                check_classes(spec, history.classes)

    def pool(
        self,
        plays: Sequence[RivalPlays[SimulationResult]],
        rows: Ints,
        results: Sequence[MethodResult],
        card: ModelCard,
    ) -> PooledTests[ClassesFindings]:
        """Returns the conclusion, method summaries and fairness audit data, over the test records of all splits."""
        history, (ways, found) = self.history, self.compare(plays, rows, results)
        policy, ids, notes = ways["policy"], history.draws[rows], list(self.notes())
        if methods.ADAPT_LIN in self.experiment.methods:
            notes.append(
                "adapt_lin keeps each limit only on average: a record that passes its gate buys everything."
            )
        bins = calibration(policy.probabilities, policy.labels, policy.holder_weights)
        treated = policy.treated, ways["everything"].treated
        return PooledTests(
            ClassesFindings(found.headline, found.summaries, bins),
            AuditedRecords(history.spec, len(history.classes), policy.labels, ids, policy.weights, *treated),
            rivals={name: ways[name].treated for name in ("fixed", "nothing")},
            notes=tuple(notes),
        )


EVALUATOR = ClassesEvaluator

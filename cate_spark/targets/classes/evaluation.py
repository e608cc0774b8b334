"""The evaluation of a model that predicts classes: its scores, its calibration, and the baseline ADAPT-LIN.

A method is a named way of buying products (paid data). evaluation/outcomes.py has the steps that counts share.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from cate_spark.arrays import Floats, Ints, logit
from cate_spark.config.sections import Budget
from cate_spark.config.spec import Spec
from cate_spark.data.history import History
from cate_spark.errors import ConfigError
from cate_spark.evaluation import methods
from cate_spark.evaluation.evaluator import PooledTests
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.measurer import Measurer
from cate_spark.evaluation.outcomes import MethodResult, OutcomeEvaluator, RivalPlays, SplitSimulator
from cate_spark.evaluation.plays import Play
from cate_spark.evaluation.results import MethodFindings
from cate_spark.model.card import CalibrationBin, ModelCard
from cate_spark.model.model import Decisions
from cate_spark.model.target import objective_for
from cate_spark.targets.classes.adapt_lin import GatedBuyer
from cate_spark.targets.classes.metrics import Scores, SimulationResult, calibration, log_losses, score
from cate_spark.targets.classes.training import check_classes
from cate_spark.training.simulation import Simulation


@dataclass(frozen=True)
class ClassesFindings(MethodFindings):
    """The results of a classifier's evaluation, with the calibration of the configured policy."""

    calibration: tuple[CalibrationBin, ...]


class ClassesMeasurer(Measurer):
    """The measurer of plays against the records' own classes."""

    @property
    def classes(self) -> int:
        return self.records.sample.classes

    @property
    def labels(self) -> Ints:
        return self.records.sample.labels

    @property
    def chances(self) -> Floats | None:
        return self.labels.astype(float) if self.costs.decision and self.classes == 2 else None

    def losses(self, play: Play, final: Decisions) -> dict[str, Floats]:
        """Returns each record's log loss."""
        return {"log_loss": log_losses(final.outputs, self.labels)}

    def decision_losses(self, spec: Spec, decision: Ints, outcome: Floats | float) -> Floats:
        """Returns what each decision costs. With bands, that is the objective's loss at a probability in the band."""
        if not (bands := self.costs.bands):
            return super().decision_losses(spec, decision, outcome)
        edges = np.array([0, *bands.cutoffs, 1])
        band = np.where(np.isin(decision, range(len(bands.labels))), decision, spec.worst_decision)
        middles = logit((edges[band] + edges[band + 1]) / 2)
        return objective_for(self.costs).losses(middles[:, None], np.broadcast_to(outcome, band.shape))


class ClassesSimulator(SplitSimulator[SimulationResult]):
    """A simulator for one split, whose results are probabilities and decisions."""

    def result_of(self, play: Play) -> SimulationResult:
        """Returns each test record's predictions, bill and losses. Only a final decision counts as one."""
        result = SimulationResult.of(play.model.spec, play.simulation)
        if result.decision_loss is None:
            return result
        return replace(result, decision_loss=self.measurer.measure(play).figures["decision_loss"])

    def scores_of(self, result: SimulationResult) -> Scores:
        """Returns the metrics of one way of buying."""
        return score(result)

    def score(self, method: str, budget: Budget) -> Scores:
        """Returns a method's scores on the test records, under this budget."""
        if method != methods.ADAPT_LIN:
            return super().score(method, budget)
        spec = replace(self.state.spec, budget=budget)
        gated = partial(self._adapt_lin_buyer.simulate, spec, self.test.start(spec))
        return score(SimulationResult.of(spec, Simulation.of(self.test.sample, gated)))

    @cached_property
    def _adapt_lin_buyer(self) -> GatedBuyer:
        return GatedBuyer(self.state.spec, self.state.planning_sample.unweighted())


class ClassesEvaluator(OutcomeEvaluator[SimulationResult, ClassesFindings]):
    """The evaluator of classifiers."""

    simulator, measurer = ClassesSimulator, ClassesMeasurer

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
        """Returns the conclusion, the method summaries and the calibration, over the test records of all splits."""
        pooled, found = self.compare(plays, results)
        policy, notes = pooled.ways["policy"], list(self.notes())
        if methods.ADAPT_LIN in self.experiment.methods:
            notes.append(
                "adapt_lin keeps each limit only on average: a record that passes its gate buys everything."
            )
        bins = calibration(policy.probabilities, policy.labels, policy.holder_weights)
        return PooledTests(
            ClassesFindings(found.headline, found.summaries, bins), pooled.played, tuple(notes)
        )


EVALUATOR = ClassesEvaluator

"""The evaluation of a model of claim counts: its policy against buying nothing, everything, and one fixed basket.

A basket is a set of products (paid data), and a method is a named way of buying. Every figure comes from the real
claims of test records, and none from the model's own view of what a product is worth.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cate_spark.arrays import Floats, Ints
from cate_spark.errors import ConfigError
from cate_spark.evaluation import methods
from cate_spark.evaluation.evaluator import PooledTests
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.measurer import Measurer
from cate_spark.evaluation.outcomes import MethodResult, OutcomeEvaluator, RivalPlays, SplitSimulator
from cate_spark.evaluation.plays import Play, final_decisions
from cate_spark.evaluation.results import MethodFindings
from cate_spark.model.card import ModelCard
from cate_spark.model.experience import Experience
from cate_spark.model.model import Decisions
from cate_spark.targets.counts.metrics import (
    CountResult,
    CountScores,
    deviance_costs,
    deviances,
    experience_of,
)

_METHODS_OF_CLASSES = (methods.ADAPT_LIN, "cate_i", "ensemble", "borderline")


@dataclass(frozen=True)
class CountsFindings(MethodFindings):
    """The results of an evaluation of counts, with the policy's actual against expected claims."""

    experience: Experience


class CountsMeasurer(Measurer):
    """The measurer of plays against the records' real claims."""

    price_name = "frequency"

    def losses(self, play: Play, final: Decisions) -> dict[str, Floats]:
        """Returns each record's deviance and, with `pricing`, the profit that it loses against buying everything."""
        sample, totals = self.records.sample, self.everything.model.claims
        assert totals
        losses = {"deviance": deviances(sample, final.outputs)}
        if self.costs.pricing:
            full = self.everything.simulation.estimates(lambda _, outputs: deviances(sample, outputs))
            losses["pricing_loss"] = deviance_costs(self.costs, totals, sample) * (losses["deviance"] - full)
        return losses


class CountsSimulator(SplitSimulator[CountResult]):
    """A simulator for one split, whose results are frequencies."""

    def result_of(self, play: Play) -> CountResult:
        """Returns each test record's frequency, bill and losses."""
        assert play.model.claims
        everything = self.measurer.everything.simulation
        result = CountResult.of(play.model.spec, play.model.claims, play.simulation, everything)
        return replace(result, decision=final_decisions(play.final))

    def scores_of(self, result: CountResult) -> CountScores:
        """Returns the metrics of one way of buying."""
        return result.scores


class CountsEvaluator(OutcomeEvaluator[CountResult, CountsFindings]):
    """The evaluator of models of claim counts."""

    simulator, measurer = CountsSimulator, CountsMeasurer

    @classmethod
    def check_experiment(cls, experiment: Experiment) -> None:
        """Raises a ConfigError for a method that needs classes, or for a sweep that needs a scorecard."""
        super().check_experiment(experiment)
        if unfit := [method for method in experiment.methods if method in _METHODS_OF_CLASSES]:
            raise ConfigError(
                f"--methods: {unfit[0]} needs a label of classes, and this one is a count. Leave it out."
            )

    def pool(
        self,
        plays: Sequence[RivalPlays[CountResult]],
        rows: Ints,
        results: Sequence[MethodResult],
        card: ModelCard,
    ) -> PooledTests[CountsFindings]:
        """Returns the conclusion, method summaries and actual against expected, over the test records of all splits."""
        history, (pooled, found) = self.history, self.compare(plays, results)
        experience = experience_of(
            history.spec, pooled.ways, pooled.played.ids, history.cells, rows, card.inputs
        )
        findings = CountsFindings(found.headline, found.summaries, experience)
        return PooledTests(findings, pooled.played, tuple(self.notes()))


EVALUATOR = CountsEvaluator

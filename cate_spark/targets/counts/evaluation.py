"""The evaluation of a model of claim counts: its policy against buying nothing, everything, and one fixed basket.

A basket is a set of products (paid data), and a method is a named way of buying. Every figure comes from the real
claims of test records, and none from the model's own view of what a product is worth.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cate_spark.arrays import Ints
from cate_spark.config.spec import Spec
from cate_spark.errors import ConfigError
from cate_spark.evaluation import methods
from cate_spark.evaluation.evaluator import PooledTests
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.outcomes import MethodResult, OutcomeEvaluator, RivalPlays, SplitSimulator
from cate_spark.evaluation.results import MethodFindings
from cate_spark.model.card import ModelCard
from cate_spark.model.experience import Experience
from cate_spark.targets.counts.metrics import CountResult, CountScores, audited_records, experience_of
from cate_spark.training.simulation import Simulation

_METHODS_OF_CLASSES = (methods.ADAPT_LIN, "cate_i", "ensemble", "borderline")


@dataclass(frozen=True)
class CountsFindings(MethodFindings):
    """The results of an evaluation of counts, with the policy's actual against expected claims."""

    experience: Experience


class CountsSimulator(SplitSimulator[CountResult]):
    """A simulator for one split, whose results are frequencies."""

    def result_of(self, spec: Spec, simulation: Simulation) -> CountResult:
        """Returns each test record's frequency, bill and losses."""
        assert self.state.sample.claims
        return CountResult.of(spec, self.state.sample.claims.totals, simulation, self._everything)

    def scores_of(self, result: CountResult) -> CountScores:
        """Returns the metrics of one way of buying."""
        return result.scores

    @cached_property
    def _everything(self) -> Simulation:
        return self.play_everything()


class CountsEvaluator(OutcomeEvaluator[CountResult, CountsFindings]):
    """The evaluator of models of claim counts."""

    simulator = CountsSimulator

    @staticmethod
    def check_experiment(experiment: Experiment) -> None:
        """Raises a ConfigError for a method that needs classes, or for a sweep that needs a scorecard."""
        OutcomeEvaluator.check_experiment(experiment)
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
        history, (ways, found) = self.history, self.compare(plays, rows, results)
        ids = history.draws[rows]
        experience = experience_of(history.spec, ways, ids, history.cells, rows, card.inputs)
        return PooledTests(
            CountsFindings(found.headline, found.summaries, experience),
            audited_records(history.spec, ways, ids),
            rivals={name: ways[name].treated for name in ("fixed", "nothing")},
            notes=tuple(self.notes()),
        )


EVALUATOR = CountsEvaluator

"""The steps of an evaluation that are the same for both kinds of incumbent: a scorecard, and a rating plan.

Each split trains a policy, which says what data to buy, and certifies it: a statistical test shows that it keeps within
a bound on how far it differs from the incumbent. A method is a named way of buying, and a sweep tests it at several
bounds.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.errors import BudgetError, ConfigError, listing
from cate_spark.evaluation.evaluator import Evaluator, PolicyTest
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.methods import baseline
from cate_spark.evaluation.plays import HeldOutRecords, Play
from cate_spark.evaluation.results import Findings
from cate_spark.evaluation.splits import Split
from cate_spark.evaluation.ways import PlayedRecords, PlayedWays
from cate_spark.training.certifying import check_complete
from cate_spark.training.trainer import TrainingState, trainer_for

_METHODS = ("waterfall", "waterfall_1", "waterfall_2", "waterfall_3", "everything")

Compared = TypeVar("Compared")  # the target's own comparison of each record's result with the incumbent's
Row = TypeVar("Row", bound="BoundResult")


@dataclass(frozen=True)
class BoundResult:
    """The start of a row of results.csv. A target's subclass adds the bound, and then means over the test records."""

    method: str
    split: int
    sweep: str  # "none", the key of the bound, or that key and one decision, as in "max_disagreement.approve"

    @property
    def decision(self) -> str:
        """The decision that alone has a bound, or "" if the bound is on all decisions together."""
        return self.sweep.partition(".")[2]


@dataclass(frozen=True, eq=False)
class IncumbentSplit:
    """One split: what was fitted on its training records, and its test records."""

    state: TrainingState
    test: HeldOutRecords


@dataclass(frozen=True, eq=False)
class IncumbentPlays(Generic[Compared]):
    """The configured policy on one split's test records, beside the incumbent and beside buying everything."""

    compared: Compared
    played: PlayedWays
    notes: tuple[str, ...]  # on what could not be measured


class IncumbentEvaluator(Evaluator[IncumbentSplit, IncumbentPlays[Compared], Findings], ABC):
    """The base of these evaluators. Their one sweep, in `default_sweeps`, has the name of the bound's config key."""

    noun: ClassVar[str]  # such as "a rating plan"

    @abstractmethod
    def swept_specs(self, spec: Spec) -> Iterator[tuple[str, Spec]]:
        """Yields the spec at each bound of the sweep, after the value for the column `sweep`."""

    @abstractmethod
    def compare_with_incumbent(self, play: Play) -> Compared:
        """Returns each record's result beside the incumbent's."""

    @abstractmethod
    def result_row(
        self, row: BoundResult, spec: Spec | None, means: dict[str, float], full: dict[str, float]
    ) -> BoundResult:
        """Returns the whole row, given its `means` and the `full` ones of buying everything, whose `spec` is None."""

    @staticmethod
    def default_methods(spec: Spec) -> tuple[str, ...]:
        """Returns the methods to compare by default: buying in rounds ("waterfall"), and buying everything."""
        return "waterfall", "everything"

    @classmethod
    def check_experiment(cls, experiment: Experiment) -> None:
        """Raises a ConfigError for a method or a sweep that cannot be used with this incumbent."""
        if others := [method for method in experiment.methods if method not in _METHODS]:
            raise ConfigError(
                f"--methods: {listing(others)} cannot keep {cls.noun}. Choose from {listing(_METHODS)}."
            )
        if others := [sweep for sweep in experiment.sweeps if sweep not in cls.default_sweeps]:
            raise ConfigError(
                f"--sweep: with {cls.noun} the bound sets the spend, so sweep {cls.default_sweeps[0]}, "
                f"not {others[0]}."
            )

    @staticmethod
    def check_playable(history: History, encoder: Encoder, gates: Gates) -> None:
        """Raises a DataError if many rows are unreadable or lack the full score, as the rest are no fair sample."""
        Evaluator.check_playable(history, encoder, gates)
        check_complete(history, encoder, *history.sample(encoder), gates)

    def fit_split(self, split: Split) -> tuple[TrainingState, IncumbentSplit]:
        """Returns the state fitted on the split's training records, and that state with the test records."""
        trainer, training = trainer_for(self.history.spec), self.history.where(split.trains)
        state = trainer.fit(training, trainer.fit_encoder(training))
        return state, IncumbentSplit(
            state, self.measurer.records_of(self.history, state.encoder, split.tests)
        )

    def test_policy(self, fitted: IncumbentSplit, is_shown: bool) -> PolicyTest[IncumbentPlays[Compared]]:
        """Returns the configured model, and its results on the test records."""
        spec, share = self.history.spec, self.experiment.explore_share
        planned = trainer_for(spec).plan(fitted.state, spec)
        play = fitted.test.play(planned.model)
        measurer = self.measurer(fitted.test.play_everything(planned.model), spec)
        ways = {"policy": measurer.way(play, bool(share)), "everything": measurer.way(measurer.everything)}
        plays = IncumbentPlays(
            self.compare_with_incumbent(play), measurer.side_by_side(ways, share), measurer.notes
        )
        return PolicyTest(planned, fitted.test.rows, plays)

    def test_method(
        self, fitted: IncumbentSplit, policy: PolicyTest[IncumbentPlays[Compared]], split: int, method: str
    ) -> Iterator[BoundResult]:
        """Yields a method's results on one split: at the configured bound, and at each bound of the sweep."""
        spec, played = self.history.spec, policy.play.played

        def means_of(records: PlayedRecords) -> dict[str, float]:
            figures = records.figures | {"incomplete": ~records.is_final}
            return {name: played.mean(values) for name, values in figures.items()}

        full = means_of(played.ways["everything"].usual)
        if method == "everything":
            yield self.result_row(BoundResult(method, split, "none"), None, full, full)
            return
        (own,) = baseline(method).specs(spec)
        measurer = self.measurer(fitted.test.play_everything(policy.planned.model), spec)
        for sweep, variant in [("none", own), *(self.swept_specs(own) if self.experiment.sweeps else ())]:
            with suppress(BudgetError):  # a bound that the budgets rule out is left out
                planned = policy.planned if variant == spec else trainer_for(spec).plan(fitted.state, variant)
                means = means_of(measurer.measure(fitted.test.play(planned.model)))
                yield self.result_row(BoundResult(method, split, sweep), variant, means, full)


def means_over_splits(rows: Sequence[Row], bound: str) -> tuple[Row, ...]:
    """Returns one row for each method and bound, with the means over the splits. `bound` names the bound's field."""
    found: dict[tuple[str, str, float], dict[int, Row]] = defaultdict(dict)
    for row in rows:
        found[row.decision, row.method, getattr(row, bound)][row.split] = row

    def mean(own: Sequence[Row]) -> Row:
        names = [name for name, value in asdict(own[0]).items() if isinstance(value, float) and name != bound]
        means: dict[str, Any] = {name: float(np.mean([getattr(row, name) for row in own])) for name in names}
        return replace(own[0], **means)

    return tuple(mean(list(found[key].values())) for key in sorted(found))

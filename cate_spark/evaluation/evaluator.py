"""The `Evaluator` interface and its result types. Each target implements it.

A split divides the past records into training and test records. A policy says which paid data to buy for whom, and a
method is another way of choosing that, for comparison. A play is a simulation of what a policy buys and decides for
the test records. A sweep tests a method at a series of budgets. A card holds a model's summary figures.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from cate_spark.arrays import Ints
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.measurer import Measurer
from cate_spark.evaluation.results import Findings, Sweep
from cate_spark.evaluation.splits import Split
from cate_spark.evaluation.ways import PlayedWays
from cate_spark.model.card import ModelCard
from cate_spark.model.target import target_module
from cate_spark.training.diagnosis import check_rejects
from cate_spark.training.trainer import PlannedModel, TrainingState

SplitFit = TypeVar("SplitFit")
Plays = TypeVar("Plays")


@dataclass(frozen=True, eq=False)
class PolicyTest(Generic[Plays]):
    """The configured policy as trained on one split, and its simulation on that split's test records."""

    planned: PlannedModel
    rows: Ints  # each test record's row number in the sample of past records
    play: Plays


@dataclass(frozen=True, eq=False)
class PooledTests(Generic[Findings]):
    """The results over the test records of all splits together."""

    findings: Findings  # the figures that only this target has
    played: PlayedWays  # of "policy", "everything" and any other rival
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Evaluator(ABC, Generic[SplitFit, Plays, Findings]):
    """The steps of an evaluation that depend on the target, in the order in which `evaluation.run` calls them."""

    history: History
    experiment: Experiment

    default_sweeps: ClassVar[tuple[Sweep, ...]]
    measurer: ClassVar[type[Measurer]]  # `compare` uses it too

    @staticmethod
    @abstractmethod
    def default_methods(spec: Spec) -> tuple[str, ...]:
        """Returns the methods that are compared if the user names none."""

    @classmethod
    @abstractmethod
    def check_experiment(cls, experiment: Experiment) -> None:
        """Raises a ConfigError for a method or a sweep that this target does not support. It reads no data."""

    @staticmethod
    def check_playable(history: History, encoder: Encoder, gates: Gates) -> None:
        """Raises a DataError if a stored model with this encoder cannot be measured fairly on the history."""
        check_rejects(history, encoder, gates)

    @abstractmethod
    def fit_split(self, split: Split) -> tuple[TrainingState, SplitFit]:
        """Returns the training state and `fitted` for later steps. Those use threads, so only this may use Spark."""

    @abstractmethod
    def test_policy(self, fitted: SplitFit, is_shown: bool) -> PolicyTest[Plays]:
        """Returns the policy and its simulation on the test records. `is_shown` means that the report describes it."""

    @abstractmethod
    def test_method(
        self, fitted: SplitFit, policy: PolicyTest[Plays], split: int, method: str
    ) -> Iterable[Any]:
        """Returns a method's rows of results.csv for one split, at the configured budget and along each sweep."""

    @abstractmethod
    def pool(
        self, plays: Sequence[Plays], rows: Ints, results: Sequence[Any], card: ModelCard
    ) -> PooledTests[Findings]:
        """Returns all splits' joint results. `rows` joins each `PolicyTest.rows`. `card` is from the first split."""


def evaluator_for(spec: Spec) -> type[Evaluator[Any, Any, Any]]:
    return target_module(spec, "evaluation").EVALUATOR

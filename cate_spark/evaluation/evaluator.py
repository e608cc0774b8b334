"""The steps of an evaluation that each target (what a model predicts) does in its own way.

A split divides the history into training and test records. To play a policy is to simulate what it would buy and decide
for the test records, and a `Play` is the target's own record of that. A sweep varies one limit of the budget.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from cate_spark.arrays import Ints
from cate_spark.config.spec import Spec
from cate_spark.data.history import History
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.results import Findings, Sweep
from cate_spark.evaluation.splits import Split
from cate_spark.model.card import ModelCard
from cate_spark.model.target import target_module
from cate_spark.training.audit import AuditedRecords, TreatedRecords
from cate_spark.training.trainer import PlannedModel, TrainingState

SplitFit = TypeVar("SplitFit")
Play = TypeVar("Play")


@dataclass(frozen=True, eq=False)
class PolicyTest(Generic[Play]):
    """The configured policy of one split, and what it did to that split's test records."""

    planned: PlannedModel
    rows: Ints  # where each test record is in the history's sample
    play: Play


@dataclass(frozen=True, eq=False)
class PooledTests(Generic[Findings]):
    """What the test records of all splits show together."""

    findings: Findings
    audited: AuditedRecords
    rivals: Mapping[str, TreatedRecords]  # the business case's other ways of buying, by name
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Evaluator(ABC, Generic[SplitFit, Play, Findings]):
    """A target's steps of one evaluation, in the order in which `evaluation.run` takes them."""

    history: History
    experiment: Experiment

    default_sweeps: ClassVar[tuple[Sweep, ...]]

    @staticmethod
    @abstractmethod
    def default_methods(spec: Spec) -> tuple[str, ...]:
        """Returns the methods that are compared if the user names none."""

    @staticmethod
    @abstractmethod
    def check_experiment(experiment: Experiment) -> None:
        """Raises a ConfigError for a method or a sweep that this target does not have. It needs no history."""

    @abstractmethod
    def fit_split(self, split: Split) -> tuple[TrainingState, SplitFit]:
        """Fits on a split's training records. Only this step may use Spark, as the later ones run on threads."""

    @abstractmethod
    def test_policy(self, fitted: SplitFit, is_shown: bool) -> PolicyTest[Play]:
        """Plans the configured policy, and plays it on the test records. A model that `is_shown` also gets a card."""

    @abstractmethod
    def test_method(
        self, fitted: SplitFit, policy: PolicyTest[Play], split: int, method: str
    ) -> Iterable[Any]:
        """Returns a method's rows of results.csv for one split, at the configured limits and along each sweep."""

    @abstractmethod
    def pool(
        self, plays: Sequence[Play], rows: Ints, results: Sequence[Any], card: ModelCard
    ) -> PooledTests[Findings]:
        """Returns the figures of all splits together. `rows` locates their test records, and `card` is the first's."""


def evaluator_for(spec: Spec) -> type[Evaluator[Any, Any, Any]]:
    """Returns the evaluator class of the config's target."""
    return target_module(spec, "evaluation").EVALUATOR

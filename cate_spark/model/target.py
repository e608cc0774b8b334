"""The base class of targets, and the lookup of a config's target: classes, counts, a scorecard or a rating plan.

A target is what a model predicts. Its package has five modules, each with one class, whose base says what it must do:

    scoring.py     TARGET      a `Target`, defined here
    online.py      SCORER      an `online.scorer.RecordScorer`
    training.py    TRAINER     a `training.trainer.Trainer`
    evaluation.py  EVALUATOR   an `evaluation.evaluator.Evaluator`
    report.py      PRESENTER   a `report.presenter.Presenter`

Each is imported only when needed, so that scoring workers load no training code. A product is a set of priced columns,
and a record holds it once its purchase has arrived. A no-hit is a purchase that returned no data.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.column import FREE, Column
from cate_spark.data.encoder import Cells, EncodedBatch
from cate_spark.data.sample import Sample
from cate_spark.model.certificate_check import CertificateCheck
from cate_spark.model.model import Decisions, Model
from cate_spark.model.scorers import Classifier
from cate_spark.policy.objectives import Objective
from cate_spark.policy.policy import STOP
from cate_spark.policy.record_state import RecordState
from cate_spark.policy.routing import Route, wanted_places

# A config's target is the first of these that applies to it.
TARGETS = {
    "counts": "cate_spark.targets.counts",
    "rating_plan": "cate_spark.targets.rating_plan",
    "scorecard": "cate_spark.targets.scorecard",
    "classes": "cate_spark.targets.classes",
}


@dataclass(frozen=True, eq=False)
class Conclusion:
    """A target's results for records that have followed the purchase policy (a tree) as far as their data allows."""

    outputs: Floats  # [record, output]
    decided_by: Ints  # [record]: a code for the decision's basis if no more data arrives, or UNDECIDED
    places: Ints  # [product, record]: the product's rank among those that the record still wants, or 0


@dataclass(frozen=True)
class ScorePart:
    """What one variable added to a record's score."""

    variable: str
    value: object  # the record's cell
    amount: float | None  # None if the record does not have the variable's product
    note: str
    level: str | None = None  # with a rating plan, the level at which it was rated
    # With a points table and `reasons`, how far these points are below those of applicants who only just passed.
    shortfall: float | None = None


@dataclass(frozen=True)
class ScoreParts:
    """A record's score, split by variable, with the headings under which the amounts and the notes are shown."""

    amount_heading: str
    note_heading: str
    parts: list[ScorePart]


class OutputCache:
    """A cache of a model's outputs for a batch. A record is scored again only if its set of products changes."""

    def __init__(self, model: Model, batch: EncodedBatch, readable: Flags, always_shown: Flags) -> None:
        """Flags are [product, record]. Only `readable` products are used, and `of` always adds those `always_shown`."""
        self._model, self._batch, self._always_shown = model, batch, always_shown
        self.readable = readable & batch.held  # a simulation may buy what the history lacks
        self.as_planned = np.zeros(len(batch), bool)
        self._latest = np.empty((len(batch), len(model.classifier.offset)))
        self._latest_from, self._is_scored = np.zeros_like(batch.held), np.zeros(len(batch), bool)

    def of(self, records: Ints, products: Flags) -> Floats:
        """Returns these records' [record, output] scores, computed from the [product, record] flags in `products`."""
        shown = (products | self._always_shown.take(records, axis=1)) & self.readable.take(records, axis=1)
        stale = ~self._is_scored[records] | (shown != self._latest_from.take(records, axis=1)).any(axis=0)
        self._score_into_cache(self._model.classifier, records[stale], shown.compress(stale, axis=1))
        return self._latest[records]

    def use_plan_classifier(self, classifier: Classifier, as_planned: Flags, held: Flags) -> None:
        """Rescores records that bought exactly what the policy planned, with a classifier fitted to such records."""
        self.as_planned, records = as_planned, np.flatnonzero(as_planned)
        self._score_into_cache(classifier, records, (held & self.readable).take(records, axis=1))

    def _score_into_cache(self, classifier: Classifier, records: Ints, shown: Flags) -> None:
        if len(records):
            batch = self._batch if len(records) == len(self._batch) else self._batch.take(records)
            self._latest[records], self._is_scored[records] = classifier.logits(batch, shown), True
            self._latest_from[:, records] = shown


@dataclass(frozen=True)
class Target(ABC):
    """The scoring part of a target: it gives records their final outputs, output columns and summary figures."""

    spec: Spec

    stored_types: ClassVar[Mapping[str, type]] = {}  # its dataclasses in a saved model, by stored name
    has_probabilities: ClassVar[bool]
    takes_pricing: ClassVar[bool] = (
        False  # whether its loss is a wrong price, which `pricing` turns into money
    )
    unfamiliar_no_hit_notice: ClassVar[str]  # tells users how no-hits that were rare in training are treated

    @staticmethod
    @abstractmethod
    def applies_to(spec: Spec) -> bool:
        """Returns whether the config asks for this target."""

    @abstractmethod
    def check_spec(self) -> None:
        """Raises a ConfigError if the config has a key that this target cannot honour, or lacks one that it needs."""

    @property
    @abstractmethod
    def objective(self) -> Objective:
        """The objective that is used to optimise the purchase policy and to turn a record's outputs into a decision."""

    def planning_objective(self, sample: Sample) -> Objective:
        """Returns the objective with its losses in their true unit, which may depend on the training sample."""
        return self.objective

    @abstractmethod
    def scores(self, outputs: Floats) -> Floats:
        """Returns each record's score on the scale that the config's cut-offs use."""

    @abstractmethod
    def output_cache(self, model: Model, batch: EncodedBatch, held: Flags) -> OutputCache:
        """Returns an empty cache of the model's outputs for records that hold these products."""

    def routing_state(self, state: RecordState) -> RecordState:
        """Returns the records' state as the policy's tree is to see it."""
        return state

    @abstractmethod
    def conclude(
        self, model: Model, batch: EncodedBatch, state: RecordState, taken: Route, outputs: OutputCache
    ) -> Conclusion:
        """Returns the records' final outputs and what they still want. `taken` is their path through the policy."""

    @abstractmethod
    def prediction_columns(self, model: Model, decisions: Decisions) -> dict[str, pa.Array]:
        """Returns the target's own columns of the `predictions` table."""

    @abstractmethod
    def count_predictions(self, model: Model, decisions: Decisions) -> Counter[Any]:
        """Returns sums over a batch. A scoring run adds these up across batches, for `summarise_predictions`."""

    @abstractmethod
    def summarise_predictions(self, model: Model, sums: Counter[Any], records: int) -> dict[str, Any]:
        """Returns the target's own entries of the manifest, which is a scoring run's summary file."""

    def class_probabilities(self, decisions: Decisions) -> pa.Array:
        """Returns each record's list of class probabilities, or nulls if the target has no probabilities."""
        return pa.nulls(len(decisions.status), pa.list_(pa.float64()))

    def no_hit_contribution(self, model: Model, product: int, of_columns: Floats) -> Floats | float:
        """Returns how far a no-hit moved the score, given the contributions of its columns as [record, column]."""
        return of_columns.sum(axis=1)

    def score_parts(self, model: Model, cells: Cells) -> ScoreParts | None:
        """Returns each variable's effect on the score of the one record in `cells`, or None if the model cannot say."""
        if model.classifier.reference is None:
            return None
        batch, _ = model.encoder.encode(cells)
        shown = batch.held & self.output_cache(model, batch, batch.held).readable
        effects, is_shown = model.classifier.contributions(batch, shown)[0], batch.visible(shown)[:, 0]
        parts = [
            ScorePart(
                column.name, cells[column.name][0].as_py(), float(effect), source_of(self.spec, batch, column)
            )
            for column, effect, visible in zip(batch.columns, effects, is_shown, strict=True)
            if visible
        ]
        return ScoreParts(
            "Effect on the log score", "Source", sorted(parts, key=lambda part: -abs(part.amount or 0))
        )

    def compare_explored(
        self, model: Model, decisions: Decisions, is_new: Flags
    ) -> tuple[Ints, Counter[Any]]:
        """Checks the policy on the `is_new` records, which were chosen at random to buy every product.

        Returns the indices of those that could be compared with the incumbent, and sums for `check_certificate`.
        """
        return np.empty(0, np.intp), Counter()

    def check_certificate(
        self, check: CertificateCheck, records: int, sums: Counter[Any]
    ) -> CertificateCheck:
        """Returns the state of the certificate's test after a night that compared this many explored records."""
        return check


class LearntTarget(Target):
    """A target that is learnt from outcomes, and so gives each record a prediction from whatever data it holds."""

    unfamiliar_no_hit_notice = (
        "They are scored as not bought. Train on history with no-hits to learn what they mean."
    )

    def output_cache(self, model: Model, batch: EncodedBatch, held: Flags) -> OutputCache:
        """Returns a cache of the model's outputs. No-hits that were too rare to learn from are scored as not bought."""
        return OutputCache(model, batch, ~model.unfamiliar_no_hits(batch), np.zeros_like(held))

    def conclude(
        self, model: Model, batch: EncodedBatch, state: RecordState, taken: Route, outputs: OutputCache
    ) -> Conclusion:
        """Returns each record's outputs, given all the data that it has, and the products still to be bought for it."""
        if model.plan_classifier:  # a second classifier, for records that hold exactly what was planned
            as_planned = (taken.halted_at == STOP) & (taken.path == state.held).all(axis=0)
            as_planned &= ~taken.passed_over.any(axis=0)
            outputs.use_plan_classifier(model.plan_classifier, as_planned, state.held)
        final = outputs.of(np.arange(len(batch)), state.held)
        return Conclusion(final, np.zeros(len(batch), np.int8), wanted_places(model.policy.flat, taken))


def source_of(spec: Spec, batch: EncodedBatch, column: Column) -> str:
    """Returns where the first record's cell of this column came from, as a phrase."""
    if column.product == FREE:
        return "the record"
    name = spec.products[column.product].name
    if not batch.held[column.product, 0]:
        return f"{name}, not held"
    return f"{name}, which had no data" if batch.without_data[column.product, 0] else name


@cache
def target_classes() -> dict[str, type[Target]]:
    """Returns the scoring class of every target, by the target's name."""
    return {name: import_module(f"{package}.scoring").TARGET for name, package in TARGETS.items()}


def target_name(spec: Spec) -> str:
    return next(name for name, target in target_classes().items() if target.applies_to(spec))


def target_module(spec: Spec, module: str) -> ModuleType:
    """Returns one of the five modules of the config's target."""
    return import_module(f"{TARGETS[target_name(spec)]}.{module}")


def target_for(spec: Spec) -> Target:
    return target_classes()[target_name(spec)](spec)


def objective_for(spec: Spec) -> Objective:
    return target_for(spec).objective

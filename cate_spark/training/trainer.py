"""The Trainer interface, whose steps each kind of target implements, and the values that pass between the steps.

A target is what a model predicts: the classes of a label, a count, or the decisions of the user's own scorecard. The
history is the table of past records. To plan is to choose a policy, which says which products (paid data) to buy for
whom. A card holds the figures that a stored model version reports about itself.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.sample import Sample
from cate_spark.model.card import (
    Audit,
    CalibrationBin,
    Certificate,
    ClusterProfile,
    Input,
    ModelBundle,
    ModelCard,
    Quality,
    Reference,
    ReplanCache,
    Rows,
)
from cate_spark.model.experience import Experience
from cate_spark.model.model import Model
from cate_spark.model.target import target_module


@dataclass(frozen=True, eq=False)
class TrainingState:
    """The results of training that do not depend on prices. Policies for any prices can be planned from one state."""

    history: History
    encoder: Encoder
    sample: Sample
    rows: Rows
    notes: tuple[str, ...]

    @property
    def spec(self) -> Spec:
        return self.history.spec


@dataclass(frozen=True, eq=False)
class PlannedModel:
    """A model with its chosen policy, and the by-products of planning that go on its card."""

    model: Model
    findings: tuple[dict[str, Any], ...] = ({}, {})  # from feature selection: per cluster, then overall
    reference: Reference | None = None  # the reference group for reason codes
    is_exact: bool = False  # whether skipping purchases provably changes no decision, so no test was needed
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # notes that the terminal shows too


@dataclass(frozen=True, eq=False)
class Measurements:
    """How a model does on records that its predictor was not fitted to."""

    sample: Sample
    bought_on: Ints  # [product, record]: the nightly round (1, 2, ...) in which it is bought; 0 for never
    clusters: tuple[ClusterProfile, ...]
    quality: dict[str, Quality]  # by what is bought: "nothing", "policy" or "everything"
    inputs: tuple[Input, ...]
    audits: tuple[Audit, ...]
    warnings: tuple[str, ...]
    calibration: tuple[CalibrationBin, ...] = ()
    certificate: Certificate | None = None  # a tested bound on how often decisions differ from the scorecard
    experience: Experience | None = None  # actual against expected claims


State = TypeVar("State", bound=TrainingState)


class Trainer(ABC, Generic[State]):
    """A target's steps of training, in the order in which `training.pipeline` takes them."""

    def fit_encoder(self, history: History) -> Encoder:
        """Returns the encoder that turns the history's cells into numbers and bins."""
        return Encoder.fit(history.spec, history.cells)

    @abstractmethod
    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        """Returns the history's caveats as sentences, or raises DataError if a model trained on it would mislead."""

    @abstractmethod
    def fit(self, history: History, encoder: Encoder, stored: ModelBundle | None = None) -> State:
        """Fits everything that does not depend on prices, reusing a `stored` version's fit if that is still valid."""

    @abstractmethod
    def plan(self, state: State, spec: Spec) -> PlannedModel:
        """Returns a model with the best policy that can be accepted under this spec's prices and budgets."""

    @abstractmethod
    def measure(self, state: State, planned: PlannedModel) -> Measurements:
        """Returns the figures for the model's card."""

    @abstractmethod
    def replan_cache(self, state: State, spec: Spec) -> ReplanCache:
        """Returns the fitted results that a version stores, so that a later `fit` at new prices can reuse them."""

    def worse_predictions(self, new: ModelBundle, live: ModelBundle, history: History | None) -> str | None:
        """Returns a sentence if the new version predicts too poorly to replace the live one, or else None."""
        return None

    def gains_enough(self, new: ModelBundle, live: ModelBundle) -> bool:
        """Returns whether the new version's results may justify spending more on data than the live version does."""
        return False

    def informative_records(self, card: ModelCard) -> int:
        """Returns how many sampled records gave evidence of what is worth buying."""
        return card.rows.sampled


def trainer_for(spec: Spec) -> Trainer[Any]:
    """Returns the trainer of the config's target."""
    return target_module(spec, "training").TRAINER()


def digest_of(*arrays: np.ndarray) -> str:
    """Returns the SHA-256 of the arrays' bytes, used to tell whether a stored version saw the same records."""
    return digest_of_all(arrays)


def digest_of_all(arrays: Iterable[np.ndarray]) -> str:
    """Returns what `digest_of` does, holding only one of the arrays at a time."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()

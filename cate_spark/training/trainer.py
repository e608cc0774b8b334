"""The steps of training that each target does in its own way, and the values that pass between them.

A target is what a model predicts: the classes of a label, or the decisions of the user's own scorecard. A policy says
which products (paid data) to buy for whom, and a card holds the figures that a stored version reports about itself.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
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
from cate_spark.model.model import Model
from cate_spark.model.target import target_module


@dataclass(frozen=True, eq=False)
class TrainingState:
    """All that is learnt of a history before prices come into it. Any number of plans can share one state."""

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
    """A model whose policy has been accepted, with what its planning has to tell the card."""

    model: Model
    findings: tuple[dict[str, Any], ...] = ({}, {})  # the selector's, for each cluster and then for all
    reference: Reference | None = None  # the applicants that reasons compare a record with
    is_exact: bool = False  # whether the policy cannot change any decision, and so needed no test
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # notes that the terminal shows too


@dataclass(frozen=True, eq=False)
class Measurements:
    """How a model does on records that its predictor was not fitted to."""

    sample: Sample
    bought_on: Ints  # [product, record]: the night on which the policy buys it, counted from 1, or 0
    clusters: tuple[ClusterProfile, ...]
    quality: dict[str, Quality]  # of buying "nothing", by the "policy", and "everything"
    inputs: tuple[Input, ...]
    audits: tuple[Audit, ...]
    warnings: tuple[str, ...]
    calibration: tuple[CalibrationBin, ...] = ()
    certificate: Certificate | None = None


State = TypeVar("State", bound=TrainingState)


class Trainer(ABC, Generic[State]):
    """A target's steps of training, in the order in which `training.pipeline` takes them."""

    def fit_encoder(self, history: History) -> Encoder:
        """Returns the encoder that turns the history's cells into numbers and bins."""
        return Encoder.fit(history.spec, history.cells)

    @abstractmethod
    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        """Refuses a history that would mislead, and otherwise returns its limits, as sentences."""

    @abstractmethod
    def fit(self, history: History, encoder: Encoder, stored: ModelBundle | None = None) -> State:
        """Learns all that does not depend on prices, and reuses whatever still holds of a `stored` version's work."""

    @abstractmethod
    def plan(self, state: State, spec: Spec) -> PlannedModel:
        """Returns a model with the best policy that can be accepted under this spec's prices and limits."""

    @abstractmethod
    def measure(self, state: State, planned: PlannedModel) -> Measurements:
        """Returns the figures for the model's card."""

    @abstractmethod
    def replan_cache(self, state: State, spec: Spec) -> ReplanCache:
        """Returns the work that a version stores, so that `fit` can reuse it."""

    def worse_predictions(self, new: ModelBundle, live: ModelBundle, history: History | None) -> str | None:
        """Returns the reason, if a new version predicts too poorly to replace the live one."""
        return None

    def gains_enough(self, new: ModelBundle, live: ModelBundle) -> bool:
        """Returns whether a new version's results may be worth a higher bill than the live one's."""
        return False

    def informative_records(self, card: ModelCard) -> int:
        """Returns how many sampled records gave evidence of what is worth buying."""
        return card.rows.sampled


def trainer_for(spec: Spec) -> Trainer[Any]:
    """Returns the trainer of the config's target."""
    return target_module(spec, "training").TRAINER()


def digest_of(*arrays: np.ndarray) -> str:
    """Returns the SHA-256 of the arrays' bytes, by which a stored version recognises the records behind it."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()

"""The base class of a target's scorer of single records, and its subclass for targets that are learnt from outcomes.

They do for one record what `Target` and `LearntTarget` do for a batch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cate_spark.arrays import Flags
from cate_spark.data.column import NOT_BOUGHT
from cate_spark.data.encoder import Encoder
from cate_spark.model.model import Model
from cate_spark.model.scorers import Classifier
from cate_spark.model.trees.forest import Forest
from cate_spark.model.trees.leaf_table import LeafTable
from cate_spark.online.purchases import Places, PurchaseState, RecordRoute, as_products
from cate_spark.online.record import Products, Record, is_visible

_CACHED_BASKETS = 1024


class RecordConclusion(NamedTuple):
    """A target's result for a record that has followed the policy as far as its data allows. See `Conclusion`."""

    outputs: Sequence[float]
    decision: int  # the band or, without `bands`, the class
    decided_by: int
    places: Places
    shown: Products  # those whose data gave the outputs
    as_planned: bool = False


class RecordScorer(ABC):
    """A target's scoring of one record at a time. It is shared by threads, so it keeps nothing of any record."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.cutoffs = model.spec.bands.cutoffs if model.spec.bands else ()
        self.unfamiliar = as_products(
            model.no_hit_rates == 0
        )  # the products whose no-hits training hardly saw

    def check(self, record: Record) -> None:  # noqa: B027
        """Raises UnreadableRecordError if the record has a value that this target cannot score."""

    def routing_state(self, state: PurchaseState) -> PurchaseState:
        """Returns the record's state as the policy's tree is to see it."""
        return state

    @abstractmethod
    def routing_score(self, record: Record, held: Products, path: Products) -> float:
        """Returns the score on which the policy's tree splits, after the products in `path`."""

    @abstractmethod
    def conclude(
        self, record: Record, held: Products, state: PurchaseState, taken: RecordRoute
    ) -> RecordConclusion:
        """Returns the record's final outputs, and what it still wants."""

    @abstractmethod
    def columns(self, conclusion: RecordConclusion, is_by_model: bool) -> dict[str, Any]:
        """Returns the target's own columns of `predictions`. `is_by_model` says that the conclusion is final."""

    def contributions(self, record: Record, conclusion: RecordConclusion) -> Sequence[float]:
        """Returns each column's effect on the score, for a target that gives reasons."""
        raise NotImplementedError


class LearntRecordScorer(RecordScorer):
    """The scorer of a target that gives each record a prediction from whatever data it holds."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        classifiers = filter(None, [model.classifier, model.plan_classifier])
        self._classifiers = [RecordClassifier(each, model.encoder) for each in classifiers]

    @abstractmethod
    def decision(self, outputs: Sequence[float]) -> int:
        """Returns the record's band or, without `bands`, its class."""

    def routing_score(self, record: Record, held: Products, path: Products) -> float:
        return self._classifiers[0].logits(record, self._readable(record, path))[0]

    def conclude(
        self, record: Record, held: Products, state: PurchaseState, taken: RecordRoute
    ) -> RecordConclusion:
        as_planned = (
            len(self._classifiers) > 1 and taken.path == held and not (taken.halted_at or taken.passed_over)
        )
        shown = self._readable(record, held)
        outputs = self._classifiers[as_planned].logits(record, shown)
        return RecordConclusion(outputs, self.decision(outputs), 0, taken.wanted_places(), shown, as_planned)

    def contributions(self, record: Record, conclusion: RecordConclusion) -> Sequence[float]:
        return self._classifiers[conclusion.as_planned].contributions(record, conclusion.shown)

    def _readable(self, record: Record, products: Products) -> Products:
        return (products & record.held) - (record.without_data & self.unfamiliar)


class RecordClassifier:
    """A `Classifier` for one record. Trees have a kernel for that, and other scorers are given a batch of one."""

    def __init__(self, classifier: Classifier, encoder: Encoder) -> None:
        self._classifier, self._encoder, self._offset = classifier, encoder, classifier.offset.tolist()
        self._calibrations = lru_cache(_CACHED_BASKETS)(self._calibration)
        self._trees = self._explainer = None
        if isinstance(forest := classifier.scorer, Forest) and classifier.fill is None:
            self._trees, self._used = LeafTable([forest], encoder.columns), forest.used_columns.tolist()
            if encoder.spec.reasons and self._used and classifier.reference is not None:
                self._explainer = forest.explainer(classifier.reference)

    def logits(self, record: Record, shown: Products) -> list[float]:
        """Returns the corrected logits, from the free columns and the `shown` products."""
        logits: list[float] | None = record.outputs.get((self, shown))
        if logits is None:
            logits = record.outputs[self, shown] = self._new_logits(record, shown)
        return logits

    def contributions(self, record: Record, shown: Products) -> Sequence[float]:
        """Returns each column's effect on the first output."""
        if not (self._trees and self._explainer):
            return list(self._classifier.contributions(record.as_batch(self._encoder), self._flags(shown))[0])
        columns, effects = self._encoder.columns, [0.0] * len(record.codes)
        codes = [
            record.codes[index] if is_visible(columns[index], shown) else NOT_BOUGHT for index in self._used
        ]
        of_used = self._explainer.of_one(codes, self._trees.leaves(record.codes, shown))
        for index, effect in zip(self._used, of_used.tolist(), strict=True):
            effects[index] = effect
        return effects

    def _new_logits(self, record: Record, shown: Products) -> list[float]:
        if not self._trees:
            return list(
                map(float, self._classifier.logits(record.as_batch(self._encoder), self._flags(shown))[0])
            )
        slope, intercepts = self._calibrations(shown)
        terms = zip(self._trees.logits(record.codes, shown), self._offset, intercepts, strict=True)
        return [slope * (logit + offset) + intercept for logit, offset, intercept in terms]

    def _calibration(self, shown: Products) -> tuple[float, list[float]]:
        """Returns the slope and the intercepts that calibrate this basket's logits."""
        if not (calibration := self._classifier.calibration):
            return 1.0, [0.0] * len(self._offset)
        [basket] = calibration.nearest(self._flags(shown))
        return float(calibration.slopes[basket, 0]), calibration.intercepts[basket].tolist()

    def _flags(self, shown: Products) -> Flags:
        return np.array([[product in shown] for product in range(len(self._encoder.spec.products))])

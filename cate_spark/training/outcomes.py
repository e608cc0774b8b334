"""The steps of training that are the same for every model that learns from outcomes, be they classes or counts.

A basket is a set of products (paid data), and a policy says which baskets are bought for whom. The history is the table
of past records. A play is a simulation of what one way of buying does, on records that their predictor has not seen.
"""

from __future__ import annotations

import logging
from abc import ABC
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.names import name_key
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.column import FREE
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.data.prices import charges
from cate_spark.data.sample import Sample, class_quotas
from cate_spark.errors import ConfigError
from cate_spark.model.card import ClusterProfile, ModelBundle, ModelCard, Quality, ReplanCache
from cate_spark.model.model import Model
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.selection.counting import POOLED
from cate_spark.training.audit import AuditedRecords
from cate_spark.training.clusters import ClusteredState, OutdatedFitError, fit_clusters, restore_clusters
from cate_spark.training.diagnosis import check_history, untested_purchases
from cate_spark.training.explanations import SwapEffect, measure_inputs, trait_of, with_reference
from cate_spark.training.planning import PolicyPlanner, simulate_out_of_fold
from cate_spark.training.simulation import Simulation
from cate_spark.training.trainer import Measurements, PlannedModel, Trainer

log = logging.getLogger(__name__)


class OutcomeTrainer(Trainer[ClusteredState], ABC):
    """The trainer of one predictor that scores with any subset of products, and of the purchase policy."""

    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        """Raises if the history cannot be trained on, and otherwise returns caveats about it, as sentences."""
        if unordered := [name for name in history.spec.monotone if name in encoder.categories]:
            raise ConfigError(
                f"monotone: {unordered[0]!r} holds categories, which have no order. Leave it out, or write it as "
                "numbers."
            )
        return check_history(history, encoder, gates)

    def fit(self, history: History, encoder: Encoder, stored: ModelBundle | None = None) -> ClusteredState:
        """Returns the fitted clusters and classifier, reusing a `stored` version's if they are still valid."""
        if stored:
            try:
                return restore_clusters(history, stored)
            except OutdatedFitError as change:
                log.warning("%s since version %s, so this is a full training.", change, stored.card.version)
        return fit_clusters(history, encoder, with_classifier=True)

    def plan(self, state: ClusteredState, spec: Spec) -> PlannedModel:
        """Returns a model with the best policy for the spec's budget, and any reference group for reason codes."""
        planned = PolicyPlanner(state).plan(spec)
        model, reference = with_reference(planned.model, state.sample)
        return replace(planned, model=model, reference=reference)

    def replan_cache(self, state: ClusteredState, spec: Spec) -> ReplanCache:
        """Returns the fitted work to store with a version, so that a later `fit` can reuse it."""
        return state.replan_cache()


class OutOfFoldPlays:
    """The plays on the training sample of buying "nothing", of a model's "policy", and of buying "everything"."""

    def __init__(self, state: ClusteredState, model: Model) -> None:
        self._state, self._model, self._out_of_fold = state, model, state.out_of_fold()
        self._nights = nights = cache(
            lambda records: simulate_out_of_fold(model, self._predictions_on(records))
        )
        self.ways = {
            "nothing": self._holding(()),
            "policy": Simulation.of(
                state.sample, lambda records: (nights(records)[0] > 0, nights(records)[1])
            ),
            "everything": self._holding(range(len(model.prices))),
        }

    def mean_bill(self, way: str) -> float:
        """Returns what one way of buying spends on a record, in millionths."""
        sample, prices = self._state.sample, self._model.prices
        bills = self.ways[way].estimates(lambda bought, _: charges(prices, sample.batch, bought))
        return float(np.average(bills, weights=sample.weights)) if np.ptp(bills) else bills[0]

    def measurements(self, quality: dict[str, Quality], audited: AuditedRecords) -> Measurements:
        """Returns these figures, with those that need no knowledge of the outcome's kind: clusters, inputs and more."""
        state, classifier = self._state, self._model.classifier

        def effects_on(batch: EncodedBatch) -> SwapEffect:
            before = classifier.logits(batch, batch.held)
            return lambda column, donors: (
                classifier.logits(batch.with_column_of(column, donors), batch.held) - before
            )

        bought_on = self._nights(self._out_of_fold.sample)[0]
        return Measurements(
            sample=self._out_of_fold.sample,
            bought_on=bought_on,
            clusters=tuple(_profile(state, cluster) for cluster in range(len(state.clustering))),
            quality=quality,
            inputs=measure_inputs(state.sample.batch, effects_on),
            audits=audited.audits(state.history.audited(state.sample_rows)),
            warnings=tuple(untested_purchases(self._model.spec, state.sample, bought_on)),
        )

    def _holding(self, basket: Collection[int]) -> Simulation:
        # The cached predictions are rounded, and would seem to differ from a policy that buys the same.
        held = self._out_of_fold.holding(basket)
        return Simulation.of(
            self._state.sample, lambda records: (held, self._predictions_on(records).logits(held))
        )

    def _predictions_on(self, records: Sample) -> OutOfFoldPredictions:
        if records is self._out_of_fold.sample:
            return self._out_of_fold
        return replace(self._out_of_fold, sample=records, tables={})


def sampled_class_sizes(card: ModelCard) -> Ints:
    return class_quotas(np.array(card.rows.by_class), card.rows.sampled)


def has_same_task(new: ModelBundle, live: ModelBundle) -> bool:
    """Returns whether the new version predicts the same outcome, and may read every column that the live one may."""

    def inputs(spec: Spec) -> set[str]:
        return set(map(name_key, (*spec.observed, *spec.priced_columns)))

    ours, theirs = new.model, live.model
    return (
        name_key(ours.spec.learnt_label or "") == name_key(theirs.spec.learnt_label or "")
        and ours.spec.has_counts == theirs.spec.has_counts
        and ours.spec.positive == theirs.spec.positive
        and len(ours.classes) == len(theirs.classes)
        and inputs(ours.spec) >= inputs(theirs.spec)
    )


def _profile(state: ClusteredState, cluster: int) -> ClusterProfile:
    """Returns a cluster's size in each class, and how it stands out in each column that costs nothing."""
    members, batch = state.members[cluster], state.sample.batch
    traits = [
        trait_of(column, values[members], values)
        for column, values in zip(batch.columns, batch.values, strict=True)
        if column.product == FREE
    ]
    traits.sort(key=lambda trait: -trait.distinction)
    # Counts of the sample are scaled to the history's rows.
    scale = sum(state.rows.by_class) / state.counts[POOLED].class_sizes.sum()
    counts, claims, frequency = state.counts[cluster], state.sample.claims, None
    if claims and len(members):
        weights = state.sample.weights[members]
        frequency = float(weights @ claims.counts[members] / (weights @ claims.time[members]))
    return ClusterProfile(tuple(map(round, counts.class_sizes * scale)), tuple(traits), frequency)

"""The training of a model that predicts classes, and the out-of-fold figures on its card.

A basket is a set of products (paid data), and a policy says which baskets are bought for whom.
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.charges import charges
from cate_spark.data.column import FREE
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.data.label import Classes
from cate_spark.data.sample import Sample
from cate_spark.errors import ConfigError
from cate_spark.model.card import ClusterProfile, ModelBundle, ModelCard, Quality, ReplanCache
from cate_spark.model.model import Model
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.selection import selector_named
from cate_spark.selection.counting import POOLED
from cate_spark.targets.classes.metrics import SimulationResult, calibration
from cate_spark.targets.classes.promotion import may_repay_higher_bill, sampled_class_sizes, worse_ranking
from cate_spark.training.audit import AuditedRecords
from cate_spark.training.card import discrimination
from cate_spark.training.clusters import ClusteredState, OutdatedFitError, fit_clusters, restore_clusters
from cate_spark.training.diagnosis import check_history, untested_purchases
from cate_spark.training.explanations import SwapEffect, measure_inputs, with_reference
from cate_spark.training.planning import PolicyPlanner, simulate_out_of_fold
from cate_spark.training.simulation import Simulation, standard_error
from cate_spark.training.trainer import Measurements, PlannedModel, Trainer
from cate_spark.training.traits import trait_of

log = logging.getLogger(__name__)


class ClassesTrainer(Trainer[ClusteredState]):
    """Fits a classifier for any basket, and spends the budget where it helps that classifier most."""

    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        check_classes(history.spec, history.classes)
        if unordered := [name for name in history.spec.monotone if name in encoder.categories]:
            raise ConfigError(
                f"monotone: {unordered[0]!r} holds categories, which have no order. Leave it out, or write it as "
                "numbers."
            )
        return check_history(history, encoder, gates)

    def fit(self, history: History, encoder: Encoder, stored: ModelBundle | None = None) -> ClusteredState:
        if stored:
            try:
                return restore_clusters(history, stored)
            except OutdatedFitError as change:
                log.warning("%s since version %s, so this is a full training.", change, stored.card.version)
        return fit_clusters(history, encoder, with_classifier=True)

    def plan(self, state: ClusteredState, spec: Spec) -> PlannedModel:
        planned = PolicyPlanner(state).plan(spec)
        model, reference = with_reference(planned.model, state.sample)
        return replace(planned, model=model, reference=reference)

    def measure(self, state: ClusteredState, planned: PlannedModel) -> Measurements:
        """Returns the card's figures, for which each record is scored by the classifier that left its fold out."""
        model, sample, out_of_fold = planned.model, state.sample, state.out_of_fold()

        def predictions_on(records: Sample) -> OutOfFoldPredictions:
            if records is out_of_fold.sample:
                return out_of_fold
            return replace(out_of_fold, sample=records, tables={})

        @cache
        def nights(records: Sample) -> tuple[Ints, Floats]:
            return simulate_out_of_fold(model, predictions_on(records))

        def holding(basket: Collection[int]) -> Simulation:
            return Simulation.of(
                sample, lambda records: (out_of_fold.holding(basket), predictions_on(records).predict(basket))
            )

        def effects_on(batch: EncodedBatch) -> SwapEffect:
            before = model.classifier.logits(batch, batch.held)
            return lambda column, donors: (
                model.classifier.logits(batch.with_column_of(column, donors), batch.held) - before
            )

        policy = Simulation.of(sample, lambda records: (nights(records)[0] > 0, nights(records)[1]))
        ways = {"nothing": holding(()), "policy": policy, "everything": holding(range(len(model.prices)))}
        results = {name: SimulationResult.of(model.spec, way) for name, way in ways.items()}
        treated = results["policy"].treated, results["everything"].treated
        audited = AuditedRecords(
            model.spec, sample.classes, sample.labels, sample.groups, sample.weights, *treated
        )
        bought_on = nights(out_of_fold.sample)[0]
        return Measurements(
            sample=out_of_fold.sample,
            bought_on=bought_on,
            clusters=tuple(_profile(state, cluster) for cluster in range(len(state.clustering))),
            quality={name: _quality(model, way, results[name]) for name, way in ways.items()},
            inputs=measure_inputs(sample.batch, effects_on),
            audits=audited.audits(state.history.audited(state.sample_rows)),
            warnings=tuple(untested_purchases(model.spec, sample, bought_on)),
            calibration=calibration(results["policy"].probabilities, sample.labels, policy.holder_weights),
        )

    def replan_cache(self, state: ClusteredState, spec: Spec) -> ReplanCache:
        return state.replan_cache()

    def worse_predictions(self, new: ModelBundle, live: ModelBundle, history: History | None) -> str | None:
        """Returns the reason, if the AUC is too low. The `history` shows how far weights and ids widen its error."""
        worse = worse_ranking(new, live)
        if worse and history:
            return worse_ranking(new, live, history.sample(new.model.encoder)[0].design_effect)
        return worse

    def gains_enough(self, new: ModelBundle, live: ModelBundle) -> bool:
        return may_repay_higher_bill(new, live)

    def informative_records(self, card: ModelCard) -> int:
        """Returns the number of sampled records outside the commonest class."""
        sizes = sampled_class_sizes(card)
        return int(sizes.sum() - sizes.max())


TRAINER = ClassesTrainer


def check_classes(spec: Spec, classes: Classes) -> None:
    """Raises a ConfigError if a key or the selector cannot work with this number of classes."""
    for key in ("reasons", "monotone"):
        if getattr(spec, key) and len(classes) > 2:
            raise ConfigError(
                f"{key}: needs a label with two classes, but {spec.label!r} has {len(classes)}. "
                "Name the values that count as positive in label.positive."
            )
    if check := getattr(selector_named(spec.selector.name), "check", None):
        check(spec, len(classes))


def _quality(model: Model, simulation: Simulation, result: SimulationResult) -> Quality:
    """Returns what one way of buying spends, and how well it predicts."""
    sample = simulation.sample
    rankings = [
        discrimination(sample.labels == c, result.probabilities[:, c], result.holder_weights)
        for c in ([1] if sample.classes == 2 else range(sample.classes))
    ]
    aucs, ks = zip(*rankings, strict=True)
    bills = simulation.estimates(lambda bought, _: charges(model.prices, sample.batch, bought))
    spend, log_loss, loss = np.average(
        [bills, result.log_loss, result.loss], axis=1, weights=sample.weights
    ).tolist()
    return Quality(
        spend=spend if np.ptp(bills) else bills[0],
        auc=float(np.mean(aucs)),
        log_loss=log_loss,
        decision_loss=None if result.decision_loss is None else loss,
        loss_error=standard_error(result.loss, sample),
        ks=ks[0] if sample.classes == 2 else None,
    )


def _profile(state: ClusteredState, cluster: int) -> ClusterProfile:
    """Returns a cluster's size in each class, and how it stands out in each free column."""
    members, batch = state.members[cluster], state.sample.batch
    traits = [
        trait_of(column, values[members], values)
        for column, values in zip(batch.columns, batch.values, strict=True)
        if column.product == FREE
    ]
    traits.sort(key=lambda trait: -trait.distinction)
    # Counts of the sample are scaled to the history's rows.
    scale = sum(state.rows.by_class) / state.counts[POOLED].class_sizes.sum()
    return ClusterProfile(tuple(map(round, state.counts[cluster].class_sizes * scale)), tuple(traits))

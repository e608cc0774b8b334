"""The training of a model that predicts classes, and the check that a new version may replace the live one.

A basket is a set of products (paid data), and a policy says which baskets are bought for whom. The history is the table
of labelled past records, and a selector is the algorithm that picks the baskets. The check compares the out-of-fold
figures on the two versions' model cards. Scoring the live version on the new history would mislead: it would look too
good on the rows that it was trained on, and as bad as the new version where labels are broken.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.money import UNIT
from cate_spark.config.names import name_key
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.column import FREE
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.data.label import Classes
from cate_spark.data.prices import charges
from cate_spark.data.sample import Sample, class_quotas
from cate_spark.errors import ConfigError
from cate_spark.model.card import ClusterProfile, ModelBundle, ModelCard, Quality, ReplanCache
from cate_spark.model.model import Model
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.selection import selector_named
from cate_spark.selection.counting import POOLED
from cate_spark.targets.classes.metrics import SimulationResult, calibration
from cate_spark.training.audit import AuditedRecords
from cate_spark.training.clusters import ClusteredState, OutdatedFitError, fit_clusters, restore_clusters
from cate_spark.training.diagnosis import check_history, untested_purchases
from cate_spark.training.explanations import SwapEffect, measure_inputs, trait_of, with_reference
from cate_spark.training.pipeline import discrimination
from cate_spark.training.planning import PolicyPlanner, simulate_out_of_fold
from cate_spark.training.promotion import BILL_MARGIN, has_far_fewer_rows, rows_sentence
from cate_spark.training.simulation import Simulation, standard_error
from cate_spark.training.trainer import Measurements, PlannedModel, Trainer

_STANDARD_ERRORS = 3  # a smaller difference may be chance
_CHANCE_AUC = 0.5
_AUC_MARGIN = 0.03  # a smaller fall in AUC does not matter
_AUC_RISK = 0.1  # a version trained on far fewer rows must rule out a fall in AUC of this size

log = logging.getLogger(__name__)


class ClassesTrainer(Trainer[ClusteredState]):
    """The trainer of one classifier that scores with any subset of products, and of the purchase policy."""

    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        """Raises if the history cannot be trained on, and otherwise returns caveats about it, as sentences."""
        check_classes(history.spec, history.classes)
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

    def measure(self, state: ClusteredState, planned: PlannedModel) -> Measurements:
        """Returns the model card's figures, such as spend and AUC, computed from out-of-fold predictions."""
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
        """Returns the fitted work to store with a version, so that a later `fit` can reuse it."""
        return state.replan_cache()

    def worse_predictions(self, new: ModelBundle, live: ModelBundle, history: History | None) -> str | None:
        """Returns why the new AUC is too low, or None. With `history`, standard errors allow for the design effect."""
        worse = worse_ranking(new, live)
        if worse and history:
            return worse_ranking(new, live, history.sample(new.model.encoder)[0].design_effect)
        return worse

    def gains_enough(self, new: ModelBundle, live: ModelBundle) -> bool:
        """Returns whether the new version's results may be worth a higher bill than the live one's."""
        return may_repay_higher_bill(new, live)

    def informative_records(self, card: ModelCard) -> int:
        """Returns the number of sampled records outside the commonest class."""
        sizes = sampled_class_sizes(card)
        return int(sizes.sum() - sizes.max())


TRAINER = ClassesTrainer


def check_classes(spec: Spec, classes: Classes) -> None:
    """Raises a ConfigError if `reasons`, `monotone` or the selector cannot work with this number of classes."""
    for key in ("reasons", "monotone"):
        if getattr(spec, key) and len(classes) > 2:
            raise ConfigError(
                f"{key}: needs a label with two classes, but {spec.label!r} has {len(classes)}. "
                "Name the values that count as positive in label.positive."
            )
    if check := getattr(selector_named(spec.selector.name), "check", None):
        check(spec, len(classes))


def _quality(model: Model, simulation: Simulation, result: SimulationResult) -> Quality:
    """Returns the mean spend, AUC and losses of one simulation, such as that of buying everything."""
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
    return ClusterProfile(tuple(map(round, state.counts[cluster].class_sizes * scale)), tuple(traits))


def worse_ranking(new: ModelBundle, live: ModelBundle, design_effect: float = 1.0) -> str | None:
    """Returns a message if the new version ranks no better than chance or clearly below the live one, or else None."""

    def auc_of(version: ModelBundle, buying: str = "everything") -> float:
        return version.card.quality[buying].auc or _CHANCE_AUC

    def error_of(version: ModelBundle, buying: str = "everything") -> float:
        return _auc_error(version.card, auc_of(version, buying), design_effect)

    def is_clearly_worse(buying: str, errors: float = _STANDARD_ERRORS) -> bool:
        fall = auc_of(live, buying) - max(auc_of(new, buying), _CHANCE_AUC)
        error = math.hypot(error_of(new, buying), error_of(live, buying))
        return fall > max(errors * error, _AUC_MARGIN)

    def figures(buying: str) -> str:
        return f"its out-of-fold AUC is {auc_of(new, buying):.3f}, against {auc_of(live, buying):.3f} for the live one"

    if auc_of(new) - _CHANCE_AUC < max(2 * error_of(new), _AUC_MARGIN):
        no_skill = "The new version predicts no better than chance"
        advice = "Check that the history's labels belong to their rows."
        if live.model.spec.incumbent:
            return f"{no_skill}: its out-of-fold AUC is {auc_of(new):.3f}, and it would replace the incumbent. {advice}"
        if is_clearly_worse("everything", errors=2):  # less proof is needed against a version with no skill
            return f"{no_skill}: {figures('everything')}. {advice}"
    if not _has_same_task(new, live):
        return None
    worse = "The new version predicts clearly worse than the live one"
    if is_clearly_worse("everything"):
        return f"{worse}: with every product bought, {figures('everything')}."
    fall = auc_of(live) - auc_of(new)
    if has_far_fewer_rows(new, live) and fall > max(_AUC_RISK - 2 * error_of(new), 0):
        return (
            f"The new version predicts worse than the live one, and has too few rows to rule out that it is much "
            f"worse: with every product bought, {figures('everything')}. {rows_sentence(new, live)}"
        )
    # Two policies from the same selector differ by sampling noise, but a different selector may buy the wrong things.
    spec, live_spec = new.model.spec, live.model.spec
    is_rival = spec.selector != live_spec.selector and spec.spending_terms() == live_spec.spending_terms()
    is_no_cheaper = new.model.policy.spend >= (1 - BILL_MARGIN) * live.model.policy.spend
    if is_rival and is_no_cheaper and is_clearly_worse("policy"):
        return f"{worse}, and saves little or nothing: with what its policy buys, {figures('policy')}."
    return None


def may_repay_higher_bill(new: ModelBundle, live: ModelBundle) -> bool:
    """Returns True unless spend plus decision loss clearly rises. With no decision loss, returns whether AUC rises."""
    ours, theirs = new.card.quality["policy"], live.card.quality["policy"]
    if ours.decision_loss is None or theirs.decision_loss is None:
        return (ours.auc or 0) > (theirs.auc or 0)
    extra_cost = (ours.spend - theirs.spend) / UNIT + ours.decision_loss - theirs.decision_loss
    return extra_cost <= _STANDARD_ERRORS * math.hypot(ours.loss_error or 0, theirs.loss_error or 0)


def sampled_class_sizes(card: ModelCard) -> Ints:
    return class_quotas(np.array(card.rows.by_class), card.rows.sampled)


def _has_same_task(new: ModelBundle, live: ModelBundle) -> bool:
    """Returns whether the new version predicts the same classes, and may read every column that the live one may."""

    def inputs(spec: Spec) -> set[str]:
        return set(map(name_key, (*spec.observed, *spec.priced_columns)))

    ours, theirs = new.model, live.model
    return (
        name_key(ours.spec.learnt_label or "") == name_key(theirs.spec.learnt_label or "")
        and ours.spec.positive == theirs.spec.positive
        and len(ours.classes) == len(theirs.classes)
        and inputs(ours.spec) >= inputs(theirs.spec)
    )


def _auc_error(card: ModelCard, auc: float, design_effect: float) -> float:
    """Returns the standard error of a card's AUC, by the formula of Hanley and McNeil (1982)."""
    auc = max(auc, _CHANCE_AUC)
    sizes = sampled_class_sizes(card) / design_effect
    if card.past_purchases:  # only the records that hold every product count
        sizes *= min(card.past_purchases.shares)
    fewer, more = np.sort([sizes, sizes.sum() - sizes], axis=0).clip(1)
    variances = (
        auc * (1 - auc)
        + (fewer - 1) * (auc / (2 - auc) - auc**2)
        + (more - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    ) / (fewer * more)
    return float(np.sqrt(variances).mean())

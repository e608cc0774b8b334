"""The model's card: its clusters in their own units, and how well it does out of fold.

What the history itself bought.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime, timezone
from functools import cache
from typing import Any

import numpy as np
from sklearn.metrics import auc, roc_curve

from cate_spark.arrays import Flags, Floats, Ints, to_probabilities
from cate_spark.data.charges import charges
from cate_spark.data.column import FREE
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.libraries import library_versions
from cate_spark.model.card import CalibrationBin, ClusterProfile, ModelCard, PastPurchases, Quality
from cate_spark.model.model import Model
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.selection.counting import POOLED
from cate_spark.training.audit import AuditedRecords
from cate_spark.training.diagnosis import untested_purchases
from cate_spark.training.explanations import inputs_of
from cate_spark.training.planning import Planned, simulate_out_of_fold
from cate_spark.training.simulation import Simulation, standard_error
from cate_spark.training.state import TrainingState
from cate_spark.training.traits import trait_of


def past_purchases(history: History, encoder: Encoder) -> PastPurchases | None:
    """Each row counts once, whatever its `weight`. Without a status column, every eligible row bought a product."""
    if history.spec.incumbent and history.spec.random_sample:  # then no other row was read
        return None
    parts = [(history.encode(encoder)[0], history.class_weights[history.labels])]
    if history.unlabelled_cells:
        others = history.encode_unlabelled(encoder)[0]
        parts.append((others, np.full(len(others), history.unlabelled / len(others))))
    prices, batches = Prices.of(history.spec), [batch for batch, _ in parts]
    held = np.hstack([batch.held for batch in batches])
    weights = np.concatenate([own for _, own in parts])
    spend = np.average(
        np.concatenate([charges(prices, batch, batch.held) for batch in batches]), weights=weights
    )
    return PastPurchases(float(spend.round(3)), tuple(np.average(held, axis=1, weights=weights).tolist()))


_CALIBRATION_BINS = 10


def describe(state: TrainingState, planned: Planned) -> ModelCard:
    model, sample = planned.model, state.sample
    out_of_fold = state.out_of_fold(model.spec)

    def on(records: Sample) -> OutOfFoldPredictions:
        return (
            out_of_fold if records is out_of_fold.sample else replace(out_of_fold, sample=records, tables={})
        )

    @cache
    def nights(records: Sample) -> tuple[Ints, Floats]:
        return simulate_out_of_fold(model, on(records))

    def holding(basket: Collection[int]) -> Simulation:
        return Simulation.of(
            sample, lambda records: (out_of_fold.holding(basket), on(records).predict(basket))
        )

    policy = Simulation.of(sample, lambda records: (nights(records)[0] > 0, nights(records)[1]))
    simulations = {"nothing": holding(()), "policy": policy, "everything": holding(range(len(model.prices)))}
    bought_on = nights(out_of_fold.sample)[0]
    return new_card(
        out_of_fold.sample,
        bought_on,
        history=state.location,
        rows=state.rows,
        clusters=tuple(_profile(state, cluster) for cluster in range(len(state.clustering))),
        quality={name: _quality(model, simulation) for name, simulation in simulations.items()},
        calibration=calibration(to_probabilities(policy.outputs), sample.labels, policy.holder_weights),
        findings=planned.findings,
        inputs=inputs_of(model, sample.batch),
        audits=_audited(model, policy, simulations["everything"]).audits(state.audited),
        reference=planned.reference,
        past_purchases=state.past_purchases,
        notes=(*state.notes, *planned.notes, *untested_purchases(model.spec, sample, bought_on)),
    )


def new_card(sample: Sample, bought_on: Ints, **fields: Any) -> ModelCard:
    """With a new version's name, and the figures that follow from what each record bought on which night."""
    now, bought = datetime.now(timezone.utc), bought_on > 0
    night_bins = []
    for night in range(1, bought_on.max(initial=0) + 1):
        batch = sample.batch.holding(bought & (bought_on <= night))
        night_bins += [
            batch.histogram(),
            batch.take(np.flatnonzero((bought_on == night).any(axis=0))).histogram(),
        ]
    return ModelCard(
        version=f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 16:04x}",  # so that names sort by age
        created=now.isoformat(timespec="seconds"),
        purchase_shares=tuple((bought @ sample.weights / len(sample)).tolist()),
        buyer_bins=sample.batch.holding(bought).histogram(),
        night_bins=tuple(night_bins),
        libraries=library_versions(),
        **fields,
    )


def calibration(probabilities: Floats, labels: Ints, weights: Floats) -> tuple[CalibrationBin, ...]:
    """By tenths of the positive class's probability or, with several classes, of the predicted class's."""
    counted = weights > 0
    probabilities, labels, weights = probabilities[counted], labels[counted], weights[counted]
    shown = np.ones_like(labels) if probabilities.shape[1] == 2 else probabilities.argmax(axis=1)
    predicted = probabilities[np.arange(len(labels)), shown]
    parts = np.array_split(np.argsort(predicted, kind="stable"), min(_CALIBRATION_BINS, len(labels)))
    return tuple(
        CalibrationBin(
            predicted=float(np.average(predicted[part], weights=weights[part])),
            observed=float(np.average(labels[part] == shown[part], weights=weights[part])),
            share=float(weights[part].sum() / weights.sum()),
        )
        for part in parts
    )


def _quality(model: Model, simulation: Simulation) -> Quality:
    sample, probabilities = simulation.sample, to_probabilities(simulation.outputs)
    labels, in_money = sample.labels, model.objective.unit == "money"
    aucs, ks = zip(
        *(
            discrimination(labels == c, probabilities[:, c], simulation.holder_weights)
            for c in ([1] if sample.classes == 2 else range(sample.classes))
        ),
        strict=True,
    )
    bills = simulation.estimates(lambda bought, _: charges(model.prices, sample.batch, bought))
    losses = log_losses = simulation.estimates(lambda _, outputs: natural_log_losses(outputs, labels))
    if in_money:
        losses = simulation.estimates(lambda _, outputs: model.objective.losses(outputs, labels))
        losses *= sample.batch.exposure
    spend, log_loss, loss = np.average([bills, log_losses, losses], axis=1, weights=sample.weights).tolist()
    spend = spend if np.ptp(bills) else bills[0]
    return Quality(
        spend=spend,
        auc=float(np.mean(aucs)),
        log_loss=log_loss,
        decision_loss=loss if in_money else None,
        loss_error=standard_error(losses, sample),
        ks=ks[0] if sample.classes == 2 else None,
    )


def discrimination(is_positive: Flags, scores: Floats, weights: Floats | None = None) -> tuple[float, float]:
    """The AUC, and the Kolmogorov-Smirnov statistic."""
    false_rates, true_rates, _ = roc_curve(is_positive, scores, sample_weight=weights)
    return float(auc(false_rates, true_rates)), float(np.abs(true_rates - false_rates).max())


def _audited(model: Model, policy: Simulation, everything: Simulation) -> AuditedRecords:
    sample, ways = policy.sample, (each.treated(model.spec) for each in (policy, everything))
    return AuditedRecords(model.spec, sample.classes, sample.labels, sample.groups, sample.weights, *ways)


def natural_log_losses(outputs: Floats, labels: Ints) -> Floats:
    return -np.log(to_probabilities(outputs)[np.arange(len(labels)), labels].clip(1e-15))


def _profile(state: TrainingState, cluster: int) -> ClusterProfile:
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

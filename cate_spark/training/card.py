"""The model's card: its clusters in their own units, and how well it does out of fold."""

from __future__ import annotations

import uuid
from datetime import datetime, timezone
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from cate_spark.arrays import Floats, Ints, to_probabilities
from cate_spark.features.column import FREE, Column
from cate_spark.features.sample import Sample
from cate_spark.libraries import library_versions
from cate_spark.model import Model
from cate_spark.model.card import CalibrationBin, ClusterProfile, ModelCard, Quality, Trait
from cate_spark.training.planning import Planned, simulate_out_of_fold
from cate_spark.training.state import TrainingState

_CALIBRATION_BINS = 10


def describe(state: TrainingState, planned: Planned) -> ModelCard:
    model, sample = planned.model, state.sample
    out_of_fold = state.out_of_fold(model.spec)
    bought_on, outputs = simulate_out_of_fold(model, out_of_fold)
    bought, everything = bought_on > 0, range(len(model.prices))
    spend = float(np.average(model.prices.bill(bought), weights=sample.weights))
    return new_card(
        sample,
        bought_on,
        history=state.location,
        rows=state.rows,
        clusters=tuple(_profile(state, cluster) for cluster in range(len(state.clustering))),
        quality={
            "nothing": _quality(model, sample, out_of_fold.predict(()), 0.0),
            "policy": _quality(model, sample, outputs, spend),
            "everything": _quality(
                model,
                sample,
                out_of_fold.predict(everything),
                model.prices.cost(everything),
            ),
        },
        calibration=calibration(to_probabilities(outputs), sample.labels, sample.weights),
        findings=planned.findings,
        notes=(*state.notes, *planned.notes),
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
        version=f"{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}",
        created=now.isoformat(timespec="seconds"),
        purchase_shares=tuple((bought @ sample.weights / len(sample)).tolist()),
        buyer_bins=sample.batch.holding(bought).histogram(),
        night_bins=tuple(night_bins),
        libraries=library_versions(),
        **fields,
    )


def calibration(probabilities: Floats, labels: Ints, weights: Floats) -> tuple[CalibrationBin, ...]:
    """By tenths of the positive class's probability or, with several classes, of the predicted class's."""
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


def _quality(model: Model, sample: Sample, outputs: Floats, spend: float) -> Quality:
    labels, weights, probabilities = sample.labels, sample.weights, to_probabilities(outputs)
    aucs = [
        roc_auc_score(labels == c, probabilities[:, c], sample_weight=weights) for c in range(sample.classes)
    ]
    right = probabilities[np.arange(len(labels)), labels]
    decision_loss = None
    if model.objective.unit == "money":
        losses = model.objective.losses(outputs, labels) * sample.batch.exposure
        decision_loss = float(np.average(losses, weights=weights))
    log_loss = float(np.average(-np.log(right.clip(1e-15)), weights=weights))
    return Quality(float(spend), float(np.mean(aucs)), log_loss, decision_loss)


def _profile(state: TrainingState, cluster: int) -> ClusterProfile:
    members, batch = state.members[cluster], state.sample.batch
    traits = [
        _trait(column, values[members], values)
        for column, values in zip(batch.columns, batch.values, strict=True)
        if column.product == FREE
    ]
    traits.sort(key=lambda trait: -trait.distinction)
    return ClusterProfile(tuple(state.counts[cluster].class_sizes.tolist()), tuple(traits))


def _trait(column: Column, inside: Floats, overall: Floats) -> Trait:
    """The middle half of a quantity; otherwise the most over-represented level, with its share."""
    own, everyones = inside[column.is_quantity(inside)], overall[column.is_quantity(overall)]
    if len(own) > len(inside) / 2 and len(column.edges) > 1:

        def middle(values: Floats) -> str:
            return " to ".join(
                dict.fromkeys(map(column.describe, np.quantile(values, [0.25, 0.75], method="nearest")))
            )

        # Ranks, so that outliers have no say; their standard deviation is 1 / sqrt(12).
        ordered = np.sort(everyones)
        ranks = (np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")) / (2 * len(ordered))
        return Trait(column.name, middle(own), middle(everyones), float(abs(ranks.mean() - 0.5) * 12**0.5))

    levels, counts = np.unique(overall, return_counts=True)
    shares = counts / len(overall)
    own_shares = np.bincount(np.searchsorted(levels, inside), minlength=len(levels)) / len(inside)
    level = np.argmax(own_shares - shares + 1e-6 * own_shares)
    name = column.describe(levels[level])
    distinction = float(2 * (own_shares[level] - shares[level]))
    return Trait(
        column.name, f"{name} ({own_shares[level]:.0%})", f"{name} ({shares[level]:.0%})", distinction
    )

"""Training from top to bottom: check the history, fit, plan, measure, and pack the result as a model version.

The history is the table of past records, and to plan is to choose which data to buy for whom. The target (what the
model predicts) supplies each step through its `Trainer`, and no step changes what an earlier one returned. A version is
a model and its card, which holds figures on its training data, accuracy, spend and drift baselines.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timezone
from itertools import chain

import numpy as np
from sklearn.metrics import auc, roc_curve

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.data.prices import Prices, charges
from cate_spark.libraries import library_versions
from cate_spark.model.card import ModelBundle, ModelCard, PastPurchases
from cate_spark.training.overrides import override_figures
from cate_spark.training.trainer import Measurements, PlannedModel, TrainingState, trainer_for

log = logging.getLogger(__name__)


def train(history: History, gates: Gates, stored: ModelBundle | None = None) -> ModelBundle:
    """Returns a new model version. The fit of a `stored` version is reused if the data and settings allow it."""
    return finish(fit_state(history, gates, stored), history.spec)


def fit_state(history: History, gates: Gates, stored: ModelBundle | None = None) -> TrainingState:
    """Checks the history, and returns the fitted state: all that can be learnt from it without knowing prices."""
    trainer = trainer_for(history.spec)
    encoder = trainer.fit_encoder(history)
    caveats = (*history.notes, *trainer.check_history(history, encoder, gates))
    _log_warnings(caveats)
    state = trainer.fit(history, encoder, stored)
    return replace(state, notes=(*caveats, *state.notes))


def finish(state: TrainingState, spec: Spec) -> ModelBundle:
    """Returns a model version for `spec`, whose prices, budgets and selector may differ from those at fitting time."""
    trainer = trainer_for(spec)
    log.info("Planning what to buy")
    planned = trainer.plan(state, spec)
    measured = trainer.measure(state, planned)
    _log_warnings((*planned.warnings, *measured.warnings))
    card = replace(
        new_card(state, planned, measured), overrides=override_figures(state.history, planned.model)
    )
    return ModelBundle(planned.model, card, trainer.replan_cache(state, spec))


def _log_warnings(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        log.warning("%s", sentence)


def new_card(state: TrainingState, planned: PlannedModel, measured: Measurements) -> ModelCard:
    """Returns the card of a new model version, including the version's name, which is made from the current time."""
    sample, bought_on, now = measured.sample, measured.bought_on, datetime.now(timezone.utc)
    return ModelCard(
        version=f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 16:04x}",  # so that names sort by age
        created=now.isoformat(timespec="seconds"),
        history=state.history.location,
        rows=state.rows,
        clusters=measured.clusters,
        quality=measured.quality,
        calibration=measured.calibration,
        purchase_shares=tuple(((bought_on > 0) @ sample.weights / len(sample)).tolist()),
        buyer_bins=sample.batch.histogram_of(bought_on > 0),
        night_bins=tuple(_bins_by_night(sample.batch, bought_on)),
        findings=planned.findings,
        notes=(*state.notes, *planned.notes, *planned.warnings, *measured.warnings),
        libraries=library_versions(),
        certificate=measured.certificate,
        experience=measured.experience,
        inputs=measured.inputs,
        audits=measured.audits,
        reference=planned.reference,
        past_purchases=past_purchases(state.history, state.encoder),
    )


def _bins_by_night(batch: EncodedBatch, bought_on: Ints) -> Iterator[Ints]:
    """Yields two drift histograms for each nightly round of purchases: of all records, then of those that buy in it."""
    for night in range(1, bought_on.max(initial=0) + 1):
        in_hand = (bought_on > 0) & (bought_on <= night)
        yield batch.histogram_of(in_hand)
        yield batch.histogram_of(in_hand, (bought_on == night).any(axis=0))


def past_purchases(history: History, encoder: Encoder) -> PastPurchases | None:
    """Returns the history's mean spend and each product's purchase rate, or None if training read only a part of it.

    The spend is per record, in millionths of the currency unit. Each row counts once, whatever its `weight`. If a
    product has no status column to say who bought it, every eligible row counts as a purchase.
    """
    if history.spec.sole_training_sample:
        return None
    batches, weights = history.encode_in_parts(encoder), history.class_weights[history.labels]
    if history.unlabelled_cells:
        others = history.encode_unlabelled(encoder)[0]
        batches = chain(batches, [others])
        weights = np.append(weights, np.full(len(others), history.unlabelled / len(others)))
    prices = Prices.of(history.spec)
    parts = [(batch.held, charges(prices, batch, batch.held)) for batch in batches]
    held, bills = map(np.hstack, zip(*parts, strict=True))
    spend = np.average(bills, weights=weights)
    return PastPurchases(float(spend.round(3)), tuple(np.average(held, axis=1, weights=weights).tolist()))


def discrimination(is_positive: Flags, scores: Floats, weights: Floats | None = None) -> tuple[float, float]:
    """Returns the AUC and the Kolmogorov-Smirnov statistic."""
    false_rates, true_rates, _ = roc_curve(is_positive, scores, sample_weight=weights)
    return float(auc(false_rates, true_rates)), float(np.abs(true_rates - false_rates).max())

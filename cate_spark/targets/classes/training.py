"""The training of a model that predicts classes, and the check that a new version may replace the live one.

A basket is a set of products (paid data), and a policy says which baskets are bought for whom. The history is the table
of labelled past records, and a selector is the algorithm that picks the baskets. The check compares the out-of-fold
figures on the two versions' model cards. Scoring the live version on the new history would mislead: it would look too
good on the rows that it was trained on, and as bad as the new version where labels are broken.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.label import Classes
from cate_spark.data.sample import Sample
from cate_spark.errors import ConfigError
from cate_spark.model.card import ModelBundle, ModelCard, Quality
from cate_spark.selection import selector_named
from cate_spark.targets.classes.metrics import SimulationResult, calibration
from cate_spark.training.audit import AuditedRecords
from cate_spark.training.clusters import ClusteredState
from cate_spark.training.outcomes import OutcomeTrainer, OutOfFoldPlays, has_same_task, sampled_class_sizes
from cate_spark.training.pipeline import discrimination
from cate_spark.training.promotion import BILL_MARGIN, has_far_fewer_rows, rows_sentence
from cate_spark.training.simulation import standard_error
from cate_spark.training.trainer import Measurements, PlannedModel

_STANDARD_ERRORS = 3  # a smaller difference may be chance
_CHANCE_AUC = 0.5
_AUC_MARGIN = 0.03  # a smaller fall in AUC does not matter
_AUC_RISK = 0.1  # a version trained on far fewer rows must rule out a fall in AUC of this size


class ClassesTrainer(OutcomeTrainer):
    """The trainer of one classifier that scores with any subset of products, and of the purchase policy."""

    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        """Raises if the history cannot be trained on, and otherwise returns caveats about it, as sentences."""
        check_classes(history.spec, history.classes)
        return super().check_history(history, encoder, gates)

    def measure(self, state: ClusteredState, planned: PlannedModel) -> Measurements:
        """Returns the model card's figures, such as spend and AUC, computed from out-of-fold predictions."""
        spec, sample, plays = planned.model.spec, state.sample, OutOfFoldPlays(state, planned.model)
        results = {name: SimulationResult.of(spec, way) for name, way in plays.ways.items()}
        policy, treated = results["policy"], (results["policy"].treated, results["everything"].treated)
        measured = plays.measurements(
            {name: _quality(sample, result, plays.mean_bill(name)) for name, result in results.items()},
            AuditedRecords(spec, sample.classes, sample.labels, sample.groups, sample.weights, *treated),
        )
        return replace(
            measured, calibration=calibration(policy.probabilities, sample.labels, policy.holder_weights)
        )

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


def _quality(sample: Sample, result: SimulationResult, spend: float) -> Quality:
    """Returns the mean spend, AUC and losses of one simulation, such as that of buying everything."""
    rankings = [
        discrimination(sample.labels == c, result.probabilities[:, c], result.holder_weights)
        for c in ([1] if sample.classes == 2 else range(sample.classes))
    ]
    aucs, ks = zip(*rankings, strict=True)
    log_loss, loss = np.average([result.log_loss, result.loss], axis=1, weights=sample.weights).tolist()
    return Quality(
        spend=spend,
        auc=float(np.mean(aucs)),
        log_loss=log_loss,
        decision_loss=None if result.decision_loss is None else loss,
        loss_error=standard_error(result.loss, sample),
        ks=ks[0] if sample.classes == 2 else None,
    )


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
        if live.card.quality["everything"].auc is None:  # the live version predicts something else
            replaced = "the incumbent" if live.model.spec.incumbent else "a model of another kind"
            return f"{no_skill}: its out-of-fold AUC is {auc_of(new):.3f}, and it would replace {replaced}. {advice}"
        if is_clearly_worse("everything", errors=2):  # less proof is needed against a version with no skill
            return f"{no_skill}: {figures('everything')}. {advice}"
    if not has_same_task(new, live):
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

"""The comparison of a new model version's predictions with those of the live version, which it would replace.

It reads the out-of-fold figures that each version stored on its card. Scoring the live version on the new history would
not do: it looks too good on the rows that it was trained on, and as bad as the new one where labels are broken.
"""

from __future__ import annotations

import math

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.money import UNIT
from cate_spark.config.names import name_key
from cate_spark.config.spec import Spec
from cate_spark.data.sample import class_quotas
from cate_spark.model.card import ModelBundle, ModelCard
from cate_spark.training.promotion import BILL_MARGIN, has_far_fewer_rows, rows_sentence

_STANDARD_ERRORS = 3  # a smaller difference may be chance
_CHANCE_AUC = 0.5
_AUC_MARGIN = 0.03  # a smaller fall does not matter
_AUC_RISK = 0.1  # the fall that a small history must rule out


def worse_ranking(new: ModelBundle, live: ModelBundle, design_effect: float = 1.0) -> str | None:
    """Returns the reason, if the new version has no skill, or ranks records clearly worse than the live one."""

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
        if is_clearly_worse("everything", errors=2):  # less proof will do, as it has nothing to offer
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
    # With one selector, two policies differ by the luck of their samples. Another selector may buy the wrong things.
    spec, live_spec = new.model.spec, live.model.spec
    is_rival = spec.selector != live_spec.selector and spec.spending_terms() == live_spec.spending_terms()
    is_no_cheaper = new.model.policy.spend >= (1 - BILL_MARGIN) * live.model.policy.spend
    if is_rival and is_no_cheaper and is_clearly_worse("policy"):
        return f"{worse}, and saves little or nothing: with what its policy buys, {figures('policy')}."
    return None


def may_repay_higher_bill(new: ModelBundle, live: ModelBundle) -> bool:
    """Returns whether the new version's results may be worth its higher bill."""
    ours, theirs = new.card.quality["policy"], live.card.quality["policy"]
    if ours.decision_loss is None or theirs.decision_loss is None:
        return (ours.auc or 0) > (theirs.auc or 0)
    extra_cost = (ours.spend - theirs.spend) / UNIT + ours.decision_loss - theirs.decision_loss
    return extra_cost <= _STANDARD_ERRORS * math.hypot(ours.loss_error or 0, theirs.loss_error or 0)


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


def sampled_class_sizes(card: ModelCard) -> Ints:
    """Returns the number of sampled records in each class."""
    return class_quotas(np.array(card.rows.by_class), card.rows.sampled)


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

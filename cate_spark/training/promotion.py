"""The checks that a new version must pass before it replaces the live one.

They read the out-of-fold figures on the two cards. Scoring the live version on the new history would not do in their
place: it looks too good on the rows that it was trained on, and as bad as the new version where the labels are broken.
"""

from __future__ import annotations

import math

import numpy as np

from cate_spark.features.history import History
from cate_spark.features.sample import class_quotas
from cate_spark.model.card import ModelBundle, ModelCard
from cate_spark.spec import Spec
from cate_spark.spec.money import UNIT, format_money
from cate_spark.spec.names import name_key
from cate_spark.spec.operations import Gates

_STANDARD_ERRORS = 3  # a smaller difference may be chance
_CHANCE_AUC = 0.5
_AUC_MARGIN = 0.03
_BILL_MARGIN = 0.1  # of the live version's bill
_LEAST_RISE = 0.05  # of the price of the products that either version buys
_LEAST_RISE_OF_FULL_BILL = 0.005
_PLAN_NOISE = 6  # see _least_rise


def reasons_to_hold_back(
    new: ModelBundle, live: ModelBundle, gates: Gates, history: History | None = None
) -> list[str]:
    """Returns the reasons why `new` should not replace `live`, as whole sentences, or an empty list.

    `history` is the one that `new` was trained on, if it is at hand.
    """
    reasons = _worse_predictions(new, live), _higher_bill(new, live, gates)
    return [reason for reason in reasons if reason]


def _worse_predictions(new: ModelBundle, live: ModelBundle) -> str | None:
    """The reason, if the new version ranks records clearly worse when both have every product."""
    if new.model.spec.incumbent:  # its decisions are the incumbent's, within the certified bound
        return None
    auc, live_auc = (each.card.quality["everything"].auc for each in (new, live))
    assert auc is not None
    error = _auc_error(new.card, auc)
    has_no_skill = auc - _CHANCE_AUC < max(2 * error, _AUC_MARGIN)
    no_skill = f"The new version predicts no better than chance: its out-of-fold AUC is {auc:.3f}"
    advice = "Check that the history's labels belong to their rows."
    if live.model.spec.incumbent:
        return f"{no_skill}, and it would replace the incumbent. {advice}" if has_no_skill else None
    assert live_auc is not None
    error = math.hypot(error, _auc_error(live.card, live_auc))
    if live_auc - max(auc, _CHANCE_AUC) <= max(_STANDARD_ERRORS * error, _AUC_MARGIN):
        return None
    if has_no_skill:
        return f"{no_skill}, against {live_auc:.3f} for the live version. {advice}"
    if _has_same_task(new, live):
        return (
            f"The new version predicts clearly worse than the live one: with every product bought, its out-of-fold "
            f"AUC is {auc:.3f} against {live_auc:.3f}."
        )
    return None


def _higher_bill(new: ModelBundle, live: ModelBundle, gates: Gates) -> str | None:
    """The reason, if the new version's expected bill is clearly higher with nothing to justify it."""
    bill, live_bill = new.model.policy.spend, live.model.policy.spend
    if bill - live_bill <= _least_rise(new, live):
        return None
    change = f"from {format_money(live_bill)} to {format_money(bill)} per record"
    if new.model.spec.budget.average is None and bill > (1 + gates.max_change) * live_bill:
        budget = live.model.spec.budget.average
        lost = "" if budget is None else f" The live version has a budget.average of {format_money(budget)}."
        return (
            f"The new version raises the expected bill {change}, which is more than the {gates.max_change:.0%} that "
            f"gates.max_change allows, and it has no budget.average that allows the rise.{lost}"
        )
    is_dearer = bill > (1 + _BILL_MARGIN) * live_bill and not _gains_enough(new, live)
    if is_dearer and _terms(new.model.spec) == _terms(live.model.spec):
        return (
            f"The new version is clearly dearer than the live one at the same prices and limits: it raises the "
            f"expected bill {change}, with no gain to match. It was trained on {sum(new.card.rows.by_class):,} rows, "
            f"and the live one on {sum(live.card.rows.by_class):,}."
        )
    return None


def _auc_error(card: ModelCard, auc: float) -> float:
    """The standard error of a card's AUC, by the formula of Hanley and McNeil (1982)."""
    auc = max(auc, _CHANCE_AUC)
    sizes = class_quotas(np.array(card.rows.by_class), card.rows.sampled).clip(1)
    if card.past_purchases:  # only the records that hold every product count
        sizes = (sizes * min(card.past_purchases.shares)).clip(1)
    fewer, more = np.sort([sizes, sizes.sum() - sizes], axis=0)
    variances = (
        auc * (1 - auc)
        + (fewer - 1) * (auc / (2 - auc) - auc**2)
        + (more - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    ) / (fewer * more)
    return float(np.sqrt(variances).mean())


def _least_rise(new: ModelBundle, live: ModelBundle) -> float:
    """The least rise in the bill per record that is neither trifling nor chance.

    Two samples of one population give different plans, and the smaller they are, the more their bills differ. The
    larger sample sets the allowance, because a bill that rises for want of rows is what must be caught.
    """
    rows = max(new.card.rows.sampled, live.card.rows.sampled)
    in_use = max(
        each.model.prices.cost(np.flatnonzero(each.card.purchase_shares).tolist()) for each in (new, live)
    )
    full_bill = new.card.quality["everything"].spend
    return max(in_use * max(_LEAST_RISE, _PLAN_NOISE / math.sqrt(rows)), full_bill * _LEAST_RISE_OF_FULL_BILL)


def _gains_enough(new: ModelBundle, live: ModelBundle) -> bool:
    """Whether the new version's results may be worth its higher bill. An incumbent's are the same at any bill."""
    if new.model.spec.incumbent or live.model.spec.incumbent:
        return False
    ours, theirs = new.card.quality["policy"], live.card.quality["policy"]
    if ours.decision_loss is None or theirs.decision_loss is None:
        return (ours.auc or 0) > (theirs.auc or 0)
    extra_cost = (ours.spend - theirs.spend) / UNIT + ours.decision_loss - theirs.decision_loss
    return extra_cost <= _STANDARD_ERRORS * math.hypot(ours.loss_error or 0, theirs.loss_error or 0)


def _has_same_task(new: ModelBundle, live: ModelBundle) -> bool:
    """Whether the new version predicts the same classes, and may read every column that the live one may."""

    def inputs(spec: Spec) -> set[str]:
        return set(map(name_key, (*spec.observed, *spec.priced_columns)))

    ours, theirs = new.model, live.model
    return (
        name_key(ours.spec.label or "") == name_key(theirs.spec.label or "")
        and ours.spec.positive == theirs.spec.positive
        and len(ours.classes) == len(theirs.classes)
        and inputs(ours.spec) >= inputs(theirs.spec)
    )


def _terms(spec: Spec) -> tuple[object, ...]:
    """The settings that give a version a reason to spend more or less: its goal, its prices and its limits."""
    products = {
        frozenset(map(name_key, each.columns)): (each.prices, each.no_hit_price, each.fee, each.required_for)
        for each in spec.products
    }
    incumbent = spec.incumbent and (
        spec.incumbent.max_disagreement,
        spec.incumbent.confidence,
        spec.scorecard,
    )
    goal = spec.target, spec.positive, spec.decision, spec.bands and spec.bands.cutoffs, incumbent
    return goal, set(spec.observed), products, spec.backups, spec.fees, spec.budget, spec.rounds

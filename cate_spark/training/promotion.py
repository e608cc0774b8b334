"""What a new version takes over from its model folder, and whether it may go live there.

The checks that a new version must pass before it replaces the live one.

They read the out-of-fold figures on the two cards. Scoring the live version on the new history would not do in their
place: it looks too good on the rows that it was trained on, and as bad as the new version where the labels are broken.
"""

from __future__ import annotations

import logging
import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.money import UNIT, format_money
from cate_spark.config.names import name_key
from cate_spark.config.operations import Controls, Gates
from cate_spark.config.spec import Spec
from cate_spark.data.history import History
from cate_spark.data.sample import class_quotas
from cate_spark.errors import DataError
from cate_spark.model.card import Certificate, ModelBundle, ModelCard
from cate_spark.registry.store import ModelStore, Version

_STANDARD_ERRORS = 3  # a smaller difference may be chance
_CHANCE_AUC = 0.5
_AUC_MARGIN = 0.03  # a smaller fall does not matter
_SMALL_HISTORY = 0.2  # of the live version's rows; what such a history loses is not put down to chance
_AUC_RISK = 0.1  # the fall that a small history must rule out
_BILL_MARGIN = 0.1  # of the live version's bill
_TRIFLE = 0.05  # of the price of the products that either version buys
_TRIFLE_OF_FULL_BILL = 0.005
_PLAN_NOISE = 6  # measured on retrains with fresh samples; see _rise_by_chance


def reasons_to_hold_back(
    new: ModelBundle, live: ModelBundle, gates: Gates, history: History | None = None
) -> list[str]:
    """Returns the reasons why `new` should not replace `live`, as whole sentences, or an empty list.

    `history` is the one that `new` was trained on. It shows how far weights and repeated ids widen the sampling error.
    """
    worse = _worse_predictions(new, live)
    if worse and history:
        worse = _worse_predictions(new, live, history.sample(new.model.encoder)[0].design_effect)
    return [reason for reason in (worse, _higher_bill(new, live, gates)) if reason]


def _worse_predictions(new: ModelBundle, live: ModelBundle, design_effect: float = 1.0) -> str | None:
    """The reason, if the new version has no skill, or ranks records clearly worse than the live one."""
    if new.model.spec.incumbent:  # its decisions are the incumbent's, within the certified bound
        return None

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
    if _has_small_history(new, live) and fall > max(_AUC_RISK - 2 * error_of(new), 0):
        return (
            f"The new version predicts worse than the live one, and has too few rows to rule out that it is much "
            f"worse: with every product bought, {figures('everything')}. {_rows(new, live)}"
        )
    # With one selector, two policies differ by the luck of their samples. Another selector may buy the wrong things.
    spec, live_spec = new.model.spec, live.model.spec
    is_rival = spec.selector != live_spec.selector and _terms(spec) == _terms(live_spec)
    is_no_cheaper = new.model.policy.spend >= (1 - _BILL_MARGIN) * live.model.policy.spend
    if is_rival and is_no_cheaper and is_clearly_worse("policy"):
        return f"{worse}, and saves little or nothing: with what its policy buys, {figures('policy')}."
    return None


def _higher_bill(new: ModelBundle, live: ModelBundle, gates: Gates) -> str | None:
    """The reason, if the new version's expected bill is clearly higher with nothing to justify it."""
    if live.model.certificate_failed:  # it has stopped estimating, and so no longer spends what it planned
        return None
    spec, live_spec = new.model.spec, live.model.spec
    bill, live_bill = new.model.policy.spend, live.model.policy.spend
    rise, full_bill = bill - live_bill, _full_bill(new)
    has_same_terms, has_small_history = _terms(spec) == _terms(live_spec), _has_small_history(new, live)
    # Too few records to certify on cost an incumbent its saving, which may be small beside the products' prices.
    scale = live_bill if spec.incumbent and has_small_history else _price_of_products_in_use(new, live)
    if rise <= max(_TRIFLE * scale, _TRIFLE_OF_FULL_BILL * full_bill):
        return None
    may_be_chance = (
        has_same_terms
        and not has_small_history
        and full_bill <= (1 + gates.max_change) * _full_bill(live)
        and rise <= _rise_by_chance(new, live)
    )
    has_same_rows = new.replan_cache.sample_digest == live.replan_cache.sample_digest
    change = f"from {format_money(live_bill)} to {format_money(bill)} per record"

    is_past_gate = spec.budget.average is None and rise > gates.max_change * live_bill
    if is_past_gate and (has_same_rows or not may_be_chance):
        budget = live_spec.budget.average
        lost = "" if budget is None else f" The live version has a budget.average of {format_money(budget)}."
        return (
            f"The new version raises the expected bill {change}, which is more than the {gates.max_change:.0%} that "
            f"gates.max_change allows, and it has no budget.average that allows the rise.{lost}"
        )
    is_dearer = has_small_history or (rise > _BILL_MARGIN * live_bill and not may_be_chance)
    if is_dearer and has_same_terms and _prices(spec) == _prices(live_spec) and not _gains_enough(new, live):
        return (
            f"The new version is clearly dearer than the live one at the same prices and limits: it raises the "
            f"expected bill {change}, with no gain to match. {_rows(new, live)}"
        )
    return None


def _rows(new: ModelBundle, live: ModelBundle) -> str:
    rows, live_rows = (sum(each.card.rows.by_class) for each in (new, live))
    return f"It was trained on {rows:,} rows, and the live one on {live_rows:,}."


def _has_small_history(new: ModelBundle, live: ModelBundle) -> bool:
    return new.card.rows.sampled < _SMALL_HISTORY * live.card.rows.sampled


def _class_sizes(card: ModelCard) -> Ints:
    """The number of sampled records in each class."""
    return class_quotas(np.array(card.rows.by_class), card.rows.sampled)


def _auc_error(card: ModelCard, auc: float, design_effect: float) -> float:
    """The standard error of a card's AUC, by the formula of Hanley and McNeil (1982)."""
    auc = max(auc, _CHANCE_AUC)
    sizes = _class_sizes(card) / design_effect
    if card.past_purchases:  # only the records that hold every product count
        sizes *= min(card.past_purchases.shares)
    fewer, more = np.sort([sizes, sizes.sum() - sizes], axis=0).clip(1)
    variances = (
        auc * (1 - auc)
        + (fewer - 1) * (auc / (2 - auc) - auc**2)
        + (more - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    ) / (fewer * more)
    return float(np.sqrt(variances).mean())


def _full_bill(version: ModelBundle) -> float:
    return version.card.quality["everything"].spend


def _price_of_products_in_use(new: ModelBundle, live: ModelBundle) -> int:
    """The price of all the products that a version ever buys, for the version where that is higher."""
    return max(
        each.model.prices.cost(np.flatnonzero(each.card.purchase_shares).tolist()) for each in (new, live)
    )


def _rise_by_chance(new: ModelBundle, live: ModelBundle) -> float:
    """How far the bill per record can rise between two samples of one population.

    A product that barely helps is bought in one sample and not in the next, and more of them are in doubt where there
    is less evidence. For our own model, the evidence is the records outside the commonest class. An incumbent's score
    is known for every record.
    """

    def evidence(card: ModelCard) -> int:
        sizes = _class_sizes(card)
        return int(sizes.sum() - (0 if new.model.spec.incumbent else sizes.max()))

    in_doubt = min(_full_bill(new), 2 * _price_of_products_in_use(new, live))
    return _PLAN_NOISE * in_doubt / math.sqrt(max(evidence(new.card), evidence(live.card), 1))


def _gains_enough(new: ModelBundle, live: ModelBundle) -> bool:
    """Whether the new version's results may be worth its higher bill. An incumbent's are the same at any bill."""
    if new.model.spec.incumbent:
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
        name_key(ours.spec.target or "") == name_key(theirs.spec.target or "")
        and ours.spec.positive == theirs.spec.positive
        and len(ours.classes) == len(theirs.classes)
        and inputs(ours.spec) >= inputs(theirs.spec)
    )


def _terms(spec: Spec) -> tuple[object, ...]:
    """The settings, other than prices, that give a version a reason to spend more or less."""
    products = {frozenset(map(name_key, each.columns)): each.required_for for each in spec.products}
    incumbent = spec.incumbent and (
        spec.bounds,
        spec.incumbent.confidence,
        spec.scorecard,
    )
    goal = spec.target, spec.positive, spec.decision, spec.bands and spec.bands.cutoffs, incumbent
    return goal, set(spec.observed), products, spec.budget, spec.rounds


def _prices(spec: Spec) -> dict[object, object]:
    """What each product costs. A product goes by its columns, so that a new name changes nothing."""
    return {
        frozenset(map(name_key, each.columns)) or each.name: (
            each.prices,
            each.no_hit_price,
            spec.fees.get(each.fee or ""),
        )
        for each in spec.orderable
    }


log = logging.getLogger(__name__)


def live_bundle(store: ModelStore) -> ModelBundle | None:
    """The folder's live version. A damaged one counts as none, since training again is its repair."""
    if not store.live_version():
        return None
    try:
        return store.open().bundle()
    except DataError as error:
        log.warning("%s The new version inherits no rules and no cap from it.", error)
        return None


def with_controls(bundle: ModelBundle, controls: Controls) -> ModelBundle:
    return replace(bundle, model=replace(bundle.model, controls=controls))


def with_uses_counted(bundle: ModelBundle, store: ModelStore) -> ModelBundle:
    """The bundle, with the count of the versions that its records have certified carried on from the folder's."""
    if not (certificate := bundle.card.certificate):
        return bundle
    uses = 1 + max((earlier.uses for _, earlier in _on_same_records(certificate, store)), default=0)
    return replace(bundle, card=replace(bundle.card, certificate=replace(certificate, uses=uses)))


def objections(
    bundle: ModelBundle,
    store: ModelStore,
    live: ModelBundle | None,
    gates: Gates,
    history: History | None = None,
) -> list[str]:
    """A sentence for each reason why this version should not go live by itself."""
    found = reasons_to_hold_back(bundle, live, gates, history) if live else []
    if (certificate := bundle.card.certificate) and not certificate.is_exact:
        failed = [each.name for each, _ in _on_same_records(certificate, store) if each.certificate_failed]
        found += [
            f"It was certified on the same records as version {name}, whose certificate has since failed. "
            "Train on recent applicants."
            for name in failed[-1:]
        ]
    return found


def held_back(version: str, store: ModelStore, reasons: Sequence[str]) -> str:
    """The verdict on a stored version that did not go live, with the command that overrules it."""
    command = shlex.join(["cate-spark", "promote", version, "--model", str(store.folder)])
    lines = "".join(f"  {reason}\n" for reason in reasons)
    return f"Version {version} is held back.\n{lines}To make it the live one all the same, run: {command}"


def _on_same_records(certificate: Certificate, store: ModelStore) -> Iterator[tuple[Version, Certificate]]:
    for version in map(store.open, store.versions()):
        with suppress(DataError):  # a damaged version
            other = version.card().certificate
            if other and (
                other.records_digest == certificate.records_digest
                or other.history_digest == certificate.history_digest
            ):
                yield version, other

"""The checks that a new model version must pass to replace the live one, and what it inherits from earlier versions.

A bundle is one version: its model, and its card of figures. A store is the folder of all versions. A certificate is the
tested bound on how often a model decides otherwise than the user's own scorecard, the incumbent. A bill is the spend on
data for one record, and the full bill is that spend with every product (paid data) bought. Money is in millionths.
"""

from __future__ import annotations

import logging
import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from cate_spark.config.money import format_money
from cate_spark.config.names import name_key
from cate_spark.config.operations import Controls, Gates
from cate_spark.config.spec import Spec
from cate_spark.data.history import History
from cate_spark.errors import DataError
from cate_spark.model.card import Certificate, ModelBundle
from cate_spark.registry.store import ModelStore, Version
from cate_spark.training.trainer import trainer_for

_SMALL_HISTORY = 0.2  # a share of the live version's rows; with fewer, chance does not excuse worse results
BILL_MARGIN = 0.1  # a share of the live version's bill; a larger rise may have to bring better results
_TRIFLE = 0.05  # a rise in the bill is ignored up to this share of `_price_of_products_in_use`
_TRIFLE_OF_FULL_BILL = 0.005
_PLAN_NOISE = 6  # measured on retrains with fresh samples; see _rise_by_chance

log = logging.getLogger(__name__)


def objections(
    bundle: ModelBundle,
    store: ModelStore,
    live: ModelBundle | None,
    gates: Gates,
    history: History | None = None,
) -> list[str]:
    """Returns a sentence for each reason why this version should not go live, or an empty list."""
    found = reasons_to_hold_back(bundle, live, gates, history) if live else []
    certificate = bundle.card.certificate
    if certificate and not certificate.is_exact:
        failed = [each.name for each, _ in _on_same_records(certificate, store) if each.certificate_failed]
        if failed:
            found.append(
                f"It was certified on the same records as version {failed[-1]}, whose certificate has since failed. "
                "Train on recent applicants."
            )
    return found


def reasons_to_hold_back(
    new: ModelBundle, live: ModelBundle, gates: Gates, history: History | None = None
) -> list[str]:
    """Returns the reasons why `new` should not replace `live`, as whole sentences, or an empty list.

    `history` is the training data of `new`. It shows how far weights and repeated ids widen the sampling error.
    """
    worse = trainer_for(new.model.spec).worse_predictions(new, live, history)
    return [reason for reason in (worse, _higher_bill(new, live, gates)) if reason]


def held_back(version: str, store: ModelStore, reasons: Sequence[str]) -> str:
    """Returns the message that says why a version did not go live, with the commands that compare and promote it."""
    model, live = ["--model", str(store.folder)], store.live_version()
    lines = [f"Version {version} is held back.", *(f"  {reason}" for reason in reasons)]
    if live:
        command = shlex.join(
            ["cate-spark", "compare", live, version, *model, "--history", "TABLE", "--output", "DIR"]
        )
        lines.append(
            f"To set it against the live one, on records that neither was trained on, run: {command}"
        )
    command = shlex.join(["cate-spark", "promote", version, *model])
    return "\n".join([*lines, f"To make it the live one all the same, run: {command}"])


def live_bundle(store: ModelStore) -> ModelBundle | None:
    """Returns the live version, or None if it is absent or damaged. Damage must not block retraining, its repair."""
    if not store.live_version():
        return None
    try:
        return store.open().bundle()
    except DataError as error:
        log.warning("%s The new version inherits no rules and no cap from it.", error)
        return None


def with_controls(bundle: ModelBundle, controls: Controls) -> ModelBundle:
    """Returns the bundle with these purchase rules, nightly spending cap and order settings in its model."""
    return replace(bundle, model=replace(bundle.model, controls=controls))


def with_uses_counted(bundle: ModelBundle, store: ModelStore) -> ModelBundle:
    """Returns the bundle with `certificate.uses` set to the number of versions certified on the same records."""
    if not (certificate := bundle.card.certificate):
        return bundle
    uses = 1 + max((earlier.uses for _, earlier in _on_same_records(certificate, store)), default=0)
    return replace(bundle, card=replace(bundle.card, certificate=replace(certificate, uses=uses)))


def rows_sentence(new: ModelBundle, live: ModelBundle) -> str:
    """Returns a sentence such as "It was trained on 900 rows, and the live one on 50,000." about the new version."""
    rows, live_rows = (sum(each.card.rows.by_class) for each in (new, live))
    return f"It was trained on {rows:,} rows, and the live one on {live_rows:,}."


def has_far_fewer_rows(new: ModelBundle, live: ModelBundle) -> bool:
    return new.card.rows.sampled < _SMALL_HISTORY * live.card.rows.sampled


def has_same_prices(spec: Spec, other: Spec) -> bool:
    """Returns whether two versions pay alike for the products that both have."""
    ours, theirs = _prices(spec), _prices(other)
    return all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())


def _higher_bill(new: ModelBundle, live: ModelBundle, gates: Gates) -> str | None:
    """Returns a sentence if the new version's expected bill is clearly higher without justification, or else None."""
    if live.model.certificate_failed:  # it may no longer use estimated scores, so its bill is out of date
        return None
    spec, live_spec = new.model.spec, live.model.spec
    bill, live_bill = new.model.policy.spend, live.model.policy.spend
    rise, full_bill = bill - live_bill, _full_bill(new)
    has_same_terms = spec.spending_terms() == live_spec.spending_terms()
    has_small_history = has_far_fewer_rows(new, live)
    # With too few rows for a certificate the saving is lost. That rise may be small next to prices, so use the bill.
    scale = live_bill if new.card.certificate and has_small_history else _price_of_products_in_use(new, live)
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
    is_dearer = has_small_history or (rise > BILL_MARGIN * live_bill and not may_be_chance)
    is_like_for_like = has_same_terms and _prices(spec) == _prices(live_spec)
    if is_dearer and is_like_for_like and not trainer_for(spec).gains_enough(new, live):
        return (
            f"The new version is clearly dearer than the live one at the same prices and limits: it raises the "
            f"expected bill {change}, with no gain to match. {rows_sentence(new, live)}"
        )
    return None


def _full_bill(version: ModelBundle) -> float:
    """Returns the mean spend per record with every product bought."""
    return version.card.quality["everything"].spend


def _price_of_products_in_use(new: ModelBundle, live: ModelBundle) -> int:
    """Totals the prices of the products that each version buys for any record, and returns the higher total."""
    return max(
        each.model.prices.cost(np.flatnonzero(each.card.purchase_shares).tolist()) for each in (new, live)
    )


def _rise_by_chance(new: ModelBundle, live: ModelBundle) -> float:
    """Returns how far the bill can rise by chance alone, between models trained on two samples of one population.

    A product that barely helps is bought by one model and not by the other. The fewer informative records there are,
    the more products are borderline in this way.
    """
    evidence = trainer_for(new.model.spec).informative_records
    in_doubt = min(_full_bill(new), 2 * _price_of_products_in_use(new, live))
    return _PLAN_NOISE * in_doubt / math.sqrt(max(evidence(new.card), evidence(live.card), 1))


def _prices(spec: Spec) -> dict[object, object]:
    """Returns each product's (prices, no-hit price, fee), keyed by its columns so that renaming it has no effect."""
    prices: dict[object, object] = {}
    for product in spec.orderable:
        key = frozenset(map(name_key, product.columns)) or product.name
        prices[key] = product.prices, product.no_hit_price, spec.fees.get(product.fee or "")
    return prices


def _on_same_records(certificate: Certificate, store: ModelStore) -> Iterator[tuple[Version, Certificate]]:
    """Yields each stored version that was certified on the same records, with its certificate."""
    for version in map(store.open, store.versions()):
        with suppress(DataError):  # a damaged version
            other = version.card().certificate
            if other and (
                other.records_digest == certificate.records_digest
                or other.history_digest == certificate.history_digest
            ):
                yield version, other

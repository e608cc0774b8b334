"""What a new version takes over from its model folder, and whether it may go live there."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from cate_spark.errors import DataError
from cate_spark.features.history import History
from cate_spark.io.registry.folder import ModelStore, Version
from cate_spark.model.card import Certificate, ModelBundle
from cate_spark.spec.operations import Controls, Gates
from cate_spark.training.promotion import reasons_to_hold_back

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

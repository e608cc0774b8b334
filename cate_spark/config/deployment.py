"""Joins a stored version and a config into what a run uses, and refuses a pair that disagrees."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from cate_spark.conditions.condition import Condition
from cate_spark.config.controls import Layer, dropped_controls
from cate_spark.config.differences import Differences, differences
from cate_spark.errors import CateError, ConfigError
from cate_spark.io.locations import list_files
from cate_spark.io.registry.folder import Deployment, ModelStore
from cate_spark.spec import Spec
from cate_spark.spec.mapping import to_mapping
from cate_spark.spec.names import name_key
from cate_spark.spec.operations import Operations

if TYPE_CHECKING:
    from cate_spark.config import Config


def deploy(config: Config, store: ModelStore, name: str | None, night_before: Layer | None) -> Deployment:
    version = store.open(name)
    model = version.model()
    spec, configured = model.spec, _configured(config, model.spec)
    replaced = list(_rolled_back_from(store))
    found = differences(configured, spec)
    _require_agreement(found, version.name, bool(name) or any(_matches(config, each) for each in replaced))

    others = [configured.resolve(spec.priced_columns), spec, *replaced]
    operations = config.operations_for(spec, to_mapping(spec, model.controls), others)
    if night_before:
        _require_controls(operations, config.operations_for(spec, night_before, others))
    warnings = list(_audit_columns_in_rules(operations, [*spec.audit_only, *configured.audit_only]))
    if keys := [*found.decisions, *found.training]:
        warnings.insert(
            0, f"The config differs from the model in {', '.join(keys)}. The model's own values apply."
        )
    return Deployment(version, model, operations, tuple(warnings))


def _configured(config: Config, stored: Spec) -> Spec:
    """The config's spec, with its points table if that file is here. A run needs only the model's copy."""
    spec = config.spec(stored)
    if not (spec.incumbent and spec.incumbent.scorecard) or (
        config.is_partial and spec.incumbent == stored.incumbent
    ):
        return spec
    try:
        list_files(spec.incumbent.scorecard)
    except CateError:
        return spec
    return config.spec_with_points(stored)


def _rolled_back_from(store: ModelStore) -> Iterator[Spec]:
    for name in store.rolled_back():
        with suppress(CateError):  # it has been deleted, or is damaged
            yield store.open(name).model().spec


def _matches(config: Config, stored: Spec) -> bool:
    try:
        return not differences(_configured(config, stored), stored).decisions
    except ConfigError:
        return False


def _require_agreement(found: Differences, version: str, is_chosen: bool) -> None:
    faults = found.prices[:10]
    if found.decisions and not is_chosen:
        faults.append(
            f"The config differs from version {version} in {', '.join(found.decisions)}, so the version would not "
            "decide or order as the config says."
        )
    if faults:
        raise ConfigError(
            "\n".join([*faults, "Run `replan` or `train` with this config, or change the config back."])
        )


def _require_controls(tonight: Operations, carried_on: Operations) -> None:
    if keys := list(dropped_controls(tonight, carried_on)):
        them, lifts = "them" if keys[1:] else "it", " ".join(f"--set {key}=null" for key in keys)
        raise ConfigError(
            f"The night before had {' and '.join(keys)}, and neither the version nor tonight's config has {them}, so "
            f"nothing was ordered. Put {them} in the config, or lift {them} on purpose with {lifts}."
        )


def _audit_columns_in_rules(operations: Operations, audit_only: Sequence[str]) -> Iterator[str]:
    """A warning for each, as such a column is meant to have no say in what is bought."""
    columns = list({name_key(name): name for name in audit_only}.values())
    for product, rule in operations.rules.items():
        for key, sql in (("eligible", rule.eligible), ("required", rule.required)):
            for column in Condition(sql, columns).names if sql else ():
                yield (
                    f"rules.{product}.{key} reads {column!r}, which is audit_only. The model never sees that "
                    "column, but through this rule it decides what is bought."
                )

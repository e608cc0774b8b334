"""Turns a YAML config into the Spec that a model is learnt from, and the Operations under which it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from cate_spark.config.mapping import to_mapping
from cate_spark.config.operations import Operations
from cate_spark.config.spec import Spec
from cate_spark.config_file import controls
from cate_spark.config_file.decisions import check_direction, with_points_table
from cate_spark.config_file.deployment import deploy
from cate_spark.config_file.layers import apply_override, over_stored, read_document, with_stored_costs
from cate_spark.config_file.schema import TARGET_KEYS, OperationSettings, Paths, SpecSettings, validate
from cate_spark.config_file.translate import to_operations, to_spec
from cate_spark.errors import ConfigError
from cate_spark.model.model import Model
from cate_spark.policy.rules import numbered_rules
from cate_spark.registry.store import Deployment, ModelStore

__all__ = ["Config", "load_config", "to_mapping"]


@dataclass(frozen=True)
class Config:
    """A config file, with the command line's `--set` overrides still to be applied."""

    document: Mapping[str, Any]
    overrides: tuple[str, ...] = ()

    @property
    def is_partial(self) -> bool:
        return not any(key in self.document for key in TARGET_KEYS)

    def overridden(self, *overrides: str) -> Config:
        return Config(self.document, (*self.overrides, *overrides))

    def spec(self, stored: Spec | None = None) -> Spec:
        """What a partial config leaves out comes from the `stored` model's."""
        if stored and self.is_partial:
            mapping = with_stored_costs(self._with_overrides(over_stored(to_mapping(stored), self.document)))
        else:
            mapping = self._with_overrides(self.document)
        return to_spec(validate(SpecSettings, mapping))

    def spec_with_points(self, stored: Spec | None = None) -> Spec:
        """The spec with its points table. That is read from its file, unless only the `stored` model names the file."""
        spec = self.spec(stored)
        now, before = spec.incumbent, stored and stored.incumbent
        if now and before and self.is_partial and now.scorecard == before.scorecard:
            return replace(spec, incumbent=replace(now, points=before.points))
        return with_points_table(spec, self.operations.text)

    def training_spec(self, stored: Spec | None = None) -> Spec:
        """The spec for a new version, which must say all that the version needs."""
        check_direction(self.spec(stored))
        return self.spec_with_points(stored)

    @property
    def operations(self) -> Operations:
        """The config's own settings, with nothing inherited."""
        return to_operations(self._operation_settings(controls.merged(self._layers)))

    def operations_for(
        self, spec: Spec, earlier: Mapping[str, Any] | None = None, others: Sequence[Spec] = ()
    ) -> Operations:
        """The settings for a model of this resolved spec, which inherits the controls of an `earlier` config in full.

        The rules come under the spec's own product names. The config may name a product as any of `others` does.
        """
        own = self.operations  # which also validates the layers
        if spec.id and not own.orders.ledger:
            raise ConfigError(
                "orders.ledger: false is for a model with no `id`. With one, the ledger is always kept, so that "
                "nothing is paid for twice. Leave the key out."
            )
        sections = controls.inherited_by(spec, earlier, self._layers, others)
        operations = to_operations(self._operation_settings(sections))
        numbered_rules(operations.rules, spec)  # which refuses a rule that a backup cannot have
        return replace(operations, orders=replace(operations.orders, ledger=True)) if spec.id else operations

    def operations_after(self, live: Model | None, spec: Spec) -> Operations:
        """The settings for a new version of this resolved spec, which inherits the controls of the `live` one."""
        return self.operations_for(spec, to_mapping(live.spec, live.controls) if live else None)

    def deploy(
        self, store: ModelStore, name: str | None = None, night_before: Mapping[str, Any] | None = None
    ) -> Deployment:
        """The named version, or the live one, with this config laid over its controls, if the two agree.

        `night_before` is the config, in full, of the latest run into the same output folder.
        """
        return deploy(self, store, name, night_before)

    @property
    def paths(self) -> Paths:
        return self._operation_settings(controls.merged(self._layers)).paths

    @property
    def _layers(self) -> list[Mapping[str, Any]]:
        changes = (each for each in self.overrides if each.strip().startswith(controls.SECTIONS))
        return [self.document, *(apply_override({}, each) for each in changes)]

    def _operation_settings(self, sections: Mapping[str, Any]) -> OperationSettings:
        return validate(OperationSettings, {**self._with_overrides(self.document), **sections})

    def _with_overrides(self, mapping: Mapping[str, Any]) -> Mapping[str, Any]:
        return reduce(apply_override, self.overrides, mapping)


def load_config(path: str | None, overrides: Sequence[str] = ()) -> Config:
    return Config(read_document(path) if path else {}, tuple(overrides))

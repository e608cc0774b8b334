"""The Config class: a config file, and the Spec, Operations and Deployment that come from it.

A partial config has neither `label` nor `incumbent`, and takes what it leaves out from a stored model. Controls are the
rules, nightly cap and `orders` that a version stores. A resolved spec is one that `Spec.resolve` has returned.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from cate_spark.config.mapping import to_mapping
from cate_spark.config.operations import Operations
from cate_spark.config.spec import Spec
from cate_spark.config_file import controls
from cate_spark.config_file.differences import differences
from cate_spark.config_file.layers import apply_override, over_stored, read_document, with_stored_costs
from cate_spark.config_file.schema import TARGET_KEYS, OperationSettings, Paths, validate
from cate_spark.config_file.translate import check_direction, to_operations, to_spec
from cate_spark.errors import CateError, ConfigError
from cate_spark.model.model import Model
from cate_spark.policy.rules import numbered_rules
from cate_spark.readers.points_table import read_points_table
from cate_spark.registry.store import Deployment, ModelStore
from cate_spark.storage.locations import list_files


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
        """Returns the spec, without its points table. What a partial config leaves out comes from the `stored` one."""
        if stored and self.is_partial:
            laid_over = self._with_overrides(over_stored(to_mapping(stored), self.document))
            return to_spec(with_stored_costs(laid_over))
        return to_spec(self._with_overrides(self.document))

    def spec_with_points(self, stored: Spec | None = None) -> Spec:
        """Returns the spec with its points table, read from its file unless only the `stored` spec names the file."""
        spec = self.spec(stored)
        now, before = spec.incumbent, stored and stored.incumbent
        if now and before and self.is_partial and now.scorecard == before.scorecard:
            return replace(spec, incumbent=replace(now, points=before.points))
        text = self.operations.text
        if not (now and now.scorecard):
            return spec
        points = read_points_table(now.scorecard, text, spec.special_values)
        return replace(spec, incumbent=replace(now, points=points))

    def training_spec(self, stored: Spec | None = None) -> Spec:
        """Returns the spec for a new version, with its points table, and with a known direction of its score."""
        check_direction(self.spec(stored))
        return self.spec_with_points(stored)

    @property
    def operations(self) -> Operations:
        """The config's own settings, with nothing inherited."""
        return to_operations(self._operation_settings(controls.merged(self._layers)))

    def operations_for(
        self, spec: Spec, earlier: Mapping[str, Any] | None = None, others: Sequence[Spec] = ()
    ) -> Operations:
        """Returns the settings for a model of this resolved spec, inheriting controls from an `earlier` full config.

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
        """Returns the settings for a new version of this resolved spec, which inherits the `live` one's controls."""
        return self.operations_for(spec, to_mapping(live.spec, live.controls) if live else None)

    def deploy(
        self, store: ModelStore, name: str | None = None, night_before: Mapping[str, Any] | None = None
    ) -> Deployment:
        """Returns the named version, or the live one, with this config laid over its controls, if the two agree.

        `night_before` is the config, in full, of the latest run into the same output folder.
        """
        version = store.open(name)
        model = version.model()
        spec, configured = model.spec, self._spec_to_compare(model.spec)
        replaced = list(_rolled_back_from(store))
        found = differences(configured, spec)
        found.require_agreement(version.name, is_chosen=bool(name) or any(map(self._decides_as, replaced)))

        others = [configured.resolve(spec.priced_columns), spec, *replaced]
        operations = self.operations_for(spec, to_mapping(spec, model.controls), others)
        if night_before:
            controls.require_controls(operations, self.operations_for(spec, night_before, others))
        warnings = list(controls.audit_warnings(operations, [*spec.audit_only, *configured.audit_only]))
        if keys := ", ".join([*found.decisions, *found.training]):
            warnings.insert(0, f"The config differs from the model in {keys}. The model's own values apply.")
        return Deployment(version, model, operations, tuple(warnings))

    @property
    def paths(self) -> Paths:
        return self._operation_settings(controls.merged(self._layers)).paths

    def _spec_to_compare(self, stored: Spec) -> Spec:
        """Returns the spec, with its points table if that file is here. A run needs only the model's copy."""
        spec = self.spec(stored)
        is_inherited = self.is_partial and spec.incumbent == stored.incumbent
        if is_inherited or not (spec.incumbent and spec.incumbent.scorecard):
            return spec
        try:
            list_files(spec.incumbent.scorecard)
        except CateError:
            return spec
        return self.spec_with_points(stored)

    def _decides_as(self, stored: Spec) -> bool:
        try:
            return not differences(self._spec_to_compare(stored), stored).decisions
        except ConfigError:
            return False

    @property
    def _layers(self) -> list[Mapping[str, Any]]:
        """The file's keys, and then those of each override that sets a control."""
        changes = (each for each in self.overrides if each.strip().startswith(controls.SECTIONS))
        return [self.document, *(apply_override({}, each) for each in changes)]

    def _operation_settings(self, sections: Mapping[str, Any]) -> Any:
        return validate(OperationSettings, {**self._with_overrides(self.document), **sections})

    def _with_overrides(self, mapping: Mapping[str, Any]) -> Mapping[str, Any]:
        return reduce(apply_override, self.overrides, mapping)


def load_config(path: str | None, overrides: Sequence[str] = ()) -> Config:
    return Config(read_document(path) if path else {}, tuple(overrides))


def _rolled_back_from(store: ModelStore) -> Iterator[Spec]:
    """Yields the spec of each version that was live until a rollback."""
    for name in store.rolled_back():
        with suppress(CateError):  # it has been deleted, or is damaged
            yield store.open(name).model().spec

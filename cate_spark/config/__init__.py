"""YAML in; out come the Spec that a model stores and the Operations that each run reads afresh."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from cate_spark.config.decisions import with_points_table
from cate_spark.config.document import read_document
from cate_spark.config.layers import apply_override, over_stored, with_stored_costs
from cate_spark.config.schema import TARGET_KEYS, OperationSettings, Paths, SpecSettings, validate
from cate_spark.config.translate import to_operations, to_spec
from cate_spark.spec import Spec
from cate_spark.spec.mapping import to_mapping
from cate_spark.spec.operations import Operations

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

    def training_spec(self, stored: Spec | None = None) -> Spec:
        """With the incumbent's points table: from the file, unless only the `stored` model names that."""
        spec = self.spec(stored)
        now, before = spec.incumbent, stored and stored.incumbent
        if now and before and self.is_partial and now.scorecard == before.scorecard:
            return replace(spec, incumbent=replace(now, points=before.points))
        return with_points_table(spec, self.operations.text)

    @property
    def operations(self) -> Operations:
        return to_operations(validate(OperationSettings, self._with_overrides(self.document)))

    @property
    def paths(self) -> Paths:
        return validate(OperationSettings, self._with_overrides(self.document)).paths

    def _with_overrides(self, mapping: Mapping[str, Any]) -> Mapping[str, Any]:
        return reduce(apply_override, self.overrides, mapping)


def load_config(path: str | None, overrides: Sequence[str] = ()) -> Config:
    return Config(read_document(path) if path else {}, tuple(overrides))

"""The config's rules and overrides for single records that have a given set of fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from cate_spark.conditions.condition import Condition
from cate_spark.conditions.views import Field, Records, View
from cate_spark.config.names import match_names, require_names
from cate_spark.config.operations import Rule
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import naming
from cate_spark.data.single_cells import as_column
from cate_spark.errors import DataError
from cate_spark.online.record import Fields, Record
from cate_spark.policy.overrides import OverrideList
from cate_spark.policy.rules import dated_columns

Test = Callable[[Records], bool]

_CACHED_VIEWS = 4096


class FieldLayout:
    """What follows from a record's field names: the config's spelling of each, and the conditions bound to them."""

    def __init__(
        self, spec: Spec, rules: Mapping[int, Rule], overrides: OverrideList, names: Sequence[str]
    ) -> None:
        if odd := [name for name in names if not isinstance(name, str)]:
            raise DataError(
                f"The record has the field {odd[0]!r}, whose name is not text. Name it by its column."
            )
        self._primary_of = spec.primary_of
        known = [
            *filter(None, [spec.id]),
            *spec.free_columns,
            *spec.optional_columns,
            *dated_columns(spec, rules),
        ]
        require_names(spec.free_columns, names, "The record")
        spellings = match_names(known, names)
        self.renamed = {spelling: name for name, spelling in spellings.items() if spelling != name}
        # A product's columns and status are empty until its answer is added. Any other field must be there.
        columns = list(
            dict.fromkeys([*(self.renamed.get(name, name) for name in names), *spec.optional_columns])
        )
        self.names: list[str] = []  # those that the conditions read

        def bind(sql: str) -> Test:
            condition = Condition(sql, columns)
            self.names += condition.names
            return condition.for_one_record(spec.exact_text, "the record")

        self.eligible = {source: bind(rule.eligible) for source, rule in rules.items() if rule.eligible}
        self.required = {source: bind(rule.required) for source, rule in rules.items() if rule.required}
        self._overrides, self._statuses = [bind(each.when) for each in overrides.items], overrides.statuses
        self._bought = overrides.bought

    def met_overrides(self, record: Record) -> list[int]:
        """Returns the overrides whose conditions are true, whether or not the record holds the products they read."""
        if not self._overrides:
            return []
        known = {name: self._status(record, source) for source, name in self._statuses.items()}
        if record.no_hits:
            no_hits = record.held - {self._primary_of[source] for source in record.answered - record.no_hits}
            known |= {name: None for name, product in self._bought.items() if product in no_hits}
        fields = FieldViews({**record.fields, **known} if known else record.fields)
        return [number for number, is_met in enumerate(self._overrides) if is_met(fields)]

    def _status(self, record: Record, source: int) -> str | None:
        """Returns a source's status as `OverrideList.evaluate` sees it."""
        product = self._primary_of[source]
        if source not in (record.held if source == product else record.answered):
            return None
        return "no_hit" if source in record.no_hits or product in record.without_data else "hit"


class FieldViews(Records):
    """One record's fields, in the form in which conditions read a table."""

    def __init__(self, fields: Fields) -> None:
        self.size, self._fields = 1, fields

    def view(self, field: Field, view: View) -> np.ndarray:
        cell = self._fields.get(field.column)
        if view in ("number", "flag") and type(cell) in (int, float) and abs(cell) < 2**63:  # type: ignore[arg-type]
            return np.array([cell], float)
        return (_cached_view if isinstance(cell, str | int | None) else _view)(cell, field, view)


def _view(cell: object, field: Field, view: View) -> np.ndarray:
    with naming(field.column):
        column = as_column(cell)
    return Records({field.column: column}, 1).view(field, view)


_cached_view = lru_cache(_CACHED_VIEWS, typed=True)(_view)

"""The config's `overrides`: conditions beside the score, such as "no file: refer", of which the first true one decides.

One that reads only free columns decides before anything is bought. One that reads a product (paid data) is tried once
the record holds that product, which the record must therefore buy before it can get a better band (decision).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.conditions.condition import Condition
from cate_spark.config.names import by_name_key, match_names, name_key
from cate_spark.config.operations import Override
from cate_spark.config.spec import Spec
from cate_spark.data.cell_tables import overlay
from cate_spark.data.encoder import Cells, EncodedBatch
from cate_spark.errors import ConfigError

NO_OVERRIDE = -1
BY_OVERRIDE, BY_MODEL = "override", "model"  # values of the output column `decided_by`
_MISSPELT = 0.9  # this alike are `declined` and `decline`, but not `tier_1` and `tier_2`


@dataclass(frozen=True, eq=False)
class OverrideList:
    """The overrides of one model, for a table that has these `columns` besides any that the config names."""

    spec: Spec
    items: tuple[Override, ...]
    columns: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def conditions(self) -> list[Condition]:
        """The parsed conditions, which name the config's columns as the config spells them."""
        known = [*filter(None, [self.spec.id]), *self.spec.free_columns, *self.spec.optional_columns]
        in_table = set(match_names(known, self.columns).values())
        others = [name for name in self.columns if name not in in_table]
        return [Condition(each.when, [*known, *others]) for each in self.items]

    @property
    def names(self) -> list[str]:
        """The columns that the conditions read."""
        return list(dict.fromkeys(name for each in self.conditions for name in each.names))

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Every decision that a record can get: the bands, and then the overrides' own."""
        labels: dict[str, str] = {}
        for label in (*self._bands, *(each.decision for each in self.items)):
            labels.setdefault(name_key(label), label)
        return tuple(labels.values())

    @cached_property
    def decisions(self) -> Ints:
        """Each override's decision, as an index into `labels`."""
        keys = list(map(name_key, self.labels))
        return np.array([keys.index(name_key(each.decision)) for each in self.items], np.intp)

    def final_decisions(self, by_model: Ints, override: Ints) -> Ints:
        """Returns each record's index into `labels`: its override's decision, or else the model's."""
        return np.where(override == NO_OVERRIDE, by_model, self.decisions[override])

    @cached_property
    def reasons(self) -> list[str | None]:
        """Each override's reason. Its condition stands in, if it has none and its decision must have reasons."""
        explained = self.spec.explained_decisions if self.spec.reasons and self._bands else ()
        pairs = zip(self.items, self.decisions, strict=True)
        return [each.reason or (each.when if decision in explained else None) for each, decision in pairs]

    @cached_property
    def reads(self) -> Flags:
        """Which products each condition reads, by a column, a status or a date, as [override, product]."""
        spec, primary_of = self.spec, self.spec.primary_of
        owners = {name_key(name): [p] for p, each in enumerate(spec.products) for name in each.columns}
        for markers in (spec.marker_columns("status"), spec.marker_columns("as_of")):
            owners |= {name_key(name): [primary_of[source]] for source, name in markers.items()}
        if spec.score_column:
            owners[name_key(spec.score_column)] = list(range(len(spec.products)))
        reads = np.zeros((len(self), len(spec.products)), bool)
        for row, condition in zip(reads, self.conditions, strict=True):
            for name in (*condition.names, *condition.missing):
                row[owners.get(name_key(name), [])] = True
        return reads

    @cached_property
    def required_for(self) -> Flags:
        """Which products a record must hold to get each band, as [product, band], so that it escapes no override."""
        bands, own = np.arange(len(self._bands)), self.decisions[:, None]
        is_better = bands < own if self.spec.higher_is_worse else bands > own
        return self.reads.T @ (is_better | (own >= len(bands)))

    @cached_property
    def always_required(self) -> Flags:
        """Which products every record must hold, as they are read by an override whose decision is not a band."""
        return self.reads.T @ (self.decisions >= len(self._bands))

    def check(self) -> None:
        """Raises ConfigError for a misspelt band, a condition that needs Spark, or bands with no known direction."""
        for label in self.labels[len(self._bands) :]:
            if alike := get_close_matches(name_key(label), bands := by_name_key(self._bands), 1, _MISSPELT):
                raise ConfigError(
                    f"overrides: the decision {label!r} is not a band, but is much like one. Did you mean "
                    f"{bands[alike[0]]!r}? If not, give it a name of its own."
                )
        for number, condition in enumerate(self.conditions):
            names = [*condition.names, *condition.missing]
            if Condition(condition.sql, names).needs_spark(self._exact(names)):
                raise ConfigError(
                    f"overrides: {condition.sql!r} cannot run without Spark, and an override must also run in `load`. "
                    "Rewrite it with the functions in docs/reference/conditions.md, or work it out in a column of "
                    "your table."
                )
            is_band = self.decisions[number] < len(self._bands)
            if is_band and self.reads[number].any() and not self.spec.has_direction:
                raise ConfigError(
                    f"bands.best: is needed with the override {condition.sql!r}, because its data must be bought for "
                    f"every better band. Add `best: {self._bands[0]}` or `best: {self._bands[-1]}` under `bands`."
                )

    def require_columns(self) -> None:
        """Raises DataError if a condition reads a column that neither the config nor the table has."""
        for condition in self.conditions:
            condition.require_columns()

    def planned_spec(self) -> Spec:
        """Returns the spec to train with, whose products say for which bands these overrides require them."""
        products = (
            replace(product, required_by_overrides=tuple(np.array(self._bands)[flags].tolist()))
            for product, flags in zip(self.spec.products, self.required_for, strict=True)
        )
        return replace(self.spec, products=tuple(products))

    def evaluate(self, cells: Cells, batch: EncodedBatch) -> MetOverrides | None:
        """Returns which records meet each condition, or None if there are no overrides.

        A column that `cells` lacks is empty. Each `<product>_status` comes from `batch`, which knows of every no-hit.
        A no-hit's columns are empty too, so that a vendor's code such as 9003 never decides a record as a value.
        """
        if not self:
            return None
        size, exact = len(batch), self._exact(self.names)
        own = {name: cells[name] if name in cells else pa.nulls(size, pa.string()) for name in self.names}
        own |= {
            name: overlay(batch.no_hit[product], None, own[name]) for name, product in self.bought.items()
        }
        own |= {name: _statuses(self.spec, batch, source) for source, name in self.statuses.items()}
        return MetOverrides(self, np.array([each.evaluate(own, size, exact) for each in self.conditions]))

    @cached_property
    def bought(self) -> dict[str, int]:
        """The products' columns that the conditions read, each with the number of its product."""
        owners = {name: number for number, each in enumerate(self.spec.products) for name in each.columns}
        return {name: owners[name] for name in self.names if name in owners}

    @cached_property
    def statuses(self) -> dict[int, str]:
        """The status columns that the conditions read, by the number of their product or backup."""
        return {
            source: name for source, name in self.spec.marker_columns("status").items() if name in self.names
        }

    @property
    def _bands(self) -> tuple[str, ...]:
        return self.spec.bands.labels if self.spec.bands else ()

    def _exact(self, names: Iterable[str]) -> set[str]:
        exact = by_name_key(self.spec.exact_text)
        return {name for name in names if name_key(name) in exact}


@dataclass(frozen=True, eq=False)
class MetOverrides:
    """Which records of a batch meet each override's condition, whether or not they hold the products that it reads."""

    overrides: OverrideList
    is_met: Flags  # [override, record]

    def take(self, records: Ints) -> MetOverrides:
        return replace(self, is_met=self.is_met.take(records, axis=1))

    @property
    def stops_buying(self) -> Flags:
        """Which records meet an override that reads only free columns, and so buy nothing at all."""
        return ~self.overrides.reads.any(axis=1) @ self.is_met

    def first(self, held: Flags) -> Ints:
        """Returns each record's first override that is true on the [product, record] data `held`, or NO_OVERRIDE."""
        is_true = self.is_met & ~(self.overrides.reads @ ~held)
        return np.where(is_true.any(axis=0), is_true.argmax(axis=0), NO_OVERRIDE)


def _statuses(spec: Spec, batch: EncodedBatch, source: int) -> pa.Array:
    """Returns a source's status as hit, no_hit or null. If a backup answered in its place, it has the backup's."""
    product = spec.primary_of[source]
    is_answered = batch.held[product] if source == product else batch.answered[source]
    is_no_hit = batch.answered_no_hit[source] | batch.without_data[product]
    return pa.array(["hit", "no_hit"]).take(pa.array(is_no_hit.view(np.int8), mask=~is_answered))

"""Scoring without a ledger of earlier orders: the code shared by the Python API's `load` and CateModel.

The config's rules say for whom a product (paid data) may or must be bought, and when its data is too old to use.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags
from cate_spark.conditions.condition import Condition
from cate_spark.config.names import match_names
from cate_spark.config.operations import Controls, Rule
from cate_spark.data.encoder import Cells, RowErrors
from cate_spark.ledger.orders import day_number
from cate_spark.model.columns import plan_columns
from cate_spark.model.decide import decide
from cate_spark.model.model import Decisions, Model
from cate_spark.policy.overrides import OverrideList
from cate_spark.policy.record_state import RecordState
from cate_spark.policy.rules import (
    apply_rules,
    dated_columns,
    max_ages,
    numbered_rules,
    read_dates,
    rule_conditions,
    without_stale_data,
)


@dataclass(frozen=True, eq=False)
class ModelWithRules:
    """A model with the rules and overrides that it must obey, for a table that has these `columns`."""

    model: Model
    controls: Controls  # the part of the config that has the rules
    columns: Sequence[str]
    today: date = field(default_factory=date.today)

    @cached_property
    def rules(self) -> dict[int, Rule]:  # by product number
        return numbered_rules(self.controls.rules, self.model.spec)

    @cached_property
    def conditions(self) -> dict[str, Condition]:  # the rules' parsed SQL conditions, by name
        return {alias: Condition(sql, self.columns) for alias, sql in rule_conditions(self.rules).items()}

    @cached_property
    def overrides(self) -> OverrideList:
        return OverrideList(self.model.spec, self.controls.overrides, self.columns)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """A map from each column name that `decide` expects to the table's spelling, such as {'income': 'INCOME'}."""
        spec = self.model.spec
        own = [
            *spec.free_columns,
            *spec.optional_columns,
            *dated_columns(spec, self.rules),
            *self.overrides.names,
        ]
        in_rules = {name: name for condition in self.conditions.values() for name in condition.names}
        return in_rules | match_names(own, self.columns)

    def decide(self, cells: Cells, row_errors: RowErrors) -> Decisions:
        """Returns each readable record's prediction and products to buy. Unreadable ones are noted in `row_errors`."""
        spec, size = self.model.spec, len(row_errors.refused)
        batch, _ = self.model.encoder.encode(cells, row_errors=row_errors)
        held, max_age = batch.answered.copy(), max_ages(spec, self.rules)
        for product, days in read_dates(spec, cells, held, row_errors).items():
            held[product] &= ~(day_number(self.today) - days > max_age[product])
        batch = without_stale_data(spec, batch, held, is_stale=bool((held != batch.answered).any()))

        exact = set(match_names(spec.exact_text, self.columns).values())
        state = RecordState.fresh(held, self.model.prices, spec.rounds, batch.price_levels)
        state = apply_rules(
            state, self.rules, lambda alias: self.conditions[alias].evaluate(cells, size, exact)
        )
        state = state.with_overrides(self.overrides.evaluate(cells, batch))
        if row_errors.refused.any():
            accepted = np.flatnonzero(~row_errors.refused)
            batch, state = batch.take(accepted), state.take(accepted)
        return decide(self.model, batch, state)

    def plan_columns(self, decisions: Decisions, deferred: Flags) -> dict[str, pa.Array]:
        """Returns the `plans/` table's columns, a row per product to buy. `deferred` flags records over a spend cap."""
        lines, columns = decisions.lines, plan_columns(self.model, decisions)
        waits = deferred[lines.record] & lines.is_order
        return columns | {
            "action": pc.if_else(waits, "deferred", columns["action"]),
            "order_id": pa.nulls(len(waits), pa.string()),
            "attempt": pa.array(lines.is_order & ~waits).cast(pa.int32()),
        }

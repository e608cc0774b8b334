"""The conditions of tonight's rules, bound to the columns that the night reads."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from cate_spark.arrays import Flags
from cate_spark.conditions.condition import Condition
from cate_spark.features.encoder import Cells
from cate_spark.policy.rules import rule_conditions
from cate_spark.spec.names import match_names
from cate_spark.spec.operations import Rule


@dataclass(frozen=True, eq=False)
class RuleConditions:
    """The step evaluates the conditions itself, but for those that use SQL which only Spark has."""

    own: Mapping[str, Condition]  # by alias
    by_spark: Mapping[str, Condition]
    exact: Collection[str]  # the columns that equal only their own text

    @classmethod
    def of(
        cls, rules: Mapping[int, Rule], columns: Sequence[str], exact_text: Collection[str]
    ) -> RuleConditions:
        """Refuses a condition that reads a column which is not among these."""
        conditions = {alias: Condition(sql, columns) for alias, sql in rule_conditions(rules).items()}
        exact = set(match_names(exact_text, columns).values())
        by_spark = {alias: each for alias, each in conditions.items() if each.needs_spark(exact)}
        return cls(
            {alias: each for alias, each in conditions.items() if alias not in by_spark}, by_spark, exact
        )

    @property
    def names(self) -> list[str]:
        """The columns that any of them reads."""
        return _names([*self.own.values(), *self.by_spark.values()])

    @property
    def names_for_spark(self) -> list[str]:
        return _names(self.by_spark.values())

    def with_nested_for_spark(self, types: Mapping[str, pa.DataType]) -> RuleConditions:
        """Leaves to Spark the conditions that read a column of lists, maps or structs."""
        nested = {name for name, kind in types.items() if pa.types.is_nested(kind)}
        moved = {alias: each for alias, each in self.own.items() if nested.intersection(each.names)}
        own = {alias: each for alias, each in self.own.items() if alias not in moved}
        return RuleConditions(own, {**self.by_spark, **moved}, self.exact)

    def evaluate(self, cells: Cells, size: int) -> dict[str, Flags]:
        """Returns the answers to its `own` conditions. A column that `cells` lacks is empty."""
        cells = {name: cells[name] if name in cells else pa.nulls(size, pa.string()) for name in self.names}
        return {alias: condition.evaluate(cells, size, self.exact) for alias, condition in self.own.items()}


def _names(conditions: Collection[Condition]) -> list[str]:
    return list(dict.fromkeys(name for condition in conditions for name in condition.names))

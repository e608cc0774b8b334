"""The config's `rules`, as conditions to ask of a table, and as their effect on the records' state."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from cate_spark.arrays import Flags
from cate_spark.policy.record_state import INELIGIBLE, UNAVAILABLE, RecordState
from cate_spark.spec.operations import Rule


def rule_conditions(rules: Mapping[int, Rule]) -> dict[str, str]:
    """The SQL of the rules, which go by product, under the aliases `eligible<product>` and `required<product>`."""
    return {
        f"{kind}{product}": condition
        for product, rule in rules.items()
        for kind, condition in (("eligible", rule.eligible), ("required", rule.required))
        if condition
    }


def apply_rules(state: RecordState, rules: Mapping[int, Rule], answer: Callable[[str], Flags]) -> RecordState:
    """Changes `state`, and returns it. `answer` gives the records' answers to the condition with an alias."""
    for product, rule in rules.items():
        if rule.eligible:
            state.forbid(product, ~answer(f"eligible{product}"), INELIGIBLE)
        if not rule.available:
            state.forbid(product, True, UNAVAILABLE)
        if rule.required:
            state.required[product] = answer(f"required{product}")
    return state

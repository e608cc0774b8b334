"""The config's `rules`, as conditions to ask of a table, and as their effect on the records' state."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.policy.record_state import INELIGIBLE, UNAVAILABLE, RecordState
from cate_spark.spec import Spec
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
        if product >= len(state.standing):  # a backup, which is not ordered when history is replayed
            continue
        if rule.eligible:
            state.forbid(product, ~answer(f"eligible{product}"), INELIGIBLE)
        if not rule.available:
            state.forbid(product, True, UNAVAILABLE)
        if rule.required:
            state.required[product] = answer(f"required{product}")
    return state


def max_ages(spec: Spec, rules: Mapping[int, Rule]) -> Floats:
    """[orderable], in days; infinite where data never goes stale."""
    ages = np.full(len(spec.orderable), np.inf)
    for product, rule in rules.items():
        ages[product] = rule.max_age_days or np.inf
    return ages

"""The config's `rules`, as conditions to ask of a table, and as their effect on the records' state.

The age of bought data, and records without the data that `max_age_days` has made stale.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.config.operations import Rule
from cate_spark.config.spec import Spec
from cate_spark.data.cells import to_days
from cate_spark.data.encoder import Cells, Encoded, RowErrors
from cate_spark.errors import ConfigError
from cate_spark.policy.record_state import INELIGIBLE, UNAVAILABLE, RecordState


def read_dates(spec: Spec, cells: Cells, held: Flags, row_errors: RowErrors) -> dict[int, Floats]:
    """The days since 1970 in each product's `<product>_as_of` column, where the records have one."""
    dates = {}
    for product, name in spec.marker_columns("as_of").items():
        if name in cells:
            days, unreadable = to_days(cells[name])
            row_errors.add(unreadable & held[product], name, "{} is not a date like 2025-01-31", cells[name])
            dates[product] = np.floor(days)
    return dates


def without_stale_data(spec: Spec, batch: Encoded, held: Flags, is_stale: bool) -> Encoded:
    """The records with only what is `held`, which is [orderable, record]. `is_stale` says whether they lose any."""
    fresh = batch.with_answers(spec, held, batch.answered_no_hit & held)
    if not is_stale:
        return fresh
    emptied = batch.holding(fresh.held & (batch.no_hit | ~fresh.no_hit))
    return emptied.with_answers(spec, held, fresh.answered_no_hit)


def numbered_rules(rules: Mapping[str, Rule], spec: Spec) -> dict[int, Rule]:
    """The rules by the number of their product. A backup also takes the rule of what it backs up."""
    own = {number: rules[each.name] for number, each in enumerate(spec.orderable) if each.name in rules}
    for product, chain in spec.backup_chains.items():
        for earlier, backup in pairwise((product, *chain)):
            if earlier in own or backup in own:
                own[backup] = _inheriting(
                    own.get(backup, Rule()), own.get(earlier, Rule()), spec.orderable[backup].name
                )
    return own


def dated_columns(spec: Spec, rules: Mapping[int, Rule]) -> list[str]:
    """The `<product>_as_of` columns of the products whose data can go stale."""
    return [name for p, name in spec.marker_columns("as_of").items() if p in rules and rules[p].max_age_days]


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


def _inheriting(rule: Rule, earlier: Rule, name: str) -> Rule:
    if rule.required:
        raise ConfigError(f"rules.{name}.required: a backup cannot be required. Require what it backs up.")
    conditions = list(filter(None, [earlier.eligible, rule.eligible]))
    eligible = (
        " AND ".join(f"({each}\n)" for each in conditions) if conditions[1:] else next(iter(conditions), None)
    )
    return replace(rule, eligible=eligible, max_age_days=rule.max_age_days or earlier.max_age_days)

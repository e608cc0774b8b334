"""The config's `rules`, which say for whom a product may or must be bought, and when its data goes stale.

Rules are keyed by the index of an "orderable": first the products (priced data), then their backups (second sources).
`held` is a boolean [orderable, record] array of whether the record has the vendor's answer, which may be "no data".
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
from cate_spark.data.encoder import Cells, EncodedBatch, RowErrors
from cate_spark.errors import ConfigError
from cate_spark.policy.record_state import INELIGIBLE, UNAVAILABLE, RecordState


def numbered_rules(rules: Mapping[str, Rule], spec: Spec) -> dict[int, Rule]:
    """Returns the rules by orderable index. A backup inherits the eligibility and age limit of what it backs up."""
    own = {number: rules[each.name] for number, each in enumerate(spec.orderable) if each.name in rules}
    for product, chain in spec.backup_chains.items():
        for earlier, backup in pairwise((product, *chain)):
            if earlier in own or backup in own:
                name = spec.orderable[backup].name
                own[backup] = _backup_rule(own.get(backup, Rule()), own.get(earlier, Rule()), name)
    return own


def rule_conditions(rules: Mapping[int, Rule]) -> dict[str, str]:
    """Returns the SQL conditions of the rules, under aliases such as `eligible0` and `required2`."""
    return {
        f"{kind}{product}": condition
        for product, rule in rules.items()
        for kind, condition in (("eligible", rule.eligible), ("required", rule.required))
        if condition
    }


def apply_rules(state: RecordState, rules: Mapping[int, Rule], answer: Callable[[str], Flags]) -> RecordState:
    """Applies the rules to `state` in place, and returns it. `answer("eligible0")` flags who meets that condition."""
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
    """Returns, for each orderable, the age in days beyond which its data is stale, or infinity if it has no limit."""
    return np.array([rules.get(p, Rule()).max_age_days or np.inf for p in range(len(spec.orderable))], float)


def dated_columns(spec: Spec, rules: Mapping[int, Rule]) -> list[str]:
    """Returns the `<product>_as_of` columns of the products whose data can go stale."""
    return [name for p, name in spec.marker_columns("as_of").items() if p in rules and rules[p].max_age_days]


def read_dates(spec: Spec, cells: Cells, held: Flags, row_errors: RowErrors) -> dict[int, Floats]:
    """Returns each `<product>_as_of` column as days since 1970, by index. Bad dates of held data go to `row_errors`."""
    dates = {}
    for product, name in spec.marker_columns("as_of").items():
        if name in cells:
            days, unreadable = to_days(cells[name])
            row_errors.add(unreadable & held[product], name, "{} is not a date like 2025-01-31", cells[name])
            dates[product] = np.floor(days)
    return dates


def without_stale_data(spec: Spec, batch: EncodedBatch, held: Flags, is_stale: bool) -> EncodedBatch:
    """Returns the batch without the answers that are not `held`. Set `is_stale` if any expired, to blank the values."""
    fresh = batch.with_answers(spec, held, batch.answered_no_hit & held)
    if not is_stale:
        return fresh
    emptied = batch.holding(fresh.held & (batch.no_hit | ~fresh.no_hit))
    return emptied.with_answers(spec, held, fresh.answered_no_hit)


def _backup_rule(rule: Rule, earlier: Rule, name: str) -> Rule:
    """Returns a backup's own rule, combined with that of the `earlier` source that it backs up."""
    if rule.required:
        raise ConfigError(f"rules.{name}.required: a backup cannot be required. Require what it backs up.")
    eligible = earlier.eligible or rule.eligible
    if earlier.eligible and rule.eligible:
        eligible = f"({earlier.eligible}\n) AND ({rule.eligible}\n)"  # a line break ends any SQL comment
    return replace(rule, eligible=eligible, max_age_days=rule.max_age_days or earlier.max_age_days)

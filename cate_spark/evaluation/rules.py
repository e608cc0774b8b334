"""The config's rules and overrides as they apply to a history (past records), which may lack columns that they read.

A rule says, in SQL, for which records a product (paid data) may be bought (`eligible`), or must be (`required`).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cate_spark.conditions.condition import Condition
from cate_spark.config.names import match_names, require_names
from cate_spark.config.operations import Controls, Override, Rule
from cate_spark.config.spec import Spec
from cate_spark.data.history import History
from cate_spark.errors import DataError, listing
from cate_spark.policy.overrides import OverrideList
from cate_spark.policy.rules import numbered_rules
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import Source


@dataclass(frozen=True)
class HistoryRules:
    """The rules that can be applied to a history, with notes for the user on what was and was not applied."""

    applied: Mapping[int, Rule] = field(default_factory=dict)  # by product
    conditions: Mapping[str, str] = field(default_factory=dict)  # all SQL, applied or not, by config key
    notes: tuple[str, ...] = ()
    omissions: tuple[str, ...] = ()  # those of the notes that say where a replay differs from a night
    overrides: tuple[Override, ...] = ()  # all of the config's, which the policy is planned around
    applied_overrides: tuple[Override, ...] = ()  # those that the history has the columns for

    def read(self, source: Source, spec: Spec, extra: Sequence[str] = (), draws: bool = False) -> History:
        """Returns the history under these rules and overrides. The arguments are those of `read_history`."""
        spec = OverrideList(spec, self.overrides).planned_spec()
        history = read_history(
            source, spec, [*extra, *self.override_columns(source, spec)], draws, self.applied
        )
        return replace(history, overrides=self.applied_overrides)

    def override_columns(self, source: Source, spec: Spec) -> list[str]:
        """Returns the table's columns that the applied overrides read."""
        return list(
            match_names(OverrideList(spec, self.applied_overrides, source.columns).names, source.columns)
        )

    def reading(self, column: str) -> tuple[str, ...]:
        """Returns the config keys of the rules that read this column."""
        return tuple(key for key, sql in self.conditions.items() if Condition(sql, [column]).names)

    def audit_notes(self, spec: Spec) -> Iterator[str]:
        """Yields a sentence for each `audit_only` column (reported on, never a model input) that a rule reads."""
        for name in spec.audit_only:
            if keys := self.reading(name):
                yield f"{name!r} is audit_only, but bears on what is bought, through {', '.join(keys)}."


NO_RULES = HistoryRules()


def rules_for_history(source: Source, spec: Spec, controls: Controls) -> HistoryRules:
    """Returns the rules and overrides, less each condition on a column that the history lacks. Raises on bad SQL."""
    applied, conditions, keys, notes = {}, {}, [], []
    for product, rule in numbered_rules(controls.rules, spec).items():
        if product >= len(spec.products):  # a backup vendor, whose data the history already holds
            continue
        prefix = f"rules.{spec.products[product].name}"
        for kind, sql in (("eligible", rule.eligible), ("required", rule.required)):
            if not sql:
                continue
            key = f"{prefix}.{kind}"
            conditions[key] = sql
            if why := _why_unanswered(source, spec, sql):
                notes.append(f"{key} was not applied, so the figures leave it out. {why}")
                rule = replace(rule, **{kind: None})  # type: ignore[arg-type]
            else:
                keys.append(key)
                notes += _hindsight(key, sql, spec)
        if not rule.available:
            keys.append(f"{prefix}.available")
        if rule.max_age_days:
            notes.append(f"{prefix}.max_age_days was not applied, as each test record starts with no data.")
        if rule.eligible or rule.required or not rule.available:
            applied[product] = rule
    overrides = []
    for override in controls.overrides:
        if missing := OverrideList(spec, (override,), source.columns).conditions[0].missing:
            notes.append(
                f"The override {override.when!r} was not applied, as the history lacks {listing(missing)}."
            )
        else:
            overrides.append(override)
    keys += ["overrides"] * bool(overrides)
    omissions = tuple(notes)
    if any(rule.required for rule in applied.values()):
        notes.insert(0, 'Every way of buying pays for what the rules require, even "buying nothing".')
    if keys:
        notes.insert(0, f"Applied to the policy and its rivals alike: {', '.join(keys)}.")
    return HistoryRules(applied, conditions, tuple(notes), omissions, controls.overrides, tuple(overrides))


def read_under_rules(source: Source, spec: Spec, controls: Controls) -> History:
    """Returns the history, with each applicable rule evaluated on its rows. `spec` comes from `Spec.resolve`."""
    return rules_for_history(source, spec, controls).read(source, spec)


def _why_unanswered(source: Source, spec: Spec, sql: str) -> str | None:
    """Returns the reason why the table cannot evaluate a condition, or None if it can."""
    require_names(spec.observed[:1], source.columns, source.location)
    try:
        source.read(spec.observed[:1], conditions={"answer": sql})
    except DataError as error:
        return str(error)
    return None


def _hindsight(key: str, sql: str, spec: Spec) -> Iterator[str]:
    """Yields a warning if the condition reads a column that the history has, but a new record may not."""
    if names := Condition(sql, [*spec.priced_columns, *filter(None, [spec.label, spec.score_column])]).names:
        yield f"{key} read {listing(names)} from the history. At night, a new record may not hold that yet."

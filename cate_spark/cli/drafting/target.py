"""Drafts the part of a starter config (a Spec) that says what to predict: classes, counts or an incumbent's decisions.

The incumbent is the user's own approved model, as a scorecard (a table of points) or a column of past scores. Its
bands are the decisions, such as decline and approve, into which cut-offs divide its scores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats
from cate_spark.cli.drafting import naming
from cate_spark.cli.drafting.claims import (
    ClaimColumns,
    find_claim_columns,
    is_named_as_claims,
    read_counts,
    times_beside_claim_flag,
)
from cate_spark.cli.drafting.declared import declared_columns
from cate_spark.cli.drafting.label import LabelGuess, read_label
from cate_spark.cli.drafting.roles import Profile, Roles, assign_roles
from cate_spark.cli.drafting.yaml_text import quoted
from cate_spark.config.names import match_names, require_names
from cate_spark.config.operations import TextFormat
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.sections import Bands, Incumbent
from cate_spark.config.spec import EVERY_COLUMN, Spec
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.label import UNLABELLED, Classes, looks_like_counts, score_direction
from cate_spark.errors import CateError, listing
from cate_spark.readers.points_table import POINTS_TABLE, RATING_PLAN, TableKind, read_points_table
from cate_spark.targets.rating_plan.premiums import base_rate
from cate_spark.targets.scorecard.estimator import full_scores

_LABELS = {1: ("decline", "approve"), 2: ("decline", "refer", "approve")}  # by the number of cut-offs


class TargetDraft:
    """The steps of drafting a config that depend on what is predicted. This base class is for a label of classes."""

    needs_rows = True  # whether a draft is impossible without a table of past records

    def read_label(self, name: str, cells: pa.Array, is_whole_table: bool) -> LabelGuess:
        """Returns the guess at how to read the label."""
        return read_label(name, cells, is_whole_table)

    def read_variables(
        self, columns: Sequence[str], location: str, text: TextFormat, warnings: list[str]
    ) -> list[str]:
        """Returns the inputs that the target requires, spelt as in the table's `columns`. A label requires none."""
        return []

    def assign_roles(self, table: pa.Table, label: LabelGuess | None, priced: set[str]) -> Roles:
        """Returns each column's role: the id, an input, a protected attribute, or left out."""
        times = times_beside_claim_flag(table, label.name, priced) if label else []
        roles = assign_roles(table, label, priced, [label.name, *times] if label else [])
        if times:
            roles.leave_out(times, "known only after the policy has run")
            roles.warnings.append(
                f"{times[0]!r} is taken as the time on risk, and so is no input. The chance of a claim ignores it. To "
                "predict a frequency, set `label.kind: count` and `label.time_on_risk`, and leave out `positive`."
            )
        return roles

    def with_target(self, spec: Spec) -> Spec:
        """Returns the spec with the target's own settings added. A label has none, so the spec is unchanged."""
        return spec

    def scores(self, encoder: Encoder, batch: EncodedBatch) -> Floats:
        """Returns each row's score from an existing model. A label has no such model, so all are NaN."""
        return np.full(len(batch), np.nan)

    def with_bands(self, spec: Spec, scores: Floats, label: LabelGuess | None, warnings: list[str]) -> Spec:
        """Returns the spec with bands for these scores. A label needs none, so the spec is unchanged."""
        return spec


@dataclass
class CountsDraft(TargetDraft):
    """The drafting steps for a config that predicts a claim frequency."""

    counts: Floats  # each row's claims, or NaN
    columns: ClaimColumns = field(default_factory=ClaimColumns)

    @classmethod
    def if_suited(cls, table: pa.Table, label: str) -> CountsDraft | None:
        """Returns a draft if the label counts claims, going by its values, its name and any time on risk beside it."""
        names = match_names([label.strip()], table.column_names).values()
        if not names or (counts := read_counts(table[label := min(names)].combine_chunks())) is None:
            return None
        values, sizes = np.unique(counts[(counts >= 0) & (counts % 1 == 0)], return_counts=True)
        is_count = looks_like_counts(
            {f"{value:.0f}": size for value, size in zip(values, sizes, strict=True)}
        )
        if not is_count and is_named_as_claims(label):  # with only 0 and 1, it may be a flag
            is_count = values[-1] > 1 or bool(find_claim_columns(table, label, counts, ()).time_on_risk)
        return cls(counts) if is_count else None

    def read_label(self, name: str, cells: pa.Array, is_whole_table: bool) -> LabelGuess:
        """Returns the label as a count. Its classes, which serve to find leaks, are the low counts and the high."""
        classes = Classes.fit(Spec(name, (), (), label_kind="count"), cells).read(cells)
        reason = (
            f"It looks like a count, with a mean of {np.nanmean(self.counts):.3g}, so its frequency is predicted. "
            "For the chance of one or more, put `positive: [1, 2, ...]` in place of the other keys. "
            "If its values are classes with no order, put `kind: classes` there."
        )
        return LabelGuess(name, (), False, reason, True, classes)

    def assign_roles(self, table: pa.Table, label: LabelGuess | None, priced: set[str]) -> Roles:
        """Returns each column's role. No column that is known only after the policy has run is an input."""
        assert label
        self.columns = found = find_claim_columns(table, label.name, self.counts, priced)
        roles = assign_roles(table, label, priced, [label.name, *found.names])
        roles.leave_out(found.others, "known only after the policy has run")
        if not found.time_on_risk:
            roles.warnings.append(
                "No column looks like a time on risk, so every record counts as one whole term. If policies ran for "
                "different times, name that column in `label.time_on_risk`, and never among the inputs."
            )
        else:
            unit = (
                ""
                if found.is_time_in_years
                else " It seems not to be in years, and frequencies are per unit of it."
            )
            roles.warnings.append(
                f"{found.time_on_risk!r} is taken as the time on risk, and so is no input.{unit}"
            )
        return roles

    def with_target(self, spec: Spec) -> Spec:
        """Returns the spec with the label as a count, and with its time on risk and its amount."""
        return replace(
            spec, label_kind="count", time_on_risk=self.columns.time_on_risk, amount=self.columns.amount
        )


@dataclass
class IncumbentDraft(TargetDraft):
    """The drafting steps for a config that aims to reach the incumbent's decisions while buying less data."""

    incumbent: Incumbent
    cutoffs: Sequence[float]
    variables: list[str] = field(default_factory=list)

    table_kind = POINTS_TABLE

    def __post_init__(self) -> None:
        self.needs_rows = not self.incumbent.table_file

    def read_variables(
        self, columns: Sequence[str], location: str, text: TextFormat, warnings: list[str]
    ) -> list[str]:
        """Loads the scorecard into `incumbent`, and returns its variables' names, or [] without a scorecard."""
        if name := (self.incumbent.score_column or "").strip():
            self.incumbent = replace(
                self.incumbent, score_column=require_names([name], columns, location)[name]
            )
        if file := self.incumbent.table_file:
            points = read_scorecard(file, text, warnings, self.table_kind)
            self.incumbent = replace(self.incumbent, points=points)
            names = [each.name for each in points.variables]
            self.variables = list(require_names(names, columns, location).values()) if columns else names
        return self.variables

    def assign_roles(self, table: pa.Table, label: LabelGuess | None, priced: set[str]) -> Roles:
        """Returns each column's role. With a scorecard, its variables are the only inputs."""
        outcomes = list(filter(None, [label.name if label else None, self.incumbent.score_column]))
        roles = assign_roles(table, None, priced, outcomes)
        if self.incumbent.points:
            _use_variables(roles, self.inputs(roles, priced), self.table_kind)
        return roles

    def inputs(self, roles: Roles, priced: set[str]) -> list[str]:
        """Returns the names of the inputs, which are the table's variables."""
        return self.variables

    def with_target(self, spec: Spec) -> Spec:
        """Returns the spec with the incumbent set."""
        return replace(spec, incumbent=self.incumbent)

    def scores(self, encoder: Encoder, batch: EncodedBatch) -> Floats:
        """Returns the incumbent's score of each row, or NaN where the row lacks data that the score needs."""
        return full_scores(encoder, batch)

    def with_bands(self, spec: Spec, scores: Floats, label: LabelGuess | None, warnings: list[str]) -> Spec:
        """Returns the spec with bands at the given cut-offs, or at a placeholder if none was given."""
        return replace(spec, bands=_draft_bands(self.cutoffs, self.incumbent.points, scores, label, warnings))


class RatingPlanDraft(IncumbentDraft):
    """The drafting steps for a config that keeps an insurer's rating plan. Its cut-offs, if any, are premiums."""

    table_kind = RATING_PLAN

    def assign_roles(self, table: pa.Table, label: LabelGuess | None, priced: set[str]) -> Roles:
        """Returns each column's role, with a warning that names any free column which seems to declare a factor."""
        roles = super().assign_roles(table, label, priced)
        free = [name for name in roles.left_out if name not in priced]
        if declared := declared_columns(table, [name for name in self.variables if name in priced], free):
            pairs = (f"{quoted(factor)}: {{declared: {quoted(name)}}}" for factor, name in declared.items())
            roles.warnings.append(
                "Some free columns mostly agree with a factor that is for sale. If they are what applicants declare, "
                f"you save far more with this key under `incumbent`: `if_not_ordered: {{{', '.join(pairs)}}}`."
            )
        return roles

    def inputs(self, roles: Roles, priced: set[str]) -> list[str]:
        """Returns the plan's factors, and any other column for sale, which may show whose reports to order."""
        return list(dict.fromkeys([*self.variables, *(name for name in roles.inputs if name in priced)]))

    def scores(self, encoder: Encoder, batch: EncodedBatch) -> Floats:
        """Returns NaN for every row, as no premium is needed to draft the config."""
        return np.full(len(batch), np.nan)

    def with_bands(self, spec: Spec, scores: Floats, label: LabelGuess | None, warnings: list[str]) -> Spec:
        """Returns the spec with a tier between each two cut-offs, or with no bands if none was given."""
        warnings += _base_rate_warnings(spec)
        cutoffs = tuple(sorted(set(self.cutoffs)))
        tiers = tuple(f"tier_{number}" for number in range(1, len(cutoffs) + 2))
        return replace(spec, bands=Bands(tiers, cutoffs)) if cutoffs else spec


def _base_rate_warnings(spec: Spec) -> list[str]:
    """Returns what `train` would say if the base rate is missing, or is given twice."""
    try:
        base_rate(spec)
    except CateError as error:
        return [str(error)]
    return []


def read_scorecard(
    location: str, text: TextFormat, warnings: list[str], kind: TableKind = POINTS_TABLE
) -> Scorecard:
    """Returns the scorecard. Warns if it has bins for special values whose codes, which `train` needs, are unstated."""
    points = read_points_table(location, text, {EVERY_COLUMN: ()}, kind)
    try:
        read_points_table(location, text, {}, kind)
    except CateError as error:
        warnings.append(str(error))
    return points


def _use_variables(roles: Roles, names: Sequence[str], kind: TableKind) -> None:
    """Makes these columns the only inputs, whatever roles were guessed for them."""
    table = kind.noun if kind.multiplies else "scorecard"
    roles.leave_out([name for name in roles.inputs if name not in names], f"not in the {table}")
    roles.inputs = {name: Profile.of(name, pa.nulls(0)) for name in names}
    roles.aucs, roles.categorical = dict.fromkeys(names, 0.5), []
    roles.left_out = {name: why for name, why in roles.left_out.items() if name not in names}
    roles.audit_only = [name for name in roles.audit_only if name not in names]
    roles.warnings = []  # they were about other inputs
    if protected := list(filter(naming.is_protected, names)):
        roles.warnings.append(f"The {table} uses what look like protected attributes: {listing(protected)}.")


def _draft_bands(
    stated: Sequence[float],
    points: Scorecard | None,
    scores: Floats,
    label: LabelGuess | None,
    warnings: list[str],
) -> Bands:
    """Returns the bands at the `stated` cut-offs, or at a placeholder if none is stated, from the lowest score up."""
    cutoffs = sorted(set(stated))
    if not cutoffs:
        warnings.append("The cut-off under `bands` is a PLACEHOLDER. Edit it, or give --cutoff SCORE.")
        cutoffs = [_placeholder_cutoff(points, scores[~np.isnan(scores)])]
    higher_is_worse = _higher_is_worse(points, scores, label, len(cutoffs) in _LABELS, warnings)
    if labels := _LABELS.get(len(cutoffs)):
        return Bands(labels[::-1] if higher_is_worse else labels, tuple(cutoffs))
    tiers = tuple(f"tier_{number}" for number in range(1, len(cutoffs) + 2))
    return Bands(tiers, tuple(cutoffs), best=tiers[0 if higher_is_worse else -1])


def _placeholder_cutoff(points: Scorecard | None, scores: Floats) -> float:
    """Returns a mid-range score, normally the median, since `train` needs records on both sides of a cut-off."""
    if len(distinct := np.unique(scores)) > 1:
        median = float(f"{np.median(scores):.4g}")
        return median if distinct[0] < median <= distinct[-1] else float(distinct[:2].mean())
    if not points:
        return 0.0
    means = (np.mean([each.points for each in variable.bins]) for variable in points.variables)
    return float(round(points.base_points + sum(means)))


def _higher_is_worse(
    points: Scorecard | None,
    scores: Floats,
    label: LabelGuess | None,
    has_named_bands: bool,
    warnings: list[str],
) -> bool:
    """Returns whether a higher score is worse, judged by the label, or else by whether scores are probabilities."""
    remedy = "reverse `bands.labels`" if has_named_bands else "set `bands.best` to the band at the other end"
    if label and label.positive:
        known = ~np.isnan(scores) & (label.classes != UNLABELLED)
        if direction := score_direction(scores[known], label.classes[known] == 1):
            if direction.higher_is_worse:
                warnings.append(
                    f"A higher score is taken as worse, since the positive class of {label.name!r} is more common "
                    f"there. If that class is the good outcome, correct `label.positive`, and {remedy}."
                )
            return direction.higher_is_worse
    scores = scores[~np.isnan(scores)]
    is_probability = bool(not points and len(scores) and scores.min() >= 0 and scores.max() <= 1)
    if not (points and has_named_bands):
        warnings.append(
            f"No label shows which end of the scores is the best, so a higher score is taken as "
            f"{'worse' if is_probability else 'better'}. If it is not, {remedy}."
        )
    return is_probability

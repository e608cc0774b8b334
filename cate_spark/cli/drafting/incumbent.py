"""The part of a draft that keeps the user's approved model: its variables, and its bands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats
from cate_spark.cli.drafting import naming
from cate_spark.cli.drafting.label import LabelGuess
from cate_spark.cli.drafting.profile import Profile
from cate_spark.cli.drafting.roles import Roles
from cate_spark.config.operations import TextFormat
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.spec import EVERY_COLUMN, Bands
from cate_spark.data.label import UNLABELLED, score_direction
from cate_spark.errors import CateError, listing
from cate_spark.readers.points_table import read_points_table

_LABELS = {1: ("decline", "approve"), 2: ("decline", "refer", "approve")}


@dataclass(frozen=True)
class Given:
    """What the user said of the incumbent."""

    scorecard: str | None
    score_column: str | None
    cutoffs: Sequence[float]


def read_variables(location: str, text: TextFormat, warnings: list[str]) -> Scorecard:
    """A table whose special bins lack their codes can be drafted from, though not yet trained on."""
    points = read_points_table(location, text, {EVERY_COLUMN: ()})
    try:
        read_points_table(location, text, {})
    except CateError as error:
        warnings.append(str(error))
    return points


def use_variables(roles: Roles, names: Sequence[str]) -> None:
    """The scorecard's variables are the inputs, whatever they look like, and no other column is."""
    for name in [name for name in roles.inputs if name not in names]:
        roles.leave_out(name, "not in the scorecard")
    roles.inputs = {name: Profile.of(name, pa.nulls(0)) for name in names}
    roles.strengths, roles.categorical = dict.fromkeys(names, 0.5), []
    roles.left_out = {name: why for name, why in roles.left_out.items() if name not in names}
    roles.audit_only = [name for name in roles.audit_only if name not in names]
    roles.warnings = []  # they were about other inputs
    if protected := list(filter(naming.is_protected, names)):
        roles.warnings.append(
            f"The scorecard uses what look like protected attributes: {listing(protected)}."
        )


def draft_bands(
    given: Given, points: Scorecard | None, scores: Floats, label: LabelGuess | None, warnings: list[str]
) -> Bands:
    """The bands, from the lowest score up. `scores` has one for each row of the table, or NaN where it has none."""
    cutoffs = sorted(set(given.cutoffs))
    if not cutoffs:
        warnings.append("The cut-off under `bands` is a PLACEHOLDER. Edit it, or give --cutoff SCORE.")
        cutoffs = [_placeholder_cutoff(points, scores[~np.isnan(scores)])]
    higher_is_worse = _higher_is_worse(points, scores, label, len(cutoffs) in _LABELS, warnings)
    if labels := _LABELS.get(len(cutoffs)):
        return Bands(labels[::-1] if higher_is_worse else labels, tuple(cutoffs))
    tiers = tuple(f"tier_{number}" for number in range(1, len(cutoffs) + 2))
    return Bands(tiers, tuple(cutoffs), best=tiers[0 if higher_is_worse else -1])


def _placeholder_cutoff(points: Scorecard | None, scores: Floats) -> float:
    """A score in the middle. `train` needs records on both sides of it."""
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
    """The direction that the label shows. Failing that, points are taken as good, and a probability as bad."""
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

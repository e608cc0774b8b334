"""The part of a draft that keeps the user's approved model: its variables, and its bands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.config.drafting import naming
from cate_spark.config.drafting.profile import Profile
from cate_spark.config.drafting.roles import Roles
from cate_spark.errors import CateError, listing
from cate_spark.features.cells import to_numbers
from cate_spark.io.readers.points_table import read_points_table
from cate_spark.spec import EVERY_COLUMN, Bands
from cate_spark.spec.operations import TextFormat
from cate_spark.spec.scorecard import Scorecard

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


def draft_bands(given: Given, points: Scorecard | None, table: pa.Table, warnings: list[str]) -> Bands:
    cutoffs = sorted(set(given.cutoffs))
    if not cutoffs:
        warnings.append("The cut-off under `bands` is a PLACEHOLDER. Edit it, or give --cutoff SCORE.")
        if given.score_column:
            scores = to_numbers(table[given.score_column])[0]
            cutoffs = [round(float(np.median(scores[~np.isnan(scores)].tolist() or [0])), 2)]
        elif points:
            means = (np.mean([each.points for each in variable.bins]) for variable in points.variables)
            cutoffs = [round(points.base_points + sum(means))]
    tiers = tuple(f"tier_{number}" for number in range(1, len(cutoffs) + 2))
    return Bands(_LABELS.get(len(cutoffs), tiers), tuple(cutoffs))

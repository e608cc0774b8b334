"""The checks that a scorecard's points table, as it was read, gives past records the scores that its owner means.

A table can be read without error and still be the wrong one: its bin edges rounded, its base points left out, or its
bins in another unit than the data. If it reproduces the history's `score_column`, none of that is in doubt.
A bin edge divides one variable's values. A cut-off divides the total score into bands, which are the decisions.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import pairwise

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.config.operations import Gates
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.sections import Bands
from cate_spark.data.column import special_codes
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.errors import ConfigError, DataError
from cate_spark.targets.scorecard.estimator import full_scores
from cate_spark.training.bin_checks import (
    OR_PROVE_IT,
    ScoredColumn,
    check_unit,
    check_values_are_covered,
    scored_columns,
)

_SCORE_TOLERANCE = 0.5  # points: a column may hold the table's scores rounded
_MOST_PRINTED_DECIMALS = 8  # OptBinning's largest `show_digits`
_LARGEST_RELATIVITY = 10

log = logging.getLogger(__name__)


def check_points_table(history: History, encoder: Encoder, gates: Gates) -> None:
    """Raises, with advice, if the points table does not fit the history or the bands (the decisions' score ranges)."""
    table, bands = history.spec.scorecard, history.spec.bands
    if not (table and bands and encoder.points_table):
        return
    batch, row_errors = history.encode(encoder)[:2]
    columns = scored_columns(history, encoder, batch)
    for column in columns:
        check_values_are_covered(column, gates)

    scores = np.where(row_errors.refused, np.nan, full_scores(encoder, replace(batch, supplied_score=None)))
    if not _reproduces_score_column(history, batch, scores, columns, gates):
        _check_not_relativities(table)
        _check_base_points(table, bands, scores[~np.isnan(scores)])
        for column in columns:
            _check_special_codes(column)
            check_unit(column)
            if _is_near_rounded_edge(column).any():
                raise DataError(f"{_rounded_edges_message(column)} {OR_PROVE_IT}")
    _check_cutoffs_are_reached(table, bands)


def _reproduces_score_column(
    history: History, batch: EncodedBatch, scores: Floats, columns: list[ScoredColumn], gates: Gates
) -> bool:
    """Returns whether the history has scores that confirm the table, and refuses a table that they contradict."""
    if (supplied := batch.supplied_score) is None or not (compared := (~np.isnan(scores - supplied)).sum()):
        return False
    differ = np.abs(scores - supplied) > _SCORE_TOLERANCE
    if not differ.any():
        return True
    pairs = list(zip(scores[differ].tolist(), supplied[differ].tolist(), strict=True))[:3]
    found = (
        f"The points table does not reproduce {history.spec.score_column!r} for {differ.sum():,} of {compared:,} "
        f"rows: it gives {', '.join(f'{ours:g} for {theirs:g}' for ours, theirs in pairs)}."
    )
    near_edge = np.array([_is_near_rounded_edge(column)[differ] for column in columns])
    if near_edge.any(axis=0).mean() > 0.9:
        raise DataError(f"{found} {_rounded_edges_message(columns[near_edge.sum(axis=1).argmax()])}")
    if differ.sum() > gates.max_reject_share * compared:
        raise DataError(f"{found} Check its base points, special_values and the decimals of its bins.")
    log.warning("%s The column's score counts for those.", found)
    return True


def _check_not_relativities(table: Scorecard) -> None:
    """Refuses points that look like rating factors: small positive fractions, mostly around 1."""
    by_variable = [[each.points for each in variable.bins] for variable in table.variables]
    points = np.concatenate(by_variable)
    around_one = np.mean([min(own) <= 1 <= max(own) for own in by_variable])
    if points.min() > 0 and points.max() < _LARGEST_RELATIVITY and (points % 1).any() and around_one >= 0.5:
        raise DataError(
            f"The points of the points table lie between {points.min():g} and {points.max():g}, so they look like "
            "relativities, which are multiplied. Points are added. Head the column `relativity`, and name the file "
            f"in incumbent.rating_plan. {OR_PROVE_IT}"
        )


def _check_base_points(table: Scorecard, bands: Bands, scores: Floats) -> None:
    """Refuses a table that has no row of base points, where there are signs that it needs one."""
    if table.has_base_row:
        return
    # OptBinning makes its intercept by taking each variable's lowest points out of the table.
    is_from_optbinning = any(variable.printed_decimals is not None for variable in table.variables)
    if is_from_optbinning and all(min(each.points for each in v.bins) == 0 for v in table.variables):
        raise DataError(
            "The points table has no row of base points, and every variable's lowest points are 0, as OptBinning "
            "makes them with `intercept_based=True`. Add a row named `intercept`, with no bin and with "
            "`card.intercept_` as its points, or 0 if there are none."
        )
    if len(scores) and (outside := _band_cutoffs_outside(bands, scores.min(), scores.max())):
        raise DataError(
            f"The points table has no row of base points, and it scores the history from {scores.min():g} to "
            f"{scores.max():g}, all on one side of the cut-off {outside[0]:g}. Add a row named `basepoints`, with no "
            "bin. If the table is complete, check bands.cutoffs, and that the history has the declined applicants "
            "as well as the approved ones."
        )


def _check_cutoffs_are_reached(table: Scorecard, bands: Bands) -> None:
    """Refuses a cut-off that lies outside the totals that the table can give."""
    least, most = (
        round(table.base_points + sum(pick(each.points for each in v.bins) for v in table.variables), 6)
        for pick in (min, max)
    )
    if outside := _band_cutoffs_outside(bands, least, most):
        raise ConfigError(
            f"bands.cutoffs: the points table can only give totals from {least:g} to {most:g}, all on one side of "
            f"the cut-off {outside[0]:g}. Correct the cut-off, or the table's points and base points."
        )


def _band_cutoffs_outside(bands: Bands, least: float, most: float) -> list[float]:
    return [cutoff for cutoff in bands.cutoffs if not least < cutoff <= most]


def _check_special_codes(column: ScoredColumn) -> None:
    """Refuses a `Special` row that lists no codes, if the column seems to hold some."""
    if column.points.variable.may_lack_codes and (codes := list(special_codes(column.quantities))):
        raise DataError(
            f"The points table has a `Special` row for {column.name!r} but does not say which values fall in it, "
            f"and the history holds {codes}, which look like special codes. List the codes, as in "
            f"`special_values: {{{column.name}: {codes}}}`, or give an empty list if there are none."
        )


def _is_near_rounded_edge(column: ScoredColumn) -> Flags:
    """Returns which values could lie between a bin edge as OptBinning printed it and the exact one."""
    decimals, values = column.points.variable.printed_decimals, column.values
    near = np.zeros(len(values), bool)
    if decimals is None or decimals >= _MOST_PRINTED_DECIMALS:
        return near
    # An edge between whole numbers is a whole or a half, and so is printed exactly with one decimal.
    if decimals and not (column.quantities % 1).any():
        return near
    for (_, points_below), ((edge, _), points) in pairwise(column.ranges):
        if points != points_below:
            steps = ((values - edge) * 10**decimals).round(6)
            near |= (steps >= -0.5) & (steps < 0.5)
    return near & column.points.column.is_quantity(values)


def _rounded_edges_message(column: ScoredColumn) -> str:
    return (
        f"OptBinning rounded the cut-offs of {column.name!r} to {column.points.variable.printed_decimals} decimals "
        f"in the points table, and the history has values so near them that they may fall in the wrong bin "
        f"(rows: {_is_near_rounded_edge(column).sum():,}). "
        f"Fit the scorecard with `show_digits={_MOST_PRINTED_DECIMALS}`, and export it again."
    )

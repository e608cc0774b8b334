"""The checks that a scorecard's points table, as it was read, gives past records the scores that its owner means.

A table can be read without error and still be the wrong one: its bin edges rounded, its base points left out, or its
bins in another unit than the data. If it reproduces the history's `score_column`, none of that is in doubt.
A bin edge divides one variable's values. A cut-off divides the total score into bands, which are the decisions.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats
from cate_spark.config.operations import Gates
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.spec import Bands
from cate_spark.data.cells import guess_kind, has_value
from cate_spark.data.column import special_codes
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.data.points import VariablePoints
from cate_spark.errors import ConfigError, DataError, listing
from cate_spark.targets.scorecard.estimator import full_scores

_SCORE_TOLERANCE = 0.5  # points: a column may hold the table's scores rounded
_MOST_PRINTED_DECIMALS = 8  # OptBinning's largest `show_digits`
_LARGEST_RELATIVITY = 10
_FEWEST_DISTINCT_VALUES = 20  # a column needs this many for its unit to be checked
_OR_PROVE_IT = "If the table is right as it is, name a column of its scores in incumbent.score_column."

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _ScoredColumn:
    """One variable of the table, with its values in past records. They are NaN where empty or not bought."""

    points: VariablePoints
    cells: pa.Array
    values: Floats

    @property
    def name(self) -> str:
        return self.points.column.name

    @property
    def quantities(self) -> Floats:
        """The ordinary numbers among the values, which are scored by a range: not blanks or special codes."""
        return self.values[self.points.column.is_quantity(self.values)]

    @property
    def ranges(self) -> list[tuple[tuple[float, float], float]]:
        """Each range with its points, in rising order."""
        return sorted((each.range, each.points) for each in self.points.bins if each.range)


def check_points_table(history: History, encoder: Encoder, gates: Gates) -> None:
    """Raises, with advice, if the points table does not fit the history or the bands (the decisions' score ranges)."""
    table, bands = history.spec.scorecard, history.spec.bands
    if not (table and bands and encoder.points_table):
        return
    batch, row_errors = history.encode(encoder)[:2]
    columns = [
        _ScoredColumn(each, history.cells[each.column.name], batch.values[index])
        for index, each in encoder.points_table.variables.items()
    ]
    for column in columns:
        _check_values_are_covered(column, gates)

    scores = np.where(row_errors.refused, np.nan, full_scores(encoder, replace(batch, supplied_score=None)))
    if not _reproduces_score_column(history, batch, scores, columns, gates):
        _check_not_relativities(table)
        _check_base_points(table, bands, scores[~np.isnan(scores)])
        for column in columns:
            _check_special_codes(column)
            _check_unit(column)
            if _is_near_rounded_edge(column).any():
                raise DataError(f"{_rounded_edges_message(column)} {_OR_PROVE_IT}")
    _check_cutoffs_are_reached(table, bands)


def _check_values_are_covered(column: _ScoredColumn, gates: Gates) -> None:
    """Refuses a table if many of a column's values fall in no bin. If few do, only their records are rejected."""
    is_read = has_value(column.cells) & ~np.isnan(column.values)
    uncovered = is_read & np.isnan(column.points.of(column.cells, column.values))
    if uncovered.sum() <= max(1, gates.max_reject_share * len(uncovered)):
        return
    cells = column.cells.filter(pa.array(uncovered))
    if not column.points.column.is_category:
        advice = "Write intervals that leave no gap, like [30, 50), in the column's own unit."
    elif guess_kind(cells) == "number":
        advice = "Its bins were read as categories. " + (
            column.points.variable.range_problem or "If they are ranges, write them like [30, 50)."
        )
    else:
        advice = "Add each category to a bin, as in rent%,%other."
    raise DataError(
        f"No bin of the points table covers {column.name!r} in {uncovered.mean():.1%} of the history's rows, with "
        f"values such as {listing(cells.unique()[:3].to_pylist())}; gates.max_reject_share is "
        f"{gates.max_reject_share:g}. {advice}"
    )


def _reproduces_score_column(
    history: History, batch: EncodedBatch, scores: Floats, columns: list[_ScoredColumn], gates: Gates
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
            "relativities, which are multiplied. Points are added. Give the logarithms of the relativities, of the "
            f"base rate and of bands.cutoffs instead. {_OR_PROVE_IT}"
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


def _check_special_codes(column: _ScoredColumn) -> None:
    """Refuses a `Special` row that lists no codes, if the column seems to hold some."""
    if column.points.variable.may_lack_codes and (codes := list(special_codes(column.quantities))):
        raise DataError(
            f"The points table has a `Special` row for {column.name!r} but does not say which values fall in it, "
            f"and the history holds {codes}, which look like special codes. List the codes, as in "
            f"`special_values: {{{column.name}: {codes}}}`, or give an empty list if there are none."
        )


def _check_unit(column: _ScoredColumn) -> None:
    """Refuses bins that seem to be in another unit, as nearly all values but zero lie far beyond their edges."""
    quantities, ranges = column.quantities, [span for span, _ in column.ranges]
    edges = np.abs([low for low, _ in ranges[1:] if abs(low) > np.finfo(float).tiny])
    sizes = np.abs(quantities[quantities != 0])
    if not len(edges) or len(np.unique(sizes)) < _FEWEST_DISTINCT_VALUES:
        return
    median = np.median(sizes)
    has_idle_bin = any(((low <= quantities) & (quantities < high)).mean() < 0.01 for low, high in ranges)
    # A single edge may be a limit that hardly anyone reaches, so the values must be farther from it to count.
    far = 5 if len(edges) > 1 else 20
    above, below = (sizes >= edges.max()).mean(), (sizes < edges.min()).mean()
    are_above = above > 0.98 and median > far * edges.max()
    are_below = below > 0.98 and far * median < edges.min() and (len(edges) > 1 or median < 1)
    # Bins for something rare, such as fraud or a new account, are far from most values too, but some reach them all.
    is_rare_event = (
        min(above, below) >= 0.001
        and median < 100 * edges.max()
        and not (median < 1 < edges.min() or edges.max() < 1 < median)  # fractions against percentages
    )
    if has_idle_bin and (are_above or are_below) and not is_rare_event:
        raise DataError(
            f"The bins of {column.name!r} in the points table do not fit the history. They are cut at "
            f"{', '.join(f'{low:g}' for low, _ in ranges[1:])}, but its values are around {median:.2g}, so nearly "
            "all fall in one bin. Write the bins in the column's unit, and set `decimal` if they have a mark "
            f"between thousands. {_OR_PROVE_IT}"
        )


def _is_near_rounded_edge(column: _ScoredColumn) -> Flags:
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


def _rounded_edges_message(column: _ScoredColumn) -> str:
    return (
        f"OptBinning rounded the cut-offs of {column.name!r} to {column.points.variable.printed_decimals} decimals "
        f"in the points table, and the history has values so near them that they may fall in the wrong bin "
        f"(rows: {_is_near_rounded_edge(column).sum():,}). "
        f"Fit the scorecard with `show_digits={_MOST_PRINTED_DECIMALS}`, and export it again."
    )

"""The checks that the bins of a points table, or the levels of a rating plan, fit the values in past records."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats
from cate_spark.config.operations import Gates
from cate_spark.data.cells import guess_kind, has_value
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.data.points import VariablePoints
from cate_spark.errors import DataError, listing

_FEWEST_DISTINCT_VALUES = 20  # a column needs this many for its unit to be checked
OR_PROVE_IT = "If the table is right as it is, name a column of its scores in incumbent.score_column."


@dataclass(frozen=True, eq=False)
class ScoredColumn:
    """One variable of the table, with its values in past records. They are NaN where empty or not bought."""

    points: VariablePoints
    cells: pa.Array
    values: Floats
    table: str  # what messages call the table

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


def scored_columns(history: History, encoder: Encoder, batch: EncodedBatch) -> list[ScoredColumn]:
    """Returns each variable of the encoder's table, with its values in the history's encoded sample."""
    assert encoder.points_table
    return [
        ScoredColumn(each, history.cells[each.column.name], batch.values[index], encoder.points_table.noun)
        for index, each in encoder.points_table.variables.items()
    ]


def check_values_are_covered(column: ScoredColumn, gates: Gates) -> None:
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
        f"No bin of the {column.table} covers {column.name!r} in {uncovered.mean():.1%} of the history's rows, with "
        f"values such as {listing(cells.unique()[:3].to_pylist())}; gates.max_reject_share is "
        f"{gates.max_reject_share:g}. {advice}"
    )


def check_unit(column: ScoredColumn) -> None:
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
            f"The bins of {column.name!r} in the {column.table} do not fit the history. They are cut at "
            f"{', '.join(f'{low:g}' for low, _ in ranges[1:])}, but its values are around {median:.2g}, so nearly "
            "all fall in one bin. Write the bins in the column's unit, and set `decimal` if they have a mark "
            f"between thousands. {OR_PROVE_IT}"
        )

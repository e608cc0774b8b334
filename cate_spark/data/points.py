"""Scores a model's input columns with the user's own scorecard: a table of the points for each bin of each variable."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats
from cate_spark.config.names import name_key
from cate_spark.config.scorecard import Variable
from cate_spark.config.spec import Spec
from cate_spark.data.cells import is_missing_word, level_key, to_levels, to_numbers
from cate_spark.data.column import FREE, Column
from cate_spark.errors import ConfigError, did_you_mean, listing


class PointsTable:
    """The scorecard's variables by column index, and their total points for each product (set of priced columns).

    Four arrays have one entry per product. `needed` says whether the scorecard uses the product, `least` and `most` are
    the fewest and most points that it can add, and `no_hit` is the points that it adds when its vendor has no data.
    """

    def __init__(self, spec: Spec, columns: Sequence[Column]) -> None:
        assert spec.scorecard
        self.base_points, variables = spec.scorecard.base_points, variables_by_column(spec)
        self.variables = {
            index: VariablePoints(variables[column.name], column)
            for index, column in enumerate(columns)
            if column.name in variables
        }
        totals = np.zeros((len(spec.products) + 1, 4))
        for each in self.variables.values():
            totals[each.column.product] += 1, each.least, each.most, each.missing
        counts, self.least, self.most, self.no_hit = totals[:FREE].T
        self.needed = counts > 0


class VariablePoints:
    """The points that one variable of the table gives to the values of its column."""

    def __init__(self, variable: Variable, column: Column) -> None:
        self.column, self.variable = column, variable
        self.least, self.most = (pick(each.points for each in variable.bins) for pick in (min, max))
        self.bins = variable.bins if column.is_category else variable.number_bins
        self.missing = next((each.points for each in self.bins if each.missing), np.nan)

    def of(self, cells: pa.Array, values: Floats) -> Floats:
        """Returns each cell's points, or NaN if no bin covers it. `values` are the same cells, parsed as numbers."""
        if self.column.is_category:
            return to_levels(cells, self.column.exact).map(self._points_of_level, self.missing)
        edges, by_interval = self._intervals
        # Several times as fast as a binary search, at a scorecard's few bins. NaN is below no edge.
        places = np.full(len(values), len(edges), np.min_scalar_type(len(edges)))
        for edge in edges:
            places -= (values < edge).view(np.uint8)
        points = by_interval.take(places, mode="wrap")
        for code, own in self.variable.special_codes.items():
            points[values == code] = own
        return points

    def _points_of_level(self, key: str) -> float:
        is_empty = is_missing_word(key) or key.lower() == "missing"
        return self._points_by_level.get(key, self.missing if is_empty else np.nan)

    @cached_property
    def _points_by_level(self) -> dict[str, float]:
        exact = self.column.exact
        return {level_key(value, exact): each.points for each in self.bins for value in each.values}

    @cached_property
    def _intervals(self) -> tuple[Floats, Floats]:
        """(edges, points): a value with i edges at or below it scores `points[i]`. NaN scores the last entry."""
        starts = {each.range[0]: each.points for each in self.bins if each.range}
        edges = np.unique([np.inf, *(end for each in self.bins for end in each.range or ())])
        return edges, np.array([np.nan, *(starts.get(edge, np.nan) for edge in edges[:-1]), self.missing])


def variables_by_column(spec: Spec) -> dict[str, Variable]:
    """Returns the table's variables by column name, and raises a ConfigError if one is not in the config."""
    inputs = {name_key(name): name for name in (*spec.observed, *spec.priced_columns)}
    variables = spec.scorecard.variables if spec.scorecard else ()
    if unknown := [each.name for each in variables if name_key(each.name) not in inputs]:
        raise ConfigError(
            f"incumbent.scorecard: the config does not say where to get {listing(unknown)}."
            f"{did_you_mean(unknown[0], inputs.values())} List each variable under `observed` or in a product."
        )
    return {inputs[name_key(each.name)]: each for each in variables}


def is_scored_by_level(variable: Variable, cells: pa.Array) -> bool:
    """Returns whether to score these cells as categories, rather than as numbers."""
    if not variable.typed_ranges:
        return variable.is_category
    # A bin label like `30-49` may be a category or a range. It is a category if more cells hold labels than numbers.
    names = {level_key(value) for each in variable.bins for value in each.values}
    is_name = to_levels(cells).map(lambda key: key in names, False)
    numbers, is_text = to_numbers(cells)
    return bool((is_name & is_text).sum() > (~is_name & ~np.isnan(numbers)).sum())

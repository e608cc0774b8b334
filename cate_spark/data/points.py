"""Scores a model's input columns with the user's own scorecard: a table of the points for each bin of each variable.

A rating plan is looked up in the same way. Its variables are factors, its bins levels, and its points relativities.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats
from cate_spark.config.names import name_key
from cate_spark.config.scorecard import Bin, Variable
from cate_spark.config.sections import Default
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
        self.needed, self.noun = counts > 0, spec.scorecard.noun
        # By column index, for each factor of a rating plan that is in a product.
        self.defaults = _default_levels(spec, self.variables) if spec.has_rating_plan else {}


class DefaultLevel(NamedTuple):
    """How a rating factor is rated if its report is not ordered."""

    declared: str | None  # the column in which the applicant states its value
    level: Bin  # for a record that states none
    is_named: bool  # whether the config names that level, which is otherwise the cheapest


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
            return to_levels(cells, self.column.exact).map(self.points_of_level, self.missing)
        edges, by_interval = self.intervals
        # Several times as fast as a binary search, at a scorecard's few bins. NaN is below no edge.
        places = np.full(len(values), len(edges), np.min_scalar_type(len(edges)))
        for edge in edges:
            places -= (values < edge).view(np.uint8)
        points = by_interval.take(places, mode="wrap")
        for code, own in self.variable.special_codes.items():
            points[values == code] = own
        return points

    def of_cells(self, cells: pa.Array) -> Floats:
        """Returns the points of any cells that hold this variable's values, or NaN where no bin covers one."""
        values, is_unreadable = self.column.read(cells)
        return np.where(is_unreadable, np.nan, self.of(cells, values))

    def bin_of(self, cell: pa.Array) -> Bin | None:
        """Returns the bin that covers a single cell, or None."""
        numbered = tuple(replace(each, points=number) for number, each in enumerate(self.bins))
        [number] = VariablePoints(Variable(self.variable.name, numbered), self.column).of_cells(cell)
        return None if np.isnan(number) else self.bins[int(number)]

    def points_of_level(self, key: str) -> float:
        is_empty = is_missing_word(key) or key.lower() == "missing"
        return self._points_by_level.get(key, self.missing if is_empty else np.nan)

    @cached_property
    def _points_by_level(self) -> dict[str, float]:
        exact = self.column.exact
        return {level_key(value, exact): each.points for each in self.bins for value in each.values}

    @cached_property
    def intervals(self) -> tuple[Floats, Floats]:
        """(edges, points): a value with i edges at or below it scores `points[i]`. NaN scores the last entry."""
        starts = {each.range[0]: each.points for each in self.bins if each.range}
        edges = np.unique([np.inf, *(end for each in self.bins for end in each.range or ())])
        return edges, np.array([np.nan, *(starts.get(edge, np.nan) for edge in edges[:-1]), self.missing])


def variables_by_column(spec: Spec) -> dict[str, Variable]:
    """Returns the table's variables by column name, and raises a ConfigError if one is not in the config."""
    inputs = {name_key(name): name for name in (*spec.observed, *spec.priced_columns)}
    variables = spec.scorecard.variables if spec.scorecard else ()
    if unknown := [each.name for each in variables if name_key(each.name) not in inputs]:
        key = "rating_plan" if spec.has_rating_plan else "scorecard"
        raise ConfigError(
            f"incumbent.{key}: the config does not say where to get {listing(unknown)}."
            f"{did_you_mean(unknown[0], inputs.values())} List each variable under `observed` or in a product."
        )
    return {inputs[name_key(each.name)]: each for each in variables}


def _default_levels(spec: Spec, factors: Mapping[int, VariablePoints]) -> dict[int, DefaultLevel]:
    """Returns the default of each factor that is in a product. Raises a ConfigError if `if_not_ordered` is wrong."""
    assert spec.incumbent
    priced = {
        name_key(each.column.name): index for index, each in factors.items() if each.column.product != FREE
    }
    given = {name_key(name): each for name, each in spec.incumbent.if_not_ordered.items()}
    for name in spec.incumbent.if_not_ordered:
        if name_key(name) not in priced:
            names = [factors[index].column.name for index in priced.values()]
            raise ConfigError(
                f"incumbent.if_not_ordered: {name!r} is not a factor that comes with a report."
                + (did_you_mean(name, names) or f" Those are {listing(names, 20)}.")
            )
    defaults = {}
    for key, index in priced.items():
        factor, named = factors[index], given.get(key, Default()).level
        level = _named_level(factor, named) if named else min(factor.bins, key=lambda each: each.points)
        defaults[index] = DefaultLevel(spec.declared_columns.get(key), level, bool(named))
    return defaults


def _named_level(factor: VariablePoints, name: str) -> Bin:
    """Returns the level that the table writes in this way, or else the one that covers this value."""
    by_label = {name_key(each.label): each for each in factor.bins}
    if level := by_label.get(name_key(name)) or factor.bin_of(pa.array([name])):
        return level
    raise ConfigError(
        f"incumbent.if_not_ordered.{factor.column.name}: the rating plan has no level {name!r} for it. Its levels are "
        f"{listing((each.label for each in by_label.values()), 20)}. To read a column, write {{declared: COLUMN}}."
    )


def is_scored_by_level(variable: Variable, cells: pa.Array) -> bool:
    """Returns whether to score these cells as categories, rather than as numbers."""
    if not variable.typed_ranges:
        return variable.is_category
    # A bin label like `30-49` may be a category or a range. It is a category if more cells hold labels than numbers.
    names = {level_key(value) for each in variable.bins for value in each.values}
    is_name = to_levels(cells).map(lambda key: key in names, False)
    numbers, is_text = to_numbers(cells)
    return bool((is_name & is_text).sum() > (~is_name & ~np.isnan(numbers)).sum())

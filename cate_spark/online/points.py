"""One record's points under a points table, or its relativities under a rating plan. See `data/points.py`."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable

from cate_spark.data.column import FREE
from cate_spark.data.points import PointsTable, VariablePoints
from cate_spark.data.single_cells import key_of
from cate_spark.online.record import Record, UnreadableRecordError

LookUp = Callable[
    [object, float], float
]  # from a cell and its value to its points, or NaN if no bin covers it


class RecordPoints:
    """A table's variables, prepared for one record at a time."""

    def __init__(self, table: PointsTable) -> None:
        self._variables = [
            (index, each.column.name, each.column.product, look_up(each))
            for index, each in table.variables.items()
        ]

    def by_column(self, record: Record) -> dict[int, float]:
        """Returns the points of each variable with data, by column. Raises UnreadableRecordError if one has no bin."""
        with_data, fields, values = {FREE, *(record.held - record.without_data)}, record.fields, record.values
        points = {
            index: points_of(fields.get(name), values[index])
            for index, name, product, points_of in self._variables
            if product in with_data
        }
        if math.isnan(sum(points.values())):
            raise UnreadableRecordError
        return points


def look_up(variable: VariablePoints) -> LookUp:
    """Returns the function that gives a cell's points, as `VariablePoints.of` does."""
    missing, exact = variable.missing, variable.column.exact

    def of_level(cell: object, _: float) -> float:
        key = key_of(cell, exact)
        return missing if key is None else variable.points_of_level(key)

    if variable.column.is_category:
        return of_level
    edges, by_interval = (each.tolist() for each in variable.intervals)
    specials = variable.variable.special_codes
    # NaN is below no edge, so it takes the last entry, which is that of the missing bin.
    return lambda _, value: specials[value] if value in specials else by_interval[bisect_right(edges, value)]

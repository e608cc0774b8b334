"""The groups into which fairness reports divide records by an `audit_only` column, such as sex or age."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.cells import is_missing_word
from cate_spark.data.column import COARSE_BINS, EMPTY, FREE, OTHER, Column
from cate_spark.data.encoder import special_values
from cate_spark.data.privacy import FEWEST_IN_REPORT, count_people, reportable

OTHER_GROUP, _EMPTY_GROUP = "other", "empty"
_NO_IDENTITY = (OTHER_GROUP, "others", _EMPTY_GROUP, "unknown", "missing")


@dataclass(frozen=True)
class Grouping:
    """One column's groups: its commonest values, or up to eight ranges. Groups under 20 people become `other`."""

    column: Column
    names: tuple[str, ...]  # the group name for each of the column's coarse bins
    special_names: frozenset[str]  # the groups that stand for `special_values`

    @classmethod
    def fit(cls, spec: Spec, name: str, cells: pa.Array, people: Ints | None = None) -> Grouping:
        """Returns the groups that these cells have. `people` gives a person number for each row."""
        specials = special_values(spec, name)
        categorical, exact = name in spec.categorical, name in spec.exact_text
        column = Column.fit(name, FREE, cells, categorical, specials, exact, people=people)
        values, _ = column.read(cells)
        if column.is_category:
            names = [column.describe(code) for code in range(OTHER, column.coarse_bins)]
        else:
            column, names = _number_groups(column, values, people)
        sizes = count_people(column.coarse_codes(values), people, column.coarse_bins)
        names = [
            OTHER_GROUP if size < FEWEST_IN_REPORT or own.casefold() == OTHER_GROUP else own
            for own, size in zip([_EMPTY_GROUP, *names], sizes, strict=True)
        ]
        special_names = () if column.is_category else map(column.describe, specials)
        return cls(column, tuple(names), frozenset(special_names))

    @property
    def groups(self) -> list[str]:
        """The names of the groups, in the order in which reports list them."""
        named = [name for name in self.names[EMPTY + 1 :] if name not in (OTHER_GROUP, _EMPTY_GROUP)]
        return [*dict.fromkeys(named), OTHER_GROUP, _EMPTY_GROUP]

    def is_identifiable(self, group: str) -> bool:
        """Returns whether the group names a real trait, such as `F`, unlike `other`, `unknown` or a special value."""
        word = group.casefold()
        is_unstated = word in _NO_IDENTITY or (is_missing_word(word) and word != "none")
        return not is_unstated and group not in self.special_names

    def of(self, cells: pa.Array) -> np.ndarray:
        """Returns the name of each record's group."""
        return np.array(self.names, object)[self.column.coarse_codes(self.column.read(cells)[0])]

    def members(self, cells: pa.Array, people: Ints | None) -> Iterator[tuple[str, Flags]]:
        """Yields each group's name and a mask of its rows, skipping any group (even `other`) with too few people."""
        found = self.of(cells)
        for name in self.groups:
            own = found == name
            if (own.sum() if people is None else len(np.unique(people[own]))) >= FEWEST_IN_REPORT:
                yield name, own

    def label(self, group: str) -> str:
        """Returns a group's name with that of its column, as in `sex=F`."""
        return f"{self.column.name}={group}"


def groups_of(
    spec: Spec, name: str, cells: pa.Array, people: Ints | None = None
) -> Iterator[tuple[str, Flags]]:
    """Yields the name and a mask of the rows of each group in these cells that a report may show."""
    return Grouping.fit(spec, name, cells, people).members(cells, people)


def _number_groups(column: Column, values: Floats, people: Ints | None) -> tuple[Column, list[str]]:
    """Returns the column with a coarse bin for each group, and the names of those bins that follow EMPTY."""
    is_quantity = column.is_quantity(values)
    quantities, people = values[is_quantity], None if people is None else people[is_quantity]
    if len(distinct := np.unique(quantities)) <= COARSE_BINS:
        # So few values may be codes, which have no ranges. Each gets a bin, as a special value does.
        column = replace(column, specials=(*column.specials, *distinct.tolist()), coarse_edges=np.empty(0))
        return column, [*map(column.describe, column.specials), OTHER_GROUP]

    def size(low: float, high: float) -> int:
        own = (quantities > low) & (quantities <= high)
        return int(own.sum()) if people is None else len(np.unique(people[own]))

    ends = [-np.inf]
    for edge in column.coarse_edges:  # a range of too few people joins its neighbour
        if min(size(ends[-1], edge), size(edge, np.inf)) >= FEWEST_IN_REPORT:
            ends.append(edge)
    column = replace(column, coarse_edges=np.array(ends[1:]))
    bins = np.searchsorted(column.coarse_edges, quantities)
    ranges = (_range_name(column, quantities[bins == each], quantities) for each in range(len(ends)))
    return column, [*map(column.describe, column.specials), *ranges]


def _range_name(column: Column, own: Floats, quantities: Floats) -> str:
    """Returns a name such as `26 to 35`. The outer ranges are left open, so as not to reveal one person's value."""
    low, high = (column.describe(reportable(end, quantities)) for end in (own.min(), own.max()))
    is_first, is_last = own.min() == quantities.min(), own.max() == quantities.max()
    if is_first and is_last:
        return "any value"
    if own.min() == own.max():
        return low
    return f"up to {high}" if is_first else f"{low} and over" if is_last else f"{low} to {high}"

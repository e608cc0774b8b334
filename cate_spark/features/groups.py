"""The groups of an `audit_only` column."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes, Flags
from cate_spark.features.column import EMPTY, FREE, OTHER, Column
from cate_spark.spec import EVERY_COLUMN, Spec


@dataclass(frozen=True)
class Grouping:
    """The commonest levels, or up to eight ranges with similar numbers of records."""

    column: Column
    names: dict[int, str]  # by code, of the groups that were seen

    @classmethod
    def fit(cls, spec: Spec, name: str, cells: pa.Array) -> Grouping:
        specials = {*spec.special_values.get(EVERY_COLUMN, ()), *spec.special_values.get(name, ())}
        column = Column.fit(
            name, FREE, cells, name in spec.categorical, tuple(sorted(specials)), name in spec.exact_text
        )
        values, _ = column.read(cells)
        codes, names = column.coarse_codes(values), {}
        leftovers = (OTHER, EMPTY) if column.is_category else (EMPTY,)
        for code in sorted(np.unique(codes).tolist(), key=leftovers.__contains__):
            own = values[codes == code]
            ends = (code,) if column.is_category and code != EMPTY else (own.min(), own.max())
            names[code] = " to ".join(dict.fromkeys(map(column.describe, ends)))
        return cls(column, names)

    def codes(self, cells: pa.Array) -> Codes:
        return self.column.coarse_codes(self.column.read(cells)[0])

    def labels(self, cells: pa.Array) -> np.ndarray:
        """Each record's group, as in `sex=F`."""
        return np.array([self._label(code) for code in range(self.column.coarse_bins)], object)[
            self.codes(cells)
        ]

    @property
    def all_labels(self) -> list[str]:
        return list(dict.fromkeys(map(self._label, [*self.names, *range(self.column.coarse_bins)])))

    def _label(self, code: int) -> str:
        return f"{self.column.name}={self.names.get(code, 'empty' if code == EMPTY else 'other')}"


def groups_of(spec: Spec, name: str, cells: pa.Array) -> Iterator[tuple[str, Flags]]:
    """Each one's name and members."""
    grouping = Grouping.fit(spec, name, cells)
    codes = grouping.codes(cells)
    return ((group, codes == code) for code, group in grouping.names.items())

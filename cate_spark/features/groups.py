"""The groups of an `audit_only` column."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats
from cate_spark.features.column import EMPTY, FREE, OTHER, Column
from cate_spark.spec import EVERY_COLUMN, Spec


def groups_of(spec: Spec, name: str, cells: pa.Array) -> Iterator[tuple[str, Flags]]:
    """Each one's name and members: the commonest levels, or up to eight ranges with similar numbers of records."""
    specials = {*spec.special_values.get(EVERY_COLUMN, ()), *spec.special_values.get(name, ())}
    column = Column.fit(
        name, FREE, cells, name in spec.categorical, tuple(sorted(specials)), name in spec.exact_text
    )
    values, _ = column.read(cells)
    codes = column.coarse_codes(values)
    leftovers = (OTHER, EMPTY) if column.is_category else (EMPTY,)
    for code in sorted(np.unique(codes).tolist(), key=leftovers.__contains__):
        yield _name(column, code, values[codes == code]), codes == code


def _name(column: Column, code: int, values: Floats) -> str:
    if column.is_category and code != EMPTY:
        return column.describe(code)
    return " to ".join(dict.fromkeys(map(column.describe, (values.min(), values.max()))))

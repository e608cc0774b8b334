"""The age of bought data, and records without the data that `max_age_days` has made stale."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.features.cells import to_days
from cate_spark.features.encoder import Cells, Encoded, RowErrors
from cate_spark.spec import Spec


def read_dates(spec: Spec, cells: Cells, held: Flags, row_errors: RowErrors) -> dict[int, Floats]:
    """The days since 1970 in each product's `<product>_as_of` column, where the records have one."""
    dates = {}
    for product, name in spec.marker_columns("as_of").items():
        if name in cells:
            days, unreadable = to_days(cells[name])
            row_errors.add(unreadable & held[product], name, "{} is not a date like 2025-01-31", cells[name])
            dates[product] = np.floor(days)
    return dates


def without_stale_data(spec: Spec, batch: Encoded, held: Flags, is_stale: bool) -> Encoded:
    """The records with only what is `held`, which is [orderable, record]. `is_stale` says whether they lose any."""
    fresh = batch.with_answers(spec, held, batch.answered_no_hit & held)
    if not is_stale:
        return fresh
    emptied = batch.holding(fresh.held & (batch.no_hit | ~fresh.no_hit))
    return emptied.with_answers(spec, held, fresh.answered_no_hit)

"""The outcomes in an incumbent's history. They only inform reports, so a label that cannot be used stops nothing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.errors import DataError
from cate_spark.features.history import History
from cate_spark.features.label import UNLABELLED, Classes


class KnownOutcomes(NamedTuple):
    labels: Ints  # [sampled row]: 1 for the bad outcome, 0 for the good one, or UNLABELLED
    notes: tuple[str, ...] = ()  # why the label could not be used


def read_outcomes(history: History) -> KnownOutcomes:
    spec, unknown = history.spec, np.full(len(history.labels), UNLABELLED)
    if not spec.label or (cells := history.cells.get(spec.label)) is None:
        return KnownOutcomes(unknown)
    try:
        classes = Classes.fit(spec, cells)
    except DataError as error:
        return KnownOutcomes(unknown, (f"No bad rates are shown. {error}",))
    if len(classes) > 2:
        note = f"No bad rates are shown, as {spec.label!r} has {len(classes)} classes. Set label.positive."
        return KnownOutcomes(unknown, (note,))
    return KnownOutcomes(classes.read(cells))

"""Whether too many rows of a history cannot be read."""

from __future__ import annotations

from collections import Counter

import numpy as np

from cate_spark.errors import DataError
from cate_spark.features.encoder import Encoder
from cate_spark.features.history import History
from cate_spark.spec.operations import Gates


def check_rejects(history: History, encoder: Encoder, gates: Gates) -> None:
    """Judged on the sample, so that the refusal comes before the long work."""
    row_errors = history.encode(encoder)[1]
    weights = history.class_weights[history.labels]
    unreadable = sum(history.unreadable.values())
    rejected = unreadable + weights[row_errors.refused].sum()
    share = rejected / (unreadable + weights.sum())
    classes_left = len(np.unique(history.labels[~row_errors.refused]))
    # One odd line, such as a totals line, does not stop a small table.
    if (rejected > 1 and share > gates.max_reject_share) or classes_left < len(history.classes):
        causes = Counter(history.unreadable) + Counter(
            f"{c}: {why}" for c, why in row_errors.reasons.values()
        )
        raise DataError(
            f"{share:.1%} of the rows of {history.location} cannot be read; gates.max_reject_share is "
            f"{gates.max_reject_share:g}. Most often:\n"
            + "".join(f"  {cause}\n" for cause, _ in causes.most_common(3))
            + "Correct the data, list a column of codes under `categorical`, or raise the gate."
        )

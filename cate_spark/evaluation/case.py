"""The figures of a business case: what each way of buying spends, whom it approves, and how they turn out."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.results import BusinessCase, Way
from cate_spark.training.audit import AuditedRecords, TreatedRecords
from cate_spark.training.card import past_purchases


def business_case(
    history: History,
    encoder: Encoder,
    tested: AuditedRecords,
    rivals: Mapping[str, TreatedRecords],
    experiment: Experiment,
) -> BusinessCase:
    past = past_purchases(history, encoder)
    return BusinessCase(
        ways={
            name: Way(
                float(np.average(way.bill, weights=tested.weights)),
                tested.approval_rate(way),
                tested.bad_rate(way),
            )
            for name, way in {"policy": tested.policy, "everything": tested.everything, **rivals}.items()
        },
        history_spend=past.spend / UNIT if past else None,
        records_per_year=experiment.records_per_year,
    )

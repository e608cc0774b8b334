"""Final decisions reduced to sums that can be added up, by month, version, group, decision and risk. No Spark."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Floats, logit
from cate_spark.features.cells import to_numbers
from cate_spark.features.groups import OTHER_GROUP, Grouping
from cate_spark.features.label import UNLABELLED, Classes
from cate_spark.features.privacy import FEWEST_IN_REPORT
from cate_spark.model.audit import bad_class
from cate_spark.monitoring.results import AWAITING_SCORE, EVERYONE
from cate_spark.policy.objectives import objective_for
from cate_spark.spec import Spec

KEYS = ("month", "model_version", "column", "group", "decision", "risk_bin")
SUMS = (
    "records",
    "matched",  # to a row of the outcomes
    "spend",
    "spend_squared",
    "explored",
    "compared",  # explored, and decided by the incumbent's own score
    "differing",
    "outcomes",
    "bads",
    "probability",  # of the bad class, among the records that have an outcome
    "losses",  # how many records have a known loss
    "loss",
    "loss_squared",
)
SCHEMA = pa.schema(
    [
        *((key, pa.string()) for key in KEYS[:-1]),
        (KEYS[-1], pa.int64()),
        *((name, pa.float64()) for name in SUMS),
    ]
)


@dataclass(frozen=True)
class Summing:
    specs: Mapping[str, Spec]  # by version
    edges: Mapping[str, Floats]  # of each version's score bins
    groupings: Mapping[str, Grouping]  # by the label of their column
    classes: Classes | None  # None if there are no outcomes to judge by

    def of(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for version in batch["model_version"].unique().to_pylist():
                own = batch.filter(pc.equal(batch["model_version"], version))
                terms = self._terms(own, version)
                groups = {label: grouping.of(own[label]) for label, grouping in self.groupings.items()}
                for column, group in {EVERYONE: EVERYONE, **groups}.items():
                    sums = terms.assign(column=column, group=group).groupby(list(KEYS), as_index=False).sum()
                    yield pa.RecordBatch.from_pandas(sums, SCHEMA, preserve_index=False)

    def cells(self, sums: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """Yields the sums of each group that may be shown, from those of one month, version and column.

        The groups of too few records are pooled, and the pool is left out if it has too few as well.
        """
        if not (grouping := self.groupings.get(sums["column"].iloc[0])):
            yield sums
            return
        is_small = sums.groupby("group")["records"].transform("sum") < FEWEST_IN_REPORT
        for group, own in sums.groupby(sums["group"].mask(is_small, OTHER_GROUP)):
            if own["records"].sum() >= FEWEST_IN_REPORT:
                yield own.assign(group=grouping.label(group))

    def _terms(self, batch: pa.RecordBatch, version: str) -> pd.DataFrame:
        """What each record adds to the sums. NaN adds nothing."""

        def numbers(name: str) -> Floats:
            return to_numbers(batch[name])[0]

        def texts(name: str) -> np.ndarray:
            return batch[name].to_numpy(zero_copy_only=False)

        spec, spend, explored = self.specs[version], numbers("spend"), numbers("explored") == 1
        score, decision, planned = numbers("score"), texts("decision"), texts("planned_decision")
        if spec.bands and spec.score_column:
            supplied = numbers("engine_score")
            awaited = pd.isna(decision) & ~np.isnan(supplied)
            score = np.where(awaited, supplied, score)
            decision = np.where(
                awaited, np.array(spec.bands.labels, object)[spec.bands.of(supplied)], decision
            )
        compared = explored & pd.notna(decision) & np.isin(texts("decided_by"), ("incumbent", "bounds"))

        label = self.classes.read(batch["label"]) if self.classes else np.full(len(batch), UNLABELLED)
        known, loss = label != UNLABELLED, np.full(len(batch), np.nan)
        if spec.decision and not spec.incumbent:
            exposure = numbers("exposure") if spec.exposure else 1.0
            loss[known] = (objective_for(spec).losses(logit(score)[:, None], label) * exposure)[known]
        terms = {
            "records": np.ones(len(batch)),
            "matched": numbers("has_outcome_row"),
            "spend": spend,
            "spend_squared": spend**2,
            "explored": explored,
            "compared": compared,
            "differing": compared & pd.notna(planned) & (planned != decision),
            "outcomes": known,
            "bads": label == bad_class(spec),
            "probability": (score if spec.higher_is_worse else 1 - score) * known * (not spec.incumbent),
            "losses": ~np.isnan(loss),
            "loss": loss,
            "loss_squared": loss**2,
        }
        score_bin, last_bin = np.searchsorted(self.edges[version], score), len(self.edges[version])
        return pd.DataFrame(terms, dtype=float).assign(
            month=texts("month"),
            model_version=version,
            decision=np.where(pd.isna(decision), AWAITING_SCORE, decision),
            risk_bin=np.where(
                np.isnan(score), -1, score_bin if spec.higher_is_worse else last_bin - score_bin
            ),
        )

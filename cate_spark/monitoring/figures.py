"""The arithmetic of `monitor`, which Spark's workers run on Arrow batches and pandas frames.

`Aggregator` reduces records to sums by month, model version, group, decision and risk, which Spark can add up.
`figures_of` turns one group's sums into its spend, bad rate, AUC, KS and so on, each with a 95% interval.
A group is a value or range of an audited column: one that is reported on but is never an input, such as sex.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import betaincinv

from cate_spark.arrays import Flags, Floats, logit
from cate_spark.config.spec import Spec
from cate_spark.data.cells import has_value, to_numbers
from cate_spark.data.claims import read_claims
from cate_spark.data.encoder import RowErrors
from cate_spark.data.groups import OTHER_GROUP, Grouping
from cate_spark.data.label import UNLABELLED, Classes
from cate_spark.data.privacy import FEWEST_IN_REPORT
from cate_spark.model.card import CalibrationBin
from cate_spark.model.target import target_for
from cate_spark.monitoring.experience import CLAIM_SUMS, ClaimFigures, change_bins, claim_terms
from cate_spark.monitoring.results import AWAITING_SCORE, BY_BASKET, BY_CHANGE, EVERYONE, Figures, Interval

_Z = 1.959964  # the normal quantile that leaves _TAIL on each side
_TAIL = 0.025
_CALIBRATION_BINS = 10

# `column` is the audited column that `group` belongs to. `risk_bin` rises with the risk, and is -1 with no score.
KEYS = ("month", "model_version", "column", "group", "decision", "risk_bin")
SUMS = (
    "records",
    "open",  # records that still wait for data
    "incomplete",  # records that ended with no result
    "matched",  # records that have a row in the table of outcomes
    "spend",
    "spend_squared",
    "explored",  # records drawn at random to buy all the paid data
    "compared",  # explored records for which the decision of the user's own scorecard is known
    "differing",  # compared records that would have had another decision if they had not been explored
    "outcomes",  # records whose label is known
    "rejected",  # records whose count of claims or time on risk is impossible
    "bads",
    "probability",  # the predicted probability of the bad class, summed over records with a known label
    "losses",  # how many records have a known loss
    "loss",  # the money lost to wrong decisions
    "loss_squared",
    "frequency",  # the expected frequency of claims, summed over the final records
    *CLAIM_SUMS,
)
SCHEMA = pa.schema(
    dict.fromkeys(KEYS, pa.string()) | {"risk_bin": pa.int64()} | dict.fromkeys(SUMS, pa.float64())
)


@dataclass(frozen=True)
class Aggregator:
    """The settings and methods with which a worker adds up records into SUMS, grouped by KEYS."""

    specs: Mapping[str, Spec]  # the training settings of each model version
    edges: Mapping[str, Floats]  # the edges of the score bins, by model version
    groupings: Mapping[str, Grouping]  # the groups of each audited column, by its name in the batches
    classes: Classes | None  # how to read the label; None if no outcomes were given

    def partial_sums(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yields the sums of each batch of records, once for everyone and once by the groups of each audited column."""
        for batch in batches:
            for version in batch["model_version"].unique().to_pylist():
                own = batch.filter(pc.equal(batch["model_version"], version))
                terms = self._terms(own, version)
                views = [terms.assign(column=EVERYONE, group=EVERYONE)]
                is_final = ((terms["open"] + terms["incomplete"]) == 0).to_numpy()
                for alias, grouping in self.groupings.items():
                    # An open record is not kept yet, so its empty cell says nothing of its group.
                    is_known = is_final | has_value(own[alias])
                    views.append(terms.assign(column=alias, group=grouping.of(own[alias]))[is_known])
                if self.specs[version].has_counts:
                    views += [view[is_final] for view in _views_of_counts(terms, own)]
                for view in views:
                    sums = view.groupby(list(KEYS), as_index=False).sum()
                    yield pa.RecordBatch.from_pandas(sums, SCHEMA, preserve_index=False)

    def reportable_groups(self, sums: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """Yields the sums of each group that is large enough to report, given one month, version and column.

        For privacy, smaller groups are pooled into one, which is left out if it is still too small.
        """
        grouping = self.groupings.get(column := sums["column"].iloc[0])
        if not (grouping or column == BY_BASKET):
            yield sums
            return
        is_small = sums.groupby("group")["records"].transform("sum") < FEWEST_IN_REPORT
        for group, own in sums.groupby(sums["group"].mask(is_small, OTHER_GROUP)):
            if own["records"].sum() >= FEWEST_IN_REPORT:
                yield own.assign(group=grouping.label(group) if grouping else group)

    def _terms(self, batch: pa.RecordBatch, version: str) -> pd.DataFrame:
        """Returns a row for each record, with its keys and what it adds to each sum. NaN adds nothing."""

        def numbers(name: str) -> Floats:
            return to_numbers(batch[name])[0]

        def texts(name: str) -> np.ndarray:
            return batch[name].to_numpy(zero_copy_only=False)

        spec, spend, explored = self.specs[version], numbers("spend"), numbers("explored") == 1
        score, decision, planned = numbers("score"), texts("decision"), texts("planned_decision")
        is_final = texts("status") == "final"
        if spec.bands and spec.score_column:  # the user's own model may have supplied its score after the run
            supplied = numbers("engine_score")
            awaited = is_final & pd.isna(decision) & ~np.isnan(supplied)
            score = np.where(awaited, supplied, score)
            bands = np.array(spec.bands.labels, object)[spec.bands.of(supplied)]
            decision = np.where(awaited, bands, decision)
        compared = explored & pd.notna(decision) & np.isin(texts("decided_by"), ("incumbent", "bounds"))

        classes = None if spec.has_counts else self.classes
        label = classes.read(batch["label"]) if classes else np.full(len(batch), UNLABELLED)
        label = np.where(is_final, label, UNLABELLED)
        known, loss = label != UNLABELLED, np.full(len(batch), np.nan)
        target = target_for(spec)
        if target.objective.unit == "money" and target.has_probabilities and known.any():
            exposure = numbers("exposure") if spec.exposure else 1.0
            loss[known] = (target.objective.losses(logit(score)[:, None], label) * exposure)[known]
        terms = {
            "records": np.ones(len(batch)),
            "open": texts("status") == "open",
            "incomplete": texts("status") == "incomplete",
            "matched": numbers("has_outcome_row"),
            "spend": spend,
            "spend_squared": spend**2,
            "explored": explored,
            "compared": compared,
            "differing": compared & pd.notna(planned) & (planned != decision),
            "outcomes": known,
            "bads": label == spec.bad_class,
            "probability": (score if spec.higher_is_worse else 1 - score) * known * target.has_probabilities,
            "losses": ~np.isnan(loss),
            "loss": loss,
            "loss_squared": loss**2,
        }
        terms |= _count_terms(spec, batch, score, is_final)
        score_bin, last_bin = np.searchsorted(self.edges[version], score), len(self.edges[version])
        risk_bin = score_bin if spec.higher_is_worse else last_bin - score_bin
        return pd.DataFrame(terms, dtype=float).assign(
            month=texts("month"),
            model_version=version,
            decision=np.where(
                pd.isna(decision), np.where(is_final & spec.has_decisions, AWAITING_SCORE, ""), decision
            ),
            risk_bin=np.where(np.isnan(score), -1, risk_bin),
        )


def _count_terms(
    spec: Spec, batch: pa.RecordBatch, frequency: Floats, is_final: Flags
) -> dict[str, np.ndarray]:
    """Returns what each record adds to the sums about claims, which is nothing unless the label is a count."""
    if not spec.has_counts:
        return dict.fromkeys(("rejected", "frequency", *CLAIM_SUMS), np.zeros(len(batch)))
    cells = {spec.label or "": batch["label"], spec.time_on_risk or "": batch["time_on_risk"]}
    found = read_claims(spec, cells, row_errors := RowErrors(len(batch)))
    has_count = has_value(batch["label"]) & is_final
    known, first = (
        has_count & ~row_errors.refused & ~np.isnan(found.counts),
        to_numbers(batch["first_score"])[0],
    )
    terms = {"outcomes": known, "rejected": has_count & row_errors.refused, "frequency": frequency}
    return terms | claim_terms(found, known, frequency, first)


def _views_of_counts(terms: pd.DataFrame, batch: pa.RecordBatch) -> list[pd.DataFrame]:
    """Returns the terms by what each record bought, and by how far that changed its frequency."""
    baskets = [text.replace(",", " + ") if text else "nothing" for text in batch["products_used"].to_pylist()]
    changes = change_bins(*(to_numbers(batch[name])[0] for name in ("score", "first_score")))
    return [
        terms.assign(column=BY_BASKET, group=baskets),
        terms.assign(column=BY_CHANGE, group=EVERYONE, risk_bin=changes),
    ]


def figures_of(sums: pd.DataFrame, has_probabilities: bool) -> Figures:
    """Returns the figures of one month, version and group, from its rows of the sums."""
    total, first = sums[list(SUMS)].sum(), sums.iloc[0]
    by_decision = sums[sums["decision"] != ""].groupby("decision")[["records", "outcomes", "bads"]].sum()
    claims, finals = ClaimFigures.of(sums), total["records"] - total["open"] - total["incomplete"]
    scored = sums[(sums["risk_bin"] >= 0) & (sums["outcomes"] > 0)]
    by_score = scored.groupby("risk_bin")[["outcomes", "bads", "probability"]].sum()
    bads, goods = by_score["bads"].to_numpy(), (by_score["outcomes"] - by_score["bads"]).to_numpy()
    can_rank, can_calibrate = bads.any() and goods.any(), has_probabilities and len(by_score) > 0
    return Figures(
        month=first["month"],
        model_version=first["model_version"],
        group=first["group"],
        records=int(total["records"]),
        open=int(total["open"]),
        incomplete=int(total["incomplete"]),
        matched=int(total["matched"]),
        explored=int(total["explored"]),
        compared=int(total["compared"]),
        outcomes=int(total["outcomes"]),
        spend=mean(total["spend"], total["spend_squared"], total["records"]),
        shares={name: share(row.records, total["records"]) for name, row in by_decision.iterrows()},
        bad_rates={name: share(row.bads, row.outcomes) for name, row in by_decision.iterrows() if not claims},
        bad_rate=None if claims else share(total["bads"], total["outcomes"]),
        auc_roc=auc(bads, goods) if can_rank else None,
        ks=ks(bads, goods) if can_rank else None,
        calibration=_calibration(by_score) if can_calibrate else (),
        decision_loss=mean(total["loss"], total["loss_squared"], total["losses"]),
        disagreement=share(total["differing"], total["compared"]),
        column=first["column"],
        rejected=int(total["rejected"]),
        expected_frequency=float(total["frequency"] / max(finals, 1)) or None,
        claims=claims,
        claims_by_decision={
            name: ClaimFigures.of(own) for name, own in sums.groupby("decision") if name and claims
        },
    )


def share(part: float, whole: float) -> Interval | None:
    """Returns `part / whole` with Clopper and Pearson's interval, or None if `whole` is 0."""
    if not whole:
        return None
    low = betaincinv(part, whole - part + 1, _TAIL) if part else 0.0
    high = betaincinv(part + 1, whole - part, 1 - _TAIL) if part < whole else 1.0
    return Interval(float(part / whole), float(low), float(high))


def mean(total: float, squares: float, count: float) -> Interval | None:
    """Returns the mean and interval of non-negative amounts from their sum and sum of squares. None if `count` is 0."""
    if not count:
        return None
    variance = max(squares - total**2 / count, 0) / (count - 1) if count > 1 else np.nan
    return _clipped_normal_interval(total / count, variance / count, most=np.inf)


def auc(bads: Floats, goods: Floats) -> Interval:
    """Returns the AUC and DeLong's interval, from the counts of bad and good records in bins of rising risk."""
    bads_at, goods_at = bads / bads.sum(), goods / goods.sum()
    goods_below, bads_above = goods_at.cumsum() - goods_at / 2, 1 - bads_at.cumsum() + bads_at / 2
    area = bads_at @ goods_below
    if min(bads.sum(), goods.sum()) < 2:
        return _clipped_normal_interval(area, np.nan)
    of_bads, of_goods = bads_at @ (goods_below - area) ** 2, goods_at @ (bads_above - area) ** 2
    return _clipped_normal_interval(area, of_bads / (bads.sum() - 1) + of_goods / (goods.sum() - 1))


def ks(bads: Floats, goods: Floats) -> Interval:
    """Returns the KS statistic, from the same counts as `auc`, with a normal interval for the widest gap."""
    bads_below, goods_below = bads.cumsum() / bads.sum(), goods.cumsum() / goods.sum()
    widest = np.abs(goods_below - bads_below).argmax()
    bad, good = bads_below[widest], goods_below[widest]
    variance = bad * (1 - bad) / bads.sum() + good * (1 - good) / goods.sum()
    return _clipped_normal_interval(abs(good - bad), variance if min(bads.sum(), goods.sum()) > 1 else np.nan)


def _clipped_normal_interval(value: float, variance: float, most: float = 1.0) -> Interval:
    margin = _Z * np.sqrt(variance)
    return Interval(float(value), *np.clip([value - margin, value + margin], 0, most).tolist())


def _calibration(by_score: pd.DataFrame) -> tuple[CalibrationBin, ...]:
    """Returns the predicted and the observed bad rate in each tenth of the records, by rising risk."""
    sizes = by_score["outcomes"]
    tenth = (sizes.cumsum() - sizes / 2) * _CALIBRATION_BINS // sizes.sum()
    tenths = by_score.groupby(tenth.to_numpy()).sum()
    return tuple(
        CalibrationBin(row.probability / row.outcomes, row.bads / row.outcomes, row.outcomes / sizes.sum())
        for row in tenths.itertuples()
    )

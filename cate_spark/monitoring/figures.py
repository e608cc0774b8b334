"""The figures of one month, version and group, each with its 95% interval, from that cell's sums. No Spark."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from cate_spark.arrays import Floats
from cate_spark.model.card import CalibrationBin
from cate_spark.monitoring.results import Figures, Interval
from cate_spark.monitoring.sums import SUMS

_Z = 1.959964
_TAIL = 0.025
_CALIBRATION_BINS = 10


def figures_of(sums: pd.DataFrame, has_probabilities: bool) -> Figures:
    """Returns the figures of one month, version and group, from its rows of the sums."""
    total, first = sums[list(SUMS)].sum(), sums.iloc[0]
    by_decision = sums.groupby("decision")[["records", "outcomes", "bads"]].sum()
    scored = sums[(sums["risk_bin"] >= 0) & (sums["outcomes"] > 0)]
    by_score = scored.groupby("risk_bin")[["outcomes", "bads", "probability"]].sum()
    bads, goods = by_score["bads"].to_numpy(), (by_score["outcomes"] - by_score["bads"]).to_numpy()
    can_rank, can_calibrate = bads.any() and goods.any(), has_probabilities and len(by_score) > 0
    return Figures(
        month=first["month"],
        model_version=first["model_version"],
        group=first["group"],
        records=int(total["records"]),
        matched=int(total["matched"]),
        explored=int(total["explored"]),
        compared=int(total["compared"]),
        outcomes=int(total["outcomes"]),
        spend=mean(total["spend"], total["spend_squared"], total["records"]),
        shares={name: share(row.records, total["records"]) for name, row in by_decision.iterrows()},
        bad_rates={name: share(row.bads, row.outcomes) for name, row in by_decision.iterrows()},
        bad_rate=share(total["bads"], total["outcomes"]),
        auc_roc=auc(bads, goods) if can_rank else None,
        ks=ks(bads, goods) if can_rank else None,
        calibration=_calibration(by_score) if can_calibrate else (),
        decision_loss=mean(total["loss"], total["loss_squared"], total["losses"]),
        disagreement=share(total["differing"], total["compared"]),
    )


def share(part: float, whole: float) -> Interval | None:
    """With Clopper and Pearson's interval."""
    if not whole:
        return None
    low = betaincinv(part, whole - part + 1, _TAIL) if part else 0.0
    high = betaincinv(part + 1, whole - part, 1 - _TAIL) if part < whole else 1.0
    return Interval(float(part / whole), float(low), float(high))


def mean(total: float, squares: float, count: float) -> Interval | None:
    """Of amounts that are never negative."""
    if not count:
        return None
    variance = max(squares - total**2 / count, 0) / (count - 1) if count > 1 else np.nan
    return _normal(total / count, variance / count, most=np.inf)


def auc(bads: Floats, goods: Floats) -> Interval:
    """From counts by rising risk, with DeLong's variance."""
    bads_at, goods_at = bads / bads.sum(), goods / goods.sum()
    goods_below, bads_above = goods_at.cumsum() - goods_at / 2, 1 - bads_at.cumsum() + bads_at / 2
    area = bads_at @ goods_below
    if min(bads.sum(), goods.sum()) < 2:
        return _normal(area, np.nan)
    of_bads, of_goods = bads_at @ (goods_below - area) ** 2, goods_at @ (bads_above - area) ** 2
    return _normal(area, of_bads / (bads.sum() - 1) + of_goods / (goods.sum() - 1))


def ks(bads: Floats, goods: Floats) -> Interval:
    """The interval is that of the gap at the score where it is widest."""
    bads_below, goods_below = bads.cumsum() / bads.sum(), goods.cumsum() / goods.sum()
    widest = np.abs(goods_below - bads_below).argmax()
    bad, good = bads_below[widest], goods_below[widest]
    variance = bad * (1 - bad) / bads.sum() + good * (1 - good) / goods.sum()
    return _normal(abs(good - bad), variance if min(bads.sum(), goods.sum()) > 1 else np.nan)


def _normal(value: float, variance: float, most: float = 1.0) -> Interval:
    margin = _Z * np.sqrt(variance)
    return Interval(float(value), *np.clip([value - margin, value + margin], 0, most).tolist())


def _calibration(by_score: pd.DataFrame) -> tuple[CalibrationBin, ...]:
    sizes = by_score["outcomes"]
    tenths = by_score.groupby(
        ((sizes.cumsum() - sizes / 2) * _CALIBRATION_BINS // sizes.sum()).to_numpy()
    ).sum()
    return tuple(
        CalibrationBin(row.probability / row.outcomes, row.bads / row.outcomes, row.outcomes / sizes.sum())
        for row in tenths.itertuples()
    )

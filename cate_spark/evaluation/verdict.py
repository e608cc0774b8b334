"""The verdict on which way of buying paid data (products) is best.

The verdict compares the policy, which chooses products for each record, with its rivals: buying nothing, everything, or
one fixed basket (set of products). Its figures have 95% intervals, from a paired bootstrap of the test records.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil, floor, log10
from typing import Literal

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.evaluation.bootstrap import with_interval
from cate_spark.evaluation.results import (
    MEASURES,
    Comparison,
    Headline,
    LossMeasure,
    MeasureName,
    Outcome,
    RivalPair,
    Verdict,
)

_ROUNDING = 1e-9  # a smaller saving is only rounding error
# A lead (a saving against a rival) is negligible if it is at most a small share of the rival's own figure. If
# losses are in money, it must also be at most _NEGLIGIBLE_BILL_SHARE of the cost of all products; otherwise any saving
# on data would look negligible beside large decision losses.
_NEGLIGIBLE_SHARE = 0.01  # of the spend; each measure has its own share of the loss
_NEGLIGIBLE_BILL_SHARE = 0.05
_POWER_FACTOR = 2  # (2.80 / 1.96)²: the growth in sample size that raises a test's power from 50% to 80%
_GROWTH = np.geomspace(1, 10_000, 200)  # the multiples of the test set's size that `_records_needed` tries


def headline(
    means: Mapping[str, Mapping[str, Floats]], measure: MeasureName, records: int, basket: tuple[str, ...]
) -> Headline:
    """Returns the verdict and the savings of "policy" against "nothing", "everything" and "fixed" (`basket`).

    `means` has the bootstrap's means of "spend" and of `measure` for each of those, over this many `records`.
    """
    rows = np.array([way[figure] for way in means.values() for figure in ("spend", measure)])
    resamples = _Resamples(tuple(means), rows, MEASURES[measure])
    verdict, unclear = resamples.verdict()
    return Headline(
        verdict=verdict,
        measure=measure,
        policy=resamples.spend_and_loss("policy"),
        nothing=resamples.compare("policy", "nothing"),
        everything=resamples.compare("policy", "everything"),
        fixed=resamples.compare("policy", "fixed"),
        fixed_over_nothing=resamples.compare("fixed", "nothing"),
        everything_over_nothing=resamples.compare("everything", "nothing"),
        fixed_basket=basket,
        records=records,
        unclear=unclear,
        records_needed=_records_needed(resamples, records) if unclear else None,
    )


@dataclass(frozen=True, eq=False)
class _Resamples:
    """The bootstrap's means of the spend and the loss, for each way of buying."""

    names: tuple[str, ...]  # of the ways of buying
    means: Floats  # two rows per name (spend, loss), a column per resample; column 0 is the original sample
    measure: LossMeasure

    def spend_and_loss(self, name: str) -> Outcome:
        """Returns the spend and the loss per record of this way of buying, each with its 95% interval."""
        return Outcome(*map(with_interval, self._spend_and_loss_rows(name)))

    def compare(self, own: str, rival: str) -> Comparison:
        """Returns the rival's spend and loss, and how much of each `own` saves against it."""
        spend_saved, loss_saved = self._spend_and_loss_rows(rival) - self._spend_and_loss_rows(own)
        saving = spend_saved + loss_saved * self.measure.in_money
        return Comparison(self.spend_and_loss(rival), *map(with_interval, (spend_saved, loss_saved, saving)))

    def verdict(self) -> tuple[Verdict, RivalPair | None]:
        """Returns the verdict and, if it is inconclusive, the two ways of buying that could not be told apart."""
        over_fixed = self._lead("policy", "fixed")
        over_nothing = {name: self._lead(name, "nothing") for name in ("policy", "fixed", "everything")}
        if over_nothing["policy"] == over_fixed == "clear":
            return "policy", None
        if "clear" in (over_nothing["policy"], over_nothing["fixed"]):
            if over_fixed == "none":
                return "fixed_basket", None
            return "inconclusive", ("policy", "fixed" if over_fixed == "unclear" else "nothing")
        for name, lead in over_nothing.items():
            if lead == "unclear":
                return "inconclusive", (name, "nothing")
        return "everything" if over_nothing["everything"] == "clear" else "buy_nothing", None

    def with_more_records(self, multiple: float) -> _Resamples:
        """Returns the same point estimates, with the narrower intervals that `multiple` times as many records give."""
        estimates = self.means[:, :1]
        return replace(self, means=estimates + (self.means - estimates) / np.sqrt(multiple))

    def _lead(self, own: str, rival: str) -> Literal["clear", "none", "unclear"]:
        """Returns "clear" if `own` is surely ahead, "none" if any lead is surely negligible, and else "unclear"."""
        found = self.compare(own, rival)
        spend, loss, share = found.rival.spend.value, found.rival.loss.value, self.measure.negligible_share
        if self.measure.in_money:
            full_bill = self._spend_and_loss_rows("everything")[0, 0] or np.inf
            margin = min(share * (spend + loss) if share else np.inf, _NEGLIGIBLE_BILL_SHARE * full_bill)
            is_ahead, is_not = found.saving.low > _ROUNDING, found.saving.high <= margin
        else:
            # This loss has no price, so spend counts only between two that predict equally well.
            lower, cheaper, margin = found.loss_saved, found.spend_saved, share * loss
            is_ahead = lower.low > _ROUNDING or (cheaper.low > _ROUNDING and lower.low >= -margin)
            is_not = lower.high < 0 or (lower.high <= margin and cheaper.high <= _NEGLIGIBLE_SHARE * spend)
        return "clear" if is_ahead else "none" if is_not else "unclear"

    def _spend_and_loss_rows(self, name: str) -> Floats:
        start = 2 * self.names.index(name)
        return self.means[start : start + 2]


def _records_needed(resamples: _Resamples, records: int) -> int | None:
    """Returns how many test records a firm verdict needs if the means hold, or None if even 10,000-fold is too few."""
    for multiple in _GROWTH:
        if resamples.with_more_records(multiple).verdict()[0] != "inconclusive":
            needed = _POWER_FACTOR * multiple * records
            step = 10 ** max(floor(log10(needed)) - 1, 0)
            return ceil(needed / step) * step
    return None

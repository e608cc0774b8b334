"""The outcomes of a model of claim counts: each record's claims, its time on risk, and what its claims cost.

A frequency is a number of claims per unit of time on risk. It is learnt with each record weighted by its time, so a
policy that ran for a month counts for a twelfth of one that ran for a year.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.cells import to_numbers
from cate_spark.data.encoder import Cells, RowErrors

SLICES_PER_CLAIM = 20  # time is tabulated in slices so short that few hold a claim; see `Counts.of_claims`

_MOST_YEARS = 3  # a median time on risk above this is not in years, but in days, weeks or months
_FULL_TERM = 0.9  # the quantile of such times that is taken for a policy's full term


class ClaimCells(NamedTuple):
    """A table's claims as numbers, with one entry for each record."""

    counts: Floats
    time: Floats
    amounts: Floats  # NaN where the cost is not known


def read_claims(spec: Spec, cells: Cells, row_errors: RowErrors) -> ClaimCells:
    """Returns the records' claims, and refuses any impossible count or time. With no `time_on_risk`, each time is 1."""
    assert spec.label
    counts, unreadable = to_numbers(own := cells[spec.label])
    row_errors.add(unreadable, spec.label, "the count {} is not a number", own)
    row_errors.add(counts < 0, spec.label, "the count {} is negative", own)
    row_errors.add(counts % 1 > 0, spec.label, "the count {} is not a whole number", own)
    time, amounts = np.ones(len(counts)), np.full(len(counts), np.nan)
    if name := spec.time_on_risk:
        time, _ = to_numbers(cells[name])
        row_errors.add(~(time > 0), name, "the time on risk {} is not a number above zero", cells[name])
    if (name := spec.amount) and name in cells:
        amounts, unreadable = to_numbers(cells[name])
        row_errors.add(unreadable, name, "the amount {} is not a number", cells[name])
    return ClaimCells(counts, time, amounts)


@dataclass(frozen=True)
class ClaimTotals:
    """The averages of a whole history's claims, which turn a frequency into money."""

    frequency: float
    mean_time: float
    term: float  # the time on risk for which one policy is priced
    mean_amount: float | None  # of one claim, after any cap; None if no amount is known
    share_over_cap: float  # of the claims' whole cost, which `mean_amount` leaves out

    @classmethod
    def of(cls, found: ClaimCells, weights: Floats, cap: float | None) -> ClaimTotals:
        """Returns the weighted averages. A record's amount is that of all its claims, so each claim adds one `cap`."""
        counts, time, amounts = found
        known = (counts > 0) & ~np.isnan(amounts)
        whole = amounts[known].clip(0)  # a recovery can exceed a claim, but does not make a risk profitable
        capped = weights[known] @ np.minimum(whole, counts[known] * (cap or np.inf))
        return cls(
            frequency=float(weights @ counts / (weights @ time)),
            mean_time=float(np.average(time, weights=weights)),
            term=1.0 if np.median(time) <= _MOST_YEARS else float(np.quantile(time, _FULL_TERM).round()),
            mean_amount=float(capped / (weights[known] @ counts[known])) if capped else None,
            share_over_cap=float(1 - capped / (weights[known] @ whole)) if capped else 0.0,
        )


@dataclass(frozen=True, eq=False)
class Claims:
    """Some sampled records' claims and time on risk, with the averages of the whole sample."""

    counts: Floats
    time: Floats
    totals: ClaimTotals

    @property
    def frequencies(self) -> Floats:
        return self.counts / self.time

    @property
    def relative_time(self) -> Floats:
        """Each record's time on risk as a multiple of the mean, which is the same in any unit of time."""
        return self.time / self.totals.mean_time

    def take(self, records: Ints) -> Claims:
        return replace(self, counts=self.counts[records], time=self.time[records])

"""The nightly check that a model still disagrees with the user's own scorecard no more often than it was certified to.

A night is one scoring run, and a band is a decision, such as approve. Training certifies each `Bound`: a limit on the
share of records that the model puts in certain bands when the scorecard would not. The check is a sequential test on
explored records, which were chosen at random to buy all the paid data, so that the scorecard's decision is known.

Each alternative hypothesis says that the share rose to a certain higher rate on a certain night. The evidence is a
weighted mean of their likelihood ratios against the limit, over several rates and every night so far. While the limit
holds, the chance that the evidence ever reaches 20 is at most one in 20 (Ville's inequality), however often checked.

A rating plan's ceiling on leakage is checked in the same way, with the winnings of bets in place of likelihood ratios.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cate_spark.arrays import Floats, logit, sigmoid
from cate_spark.config.sections import Bound

_FAILING_EVIDENCE = 20
_ODDS_RATIOS = np.array([1.5, 2.5, 5, 12])  # each alternative rate's odds, divided by the limit's odds
_LIKELY_START = 20  # prior median of when the rate rises, counted in wrong decisions expected at the limit
_NO_EVIDENCE = -700.0  # stands for log(0), as JSON cannot hold minus infinity


@dataclass(frozen=True)
class CertificateCheck:
    """The state of the test for one model version, which is stored between nights."""

    records: int = 0  # explored, and compared with the scorecard
    differed: int = 0  # how many of them got a decision that counts against a limit
    failed: bool = False
    log_evidence: Sequence[Sequence[float]] = ()  # [bound, rate]
    # With a rating plan: the "premium" of those records, and how much of it would have been "misrated".
    sums: Mapping[str, float] = field(default_factory=dict)

    def after_night(
        self, bounds: Sequence[Bound], records: int, errors_by_band: Mapping[int, int]
    ) -> CertificateCheck:
        """Returns the state after `records` more explored records. `errors_by_band` is keyed by the model's band."""
        if not records:
            return self
        limits = np.array([[bound.limit] for bound in bounds])
        wrong = np.array([[sum(errors_by_band.get(band, 0) for band in bound.bands)] for bound in bounds])
        rates = sigmoid(logit(limits) + np.log(_ODDS_RATIOS))
        log_ratios = wrong * np.log(rates / limits) + (records - wrong) * np.log((1 - rates) / (1 - limits))
        return self.with_evidence(records, int(wrong.sum()), log_ratios, limits)

    def with_evidence(
        self, records: int, differed: int, log_ratios: Floats, limits: Floats
    ) -> CertificateCheck:
        """Returns the state after records that multiply each [bound, rate] evidence by the exp of `log_ratios`."""
        # The prior chance that the rate has yet to rise, before tonight and after it.
        before, after = (1 / (1 + n * limits / _LIKELY_START) for n in (self.records, self.records + records))
        logs = np.logaddexp(np.array(self.log_evidence or _NO_EVIDENCE), np.log(before - after)) + log_ratios
        logs = logs.clip(_NO_EVIDENCE, -_NO_EVIDENCE)
        failed = self.failed or bool(np.exp(logs).mean() >= _FAILING_EVIDENCE)
        counted = replace(self, records=self.records + records, differed=self.differed + differed)
        return replace(counted, failed=failed, log_evidence=logs.round(9).tolist())

    @property
    def leakage(self) -> float | None:
        """The share of the explored records' premium that would have been mis-rated, or None if there is none."""
        return self.sums["misrated"] / self.sums["premium"] if self.sums.get("premium") else None

    @classmethod
    def stored(cls, fields: Mapping[str, Any] | None) -> CertificateCheck:
        """Returns the check that has these stored fields, or one with no evidence yet."""
        return cls(**fields or {})


def failure_notice(version: str, check: CertificateCheck) -> str:
    """Returns the warning that each scoring run gives once its model version has failed this check.

    In its text, "bounds" are not the certified limits, but the lowest and highest score that a record could still get.
    """
    counts = f": {check.differed:,} of {check.records:,} would have got another decision"
    remedy = "decides only by bounds and full scores"
    if check.sums:
        counts = f": {check.leakage or 0:.2%} of the premium of {check.records:,} would have been mis-rated"
        remedy = "orders every report that the rating plan reads"
    evidence = counts if check.failed else ""
    return (
        f"The certificate of version {version} has failed on explored records{evidence}. The version now {remedy}, "
        "and so buys more. Train again on recent applicants."
    )

"""The results of `monitor`: figures by month, model version and group (such as a sex), and vendors' invoices.

Where the user's own model (the incumbent) decides, a version's certificate bounds the share of decisions that may
differ from those on full data. Explored records, which are drawn at random to buy all the paid data, test that bound.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, NamedTuple

from cate_spark.config.sections import Bound
from cate_spark.config.spec import Spec
from cate_spark.model.card import CalibrationBin
from cate_spark.model.certificate_check import CertificateCheck
from cate_spark.model.experience import Experience
from cate_spark.monitoring.experience import ClaimFigures

EVERYONE, EVERY_MONTH = "all", "all"
# For counts, records are also grouped by the products that they bought, and sorted by how far those moved their score.
BY_BASKET, BY_CHANGE = "basket", "change"
AWAITING_SCORE = "awaiting_score"  # in place of a decision that the incumbent has yet to make


class Interval(NamedTuple):
    """An estimate and its 95% confidence interval."""

    value: float
    low: float  # NaN, like `high`, where there are too few records to tell
    high: float


class Invoice(NamedTuple):
    """The orders of one product that were first issued in one month, and their cost: a row of invoices.csv."""

    month: str
    product: str
    orders: int
    hits: int
    no_hits: int  # orders for which the vendor had no data
    failed: int
    pending: int
    amount: Decimal


@dataclass(frozen=True)
class Figures:
    """The spend, decisions and performance of one group of records, in one month and under one model version.

    Each id counts once, in the month in which it arrived. Its version is that of its first final prediction, or else
    of its latest. Figures on outcomes speak of final records alone.
    """

    month: str
    model_version: str
    group: str
    records: int
    open: int  # records that still wait for data
    incomplete: int  # records that ended with no result
    matched: int  # records that have a row in the outcomes
    outcomes: int  # records whose label is known
    explored: int
    compared: int  # explored records whose decision by the incumbent is known
    spend: Interval | None  # per record, in currency units
    shares: dict[str, Interval | None]  # by decision, of all the records
    bad_rates: dict[str, Interval | None]  # by decision
    bad_rate: Interval | None
    auc_roc: Interval | None
    ks: Interval | None
    calibration: tuple[CalibrationBin, ...]
    decision_loss: Interval | None  # the cost of wrong decisions, per record
    disagreement: Interval | None  # the share of `compared` whose decision the extra data changed
    column: str = EVERYONE  # what `group` is a value of
    leakage: Interval | None = None  # with a rating plan: the mis-rated share of the premium of `compared`
    rejected: int = 0  # records whose count of claims or time on risk is impossible
    expected_frequency: float | None = None  # the mean over the final records, if the version predicts counts
    claims: ClaimFigures | None = None
    claims_by_decision: Mapping[str, ClaimFigures | None] = field(default_factory=dict)

    @property
    def final(self) -> int:
        """The number of records that have a final result."""
        return self.records - self.open - self.incomplete

    @property
    def actual_over_expected(self) -> Interval | None:
        return Interval(self.claims.overall.ratio, *self.claims.overall.interval) if self.claims else None

    @property
    def frequency(self) -> Interval | None:
        """The actual frequency of claims."""
        if not (self.claims and (ratio := self.actual_over_expected)):
            return None
        return Interval(*(each * self.claims.overall.expected_frequency for each in ratio))

    @property
    def gini(self) -> Interval | None:
        if not (self.claims and self.claims.overall.claims > 1):
            return None
        gini, margin = self.claims.gini, 1.96 * self.claims.gini_error
        return Interval(gini, gini - margin, gini + margin)

    @property
    def mean_probability(self) -> float | None:
        """The mean predicted probability of a bad outcome, among the records that have an outcome."""
        return sum(each.predicted * each.share for each in self.calibration) if self.calibration else None

    @property
    def calibration_error(self) -> float | None:
        """The mean gap between the predicted and the observed bad rate, over the calibration bins."""
        gaps = [abs(each.predicted - each.observed) * each.share for each in self.calibration]
        return sum(gaps) if gaps else None


@dataclass(frozen=True)
class MonitoringResults:
    """All that `monitor` finds in the runs under one output folder."""

    location: str
    specs: Mapping[str, Spec]  # by version, the most recently used last
    cells: tuple[Figures, ...]  # one for each month, version and group; then the same over EVERY_MONTH
    runs: int  # how many
    bill: float  # the total spend on data, for all records
    notes: tuple[str, ...]
    invoices: tuple[Invoice, ...]
    stopped: frozenset[str]  # the versions whose certificate failed the test that each nightly run makes
    experience: Mapping[str, Experience] = field(default_factory=dict)  # by version, over all months

    @property
    def has_counts(self) -> bool:
        """Whether any version predicts a frequency of claims."""
        return any(spec.has_counts for spec in self.specs.values())

    @property
    def monthly(self) -> list[Figures]:
        """The monthly figures for the whole portfolio, without the rows for groups."""
        return [cell for cell in self.cells if cell.group == EVERYONE and cell.month != EVERY_MONTH]

    @property
    def totals(self) -> list[Figures]:
        """Each version's figures for the whole portfolio, over all months."""
        return [cell for cell in self.cells if cell.group == EVERYONE and cell.month == EVERY_MONTH]

    @property
    def decisions(self) -> list[str]:
        """The names of all decisions: those of the score bands in their order, and then any others."""
        banded = [label for spec in self.specs.values() if spec.bands for label in spec.bands.labels]
        return list(dict.fromkeys([*banded, *sorted({name for cell in self.totals for name in cell.shares})]))

    def bound(self, cell: Figures) -> float | None:
        """Returns the largest share of differing decisions that the cell's version is certified for, or None."""
        return self.specs[cell.model_version].disagreement_bound

    def has_failed(self, version: str) -> bool:
        """Returns whether explored records have refuted the version's certificate.

        The nightly runs' test is repeated on the monthly figures, as the outcomes may hold scores that the runs lacked.
        """
        check, spec = CertificateCheck(), self.specs[version]
        if spec.bounds and 0 < (limit := spec.disagreement_bound or 0) < 1:
            for cell in self.monthly:
                if cell.model_version == version and cell.disagreement:
                    differed = round(cell.disagreement.value * cell.compared)
                    check = check.after_night([Bound((0,), limit)], cell.compared, {0: differed})
        return check.failed or version in self.stopped

    def certificate(self, cell: Figures) -> Literal["holds", "broken", "unclear"] | None:
        """Returns whether disagreement is within the bound, or None for a subgroup or if either figure is absent."""
        if (bound := self.bound(cell)) is None or not cell.disagreement or cell.group != EVERYONE:
            return None
        if cell.disagreement.low > bound:
            return "broken"
        return "holds" if cell.disagreement.high <= bound or not bound else "unclear"

    def rows(self) -> list[dict[str, str | float | None]]:
        """Returns the rows of results.csv: one for each month, version and group."""
        decisions = self.decisions
        return [
            {
                "month": cell.month,
                "model_version": cell.model_version,
                "group": cell.group,
                "records": cell.records,
                "open": cell.open,
                "incomplete": cell.incomplete,
                "explored": cell.explored,
                **_columns({"spend": cell.spend}),
                **_columns({f"share_{name}": cell.shares.get(name) for name in decisions}),
                "outcomes": cell.outcomes,
                **_columns({"bad_rate": cell.bad_rate, "auc_roc": cell.auc_roc, "ks": cell.ks}),
                "mean_probability": cell.mean_probability,
                "calibration_error": cell.calibration_error,
                **_columns({"decision_loss": cell.decision_loss}),
                "compared": cell.compared,
                **_columns({"disagreement": cell.disagreement}),
                "max_disagreement": self.bound(cell),
                "certificate": self.certificate(cell),
                **(
                    self._leakage_columns(cell) if any(s.has_rating_plan for s in self.specs.values()) else {}
                ),
                **(_claim_columns(cell) if self.has_counts else {}),
            }
            for cell in self.cells
            if cell.month != EVERY_MONTH
        ]

    def _leakage_columns(self, cell: Figures) -> dict[str, float | None]:
        ceiling = self.specs[cell.model_version].leakage_bound
        return {"leakage": cell.leakage.value if cell.leakage else None, "max_leakage": ceiling}


def _claim_columns(cell: Figures) -> dict[str, float | None]:
    totals = cell.claims.overall if cell.claims else None
    intervals = {
        "frequency": cell.frequency,
        "actual_over_expected": cell.actual_over_expected,
        "gini": cell.gini,
    }
    return {
        "expected_frequency": cell.expected_frequency,
        "time_on_risk": totals.time if totals else None,
        "claims": totals.claims if totals else None,
        "expected_claims": totals.expected if totals else None,
        **_columns(intervals),
        "deviance": cell.claims.deviance if cell.claims else None,
    }


def _columns(figures: Mapping[str, Interval | None]) -> dict[str, float | None]:
    """Returns three columns for each figure, such as `spend`, `spend_low` and `spend_high`."""
    return {
        name + end: figure[place] if figure and not math.isnan(figure[place]) else None
        for name, figure in figures.items()
        for place, end in enumerate(("", "_low", "_high"))
    }

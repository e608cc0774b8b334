"""The comparison of actual claims with expected ones, in the forms that actuaries read.

A frequency is claims per unit of time on risk. Lift sorts the records by their expected frequency, into ten bands of
equal time on risk. Double lift sorts them by the ratio of two models' frequencies, so that the claims show which is
right where they differ most. The Lorenz curve is the share of the claims against that of the time, from the lowest
expected frequency up, and the Gini is twice its area below the diagonal.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.privacy import FEWEST_IN_REPORT
from cate_spark.model.families import POISSON

Curve = tuple[tuple[float, float], ...]
ExperienceTable = tuple["ExperienceRow", ...]

_Z = 1.959964  # for 95%
_BANDS, _CURVE_POINTS = 10, 40


@dataclass(frozen=True)
class ExperienceRow:
    """The weighted totals of one set of records."""

    name: str
    records: int
    time: float
    claims: float
    expected: float  # claims, by the model
    rival: float  # claims, by the model that it is compared with
    variance: float  # of `claims` less `expected`
    spend: float = 0.0  # on data, per record, in currency units

    @property
    def actual_frequency(self) -> float:
        return self.claims / self.time

    @property
    def expected_frequency(self) -> float:
        return self.expected / self.time

    @property
    def rival_frequency(self) -> float:
        return self.rival / self.time

    @property
    def ratio(self) -> float:
        """Actual over expected."""
        return self.claims / self.expected

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `ratio`. It is Wilson's for a Poisson count, so it holds for few claims or none."""
        unit = self.variance / self.expected**2  # the ratio's variance, were it 1
        middle, half = self.ratio + _Z**2 * unit / 2, _Z * np.sqrt(self.ratio * unit + (_Z * unit) ** 2 / 4)
        return max(float(middle - half), 0.0), float(middle + half)

    @property
    def is_off(self) -> bool:
        """Whether the interval leaves out 1."""
        return not self.interval[0] <= 1 <= self.interval[1]


@dataclass(frozen=True)
class Experience:
    """How a model's frequencies compare with the claims of records that it did not learn from."""

    overall: ExperienceRow
    lift: ExperienceTable
    # By the rival, which is the same model with "everything" or "nothing" bought, or on a record's "first" night.
    double_lifts: dict[str, ExperienceTable]
    lorenz: dict[str, Curve]  # by what is bought: "policy", and any rivals
    by_basket: ExperienceTable  # by the products bought
    by_group: dict[str, ExperienceTable]  # by `audit_only` column
    by_factor: dict[str, ExperienceTable]  # by input
    by_band: ExperienceTable = ()  # by decision, if the config has bands


@dataclass(frozen=True, eq=False)
class ClaimRecords:
    """Records with their claims and a model's frequencies. Every array has one entry for each record."""

    ids: Ints  # the rows of one id count as one independent observation
    weights: Floats
    time: Floats
    claims: Floats
    frequency: Floats
    bill: Floats  # the spend on data, in currency units

    @property
    def deviances(self) -> Floats:
        """Each record's Poisson deviance."""
        return 2 * self.time * POISSON.losses(np.log(self.frequency), self.claims / self.time)

    def rows(self, groups: Iterable[tuple[str, Flags]], rival: Floats | None = None) -> ExperienceTable:
        """Returns a row for each named set of records that is large enough to show. `rival` has other frequencies."""
        rows = (self.row(name, members, rival) for name, members in groups)
        return tuple(row for row in rows if row.records >= FEWEST_IN_REPORT)

    def row(
        self, name: str = "all", members: Flags | bool = True, rival: Floats | None = None
    ) -> ExperienceRow:
        """Returns the totals of these records."""
        own = np.flatnonzero(members & (self.weights > 0))
        weights, time, claims = self.weights[own], self.time[own], self.claims[own]
        expected = time * self.frequency[own]
        ids, id_of = np.unique(self.ids[own], return_inverse=True)
        observed = (np.bincount(id_of, weights * (claims - expected)) ** 2).sum()
        # A few records can seem steadier than Poisson counts are. The lightest weight is that of a sampled claim.
        poisson = weights @ expected * self.weights[self.weights > 0].min()
        return ExperienceRow(
            name=name,
            records=len(ids),
            time=float(weights @ time),
            claims=float(weights @ claims),
            expected=float(weights @ expected),
            rival=float(weights @ (expected if rival is None else time * rival[own])),
            variance=float(max(observed, poisson)),
            spend=float(weights @ self.bill[own] / max(weights.sum(), 1e-300)),
        )

    def lift(self, rival: Floats | None = None) -> ExperienceTable:
        """Returns the bands by frequency or, given a rival's frequencies, by the ratio to those. Ties share a band."""
        place = _places(self.frequency if rival is None else self.frequency / rival)
        band = equal_bands(_totals(place, self.weights * self.time))[place]
        return self.rows(((str(number + 1), band == number) for number in np.unique(band)), rival)

    def lorenz(self) -> Curve:
        """Returns the Lorenz curve's points."""
        place = _places(self.frequency)
        return lorenz_curve(*(_totals(place, self.weights * each) for each in (self.time, self.claims)))

    def gini(self) -> tuple[float, float]:
        """Returns the Gini and its standard error."""
        place, claims = _places(self.frequency), self.weights * self.claims
        return gini(*(_totals(place, each) for each in (self.weights * self.time, claims, claims**2)))


def equal_bands(time: Floats) -> Ints:
    """Returns the band, from 0, of each of some ordered bins, so that the bands have about equal time on risk."""
    tenths = ((time.cumsum() - time / 2) * _BANDS // time.sum()).clip(0, _BANDS - 1)
    return np.unique(tenths, return_inverse=True)[1]


def lorenz_curve(time: Floats, claims: Floats) -> Curve:
    """Returns evenly spaced points of the Lorenz curve, from the totals in bins of rising expected frequency."""
    shares = np.linspace(0, 1, _CURVE_POINTS + 1)
    x, y = (np.append(0, each.cumsum() / max(each.sum(), 1e-300)) for each in (time, claims))
    return tuple(zip(shares.tolist(), np.interp(shares, x, y).round(6).tolist(), strict=True))


def gini(time: Floats, claims: Floats, squared_claims: Floats) -> tuple[float, float]:
    """Returns the Gini and its standard error, from the totals in bins of rising expected frequency."""
    if not (total := claims.sum()):
        return 0.0, 1.0
    ranks = (time.cumsum() - time / 2) / time.sum()
    mean = claims @ ranks / total
    return float(2 * mean - 1), float(2 * np.sqrt(squared_claims @ (ranks - mean) ** 2) / total)


def _totals(places: Ints, values: Floats) -> Floats:
    return np.bincount(places, values).astype(float)


def _places(values: Floats) -> Ints:
    """Returns the rank of each positive value among the distinct ones, whatever their rounding errors."""
    return np.unique(np.log(values).round(9), return_inverse=True)[1]

"""The actual and expected claims of the records that nightly runs have priced, from the sums that `monitor` makes.

A frequency is claims per unit of time on risk. A record's first frequency is the one from its first night, before what
it then bought. `sums` is a frame with the columns CLAIM_SUMS, and `risk_bin`, which rises with the final frequency.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cate_spark.arrays import Flags, Floats
from cate_spark.data.claims import ClaimCells
from cate_spark.data.privacy import FEWEST_IN_REPORT
from cate_spark.model.experience import Curve, ExperienceRow, ExperienceTable, equal_bands, gini, lorenz_curve
from cate_spark.model.families import POISSON

# Each is summed over the records whose claims are known.
CLAIM_SUMS = ("time", "claims", "squared_claims", "expected", "first_expected", "squared_errors", "deviance")

_CHANGE_STEPS = 100  # bins in each unit of the log of the final frequency over the first


@dataclass(frozen=True)
class ClaimFigures:
    """How the frequencies of one set of records compare with their claims."""

    overall: ExperienceRow
    deviance: float  # per record
    gini: float
    gini_error: float
    bands: ExperienceTable  # of equal time on risk, by rising `risk_bin`
    lorenz: Curve

    @classmethod
    def of(cls, sums: pd.DataFrame) -> ClaimFigures | None:
        """Returns the figures, or None if no record's claims are known."""
        if not len(known := sums[sums["time"] > 0]):
            return None
        bins = known.groupby("risk_bin")[["outcomes", *CLAIM_SUMS]].sum()
        time, claims, squares = (bins[name].to_numpy() for name in ("time", "claims", "squared_claims"))
        total = bins.sum()
        spend = sums["spend"].sum() / sums["records"].sum()
        bands = (_row(str(band + 1), own.sum()) for band, own in bins.groupby(equal_bands(time)))
        return cls(
            _row(str(sums["group"].iloc[0]), total, spend),
            float(total["deviance"] / total["outcomes"]),
            *gini(time, claims, squares),
            tuple(band for band in bands if band.records >= FEWEST_IN_REPORT),
            lorenz_curve(time, claims),
        )


def claim_terms(
    found: ClaimCells, known: Flags, frequency: Floats, first_frequency: Floats
) -> dict[str, Floats]:
    """Returns what each record adds to each of CLAIM_SUMS. One whose claims are not `known` adds nothing."""
    time, counts = np.where(known, found.time, np.nan), np.where(known, found.counts, np.nan)
    terms = (
        time,
        counts,
        counts**2,
        time * frequency,
        time * first_frequency,
        (counts - time * frequency) ** 2,
        2 * time * POISSON.losses(np.log(frequency), counts / time),
    )
    return dict(zip(CLAIM_SUMS, terms, strict=True))


def change_bins(frequency: Floats, first_frequency: Floats) -> np.ndarray:
    """Returns a bin that rises with the factor by which bought data changed each record's frequency."""
    return np.rint(_CHANGE_STEPS * np.log(frequency / first_frequency)).astype(np.int64)


def _row(name: str, sums: pd.Series, spend: float = 0.0) -> ExperienceRow:
    time, claims, expected, first = sums[["time", "claims", "expected", "first_expected"]].tolist()
    variance = float(max(sums["squared_errors"], sums["expected"]))  # never less than that of Poisson counts
    return ExperienceRow(name, int(sums["outcomes"]), time, claims, expected, first, variance, float(spend))

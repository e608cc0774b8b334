"""Tests of whether leakage is under its ceiling, by betting (Waudby-Smith and Ramdas, 2024).

A record's excess is its mis-rated premium less the ceiling times its full premium. The mean excess is above zero just
when leakage is above the ceiling. A bettor stakes a fixed share of their wealth on the sign of each record's excess. If
the mean has the other sign, the chance that the wealth ever grows k times is at most 1 / k, whatever the shape of the
distribution. That matters here, since most records have no error and a few have large ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats

# Each stake is the share of the wealth that the worst possible record would lose. Several bettors share one purse.
_STAKES = 0.99 / 2.0 ** np.arange(8)
_PURSE = np.append(
    0.5 ** np.arange(1, 8), 0.5**7
)  # the worst record is far from typical, so bold bettors do best
STAKES_AGAINST = 0.9 / 3.0 ** np.arange(5)


@dataclass(frozen=True)
class Ceiling:
    """A ceiling on leakage, with the limits on any one record that make a bet safe."""

    limit: float
    largest_error: float
    largest_premium: float  # a larger premium counts as this, which can only raise the leakage

    def excess(self, errors: Floats, premiums: Floats) -> Floats:
        """Returns each record's mis-rated premium, less its share of what the ceiling allows."""
        return errors - self.limit * np.minimum(premiums, self.largest_premium)

    def holds(self, errors: Floats, premiums: Floats, weights: Floats, confidence: float) -> bool:
        """Returns whether independent records show that leakage is under the ceiling. No weight may be above 1."""
        risked = weights * self.excess(errors, premiums) / self.largest_error
        wealth = np.log(_PURSE) + [np.log1p(-stake * risked).sum() for stake in _STAKES]
        return bool(np.logaddexp.reduce(wealth) >= -math.log1p(-confidence))

    def fewest_records(self, premiums: Floats, weights: Floats, confidence: float) -> int:
        """Returns about how many records like these it takes for a policy that is never wrong to pass."""
        won = -weights * self.excess(np.zeros(len(premiums)), premiums) / self.largest_error
        return math.ceil(-math.log((1 - confidence) * _PURSE[0]) / np.log1p(_STAKES[0] * won).mean())

    def log_winnings_against(self, errors: Floats, premiums: Floats) -> Floats:
        """Returns, as [stake, record], the log of the growth in the wealth of those who bet that the ceiling fails."""
        risked = self.excess(errors, premiums) / (self.limit * self.largest_premium)
        return np.log1p(STAKES_AGAINST[:, None] * risked)

"""How often a decision differs from the one that the incumbent would make with everything bought."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.spec import Bands, Spec

# The outputs: an estimate of the full score, its standard deviation, and the least and most that the score can be.
ESTIMATE, SPREAD, LOW, HIGH = range(4)
NO_DECISION = -1  # where the score is NaN, as it cannot be computed or has yet to be supplied

_OBSERVED_WEIGHT = 0.5  # of a record's own disagreement, beside the normal tail's


@dataclass(frozen=True)
class Disagreement:
    bands: Bands
    is_exact: bool  # whether only the bounds may decide, so that every other stop counts as a loss
    unit = "disagreement"
    scale = 1.0

    def is_settled(self, outputs: Floats) -> Flags:
        """Whether no purchase could change the decision."""
        return self.bands.of(outputs[:, LOW]) == self.bands.of(outputs[:, HIGH])

    def routing_scores(self, outputs: Floats) -> Floats:
        """The margin: how many standard deviations the estimate is above the nearest cut-off."""
        cutoffs, estimates = np.array(self.bands.cutoffs), outputs[:, ESTIMATE]
        nearest = cutoffs[np.searchsorted(cutoffs[1:] / 2 + cutoffs[:-1] / 2, estimates)]
        return (estimates - nearest) / np.where(self.is_settled(outputs), np.nan, outputs[:, SPREAD])

    def thresholds(self, mean_outcome: float) -> Floats:
        return np.zeros(1)

    def decisions(self, outputs: Floats) -> Ints:
        return np.where(np.isnan(outputs[:, ESTIMATE]), NO_DECISION, self.bands.of(outputs[:, ESTIMATE]))

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        return (~self.is_settled(outputs) if self.is_exact else self.decisions(outputs) != outcome).astype(
            float
        )

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        from scipy.special import ndtr  # only training needs SciPy

        if self.is_exact:
            return self.losses(outputs, outcome)
        edges, band = np.array([-np.inf, *self.bands.cutoffs, np.inf]), self.decisions(outputs)
        estimates, spreads = outputs[:, ESTIMATE], outputs[:, SPREAD]
        tails = ndtr((edges[band] - estimates) / spreads) + ndtr((estimates - edges[band + 1]) / spreads)
        losses = _OBSERVED_WEIGHT * self.losses(outputs, outcome) + (1 - _OBSERVED_WEIGHT) * tails
        return losses * ~self.is_settled(outputs)


def for_spec(spec: Spec) -> Disagreement | None:
    if not (spec.incumbent and spec.bands):
        return None
    return Disagreement(spec.bands, spec.incumbent.max_disagreement == 0)

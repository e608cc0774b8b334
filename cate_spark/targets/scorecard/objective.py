"""The objective of keeping the decisions that the incumbent, the user's own scorecard, makes with all its data.

Cut-offs divide its score into bands, which are the decisions. A bound limits how often some bands are wrongly given.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Bands, Bound
from cate_spark.policy.objectives import NO_DECISION, Objective

# The outputs: an estimate of the full score, its standard deviation, and the least and most that the score can be.
ESTIMATE, SPREAD, LOW, HIGH = range(4)
_OBSERVED_WEIGHT = 0.5  # of a record's own disagreement, beside the normal tail's


@dataclass
class Disagreement(Objective):
    """The loss of giving a record a band other than the incumbent's. The true classes are the incumbent's bands."""

    bands: Bands
    bounds: tuple[Bound, ...]
    unit = "disagreement"
    scale = 1.0
    routing_name = "margin"

    @property
    def is_exact(self) -> bool:
        """Whether no band may be estimated, so that every stop that settles nothing counts as a loss."""
        return not self.bounds

    @cached_property
    def band_costs(self) -> Floats:
        """The loss of wrongly giving each band. A tighter bound costs more, and a band with no bound has NaN."""
        costs = np.full(len(self.bands.labels), np.nan)
        for bound in self.bounds:
            costs[list(bound.bands)] = max(each.limit for each in self.bounds) / bound.limit
        return costs

    def needs_more_data(self, outputs: Floats) -> Flags:
        """Returns which records are unsettled, with an estimate in a band that no estimate may give."""
        return np.isnan(self.band_costs[self.decisions(outputs)]) & ~self.is_settled(outputs)

    def is_settled(self, outputs: Floats) -> Flags:
        """Returns which records' decisions no purchase could change."""
        return self.bands.of(outputs[:, LOW]) == self.bands.of(outputs[:, HIGH])

    def routing_scores(self, outputs: Floats) -> Floats:
        """Returns the margins: how many standard deviations each estimate is above the nearest cut-off."""
        cutoffs, estimates = np.array(self.bands.cutoffs), outputs[:, ESTIMATE]
        nearest = cutoffs[np.searchsorted(cutoffs[1:] / 2 + cutoffs[:-1] / 2, estimates)]
        return (estimates - nearest) / np.where(self.is_settled(outputs), np.nan, outputs[:, SPREAD])

    def thresholds(self, mean_outcome: float) -> Floats:
        return np.zeros(1)

    def decisions(self, outputs: Floats) -> Ints:
        return np.where(np.isnan(outputs[:, ESTIMATE]), NO_DECISION, self.bands.of(outputs[:, ESTIMATE]))

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        if self.is_exact:
            return (~self.is_settled(outputs)).astype(float)
        band = self.decisions(outputs)
        return (band != outcome) * np.nan_to_num(self.band_costs, nan=1.0)[band]

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        from scipy.special import ndtr  # only training needs SciPy

        if self.is_exact:
            return self.losses(outputs, outcome)
        edges, band = np.array([-np.inf, *self.bands.cutoffs, np.inf]), self.decisions(outputs)
        estimates, spreads = outputs[:, ESTIMATE], outputs[:, SPREAD]
        tails = ndtr((edges[band] - estimates) / spreads) + ndtr((estimates - edges[band + 1]) / spreads)
        chances = _OBSERVED_WEIGHT * (band != outcome) + (1 - _OBSERVED_WEIGHT) * tails
        return np.where(self.is_settled(outputs), 0, chances * self.band_costs[band])

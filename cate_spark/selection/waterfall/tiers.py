"""Tiers of exposure. The more a record puts at stake, the more data it is worth."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.features.privacy import FEWEST_IN_MODEL, FEWEST_IN_REPORT, round_edges

_BORROWED_RECORDS = 3000  # the other tiers together count as so many of a tier's own, at most


@dataclass(frozen=True, eq=False)
class Tier:
    exposure: float  # the mean
    weights: Floats  # [record]: how much each says about this tier


def exposure_tiers(exposure: Floats, shares: Floats, count: int) -> tuple[Floats, list[Tier]]:
    """The edges and the tiers. Equal shares of the exposures' roots give large ones narrower tiers."""
    order = np.argsort(exposure, kind="stable")
    mass = np.cumsum((np.sqrt(exposure) * shares)[order])
    edges = np.unique(exposure[order][np.searchsorted(mass, mass[-1] * np.arange(1, count) / count)])
    levels, sizes = np.unique(exposure, return_counts=True)
    places = np.arange(len(levels)) if len(levels) <= count else np.searchsorted(levels, edges)
    # The card shows the edges, so none cuts off a few records, or is an exposure that only a few have.
    below = np.cumsum(sizes)[places]
    places = places[np.minimum(below, len(exposure) - below) >= FEWEST_IN_MODEL]
    is_common = sizes[places] >= FEWEST_IN_REPORT
    edges = np.where(is_common, levels[places], round_edges(levels[places], levels[places + 1]))

    tier_of, tiers = np.searchsorted(edges, exposure), []
    for tier in range(len(edges) + 1):
        own = tier_of == tier
        borrowed = min(1, _BORROWED_RECORDS / max((~own).sum(), 1))
        mean = float(np.average(exposure[own], weights=shares[own]))
        tiers.append(Tier(mean, shares * np.where(own, 1, borrowed)))
    return edges, tiers

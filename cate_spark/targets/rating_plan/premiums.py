"""The arithmetic of a rating plan: each record's premium from the reports in hand, and the loss when it is wrong.

A premium is the base rate times one relativity for each factor, at least the minimum, and rounded to the cent. A factor
whose report (product) is not `held` takes its default. `held` is a [product, record] array, and premiums are in
currency units.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.sections import Bands
from cate_spark.config.spec import Spec
from cate_spark.data.column import FREE
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.errors import ConfigError
from cate_spark.policy.objectives import NO_DECISION, Objective

_ROUNDING_ERROR = 1e-12  # relative; far above that of a product of a few hundred floats
_HIGHEST_PREMIUM = 1e13  # beyond this, a float does not hold every cent


@dataclass(frozen=True, eq=False)
class Rater:
    """A rating plan as a model's scorer. Its arrays have an entry for each factor."""

    base_rate: float
    min_premium: float
    columns: Ints
    products: Ints  # or FREE
    missing: Floats  # the relativity for a no-hit, or NaN if the plan has none
    cheapest: Floats
    dearest: Floats
    # A record whose reports could take its premium above this orders them all, so no error can be larger.
    premium_limit: float = math.inf

    @classmethod
    def of(cls, encoder: Encoder) -> Rater:
        """Returns the rater of the encoder's plan. Raises a ConfigError if the plan does not fit the config."""
        spec, table = encoder.spec, encoder.points_table
        assert spec.incumbent
        assert table
        if not table.needed.any():
            raise ConfigError(
                "incumbent.rating_plan: none of its factors is in a product, so there is no report to order. "
                "List the columns of each report under `products`."
            )
        rows = ((i, v.column.product, v.missing, v.least, v.most) for i, v in table.variables.items())
        columns, products, missing, cheapest, dearest = map(np.array, zip(*rows, strict=True))
        return cls(base_rate(spec), spec.incumbent.min_premium, columns, products, missing, cheapest, dearest)

    def logits(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns the premiums as [record, 1], which is the form in which a model gives its outputs."""
        return self.premiums(batch, held)[:, None]

    def premiums(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns each record's premium, or NaN if it has a no-hit for which the plan has no missing level."""
        return rounded_premiums(self.base_rate, self.relativities(batch, held), self.min_premium)

    def relativities(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns the relativities as [factor, record]. A report counts only if the batch has it too."""
        assert batch.column_points is not None
        assert batch.default_points is not None
        relativities = batch.column_points[self.columns]
        for factor, default in zip(np.flatnonzero(self.products != FREE), batch.default_points, strict=True):
            product = self.products[factor]
            np.copyto(relativities[factor], self.missing[factor], where=batch.without_data[product])
            np.copyto(relativities[factor], default, where=~(held[product] & batch.held[product]))
        return relativities

    def highest_premiums(self, batch: EncodedBatch) -> Floats:
        """Returns the most that each record's premium could be, whatever its reports say."""
        assert batch.column_points is not None
        is_free = self.products == FREE
        known = batch.column_points[self.columns[is_free]].prod(axis=0)
        return np.maximum(self.base_rate * self.dearest[~is_free].prod() * known, self.min_premium)

    @property
    def highest_premium(self) -> float:
        """The most that the plan can charge anyone, with a cent to spare for rounding."""
        return max(self.base_rate * float(self.dearest.prod()), self.min_premium) + 0.01

    @property
    def largest_error(self) -> float:
        """The most by which any record's premium can be wrong."""
        narrowing = float((self.cheapest / self.dearest)[self.products != FREE].prod())
        return self.premium_limit * (1 - narrowing) + 0.01

    def widths(self, products: int) -> Floats:
        """Returns how far each product can move the logarithm of a premium."""
        is_priced = self.products != FREE
        widths = np.bincount(
            self.products[is_priced], np.log(self.dearest / self.cheapest)[is_priced], products
        )
        return widths.astype(float)


def base_rate(spec: Spec) -> float:
    """Returns the base rate in the config or in the plan's own row. Raises a ConfigError if there is none, or two."""
    assert spec.incumbent
    assert spec.scorecard
    given, in_table = spec.incumbent.base_rate, spec.scorecard.base_points
    if given and in_table and given != in_table:
        raise ConfigError(
            f"incumbent.base_rate: is {given:.10g}, but the rating plan's own row says {in_table:.10g}. Keep one."
        )
    if not (rate := given or in_table):
        raise ConfigError(
            "incumbent.base_rate: is needed with a rating plan. It is the premium that the relativities multiply, "
            "such as 412.00."
        )
    return rate


def rounded_premiums(base: float, relativities: Floats, minimum: float) -> Floats:
    """Returns the premiums for [factor, record] relativities, exactly as decimal arithmetic gives them.

    Half a cent is rounded up. Floats cannot tell which side of it a premium lies on, so those few are worked out again.
    """
    exact = np.maximum(base * relativities.prod(axis=0), minimum).clip(max=_HIGHEST_PREMIUM) * 100
    cents = np.floor(exact + 0.5)
    if len(doubtful := np.flatnonzero(np.abs(np.abs(exact - cents) - 0.5) <= _ROUNDING_ERROR * exact)):
        cases, case_of = np.unique(relativities[:, doubtful], axis=1, return_inverse=True)
        worked_out = [_exact_cents([base, *case], minimum) for case in cases.T.tolist()]
        cents[doubtful] = np.array(worked_out)[case_of.ravel()]
    return cents / 100


def _exact_cents(terms: list[float], minimum: float) -> int:
    premium = max(math.prod(Fraction(str(term)) for term in terms), Fraction(str(minimum)))
    return math.floor(premium * 100 + Fraction(1, 2))


@dataclass
class MisratedPremium(Objective):
    """The premium that is charged wrongly, in either direction, on the quotes that become policies."""

    bands: Bands | None
    conversion: float  # the part that all records share
    typical_premium: float = 1.0

    unit = "money"
    routing_name = "premium"
    edge_format = ",.10g"
    has_cutoffs = False

    def __post_init__(self) -> None:
        self.scale = self.conversion * self.typical_premium

    def thresholds(self, mean_outcome: float) -> Floats:
        """Returns the typical premium. No premium is more in doubt than another."""
        return np.array([self.typical_premium])

    def decisions(self, outputs: Floats) -> Ints:
        """Returns the band of each premium, which is 0 without bands, or NO_DECISION where there is no premium."""
        return np.where(
            np.isnan(outputs[:, 0]), NO_DECISION, self.bands.of(outputs[:, 0]) if self.bands else 0
        )

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Returns each record's expected loss. `outcome` is its premium with every report."""
        return self.conversion * np.abs(outputs[:, 0] - outcome)

"""Past records with their full premiums, and the comparison of those with the premiums that a policy gives them.

The full premium is the rating plan's with every report (product) that the config's rules let a record have. A basket is
a set of reports. Money is in currency units.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.money import UNIT
from cate_spark.config.sections import Pricing
from cate_spark.data.encoder import Encoder
from cate_spark.data.groups import groups_of
from cate_spark.data.history import History, RowFilter
from cate_spark.data.label import UNLABELLED
from cate_spark.data.prices import charges
from cate_spark.data.privacy import FEWEST_IN_REPORT
from cate_spark.data.sample import Sample
from cate_spark.errors import DataError
from cate_spark.model.decide import simulate_nights
from cate_spark.model.leakage import ERROR_EDGES, GroupLeakage, Leakage, Limit, ProductLeakage
from cate_spark.model.model import FINAL, Model
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.policy import by_basket
from cate_spark.policy.record_state import is_blocked
from cate_spark.targets.rating_plan.premiums import Rater
from cate_spark.targets.rating_plan.scoring import rater_of
from cate_spark.training.audit import AuditedRecords, TreatedRecords
from cate_spark.training.certifying import start_under_rules

_MOST_BASKETS = 12  # on the card


@dataclass(frozen=True, eq=False)
class RatedRecords:
    """Records of a history whose full premium is known. None holds a report that a rule forbids."""

    history: History
    sample: Sample
    rows: Ints  # each record's row index in the history's sample
    premiums: Floats

    @classmethod
    def of(cls, history: History, encoder: Encoder, part: RowFilter | None = None) -> RatedRecords:
        """Returns the records that `part` selects, leaving out any whose full premium cannot be worked out."""
        sample, rows = (history.where(part) if part else history).sample(encoder)
        if part:
            rows = np.flatnonzero(part(history.cells, history.draws))[rows]
        ineligible = history.ineligible[:, rows]
        sample = replace(sample, batch=sample.batch.holding(~ineligible))
        premiums = Rater.of(encoder).premiums(sample.batch, sample.batch.held)
        is_rated = (sample.batch.held | ineligible)[encoder.needed].all(axis=0) & ~np.isnan(premiums)
        if not is_rated.any():
            raise DataError(
                f"Too few rows of {history.location} have a premium with every report. Give more history."
            )
        return cls(history, sample, rows, premiums).take(np.flatnonzero(is_rated))

    def take(self, records: Ints) -> RatedRecords:
        return RatedRecords(
            self.history, self.sample.take(records), self.rows[records], self.premiums[records]
        )

    def one_per_id(self) -> RatedRecords:
        """Returns each id's first row, which is a uniform draw since the sample is in a random order."""
        return self.take(np.unique(self.sample.groups))


@dataclass(frozen=True, eq=False)
class PremiumComparison:
    """Each record's premium and bill under a policy, beside those with every report. The last axis is the record."""

    rows: Ints  # in the history's sample
    weights: Floats
    conversion: Floats
    full: Floats
    charged: Floats  # NaN where the record ends incomplete
    bill: Floats
    full_bill: Floats
    bought_on: Ints  # [product, record]: the round in which it is ordered, or 0

    @classmethod
    def of(cls, model: Model, records: RatedRecords) -> PremiumComparison:
        """Returns the result of playing the model's policy on these records, under the history's rules."""
        batch, prices = records.sample.batch, model.prices
        start = start_under_rules(model.spec, records.history, batch, records.rows)
        final, bought_on = simulate_nights(model, batch, start)
        wanted = model.encoder.needed[:, None] | start.required
        if bands := model.spec.bands:
            wanted = wanted | prices.required_for[:, bands.of(records.premiums)]
        return cls(
            rows=records.rows,
            weights=records.sample.weights,
            conversion=(model.spec.pricing or Pricing()).fixed_conversion * batch.exposure,
            full=records.premiums,
            charged=np.where(final.status == FINAL, final.outputs[:, 0], np.nan),
            bill=charges(prices, batch, final.held) / UNIT,
            full_bill=charges(prices, batch, wanted & ~is_blocked(start.standing)) / UNIT,
            bought_on=bought_on,
        )

    @classmethod
    def joined(cls, parts: Sequence[PremiumComparison]) -> PremiumComparison:
        arrays = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(each, axis=-1) for each in arrays))

    @property
    def shortfalls(self) -> Floats:
        """How far each premium is below the full one. It is negative for an overcharge, and 0 with no premium."""
        return np.nan_to_num(self.full - self.charged)

    @property
    def errors(self) -> Floats:
        return np.abs(self.shortfalls)

    @property
    def missed(self) -> float:
        """The mean mis-rated premium on the quotes that become policies, per record."""
        return self.mean(self.conversion * self.errors)

    @property
    def leakage(self) -> float:
        return self.mean(self.errors) / self.mean(self.full)

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def group(self, name: str, members: Flags) -> GroupLeakage:
        """Returns the means over some of the records."""
        figures = self.bill, self.full, self.shortfalls.clip(0), (-self.shortfalls).clip(0)
        means = (float(np.average(each[members], weights=self.weights[members])) for each in figures)
        return GroupLeakage(name, int(members.sum()), *means)

    def audited(self, history: History) -> AuditedRecords:
        """Returns the records as an audit of groups needs them: in their bands by the policy, and with every report."""

        def treated(premiums: Floats, bill: Floats) -> TreatedRecords:
            bands = history.spec.bands.of(premiums) if history.spec.bands else 0
            return TreatedRecords(
                bill, np.sign(bill), np.where(np.isnan(premiums), NO_DECISION, bands), self.weights
            )

        ways = treated(self.charged, self.bill), treated(self.full, self.full_bill)
        labels = np.full(len(self.rows), UNLABELLED)
        return AuditedRecords(history.spec, 2, labels, history.draws[self.rows], self.weights, *ways)


def by_product(model: Model, records: RatedRecords, compared: PremiumComparison) -> Iterator[ProductLeakage]:
    """Yields each report's effect: how far a premium moves if just that report is taken away, or added."""
    rater, batch, bought = rater_of(model), records.sample.batch, compared.bought_on > 0
    charged, without_fees = rater.premiums(batch, bought), replace(model.prices, fees=0 * model.prices.fees)
    for index, product in enumerate(model.spec.products):
        if model.encoder.needed[index] or bought[index].any():
            only = (np.arange(len(bought)) == index)[:, None]
            moves = np.abs(rater.premiums(batch, bought ^ only) - charged)
            spend = charges(without_fees, batch, bought & only) / UNIT
            figures = bought[index], spend, moves * bought[index], moves * ~bought[index]
            yield ProductLeakage(product.name, *map(compared.mean, figures))


def leakage_of(
    history: History, compared: PremiumComparison, products: tuple[ProductLeakage, ...], stopped_by: Limit
) -> Leakage:
    """Returns the figures of a comparison for the card and the evaluation."""
    spec, size, people = history.spec, len(compared.rows), history.draws[compared.rows]
    error_bins = np.searchsorted(ERROR_EDGES, compared.errors / compared.full.clip(0.01))

    def histogram(counted: Flags) -> tuple[float, ...]:
        return tuple(compared.mean(counted & (error_bins == each)) for each in range(len(ERROR_EDGES) + 1))

    baskets = [
        (" + ".join(spec.products[p].name for p in basket) or "nothing", np.isin(np.arange(size), records))
        for basket, records in sorted(by_basket(compared.bought_on > 0), key=lambda each: -len(each[1]))[
            :_MOST_BASKETS
        ]
        if len(np.unique(people[records])) >= FEWEST_IN_REPORT
    ]
    return Leakage(
        overall=compared.group("all", np.ones(size, bool)),
        full_bill=compared.mean(compared.full_bill),
        missed=compared.missed,
        incomplete=compared.mean(np.isnan(compared.charged)),
        exact=compared.mean(compared.charged == compared.full),
        too_low=histogram(compared.shortfalls > 0),
        too_high=histogram(compared.shortfalls < 0),
        by_product=products,
        by_basket=tuple(compared.group(*each) for each in baskets),
        by_group={
            name: tuple(compared.group(*each) for each in groups_of(spec, name, cells, people))
            for name, cells in history.audited(compared.rows).items()
        },
        stopped_by=stopped_by,
    )

"""The results of each way of buying paid data (products) under a model of claim counts, measured on real claims.

The pricing loss is the profit that a way of buying loses on wrong prices, compared with buying everything. It is the
difference in Poisson deviance, at the rate of exchange that the config's `pricing` gives.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, distinct_columns
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.claims import ClaimTotals
from cate_spark.data.encoder import Cells
from cate_spark.data.groups import OTHER_GROUP, groups_of
from cate_spark.data.label import UNLABELLED
from cate_spark.data.prices import Prices, charges
from cate_spark.data.privacy import FEWEST_IN_REPORT
from cate_spark.data.sample import Sample
from cate_spark.model.card import Input
from cate_spark.model.experience import ClaimRecords, Experience, ExperienceTable
from cate_spark.model.families import POISSON
from cate_spark.targets.counts.scoring import PoissonDeviance
from cate_spark.training.audit import AuditedRecords, TreatedRecords
from cate_spark.training.simulation import Simulation

_MOST_BASKETS, _MOST_FACTORS = 12, 6  # that get a row or a table of their own


@dataclass(frozen=True)
class CountScores:
    """The metrics on some records, which are columns of results.csv."""

    deviance: float  # Poisson, per record
    gini: float
    actual_over_expected: float
    spend: float
    products: float  # bought per record
    pricing_loss: float | None  # None without `pricing`


@dataclass(frozen=True, eq=False)
class CountResult:
    """What one way of buying did to each record. Every array has one entry, or one row, for each record."""

    weights: Floats  # the record's weight in the mean bill, product count and losses
    holder_weights: Floats  # for the Gini and the tables: those who hold their purchases stand for the rest
    time: Floats
    claims: Floats
    frequency: Floats
    decision: Ints  # the band, if there are bands
    bought: Flags  # [record, product]
    products: Floats  # how many are bought
    buys: Floats  # whether it buys anything
    bill: Floats  # the spend on data, in currency units
    deviance: Floats
    pricing_loss: Floats | None

    @classmethod
    def of(cls, spec: Spec, totals: ClaimTotals, way: Simulation, everything: Simulation) -> CountResult:
        """Returns each record's results. `totals` are the averages of the history that the model learnt from."""
        sample, claims, prices = way.sample, way.sample.claims, Prices.of(spec)
        assert claims

        deviance, full = (
            of.estimates(lambda _, outputs: deviances(sample, outputs)) for of in (way, everything)
        )
        return cls(
            weights=sample.weights,
            holder_weights=way.holder_weights,
            time=claims.time,
            claims=claims.counts,
            frequency=POISSON.means(way.outputs[:, 0]),
            decision=PoissonDeviance(spec, totals).decisions(way.outputs),
            bought=way.bought.T,
            products=way.estimates(lambda bought, _: bought.sum(axis=0)),
            buys=way.estimates(lambda bought, _: bought.sum(axis=0) > 0),
            bill=way.estimates(lambda bought, _: charges(prices, sample.batch, bought) / UNIT),
            deviance=deviance,
            pricing_loss=deviance_costs(spec, totals, sample) * (deviance - full) if spec.pricing else None,
        )

    @property
    def treated(self) -> TreatedRecords:
        """The bills and decisions, as an audit needs them."""
        return TreatedRecords(self.bill, self.buys, self.decision, self.holder_weights)

    @property
    def loss(self) -> Floats:
        """The pricing loss if the config has `pricing`, and otherwise the deviance."""
        return self.deviance if self.pricing_loss is None else self.pricing_loss

    def records(self, ids: Ints) -> ClaimRecords:
        return ClaimRecords(ids, self.holder_weights, self.time, self.claims, self.frequency, self.bill)

    @cached_property
    def scores(self) -> CountScores:
        """The metrics over all of the records."""

        def mean(values: Floats) -> float:
            return float(np.average(values, weights=self.weights))

        records = self.records(np.arange(len(self.time)))
        return CountScores(
            deviance=mean(self.deviance),
            gini=records.gini()[0],
            actual_over_expected=records.row().ratio,
            spend=mean(self.bill),
            products=mean(self.products),
            pricing_loss=None if self.pricing_loss is None else mean(self.pricing_loss),
        )


def deviances(sample: Sample, outputs: Floats) -> Floats:
    """Returns each record's Poisson deviance on its real claims."""
    claims = sample.claims
    assert claims
    return 2 * claims.time * POISSON.losses(outputs[:, 0], claims.frequencies)


def deviance_costs(spec: Spec, totals: ClaimTotals, sample: Sample) -> Floats:
    """Returns the profit that each record loses for a unit of deviance."""
    return PoissonDeviance(spec, totals).scale / totals.mean_time * sample.batch.exposure


def audited_records(spec: Spec, ways: Mapping[str, CountResult], ids: Ints) -> AuditedRecords:
    """Returns the records for an audit of their bands. It has no outcomes, as a share with a claim ignores time."""
    policy, labels = ways["policy"], np.full(len(ids), UNLABELLED)
    return AuditedRecords(spec, 2, labels, ids, policy.weights, policy.treated, ways["everything"].treated)


def experience_of(
    spec: Spec, ways: Mapping[str, CountResult], ids: Ints, cells: Cells, rows: Ints, inputs: Sequence[Input]
) -> Experience:
    """Returns the policy's actual against expected claims. `rows` locates the records in the history's `cells`."""
    policy, full = ways["policy"].records(ids), ways["everything"].frequency

    def by_column(name: str) -> ExperienceTable:
        return policy.rows(groups_of(spec, name, cells[name].take(rows), ids), full)

    labels = spec.bands.labels if spec.bands else ()
    factors = [each.column for each in inputs[:_MOST_FACTORS] if each.importance]
    return Experience(
        overall=policy.row(rival=full),
        lift=policy.lift(),
        double_lifts={name: policy.lift(ways[name].frequency) for name in ("everything", "nothing")},
        lorenz={name: ways[name].records(ids).lorenz() for name in ("policy", "everything", "nothing")},
        by_basket=policy.rows(_baskets(spec, ways["policy"].bought.T), full),
        by_group={name: by_column(name) for name in spec.audit_only if name in cells},
        by_factor={name: by_column(name) for name in factors},
        by_band=policy.rows(
            ((label, ways["policy"].decision == band) for band, label in enumerate(labels)), full
        ),
    )


def _baskets(spec: Spec, bought: Flags) -> Iterator[tuple[str, Flags]]:
    """Yields the name and the records of each common set of purchases, and then those of all the others."""
    patterns, pattern_of = distinct_columns(bought)
    sizes = np.bincount(pattern_of)
    common = [
        each for each in np.argsort(-sizes, kind="stable")[:_MOST_BASKETS] if sizes[each] >= FEWEST_IN_REPORT
    ]
    for each in common:
        names = (spec.products[product].name for product in np.flatnonzero(patterns[each]))
        yield " + ".join(names) or "nothing", pattern_of == each
    yield OTHER_GROUP, ~np.isin(pattern_of, common)

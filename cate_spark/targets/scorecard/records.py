"""Past records (a history) labelled with the incumbent's decisions, and the comparison of our decisions with those.

The incumbent is the user's own scorecard. A record's full score is the incumbent's score with all products (paid
data) bought. A band is a score range with one decision, such as approve. The config's rules can bar a record from a
product. The records are split in two: one part to fit on, and one on which to certify (test) that few decisions differ.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.money import UNIT
from cate_spark.data.encoder import Encoder
from cate_spark.data.groups import groups_of
from cate_spark.data.history import History, RowFilter
from cate_spark.data.label import UNLABELLED, Classes
from cate_spark.data.points import variables_by_column
from cate_spark.data.prices import charges
from cate_spark.data.sample import Sample
from cate_spark.errors import DataError
from cate_spark.model.card import Agreement, GroupAgreement
from cate_spark.model.model import FINAL, UNDECIDED, Decisions, Model
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.record_state import RecordState, is_blocked
from cate_spark.selection.screening import shortlist
from cate_spark.targets.scorecard.estimator import full_scores
from cate_spark.targets.scorecard.scoring import DECIDED_BY, INCUMBENT
from cate_spark.training.audit import AuditedRecords, TreatedRecords
from cate_spark.training.trainer import digest_of


@dataclass(frozen=True, eq=False)
class ScoredRecords:
    """Records labelled with the incumbent's band, or with NO_DECISION if a rule barred a product that it needs."""

    sample: Sample
    rows: Ints  # each record's row index in the history's sample

    @classmethod
    def of(cls, history: History, encoder: Encoder, part: RowFilter | None = None) -> ScoredRecords:
        """Returns the records that `part` selects. One with no full score is dropped, unless a rule is the cause."""
        assert history.spec.bands
        sample, rows = (history.where(part) if part else history).sample(encoder)
        if part:
            rows = np.flatnonzero(part(history.cells, history.draws))[rows]
        scores, lacking = full_scores(encoder, sample.batch), _lacking(encoder, sample)
        if np.isnan(scores).all():
            raise DataError(
                f"Too few rows of {history.location} have the incumbent's full score. Give more history."
            )
        is_explained = lacking.any(axis=0) & (lacking <= history.ineligible[:, rows]).all(axis=0)
        bands = np.where(np.isnan(scores), NO_DECISION, history.spec.bands.of(scores))
        labelled = replace(sample, labels=bands, class_weights=np.ones(len(history.spec.bands.labels)))
        return cls(labelled, rows).take(np.flatnonzero((bands != NO_DECISION) | is_explained))

    def take(self, records: Ints) -> ScoredRecords:
        return ScoredRecords(self.sample.take(records), self.rows[records])

    def with_full_score(self) -> ScoredRecords:
        return self.take(np.flatnonzero(self.sample.labels != NO_DECISION))

    def one_per_id(self) -> ScoredRecords:
        """Returns each id's first row, which is a uniform draw since the sample is in a random order."""
        return self.take(np.unique(self.sample.groups))

    def digest(self, inputs: Flags) -> str:
        """Returns a hash of the data for the regressions that predict the full score. `inputs` flags their columns."""
        batch = self.sample.batch
        owners = np.array([(column.product, column.is_category) for column in batch.columns])
        optional = (
            batch.points,
            batch.supplied_score,
            self.sample.row_weights if self.sample.is_weighted else None,
            None if inputs.all() else inputs,
        )
        given = (each for each in optional if each is not None)
        return digest_of(owners, batch.codes, batch.without_data, self.sample.groups, *given)


def shortlisted(history: History, encoder: Encoder, fitting: RowFilter) -> Encoder:
    """Returns the encoder cut to the best `max_columns` priced columns, plus all that the scorecard itself uses."""
    spec = history.spec
    if len(spec.priced_columns) <= spec.max_columns:
        return encoder
    sample = ScoredRecords.of(history, encoder, fitting).with_full_score().sample
    variables = variables_by_column(spec)
    kept = set(shortlist(sample, np.zeros(len(sample), np.intp), spec.max_columns).tolist())
    columns = (each for index, each in enumerate(encoder.columns) if index in kept or each.name in variables)
    return replace(encoder, columns=tuple(columns))


def untested_if_ineligible(history: History, encoder: Encoder) -> tuple[int, ...]:
    """Returns the index of each product that the full score needs and some (possibly) ineligible record lacks."""
    sample, rows = history.sample(encoder)
    is_unknown = np.array([f"eligible{p}" not in history.answers for p in range(len(sample.batch.held))])
    kept_out = _lacking(encoder, sample) & (history.ineligible[:, rows] | is_unknown[:, None])
    return tuple(np.flatnonzero(kept_out.any(axis=1)).tolist())


def _lacking(encoder: Encoder, sample: Sample) -> Flags:
    """Returns a [product, record] mask: true where the full score needs the product and the record lacks its data."""
    return encoder.needed[:, None] & ~sample.batch.held


class KnownOutcomes(NamedTuple):
    labels: Ints  # [sampled row]: 1 for the bad outcome, 0 for the good one, or UNLABELLED
    notes: tuple[str, ...] = ()  # why the label could not be used


def read_outcomes(history: History) -> KnownOutcomes:
    """Returns the history's outcomes. They only inform reports, so a label that cannot be used gives only a note."""
    spec, unknown = history.spec, np.full(len(history.labels), UNLABELLED)
    if not spec.label or (cells := history.cells.get(spec.label)) is None:
        return KnownOutcomes(unknown)
    try:
        classes = Classes.fit(spec, cells)
    except DataError as error:
        return KnownOutcomes(unknown, (f"No bad rates are shown. {error}",))
    if len(classes) > 2:
        note = f"No bad rates are shown, as {spec.label!r} has {len(classes)} classes. Set label.positive."
        return KnownOutcomes(unknown, (note,))
    return KnownOutcomes(classes.read(cells))


@dataclass(frozen=True, eq=False)
class DecisionComparison:
    """Our decision and bill beside the incumbent's. Each array has an entry for each record."""

    rows: Ints  # in the history's sample
    weights: Floats
    theirs: Ints  # the band, or NO_DECISION where a rule kept the incumbent from deciding
    ours: Ints
    decided_by: Ints  # an index into DECIDED_BY, or UNDECIDED where the record got no final decision
    products: Ints  # how many were bought
    bill: Ints
    full_products: Ints  # `products` and `bill` again, if all that the incumbent needs is bought
    full_bill: Ints

    @classmethod
    def of(
        cls, model: Model, records: ScoredRecords, start: RecordState, final: Decisions
    ) -> DecisionComparison:
        """Returns the comparison of the `final` decisions. `start` is the records' state before buying."""
        prices, labels, is_final = model.prices, records.sample.labels, final.status == FINAL
        # With no full score, we decide only if the missing data could not change the band. That counts as agreement.
        theirs = np.where((labels == NO_DECISION) & is_final, final.decision, labels)
        wanted = model.encoder.needed[:, None] | start.required
        wanted |= prices.required_for[:, theirs] & (theirs != NO_DECISION)
        everything = wanted & ~is_blocked(start.standing)
        return cls(
            rows=records.rows,
            weights=records.sample.weights,
            theirs=theirs,
            ours=final.decision,
            decided_by=np.where(is_final, final.decided_by, UNDECIDED),
            products=final.held.sum(axis=0),
            bill=charges(prices, records.sample.batch, final.held),
            full_products=everything.sum(axis=0),
            full_bill=charges(prices, records.sample.batch, everything),
        )

    def buying_everything(self) -> DecisionComparison:
        """Returns the comparison as it would be if we bought and decided just as the incumbent does."""
        decided_by = np.where(self.theirs == NO_DECISION, UNDECIDED, INCUMBENT)
        return replace(
            self, ours=self.theirs, decided_by=decided_by, products=self.full_products, bill=self.full_bill
        )

    @property
    def is_wrong(self) -> Flags:
        """Whether each record got a final decision other than the incumbent's."""
        return (self.decided_by != UNDECIDED) & (self.ours != self.theirs)

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))


def agreement(history: History, compared: DecisionComparison, outcomes: Ints) -> Agreement:
    """Returns the spend, and confusion tables of the incumbent's bands and ours. `outcomes` has one per sampled row."""
    spec, is_final = history.spec, compared.decided_by != UNDECIDED
    assert spec.bands
    bands, has_outcomes = len(spec.bands.labels), (outcomes != UNLABELLED).any()

    def table(counted: Flags) -> tuple[tuple[int, ...], ...]:
        cells = (compared.theirs * bands + compared.ours)[counted & is_final]
        return tuple(map(tuple, np.bincount(cells, minlength=bands**2).reshape(bands, bands).tolist()))

    def group(name: str, members: Flags) -> GroupAgreement:
        moves = (compared.ours - compared.theirs)[members & is_final]
        spend = float(np.average(compared.bill[members], weights=compared.weights[members]))
        return GroupAgreement(name, len(moves), spend, int((moves > 0).sum()), int((moves < 0).sum()))

    return Agreement(
        decisions=table(is_final),
        with_outcome=table(outcomes[compared.rows] != UNLABELLED) if has_outcomes else None,
        positive=table(outcomes[compared.rows] == 1) if has_outcomes else None,
        incomplete=int((~is_final).sum()),
        decided_by={name: int((compared.decided_by == code).sum()) for code, name in enumerate(DECIDED_BY)},
        spend=compared.mean(compared.bill),
        full_bill=compared.mean(compared.full_bill),
        wrongly_given=tuple(
            compared.mean(compared.is_wrong & (compared.ours == band)) for band in range(bands)
        ),
        groups={
            name: tuple(group(*each) for each in groups_of(spec, name, cells, history.draws[compared.rows]))
            for name, cells in history.audited(compared.rows).items()
        },
    )


def audited(history: History, compared: DecisionComparison, outcomes: Ints) -> AuditedRecords:
    """Returns the records as a fair-lending audit needs them: decided by us, and with everything bought."""
    ways = []
    for way in (compared, compared.buying_everything()):
        decisions = np.where(way.decided_by == UNDECIDED, -1, way.ours)
        ways.append(TreatedRecords(way.bill / UNIT, np.sign(way.products), decisions, way.weights))
    labels, ids = outcomes[compared.rows], history.draws[compared.rows]
    return AuditedRecords(history.spec, 2, labels, ids, compared.weights, *ways)

"""The comparison of our final decisions with the incumbent's, overall and in each audited group.

The incumbent is the user's own scorecard. It buys all the data that it needs, and its decision is its score's band.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.charges import charges
from cate_spark.data.groups import groups_of
from cate_spark.data.history import History
from cate_spark.data.label import UNLABELLED
from cate_spark.model.card import Agreement, GroupAgreement
from cate_spark.model.decide import starting_state
from cate_spark.model.model import FINAL, UNDECIDED, Decisions, Model
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.record_state import RecordState, is_blocked
from cate_spark.policy.rules import apply_rules
from cate_spark.targets.scorecard.estimator import ScoreBounds
from cate_spark.targets.scorecard.records import ScoredRecords
from cate_spark.targets.scorecard.scoring import DECIDED_BY, INCUMBENT
from cate_spark.training.audit import AuditedRecords, TreatedRecords


@dataclass(frozen=True, eq=False)
class DecisionComparison:
    """Our decision and bill beside the incumbent's. Each array has an entry for each record."""

    rows: Ints  # in the history's sample
    weights: Floats
    theirs: Ints  # the band, or NO_DECISION where a rule kept the incumbent from deciding
    ours: Ints
    decided_by: Ints  # UNDECIDED where the record is incomplete
    products: Ints  # how many were bought
    bill: Ints
    full_products: Ints  # the same two, for the incumbent by itself
    full_bill: Ints

    @classmethod
    def of(
        cls, model: Model, records: ScoredRecords, start: RecordState, final: Decisions
    ) -> DecisionComparison:
        """Returns the comparison of the `final` decisions. `start` is the records' state before buying."""
        prices, labels, is_final = model.prices, records.sample.labels, final.status == FINAL
        # Without a full score a record is final only by the bounds, which cannot be wrong.
        theirs = np.where((labels == NO_DECISION) & is_final, final.decision, labels)
        wanted = ScoreBounds.of(model.encoder).needed[:, None] | start.required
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

    @classmethod
    def joined(cls, parts: Sequence[DecisionComparison]) -> DecisionComparison:
        """Returns the records of several splits as one comparison."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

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


def start_under_rules(spec: Spec, history: History, records: ScoredRecords) -> RecordState:
    """Returns the state of these records before anything is bought, with the history's rules applied."""
    start = starting_state(spec, records.sample.batch)
    return apply_rules(start, history.rules, lambda alias: history.answers[alias][records.rows])


def agreement(history: History, compared: DecisionComparison, outcomes: Ints) -> Agreement:
    """Returns the tables of decisions and the spend, for a model's card. `outcomes` is of the history's sample."""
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

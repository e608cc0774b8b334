"""Counts how our final decisions compare with the incumbent's, overall and in each audited group."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.errors import DataError
from cate_spark.features.charges import charges
from cate_spark.features.groups import groups_of
from cate_spark.features.history import History
from cate_spark.features.label import UNLABELLED, Classes
from cate_spark.model import Model
from cate_spark.model.card import Agreement, GroupAgreement
from cate_spark.model.certified_path import DECIDED_BY, INCUMBENT, UNDECIDED
from cate_spark.model.decide import FINAL, Decisions
from cate_spark.model.score_estimator import ScoreBounds
from cate_spark.spec.money import UNIT
from cate_spark.training.audit import Audited, Treated
from cate_spark.training.incumbent.records import ScoredRecords

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each array has an entry for each record."""

    rows: Ints  # in the history's sample
    theirs: Ints  # the band
    ours: Ints
    decided_by: Ints  # UNDECIDED where the record is incomplete
    products: Ints  # how many were bought
    bill: Ints
    full_products: Ints  # the same two, for the incumbent by itself
    full_bill: Ints

    @classmethod
    def of(
        cls, model: Model, records: ScoredRecords, final: Decisions, required: Flags | bool = False
    ) -> Comparison:
        """`required` is what rules make each record buy."""
        assert final.decided_by is not None
        prices, theirs = model.prices, records.sample.labels
        everything = ScoreBounds.of(model.encoder).needed[:, None] | prices.required_for[:, theirs] | required
        return cls(
            rows=records.rows,
            theirs=theirs,
            ours=final.decision,
            decided_by=np.where(final.status == FINAL, final.decided_by, UNDECIDED),
            products=final.held.sum(axis=0),
            bill=charges(prices, records.sample.batch, final.held),
            full_products=everything.sum(axis=0),
            full_bill=charges(prices, records.sample.batch, everything),
        )

    @classmethod
    def joined(cls, parts: Sequence[Comparison]) -> Comparison:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def buying_everything(self) -> Comparison:
        decided_by = np.full_like(self.decided_by, INCUMBENT)
        return replace(
            self, ours=self.theirs, decided_by=decided_by, products=self.full_products, bill=self.full_bill
        )

    @property
    def disagreement(self) -> float:
        """Among the final decisions."""
        is_final = self.decided_by != UNDECIDED
        return float((is_final & (self.ours != self.theirs)).sum() / max(is_final.sum(), 1))


def agreement(history: History, compared: Comparison, outcomes: Ints) -> Agreement:
    spec, is_final = history.spec, compared.decided_by != UNDECIDED
    assert spec.bands
    bands, has_outcomes = len(spec.bands.labels), (outcomes != UNLABELLED).any()

    def table(counted: Flags) -> tuple[tuple[int, ...], ...]:
        cells = (compared.theirs * bands + compared.ours)[counted & is_final]
        return tuple(map(tuple, np.bincount(cells, minlength=bands**2).reshape(bands, bands).tolist()))

    def group(name: str, members: Flags) -> GroupAgreement:
        moves, spend = (
            (compared.ours - compared.theirs)[members & is_final],
            float(compared.bill[members].mean()),
        )
        return GroupAgreement(name, len(moves), spend, int((moves > 0).sum()), int((moves < 0).sum()))

    return Agreement(
        decisions=table(is_final),
        with_outcome=table(outcomes[compared.rows] != UNLABELLED) if has_outcomes else None,
        positive=table(outcomes[compared.rows] == 1) if has_outcomes else None,
        incomplete=int((~is_final).sum()),
        decided_by={name: int((compared.decided_by == code).sum()) for code, name in enumerate(DECIDED_BY)},
        spend=float(compared.bill.mean()),
        full_bill=float(compared.full_bill.mean()),
        groups={
            name: tuple(group(*each) for each in groups_of(spec, name, cells))
            for name, cells in history.audited(compared.rows).items()
        },
    )


def audited(history: History, compared: Comparison, outcomes: Ints) -> Audited:
    ones = np.ones(len(compared.rows))
    ways = (
        Treated(
            each.bill / UNIT,
            np.sign(each.products),
            np.where(each.decided_by == UNDECIDED, -1, each.ours),
            ones,
        )
        for each in (compared, compared.buying_everything())
    )
    return Audited(history.spec, 2, outcomes[compared.rows], history.draws[compared.rows], ones, *ways)


def read_outcomes(history: History) -> Ints:
    """Of the sampled rows. They only inform the reports, so a label that cannot be used stops nothing."""
    spec, unknown = history.spec, np.full(len(history.labels), UNLABELLED)
    if not spec.label or (cells := history.cells.get(spec.label)) is None:
        return unknown
    try:
        classes = Classes.fit(spec, cells)
    except DataError as error:
        log.warning("No bad rates are shown. %s", error)
        return unknown
    if len(classes) > 2:
        log.warning(
            "No bad rates are shown, as %r has %d classes. Set label.positive.", spec.label, len(classes)
        )
        return unknown
    return classes.read(cells)

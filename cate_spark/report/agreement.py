"""Our decisions against an incumbent's, in the user's names and units. These fields are keys of `inspect --json`."""

from __future__ import annotations

from dataclasses import dataclass

from cate_spark.model import Model, card
from cate_spark.spec import Spec
from cate_spark.spec.money import UNIT


@dataclass(frozen=True)
class DecisionPair:
    """The records to which the incumbent gives one decision, and we give another or the same."""

    incumbent: str
    ours: str
    records: int
    with_outcome: int | None
    bad_rate: float | None  # the share of positive labels among those


@dataclass(frozen=True)
class GroupDescription:
    name: str
    records: int
    spend: float
    higher: int  # records that we put in a higher band than the incumbent does
    lower: int

    @property
    def disagreement(self) -> float | None:
        return (self.higher + self.lower) / self.records if self.records else None


@dataclass(frozen=True)
class AgreementDescription:
    records: int  # with a final decision
    disagreements: int
    incomplete: int
    spend: float
    full_bill: float
    decided_by: dict[str, int]
    pairs: tuple[DecisionPair, ...]  # by the incumbent's band, and then ours
    groups: dict[str, tuple[GroupDescription, ...]]  # by `audit_only` column
    wrongly_given: dict[str, float]  # by our decision: the share of all records, weighted

    @property
    def disagreement(self) -> float:
        return sum(self.wrongly_given.values())

    @property
    def saving(self) -> float:
        """As a share of the full bill."""
        return 1 - self.spend / self.full_bill if self.full_bill else 0.0


@dataclass(frozen=True)
class IncumbentDescription:
    scorecard: str | None
    score_column: str | None
    max_disagreement: float  # for all decisions together
    bounds: dict[str, float]  # by our decision, where the config gives each its own
    never_estimated: tuple[str, ...]  # the decisions that only the bounds or the full score can give
    certificate_failed: bool
    confidence: float
    never_disagrees: bool
    certificate_uses: int
    agreement: AgreementDescription  # on the certificate's records


def describe_incumbent(model: Model, certificate: card.Certificate | None) -> IncumbentDescription | None:
    spec = model.spec
    if not ((given := spec.incumbent) and spec.bands and certificate):
        return None
    by_band = given.max_disagreement if isinstance(given.max_disagreement, dict) else {}
    return IncumbentDescription(
        given.scorecard,
        given.score_column,
        given.total_bound,
        {label: limit for label, limit in by_band.items() if limit},
        tuple(label for band, label in enumerate(spec.bands.labels) if band not in spec.estimated_bands),
        model.certificate_failed,
        given.confidence,
        certificate.is_exact,
        certificate.uses,
        describe_agreement(spec, certificate.agreement),
    )


def describe_agreement(spec: Spec, counted: card.Agreement) -> AgreementDescription:
    assert spec.bands
    labels = spec.bands.labels

    def pair(theirs: int, ours: int) -> DecisionPair:
        known = counted.with_outcome[theirs][ours] if counted.with_outcome else None
        bad_rate = counted.positive[theirs][ours] / known if known and counted.positive else None
        return DecisionPair(labels[theirs], labels[ours], counted.decisions[theirs][ours], known, bad_rate)

    return AgreementDescription(
        records=counted.records,
        disagreements=counted.disagreements,
        incomplete=counted.incomplete,
        spend=counted.spend / UNIT,
        full_bill=counted.full_bill / UNIT,
        decided_by=counted.decided_by,
        pairs=tuple(pair(theirs, ours) for theirs in range(len(labels)) for ours in range(len(labels))),
        groups={
            column: tuple(GroupDescription(g.name, g.records, g.spend / UNIT, g.higher, g.lower) for g in groups)
            for column, groups in counted.groups.items()
        },
        wrongly_given=dict(zip(labels, counted.wrongly_given, strict=True)),
    )

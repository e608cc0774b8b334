"""The part of a model's description that covers an incumbent: the user's own scorecard or rating plan.

The fields of these classes are keys of `inspect --json`. Money is in currency units, per record.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from cate_spark.config.money import UNIT
from cate_spark.config.scorecard import Bin
from cate_spark.config.spec import Spec
from cate_spark.data.column import FREE
from cate_spark.model.card import Agreement, Certificate, GroupAgreement
from cate_spark.model.leakage import Leakage
from cate_spark.model.model import Model


@dataclass(frozen=True)
class IncumbentDescription:
    """The user's own scorecard, and the certificate: the tested bound on how often our decisions differ."""

    scorecard: str | None
    score_column: str | None
    max_disagreement: float  # for all decisions together
    bounds: dict[str, float]  # the limit on disagreement by our decision, if the config sets one for each
    never_estimated: tuple[str, ...]  # the decisions that are never made from an estimated score
    certificate_failed: bool  # whether nightly runs have since found more disagreement than the bound
    confidence: float
    never_disagrees: bool
    certificate_uses: int  # how many versions were certified on the same records
    agreement: AgreementDescription  # on the held-out records on which the bound was tested


@dataclass(frozen=True)
class RatingPlanDescription:
    """An insurer's rating plan, and the certificate: the tested ceiling on the share of premium that is mis-rated."""

    file: str
    score_column: str | None
    base_rate: float
    min_premium: float
    defaults: tuple[FactorDefault, ...]
    premium_limit: float | None  # a record whose reports could take its premium above this orders them all
    max_leakage: float
    confidence: float
    never_misrates: bool
    certificate_failed: bool  # whether nightly runs have since found more leakage than the ceiling
    certificate_uses: int  # how many versions were certified on the same records
    leakage: Leakage  # on the held-out records on which the ceiling was tested


@dataclass(frozen=True)
class FactorDefault:
    """How a rating factor is rated if its report (`product`) is not ordered."""

    factor: str
    product: str
    declared: str | None  # the column in which the applicant states its value
    level: str  # for a record that states none
    relativity: float
    is_named: bool  # whether the config names that level, which is otherwise the cheapest


@dataclass(frozen=True)
class TableDescription:
    """A points table or a rating plan, as the version holds it."""

    file: str
    checksums: dict[str, str]  # the SHA-256 of each file that it was read from, by name
    base: float  # the base points, or the base rate
    rows: tuple[TableRow, ...]


@dataclass(frozen=True)
class TableRow:
    """One bin of a points table, or one level of a rating plan."""

    variable: str
    product: str | None  # None for a free column
    bin: str  # as the table writes it
    read_as: str | None  # what that was taken to mean, if it is written otherwise
    points: float  # or the relativity


@dataclass(frozen=True)
class AgreementDescription:
    """How our final decisions compare with the incumbent's, on held-out records."""

    records: int  # with a final decision
    disagreements: int
    incomplete: int  # the records with no final decision
    spend: float
    full_bill: float  # the incumbent's own spend
    decided_by: dict[str, int]  # records by source: "incumbent", "bounds" on its score, or an "estimate"
    pairs: tuple[DecisionPair, ...]  # by the incumbent's band, and then ours
    groups: dict[str, tuple[GroupAgreement, ...]]  # by protected attribute; spend is in whole units
    wrongly_given: dict[str, float]  # by our decision: the weighted share of all records given it in error

    @property
    def disagreement(self) -> float:
        """The weighted share of all records whose decision differs from the incumbent's."""
        return sum(self.wrongly_given.values())

    @property
    def saving(self) -> float:
        """The share of the full bill that the policy saves."""
        return 1 - self.spend / self.full_bill if self.full_bill else 0.0


@dataclass(frozen=True)
class DecisionPair:
    """The records to which the incumbent gives one decision, and we give another or the same."""

    incumbent: str
    ours: str
    records: int
    with_outcome: int | None  # how many of the records have a label
    bad_rate: float | None  # the share of positive labels among those


def describe_agreement(spec: Spec, counted: Agreement) -> AgreementDescription:
    """Returns a card's comparison with the incumbent, with the bands named and money in whole units."""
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
            column: tuple(replace(group, spend=group.spend / UNIT) for group in groups)
            for column, groups in counted.groups.items()
        },
        wrongly_given=dict(zip(labels, counted.wrongly_given, strict=True)),
    )


def describe_incumbent(model: Model, certificate: Certificate | None) -> IncumbentDescription | None:
    spec = model.spec
    if not ((given := spec.incumbent) and spec.bands and certificate and certificate.agreement):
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


def describe_rating_plan(model: Model, certificate: Certificate | None) -> RatingPlanDescription | None:
    given, table = model.spec.incumbent, model.encoder.points_table
    if not (given and table and certificate and certificate.leakage):
        return None
    defaults = []
    for index, (declared, level, is_named) in table.defaults.items():
        column = model.encoder.columns[index]
        product = model.spec.products[column.product].name
        defaults.append(FactorDefault(column.name, product, declared, level.label, level.points, is_named))
    return RatingPlanDescription(
        file=str(given.rating_plan),
        score_column=given.score_column,
        base_rate=given.base_rate or table.base_points,
        min_premium=given.min_premium,
        defaults=tuple(defaults),
        premium_limit=certificate.premium_limit,
        max_leakage=given.max_leakage,
        confidence=given.confidence,
        never_misrates=certificate.is_exact,
        certificate_failed=model.certificate_failed,
        certificate_uses=certificate.uses,
        leakage=certificate.leakage,
    )


def describe_table(model: Model) -> TableDescription | None:
    """Returns the points table or the rating plan that the model holds, if any."""
    spec, table = model.spec, model.encoder.points_table
    if not table:
        return None
    assert spec.incumbent
    assert spec.scorecard
    rows = []
    for variable in table.variables.values():
        column = variable.column
        product = None if column.product == FREE else spec.products[column.product].name
        for each in variable.bins:
            read_as = _bin_text(each)
            label = each.label or read_as  # versions of release 2 kept no labels
            is_plain = label.replace(" ", "").casefold() == read_as.replace(" ", "").casefold()
            rows.append(TableRow(column.name, product, label, None if is_plain else read_as, each.points))
    base = spec.incumbent.base_rate or table.base_points
    return TableDescription(str(spec.incumbent.table_file), dict(spec.scorecard.checksums), base, tuple(rows))


def _bin_text(held: Bin) -> str:
    """Returns what a bin holds, as in "[30, 50)" or "own, rent, missing"."""
    parts = [*held.values, *["missing"] * held.missing]
    if held.range:
        # A bin that ends just above a number, such as "30-49", is stored with the next float as its end.
        low, high = (float(f"{end:.15g}") for end in held.range)
        opening, closing = "(" if low < held.range[0] else "[", "]" if high < held.range[1] else ")"
        parts.insert(0, f"{opening}{low:.15g}, {high:.15g}{closing}")
    return ", ".join(dict.fromkeys(parts))

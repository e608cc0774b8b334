"""The description of a model in its user's own names and units, for the terminal, JSON and HTML alike.

The fields of these classes are the keys of `inspect --json`, so they are public. Money is in whole units, per record. A
product is paid data, and a no-hit is a purchase that returned none. The policy has a plan of purchases for each cluster
of records, or one for all. The incumbent is the user's own scorecard, and bands are score ranges that name decisions.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from cate_spark.config.money import UNIT
from cate_spark.config.spec import Product, Spec
from cate_spark.model.card import Agreement, Audit, Certificate, GroupAgreement, ModelCard, Quality
from cate_spark.model.experience import Experience
from cate_spark.model.leakage import Leakage
from cate_spark.model.model import Model
from cate_spark.policy.policy import Plan
from cate_spark.report.formats import money
from cate_spark.report.steps import Names, Step, steps_of, unrepaid_spend

_NOTABLE_SHARE = 0.02  # of the spend
_CLEAR_TREND = 0.5  # three quarters of a column's effect goes one way


@dataclass(frozen=True)
class ModelDescription:
    """All that `inspect` and a model's card say of one version."""

    version: str
    created: str
    history: str  # the location of the training data
    label: str | None
    positive: Names  # the label values that count as positive; empty with over two classes
    classes: dict[str, int]
    rows: RowCounts
    selector: str  # the algorithm that chose the products
    classifier: str
    fill: str  # what the classifier sees for unbought data: "missing", "zero" or "mean"
    budget: dict[str, Any]  # the limits that are set
    decision: dict[str, Any] | None  # the costs of wrong decisions, and the cut-off
    quality: dict[str, QualityDescription]  # by what is bought: "nothing", "policy" or "everything"
    fees: dict[str, float]
    products: tuple[ProductDescription, ...]
    clusters: tuple[ClusterDescription, ...]
    plans: tuple[PlanDescription, ...]
    gain_unit: str  # "bits", "deviance", "money" (per unit of any exposure), or "disagreement"
    notes: tuple[str, ...]
    bands: dict[str, Any] | None
    incumbent: IncumbentDescription | None
    exploring: ExplorationDescription | None
    decisions: Names  # the bands or, without them, the classes
    approvals: Names  # the decisions that count as approval; empty for over two classes with no bands
    inputs: tuple[InputDescription, ...]  # the most important first
    reasons: ReasonsDescription | None
    audits: tuple[Audit, ...]
    history_spend: float | None
    backups: tuple[BackupDescription, ...]
    rules: dict[str, dict[str, Any]]  # by product: for whom it may or must be bought, and when it goes stale
    nightly_cap: float | None
    orders: dict[str, Any]  # the config's settings for orders to vendors
    claims: ClaimsDescription | None  # if the label is a count
    pricing: dict[str, Any] | None
    rating_plan: RatingPlanDescription | None

    @property
    def bought(self) -> list[ProductDescription]:
        """The products that are bought for any record, the most often bought first."""
        return sorted((each for each in self.products if each.share), key=lambda each: -each.share)

    @property
    def searches(self) -> list[PlanDescription]:
        """The `ensemble` selector's plans, one per search. Plans chosen on all clusters together share one search."""
        by_group = {None if plan.pooled else plan.cluster: plan for plan in self.plans}
        return [plan for plan in by_group.values() if "base_selectors" in plan.findings]


@dataclass(frozen=True)
class ClaimsDescription:
    """The columns and the averages of a history of claim counts, and the model's out-of-fold experience on it."""

    time_on_risk: str | None
    amount: str | None
    amount_cap: float | None
    frequency: float
    mean_time: float
    term: float  # the time on risk for which `pricing` values one policy
    mean_amount: float | None  # of one claim, after the cap
    share_over_cap: float  # of the claims' whole cost
    experience: Experience | None


@dataclass(frozen=True)
class RowCounts:
    counted: int  # the history's usable rows
    sampled: int
    unlabelled: int
    rejected: int


@dataclass(frozen=True)
class QualityDescription:
    """What one way of buying spends, and how well it predicts."""

    spend: float
    auc: float | None  # with an incumbent, None unless the history has outcomes
    log_loss: float | None
    decision_loss: float | None
    loss_error: float | None  # the standard error of the decision loss, or else of the log loss
    gini: float | None
    ks: float | None
    deviance: float | None  # Poisson, per record, if the label is a count


@dataclass(frozen=True)
class ProductDescription:
    name: str
    price: float
    fee: str | None
    columns: Names
    share: float  # of the records, for which it is bought
    required_for: Names
    history_share: float | None  # of the history's records, for which it was bought
    no_hit_rate: float  # in the history
    price_by: dict[str, Any] | None
    no_hit_price: float | None


@dataclass(frozen=True)
class BackupDescription:
    """A product that is ordered in place of another, after a no-hit or a failure."""

    name: str
    price: float
    fee: str | None
    price_by: dict[str, Any] | None
    no_hit_price: float | None
    backs_up: str


@dataclass(frozen=True)
class ClusterDescription:
    cluster: int
    share: float
    classes: dict[str, int]
    traits: tuple[TraitDescription, ...]  # the most distinctive first
    frequency: float | None  # of claims, if the label is a count


@dataclass(frozen=True)
class TraitDescription:
    column: str
    typical: str
    overall: str


@dataclass(frozen=True)
class PlanDescription:
    """What one cluster's records buy, as steps. It is `pooled` if it was chosen on all the records."""

    cluster: int | None  # None where one plan serves every record
    pooled: bool
    spend: float
    picks: tuple[PickDescription, ...]
    steps: tuple[Step, ...]
    findings: dict[str, Any]  # the selector's own diagnostics

    @property
    def products(self) -> set[str]:
        """The products that the plan buys when nothing is unavailable."""
        return {name for step in self.steps for rule in step.rules for name in rule.buy}

    @property
    def is_one_basket(self) -> bool:
        return len(self.steps) == 1 and self.steps[0].by is None


@dataclass(frozen=True)
class PickDescription:
    """A product that the selector picked, with the information that it and each of its columns add, in bits."""

    product: str
    gain: float
    columns: dict[str, float]


@dataclass(frozen=True)
class InputDescription:
    column: str
    product: str | None  # None for a free column, which need not be bought
    importance: float  # a share of the whole
    direction: str | None  # as it rises, the score goes "up", "down", "mostly up", "mostly down" or "mixed"
    highest_level: str | None  # of a categorical column: the category that raises the score most
    monotone: bool
    reason: str | None  # its reason code, if it has one


@dataclass(frozen=True)
class ReasonsDescription:
    top: int  # the most reason codes that a record gets
    decisions: Names  # those that get reason codes
    reference_records: int  # the size of the group that a record is compared with
    reference_scores: tuple[float, float]  # the lowest and the highest


@dataclass(frozen=True)
class ExplorationDescription:
    """The random share of the records for which everything is bought, and what that costs."""

    share: float
    spend: float  # on top of the policy's, averaged over all records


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


def describe(model: Model, card: ModelCard) -> ModelDescription:
    """Returns the description of a model, from the model and the figures on its card."""
    spec, rows, classes = model.spec, card.rows, model.classes.names
    past, controls = card.past_purchases, model.controls
    decisions = spec.bands.labels if spec.bands else classes if spec.has_decisions else ()
    return ModelDescription(
        version=card.version,
        created=card.created,
        history=card.history,
        label=spec.label,
        positive=tuple(map(str, spec.positive)) or model.classes.positive,
        classes=dict(zip(classes, rows.by_class, strict=True)),
        rows=RowCounts(sum(rows.by_class), rows.sampled, rows.unlabelled, rows.rejected),
        selector=spec.selector.name,
        classifier=spec.classifier.name,
        fill=spec.fill,
        budget={
            key: limit if key == "max_products" else limit / UNIT
            for key, limit in asdict(spec.budget).items()
            if limit is not None
        },
        decision=asdict(spec.decision) | {"cutoff": spec.cutoff} if spec.decision else None,
        quality={name: _describe_quality(each) for name, each in card.quality.items()},
        fees={name: fee / UNIT for name, fee in spec.fees.items()},
        products=tuple(_describe_products(model, card)),
        clusters=tuple(_describe_clusters(card, classes)),
        plans=tuple(_describe_plans(model, card)),
        gain_unit=model.policy.unit,
        notes=(*card.notes, *_cautions(model, card)),
        bands=asdict(spec.bands) if spec.bands else None,
        incumbent=_describe_incumbent(model, card.certificate),
        exploring=_describe_exploring(model, card),
        decisions=decisions,
        approvals=tuple(decisions[each] for each in spec.approvals if spec.bands or len(decisions) == 2),
        inputs=tuple(_describe_inputs(model, card)),
        reasons=_describe_reasons(model, card, decisions),
        audits=card.audits,
        history_spend=past.spend / UNIT if past else None,
        backups=tuple(BackupDescription(**_price_terms(b), backs_up=str(b.backs_up)) for b in spec.backups),
        rules={
            name: {key: value for key, value in asdict(rule).items() if value and key != "available"}
            for name, rule in controls.rules.items()
        },
        nightly_cap=None if controls.nightly_cap is None else controls.nightly_cap / UNIT,
        orders=asdict(controls.orders),
        claims=_describe_claims(model, card),
        pricing=asdict(spec.pricing) if spec.pricing else None,
        rating_plan=_describe_rating_plan(model, card.certificate),
    )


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


def _describe_incumbent(model: Model, certificate: Certificate | None) -> IncumbentDescription | None:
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


def _describe_rating_plan(model: Model, certificate: Certificate | None) -> RatingPlanDescription | None:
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


def _describe_claims(model: Model, card: ModelCard) -> ClaimsDescription | None:
    if not model.claims:
        return None
    columns = model.spec.time_on_risk, model.spec.amount, model.spec.amount_cap
    return ClaimsDescription(*columns, **asdict(model.claims), experience=card.experience)


def _describe_quality(found: Quality) -> QualityDescription:
    gini = found.gini if found.auc is None else 2 * found.auc - 1
    losses = found.log_loss, found.decision_loss, found.loss_error
    return QualityDescription(found.spend / UNIT, found.auc, *losses, gini, found.ks, found.deviance)


def _describe_products(model: Model, card: ModelCard) -> Iterator[ProductDescription]:
    for index, product in enumerate(model.spec.products):
        yield ProductDescription(
            **_price_terms(product),
            columns=product.columns,
            share=card.purchase_shares[index],
            required_for=product.required_for,
            history_share=card.past_purchases.shares[index] if card.past_purchases else None,
            no_hit_rate=float(model.no_hit_rates[index]),
        )


def _describe_clusters(card: ModelCard, classes: Names) -> Iterator[ClusterDescription]:
    for number, profile in enumerate(card.clusters):
        share = sum(profile.by_class) / sum(card.rows.by_class)
        traits = tuple(TraitDescription(each.column, each.typical, each.overall) for each in profile.traits)
        yield ClusterDescription(
            number, share, dict(zip(classes, profile.by_class, strict=True)), traits, profile.frequency
        )


def _price_terms(product: Product) -> dict[str, Any]:
    """Returns the fields that a product and a backup share."""
    by, no_hit = product.price_by, product.no_hit_price
    price_by = by and {"column": by.column, "prices": {key: each / UNIT for key, each in by.prices.items()}}
    return {
        "name": product.name,
        "price": product.price / UNIT,
        "fee": product.fee,
        "price_by": price_by,
        "no_hit_price": None if no_hit is None else no_hit / UNIT,
    }


def _describe_inputs(model: Model, card: ModelCard) -> Iterator[InputDescription]:
    spec = model.spec
    owners = {column: product.name for product in spec.products for column in product.columns}
    for each in card.inputs:
        yield InputDescription(
            column=each.column,
            product=owners.get(each.column),
            importance=each.importance,
            direction=None if each.trend is None else _trend_in_words(each.trend),
            highest_level=each.highest_level,
            monotone=each.column in spec.monotone,
            reason=spec.reasons.codes.get(each.column) if spec.reasons else None,
        )


def _trend_in_words(trend: float) -> str:
    if abs(trend) < _CLEAR_TREND:
        return "mixed"
    return "mostly " * (abs(trend) < 1 - 1e-9) + ("up" if trend > 0 else "down")


def _describe_reasons(model: Model, card: ModelCard, decisions: Names) -> ReasonsDescription | None:
    if not ((reasons := model.spec.reasons) and (found := card.reference)):
        return None
    explained = tuple(decisions[each] for each in model.spec.explained_decisions if decisions)
    scores = found.lowest_score, found.highest_score
    return ReasonsDescription(reasons.top, explained, found.records, scores)


def _describe_exploring(model: Model, card: ModelCard) -> ExplorationDescription | None:
    if not (share := card.explore_share):
        return None
    prices = model.prices
    everything = card.quality["everything"].spend if prices.varies else prices.cost(range(len(prices)))
    extra = everything - card.quality["policy"].spend
    return ExplorationDescription(share, share * extra / UNIT)


def _cautions(model: Model, card: ModelCard) -> Iterator[str]:
    """Yields a warning if the policy spends more on data than it saves in the cost of wrong decisions or prices."""
    policy, nothing = card.quality["policy"], card.quality["nothing"]
    if policy.decision_loss is None or nothing.decision_loss is None or not policy.spend:
        return
    spend, saved = policy.spend / UNIT, nothing.decision_loss - policy.decision_loss
    if saved < spend:
        yield (
            f"This policy does not pay for itself: it spends {money(spend)} a record, and lowers the "
            f"{'pricing' if model.spec.pricing else 'decision'} loss by {money(max(saved, 0))}."
        )
    elif model.policy.unit == "money" and model.spec.budget.average is not None:
        plans = zip(model.policy.plans, model.policy.shares, strict=True)
        unrepaid = sum(share * unrepaid_spend(plan, model) for plan, share in plans)
        if unrepaid > _NOTABLE_SHARE * spend:
            yield (
                f"The last money does not pay for itself: {money(unrepaid)} a record or more goes on purchases "
                "that are expected to save less than they cost. Without budget.average they would not be made."
            )


def _describe_plans(model: Model, card: ModelCard) -> Iterator[PlanDescription]:
    plans = model.policy.plans
    for number, plan in enumerate(plans):
        is_own = len(plans) > 1 and not plan.pooled
        yield PlanDescription(
            cluster=number if len(plans) > 1 else None,
            pooled=plan.pooled,
            spend=plan.spend / UNIT,
            picks=tuple(_describe_picks(plan, model)),
            steps=steps_of(plan, model),
            findings=card.findings[number if is_own else -1],
        )


def _describe_picks(plan: Plan, model: Model) -> Iterator[PickDescription]:
    for pick in plan.picks:
        columns = {model.encoder.columns[column].name: gain for column, gain in pick.columns}
        yield PickDescription(model.spec.products[pick.product].name, pick.gain, columns)

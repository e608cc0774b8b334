"""The description of a model in its user's own names and units, for the terminal, JSON and HTML alike.

The fields of these classes are the keys of `inspect --json`, so they are public. Money is in whole units, per record. A
product is paid data, and a no-hit is a purchase that returned none. The policy has a plan of purchases for each cluster
of records, or one for all. The incumbent is the user's own scorecard, and bands are score ranges that name decisions.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.model.card import Audit, ModelCard, Quality
from cate_spark.model.experience import Experience
from cate_spark.model.model import Model
from cate_spark.report.formats import money
from cate_spark.report.incumbent_descriptions import (
    IncumbentDescription,
    RatingPlanDescription,
    TableDescription,
    describe_incumbent,
    describe_rating_plan,
    describe_table,
)
from cate_spark.report.plan_descriptions import (
    ClusterDescription,
    PlanDescription,
    describe_clusters,
    describe_plans,
)
from cate_spark.report.product_descriptions import (
    BackupDescription,
    InputDescription,
    ProductDescription,
    ReasonsDescription,
    describe_backups,
    describe_inputs,
    describe_products,
    describe_reasons,
)
from cate_spark.report.steps import Names, unrepaid_spend

_NOTABLE_SHARE = 0.02  # of the spend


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
    points_table: TableDescription | None  # or the rating plan's relativities
    overrides: tuple[OverrideDescription, ...]
    spend_with_overrides: float | None  # every other figure is that of the model alone

    @property
    def spend(self) -> float:
        """The expected spend on a record, with exploring included."""
        return self.quality["policy"].spend + (self.exploring.spend if self.exploring else 0.0)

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
class OverrideDescription:
    """A condition that decides a record whatever its score."""

    when: str
    decision: str
    reason: str | None
    share: float | None  # of the history's records that it decides, if the history has its columns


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
class ExplorationDescription:
    """The random share of the records for which everything is bought, and what that costs."""

    share: float
    spend: float  # on top of the policy's, averaged over all records


def describe(model: Model, card: ModelCard) -> ModelDescription:
    """Returns the description of a model, from the model and the figures on its card."""
    spec, rows, classes = model.spec, card.rows, model.classes.names
    past, controls = card.past_purchases, model.controls
    shares = card.overrides.shares if card.overrides else {}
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
        products=tuple(describe_products(model, card)),
        clusters=tuple(describe_clusters(card, classes)),
        plans=tuple(describe_plans(model, card)),
        gain_unit=model.policy.unit,
        notes=(*card.notes, *_cautions(model, card)),
        bands=asdict(spec.bands) if spec.bands else None,
        incumbent=describe_incumbent(model, card.certificate),
        exploring=_describe_exploring(model, card),
        decisions=decisions,
        approvals=tuple(decisions[each] for each in spec.approvals if spec.bands or len(decisions) == 2),
        inputs=tuple(describe_inputs(model, card)),
        reasons=describe_reasons(model, card, decisions),
        audits=card.audits,
        history_spend=past.spend / UNIT if past else None,
        backups=tuple(describe_backups(spec)),
        rules={
            name: {key: value for key, value in asdict(rule).items() if value and key != "available"}
            for name, rule in controls.rules.items()
        },
        nightly_cap=None if controls.nightly_cap is None else controls.nightly_cap / UNIT,
        orders=asdict(controls.orders),
        claims=_describe_claims(model, card),
        pricing=asdict(spec.pricing) if spec.pricing else None,
        rating_plan=describe_rating_plan(model, card.certificate),
        points_table=describe_table(model),
        overrides=tuple(
            OverrideDescription(**vars(each), share=shares.get(each.when)) for each in controls.overrides
        ),
        spend_with_overrides=card.overrides.spend / UNIT if card.overrides else None,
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


def _describe_exploring(model: Model, card: ModelCard) -> ExplorationDescription | None:
    if not (share := card.explore_share):
        return None
    # The card's "everything" follows the rules, but leaves out products that an incumbent does not read.
    prices = model.prices
    full_price, needed = prices.cost(range(len(prices))), np.flatnonzero(model.encoder.needed).tolist()
    everything = card.quality["everything"].spend
    everything = max(everything, min(everything + full_price - prices.cost(needed), full_price))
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

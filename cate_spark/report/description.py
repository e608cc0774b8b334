"""A model in its user's own names and units, for the terminal, JSON and HTML alike.

These fields are the keys of `inspect --json`, so they are public. Money is in whole units, per record.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from cate_spark.model import Model
from cate_spark.model.card import ModelCard
from cate_spark.policy import Plan as StoredPlan
from cate_spark.report.agreement import Incumbent, describe_incumbent
from cate_spark.report.formats import money
from cate_spark.report.steps import Names, Step, steps_of, unrepaid_spend
from cate_spark.spec.money import UNIT

_NOTABLE_SHARE = 0.02  # of the spend


@dataclass(frozen=True)
class Rows:
    counted: int
    sampled: int
    unlabelled: int
    rejected: int


@dataclass(frozen=True)
class Quality:
    spend: float
    auc: float | None  # None with an incumbent
    log_loss: float | None
    decision_loss: float | None
    loss_error: float | None  # the standard error of the decision loss, or else of the log loss


@dataclass(frozen=True)
class Exploring:
    share: float
    spend: float  # on top of the policy's, averaged over all records


@dataclass(frozen=True)
class Product:
    name: str
    price: float
    fee: str | None
    columns: Names
    share: float  # of the records, for which it is bought
    required_for: Names


@dataclass(frozen=True)
class Trait:
    column: str
    typical: str
    overall: str


@dataclass(frozen=True)
class Cluster:
    cluster: int
    share: float
    classes: dict[str, int]
    traits: tuple[Trait, ...]  # the most distinctive first


@dataclass(frozen=True)
class Pick:
    product: str
    gain: float
    columns: dict[str, float]


@dataclass(frozen=True)
class Plan:
    cluster: int | None  # None where one plan serves every record
    pooled: bool
    spend: float
    picks: tuple[Pick, ...]
    steps: tuple[Step, ...]
    findings: dict[str, Any]

    @property
    def is_one_basket(self) -> bool:
        return len(self.steps) == 1 and self.steps[0].by is None


@dataclass(frozen=True)
class Description:
    version: str
    created: str
    history: str
    label: str | None
    positive: Names  # empty with several classes
    classes: dict[str, int]
    rows: Rows
    selector: str
    classifier: str
    fill: str
    budget: dict[str, Any]  # the limits that are set
    decision: dict[str, Any] | None
    quality: dict[str, Quality]  # of buying "nothing", by the "policy", and "everything"
    fees: dict[str, float]
    products: tuple[Product, ...]
    clusters: tuple[Cluster, ...]
    plans: tuple[Plan, ...]
    gain_unit: str  # "bits", "money" (per unit of exposure, where there is one), or "disagreement"
    notes: tuple[str, ...]
    bands: dict[str, Any] | None
    incumbent: Incumbent | None
    exploring: Exploring | None

    @property
    def bought(self) -> list[Product]:
        """The most often bought first."""
        return sorted((each for each in self.products if each.share), key=lambda each: -each.share)

    @property
    def searches(self) -> list[Plan]:
        """The plans that the ensemble voted on. Those that were pooled share one vote."""
        by_group = {None if plan.pooled else plan.cluster: plan for plan in self.plans}
        return [plan for plan in by_group.values() if "base_selectors" in plan.findings]


def describe(model: Model, card: ModelCard) -> Description:
    spec, rows, classes = model.spec, card.rows, model.classes.names
    counted = sum(rows.by_class)
    return Description(
        version=card.version,
        created=card.created,
        history=card.history,
        label=spec.label,
        positive=tuple(map(str, spec.positive)) or model.classes.positive,
        classes=dict(zip(classes, rows.by_class, strict=True)),
        rows=Rows(counted, rows.sampled, rows.unlabelled, rows.rejected),
        selector=spec.selector.name,
        classifier=spec.classifier.name,
        fill=spec.fill,
        budget={
            key: limit if key == "max_products" else limit / UNIT
            for key, limit in asdict(spec.budget).items()
            if limit is not None
        },
        decision=asdict(spec.decision) | {"cutoff": spec.cutoff} if spec.decision else None,
        quality={
            name: Quality(each.spend / UNIT, each.auc, each.log_loss, each.decision_loss, each.loss_error)
            for name, each in card.quality.items()
        },
        fees={name: fee / UNIT for name, fee in spec.fees.items()},
        products=tuple(
            Product(
                product.name, product.price / UNIT, product.fee, product.columns, share, product.required_for
            )
            for product, share in zip(spec.products, card.purchase_shares, strict=True)
        ),
        clusters=tuple(
            Cluster(
                cluster=number,
                share=sum(profile.by_class) / counted,
                classes=dict(zip(classes, profile.by_class, strict=True)),
                traits=tuple(Trait(each.column, each.typical, each.overall) for each in profile.traits),
            )
            for number, profile in enumerate(card.clusters)
        ),
        plans=tuple(_plans(model, card)),
        gain_unit=model.policy.unit,
        notes=(*card.notes, *_cautions(model, card)),
        bands=asdict(spec.bands) if spec.bands else None,
        incumbent=describe_incumbent(spec, card.certificate),
        exploring=_exploring(model, card),
    )


def _exploring(model: Model, card: ModelCard) -> Exploring | None:
    if not (share := card.explore_share):
        return None
    extra = model.prices.cost(range(len(model.prices))) - card.quality["policy"].spend
    return Exploring(share, share * extra / UNIT)


def _cautions(model: Model, card: ModelCard) -> Iterator[str]:
    """Where money is spent that `decision` does not justify."""
    policy, nothing = card.quality["policy"], card.quality["nothing"]
    if policy.decision_loss is None or nothing.decision_loss is None or not policy.spend:
        return
    spend, saved = policy.spend / UNIT, nothing.decision_loss - policy.decision_loss
    if saved < spend:
        yield (
            f"This policy does not pay for itself: it spends {money(spend)} a record, and lowers the "
            f"decision loss by {money(max(saved, 0))}."
        )
    elif model.policy.unit == "money" and model.spec.budget.average is not None:
        plans = zip(model.policy.plans, model.policy.shares, strict=True)
        unrepaid = sum(share * unrepaid_spend(plan, model) for plan, share in plans)
        if unrepaid > _NOTABLE_SHARE * spend:
            yield (
                f"The last money does not pay for itself: {money(unrepaid)} a record or more goes on purchases "
                "that are expected to save less than they cost. Without budget.average they would not be made."
            )


def _plans(model: Model, card: ModelCard) -> Iterator[Plan]:
    plans = model.policy.plans
    for number, plan in enumerate(plans):
        is_own = len(plans) > 1 and not plan.pooled
        yield Plan(
            cluster=number if len(plans) > 1 else None,
            pooled=plan.pooled,
            spend=plan.spend / UNIT,
            picks=tuple(_picks(plan, model)),
            steps=steps_of(plan, model),
            findings=card.findings[number if is_own else -1],
        )


def _picks(plan: StoredPlan, model: Model) -> Iterator[Pick]:
    for pick in plan.picks:
        columns = {model.encoder.columns[column].name: gain for column, gain in pick.columns}
        yield Pick(model.spec.products[pick.product].name, pick.gain, columns)

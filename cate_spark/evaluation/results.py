"""The results of an evaluation, which compares the policy (the model's choice of data to buy) with its rivals.

The rivals buy nothing, everything, or one fixed basket (set of products). Every figure is measured on test records, and
intervals of means come from a paired bootstrap. Money is per record and in whole units, not millionths.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Generic, Literal, TypeVar

from cate_spark.model.card import Audit, Estimate, ModelCard
from cate_spark.model.model import Model
from cate_spark.storage.writers import csv_text

# The limit that varies.
Sweep = Literal["none", "average", "per_record", "max_products", "max_disagreement", "max_leakage"]
Verdict = Literal["buy_nothing", "everything", "fixed_basket", "policy", "inconclusive"]
RivalPair = tuple[str, str]  # a way of buying and its rival: "policy", "fixed", "everything" or "nothing"
MeasureName = Literal[
    "decision_loss", "pricing_loss", "missed_premium", "log_loss", "deviance", "disagreement", "leakage"
]


@dataclass(frozen=True)
class LossMeasure:
    """A kind of loss by which ways of buying are compared."""

    noun: str
    mistakes: str  # what the loss is the cost of, or "" if it is not money
    negligible_share: float  # of a rival's loss, up to which a lead over it does not matter
    is_share: bool = False

    @property
    def in_money(self) -> bool:
        return bool(self.mistakes)

    @property
    def title(self) -> str:
        return self.noun.capitalize()


# Those in money come first, as ways of buying are judged by the first that they have.
MEASURES: dict[MeasureName, LossMeasure] = {
    "decision_loss": LossMeasure("decision loss", "wrong decisions", 0.01),
    "pricing_loss": LossMeasure("pricing loss", "wrong prices", 0),  # it is counted from buying everything
    "missed_premium": LossMeasure("premium missed", "the premium missed", 0),
    "log_loss": LossMeasure("log loss", "", 0.01),
    "deviance": LossMeasure("deviance", "", 0.001),  # nearly all of it is the chance in claims
    "disagreement": LossMeasure("disagreement", "", 0, is_share=True),
    "leakage": LossMeasure("leakage", "", 0, is_share=True),
}


@dataclass(frozen=True)
class Outcome:
    """The mean spend and the mean loss of one way of buying. `Headline.measure` names the loss."""

    spend: Estimate
    loss: Estimate


@dataclass(frozen=True)
class Comparison:
    """A rival's outcome, and its spend and loss minus those of the policy. Above zero, the policy is ahead."""

    rival: Outcome
    spend_saved: Estimate
    loss_saved: Estimate
    saving: Estimate  # money: the spend saved, plus the loss saved if that is money too


@dataclass(frozen=True)
class Headline:
    """The verdict on the configured policy, against buying nothing, everything, and one fixed basket of products.

    The verdict is `policy` if it clearly beats buying nothing and the fixed basket. It is `fixed_basket` if buying
    clearly pays, but the policy has no lead over that basket. It is `buy_nothing` if no way of buying beats buying
    nothing, and `everything` if only buying everything does. If the intervals are too wide, it is `inconclusive`.
    """

    verdict: Verdict
    measure: MeasureName
    policy: Outcome
    nothing: Comparison
    everything: Comparison
    fixed: Comparison  # the best one basket for all, within the same budgets, chosen on training records
    fixed_over_nothing: Comparison  # with the fixed basket in the policy's place
    everything_over_nothing: Comparison
    fixed_basket: tuple[str, ...]  # its products, in the first split
    records: int  # distinct test records, over all splits
    unclear: RivalPair | None  # the comparison that leaves the verdict inconclusive
    records_needed: int | None  # about how many test records would settle it; None if no likely number would

    @property
    def loss(self) -> LossMeasure:
        return MEASURES[self.measure]


@dataclass(frozen=True)
class MethodSummary:
    """One method's scores at the configured budgets, and along each sweep. Each target has its own class of scores."""

    method: str
    description: str
    mean: Any  # over splits
    deviation: Any  # between splits; zeros if there is one
    curves: dict[Sweep, list[Any]]  # for each sweep: the means over splits, by rising budget
    bill_share: float | None  # the share of the full bill that gives 90% of all products' loss reduction


@dataclass(frozen=True)
class MethodFindings:
    """What the evaluation of any model that learns from outcomes finds: its conclusion, and each method's scores."""

    headline: Headline
    summaries: tuple[MethodSummary, ...]  # in the order in which the methods were asked for


@dataclass(frozen=True)
class BusinessFigures:
    """What one way of buying spends on a record, whom it approves, and how those records turn out."""

    means: dict[str, Estimate]  # "spend" and each loss, with exploring included
    exploring_spend: float  # the part of the spend that exploring adds
    approval_rate: float | None  # None with several classes
    bad_rate: float | None  # among the approved that have an outcome
    incomplete: float  # the share of the records that end with no result

    @property
    def spend(self) -> float:
        return self.means["spend"].value


@dataclass(frozen=True)
class Change:
    """The records whose result moves in one direction, from a rival to another way of buying."""

    name: str  # such as "decline → approve"
    records: int  # distinct ones
    share: float  # of all records, by weight
    with_outcome: int
    bad_rate: float | None  # among those
    cost: Estimate | None  # the rise in the loss, averaged over all records; None if that is not money


@dataclass(frozen=True)
class Contrast:
    """How one way of buying differs from a rival, on the same records."""

    differences: dict[str, Estimate]  # its spend and each of its losses, less the rival's
    saving: Estimate  # money: the spend saved, plus the loss saved if that is money too
    worst_saving: float | None  # if every change with an unknown outcome goes badly; None if there is none
    decision_changes: tuple[Change, ...]
    price_changes: tuple[Change, ...]  # of premiums or frequencies


@dataclass(frozen=True)
class BusinessCase:
    """The ways of buying side by side, under the same rules, with the spend per record in the historical data."""

    ways: dict[str, BusinessFigures]  # "policy", "everything" and, with no incumbent, "fixed" and "nothing"
    measure: MeasureName
    against_everything: Contrast
    price_name: str | None  # "premium" or "frequency", if a record's score sets its price
    explore_share: float
    history_spend: float | None
    records_per_year: int | None
    nightly_cap: float | None

    @property
    def loss(self) -> LossMeasure:
        return MEASURES[self.measure]


Findings = TypeVar("Findings")


@dataclass(frozen=True, eq=False)
class Evaluation(Generic[Findings]):
    """All that an evaluation found. `findings` is specific to what the model predicts."""

    history: str  # the location of the historical data
    splitting: str  # how the records were split, as a sentence
    splits: int
    results: tuple[Any, ...]  # the rows of results.csv, as dataclasses
    findings: Findings
    model: Model  # the configured policy, as it was trained in the first split
    card: ModelCard  # that model's summary figures, the only ones here not measured on the test records
    audits: tuple[Audit, ...]  # a fair-lending audit for each `audit_only` column, such as sex
    audit_rules: dict[str, tuple[str, ...]]  # for each such column, the config keys of the rules that read it
    case: BusinessCase
    notes: tuple[str, ...]

    def to_csv(self) -> str:
        """Returns the text of results.csv, in which each of a row's `scores` has a column of its own."""
        rows = list(map(asdict, self.results))
        for row in rows:
            row |= row.pop("scores", {})
        return csv_text(rows)

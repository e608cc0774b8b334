"""What an evaluation found, as plain values.

Every figure is measured on test records. Money is per record and in whole units, not millionths.
Intervals of means come from a paired bootstrap over those records.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cate_spark.model.card import Audit, CalibrationBin, Estimate, ModelCard
from cate_spark.model.model import Model

Sweep = Literal["none", "average", "per_record", "max_products", "max_disagreement"]  # the limit that varies
Verdict = Literal["buy_nothing", "everything", "fixed_basket", "policy", "inconclusive"]
Pair = tuple[str, str]  # a way of buying and its rival: "policy", "fixed", "everything" or "nothing"


@dataclass(frozen=True)
class Scores:
    """With several classes, recall, precision, F1 and the areas are means of each class against the rest."""

    accuracy: float
    recall: float
    precision: float
    f1: float
    auc_roc: float
    auc_pr: float
    log_loss: float
    calibration_error: float
    spend: float
    products: float  # bought per record
    decision_loss: float | None  # None without `decision`


@dataclass(frozen=True)
class Result:
    """One row of results.csv."""

    method: str
    split: int
    sweep: Sweep  # "none": at the configured budgets
    budget: float | None  # the swept limit; under "none", the first set of average, per_record, max_products
    scores: Scores


@dataclass(frozen=True)
class Point:
    budget: float | None
    scores: Scores  # the mean over splits


@dataclass(frozen=True)
class Curve:
    """One method along one sweep."""

    method: str
    sweep: Sweep
    points: tuple[Point, ...]  # by rising budget


@dataclass(frozen=True)
class Summary:
    """One method at the configured budgets."""

    method: str
    description: str
    mean: Scores  # over splits
    deviation: Scores  # between splits; zeros if there is one
    bill_share: float | None  # of the full bill, to keep 90% of what everything is worth; None if unknown


@dataclass(frozen=True)
class Outcome:
    """What one way of buying spends, and loses in the headline's `measure`."""

    spend: Estimate
    loss: Estimate


@dataclass(frozen=True)
class Comparison:
    """A rival's outcome, and the rival's figures less the policy's: above zero, the policy is ahead."""

    rival: Outcome
    spend_saved: Estimate
    loss_saved: Estimate
    saving: Estimate  # money: the spend saved, plus the loss saved if that is a decision loss


@dataclass(frozen=True)
class Headline:
    """The configured policy against its three plain rivals.

    The verdict is `policy` if it clearly beats buying nothing and the fixed basket; `fixed_basket` if buying
    clearly pays, and the policy has no lead over that basket; and `buy_nothing` if nothing has a lead over
    that, or `everything` if only that has. What the intervals do not show is `inconclusive`.
    """

    verdict: Verdict
    measure: Literal["decision_loss", "log_loss"]
    policy: Outcome
    nothing: Comparison
    everything: Comparison
    fixed: Comparison  # the best one basket for all, within the same budgets, chosen on training records
    fixed_over_nothing: Comparison  # with the fixed basket in the policy's place
    everything_over_nothing: Comparison
    fixed_basket: tuple[str, ...]  # its products, in the first split
    records: int  # distinct test records, over all splits
    unclear: Pair | None  # the comparison that leaves the verdict inconclusive
    records_needed: int | None  # about how many test records would then tell; None if no likely number would


@dataclass(frozen=True)
class Way:
    """One way of buying, in the terms of a business case."""

    spend: float
    approval_rate: float | None  # None with several classes
    bad_rate: float | None  # among the approved


@dataclass(frozen=True)
class BusinessCase:
    ways: dict[str, Way]  # "policy" and "everything"; without an incumbent, also "fixed" and "nothing"
    history_spend: float | None
    records_per_year: int | None


@dataclass(frozen=True, eq=False)
class Evaluation:
    history: str  # its location
    splitting: str  # how the records were split, as a sentence
    splits: int
    headline: Headline
    results: tuple[Result, ...]
    summaries: tuple[Summary, ...]  # in the order that the methods were asked for
    curves: tuple[Curve, ...]  # empty without a sweep
    model: Model  # the configured policy, as trained in the first split
    card: ModelCard  # of that model; unlike all else here, its figures are out of fold
    calibration: tuple[CalibrationBin, ...]  # of the configured policy
    audits: tuple[Audit, ...]  # one per `audit_only` column
    audit_rules: dict[str, tuple[str, ...]]  # the config keys of the rules that read each
    case: BusinessCase
    notes: tuple[str, ...]  # on sampling and the like, as sentences

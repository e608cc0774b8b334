"""What an evaluation found, as plain values.

Every figure is measured on test records. Money is per record and in whole units, not millionths.
Intervals of means come from a paired bootstrap over those records.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Generic, Literal, TypeVar

from cate_spark.model.card import Audit, Estimate, ModelCard
from cate_spark.model.model import Model
from cate_spark.storage.writers import csv_text

Sweep = Literal["none", "average", "per_record", "max_products", "max_disagreement"]  # the limit that varies
Verdict = Literal["buy_nothing", "everything", "fixed_basket", "policy", "inconclusive"]
Pair = tuple[str, str]  # a way of buying and its rival: "policy", "fixed", "everything" or "nothing"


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


Findings = TypeVar("Findings")


@dataclass(frozen=True, eq=False)
class Evaluation(Generic[Findings]):
    """All that an evaluation found. `findings` holds the figures that only this target has."""

    history: str  # its location
    splitting: str  # how the records were split, as a sentence
    splits: int
    results: tuple[Any, ...]  # the rows of results.csv, as dataclasses
    findings: Findings
    model: Model  # the configured policy, as it was trained in the first split
    card: ModelCard  # that model's card, whose figures, unlike all others here, are not the test records'
    audits: tuple[Audit, ...]  # one for each `audit_only` column
    audit_rules: dict[str, tuple[str, ...]]  # for each such column, the config keys of the rules that read it
    case: BusinessCase
    notes: tuple[str, ...]

    def to_csv(self) -> str:
        """Returns the text of results.csv, in which each of a row's `scores` has a column of its own."""
        rows = list(map(asdict, self.results))
        for row in rows:
            row |= row.pop("scores", {})
        return csv_text(rows)

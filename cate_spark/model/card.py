"""The model card, which is what a stored model says about itself for `inspect` and the reports, and its parts.

Scoring needs none of it. The policy is the model's rule for which products (sets of priced columns) to buy. The history
is the table of past records. The incumbent is the user's own scorecard, and a band is a score range with one decision,
such as approve. An `audit_only` column, such as sex, serves only to check fairness. Millionths are of a currency unit.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cate_spark.arrays import Ints
from cate_spark.data.counts import Counts
from cate_spark.model.experience import Experience
from cate_spark.model.leakage import Leakage
from cate_spark.model.model import Model
from cate_spark.model.scorers import Classifier


@dataclass(frozen=True, eq=False)
class ModelBundle:
    """All that is stored for one version of a model."""

    model: Model
    card: ModelCard
    replan_cache: ReplanCache


@dataclass(frozen=True)
class ModelCard:
    """The description of one version: its data, its clusters, its quality and its purchases."""

    version: str
    created: str
    history: str
    rows: Rows
    clusters: tuple[ClusterProfile, ...]
    quality: dict[str, Quality]  # for three ways of buying: "nothing", "policy" and "everything"
    calibration: tuple[CalibrationBin, ...]  # of the policy's final probabilities
    purchase_shares: tuple[float, ...]  # [product]: the share of the records that the policy buys it for
    buyer_bins: Ints  # a baseline for drift: each column's bin counts among the sampled records that buy it
    findings: tuple[dict[str, Any], ...]  # the product selector's diagnostics: per cluster, then overall
    notes: tuple[str, ...]
    libraries: dict[str, str]
    # More drift baselines, two per nightly round of purchases: bin counts of all records, and of that round's buyers.
    night_bins: tuple[Ints, ...] = ()
    certificate: Certificate | None = None
    explore_share: float | None = None  # the configured share of records that buy everything, at random
    inputs: tuple[Input, ...] = ()  # the most important first
    audits: tuple[Audit, ...] = ()
    reference: Reference | None = None
    past_purchases: PastPurchases | None = None
    experience: Experience | None = None  # actual against expected claims, if the label is a count
    overrides: OverrideFigures | None = None


@dataclass(frozen=True)
class OverrideFigures:
    """What the config's overrides do to the history. The card's other figures are those of the model alone."""

    shares: dict[
        str, float
    ]  # of the records that each decides, by its condition, if the history can answer that
    spend: float  # on a record, under the rules and the overrides


@dataclass(frozen=True, eq=False)
class ReplanCache:
    """Training results that do not depend on prices or budgets, so that `replan` can reuse them when those change."""

    sample_digest: str
    counts: tuple[Counts, ...]  # [cluster]
    fold_classifiers: tuple[Classifier, ...]
    prediction_tables: dict[str, Any]


@dataclass(frozen=True)
class Rows:
    """The history's row counts. `by_class` covers all usable rows, of which `sampled` were used to fit the models."""

    by_class: tuple[int, ...]
    unlabelled: int
    rejected: int
    sampled: int


@dataclass(frozen=True)
class Trait:
    """A cluster's typical value of one free (unpriced) column, beside that of all records, as text."""

    column: str
    typical: str
    overall: str
    distinction: float  # roughly, standard deviations from the overall mean


@dataclass(frozen=True)
class ClusterProfile:
    """A cluster's number of records in each class, and what sets it apart."""

    by_class: tuple[int, ...]
    traits: tuple[Trait, ...]  # the most distinctive first
    frequency: float | None = None  # of claims, if the label is a count


@dataclass(frozen=True)
class Quality:
    """The out-of-fold spend and accuracy of one way of buying data, on the training sample."""

    spend: float  # per record, in millionths
    auc: float | None = None  # with several classes, the mean of each against the rest
    log_loss: float | None = None
    decision_loss: float | None = None  # per record, in currency units; for counts, the pricing loss
    # The standard error of the decision loss, or else of the log loss. For counts, of the gain over buying nothing.
    loss_error: float | None = None
    ks: float | None = None  # with two classes
    deviance: float | None = None  # this and the rest are for counts
    gini: float | None = None
    gini_error: float | None = None


@dataclass(frozen=True)
class CalibrationBin:
    """The predicted and the observed rate in one range of probabilities, and its share of the records."""

    predicted: float
    observed: float
    share: float


@dataclass(frozen=True)
class Input:
    """One column's importance and direction of effect on the score, when every product is bought."""

    column: str
    importance: float  # its share of all columns' total effect on the score
    trend: float | None  # if numeric: 1 if the score only ever rose with the column, -1 if it only fell
    highest_level: str | None  # if categorical: the level that raises the score most


@dataclass(frozen=True)
class Reference:
    """The size and score range of the reference group for reason codes: the applicants who only just passed."""

    records: int
    lowest_score: float
    highest_score: float


@dataclass(frozen=True)
class PastPurchases:
    """The history's mean spend and each product's purchase rate, over its records with and without an outcome."""

    spend: float  # per record, in millionths, at the config's prices
    shares: tuple[float, ...]  # [product]


@dataclass(frozen=True)
class GroupAgreement:
    """Counts of the model's decisions that differ from the incumbent's, in one group of an `audit_only` column."""

    name: str
    records: int
    spend: float  # per record, in millionths
    higher: int  # records that the model puts in a higher band than the incumbent does
    lower: int


@dataclass(frozen=True)
class Agreement:
    """A comparison of final decisions on held-out records. Each table is indexed [incumbent's band][model's band]."""

    decisions: tuple[tuple[int, ...], ...]
    with_outcome: tuple[tuple[int, ...], ...] | None  # of the records that have a label
    positive: tuple[tuple[int, ...], ...] | None  # of the records whose label is positive
    incomplete: int  # records that got no final decision, and so are in none of the tables
    decided_by: dict[str, int]  # counts by what decided: the full score, its possible range, or its estimate
    spend: float  # per record, in millionths
    full_bill: float  # the spend per record, in millionths, if all that the incumbent needs is bought
    groups: dict[str, tuple[GroupAgreement, ...]]  # by `audit_only` column
    wrongly_given: tuple[float, ...]  # [band]: the weighted share of all records wrongly given that band

    @property
    def records(self) -> int:
        return sum(map(sum, self.decisions))

    @property
    def disagreements(self) -> int:
        return self.records - sum(row[band] for band, row in enumerate(self.decisions))


@dataclass(frozen=True)
class Certificate:
    """The evidence that the policy differs from the incumbent by no more than the config allows."""

    agreement: Agreement | None  # with a scorecard, on the held-out test records
    is_exact: bool  # whether the policy cannot disagree at all, and so needed no test
    records_digest: str
    uses: int  # how many versions, this one included, were tested on those same records
    history_digest: str = ""  # a hash of all rows, to recognise reused data even if the seed changes
    leakage: Leakage | None = None  # with a rating plan, on the held-out test records
    premium_limit: float | None = None  # a record whose premium could pass this orders every report


@dataclass(frozen=True)
class Audit:
    """The fairness audit of the groups of one `audit_only` column."""

    column: str
    groups: tuple[AuditGroup, ...]
    benchmark: str | None  # the large group (never "unknown") most often approved with everything bought
    withheld: int = 0  # records left out, as their groups are too small to show even when merged


@dataclass(frozen=True)
class AuditGroup:
    """One group's treatment under the policy, beside its treatment if everything were bought."""

    name: str
    records: int
    share: float
    buying_rate: float  # the share for which the policy buys anything
    actual_rates: tuple[float, ...]  # [class]; empty where no record has an outcome
    policy: Treatment
    everything: Treatment
    ratio_change: Estimate | None  # `policy.ratio` minus `everything.ratio`, on the same records


@dataclass(frozen=True)
class Treatment:
    """What one way of buying spends on one group, in currency units, and the decisions that the group gets."""

    spend: float
    decision_rates: tuple[float, ...]  # [band or, without `bands`, class]
    approval_rate: float | None  # None with several classes
    ratio: Estimate | None  # adverse impact: `approval_rate` divided by that of the benchmark group


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

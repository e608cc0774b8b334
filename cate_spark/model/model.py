"""A trained model, which holds all that scoring needs and nothing else, and the decisions that it makes.

A product is a set of priced columns, and a no-hit is a purchase of one that returned no data. The "orderables" are the
products and then their backup sources. A band is a decision, such as approve, that a range of scores leads to. A model
that imitates the user's scorecard has a certificate: a bound on how often its decisions differ from the scorecard's.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, to_probabilities
from cate_spark.config.operations import Controls
from cate_spark.config.spec import Spec
from cate_spark.data.claims import ClaimTotals
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.label import Classes
from cate_spark.data.prices import Prices
from cate_spark.model.clustering import Clustering
from cate_spark.model.scorers import Classifier
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.overrides import NO_OVERRIDE, OverrideList
from cate_spark.policy.policy import Policy
from cate_spark.policy.routing import PlanLines

STATUSES = ("final", "incomplete", "provisional")
FINAL, INCOMPLETE, PROVISIONAL = range(3)
UNDECIDED = -1  # in `Decisions.decided_by`, for a record whose data cannot support a decision


@dataclass(frozen=True, eq=False)
class Model:
    """A trained model: a policy that says what to buy, and a classifier that scores a record on what it has bought."""

    encoder: Encoder
    classes: Classes  # the label's classes or, if the model imitates a scorecard, that scorecard's bands
    clustering: Clustering
    policy: Policy
    classifier: Classifier  # scores with any subset of the products
    plan_classifier: Classifier | None  # with `fill: zero` or `mean`: scores records that followed the policy
    history_bins: Ints  # coarse bin counts of all columns side by side, the baseline for drift
    no_hit_rates: Floats  # [product], in training; zero where there were too few no-hits to learn from
    controls: Controls = field(default_factory=Controls)
    certificate_failed: bool = False  # the bound was broken, so estimated scores may no longer decide
    claims: ClaimTotals | None = None  # the history's averages, if the label is a count

    @property
    def spec(self) -> Spec:
        return self.encoder.spec

    @cached_property
    def prices(self) -> Prices:
        return Prices.of(self.spec)

    def unfamiliar_no_hits(self, batch: EncodedBatch) -> Flags:
        """Returns a [product, record] mask of no-hits, for products with too few no-hits in training to learn from."""
        return batch.without_data & (self.no_hit_rates == 0)[:, None]


@dataclass(frozen=True, eq=False)
class Decisions:
    """A model's results for a batch: what each record still wants to buy, and its score on what it has bought."""

    cluster: Ints  # [record]
    outputs: Floats  # [record, output]
    decision: Ints  # [record]: the model's own band or, without `bands`, its class
    decided_by: Ints  # [record]: a code for what the decision rests on, or UNDECIDED
    status: Ints  # [record]: an index into STATUSES
    gain: Floats  # [record]: the expected reduction in loss from what the record wants next
    held: Flags  # [product, record]: whether the record has bought the product
    answered: Flags  # [orderable, record]: whether that source has answered, with data or a no-hit
    lines: PlanLines  # one for each product that a record wants and does not hold
    batch: EncodedBatch
    shown: Flags  # [product, record]: the products whose data `outputs` were computed from
    as_planned: Flags  # [record]: whether the model's `plan_classifier` gave the outputs
    override: Ints  # [record]: the index of the one of `overrides` that decides it, or NO_OVERRIDE
    overrides: OverrideList | None

    @property
    def is_overridden(self) -> Flags:
        """Which records are final by an override."""
        return (self.status == FINAL) & (self.override != NO_OVERRIDE)

    @property
    def is_by_model(self) -> Flags:
        """Which records are final by the model."""
        return (self.status == FINAL) & (self.override == NO_OVERRIDE)

    def final_decisions(self, spec: Spec) -> tuple[Ints, tuple[str, ...]]:
        """Returns each record's index into the labels of decisions, or NO_DECISION if it has none, and those labels."""
        own = self.decision if spec.bands else np.full(len(self.status), NO_DECISION)
        labels = spec.bands.labels if spec.bands else ()
        if self.overrides:
            own, labels = self.overrides.final_decisions(own, self.override), self.overrides.labels
        return np.where(self.status == FINAL, own, NO_DECISION), labels

    @cached_property
    def probabilities(self) -> Floats:
        """The outputs as probabilities, [record, class], for a model whose outputs are logits."""
        return to_probabilities(self.outputs)

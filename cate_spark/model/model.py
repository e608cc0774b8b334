"""A trained model: all that scoring needs, and nothing else."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.operations import Controls
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoded, Encoder
from cate_spark.data.label import Classes
from cate_spark.data.prices import Prices
from cate_spark.model.clustering import Clustering
from cate_spark.model.scorers import Classifier
from cate_spark.policy.objectives import Objective, objective_for
from cate_spark.policy.policy import Policy


@dataclass(frozen=True, eq=False)
class Model:
    encoder: Encoder
    classes: Classes  # with an incumbent, its bands
    clustering: Clustering
    policy: Policy
    classifier: Classifier  # valid for any partial record
    plan_classifier: Classifier | None  # under the paper's fills, for records that hold exactly their plan
    history_bins: Ints  # coarse bin counts of all columns side by side, the baseline for drift
    no_hit_rates: Floats  # [product], in history; zero where there were too few no-hits to learn from
    controls: Controls = field(default_factory=Controls)
    certificate_failed: bool = False  # once explored records have refuted it, no estimate decides

    @property
    def spec(self) -> Spec:
        return self.encoder.spec

    @cached_property
    def objective(self) -> Objective:
        return objective_for(self.spec)

    @cached_property
    def prices(self) -> Prices:
        return Prices.of(self.spec)

    def unfamiliar_no_hits(self, batch: Encoded) -> Flags:
        """[product, record]: no-hits of a product that had none in history, so that the model cannot read them."""
        return batch.without_data & (self.no_hit_rates == 0)[:, None]

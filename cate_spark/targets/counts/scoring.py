"""The scoring of a model of claim counts: its objective, its frequencies and pure premiums, and a night's summary.

`outputs` are the logs of frequencies, as [record, 1]. A frequency is the number of claims to expect per unit of time on
risk, and a pure premium is what they are expected to cost. Bands are ranges of the frequency, such as rate tiers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.claims import ClaimTotals
from cate_spark.data.sample import Sample
from cate_spark.errors import ConfigError
from cate_spark.learners import supports
from cate_spark.model.families import POISSON
from cate_spark.model.model import Decisions, Model
from cate_spark.model.target import LearntTarget
from cate_spark.policy.objectives import Objective


@dataclass
class PoissonDeviance(Objective):
    """The Poisson deviance of a frequency, which `pricing` turns into the profit that a wrong price loses.

    If demand falls as price to the power -e, and the insurer prices at its best margin, then an error x in the log of a
    loss cost m loses about (e / 2) m x². The deviance between two frequencies is about their mean times x².
    """

    spec: Spec
    totals: ClaimTotals | None = None  # the history's averages, without which a loss is per unit of time

    routing_name = "frequency"
    has_cutoffs = False

    def __post_init__(self) -> None:
        pricing, totals = self.spec.pricing, self.totals
        self.unit = "money" if pricing else "deviance"
        self.scale = totals.mean_time if totals else 1.0
        if pricing and pricing.price_elasticity and totals and totals.mean_amount:
            self.scale = (
                pricing.fixed_conversion * pricing.price_elasticity / 2 * totals.mean_amount * totals.term
            )

    def thresholds(self, mean_outcome: float) -> Floats:
        """Returns the log of the portfolio's frequency. No frequency is more in doubt than another."""
        return np.log([self.totals.frequency if self.totals else mean_outcome]).round(9)

    def shown_scores(self, scores: Floats) -> Floats:
        """Returns the frequencies."""
        return POISSON.means(scores)

    def decisions(self, outputs: Floats) -> Ints:
        """Returns each record's band. Without bands all records get 1, so that each one can have reasons."""
        bands = self.spec.bands
        return bands.of(POISSON.means(outputs[:, 0])) if bands else np.ones(len(outputs), np.intp)

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Returns the loss of a record with the mean time on risk. `outcome` is its real or expected frequency."""
        return 2 * self.scale * POISSON.losses(outputs[:, 0], outcome)


class CountsTarget(LearntTarget):
    """The scoring logic for claim counts, which gives each record a frequency from whatever data it holds."""

    has_probabilities, takes_pricing = False, True

    @staticmethod
    def applies_to(spec: Spec) -> bool:
        return spec.has_counts

    def check_spec(self) -> None:
        """Raises a ConfigError for a key that has no meaning for counts, or that lacks another which it needs."""
        if faults := list(_faults(self.spec)):
            raise ConfigError("\n".join(faults))

    @property
    def objective(self) -> Objective:
        """The deviance per unit of time on risk. Only `planning_objective` knows what that is in money."""
        return PoissonDeviance(self.spec)

    def planning_objective(self, sample: Sample) -> Objective:
        """Returns the deviance per record or, with `pricing`, its cost at the sample's mean claim."""
        assert sample.claims
        return PoissonDeviance(self.spec, sample.claims.totals)

    def scores(self, outputs: Floats) -> Floats:
        """Returns each record's frequency."""
        return POISSON.means(outputs[:, 0])

    def prediction_columns(self, model: Model, decisions: Decisions) -> dict[str, pa.Array]:
        """Returns the output column `expected_frequency` and, if the model knows what claims cost, `pure_premium`."""
        frequencies = self.scores(decisions.outputs)
        columns = {"expected_frequency": pa.array(frequencies)}
        if amount := _mean_amount(model):
            columns["pure_premium"] = pa.array(frequencies * amount)
        return columns

    def count_predictions(self, model: Model, decisions: Decisions) -> Counter[Any]:
        """Returns the sum of a batch's frequencies."""
        sums: Counter[Any] = Counter()
        sums["frequency"] = self.scores(decisions.outputs).sum()
        return sums

    def summarise_predictions(self, model: Model, sums: Counter[Any], records: int) -> dict[str, Any]:
        """Returns the run's mean frequency and mean pure premium, which are None if no record was scored."""
        factors = {"expected_frequency": 1.0, "pure_premium": _mean_amount(model)}
        return {
            name: {"mean": round(float(sums["frequency"]) * factor / records, 9) if records else None}
            for name, factor in factors.items()
            if factor
        }


TARGET = CountsTarget


def _mean_amount(model: Model) -> float | None:
    return model.claims.mean_amount if model.claims else None


def _faults(spec: Spec) -> Iterator[str]:
    """Yields a message for each key of the config that a model of counts cannot honour."""
    if spec.incumbent:
        yield "incumbent: keeps your own model's decisions, and learns no claims. Leave out it or `label.kind: count`."
    if spec.positive:
        yield "label.positive: is for classes, while `kind: count` predicts how many. Leave out one of the two."
    if spec.decision:
        yield "decision: prices a wrong class, and a count has none. To price a wrong frequency, give `pricing`."
    if (selector := spec.selector.name) not in ("cate", "waterfall", "fixed"):
        yield f"selector: {selector} needs a label of classes. For a count, choose cate, waterfall or fixed."
    if not supports(spec.classifier.name, "counts"):
        yield f"classifier: {spec.classifier.name} needs a label of classes. For a count, choose boosting or glm."
    if spec.classifier.options.get("balanced"):
        yield "classifier.balanced: weighs classes equally, and a count has none. Leave it out."
    if spec.fill != "missing":
        yield f"fill: {spec.fill} is the CATE paper's imputation for classes. For a count, leave `fill` out."
    if spec.pricing and not spec.pricing.price_elasticity:
        yield "pricing.price_elasticity: is needed for a count. It is 4 if a price 1% higher loses 4% of the sales."
    if spec.pricing and not spec.amount:
        yield "pricing: needs `label.amount`, the column of what each record's claims cost."
    if spec.amount_cap and not spec.amount:
        yield "label.amount_cap: needs `label.amount`, the column that it caps."
    if spec.bands and spec.bands.cutoffs[0] <= 0:
        yield "bands.cutoffs: they cut the claim frequency, so each must be above 0."

"""The sections of a Spec (the settings that a model is trained on), such as its products, budget and bands.

Each field declares a config key, as config/keys.py explains. A product is a set of columns that are bought together,
and the incumbent is the user's existing scorecard or rating plan.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.keys import DECIDES, NO_KEY, REFITS, SPENDS, At, Money, Range
from cate_spark.config.names import name_key
from cate_spark.config.scorecard import Scorecard

MAX_PRODUCTS = 10_000
APPROVING_WORDS, _DECLINING_WORDS = ("approv", "accept"), ("declin", "reject", "deny", "denied", "refus")
Names = tuple[str, ...]
CountOrAuto = int | Literal["auto"]


@dataclass(frozen=True)
class PriceBy:
    """A product's prices by the value of one unpriced column. Any other value pays the product's own price."""

    column: str  # A column that every record carries at no cost, such as the state. It need not be an input.
    # The price for each of that column's values, as in `{CA: 4.10, NY: 5.00}`. Values match as categories do. Every
    # limit holds at each record's own price. `cate`, `ensemble` and `waterfall` get rules for up to eight groups that
    # pay about the same, so a product is bought less where it is dear. `fixed` and `borderline` plan with the mean
    # price, and keep the limits at the dearest.
    prices: Annotated[dict[Annotated[str, "cell"], Money], Range(max_length=50_000)]


@dataclass(frozen=True)
class Product:
    """Something that can be ordered from a vendor."""

    name: Annotated[str, NO_KEY]
    price: Money  # What one record pays for all of the product's columns.
    columns: Annotated[Names, REFITS]  # The columns that it fills. A backup leaves this out.
    fee: Annotated[str | None, DECIDES] = None  # The name of a shared fee, from `fees`.
    # The bands that no record is finally given unless it holds this product, as a hit or a no-hit. It is ordered once
    # the record has bought all else and has that decision, and uses no round. The planner counts its cost, and keeps
    # room for it under the per-record limits. If it cannot be had, the record is `incomplete`.
    required_for: Annotated[Names, SPENDS] = ()
    # Prices that vary from record to record. A value that it does not list pays `price`.
    price_by: PriceBy | None = None
    # What a no-hit costs, if less than the price. An order books the full price, and its no-hit releases the difference
    # to the record's limit, but not to the nightly cap. A shared fee stays. Planning uses the history's rate of
    # no-hits.
    no_hit_price: Money | None = None
    # The product whose columns this one fills after that product's no-hit or last failed retry, or during its outage. A
    # backup satisfies that product's `required_for`, and inherits its `eligible` rule and `max_age_days`. It uses no
    # round, and is passed over if the record's limits leave no room. A third source backs up the second.
    #
    # The first hit stands, and a failed product is not tried again while its backup's answer is awaited. A backup is
    # held only by its own `<product>_status` or by the ledger. The card and `evaluate` charge it for each no-hit of the
    # history, and count no gain for data that the history lacks.
    backs_up: str | None = None
    # What it means that all of the product's cells are empty, in a history with no status column for it. It is needed
    # where such records are 5% or more of the history and clearly differ from the rest: by a total variation distance
    # of 0.15 in another column, or by an odds ratio of 1.5 in the label. Otherwise they are taken for no-hits. If both
    # things happened to one product, give the history a status column.
    blank: Literal["no_hit", "not_bought"] | None = None
    # The bands for which `overrides` required it when the policy was planned.
    required_by_overrides: Annotated[Names, NO_KEY] = ()

    @property
    def required_bands(self) -> Names:
        """The bands for which the policy was planned to need this product."""
        return tuple(dict.fromkeys([*self.required_for, *self.required_by_overrides]))

    @property
    def prices(self) -> tuple[int, ...]:
        """The price for each value under `price_by`, and then the price for all other values."""
        return *(self.price_by.prices.values() if self.price_by else ()), self.price


@dataclass(frozen=True)
class Budget:
    """The limits on spending, for any one record and on average over all of them."""

    # The most that one record may cost in a review period, fees included. It is never exceeded.
    per_record: Annotated[Money | None, DECIDES] = None
    # The most products for one record. `auto` takes the fewest whose out-of-fold log loss is within one standard error
    # of the best.
    max_products: Annotated[CountOrAuto | None, Range(ge=0, le=MAX_PRODUCTS), DECIDES] = None
    # A ceiling on the expected bill per record, which is used as far as more data helps, even beyond what pays for
    # itself. It is met on the training records, before any rules or exploring. Equal records get equal plans, so some
    # of it stays unspent where the free columns tell few records apart.
    average: Annotated[Money | None, DECIDES] = None


@dataclass(frozen=True)
class Decision:
    """What a wrong decision costs, in currency units, or in currency units per unit of `exposure`."""

    # The cost of predicting 0 for a positive record, as when a bad loan is made.
    false_negative: Annotated[float, Range(gt=0)]
    # The cost of predicting 1 for any other, as when a good loan is declined.
    false_positive: Annotated[float, Range(gt=0)]
    # A free column, such as the loan's amount. The two costs are then per unit of it. `exposure` at the top level is
    # the same key.
    exposure: str | None = None

    @property
    def cutoff(self) -> float:
        """The probability above which it is cheaper to predict 1."""
        return self.false_positive / (self.false_positive + self.false_negative)


@dataclass(frozen=True)
class Pricing:
    """What an insurer gains by a better price, which turns an error in a premium into money."""

    # The percentage of the sales that a price 1% higher loses. A count needs it, and a rating plan does not.
    price_elasticity: Annotated[float | None, Range(gt=1, le=100)] = None
    # The share of the records that become policies: a number, or a free column with each record's own chance.
    conversion: Annotated[float | str, "share or column"] = 1.0

    @property
    def conversion_column(self) -> str | None:
        return self.conversion if isinstance(self.conversion, str) else None

    @property
    def fixed_conversion(self) -> float:
        """The part of `conversion` that all records share, which is 1 if each has its own."""
        return 1.0 if isinstance(self.conversion, str) else self.conversion


@dataclass(frozen=True)
class Bands:
    """The decisions or rate tiers into which a score is cut, from the lowest score up."""

    # The decisions or rate tiers, from the lowest score up.
    labels: Annotated[Names, Range(min_length=2, max_length=20)]
    # One between each two labels, rising. A score on a cut-off takes the upper label.
    cutoffs: Annotated[tuple[float, ...], SPENDS]
    # The best band, which is the first or the last. A scorecard with `reasons`, `audit_only` or a label needs it,
    # unless the band at one end has a name such as `approve`, `accept`, `decline` or `reject`.
    best: str | None = None

    def of(self, scores: Floats) -> Ints:
        """Returns the number of each score's band. A score on a cut-off takes the upper band."""
        return np.searchsorted(self.cutoffs, scores, side="right")

    @property
    def best_by_name(self) -> str | None:
        """The best band, if a name such as `approve` or `decline` at one end shows it."""
        first, last = self.labels[0], self.labels[-1]
        for words, names_the_best in ((_DECLINING_WORDS, False), (APPROVING_WORDS, True)):
            first_is_named, last_is_named = (name_key(label).startswith(words) for label in (first, last))
            if first_is_named != last_is_named:
                return first if first_is_named == names_the_best else last
        return None


@dataclass(frozen=True)
class Default:
    """How a rating factor is rated if its report is not ordered. With neither key, it takes its cheapest level."""

    # The free column in which the applicant states the factor's value. It is observed, whether or not you list it.
    declared: str | None = None
    # A level of the factor, by its name or by a value that it holds. `title_brand: clean` is short for `title_brand:
    # {level: clean}`. Beside `declared`, it rates an empty declared cell if the factor has no `missing` level. Without
    # it, such a cell takes the cheapest level.
    level: Annotated[str | None, "cell"] = None


@dataclass(frozen=True)
class Incumbent:
    """The user's approved model, which keeps making the decisions, or filed rating plan, which sets the premiums."""

    # The file of your points table. Its bins outrank `categorical` and `special_values`. A version holds a copy, so a
    # night does not need the file, but compares the two wherever it finds it.
    scorecard: str | None = None
    # The history's column of your model's scores with everything bought. Give this, `scorecard`, or both, in which case
    # the table must reproduce it to within half a point. With a rating plan it is a column of past premiums, which the
    # plan must reproduce to within a cent, or half a unit if they are whole numbers. `gates.max_reject_share` of the
    # rows may differ.
    score_column: str | None = None
    # The share of all records that may get a final decision other than the incumbent's. 0 needs `scorecard`. It may
    # also be a bound for each decision, as in `{approve: 0, decline: 0.01}`: the share of all records that may wrongly
    # get it. All of those hold together. A band with 0, or left out, is never given by estimate, so the policy keeps
    # its last round for buying the rest, and the per-record limits must allow that.
    #
    # With one number and `reasons`, the bands that get reasons have 0. If you give such a band a bound, estimates see
    # only the table's variables, and give that band only to a record with a true shortfall on one that it holds.
    #
    # If the budgets rule the bound out, `train` exits 3 and gives the least that it could certify.
    max_disagreement: Annotated[float | dict[str, float], Range(ge=0, le=0.5), DECIDES] = 0.01
    # The confidence at which `max_disagreement` or `max_leakage` is certified.
    confidence: Annotated[float, Range(ge=0.5, lt=1), DECIDES, SPENDS] = 0.95
    # The parsed points table. It is read at training, so that a nightly scoring run does not need the file.
    points: Annotated[Scorecard | None, NO_KEY] = field(default=None, compare=False)
    # In place of `scorecard`: the file of an insurer's relativities, which set each premium. `reasons`, `decision`,
    # `monotone`, `fill`, `label.kind: count` and any selector but the waterfall are refused with it.
    rating_plan: str | None = None
    # The premium that the relativities multiply. A rating plan needs it, here or as its own row `base rate`. If both
    # are given, they must agree.
    base_rate: Annotated[float | None, Range(gt=0, lt=1e9), DECIDES, SPENDS] = None
    min_premium: Annotated[float, Range(ge=0, lt=1e9), DECIDES, SPENDS] = 0.0  # The least premium.
    # For each factor, how it is rated if its report is not ordered, or may not be. A factor that is not named here
    # takes its cheapest level, so that nobody is overcharged.
    if_not_ordered: Annotated[dict[str, Default], DECIDES, SPENDS] = field(default_factory=dict)
    # The ceiling on the mis-rated premium, as a share of the premium with every report. It is never a target to use up,
    # and 0 orders everything. Budgets that leave no certified policy are refused.
    max_leakage: Annotated[float, Range(ge=0, lt=1), DECIDES, SPENDS] = 0.01

    @property
    def table_file(self) -> str | None:
        """The file of the points table or the rating plan."""
        return self.rating_plan or self.scorecard

    @property
    def total_bound(self) -> float:
        """The largest share of the records that may get a wrong decision of any kind."""
        limit = self.max_disagreement
        return round(sum(limit.values()), 12) if isinstance(limit, dict) else limit


@dataclass(frozen=True)
class Bound:
    """The largest share of all records that may wrongly get one of these bands."""

    bands: tuple[int, ...]
    limit: float


@dataclass(frozen=True)
class Reasons:
    """The reason codes that come with a decision."""

    # How many reasons a record may get. `reasons: 4` is short for it.
    top: Annotated[int, Range(ge=1, le=20)] = 4
    # The bands that get reasons, if not just the worst. Without `bands`, the records whose `prediction` is 1 get them,
    # or for a count all records.
    decisions: Annotated[Names, At("for")] = ()
    # The text to give in place of a column's name, or of a product's for its no-hit: `{utilisation: "R12 Balances are
    # too high"}`. Columns that share a text count once, by the sum of their shortfalls, as in a PMML scorecard. A
    # product under `costs` has its column's name, so to word its no-hit, list it under `products` with a name of its
    # own.
    codes: dict[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"reason_{rank}" for rank in range(1, self.top + 1))


@dataclass(frozen=True)
class Method:
    """A selector (the algorithm that chooses what to buy) or a classifier, by its registered name."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

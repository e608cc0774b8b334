"""The settings of a nightly run, which scores records and orders products (paid data) for them from vendors.

A model version stores the Controls, and each run reads the other settings afresh. Each field declares a config key.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from cate_spark.config.keys import NO_KEY, At, Money, Range

Days = Annotated[int, Range(ge=1, le=36_500)]
Share = Annotated[float, Range(ge=0, le=1)]
Positive = Annotated[float, Range(gt=0)]


@dataclass(frozen=True)
class TextFormat:
    """The format of text tables, such as CSV files. A config has these keys at its top level."""

    encoding: Annotated[str, "encoding"] = "utf-8"  # The encoding of a file with no byte-order mark.
    decimal: Annotated[str | None, "decimal mark"] = None  # "." or ",". If unset, it is inferred per file.
    date_format: Annotated[str | None, "date format"] = None  # How dates are written, such as DD/MM/YYYY.
    escape: Annotated[str | None, "character"] = None  # What escapes a quote or delimiter inside a cell.


@dataclass(frozen=True)
class Orders:
    """How orders to vendors are tracked from night to night."""

    review_days: Days = 30  # The period over which a record's spend, rounds of orders and fees add up.
    pending_days: Days = 7  # How long an order waits for its answer.
    retries: Annotated[int, Range(ge=0, le=100)] = 2  # How often a failed or expired order is repeated.
    carry_open: bool = False  # Whether records with no final decision are kept, and scored each night.
    ledger: bool = True  # False lets a model with no id run night after night with no ledger of its orders.


@dataclass(frozen=True)
class Rule:
    """The business rules for buying one product."""

    eligible: Annotated[str | None, "sql"] = None  # The condition under which it may be bought.
    required: Annotated[str | None, "sql"] = None  # The condition under which it must be bought.
    max_age_days: Days | None = None  # A record with older data counts as lacking the product.
    available: bool = True  # It is false during a vendor's outage.


@dataclass(frozen=True)
class Override:
    """A rule of credit policy, which decides a record whatever its score."""

    when: Annotated[str, "sql"]  # The condition under which it applies.
    decision: str  # A band, or any other word, such as `withdrawn`.
    reason: str | None = None  # The record's first reason.


@dataclass(frozen=True)
class Gates:
    """The thresholds of the data-quality checks."""

    max_reject_share: Share = 0.01  # A larger share of rejected rows fails the run.
    max_missing_share: Share = 0.2  # A larger share of bought data that is absent fails the run.
    dead_feeds: Literal["fail", "warn"] = "fail"  # What to do if a column turns empty or changes its unit.
    max_drift: Positive = 0.25  # A column with a higher population stability index gives a warning.
    max_change: Positive = 0.5  # A larger relative change in volume, or rise in spend, gives a warning.
    selective_history: Literal["fail", "warn"] = "fail"  # What to do if past purchases bias the history.


@dataclass(frozen=True)
class Explore:
    """Exploration: buying every product for a random share of records, to give later training an unbiased sample."""

    share: Share  # The share of the records that buy everything.


@dataclass(frozen=True)
class Controls:
    """The settings that limit orders and decisions. A model stores them, so they apply if a config omits them."""

    nightly_cap: Annotated[Money | None, At("budget.nightly")] = None  # The most to spend on one date.
    orders: Orders = Orders()
    rules: dict[str, Rule] = field(default_factory=dict)  # Each product's rule.
    overrides: Annotated[tuple[Override, ...], Range(max_length=200)] = ()  # The first true one decides.


@dataclass(frozen=True)
class Operations(Controls):
    """All the settings of one run."""

    text: Annotated[TextFormat, NO_KEY] = TextFormat()
    gates: Gates = Gates()
    explore: Explore | None = None
    keep_records: bool = False  # Whether a run also writes its records, for `collect` and `monitor`.
    publish: dict[str, str] = field(default_factory=dict)  # The catalog table for each of the run's tables.

    @property
    def controls(self) -> Controls:
        """The settings that a model version stores. `available` is reset, as an outage applies to one run only."""
        rules = {name: replace(rule, available=True) for name, rule in self.rules.items()}
        rules = {name: rule for name, rule in rules.items() if rule != Rule()}
        return Controls(self.nightly_cap, self.orders, rules, self.overrides)

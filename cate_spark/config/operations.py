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

    # The encoding of text tables with no byte-order mark, such as `windows-1252` or `latin-1`. Nothing is guessed, so
    # other bytes stop the run.
    encoding: Annotated[str, "encoding"] = "utf-8"
    # The decimal mark of text tables, `"."` or `","`. Left out, each file takes the mark that most of its numbers show,
    # and a cell that contradicts it is unreadable. If a file shows neither and has a cell such as `1.234`, a
    # comma-separated file or a workbook takes the point, and any other is refused until this key is set.
    decimal: Annotated[str | None, "decimal mark"] = None
    # How dates are written as text, such as `DD/MM/YYYY` or `"%d/%m/%Y"`. Left out, `31/01/2024` and `1/31/2024` are
    # read in the order that a text file shows by a day above 12, and are unreadable if it shows none or both.
    #
    # The parts are `YYYY`, `YY`, `MM`, `MMM`, `MON`, `MMMM`, `DD`, `HH:mm:ss` and `h:mm a`, or `%Y`, `%y`, `%m`, `%b`,
    # `%B`, `%d`, `%H:%M:%S` and `%I:%M %p`. The day may be left out, a time may always follow, and two-digit years run
    # from 1969 to 2068. Dates in the formats that need no key are still read.
    #
    # It holds for text in any kind of table, but not for ids or `exact_text`, and it slows the reading of Parquet text
    # columns. The pyspark.ml stages do not read it, so convert such columns with `to_date`. `train` refuses a column
    # that looks like dates in an unknown format, such as `Dec-2011`, until this key reads it or `categorical` lists it.
    date_format: Annotated[str | None, "date format"] = None
    # The sign before a quote or a delimiter inside a cell of a text table, which is a backslash in Spark's CSV. Without
    # it, a row with such a quote in a needed cell is rejected.
    escape: Annotated[str | None, "character"] = None


@dataclass(frozen=True)
class Orders:
    """How orders to vendors are tracked from night to night."""

    # The period, from a record's first order, over which its limits, rounds and fees count, across outages and new
    # models. Data that the record already owned counts against nothing.
    #
    # A record that has not come, and has had no order placed or answered, for this long is away. If it then returns
    # without the data that it bought, it is a new application, and may buy again.
    review_days: Days = 30
    # How long an order waits for its answer before it expires and its money is released. An answer that comes after all
    # is booked again, so a failed order keeps its place under the record's limits.
    #
    # If a night has no responses or vendor files, and the product is blank with no status in the incoming table, the
    # order is taken for a no-hit, provided that the blanks among that day's orders are no more than the history's
    # no-hits, give or take chance.
    pending_days: Days = 7
    # How often a failed or expired order is repeated, under the same `order_id` and using no round. A retry pays the
    # price of its own night, and is `ineligible` if that would pass the record's limit. After the last, the product is
    # `unavailable` until the review period ends.
    retries: Annotated[int, Range(ge=0, le=100)] = 2
    # Whether records that are not final are kept, with their values, and scored again each night.
    #
    # An incoming row replaces a carried record's free columns and those that rules read, nulls included. It replaces
    # bought data only with a value. If that row is rejected, the carried record stays as it was, and one that is
    # rejected for its carried values is written to `rejects/` once and dropped. After `review_days` from its arrival, a
    # record is written once more, as `incomplete`, and dropped. Only the columns that the model or a rule reads are
    # kept. With the key switched off, those that are carried still close.
    carry_open: bool = False
    # `false` lets a model with no `id` run night after night, with nothing to stop a second purchase.
    ledger: bool = True


@dataclass(frozen=True)
class Rule:
    """The business rules for buying one product."""

    # A condition that says whom the product may be bought for, such as consent. Where the best basket is not allowed, a
    # record gets the best one that is, and keeps to it for its review period.
    eligible: Annotated[str | None, "sql"] = None
    # A condition that says whom it must be bought for, whatever the policy says. It has the first call on the record's
    # money, and uses no round.
    required: Annotated[str | None, "sql"] = None
    # Older data counts as not held, and closes no order. Its age comes from `<product>_as_of`, or else from the ledger,
    # and data of unknown age is fresh. With neither that column nor a response, the table's data is taken for the
    # answer when the order would otherwise expire.
    max_age_days: Days | None = None
    # Set it to `false` during a vendor's outage. Unlike the other rules, it is not stored.
    available: bool = True


@dataclass(frozen=True)
class Override:
    """A rule of credit policy, which decides a record whatever its score."""

    # The condition under which it applies. One that only Spark can run is refused. In it, `<product>_status` is `hit`
    # or `no_hit` however the answer came, and is the backup's status if only a backup answered.
    when: Annotated[str, "sql"]
    decision: str  # A band, or any other word, such as `withdrawn`. Only a band can count as an approval.
    # The record's `reason_1`. The model's own reasons follow only if it gives the same decision. If the decision must
    # have reasons and this is left out, the condition stands in.
    reason: str | None = None


@dataclass(frozen=True)
class Gates:
    """The thresholds of the data-quality checks."""

    # A larger share of rejected rows fails the run, and `train` too. Each new vendor file is also judged by itself.
    max_reject_share: Share = 0.01
    # A larger share of bought data that is absent fails the run, overall or for one product with 20 or more such
    # records. So does a larger share of rows that return without their data after a whole review period, which is more
    # likely a broken join. Stale data does not count, so for a batch of renewals set `max_age_days`.
    max_missing_share: Share = 0.2
    # What to do if a column is empty in all of 20 or more records that hold it, against what history shows, or if a
    # vendor's file has no statuses and no values. A change of unit counts too: the quantiles of 20 or more values are
    # about 7 or more times history's, or as many times smaller, and neither chance nor the mix of buyers explains it.
    dead_feeds: Literal["fail", "warn"] = "fail"
    # A column with a higher population stability index, among 100 or more records that hold it, gives a warning. Buyers
    # are no cross-section of history, so the night is compared with the closest mix of all history and its buyers in
    # each round. A no-hit rate that is 5 points or more from history's, beyond chance, has a warning of its own.
    max_drift: Positive = 0.25
    # A larger relative change in the number of rows, or rise in the bill, gives a warning at night. A larger rise in
    # the expected bill holds a new version back, unless it has a `budget.average`.
    max_change: Positive = 0.5
    # What `train`, `replan`, `evaluate` and `check` do if a history would give a wrong model, and not only a limited
    # one. These histories fail:
    #
    # - Holding a product predicts the label beyond what was recorded: it explains 1% of the variance that the free
    #   columns and the more widely held products leave, by 4.5 standard errors. Add what the choosers knew to
    #   `observed`, or get a `random_sample`.
    # - Outcomes are missing for clearly riskier records, or for nearly all of one `planned_decision`. Records are
    #   clearly riskier if a linear model gives them 1.4 times the odds, by 4 standard errors, or if the priced columns
    #   tell them apart with an AUC of 0.85 and their labelled neighbours are riskier. Keep your model as the
    #   `incumbent`, or give your reject inference in `weight`.
    # - With a scorecard, one side of a cut-off is missing or cut short, as in a table of booked loans. Give all
    #   applicants, a random share, or a sample with its `weight`. With `max_disagreement: 0` it only gets a note. The
    #   test can miss a lack in a few hundred records, in a scorecard of five variables or fewer, or at a cut-off that
    #   few come near.
    # - With an incumbent, more records than `max_reject_share` lack the full score, and no `eligible` rule or
    #   `random_sample` explains it. Or the outcomes run against the bands, with an AUC under 0.45 by three standard
    #   errors.
    #
    # These only warn: a product that was bought by a rule on recorded columns, which is credited with no gain for those
    # who never had it; a product that under 20 records hold, which is not bought; a random sample with under 50 records
    # of a class; and outcomes that another kind of record lacks. A product that 98% of the records hold counts as held
    # by all, and a record that an `eligible` rule kept from it counts in no test.
    selective_history: Literal["fail", "warn"] = "fail"


@dataclass(frozen=True)
class Explore:
    """Exploration: buying every product for a random share of records, to give later training an unbiased sample."""

    # The share of the records that order every product that their rules allow, in one round. `explore: 0.05` is short
    # for it. The choice is a hash of the id and `seed`, and stays for the record's review period. Its cost lies outside
    # `budget.average`, and `score` exits 2 if the per-record limits cannot fit everything.
    share: Share


@dataclass(frozen=True)
class Controls:
    """The settings that limit orders and decisions. A model stores them, so they apply if a config omits them.

    They are `budget.nightly`, `orders`, `rules` and `overrides`. The config file is laid over the version's, and
    `--set` over the file, so a change needs no new version.

    - A key that is left out is inherited, by a full config too. Only `null` lifts it, as in `--set
      rules.bureau.eligible=null`. A key with nothing after its colon is refused.
    - A new version inherits these keys, and no others, from the live one.
    - A night that lacks the cap, an `eligible` rule or any overrides, where the night before had them, exits 2, unless
      that key is `null`.
    """

    # The most that one date's runs may order. It is never exceeded. Baskets with a required product queue first, then
    # those of explored records, and the rest by expected gain per money, which doubles for each day that the record has
    # waited. A basket that does not fit is deferred whole, and the queue goes on to cheaper ones. Unlike the other
    # limits, it is a control.
    nightly_cap: Annotated[Money | None, At("budget.nightly")] = None
    orders: Orders = Orders()  # How orders are tracked from night to night.
    # For each product, whom it may or must be bought for. A rule follows its product by its columns, through a
    # renaming, a split or a rollback, and merged products take the strictest of their rules. If a product with an
    # `eligible` rule goes and a wholly new one comes, give the new one a rule, or lift the old one's.
    rules: dict[str, Rule] = field(default_factory=dict)
    # A list of rules that decide a record whatever its score. The first that is true decides, and `decided_by` is then
    # `override`. A config's list replaces the stored list as a whole. They apply in `score`, `evaluate`, `compare`,
    # `load`, `decide` and the pyspark.ml model, and lie outside the certificate.
    #
    # One that reads only free columns is tried before anything is bought, wherever it stands. The record is then final
    # at once, and orders nothing, even if a rule requires it. One that reads a product is tried once the record holds
    # it, and makes that product required for every band better than its own, or for every record if its decision is no
    # band. Run `replan` after you add or remove such an override. Until then, a new one's purchases come on top of the
    # expected bill, and a removed one's product is still bought.
    #
    # An overridden record has no `premium`, and its score is the model's, from the data in hand. A final record that
    # comes again unchanged keeps its result.
    overrides: Annotated[tuple[Override, ...], Range(max_length=200)] = ()


@dataclass(frozen=True)
class Operations(Controls):
    """All the settings of one run.

    Those that are not controls are read afresh each time, and take their defaults if they are left out.
    """

    text: Annotated[TextFormat, NO_KEY] = TextFormat()
    # The checks of a night's data, which come before anything is published. A failure exits 3, and orders nothing. No
    # gate trips on five records or fewer, unless its share is 0.
    gates: Gates = Gates()
    # Buying everything for a random few, which gives later training and the certificate's nightly test a fair sample.
    explore: Explore | None = None
    # Whether a run also writes `records/`, a copy of the applicants' data that `collect`, `monitor`, `explain` and
    # corrections use. It needs an `id`.
    keep_records: bool = False
    # Catalog tables to which each committed run adds its rows, as in `{plans: risk.cate_plans}`. The keys are `plans`,
    # `predictions`, `rejects`, `ledger` and `records`. Give each `--output` tables of its own. A dry run publishes
    # nothing.
    #
    # Before any order is booked, a new name is tried by making an empty table and dropping it. A new table is
    # partitioned by `run_date`, and a new column is added to an old one. Each copy is made once, and marked in the
    # run's `_published/` folder, so a dispatcher may delete the rows that it has sent. If a copy was cut short, a rerun
    # or the next night adds what is missing, once the earlier publisher has been silent for 30 seconds. To copy again,
    # delete that folder and repeat the run.
    publish: dict[str, str] = field(default_factory=dict)

    @property
    def controls(self) -> Controls:
        """The settings that a model version stores. `available` is reset, as an outage applies to one run only."""
        rules = {name: replace(rule, available=True) for name, rule in self.rules.items()}
        rules = {name: rule for name, rule in rules.items() if rule != Rule()}
        return Controls(self.nightly_cap, self.orders, rules, self.overrides)

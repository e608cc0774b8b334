"""The Spec, which is the part of a config that a model is trained on and stores.

Each field declares a config key, and its markers (REFITS and so on) say what changing it does: see config/keys.py. A
product is a set of columns that are bought together, and a no-hit is a vendor's answer that it has no data on a record.
A backup is a second source for a product's columns. Bands are score ranges, each with a decision such as "approve".
The incumbent is the user's existing model. Its score may be estimated from partial data, and a certificate is the
tested bound on how often that estimate changes a decision. The history is the table of past records to train on.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from cate_spark.config.keys import DECIDES, NO_KEY, REFITS, SPENDS, WARNS, At, Money, Range, values_marked
from cate_spark.config.names import by_name_key, name_key, name_keys
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.sections import (
    APPROVING_WORDS,
    Bands,
    Bound,
    Budget,
    CountOrAuto,
    Decision,
    Incumbent,
    Method,
    Names,
    Pricing,
    Product,
    Reasons,
)
from cate_spark.errors import ConfigError, did_you_mean

MAX_OBSERVED = 200
EVERY_COLUMN = "*"
GENERATED_ID = "record_id"
# The run setting `keep_records` saves the inputs with these columns. An explored record buys everything, by lottery.
EXPLORED, EXPLORE_SHARE = "explored", "explore_share"
PLANNED_PRODUCTS, PLANNED_DECISION = "planned_products", "planned_decision"
KEPT_COLUMNS = (EXPLORED, EXPLORE_SHARE, PLANNED_PRODUCTS, PLANNED_DECISION)
RUN_COLUMNS = ("run_id", "run_date", "model_version")  # every table of a run ends with these


SpecialValues = Annotated[tuple[float, ...], Range(max_length=32)]


@dataclass(frozen=True)
class Spec:
    """The settings that a model is trained on. Only `train` and `replan` can change them.

    `score`, `check` and `load` compare the config with the version:

    - Other prices or fees are always refused, with exit code 2.
    - So are other columns, products, budgets, `rounds`, `decision`, `pricing`, `bands`, `incumbent`, `reasons` or
      `monotone`, and other contents in the points table or rating plan. But if you chose the version, with
      `--model-version` or by rolling back from the one that the config matches, its own values apply, with a warning.
    - Settings of training, such as `selector`, `seed`, `weight` or `audit_only`, only give a warning, since a finished
      version decides the same without them.
    """

    # The history's column of outcomes. `label: NAME` is short for it. With `incumbent` it is optional, and serves only
    # the reports.
    label: Annotated[str | None, At("label.column")]
    # The model's inputs that every record has at no cost.
    observed: Annotated[Names, Range(min_length=1, max_length=MAX_OBSERVED), REFITS, DECIDES]
    # What vendors sell, by name. There may be 10,000 products and costs in all.
    products: tuple[Product, ...]
    # The column that identifies a record. Without one, rows are numbered as `record_id`, there is no ledger, and a
    # second night into one `--output` exits 2.
    id: Annotated[str | None, DECIDES] = None
    # The value, or the list of values, whose probability is predicted, among up to 10,000. Leave it out for 0 and 1,
    # for true and false, or for several classes, of which there may be 20.
    positive: Annotated[tuple[Annotated[Any, "label value"], ...], At("label.positive"), REFITS, SPENDS] = ()
    # The columns of numbers that are codes. Text columns need no listing. A category keeps its 250 commonest levels
    # that 5 or more people have, and the rest share one.
    categorical: Annotated[Names, REFITS, DECIDES] = ()
    # The categories whose spelling matters, so that `042` and `42` differ, in the model and in rules. On the label, it
    # also makes `NA` and `None` classes.
    exact_text: Annotated[Names, REFITS, DECIDES] = ()
    # For each column, up to 32 numbers that are codes and not quantities: `{"*": [-9], months_since_late: [-7, -8]}`.
    # `"*"` stands for every column of numbers.
    special_values: Annotated[dict[str, SpecialValues], REFITS] = field(default_factory=dict)
    # Columns such as sex, which the card, `evaluate` and `monitor` report on, and which may not be inputs. A rule may
    # read one, and the reports then say so.
    #
    # The groups are a column's 14 commonest levels, or up to eight ranges. Levels of fewer than 20 people are pooled as
    # `other`, and a range of fewer joins its neighbour. If `other` has fewer than 20 as well, its records are only
    # counted.
    #
    # A group's approval rate is its share in the bands named like `approve` or `accept`, or else in all but the worst,
    # or without `bands` its share with a `prediction` of 0. Its adverse-impact ratio is that rate over the benchmark's.
    # The benchmark is the group that is most often approved with everything bought, among those with 30 records and 5%
    # of all, and is never `other`, `empty`, a special value or a level such as `unknown`. The ratio's 95% interval
    # comes from Wilson's intervals of the two rates (Donner and Zou 2012), and that of its change from buying
    # everything is paired, by the delta method. Neither is corrected for looking at many groups.
    audit_only: Annotated[Names, WARNS] = ()
    # Shared fees, as in `{lab_visit: 2.10}`. Each is paid once by a record that buys any product that names it.
    fees: dict[str, Money] = field(default_factory=dict)
    other_columns_price: Annotated[Money | None, NO_KEY] = None  # It comes from `costs: {"*": price}`.
    # The limits on spending. With `decision` or `pricing`, and no `average`, every selector buys only what pays for
    # itself. With none of those and no other limit, CATE buys until no product adds significant information.
    budget: Annotated[Budget, SPENDS] = field(default_factory=Budget)
    # What a wrong decision costs. `prediction` is 1 where the probability exceeds `false_positive / (false_positive +
    # false_negative)`, or 0.5 without this key. With a scorecard and a `label`, it only prices the changed decisions in
    # reports.
    decision: Annotated[Decision | None, SPENDS] = None
    # How many clusters of the free columns CATE plans for. `auto` takes as many as held-out records support, up to 16,
    # or one for a selector that does not plan by cluster, such as `waterfall`. With an incumbent it has no effect.
    clusters: Annotated[CountOrAuto, Range(ge=1, le=64), REFITS, WARNS] = "auto"
    # The method that chooses what to buy, alone or with its options: `{name: cate, redundancy: sum}`. With an incumbent
    # it is always `waterfall`.
    selector: Annotated[Method, WARNS] = field(default_factory=lambda: Method("cate"))
    # The model that scores a record from whatever it holds, written as `selector` is. A count takes `boosting` or
    # `glm`. With an incumbent it has no effect.
    classifier: Annotated[Method, WARNS] = field(default_factory=lambda: Method("boosting"))
    # What the classifier sees of a product that was not bought. With `missing` it knows that, so one model is valid for
    # any partial record. `zero` is the paper's CATE, and `mean` its CATE-I, which takes the mean or the mode of what
    # was bought. Under those two, a second classifier scores the records that hold exactly their plan, and the card
    # shows the first one's figures. A count takes only `missing`.
    fill: Annotated[Literal["missing", "zero", "mean"], WARNS] = "missing"
    # How often one record may go to vendors in a review period. A night plays one round.
    rounds: Annotated[int, Range(ge=1, le=3), DECIDES, SPENDS] = 1
    # The seed of every sample, fit and random choice.
    seed: Annotated[int, Range(ge=0, lt=2**31), REFITS, WARNS] = 0
    # The size of the sample on which bins, clusters and the classifier are fitted. Left out, it is 100,000 rows or 20
    # million cells, whichever is less. CATE's counts use every row, unless the history has weights or lacks products. A
    # row's place in the sample comes from a hash of its id or its values, so the order of the rows changes nothing. A
    # rare class is drawn more densely, and every figure is weighted back.
    sample_rows: Annotated[int | None, Range(ge=100, le=2_000_000), REFITS, WARNS] = None
    # Of more priced columns than this, only the most relevant in the sample are kept, so one that tells nothing by
    # itself can be lost. The classes times the square of all columns' bins may be 32 million: at 10 bins each, that is
    # 400 observed and kept columns for 2 classes, and 126 for 20.
    max_columns: Annotated[int, Range(ge=1, le=300), REFITS, WARNS] = 100
    # The decisions or tiers into which the score is cut. A scorecard needs them, for its own score. With a rating plan
    # they cut `premium`, and with a count `expected_frequency`. Otherwise they cut `probability`, so the safest comes
    # first, and they need `decision`.
    bands: Bands | None = None
    # Your approved scorecard or filed rating plan, which keeps making the decisions or setting the premiums.
    incumbent: Annotated[Incumbent | None, REFITS] = None
    # The history's column of row weights of zero or more, as from sampling or reject inference. The classifier, the
    # selectors, the certificate and all figures are weighted. Tests of significance use the effective sample size, so
    # scaling all weights changes nothing.
    weight: Annotated[str | None, REFITS, WARNS] = None
    # The history's true-or-false column that marks the records chosen at random to get everything: `explored` in a
    # history from `collect`, or a past study's flag. `explore_share` and `planned_products` are used too, if the
    # history has them. With an incumbent, only the marked records are used.
    random_sample: Annotated[str | None, REFITS, WARNS] = None
    # Reason codes for adverse decisions. They need a points table, or `boosting` or `logistic` with two classes or a
    # count. Nothing is named on which the record has no shortfall, and nor is a product that was not bought. So a
    # record may have fewer than `top`: at least one with a points table, and perhaps none with a learnt model.
    reasons: Reasons | None = None
    # Which way the probability or the frequency may move as a column rises: `{delinquencies: up, income: down}`. Empty
    # cells, special values and unbought data stand outside the order. It binds the score for a given basket, so a
    # change in a free column can still change what is bought, and through that the score. It needs `boosting` or
    # `logistic`, two classes or a count, and `fill: missing`.
    monotone: Annotated[dict[str, Literal["up", "down"]], REFITS, DECIDES] = field(default_factory=dict)
    backups: Annotated[tuple[Product, ...], NO_KEY] = ()  # They have no columns, so no model chooses them.
    # What whole numbers from 0 are: a `count` of claims, whose frequency is predicted, or `classes`. A label whose
    # values thin out towards the largest, or end in one such as `3+`, is refused until this key or `positive` says what
    # it is. A row whose count is negative, fractional or no number is rejected.
    label_kind: Annotated[Literal["classes", "count"] | None, At("label.kind")] = None
    # For a count: the history's column of how long each record was on risk, in any one unit. It is never an input, and
    # a row in which it is not above zero is rejected. Left out, it is 1 for each record.
    time_on_risk: Annotated[str | None, At("label.time_on_risk"), REFITS, DECIDES, SPENDS] = None
    # For a count: the history's column of what each record's claims cost in all, which gives `pure_premium`. An empty
    # one is left out of the mean, and a negative one counts as 0.
    amount: Annotated[str | None, At("label.amount"), DECIDES, SPENDS] = None
    # The most that one claim counts for. The card says what share of the cost lay above it.
    amount_cap: Annotated[float | None, Range(gt=0), At("label.amount_cap"), DECIDES, SPENDS] = None
    # For a count or a rating plan, in place of `decision`: what a better price is worth. For a count it values one
    # term, which is one unit of time on risk. If the median time is above 3, the unit is taken for days, weeks or
    # months, and the term is the 90th percentile. For six-month policies that are counted in years, halve `conversion`.
    pricing: Annotated[Pricing | None, DECIDES, SPENDS] = None

    @property
    def has_counts(self) -> bool:
        """Whether the label is a count of claims, whose frequency is predicted."""
        return self.label_kind == "count"

    @property
    def claim_columns(self) -> tuple[str, ...]:
        """The columns that, like the label, are known only afterwards: the time on risk and the amount."""
        return tuple(filter(None, [self.time_on_risk, self.amount]))

    @property
    def has_decisions(self) -> bool:
        """Whether a record gets a band or a class, and not only a number."""
        return bool(self.bands) or not (self.has_counts or self.has_rating_plan)

    @property
    def has_rating_plan(self) -> bool:
        """Whether a filed rating plan sets each record's premium."""
        return bool(self.incumbent and self.incumbent.rating_plan)

    @property
    def declared_columns(self) -> dict[str, str]:
        """The column in which applicants state a rating factor's value, by the name key of the factor."""
        defaults = self.incumbent.if_not_ordered if self.incumbent else {}
        spellings = by_name_key(self.observed)
        stated = {name_key(factor): each.declared for factor, each in defaults.items() if each.declared}
        return {factor: spellings.get(name_key(name), name) for factor, name in stated.items()}

    @property
    def has_money_losses(self) -> bool:
        """Whether the config says what a worse prediction costs, so that a purchase can be said to pay or not."""
        return bool(self.decision or self.pricing)

    @property
    def orderable(self) -> tuple[Product, ...]:
        """The products, and then their backups. Orders, rules and statuses are numbered in this way."""
        return self.products + self.backups

    @property
    def backup_chains(self) -> dict[int, tuple[int, ...]]:
        """The numbers of each product's backups, in the order in which they are tried, by the product's number."""
        backup_of = {each.backs_up: number for number, each in enumerate(self.backups, len(self.products))}

        def after(name: str) -> tuple[int, ...]:
            backup = backup_of.get(name)
            return () if backup is None else (backup, *after(self.orderable[backup].name))

        return {number: after(p.name) for number, p in enumerate(self.products) if p.name in backup_of}

    @property
    def primary_of(self) -> list[int]:
        """For each entry of `orderable`, the number of the product whose columns it fills."""
        primaries = {backup: product for product, chain in self.backup_chains.items() for backup in chain}
        return [primaries.get(number, number) for number in range(len(self.orderable))]

    @property
    def price_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.price_by.column for each in self.orderable if each.price_by))

    @property
    def cutoff(self) -> float:
        """The probability above which the model predicts 1, which is 0.5 without `decision` costs."""
        return self.decision.cutoff if self.decision else 0.5

    @property
    def best_band(self) -> str | None:
        """The best band, where the config or the bands' names say which it is."""
        return (self.bands.best or self.bands.best_by_name) if self.bands else None

    @property
    def higher_is_worse(self) -> bool:
        """Whether a higher score is worse. With no known best band, this is false only for a scorecard."""
        if self.bands and self.best_band:
            return self.best_band == self.bands.labels[0]
        return not self.incumbent or self.has_rating_plan

    @property
    def worst_decision(self) -> int:
        """The number of the worst band or, without `bands`, the worse of the predictions 0 and 1."""
        return (len(self.bands.cutoffs) if self.bands else 1) * self.higher_is_worse

    @property
    def approvals(self) -> tuple[int, ...]:
        """The numbers of the bands whose names start with "approv" or "accept", or else of all but the worst."""
        labels = self.bands.labels if self.bands else ("", "")
        named = [band for band, label in enumerate(labels) if name_key(label).startswith(APPROVING_WORDS)]
        return tuple(named or (band for band in range(len(labels)) if band != self.worst_decision))

    @property
    def explained_decisions(self) -> tuple[int, ...]:
        """The numbers of the decisions that get reason codes."""
        if self.bands and self.reasons and self.reasons.decisions:
            return tuple(map(self.bands.labels.index, self.reasons.decisions))
        return (self.worst_decision,)

    @property
    def exposure(self) -> str | None:
        """The name of the column that scales each record's loss, if any: its money at stake, or its `conversion`."""
        if self.pricing:
            return self.pricing.conversion_column
        return self.decision.exposure if self.decision and not self.incumbent else None

    @property
    def learnt_label(self) -> str | None:
        """The label's column, or None with an incumbent, where the label is used only in reports."""
        return None if self.incumbent else self.label

    @property
    def sole_training_sample(self) -> str | None:
        """The `random_sample` column with an incumbent, whose certificate needs a uniform sample. Otherwise None."""
        return self.random_sample if self.incumbent else None

    @property
    def has_direction(self) -> bool:
        """Whether it is known if a higher score means more risk or less."""
        return self.higher_is_worse or bool(self.best_band)

    @property
    def bad_class(self) -> int:
        """The class that counts as bad: 1, or 0 if we predict a probability and a higher one is better."""
        return int(self.higher_is_worse or bool(self.incumbent))

    @property
    def disagreement_bound(self) -> float | None:
        """The largest share of the records whose decision may differ from the incumbent's. None with no scorecard."""
        return self.incumbent.total_bound if self.incumbent and not self.has_rating_plan else None

    @property
    def leakage_bound(self) -> float | None:
        """The largest share of the premium that may be mis-rated. None with no rating plan."""
        return self.incumbent.max_leakage if self.incumbent and self.has_rating_plan else None

    @property
    def is_certified(self) -> bool:
        """Whether the model may differ from the incumbent, within a bound that explored records go on testing."""
        return bool(self.bounds or self.leakage_bound)

    @property
    def score_column(self) -> str | None:
        return self.incumbent.score_column if self.incumbent else None

    @property
    def scorecard(self) -> Scorecard | None:
        return self.incumbent.points if self.incumbent else None

    @property
    def categories(self) -> tuple[str, ...]:
        """The names of the columns to read as categories. The type in a points table overrides `categorical`."""
        variables = self.scorecard.variables if self.scorecard else ()
        by_table = {name_key(variable.name): variable.is_category for variable in variables}
        declared = self.declared_columns.items()
        by_table = {name_key(name): by_table[key] for key, name in declared if key in by_table} | by_table
        listed = {*self.categorical, *set(self.price_columns).difference(self.observed, [self.exposure])}
        return tuple(name for name in self.named_columns if by_table.get(name_key(name), name in listed))

    @property
    def id_column(self) -> str:
        return self.id or GENERATED_ID

    @property
    def priced_columns(self) -> tuple[str, ...]:
        return tuple(column for product in self.products for column in product.columns)

    @property
    def free_columns(self) -> tuple[str, ...]:
        """The unpriced columns that every record must carry: `observed`, the exposure, and those that set prices."""
        return tuple(dict.fromkeys(filter(None, [*self.observed, self.exposure, *self.price_columns])))

    @property
    def named_columns(self) -> tuple[str, ...]:
        """Every column to which the config gives a role."""
        inputs = *self.free_columns, *self.priced_columns
        others = *self.audit_only, *self.claim_columns, self.score_column, self.weight, self.random_sample
        return tuple(dict.fromkeys(filter(None, [self.id, self.label, *inputs, *others])))

    @property
    def optional_columns(self) -> tuple[str, ...]:
        """The columns that an incoming record may hold, besides its free columns."""
        statuses = self.marker_columns("status").values()
        return *self.priced_columns, *statuses, *filter(None, [self.score_column])

    @property
    def bounds(self) -> tuple[Bound, ...]:
        """The disagreement limits to certify. A band that is in none of them is never given from an estimated score.

        A single `max_disagreement` omits the bands that get reason codes, as an estimated score may give other reasons.
        """
        if not (self.incumbent and self.bands) or self.has_rating_plan:
            return ()
        limit, labels = self.incumbent.max_disagreement, self.bands.labels
        if isinstance(limit, dict):
            return tuple(
                Bound((band,), limit[label]) for band, label in enumerate(labels) if limit.get(label)
            )
        with_reasons = self.explained_decisions if self.reasons else ()
        bands = tuple(band for band in range(len(labels)) if band not in with_reasons)
        return (Bound(bands, limit),) if limit and bands else ()

    @property
    def estimated_bands(self) -> tuple[int, ...]:
        """The numbers of the bands that a record may get from an estimate of the incumbent's score."""
        return tuple(band for bound in self.bounds for band in bound.bands)

    @property
    def explains_estimates(self) -> bool:
        """Whether a decision that gets reason codes may be made from an estimate of the incumbent's score."""
        return bool(self.reasons) and not set(self.estimated_bands).isdisjoint(self.explained_decisions)

    def with_max_disagreement(self, total: float) -> Spec:
        """Returns the same spec with another total bound. Bounds for each decision keep their proportions."""
        assert self.incumbent
        given, before = self.incumbent.max_disagreement, self.incumbent.total_bound
        if isinstance(given, dict) and before and total:
            scaled = {label: limit * total / before for label, limit in given.items()}
            return replace(self, incumbent=replace(self.incumbent, max_disagreement=scaled))
        return replace(self, incumbent=replace(self.incumbent, max_disagreement=total))

    def fitting_keys(self) -> dict[str, object]:
        """Returns the values of the config keys on which fitting depends, by key. A change forces a full retrain."""
        products = [(values_marked(REFITS, Product, p), p.blank == "not_bought") for p in self.products]
        return {
            "label": (self.label, self.has_counts),
            **values_marked(REFITS, Spec, self),
            "products": products,
        }

    def spending_terms(self) -> tuple[object, ...]:
        """Returns the settings, other than prices, whose change would explain why a new model spends more or less."""
        products = {
            name_keys(each.columns): (values_marked(SPENDS, Product, each), each.required_by_overrides)
            for each in self.products
        }
        goal = self.learnt_label, self.has_counts, self.bounds, self.scorecard
        return goal, set(self.observed), products, values_marked(SPENDS, Spec, self)

    def marker_columns(self, suffix: Literal["status", "as_of"]) -> dict[int, str]:
        """Returns each `<product>_<suffix>` column's name by product number, unless that name has another role."""
        data = name_keys(self.named_columns)
        markers = {index: f"{product.name}_{suffix}" for index, product in enumerate(self.orderable)}
        return {index: name for index, name in markers.items() if name_key(name) not in data}

    def resolve(self, table_columns: Iterable[str]) -> Spec:
        """Returns the spec with `costs: {"*": price}` turned into products, and one spelling of each column name."""
        products = (*self.products, *self._other_products(table_columns))
        if not products:
            raise ConfigError('costs: "*" prices nothing, as every column of the table has another role.')
        inputs = [*self.observed, *(column for product in products for column in product.columns)]
        others = [*self.audit_only, self.label or "", EVERY_COLUMN]
        of_inputs, free = by_name_key(inputs), by_name_key(reversed(self.free_columns))
        of_all = of_inputs | by_name_key(others) | free
        of_reasons = by_name_key(product.name for product in products) | of_inputs

        def spell(key: str, name: str, spellings: dict[str, str]) -> str:
            if name_key(name) not in spellings:
                hint = did_you_mean(name, inputs)
                raise ConfigError(f"{key}: {name!r} is neither observed nor in a product.{hint}")
            return spellings[name_key(name)]

        def respelt(key: str, values: dict[str, Any], spellings: dict[str, str]) -> dict[str, Any]:
            return {spell(key, name, spellings): value for name, value in values.items()}

        def with_spelt_price_column(product: Product) -> Product:
            by = product.price_by
            return replace(product, price_by=replace(by, column=free[name_key(by.column)])) if by else product

        return replace(
            self,
            backups=tuple(map(with_spelt_price_column, self.backups)),
            reasons=self.reasons
            and replace(self.reasons, codes=respelt("reasons.codes", self.reasons.codes, of_reasons)),
            monotone=respelt("monotone", self.monotone, of_inputs),
            products=tuple(map(with_spelt_price_column, products)),
            other_columns_price=None,
            categorical=tuple(spell("categorical", name, of_all) for name in self.categorical),
            exact_text=tuple(spell("exact_text", name, of_all) for name in self.exact_text),
            special_values=respelt("special_values", self.special_values, of_all),
        )

    def _other_products(self, table_columns: Iterable[str]) -> list[Product]:
        """Returns a product for each column that `costs: {"*": price}` prices."""
        if self.other_columns_price is None:
            return []
        named, products = name_keys(self.named_columns), [p.name for p in self.orderable]
        others = [column for column in table_columns if name_key(column) not in named]
        if PLANNED_PRODUCTS in others:  # a history that `collect` wrote
            others = [column for column in others if column not in (*KEPT_COLUMNS, *RUN_COLUMNS)]
        markers = {name_key(f"{owner}_{end}") for owner in others + products for end in ("status", "as_of")}
        priced = [column for column in others if name_key(column) not in markers]
        if clashes := sorted(set(priced) & set(products)):
            raise ConfigError(
                f'costs: "*" prices the column {clashes[0]!r}. Rename the product of that name.'
            )
        return [Product(name, self.other_columns_price, (name,)) for name in priced]

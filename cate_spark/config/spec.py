"""What a model is asked to learn. All money is in millionths."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.names import name_key
from cate_spark.config.scorecard import Scorecard
from cate_spark.errors import ConfigError, did_you_mean

EVERY_COLUMN = "*"
GENERATED_ID = "record_id"
# What `keep_records` adds to a record's inputs.
EXPLORED, EXPLORE_SHARE = "explored", "explore_share"
PLANNED_PRODUCTS, PLANNED_DECISION = "planned_products", "planned_decision"
KEPT_COLUMNS = (EXPLORED, EXPLORE_SHARE, PLANNED_PRODUCTS, PLANNED_DECISION)
RUN_COLUMNS = ("run_id", "run_date", "model_version")  # every table of a run ends with these

_APPROVING_WORDS, _DECLINING_WORDS = ("approv", "accept"), ("declin", "reject", "deny", "denied", "refus")


@dataclass(frozen=True)
class PriceBy:
    """Prices by the value of one column. Any other value pays the product's own price."""

    column: str
    prices: dict[str, int]


@dataclass(frozen=True)
class Product:
    name: str
    price: int
    columns: tuple[str, ...]
    fee: str | None = None
    required_for: tuple[str, ...] = ()  # labels of `bands`
    price_by: PriceBy | None = None
    no_hit_price: int | None = None
    backs_up: str | None = None
    blank: Literal["no_hit", "not_bought"] | None = None  # what it means in history to be wholly empty

    @property
    def prices(self) -> tuple[int, ...]:
        """For each value under `price_by`, and then for all others."""
        return *(self.price_by.prices.values() if self.price_by else ()), self.price


@dataclass(frozen=True)
class Budget:
    per_record: int | None = None
    max_products: int | Literal["auto"] | None = None
    average: int | None = None


@dataclass(frozen=True)
class Decision:
    """What a wrong decision costs, in whole money, or in money per unit of `exposure`."""

    false_negative: float
    false_positive: float
    exposure: str | None = None

    @property
    def cutoff(self) -> float:
        return self.false_positive / (self.false_positive + self.false_negative)


@dataclass(frozen=True)
class Bands:
    """Decisions or rate tiers, by rising score."""

    labels: tuple[str, ...]
    cutoffs: tuple[float, ...]
    best: str | None = None  # the first label or the last

    def of(self, scores: Floats) -> Ints:
        """A score on a cut-off takes the upper band."""
        return np.searchsorted(self.cutoffs, scores, side="right")

    @property
    def best_by_name(self) -> str | None:
        """The best band, if a name such as `approve` or `decline` at one end shows it."""
        first, last = self.labels[0], self.labels[-1]
        for words, names_the_best in ((_DECLINING_WORDS, False), (_APPROVING_WORDS, True)):
            first_is_named, last_is_named = (name_key(label).startswith(words) for label in (first, last))
            if first_is_named != last_is_named:
                return first if first_is_named == names_the_best else last
        return None


@dataclass(frozen=True)
class Incumbent:
    """The user's approved model, which keeps making the decisions."""

    scorecard: str | None = None  # where its points table was read from
    score_column: str | None = None
    max_disagreement: float | dict[str, float] = (
        0.01  # for all decisions together, or by the one that we give
    )
    confidence: float = 0.95
    points: Scorecard | None = field(default=None, compare=False)  # read for training; a night needs no file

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
    top: int = 4
    decisions: tuple[str, ...] = ()  # the config's `for`: labels of `bands`
    codes: dict[str, str] = field(default_factory=dict)  # by column, or by product for its no-hit

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"reason_{rank}" for rank in range(1, self.top + 1))


@dataclass(frozen=True)
class Method:
    """A selector or a classifier, by its registered name."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Spec:
    """Everything that is frozen in a model."""

    label: str | None  # only an incumbent can do without
    observed: tuple[str, ...]
    products: tuple[Product, ...]
    id: str | None = None
    positive: tuple[Any, ...] = ()
    categorical: tuple[str, ...] = ()
    exact_text: tuple[str, ...] = ()
    special_values: dict[str, tuple[float, ...]] = field(default_factory=dict)
    audit_only: tuple[str, ...] = ()
    fees: dict[str, int] = field(default_factory=dict)
    other_columns_price: int | None = None
    budget: Budget = Budget()
    decision: Decision | None = None
    clusters: int | Literal["auto"] = "auto"
    selector: Method = field(default_factory=lambda: Method("cate"))
    classifier: Method = field(default_factory=lambda: Method("boosting"))
    fill: Literal["missing", "zero", "mean"] = "missing"
    rounds: int = 1
    seed: int = 0
    sample_rows: int | None = None
    max_columns: int = 100
    bands: Bands | None = None
    incumbent: Incumbent | None = None
    weight: str | None = None
    random_sample: str | None = None
    reasons: Reasons | None = None
    monotone: dict[str, Literal["up", "down"]] = field(default_factory=dict)
    backups: tuple[Product, ...] = ()  # they have no columns, and so no part in a policy
    label_kind: Literal["classes"] | None = None  # None if the config does not say

    @property
    def orderable(self) -> tuple[Product, ...]:
        """The products, and then their backups. Orders, rules and statuses are numbered in this way."""
        return self.products + self.backups

    @property
    def backup_chains(self) -> dict[int, tuple[int, ...]]:
        """For each product that has any, its backups in the order in which they are tried."""
        backup_of = {each.backs_up: number for number, each in enumerate(self.backups, len(self.products))}

        def after(name: str) -> tuple[int, ...]:
            backup = backup_of.get(name)
            return () if backup is None else (backup, *after(self.orderable[backup].name))

        return {number: after(p.name) for number, p in enumerate(self.products) if p.name in backup_of}

    @property
    def primary_of(self) -> list[int]:
        """For each that is orderable, the product whose columns it fills."""
        primaries = {backup: product for product, chain in self.backup_chains.items() for backup in chain}
        return [primaries.get(number, number) for number in range(len(self.orderable))]

    @property
    def price_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.price_by.column for each in self.orderable if each.price_by))

    @property
    def cutoff(self) -> float:
        return self.decision.cutoff if self.decision else 0.5

    @property
    def best_band(self) -> str | None:
        """The best band, where the config or the bands' names say which it is."""
        return (self.bands.best or self.bands.best_by_name) if self.bands else None

    @property
    def higher_is_worse(self) -> bool:
        """Whether a higher score is a worse one. Unless the bands say otherwise, points are good and risk is bad."""
        if self.bands and self.best_band:
            return self.best_band == self.bands.labels[0]
        return not self.incumbent

    @property
    def worst_decision(self) -> int:
        """A band or, without `bands`, the prediction 1."""
        return (len(self.bands.cutoffs) if self.bands else 1) * self.higher_is_worse

    @property
    def approvals(self) -> tuple[int, ...]:
        """The decisions that count as approval: those named so, or else all but the worst."""
        labels = self.bands.labels if self.bands else ("", "")
        named = [band for band, label in enumerate(labels) if name_key(label).startswith(_APPROVING_WORDS)]
        return tuple(named or (band for band in range(len(labels)) if band != self.worst_decision))

    @property
    def explained_decisions(self) -> tuple[int, ...]:
        """Those that get `reasons`."""
        if self.bands and self.reasons and self.reasons.decisions:
            return tuple(map(self.bands.labels.index, self.reasons.decisions))
        return (self.worst_decision,)

    @property
    def exposure(self) -> str | None:
        return self.decision.exposure if self.decision and not self.incumbent else None

    @property
    def learnt_label(self) -> str | None:
        """The label's column, if the model learns it. Beside an incumbent, the label only informs the reports."""
        return None if self.incumbent else self.label

    @property
    def sole_training_sample(self) -> str | None:
        """The `random_sample` column, if training reads no other rows. A certificate needs a uniform sample."""
        return self.random_sample if self.incumbent else None

    @property
    def has_direction(self) -> bool:
        """Whether it is known if a higher score means more risk or less."""
        return not self.incumbent or bool(self.best_band)

    @property
    def bad_class(self) -> int:
        """The class that a bad rate counts: the positive one, unless our own probability of it is good news."""
        return int(self.higher_is_worse or bool(self.incumbent))

    @property
    def disagreement_bound(self) -> float | None:
        """The largest share of the records that may get a decision other than the incumbent's, if there is one."""
        return self.incumbent.total_bound if self.incumbent else None

    @property
    def score_column(self) -> str | None:
        return self.incumbent.score_column if self.incumbent else None

    @property
    def scorecard(self) -> Scorecard | None:
        return self.incumbent.points if self.incumbent else None

    @property
    def categories(self) -> tuple[str, ...]:
        """The columns that are categories whatever they hold. A points table outranks `categorical`."""
        by_table = (
            {name_key(v.name): v.is_category for v in self.scorecard.variables} if self.scorecard else {}
        )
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
        """What every record must carry, besides its id."""
        return tuple(dict.fromkeys(filter(None, [*self.observed, self.exposure, *self.price_columns])))

    @property
    def named_columns(self) -> tuple[str, ...]:
        names = [
            self.id,
            self.label,
            *self.free_columns,
            *self.priced_columns,
            *self.audit_only,
            self.score_column,
            self.weight,
            self.random_sample,
        ]
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def optional_columns(self) -> tuple[str, ...]:
        """What an incoming record may hold, beside its free columns."""
        return (
            *self.priced_columns,
            *self.marker_columns("status").values(),
            *filter(None, [self.score_column]),
        )

    @property
    def bounds(self) -> tuple[Bound, ...]:
        """What an incumbent's certificate must show. A band that is in no bound is never given by estimate.

        A single number leaves out the bands that get reasons, since an estimate's reasons may not be the table's.
        """
        if not (self.incumbent and self.bands):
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
        """The bands that an estimate of the incumbent's score may give."""
        return tuple(band for bound in self.bounds for band in bound.bands)

    @property
    def explains_estimates(self) -> bool:
        """Whether a decision that gets reasons may rest on an estimate."""
        return bool(self.reasons) and not set(self.estimated_bands).isdisjoint(self.explained_decisions)

    def with_max_disagreement(self, total: float) -> Spec:
        """The same spec with another total bound. Bounds for each decision keep their proportions."""
        assert self.incumbent
        given, before = self.incumbent.max_disagreement, self.incumbent.total_bound
        if isinstance(given, dict) and before and total:
            scaled = {label: limit * total / before for label, limit in given.items()}
            return replace(self, incumbent=replace(self.incumbent, max_disagreement=scaled))
        return replace(self, incumbent=replace(self.incumbent, max_disagreement=total))

    def fitting_keys(self) -> dict[str, object]:
        """Returns the values of the config keys on which fitting depends. If one changes, `replan` trains in full."""
        keys = "label observed categorical exact_text special_values clusters seed sample_rows max_columns"
        keys += " weight random_sample monotone"
        products = [(product.columns, product.blank == "not_bought") for product in self.products]
        others = {"label.positive": self.positive, "products": products, "incumbent": self.incumbent}
        return {key: getattr(self, key) for key in keys.split()} | others

    def spending_terms(self) -> tuple[object, ...]:
        """Returns the settings, other than prices, that give a version a reason to spend more or less."""
        products = {frozenset(map(name_key, each.columns)): each.required_for for each in self.products}
        incumbent = self.incumbent and (self.bounds, self.incumbent.confidence, self.scorecard)
        goal = self.learnt_label, self.positive, self.decision, self.bands and self.bands.cutoffs, incumbent
        return goal, set(self.observed), products, self.budget, self.rounds

    def marker_columns(self, suffix: Literal["status", "as_of"]) -> dict[int, str]:
        """Each product's `<product>_status` or `<product>_as_of` column, unless that name is data."""
        data = set(map(name_key, self.named_columns))
        markers = {index: f"{product.name}_{suffix}" for index, product in enumerate(self.orderable)}
        return {index: name for index, name in markers.items() if name_key(name) not in data}

    def resolve(self, table_columns: Iterable[str]) -> Spec:
        """Turns `costs: {"*": price}` into products, and spells each input's name one way throughout."""
        products = (*self.products, *self._other_products(table_columns))
        if not products:
            raise ConfigError('costs: "*" prices nothing, as every column of the table has another role.')
        inputs = [*self.observed, *(column for product in products for column in product.columns)]
        others = [*self.audit_only, self.label or "", EVERY_COLUMN]
        of_inputs = {name_key(name): name for name in inputs}
        of_all = of_inputs | {name_key(name): name for name in others}

        def spell(key: str, name: str, spellings: dict[str, str] = of_all) -> str:
            if name_key(name) not in spellings:
                hint = did_you_mean(name, inputs)
                raise ConfigError(f"{key}: {name!r} is neither observed nor in a product.{hint}")
            return spellings[name_key(name)]

        def respelt(key: str, values: dict[str, Any], spellings: dict[str, str]) -> dict[str, Any]:
            return {spell(key, name, spellings): value for name, value in values.items()}

        free = {name_key(name): name for name in reversed(self.free_columns)}

        def with_spelt_price_column(product: Product) -> Product:
            by = product.price_by
            return replace(product, price_by=replace(by, column=free[name_key(by.column)])) if by else product

        of_all |= free
        of_reasons = {name_key(product.name): product.name for product in products} | of_inputs
        return replace(
            self,
            backups=tuple(map(with_spelt_price_column, self.backups)),
            reasons=self.reasons
            and replace(self.reasons, codes=respelt("reasons.codes", self.reasons.codes, of_reasons)),
            monotone=respelt("monotone", self.monotone, of_inputs),
            products=tuple(map(with_spelt_price_column, products)),
            other_columns_price=None,
            categorical=tuple(spell("categorical", name) for name in self.categorical),
            exact_text=tuple(spell("exact_text", name) for name in self.exact_text),
            special_values={spell("special_values", n): codes for n, codes in self.special_values.items()},
        )

    def _other_products(self, table_columns: Iterable[str]) -> list[Product]:
        if self.other_columns_price is None:
            return []
        named, products = set(map(name_key, self.named_columns)), [p.name for p in self.orderable]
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

"""The Config class, which turns a config file into settings, and the comparison of a config with a stored model.

A Spec holds the training settings, and Operations those of a nightly run. Controls are the operations that a model
version stores and passes on: purchase rules, the nightly spending cap and `orders`. A partial config has neither
`label` nor `incumbent` (the user's own model, often a points table), and takes what it omits from a stored model. A
spec is resolved once its wildcard price, `costs: {"*": ...}`, has been expanded into products (sets of paid columns).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from cate_spark.config.keys import DECIDES, WARNS, values_marked
from cate_spark.config.mapping import to_mapping
from cate_spark.config.money import format_money
from cate_spark.config.names import name_key, name_keys
from cate_spark.config.operations import Operations
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.sections import Product
from cate_spark.config.spec import Spec
from cate_spark.config_file import controls
from cate_spark.config_file.layers import apply_override, over_stored, read_document, with_stored_costs
from cate_spark.config_file.schema import TARGET_KEYS, OperationSettings, Paths, validate
from cate_spark.config_file.translate import check_direction, to_operations, to_spec
from cate_spark.data.cells import level_key
from cate_spark.errors import CateError, ConfigError
from cate_spark.model.model import Model
from cate_spark.policy.rules import numbered_rules
from cate_spark.readers.points_table import POINTS_TABLE, RATING_PLAN, read_points_table
from cate_spark.registry.store import Deployment, ModelStore
from cate_spark.storage.locations import list_files

# A message about the keys that differ from a stored model lists these first.
_FIRST_KEYS = """id label observed categorical exact_text special_values products budget.per_record budget.max_products
    budget.average rounds decision bands incumbent incumbent.max_disagreement incumbent.confidence reasons"""


def load_config(path: str | None, overrides: Sequence[str] = ()) -> Config:
    return Config(read_document(path) if path else {}, tuple(overrides))


@dataclass(frozen=True)
class Config:
    """A config is one YAML file, given as `--config FILE`, with any `--set` laid over it.

    It needs only `label` or `incumbent`, the `observed` columns, and something to buy. `init` drafts one.

    - The file is YAML 1.2, so `no` is text and `007` keeps its zeros. It is in UTF-8, or in UTF-16 with a byte-order
      mark, and may have 1 MiB and 200,000 values.
    - Column names match whatever their letter case. A column has one role, and those that are not named are ignored.
    - Money is a plain number in any one currency, such as `1200.50`. It has up to six decimals, and is below
      100,000,000,000.
    - A key that is set to `null` takes its default. An unknown or repeated key exits 2.

    `--set dotted.key=VALUE` changes one key for one command, and its value is YAML. `budget.per_record=3` leaves the
    rest of `budget`, `selector=waterfall` replaces the selector and its options, `observed=[a, b]` replaces the list,
    and `products.bureau=null` removes the product.

    A config with neither `label` nor `incumbent` is partial, and so is no config at all. For `score`, `replan`,
    `collect` and `monitor`, what it leaves out comes from the model, key by key. So `replan --set
    products.bureau.price=2.40` changes that one price.
    """

    document: Mapping[str, Any]
    overrides: tuple[str, ...] = ()

    @property
    def is_partial(self) -> bool:
        return not any(key in self.document for key in TARGET_KEYS)

    def overridden(self, *overrides: str) -> Config:
        """Returns a copy with these `dotted.key=VALUE` overrides added after its own."""
        return Config(self.document, (*self.overrides, *overrides))

    def spec(self, stored: Spec | None = None) -> Spec:
        """Returns the spec without reading its points table. A partial config takes what it omits from `stored`."""
        if stored and self.is_partial:
            laid_over = self._apply_overrides_to(over_stored(to_mapping(stored), self.document))
            return to_spec(with_stored_costs(laid_over))
        return to_spec(self._apply_overrides_to(self.document))

    def spec_with_points(self, stored: Spec | None = None) -> Spec:
        """Returns the spec with its points table. A partial config with the same table path takes it from `stored`."""
        spec = self.spec(stored)
        now, before = spec.incumbent, stored and stored.incumbent
        if (
            now
            and before
            and self.is_partial
            and (now.scorecard, now.rating_plan) == (before.scorecard, before.rating_plan)
        ):
            return replace(spec, incumbent=replace(now, points=before.points))
        text = self.operations.text
        if not (now and now.table_file):
            return spec
        kind = RATING_PLAN if now.rating_plan else POINTS_TABLE
        points = read_points_table(now.table_file, text, spec.special_values, kind)
        return replace(spec, incumbent=replace(now, points=points))

    def training_spec(self, stored: Spec | None = None) -> Spec:
        """Returns `spec_with_points`. Raises ConfigError if `bands.best` (the best score band) is needed but unset."""
        check_direction(self.spec(stored))
        return self.spec_with_points(stored)

    @property
    def operations(self) -> Operations:
        """The config's own run settings, with nothing inherited from a stored model."""
        return to_operations(self._operation_settings(controls.merged(self._layers)))

    def operations_for(
        self, spec: Spec, earlier: Mapping[str, Any] | None = None, others: Sequence[Spec] = ()
    ) -> Operations:
        """Returns the run settings for a model of this resolved spec, with controls inherited from an `earlier` config.

        The returned rules use the product names of `spec`. The config may also use the names in the `others` specs.
        """
        own = self.operations  # which also validates the layers
        if spec.id and not own.orders.ledger:
            raise ConfigError(
                "orders.ledger: false is for a model with no `id`. With one, the ledger is always kept, so that "
                "nothing is paid for twice. Leave the key out."
            )
        sections = controls.inherited_by(spec, earlier, self._layers, others)
        operations = to_operations(self._operation_settings(sections))
        numbered_rules(operations.rules, spec)  # raises if a rule is not allowed on a backup product
        controls.check_overrides(spec, operations.overrides)
        return replace(operations, orders=replace(operations.orders, ledger=True)) if spec.id else operations

    def operations_after(self, live: Model | None, spec: Spec) -> Operations:
        """Returns the run settings for a new model of this resolved spec, with the production model's controls."""
        return self.operations_for(spec, to_mapping(live.spec, live.controls) if live else None)

    def deploy(
        self, store: ModelStore, name: str | None = None, night_before: Mapping[str, Any] | None = None
    ) -> Deployment:
        """Returns the named or production model version with its run settings. Raises ConfigError on a conflict.

        `night_before` is the config, in full, of the latest run into the same output folder.
        """
        version = store.open(name)
        model = version.model()
        spec, configured = model.spec, self._spec_to_compare(model.spec)
        replaced = list(_rolled_back_from(store))
        found = differences(configured, spec)
        found.require_agreement(version.name, is_chosen=bool(name) or any(map(self._decides_like, replaced)))

        others = [configured.resolve(spec.priced_columns), spec, *replaced]
        operations = self.operations_for(spec, to_mapping(spec, model.controls), others)
        if night_before:
            controls.require_controls(operations, self.operations_for(spec, night_before, others))
        warnings = list(controls.audit_warnings(operations, [*spec.audit_only, *configured.audit_only]))
        if keys := ", ".join([*found.decisions, *found.training]):
            warnings.insert(0, f"The config differs from the model in {keys}. The model's own values apply.")
        return Deployment(version, model, operations, tuple(warnings))

    @property
    def paths(self) -> Paths:
        """The locations of the history, the model, the output and so on, as the `paths` section gives them."""
        return self._operation_settings(controls.merged(self._layers)).paths

    def _spec_to_compare(self, stored: Spec) -> Spec:
        """Returns the spec, with its points table if that file exists. A run needs only the model's copy."""
        spec = self.spec(stored)
        is_inherited = self.is_partial and spec.incumbent == stored.incumbent
        if is_inherited or not (spec.incumbent and spec.incumbent.table_file):
            return spec
        try:
            list_files(spec.incumbent.table_file)
        except CateError:
            return spec
        return self.spec_with_points(stored)

    def _decides_like(self, stored: Spec) -> bool:
        """Returns whether this config would decide and order as the stored spec does, prices aside."""
        try:
            return not differences(self._spec_to_compare(stored), stored).decisions
        except ConfigError:
            return False

    @property
    def _layers(self) -> list[Mapping[str, Any]]:
        """The file's keys, and then those of each override that sets a control."""
        changes = (each for each in self.overrides if each.strip().startswith(controls.SECTIONS))
        return [self.document, *(apply_override({}, each) for each in changes)]

    def _operation_settings(self, sections: Mapping[str, Any]) -> Any:
        """Returns the validated OperationSettings of the config, with these control sections in place of its own."""
        return validate(OperationSettings, {**self._apply_overrides_to(self.document), **sections})

    def _apply_overrides_to(self, mapping: Mapping[str, Any]) -> Mapping[str, Any]:
        return reduce(apply_override, self.overrides, mapping)


def _rolled_back_from(store: ModelStore) -> Iterator[Spec]:
    """Yields the spec of each version that was live until a rollback."""
    for name in store.rolled_back():
        with suppress(CateError):  # it has been deleted, or is damaged
            yield store.open(name).model().spec


@dataclass(frozen=True)
class Differences:
    """The ways in which a config differs from a stored model version."""

    prices: list[str]  # a sentence for each
    decisions: list[str]  # the config keys that would make a model decide or order in another way
    training: list[str]  # the config keys that bear only on training and reports

    def require_agreement(self, version: str, is_chosen: bool) -> None:
        """Raises ConfigError if prices differ, or decision settings differ for a version the user did not choose."""
        faults = self.prices[:10]
        if self.decisions and not is_chosen:
            faults.append(
                f"The config differs from version {version} in {', '.join(self.decisions)}, so the version would not "
                "decide or order as the config says."
            )
        if faults:
            advice = "Run `replan` or `train` with this config, or change the config back."
            raise ConfigError("\n".join([*faults, advice]))


def differences(configured: Spec, stored: Spec) -> Differences:
    """Returns how the specs differ. A points table or `bands.best` that the config omits is not a difference."""
    configured = configured.resolve(stored.priced_columns)
    ours, theirs = _decision_terms(configured), _decision_terms(stored, is_stored=True)
    our_training, their_training = (values_marked(WARNS, Spec, spec) for spec in (configured, stored))
    return Differences(
        prices=list(_price_conflicts(configured, stored)),
        decisions=[key for key, value in ours.items() if value != theirs.get(key)],
        training=[key for key, value in our_training.items() if value != their_training[key]],
    )


def _decision_terms(spec: Spec, is_stored: bool = False) -> dict[str, object]:
    """Returns all that bears on decisions and orders, other than prices, by config key.

    Those are the Spec's keys that are annotated DECIDES, and some that need normalising before they are compared.
    """
    incumbent, reasons = spec.incumbent, spec.reasons
    terms: dict[str, object] = {
        **dict.fromkeys(_FIRST_KEYS.split()),
        **{key: _comparable(value) for key, value in values_marked(DECIDES, Spec, spec).items()},
        "label": spec.learnt_label and (name_key(spec.learnt_label), set(map(level_key, spec.positive))),
        "label.kind": spec.has_counts,
        "special_values": {name_key(name): set(own) for name, own in spec.special_values.items() if own},
        "products": {
            each.name: (_source(each), set(each.required_for), values_marked(DECIDES, Product, each))
            for each in spec.orderable
        },
        "decision": None if incumbent else spec.decision,
        "bands": spec.bands and replace(spec.bands, best=None),
        "incumbent": incumbent
        and (bool(incumbent.scorecard), spec.has_rating_plan, _comparable(incumbent.score_column)),
        "reasons": reasons and (reasons.top, set(spec.explained_decisions), reasons.codes),
    }
    if spec.scorecard:
        terms[f"the {spec.scorecard.noun}"] = _comparable_points(spec.scorecard)
    if spec.bands and (spec.best_band or is_stored):
        terms["bands.best"] = spec.higher_is_worse
    return terms


def _comparable(value: Any) -> object:
    """Returns the value normalised for comparison, so that names ignore letter case and lists of names ignore order."""
    if isinstance(value, tuple) and all(isinstance(each, str) for each in value):
        return name_keys(value)
    return name_key(value) if isinstance(value, str) else value


def _source(product: Product) -> tuple[frozenset[str], str | None]:
    """Returns the product's columns and the product that it backs up, which identify it even after a rename."""
    return name_keys(product.columns), product.backs_up


def _comparable_points(table: Scorecard) -> object:
    return table.base_points, {name_key(variable.name): set(variable.bins) for variable in table.variables}


def _price_conflicts(configured: Spec, stored: Spec) -> Iterator[str]:
    """Yields a sentence for each price or fee that differs, such as "The fee of 'bureau' is ... in the config, ..."."""
    by_name = {product.name: product for product in stored.orderable}
    by_source = {_source(product): product for product in stored.orderable}
    for product in configured.orderable:
        if not (before := by_source.get(_source(product)) or by_name.get(product.name)):
            continue
        if product.price != before.price:
            yield _conflict_sentence(f"The price of {product.name!r}", product.price, before.price)
        for key in ("price_by", "no_hit_price"):
            if getattr(product, key) != getattr(before, key):
                yield f"products.{product.name}.{key} is not the same in the config as in the model."
        fee, fee_before = configured.fees.get(product.fee or "", 0), stored.fees.get(before.fee or "", 0)
        if fee != fee_before:
            yield _conflict_sentence(f"The fee of {product.name!r}", fee, fee_before)


def _conflict_sentence(what: str, configured: int, stored: int) -> str:
    return f"{what} is {format_money(configured)} in the config, but {format_money(stored)} in the model."

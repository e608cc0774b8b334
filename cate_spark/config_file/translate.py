"""Turns a config into a Spec (training settings) and Operations (run settings), with the checks that span keys.

`schema.build` fills the ordinary fields, and this file handles keys that a config writes in another shape. A product is
a set of paid columns, and a backup is a second vendor for one. Bands are the decisions into which a score is cut, and
the incumbent is the user's existing model. Every check raises ConfigError.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pydantic

from cate_spark.config.money import format_money
from cate_spark.config.names import by_name_key, name_key, name_keys
from cate_spark.config.operations import Operations, TextFormat
from cate_spark.config.sections import MAX_PRODUCTS, Bands, Budget, Incumbent, Method, Product
from cate_spark.config.spec import EVERY_COLUMN, Spec
from cate_spark.config_file.schema import SpecSettings, build, explain, unknown_key, validate
from cate_spark.data.cells import level_key
from cate_spark.data.prices import Prices
from cate_spark.errors import ConfigError, did_you_mean, listing
from cate_spark.learners import CLASSIFIERS, SYNONYMS, learner_named
from cate_spark.model.columns import reserved_names
from cate_spark.model.target import target_for
from cate_spark.selection import SELECTORS, selector_named


def to_spec(mapping: Mapping[str, Any]) -> Spec:
    """Returns the Spec that a config describes, or raises ConfigError."""
    settings = validate(SpecSettings, mapping)
    bands, costs = settings.bands and _checked_bands(settings.bands), dict(settings.costs or {})
    other_columns_price = costs.pop(EVERY_COLUMN, None)
    products = [_to_checked_product(name, given, bands) for name, given in (settings.products or {}).items()]
    products += [Product(column, price, (column,)) for column, price in costs.items()]
    if not products and other_columns_price is None:
        raise ConfigError("There is nothing to buy. Add `products`, or `costs: {column: price}`.")
    decision, reasons = settings.decision, settings.reasons
    if settings.exposure and not decision:
        raise ConfigError(
            "exposure needs `decision`, whose costs are then per unit of that column. "
            "If it is how long a policy was on risk, name it in `label.time_on_risk`."
        )
    default_selector = "waterfall" if settings.incumbent else "cate"
    spec = build(
        Spec,
        settings,
        bands=bands,
        incumbent=settings.incumbent and _with_bound_for_each_band(settings.incumbent, bands),
        products=tuple(product for product in products if not product.backs_up),
        backups=_backups_among(products),
        other_columns_price=other_columns_price,
        budget=build(Budget, settings.budget),
        decision=replace(decision, exposure=settings.exposure) if settings.exposure else decision,
        selector=_method("selector", settings.selector, default_selector, SELECTORS, selector_named),
        classifier=_method("classifier", settings.classifier, "boosting", CLASSIFIERS, learner_named),
        reasons=reasons and replace(reasons, decisions=_band_labels("reasons.for", reasons.decisions, bands)),
    )
    spec = _with_declared_columns(spec)
    _check_product_count_names_and_fees(spec)
    _check_each_column_has_one_role(spec)
    _check_backups_and_price_by(spec)
    _check_keys_of_insurers(spec)
    target_for(spec).check_spec()
    _check_budget_covers_required_products(spec)
    return spec if other_columns_price is not None else spec.resolve(())


def to_operations(settings: Any) -> Operations:
    """Returns the Operations that validated OperationSettings describe."""
    publish = {table: name.removeprefix("table:").strip() for table, name in settings.publish or () if name}
    if len({name.lower() for name in publish.values()}) < len(publish):
        raise ConfigError("publish: two of the run's tables go to one catalog table. Give each its own.")
    return build(Operations, settings, text=build(TextFormat, settings), publish=publish)


def check_direction(spec: Spec) -> None:
    """Raises ConfigError if reason codes or reports need to know whether a high score is good, and that is unknown."""
    if not spec.bands or spec.has_direction:
        return
    for key in ("reasons", "audit_only", "label"):
        if getattr(spec, key):
            first, last = spec.bands.labels[0], spec.bands.labels[-1]
            raise ConfigError(
                f"bands.best: is needed with `{key}`, because the names of the bands do not show whether a high score "
                f"is good. Add `best: {first}` or `best: {last}` under `bands`."
            )


def _checked_bands(bands: Bands) -> Bands:
    """Returns the bands with `best` spelt as its label is, or raises ConfigError if they are inconsistent."""
    labels, cutoffs = bands.labels, bands.cutoffs
    if len(name_keys(labels)) < len(labels):
        raise ConfigError(f"bands.labels: each must differ from the others (they are {listing(labels, 20)}).")
    if len(cutoffs) != len(labels) - 1:
        raise ConfigError(
            f"bands: there is one cut-off between each two labels, so {len(labels)} labels need {len(labels) - 1} "
            f"(there are {len(cutoffs)})."
        )
    if any(lower >= upper for lower, upper in pairwise(cutoffs)):
        raise ConfigError(
            f"bands.cutoffs: must rise (they are {listing(cutoffs, 20)}). List the labels from the lowest score up."
        )
    if not bands.best:
        return bands
    [best], first, last = _band_labels("bands.best", [bands.best], bands), labels[0], labels[-1]
    if best not in (first, last):
        raise ConfigError(f"bands.best: must be the first label or the last, {first!r} or {last!r}.")
    if bands.best_by_name not in (None, best):
        raise ConfigError(
            f"bands.best: is {best!r}, but the names of the bands say that {bands.best_by_name!r} is the best. "
            "Correct one or the other."
        )
    return replace(bands, best=best)


def _with_bound_for_each_band(incumbent: Incumbent, bands: Bands | None) -> Incumbent:
    """Returns the incumbent's settings. If `max_disagreement` is given per band, each omitted band gets the limit 0."""
    if not (bands and isinstance(by_band := incumbent.max_disagreement, dict)):
        return incumbent
    labels = _band_labels("incumbent.max_disagreement", list(by_band), bands)
    given = dict(zip(labels, by_band.values(), strict=True))
    return replace(incumbent, max_disagreement=dict.fromkeys(bands.labels, 0.0) | given)


def _with_declared_columns(spec: Spec) -> Spec:
    """Returns the spec with every column that `if_not_ordered` reads among the observed ones."""
    unlisted = by_name_key(name for name in spec.declared_columns.values() if name not in spec.observed)
    for key in name_keys(spec.priced_columns).intersection(unlisted):
        raise ConfigError(
            f"incumbent.if_not_ordered: {unlisted[key]!r} is in a product, so it cannot stand in for a report that "
            "is not ordered. Under `declared`, name the free column in which the applicant states the value."
        )
    return replace(spec, observed=(*spec.observed, *unlisted.values()))


def _band_labels(key: str, names: Sequence[str], bands: Bands | None) -> tuple[str, ...]:
    """Returns the names as `bands.labels` spells them, or raises ConfigError for one that is not there."""
    labels = by_name_key(bands.labels if bands else ())
    for name in names:
        if name_key(name) not in labels:
            hint = did_you_mean(name, bands.labels) if bands else " Add `bands`, which names the decisions."
            raise ConfigError(f"{key}: {name!r} is not one of bands.labels.{hint}")
    return tuple(labels[name_key(name)] for name in names)


def _to_checked_product(name: str, given: Any, bands: Bands | None) -> Product:
    key = f"products.{name}"
    for own in ("columns", "required_for"):
        if given.backs_up and getattr(given, own):
            raise ConfigError(f"{key}.{own}: a backup takes that from {given.backs_up!r}. Leave it out.")
    if not (given.backs_up or given.columns):
        raise ConfigError(
            f"{key}.columns: must name a column or more. A product that is new, or misspelt, needs both price and "
            "columns, unless it `backs_up` another."
        )
    required_for = _band_labels(f"{key}.required_for", given.required_for or (), bands)
    product = build(Product, given, name=name, columns=given.columns or (), required_for=required_for)
    if (given.no_hit_price or 0) > (most := max(product.prices)):
        raise ConfigError(
            f"{key}.no_hit_price: must be at most the price, {format_money(most)}, which is what an order books."
        )
    return product


def _backups_among(products: Sequence[Product]) -> tuple[Product, ...]:
    """Returns the backup products, each with `backs_up` spelt exactly as the name of the product that it backs up."""
    names, backups = by_name_key(product.name for product in products), dict[str, Product]()
    for product in products:
        if not product.backs_up:
            continue
        key = f"products.{product.name}.backs_up"
        if not (other := names.get(name_key(product.backs_up))):
            hint = did_you_mean(product.backs_up, names.values())
            raise ConfigError(f"{key}: there is no product {product.backs_up!r}.{hint}")
        if other in backups:
            first = backups[other].name
            raise ConfigError(
                f"{key}: {first!r} backs up {other!r} already. To come third, back up {first!r}."
            )
        backups[other] = replace(product, backs_up=other)
    return tuple(backups.values())


def _method(
    key: str, settings: Any, default: str, names: Collection[str], module: Callable[[str], Any]
) -> Method:
    """Returns the selector or classifier that a key names, with its options checked against that module's `Options`."""
    options = {option: value for option, value in (settings or {}).items() if value is not None}
    name = str(options.pop("name", default)).lower()
    name = SYNONYMS.get(name, name) if key == "classifier" else name
    if name not in names:
        raise ConfigError(
            f"{key}: must be one of {listing(names)} (it is {name!r}).{did_you_mean(name, names)}"
        )
    if not options:
        return Method(name)
    schema = module(name).Options
    known = [field.name for field in dataclasses.fields(schema)]
    if unknown := [unknown_key((key, option), known) for option in options if option not in known]:
        raise ConfigError("\n".join(unknown))
    try:
        validated = pydantic.TypeAdapter(schema).validate_python(options)
    except pydantic.ValidationError as error:
        raise ConfigError("\n".join(explain(fault, schema, (key,)) for fault in error.errors())) from None
    return Method(name, {option: getattr(validated, option) for option in options})


def _check_product_count_names_and_fees(spec: Spec) -> None:
    if len(spec.products) > MAX_PRODUCTS:
        raise ConfigError(
            f"There are {len(spec.products):,} products and costs, and the limit is {MAX_PRODUCTS:,}."
        )
    _refuse_repeats((product.name, "a product") for product in spec.orderable)
    for product in spec.orderable:
        if product.fee and product.fee not in spec.fees:
            raise ConfigError(
                f"products.{product.name}.fee: {product.fee!r} is not under `fees`."
                + did_you_mean(product.fee, spec.fees)
            )


def _check_each_column_has_one_role(spec: Spec) -> None:
    single = {
        "the label": spec.label,
        "the time on risk": spec.time_on_risk,
        "the amount": spec.amount,
        "the incumbent's score": spec.score_column,
        "the weight": spec.weight,
        "the random_sample": spec.random_sample,
    }
    roles = [(name, role) for role, name in single.items() if name]
    roles += [(name, "audit_only") for name in spec.audit_only]
    roles += [(name, f"in the product {p.name!r}") for p in spec.products for name in p.columns]
    roles += [(spec.id, "the id")] if spec.id else []
    _refuse_repeats([*roles, *((name, "observed") for name in spec.observed)])
    if spec.exposure:
        _refuse_repeats([*roles, (spec.exposure, "the conversion" if spec.pricing else "the exposure")])
    for column in spec.price_columns:
        _refuse_repeats([*roles, (column, "a price_by column")])
    if name_key(spec.id or "") in reserved_names(spec):
        raise ConfigError(f"id: {spec.id!r} is also the name of an output column. Rename it in your tables.")


def _check_keys_of_insurers(spec: Spec) -> None:
    advice = "is for a count of claims. Add `kind: count` under `label`, or leave it out."
    for name in ("time_on_risk", "amount", "amount_cap"):
        if getattr(spec, name) and not spec.has_counts:
            raise ConfigError(f"label.{name}: {advice}")
    if spec.pricing and not target_for(spec).takes_pricing:
        raise ConfigError(f"pricing: {advice} It also serves `incumbent.rating_plan`.")
    if spec.incumbent and not spec.has_rating_plan:
        for name in ("base_rate", "min_premium", "if_not_ordered", "max_leakage"):
            if getattr(spec.incumbent, name) != getattr(Incumbent(), name):
                raise ConfigError(f"incumbent.{name}: needs `rating_plan`, the file of your relativities.")


def _check_backups_and_price_by(spec: Spec) -> None:
    statuses = spec.marker_columns("status")
    for number, (product, primary) in enumerate(zip(spec.orderable, spec.primary_of, strict=True)):
        if primary >= len(spec.products):
            raise ConfigError(f"products.{product.name}.backs_up: must lead to a product that has columns.")
        if product.backs_up and not {number, primary} <= statuses.keys():
            raise ConfigError(
                f"products.{product.name}.backs_up: both products need a status column, and the name of one is "
                "taken by an input. Rename that product."
            )
        if by := product.price_by:
            seen: dict[str, str] = {}
            for value in by.prices:
                if (first := seen.setdefault(level_key(value, by.column in spec.exact_text), value)) != value:
                    raise ConfigError(
                        f"products.{product.name}.price_by.prices: {first!r} and {value!r} are one value. Keep one, "
                        f"or list {by.column!r} under exact_text."
                    )


def _check_budget_covers_required_products(spec: Spec) -> None:
    prices = Prices.of(spec)
    if prices.reserved and not prices.allows(()):
        names = listing(spec.products[product].name for product in sorted(prices.reserved))
        raise ConfigError(
            f"budget: the per-record limits leave no room for the products that have required_for ({names}, "
            f"for {format_money(prices.cost(prices.reserved))}). Raise budget.per_record or budget.max_products."
        )


def _refuse_repeats(roles: Iterable[tuple[str, str]]) -> None:
    """Raises ConfigError if a name comes twice among these pairs of a name and its role."""
    seen: dict[str, str] = {}
    for name, role in roles:
        if earlier := seen.get(name_key(name)):
            both = f"{role} twice" if earlier == role else f"both {earlier} and {role}"
            raise ConfigError(f"{name!r} is {both}. Give each name one role.")
        seen[name_key(name)] = role

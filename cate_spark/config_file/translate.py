"""Validated settings to a Spec and Operations, with the checks that span several keys.

The products of a config, their prices and their backups, with the checks that span several of them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pydantic

from cate_spark.config.money import format_money
from cate_spark.config.names import name_key
from cate_spark.config.operations import Explore, Gates, Operations, Orders, Rule, TextFormat
from cate_spark.config.spec import EVERY_COLUMN, Bands, Budget, Decision, Method, PriceBy, Product, Spec
from cate_spark.config_file.decisions import band_labels, check_decisions, to_bands, to_incumbent, to_reasons
from cate_spark.config_file.schema import (
    MAX_PRODUCTS,
    OperationSettings,
    ProductSettings,
    SpecSettings,
    explain,
    unknown_key,
)
from cate_spark.data.cells import level_key
from cate_spark.errors import ConfigError, did_you_mean, listing
from cate_spark.learners import CLASSIFIERS, learner_named
from cate_spark.model.results import reserved_names
from cate_spark.selection import SELECTORS, selector_named


def to_product(name: str, given: ProductSettings, bands: Bands | None) -> Product:
    key = f"products.{name}"
    if given.backs_up and (own := "columns" if given.columns else "required_for" * bool(given.required_for)):
        raise ConfigError(f"{key}.{own}: a backup takes that from {given.backs_up!r}. Leave it out.")
    if not (given.backs_up or given.columns):
        raise ConfigError(
            f"{key}.columns: must name a column or more. A product that is new, or misspelt, needs both price and "
            "columns, unless it `backs_up` another."
        )
    product = Product(
        name,
        given.price,
        tuple(given.columns),
        given.fee,
        band_labels(f"{key}.required_for", given.required_for, bands),
        PriceBy(given.price_by.column, given.price_by.prices) if given.price_by else None,
        given.no_hit_price,
        given.backs_up,
        given.blank,
    )
    if (given.no_hit_price or 0) > (most := max(product.prices)):
        raise ConfigError(
            f"{key}.no_hit_price: must be at most the price, {format_money(most)}, which is what an order books."
        )
    return product


def backups_among(products: Sequence[Product]) -> tuple[Product, ...]:
    """Each with the name of what it backs up as that is spelt."""
    names, backups = {name_key(product.name): product.name for product in products}, dict[str, Product]()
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


def check_vendor_terms(spec: Spec) -> None:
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


def to_spec(settings: SpecSettings) -> Spec:
    bands, costs = to_bands(settings), dict(settings.costs)
    other_columns_price = costs.pop(EVERY_COLUMN, None)
    products = [to_product(name, given, bands) for name, given in settings.products.items()]
    products += [Product(column, price, (column,)) for column, price in costs.items()]
    if not products and other_columns_price is None:
        raise ConfigError("There is nothing to buy. Add `products`, or `costs: {column: price}`.")
    if settings.exposure and not settings.decision:
        raise ConfigError("exposure needs `decision`, whose costs are then per unit of that column.")
    exposure: dict[str, Any] = {"exposure": settings.exposure} if settings.exposure else {}

    spec = Spec(
        label=settings.label.column if settings.label else None,
        positive=tuple(settings.label.positive) if settings.label else (),
        label_kind=settings.label.kind if settings.label else None,
        bands=bands,
        incumbent=to_incumbent(settings, bands),
        observed=tuple(settings.observed),
        products=tuple(product for product in products if not product.backs_up),
        backups=backups_among(products),
        categorical=tuple(settings.categorical),
        exact_text=tuple(settings.exact_text),
        special_values={name: tuple(codes) for name, codes in settings.special_values.items()},
        audit_only=tuple(settings.audit_only),
        other_columns_price=other_columns_price,
        budget=Budget(**settings.budget.given("per_record", "max_products", "average")),
        decision=Decision(**settings.decision.given() | exposure) if settings.decision else None,
        selector=_method(
            "selector",
            settings.selector,
            "waterfall" if settings.incumbent else "cate",
            SELECTORS,
            selector_named,
        ),
        classifier=_method("classifier", settings.classifier, "boosting", CLASSIFIERS, learner_named),
        **settings.given("id", "fees", "clusters", "fill", "rounds", "seed", "sample_rows", "max_columns"),
        weight=settings.weight,
        random_sample=settings.random_sample,
        reasons=to_reasons(settings, bands),
        monotone=settings.monotone,
    )
    _check_products(spec)
    _check_roles(spec)
    check_vendor_terms(spec)
    check_decisions(spec)
    return spec if other_columns_price is not None else spec.resolve(())


def to_operations(settings: OperationSettings) -> Operations:
    return Operations(
        text=TextFormat(**settings.given("encoding", "decimal", "date_format", "escape")),
        nightly_cap=settings.budget.nightly,
        orders=Orders(**settings.orders.given()),
        rules={product: Rule(**rule.given()) for product, rule in settings.rules.items()},
        gates=Gates(**settings.gates.given()),
        explore=Explore(settings.explore.share) if settings.explore else None,
        keep_records=settings.keep_records,
        publish=_publish(settings),
    )


def _method(
    key: str, settings: dict[str, Any], default: str, names: Collection[str], module: Callable[[str], Any]
) -> Method:
    options = {option: value for option, value in settings.items() if value is not None}
    name = str(options.pop("name", default)).lower()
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


def _publish(settings: OperationSettings) -> dict[str, str]:
    named = {table: name.removeprefix("table:").strip() for table, name in settings.publish if name}
    if len({name.lower() for name in named.values()}) < len(named):
        raise ConfigError("publish: two of the run's tables go to one catalog table. Give each its own.")
    return named


def _check_products(spec: Spec) -> None:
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


def _check_roles(spec: Spec) -> None:
    single = {
        "the label": spec.label,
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
        _refuse_repeats([*roles, (spec.exposure, "the exposure")])
    for column in spec.price_columns:
        _refuse_repeats([*roles, (column, "a price_by column")])
    if name_key(spec.id or "") in reserved_names(spec):
        raise ConfigError(f"id: {spec.id!r} is also the name of an output column. Rename it in your tables.")


def _refuse_repeats(roles: Iterable[tuple[str, str]]) -> None:
    seen: dict[str, str] = {}
    for name, role in roles:
        if earlier := seen.get(name_key(name)):
            both = f"{role} twice" if earlier == role else f"both {earlier} and {role}"
            raise ConfigError(f"{name!r} is {both}. Give each name one role.")
        seen[name_key(name)] = role

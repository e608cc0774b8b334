"""The products of a config, their prices and their backups, with the checks that span several of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cate_spark.config.decisions import band_labels
from cate_spark.config.schema import ProductSettings
from cate_spark.errors import ConfigError, did_you_mean
from cate_spark.features.cells import level_key
from cate_spark.spec import Bands, PriceBy, Product, Spec
from cate_spark.spec.money import format_money
from cate_spark.spec.names import name_key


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

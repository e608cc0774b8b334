"""Refuses a history that does not say whether its empty products returned no data or were not bought."""

from __future__ import annotations

import json

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.errors import DataError
from cate_spark.features.blanks import ambiguous_blanks
from cate_spark.features.encoder import RowErrors
from cate_spark.features.history import History
from cate_spark.features.purchases import read_flags
from cate_spark.features.sample import Sample
from cate_spark.spec import Product
from cate_spark.spec.money import format_money
from cate_spark.spec.operations import Gates

_MOST_DESCRIBED, _MOST_LINES = 3, 200


def check_blanks(history: History, sample: Sample, rows: Ints, outcomes: Ints, gates: Gates) -> list[str]:
    """Refuses a product that needs the key `blank`, or returns that as a note where the gate only warns.

    `rows` says where each record of the sample is in the history, and `outcomes` gives its class, if that is known.
    """
    spec, first = history.spec, np.unique(sample.groups)
    compared = {spec.label: outcomes[first]} if spec.label else {}
    if flag := spec.random_sample:
        compared[flag] = (
            read_flags(flag, history.cells[flag], RowErrors(len(history.labels)))[rows[first]] * 1
        )
    found = ambiguous_blanks(spec, history.cells, sample.batch.take(first), sample.weights[first], compared)
    if not found:
        return []

    described = [
        f"{spec.products[each.product].name!r} is wholly empty for {each.share:.0%} of the records, which differ "
        f"from the rest in {each.column!r}."
        for each in found[:_MOST_DESCRIBED]
    ]
    if more := len(found) - len(described):
        described.append(f"The same is true of {more:,} more.")
    opening, products = " ".join(described), [spec.products[each.product] for each in found]
    if gates.selective_history == "warn":
        return [f"{opening} With no `blank` in the config, each is taken as bought, with no data returned."]
    raise DataError(
        f"{history.location} does not say what an empty product means. {opening}\n"
        f"Set `products.{products[0].name}.blank` to `no_hit` if it was bought and returned no data, or to "
        "`not_bought` if it was not bought. If both happened, add a column "
        f"{products[0].name + '_status'!r} that holds `hit` or `no_hit` where it was bought. For no-hits, merge this "
        "into the config, and remove the same names from `costs` if they are listed there:\n"
        "products:\n"
        + "".join(f"  {_config_line(product)}\n" for product in products[:_MOST_LINES])
        + "To take the blanks of every product as no-hits instead, set `gates.selective_history: warn`."
    )


def _config_line(product: Product) -> str:
    """A product of `costs` needs a whole entry under `products`. Any other has one, and needs only the key."""
    name = json.dumps(product.name, ensure_ascii=False)
    if product != Product(product.name, product.price, (product.name,)):
        return f"{name}: {{blank: no_hit}}"
    price = format_money(product.price).replace(",", "")
    return f"{name}: {{price: {price}, columns: [{name}], blank: no_hit}}"

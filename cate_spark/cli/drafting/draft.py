"""The first config that `init` suggests for a table: `draft_config` guesses it, and `to_yaml` writes it with comments.

A free column costs nothing, and a config lists it as `observed`. The other inputs are sold in products, each of one or
more columns. The `target` is what to predict: the label, or the decisions of the incumbent (the user's own model).
The spec is the model's settings, and `Roles` says which columns are the id, inputs, protected or left out.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats
from cate_spark.cli.drafting.examples import example_lines, example_product, required_for_lines
from cate_spark.cli.drafting.label import LabelGuess
from cate_spark.cli.drafting.price_list import PriceList, read_price_list
from cate_spark.cli.drafting.roles import Roles
from cate_spark.cli.drafting.target import TargetDraft
from cate_spark.cli.drafting.yaml_text import comment, money_text, quoted, wrapped_list
from cate_spark.config.money import UNIT, format_money
from cate_spark.config.names import match_names, name_key, require_names
from cate_spark.config.operations import TextFormat
from cate_spark.config.sections import Product
from cate_spark.config.spec import Spec
from cate_spark.config_file.schema import MAX_OBSERVED, MAX_PRODUCTS
from cate_spark.data.blanks import ambiguous_blanks
from cate_spark.data.encoder import Encoder
from cate_spark.data.label import UNLABELLED
from cate_spark.errors import DataError, listing

_MOST_PLACEHOLDER_OBSERVED = 10  # the most columns or products that a draft takes as free by guessing
_BLANKS_MARGIN = 0.8  # ask for the `blank` key more readily than `train` does, as it may sample other rows
_COLUMNS_SQUARED_BY_CLASSES = 120_000  # `train`'s limit on columns^2 x classes, at the full number of bins


@dataclass(frozen=True)
class Draft:
    """A guessed config, with what its YAML comments tell the user."""

    spec: Spec
    text: TextFormat
    location: str
    rows: int  # how many rows of `location` it was drafted from
    label: LabelGuess | None
    has_prices: bool  # whether a price list was given; if not, the prices are placeholders
    perhaps_codes: tuple[str, ...]  # integer columns with few values: read as numbers, but maybe categories
    left_out: dict[str, str]  # column name -> why the config does not use it
    warnings: tuple[str, ...]

    @property
    def classes(self) -> int:
        """The label's number of classes, or 2 if there is no label or if bands make the decisions."""
        return self.label.class_count if self.label and not self.spec.bands else 2


def draft_config(
    table: pa.Table,
    location: str,
    label_name: str | None,
    price_list: str | None,
    text: TextFormat,
    is_whole: bool,
    target: TargetDraft,
) -> Draft:
    """Returns a draft for `location`. Raises DataError if the table or the price list leaves nothing to learn or buy.

    `table` has the first rows of `location`, or all if `is_whole`. It may be empty if `target` has a scorecard.
    """
    if label_name:
        label_name = require_names([label_name.strip()], table.column_names, location)[label_name.strip()]
    if not len(table) and (table.num_columns or target.needs_rows):
        raise DataError(f"{location} has no rows that can be read, so there is nothing to draft from.")
    label = (
        target.read_label(label_name, table[label_name].combine_chunks(), is_whole) if label_name else None
    )
    cautions: list[str] = []
    variables = target.read_variables(table.column_names, location, text, cautions)
    prices = read_price_list(price_list, text, table.column_names or variables) if price_list else PriceList()
    roles = target.assign_roles(table, label, prices.columns)
    if len(roles.inputs) < 2:
        reasons = roles.left_out | dict.fromkeys(roles.audit_only, "likely a protected attribute")
        raise DataError(
            f"{location} needs two usable columns besides the label, one free and one to buy, and has "
            f"{len(roles.inputs)}." + "".join(f"\n  {name!r}: {reasons[name]}" for name in list(reasons)[:10])
        )

    products = _listed_products(prices, roles) if price_list else _placeholder_products(roles)
    priced = {column for product in products for column in product.columns}
    # Training tabulates every pair of columns, which limits the total number of free and priced columns.
    room = int((_COLUMNS_SQUARED_BY_CLASSES / (label.class_count if label else 2)) ** 0.5)
    max_columns = Spec.max_columns if len(priced) <= room // 2 else min(Spec.max_columns, room // 2)
    free = [name for name in roles.inputs if name not in priced]
    observed = _keep_strongest(free, min(MAX_OBSERVED, room - min(len(priced), max_columns)), roles)

    categorical = [name for name in roles.inputs if name in roles.categorical]
    numbers = {name: p for name, p in roles.inputs.items() if name not in categorical}
    backups = _backups_of(products, prices, roles)
    orderable = _rename_clashing([*products, *backups], roles)
    spec = Spec(
        id=roles.id,
        label=label_name,
        observed=tuple(observed),
        products=tuple(orderable[: len(products)]),
        backups=tuple(orderable[len(products) :]),
        fees={product.fee: prices.fees[product.fee] for product in orderable if product.fee},
        categorical=tuple(categorical),
        special_values={name: p.special_values for name, p in numbers.items() if p.special_values},
        audit_only=tuple(roles.audit_only),
        max_columns=max_columns,
    )
    spec, scores = target.with_target(spec), np.empty(0)
    by_columns = {product.price_by.column for product in orderable if product.price_by}
    if taken := by_columns & {
        *priced,
        *roles.audit_only,
        label_name,
        *spec.claim_columns,
        spec.score_column,
        roles.id,
    }:
        raise DataError(
            f"{price_list} sets prices by {min(taken)!r}, which is for sale, protected, the id or the outcome. "
            "Prices can go only by a column that every record has for free."
        )
    if len(table):
        spec, scores = _with_blanks_and_scores(spec, table, label, target, cautions)
    spec = target.with_bands(spec, scores, label, cautions)
    perhaps_codes = tuple(name for name, p in numbers.items() if p.is_integer and 2 < p.distinct <= 6)
    if label and label.is_guess:
        cautions.append(f"Check the label. {label.reason}")
    warnings = (*cautions, *prices.warnings, *roles.warnings)
    left_out = roles.left_out | dict.fromkeys(roles.markers, "serves the product that it is named after")
    return Draft(spec, text, location, len(table), label, bool(price_list), perhaps_codes, left_out, warnings)


def _with_blanks_and_scores(
    spec: Spec, table: pa.Table, label: LabelGuess | None, target: TargetDraft, warnings: list[str]
) -> tuple[Spec, Floats]:
    """Returns the spec with `blank` set wherever `train` would require it, and each row's incumbent score or NaN.

    `blank` says whether a product whose columns are all empty was not bought, or was bought and had no data.
    """
    names = match_names([*spec.named_columns, *spec.marker_columns("status").values()], table.column_names)
    cells = {name: table[spelling].combine_chunks() for name, spelling in names.items()}
    encoder = Encoder.fit(spec, cells)
    batch, row_errors = encoder.encode(cells, history=True)
    is_read = ~row_errors.refused
    scores = np.where(is_read, target.scores(encoder, batch), np.nan)
    if label and spec.learnt_label:
        is_read &= label.classes != UNLABELLED
    rows = np.flatnonzero(is_read)
    outcomes = {label.name: label.classes[rows]} if label else {}
    found = ambiguous_blanks(spec, cells, batch.take(rows), np.ones(len(rows)), outcomes, _BLANKS_MARGIN)
    products = list(spec.products)
    for each in found:
        products[each.product] = replace(products[each.product], blank="no_hit")
    if found:
        warnings.append(
            f"Some products are wholly empty for many records that are unlike the rest: "
            f"{listing(products[each.product].name for each in found)}. The draft GUESSES `blank: no_hit`, which "
            "means that they were bought and returned no data. For any that was not bought for those records, "
            "change it to `blank: not_bought`, or the model will be wrong."
        )
    return replace(spec, products=tuple(products)), scores


def _listed_products(prices: PriceList, roles: Roles) -> list[Product]:
    """Returns the price list's usable products. If no input would be left free, the cheapest products are dropped."""
    usable = (replace(p, columns=tuple(c for c in p.columns if c in roles.inputs)) for p in prices.products)
    products = [product for product in usable if product.columns and (any(product.prices) or product.fee)]
    if dropped := sorted(prices.columns & set(roles.left_out)):
        roles.warnings.append(f"Priced, but left out for the reasons at the draft's end: {listing(dropped)}.")
    if not products:
        raise DataError(
            "The price list puts a price on no column that can be an input, so there is nothing to buy."
        )
    if sum(len(product.columns) for product in products) < len(roles.inputs):
        return products

    if len(products) == 1:
        raise DataError("The price list sells every column as one product. Leave the free columns out of it.")
    costs = [product.price + prices.fees.get(product.fee or "", 0) for product in products]
    least = min(costs)
    cheapest = [product for product, cost in zip(products, costs, strict=True) if cost == least]
    cheapest = cheapest if len(cheapest) < len(products) else _first_third(cheapest)
    roles.warnings.append(
        f"Every column has a price, but a model needs some for free. The cheapest, at {format_money(least)}, "
        f"are taken as observed: {listing(product.name for product in cheapest)}."
    )
    return [product for product in products if product.name not in {free.name for free in cheapest}]


def _backups_of(products: list[Product], prices: PriceList, roles: Roles) -> list[Product]:
    """Returns the price list's backups of those products that the draft keeps, with a warning for each."""
    names, backups = {product.name for product in products}, []
    for backup in prices.backups:
        if backup.backs_up in names:
            names.add(backup.name)
            backups.append(backup)
            roles.warnings.append(
                f"{backup.name!r} sells the same columns as {backup.backs_up!r}, so it is drafted as its backup: it is "
                "ordered only after a no-hit or a failure, or in an outage. To order it first, list it first."
            )
    return backups


def _placeholder_products(roles: Roles) -> list[Product]:
    """Returns a product at a price of 1 for each input but the first few, which are left as free."""
    roles.warnings.append(
        "The prices, and which columns are free, are PLACEHOLDERS. Edit them, or give --prices FILE."
    )
    products = [Product(name, UNIT, (name,)) for name in roles.inputs]
    for_sale = products[len(_first_third(products)) :]
    kept = set(_keep_strongest([product.name for product in for_sale], MAX_PRODUCTS, roles))
    return [product for product in for_sale if product.name in kept]


def _first_third(products: list[Product]) -> list[Product]:
    """Returns the first third of the products, up to a limit, to treat as free. Application data tends to be first."""
    return products[: min(max(1, len(products) // 3), _MOST_PLACEHOLDER_OBSERVED)]


def _keep_strongest(names: list[str], most: int, roles: Roles) -> list[str]:
    """Returns up to `most` names, those with the highest AUC, in order. Marks the rest as left out in `roles`."""
    surplus = sorted(names, key=roles.aucs.__getitem__, reverse=True)[most:]
    if surplus:
        roles.leave_out(surplus, f"past the limit of {most:,} such columns, and among the weakest")
        roles.warnings.append(f"The table is too wide, so its {len(surplus):,} weakest columns are left out.")
    return [name for name in names if name in roles.inputs]


def _rename_clashing(products: list[Product], roles: Roles) -> list[Product]:
    """Returns the products, with `loan` renamed `loan data` if a left-out `loan_status` would pass for its status."""
    left_out = set(map(name_key, roles.left_out))

    def renamed(name: str) -> str:
        clashes = any(name_key(f"{name}_{suffix}") in left_out for suffix in ("status", "as_of"))
        return f"{name} data" if clashes else name

    return [replace(p, name=renamed(p.name), backs_up=p.backs_up and renamed(p.backs_up)) for p in products]


def to_yaml(draft: Draft) -> str:
    """Returns the draft as a config file, with a blank line between its sections."""
    sections = (
        _opening_comments(draft),
        _id_and_label_lines(draft),
        _incumbent_lines(draft.spec),
        _price_lines(draft),
        _column_format_lines(draft),
        example_lines(draft.spec, draft.classes),
        _left_out_lines(draft),
    )
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _opening_comments(draft: Draft) -> Iterator[str]:
    rows = f"{draft.rows:,} rows of " if draft.rows else ""
    yield comment(f"A draft config, from {rows}{draft.location}. Read it before you rely on it.")
    yield from (comment(f"WARNING: {warning}") for warning in draft.warnings)


def _id_and_label_lines(draft: Draft) -> Iterator[str]:
    spec, label = draft.spec, draft.label
    if spec.id:
        yield f"id: {quoted(spec.id)}"
    else:
        yield "# No column looks like an id. Without `id: COLUMN`, orders are not followed across nights."
    if label:
        yield f"label: {{{', '.join(_label_keys(label, spec))}}}"
        yield comment(label.reason)
    if spec.audit_only:
        yield wrapped_list("audit_only", spec.audit_only)
        yield "# Likely protected attributes: reported on, and never inputs."


def _label_keys(label: LabelGuess, spec: Spec) -> Iterator[str]:
    """Yields each `key: value` text of the label's YAML mapping."""
    yield f"column: {quoted(label.name)}"
    values = [each if re.fullmatch(r"0|-?[1-9][0-9]*", each) else quoted(each) for each in label.positive]
    if values:
        yield f"positive: {values[0]}" if len(values) == 1 else f"positive: [{', '.join(values)}]"
    if label.needs_kind:
        yield "kind: classes"
    if spec.has_counts:
        yield "kind: count"
        yield from (
            f"{key}: {quoted(name)}" for key in ("time_on_risk", "amount") if (name := getattr(spec, key))
        )


def _incumbent_lines(spec: Spec) -> Iterator[str]:
    """Yields the keys for the user's own model (the incumbent), and the score ranges (bands) of its decisions."""
    incumbent, has_plan = spec.incumbent, spec.has_rating_plan
    if not incumbent:
        return
    role = (
        "filed rates, which set every premium"
        if has_plan
        else "approved model, which keeps making the decisions"
    )
    yield f"incumbent:  # your {role}"
    for key in ("scorecard", "rating_plan", "score_column"):
        if value := getattr(incumbent, key):
            yield f"  {key}: {quoted(value)}"
    if has_plan:
        yield from _rating_plan_lines(spec)
    else:
        yield f"  max_disagreement: {incumbent.max_disagreement}  # the share of decisions that may differ"
    if bands := spec.bands:
        yield "bands:  # from the lowest score up; a score on a cut-off takes the upper label"
        yield f"  labels: [{', '.join(bands.labels)}]"
        yield f"  cutoffs: [{', '.join(f'{cutoff:.15g}' for cutoff in bands.cutoffs)}]"
        if bands.best:
            yield f"  best: {bands.best}"
    yield "rounds: 3  # how often one record may go to vendors: more rounds save more, and take longer"


def _rating_plan_lines(spec: Spec) -> Iterator[str]:
    """Yields the rest of a rating plan's keys, and `pricing`. No base rate is made up, as it would set premiums."""
    assert spec.incumbent
    rate = spec.incumbent.base_rate
    yield f"  base_rate: {f'{rate:.15g}' if rate else 'null'}  # needed unless the plan has a row `base rate`"
    yield f"  max_leakage: {spec.incumbent.max_leakage}  # the most that may be mis-rated, as a share of the premium"
    yield "  # min_premium: 150.00"
    yield "  # A factor whose report is not ordered takes its cheapest level. Declared values save far more:"
    yield "  # if_not_ordered: {FACTOR: {declared: COLUMN}, OTHER_FACTOR: LEVEL}"
    yield "# The share of the quotes that become policies. At 1, nearly every report pays for itself."
    yield "pricing: {conversion: 1}"


def _price_lines(draft: Draft) -> Iterator[str]:
    """Yields the free (`observed`) columns, the shared fees, and the products: columns that are sold together."""
    spec = draft.spec
    yield "# Free on every record." if draft.has_prices else "# PLACEHOLDER: list what you have for free."
    yield wrapped_list("observed", spec.observed)
    if spec.fees:
        yield "fees:  # each is paid once by a record that buys any product naming it"
        yield from (f"  {quoted(name)}: {money_text(fee)}" for name, fee in spec.fees.items())
    if not draft.has_prices:
        yield "# PLACEHOLDER: put your prices here. Columns that are sold together go in one product's `columns`."
    example = example_product(spec)
    alone = {p.name: p.price for p in spec.products if example != p == Product(p.name, p.price, (p.name,))}
    yield "products:  # one price buys all of a product's columns"
    for product in spec.orderable:
        if product == example:
            yield f"  {quoted(product.name)}:"
            lines = *_product_keys(product), *required_for_lines(spec, draft.classes)
            yield from (f"    {line}" for line in lines)
        elif product.name not in alone:
            yield f"  {quoted(product.name)}: {{{', '.join(_product_keys(product))}}}"
    if alone:
        yield "costs:  # products of one column"
        yield from (f"  {quoted(name)}: {money_text(price)}" for name, price in alone.items())


def _product_keys(product: Product) -> Iterator[str]:
    """Yields each `key: value` text of the product's YAML mapping."""
    yield f"price: {money_text(product.price)}"
    if product.backs_up:
        yield f"backs_up: {quoted(product.backs_up)}"
    else:
        yield f"columns: [{', '.join(map(quoted, product.columns))}]"
    if product.fee:
        yield f"fee: {quoted(product.fee)}"
    if product.no_hit_price is not None:
        yield f"no_hit_price: {money_text(product.no_hit_price)}"
    if product.blank:
        yield f"blank: {product.blank}"
    if by := product.price_by:
        prices = ", ".join(f"{quoted(value)}: {money_text(price)}" for value, price in by.prices.items())
        yield f"price_by: {{column: {quoted(by.column)}, prices: {{{prices}}}}}"


def _column_format_lines(draft: Draft) -> Iterator[str]:
    spec, text = draft.spec, draft.text
    if spec.categorical:
        yield "# Numbers that are codes, not quantities. Text columns need no listing."
        yield wrapped_list("categorical", spec.categorical)
    if draft.perhaps_codes:
        columns = listing(draft.perhaps_codes, 20)
        yield comment(f"Read as quantities; list any codes under `categorical`: {columns}.")
    if spec.special_values:
        yield 'special_values:  # these sit apart from their column, and so look like codes for "no answer"'
        yield from (f"  {quoted(name)}: {list(codes)}" for name, codes in spec.special_values.items())
    if spec.max_columns != Spec.max_columns:
        yield f"max_columns: {spec.max_columns}  # the most relevant priced columns are kept"
    if text.encoding != TextFormat.encoding:
        yield f"encoding: {quoted(text.encoding)}"
    for key in ("decimal", "date_format", "escape"):
        if value := getattr(text, key):
            yield f"{key}: {quoted(value)}"


def _left_out_lines(draft: Draft) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in draft.left_out.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield comment(f"Left out ({reason}): {listing(names, 40)}")

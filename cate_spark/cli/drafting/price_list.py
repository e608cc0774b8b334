"""The reader of the price list that `init --prices` takes, which has a row for each column or for each product.

A product is some columns that are sold together. A fee is paid once by a record that buys any product of its group.
A no-hit price is charged when the vendor has no data. Headings are recognised by their words, in any order.
"""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from cate_spark.cli.drafting.naming import words
from cate_spark.config.money import format_money, to_micros
from cate_spark.config.names import name_key
from cate_spark.config.operations import TextFormat
from cate_spark.config.sections import PriceBy, Product
from cate_spark.config_file.schema import MAX_MONEY, MAX_PRODUCTS
from cate_spark.data.cells import MISSING_WORDS, guess_kind, level_key, to_numbers
from cate_spark.errors import DataError, did_you_mean, listing
from cate_spark.readers.layout import MAX_COLUMNS
from cate_spark.readers.tables import read_head

# The words by which each heading of a price list is recognised.
_COLUMN = {
    "column", "columns", "feature", "features", "field", "fields", "variable", "variables", "attribute",
}  # fmt: skip
_PRODUCT = {"product", "bundle", "package", "panel", "report", "service", "item", "test", "source", "name"}
_PRICE = {"price", "prices", "cost", "costs", "charge", "tariff", "rate", "amount", "usd", "eur", "gbp"}
_DISCOUNTED = {"discounted", "marginal", "reduced"}
_FEE = {"fee", "fees", "setup"}
_GROUP = {"group", *_FEE}
_NO_HIT = re.compile(r"\bno ?(hits?|match|record|file)\b")
# A cell such as "all others", which marks the default among prices that vary by a column such as the state.
_ELSEWHERE = re.compile(r"|\*|(all )?others?( \w+)?|all|any|default|else(where)?|rest|standard")
_SEPARATORS = re.compile(r"[,;|\n]")


@dataclass
class PriceList:
    """The products and fees of a price list, with the warnings from reading it. Money is in millionths of a unit."""

    products: list[Product] = field(default_factory=list)
    backups: list[Product] = field(default_factory=list)  # later sellers of an earlier product's columns
    fees: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def columns(self) -> set[str]:
        """The table's columns that are in any product."""
        return {column for product in self.products for column in product.columns}


@dataclass(frozen=True)
class _Row:
    product: str
    columns: tuple[str, ...]
    price: int | None
    group: str  # the products of a group share one fee
    fee: int | None
    is_named: bool  # whether the row names its product, which is otherwise named after its columns
    no_hit_price: int | None
    values: tuple[str, ...]  # where this price applies, such as a list of states; empty for the default price


def read_price_list(location: str, text: TextFormat, columns: Sequence[str]) -> PriceList:
    """Returns the list's products, made of the table's `columns`. Raises DataError if a price is unclear."""
    sheet = _Sheet(read_head(location, text, MAX_COLUMNS + 1), location)
    if not 0 < len(sheet.table) <= MAX_COLUMNS:
        raise DataError(f"{location} must have from 1 to {MAX_COLUMNS:,} rows of prices.")
    rows, prices = _read_rows(sheet, columns), PriceList()
    spellings = _match_columns(
        dict.fromkeys(name for row in rows for name in row.columns), columns, location, prices
    )
    by_product, by_group = defaultdict(list), defaultdict(list)
    for row in rows:
        by_product[_title_key(row.product)].append(row)
        by_group[_title_key(row.group)].append(row)
    if len(by_product) > MAX_PRODUCTS:
        raise DataError(f"{location} has {len(by_product):,} products, and the limit is {MAX_PRODUCTS:,}.")

    owners: dict[str, str] = {}  # by column
    last_seller: dict[frozenset[str], str] = {}  # by set of columns
    for own in by_product.values():
        name = own[0].product
        price, price_by = _price_of(own, sheet, prices)
        no_hits = [row.no_hit_price for row in own if row.no_hit_price is not None]
        no_hit = _one_amount(no_hits, f"{location}: the no-hit price of {name!r}") if no_hits else None
        found = tuple(dict.fromkeys(spellings[c] for row in own for c in row.columns if c in spellings))
        backed_up = last_seller.get(frozenset(found))
        for column in () if backed_up else found:
            if owners.setdefault(column, name) != name:
                raise DataError(
                    f"{location}: {column!r} is in both {owners[column]!r} and {name!r}, which differ in other "
                    "columns. If one backs up the other, list the same columns for both. Otherwise keep it in one."
                )
        fee = None
        if group := next((by_group[_title_key(row.group)] for row in own if row.group), None):
            fee = group[0].group
            what = f"{location}: the shared fee of {fee!r}"
            prices.fees[fee] = _one_amount([row.fee for row in group], what)
        if found:
            last_seller[frozenset(found)] = name
            product = Product(name, price, () if backed_up else found, fee, (), price_by, no_hit, backed_up)
            (prices.backups if backed_up else prices.products).append(product)
            if (no_hit or 0) > max(product.prices):
                raise DataError(f"{location}: the no-hit price of {name!r} is above its full one.")
    # A spreadsheet's merged product cell, saved as text, names the product on its first row only.
    prices.warnings += [
        f"{location} names no product for {row.product!r}, so it is bought apart from {above.product!r} above it, "
        "at the same price again. If they are one product, name it on each row."
        for above, row in pairwise(rows)
        if above.is_named and not row.is_named and row.price and row.price == above.price
    ]
    if unused := sheet.unused():
        prices.warnings.append(f"These headings of {location} were not used: {listing(unused)}.")
    return prices


class _Sheet:
    """A price list's cells, and which of its headings have been given a meaning."""

    def __init__(self, table: pa.Table, location: str) -> None:
        self.table, self.location = table, location
        self.price_column: str | None = None  # the table's column that prices vary by, such as the state
        self._taken: set[str] = set()

    def unused(self) -> list[str]:
        return [heading for heading in self.table.column_names if heading not in self._taken]

    def take(self, heading: str | None) -> str | None:
        self._taken.update([heading] if heading else [])
        return heading

    def find(self, synonyms: Collection[str], kind: str | None = None) -> str | None:
        """Marks as used and returns the first unused heading with one of these words and this `kind`, or None."""
        named = [heading for heading in self.unused() if set(words(heading)) & set(synonyms)]
        return self.take(next((h for h in named if kind in (None, guess_kind(self.table[h]))), None))

    def texts(self, heading: str | None) -> list[str]:
        """Returns the cells under a heading as trimmed text. Empty cells, or all if `heading` is None, give ""."""
        cells = self.table[heading].to_pylist() if heading else [None] * len(self.table)
        return ["" if cell is None else str(cell).strip() for cell in cells]

    def titles(self, heading: str | None) -> list[str]:
        """Returns the cells under a heading as text, with an empty string in place of a word such as "n/a"."""
        return ["" if text.casefold() in MISSING_WORDS else text for text in self.texts(heading)]

    def amounts(self, heading: str | None) -> list[int | None]:
        """Returns a heading's amounts in millionths, with None for an empty cell. Raises DataError for a bad one."""
        texts = ["0" if text.casefold() == "free" else text for text in self.texts(heading)]
        values, unreadable = to_numbers(pa.array(texts))
        if (bad := unreadable | (values < 0) | (values >= MAX_MONEY)).any():
            raise DataError(
                f"{self.location}: {texts[bad.argmax()]!r} under {heading!r} is not an amount of zero or more. "
                "Write it as 1.85 or $1.85."
            )
        return [None if np.isnan(value) else to_micros(value) for value in values]


def _read_rows(sheet: _Sheet, columns: Sequence[str]) -> list[_Row]:
    """Works out what each heading means, and returns the rows that name a product or a column."""
    spellings = {_column_key(column): column for column in columns}

    def names_in(cell: str) -> tuple[str, ...]:
        return (cell,) if cell and _column_key(cell) in spellings else _split_at_separators(cell)

    def likeness_to_columns(heading: str) -> tuple[int, bool]:
        named = {_column_key(name) for cell in sheet.texts(heading) for name in names_in(cell)}
        return len(named & spellings.keys()), not _COLUMN.isdisjoint(words(heading))

    listed = map(names_in, sheet.texts(sheet.take(max(sheet.unused(), key=likeness_to_columns))))
    no_hit = sheet.take(next((h for h in sheet.unused() if _NO_HIT.search(" ".join(words(h)))), None))
    discounted, fee = sheet.find(_DISCOUNTED), sheet.find(_FEE, "number")
    price = sheet.find(_PRICE, "number") or sheet.find(_PRICE)
    if not price:
        price, fee = fee or sheet.find(_FEE), None
    if not price:
        raise DataError(
            f"{sheet.location} has no heading such as `price` or `cost`. Its headings are "
            f"{listing(sheet.table.column_names)}."
        )
    group = sheet.find(_GROUP if fee or discounted else _FEE)
    products = sheet.titles(sheet.find(_PRODUCT - {"name"}) or sheet.find(_PRODUCT))
    by = sheet.take(next((heading for heading in sheet.unused() if _column_key(heading) in spellings), None))
    sheet.price_column = by and spellings[_column_key(by)]

    rows = []
    amounts = map(sheet.amounts, (price, discounted, fee, no_hit))
    for names, product, shared, where, full, reduced, due, on_no_hit in zip(
        listed, products, sheet.titles(group), sheet.texts(by), *amounts, strict=True
    ):
        values = () if _ELSEWHERE.fullmatch(where.casefold()) else _split_at_separators(where)
        if shared and full is not None and reduced is not None:
            # Only the first product bought from a group costs the full price, so the difference is a shared fee.
            if reduced > full:
                raise DataError(
                    f"{sheet.location}: the discounted price of {listing(names)} is above its full one."
                )
            full, due = reduced, full - reduced
        if name := product or " + ".join(names):
            fee_name = shared or (f"{name} fee" if due else "")
            rows.append(_Row(name, names, full, fee_name, due, bool(product), on_no_hit, values))
    return rows


def _price_of(rows: Sequence[_Row], sheet: _Sheet, prices: PriceList) -> tuple[int, PriceBy | None]:
    """Returns one product's default price, and its other prices by a column such as the state, or None if none."""
    what = f"{sheet.location}: the price of {rows[0].product!r}"
    spellings: dict[str, str] = {}
    by_value = defaultdict(list)
    for row in rows:
        for value in row.values:
            by_value[spellings.setdefault(level_key(value), value)].append(row.price)
    own = {value: _one_amount(amounts, f"{what} for {value!r}") for value, amounts in by_value.items()}
    elsewhere = [row.price for row in rows if not row.values and row.price is not None]
    if own and not elsewhere:
        elsewhere = [max(own.values())]
        prices.warnings.append(
            f"{what} is not given for other values of {sheet.price_column!r}, so they pay the highest."
        )
    price = _one_amount(elsewhere, what)
    own = {value: amount for value, amount in own.items() if amount != price}
    return price, PriceBy(sheet.price_column, own) if own and sheet.price_column else None


def _match_columns(
    listed: Collection[str], columns: Sequence[str], location: str, prices: PriceList
) -> dict[str, str]:
    """Returns a map from each listed name to the table's matching column. Warns of near and missing matches."""
    if not listed:
        raise DataError(f"{location} names no columns. List them under a heading `column`.")
    spelt = {_column_key(name): name for name in reversed(columns)} | {name: name for name in columns}
    found = {name: column for name in listed if (column := spelt.get(name) or spelt.get(_column_key(name)))}
    spare = {_column_key(column): column for column in set(columns) - set(found.values())}
    for name in [name for name in listed if name not in found][:100]:
        for nearest in difflib.get_close_matches(_column_key(name), spare, n=1, cutoff=0.8):
            found[name] = spare.pop(nearest)
            prices.warnings.append(
                f"{location} lists {name!r}, which the table lacks. Its nearest match, {found[name]!r}, took its price."
            )
    if unknown := [name for name in listed if name not in found]:
        lacking = f"{location} lists {listing(unknown)}, which the table lacks."
        lacking += did_you_mean(unknown[0], spare.values())
        if not found:
            raise DataError(
                f"{lacking} Name the table's columns under a heading `column`: {listing(columns)}."
            )
        prices.warnings.append(lacking)
    return found


def _one_amount(amounts: Iterable[int | None], what: str) -> int:
    """Returns the one distinct value in `amounts`, ignoring None. Raises DataError if there are none or several."""
    given = sorted({amount for amount in amounts if amount is not None})
    if not given:
        raise DataError(
            f"{what} is not given. Write its amount, or 0. "
            "If cells are merged over several rows, name the product on each row."
        )
    if len(given) > 1:
        raise DataError(
            f"{what} is both {format_money(given[0])} and {format_money(given[1])}. Give it one amount."
        )
    return given[0]


def _split_at_separators(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, _SEPARATORS.split(cell))))


def _title_key(name: str) -> str:
    """Returns a product's or a fee's name normalised for comparison, since its spelling may vary from row to row."""
    return name_key(unicodedata.normalize("NFKC", name)).rstrip(".")


def _column_key(name: str) -> str:
    """Returns a column's name normalised for comparison, so that `Debt Ratio`, `debt_ratio` and `DebtRatio` match."""
    return re.sub(r"[\s_.-]+", "", name_key(name))

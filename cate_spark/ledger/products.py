"""The ledger's catalog of data products, and the changes to it when a new model renames, splits or merges them.

The ledger records every order for data. It identifies a product by its columns, not its name, so that such a change
never buys the same data again. The heirs of an earlier product are the current products that have any of its columns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from cate_spark.arrays import Flags
from cate_spark.config.names import name_key
from cate_spark.ledger.orders import HIT, ISSUED, NO_HIT, Answers, OrderTable
from cate_spark.ledger.processor import Delivery
from cate_spark.ledger.state import OrderNames
from cate_spark.policy.record_state import MISSING, PENDING, RecordState


class _Additions(TypedDict, total=False):  # a ledger of format 2 has none
    added: dict[str, str]  # columns that it once lacked, each with the last run date on which it did


class CatalogEntry(_Additions):
    columns: list[str]
    fee: str | None  # the name of the fee that it shares with other products
    former: dict[str, str]  # columns that it no longer has, each with the last run date on which it did


Catalog = dict[str, CatalogEntry]  # by product


def catalog_of(config: Mapping[str, Any]) -> Catalog:
    """Returns the config's catalog. A backup (a second source of a product) lists each column as `Backup of <name>`."""
    products = config["products"]

    def columns(name: str) -> list[str]:
        if other := products[name].get("backs_up"):
            return [f"Backup of {column}" for column in columns(other)]
        return sorted(map(name_key, products[name]["columns"]))

    return {
        name: {"columns": columns(name), "fee": each["fee"], "former": {}} for name, each in products.items()
    }


@dataclass(frozen=True)
class ProductChanges:
    """How tonight's products differ from the ledger's, and what that means for their earlier orders."""

    catalog: Catalog  # tonight's products, and earlier ones that may still have orders
    renamed: dict[str, str]  # the new name, by the old
    renamed_fees: dict[str, str]
    overlaps: dict[str, list[str]]  # for a product that was split or merged, those that now have its columns
    # For columns that moved between products: (from, to) -> the last day, counted from 1970, that `from` had one.
    moved: dict[tuple[str, str], int]
    # For a product that shares no name or column with any of tonight's: the new ones that it may have been renamed to.
    vanished: dict[str, list[str]]

    @classmethod
    def between(cls, known: Catalog, current: Catalog, previous_date: str) -> ProductChanges:
        """Returns the changes from the `known` catalog, as of the run on `previous_date`, to the `current` one."""
        owner = {column: name for name, product in current.items() for column in product["columns"]}
        heirs = {old: sorted({owner[c] for c in known[old]["columns"] if c in owner}) for old in known}
        kept = {old for old in known if old in current and (old in heirs[old] or not heirs[old])}
        renamed = _renamed(known, current, heirs, kept)
        new_names = {old: renamed.get(old, old) for old in sorted({*kept, *renamed})}

        fees = {product["fee"] for product in current.values()}
        fee_pairs = ((known[old]["fee"], current[new]["fee"]) for old, new in new_names.items())
        renamed_fees = {old: new for old, new in fee_pairs if old and new and old not in fees}
        retired = {old: known[old] for old in known if old not in new_names}
        catalog, moved = retired | current, {}
        for old, name in new_names.items():
            had = known[old]["former"] | dict.fromkeys(known[old]["columns"], previous_date)
            former = {column: last for column, last in had.items() if owner.get(column) != name}
            new = (column for column in current[name]["columns"] if column not in known[old]["columns"])
            added = known[old].get("added", {}) | dict.fromkeys(new, previous_date)
            catalog[name] = current[name] | {"former": former, "added": added}
            for column in sorted(former.keys() & owner, key=former.__getitem__):
                moved[name, owner[column]] = _day(former[column])
        overlaps = {old: heirs[old] for old in retired if heirs[old]}
        unrelated = sorted(current.keys() - known.keys() - {heir for own in heirs.values() for heir in own})
        vanished = {
            old: alike
            for old, entry in retired.items()
            if not heirs[old]
            and (alike := [new for new in unrelated if len(current[new]["columns"]) == len(entry["columns"])])
        }
        return cls(catalog, renamed, renamed_fees, overlaps, moved, vanished)

    def added_columns(self, product: str, columns: Iterable[str]) -> dict[str, int]:
        """Returns those of a product's `columns` that it once lacked, each with the last day on which it did."""
        added = self.catalog[product].get("added", {})
        return {name: _day(added[name_key(name)]) for name in columns if name_key(name) in added}

    def bought_columns(self) -> frozenset[str]:
        """Returns the `name_key` of every column in which any product, past or present, brings its answer."""
        own = ((*each["columns"], *each["former"]) for each in self.catalog.values())
        markers = (name_key(f"{name}_{end}") for name in self.catalog for end in ("status", "as_of"))
        return frozenset(markers).union(*own)

    def warnings(self) -> Iterator[str]:
        """Yields one warning that lists the renamed products, if there are any."""
        if self.renamed:
            pairs = ", ".join(f"{old!r} is now {new!r}" for old, new in list(self.renamed.items())[:10])
            yield f"Going by their columns, products were renamed: {pairs}. Their orders carry on, under the same ids."

    def overlapping_answers(
        self, table: OrderTable, names: OrderNames, delivery: Delivery
    ) -> Iterator[Answers]:
        """Yields HIT or NO_HIT for each pending order of a split or merged product, once all its heirs have arrived."""
        for is_old, heirs in self._overlapping(table, names):
            orders = np.flatnonzero(is_old & (table.state == ISSUED))
            orders = orders[delivery.present[heirs][:, table.record[orders]].all(axis=0)]
            is_no_hit = delivery.no_hit[heirs][:, table.record[orders]].all(axis=0)
            yield Answers.undated(orders, np.where(is_no_hit, NO_HIT, HIT))

    def block_overlapping(self, table: OrderTable, names: OrderNames, state: RecordState, since: int) -> None:
        """Stops a record from ordering an heir if its order of the old product is pending, or recently returned data.

        An order is recent if its review period (the days for which a record's budget holds) began after day `since`.
        """
        overlapping = list(self._overlapping(table, names))
        for (product, new_owner), last_day in self.moved.items():
            had_column = (table.product == _number(names, product)) & (table.issued <= last_day)
            overlapping.append((had_column, [_number(names, new_owner)]))
        for orders, heirs in overlapping:
            is_recent_hit = (table.state == HIT) & (table.period > since)
            blocking = {PENDING: table.state == ISSUED, MISSING: is_recent_hit}
            for standing, blocks in blocking.items():
                records = np.bincount(table.record[orders & blocks], minlength=len(state.money_left)) > 0
                for heir in heirs:
                    state.forbid(heir, records, standing)

    def _overlapping(self, table: OrderTable, names: OrderNames) -> Iterator[tuple[Flags, list[int]]]:
        """Yields, for each split or merged product, which orders are of it, and the numbers of its heirs."""
        for old, heirs in self.overlaps.items():
            yield table.product == _number(names, old), [_number(names, heir) for heir in heirs]


def _day(date: str) -> int:
    return int(np.datetime64(date, "D").astype(int))


def _number(names: OrderNames, product: str) -> int:
    """Returns the product's number, or -1, which no order has, if neither the model nor these orders know it."""
    return names.products.index(product) if product in names.products else -1


def _renamed(known: Catalog, current: Catalog, heirs: dict[str, list[str]], kept: set[str]) -> dict[str, str]:
    """Returns {old name: new name} for each product with a single heir, unless another product has an equal claim."""
    candidates, renamed = defaultdict(list), {}
    for old in known:
        if len(heirs[old]) == 1 and heirs[old][0] not in kept:
            candidates[heirs[old][0]].append(old)
    for new, olds in candidates.items():
        olds = [old for old in olds if known[old]["columns"] == current[new]["columns"]] or olds
        if len(olds) == 1:
            renamed[olds[0]] = new
    return renamed

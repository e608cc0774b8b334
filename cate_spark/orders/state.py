"""The ledger's state as it is stored: a row for each record, with its orders as a list."""

from __future__ import annotations

from dataclasses import dataclass
from hashlib import md5

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Ints
from cate_spark.model.results import nest
from cate_spark.orders.table import ISSUED, NONE, OrderTable
from cate_spark.spec import Spec

DATE, COUNT, MICROS = pa.date32(), pa.int32(), pa.int64()
# What an order's id is made from. It stays in `fixed_id` once the record's key or the product's name changes.
ORDER_KEY = [("product", pa.string()), ("serial", COUNT), ("opened", DATE), ("fixed_id", pa.string())]

# These are null in format 1, which means zero.
SINCE_FORMAT_2 = [
    ("explored", pa.int8()),
    ("explore_share", COUNT),
    ("no_hit_discount", MICROS),
    ("values_hash", pa.int64()),
]

# Stored from night to night: a change here is a new ledger format.
ORDER = pa.struct(
    [
        *ORDER_KEY,
        ("attempt", COUNT),
        ("issued", DATE),
        ("state", pa.int8()),
        ("as_of", DATE),
        ("period", DATE),
        ("round", pa.int8()),
        ("price", MICROS),
        ("fee", pa.string()),
        ("fee_price", MICROS),
        ("fee_booked", MICROS),
        *SINCE_FORMAT_2,
    ]
)
ORDERS = "book"  # the stored name of a record's list of orders
STATE = pa.schema([("key", pa.string()), (ORDERS, pa.list_(ORDER))])


@dataclass(frozen=True)
class OrderNames:
    """The text behind an OrderTable's numbers: the model's names, then any that only the ledger knows."""

    product: pa.Array
    fee: pa.Array
    fixed_id: pa.Array

    @classmethod
    def of(cls, spec: Spec, orders: pa.StructArray) -> OrderNames:
        def extended(names: list[str], field: str) -> pa.Array:
            stored = orders.field(field).drop_null().unique()
            return pa.concat_arrays([pa.array(names, pa.string()), stored]).unique()

        products = [product.name for product in spec.orderable]
        return cls(extended(products, "product"), extended(list(spec.fees), "fee"), extended([], "fixed_id"))

    def to_arrow(
        self, order_table: OrderTable, kind: pa.StructType, records: int, **others: pa.Array
    ) -> pa.ListArray:
        """Each record's orders as a list of structs, of the table's own fields and these others."""
        fields = []
        for field in kind:
            values = others[field.name] if field.name in others else getattr(order_table, field.name)
            if field.name in vars(self):
                values = getattr(self, field.name).take(pa.array(values, mask=values < 0))
            elif isinstance(values, np.ndarray):
                values = pa.array(values.astype(f"int{field.type.bit_width}")).view(field.type)
            fields.append(values)
        structs = pa.StructArray.from_arrays(fields, fields=list(kind))
        return nest(structs, np.bincount(order_table.record, minlength=records))


def read_orders(spec: Spec, order_lists: pa.ListArray) -> tuple[OrderTable, OrderNames]:
    orders = order_lists.flatten()
    names = OrderNames.of(spec, orders)
    fields = {}
    for field in ORDER:
        values = orders.field(field.name)
        if field.name in vars(names):
            values = pc.index_in(values, getattr(names, field.name)).fill_null(NONE)
        elif values.null_count:
            values = values.fill_null(0)
        fields[field.name] = values.to_numpy(zero_copy_only=False).astype(np.int64)
    return OrderTable(record=parents(order_lists), **fields), names


def with_fields(order_lists: pa.ListArray, **changed: pa.Array) -> pa.ListArray:
    """The same lists, with these fields of their orders replaced or added."""
    orders = order_lists.flatten()
    fields = [changed[field.name] if field.name in changed else orders.field(field.name) for field in ORDER]
    sizes = order_lists.value_lengths().fill_null(0).to_numpy()
    return nest(pa.StructArray.from_arrays(fields, fields=list(ORDER)), sizes)


def order_ids(keys: pa.Array, orders: pa.StructArray) -> pa.Array:
    """The same for every attempt and every rerun, and they tell a vendor nothing. Null where the key is."""
    parts = (keys, *(orders.field(name) for name in ("product", "serial", "opened")))
    texts = pc.binary_join_element_wise(*(part.cast(pa.string()) for part in parts), "\x1f")
    start, digests = md5(usedforsecurity=False), []
    for text in texts.drop_null().cast(pa.binary()).to_numpy(zero_copy_only=False).tolist():
        digest = start.copy()  # quicker than a new one
        digest.update(text)
        digests.append(digest.digest())
    ids = np.frombuffer(b"".join(digests).hex().encode(), f"S{2 * start.digest_size}")
    derived = pc.replace_with_mask(texts, texts.is_valid(), pa.array(ids, pa.string()))
    fixed = orders.field("fixed_id")
    return derived if fixed.null_count == len(fixed) else pc.coalesce(fixed, derived)


def all_order_ids(keys: pa.Array, order_lists: pa.ListArray) -> pa.Array:
    """[order], of each record's list in turn."""
    return order_ids(keys.take(parents(order_lists)), order_lists.flatten())


def order_places(keys: pa.Array, order_lists: pa.ListArray) -> pa.RecordBatch:
    """Each order id once, with its record's key and the place of its latest attempt in that record's list."""
    record, ids, orders = parents(order_lists), all_order_ids(keys, order_lists), order_lists.flatten()
    is_pending = pc.equal(orders.field("state"), ISSUED)
    retries = ids.filter(pc.and_(is_pending, pc.greater(orders.field("attempt"), 1)))
    rows = pa.record_batch(
        [keys.take(record), pa.array(places(record), COUNT), ids], ["key", "place", "order_id"]
    )
    return rows.filter(pc.or_(is_pending, pc.invert(pc.is_in(ids, retries)))) if len(retries) else rows


def parents(lists: pa.ListArray) -> Ints:
    """The row of each item."""
    return np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0).to_numpy())


def places(record: Ints) -> Ints:
    """Each item's place among its record's, from zero."""
    return np.arange(len(record)) - np.searchsorted(record, record)

"""The ledger's state as it is stored: a row for each record, with its orders as a list."""

from __future__ import annotations

from dataclasses import dataclass
from hashlib import md5

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Ints
from cate_spark.model.results import nest
from cate_spark.orders.table import NONE, OrderTable
from cate_spark.spec import Spec

DATE, COUNT, MICROS = pa.date32(), pa.int32(), pa.int64()
ORDER_KEY = [("product", pa.string()), ("serial", COUNT), ("opened", DATE)]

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
    ]
)
STATE = pa.schema([("key", pa.string()), ("book", pa.list_(ORDER))])


@dataclass(frozen=True)
class ProductNames:
    """The names behind an OrderTable's numbers: the model's, then any that only the ledger knows."""

    product: pa.Array
    fee: pa.Array

    @classmethod
    def of(cls, spec: Spec, orders: pa.StructArray) -> ProductNames:
        def extended(names: list[str], field: str) -> pa.Array:
            booked = orders.field(field).drop_null().unique().to_pylist()
            return pa.array(list(dict.fromkeys([*names, *booked])), pa.string())

        return cls(extended([p.name for p in spec.products], "product"), extended(list(spec.fees), "fee"))

    def to_arrow(
        self, order_table: OrderTable, kind: pa.StructType, records: int, **others: pa.Array
    ) -> pa.ListArray:
        """Each record's orders as a list of structs, of the table's own fields and these others."""
        fields = []
        for field in kind:
            values = others[field.name] if field.name in others else getattr(order_table, field.name)
            if field.name in ("product", "fee"):
                values = getattr(self, field.name).take(pa.array(values, mask=values < 0))
            elif isinstance(values, np.ndarray):
                values = pa.array(values.astype(f"int{field.type.bit_width}")).view(field.type)
            fields.append(values)
        structs = pa.StructArray.from_arrays(fields, fields=list(kind))
        return nest(structs, np.bincount(order_table.record, minlength=records))


def read_orders(spec: Spec, order_lists: pa.ListArray) -> tuple[OrderTable, ProductNames]:
    orders = order_lists.flatten()
    product_numbers = ProductNames.of(spec, orders)
    fields = {}
    for field in ORDER:
        values = orders.field(field.name)
        if field.name in ("product", "fee"):
            values = pc.index_in(values, getattr(product_numbers, field.name)).fill_null(NONE)
        fields[field.name] = values.to_numpy(zero_copy_only=False).astype(np.int64)
    return OrderTable(record=parents(order_lists), **fields), product_numbers


def order_ids(keys: pa.Array, orders: pa.StructArray) -> pa.Array:
    """The same for every attempt and every rerun, and they tell a vendor nothing. Null where the key is."""
    parts = (keys, *(orders.field(name) for name, _ in ORDER_KEY))
    texts = pc.binary_join_element_wise(*(part.cast(pa.string()) for part in parts), "\x1f")
    start, digests = md5(usedforsecurity=False), []
    for text in texts.drop_null().cast(pa.binary()).to_numpy(zero_copy_only=False).tolist():
        digest = start.copy()  # quicker than a new one
        digest.update(text)
        digests.append(digest.digest())
    ids = np.frombuffer(b"".join(digests).hex().encode(), f"S{2 * start.digest_size}")
    return pc.replace_with_mask(texts, texts.is_valid(), pa.array(ids, pa.string()))


def parents(lists: pa.ListArray) -> Ints:
    """The row of each item."""
    return np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0).to_numpy())

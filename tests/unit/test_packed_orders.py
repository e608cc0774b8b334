import numpy as np
import pyarrow as pa
import pytest

from cate_spark.orders.packing import PACKED_STATE, pack_orders, unpack_orders
from cate_spark.orders.state import ORDER, ORDERS, SINCE_FORMAT_2

TEXTS = [None, "", "bureau", "Führerschein\x1f", "0" * 32]


def any_order(rng):
    def value(kind):
        if kind == pa.string():
            return TEXTS[rng.integers(len(TEXTS))]
        bound = 50_000 if kind == pa.date32() else 2 ** (kind.bit_width - 1)
        return int(rng.integers(-bound, bound))

    return {field.name: value(field.type) for field in ORDER}


def unpacked(packed):
    lists = unpack_orders(pa.record_batch([packed], [ORDERS]))
    lists.validate(full=True)
    return lists.to_pylist()


@pytest.mark.parametrize("seed", range(20))
def test_orders_come_back_as_they_were_after_a_join_and_a_slice(seed):
    rng = np.random.default_rng(seed)
    records = [[any_order(rng) for _ in range(rng.integers(4))] for _ in range(seed + 2)]
    lists = pa.array(records, pa.list_(ORDER))[1:]
    packed = pack_orders(lists)
    assert packed.type == PACKED_STATE.field(ORDERS).type

    rows = pa.array(rng.integers(len(lists), size=12), mask=rng.random(12) < 0.3)
    expected = [orders or [] for orders in lists.take(rows).to_pylist()]
    assert unpacked(packed.take(rows)[3:]) == expected[3:]


def test_the_numbers_that_format_1_lacks_come_back_as_zero():
    order, added = any_order(np.random.default_rng(0)), dict(SINCE_FORMAT_2)
    [[found]] = unpacked(pack_orders(pa.array([[order | dict.fromkeys(added)]], pa.list_(ORDER))))
    assert [found[name] for name in added] == [0] * len(added)


def test_no_records_or_no_ledger_give_no_orders():
    assert unpacked(pack_orders(pa.array([], pa.list_(ORDER)))) == []
    assert unpack_orders(pa.record_batch([["a", "b"]], ["key"])).to_pylist() == [[], []]

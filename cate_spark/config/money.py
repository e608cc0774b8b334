"""Conversions of money, which is held as whole millionths ("micros") so that sums and comparisons are exact."""

from __future__ import annotations

from decimal import Decimal

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints

UNIT = 1_000_000
MONEY_TYPE = pa.decimal128(18, 6)


def to_micros(amount: Decimal | float | str) -> int:
    return int((Decimal(str(amount)) * UNIT).to_integral_value())


def to_decimal(micros: float) -> Decimal:
    """Returns the amount in currency units, rounded to the nearest micro: 1_850_000 gives 1.85."""
    return Decimal(round(micros)).scaleb(-6)


def to_money_array(micros: Ints) -> pa.Array:
    """Returns the amounts as Arrow decimals in currency units. Each is stored as its micros, widened to 128 bits."""
    low_words = micros.astype(np.int64)
    words = np.column_stack([low_words, low_words >> 63])
    return pa.Array.from_buffers(MONEY_TYPE, len(words), [None, pa.py_buffer(words)])


def from_money_array(amounts: pa.Array) -> Ints:
    """Returns the micros of each amount in an array of Arrow decimals."""
    words = np.frombuffer(amounts.cast(MONEY_TYPE).buffers()[1], np.int64)
    return words[2 * amounts.offset :: 2][: len(amounts)]


def format_money(micros: float) -> str:
    """Returns text such as "1,234.50". An int keeps every decimal that it needs; a float is rounded to 2 or 4."""
    if isinstance(micros, float):
        return f"{micros / UNIT:,.{4 if 0 < abs(micros) < UNIT / 10 else 2}f}"
    whole, fraction = f"{to_decimal(micros):,.6f}".split(".")
    return f"{whole}.{fraction.rstrip('0').ljust(2, '0')}"

"""What makes two ids the same record."""

from __future__ import annotations

from decimal import ROUND_HALF_UP, Decimal

import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.features.encoder import EMPTY_ID, REPEATED_ID, RowErrors

# How programs write a whole number that they hold as a fraction: 7.0, 1e+05, 1.0E10, 0E-10. Each has one of
# FRACTION_MARKS. A code such as 12e4 does not match, and nor does one with a leading zero.
AS_FRACTION = r"^(-?(0|[1-9]\d{0,37})\.0*|-?[1-9](\.\d+[eE]\+?|[eE]\+)[0-2]?\d|0E-\d\d?)\z"
FRACTION_MARKS = (".", "+", "E-")


def id_keys(ids: pa.Array) -> pa.Array:
    """Each id as text, null where it is empty. 7, 7.0, "7" and "7.0" are one record; "007" is another."""
    if pa.types.is_binary(ids.type) or pa.types.is_large_binary(ids.type):
        return pa.array([None if id_ is None else id_.hex().upper() for id_ in ids.to_pylist()], pa.string())
    if pa.types.is_floating(ids.type):
        ids = pc.if_else(
            pc.is_nan(ids), None, pc.add(ids, pa.scalar(0.0, ids.type))
        )  # the sum turns -0 into 0
    text = pc.utf8_trim(ids.cast(pa.string()), " ")
    fractions = pc.match_substring_regex(text, AS_FRACTION).fill_null(False)
    whole = pa.array(map(_whole, text.filter(fractions).to_pylist()), pa.string())
    return pc.if_else(pc.equal(text, ""), None, pc.replace_with_mask(text, fractions, whole))


def reject_bad_ids(ids: pa.Array, column: str, row_errors: RowErrors) -> None:
    """Every row whose id is empty, and every copy of a repeated one."""
    keys = id_keys(ids)
    counts = keys.drop_null().value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    for rows, cause in ((keys.is_null(), EMPTY_ID), (pc.is_in(keys, repeated), REPEATED_ID)):
        row_errors.add(rows.to_numpy(zero_copy_only=False), column, cause)


def _whole(text: str) -> str:
    return str(int(Decimal(text).to_integral_value(ROUND_HALF_UP))) if float(text).is_integer() else text

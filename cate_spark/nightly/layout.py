"""The nested columns of the staged table, from which every output derives."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.orders.state import COUNT, MICROS, ORDER_KEY, parents
from cate_spark.orders.table import ERROR, NONE, OrderTable

LINE = pa.struct(
    [*ORDER_KEY, ("attempt", COUNT), ("cost", MICROS), ("action", pa.string()), ("basis", pa.string())]
)
EVENT = pa.struct([*ORDER_KEY, ("event", pa.string()), ("amount", MICROS)])
# `place` is the order's among its record's. `first_read` is the day on which a file of that name was first read.
RESPONSE = pa.struct([("place", COUNT), ("event", COUNT), ("attempt", COUNT), ("first_read", COUNT)])
REJECT = pa.struct([("source_file", pa.string()), ("column", pa.string()), ("cause", pa.string())])


# What the joins add to the incoming table, for vendor files. `carrying.CARRIED` has what they add for open records.
VENDOR_ANSWERS, SUPPLIED = "vendor_answers", "supplied"

RECORD = "record"  # with `keep_records`, a struct of the columns of `records/`


def prediction_names(staged: pa.Schema) -> list[str]:
    return staged.names[staged.names.index("events") + 1 : staged.names.index("lines")]


def read_responses(order_table: OrderTable, responses: pa.ListArray) -> Ints:
    """[order]: the event that tonight's responses report, or NONE."""
    flat = responses.flatten()
    place, event, attempt, first_read = (flat.field(name).to_numpy() for name in pa.schema(RESPONSE).names)
    orders = np.searchsorted(order_table.record, parents(responses)) + place
    # An error is old if it names an earlier attempt, or names none and is in a file that was there before the retry.
    predates_retry = (order_table.attempt[orders] > 1) & (first_read <= order_table.issued[orders])
    news = (event != ERROR) | np.where(attempt > 0, attempt >= order_table.attempt[orders], ~predates_retry)
    events = np.full(len(order_table), NONE)
    np.maximum.at(events, orders[news], event[news])
    return events

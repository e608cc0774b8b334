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
RESPONSE = pa.struct(
    [("place", COUNT), ("event", COUNT), ("attempt", COUNT)]
)  # its place in the record's orders
REJECT = pa.struct([("source_file", pa.string()), ("column", pa.string()), ("cause", pa.string())])


# What the joins add to the incoming table, for vendor files. `carrying.CARRIED` has what they add for open records.
VENDOR_ANSWERS, SUPPLIED = "vendor_answers", "supplied"

RECORD = "record"  # with `keep_records`, a struct of the columns of `records/`


def prediction_names(staged: pa.Schema) -> list[str]:
    return staged.names[staged.names.index("events") + 1 : staged.names.index("lines")]


def read_responses(order_table: OrderTable, responses: pa.ListArray) -> Ints:
    """[order]: the event that tonight's responses report, or NONE."""
    flat = responses.flatten()
    place, event, attempt = (flat.field(name).to_numpy() for name in ("place", "event", "attempt"))
    orders = np.searchsorted(order_table.record, parents(responses)) + place
    # An error that names an earlier attempt is old news.
    news = (event != ERROR) | (attempt == 0) | (attempt >= order_table.attempt[orders])
    events = np.full(len(order_table), NONE)
    np.maximum.at(events, orders[news], event[news])
    return events

"""Records that leave the incoming table (tonight's input) and come back.

The ledger notes on a record's orders when it last came. A record is away once it has not come, and none of its orders
has been placed or answered, for a whole review period (`orders.review_days`). If it then returns without the data that
it bought, it is a new application: those orders lapse, and it may buy their products again.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.ledger.orders import HIT, IN_LATEST_RUN, OrderTable


@dataclass(frozen=True, eq=False)
class Absences:
    """What a batch's records have missed, and their orders with tonight's comings and goings noted."""

    orders: OrderTable
    last_seen: Ints  # [record]: as `OrderTable.last_seen`, for any order that the record places tonight
    is_away: Flags  # [record]: until tonight. A record with no orders is never away
    lacks_answer: (
        Flags  # [order]: whether it is its product's standing answer, and is not in the record's cells
    )
    is_back_without_data: Flags  # [record]: whether it is a new application, though it once bought data

    @classmethod
    def of(
        cls,
        orders: OrderTable,
        came: Flags,
        may_lapse: Flags,
        delivered: Flags,
        arrived: Ints,
        today: int,
        latest_run: int,
        review_days: int,
        max_age: Floats,
    ) -> Absences:
        """Returns the absences on this day. `latest_run` is the day of the run before.

        `came` flags the records that have a readable incoming row, and `may_lapse` those of them that can be new
        applications. `delivered` flags the [product, record] answers that are in their cells. `arrived` is the day on
        which each record that is carried from night to night first came.
        """
        size = len(came)
        stored = np.where(orders.last_seen == IN_LATEST_RUN, latest_run, orders.last_seen).astype(np.int32)
        last_seen = arrived.astype(np.int32)
        last_seen[orders.record] = stored
        is_answered = orders.is_answered
        is_recent = today - np.maximum(stored, orders.as_of * is_answered) < review_days
        is_away = np.zeros(size, bool)
        if not is_recent.all():
            is_recent |= orders.in_review_period(today, review_days)
            is_away = orders.of_records(~is_recent, size) & ~orders.of_records(is_recent, size)

        lacks_answer, is_back, lapsed = is_answered, np.zeros(size, bool), orders.lapsed
        if is_answered.any():
            is_known = orders.product < len(delivered)
            is_delivered = is_known & delivered[np.where(is_known, orders.product, 0), orders.record]
            is_latest = orders.latest_of_product(is_answered) == np.arange(len(orders))
            lacks_answer = (
                is_latest
                & ~is_delivered
                & (orders.days_stale(today, max_age) <= 0)
                & (orders.values_hash >= 0)
            )
            is_back = (
                may_lapse & is_away & orders.of_records(lacks_answer & is_known & (orders.state == HIT), size)
            )
            # A blank is how many tables show a no-hit, so one lapses only if its record has really missed a run.
            has_missed_runs = may_lapse & is_away & (last_seen < latest_run)
            lapses = lacks_answer & (is_back | has_missed_runs)[orders.record]
            lapsed = ((lapsed > 0) & ~is_delivered | lapses).astype(np.int8)
            lacks_answer &= ~lapses

        last_seen[came] = IN_LATEST_RUN
        orders = replace(orders, last_seen=last_seen.take(orders.record), lapsed=lapsed)
        return cls(orders, last_seen, is_away, lacks_answer, is_back)

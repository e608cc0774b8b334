"""A month against unreliable vendors, checked by books that know nothing of the ledger."""

from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd

from cate_spark.registry.store import ModelStore
from tests.spark.nights import Nights, day, save, store
from tests.support import PLANTED, SIGNALS, bundle_of, planted, spec_of, state_of

PRICES = {"signal0": Decimal("1.85"), "signal1": Decimal("0.70"), "signal2": Decimal("3.10")}
FEE, SHARING_THE_FEE = Decimal("2.05"), {"signal1", "signal2"}
PER_RECORD, ROUNDS, CAP = Decimal("7.00"), 2, Decimal("260")
REVIEW_DAYS, PENDING_DAYS, RETRIES, MAX_AGE = 12, 3, 1, 13
CONFIG = PLANTED | {
    "costs": {},
    "fees": {"visit": float(FEE)},
    "products": {
        name: {"price": float(price), "columns": name, "fee": "visit" if name in SHARING_THE_FEE else None}
        for name, price in PRICES.items()
    },
    "budget": {"per_record": float(PER_RECORD)},
    "decision": {"false_negative": 90, "false_positive": 60},
    "rounds": ROUNDS,
}


@dataclass
class Order:
    record: str
    product: str
    period: int
    attempt: int = 0
    issued: int = 0
    failed: bool = False
    answered: int | None = None

    def is_owed(self, night):
        return self.answered is not None or (not self.failed and night - self.issued < PENDING_DAYS)


class Vendors:
    def __init__(self, order_table, rng):
        self.order_table, self.rng = order_table.set_index("id"), rng
        self.orders, self.periods, self.trips = {}, {}, defaultdict(set)
        self.due = defaultdict(list)
        self.status = pd.DataFrame(None, self.order_table.index, SIGNALS, dtype="string")
        self.as_of = pd.DataFrame(None, self.order_table.index, SIGNALS, dtype=object)

    def take(self, row, night, reliable):
        if night - self.periods.get(row.id, -99) >= REVIEW_DAYS:
            self.periods[row.id] = night
        for other_id, other in self.orders.items():
            if (other.record, other.product) == (row.id, row.product):
                assert other.answered is None or night - other.answered > MAX_AGE, "bought while fresh"
                assert other.answered is not None or not other.is_owed(night), "ordered while pending"
                assert other_id == row.order_id or other.period != self.periods[row.id], "twice in a period"
        order = self.orders.setdefault(row.order_id, Order(row.id, row.product, None))
        assert row.attempt == order.attempt + 1 <= RETRIES + 1
        if order.period != self.periods[row.id] and row.basis == "policy":
            self.trips[row.id, self.periods[row.id]].add(night)
        order.period, order.attempt, order.issued, order.failed = (
            self.periods[row.id],
            row.attempt,
            night,
            False,
        )

        outcome = self.rng.choice(["hit", "no_hit", "error", "silence"], p=[0.6, 0.1, 0.15, 0.15])
        delay = self.rng.choice([1, 1, 2, 5])
        if reliable:
            outcome, delay = "hit", 1
        if outcome != "silence":
            self.due[night + delay].append((row.order_id, outcome, row.attempt))

    def answer(self, night):
        """Tonight's responses. Some answers come as data alone, and some responses come again later."""
        responses = []
        for order_id, outcome, attempt in self.due.pop(night, []):
            order = self.orders[order_id]
            if outcome == "error":
                order.failed |= attempt == order.attempt
            elif order.answered is None:
                order.answered = night
                self.status.loc[order.record, order.product] = outcome
                self.as_of.loc[order.record, order.product] = day(night)
                siblings = [
                    o for o in self.orders.values() if (o.record, o.product) == (order.record, order.product)
                ]
                if siblings[-1] is not order:
                    # Data shows no order id, so it also answers the newest order of its product.
                    siblings[-1].answered = siblings[-1].answered or night
                elif self.rng.random() < 0.3 and self.is_present(order.record, night):
                    continue
            responses.append((order_id, outcome, attempt))
            if self.rng.random() < 0.2:
                self.due[night + 2].append((order_id, outcome, attempt))
        return pd.DataFrame(responses, columns=["order_id", "status", "attempt"]) if responses else None

    def is_present(self, record, night):
        return not (8 <= night < 11 and record.endswith("7"))

    def incoming(self, night):
        table = self.order_table[["income", "age", "consent"]].copy()
        for name in SIGNALS:
            table[name] = self.order_table[name].where(self.status[name].eq("hit").fillna(False))
            table[f"{name}_status"], table[f"{name}_as_of"] = self.status[name], self.as_of[name]
        return table[[self.is_present(record, night) for record in table.index]].reset_index()

    def bills(self, night):
        """By record and review period."""
        products = defaultdict(list)
        for order in self.orders.values():
            if order.is_owed(night):
                products[order.record, order.period].append(order.product)
        return [
            sum(map(PRICES.get, names)) + FEE * bool(SHARING_THE_FEE & set(names))
            for names in products.values()
        ]


def test_thirty_nights_order_nothing_twice_and_bill_to_the_cent(cate, tmp_path):
    rng = np.random.default_rng(0)
    state = state_of(planted(3000), CONFIG)
    first, challenger = bundle_of(state), bundle_of(state, spec_of(CONFIG | {"selector": "waterfall"}))
    nights = Nights(cate, store(first, tmp_path / "model"), tmp_path)
    ModelStore(nights.model).save(challenger)
    vendors = Vendors(planted(150, seed=1).assign(consent=rng.random(150) < 0.9), rng)
    booked, seen, settled = Decimal(0), set(), set()

    for night in range(30):
        if night in (9, 17):
            cate("promote", (challenger if night == 9 else first).card.version, "--model", nights.model)
        if night in (2, 13):
            movers = rng.choice(vendors.order_table.index, 30, replace=False)
            vendors.order_table.loc[movers, ["income", "age"]] = vendors.order_table.loc[
                movers[::-1], ["income", "age"]
            ].to_numpy()
        responses = vendors.answer(night)
        arguments = [
            save(vendors.incoming(night), tmp_path),
            f"orders={{review_days: {REVIEW_DAYS}, pending_days: {PENDING_DAYS}, retries: {RETRIES}}}",
            f"budget.nightly={CAP}",
            f"rules.signal0={{max_age_days: {MAX_AGE}, available: {night not in (0, 1, 15)}}}",
            "rules.signal1={required: 'income > 103000'}",
            "rules.signal2.eligible=consent",
        ]
        options = {
            "on": night,
            "run_id": f"n{night}",
            "responses": None if responses is None else save(responses, tmp_path),
        }
        run = nights.score(*arguments, **options)
        if night % 10 == 4:
            assert "already committed" in nights.score(*arguments, **options).printed

        plans, ledger = run.plans, run.ledger
        orders = plans.query("action == 'order'")
        for row in orders.sort_values(["id", "rank"]).itertuples():
            vendors.take(row, night, reliable=night >= 22)
        assert orders.cost.sum() <= CAP
        assert not set(orders.id) & set(plans.query("action == 'deferred'").id)
        assert vendors.order_table.consent[orders.query("product == 'signal2'").id].all()
        booked += ledger.amount.sum()
        assert booked == sum(vendors.bills(night)), f"night {night}"
        assert max(vendors.bills(night)) <= PER_RECORD
        seen |= {*plans.action, *plans.basis, *ledger.event}
        if night >= 26:
            settled |= set(run.predictions.query("status != 'provisional'").id)

    assert max(map(len, vendors.trips.values())) <= ROUNDS
    assert settled == set(vendors.order_table.index), (
        "a record is stranded, though the vendors have recovered"
    )
    assert seen >= {"order", "pending", "deferred", "ineligible", "unavailable", "required"}
    assert seen >= {"issued", "hit", "no_hit", "error", "expired"}

"""One record's orders from night to night, under a policy written by hand."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cate_spark.config.money import UNIT
from cate_spark.config.operations import Orders
from cate_spark.ledger.cap import fill
from cate_spark.ledger.orders import EVENTS, Answers
from cate_spark.ledger.processor import Delivery, OrderProcessor
from cate_spark.ledger.state import STATE_SCHEMA, OrderNames, read_orders
from cate_spark.model.decide import decide
from cate_spark.model.model import STATUSES
from cate_spark.policy.policy import Branch, Choice, Node, Plan, Policy
from cate_spark.policy.record_state import ACTIONS, UNAVAILABLE
from tests.support import cells_of, plan, spec_of, state_of

NAMES = "abc"
A, B, C = range(3)
CONFIG = {
    "label": "y",
    "observed": "free",
    "fees": {"visit": 10},
    "products": {
        name: {"price": price, "columns": name, "fee": "visit"} for name, price in {"a": 1, "b": 2}.items()
    },
    "costs": {"c": 4},
    "classifier": "logistic",
}


@pytest.fixture(scope="module")
def base():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)), columns=["free", *NAMES])
    state = state_of(frame.assign(y=(frame.a + 3 * frame.c > 0) * 1), CONFIG)
    return plan(state, state.spec).model


def anyone(*choices):
    return Node((Branch(tuple(Choice(basket, 1.0, *then) for basket, *then in choices)),))


class Record:
    def __init__(self, base, *nodes, max_age=np.inf, **config):
        self.order_table = read_orders(STATE_SCHEMA.empty_table(), np.zeros(0, int), OrderNames(), {}, {})[0]
        self.base, self.config, self.max_age, self.booked = base, config, max_age, 0
        self.adopt(*nodes)

    def adopt(self, *nodes):
        encoder = replace(self.base.encoder, spec=spec_of(CONFIG | self.config))
        self.model = replace(self.base, encoder=encoder, policy=Policy((Plan(nodes, 0, 0),), (1.0,)))

    def night(self, today, data=None, responses=None, out="", required="", as_of=None):
        """Tonight's lines, as {product: "action"}, with the cost and the attempt of an order."""
        model = self.model
        batch, _ = model.encoder.encode(cells_of(pd.DataFrame([{"free": 0.0} | (data or {})])))
        processor = OrderProcessor(
            today, Orders(30, 7, 1), model.prices, model.spec.rounds, np.full(3, self.max_age)
        )
        self.order_table = self.order_table.without_retried_attempts()
        statuses = [(responses or {}).get(NAMES[product], "issued") for product in self.order_table.product]
        heard = Answers.undated(np.arange(len(statuses)), np.array(list(map(EVENTS.index, statuses)), int))
        dates = {NAMES.index(name): np.array([float(day)]) for name, day in (as_of or {}).items()}
        settled = processor.settle(self.order_table, heard, Delivery(batch.held, batch.no_hit, dates))
        state = processor.record_state(settled.order_table, settled.held)
        for name in out:
            state.forbid(NAMES.index(name), True, UNAVAILABLE)
        state.required[[NAMES.index(name) for name in required]] = True
        decisions = decide(model, batch, state)
        lines, exploration = decisions.lines, processor.exploration(settled.order_table, np.ones(1), 0)
        orders = processor.orders_for(
            settled.order_table, lines, state, exploration, pa.array(["key"]), pa.array(NAMES)
        )
        self.order_table, self.status = (
            settled.order_table + orders.take(lines.is_order),
            STATUSES[decisions.status[0]],
        )
        self.booked += (settled.amounts.sum() + lines.cost[lines.is_order].sum()) / UNIT
        return {
            NAMES[product]: (cost / UNIT, attempt) if ACTIONS[standing] == "order" else ACTIONS[standing]
            for product, standing, cost, attempt in zip(
                lines.product, lines.standing, lines.cost, orders.attempt, strict=True
            )
        }


def test_an_order_expires_is_retried_given_up_and_answered_late(base):
    record = Record(base, anyone([(C,)]))
    assert record.night(0) == {"c": (4, 1)}
    assert (record.night(6), record.status) == ({"c": "pending"}, "provisional")
    assert (record.night(7), record.booked) == ({"c": (4, 2)}, 4)
    assert (record.night(14), record.status, record.booked) == ({"c": "unavailable"}, "final", 0)
    assert (record.night(20, {"c": 1.0}), record.booked) == ({}, 4)
    assert (record.night(500, {"c": 1.0}, {"c": "error"}), record.booked) == ({}, 4)


def test_a_product_given_up_on_is_ordered_afresh_in_the_next_period(base):
    record = Record(base, anyone([(C,)]))
    record.night(0), record.night(1, responses={"c": "error"}), record.night(2, responses={"c": "error"})
    assert record.night(29) == {"c": "unavailable"}
    assert record.night(30) == {"c": (4, 1)}
    assert record.order_table.serial.tolist() == [1, 2]


def test_a_shared_fee_stays_booked_while_any_order_needs_it(base):
    record = Record(base, anyone([(A, B)]))
    assert record.night(0) == {"a": (11, 1), "b": (2, 1)}
    assert (record.night(1, responses={"a": "error"}, out="a"), record.booked) == (
        {"a": "unavailable", "b": "pending"},
        12,
    )
    assert (record.night(2, responses={"b": "error"}, out="ab"), record.booked) == (
        dict.fromkeys("ab", "unavailable"),
        0,
    )
    assert (record.night(3, responses={"b": "no_hit"}), record.booked) == ({"a": (1, 2)}, 13)


def test_a_no_hit_is_held_and_a_hit_without_data_is_missing(base):
    record = Record(base, anyone([(A, C)]))
    record.night(0)
    assert (record.night(1, responses={"a": "no_hit", "c": "hit"}), record.status) == (
        {"c": "missing"},
        "incomplete",
    )
    assert record.night(400) == {"c": "missing"}


def test_the_end_of_an_outage_strands_nothing_and_buys_nothing_more(base):
    record = Record(base, anyone([(A,)], [(C,)]), rounds=2)
    assert record.night(0, out="a") == {"c": (4, 1), "a": "unavailable"}
    assert record.night(1) == {"c": "pending"}
    assert (record.night(2, {"c": 1.0}), record.status) == ({}, "final")


def test_limits_and_rounds_count_over_the_period_across_models(base):
    for limits in (
        {"rounds": 1},
        {"rounds": 2, "budget": {"per_record": 14}},
        {"rounds": 2, "budget": {"max_products": 1}},
    ):
        record = Record(base, anyone([(C,)]), **limits)
        record.night(0)
        record.adopt(anyone([(A,)]))
        assert record.night(1) == {"c": "pending"}
        assert record.night(29, {"c": 1.0}) == {}
        assert record.night(30, {"c": 1.0}) == {"a": (11, 1)}


def test_data_that_a_record_already_owned_counts_against_nothing(base):
    record = Record(base, anyone([(C,), 1]), anyone([(A,)]), budget={"per_record": 11, "max_products": 1})
    assert record.night(0, {"c": 1.0, "b": 1.0}) == {"a": (11, 1)}


def test_a_router_sees_only_the_path_to_it(base):
    by_score = Node((Branch((Choice((B,), 1.0),)), Branch()), "score", (0.0,))
    record = Record(base, anyone([(A,), 1]), by_score, rounds=2)
    assert record.night(0, {"a": -3.0, "c": 3.0}) == {"b": (12, 1)}


def test_stale_data_is_not_held_and_closes_no_order(base):
    record = Record(base, anyone([(C,)]), max_age=40)
    assert record.night(100, {"c": 1.0}, as_of={"c": 60}) == {}
    assert record.night(101, {"c": 1.0}, as_of={"c": 60}) == {"c": (4, 1)}
    assert record.night(102, {"c": 1.0}, as_of={"c": 60}) == {"c": "pending"}
    assert record.night(103, {"c": 2.0}, as_of={"c": 102}) == {}
    assert record.night(142, {"c": 2.0}) == {}
    assert record.night(143, {"c": 2.0}) == {"c": (4, 1)}
    assert record.night(144, {"c": 2.0}) == {"c": "pending"}
    assert record.night(145, {"c": 3.0}, {"c": "hit"}) == {}
    record.night(146, {"c": 3.0})
    assert (len(record.order_table), record.booked) == (1, 8)


def test_a_required_product_comes_first_and_within_the_limits(base):
    record = Record(base, anyone([(A, B)], [(A,)]), budget={"per_record": 15})
    assert list(record.night(0, required="c").items()) == [("c", (4, 1)), ("a", (11, 1))]
    assert record.night(1, {"a": 1.0, "c": 1.0}, required="bc") == {"b": "ineligible"}
    assert record.status == "incomplete"


@pytest.mark.parametrize("seed", range(10))
def test_filling_a_cap_by_cells_equals_a_queue_of_records(seed):
    rng = np.random.default_rng(seed)
    records = [(int(priority), int(bill)) for priority, bill in rng.integers(1, 9, (300, 2))]
    money = left = int(rng.integers(0, 1200))
    served = dict.fromkeys(records, 0)
    for priority, bill in sorted(records, key=lambda record: (-record[0], record[1])):
        served[priority, bill] += bill <= left
        left -= bill * (bill <= left)
    assert fill({cell: records.count(cell) for cell in records}, money) == served

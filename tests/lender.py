"""A lender's nights with every feature at once, checked against books that know nothing of the ledger.

Run many of them with `python -m tests.lender NIGHTS [FIRST_SEED] [PROCESSES]`.
"""

import json
import multiprocessing
import os
import random
import shutil
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from decimal import Decimal
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.config.money import to_micros
from cate_spark.config.operations import Explore, Gates, Operations, Orders, Override, Rule
from cate_spark.ledger.erasure import erase_records
from cate_spark.ledger.rebuild import rebuild_ledger
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.request import NightRequest
from cate_spark.nightly.run import run_night
from cate_spark.registry.store import Deployment
from cate_spark.report.night import night_page
from cate_spark.storage import locations
from tests import scorecards
from tests.simulation import FIRST_DAY, crashing, ledger_rows, rows_of
from tests.support import bundle_of, state_of

NIGHTS = 40  # of one seed
TERMS = Orders(review_days=12, pending_days=3, retries=1)
PER_RECORD, CAP, NO_HIT_PRICE, MAX_AGE = Decimal("8.50"), Decimal("16.00"), Decimal("0.50"), 30
PRICES = {"bureau": Decimal(3), "bank": Decimal(2), "landlord": Decimal("1.5"), "second": Decimal("2.25")}
COLUMNS = {
    "bureau": ["debt", "inquiries"],
    "bank": ["cash"],
    "landlord": ["rent"],
    "second": ["debt", "inquiries"],
}
INQUIRY_POINTS, CUTOFF = -15, 520
MOST_DEBT, LEAST_AGE = 1.0, -1.5
OVERRIDES = Override(f"debt > {MOST_DEBT}", "decline"), Override(f"age < {LEAST_AGE}", "withdrawn")


@dataclass(frozen=True)
class Version:
    name: str
    model: object
    card: object
    has_inquiries: bool = False  # the column that a newer scorecard adds to the bureau
    surcharge: Decimal = Decimal(0)

    def score(self, person, data):
        """The scorecard's own score, by plain arithmetic. `data` has None for a no-hit."""
        cells = {"age": person.age} | {name: data[name] for name in ("debt", "cash", "rent")}
        points = 500 + scorecards.HOMES[person.home]
        for name, cell in cells.items():
            rank = sum(cell >= cut for cut in scorecards.CUTS) if cell is not None else None
            points += scorecards.MISSING[name] if rank is None else scorecards.WEIGHTS[name] * rank
        return points + INQUIRY_POINTS * (self.has_inquiries and (data["inquiries"] or 0) >= 1)


def train_versions(folder):
    """Two scorecards, of which the second adds a column to a product, and a learnt model."""
    rng, history = np.random.default_rng(0), scorecards.applicants(2500).drop(columns=["score", "sex"])
    history["inquiries"] = rng.integers(0, 3, len(history)).astype(float)
    history.loc[rng.random(len(history)) < 0.15, ["debt", "inquiries"]] = np.nan
    history["bad"] = (scorecards.scores_of(history) + rng.normal(0, 10, len(history)) < CUTOFF).astype(int)
    points = scorecards.write_points(folder)
    bins = [("[-inf,1)", 0), ("[1,inf)", INQUIRY_POINTS), ("missing", 0)]
    more = pd.DataFrame([("inquiries", *each) for each in bins], columns=["variable", "bin", "points"])
    pd.concat([pd.read_csv(points, keep_default_na=False), more]).to_csv(folder / "more.csv", index=False)

    def products(has_inquiries=False, surcharge=0):
        listed = {
            name: {"price": float(PRICES[name] + surcharge), "columns": COLUMNS[name][: 1 + has_inquiries]}
            for name in ("bureau", "bank", "landlord")
        }
        listed["bureau"] |= {"blank": "no_hit", "no_hit_price": float(NO_HIT_PRICE)}
        backup = {"second": {"price": float(PRICES["second"] + surcharge), "backs_up": "bureau"}}
        return {"products": listed | backup, "budget": {"per_record": float(PER_RECORD)}}

    dearer = Decimal("0.10")
    first = scorecards.trained(history, scorecards.config_of(points, **products()))
    second = scorecards.trained(
        history, scorecards.config_of(str(folder / "more.csv"), **products(True, dearer))
    )
    learnt = {"id": "id", "observed": ["age", "home"], "label": "bad", "clusters": 1, "rounds": 2}
    learnt = bundle_of(state_of(history, learnt | {"selector": "waterfall"} | products()))
    return [
        Version("first", first.model, first.card),
        Version("second", second.model, second.card, True, dearer),
        Version("learnt", learnt.model, learnt.card),
    ]


@dataclass(eq=False)
class Person:
    id: str
    age: float
    home: str
    consents: bool
    truth: dict  # by column
    sources: tuple  # those of the bureaus that have a file on them
    orders: list = field(default_factory=list)
    period: int = -999  # the first day of their review period
    seen: int = -999  # when they last came
    arrived: int | None = None  # while they are open
    final: dict | None = None  # their latest row of predictions, if it is final
    seen_before: bool = False  # whether they have had any result
    final_inputs: tuple = ()
    new_since: int = -999  # when they last came back as a new application

    @property
    def inputs(self):
        return self.age, self.home, self.consents

    def answer(self, source):
        """The latest order of this source that the lender has an answer to."""
        return next((each for each in reversed(self.orders) if each.source == source and each.answer), None)


@dataclass(eq=False)
class Order:
    id: str
    person: Person
    source: str
    attempt: int = 0
    issued: int = 0
    period: int = 0
    price: Decimal = Decimal(0)
    columns: tuple = ()
    failed: bool = True  # until it is sent
    answer: str | None = None  # as the lender first heard it, which is what is billed
    answered: int = 0
    data: dict | None = None  # as the vendor last stated it, which may be wrong. None for a no-hit

    def is_owed(self, day):
        return bool(self.answer) or (not self.failed and day - self.issued < TERMS.pending_days)

    def charge(self, day):
        return (
            NO_HIT_PRICE if (self.answer, self.source) == ("no_hit", "bureau") else self.price
        ) * self.is_owed(day)

    def true_data(self):
        has_file = self.source in self.person.sources or "debt" not in self.columns
        return {name: self.person.truth[name] for name in self.columns} if has_file else None


@dataclass
class Inputs:
    """What one night is given, and what the books learn if it is published."""

    run_id: str
    day: int
    version: Version
    operations: Operations
    people: list
    request: dict
    heard: list  # (order, status, attempt, data)
    corrected: list  # (order, data)


class Lender:
    """One seed's lender. It gets its vendors' data in one of three ways, and may keep its records."""

    def __init__(self, folder, versions, seed):
        self.folder, self.output, self.versions, self.rng = (
            folder,
            folder / "runs",
            versions,
            random.Random(seed),
        )
        self.way = ("carried", "carried", "resent", "joined")[seed % 4]
        self.keeps_records, self.has_max_age, self.has_cap = (self.rng.random() < p for p in (0.6, 0.3, 0.6))
        self.version, self.day, self.outage, self.seen = versions[seed // 4 % 2 * 2], 0, None, Counter()
        self.people, self.orders, self.due, self.wrong, self.erased = {}, {}, [], [], []
        self.files, self.numbers, self.spent, self.booked = [], count(), Counter(), Decimal(0)
        self.size, self.has_overrides = self.rng.choice([1, 4, 8]), seed % 3 == 1
        self.uncorrected = {}  # by order id, the bad data that the lender's own table still has
        (folder / "inbox").mkdir(parents=True)

    def night(self):
        rng = self.rng
        self.day += rng.choice([0, 1, 1, 1, 1, 1, 2, 4]) if rng.random() > 0.03 else rng.choice([13, 40])
        if rng.random() < 0.12:
            self.version = rng.choice(self.versions)
        if rng.random() < 0.2:
            self.outage = rng.choice([None, None, "bureau", "bank"])
        if self.people and rng.random() < 0.04:
            self._erase()
        inputs = self._inputs()
        if rng.random() < 0.08:
            with crashing(after=rng.randrange(90)):
                self._score(inputs, self.output)
            self.seen["kill"] += 1
        elif self.people and rng.random() < 0.05:
            self._compare_with_rebuilt_twin(inputs)
        self._check(inputs, self._score(inputs, self.output))

    def _score(self, inputs, output):
        version = SimpleNamespace(name=inputs.version.name, card=lambda: inputs.version.card)
        deployment = Deployment(version, inputs.version.model, inputs.operations, ())
        config = SimpleNamespace(operations=inputs.operations, deploy=lambda *_: deployment)
        date = FIRST_DAY + timedelta(inputs.day)
        request = NightRequest(
            config,
            model=str(self.folder),
            output=str(output),
            run_id=inputs.run_id,
            run_date=date,
            **inputs.request,
        )
        return run_night(Platform(min_buckets=1 + (inputs.day % 11 == 5)), request, night_page).manifest

    def _save(self, rows, schema, name=None):
        path = self.folder / "inbox" / f"{name or next(self.numbers)}.parquet"
        pq.write_table(pa.Table.from_pylist(rows, pa.schema(schema)), path)
        return str(path)

    def _inputs(self):
        rng, rules = self.rng, defaultdict(Rule)
        rules["bureau"] = Rule(eligible="consent", max_age_days=MAX_AGE if self.has_max_age else None)
        rules["landlord"] = Rule(required="age > 1.2")
        if self.outage:
            rules[self.outage] = replace(rules[self.outage], available=False)
        operations = Operations(
            nightly_cap=to_micros(CAP * self.size) if self.has_cap else None,
            orders=replace(TERMS, carry_open=self.way == "carried"),
            rules=dict(rules),
            overrides=OVERRIDES * self.has_overrides,
            gates=Gates(max_missing_share=1, dead_feeds="warn"),
            explore=Explore(0.1),
            keep_records=self.keeps_records,
        )
        heard, corrected, request = self._answers(), self._corrections(), {}
        if self.way == "joined":
            rows = [
                {"order_id": order.id, "status": status, "attempt": attempt}
                for order, status, attempt, _ in heard
            ]
            schema = {"order_id": pa.string(), "status": pa.string(), "attempt": pa.int32()}
            request["responses"] = (self._save(rows, schema),) if rows else ()
        else:
            repeated = rng.sample(self.files, min(len(self.files), rng.random() < 0.3))
            new = self._vendor_files(heard)
            awaited = {
                order.id for each in self.people.values() if each.arrived is not None for order in each.orders
            }
            again = [file for file in self.files if file[2] & awaited] if self.way == "resent" else []
            request["vendor_files"] = list(dict.fromkeys(file[:2] for file in [*again, *repeated, *new]))
            self.files += new
        corrections = self._vendor_files(
            [(order, "hit" if data else "no_hit", 0, data) for order, data in corrected]
        )
        request["corrections"] = [file[:2] for file in corrections]
        self.files += corrections * (self.way != "joined")
        people = self._applicants()
        request["incoming"] = self._incoming(people, heard, corrected)
        return Inputs(
            f"run-{next(self.numbers)}", self.day, self.version, operations, people, request, heard, corrected
        )

    def _answers(self):
        """The answers that are due. Some hits have wrong values, which the vendor corrects later."""
        heard = []
        for entry in [entry for entry in self.due if entry[0] <= self.day]:
            self.due.remove(entry)
            _, order, is_error, attempt = entry
            if is_error or order.answer or any(order is each[0] and each[1] != "error" for each in heard):
                heard += [(order, "error", attempt, None)] * is_error
                continue
            data = order.true_data()
            if self.rng.random() < 0.1:
                is_false_no_hit = (
                    order.source == "bureau" and not order.person.answer("second") and self.rng.random() < 0.3
                )
                data = (
                    None
                    if is_false_no_hit
                    else data and data | {order.columns[0]: self.rng.choice([-2.0, 2.0])}
                )
                self.wrong.append(order)
            heard.append((order, "hit" if data else "no_hit", attempt, data))
        return heard

    def _corrections(self):
        ready = [order for order in self.wrong if order.answer and self.rng.random() < 0.25]
        self.wrong = [order for order in self.wrong if order not in ready]
        ready = [order for order in ready if self.day - order.issued < 300]
        self.uncorrected |= {
            order.id: order.data for order in ready if order.data and self.rng.random() < 0.3
        }
        return [(order, order.true_data()) for order in ready]

    def _vendor_files(self, answers):
        """A file for each source and set of columns, with the ids of the orders that it has."""
        files = defaultdict(list)
        for order, status, attempt, data in answers:
            files[order.source, order.columns].append(
                {"order_id": order.id, "status": status, "attempt": attempt} | (data or {})
            )
        own = {"order_id": pa.string(), "status": pa.string(), "attempt": pa.int32()}
        return [
            (
                source,
                self._save(rows, own | dict.fromkeys(columns, pa.float64())),
                frozenset(row["order_id"] for row in rows),
            )
            for (source, columns), rows in files.items()
        ]

    def _applicants(self):
        """New people, the open ones unless they are carried, and a few who come again, perhaps changed."""
        rng, people = self.rng, []
        for _ in range(rng.randrange(4 * self.size)):
            truth = {name: round(rng.gauss(0, 1.1), 3) for name in ("debt", "cash", "rent")}
            id_ = self.erased.pop() if self.erased and rng.random() < 0.3 else f"{rng.getrandbits(60):015x}-z"
            sources = rng.choices([("bureau", "second"), ("second",), ()], [8, 1, 1])[0]
            home, truth["inquiries"] = rng.choice(list(scorecards.HOMES)), float(rng.randrange(3))
            people.append(Person(id_, round(rng.gauss(0, 1), 3), home, rng.random() < 0.85, truth, sources))
        known = list(self.people.values())
        again = rng.sample(known, min(len(known), rng.randrange(3 * self.size)))
        for person in again:
            if rng.random() < 0.25:
                person.age = round(rng.gauss(0, 1), 3)
            elif rng.random() < 0.2:
                person.consents = not person.consents
        waiting = [
            each for each in known if each.arrived is not None and self.day - each.arrived < TERMS.review_days
        ]
        return list(
            {
                each.id: each for each in [*people, *again, *(waiting if self.way != "carried" else ())]
            }.values()
        )

    def _incoming(self, people, heard, corrected):
        rows = [
            {"id": each.id, "age": each.age, "home": each.home, "consent": each.consents or None}
            for each in people
        ]
        schema = {"id": pa.string(), "age": pa.float64(), "home": pa.string(), "consent": pa.bool_()}
        if self.way == "joined":
            schema |= dict.fromkeys(["debt", "inquiries", "cash", "rent"], pa.float64())
            schema |= {f"{source}_status": pa.string() for source in PRICES}
            schema["bureau_as_of"] = schema["second_as_of"] = pa.date32()
            news = {order.id: (data, self.day) for order, status, _, data in heard if status != "error"}
            news |= {order.id: (data, order.answered) for order, data in corrected}
            # Some lenders forget to correct their own table.
            news |= {id_: (data, self.orders[id_].answered) for id_, data in self.uncorrected.items()}
            for row, person in zip(rows, people, strict=True):
                answers = [
                    (order.source, *news.get(order.id, (order.data, order.answered)))
                    for order in person.orders
                    if order.answer or order.id in news
                ]
                # Fresh data is written over stale data, and the bureau's over its backup's.
                answers.sort(key=lambda each: (not self._is_stale(each[0], each[2]), each[0] != "second"))
                for source, data, day in answers:
                    row |= {f"{source}_status": "hit" if data else "no_hit"} | (data or {})
                    row[f"{source}_as_of"] = FIRST_DAY + timedelta(day)
        return self._save(rows, schema)

    def _check(self, inputs, manifest):
        day, folder = inputs.day, self.output / inputs.run_id
        plans, events, predictions = (rows_of(folder / table) for table in ("plans", "ledger", "predictions"))
        assert not manifest["rows"]["rejects"]
        for order, status, attempt, data in inputs.heard:
            if status == "error":
                order.failed |= attempt == order.attempt
            else:
                order.answer, order.answered, order.data = status, day, data
        corrected = {
            order.person.id
            for order, data in inputs.corrected
            if order.data != data and self._is_known(order.person)
        }
        for order, data in inputs.corrected:
            order.data = data
        came = {person.id for person in inputs.people}
        for person in inputs.people:
            self._note_arrival(person, day)
            if self.way == "joined":
                self._note_joined_data(person)
        for row in plans:
            if row["action"] == "order":
                self._send(row, inputs)
        self.booked += sum(event["amount"] for event in events)
        self._check_money(day)

        results = {row["id"]: row for row in predictions}
        assert len(results) == len(predictions), "a record has two results"
        carried = {
            each.id for each in self.people.values() if each.arrived is not None and self.way == "carried"
        }
        assert came | carried <= results.keys(), "a record is lost"
        assert results.keys() <= came | carried | {order.person.id for order, _ in inputs.corrected}
        for id_ in corrected:
            closed_here = self.people[id_].final and self.keeps_records and self.way != "joined"
            assert id_ in results or not closed_here, "a corrected record was not scored again"
            self.people[id_].final = None
        planned = {row["id"] for row in plans}
        copies = rows_of(folder / "_carried") if (folder / "_carried").exists() else []
        arrivals = {row["key"]: (row["arrived"] - FIRST_DAY).days for row in copies}
        for id_, row in results.items():
            self._check_result(self.people[id_], row, inputs, id_ in came, id_ in planned, arrivals)
        self.seen.update(
            [
                *(row["action"] for row in plans),
                *(row["basis"] for row in plans),
                *(each["event"] for each in events),
            ]
        )
        self.seen.update(
            {name: manifest["rows"].get(name, 0) for name in ("carried", "kept", "recalled", "returned")}
        )
        self.seen.update(["nights", f"{inputs.version.name} version", *(row["product"] for row in plans)])
        self.seen["unknown column"] += any("which nothing asked" in each for each in manifest["warnings"])
        self.seen["late"] += sum(own["late"] for own in manifest.get("vendor_rows", {}).values())

    def _is_stale(self, source, answered):
        return self.has_max_age and "debt" in COLUMNS[source] and self.day - answered > MAX_AGE

    def _is_known(self, person):
        return self.people.get(person.id) is person

    def _note_arrival(self, person, day):
        self.people[person.id] = person
        latest = max([person.seen, person.period, *(each.answered for each in person.orders if each.answer)])
        if person.orders and day - latest >= TERMS.review_days:
            person.new_since = day
        person.seen = day

    def _note_joined_data(self, person):
        """A table does not say which order its data answers, so a late answer settles a newer order too."""
        for order in {order.source: order for order in person.orders}.values():
            late = person.answer(order.source)
            if late and not order.answer and not self._is_stale(order.source, late.answered):
                order.answer, order.answered, order.data = late.answer, late.answered, late.data

    def _send(self, row, inputs):
        person, source, day = self.people[row["id"]], row["product"], inputs.day
        assert person.consents or "debt" not in COLUMNS[source], "ordered without consent"
        assert person.age >= LEAST_AGE or not self.has_overrides, "ordered for a withdrawn application"
        assert inputs.operations.rules.get(source, Rule()).available, "ordered during an outage"
        if day - person.period >= TERMS.review_days:
            person.period = day
        order = self.orders.setdefault(row["order_id"], Order(row["order_id"], person, source))
        assert (order.person, order.source) == (person, source), "an order id is used again"
        for other in person.orders:
            is_past = other.answer and (
                self._is_stale(source, other.answered) or other.issued < person.new_since
            )
            if other.source == source:
                assert not other.is_owed(day) or is_past, "paid for twice"
                assert other is order or other.period != person.period, "paid for twice in a review period"
            elif COLUMNS[other.source] == COLUMNS[source]:
                assert (
                    not other.is_owed(day)
                    or is_past
                    or (other.answer and not other.data)
                    or (not other.answer and (late := person.answer(other.source)) and not late.data)
                    or other in self.wrong
                ), "two sources at once"
        assert row["attempt"] == order.attempt + 1 <= TERMS.retries + 1
        assert row["cost"] == PRICES[source] + inputs.version.surcharge
        person.orders = [*(other for other in person.orders if other is not order), order]
        order.attempt, order.issued, order.period, order.price = (
            row["attempt"],
            day,
            person.period,
            row["cost"],
        )
        order.failed, order.columns = False, tuple(COLUMNS[source][: 1 + inputs.version.has_inquiries])
        self.spent[day] += row["cost"]
        assert self.spent[day] <= CAP * self.size or not self.has_cap, "the cap is passed"
        if (luck := self.rng.random()) < 0.9:
            self.due.append((day + self.rng.choice([1, 1, 1, 2, 5]), order, luck < 0.2, order.attempt))

    def _check_money(self, day):
        bills = Counter()
        for order in self.orders.values():
            bills[id(order.person), order.period] += order.charge(day)
        assert self.booked == bills.total(), "the ledger differs from the vendors' invoices"
        assert max(bills.values(), default=0) <= PER_RECORD, "a record's limit is passed"

    def _check_result(self, person, row, inputs, came, has_plans, carried):
        day, is_final = inputs.day, row["status"] == "final"
        was_final = person.final and person.new_since < day
        if (
            was_final
            and came
            and self.way == "carried"
            and not self.has_max_age
            and person.inputs == person.final_inputs
        ):
            given = {
                id_ for file in self.files if file[:2] in inputs.request["vendor_files"] for id_ in file[2]
            }
            if any(
                order.answer and order.data and order.id not in given
                for order in person.orders
                if order.issued >= person.new_since
            ):
                assert is_final, "a final record was reopened"
                assert row.get("decision") in (person.final.get("decision"), None) or not person.final.get(
                    "decision"
                )
                assert not has_plans
                self.seen["final again"] += 1
        if is_final and row.get("decided_by") in ("incumbent", "bounds"):
            version = next(each for each in self.versions if each.name == row["model_version"])
            scores = [version.score(person, data) for data in self._as_vendors_state(person, row, version)]
            assert row["decision"] in {"approve" if score >= CUTOFF else "decline" for score in scores}, (
                "a wrong decision"
            )
            assert row["decided_by"] == "bounds" or row.get("incumbent_score", scores[0]) in scores, (
                "a wrong exact score"
            )
            self.seen["exact"] += 1
        if self.has_overrides:
            self._check_overrides(person, row)

        is_over = person.arrived is not None and day - person.arrived >= TERMS.review_days
        arrived = day if person.arrived is None or (is_over and came) else person.arrived
        was_closed = person.arrived is None and person.seen_before
        is_dropped = is_final or (is_over and not came)
        person.arrived = None if is_dropped else arrived
        if self.way == "carried" and not is_dropped and was_closed:
            # Whether a closed record is opened again is read from the ledger. Later nights must keep to that.
            person.arrived = carried.get(person.id)
        person.seen_before = True
        person.final = row if is_final else None
        person.final_inputs = person.inputs if is_final else person.final_inputs

    def _check_overrides(self, person, row):
        is_overridden, used = row["decided_by"] == "override", row["products_used"].split(",")
        assert is_overridden or person.age >= LEAST_AGE, "a withdrawn application is not closed"
        answers = [person.answer(source) for source in ("bureau", "second") if source in used]
        debts = [order.data["debt"] for order in answers if order.data] or [0] * bool(answers)
        if row["decision"] == "approve" or row["decided_by"] == "model":
            assert min(debts, default=np.inf) <= MOST_DEBT, "an override was escaped"
        elif is_overridden:
            assert person.age < LEAST_AGE if row["decision"] == "withdrawn" else max(debts) > MOST_DEBT
            self.seen["override"] += 1

    def _as_vendors_state(self, person, row, version):
        """Yields the person's data: what the vendors last stated of the products used, and the truth of the others."""
        data, used = dict(person.truth), row["products_used"].split(",")
        for source in ("bank", "landlord"):
            data |= person.answer(source).data if source in used else {}
        answers = [person.answer(source) for source in ("bureau", "second") if source in used]
        if hits := [order.data for order in answers if order.data]:
            # A joined table does not say which source filled a cell.
            is_in_table = self.way == "joined" and any("inquiries" in (o.data or ()) for o in person.orders)
            for hit in hits:
                # A column that the answer lacked is not empty, so no exact score may be given without it.
                yield from [data | hit] * (
                    "inquiries" in hit
                    or not version.has_inquiries
                    or is_in_table
                    or len(person.orders) > len({o.source for o in person.orders})
                )
        else:
            yield data | ({"debt": None, "inquiries": None} if answers else {})

    def _erase(self):
        person = self.rng.choice(list(self.people.values()))
        keys = pa.array([person.id])
        if self.rng.random() < 0.5:
            with crashing(after=self.rng.randrange(40)):
                erase_records(str(self.output), keys)
        assert not erase_records(str(self.output), keys).unreadable
        for file in (file for file in self.output.rglob("*") if file.is_file()):
            assert person.id.encode() not in file.read_bytes(), f"{file} has an erased id"
            if file.suffix == ".parquet":
                assert person.id not in pq.ParquetFile(file).read(use_threads=False)[0].to_pylist()
        self.erased.append(self.people.pop(person.id).id)
        self.seen["erasure"] += 1

    def _compare_with_rebuilt_twin(self, inputs):
        """Plays the night on a copy whose ledger is lost, or restored from the night before, and then rebuilt."""
        twin = self.folder / "twin"
        shutil.copytree(self.output, twin, copy_function=os.link)
        commits = sorted((twin / "_ledger").glob("*.json"))
        if self.rng.random() < 0.6 or len(commits) < 2:
            shutil.rmtree(twin / "_ledger")
        else:
            latest = json.loads(commits[-1].read_text())
            for name in filter(None, [latest["state"], latest["open"]]):
                shutil.rmtree(twin / "_ledger" / name)
        assert not rebuild_ledger(str(twin)).warnings

        def outcome(output):
            manifest = self._score(inputs, output)
            tables = (
                path
                for path in sorted((output / inputs.run_id).iterdir())
                if path.is_dir() and path.name[0] != "_"
            )
            return (
                manifest,
                [sorted(rows_of(table), key=str) for table in tables],
                ledger_rows(output / "_ledger"),
            )

        assert outcome(twin) == outcome(self.output), "a rebuild changed the next night"
        shutil.rmtree(self.output)
        twin.rename(self.output)
        self.seen["rebuild"] += 1


def play(versions, seed):
    # Flushing to disk and starting threads would take most of such small nights' time.
    one_thread = nullcontext(SimpleNamespace(map=map))
    with (
        TemporaryDirectory() as folder,
        mock.patch.object(os, "fsync", bool),
        mock.patch.object(locations, "ThreadPoolExecutor", return_value=one_thread),
    ):
        lender = Lender(Path(folder), versions, seed)
        for night in range(NIGHTS):
            try:
                lender.night()
            except Exception as error:
                raise AssertionError(f"seed {seed}, night {night}: {error}") from error
    return +lender.seen


def play_seeds(seeds, processes):
    """Returns how often each kind of thing happened."""
    with TemporaryDirectory() as folder:
        versions = train_versions(Path(folder))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return sum(pool.map(partial(play, versions), seeds, chunksize=4), Counter())


if __name__ == "__main__":
    nights, first_seed, processes = [*map(int, sys.argv[1:]), 0, 0][:3]
    print(dict(play_seeds(range(first_seed, first_seed + nights // NIGHTS), processes or os.cpu_count())))

"""Nights of unreliable vendors, operators and disks, checked against accounts that know nothing of the ledger."""

import json
import os
import random
import shutil
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from decimal import Decimal
from itertools import count
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from cate_spark.config.operations import Orders
from cate_spark.errors import DataError
from cate_spark.ledger.ledger import Ledger
from cate_spark.ledger.rebuild import rebuild_ledger
from cate_spark.policy.policy import Branch, Choice, Node, Plan, Policy
from tests.support import PLANTED, SIGNALS, bundle_of, planted, spec_of, state_of

FIRST_DAY = date(2020, 1, 1)
TERMS = Orders(review_days=12, pending_days=3, retries=1)
PER_RECORD, CAP = Decimal("7.00"), Decimal("25.00")
BACKUP, DEAR_AGE = "backup", 41
BACKUP_PRICE, SURCHARGE, NO_HIT_PRICE = Decimal("1.20"), Decimal("0.45"), Decimal("0.25")
SHARING_THE_FEE = [*SIGNALS[1:], BACKUP]


def age_of(record):
    return DEAR_AGE - record % 2


def consents(record):
    """To the third product, where a rule asks for that."""
    return record % 5 > 0


@dataclass(frozen=True)
class Offer:
    """A model's products, in the order of SIGNALS, and the baskets that its policy prefers."""

    names: tuple = ("a", "b", "c")
    prices: tuple = (Decimal("1.85"), Decimal("0.70"), Decimal("2.10"))
    fee_name: str = "visit"
    fee: Decimal = Decimal("2.05")
    baskets: tuple = ((0, 1, 2), (0, 1), (2,))
    has_terms: bool = False  # a backup for the first product, prices by age, and cheaper no-hits

    @property
    def columns(self):
        """By product. The backup has none of its own, so a word stands for them."""
        backup = {f"{self.names[0]}2": BACKUP} if self.has_terms else {}
        return dict(zip(self.names, SIGNALS, strict=True)) | backup

    def price(self, column, record):
        listed = BACKUP_PRICE if column == BACKUP else self.prices[SIGNALS.index(column)]
        return listed + SURCHARGE * (self.has_terms and age_of(record) == DEAR_AGE)

    @property
    def config(self):
        products = {
            name: {"price": float(price), "columns": column}
            | ({"fee": self.fee_name} if column in SHARING_THE_FEE else {})
            for name, price, column in zip(self.names, self.prices, SIGNALS, strict=True)
        }
        if self.has_terms:
            products[f"{self.names[0]}2"] = {
                "price": float(BACKUP_PRICE),
                "backs_up": self.names[0],
                "fee": self.fee_name,
            }
            for product in products.values():
                dearer = {DEAR_AGE: round(product["price"] + float(SURCHARGE), 2)}
                product |= {
                    "no_hit_price": float(NO_HIT_PRICE),
                    "price_by": {"column": "age", "prices": dearer},
                }
        limits = {"budget": {"per_record": float(PER_RECORD)}, "rounds": 2, "clusters": 1}
        return (
            PLANTED | limits | {"costs": {}, "fees": {self.fee_name: float(self.fee)}, "products": products}
        )

    def model(self, trained):
        return model_with(trained, self.config, self.baskets)


def model_with(trained, config, baskets):
    """The trained model with other names and prices, and a policy that prefers these baskets for everyone."""
    node = Node((Branch(tuple(Choice(basket, 1.0) for basket in baskets)),))
    encoder = replace(trained.encoder, spec=spec_of(config))
    return replace(trained, encoder=encoder, policy=Policy((Plan((node,), 0, 0),), (1.0,)))


def trained_bundle():
    return bundle_of(state_of(planted(300), Offer().config))


class Crash(BaseException):
    pass


@contextmanager
def crashing(after):
    """Stops at that operation on a file, and like a killed process cleans nothing up."""
    steps, originals = count(), {name: getattr(LocalFileSystem, name) for name in ("_open", "rm")}

    def fatal(operation):
        def operate(*args, **kwargs):
            result = operation(*args, **kwargs)
            if kwargs.get("mode") != "rb" and next(steps) >= after:
                getattr(result, "close", lambda: None)()
                raise Crash
            return result

        return operate

    with (
        mock.patch.multiple(LocalFileSystem, **{name: fatal(work) for name, work in originals.items()}),
        mock.patch.object(os, "replace", fatal(os.replace)),
        mock.patch.object(Ledger, "abandon"),
        suppress(Crash),
    ):
        yield


@dataclass
class Order:
    record: int
    column: str
    attempt: int = 0
    issued: int = 0
    period: int = 0
    price: Decimal = Decimal(0)
    no_hit_price: Decimal = Decimal(0)
    failed: bool = True  # until it is sent
    answer: str | None = None

    def is_owed(self, day):
        return bool(self.answer) or (not self.failed and day - self.issued < TERMS.pending_days)


class Accounts:
    """What the vendors were sent, what they answered, and what they will invoice."""

    def __init__(self):
        self.orders, self.of_record, self.periods = {}, defaultdict(list), {}
        self.fees, self.spent, self.booked = {}, Counter(), Decimal(0)
        self.seen, self.returned = (
            {},
            {},
        )  # when each record last came, and last came after a review period away

    def receive(self, records, day):
        for record in records:
            if day - max(self.seen.get(record, day), self.periods.get(record, 0)) >= TERMS.review_days:
                self.returned[record] = day
            self.seen[record] = day

    def hear(self, responses, delivered):
        for order_id, status, attempt in responses:
            order = self.orders[order_id]
            if status == "error":
                order.failed |= attempt == order.attempt
            else:
                order.answer = order.answer or status
        for (record, column), status in delivered.items():
            latest = [order for order in self.of_record[record] if order.column == column][-1]
            latest.answer = latest.answer or status

    def send(self, row, day, offer):
        record, column = int(float(row["id"])), offer.columns[row["product"]]
        if column == BACKUP:
            first = [other for other in self.of_record[record] if other.column == SIGNALS[0]]
            has_failed = not first[-1].is_owed(day) and first[-1].attempt > TERMS.retries
            is_retry = row["order_id"] in self.orders
            assert is_retry or has_failed or any(other.answer == "no_hit" for other in first), (
                "a needless backup"
            )
        if day - self.periods.get(record, -999) >= TERMS.review_days:
            self.periods[record] = day
        order = self.orders.setdefault(row["order_id"], Order(record, column))
        assert (order.record, order.column) == (record, column)
        for other in self.of_record[record]:
            if other.column == order.column:
                is_past = other.answer and other.issued < self.returned.get(record, 0)
                assert is_past or not other.is_owed(day), "ordered twice"
                assert other is order or other.period != self.periods[record], "a second id in one period"
        assert row["attempt"] == order.attempt + 1 <= TERMS.retries + 1
        self.of_record[record] = [*(other for other in self.of_record[record] if other is not order), order]

        place = record, self.periods[record]
        fee = (
            offer.fee if order.column in SHARING_THE_FEE and place not in self._fees_owed(record, day) else 0
        )
        if fee:
            self.fees[place] = fee
        order.attempt, order.issued, order.period = row["attempt"], day, self.periods[record]
        order.price, order.failed = offer.price(column, record), False
        order.no_hit_price = NO_HIT_PRICE if offer.has_terms else order.price
        assert row["cost"] == order.price + fee
        self.spent[day] += row["cost"]
        assert self.spent[day] <= CAP

    def check(self, day):
        bills = Counter()
        for record, orders in self.of_record.items():
            for order in orders:
                bills[record, order.period] += (
                    order.no_hit_price if order.answer == "no_hit" else order.price
                ) * order.is_owed(day)
            bills.update({place: self.fees[place] for place in self._fees_owed(record, day)})
        assert self.booked == bills.total()
        assert max(bills.values(), default=0) <= PER_RECORD

    def _fees_owed(self, record, day):
        owed = (order for order in self.of_record[record] if order.is_owed(day))
        return {(record, order.period) for order in owed if order.column in SHARING_THE_FEE}


class Simulation:
    """`score(offer, run_id, run_date, incoming, responses)` runs a night, and raises DataError if it is refused."""

    def __init__(self, folder, score, seed, trouble=0.3, has_terms=False, has_consent=False):
        self.output, self.backup = folder / "runs", folder / "backup"
        self.score, self.trouble, self.has_consent = score, trouble, has_consent
        self.rng, self.accounts, self.seen = random.Random(seed), Accounts(), Counter()
        self.day, self.first_record, self.offers = 0, 100_000, [Offer(has_terms=has_terms)]
        self.due, self.data, self.unsent, self.files = [], {}, {}, {}
        self.run_ids = (f"run-{number}" for number in count())

    def night(self):
        rng = self.rng
        self.day += rng.choice([0, 1, 1, 1, 1, 2, 5]) if rng.random() > 0.01 else 400
        self.first_record += rng.choice([0, 1, 2])
        if rng.random() < 0.2:
            self._change_model()
        if rng.random() < 0.1 and (self.output / "_ledger").exists():
            shutil.rmtree(self.backup, ignore_errors=True)
            shutil.copytree(self.output / "_ledger", self.backup)
        is_damaged = rng.random() < self.trouble and self._damage()

        run_id, inputs = next(self.run_ids), self._inputs()
        if self.has_consent and not is_damaged and rng.random() < self.trouble / 2:
            self._send_unreadable_table(run_id, *inputs[:2])
        if rng.random() < self.trouble / 2:
            self.seen["crash"] += 1
            with suppress(DataError), crashing(after=rng.randrange(72)):
                self._score(run_id, *inputs)
            if rng.random() < 0.2 and not (self.output / run_id / "manifest.json").exists():
                shutil.rmtree(self.output / run_id, ignore_errors=True)
                is_damaged = True
            if rng.random() < 0.5:
                run_id = next(self.run_ids)
        try:
            self._score(run_id, *inputs)
        except DataError as refusal:
            if not (is_damaged and "cate-spark rebuild" in str(refusal)):
                raise
            self.seen["refused"] += 1
            rebuild_ledger(str(self.output))
            self._score(run_id, *inputs)
        assert (self.output / run_id / "manifest.json").exists()
        self._send_published()

    def _score(self, run_id, incoming, responses, delivered):
        records = [int(float(id_)) for id_ in incoming["id"].to_pylist()]
        self.unsent[run_id] = self.day, self.offers[-1], records, responses, delivered
        self.score(self.offers[-1], run_id, FIRST_DAY + timedelta(self.day), incoming, responses)

    def _send_unreadable_table(self, run_id, incoming, responses):
        """The gate must stop it. The accounts hear nothing of it, so they would show whatever it booked."""
        incoming = pa.concat_tables([incoming] * 6)  # more than a handful of rows
        unreadable = incoming.set_column(1, "income", pa.repeat("12x", len(incoming)))
        with pytest.raises(DataError, match=r"max_reject_share|cate-spark rebuild"):
            self.score(self.offers[-1], run_id, FIRST_DAY + timedelta(self.day), unreadable, responses)
        assert not (self.output / run_id).exists()
        self.seen["gate"] += 1

    def _change_model(self):
        rng, offer = self.rng, self.offers[-1]
        change = rng.choice(["prices", "names", "baskets", "rollback"])
        self.seen[change] += 1
        if change == "prices":
            *prices, fee = (Decimal(rng.randrange(30, 330)) / 100 for _ in range(4))
            offer = replace(offer, prices=tuple(prices), fee=fee)
        elif change == "names":
            offer = replace(
                offer, names=tuple(rng.sample("abcde", 3)), fee_name=rng.choice(["visit", "call"])
            )
        elif change == "baskets":
            offer = replace(
                offer, baskets=tuple(tuple(rng.sample(range(3), size)) for size in (rng.choice([2, 3]), 2, 1))
            )
        self.offers.append(rng.choice(self.offers) if change == "rollback" else offer)

    def _damage(self):
        rng, ledger = self.rng, self.output / "_ledger"
        if not (commits := sorted(ledger.glob("*.json"))):
            return False
        state = sorted(ledger.glob("*.state/*.parquet"))[-4:]
        file = rng.choice([commits[-1], rng.choice(commits), *ledger.glob("*.published"), *state])
        harm = rng.choice(["empty", "cut", "flip", "delete", "copy", "restore", "lose"])
        self.seen[harm] += 1
        content = bytearray(file.read_bytes())
        if harm == "flip" and content:
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        if harm in ("empty", "cut", "flip"):
            file.write_bytes(content[: {"empty": 0, "cut": len(content) // 2, "flip": None}[harm]])
        elif harm == "delete":
            file.unlink()
        elif harm == "copy":
            shutil.copy(file, f"{file}.bak")
        else:
            shutil.rmtree(ledger)
            if harm == "restore" and self.backup.exists():
                shutil.copytree(self.backup, ledger)
        return True

    def _inputs(self):
        """Some answers come as responses, some as data, and some as both or twice."""
        rng, responses = self.rng, []
        for entry in [entry for entry in self.due if entry[0] <= self.day]:
            _, order_id, status, attempt = entry
            order = self.accounts.orders[order_id]
            if rng.random() < 0.8 or self.day - order.issued > 300:
                self.due.remove(entry)
            if self.day - order.issued > 300:
                continue
            if status != "error" and rng.random() < 0.7:
                self.data.setdefault((order.record, order.column), status)
            if status == "error" or rng.random() < 0.7:
                responses.append((order_id, status, attempt))
        for record, column in list(self.data):
            latest = [order for order in self.accounts.of_record[record] if order.column == column][-1]
            if not latest.answer and self.day - latest.issued > 300:  # nobody answers after a year
                del self.data[record, column]
        records = [r for r in range(self.first_record, self.first_record + 10) if rng.random() < 0.9]
        delivered = {place: status for place, status in self.data.items() if place[0] in records}
        spell = rng.choice([int, float, str, "{}.0".format, "{:.5e}".format])
        columns = {
            "id": [spell(r) for r in records],
            "income": [3e4] * len(records),
            "age": [float(age_of(record)) for record in records],
            "consent": [consents(record) for record in records],
        }
        for name, column in self.offers[-1].columns.items():
            statuses = [delivered.get((record, column)) for record in records]
            values = pa.array([0.5 if status == "hit" else None for status in statuses], pa.float64())
            filled = SIGNALS[0] if column == BACKUP else column
            columns[filled] = pc.coalesce(columns.get(filled, values), values)
            columns[f"{name}_status"] = pa.array(statuses, pa.string())
        return pa.table(columns), responses, delivered

    def _send_published(self):
        """As the runbook says: from each folder that has its manifest."""
        for run_id, (day, offer, records, responses, delivered) in self.unsent.items():
            if not (self.output / run_id / "manifest.json").exists():
                continue
            plans, events = (rows_of(self.output / run_id / table) for table in ("plans", "ledger"))
            self.accounts.hear(responses, delivered)
            self.accounts.receive(records, day)
            for row in plans:
                if (
                    self.has_consent
                    and row["product"] == offer.names[2]
                    and not consents(int(float(row["id"])))
                ):
                    assert row["action"] == "ineligible"
                    self.seen["no consent"] += 1
                if row["action"] == "order":
                    self.accounts.send(row, day, offer)
                    self._answer(row)
            self.accounts.booked += sum(event["amount"] for event in events)
            self.accounts.check(day)
            self.seen.update([*(row["action"] for row in plans), *(event["event"] for event in events)])
            self.seen[BACKUP] += sum(offer.columns[row["product"]] == BACKUP for row in plans)
        self.unsent.clear()

    def _answer(self, row):
        status = self.rng.choices(["hit", "no_hit", "error", None], [4, 1, 3, 2])[0]
        if status in ("hit", "no_hit"):  # a vendor either has a file on a person or has none
            order = self.accounts.orders[row["order_id"]]
            status = self.files.setdefault((order.record, order.column), status)
        if status:
            self.due.append(
                (self.day + self.rng.choice([1, 1, 2, 6]), row["order_id"], status, row["attempt"])
            )


def rows_of(table):
    return [row for part in sorted(table.iterdir()) for row in pq.ParquetFile(part).read().to_pylist()]


def ledger_rows(ledger):
    """The rows of the latest state and of the carried records, by table, in a form that does not depend on buckets."""
    commit, tables = json.loads(max(ledger.glob("*.json")).read_text()), defaultdict(dict)
    for file in (
        file for name in (commit["state"], commit["open"]) if name for file in (ledger / name).iterdir()
    ):
        for row in pq.ParquetFile(file).read().to_pylist():
            # Of an order that is retried, the night's state still has the earlier attempt, which comes first.
            rows = tables[file.name.partition("-")[0].removeprefix("changed_")]
            rows[row["key"], row.get("order_id")] = {
                name: cell for name, cell in row.items() if cell is not None
            }
    return {table: [rows[place] for place in sorted(rows)] for table, rows in tables.items() if rows}
